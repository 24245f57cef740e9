"""From choices to a recipe.

An operator's `plan` asks a Plan for its rank, options, sizes and tensors. Every answer is a named choice.
A search makes them so that they cover pairs, Hypothesis makes them for `ulpcheck.cases`, and the shrinker
edits them; so one `plan` serves all three, and each of them respects the user's settings.
"""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import mode
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ulpcheck.errors import OutsideDomain
from ulpcheck.oracles.contracts import STANDARD, Contract
from ulpcheck.oracles.formats import FLOATS, Array, Shape
from ulpcheck.props.cases import dtypes, limits, sizes
from ulpcheck.props.cases.case import GRADIENT, Case, Graph, Recipe, TensorRecipe, Typed, build, is_well_mixed
from ulpcheck.props.cases.covering import MOST_CANDIDATES, Covering, Trait
from ulpcheck.props.cases.layouts import LAYOUTS, VARIANTS
from ulpcheck.props.cases.limits import Limits
from ulpcheck.props.cases.operator import Operator, Tensor, base_name
from ulpcheck.props.cases.sizes import USUAL_BUDGET, Axes, Axis, Pin, Unfit
from ulpcheck.props.cases.states import State
from ulpcheck.props.cases.values import FAMILIES, WELL_MIXED, edges, special_values
from ulpcheck.props.subnormals import keeping_subnormals

T = TypeVar("T")
UPSTREAM = -1
EXAMPLE_CHOICE = "example"  # among those of a user's strategy
SEEDS = range(2**16)
NONFINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
# Drawing takes some 60 bytes an element, so a larger tensor is drawn in chunks that stay in the cache.
_AT_ONCE, _CHUNK = 2**21, 2**17
_WIDE_RANGES = ("bfloat16", "float32", "float64")
_ZEROS = {name: np.zeros((), each) for name, each in dtypes.NUMPY.items()}
_SPARE = 2**16  # the most elements that a case's other axes may add to its scenario's
# Choices that select no path of a kernel, or that a case's scenario already covers.
_DETAILS = ("values ", "level ", "layout ", "variant ", "special")


@dataclass(frozen=True)
class Space:
    """The cases that a run may draw: an operator, narrowed by the settings and the kernel's signature."""

    operator: Operator
    dtypes: Mapping[str, str]  # by tensor or output name; "" gives that of all the others
    backward: bool
    layouts: Sequence[str] = tuple(LAYOUTS)
    pins: Mapping[str, Pin] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    varied: Sequence[str] = ()
    always: Sequence[str] = ()  # optional arguments that the kernel cannot take None for
    mutates: Sequence[str] = ()
    contract: Contract = STANDARD  # that the cases will be judged by
    limits: Mapping[str, Limits] = field(default_factory=dict)  # of tensors' and options' values
    nonfinite: bool | list[str] = False  # a list names the only tensors that it is for
    constants: tuple[str, ...] = ()  # inputs that get no gradient, though the others do

    def dtype(self, name: str) -> str:
        return self.dtypes.get(base_name(name), self.dtypes[""])

    def draws_nonfinite(self, name: str) -> bool:
        return name in self.nonfinite if isinstance(self.nonfinite, list) else bool(self.nonfinite)


@dataclass(frozen=True)
class Scenario:
    """The broad strokes of a case. What is None is left to chance."""

    width: int
    rows: int
    values: str = "normal"  # the first tensor's family
    level: int | None = None
    others: str | None = "normal"  # the other tensors' family, at its plainest level
    layout: str | None = "contiguous"
    others_level: int | None = None  # in place of that plainest one
    only: int | None = None  # which tensor gets `layout`, counted from 0, or UPSTREAM; None is all
    variant: int | None = None  # of `layout`
    usual: bool = False  # each choice takes its commonest value, so that no rare one hides the case's point
    unusual: bool = False  # every optional tensor is there, and no option has its default
    specials: bool | None = False
    thin: bool = False  # the first axis has size 1
    prefer: Mapping[str, Any] = field(default_factory=dict)  # choices by name, taken where they are allowed
    # The case is run only if its formula meets this, and a kernel may then refuse it.
    only_if: Callable[[Graph], bool] | None = None
    pilot: "Scenario | None" = None  # a smaller one, whose `only_if` is tested first
    is_in_brief_runs: bool = True  # if it is an operator's own
    topmost: bool = False  # each pinned range is at its end, as far as the budget allows


class Choice(NamedTuple):
    value: Any
    candidates: Sequence[Any]  # the simplest first
    times: int = 1  # of a size, the elements for each of its units


@dataclass(frozen=True)
class Draw:
    recipe: Recipe
    choices: dict[str, Choice]
    implied: dict[str, Any]  # for an option left at None, the only value that it could have been given
    graphs: list[Graph] = field(default_factory=list, compare=False, repr=False)  # until it is judged

    def build(self, operator: Operator) -> Case:
        return build(operator, self.recipe, self.graphs[0].arrays if self.graphs else {})

    def changed(self, space: Space, changes: Mapping[str, Any]) -> "Draw | None":
        """With other values for some of its choices, if those make a case. It keeps its state."""
        if changes.items() <= self.values.items():
            return self
        found = redraw(space, {**self.values, **changes})
        return found.in_state(self.recipe.state) if found else None

    def in_state(self, state: State) -> "Draw":
        return replace(self, recipe=replace(self.recipe, state=state))

    @property
    def values(self) -> dict[str, Any]:
        return {name: choice.value for name, choice in self.choices.items()}

    @property
    def sizes(self) -> dict[str, int]:
        return {name: each.value for name, each in self.choices.items() if name.startswith("size ")}

    @property
    def assortments(self) -> list[str]:
        """The choices of values that give a tensor's rows several families."""
        return [n for n, x in self.values.items() if n.startswith("values ") and FAMILIES[x].members]

    @property
    def elements(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.recipe.tensors.values())


def new_draw(space: Space, scenario: Scenario, covering: Covering) -> Draw:
    """Raises Unfit if the choices make no case."""
    return Plan(space, scenario, covering.stream.index, covering).finish()


def redraw(space: Space, values: Mapping[str, Any]) -> Draw | None:
    """The case of those choices, if any. One that is missing or no longer allowed becomes the simplest."""
    scenario = Scenario(1, 1, others=None, layout=None, specials=None, prefer=values)
    with suppress(Unfit):
        return Plan(space, scenario, lambda count: 0).finish()
    return None


class Plan:
    """`index(n)` picks one of n, for a choice that neither the scenario nor `covering` makes."""

    def __init__(
        self, space: Space, scenario: Scenario, index: Callable[[int], int], covering: Covering | None = None
    ) -> None:
        self.space, self.scenario, self._index, self._covering = space, scenario, index, covering
        self._traits: list[Trait] = [("values", scenario.values), *size_bands(scenario.width, scenario.rows)]
        self.is_tentative = scenario.only_if is not None
        self._choices: dict[str, Choice] = {}
        self._implied: dict[str, Any] = {}
        self._options = {name: space.fixed.get(name, x) for name, x in space.operator.defaults.items()}
        self.recipes: dict[str, TensorRecipe] = {}  # of the tensors so far
        self._slots: dict[str, int] = {}  # each argument's number, in the order that they were added

    def choose(self, name: str, candidates: Sequence[T], preferred: T | None = None) -> T:
        """One of `candidates`, listed simplest first and repeated for weight. A name is chosen once."""
        if name not in self._choices:
            self.require(len(candidates) > 0, f"nothing is left to choose for {name}")
            wishes = [self.scenario.prefer[name]] if name in self.scenario.prefer else []
            wishes += [] if preferred is None else [preferred]
            among = [each for each in wishes if each in candidates][:1] or candidates
            self._choices[name] = Choice(self._covered(name, candidates, among), candidates)
        chosen: T = self._choices[name].value
        return chosen

    def _covered(self, name: str, candidates: Sequence[T], among: Sequence[T]) -> T:
        is_a_detail = len(candidates) not in range(2, MOST_CANDIDATES) or name.startswith(_DETAILS)
        if is_a_detail or not self._covering:
            return among[self._index(len(among)) if len(among) > 1 else 0]
        value = self._covering.pick(name, [mode(among)] if self.scenario.usual else among, self._traits)
        self._traits.append((name, value))
        return value

    def _pick(self, sizes: Sequence[int]) -> int:
        return sizes[self._index(len(sizes))]

    def require(self, condition: bool, reason: str) -> None:
        if not condition:
            raise Unfit(reason)

    def rank(self, tensor: str, ranks: Sequence[int]) -> int:
        """The tensor's pinned rank, or else one of `ranks`."""
        if tensor in self.space.pins:
            return len(self.space.pins[tensor])
        if self.scenario.width * self.scenario.rows != 1:  # a scalar has no room for those
            return self.choose("rank", [each for each in ranks if each])
        return self.choose("rank", ranks, 0 if self._covering else None)

    def varies(self, name: str) -> bool:
        return name in self.space.varied

    def option(self, name: str, candidates: Sequence[Any]) -> Any:
        """One of `candidates` if the kernel lets it vary; otherwise the fixed value, or the default."""
        option = self.space.operator.options[name]
        if name in self.space.limits:
            candidates = limits.among(candidates, self.space.limits[name], option)
        if name in self.space.always:
            candidates = [each for each in candidates if each is not None] or candidates
        others = [each for each in candidates if each != option.default] if self.scenario.unusual else []
        preferred = others[self._index(len(others))] if others else None
        if self.varies(name):
            self._options[name] = self.choose(name, candidates, preferred)
        if self._options[name] is None and len(candidates) == 1:
            self._implied[name] = candidates[0]
        return self._options[name]

    def has(self, tensor: str, preferred: bool | None = None) -> bool:
        """Whether this case passes the tensor."""
        if tensor in self.space.fixed:
            return self.space.fixed[tensor] is not None
        if self.space.operator.tensors[tensor].required or tensor in self.space.always:
            return True
        preferred = self.scenario.unusual or preferred
        return self.varies(tensor) and self.choose(f"has {tensor}", [False, True, True, True], preferred)

    def shapes(
        self, tensors: Mapping[str, Axes], work: Sequence[Axes] = (), budget: range = USUAL_BUDGET
    ) -> dict[str, Shape]:
        """Sizes for every axis. `work` lists large intermediates, which must fit the budget as well.

        Within `budget`, the elements that each may have follow the scenario's size.
        """
        every = [*tensors.values(), *work]
        axes = list(dict.fromkeys(axis for shape in every for axis in shape if isinstance(axis, Axis)))
        pinned = sizes.allowed_sizes(tensors, self.space.pins)
        floors = {axis: max(pinned[axis][0] if axis in pinned else axis.least, 1) for axis in axes}
        floors |= {axis: 0 for axis, allowed in pinned.items() if allowed[-1] == 0}
        wished = self._wished_sizes(every, pinned, floors, budget)
        chosen = {}
        for axis in axes:
            allowed = pinned.get(axis, range(axis.least, max([axis.most, *axis.among]) + 1))
            nearest = allowed[max(bisect.bisect(allowed, wished[axis]) - 1, 0)]
            chosen[axis] = self.choose(name := f"size {axis.name}", allowed, nearest)
            self._choices[name] = self._choices[name]._replace(times=axis.times)
        return {name: sizes.shape_of(shape, chosen) for name, shape in tensors.items()}

    def tensor(
        self,
        name: str,
        shape: Shape,
        along: int | Sequence[int] = -1,
        *,
        families: Sequence[str] | None = None,
        form: str | None = None,
        dtype: str | None = None,
        is_distinct: bool = False,
        **traits: Any,
    ) -> None:
        """Adds a tensor, unless it is optional and absent. `along` is what the operator reduces over.

        `is_distinct` if its elements may not share memory. `traits` are further fields of its recipe.
        """
        space = self.space
        spec = space.operator.tensors.get(base_name(name), Tensor(name))  # or it is an upstream gradient
        if not (spec.required or self.has(spec.name)):
            return
        dtype = dtype or next(each for each in (space.dtype(name), *spec.dtypes) if each in spec.dtypes)
        form = self.choose(f"form {spec.name}", list(spec.forms) or [""]) if form is None else form
        pin = space.pins.get(spec.name, (None,) * len(shape))
        fits = all(each is None or size in each for each, size in zip(pin, shape, strict=False))
        self.require(fits and len(pin) == len(shape), f"{name} would have shape {shape}")
        if (given := space.fixed.get(name)) is not None:
            self.recipes[name] = spelt_out(given)
            return
        along = [along] if isinstance(along, int) else along
        axes = tuple(sorted({axis % len(shape) for axis in along})) if shape else ()
        family, level = self._family(spec, families)
        layout, variant = self._layout(name, spec, is_distinct)
        specials = self._specials(spec.name, shape, dtype)
        if special := self._nonfinite(spec.name, shape, dtype):
            specials, traits = (*specials, *special), traits | {"nonfinite": True}
        if math.prod(shape) > _AT_ONCE and not form:  # a form may relate any rows, or other tensors
            traits["chunk"] = max(_CHUNK // math.prod(shape[axis] for axis in axes), 1)
        if spec.name in space.limits:
            traits["limits"] = space.limits[spec.name]
        elif space.operator.call and dtype in _WIDE_RANGES:
            traits["moderate"] = True
        recipe = TensorRecipe(shape, dtype, axes, family, level, form, layout, variant, specials)
        self.recipes[name] = replace(recipe, **traits)

    @keeping_subnormals()
    def finish(self) -> Draw:
        operator, space = self.space.operator, self.space
        operator.sampling.plan(self)
        output_dtype = space.dtypes.get("output", next(iter(self.recipes.values())).dtype)
        # Lists of tensors are joined before they are traced, which takes their numbers.
        has_lists = any(each.many for each in operator.tensors.values())
        recipe = Recipe(
            operator.name,
            self.recipes,
            self._options,
            output_dtype,
            tentative=self.is_tentative,
            call=operator.call,
            constants=space.constants,
            is_seeded=space.contract.is_stochastic or bool(operator.call and operator.call.dropouts),
        )
        graphs = [] if has_lists and not space.backward else [self._graph(recipe)]
        typed = {n: each for graph in graphs for n, each in graph.outputs.items() if isinstance(each, Typed)}
        found = {name: space.dtypes.get(name, each.dtype) for name, each in typed.items()}
        if space.backward:
            self._add_upstream(graphs[0], found, output_dtype)
        others = {name: each for name, each in found.items() if each != output_dtype}
        recipe = replace(recipe, seed=self.choose("seed", SEEDS), outputs=others)
        return Draw(recipe, self._choices, self._implied, graphs)

    def _wished_sizes(
        self, shapes: Sequence[Axes], pinned: Mapping[Axis, Sequence[int]], floors: sizes.Sizes, budget: range
    ) -> sizes.Sizes:
        scenario, axes = self.scenario, list(floors)
        wished = {axis: floors[axis] for axis in axes if axis in pinned and len(pinned[axis]) == 1}
        if scenario.topmost:
            wished = {axis: allowed[-1] for axis, allowed in pinned.items()}
        if scenario.thin and shapes[0] and isinstance(first := shapes[0][0], Axis):
            wished[first] = floors[first]
        for role, total in (("width", scenario.width), ("rows", scenario.rows)):
            if free := [axis for axis in axes if axis.role == role and axis not in wished]:
                settled = math.prod(size for axis, size in wished.items() if axis.role == role)
                wished |= sizes.spread(-(-total // max(settled, 1)), free, self._pick)
        for axis in axes:
            if axis not in wished and self._covering:  # a search takes each in turn
                wished[axis] = self._covering.pick(f"size {axis.name}", axis.among, [("axis", axis.name)])
            elif axis not in wished:
                wished[axis] = self._pick(axis.among)
            if (allowed := pinned.get(axis)) and wished[axis] not in allowed:
                near = [size for size in sizes.LADDER if size in allowed]
                wished[axis] = self._pick([*near, allowed[0], allowed[-1]])
        spared = "width" if scenario.width >= scenario.rows else "rows"
        elements = _elements_wanted(scenario, shapes[0], floors)
        # Axes of a fixed size, such as a head, must not take the room of the axis that the case is for.
        bare = floors | {axis: size for axis, size in wished.items() if axis.role == spared}
        needed = max(math.prod(sizes.shape_of(each, bare)) for each in shapes)
        room = max(elements + min(3 * elements, _SPARE), min(2 * needed, _SPARE), budget.start)
        most = budget.stop if scenario.topmost else min(room, budget.stop)
        return sizes.within_budget(wished, shapes, floors, most, spared)

    def _nonfinite(self, name: str, shape: Shape, dtype: str) -> tuple[tuple[int, float], ...]:
        if not (self.space.draws_nonfinite(name) and dtype in FLOATS and 0 not in shape):
            return ()
        preferred = "" if self.scenario.specials is False else None
        kind = self.choose(f"nonfinite {name}", [""] * 6 + [*NONFINITE], preferred)
        return ((self._edge(f"nonfinite {name}", shape), NONFINITE[kind]),) if kind else ()

    def _edge(self, name: str, shape: Shape) -> int:
        """The row-major position of a single value."""
        places = edges(math.prod(shape))
        return places[self.choose(f"{name} at", range(8)) % len(places)]

    def _family(self, spec: Tensor, families: Sequence[str] | None) -> tuple[str, int]:
        scenario, is_first = self.scenario, not self.recipes
        if families is None:
            # Most tensors stay ordinary, so that the odd one out is what a case tests.
            suited = [n for n, f in FAMILIES.items() if (spec.masks or not f.masks) and n != "masked_rows"]
            families = ["normal"] * 12 + suited
        wish = scenario.values if is_first or scenario.values == WELL_MIXED else scenario.others
        family = self.choose(f"values {spec.name}", families, wish)
        levels = FAMILIES[family].levels
        level = scenario.level if is_first else None
        if not is_first and scenario.others == family:
            level = levels[0] if scenario.others_level is None else scenario.others_level
        return family, self.choose(f"level {spec.name}", levels, level)

    def _layout(self, name: str, spec: Tensor, is_distinct: bool) -> tuple[str, int]:
        """And its variant."""
        if spec.is_dense:
            return "contiguous", 0
        allowed = list(self.space.layouts)
        if is_distinct or spec.updated or spec.name in self.space.mutates:
            allowed = [each for each in allowed if each != "broadcast"] or ["contiguous"]
        slot = self._slots.setdefault(spec.name, len(self._slots))
        slot = slot if spec.name in self.space.operator.tensors else UPSTREAM
        wish = self.scenario.layout if self.scenario.only in (None, slot) else "contiguous"
        if (layout := self.choose(layout_choice(name), allowed[:1] * 3 + allowed, wish)) == "contiguous":
            return layout, 0
        return layout, self.choose(f"variant {spec.name}", range(VARIANTS), self.scenario.variant)

    def _specials(self, name: str, shape: Shape, dtype: str) -> tuple[tuple[int, float], ...]:
        if self.scenario.specials is False or dtype not in FLOATS:
            return ()
        values, is_wished = special_values(FLOATS[dtype]), self.scenario.specials and not self.recipes
        count = self.choose(f"specials {name}", (0, 0, 1, 2, 3), 2 if is_wished else None)
        choices = [f"special {name} {number}" for number in range(0 if 0 in shape else count)]
        return tuple((self._edge(each, shape), self.choose(each, values)) for each in choices)

    def _graph(self, recipe: Recipe) -> Graph:
        """On blank inputs where those will do. A reference's has values, which may decide its calls."""
        operator, tensors = self.space.operator, self.recipes
        try:
            if not operator.call:
                zeros = {n: np.broadcast_to(_ZEROS[x.dtype], x.shape) for n, x in tensors.items()}
                is_mixed = is_well_mixed(tensors.values())
                blank = Case(operator, zeros, recipe.options, recipe.output_dtype, well_mixed=is_mixed)
                with suppress(OutsideDomain):
                    return Graph.of(blank, blank.arithmetic(self.space.contract), are_blank=True)
            case = build(operator, replace(recipe, seed=self.choose("seed", SEEDS)))
            return Graph.of(case, case.arithmetic(self.space.contract), are_blank=False)
        except ValueError as error:
            raise Unfit(str(error)) from error

    def _add_upstream(self, graph: Graph, dtype_of: Mapping[str, str], usual_dtype: str) -> None:
        first = next(iter(self.recipes.values()))
        for output, result in graph.outputs.items():
            has_gradient = not isinstance(result, Typed) or result.has_gradient
            if has_gradient and base_name(output) not in self.space.operator.tensors:
                name, axes = GRADIENT + output, range(result.ndim)
                along: Sequence[int] = first.along if result.ndim == len(first.shape) else axes
                # Sums over the batch need their needles too.
                is_tall = self.scenario.rows > max(self.scenario.width, 64)
                if self.choose(f"across {name}", [False, True], is_tall):
                    along = [axis for axis in axes if axis not in along] or axes
                self.tensor(name, result.shape, along, form="", dtype=dtype_of.get(output, usual_dtype))


def unless_brief(*scenarios: Scenario) -> list[Scenario]:
    """An operator's corners that a sweep over hundreds of kernels leaves out."""
    return [replace(each, is_in_brief_runs=False) for each in scenarios]


def layout_choice(tensor: str) -> str:
    """Its name. The first few tensors of a list each have their own, and the rest take those in turn."""
    argument, _, index = tensor.removesuffix("]").partition("[")
    return f"layout {argument}" + "'" * (int(index or 0) % 3)


def size_bands(width: int, rows: int) -> list[Trait]:
    """Kernels take another path from some size on."""
    return [("width", width.bit_length() // 3), ("rows", rows.bit_length() // 4)]


def _elements_wanted(scenario: Scenario, shape: Axes, floors: sizes.Sizes) -> int:
    """The scenario's rows are wanted at a pinned width too, and its width beside pinned rows."""
    rows = [each for each in shape if isinstance(each, Axis) and each.role == "rows"]
    width = [each for each in shape if isinstance(each, int) or each.role == "width"]
    least_rows, least_width = (math.prod(sizes.shape_of(each, floors)) for each in (rows, width))
    return max(scenario.rows, least_rows) * max(scenario.width, least_width)


def spelt_out(array: Array) -> TensorRecipe:
    """A tensor that the user fixed, with every element listed, so that its token still rebuilds it."""
    specials = tuple(enumerate(array.astype(np.float64).ravel().tolist()))
    return TensorRecipe(array.shape, array.dtype.name, family="constant", specials=specials)
