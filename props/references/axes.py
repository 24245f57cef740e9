"""Which of an example's sizes can vary, found by tracing the reference at other ones."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.axes import MINOR_SIZES
from ulpcheck.props.cases.sizes import LADDER, Axis, Pin, Unfit
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.references.example_run import ExampleRun
from ulpcheck.props.references.observed import Observed
from ulpcheck.props.references.structures import EVEN, Place, Structure
from ulpcheck.props.references.values import can_be_drawn

# A reference that loops over an axis is not drawn with more calls than this, unless its example has more.
_MOST_CALLS = 600
_MOST_DIVISORS, _MOST_UNTYINGS = 12, 64
_LONGEST_SPELT = 1025  # of an axis of integers that tokens spell out


@dataclass(frozen=True)
class Tie:
    """Axes that are always equal. With `pinned`, which is the reason, they keep the example's size."""

    places: tuple[Place, ...]
    size: int
    pinned: str = ""
    step: int = 1  # the reference takes only its multiples
    least: int = 1
    most: int = LADDER[-1]
    powers: tuple[int, ...] = ()  # of this size, in the elements of each of the example's calls
    indices: tuple[str, ...] = ()  # integer inputs that are positions along it
    is_equal_by_chance: bool = False  # two are of one tensor, which the reference also takes if they differ

    @property
    def name(self) -> str:
        return " = ".join(f"{tensor}[{axis}]" for tensor, axis in self.places)

    def axis(self, role: Any) -> Axis:
        least, most = self.least // self.step, self.most // self.step
        among = [each for each in MINOR_SIZES if least <= each <= most] or [least]
        least = least if role == "rows" else max(least, 1)
        return Axis(self.name, role, least, max(most, self.size // self.step), among, self.step)


class Explorer:
    """`kept` tensors keep the example's values."""

    def __init__(
        self, run: ExampleRun, pins: Mapping[str, Pin], kept: Sequence[str], structures: Sequence[Structure]
    ) -> None:
        self._run, self._structures = run, structures
        self._pins = {(name, axis): each for name, pin in pins.items() for axis, each in enumerate(pin)}
        self._largest = [run.arrays[x].max(initial=0) for x in kept if run.call.discrete.get(x) == "int64"]
        self._held = {place: reason for each in structures for place, reason in each.pinned.items()}
        own = [*run.call.parameters, *run.call.buffers]
        for names, reason in [(kept, "a kept tensor's"), (own, "the module's")]:
            self._held |= {(name, axis): reason for name in names for axis in range(run.arrays[name].ndim)}

    def ties(self) -> list[Tie]:
        equal, alone = defaultdict(list), [place for each in self._structures for place in each.alone]
        for name, array in self._run.arrays.items():
            for axis, size in enumerate(array.shape):
                equal[size, (name, axis) if (name, axis) in alone else None].append((name, axis))
        ties = [Tie(tuple(places), size) for (size, _), places in equal.items()]
        return [self._explored(part) for each in ties for part in self._untied(each)]

    def _at(self, *sizes: tuple[Tie, int]) -> Observed | None:
        """What the reference does at those sizes, unless it raises or broadcasts in another way."""
        run, changed = self._run, {place: size for tie, size in sizes for place in tie.places}
        shapes, arrays = {}, {}
        for name, array in run.arrays.items():
            shape = shapes[name] = tuple(changed.get((name, at), x) for at, x in enumerate(array.shape))
            if array.dtype == np.int64 and can_be_drawn(array, run.observed.uses[name]):
                arrays[name] = np.zeros(shape, np.int64)  # the example's indices may not fit
            elif shape != array.shape:
                arrays[name] = np.resize(array, shape)
        with suppress(BadValue, TypeError, Unfit):
            for each in self._structures:
                arrays |= each.drawn(shapes, EVEN, Stream(0))
            observed = run.traced(arrays)[0]
            if all(each <= run.observed.pattern.get(site, each) for site, each in observed.pattern.items()):
                return observed
        return None

    def _untied(self, tie: Tie) -> list[Tie]:
        """Axes that `shape=` treats differently come apart, and the others join whichever works."""
        pins = {place: self._pins[place] for place in tie.places if place in self._pins}
        wants_others = tie.size == 1 or any(x is not None and tie.size not in x for x in pins.values())
        if len(set(pins.values())) < 2 and not (pins and wants_others):
            return [tie]

        def from_the_right(place: Place) -> int:
            return place[1] - self._run.arrays[place[0]].ndim

        def likeliest(place: Place) -> list[range | None]:
            beside = [pin for other, pin in pins.items() if from_the_right(other) == from_the_right(place)]
            first = [None] if place in pins or tie.size == 1 else beside
            return [pins[place]] if pins.get(place) else list(dict.fromkeys([*first, *pins.values(), None]))

        for chosen in itertools.islice(itertools.product(*map(likeliest, tie.places)), _MOST_UNTYINGS):
            parts: dict[range | None, tuple[Place, ...]] = defaultdict(tuple)
            for place, pin in zip(tie.places, chosen, strict=True):
                parts[pin] += (place,)
            ties = {pin: Tie(places, tie.size) for pin, places in parts.items()}
            if self._at(*((x, self._trial_size(x, pin, at)) for at, (pin, x) in enumerate(ties.items()))):
                return list(ties.values())
        return [tie]

    def _trial_size(self, tie: Tie, pin: range | None, number: int) -> int:
        if pin is not None:
            return pin[min(number + 1, len(pin) - 1)]
        return tie.size if tie.size == 1 or self._held.keys() & tie.places else tie.size * (number + 2)

    def _explored(self, tie: Tie) -> Tie:
        pins = list(filter(None, map(self._pins.get, tie.places)))
        if reason := next(filter(None, map(self._held.get, tie.places)), ""):
            return replace(tie, pinned=reason)
        if pins and all(each == range(tie.size, tie.size + 1) for each in pins):
            return replace(tie, pinned="by shape=")
        if tie.size == 0 or (tie.size == 1 and not pins):
            return replace(tie, pinned="it may broadcast" if tie.size else "it is empty")
        if any(name in each.kinds for each in self._structures for name, _ in tie.places):
            tie = replace(tie, most=_LONGEST_SPELT)
        for step in [each for each in range(1, tie.size + 1) if not tie.size % each][:_MOST_DIVISORS]:
            for near, far in ((tie.size + step, tie.size + 2 * step), (tie.size - step, tie.size - 2 * step)):
                if far > 0 and (seen := self._at((tie, near))) and self._at((tie, far)):
                    return self._measured(replace(tie, step=step), seen, near)
        return tie if pins else replace(tie, pinned="the reference takes no other size")

    def _measured(self, tie: Tie, near: Observed, size: int) -> Tie:
        """`near` is what the reference does at that `size`, which is one step from the example's."""
        own, kept = self._run.observed, self._largest
        is_indexed = near.indexed != own.indexed or any(tie.size - each in (0, 1) for each in kept)
        if is_indexed and any(tie.size >= each for each in kept):
            return replace(tie, pinned="integers that are kept may index it")
        moved = tuple(name for name, uses in own.uses.items() if uses != near.uses[name] and None not in uses)
        if any({each.below for each in near.uses[name] if each} != {size} for name in moved):
            return replace(tie, pinned="indices depend on it")
        small = [each * tie.step for each in LADDER if 0 < each * tie.step < tie.size]
        least = next((each for each in small if self._at((tie, each))), tie.size)
        least = 0 if least <= tie.step and self._at((tie, 0)) else least
        # A size near the example's gives no clear power, if the calls' sizes have a constant part.
        doubled = self._at((tie, 2 * tie.size)) if tie.size < size <= tie.most else None
        far, far_size = (doubled, 2 * tie.size) if doubled else (near, size)
        most = tie.most if doubled else min(tie.most, max(size, tie.size))
        if (growth := (len(far.sizes) - len(own.sizes)) / (far_size - tie.size)) > 0:
            most = min(most, tie.size + int(max(_MOST_CALLS - len(own.sizes), 0) / growth))
        powers = _powers(own, near, far, far_size / tie.size, (size - tie.size) / (far_size - tie.size))
        names = [name for name, _ in tie.places]
        seconds = [place for at, place in enumerate(tie.places) if place[0] in names[:at]]
        parts = any(self._at((Tie((each,), tie.size), far_size)) for each in seconds[:1])
        return replace(tie, least=least, most=most, powers=powers, indices=moved, is_equal_by_chance=parts)


def _powers(own: Observed, near: Observed, far: Observed, ratio: float, share: float) -> tuple[int, ...]:
    """`far` is at `ratio` times the example's size, and `near` lies that `share` of the way there."""

    def power(old: int, new: int) -> int:
        return min(max(math.ceil(math.log(max(new, 1) / max(old, 1), ratio) - 0.3), 0), 3)

    if [name for name, _ in own.sizes] != [name for name, _ in far.sizes]:
        # As in a loop. Each call is then taken to grow as the largest does.
        old, new = (max((size for _, size in each.sizes), default=1) for each in (own, far))
        return (power(old, new),) * len(own.sizes)
    found, nearby = [], near.sizes if len(near.sizes) == len(own.sizes) else far.sizes
    for (_, old), (_, between), (_, new) in zip(own.sizes, nearby, far.sizes, strict=True):
        # A window's outputs more than double, and yet are linear.
        is_linear = share < 1 and math.isclose(between - old, share * (new - old))
        found.append(min(power(old, new), 1) if is_linear else power(old, new))
    return tuple(found)
