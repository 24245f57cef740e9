"""Tracing a formula. It is torch code, as a reference is, but one formula serves every dtype."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ulpcheck.errors import MISUSE, OutsideDomain
from ulpcheck.oracles import functions
from ulpcheck.oracles.bounded import Bounded, UnsupportedFormula
from ulpcheck.oracles.formats import FLOAT64
from ulpcheck.oracles.functions import passed_on, with_gradient
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.process.internals import without_modes
from ulpcheck.props.tracing.algorithms import any_of
from ulpcheck.props.tracing.custom import NeedsAutograd, intercepted
from ulpcheck.props.tracing.decisions import Answers
from ulpcheck.props.tracing.graphs import Run, joined
from ulpcheck.props.tracing.overloads import is_floating, mapped, tensors_in
from ulpcheck.props.tracing.tensors import Tensors
from ulpcheck.props.tracing.trace import Trace, active

_DTYPE_GETTER = torch.Tensor.dtype.__get__  # type: ignore[attr-defined]


class _CallFailed(Exception):
    """Carries an error past `+` and the other operators, which would swallow a TypeError."""


def over_bounded(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Calls a user's formula on Bounded arrays."""
    given = {name: value for name, value in arguments.items() if isinstance(value, Bounded)}
    inputs = {name: _gathering(each) for name, each in given.items()}

    def run(answers: Answers) -> Run:
        tensors = Tensors(list(inputs.values()), answers, rounds=False)
        with torch.inference_mode(False), torch.enable_grad():
            real = mapped(partial(_tensor, tensors), inputs, Bounded)
            with intercepted(Trace(tensors)), _WorkingPrecision(tensors):
                returned = function(**arguments | real)
            named = returned if isinstance(returned, Mapping) else {"": returned}
            results = {name: tensors.result(x) for name, x in named.items() if torch.is_tensor(x)}
        return Run(returned, results, tensors.decisions, tensors.inputs)

    try:
        found = joined(first := run(Answers()), run, list(given.values()))
    except _CallFailed as failure:
        raise failure.args[0] from None
    except NeedsAutograd:
        raise UnsupportedFormula("a formula cannot run a backward pass; use a reference") from None
    returned = first.returned
    return {**returned, **found} if isinstance(returned, Mapping) else found.get("", returned)


class _WorkingPrecision(TorchFunctionMode):
    """Keeps every floating-point tensor in the working dtype, while its `dtype` reads as the storage's."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self._working = _working_dtype(tensors)
        self._storage = getattr(torch, tensors.arithmetic.storage.name)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == _DTYPE_GETTER:
            return self._storage if args[0].is_floating_point() else args[0].dtype
        keywords = dict(kwargs or {})
        is_cast = function in (torch.Tensor.to, torch.Tensor.type_as)
        if is_cast and any(x is self._storage or is_floating(x) for x in (*args[1:], *keywords.values())):
            return stored(args[0].to(self._working))
        if keywords.get("dtype") is self._storage:
            keywords["dtype"] = self._working
        name = getattr(function, "__name__", "a call")
        try:
            is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            written = args[:1] if is_in_place else ()
            read, keywords = mapped(self._widened, (args[len(written) :], keywords))
            return mapped(self._result, function(*written, *read, **keywords))
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            is_clear = isinstance(error, MISUSE)
            raise _CallFailed(error if is_clear else _misfit(name, (args, keywords), error)) from None

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        """A formula's trace rounds at no cast, so even a float64 constant keeps its value."""
        is_other = tensor.is_floating_point() and tensor.dtype is not self._working
        return tensor.to(self._working) if is_other else tensor

    def _result(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() and tensor.element_size() < 4:
            remedy = "a formula serves every dtype; use stored(x)"
            raise UnsupportedFormula(f"a cast to {tensor.dtype} is not supported: {remedy}")
        return self._widened(tensor)


def either(formula: torch.Tensor, *alternatives: torch.Tensor) -> torch.Tensor:
    """One value spelt several ways. A kernel may compute it, and its gradient, as any of them."""
    trace, spellings = _trace_for("either"), [formula, *alternatives]
    if len(set(shapes := [tuple(getattr(each, "shape", ())) for each in spellings])) > 1:
        raise UnsupportedFormula(f"either takes spellings of one value, but these have shapes {shapes}")
    return _tensor(trace.tensors, any_of(trace, spellings))


def stored(x: torch.Tensor) -> torch.Tensor:
    """Admits a kernel that rounds `x` to the storage dtype, and the gradient that flows back through it."""
    return _rounded(x, functions.stored)


def saved(x: torch.Tensor) -> torch.Tensor:
    """`stored`, for what a kernel keeps for its backward pass. The `strict` contract does not admit that."""
    return _rounded(x, functions.saved)


def _rounded(tensor: torch.Tensor, round: Callable[[Bounded], Bounded]) -> torch.Tensor:
    tensors = _trace_for(round.__name__).tensors
    if not torch.is_tensor(tensor):  # a number, which is stored as it is
        return tensor
    x = tensors.value_of(tensor)
    if (result := x if x.leaf else round(x)) is not x:
        result.node.gathers_in = x.arithmetic.storage
    return _tensor(tensors, result)


def call_built_in(operator: Operator, /, *arguments: Any, **keywords: Any) -> Any:
    """Under its own signature, which may ask for less than torch's."""
    tensors, signature = _trace_for(operator.name).tensors, signature_of(operator)
    try:
        given = signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise UnsupportedFormula(f"in a formula, {operator.name} takes only {signature}: {error}") from None
    given.apply_defaults()

    def checked(name: str, value: Any) -> Any:
        if name not in operator.tensors:
            return operator.checked_option(name, value)
        return mapped(lambda each: tensors.read(tensors.settled(tensors.own(each))), value)

    try:
        with without_modes():
            found = operator.formula(**{name: checked(name, each) for name, each in given.arguments.items()})
    except ValueError as error:
        raise _misfit(operator.name, (arguments, keywords), error) from None
    return mapped(partial(_tensor, tensors), found, Bounded)


@cache
def signature_of(operator: Operator) -> inspect.Signature:
    parameter = partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    count = max(position for position, each in enumerate(operator.arguments, 1) if each.required)
    required = [parameter(each.name) for each in operator.arguments[:count]]
    optional = [parameter(x.name, default=getattr(x, "default", None)) for x in operator.arguments[count:]]
    return inspect.Signature([*required, *optional])


def _trace_for(name: str) -> Trace:
    if (trace := active()) is None or trace.tensors.rounds:
        raise UnsupportedFormula(f"formula.{name} works only in a function with @formula.operator")
    return trace


def _misfit(name: str, arguments: Any, error: Exception) -> Exception:
    """The search skips a case that raises ValueError. Only an empty one may, or a mistake would hide."""
    shapes = [tuple(each.shape) for each in tensors_in(arguments)]
    kind = OutsideDomain if any(0 in each for each in shapes) else UnsupportedFormula
    return kind(f"in the formula, {name} cannot take shapes {shapes}: {error}")


def _gathering(given: Bounded) -> Bounded:
    """Autograd adds the gradients of a leaf's uses in the leaf's dtype."""
    own = with_gradient(given, (given, passed_on))
    own.node.gathers_in, given.node.gathers_in = given.arithmetic.storage, given.arithmetic.working
    return own


def _working_dtype(tensors: Tensors) -> torch.dtype:
    """It decides only defaults, such as an epsilon. The contract says how each step rounds."""
    return torch.float64 if tensors.arithmetic.storage is FLOAT64 else torch.float32


@without_modes()
def _tensor(tensors: Tensors, value: Bounded) -> torch.Tensor:
    kind = value.leaf.dtype.kind if value.leaf else "f"
    dtype = {"b": torch.bool, "i": torch.int64}.get(kind, _working_dtype(tensors))
    return tensors.enter(torch.zeros(value.shape, dtype=dtype, device="cpu"), value)
