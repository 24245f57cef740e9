"""One loop as a function in LLVM's language, and the calling of it.

Sizes, strides and constants are arguments, so that one compiled function serves other shapes and cases too.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.engine.fusion import native
from ulpcheck.oracles.engine.fusion.lanes import IN_MEMORY, STARTS, B, Lanes
from ulpcheck.oracles.engine.fusion.recording import CHECK, REDUCE, Op
from ulpcheck.oracles.engine.fusion.schedule import Loop
from ulpcheck.oracles.formats import Array

# A loop over no more elements, such as one over the rows, is not worth optimising.
_BRIEF = 4096
# On AVX2 these take two registers, whose work overlaps.
_LANES = 8


class Slot(NamedTuple):
    array: Array
    address: int


def address(array: Array) -> int:
    return array.ctypes.data


class Compiled:
    """`numbers` says in which slot each operation's array is."""

    def __init__(self, loop: Loop, numbers: Mapping[Op, int]) -> None:
        arrays = [*loop.loads, *loop.stores]
        self._arrays, self._stores = [numbers[op] for op in arrays], [(numbers[op], op) for op in loop.stores]
        sizes, strides = _merged_axes(loop, arrays)
        text = _Function(loop, sizes, dict(zip(arrays, strides, strict=True))).written()
        self._function = native.compiled(text, is_hot=math.prod(sizes) > _BRIEF)
        layout = [math.prod(sizes[:-1]), *sizes, *(stride for each in strides for stride in each)]
        self._packed = partial(struct.Struct(f"{len(layout)}q{len(arrays)}Q").pack, *layout)

    def run(self, slots: list[Slot]) -> bool:
        """Whether its checks passed."""
        for number, op in self._stores:
            array = np.ndarray(op.shape, op.dtype, strides=op.strides or None)
            if op.name == REDUCE:
                array.fill(op.detail[2])
            slots[number] = Slot(array, address(array))
        return self._function(self._packed(*[slots[number][1] for number in self._arrays]))


def _merged_axes(loop: Loop, arrays: Sequence[Op]) -> tuple[list[int], list[list[int]]]:
    """The sizes to loop over, outermost first, and each array's strides along them."""
    shape, sizes, columns = loop.space.shape, list[int](), list[list[int]]()
    padded = [(0,) * (len(shape) - len(op.strides)) + op.strides for op in arrays]
    for axis in loop.space.order:
        column = [each[axis] for each in padded]
        if columns and columns[-1] == [stride * shape[axis] for stride in column]:
            sizes[-1], columns[-1] = sizes[-1] * shape[axis], column
        else:
            sizes.append(shape[axis])
            columns.append(column)
    return sizes or [1], [list(each) for each in zip(*columns or [[0] * len(arrays)], strict=True)]


class _Function:
    """An outer loop over rows, and an inner one over vectors. A row's last vector overlaps the one before."""

    def __init__(self, loop: Loop, sizes: list[int], strides: dict[Op, list[int]]) -> None:
        self.loop, self.rank, self.strides = loop, len(sizes), strides
        self.emit = Lanes(_LANES if sizes[-1] >= _LANES else 1)
        self.values: dict[Op, str] = {}
        self.totals = [op for op in loop.stores if op.name == REDUCE and not strides[op][-1]]

    def written(self) -> str:
        emit, say = self.emit, self.emit.lines.append
        self._entry()
        say("br label %rows\nrows:\n%row = phi i64 [0, %entry], [%next_row, %checked]")
        self._row()
        say("br label %vectors\nvectors:\n%column = phi i64 [0, %rows], [%next_column, %vectors]")
        self._vector()
        say(f"%next_column = add i64 %column, {emit.width}")
        say(f"br i1 {emit(f'icmp slt i64 %next_column, {self.sizes[-1]}')}, label %vectors, label %row_end")
        say("row_end:")
        self._row_end()
        bits = emit(f"bitcast {emit.type(B)} %passes to i{emit.width}")
        say(f"br i1 {emit(f'icmp eq i{emit.width} {bits}, -1')}, label %checked, label %failed")
        say("failed:\nret i8 0\nchecked:\n%next_row = add i64 %row, 1")
        say(f"br i1 {emit(f'icmp slt i64 %next_row, {self.rows}')}, label %rows, label %end\nend:\nret i8 1")
        return "\n".join(
            [*emit.declared, "define i8 @loop(ptr %arguments) nounwind {\nentry:", *emit.lines, "}"]
        )

    def _argument(self, index: int, type: str = "i64") -> str:
        return self.emit(f"load {type}, ptr {self.emit(f'getelementptr i64, ptr %arguments, i64 {index}')}")

    def _entry(self) -> None:
        rank, count = self.rank, len(self.strides)
        self.rows, *self.sizes = map(self._argument, range(rank + 1))
        self.last = self.emit(f"sub i64 {self.sizes[-1]}, {self.emit.width}")
        self.steps, self.starts = dict[Op, list[str]](), dict[Op, str]()
        for index, (op, strides) in enumerate(self.strides.items()):
            self.starts[op] = self._argument(1 + rank + count * rank + index, "ptr")
            first = 1 + rank + index * rank
            self.steps[op] = [
                self._argument(first + axis) if each else "" for axis, each in enumerate(strides)
            ]
            if op in self.loop.loads and not any(strides):
                self.values[op] = self._load(op, "0")

    def _row(self) -> None:
        emit, rest, places = self.emit, "%row", list[str]()
        for size in self.sizes[-2:0:-1]:
            places.insert(0, emit(f"urem i64 {rest}, {size}"))
            rest = emit(f"udiv i64 {rest}, {size}")
        for op, steps in self.steps.items():
            for place, step in zip([rest, *places], steps[:-1], strict=False):
                if step:
                    self.starts[op] = self._moved(self.starts[op], emit(f"mul i64 {place}, {step}"))
            if op in self.loop.loads and op not in self.values and not steps[-1]:
                self.values[op] = self._load(op, "0")

    def _vector(self) -> None:
        emit, stores = self.emit, set(self.loop.stores)
        for index, op in enumerate(self.totals):
            start = emit.number(STARTS[op.detail[0]], op.dtype)
            self.values[op] = emit(f"phi {emit.type(op.dtype)} [{start}, %rows], [%total{index}, %vectors]")
        passes = emit(f"phi {emit.type(B)} [{emit.number(1, B)}, %rows], [%passes, %vectors]")
        at = emit(f"select i1 {emit(f'icmp slt i64 %column, {self.last}')}, i64 %column, i64 {self.last}")
        lane_numbers = ", ".join(f"i64 {lane}" for lane in range(emit.width))
        seen = self._spread(emit(f"sub i64 %column, {at}"), "i64")
        is_new = emit(f"icmp sge {emit.vector('i64')} <{lane_numbers}>, {seen}")
        for op in self.loop.ops:
            for each in op.operands:
                if each not in self.values:
                    self.values[each] = self._load(each, at)
            operands = [(self.values[each], each.dtype) for each in op.operands]
            if op.name == CHECK:
                passes = emit.binary("and", passes, operands[0][0], B)
            elif op.name != REDUCE:
                self.values[op] = emit.applied(op.name, operands, op.dtype)
            else:
                term = emit.converted(*operands[0], op.dtype)
                if op.detail[0] == "add":  # the others can take a term twice
                    term = emit.select(is_new, term, "zeroinitializer", op.dtype)
                so_far = self.values[op] if op in self.totals else self._load(op, at)
                self.values[op] = self._joined(op, so_far, term)
            if op in self.totals:
                vector = emit.type(op.dtype)
                emit.lines.append(
                    f"%total{self.totals.index(op)} = bitcast {vector} {self.values[op]} to {vector}"
                )
            elif op in stores:
                self._store(op, at, self.values[op])
        emit.lines.append(f"%passes = bitcast {emit.type(B)} {passes} to {emit.type(B)}")

    def _row_end(self) -> None:
        width = self.emit.width
        for op in self.totals:
            total, vector = self.values[op], self.emit.type(op.dtype)
            for power in range(width.bit_length() - 1):
                order = ", ".join(f"i32 {lane ^ 2**power}" for lane in range(width))
                others = self.emit(
                    f"shufflevector {vector} {total}, {vector} poison, <{width} x i32> <{order}>"
                )
                total = self._joined(op, total, others)
            self._store(op, "0", self._joined(op, self._load(op, "0"), total))

    def _joined(self, op: Op, a: str, b: str) -> str:
        return self.emit.applied(op.detail[0], [(a, op.dtype), (b, op.dtype)], op.dtype)

    def _moved(self, pointer: str, distance: str, unit: str = "i8") -> str:
        return self.emit(f"getelementptr {unit}, ptr {pointer}, i64 {distance}")

    def _spread(self, scalar: str, element: str) -> str:
        emit, vector = self.emit, self.emit.vector(element)
        first = emit(f"insertelement {vector} poison, {element} {scalar}, i32 0")
        return emit(f"shufflevector {vector} {first}, {vector} poison, {emit.vector('i32')} zeroinitializer")

    def _is_dense(self, op: Op) -> bool:
        return self.strides[op][-1] == op.dtype.itemsize

    def _lane_addresses(self, op: Op, at: str) -> list[str]:
        emit, step = self.emit, self.steps[op][-1]
        if not step:
            return [self.starts[op]]
        places = [emit(f"add i64 {at}, {lane}") for lane in range(emit.width)]
        return [self._moved(self.starts[op], emit(f"mul i64 {each}, {step}")) for each in places]

    def _load(self, op: Op, at: str) -> str:
        emit, element = self.emit, IN_MEMORY[op.dtype]
        vector = emit.vector(element)
        if self._is_dense(op):
            value = emit(f"load {vector}, ptr {self._moved(self.starts[op], at, element)}, align 1")
        else:
            scalars = [emit(f"load {element}, ptr {each}, align 1") for each in self._lane_addresses(op, at)]
            value = self._spread(scalars[0], element)
            for lane, scalar in enumerate(scalars[1:], 1):
                value = emit(f"insertelement {vector} {value}, {element} {scalar}, i32 {lane}")
        return emit(f"icmp ne {vector} {value}, zeroinitializer") if op.dtype == B else value

    def _store(self, op: Op, at: str, value: str) -> None:
        emit, element = self.emit, IN_MEMORY[op.dtype]
        vector = emit.vector(element)
        if op.dtype == B:
            value = emit(f"zext {emit.type(B)} {value} to {vector}")
        if self._is_dense(op):
            emit.lines.append(
                f"store {vector} {value}, ptr {self._moved(self.starts[op], at, element)}, align 1"
            )
            return
        for lane, address in enumerate(self._lane_addresses(op, at)):
            scalar = emit(f"extractelement {vector} {value}, i32 {lane}")
            emit.lines.append(f"store {element} {scalar}, ptr {address}, align 1")
