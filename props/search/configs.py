"""Which configs of an autotuned Triton kernel run on which case, and the account of those that were judged.

Any config may win on some GPU and size, so all must be right. The cases take them in turn. Beside that, each
runs on the first case that it can, and on sizes around its own blocks.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import product, zip_longest

from ulpcheck.errors import listed
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.plan import Draw, Space, redraw
from ulpcheck.props.cases.states import State
from ulpcheck.props.kernel.autotuning import kernel_of
from ulpcheck.props.kernel.outcome import Digests
from ulpcheck.props.search.coverage import well_mixed
from ulpcheck.props.search.examiner import Examined, Examiner
from ulpcheck.props.verdicts.account import WARNING
from ulpcheck.props.verdicts.judge import Expected, Judgement

# Whole blocks and the elements beyond them, the most telling first.
_AROUND = ((1, 1), (2, 0), (2, 1), (1, -1), (1, 0))
# Nothing says which axis a block divides, so each is tried: up to this size, or twice the run's longest.
_ANY_AXIS = 512
# All axes pass a block at once only within this product of their sizes, and these elements.
_MOST_PRODUCT, _MOST_ELEMENTS = 2**22, 2**17
_PRUNED, _UNREACHED = "the tuner pruned them in every case", "no case that could be judged reached them"

Sizes = tuple[tuple[str, int], ...]


class ConfigAccount(dict[str, str]):
    """Each config that was met, with the reason why it has not been judged, if it has not."""

    def add(self, other: Mapping[str, str]) -> None:
        """A later reason replaces a vaguer one."""
        for name, why in other.items():
            if not why or self.get(name, _PRUNED) == _PRUNED or (self[name] == _UNREACHED and why != _PRUNED):
                self[name] = why

    def notes(self, has_failed: bool = False) -> Iterator[str]:
        every, judged = Counter(map(kernel_of, self)), Counter(kernel_of(x) for x in self if not self[x])
        if counts := ", ".join(f"{judged[kernel]} of {count} in {kernel}" for kernel, count in every.items()):
            yield f"triton.autotune: configs judged: {counts}"
        for reason in () if has_failed else dict.fromkeys(filter(None, self.values())):
            names = [name for name in self if self[name] == reason]
            yield f"{WARNING}{len(names)} config(s) not judged, since {reason}: {listed(names, 3)}"


class Configs:
    """One run's. For a kernel with no autotuner it changes no case, and adds none."""

    def __init__(self, examiner: Examiner) -> None:
        self._examiner, self.account = examiner, ConfigAccount()
        self.due: set[str] = set()  # every case runs in each of these, while they are set
        self._blocks: dict[str, list[int]] = {}
        self._turns = Counter[str]()
        self._starts: dict[str, Draw] = {}  # by config and by kernel: a case that launches it, in its state
        self._longest = Counter[str]()  # by axis
        self._random = random.Random(0)

    def in_turn(self, case: Case) -> Case:
        """Ties are broken by chance, so that one kernel's configs meet various ones of another's."""
        shuffled = self._random.sample(list(self._blocks), len(self._blocks))
        order = sorted(shuffled, key=lambda name: (name not in self.due, self._turns[name]))
        return case.with_configs([*case.configs, *order])

    def rerun(
        self, first: Judgement, usual: Digests, draw: Draw | None, expected: Expected | None = None
    ) -> Iterator[Examined]:
        """The case again, in each config that is due or has not been judged. All kernels change at once."""
        meter, tuning, waiting = self._examiner.meter, first.outcome.tuning, defaultdict[str, list[str]](list)
        for name in tuning.offered if _is_judged(first) else ():
            is_new = self.account[name] in (_PRUNED, _UNREACHED)
            if (is_new or name in self.due) and name not in (*tuning.ran, *tuning.unfit):
                waiting[kernel_of(name)].append(name)
        for names in zip_longest(*waiting.values()):
            if meter.is_late or meter.is_interrupted() or (meter.is_short_of_time and not self.due):
                return
            case = first.case.with_configs([*filter(None, names), *tuning.ran])
            self.enter(judgement := self._examiner.reexamine(case, usual, expected), draw)
            yield judgement, draw

    def enter(self, judgement: Judgement, draw: Draw | None) -> None:
        case, tuning = judgement.case, judgement.outcome.tuning
        judged = tuning.ran if _is_judged(judgement) else []
        self._blocks |= tuning.blocks
        self._turns.update([*tuning.ran, *tuning.unfit])
        unfit = {name: f"they cannot launch here ({why})" for name, why in tuning.unfit.items()}
        self.account.add(dict.fromkeys(tuning.blocks, _PRUNED) | dict.fromkeys(tuning.offered, _UNREACHED))
        self.account.add(unfit | dict.fromkeys(judged, ""))
        if draw and case.is_drawn and judged:
            self._longest |= Counter(draw.sizes)
            start = draw.in_state(State(case.state.mode, case.state.frozen))  # some kernels are for inference
            for name in [*tuning.offered, *map(kernel_of, tuning.offered)]:
                self._starts.setdefault(name, start)

    def around_blocks(self, space: Space) -> Iterator[Draw]:
        """Cases of ordinary values. While each is visited, the configs that it is for are due."""
        wanted: dict[tuple[int, Sizes], tuple[Draw, set[str]]] = {}
        for (whole, beyond), (name, blocks) in product(_AROUND, self._blocks.items()):
            start = self._starts.get(name) or self._starts.get(kernel_of(name))
            if start and self.account[name] in ("", _PRUNED, _UNREACHED):
                for block in blocks:
                    for sizes in self._resized(start, whole * block + beyond, beyond > 0):
                        wanted.setdefault((id(start), sizes), (start, set()))[1].add(name)
        for (_, sizes), (start, self.due) in wanted.items():
            draw = redraw(space, well_mixed(start) | dict(sizes))
            if draw and (len(sizes) == 1 or draw.elements <= _MOST_ELEMENTS):
                yield draw.in_state(start.recipe.state)

    def _resized(self, draw: Draw, length: int, is_also_at_once: bool) -> Iterator[Sizes]:
        """Each axis that can have that length."""
        sizes = {axis: -(-length // draw.choices[axis].times) for axis in draw.sizes}
        allowed = {axis: size for axis, size in sizes.items() if size in draw.choices[axis].candidates}
        fitting = {axis: x for axis, x in allowed.items() if x <= max(_ANY_AXIS, 2 * self._longest[axis])}
        yield from ((each,) for each in fitting.items())
        if is_also_at_once and fitting and math.prod((draw.sizes | fitting).values()) <= _MOST_PRODUCT:
            yield tuple(fitting.items())


def _is_judged(judgement: Judgement) -> bool:
    """A call has no scores if it gave the bits of one that had them."""
    outcome, scores = judgement.outcome, judgement.scores.values()
    sees = any(each.sees for each in scores) if scores else any(x.size for x in outcome.outputs.values())
    return not outcome.skipped and (sees or bool(judgement.problems))
