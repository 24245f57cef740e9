"""Shapes written as strings of axes, such as "... width": drawing them, and checking given ones."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Literal

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases.plan import Plan
from ulpcheck.props.cases.sizes import Axis

LEADING = "..."
LEAD_CHOICE = "long axis"

Factors = tuple[str | int, ...]  # one dimension: a product of named axes and numbers

_FACTOR = re.compile(r"[1-9]\d*|[^\W\d]\w*")
_LEADING_COUNTS = (1, 0, 1, 1, 2, 2, 3)
# While one of several long axes has its turn, the others take these.
_MINOR_SIZES = (2, 3, 4, 5, 8, 1, 17, 33)
# In a case with more elements than this, listed axes take their first size, which leaves the others room.
_ROOMY = 600


@dataclass(frozen=True)
class AxisRule:
    """Says more of one axis than its name does. A shape given to `verify` overrides the sizes.

    Args:
        name: as in the axis strings, or "..." for the leading axes.
        sizes: a list of the only sizes to draw, the plainest first; or a range that holds them all.
        role: "width" if the kernel reduces or vectorises along it, or "rows" if it is a batch.
        usually: an axis that this one equals in most cases, and in all once that one is pinned.
        sometimes: an axis that this one equals in some cases.
        when: an option without which the size is 1.
        counts: for "...", how many axes it may stand for.
    """

    name: str
    sizes: Sequence[int] | None = None
    _: KW_ONLY
    role: Literal["width", "rows"] | None = None
    usually: str | None = None
    sometimes: str | None = None
    when: str | None = None
    counts: Sequence[int] = _LEADING_COUNTS

    def __post_init__(self) -> None:
        for what, numbers in (("sizes", [1] if self.sizes is None else self.sizes), ("counts", self.counts)):
            is_list = isinstance(numbers, list | tuple) and all(type(n) is int and n >= 0 for n in numbers)
            is_range = isinstance(numbers, range) and numbers.step == 1 and numbers.start >= 0
            if not (is_list or is_range) or not numbers:
                raise BadValue(
                    f"{what} of axis {self.name!r} must be a list, or a range with no step; got {numbers!r}"
                )
        if self.role not in (None, "width", "rows"):
            raise BadValue(f'the role of axis {self.name!r} must be "width" or "rows", not {self.role!r}')

    @property
    def listed(self) -> Sequence[int]:
        return () if self.sizes is None or isinstance(self.sizes, range) else self.sizes


axis = AxisRule  # as a formula's description calls it


class Pattern:
    """One tensor's axes. In "...*group", the last of the leading axes is multiplied."""

    def __init__(self, text: str, broadcast: bool = False) -> None:
        if not isinstance(text, str):
            raise BadType(f'axes are one string, as in "... width"; got {text!r}')
        self.text, self.broadcast = text, broadcast
        words = [word.split("*") for word in re.sub(r"\s*\*\s*", "*", text).split()]
        self.has_leading = bool(words) and words[0][0] == LEADING
        repeats = words.pop(0)[1:] if self.has_leading else []
        if bad := [each for word in [repeats, *words] for each in word if not _FACTOR.fullmatch(each)]:
            raise BadValue(
                f"cannot read {bad[0]!r} in the axes {text!r}; write names, numbers and products between "
                'spaces, with any "..." first, as in "... heads 2*half"'
            )
        self.repeats, *self.dimensions = (
            tuple(int(each) if each.isdigit() else each for each in word) for word in [repeats, *words]
        )

    @property
    def names(self) -> list[str]:
        return [
            each for factors in [self.repeats, *self.dimensions] for each in factors if isinstance(each, str)
        ]

    def spelt_out(self, count: int) -> list[Factors]:
        leading: list[Factors] = [(f"{LEADING}{index}",) for index in range(count * self.has_leading)]
        return [*leading[:-1], *(last + self.repeats for last in leading[-1:]), *self.dimensions]


@dataclass(frozen=True)
class Shapes:
    """Every tensor's pattern, the main tensor first, with the rules of their axes."""

    patterns: Mapping[str, Pattern]
    rules: Mapping[str, AxisRule]

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for pattern in self.patterns.values() for name in pattern.names))

    def rule(self, name: str) -> AxisRule:
        key = LEADING if name.startswith(LEADING) else name
        return self.rules.get(key) or AxisRule(key)

    @cached_property
    def widths(self) -> list[str]:
        """By default, all but the main tensor's axes before its last: those are the batch."""
        main = next(iter(self.patterns.values()))
        batch = set(main.names) - set(main.dimensions[-1] if main.dimensions else ())
        roles = {name: self.rule(name).role or ("rows" if name in batch else "width") for name in self.names}
        found = [name for name in self.names if roles[name] == "width" and not self.rule(name).listed]
        return found or [name for name in self.names[-1:] if name not in self.rules]

    def check(self, shapes: Mapping[str, Shape]) -> None:
        """Raises ValueError unless one size for each axis gives all of `shapes`."""
        count = self._count({name: len(shape) for name, shape in shapes.items()}) or 0
        sizes: dict[str, int] = {}
        spelt = {name: self.patterns[name].spelt_out(count) for name in shapes}
        whole = [name for name in shapes if not self.patterns[name].broadcast]
        found = [pair for name in whole for pair in zip(spelt[name][::-1], shapes[name][::-1], strict=False)]
        for factors, size in sorted(found, key=lambda pair: len(pair[0])):
            unknown = [each for each in factors if isinstance(each, str) and each not in sizes]
            if len(unknown) == 1 and (rest := _size(factors, sizes | {unknown[0]: 1})):
                sizes[unknown[0]] = size // rest
        for name, shape in shapes.items():
            pattern, spare = self.patterns[name], len(spelt[name]) - len(shape)
            fits = spare >= 0 and all(
                _size(factors, sizes) in (size, None) or (pattern.broadcast and size == 1)
                for factors, size in zip(spelt[name][spare:], shape, strict=True)
            )
            if not fits or (spare and not pattern.broadcast):
                wanted = ", ".join(str(_size(factors, sizes) or "_") for factors in spelt[name])
                raise BadValue(f"{name} has shape {shape}, but here its axes {pattern.text!r} are ({wanted})")

    def draw(self, plan: Plan, present: Sequence[str], options: Mapping[str, object]) -> "DrawnAxes":
        count = self._count({name: len(pin) for name, pin in plan.space.pins.items()})
        if count is None:
            named = next((len(each.dimensions) for each in self.patterns.values() if each.has_leading), None)
            counts = self.rule(LEADING).counts
            count = (
                0 if named is None else plan.choose("rank", [named + each for each in sorted(counts)]) - named
            )
        return DrawnAxes(
            self, plan, {name: self.patterns[name].spelt_out(count) for name in present}, options
        )

    def _count(self, ranks: Mapping[str, int]) -> int | None:
        """How many axes "..." stands for, if one of these tensors shows it."""
        for name, pattern in self.patterns.items():
            if name in ranks and pattern.has_leading and not pattern.broadcast:
                return max(ranks[name] - len(pattern.dimensions), 0)
        return None


class DrawnAxes:
    """One case's `shapes`, and for each tensor the axis `along` which its values are laid out."""

    def __init__(
        self, described: Shapes, plan: Plan, spelt: dict[str, list[Factors]], options: Mapping[str, object]
    ) -> None:
        self._described, self._plan, self._options = described, plan, options
        self._axes: dict[str, Axis | int] = {}
        self._pins = [
            (factors, allowed)
            for name, pin in plan.space.pins.items()
            for factors, allowed in zip(spelt.get(name, [])[::-1], pin[::-1], strict=False)
            if allowed is not None and not (described.patterns[name].broadcast and 1 in allowed)
        ]
        unsettled = [name for name in described.widths if not any(len(p) == 1 for p in self._pinned(name))]
        self._lead = plan.choose(LEAD_CHOICE, unsettled or [""])

        tensors = {name: self._dimensions(name, dimensions) for name, dimensions in spelt.items()}
        axes = list(dict.fromkeys(each for each in self._axes.values() if isinstance(each, Axis)))
        rows = [each for each in axes if each.role == "rows"]
        # An intermediate, such as the logits of a linear layer, can pair the batch with any other axis.
        shapes = plan.shapes(tensors, [[*rows, each] for each in axes if each not in rows])
        self.shapes = {name: shapes[name] for name in spelt}
        self.along = {
            name: self._along(spelt[name][len(spelt[name]) - len(shapes[name]) :]) for name in spelt
        }

    def _along(self, dimensions: list[Factors]) -> int:
        return next((index for index, factors in enumerate(dimensions) if self._lead in factors), -1)

    def _dimensions(self, tensor: str, dimensions: list[Factors]) -> list[Axis | int]:
        full, plan = [self._product(factors) for factors in dimensions], self._plan
        if not self._described.patterns[tensor].broadcast:
            return full
        if (pin := plan.space.pins.get(tensor)) is not None:
            pairs = zip(full[::-1], pin[::-1], strict=False)
            return [1 if allowed is not None and 1 in allowed else each for each, allowed in pairs][::-1]
        least = min(len(full), 2)
        rank = plan.choose(f"rank {tensor}", [len(full)] * 3 + [least, *range(least, len(full))])
        odds = [[False] * (7 if index == len(full) - 1 else 2) + [True] for index in range(len(full))]
        repeated = [plan.choose(f"repeat {tensor} {index}", each) for index, each in enumerate(odds)]
        return [1 if repeat else each for each, repeat in zip(full, repeated, strict=True)][
            len(full) - rank :
        ]

    def _product(self, factors: Factors) -> Axis | int:
        if len(factors) == 1:
            return factors[0] if isinstance(factors[0], int) else self._axis(factors[0])
        parts = [self._product((each,)) for each in factors]
        times = math.prod(each for each in parts if isinstance(each, int))
        return next((times * each for each in parts if isinstance(each, Axis)), times)

    def _axis(self, name: str) -> Axis | int:
        if name not in self._axes:
            self._axes[name] = self._twin(self._described.rule(name)) or self._new_axis(name)
        return self._axes[name]

    def _twin(self, rule: AxisRule) -> Axis | int | None:
        plan, choice = self._plan, f"{rule.name} is {rule.usually or rule.sometimes}"
        if self._pinned(rule.name):
            return None
        if rule.usually and (self._pinned(rule.usually) or plan.choose(choice, [True] * 7 + [False])):
            return self._axis(rule.usually)
        too_large = (
            False if plan.scenario.width**2 > 8 * _ROOMY or plan.scenario.rows > plan.scenario.width else None
        )
        if rule.sometimes and plan.choose(choice, [False, False, True], too_large):
            return self._axis(rule.sometimes)
        return None

    def _new_axis(self, name: str) -> Axis | int:
        rule, plan, pins = self._described.rule(name), self._plan, self._pinned(name)
        if rule.when and not self._options[rule.when]:
            return 1
        if rule.listed:
            if any(factors[0] == name for factors, _ in self._pins):
                return Axis(name, "free", among=rule.listed)
            sizes = _divisors(pins[0][0]) if pins and len(pins[0]) == 1 else rule.listed
            is_large = plan.scenario.width * plan.scenario.rows > _ROOMY
            return plan.choose(f"size {name}", sizes, sizes[0] if is_large else None)
        if name not in self._described.widths:
            found = Axis(name, rule.role or "rows")
        else:
            found = Axis(name, "width" if name == self._lead else "free", least=1, among=_MINOR_SIZES)
        if rule.sizes is None:
            return found
        among = [size for size in _MINOR_SIZES if size in rule.sizes] or rule.sizes[:1]
        return replace(found, least=rule.sizes[0], most=rule.sizes[-1], among=among)

    def _pinned(self, name: str) -> list[range]:
        return [allowed for factors, allowed in self._pins if name in factors]


def _size(factors: Factors, sizes: Mapping[str, int]) -> int | None:
    if any(isinstance(each, str) and each not in sizes for each in factors):
        return None
    return math.prod(each if isinstance(each, int) else sizes[each] for each in factors)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, min(number, 1024) + 1) if not number % each] or [1]
