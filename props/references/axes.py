"""Which of an example's sizes can vary, found by tracing the reference at other ones."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases.sizes import LADDER, Pin
from ulpcheck.props.references.observed import Observed

Place = tuple[str, int]  # a tensor, and one of its axes
# What the reference does with these shapes, or None if it does not take them.
Probe = Callable[[Mapping[str, Shape]], Observed | None]

# A reference that loops over an axis is not drawn with more calls than this, unless its example has more.
MOST_CALLS = 600
_MOST_DIVISORS, _MOST_UNTYINGS = 12, 64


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


@dataclass
class Explorer:
    shapes: Mapping[str, Shape]
    observed: Observed  # of the example
    probe: Probe
    fixed: Mapping[str, str]  # tensors whose shapes cannot change, each with the reason
    kept: Sequence[int]  # the largest of each integer tensor that keeps its values
    pins: Mapping[str, Pin] = field(default_factory=dict)
    held: Mapping[Place, str] = field(default_factory=dict)  # single axes that cannot change, likewise
    alone: Sequence[Place] = ()  # axes that are tied to no other

    def ties(self) -> list[Tie]:
        equal = defaultdict(list)
        for name, shape in self.shapes.items():
            for axis, size in enumerate(shape):
                equal[size, (name, axis) if (name, axis) in self.alone else None].append((name, axis))
        groups = [
            part for (size, _), places in equal.items() for part in self._untied(Tie(tuple(places), size))
        ]
        return [self._explored(each) for each in groups]

    def _at(self, *sizes: tuple[Tie, int]) -> Observed | None:
        changed = {place: size for tie, size in sizes for place in tie.places}
        shapes = self.shapes.items()
        return self.probe(
            {n: tuple(changed.get((n, at), x) for at, x in enumerate(shape)) for n, shape in shapes}
        )

    def _pin(self, place: Place) -> range | None:
        pin = self.pins.get(place[0], ())
        return pin[place[1]] if place[1] < len(pin) else None

    def _untied(self, tie: Tie) -> list[Tie]:
        """Axes that `shape=` treats differently come apart, and the others join whichever works."""
        named = [place for place in tie.places if place[0] in self.pins]
        labels = list(dict.fromkeys(map(self._pin, named)))
        wants_others = any(each is not None and tie.size not in each for each in labels)
        if len(labels) < 2 and not (wants_others or (tie.size == 1 and labels)):
            return [tie]
        labels = list(labels) if None in labels else [*labels, None]

        def likeliest(place: Place) -> list[range | None]:
            from_right = place[1] - len(self.shapes[place[0]])
            beside = [self._pin(each) for each in named if each[1] - len(self.shapes[each[0]]) == from_right]
            if place in named:
                return [self._pin(place), *labels * (self._pin(place) is None)]
            return list(dict.fromkeys([*beside * (tie.size > 1), *labels[:: 1 if tie.size > 1 else -1]]))

        for chosen in itertools.islice(itertools.product(*map(likeliest, tie.places)), _MOST_UNTYINGS):
            parts = {
                label: replace(
                    tie, places=tuple(p for p, its in zip(tie.places, chosen, strict=True) if its == label)
                )
                for label in dict.fromkeys(chosen)
            }
            trial = [
                (part, self._trial_size(part, label, number))
                for number, (label, part) in enumerate(parts.items())
            ]
            if self._at(*trial):
                return list(parts.values())
        return [tie]

    def _trial_size(self, tie: Tie, pin: range | None, number: int) -> int:
        if pin is not None:
            return tie.size if tie.size in pin and len(pin) == 1 else pin[min(number + 1, len(pin) - 1)]
        is_held = tie.size == 1 or any(name in self.fixed for name, _ in tie.places)
        return tie.size if is_held else tie.size * (number + 2)

    def _explored(self, tie: Tie) -> Tie:
        pins = [pin for place in tie.places if (pin := self._pin(place)) is not None]
        if reason := next(filter(None, (self.fixed.get(x[0], self.held.get(x)) for x in tie.places)), ""):
            return replace(tie, pinned=reason)
        if pins and all(each == range(tie.size, tie.size + 1) for each in pins):
            return replace(tie, pinned="by shape=")
        if tie.size <= 1 and not pins:
            return replace(tie, pinned="it may broadcast" if tie.size else "it is empty")
        for step in _divisors(tie.size):
            for sizes in ((tie.size + step, tie.size + 2 * step), (tie.size - step, tie.size - 2 * step)):
                if min(sizes) > 0 and (near := self._at((tie, sizes[0]))) and self._at((tie, sizes[1])):
                    most = tie.most if sizes[0] > tie.size else tie.size
                    return self._measured(replace(tie, step=step, most=most), near, sizes[0])
        return tie if pins else replace(tie, pinned="the reference takes no other size")

    def _measured(self, tie: Tie, near: Observed, size: int) -> Tie:
        own = self.observed
        is_indexed = near.indexed != own.indexed or any(tie.size - each in (0, 1) for each in self.kept)
        if is_indexed and any(tie.size >= each for each in self.kept):
            return replace(tie, pinned="integers that are kept may index it")
        moved = {name for name, uses in own.uses.items() if uses != near.uses[name] and None not in uses}
        if any({each.below for each in near.uses[name] if each} != {size} for name in moved):
            return replace(tie, pinned="indices depend on it")
        small = [each * tie.step for each in LADDER if 0 < each * tie.step < tie.size]
        least = next((each for each in small if self._at((tie, each))), tie.size)
        least *= least > tie.step or not self._at((tie, 0))
        # A size near the example's gives no clear power, if the calls' sizes have a constant part.
        far = self._at((tie, 2 * tie.size)) if tie.most > tie.size else None
        linear = (
            _linear_calls(own, near, far, (size - tie.size) / tie.size)
            if far and size != 2 * tie.size
            else []
        )
        other, size = (far, 2 * tie.size) if far else (near, size)
        most = tie.most if far else max(size, tie.size)
        if (growth := (len(other.sizes) - len(own.sizes)) / (size - tie.size)) > 0:
            most = min(most, tie.size + int(max(MOST_CALLS - len(own.sizes), 0) / growth))
        found = enumerate(_powers(own.sizes, other.sizes, size / tie.size))
        powers = tuple(min(power, 1) if at in linear else power for at, power in found)
        names = [name for name, _ in tie.places]
        seconds = [place for at, place in enumerate(tie.places) if place[0] in names[:at]]
        parts = any(self._at((replace(tie, places=(each,)), size)) for each in seconds[:1])
        return replace(
            tie, least=least, most=most, powers=powers, indices=tuple(moved), is_equal_by_chance=parts
        )


def _divisors(size: int) -> list[int]:
    return [each for each in range(1, size + 1) if not size % each][:_MOST_DIVISORS] or [1]


def _linear_calls(own: Observed, near: Observed, far: Observed, share: float) -> list[int]:
    """`near` lies that share of the way to `far`. A window's outputs more than double, and yet are linear."""
    if not len(own.sizes) == len(near.sizes) == len(far.sizes):
        return []
    sizes = zip(own.sizes, near.sizes, far.sizes, strict=True)
    return [at for at, ((_, a), (_, b), (_, c)) in enumerate(sizes) if math.isclose(b - a, share * (c - a))]


def _powers(
    before: Sequence[tuple[str, int]], after: Sequence[tuple[str, int]], ratio: float
) -> Iterator[int]:
    """Where the calls are not the same ones, as in a loop, each is taken to grow as the largest does."""

    def power(old: int, new: int) -> int:
        return min(max(math.ceil(math.log(max(new, 1) / max(old, 1), ratio) - 0.3), 0), 3)

    if [name for name, _ in before] == [name for name, _ in after]:
        return (power(old, new) for (_, old), (_, new) in zip(before, after, strict=True))
    largest = (max((size for _, size in each), default=1) for each in (before, after))
    return itertools.repeat(power(*largest), len(before))
