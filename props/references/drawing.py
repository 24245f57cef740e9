"""The cases of a reference: its example's tensors, at the sizes and values that it takes."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ulpcheck.oracles.formats import FLOATS, Array, Shape
from ulpcheck.props.cases import limits, scanning
from ulpcheck.props.cases.axes import LEAD_CHOICE
from ulpcheck.props.cases.case import MODERATE_BINADES, TensorRecipe
from ulpcheck.props.cases.layouts import VARIANTS, Placement, place
from ulpcheck.props.cases.limits import Limits
from ulpcheck.props.cases.operator import Sampling, plain
from ulpcheck.props.cases.plan import EXAMPLE_CHOICE, Plan, Scenario, spelt_out
from ulpcheck.props.cases.sizes import USUAL_BUDGET, Axes, Axis
from ulpcheck.props.cases.ties import many_ties
from ulpcheck.props.cases.values import WELL_MIXED, Stream, edges
from ulpcheck.props.references.axes import Tie
from ulpcheck.props.references.observed import Observed
from ulpcheck.props.references.scans import Proportions
from ulpcheck.props.references.structures import PATTERNS, UNEVEN, Pages, Slots, Structure
from ulpcheck.props.references.values import ALL_DISTINCT
from ulpcheck.props.verdicts.account import WARNING
from ulpcheck.props.verdicts.ordinary import looks_well_mixed

AS_IN_THE_EXAMPLE, MASK = "the example's", "a mask"
_IS_EXAMPLE = "is the example"
# A token spells out a tensor that is kept, up to this size. For a larger one it needs the example.
MOST_SPELT = 2**13
_EXTREMES = ("amax", "amin", "max", "min")
_MINOR_SIZES = (2, 3, 4, 5, 8, 1, 17, 33)
_ELEMENTS_IN_ALL = 2**21  # of a drawn case's intermediates
_PATTERN, _UNWRITTEN = "pattern", "has unwritten slots"
_BY_A_STRATEGY = "To vary them, pass a Hypothesis strategy of examples as example="
_TURNING = ("topk", "sort", "argmax", "argmin")


@dataclass(frozen=True)
class Drawing:
    arrays: Mapping[str, Array]  # the example's
    observed: Observed
    ties: Sequence[Tie]
    scales: Mapping[str, int]  # of the floating-point tensors that are drawn
    kept: Sequence[str] = ()
    domains: Mapping[str, Limits] = field(default_factory=dict)
    forms: Mapping[str, str] = field(default_factory=dict)  # of the indices that are drawn
    unasked: Sequence[str] = ()  # those of `kept` that the user did not ask to keep
    # Other values for the options that it only computes with.
    numbers: Mapping[str, Sequence[float]] = field(default_factory=dict)
    later: Mapping[str, Array] = field(default_factory=dict)  # integer state, after one call of the reference
    gates: Mapping[str, Limits] = field(default_factory=dict)  # the domains in which a recurrence is stable
    proportions: Proportions | None = None  # of a recurrence
    structures: Sequence[Structure] = ()
    examples: Sequence[Mapping[str, Any]] = ()  # of the user's strategy: the arrays and options of each
    is_alone: bool = False  # the example is the only case

    @cached_property
    def decided(self) -> dict[str, str]:
        """The arguments that a structure or the strategy decides, each with what it is."""
        given = (
            [n for n in self.examples[0] if n not in self.scales and n not in self.later]
            if self.examples
            else []
        )
        return dict.fromkeys(given, "") | {n: kind for x in self.structures for n, kind in x.kinds.items()}

    @cached_property
    def _free(self) -> list[Tie]:
        return [each for each in self.ties if not each.pinned]

    def sampling(self) -> Sampling:
        shapes = {name: each.shape for name, each in self.arrays.items()}
        scenarios = tuple(self._scenarios())
        return Sampling(
            self._plan, scenarios, example=self._example(), shapes=shapes, structured=(*self.decided,)
        )

    def _plan(self, plan: Plan) -> None:
        shapes, along, given = self._from_the_strategy(plan) if self.examples else self._sized(plan)
        if plan.choose(_IS_EXAMPLE, [False, True], False):
            self._options(plan, {})
            return self._keep_all(
                plan, {n: x.shape for n, x in self.arrays.items()} if self.examples else shapes
            )
        structured, unread = self._structured(plan, shapes)
        given |= structured
        self._options(plan, given)
        may_leave = bool(self.domains.keys() - plan.space.limits.keys())
        is_outside = may_leave and plan.choose(
            "outside", [False] * 7 + [True], None if plan.scenario.values != WELL_MIXED else False
        )
        is_empty = any(0 in each for each in shapes.values())
        plan.is_tentative |= is_outside or (is_empty and not self.examples)
        for name, shape in shapes.items():
            if name in plan.space.fixed:
                plan.tensor(name, shape, form="")
            elif name in given:
                plan.require(_fits(plan, name, shape), f"{name} would have shape {shape}")
                span = plan.space.limits.get(name, (None, None))
                plan.require(limits.holds(span, given[name]), f"{name} is outside its range")
                plan.keep(name, _kept(given[name], is_spelt=True))
            elif name in self.kept:
                self._keep(plan, name, shape)
            elif name in self.scales:
                domains = {**({} if is_outside else self.domains), **self.gates}
                domain: Any = domains.get(name) or ()
                traits: dict[str, Any] = (
                    {"unwritten": unread[name], "is_distinct": True} if name in unread else {}
                )
                plan.tensor(
                    name,
                    shape,
                    along.get(name, -1),
                    form="",
                    scale=self._scale(name, shape),
                    limits=domain,
                    **traits,
                )
            elif self.arrays[name].dtype == bool:
                plan.tensor(name, shape, families=["masked", "masked_block"], form=MASK)
            else:
                plan.tensor(name, shape, families=["normal"], **self._indices(plan, name, shapes))

    def _scale(self, name: str, shape: Shape) -> int:
        """A wider layer has smaller weights, so that its logits are no larger than the example's."""
        if (axis := self.observed.fan_ins.get(name)) is None:
            return self.scales[name]
        growth = max(shape[axis] / max(self.arrays[name].shape[axis], 1), 1)
        return self.scales[name] - round(math.log2(growth) / 2)

    def _options(self, plan: Plan, given: Mapping[str, Any]) -> None:
        for name, option in plan.space.operator.options.items():
            values = [option.default, *self.numbers.get(name, ())]
            is_free = name not in plan.space.fixed and name not in plan.space.limits
            if name in given:
                value = plain(given[name])
            else:
                value = plan.choose(f"other {name}", values if is_free else values[:1], option.default)
                plan.is_tentative |= value != option.default
            plan.option(name, [value])

    def _from_the_strategy(self, plan: Plan) -> tuple[dict[str, Shape], dict[str, int], dict[str, Any]]:
        example = self.examples[plan.choose(EXAMPLE_CHOICE, range(len(self.examples)))]
        return {name: example[name].shape for name in self.arrays}, {}, {n: example[n] for n in self.decided}

    def _structured(
        self, plan: Plan, shapes: Mapping[str, Shape]
    ) -> tuple[dict[str, Array], dict[str, Slots]]:
        """Each structure's arguments; and in some cases, the slots that it leaves unread."""
        given, unread = dict[str, Array](), dict[str, Slots]()
        for each in self.structures:
            stream = Stream(plan.choose("structure seed", range(2**10)), "structure")
            given |= each.drawn(shapes, plan.choose(_PATTERN, PATTERNS), stream)
            # Training pads with numbers, but nothing initialises a cache.
            if isinstance(each, Pages) or not plan.space.backward:
                unread |= {n: x for n, x in each.unread(shapes, given).items() if 0 < len(x[1]) <= MOST_SPELT}
        has_nan = bool(unread) and plan.choose(_UNWRITTEN, [False, False, True])
        return given, unread if has_nan else {}

    def _sized(self, plan: Plan) -> tuple[dict[str, Shape], dict[str, int], dict[str, Any]]:
        """Each tensor's shape, and the axis that its families of values lie along."""
        first = next(iter(self.arrays))
        batch = [
            t for t in self._free if any((first, at) in t.places for at in range(self.arrays[first].ndim - 1))
        ]
        widths = [each for each in self._free if each not in batch]
        # A batch axis may be one that the reference reduces along, as attention does its tokens.
        turns = [each.name for each in widths * 3 + batch[::-1]]
        lead = plan.choose(LEAD_CHOICE, turns or [""])
        axes = {
            each: _axis(each, "width" if each.name == lead else "rows" if each in batch else "free")
            for each in self._free
        }
        by_place: dict[Any, Axis | int] = {
            place: axes.get(t, t.size) for t in self.ties for place in t.places
        }
        tensors = {
            name: [by_place[name, at] for at in range(each.ndim)] for name, each in self.arrays.items()
        }
        leading = [place for tie in self._free if tie.name == lead for place in tie.places]
        return plan.shapes(tensors, self._work(axes), self._budget), dict(reversed(leading)), {}

    def _keep_all(self, plan: Plan, shapes: Mapping[str, Shape]) -> None:
        """The example itself, unless the user's keywords rule it out."""
        for name, shape in shapes.items():
            span = plan.space.limits.get(name, (None, None))
            plan.require(limits.holds(span, self.arrays[name]), f"{name} is outside its range")
            if name in plan.space.fixed:
                plan.tensor(name, shape, form="")
            else:
                self._keep(plan, name, shape, is_example=True)

    def _keep(self, plan: Plan, name: str, shape: Shape, is_example: bool = False) -> None:
        array = self.arrays[name]
        plan.require(shape == array.shape and _fits(plan, name, shape), f"{name} keeps its shape")
        together = self.arrays.values() if is_example and name not in self.kept else [array]
        if name in self.later and not is_example and plan.choose("after one call", [False, True]):
            array = self.later[name]
        recipe = _kept(array, is_spelt=sum(each.size for each in together) <= MOST_SPELT)
        if is_example and not plan.space.operator.tensors[name].is_dense:
            recipe = replace(recipe, **_layout_like(array, plan.space.layouts))
        plan.keep(name, recipe)

    def _indices(self, plan: Plan, name: str, shapes: Mapping[str, Shape]) -> dict[str, Any]:
        uses = [each for each in self.observed.uses[name] if each]
        along = [shapes[tie.places[0][0]][tie.places[0][1]] for tie in self._free if name in tie.indices]
        below = min(along or [each.below for each in uses] or [1])
        ignored = self._ignored(name)
        places, form = edges(math.prod(shapes[name])), self.forms.get(name, "")
        specials = [(at, ignored[0]) for at in places[1::2] if ignored]
        if (
            plan.scenario.usual and not form
        ):  # a long axis has few indices, which chance would keep from its edges
            specials += zip(places[::2], edges(below), strict=False)
        distinct = math.prod(shapes[name] if form == ALL_DISTINCT else shapes[name][-1:]) if form else 0
        plan.require(distinct <= below, f"{name} cannot have so many distinct indices")
        return {
            "is_distinct": bool(form),
            "form": form,
            "limits": (0, max(below - 1, 0)),
            "specials": tuple((at, float(index)) for at, index in specials),
        }

    def _ignored(self, name: str) -> list[int]:
        """The targets that a kernel is known to be meant to ignore."""
        uses = [each for each in self.observed.uses[name] if each]
        return [
            x.ignored
            for x in uses
            if x.ignored is not None and (x.names_ignored or x.ignored in self.arrays[name])
        ]

    def _work(self, axes: Mapping[Tie, Axis]) -> list[Axes]:
        """For each way in which an intermediate grows, the largest."""
        largest: dict[tuple[Axis, ...], int] = {}
        for at, (_, elements) in enumerate(self.observed.sizes):
            factors = [tie for tie in axes for _ in range(tie.powers[at] if tie.powers else 1)]
            key, constant = (
                tuple(axes[each] for each in factors),
                elements / math.prod(each.size for each in factors),
            )
            largest[key] = max(largest.get(key, 1), round(constant))
        return [[constant, *key] for key, constant in largest.items()]

    @property
    def _own_sizes(self) -> dict[str, Any]:
        return {f"size {each.name}": each.size // each.step for each in self._free}

    def _example(self) -> Scenario:
        """Its upstream gradients are well mixed only if it is, since that turns the statistical rules on."""
        family = WELL_MIXED if looks_well_mixed(self.arrays.items()) else "constant"  # beside normal ones
        return Scenario(2, 2, family, prefer=self._own_sizes | {_IS_EXAMPLE: True})

    def _scenarios(self) -> Iterator[Scenario]:
        """The example's own sizes, and then each axis long in turn."""
        own = self._own_sizes | {"outside": False}
        yield from (Scenario(2, 2, values, prefer=own) for values in (WELL_MIXED, "normal"))
        for pattern in dict.fromkeys(PATTERNS if self.structures else ()):
            yield Scenario(2, 2, WELL_MIXED, prefer=own | {_PATTERN: pattern, _UNWRITTEN: pattern == UNEVEN})
            yield Scenario(8, 131, WELL_MIXED, prefer={_PATTERN: pattern})
        for name, others in self.numbers.items():  # an epsilon shows only beside small values
            for value, family in itertools.product(others, (WELL_MIXED, "near_zero")):
                yield Scenario(2, 2, family, prefer=own | {f"other {name}": value})
        for tie in self._free:
            yield Scenario(1025, 3, WELL_MIXED, prefer={LEAD_CHOICE: tie.name})
            if len(self._free) > 2:  # several tiles each way
                yield Scenario(72, 300, "exact", others="exact", prefer={LEAD_CHOICE: tie.name})
        if any(name in _EXTREMES for name, _ in self.observed.sizes):
            least = {f"size {t.name}": 1 for t in self._free} | {
                f"values {n}": "constant" for n in self.scales
            }
            yield from (many_ties(f"size {t.name}", least | {LEAD_CHOICE: t.name}) for t in self._free)
        if any(
            name in _TURNING for name, _ in self.observed.sizes
        ):  # short ties, which can be tried each way
            yield from (
                Scenario(width, 3, "ties", 8, prefer={"outside": False}) for width in (3, 4, 6, 8, 12)
            )
        if self.domains:
            yield from (
                Scenario(9, 4, name, others=name, prefer={"outside": False}) for name in ("exact", "needle")
            )

    @cached_property
    def _budget(self) -> range:
        """A long reference has many intermediates, so each must be smaller."""
        sizes = [size for _, size in self.observed.sizes]
        most = min(_ELEMENTS_IN_ALL * max([1, *sizes]) // max(sum(sizes), 1), USUAL_BUDGET.stop)
        return range(min(USUAL_BUDGET.start, most), most)

    def notes(self) -> Iterator[str]:
        free = [f"{t.name} in steps of {t.step}" if t.step > 1 else t.name for t in self._free]
        pinned = [f"{_short(each)} at {each.size} ({each.pinned})" for each in self.ties if each.pinned]
        axes = f"axes that vary: {', '.join(free) or 'none'}"
        if self.examples:
            yield f"sizes, integers and options are those of {len(self.examples)} examples of the strategy"
        else:
            yield f"{axes}; pinned: {', '.join(pinned)}" if pinned else axes
        if self.structures:
            yield f"drawn with their structure: {', '.join(f'{n} as {x}' for n, x in self.decided.items())}"
        if self.kept:
            kept = f"kept as in the example: {', '.join(self.kept)}"
            yield f"{WARNING}{kept}; no other values were tried. {_BY_A_STRATEGY}" if self.unasked else kept
        for name, uses in self.observed.uses.items():
            if any(each and each.ignored is not None for each in uses) and not self._ignored(name):
                yield f"{name} has no ignored target, since the example has none"
        for tie in [each for each in self._free if each.is_equal_by_chance]:
            yield f"{WARNING}{tie.name} were only tried equal; to part them, give the example other sizes"
        for name in [name for name, form in self.forms.items() if form]:
            yield f"{WARNING}{name} was drawn without repeats, as in the example; to try them, give it one"
        for name, domain in self.domains.items():
            where = "where the reference is finite; values= sets its range"
            yield f"{name} is mostly drawn {_span(domain)}, {where}"
        yield f"left out: {'; '.join(self._left_out())}; values= sets a tensor's range"

    def _left_out(self) -> Iterator[str]:
        yield f"magnitudes below 2^{MODERATE_BINADES[0]} or above 2^{MODERATE_BINADES[1]} times the example's"
        if self.proportions:
            stable = ", ".join(f"{name} is {_span(domain)}" for name, domain in self.gates.items())
            yield "cases in which the recurrence explodes" + (f", so {stable}" if stable else "")


def _span(domain: Limits) -> str:
    low, high = domain
    if low is None or high is None:
        return f"at most {high}" if low is None else f"at least {low}"
    return f"from {low} to {high}"


def _short(tie: Tie) -> str:
    more = len(tie.places) - 3
    return replace(tie, places=tie.places[:3]).name + (f" and {more} more" if more > 0 else "")


def _axis(tie: Tie, role: Any) -> Axis:
    least, most = tie.least // tie.step, tie.most // tie.step
    among = [each for each in _MINOR_SIZES if least <= each <= most] or [least]
    least = least if role == "rows" else max(least, 1)
    return Axis(
        tie.name,
        role,
        least,
        max(most, tie.size // tie.step),
        among,
        tie.step,
    )


def _fits(plan: Plan, name: str, shape: Shape) -> bool:
    pin = plan.space.pins.get(name, (None,) * len(shape))
    return len(pin) == len(shape) and all(
        each is None or size in each for each, size in zip(pin, shape, strict=True)
    )


def _kept(array: Array, is_spelt: bool) -> TensorRecipe:
    """One that is not spelt out has a digest for its level, so that no other example can stand in for it."""
    is_odd = array.dtype.name in FLOATS and not np.isfinite(array).all()
    if is_spelt:
        return replace(spelt_out(array), kept=True, nonfinite=is_odd)
    recipe = TensorRecipe(array.shape, array.dtype.name, (*range(array.ndim),), "constant", digest(array))
    return replace(recipe, form=AS_IN_THE_EXAMPLE, kept=True, nonfinite=is_odd)


def digest(array: Array) -> int:
    return scanning.checksum(array) % 2**29 + 1


def _layout_like(array: Array, layouts: Sequence[str]) -> dict[str, Any]:
    """The first that has its strides, if one has."""
    strides = tuple(each // array.itemsize for each in array.strides)
    for layout, variant in itertools.product(layouts, range(VARIANTS)):
        if place(layout, array.shape, variant) == Placement(strides):
            return {"layout": layout, "variant": variant}
    return {}
