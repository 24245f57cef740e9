"""Tensors of one optimiser that have taken different numbers of steps, as after a gradient of None."""

from typing import Any

from ulpcheck.oracles import adamw as oracle
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import OwnState
from ulpcheck.props.operators.adamw.optimizers import Missed, own_steps

_LAST_TELLING_STEP = 10  # later, one step more or less hardly moves the bias correction


def formula(*, missed_steps: Missed = (), **arguments: Any) -> dict[str, list[Bounded]]:
    if not missed_steps:
        return oracle.adamw(**arguments)
    lists = {name: each for name, each in arguments.items() if isinstance(each, list)}
    steps = own_steps(arguments["step"], missed_steps, len(lists["params"]))
    results: dict[str, dict[int, Bounded]] = {}
    for step in dict.fromkeys(steps):
        members = [index for index, each in enumerate(steps) if each == step]
        part = {name: [tensors[index] for index in members] for name, tensors in lists.items()}
        taken = {"found_inf": True} if step is None else {"step": step}  # that too changes nothing
        for name, tensors in oracle.adamw(**arguments | part | taken).items():
            results.setdefault(name, {}).update(zip(members, tensors, strict=True))
    return {name: [each[index] for index in range(len(steps))] for name, each in results.items()}


def _own_state(words: str, *missed: int | None) -> OwnState:
    def suits(case: Case) -> bool:
        has_both = all(
            name in case.tensors and case.tensors[name].size for name in ("params[0]", "params[1]")
        )
        return has_both and max(each or 0 for each in missed) < case.options["step"] <= _LAST_TELLING_STEP

    return OwnState(words, {"missed_steps": missed}, suits, varies=("step",))


_UNEVEN = "with different step counts"
OWN_STATES = {
    "second behind": _own_state(f"{_UNEVEN} (params[1], [3], ... had a gradient of None once)", 0, 1),
    "first behind": _own_state(f"{_UNEVEN} (params[0], [2], ... had a gradient of None three times)", 3, 0),
    "second idle": _own_state("with a gradient of None for params[1], [3], ...", 0, None),
    "first idle": _own_state("with a gradient of None for params[0], [2], ...", None, 0),
}
