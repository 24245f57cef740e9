"""Running the same work on many tiles: by numpy while it is recorded, and then compiled."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ulpcheck.oracles.engine.fusion.loops import Compiled
from ulpcheck.oracles.engine.fusion.recording import CONSTANT, Noted, Op, Recording, form_of, leaves, mapped
from ulpcheck.oracles.engine.fusion.schedule import scheduled
from ulpcheck.oracles.formats import Array

T = TypeVar("T")

# Tiles that go more ways than this through the rules would spend longer on compiling than they save.
_MOST_PROGRAMS = 12


class Program:
    """One way through the rules."""

    def __init__(self, recording: Recording, result: Any) -> None:
        self._inputs, self._conditions = [each.op for each in recording.inputs], list(recording.branches)
        self.answers = tuple(recording.branches.values())
        self._result = mapped(result, Noted, lambda each: each.op)

    @cached_property
    def steps(self) -> list[tuple[Op | Compiled, list[Op]]]:
        """Each with the operands that no later one reads."""
        results = [*leaves(self._result, Op), *self._conditions]
        wanted, found = set(results), []
        for step in reversed(scheduled(results)):
            operands = step.operands if isinstance(step, Op) else step.loads
            spent = [op for op in dict.fromkeys(operands) if op not in wanted and op.name != CONSTANT]
            wanted.update(spent)
            found.append((step if isinstance(step, Op) else Compiled(step), spent))
        return found[::-1]

    def run(self, inputs: Sequence[Array]) -> tuple[tuple[bool, ...] | None, Any]:
        """How this tile answers the conditions, and its result, which stands if those are `answers`."""
        values = dict(zip(self._inputs, inputs, strict=True))
        for step, spent in self.steps:
            if isinstance(step, Compiled):
                step.run(values)
            else:
                function, *arguments = step.detail
                args, keywords = mapped(arguments, Op, values.__getitem__)
                values[step] = np.asarray(function(*args, **keywords))
                if form_of(values[step]) != (step.shape, step.dtype, step.strides):
                    return None, None
            for op in spent:
                del values[op]
        return tuple(bool(values[op]) for op in self._conditions), mapped(
            self._result, Op, values.__getitem__
        )


class Programs:
    """Of one sweep. `key` names a piece of work: with equal keys and equal inputs, results must be equal."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[Program]] = {}
        self._recordings, self._compiling = 0, threading.Lock()

    def run(
        self, key: Hashable, work: Callable[[Sequence[Any]], T], inputs: Sequence[Array], record: bool
    ) -> T:
        known = self._known.setdefault((key, *map(form_of, inputs)), [])
        candidates = known[::-1]
        while candidates:
            program = candidates.pop(0)
            with self._compiling:
                program.steps  # noqa: B018
            answers, result = program.run(inputs)
            if answers == program.answers:
                known.sort(key=lambda each: each is program)  # the next tile is likely to go the same way
                return result  # type: ignore[no-any-return]
            candidates = [each for each in candidates if answers and _may_fit(each, program, answers)]
        if not record or self._recordings >= _MOST_PROGRAMS:
            return work(inputs)
        self._recordings += 1
        recording = Recording(inputs)
        result = work(recording.inputs)
        if not recording.spoilt_by:
            known.append(Program(recording, result))
        return mapped(result, Noted, lambda each: each.value)  # type: ignore[no-any-return]


def _may_fit(program: Program, tried: Program, answers: tuple[bool, ...]) -> bool:
    """Two programs ask the same questions until an answer differs, and so far a tile's answers are sound."""
    first = next(index for index, answer in enumerate(answers) if answer != tried.answers[index])
    return program.answers[: first + 1] == answers[: first + 1]
