"""What an operator is to the rest of ulpcheck: one formula, and a description of its arguments."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import FLOATS, FORMATS, Array, Shape
from ulpcheck.props.cases.call_spec import CallSpec

if TYPE_CHECKING:
    from ulpcheck.oracles.bounded import Bounded
    from ulpcheck.oracles.contracts import Contract
    from ulpcheck.props.cases.case import Case, RawTensor
    from ulpcheck.props.cases.plan import Plan, Scenario

    Formulas = Mapping[str, Bounded]
    Outputs = Callable[[Case], Mapping[str, Array]]


class Accepts(NamedTuple):
    description: str
    test: Callable[[Any], bool]
    spelt: Callable[[Any], Any] = lambda value: value  # the one way to write it, if there are several


def one_of(*values: object) -> Accepts:
    return Accepts(f"one of {', '.join(map(repr, values))}", lambda value: value in values)


INTEGER = Accepts("an integer", lambda value: type(value) is int)
NUMBER = Accepts("a finite number", lambda value: type(value) in (int, float) and math.isfinite(value))
FLAG = Accepts("True or False", lambda value: value in (True, False))


@dataclass(frozen=True)
class Option:
    """An argument that is not a tensor. Its values are None, numbers, strings, or tuples of those.

    `default` and `required` come from the formula's signature, by way of `declared`.
    """

    name: str
    accepts: Accepts
    default: Any = None
    required: bool = False
    explains: bool = True  # a kernel that passes with another value may be said to have that built in


@dataclass(frozen=True)
class Tensor:
    name: str
    required: bool = True  # by the formula's signature, as for an Option
    differentiable: bool = True
    dtypes: tuple[str, ...] = tuple(FLOATS)  # drawn in the dtype under test if that is here, else the first
    many: bool = False  # a list, whose tensors are called name[0], name[1], ...
    updated: bool = False  # changed in place, and judged as an output of the same name
    parameter: bool = False  # often kept in float32 beside half-precision inputs
    masks: bool = False  # may hold -inf
    is_dense: bool = False  # always contiguous, as a module's own tensors are
    # Ways to turn a family's numbers into valid ones, such as probabilities or class indices.
    forms: Mapping[str, Callable[[RawTensor], Array]] = field(default_factory=dict)


def declared(formula: Callable[..., Any], *arguments: Tensor | Option) -> tuple[Tensor | Option, ...]:
    """The arguments, each with the default that the formula's signature gives it."""
    parameters, found = inspect.signature(formula).parameters, []
    for each in arguments:
        required = (default := parameters[each.name].default) is inspect.Parameter.empty
        own = {} if required or isinstance(each, Tensor) else {"default": plain(default)}
        found.append(replace(each, required=required, **own))
    return tuple(found)


@dataclass(frozen=True)
class Reference:
    """One of torch's own kernels, with a signature like any user's. `aliases` are recognised as it."""

    function: Callable[..., Any]
    name: str = "torch"
    aliases: tuple[Callable[..., Any], ...] = ()
    isolate: bool = False  # it can crash the process
    # Backend flags that select this kernel, held over both forward and backward.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    devices: tuple[str, ...] = ()  # the device types on which it is audited; none means all
    slow: bool = False  # audited only when its operator is asked for by name
    lacks: tuple[tuple[str, str], ...] = ()  # device types and dtypes that torch has no kernel for

    def runs_on(self, device: str, dtype: str = "") -> bool:
        return device in (self.devices or [device]) and (device, dtype) not in self.lacks


class Invariant(NamedTuple):
    """A check that an output's bounds cannot make one element at a time, such as a conserved sum.

    `got` is computed from the kernel's output. It must equal `exact`, within the sum of their bounds.
    """

    output: str
    quantity: str  # what is compared, for the report
    got: Bounded
    exact: Bounded


class OwnState(NamedTuple):
    """A state of training that one operator alone has. It is tried on kernels that name its `keywords`."""

    words: str
    keywords: Mapping[str, Any]  # for the formula and the kernel, beside the options
    suits: Callable[[Case], bool]
    varies: tuple[str, ...] = ()  # options that it departs from, which the user must not have fixed


@dataclass(frozen=True)
class Sampling:
    """Which cases an operator has. `plan` chooses one case's shapes and options."""

    plan: Callable[[Plan], None]
    boundary: tuple[Scenario, ...] = ()  # corners of its own, beside those that every operator gets
    essential: tuple[Scenario, ...] = ()  # more corners, which even the largest shape gets
    example: Scenario | None = None  # the user's own, which is the first case
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # of that example's tensors
    structured: tuple[str, ...] = ()  # arguments such as offsets, of which a kernel may refuse some
    breadth: int = 1  # how many times the usual drawn cases its options need
    nonfinite: bool = False  # NaN and infinities are drawn unasked
    dtypes: tuple[str, ...] = tuple(FORMATS)  # that the command line checks unasked
    # Completes the dtypes that the user named, as a Space has them, given the fixed arguments.
    settle_dtypes: Callable[[dict[str, str], Mapping[str, Any]], dict[str, str]] = lambda named, fixed: named
    # The next case to judge, made from the last one and the kernel's own outputs: an optimiser's next step.
    next_step: Callable[[Case, Mapping[str, Array]], Case | None] = lambda case, outputs: None
    own_states: Mapping[str, OwnState] = field(default_factory=dict)  # stored tokens hold the names
    huge: object = None  # its HugePlan, if it has huge cases too


@dataclass(frozen=True)
class Judging:
    """What a kernel's results are held to, beyond the bound of each element of the formula."""

    # Given by name the case's tensors and the kernel's outputs, whose bound is their last rounding; and then
    # those outputs' formulas.
    invariants: Callable[[Case, Formulas, Formulas], Iterable[Invariant]] | None = None
    # Whether a kernel may raise on the case: it spells an option in a rare way that no signature can promise.
    may_refuse: Callable[[Case], bool] = lambda case: False
    narrowest: str = "float64"  # of the dtypes that a kernel may round to, beside its tensors'
    # Changes the outputs' and gradients' formulas, once they are all there.
    finish: Callable[[Case, dict[str, Bounded]], dict[str, Bounded]] = lambda case, formulas: formulas
    # For a case with open elements, and given the kernel's outputs: groups of variants of it, each of which
    # settles some of those in every admissible way. The kernel must pass one variant of each group.
    variants: Callable[[Case, Contract, Mapping[str, Array]], Iterable[Iterable[Case]]] = lambda *_: ()
    # For an operator with dropout. The first adds to an outcome the kernel's masks, given a way to call it
    # again. The others make a case follow those masks, and test them.
    find_masks: Callable[..., Any] | None = None
    with_masks: Callable[..., Case] = lambda case, masks: case
    mask_problems: Callable[[Case, Any], Iterable[Any]] = lambda case, outcome: ()
    # Measures from the outputs a liberty that the options leave the kernel: its size, and a warning of it.
    liberty: Callable[[Case, Mapping[str, Array]], tuple[float, str] | None] = lambda case, outputs: None
    # For results that are codes, or whose dtype is the kernel's choice. From what the kernel returned, its
    # inputs' shapes and the options, it gives floating tensors by name. A script gets a copy of its module.
    decode: Callable[[Any, Mapping[str, Shape], Mapping[str, Any]], dict[str, Any]] | None = None


@dataclass(frozen=True, eq=False)
class Operator:
    """`formula` takes the arguments by name, tensors as Bounded, and returns a Bounded or a dict of them.

    It raises ValueError for arguments that do not fit together.
    """

    name: str
    formula: Callable[..., Any]
    arguments: tuple[Tensor | Option, ...]
    sampling: Sampling
    references: tuple[Reference, ...] = ()
    # More for known faults' conditions to test, beside what facts.py finds in any case.
    facts: Callable[[Case], Mapping[str, Any]] = lambda case: {}
    # The first stage of a composition, then the first two, and so on, each with its last stage's name.
    beginnings: Callable[[Case], Iterable[tuple[str, Case]]] = lambda case: ()
    # Measures the arithmetic of a kernel that failed a case under a contract, given a way to get its outputs.
    # It yields each finding in words, with the changes to the contract that would admit it.
    experiment: Callable[[Case, Contract, Outputs], Iterable[tuple[str, dict[str, Any]]]] = lambda *_: ()
    judging: Judging = Judging()
    # Makes a function of whatever else a user may pass as a kernel, such as an optimiser class.
    adapt: Callable[[Any], Any] = lambda kernel: kernel
    call: CallSpec | None = None  # of a user's reference

    def judged_with(self, **changes: Any) -> Operator:
        return replace(self, judging=replace(self.judging, **changes))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {each.name: each for each in self.arguments if isinstance(each, Tensor)}

    @cached_property
    def options(self) -> dict[str, Option]:
        return {each.name: each for each in self.arguments if isinstance(each, Option)}

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: each.default for name, each in self.options.items()}

    @property
    def required(self) -> list[str]:
        return [each.name for each in self.arguments if each.required]

    @property
    def optional(self) -> list[str]:
        return [each.name for each in self.arguments if not each.required]

    @property
    def differentiable(self) -> bool:
        return any(each.differentiable for each in self.tensors.values())

    def updates(self, tensor: str) -> bool:
        """Whether that tensor of a case is changed in place."""
        spec = self.tensors.get(base_name(tensor))
        return spec is not None and spec.updated

    def reference(self, name: str) -> Reference | None:
        return next((each for each in self.references if each.name == name), None)

    def check_names(self, names: Iterable[str], where: str, known: Iterable[str] | None = None) -> None:
        known = [each.name for each in self.arguments] if known is None else list(known)
        if unknown := [name for name in names if name not in known]:
            raise BadValue(f"{where} names {unknown[0]!r}, but {self.name} has only {', '.join(known)}")

    def checked_option(self, name: str, value: Any) -> Any:
        option = self.options[name]
        value = option.accepts.spelt(plain(value))
        is_left_out = value is None and option.default is None and not option.required
        if not (is_left_out or option.accepts.test(value)):
            raise BadValue(f"{self.name}'s {name} must be {option.accepts.description}, not {value!r}")
        return value


def plain(value: Any) -> Any:
    """Lists and torch.Size as tuples, and numpy's and torch's scalars as Python's."""
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return value.item() if getattr(value, "ndim", None) == 0 else value


def base_name(name: str) -> str:
    """The list that "params[3]" belongs to. Any other name is its own."""
    return name.partition("[")[0]


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    """Each list as name[0], name[1], ..., and without the Nones."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, list | tuple):
            flat.update({f"{name}[{index}]": each for index, each in enumerate(value)})
        elif value is not None:
            flat[name] = value
    return flat


def grouped(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flattened`."""
    values: dict[str, Any] = {}
    for name, value in flat.items():
        if name == base_name(name):
            values[name] = value
        else:
            values.setdefault(base_name(name), []).append(value)
    return values
