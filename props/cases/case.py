"""A case: one call's arguments, bit for bit; the recipe that they are built from; and their exact results."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import STRICT, Contract
from ulpcheck.oracles.engine.threads import THREADS, in_threads
from ulpcheck.oracles.formats import FLOAT32, FLOATS, Array, Format, Shape, narrowest
from ulpcheck.oracles.gradients import gradients
from ulpcheck.oracles.rules.rounding import stochastic
from ulpcheck.props.cases import dtypes, limits, scanning
from ulpcheck.props.cases.call_spec import CallSpec
from ulpcheck.props.cases.layouts import LAYOUTS, Placement, place
from ulpcheck.props.cases.limits import Limits
from ulpcheck.props.cases.operator import Operator, base_name, flattened, grouped
from ulpcheck.props.cases.states import EARLIER, USUAL, State
from ulpcheck.props.cases.values import FAMILIES, WELL_MIXED, Grid, Stream
from ulpcheck.props.subnormals import keeping_subnormals

# Training reaches all of float16's range, but not the ends of float32's. Tokens depend on these.
MODERATE_BINADES = (-24, 16)
# A token that has other values is refused.
Count = Annotated[int, range(2**63)]
Power = Annotated[int, range(-(2**30), 2**30)]
Floating = Annotated[str, tuple(FLOATS)]


@dataclass(frozen=True)
class TensorRecipe:
    shape: tuple[Count, ...]
    dtype: Annotated[str, dtypes.NUMPY]
    along: tuple[Count, ...] = ()  # the axes that make one of the family's rows
    family: Annotated[str, FAMILIES] = "normal"
    level: Power = 0
    form: str = ""
    layout: Annotated[str, LAYOUTS] = "contiguous"
    variant: Count = 0
    specials: tuple[tuple[Count, float], ...] = ()  # a row-major position, and the value to put there
    scale: Power = 0  # the power of two by which the family's numbers are multiplied
    limits: Limits | tuple[()] = ()
    nonfinite: bool = False  # an infinity among its specials stays one
    kept: bool = False  # its values are the user's own
    chunk: Count = 0  # so many rows are drawn at a time, each chunk from a stream of its own; 0 is all
    # Slots that nobody wrote, which hold NaN: some axes, and then row-major positions among those.
    unwritten: tuple[tuple[Count, ...], tuple[Count, ...]] | tuple[()] = ()
    moderate: bool = False  # its magnitudes are kept within MODERATE_BINADES of its scale

    @property
    def width(self) -> int:
        """Of one of the family's rows."""
        return math.prod(self.shape[axis] for axis in self.along)

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // max(self.width, 1)

    @property
    def is_spelt(self) -> bool:
        """Whether it lists every element, as for one that the user fixed."""
        return self.family == "constant" and len(self.specials) == math.prod(self.shape)

    @property
    def source(self) -> str:
        """Of its values, for reports."""
        return "example" if self.kept else self.family


@dataclass(frozen=True)
class Recipe:
    """`tensors` includes the upstream gradients, where the backward pass is to be judged."""

    operator: str
    tensors: dict[str, TensorRecipe]
    options: dict[str, Any]
    output_dtype: Floating
    seed: Count = 0
    state: State = USUAL
    tentative: bool = False  # it has a size that the user did not ask for, and that many kernels refuse
    outputs: dict[str, Floating] = field(default_factory=dict)  # of those that lack `output_dtype`
    call: CallSpec | None = None  # the operator's
    constants: tuple[str, ...] = ()  # inputs whose gradients the user does not want
    is_seeded: bool = False  # the kernel draws random numbers, so `seed` is given to its generators
    configs: tuple[str, ...] = ()  # that Triton's autotuners take, the earliest that each one can

    @property
    def first(self) -> TensorRecipe:
        return next(iter(self.tensors.values()))


GRADIENT = "grad_"
# The powers of two by which a row's earlier calls are larger, the nearest first. A scale that a module takes
# from the values then rises and falls, and does not overflow in the call that is judged.
_EARLIER_SCALES = (2, 0, -1, 1)
VAST = 2**26  # elements of a tensor, past which a second copy of a case is too much to hold


@dataclass(frozen=True, eq=False)
class Case:
    """`tensors` holds the arguments, then the upstream gradients. One with no placement is contiguous."""

    operator: Operator
    tensors: dict[str, Array]
    options: dict[str, Any]
    output_dtype: str
    placements: dict[str, Placement] = field(default_factory=dict)
    recipe: Recipe | None = None  # what it was built from, or for a next step what the first case was
    well_mixed: bool = False
    position: int = 0  # how many next steps after the recipe's own case
    # The most further calls, with no new seed, to see whether a random kernel's result changes.
    repeats: int = 0

    @property
    def inputs(self) -> dict[str, Array]:
        return {name: each for name, each in self.tensors.items() if base_name(name) in self.operator.tensors}

    @property
    def upstream(self) -> dict[str, Array]:
        """The upstream gradients, by the name of their output."""
        inputs = self.inputs
        return {name.removeprefix(GRADIENT): x for name, x in self.tensors.items() if name not in inputs}

    @property
    def state(self) -> State:
        return self.recipe.state if self.recipe else USUAL

    @property
    def first_recipe(self) -> TensorRecipe:
        """That of its first tensor. Every case of a search has one."""
        assert self.recipe is not None
        return self.recipe.first

    @property
    def is_drawn(self) -> bool:
        """Its values are of ulpcheck's families, and not the user's own."""
        return self.recipe is not None and not self.recipe.first.kept

    @property
    def has_reference(self) -> bool:
        """A user's, whose own errors may excuse a kernel's. One ATen call has no other."""
        return self.operator.call is not None and not self.operator.call.aten

    @property
    def elements(self) -> int:
        return sum(each.size for each in self.tensors.values())

    @property
    def is_vast(self) -> bool:
        return any(each.size > VAST for each in self.tensors.values())

    @property
    def is_tentative(self) -> bool:
        """Whether a kernel may refuse it by any means, so that only a silent fault fails."""
        return self.recipe is not None and (self.recipe.tentative or self.state != USUAL)

    def in_state(self, state: State) -> "Case":
        assert self.recipe is not None
        return self if state == self.state else replace(self, recipe=replace(self.recipe, state=state))

    @property
    def configs(self) -> tuple[str, ...]:
        return self.recipe.configs if self.recipe else ()

    def with_configs(self, names: Iterable[str]) -> "Case":
        configs = tuple(dict.fromkeys(names))
        if self.recipe is None or configs == self.configs:
            return self
        return replace(self, recipe=replace(self.recipe, configs=configs))

    def laid_out_as(self, recipe: Recipe) -> "Case":
        """For a recipe that differs from its own only in layouts that leave the values as they are."""
        return replace(self, recipe=recipe, placements=_placements(recipe))

    def other(self) -> "Case":
        """The call that the state sets beside this one."""
        assert self.recipe is not None
        if self.state.other:
            return self._beside(self.state.other, [])
        own = self.recipe.tensors
        same = [name for name in self.inputs if base_name(name) not in self.state.differing or own[name].kept]
        other = self._beside(replace(self.recipe, seed=self.recipe.seed + 1), same)
        return replace(self, tensors=other.tensors, recipe=other.recipe)

    def _beside(self, recipe: Recipe, same: Iterable[str]) -> "Case":
        """Another call in this one's mode, which has the `same` tensors."""
        alone = replace(recipe, state=State(self.state.mode, self.state.frozen))
        return build(self.operator, alone, {name: self.tensors[name] for name in same})

    @property
    def held(self) -> list[str]:
        """A module's parameters and buffers, which are the same tensors in each call of a row."""
        call = self.operator.call
        return [*call.parameters, *call.buffers] if call else []

    @cached_property
    def earlier(self) -> list["Case"]:
        """The calls that come before it in a row, in their order."""
        return [self._earlier(distance) for distance in range(self.state.earlier, 0, -1)]

    def _earlier(self, distance: int) -> "Case":
        assert self.recipe is not None
        own, state, power = self.recipe, self.state, _EARLIER_SCALES[(distance - 1) % len(_EARLIER_SCALES)]
        tensors = (state.other or own).tensors | {name: own.tensors[name] for name in self.held}
        same = [name for name in self.held if name not in state.differing]
        same += [n for n, x in tensors.items() if x == own.tensors.get(n) and (x.kept or x.is_spelt)]
        scaled = {n: replace(x, scale=x.scale + power) for n, x in tensors.items() if x.dtype in FLOATS}
        recipe = replace(state.other or own, tensors=tensors | scaled, seed=own.seed + distance)
        return self._beside(recipe, same)

    @property
    def refilled(self) -> list[str]:
        """The parameters that change between the calls of a row."""
        return list(self.state.differing) if self.state.earlier else []

    @property
    def formula_keywords(self) -> dict[str, Any]:
        return self.state_keywords | ({EARLIER: self} if self.state.earlier else {})

    @property
    def state_keywords(self) -> dict[str, Any]:
        """What the state adds to the options, for the formula and for the kernel."""
        name = self.state.own_state
        return dict(self.operator.sampling.own_states[name].keywords) if name else {}

    @cached_property
    def output_shapes(self) -> dict[str, Shape]:
        if self.upstream:
            return {name: each.shape for name, each in self.upstream.items()}
        return {name: each.shape for name, each in self.expected(STRICT).items()}

    @property
    def tracked(self) -> list[str]:
        """The inputs that are given with requires_grad."""
        return [name for name in self.differentiable if name not in self.state.frozen]

    @property
    def differentiated(self) -> list[str]:
        """The inputs whose gradients are judged."""
        return [] if self.state.mode else self.tracked

    @property
    def differentiable(self) -> list[str]:
        specs = self.operator.tensors
        floating = [name for name, each in self.inputs.items() if dtypes.name_of(each.dtype) in FLOATS]
        constants = self.recipe.constants if self.recipe else ()
        wanted = [name for name in floating if base_name(name) not in constants]
        return [name for name in wanted if specs[base_name(name)].differentiable] if self.upstream else []

    @cached_property
    def storage(self) -> Format:
        """The narrowest format of any tensor, but for fp8, which nothing is rounded to unasked."""
        names = [dtypes.name_of(each.dtype) for each in self.tensors.values()]
        return narrowest({*names, self.output_dtype, self.operator.judging.narrowest})

    def placement(self, name: str) -> Placement:
        return self.placements.get(name) or place("contiguous", self.tensors[name].shape)

    @property
    def strided(self) -> list[str]:
        """The tensors that are not contiguous."""
        return [n for n, x in self.tensors.items() if self.placement(n) != place("contiguous", x.shape)]

    @property
    def unwritten(self) -> list[str]:
        """The tensors with NaN in slots that the reference never reads."""
        return [name for name, each in self.recipe.tensors.items() if each.unwritten] if self.recipe else []

    def dtype_of(self, output: str) -> str:
        """An updated tensor keeps its dtype, and a gradient has its input's. Integers come as float64."""
        source = self.tensors.get(output, self.tensors.get(output.removeprefix(GRADIENT)))
        if source is not None:
            return dtypes.name_of(source.dtype) if source.dtype.name in FLOATS else "float64"
        return self.recipe.outputs.get(output, self.output_dtype) if self.recipe else self.output_dtype

    def decoded(self, results: dict[str, Any]) -> dict[str, Any]:
        """A kernel's tensors, as the numbers that they stand for."""
        if not (decode := self.operator.judging.decode):
            return results
        return decode(results, {name: each.shape for name, each in self.inputs.items()}, self.options)

    @cached_property
    def has_nonfinite(self) -> bool:
        """Whether `nonfinite=` drew a NaN or an infinity, or a reference is given one."""
        if self.operator.call:
            return not all(map(scanning.is_finite, self.tensors.values()))
        return self.recipe is not None and any(each.nonfinite for each in self.recipe.tensors.values())

    @cached_property
    def has_nonfinite_gradients(self) -> bool:
        """Whether any could be, before anything overflows."""
        upstream = self.upstream.values()
        return bool(upstream) and (self.has_nonfinite or not all(map(scanning.is_finite, upstream)))

    def direction(self, output: str) -> str:
        is_gradient = output.startswith(GRADIENT) and output.removeprefix(GRADIENT) in self.tensors
        is_argument = output in self.operator.tensors  # as softmax_backward's grad_output is
        return "backward" if is_gradient and not is_argument else "forward"

    def arithmetic(self, contract: Contract) -> Arithmetic:
        nonfinite, selects = self.has_nonfinite, self.has_nonfinite_gradients
        masks = nonfinite and self._has_only_masks
        return Arithmetic(
            contract, self.storage, self.well_mixed, nonfinite=nonfinite, selects=selects, masks=masks
        )

    @cached_property
    def _has_only_masks(self) -> bool:
        """Whatever is not finite in it is -inf, in a tensor that takes masks."""
        odd = {name: each for name, each in self.tensors.items() if not scanning.is_finite(each)}
        specs = [self.operator.tensors.get(base_name(name)) for name in odd]
        return all(spec and spec.masks for spec in specs) and all((x < np.inf).all() for x in odd.values())

    def expected(
        self, contract: Contract, planned: "Graph | None" = None, **reading: Any
    ) -> dict[str, Bounded]:
        """Every output and gradient, as a formula not yet evaluated. `reading` changes its arithmetic.

        The `planned` graph serves again, if it has the case's own numbers.
        """
        arithmetic = replace(self.arithmetic(contract), **reading)
        if not (planned and planned.arrays and planned.arithmetic == arithmetic):
            planned = Graph.of(self, arithmetic)
        inputs, outputs = planned.inputs, planned.outputs
        seeds = []
        for name, array in self.upstream.items():
            if name not in outputs or array.shape != outputs[name].shape:
                wanted = f"shape {outputs[name].shape}" if name in outputs else "no such output"
                raise BadValue(f"{GRADIENT}{name} has shape {array.shape}, but the formula gives {wanted}")
            seeds.append((outputs[name], Bounded.stored(array, arithmetic, GRADIENT + name)))
        names = self.differentiated
        found = gradients(seeds, [inputs[name] for name in names])
        backward = {GRADIENT + name: gradient for name, gradient in zip(names, found, strict=True)}
        results = outputs | backward
        if contract.is_stochastic and not self.operator.judging.decode:
            formats = {name: FLOATS[self.dtype_of(name)] for name in results}
            results = {name: x.admitting(stochastic, to=formats[name]) for name, x in results.items()}
        return self.operator.judging.finish(self, results)


class Typed(Bounded):
    """An output that says what dtype it has, and whether it carries a gradient."""

    def __init__(self, result: Bounded, dtype: str, has_gradient: bool) -> None:
        super().__init__(result.node)
        self.dtype, self.has_gradient = dtype, has_gradient


class Graph(NamedTuple):
    """A case's formula. Built on blank inputs, it gives the outputs' shapes before any number is drawn."""

    inputs: dict[str, Bounded]
    outputs: dict[str, Bounded]
    arithmetic: Arithmetic
    arrays: dict[str, Array]  # of its inputs, unless those are blank

    @staticmethod
    def of(case: Case, arithmetic: Arithmetic, are_blank: bool = False) -> "Graph":
        inputs = {name: Bounded.stored(array, arithmetic, name) for name, array in case.inputs.items()}
        tensors = dict.fromkeys(case.operator.tensors) | grouped(inputs)
        result = case.operator.formula(**tensors, **case.options, **case.formula_keywords)
        outputs = flattened(result if isinstance(result, Mapping) else {"output": result})
        return Graph(inputs, outputs, arithmetic, {} if are_blank else case.inputs)


@dataclass(frozen=True)
class RawTensor:
    """What a form works on: the family's numbers as (rows, width), and the tensors built so far."""

    values: Array
    stream: Stream
    tensor: TensorRecipe
    recipe: Recipe
    built: Mapping[str, Array]


def is_well_mixed(tensors: Iterable[TensorRecipe]) -> bool:
    drawn = [each for each in tensors if each.dtype in (*FLOATS, *dtypes.CODES) and not each.kept]
    return all(each.family == WELL_MIXED and not each.specials for each in drawn)


@keeping_subnormals()
def build(operator: Operator, recipe: Recipe, given: Mapping[str, Array] = {}) -> Case:
    """The `given` tensors are not drawn again."""
    tensors: dict[str, Array] = {}
    for name, placement in (placements := _placements(recipe)).items():
        array = given[name] if name in given else _filled(operator, recipe, name, tensors)
        tensors[name] = array if name in given else repeated(array, placement)
    well_mixed = is_well_mixed(recipe.tensors.values())
    return Case(operator, tensors, recipe.options, recipe.output_dtype, placements, recipe, well_mixed)


def _placements(recipe: Recipe) -> dict[str, Placement]:
    return {name: place(each.layout, each.shape, each.variant) for name, each in recipe.tensors.items()}


def _filled(operator: Operator, recipe: Recipe, name: str, built: Mapping[str, Array]) -> Array:
    tensor = recipe.tensors[name]
    if 0 in tensor.shape:
        return np.zeros(tensor.shape, dtypes.NUMPY[tensor.dtype])
    order = [axis for axis in range(len(tensor.shape)) if axis not in tensor.along] + list(tensor.along)
    width, ordered = tensor.width, [tensor.shape[x] for x in order]
    rows = np.empty((math.prod(tensor.shape) // width, width), dtypes.NUMPY[tensor.dtype])
    places = np.array([position for position, _ in tensor.specials], np.intp)
    if tensor.specials and order:
        index = np.unravel_index(places, tensor.shape)
        places = np.ravel_multi_index([index[axis] for axis in order], ordered)
    chunk, format = tensor.chunk or len(rows), FLOATS.get(tensor.dtype, FLOAT32)

    @np.errstate(all="ignore")
    def fill(first: int) -> None:
        stream, part = Stream(recipe.seed, f"{name} {first}" if first else name), rows[first : first + chunk]
        grid = Grid(stream, len(part), width, format, tensor.level, first)
        part[...] = _drawn(operator, recipe, name, built, grid, places - first * width).reshape(part.shape)

    list(in_threads(fill, range(0, len(rows), chunk), THREADS))
    array = np.asarray(rows.reshape(ordered).transpose(np.argsort(order)), order="C")
    return with_nan_in(array, *tensor.unwritten) if tensor.unwritten else array


def with_nan_in(array: Array, axes: tuple[int, ...], slots: tuple[int, ...]) -> Array:
    array, sizes = array.copy(), [array.shape[axis] for axis in axes]
    np.moveaxis(array, axes, range(len(axes)))[np.unravel_index(np.array(slots, np.intp), sizes)] = np.nan
    return array


def _drawn(
    operator: Operator, recipe: Recipe, name: str, built: Mapping[str, Array], grid: Grid, places: Array
) -> Array:
    """`places` are those of the special values, counted from the grid's first element."""
    tensor, stream = recipe.tensors[name], grid.stream
    family = FAMILIES[tensor.family]
    values = np.ascontiguousarray(family.fill(grid))
    if tensor.limits and tensor.dtype not in FLOATS and not tensor.form:
        values = limits.integers(stream, values.shape, tensor.limits)
    elif tensor.scale and family.scales:
        values = np.ldexp(values, tensor.scale)
    if tensor.specials:
        is_here = (places >= 0) & (places < values.size)
        values.flat[places[is_here]] = np.array([value for _, value in tensor.specials])[is_here]
    if tensor.moderate:
        values = _moderated(values, tensor.scale, family.masks)
    special = np.where(np.isfinite(values), 0, values) if tensor.nonfinite else None
    if tensor.form:
        form = operator.tensors[base_name(name)].forms[tensor.form]
        values = form(RawTensor(values, stream, tensor, recipe, built))
    if tensor.dtype in FLOATS and not (tensor.kept and tensor.nonfinite):
        values = _in_range(values, grid.format)
    if tensor.limits and (tensor.dtype in FLOATS or tensor.form):
        values = limits.within(values, tensor.limits, FLOATS.get(tensor.dtype), family.is_spread)
    return values if special is None else np.where(special == 0, values, special)


def _moderated(values: Array, scale: int, has_masks: bool) -> Array:
    least, most = (2.0 ** (binade + scale) for binade in MODERATE_BINADES)
    stays = (values == 0) | ~np.isfinite(values) | (has_masks & (values < -most))
    return np.where(stays, values, np.copysign(np.clip(np.abs(values), least, most), values))


def _in_range(values: Array, format: Format) -> Array:
    """Only a mask's -inf stays infinite."""
    if not np.abs(values).max() <= format.largest:
        values = np.where(values == -np.inf, values, np.clip(values, -format.largest, format.largest))
    return format.round(values)


def repeated(array: Array, placement: Placement) -> Array:
    """Elements that share memory must be equal."""
    if 0 not in placement.strides:
        return array
    first = tuple(slice(None) if stride else slice(1) for stride in placement.strides)
    return np.broadcast_to(array[first], array.shape).copy()


def check_arguments(case: Case) -> dict[str, Bounded]:
    """The formulas of a case from outside. Raises ValueError if the operator could not be called with it."""
    operator = case.operator
    arguments = grouped(case.inputs)
    for name, spec in operator.tensors.items():
        if name not in arguments and spec.required:
            raise BadValue(f"{operator.name} needs {name}; it requires {', '.join(operator.required)}")
        if name in arguments and isinstance(arguments[name], list) != spec.many:
            raise BadValue(f"{name} must be {'a list of tensors' if spec.many else 'one tensor'}")
    for name, array in case.tensors.items():
        declared = operator.tensors.get(base_name(name))
        allowed = declared.dtypes if declared else tuple(FLOATS)
        if dtypes.name_of(array.dtype) not in allowed:
            raise BadValue(f"{name} is {dtypes.name_of(array.dtype)}; it must be {' or '.join(allowed)}")
    return case.expected(STRICT)
