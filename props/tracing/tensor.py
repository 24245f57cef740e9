"""The tensors that a user's formula is written over. They do as torch's do, or name what they cannot do."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from ulpcheck.oracles.bounded import Bounded, UnsupportedFormula
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.oracles.functions import passed_on, with_gradient
from ulpcheck.oracles.parts.regrouping import in_any_grouping
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.operators import built_in
from ulpcheck.props.tracing.functions import COMPARISONS, INTEGRAL, PRIMITIVES, VIEWS
from ulpcheck.props.tracing.names import WIDE, UnsupportedName, bind, is_spelling_of, known

# The dtype of every floating-point tensor of a formula: whichever the kernel is being tested in.
STORAGE = "the storage dtype"

_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow", "matmul": "matmul"}
_OPERATORS |= {"and": "logical_and", "or": "logical_or"}
_UNSUPPORTED_OPERATORS = {"mod": "%", "floordiv": "//", "xor": "^", "lshift": "<<", "rshift": ">>"}


class Tensor:
    """An argument or intermediate of a formula: exact values, and how far a correct kernel's can be."""

    def __init__(self, bounded: Bounded, dtype: object = STORAGE) -> None:
        self._bounded, self.dtype = bounded, dtype
        bounded.gathers_in = bounded.gathers_in or bounded.arithmetic.working

    device = torch.device("cpu")

    @property
    def shape(self) -> Shape:
        return self._bounded.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def mT(self) -> "Tensor":
        return Tensor(self._bounded.T, self.dtype)

    @property
    def T(self) -> "Tensor":
        return Tensor(self._bounded.permute(*range(self.ndim)[::-1]), self.dtype)

    def t(self) -> "Tensor":
        return self.T

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def to(self, dtype: object) -> "Tensor":
        """To another tensor's dtype, a rounding to storage. A formula is in working precision already."""
        if dtype is STORAGE:
            return Tensor(self._bounded if self.dtype is not STORAGE else PRIMITIVES["stored"](self._bounded))
        if dtype in WIDE:
            return Tensor(self._bounded)
        raise UnsupportedFormula(
            f"to({dtype}) is not supported, since a formula serves every dtype; use stored(x)"
        )

    def type_as(self, other: "Tensor") -> "Tensor":
        return self.to(other.dtype)

    def float(self) -> "Tensor":
        return Tensor(self._bounded)

    def contiguous(self) -> "Tensor":
        return self

    double, clone = float, contiguous

    def max(self, *arguments: Any, **keywords: Any) -> Any:
        return self._extreme("max", *arguments, **keywords)

    def min(self, *arguments: Any, **keywords: Any) -> Any:
        return self._extreme("min", *arguments, **keywords)

    def _extreme(self, name: str, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Tensor):
            return call(f"{name}imum", self, dim)
        values = call(f"a{name}", self, dim, keepdim)
        return values if dim is None else _Extremes(name, values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "where":
            return lambda condition, other: call(name, condition, self, other)
        return partial(call, known(name, f"Tensor.{name}"), self)

    def __getitem__(self, key: Any) -> "Tensor":
        keys = [_unwrapped(each, as_index=True) for each in (key if isinstance(key, tuple) else [key])]
        arrays = [at for at, each in enumerate(keys) if isinstance(each, np.ndarray | list)]
        if not arrays:
            return Tensor(self._bounded[tuple(keys)], self.dtype)
        at, index = arrays[0], np.asarray(keys[arrays[0]])
        if index.dtype == bool or not all(
            each is ... or isinstance(each, slice) for each in keys[:at] + keys[at + 1 :]
        ):
            raise UnsupportedFormula("indexing takes one integer tensor among slices; use gather or where")
        view = self._bounded[(*keys[:at], slice(None), *keys[at + 1 :])]
        axis = at - len(keys) if any(each is ... for each in keys[:at]) else at
        return Tensor(view.take(np.where(index < 0, index + view.shape[axis], index), axis), self.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        yield from self.unbind()

    def __repr__(self) -> str:
        return f"<formula tensor of shape {self.shape}>"

    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, keywords = function.__name__, kwargs or {}
        if name.startswith("__") or (name == "where" and function is not torch.where):
            like = next(each for each in args if isinstance(each, Tensor))._bounded
            own = Tensor(like.constant(_unwrapped(args[0])), _dtype(args[0]))
            return getattr(own, name)(*args[1:], **keywords)
        if name in ("max", "min"):
            return getattr(args[0], name)(*args[1:], **keywords)
        name = known(name.removeprefix("special_"), f"torch's {name}")
        if name not in PRIMITIVES and not is_spelling_of(built_in()[name], function):
            raise UnsupportedFormula(f"torch.{name} has arguments of its own; use torch.nn.functional's")
        return call(name, *args, **keywords)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return call(known("eq" if name == "equal" else name, f"numpy's {name}"), *inputs, **keywords)

    def __array_function__(self, function: Any, *rest: Any) -> NoReturn:
        raise UnsupportedFormula(f"numpy's {function.__name__} is not supported in a formula; use torch's")


class _Extremes:
    """What x.max(dim) gives: values, and indices, which have no oracle since rounding can change them."""

    def __init__(self, name: str, values: Tensor) -> None:
        self._name, self.values = name, values

    def __iter__(self) -> Iterator[Any]:
        return iter([self.values, self])

    def __getitem__(self, position: int) -> Any:
        return [self.values, self][position]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedName(self.remedy())

    def remedy(self) -> str:
        name = self._name
        return (
            f"{name}(dim) gives values and indices, and only its .values are supported; or use a{name}(dim)"
        )


def _refuse(message: str) -> Callable[..., NoReturn]:
    def method(*arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedFormula(message)

    return method


def _special_methods() -> Iterator[tuple[str, Callable[..., Any]]]:
    for method, name in {
        **_OPERATORS,
        **{each: each for each in ("gt", "ge", "lt", "le", "eq", "ne")},
    }.items():
        yield method, lambda self, other, name=name: call(name, self, other)
    for method, name in _OPERATORS.items():
        yield f"r{method}", lambda self, other, name=name: call(name, other, self)
    for method, name in {"neg": "neg", "abs": "abs", "invert": "logical_not"}.items():
        yield method, lambda self, name=name: call(name, self)
    yield "pos", lambda self: self
    for method, symbol in _UNSUPPORTED_OPERATORS.items():
        for prefix in ("", "r"):
            yield prefix + method, _refuse(f"the operator {symbol} is not supported in a formula")
    for method in ("float", "int", "index", "round", "floor", "ceil", "trunc"):
        yield (
            method,
            _refuse(
                "a formula's tensor is not a Python number, as math, float(), int() and round() need; "
                "write x.exp() for math.exp(x)"
            ),
        )
    yield "bool", _refuse("a formula cannot branch on a tensor's values; use where, maximum or minimum")
    yield "array", _refuse("a formula's tensor cannot become a numpy array; use torch's functions on it")
    yield "setitem", _refuse("assignment to x[...] is not supported in a formula; use where or cat")


for _name, _method in _special_methods():
    setattr(Tensor, f"__{_name}__", _method)


def call(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """A primitive or a built-in operator, on Tensors."""
    bound = bind(name, arguments, keywords)
    if not any(isinstance(each, Tensor | _Extremes) for each in _leaves(list(bound.arguments.values()))):
        raise UnsupportedFormula(f"{name} needs a tensor of the formula; for plain numbers, use math")
    try:
        return _applied(name, bound)
    except ValueError as error:  # the search would take this for a case to skip, and test too little
        shapes = [each.shape for each in _leaves(list(bound.arguments.values())) if hasattr(each, "shape")]
        raise UnsupportedFormula(f"in the formula, {name} cannot take shapes {shapes}: {error}") from None


def _applied(name: str, bound: inspect.BoundArguments) -> Any:
    if name not in PRIMITIVES:
        bound.apply_defaults()
        return _wrapped(_built_in(built_in()[name], bound.arguments), STORAGE)
    dtype = _result_dtype(name, bound.arguments)
    arguments = {key: _unwrapped(value, as_index=key == "index") for key, value in bound.arguments.items()}
    plain = inspect.BoundArguments(bound.signature, arguments)
    return _wrapped(PRIMITIVES[name](*plain.args, **plain.kwargs), dtype)


def over_bounded(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Calls a user's formula on Bounded arrays."""

    tensors = {name: value for name, value in arguments.items() if isinstance(value, Bounded)}

    def tensor(given: Bounded) -> Tensor:
        assert given.leaf is not None
        own = with_gradient(given, (given, passed_on))
        # Autograd adds the gradients of a leaf's uses in the leaf's dtype.
        own.gathers_in, given.gathers_in = given.arithmetic.storage, given.arithmetic.working
        return Tensor(own, _dtype(given.leaf))

    def output(value: Any) -> Any:
        found = _unwrapped(value)
        return in_any_grouping(found, list(tensors.values())) if isinstance(found, Bounded) else value

    result = function(**arguments | {name: tensor(each) for name, each in tensors.items()})
    return {n: output(each) for n, each in result.items()} if isinstance(result, Mapping) else output(result)


def _built_in(operator: Operator, arguments: Mapping[str, Any]) -> Any:
    like = next(each for each in _leaves(list(arguments.values())) if isinstance(each, Tensor | _Extremes))

    def tensor(value: Any) -> Any:
        if value is None or isinstance(value, list | tuple):
            return value and [tensor(each) for each in value]
        is_computed = not (isinstance(value, Tensor) and value._bounded.leaf)
        return _unwrapped(like).constant(_unwrapped(value, is_computed and _dtype(value) is not STORAGE))

    return operator.formula(
        **{
            name: tensor(value) if name in operator.tensors else operator.checked_option(name, value)
            for name, value in arguments.items()
        }
    )


def _leaves(value: Any) -> list[Any]:
    return [leaf for each in value for leaf in _leaves(each)] if isinstance(value, list | tuple) else [value]


def _dtype(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.dtype
    name = dtypes.name_of(getattr(value, "dtype", type(value).__name__))
    return torch.bool if name == "bool" else torch.int64 if "int" in name else STORAGE


def _result_dtype(name: str, arguments: Mapping[str, Any]) -> object:
    operands = _leaves([value for key, value in arguments.items() if key not in ("condition", "mask")])
    found = [_dtype(each) for each in operands if each is not None]
    if name in COMPARISONS:
        if name.startswith("logical") and any(each is not torch.bool for each in found):
            raise UnsupportedFormula(f"{name} (&, | or ~) takes masks and comparisons, not numbers")
        return torch.bool
    if name in VIEWS:
        return found[0]
    if name not in INTEGRAL or STORAGE in found:
        return STORAGE
    return torch.bool if set(found) == {torch.bool} and name not in ("add", "sub", "neg") else torch.int64


def _wrapped(result: Any, dtype: object) -> Any:
    if isinstance(result, Mapping):
        return {name: _wrapped(each, dtype) for name, each in result.items()}
    if isinstance(result, list | tuple):
        return tuple(_wrapped(each, dtype) for each in result)
    return Tensor(result, dtype) if isinstance(result, Bounded) else result


def _unwrapped(value: Any, as_index: bool = False) -> Any:
    if isinstance(value, _Extremes):
        raise UnsupportedFormula(value.remedy())
    if isinstance(value, Tensor):
        return _elements(value) if as_index else value._bounded
    if isinstance(value, list | tuple):
        return type(value)([_unwrapped(each) for each in value])
    if isinstance(value, np.generic):
        return value.item()
    return dtypes.as_array("a constant", value) if isinstance(value, torch.Tensor) else value


def _elements(tensor: Tensor) -> Array:
    """Indices and masks decide which operations there are, so they are needed before the rest."""
    if tensor.dtype is STORAGE:
        raise UnsupportedFormula("an index must be a tensor of integers; describe it with indices(...)")
    ball = tensor._bounded.evaluate()
    if tensor.dtype is torch.bool and ball.error.any():
        raise UnsupportedFormula("rounding could change this mask, so it can only be used with where")
    return ball.numbers.lower(ball.value).astype(dtypes.name_of(tensor.dtype))
