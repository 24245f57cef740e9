"""An operator from a formula and a short description of its arguments."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases.axes import LEAD_CHOICE, LEADING, AxisRule, Pattern, Shapes
from ulpcheck.props.cases.case import GRADIENT, RawTensor
from ulpcheck.props.cases.operator import (
    FLAG,
    NUMBER,
    Accepts,
    Operator,
    Option,
    Sampling,
    Tensor,
    one_of,
    plain,
    with_default,
)
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.ties import many_ties
from ulpcheck.props.cases.values import FAMILIES, WELL_MIXED

_MASKING = ("masked", "masked_block", "masked_rows")
_BIASES = ("normal", WELL_MIXED, "ramp", "needle", "confident", "large_mean", "constant")
_MOST_TIED_AXES = 12


@dataclass(frozen=True)
class TensorRule:
    pattern: Pattern
    dtypes: tuple[str, ...] = tuple(FLOATS)
    gradient: bool = True
    masks: bool = False
    forms: Mapping[str, Callable[[RawTensor], Array]] = field(default_factory=dict)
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
    return TensorRule(Pattern(axes, broadcast), gradient=gradient, masks=masked, forms=forms)


def indices(axes: str, *, below: str, ignored: str | None = None) -> TensorRule:
    """An int64 tensor of positions along the axis `below`. Some may equal the option `ignored` instead."""
    return TensorRule(Pattern(axes), ("int64",), gradient=False, below=below, ignored=ignored)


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
    return TensorRule(
        Pattern(axes, broadcast),
        (*FLOATS, "bool") if additive else ("bool",),
        gradient=False,
        masks=True,
        forms={"a mask": _allowed},
        unless=unless,
        hiding=_MASKING if empty_rows else _MASKING[:-1],
    )


def _positive(raw: RawTensor) -> Array:
    return np.asarray(np.maximum(np.abs(raw.values), FLOATS[raw.tensor.dtype].smallest_normal))


def _allowed(raw: RawTensor) -> Array:
    return np.asarray(raw.values > -FLOATS["float32"].largest)


def _positions(owner: str, axis: int, ignored: str | None, raw: RawTensor) -> Array:
    """A quarter are the last position and an eighth the first. A quarter are ignored, but never all."""
    count, shape = raw.recipe.tensors[owner].shape[axis], raw.values.shape
    kind, anywhere = raw.stream.integers(8, *shape), raw.stream.integers(count, *shape)
    found = np.select([kind < 2, kind == 2], [count - 1, 0], anywhere)
    if ignored is not None and raw.recipe.options[ignored] is not None:
        found.flat[1:] = np.where(kind > 5, raw.recipe.options[ignored], found).flat[1:]
    return found


def described(
    name: str,
    function: Callable[..., Any],
    signature: inspect.Signature,
    axes: Sequence[AxisRule],
    descriptions: Mapping[str, object],
) -> Operator:
    """`function` takes Bounded arrays by name. Raises TypeError or ValueError for a faulty description."""
    for each in signature.parameters.values():
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise BadType(f"{name} takes {each}; each parameter of a formula must be one that can be named")
    if unknown := [each for each in descriptions if each not in signature.parameters]:
        raise BadType(f"{unknown[0]!r} is described, but {name} takes {', '.join(signature.parameters)}")
    given = {each: descriptions.get(each) for each in signature.parameters}
    rules = {
        each: tensor(rule) if isinstance(rule, str) else rule
        for each, rule in given.items()
        if isinstance(rule, str | TensorRule)
    }
    first = next(iter(signature.parameters.values()), None)
    if not first or first.name not in rules or first.default is not first.empty or rules[first.name].below:
        raise BadType(
            f'the first argument of {name} must be a required tensor, described as in x="... width"'
        )
    if "bool" in rules[first.name].dtypes:
        raise BadType(f"the first argument of {name} gives the output's dtype, so it cannot be a mask")
    candidates = {
        each: _candidates(signature.parameters[each], given[each]) for each in given if each not in rules
    }
    description = _Description(name, rules, candidates, _shapes(rules, axes, candidates))
    arguments = tuple(
        with_default(
            description.tensor(each) if each.name in rules else _option(each, candidates[each.name]), each
        )
        for each in signature.parameters.values()
    )
    formula = partial(description.checked, function)
    return Operator(name, formula, arguments, Sampling(description.plan, tuple(description.boundary())))


@dataclass(frozen=True)
class _Description:
    name: str
    rules: Mapping[str, TensorRule]
    candidates: Mapping[str, Sequence[Any]]
    shapes: Shapes

    def tensor(self, parameter: inspect.Parameter) -> Tensor:
        name, rule = parameter.name, self.rules[parameter.name]
        if parameter.default not in (parameter.empty, None):
            raise BadType(
                f"{name} is described as a tensor, so its default can only be None; "
                "an option's values go in a list"
            )
        forms = rule.forms
        if rule.below:
            forms = {"indices": partial(_positions, *self._home_of(rule.below), None)}
            if rule.ignored:
                forms["indices, some ignored"] = partial(_positions, *self._home_of(rule.below), rule.ignored)
        return Tensor(name, differentiable=rule.gradient, dtypes=rule.dtypes, masks=rule.masks, forms=forms)

    def _home_of(self, axis: str) -> tuple[str, int]:
        for name, rule in self.rules.items():
            if (axis,) in rule.pattern.dimensions and not rule.pattern.broadcast:
                return name, rule.pattern.dimensions.index((axis,)) - len(rule.pattern.dimensions)
        raise BadValue(f"indices are below {axis!r}, which must be a whole axis of a tensor of {self.name}")

    def checked(self, function: Callable[..., Any], /, **arguments: Any) -> dict[str, Bounded]:
        self.shapes.check({name: arguments[name].shape for name in self.rules if arguments[name] is not None})
        result = function(**arguments)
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
        present = [name for name in self.rules if self._is_present(plan, name, options)]
        drawn = self.shapes.draw(plan, present, options)
        for name in present:
            rule, shape = self.rules[name], drawn.shapes[name]
            if rule.hiding:
                self._add_mask(plan, name, shape)
            else:
                plan.tensor(name, shape, drawn.along[name], families=["normal"] if rule.below else None)

    def _is_present(self, plan: Plan, name: str, options: Mapping[str, Any]) -> bool:
        option, space = self.rules[name].unless, plan.space
        if option is None or not options[option]:
            return plan.has(name)
        is_needed = name in space.always or name in space.operator.required or name in space.pins
        plan.require(not (is_needed and plan.varies(option)), f"{name} is not drawn with {option}")
        return is_needed and plan.has(name)

    def _add_mask(self, plan: Plan, name: str, shape: tuple[int, ...]) -> None:
        rule = self.rules[name]
        kinds = ["bool", "additive"] if len(rule.dtypes) > 1 else ["bool"]
        if plan.choose(f"kind {name}", kinds[-1:] if name in plan.space.dtypes else kinds) == "bool":
            plan.tensor(name, shape, families=rule.hiding, dtype="bool")
        else:
            plan.tensor(name, shape, families=[*_BIASES, *list(rule.hiding) * 2], form="")

    def boundary(self) -> Iterator[Scenario]:
        """What every operator's scenarios give only to one axis, or only to the first tensor."""
        for axis in self.shapes.widths if len(self.shapes.widths) > 1 else []:
            lead = {LEAD_CHOICE: axis}
            yield from (Scenario(width, 3, WELL_MIXED, prefer=lead) for width in (65, 1025))
            yield from (
                Scenario(4099, 2, others="needle", prefer=lead),
                Scenario(257, 5, "exact", prefer=lead),
            )
        yield from self._ties()
        for name, rule in list(self.rules.items())[1:]:
            for family in (rule.hiding or _MASKING[:-1]) if rule.masks else ():
                for level, width, kind in zip(
                    FAMILIES[family].levels * 2,
                    (130, 40, 9, 300),
                    ("bool", "additive", "additive", "bool"),
                    strict=False,
                ):
                    wishes = {"has": True, "values": family, "level": level, "kind": kind}
                    prefer = {f"{key} {name}": value for key, value in wishes.items()}
                    whole = {f"repeat {name} {index}": False for index in range(8)}
                    yield Scenario(
                        width, 6 if width > 100 else 33, prefer=prefer | whole | {rule.unless or "": False}
                    )
        for axis in self.shapes.widths if len(self.shapes.widths) > 1 else []:
            others = {f"size {each}": 16 for each in self.shapes.widths if each != axis}
            yield Scenario(8192, 16, WELL_MIXED, prefer={LEAD_CHOICE: axis} | others)

    def _ties(self) -> Iterator[Scenario]:
        """Equal numbers along each axis in turn, in case the formula takes a maximum along that one."""
        leading = [f"{LEADING}{index}" for index in range(2)]
        axes = [*self.shapes.names, *leading * any(each.pattern.has_leading for each in self.rules.values())]
        plain = {f"size {each}": 1 for each in axes} | {f"values {name}": "constant" for name in self.rules}
        first = next(iter(self.rules.values())).pattern
        for axis in axes[:_MOST_TIED_AXES]:
            rank = len(first.dimensions) + (leading.index(axis) + 1 if axis in leading else 1)
            yield many_ties(f"size {axis}", plain | {LEAD_CHOICE: axis, "rank": rank})


def _shapes(rules: Mapping[str, TensorRule], axes: Sequence[AxisRule], options: Mapping[str, Any]) -> Shapes:
    shapes = Shapes({name: rule.pattern for name, rule in rules.items()}, {each.name: each for each in axes})
    for name in [name for each in axes for name in (each.name, each.usually, each.sometimes) if name]:
        if name not in [*shapes.names, LEADING]:
            raise BadValue(f"no tensor has an axis {name!r}; the axes are {', '.join(shapes.names)}")
    for twin in [name for each in axes for name in (each.usually, each.sometimes) if name]:
        if shapes.rule(twin).usually or shapes.rule(twin).sometimes:
            raise BadValue(f"another axis follows {twin!r}, so that one cannot follow an axis itself")
    named = [each.when for each in axes] + [
        name for each in rules.values() for name in (each.ignored, each.unless)
    ]
    if unknown := [name for name in named if name and name not in options]:
        raise BadValue(f"{unknown[0]!r} is not an option; the options are {', '.join(options) or 'none'}")
    for factors in [each for rule in rules.values() for each in rule.pattern.spelt_out(1)]:
        if len([each for each in factors if isinstance(each, str) and not shapes.rule(each).listed]) > 1:
            raise BadValue(
                f"only one factor of a product can be drawn freely; list the sizes of the others, "
                f"as in axis({factors[-1]!r}, [2, 1, 4])"
            )
    return shapes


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


def _option(parameter: inspect.Parameter, candidates: Sequence[Any]) -> Option:
    """Accepts whatever is of the candidates' kind, since `fixed` and `judge` may give other numbers."""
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
    accepts = Accepts(kind.description, lambda value: value in candidates or kind.test(value))
    return Option(parameter.name, accepts)
