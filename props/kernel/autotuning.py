"""One call of a kernel that uses `@triton.autotune`, in which the case chooses each config, and no timing.

A case lists the configs that it prefers. Each launch takes the first of those that the tuner could have
chosen: one that pruning leaves, and that the device has the resources for.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ulpcheck.props.cases.case import Case
from ulpcheck.props.process import internals

_LEAST_BLOCK = 4  # smaller integers are flags and counts of splits, and small cases lie around them anyway


@dataclass
class Tuning:
    """What the tuners of one call did. A config goes by its name, as "matmul(BLOCK=64, num_warps=4)"."""

    blocks: dict[str, list[int]] = field(default_factory=dict)  # of all their configs: what may be a block
    offered: list[str] = field(default_factory=list)  # those that pruning left
    unfit: dict[str, str] = field(default_factory=dict)  # those that could not launch, and why
    ran: list[str] = field(default_factory=list)


def kernel_of(config: str) -> str:
    return config.partition("(")[0]


def substitutions(saved: Case, as_run: Case) -> list[str]:
    """In words, where a replay could not take the config that failed."""
    others = [name for name in as_run.configs if saved.configs and name not in saved.configs]
    return [f"{name} ran, which is not one of the saved case's configs" for name in others]


@contextmanager
def configured(case: Case, tell: Callable[[list[str]], None] = lambda ran: None) -> Iterator[Tuning]:
    """`tell` gets the configs so far before each launch, which may crash."""
    tuning = Tuning()
    with ExitStack() as stack:
        if internals.can_hook_tuner():
            stack.enter_context(internals.tuner_hooked(partial(_launch, case, tuning, tell)))
        yield tuning


def _launch(case: Case, tuning: Tuning, tell: Callable[[list[str]], None], launch: internals.Launch) -> Any:
    offered = launch.pruned()
    for name, config in (launch.configs | offered).items():
        tuning.blocks[name] = [x for x in config.kwargs.values() if type(x) is int and x >= _LEAST_BLOCK]
    tuning.offered = list(dict.fromkeys([*tuning.offered, *offered]))
    # A kernel that is launched again keeps its config, as it would from the tuner's cache.
    order = [name for name in dict.fromkeys([*tuning.ran, *case.configs, *offered]) if name in offered]
    for position, name in enumerate(order):
        earlier, tuning.ran = tuning.ran, list(dict.fromkeys([*tuning.ran, name]))
        tell(tuning.ran)
        rivals = order[position + 1 :] if case.state.tuning else []
        try:
            return launch.run(offered[name], [offered[each] for each in rivals])
        except Exception as error:
            if name == order[-1] or not internals.tuner_skips(error):
                raise
            tuning.ran = earlier
            tuning.unfit[name] = str(error).strip().rpartition("\n")[2][:200] or type(error).__name__
    raise ValueError("the autotuner's pruning left no config")
