"""Shapes written as strings of axes, such as "... width": drawing them, and checking given ones."""

import math
import re
from collections.abc import Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases.plan import Plan
from ulpcheck.props.cases.sizes import LADDER, Axis

LEADING = "..."
LEAD_CHOICE = "long axis"

Factors = tuple[str | int, ...]  # one dimension: a product of named axes and numbers

_FACTOR = re.compile(r"[1-9]\d*|[^\W\d]\w*")
# While one of several long axes has its turn, the others take these.
MINOR_SIZES = (2, 3, 4, 5, 8, 1, 17, 33)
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
    counts: Sequence[int] = (1, 0, 1, 1, 2, 2, 3)

    def __post_init__(self) -> None:
        for what, numbers in (("sizes", [1] if self.sizes is None else self.sizes), ("counts", self.counts)):
            is_list = isinstance(numbers, list | tuple) and all(type(n) is int and n >= 0 for n in numbers)
            is_range = isinstance(numbers, range) and numbers.step == 1 and numbers.start >= 0
            if not (is_list or is_range) or not numbers:
                raise BadValue(f"{what} of {self.name!r} must be a list or a range with no step: {numbers!r}")
        if self.role not in (None, "width", "rows"):
            raise BadValue(f'the role of axis {self.name!r} must be "width" or "rows", not {self.role!r}')

    @property
    def listed(self) -> Sequence[int]:
        return () if self.sizes is None or isinstance(self.sizes, range) else self.sizes


class Pattern:
    """One tensor's axes. In "...*group", the last of the leading axes is multiplied."""

    def __init__(self, text: str, broadcast: bool = False) -> None:
        if not isinstance(text, str):
            raise BadType(f'axes are one string, as in "... width"; got {text!r}')
        self.text, self.broadcast = text, broadcast
        words = [word.split("*") for word in re.sub(r"\s*\*\s*", "*", text).split()]
        self.has_leading = bool(words) and words[0][0] == LEADING
        factors = [each for word in words for each in word][self.has_leading :]
        if bad := [each for each in factors if not _FACTOR.fullmatch(each)]:
            raise BadValue(
                f"cannot read {bad[0]!r} in the axes {text!r}; write names, numbers and products between "
                'spaces, with any "..." first, as in "... heads 2*half"'
            )
        self.names = [each for each in factors if not each.isdigit()]
        self.dimensions = [tuple(int(each) if each.isdigit() else each for each in word) for word in words]
        self._repeats = self.dimensions.pop(0)[1:] if self.has_leading else ()

    def spelt_out(self, count: int) -> list[Factors]:
        leading: list[Factors] = [(f"{LEADING}{index}",) for index in range(count * self.has_leading)]
        return [*leading[:-1], *(last + self._repeats for last in leading[-1:]), *self.dimensions]


class Shapes:
    """Every tensor's pattern, the main tensor first, with the rules of their axes."""

    def __init__(self, patterns: Mapping[str, Pattern], rules: Sequence[AxisRule]) -> None:
        self.patterns, self._rules = patterns, {each.name: each for each in rules}
        self.names = list(dict.fromkeys(name for pattern in patterns.values() for name in pattern.names))
        # By default, the main tensor's axes before its last are the batch.
        main = next(iter(patterns.values()))
        batch = set(main.names) - set(main.dimensions[-1] if main.dimensions else ())
        roles = {name: self.rule(name).role or ("rows" if name in batch else "width") for name in self.names}
        widths = [name for name in self.names if roles[name] == "width" and not self.rule(name).listed]
        self.widths = widths or [name for name in self.names[-1:] if name not in self._rules]

        twins = [name for each in rules for name in (each.usually, each.sometimes) if name]
        if unknown := [name for name in [*self._rules, *twins] if name not in [*self.names, LEADING]]:
            raise BadValue(f"no tensor has an axis {unknown[0]!r}; the axes are {', '.join(self.names)}")
        if chained := [name for name in twins if self.rule(name).usually or self.rule(name).sometimes]:
            raise BadValue(f"another axis follows {chained[0]!r}, so that one cannot follow an axis itself")
        for factors in [each for pattern in patterns.values() for each in pattern.spelt_out(1)]:
            if len([each for each in factors if isinstance(each, str) and not self.rule(each).listed]) > 1:
                raise BadValue(
                    "only one factor of a product can be drawn freely; list the sizes of the others, "
                    f"as in axis({factors[-1]!r}, [2, 1, 4])"
                )

    def rule(self, name: str) -> AxisRule:
        key = LEADING if name.startswith(LEADING) else name
        return self._rules.get(key) or AxisRule(key)

    def leading(self, shapes: Mapping[str, Sized]) -> int | None:
        """How many axes "..." stands for, if one of these tensors shows it."""
        for name, pattern in self.patterns.items():
            if name in shapes and pattern.has_leading and not pattern.broadcast:
                return max(len(shapes[name]) - len(pattern.dimensions), 0)
        return None

    def check(self, shapes: Mapping[str, Shape]) -> None:
        """Raises ValueError unless one size for each axis gives all of `shapes`."""
        spelt = {name: self.patterns[name].spelt_out(self.leading(shapes) or 0) for name in shapes}
        sizes: dict[str, int] = {}
        whole = [name for name in shapes if not self.patterns[name].broadcast]
        found = [pair for name in whole for pair in zip(spelt[name][::-1], shapes[name][::-1], strict=False)]
        for factors, size in sorted(found, key=lambda pair: len(pair[0])):
            unknown = [each for each in factors if isinstance(each, str) and each not in sizes]
            if len(unknown) == 1 and (rest := _size(factors, sizes | {unknown[0]: 1})):
                sizes[unknown[0]] = size // rest
        for name, shape in shapes.items():
            pattern, wanted = self.patterns[name], [_size(factors, sizes) for factors in spelt[name]]
            has_rank = len(shape) <= len(wanted) if pattern.broadcast else len(shape) == len(wanted)
            pairs = zip(shape[::-1], wanted[::-1], strict=False)
            wrong = {size for size, right in pairs if right not in (size, None)}
            if not has_rank or (wrong - {1} if pattern.broadcast else wrong):
                listed = ", ".join(str(size or "_") for size in wanted)
                raise BadValue(f"{name} has shape {shape}, but here its axes {pattern.text!r} are ({listed})")


class DrawnAxes:
    """One case's `shapes`, and for each tensor the axis `along` which its values are laid out."""

    def __init__(self, described: Shapes, plan: Plan, options: Mapping[str, object]) -> None:
        self._described, self._plan, self._options = described, plan, options
        self._axes: dict[str, Axis | int] = {}
        count, counts = described.leading(plan.space.pins), described.rule(LEADING).counts
        named = [len(each.dimensions) for each in described.patterns.values() if each.has_leading]
        if count is None and named:
            count = plan.choose("rank", sorted(named[0] + n for n in counts)) - named[0]
        spelt = {name: self._dimensions(name, count or 0) for name in described.patterns if plan.has(name)}
        self._pins = [
            (factors, allowed)
            for name, pin in plan.space.pins.items()
            for factors, allowed in zip(spelt.get(name, [])[::-1], pin[::-1], strict=False)
            if allowed is not None
        ]
        unsettled = [name for name in described.widths if not any(len(p) == 1 for p in self._pinned(name))]
        self._lead = plan.choose(LEAD_CHOICE, unsettled or [""])

        tensors = {name: list(map(self._product, dimensions)) for name, dimensions in spelt.items()}
        axes = list(dict.fromkeys(each for each in self._axes.values() if isinstance(each, Axis)))
        rows = [each for each in axes if each.role == "rows"]
        # An intermediate, such as the logits of a linear layer, can pair the batch with any other axis.
        self.shapes = plan.shapes(tensors, [[*rows, each] for each in axes if each not in rows])
        self.along = {
            name: next((index for index, factors in enumerate(dimensions) if self._lead in factors), -1)
            for name, dimensions in spelt.items()
        }

    def _dimensions(self, tensor: str, leading: int) -> list[Factors]:
        """One that broadcasts may have size 1 anywhere, and lack its first dimensions."""
        pattern, plan = self._described.patterns[tensor], self._plan
        full = pattern.spelt_out(leading)
        if not pattern.broadcast:
            return full
        if (pin := plan.space.pins.get(tensor)) is not None:
            repeated = [allowed is not None and 1 in allowed for allowed in pin]
        else:
            least = min(len(full), 2)
            rank = plan.choose(f"rank {tensor}", [len(full)] * 3 + [least, *range(least, len(full))])
            odds = {at: 7 if at == len(full) - 1 else 2 for at in range(len(full) - rank, len(full))}
            repeated = [plan.choose(f"repeat {tensor} {at}", [False] * n + [True]) for at, n in odds.items()]
        pairs = zip(full[::-1], repeated[::-1], strict=False)
        return [(1,) if is_repeated else factors for factors, is_repeated in pairs][::-1]

    def _product(self, factors: Factors) -> Axis | int:
        parts = [self._axis(each) if isinstance(each, str) else each for each in factors]
        times = math.prod(each for each in parts if isinstance(each, int))
        return next((times * each for each in parts if isinstance(each, Axis)), times)

    def _axis(self, name: str) -> Axis | int:
        if name not in self._axes:
            twin = None if self._pinned(name) else self._twin(self._described.rule(name))
            self._axes[name] = self._axis(twin) if twin else self._new_axis(name)
        return self._axes[name]

    def _twin(self, rule: AxisRule) -> str | None:
        """The axis that this one equals in this case, if any."""
        plan, choice = self._plan, f"{rule.name} is {rule.usually or rule.sometimes}"
        if rule.usually and (self._pinned(rule.usually) or plan.choose(choice, [True] * 7 + [False])):
            return rule.usually
        is_too_large = plan.scenario.width**2 > 8 * _ROOMY or plan.scenario.rows > plan.scenario.width
        if rule.sometimes and plan.choose(choice, [False, False, True], False if is_too_large else None):
            return rule.sometimes
        return None

    def _new_axis(self, name: str) -> Axis | int:
        rule, plan, pins = self._described.rule(name), self._plan, self._pinned(name)
        if rule.when and not self._options[rule.when]:
            return 1
        if rule.listed:
            if any(factors[0] == name for factors, _ in self._pins):
                return Axis(name, "free", among=rule.listed)
            sizes = rule.listed
            if pins and len(pins[0]) == 1:  # a later factor of a pinned size, which it must divide
                sizes = [each for each in range(1, 1025) if not max(pins[0][0], 1) % each]
            is_large = plan.scenario.width * plan.scenario.rows > _ROOMY
            return plan.choose(f"size {name}", sizes, sizes[0] if is_large else None)
        is_width = name in self._described.widths
        sizes = rule.sizes or range(1 if is_width else 0, LADDER[-1] + 1)
        among = [size for size in MINOR_SIZES if size in sizes] or sizes[:1]
        role: Any = ("width" if name == self._lead else "free") if is_width else rule.role or "rows"
        return Axis(name, role, sizes[0], sizes[-1], among)

    def _pinned(self, name: str) -> list[range]:
        return [allowed for factors, allowed in self._pins if name in factors]


def _size(factors: Factors, sizes: Mapping[str, int]) -> int | None:
    if any(isinstance(each, str) and each not in sizes for each in factors):
        return None
    return math.prod(each if isinstance(each, int) else sizes[each] for each in factors)
