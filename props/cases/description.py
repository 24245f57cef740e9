"""A short description of a formula's arguments, from which its cases are drawn."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases.axes import LEAD_CHOICE, LEADING, AxisRule, DrawnAxes, Pattern, Shapes
from ulpcheck.props.cases.case import GRADIENT, RawTensor
from ulpcheck.props.cases.operator import FLAG, NUMBER, Accepts, Option, Tensor, declared, one_of, plain
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.ties import many_ties
from ulpcheck.props.cases.values import FAMILIES, WELL_MIXED

_MASKING = ("masked", "masked_block", "masked_rows")
_BIASES = ("normal", WELL_MIXED, "ramp", "needle", "confident", "large_mean", "constant")
_MASK_CASES = ((130, 6, "bool"), (40, 33, "additive"), (9, 33, "additive"), (300, 6, "bool"))
_SOME_IGNORED = "indices, some ignored"


@dataclass(frozen=True)
class TensorRule:
    pattern: Pattern
    spec: Tensor  # with no name yet
    below: str | None = None
    ignored: str | None = None
    unless: str | None = None
    hiding: Sequence[str] = ()  # for a mask, the families that hide its elements


def tensor(
    axes: str, *, gradient: bool = True, positive: bool = False, masked: bool = False, broadcast: bool = False
) -> TensorRule:
    """A floating-point tensor, where a bare string of axes says too little.

    Args:
        gradient: whether the kernel gives a gradient for it.
        positive: every element is above zero, as of a variance.
        masked: it may hold -inf, as logits do.
        broadcast: any axis may have size 1, and leading ones may be left out.
    """
    forms = {"positive numbers": _positive} if positive else {}
    spec = Tensor("", differentiable=gradient, masks=masked, forms=forms)
    return TensorRule(Pattern(axes, broadcast), spec)


def indices(axes: str, *, below: str, ignored: str | None = None) -> TensorRule:
    """An int64 tensor of positions along the axis `below`. Some may equal the option `ignored` instead."""
    return TensorRule(Pattern(axes), Tensor("", differentiable=False, dtypes=("int64",)), below, ignored)


def mask(
    axes: str,
    *,
    additive: bool = False,
    empty_rows: bool = False,
    broadcast: bool = False,
    unless: str | None = None,
) -> TensorRule:
    """A boolean tensor, True where an element takes part.

    Args:
        additive: draw floating-point masks as well, which are added to scores and hide with -inf.
        empty_rows: a row may be hidden whole.
        broadcast: any axis may have size 1, and leading ones may be left out.
        unless: an option that is not drawn together with the mask.
    """
    dtypes, hiding = (*FLOATS, "bool") if additive else ("bool",), _MASKING if empty_rows else _MASKING[:-1]
    spec = Tensor("", differentiable=False, dtypes=dtypes, masks=True, forms={"a mask": unmasked})
    return TensorRule(Pattern(axes, broadcast), spec, unless=unless, hiding=hiding)


def _positive(raw: RawTensor) -> Array:
    return np.asarray(np.maximum(np.abs(raw.values), FLOATS[raw.tensor.dtype].smallest_normal))


def unmasked(raw: RawTensor) -> Array:
    return np.asarray(raw.values > -FLOATS["float32"].largest)


def _positions(owner: str, axis: int, ignored: str | None, raw: RawTensor) -> Array:
    """A quarter are the last position and an eighth the first. A quarter are ignored, but never all."""
    count, shape = raw.recipe.tensors[owner].shape[axis], raw.values.shape
    kind, anywhere = raw.stream.integers(8, *shape), raw.stream.integers(count, *shape)
    found = np.select([kind < 2, kind == 2], [count - 1, 0], anywhere)
    if ignored and raw.tensor.form == _SOME_IGNORED and raw.recipe.options[ignored] is not None:
        found.flat[1:] = np.where(kind > 5, raw.recipe.options[ignored], found).flat[1:]
    return found


class Description:
    """The arguments of `function`, each tensor with its rule and each option with its candidates.

    Raises TypeError or ValueError if the description is faulty.
    """

    def __init__(self, function: Callable[..., Any], axes: Sequence[AxisRule], given: Mapping[str, object]):
        self.function, self.name = function, function.__name__
        self.rules: dict[str, TensorRule] = {}
        self.candidates: dict[str, list[Any]] = {}
        parameters = inspect.signature(function).parameters
        if unknown := [each for each in given if each not in parameters]:
            raise BadType(f"{unknown[0]!r} is described, but {self.name} takes {', '.join(parameters)}")
        first = next(iter(parameters.values()), None)
        main = given.get(first.name) if first and first.default is first.empty else None
        if not isinstance(main, str) and (not isinstance(main, TensorRule) or main.below or main.hiding):
            raise BadType(
                f'the first argument of {self.name} must be a required tensor, as in x="... width"; '
                "it gives the output's dtype, so it cannot be a mask or indices"
            )
        for name, parameter in parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise BadType(f"{self.name} takes {parameter}; a formula's parameters must each have a name")
            if not isinstance(rule := given.get(name), str | TensorRule):
                self.candidates[name] = _candidates(parameter, rule)
            elif parameter.default in (parameter.empty, None):
                self.rules[name] = tensor(rule) if isinstance(rule, str) else rule
            else:
                raise BadType(f"{name} is a tensor, so its default can only be None; an option takes a list")
        self.shapes = Shapes({name: rule.pattern for name, rule in self.rules.items()}, axes)
        options = [name for each in self.rules.values() for name in (each.ignored, each.unless)]
        for option in filter(None, options + [each.when for each in axes]):
            if option not in self.candidates:
                raise BadValue(f"{option!r} is not an option; the options are {list(self.candidates)}")
        self.arguments = declared(function, *map(self._argument, parameters))

    def _argument(self, name: str) -> Tensor | Option:
        if name in self.candidates:
            return Option(name, _accepts(self.candidates[name]))
        rule = self.rules[name]
        if not rule.below:
            return replace(rule.spec, name=name)
        for owner, pattern in self.shapes.patterns.items():
            if (rule.below,) in pattern.dimensions and not pattern.broadcast:
                axis = pattern.dimensions.index((rule.below,)) - len(pattern.dimensions)
                forms = ["indices", _SOME_IGNORED] if rule.ignored else ["indices"]
                form = partial(_positions, owner, axis, rule.ignored)
                return replace(rule.spec, name=name, forms=dict.fromkeys(forms, form))
        raise BadValue(f"indices are below {rule.below!r}, which must be a whole axis of a tensor")

    def checked(self, formula: Callable[..., Any], /, **arguments: Any) -> dict[str, Bounded]:
        """The outputs of `formula`, which is the function over Bounded arrays."""
        self.shapes.check({name: arguments[name].shape for name in self.rules if arguments[name] is not None})
        result = formula(**arguments)
        outputs = dict(result) if isinstance(result, Mapping) else {"output": result}
        for name, output in outputs.items() or [("output", None)]:
            if not isinstance(output, Bounded):
                raise BadType(
                    f"{self.name} returned a {type(output).__name__} as its {name}; "
                    "a formula returns a tensor made from its arguments, or a dict of them"
                )
            if not str(name).isidentifier() or name in self.rules or name.startswith(GRADIENT):
                raise BadType(
                    f"{self.name} cannot call an output {name!r}; return a dict, with identifiers for names "
                    f"that no argument has and that do not start with {GRADIENT}"
                )
        return outputs

    def plan(self, plan: Plan) -> None:
        options = {name: plan.option(name, values) for name, values in self.candidates.items()}
        for name, rule in self.rules.items():
            if rule.unless and options[rule.unless]:  # so the tensor is there only if it must be
                plan.choose(f"has {name}", [name in plan.space.pins])
                is_avoidable = plan.has(name) and plan.varies(rule.unless)
                plan.require(not is_avoidable, f"{name} is not drawn with {rule.unless}")
        drawn = DrawnAxes(self.shapes, plan, options)
        for name, shape in drawn.shapes.items():
            rule = self.rules[name]
            kinds = ["bool", "additive"] if len(rule.spec.dtypes) > 1 else ["bool"]
            if not rule.hiding:
                plan.tensor(name, shape, drawn.along[name], families=["normal"] if rule.below else None)
            elif plan.choose(f"kind {name}", kinds[-1:] if name in plan.space.dtypes else kinds) == "bool":
                plan.tensor(name, shape, families=rule.hiding, dtype="bool")
            else:
                plan.tensor(name, shape, families=[*_BIASES, *list(rule.hiding) * 2], form="")

    def boundary(self) -> Iterator[Scenario]:
        """What every operator's scenarios give only to the first tensor, or only to one axis."""
        for name, rule in list(self.rules.items())[1:]:
            whole = {f"repeat {name} {index}": False for index in range(8)}
            whole |= {f"has {name}": True, rule.unless or "": False}
            for family in (rule.hiding or _MASKING[:-1]) if rule.spec.masks else ():
                for level, (width, rows, kind) in zip(FAMILIES[family].levels * 2, _MASK_CASES, strict=False):
                    wishes = {f"values {name}": family, f"level {name}": level, f"kind {name}": kind}
                    yield Scenario(width, rows, prefer=whole | wishes)
        widths = self.shapes.widths if len(self.shapes.widths) > 1 else []
        for axis in widths:
            lead, others = {LEAD_CHOICE: axis}, {f"size {each}": 16 for each in widths if each != axis}
            yield from (Scenario(width, 3, WELL_MIXED, prefer=lead) for width in (65, 1025))
            yield Scenario(4099, 2, others="needle", prefer=lead)
            yield Scenario(257, 5, "exact", prefer=lead)
            yield Scenario(8192, 16, WELL_MIXED, prefer=lead | others)

    def ties(self) -> Iterator[Scenario]:
        """Equal numbers along each axis in turn, in case the formula takes a maximum along that one."""
        leading = [f"{LEADING}{index}" for index in range(2)]
        axes = [*self.shapes.names, *leading * any(each.pattern.has_leading for each in self.rules.values())]
        plain = {f"size {each}": 1 for each in axes} | {f"values {name}": "constant" for name in self.rules}
        first = next(iter(self.rules.values())).pattern
        for axis in axes:
            rank = len(first.dimensions) + (leading.index(axis) + 1 if axis in leading else 1)
            yield many_ties(f"size {axis}", plain | {LEAD_CHOICE: axis, "rank": rank})


def _candidates(parameter: inspect.Parameter, values: object) -> list[Any]:
    """An option's values, the default first. One that is not described keeps its default."""
    name, default = parameter.name, [] if parameter.default is parameter.empty else [plain(parameter.default)]
    if not (isinstance(values, list | tuple | range) and values) and (values is not None or not default):
        raise BadType(
            f'describe {name}: a tensor by its axes, as in {name}="... width", '
            f"or an option by a list of values, as in {name}=[0.1, 0.5]"
        )
    found = [*default, *(plain(each) for each in values or () if plain(each) not in default)]
    if bad := [each for each in found if not _is_plain(each)]:
        raise BadType(f"{name} cannot be {bad[0]!r}: options are None, finite numbers, strings or tuples")
    return found


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | bool) or NUMBER.test(value)


def _accepts(candidates: Sequence[Any]) -> Accepts:
    """Whatever is of the candidates' kind, since `fixed` and `judge` may give other numbers."""
    given = [each for each in candidates if each is not None]
    types = {type(each) for each in given}
    if types == {bool}:
        kind = FLAG
    elif types and types <= {int, float}:
        kind = NUMBER
    elif types == {str} and len(candidates) > 1:
        kind = one_of(*given)
    else:
        kind = Accepts("a finite number, a string or a tuple of those", _is_plain)
    return Accepts(kind.description, lambda value: value in candidates or kind.test(value))
