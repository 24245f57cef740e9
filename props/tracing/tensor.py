"""The tensors that a formula is written over: a shell that hands each call to the ATen trace.

It is there for what a formula has and a reference lacks: one dtype that stands for whichever is tested,
numpy's ufuncs, and the built-in operators under their own signatures.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from ulpcheck.errors import OutsideDomain
from ulpcheck.oracles import functions
from ulpcheck.oracles.bounded import Bounded, UnsupportedFormula
from ulpcheck.oracles.functions import passed_on, with_gradient
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.operators import built_in
from ulpcheck.props.tracing import names
from ulpcheck.props.tracing.algorithms import any_of
from ulpcheck.props.tracing.decisions import Answers, Decisions
from ulpcheck.props.tracing.graphs import joined
from ulpcheck.props.tracing.trace import Trace

# The dtype of every floating-point tensor of a formula: whichever the kernel is being tested in.
STORAGE = "the storage dtype"

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
_SYNTAX = "gt ge lt le eq ne neg pos abs invert getitem setitem bool"
# These are found on the class too, and torch's others only on a tensor.
_MEMBERS = "T mT t device ndim dim size numel clone contiguous float double max min"


class Tensor:
    """An argument or intermediate of a formula. `_actual` is torch's, in float64 if it is floating."""

    def __init__(self, trace: Trace, real: torch.Tensor) -> None:
        self._trace, self._actual = trace, real

    @property
    def dtype(self) -> object:
        return STORAGE if self._actual.is_floating_point() else self._actual.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._actual.shape)

    def to(self, dtype: object) -> Any:
        """To another tensor's dtype, a rounding to storage. A formula is in working precision already."""
        if dtype is STORAGE and self.dtype is STORAGE:
            return call("stored", self)
        return _traced("to", torch.Tensor.to, (self, dtype), {})

    def type_as(self, other: "Tensor") -> Any:
        return self.to(other.dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in built_in() or name in _OWN or not hasattr(torch.Tensor, name):
            known = names.known(name, f"Tensor.{name}")
            return lambda *arguments, **keywords: call(known, self, *arguments, **keywords)
        if callable(method := getattr(torch.Tensor, name)):
            return lambda *arguments, **keywords: _traced(name, method, (self, *arguments), keywords)
        return _traced(name, getattr, (self, name), {})

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        yield from self.unbind()

    def __repr__(self) -> str:
        return f"<formula tensor of shape {self.shape}>"

    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.removeprefix("special_")
        if name in built_in() and names.takes(name, function, args, kwargs or {}):
            return call(name, *args, **kwargs or {})
        return _traced(name, function, args, kwargs or {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return call(names.known("eq" if name == "equal" else name, f"numpy's {name}"), *inputs, **keywords)

    def __array_function__(self, function: Any, *rest: Any) -> NoReturn:
        raise UnsupportedFormula(f"numpy's {function.__name__} is not supported in a formula; use torch's")

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedFormula(
            "a formula's tensor cannot become a numpy array; use torch's functions on it"
        )

    def __float__(self) -> NoReturn:
        raise UnsupportedFormula(
            "a formula's tensor is no Python number, as math and float() need; write x.exp() for math.exp(x)"
        )


def _forward(name: str, method: str) -> None:
    torchs = getattr(torch.Tensor, method)

    def function(*arguments: Any, **keywords: Any) -> Any:
        return _traced(name, torchs, arguments, keywords)

    attribute = property(lambda self: _traced(name, getattr, (self, name), {}))
    setattr(Tensor, method, function if callable(torchs) else attribute)


for _name in [*_SYNTAX.split(), *(prefix + each for each in _OPERATORS.split() for prefix in ("", "r"))]:
    _forward(_name, f"__{_name}__")
for _name in _MEMBERS.split():
    _forward(_name, _name)


def call(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """One of torch's functions, a built-in operator, or one of a formula's own."""
    if name not in built_in() and name not in _OWN:
        return _traced(name, names.torchs(name), arguments, keywords)
    trace = _trace_of(name, (arguments, keywords))
    if name in _OWN:
        return _made(trace, _OWN[name](trace, *(_bounded(trace, each) for each in arguments)))
    bound = names.bind(name, arguments, keywords)
    bound.apply_defaults()
    try:
        return _made(trace, _built_in(trace, built_in()[name], bound.arguments))
    except ValueError as error:
        raise _misfit(name, (arguments, keywords), error) from None


def over_bounded(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Calls a user's formula on Bounded arrays."""
    given = {name: value for name, value in arguments.items() if isinstance(value, Bounded)}
    inputs = {name: _gathering(each) for name, each in given.items()}
    returned: list[Any] = []

    def run(decisions: Decisions) -> dict[str, Bounded]:
        trace = Trace(next(iter(given.values())).arithmetic, decisions, rounds=False)
        trace.tensors.inputs += inputs.values()
        with torch.inference_mode(False), torch.enable_grad():
            tensors = {name: _made(trace, each, _dtype_of(each)) for name, each in inputs.items()}
            returned.append(result := function(**arguments | tensors))
            named = result if isinstance(result, Mapping) else {"": result}
            return {
                n: trace.tensors.result(each._actual) for n, each in named.items() if isinstance(each, Tensor)
            }

    found = joined(run, list(inputs.values()), list(given.values()), Answers())
    return {**returned[0], **found} if isinstance(returned[0], Mapping) else found.get("", returned[0])


def _gathering(given: Bounded) -> Bounded:
    """Autograd adds the gradients of a leaf's uses in the leaf's dtype."""
    own = with_gradient(given, (given, passed_on))
    own.gathers_in, given.gathers_in = given.arithmetic.storage, given.arithmetic.working
    return own


def _dtype_of(given: Bounded) -> torch.dtype:
    assert given.leaf is not None
    return {"b": torch.bool, "i": torch.int64}.get(given.leaf.dtype.kind, torch.float64)


def _made(trace: Trace, result: Any, dtype: torch.dtype = torch.float64) -> Any:
    if isinstance(result, Mapping):
        return {name: _made(trace, each) for name, each in result.items()}
    if isinstance(result, list | tuple):
        return tuple(_made(trace, each) for each in result)
    trace.tensors.bind(real := torch.zeros(result.shape, dtype=dtype, device="cpu"), result, varies=True)
    return Tensor(trace, real)


def _traced(name: str, function: Callable[..., Any], arguments: Any, keywords: Mapping[str, Any]) -> Any:
    trace = _trace_of(name, (arguments, keywords))
    failures = []
    for spelling in names.SPELLINGS:
        try:
            with trace.running():
                real, named = spelling(_actual(arguments), _actual(names.in_torchs_words(keywords)))
                if (found := function(*real, **named)) is NotImplemented and name not in ("eq", "ne"):
                    raise TypeError(f"it does not work with a {type(real[-1]).__name__}")
                return _wrapped(trace, found)
        except (UnsupportedFormula, OutsideDomain):
            raise
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            failures.append(error)
    raise _misfit(name, (arguments, keywords), failures[0]) from None


def _misfit(name: str, arguments: Any, error: Exception) -> Exception:
    """The search skips a case that raises ValueError. Only an empty one may, or a mistake would hide."""
    shapes = [tuple(each.shape) for each in _leaves(arguments) if hasattr(each, "shape")]
    kind = OutsideDomain if any(0 in each for each in shapes) else UnsupportedFormula
    return kind(f"in the formula, {name} cannot take shapes {shapes}: {error}")


def _trace_of(name: str, arguments: Any) -> Trace:
    for each in _leaves(arguments):
        if isinstance(each, Tensor):
            return each._trace
    raise UnsupportedFormula(f"{name} needs a tensor of the formula; for plain numbers, use math")


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | Mapping):
        return [
            leaf
            for each in (value.values() if isinstance(value, Mapping) else value)
            for leaf in _leaves(each)
        ]
    return [value]


def _actual(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value._actual
    if isinstance(value, Mapping):
        return {key: _actual(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_actual, value)] if isinstance(value, list) else tuple(map(_actual, value))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray | torch.Tensor):
        tensor = dtypes.to_torch(np.array(value)) if isinstance(value, np.ndarray) else value
        return tensor.double() if tensor.is_floating_point() else tensor
    return torch.float64 if value is STORAGE else value


def _wrapped(trace: Trace, result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        if result.is_floating_point() and result.element_size() < 4:
            raise UnsupportedFormula(
                f"a cast to {result.dtype} is not supported: a formula serves every dtype; use stored(x)"
            )
        return Tensor(trace, result.double() if result.is_floating_point() else result)
    if isinstance(result, list | tuple) and not isinstance(result, torch.Size):
        return type(result)([_wrapped(trace, each) for each in result])
    return result


def _bounded(trace: Trace, value: Any) -> Bounded:
    if isinstance(value, Tensor):
        return trace.tensors.read(value._actual)
    array = (
        np.asarray(value, np.float64)
        if isinstance(value, int | float)
        else dtypes.as_array("a constant", value)
    )
    return Bounded.stored(array, trace.tensors.arithmetic)


def _built_in(trace: Trace, operator: Operator, arguments: Mapping[str, Any]) -> Any:
    def tensor(value: Any) -> Any:
        if value is None or isinstance(value, list | tuple):
            return value and [tensor(each) for each in value]
        found = _bounded(trace, value)
        if found.leaf or value.dtype is STORAGE:
            return found
        return trace.tensors.read(trace.tensors.settled(value._actual))

    return operator.formula(
        **{
            name: tensor(value) if name in operator.tensors else operator.checked_option(name, value)
            for name, value in arguments.items()
        }
    )


def _stored(x: Bounded, round: Callable[[Bounded], Bounded]) -> Bounded:
    result = x if x.leaf else round(x)
    if result is not x:
        result.gathers_in = x.arithmetic.storage
    return result


def _either(trace: Trace, *spellings: Bounded) -> Bounded:
    if len({each.shape for each in spellings}) > 1:
        shapes = [each.shape for each in spellings]
        raise UnsupportedFormula(f"either takes spellings of one value, but these have shapes {shapes}")
    return any_of(trace, list(spellings))


_OWN: dict[str, Callable[..., Bounded]] = {
    "either": _either,
    "stored": lambda trace, x: _stored(x, functions.stored),
    "saved": lambda trace, x: _stored(x, functions.saved),
}
