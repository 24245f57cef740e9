"""The calls that only an optimiser has: its next steps, and steps of tensors whose counts differ."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases.case import Case, build
from ulpcheck.props.cases.operator import OwnState, base_name

CHEAP_ELEMENTS, CHEAP_TENSORS = 1024, 3
_LAST_EARLY_STEP = 4  # only cases up to here have next steps
_LAST_TELLING_STEP = 10  # later, one step more or less hardly moves the bias correction


def following(case: Case, outputs: Mapping[str, Array]) -> Case | None:
    """From empty moments, the next step on the kernel's own state. Otherwise each tensor alone."""
    recipe, step, at = case.recipe, case.options["step"], case.position
    if recipe is None or step > _LAST_EARLY_STEP:
        return None
    if recipe.options["step"] == 1 and recipe.tensors["exp_avgs[0]"].form == "zero":
        is_finite = all(np.isfinite(each).all() for each in outputs.values())
        if step == _LAST_EARLY_STEP or case.options["found_inf"] or not is_finite:
            return None
        # Reversed and negated gradients are exact in any format, and keep equal what shares memory.
        tensors = {n: outputs.get(n, np.array(-np.flip(x), order="C")) for n, x in case.tensors.items()}
        return replace(case, tensors=tensors, options=case.options | {"step": step + 1}, position=step)
    sizes = [np.prod(each.shape) for name, each in recipe.tensors.items() if base_name(name) == "params"]
    if not (max(at, 1) < len(sizes) <= CHEAP_TENSORS and sum(sizes) <= CHEAP_ELEMENTS):
        return None
    whole = build(case.operator, recipe)
    names = {f"{base_name(name)}[0]": name for name in whole.tensors if name.endswith(f"[{at}]")}
    tensors = {new: whole.tensors[old] for new, old in names.items()}
    placements = {new: whole.placement(old) for new, old in names.items()}
    return replace(whole, tensors=tensors, placements=placements, position=at + 1)


def _uneven(words: str, *missed: int | None) -> OwnState:
    def suits(case: Case) -> bool:
        has_both = all(np.size(case.tensors.get(name, ())) for name in ("params[0]", "params[1]"))
        return has_both and max(each or 0 for each in missed) < case.options["step"] <= _LAST_TELLING_STEP

    return OwnState(words, {"missed_steps": missed}, suits, varies=("step",))


_COUNTS = "with different step counts"
OWN_STATES = {
    "second behind": _uneven(f"{_COUNTS} (params[1], [3], ... had a gradient of None once)", 0, 1),
    "first behind": _uneven(f"{_COUNTS} (params[0], [2], ... had a gradient of None three times)", 3, 0),
    "second idle": _uneven("with a gradient of None for params[1], [3], ...", 0, None),
    "first idle": _uneven("with a gradient of None for params[0], [2], ...", None, 0),
}
