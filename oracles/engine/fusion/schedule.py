"""Recorded operations, gathered into as few loops as the reductions and calls between them allow."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ulpcheck.oracles.engine.fusion.recording import CALL, CHECK, CONSTANT, INPUT, REDUCE, Op
from ulpcheck.oracles.engine.graph import in_order
from ulpcheck.oracles.formats import Shape

# In additions: what it costs to store a result for a later loop, to load it there, and to compute it again.
_STORE, _LOAD = 8, 3
_COSTLY = {"divide": 8, "sqrt": 12, "exp": 40, "expm1": 40, "maximum": 3, "minimum": 3, "fmax": 3, "fmin": 3}


class Space(NamedTuple):
    """What a loop runs over: a shape, and its axes from the outermost in memory, without those of size 1."""

    shape: Shape
    order: tuple[int, ...]


class Loop(NamedTuple):
    space: Space
    ops: list[Op]  # each after its operands
    loads: list[Op]
    stores: list[Op]  # with the reductions, and without the checks


def scheduled(results: Sequence[Op]) -> list[Op | Loop]:
    """Calls and loops, in an order that gives the results."""
    ops = in_order(results, lambda op: op.operands)
    spaces = {op: _space(op) for op in ops if op.name not in (INPUT, CONSTANT, CALL)}
    stored = {*results, *(each for op in ops for each in op.operands if spaces.get(each) != spaces.get(op))}
    places = {op: place for place, op in enumerate(ops)}
    steps = [
        each if isinstance(each, Op) else _with_cheap(each, spaces, places, stored)
        for each in _gathered(ops, spaces)
    ]
    # From the last step back, to leave out what is no longer read.
    wanted, found = set(results), list[Op | Loop]()
    for step in reversed(steps):
        if isinstance(step, Op):
            wanted.update(step.operands)
            found.append(step)
        elif stores := [op for op in step if op in wanted]:
            wanted.difference_update(stores)
            inside = set(step)
            body = in_order(stores, lambda op: op.operands if op in inside else ())  # noqa: B023
            loads = [op for op in body if op not in inside]
            wanted.update(loads)
            kept = [op for op in stores if op.name != CHECK]
            found.append(Loop(spaces[stores[0]], [op for op in body if op in inside], loads, kept))
    return found[::-1]


def _space(op: Op) -> Space:
    walked = op.operands[0] if op.name == REDUCE else op
    axes = [axis for axis, size in enumerate(walked.shape) if size > 1]
    if all(walked.strides[axis] for axis in axes):
        axes.sort(key=lambda axis: -abs(walked.strides[axis]))
    return Space(walked.shape, tuple(axes))


def _gathered(ops: list[Op], spaces: dict[Op, Space]) -> Iterator[Op | list[Op]]:
    """A large loop waits for the small ones that feed it, and the other small ones wait until the end."""
    users, feeds = defaultdict[Op, list[Op]](list), dict.fromkeys(ops, 0)
    for op in reversed(ops):
        for operand in dict.fromkeys(op.operands):
            users[operand].append(op)
            feeds[operand] = max(feeds[operand], feeds[op], math.prod(spaces.get(op, op).shape))
    missing = {op: len(set(op.operands)) for op in ops}
    ready = defaultdict[Space | None, list[Op]](list, {None: [op for op in ops if not op.operands]})

    def finish(op: Op) -> None:
        for user in users[op]:
            missing[user] -= 1
            if not missing[user]:
                ready[spaces.get(user)].append(user)

    def urgency(space: Space | None) -> tuple[int, int]:
        size = math.prod(space.shape) if space else 0
        return (0, size) if not space or any(feeds[op] > size for op in ready[space]) else (1, -size)

    while ready:
        space = min(ready, key=urgency)
        for op in ready[space]:  # which grows meanwhile
            if op.name != REDUCE:
                finish(op)
        group = ready.pop(space)
        yield from [group] if space else (op for op in group if op.name == CALL)
        for op in group:
            if op.name == REDUCE:
                finish(op)


def _with_cheap(group: list[Op], spaces: dict[Op, Space], places: dict[Op, int], stored: set[Op]) -> list[Op]:
    """With the earlier operations that cost less to do again than to keep. The others join `stored`."""
    space, at_hand, again = spaces[group[0]], set(group), list[Op]()

    def cost(op: Op, budget: int) -> tuple[int, bool]:
        """The less of loading it and of doing it again, and whether that is the second."""
        if op in at_hand or op.shape != space.shape:
            return 0, False
        if op.name == REDUCE or spaces.get(op) != space:
            return _LOAD, False
        by_loading, total = _LOAD + _STORE * (op not in stored), _COSTLY.get(op.name, 1)
        for each in dict.fromkeys(op.operands):
            if total < min(by_loading, budget):
                total += cost(each, min(by_loading, budget) - total)[0]
        return (total, True) if total < min(by_loading, budget) else (by_loading, False)

    def bring(op: Op) -> None:
        if cost(op, _LOAD + _STORE)[1]:
            for each in op.operands:
                bring(each)
            again.append(op)
        elif op not in at_hand:
            stored.add(op)
        at_hand.add(op)

    outside = {each for op in group for each in op.operands} - at_hand
    for operand in sorted(outside, key=places.__getitem__):
        bring(operand)
    return [*again, *group]
