"""Running the same work on many tiles: by numpy while it is recorded, and then compiled."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ulpcheck.oracles.engine.fusion.checks import check
from ulpcheck.oracles.engine.fusion.loops import Compiled, Slot, address
from ulpcheck.oracles.engine.fusion.recording import (
    CALL,
    CONSTANT,
    REDUCE,
    Noted,
    Op,
    Recording,
    form_of,
    leaves,
    mapped,
)
from ulpcheck.oracles.engine.fusion.schedule import scheduled
from ulpcheck.oracles.engine.graph import in_order
from ulpcheck.oracles.formats import Array

T = TypeVar("T")

# Tiles that go more ways than this through the rules would spend longer on compiling than they save.
_MOST_PROGRAMS = 12
_COMPILING = threading.Lock()


class _Step(NamedTuple):
    work: Compiled | int  # a loop, or the number of a call
    spent: list[int]  # the arrays that no later step reads


@lru_cache(256)
def _steps(structure: tuple[Any, ...], results: tuple[int, ...]) -> list[_Step]:
    """Another case of the same formula has the same structure, with other constants."""
    ops = list[Op]()
    for name, operands, *rest in structure:
        ops.append(Op(name, tuple(ops[each] for each in operands), *rest))
    numbers, steps = {op: number for number, op in enumerate(ops)}, []
    wanted = {ops[each] for each in results}
    for step in reversed(scheduled([ops[each] for each in results])):
        operands = step.operands if isinstance(step, Op) else step.loads
        spent = [op for op in dict.fromkeys(operands) if op not in wanted]
        wanted.update(spent)
        work = numbers[step] if isinstance(step, Op) else Compiled(step, numbers)
        steps.append(_Step(work, [numbers[op] for op in spent]))
    return steps[::-1]


class Program:
    """One way through the rules."""

    def __init__(self, recording: Recording, result: Any) -> None:
        self._result = mapped(result, Noted, lambda each: each.op)
        results = [*leaves(self._result, Op), *(check(*each) for each in recording.branches.items())]
        self._ops = in_order(results, lambda op: op.operands)
        self._numbers = numbers = {op: number for number, op in enumerate(self._ops)}
        self._inputs = [numbers.get(each) for each in recording.inputs]
        self._constants = [
            Slot(op.detail, address(op.detail)) if op.name == CONSTANT else None for op in self._ops
        ]
        self._structure = tuple(
            (
                op.name,
                tuple(map(numbers.get, op.operands)),
                op.detail if op.name == REDUCE else None,
                *op.form,
            )
            for op in self._ops
        )
        self._results, self._steps = tuple(numbers[op] for op in results), list[_Step]()

    def run(self, inputs: Sequence[Array]) -> tuple[Any] | None:
        """None if this tile goes another way."""
        with _COMPILING:
            self._steps = self._steps or _steps(self._structure, self._results)
        slots: list[Any] = self._constants.copy()
        for number, array in zip(self._inputs, inputs, strict=True):
            if number is not None:
                slots[number] = Slot(array, address(array))

        def arrays(tree: Any) -> Any:
            return mapped(tree, Op, lambda op: slots[self._numbers[op]].array)

        for work, spent in self._steps:
            if isinstance(work, int):
                op = self._ops[work]
                assert op.name == CALL
                function, args, keywords = op.detail
                array = np.asarray(function(*arrays(args), **(arrays(keywords) if keywords else {})))
                if form_of(array) != op.form:
                    return None
                slots[work] = Slot(array, address(array))
            elif not work.run(slots):
                return None
            for number in spent:
                slots[number] = None
        return (arrays(self._result),)


class Programs:
    """Of one sweep. `key` names a piece of work: with equal keys and equal inputs, results must be equal."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[Program]] = {}
        self._recordings = 0

    def run(
        self, key: Hashable, work: Callable[[Sequence[Any]], T], inputs: Sequence[Array], record: bool
    ) -> T:
        key = key, *map(form_of, inputs)
        known = self._known.get(key, [])
        for program in known:
            if found := program.run(inputs):
                if program is not known[0]:  # the next tile is likely to go the same way
                    self._known[key] = [program, *(each for each in self._known[key] if each is not program)]
                return found[0]  # type: ignore[no-any-return]
        if not record or self._recordings >= _MOST_PROGRAMS:
            return work(inputs)
        self._recordings += 1
        recording = Recording()
        result = work([recording.given(each) for each in inputs])
        if recording.spoilt_by:  # as the other tiles' would be
            self._recordings = _MOST_PROGRAMS
        else:
            self._known[key] = [Program(recording, result), *self._known.get(key, [])]
        return mapped(result, Noted, lambda each: each.value)  # type: ignore[no-any-return]
