"""Stand-ins for arrays, which compute as numpy does and note each operation."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ulpcheck.oracles.arrays import StandIn
from ulpcheck.oracles.engine.fusion import lanes
from ulpcheck.oracles.formats import Array, Shape

INPUT, CONSTANT, CALL, REDUCE, CHECK = "input", "constant", "call", "reduce", "check"
Form = tuple[Shape, np.dtype[Any], Shape]  # with the strides last


@dataclass(eq=False, slots=True)
class Op:
    """`name` is one of the five above, or that of an elementwise operation."""

    name: str
    operands: tuple["Op", ...]
    detail: Any  # a constant's array; a call's function and arguments; a reduction's kind, axes and start
    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape

    @property
    def form(self) -> Form:
        return self.shape, self.dtype, self.strides


def form_of(array: Array) -> Form:
    shape, strides = array.shape, array.strides
    if 1 in shape:  # numpy's stride along such an axis is arbitrary
        strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return shape, array.dtype, strides


def mapped(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """The same lists, tuples and dicts, with each leaf of that kind changed."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {key: mapped(each, kind, change) for key, each in tree.items()}
    if not isinstance(tree, list | tuple):
        return tree
    items = [mapped(each, kind, change) for each in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def leaves(tree: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    mapped(tree, kind, found.append)
    return found


class Recording:
    """Equal operations on equal operands are noted once."""

    def __init__(self) -> None:
        self._ops: dict[Hashable, Op] = {}
        self.inputs: list[Op] = []
        self.branches: dict[Op, bool] = {}  # each condition that a rule asked about, with the answer
        self.spoilt_by = ""  # an operation that took values out of the record

    def given(self, array: Array) -> "Noted":
        stand_in = self.noted(INPUT, (), None, array, len(self.inputs))
        self.inputs.append(stand_in.op)
        return stand_in

    def noted(self, name: str, operands: tuple[Op, ...], detail: Any, value: Any, key: Any = None) -> "Noted":
        array = np.asarray(value)
        shape, dtype, strides = form_of(array)
        if not (op := self._ops.get(key := (name, operands, dtype, strides, key))):
            op = self._ops[key] = Op(name, operands, detail, shape, dtype, strides)
        return Noted(self, op, array)

    def op_of(self, operand: Any) -> Op:
        if type(operand) is Noted:
            return operand.op
        array = np.asarray(operand)
        return self.noted(CONSTANT, (), array, array, _key(array)).op

    def elementwise(self, name: str, operands: Sequence[Any], value: Any) -> "Noted | None":
        """None for an operation, or a dtype, that the loops lack."""
        ops = tuple(map(self.op_of, operands))
        if not (value.size and lanes.has(name, tuple([each.dtype for each in ops]), value.dtype)):
            return None
        return self.noted(name, ops, None, value)

    def call(self, function: Callable[..., Any], args: Any, keywords: Any, value: Any = None) -> Any:
        if value is None:
            value = function(*_values(args), **_values(keywords))
        if not isinstance(value, np.ndarray | np.generic):
            self.spoilt_by = getattr(function, "__name__", "a call")
            return value
        arguments = mapped((args, keywords), Noted, lambda each: each.op)
        key = function, _key(arguments)
        return self.noted(CALL, tuple(leaves(arguments, Op)), (function, *arguments), value, key)


def _values(tree: Any) -> Any:
    return mapped(tree, Noted, lambda each: each.value)


def _key(tree: Any) -> Hashable:
    """The record holds each array that it knows by identity, so no other can take its place."""
    if isinstance(tree, np.ndarray):
        return (tree.dtype, tree.shape, tree.tobytes()) if tree.size == 1 else id(tree)
    if isinstance(tree, slice):
        return slice, tree.start, tree.stop, tree.step
    if isinstance(tree, list | tuple | dict):
        return type(tree), *map(_key, tree.items() if isinstance(tree, dict) else tree)
    return (type(tree), tree) if isinstance(tree, Hashable) else id(tree)


def _reduction(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda x, axis=None, **keywords: ufunc.reduce(x, axis, **keywords)


def _as_call(name: str) -> Callable[..., Any]:
    method = getattr(np.ndarray, name)
    return lambda x, *args, **keywords: x.passed_to(method, x, *args, **keywords)


class Noted(NDArrayOperatorsMixin, StandIn):
    """What it has no answer to is left to its array, and spoils the record; so results are always right."""

    __slots__ = ("op", "recording", "value")

    def __init__(self, recording: Recording, op: Op, value: Array) -> None:
        self.recording, self.op, self.value = recording, op, value

    sum, max, min = _reduction(np.add), _reduction(np.maximum), _reduction(np.minimum)
    any, all = _reduction(np.logical_or), _reduction(np.logical_and)
    reshape, transpose, swapaxes = map(_as_call, ("reshape", "transpose", "swapaxes"))
    ravel, take = map(_as_call, ("ravel", "take"))

    def passed_to(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        return self.recording.call(function, args, keywords)

    def astype(self, dtype: Any, order: Any = "K", *, copy: bool = True) -> Any:
        value = self.value.astype(dtype, order, copy=False)
        return self if value is self.value else self._either("astype", value, dtype, order)

    def view(self, dtype: Any) -> Any:
        value = self.value.view(dtype)
        return self._either("view", value if value.flags.forc else value.copy("K"), dtype)

    def _either(self, name: str, value: Array, *args: Any) -> Any:
        in_a_loop = self.recording.elementwise(name, [self], value)
        return self.passed_to(getattr(np.ndarray, name), self, *args) if in_a_loop is None else in_a_loop

    def __getitem__(self, key: Any) -> Any:
        return self.passed_to(getitem, self, key)

    def __bool__(self) -> bool:
        return self.recording.branches.setdefault(self.op, bool(self.value))

    def __len__(self) -> int:
        return len(self.value)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.value, name)
        if name not in ("shape", "size", "ndim", "dtype"):
            self.recording.spoilt_by = name
        return found

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        self.recording.spoilt_by = "np.asarray"
        return np.array(self.value, dtype, copy=copy)

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __setitem__(self, key: Any, value: Any) -> None:
        np.asarray(self)[key] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        if "out" in keywords:
            return self._in_place(getattr(ufunc, method), args, **keywords)
        function, name, operands = getattr(ufunc, method), ufunc.__name__, args
        if method == "reduce" and keywords.get("where", True) is not True and name in lanes.STARTS:
            args = (np.where(keywords.pop("where"), args[0], lanes.STARTS[name]),)
            return function(*args, **keywords)
        if method == "reduce" and name.startswith("logical") and self.dtype != bool:
            return function(self != 0, **keywords)
        if ufunc is np.power and type(args[1]) is int and args[1] == 2:
            return args[0] * args[0]
        value, found = (
            function(*[each.value if type(each) is Noted else each for each in args], **keywords),
            None,
        )
        if method == "__call__" and keywords.keys() <= {"dtype"}:
            found = self.recording.elementwise(name, operands, value)
        elif method == "reduce":
            found = self._reduced(name, value, **keywords)
        return self.recording.call(function, args, keywords, value) if found is None else found

    def _in_place(self, function: Callable[..., Any], args: Any, out: tuple[Any], **keywords: Any) -> Any:
        """As for `a += b`."""
        (target,) = out
        if type(target) is Noted and target is args[0] and not keywords:
            result = function(*args).astype(target.dtype)
            target.op, target.value = result.op, result.value
        else:
            self.recording.spoilt_by = "out="
            function(*_values(args), out=_values(target), **_values(keywords))
        return target

    def _reduced(
        self,
        name: str,
        value: Array,
        axis: Any = 0,
        keepdims: bool = False,
        initial: Any = None,
        **other: Any,
    ) -> "Noted | None":
        has_lanes = name in lanes.STARTS and lanes.has(name, (self.dtype, value.dtype), value.dtype)
        if other or not (has_lanes and self.size and (keepdims or not value.ndim)):
            return None
        axes = (
            tuple(range(self.ndim))
            if axis is None
            else np.lib.array_utils.normalize_axis_tuple(axis, self.ndim)
        )
        detail = name, axes, lanes.STARTS[name] if initial is None else initial
        return self.recording.noted(REDUCE, (self.op,), detail, value, (detail, value.shape))

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, keywords: Any) -> Any:
        if function in _OF_THE_SHAPE and not leaves((args[1:], keywords), Noted):
            return function(self.value, *args[1:], **keywords)
        if function in _COMPOSED:
            return _COMPOSED[function](*args, **keywords)
        if function is np.broadcast_to and args[1] == self.shape:
            return self
        value = function(*_values(args), **_values(keywords))
        found = self.recording.elementwise("where", args, value) if function is np.where else None
        return self.recording.call(function, args, keywords, value) if found is None else found


_OF_THE_SHAPE = {np.shape, np.size, np.ndim, np.zeros_like, np.ones_like, np.full_like}
_COMPOSED: dict[Callable[..., Any], Callable[..., Any]] = {
    np.sum: Noted.sum,
    np.max: Noted.max,
    np.any: Noted.any,
    np.all: Noted.all,
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    np.vdot: lambda a, b: (a * b).sum(),
    np.count_nonzero: lambda x, axis=None, **keywords: (x != 0).sum(axis, **keywords),
}
