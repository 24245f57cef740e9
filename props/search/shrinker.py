"""Making a failing case small and plain.

Hypothesis shrinks only what it drew, and calls a failure that does not recur an error. Failures here also
come from the boundary recipes and from flaky kernels, so the named choices are shrunk directly.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from ulpcheck.props.cases.case import build
from ulpcheck.props.cases.plan import Choice, Sketch, Space, resketch
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.verdicts.judge import Judgement

_ATTEMPTS = 600
_SECONDS = 30
# Other sizes draw other numbers, so a cheap candidate gets more than one chance to fail.
_SEEDS, _CHEAP = 3, 64


def shrink(
    space: Space, examiner: Examiner, found: Sketch, judgement: Judgement, recurs: Callable[[Judgement], bool]
) -> Judgement:
    """The judgement of the simplest case found for which `recurs` holds. At worst that is the one given."""
    shrinker = _Shrinker(space, examiner, found, judgement, recurs)
    while shrinker.improve():
        pass
    return shrinker.judgement


class _Shrinker:
    def __init__(
        self,
        space: Space,
        examiner: Examiner,
        best: Sketch,
        judgement: Judgement,
        recurs: Callable[[Judgement], bool],
    ):
        self.space, self.examiner, self.recurs = space, examiner, recurs
        self.best, self.judgement = best, judgement
        self.tried = {repr(best.recipe)}
        self.deadline = time.monotonic() + _SECONDS

    def improve(self) -> bool:
        """One pass over the choices, sizes first, since they make every later attempt cheaper."""
        before = self.best
        for name in sorted(self.best.choices, key=lambda name: not name.startswith("size ")):
            if name == "seed" or name not in self.best.choices:
                continue
            if name.startswith("size "):
                self._lower(name)
            else:
                any(self._accepts({name: value}) for value in _simpler(self.best.choices[name]))
        return self.best is not before

    def _lower(self, name: str) -> None:
        """The first few sizes, then a bisection, for a threshold such as the first width to overflow."""
        value, sizes = self.best.choices[name]
        low, high = int(sizes[0] == 0), sizes.index(value)
        for position in range(low, min(low + 3, high)):
            if self._accepts({name: sizes[position]}):
                return
        low += 2
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._accepts({name: sizes[middle]}) else (middle, high)

    def _accepts(self, change: dict[str, Any]) -> bool:
        values = {name: choice.value for name, choice in self.best.choices.items()} | change
        for seed in [values["seed"], *range(_SEEDS)]:
            if len(self.tried) > _ATTEMPTS or time.monotonic() > self.deadline:
                return False
            try:
                candidate = resketch(self.space, values | {"seed": seed})
            except Unfit:
                return False
            # Dropping a part, such as a chain's slice, is progress even if a tensor grows for now.
            if _elements(candidate) > _elements(self.best) and len(candidate.choices) >= len(
                self.best.choices
            ):
                return False
            if (key := repr(candidate.recipe)) not in self.tried:
                self.tried.add(key)
                judgement = self.examiner.examine(build(self.space.operator, candidate.recipe))[-1]
                if self.recurs(judgement):
                    self.best, self.judgement = candidate, judgement
                    return True
            if _elements(candidate) > _CHEAP:
                break
        return False


def _simpler(choice: Choice) -> Iterator[Any]:
    earlier = choice.candidates[: choice.candidates.index(choice.value)]
    yield from list(dict.fromkeys(earlier))[:3]


def _elements(found: Sketch) -> int:
    return sum(math.prod(tensor.shape) for tensor in found.recipe.tensors.values())
