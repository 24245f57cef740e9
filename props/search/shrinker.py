"""Making a failing case small and plain, within a budget, by lowering its named choices one at a time."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ulpcheck.props.cases.plan import EXAMPLE_CHOICE, Draw, Space
from ulpcheck.props.cases.states import fits
from ulpcheck.props.cases.values import FAMILIES
from ulpcheck.props.kernel.autotuning import kernel_of
from ulpcheck.props.search.budget import Spent
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.search.worsening import filled
from ulpcheck.props.verdicts.judge import Judgement

_CRASH = 3  # counts as so many attempts, since it costs a worker
# Other sizes draw other numbers, so a cheap candidate gets more than one chance to fail.
_SEEDS, _CHEAP = 3, 64


@dataclass
class Shrinker:
    """`best` and its `judgement` are the simplest case so far for which `recurs` holds."""

    space: Space
    examiner: Examiner
    best: Draw
    judgement: Judgement
    recurs: Callable[[Judgement], bool]
    attempts: int  # that are left
    _tried: set[str] = field(default_factory=set)

    def run(self) -> Judgement:
        self.best = self.best.in_state(self.judgement.case.state)
        with suppress(Spent):
            while any(self._fails(self.best.in_state(each)) for each in self.best.recipe.state.simpler()):
                pass
            while self._improve():
                pass
        return self.judgement

    def _fails(self, candidate: Draw) -> bool:
        if (key := repr(candidate.recipe)) in self._tried:
            return False
        if self.attempts <= 0 or self.examiner.meter.is_spent:
            raise Spent
        self._tried.add(key)
        configs = self.judgement.case.configs
        if not fits(case := candidate.build(self.space.operator).with_configs(configs)):
            return False
        judgement = self.examiner.examine(case, self.examiner.expected(case, candidate))[-1]
        self.attempts -= _CRASH if judgement.outcome.has_died else 1
        # A smaller size may have the config pruned, and another's failure is not this one.
        others = {kernel_of(each) for each in judgement.case.configs if each not in configs}
        if is_kept := others.isdisjoint(map(kernel_of, configs)) and self.recurs(judgement):
            self.best, self.judgement = candidate, judgement
        return is_kept

    def _improve(self) -> bool:
        """One pass over the choices. Sizes come early, since they make every later attempt cheaper."""
        before, first = self.best.recipe, ("size ", EXAMPLE_CHOICE)
        for name in [name for name, each in self.best.choices.items() if each.candidates[0] == ""]:
            self._accepts({name: ""})  # whole parts go before smaller sizes come to need them
        assorted = self.best.assortments  # fewer rows would lose families
        for name in sorted(self.best.choices, key=lambda x: (x not in assorted, not x.startswith(first))):
            if name == "seed" or name not in self.best.choices:
                continue
            value, candidates, _ = self.best.choices[name]
            if name.startswith("size "):
                self._lower(name)
            elif name in assorted:
                tensor, members = [name.removeprefix("values ")], FAMILIES[value].members
                any(self._accepts(filled(tensor, *each)) for each in [("normal", 0), *members])
            else:
                simpler = list(dict.fromkeys(candidates[: candidates.index(value)]))
                any(self._accepts({name: each}) for each in simpler[: None if name == EXAMPLE_CHOICE else 3])
        return self.best.recipe != before

    def _lower(self, name: str) -> None:
        """The first few sizes, those one past a block, and then a bisection for a threshold."""
        value, sizes, _ = self.best.choices[name]
        low = int(sizes[0] == 0)
        leaps = [*sizes[low : low + 3], *(2**power + 1 for power in range(2, value.bit_length()))]
        any(self._accepts({name: size}) for size in leaps if size < value and size in sizes)
        low, high = low + 2, sizes.index(self.best.choices[name].value)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._accepts({name: sizes[middle]}) else (middle, high)

    def _accepts(self, change: dict[str, Any]) -> bool:
        best = self.best
        for seed in [best.recipe.seed, *range(_SEEDS)]:
            if not (candidate := best.changed(self.space, change | {"seed": seed})):
                return False
            # Dropping a part, such as a chain's slice, is progress even if a tensor grows for now.
            if candidate.elements > best.elements and len(candidate.choices) >= len(best.choices):
                return False
            if candidate.recipe != best.recipe and self._fails(candidate):
                return True
            if candidate.elements > _CHEAP or EXAMPLE_CHOICE in change:
                break
        return False
