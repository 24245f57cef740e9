"""The cases of a reference: its example's tensors, at the sizes and values that it takes."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from textwrap import shorten
from typing import Any

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import FLOATS, Array, Shape
from ulpcheck.props.cases import dtypes, limits, scanning
from ulpcheck.props.cases.axes import LEAD_CHOICE
from ulpcheck.props.cases.case import MODERATE_BINADES, TensorRecipe
from ulpcheck.props.cases.layouts import VARIANTS, Placement, place
from ulpcheck.props.cases.limits import Limits
from ulpcheck.props.cases.operator import Sampling, plain
from ulpcheck.props.cases.plan import EXAMPLE_CHOICE, Plan, Scenario, spelt_out
from ulpcheck.props.cases.request import Request
from ulpcheck.props.cases.sizes import USUAL_BUDGET, Axes, Axis
from ulpcheck.props.cases.ties import many_ties
from ulpcheck.props.cases.values import WELL_MIXED, Stream, edges
from ulpcheck.props.references import values
from ulpcheck.props.references.axes import Explorer, Tie
from ulpcheck.props.references.example_run import ExampleRun
from ulpcheck.props.references.recognising import Recogniser
from ulpcheck.props.references.structures import PATTERNS, UNEVEN, Pages, Shapes, Slots
from ulpcheck.props.verdicts.account import WARNING
from ulpcheck.props.verdicts.ordinary import looks_well_mixed

AS_IN_THE_EXAMPLE, MASK = "the example's", "a mask"
_IS_EXAMPLE, _OUTSIDE, _PATTERN, _UNWRITTEN = "is the example", "outside", "pattern", "has unwritten slots"
# A token spells out a tensor that is kept, up to this size. For a larger one it needs the example.
_MOST_SPELT = 2**13
_ELEMENTS_IN_ALL = 2**21  # of a drawn case's intermediates
_BY_A_STRATEGY = "To vary them, pass a Hypothesis strategy of examples as example="


class Drawing:
    """`examples` have the arguments of a strategy's. With `is_alone` the example is the only case.

    It keeps nothing of `run` but plain data, since it is sent to workers and outlives the run.
    """

    def __init__(
        self, run: ExampleRun, asked: Request, examples: Sequence[Mapping[str, Any]], is_alone: bool
    ) -> None:
        arrays, call, uses = run.arrays, run.call, run.observed.uses
        self.observed, self.is_alone, self.masks = run.observed, is_alone, asked.masks
        self.examples = [{**arrays, **call.options, **each} for each in ([{}] if is_alone else examples)]
        self.pins, named = asked.pins(next(iter(run.example.tensors)), arrays), [*asked.values, *asked.fixed]

        # Integers and masks are decided by a structure or the strategy, drawn as indices, or else kept.
        unknown = [name for name in uses if not values.can_be_drawn(arrays[name], uses[name])]
        self._structures = [] if self.examples else Recogniser(run).structures(unknown, asked.kept)
        self._kinds = {name: kind for each in self._structures for name, kind in each.kinds.items()}
        uses |= {name: [None] for name in self._kinds if name in uses}
        of_examples = [name for name in [*uses, *call.options] if name not in call.buffers]
        decided = of_examples if self.examples else [*self._kinds]
        undrawn = [name for name in unknown if name not in [*named, *decided]]
        self._unasked = [name for name in undrawn if name not in call.buffers]
        self._kept = [name for name in arrays if name in [*asked.kept, *undrawn]]
        indices = [name for name in uses if name not in [*self._kept, *named, *decided]]
        self._forms = {n: values.distinctness(arrays[n]) for n in indices if not values.are_lookups(uses[n])}
        # State that starts at zero would hide a kernel that overwrites what it should add to.
        state = [name for name in call.updated if name in undrawn and arrays[name].size <= _MOST_SPELT]
        after = run.natively({}) if state else None
        self._later = {name: dtypes.as_array(name, after[name]) for name in state} if after else {}

        floating = [name for name in arrays if name not in [*self._kept, *uses]]
        if not floating:
            raise BadValue("every floating-point tensor keeps its values, so nothing is drawn; use judge")
        self.arrays = {floating[0]: arrays[floating[0]]} | arrays  # a case is mainly about its first
        self.scales = {name: 0 if is_alone else values.scale_of(arrays[name]) for name in floating}
        unranged = {name: each for name, each in self.scales.items() if name not in named and not is_alone}
        self.proportions, self._gates = values.stable(run, unranged)
        self._domains = values.domains(run, {n: x for n, x in unranged.items() if n not in self._gates})

        self._ties = [] if self.examples else Explorer(run, self.pins, self._kept, self._structures).ties()
        self._free = [each for each in self._ties if not each.pinned]
        options = [name for name in call.options if name not in [*asked.kept, *decided]]
        self._numbers = {name: others for name in options if (others := values.other_numbers(run, name))}
        varied = [] if is_alone else [*self._numbers, *decided]
        self.unvaried = [*self._kept, *(name for name in call.options if name not in varied)]

    def sampling(self) -> Sampling:
        """The example's upstream gradients are well mixed only if it is, since that turns statistics on."""
        own = {f"size {each.name}": each.size // each.step for each in self._free}
        family = WELL_MIXED if looks_well_mixed(self.arrays.items()) else "constant"  # beside normal ones
        return Sampling(
            self._plan,
            tuple(self._scenarios(own | {_OUTSIDE: False})),
            example=Scenario(2, 2, family, prefer=own | {_IS_EXAMPLE: True}),
            shapes={name: each.shape for name, each in self.arrays.items()},
            structured=tuple(self._kinds or self._of_the_strategy),
        )

    @property
    def _of_the_strategy(self) -> list[str]:
        """The arguments whose values it decides."""
        return [x for x in self.examples[0] if x not in self.scales | self._later] if self.examples else []

    def _plan(self, plan: Plan) -> None:
        if self.examples:
            example = self.examples[plan.choose(EXAMPLE_CHOICE, range(len(self.examples)))]
            shapes, along = {name: example[name].shape for name in self.arrays}, dict[str, int]()
        else:
            shapes, along = self._sized(plan)
        given = {name: example[name] for name in self._of_the_strategy}
        if plan.choose(_IS_EXAMPLE, [False, True], False):
            return self._plan_the_example(plan, shapes)
        unwritten = self._add_structures(plan, shapes, given)
        self._options(plan, given)
        may_leave = bool(self._domains.keys() - plan.space.limits.keys())
        wish = False if plan.scenario.values == WELL_MIXED else None
        is_outside = may_leave and plan.choose(_OUTSIDE, [False] * 7 + [True], wish)
        plan.is_tentative |= is_outside or (not self.examples and any(0 in each for each in shapes.values()))
        domains = self._gates | ({} if is_outside else self._domains)
        for name, shape in shapes.items():
            if name in given:
                _keep(plan, name, given[name], is_spelt=True)
            elif name in self._kept:
                is_later = name in self._later and plan.choose("after one call", [False, True])
                array = self._later[name] if is_later else self.arrays[name]
                _keep(plan, name, array, is_spelt=array.size <= _MOST_SPELT)
            elif name in self.scales:
                traits: dict[str, Any] = {"limits": domains.get(name, ()), "scale": self._scale(name, shape)}
                traits |= {"unwritten": unwritten.get(name, ()), "is_distinct": name in unwritten}
                plan.tensor(name, shape, along.get(name, -1), form="", **traits)
            elif self.arrays[name].dtype == bool:
                plan.tensor(name, shape, families=["masked", "masked_block"], form=MASK)
            else:
                self._add_indices(plan, name, shapes)

    def _plan_the_example(self, plan: Plan, shapes: Shapes) -> None:
        """With its own values and layouts, unless the user's keywords rule it out."""
        self._options(plan, {})
        is_small = sum(each.size for each in self.arrays.values()) <= _MOST_SPELT
        for name, array in self.arrays.items():
            plan.require(bool(self.examples) or shapes[name] == array.shape, f"{name} keeps its shape")
            layouts = () if plan.space.operator.tensors[name].is_dense else plan.space.layouts
            _keep(plan, name, array, is_small, **_layout_like(array, layouts))

    def _sized(self, plan: Plan) -> tuple[dict[str, Shape], dict[str, int]]:
        """Each tensor's shape, and the axis that its families of values lie along."""
        first, array = next(iter(self.arrays.items()))
        batch = [tie for tie in self._free if any((first, at) in tie.places for at in range(array.ndim - 1))]
        widths = [tie for tie in self._free if tie not in batch]
        # A batch axis may be one that the reference reduces along, as attention does its tokens.
        lead = plan.choose(LEAD_CHOICE, [tie.name for tie in widths * 3 + batch[::-1]] or [""])
        roles = dict.fromkeys(widths, "free") | dict.fromkeys(batch, "rows")
        axes = {tie: tie.axis("width" if tie.name == lead else roles[tie]) for tie in self._free}
        sizes = {place: axes.get(tie, tie.size) for tie in self._ties for place in tie.places}
        tensors = {name: [sizes[name, at] for at in range(x.ndim)] for name, x in self.arrays.items()}
        shapes = plan.shapes(tensors, *self._work(axes))
        return shapes, {name: at for tie in self._free if tie.name == lead for name, at in tie.places[::-1]}

    def _work(self, axes: Mapping[Tie, Axis]) -> tuple[list[Axes], range]:
        """For each way in which an intermediate grows, the largest; and the budget that they share."""
        sizes, largest = [size for _, size in self.observed.sizes], dict[tuple[Axis, ...], int]()
        for at, size in enumerate(sizes):
            factors = [tie for tie in axes for _ in range(tie.powers[at] if tie.powers else 1)]
            key = tuple(axes[tie] for tie in factors)
            largest[key] = max(largest.get(key, 1), round(size / math.prod(tie.size for tie in factors)))
        most = min(_ELEMENTS_IN_ALL * max([1, *sizes]) // max(sum(sizes), 1), USUAL_BUDGET.stop)
        return [[size, *key] for key, size in largest.items()], range(min(USUAL_BUDGET.start, most), most)

    def _add_structures(self, plan: Plan, shapes: Shapes, given: dict[str, Any]) -> dict[str, Slots]:
        """Their arguments go into `given`. It returns the slots that are to hold NaN."""
        unread: dict[str, Slots] = {}
        for each in self._structures:
            stream = Stream(plan.choose("structure seed", range(2**10)), "structure")
            given |= each.drawn(shapes, plan.choose(_PATTERN, PATTERNS), stream)
            # Training pads with numbers, but nothing initialises a cache.
            if isinstance(each, Pages) or not plan.space.backward:
                unread |= each.unread(shapes, given)
        unread = {name: slots for name, slots in unread.items() if 0 < len(slots[1]) <= _MOST_SPELT}
        return unread if bool(unread) and plan.choose(_UNWRITTEN, [False, False, True]) else {}

    def _options(self, plan: Plan, given: Mapping[str, Any]) -> None:
        for name, option in plan.space.operator.options.items():
            value = plain(given.get(name, option.default))
            if name in self._numbers and name not in plan.space.limits:
                value = plan.choose(f"other {name}", [value, *self._numbers[name]], value)
                plan.is_tentative |= value != option.default
            plan.option(name, [value])

    def _scale(self, name: str, shape: Shape) -> int:
        """A wider layer has smaller weights, so that its logits are no larger than the example's."""
        if (axis := self.observed.fan_ins.get(name)) is None:
            return self.scales[name]
        growth = max(shape[axis] / max(self.arrays[name].shape[axis], 1), 1)
        return self.scales[name] - round(math.log2(growth) / 2)

    def _add_indices(self, plan: Plan, name: str, shapes: Shapes) -> None:
        shape, form = shapes[name], self._forms.get(name, "")
        along = [shapes[x][axis] for tie in self._free if name in tie.indices for x, axis in tie.places]
        below = min(along or [use.below for use in self.observed.uses[name] if use] or [1])
        distinct = math.prod(shape if form == values.ALL_DISTINCT else shape[-1:])
        plan.require(not form or distinct <= below, f"{name} cannot have so many distinct indices")
        places = edges(math.prod(shape))
        specials = [(at, float(index)) for at in places[1::2] for index in self._ignored(name)[:1]]
        if plan.scenario.usual and not form:  # chance would keep a long axis's few indices from its edges
            specials += zip(places[::2], map(float, edges(below)), strict=False)
        traits: dict[str, Any] = {"limits": (0, max(below - 1, 0)), "specials": tuple(specials)}
        plan.tensor(name, shape, families=["normal"], form=form, is_distinct=bool(form), **traits)

    def _ignored(self, name: str) -> list[int]:
        """The targets that a kernel is known to be meant to ignore."""
        uses, array = filter(None, self.observed.uses[name]), self.arrays[name]
        return [x.ignored for x in uses if x.ignored is not None and (x.names_ignored or x.ignored in array)]

    def _scenarios(self, own: dict[str, Any]) -> Iterator[Scenario]:
        """The example's `own` sizes, and then each axis long in turn."""
        calls, inside = {name for name, _ in self.observed.sizes}, {_OUTSIDE: False}
        yield from (Scenario(2, 2, family, prefer=own) for family in (WELL_MIXED, "normal"))
        for pattern in dict.fromkeys(PATTERNS if self._structures else ()):
            yield Scenario(2, 2, WELL_MIXED, prefer=own | {_PATTERN: pattern, _UNWRITTEN: pattern == UNEVEN})
            yield Scenario(8, 131, WELL_MIXED, prefer={_PATTERN: pattern})
        for name, others in self._numbers.items():  # an epsilon shows only beside small values
            for value, family in itertools.product(others, (WELL_MIXED, "near_zero")):
                yield Scenario(2, 2, family, prefer=own | {f"other {name}": value})
        for tie in self._free:
            yield Scenario(1025, 3, WELL_MIXED, prefer={LEAD_CHOICE: tie.name})
            if len(self._free) > 2:  # several tiles each way
                yield Scenario(72, 300, "exact", others="exact", prefer={LEAD_CHOICE: tie.name})
        if calls & {"amax", "amin", "max", "min"}:
            least: dict[str, Any] = {f"size {tie.name}": 1 for tie in self._free}
            least |= {f"values {name}": "constant" for name in self.scales}
            yield from (many_ties(f"size {t.name}", least | {LEAD_CHOICE: t.name}) for t in self._free)
        if calls & {"topk", "sort", "argmax", "argmin"}:  # short ties, which can be tried each way
            yield from (Scenario(width, 3, "ties", 8, prefer=inside) for width in (3, 4, 6, 8, 12))
        if self._domains:
            yield from (Scenario(9, 4, name, others=name, prefer=inside) for name in ("exact", "needle"))

    def notes(self) -> Iterator[str]:
        free = ", ".join(f"{t.name} in steps of {t.step}" if t.step > 1 else t.name for t in self._free)
        pinned = ", ".join(f"{shorten(t.name, 60)} at {t.size} ({t.pinned})" for t in self._ties if t.pinned)
        if self.examples:
            yield f"sizes, integers and options are those of {len(self.examples)} examples of the strategy"
        else:
            yield f"axes that vary: {free or 'none'}" + (f"; pinned: {pinned}" if pinned else "")
        if self._kinds:
            yield f"drawn with their structure: {', '.join(f'{n} as {x}' for n, x in self._kinds.items())}"
        if self._kept:
            kept = f"kept as in the example: {', '.join(self._kept)}"
            yield f"{WARNING}{kept}; no other values were tried. {_BY_A_STRATEGY}" if self._unasked else kept
        for name, uses in self.observed.uses.items():
            if any(each and each.ignored is not None for each in uses) and not self._ignored(name):
                yield f"{name} has no ignored target, since the example has none"
        for tie in [each for each in self._free if each.is_equal_by_chance]:
            yield f"{WARNING}{tie.name} were only tried equal; to part them, give the example other sizes"
        for name in [name for name, form in self._forms.items() if form]:
            yield f"{WARNING}{name} was drawn without repeats, as in the example; to try them, give it one"
        for name, span in self._domains.items():
            yield f"{name} is mostly drawn {_span(span)}, where the reference is finite; see values="
        left_out = "magnitudes below 2^{} or above 2^{} times the example's".format(*MODERATE_BINADES)
        if self.proportions:
            stable = ", ".join(f"{name} is {_span(span)}" for name, span in self._gates.items())
            left_out += "; cases in which the recurrence explodes" + (f", so {stable}" if stable else "")
        yield f"left out: {left_out}; values= sets a tensor's range"


def _span(domain: Limits) -> str:
    low, high = domain
    if low is None or high is None:
        return f"at most {high}" if low is None else f"at least {low}"
    return f"from {low} to {high}"


def _keep(plan: Plan, name: str, array: Array, is_spelt: bool, **traits: Any) -> None:
    """One that is not spelt out has a digest for its level, so that no other example can stand in for it."""
    if name in plan.space.fixed:
        return plan.tensor(name, array.shape, form="")
    pairs = zip(plan.space.pins.get(name, ()), array.shape, strict=False)
    plan.require(all(pin is None or size in pin for pin, size in pairs), f"{name} has shape {array.shape}")
    span = plan.space.limits.get(name)
    plan.require(span is None or limits.holds(span, array), f"{name} is outside its range")
    if is_spelt:
        recipe = spelt_out(array)
    else:
        recipe = TensorRecipe(array.shape, array.dtype.name, (*range(array.ndim),), "constant", digest(array))
        traits["form"] = AS_IN_THE_EXAMPLE
    is_odd = array.dtype.name in FLOATS and not np.isfinite(array).all()
    plan.recipes[name] = replace(recipe, kept=True, nonfinite=is_odd, **traits)


def digest(array: Array) -> int:
    return scanning.checksum(array) % 2**29 + 1


def _layout_like(array: Array, layouts: Sequence[str]) -> dict[str, Any]:
    """The first that has its strides, if one has."""
    for layout, variant in itertools.product(layouts, range(VARIANTS)):
        if place(layout, array.shape, variant) == Placement(strides_of(array)):
            return {"layout": layout, "variant": variant}
    return {}


def strides_of(array: Array) -> Shape:
    return tuple(each // array.itemsize for each in array.strides)
