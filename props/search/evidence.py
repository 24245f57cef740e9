"""What the failing cases have in common, and the others mostly lack. It describes, and names no cause."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

from ulpcheck.oracles.engine.regions import Region
from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.values import WELL_MIXED
from ulpcheck.props.verdicts.judge import Judgement

# A trait is named if all the failing cases would have it by chance less often than this.
_BY_CHANCE = 1e-6
_PLACED_BY_CHANCE = 1e-4  # fewer positions are tried than traits
_BLOCKS = [2**power for power in range(16, 0, -1)]
_MOST_TRAITS = 2
_PLAIN = ("normal", WELL_MIXED)

Traits = dict[str, Any]
Test = tuple[str, Callable[[Any], bool], str]  # a trait, a test of it, and that in words


class Record(NamedTuple):
    traits: Traits
    shape: Shape = ()  # of the output that was wrong
    box: Region | None = None  # that holds its failing elements
    error: float = 1  # its rms error, over its rms


def record_of(judgement: Judgement, output: str = "") -> Record:
    case = judgement.case
    name, first = next(iter(case.tensors)), case.first_recipe
    traits: Traits = {"the width": first.width, "the count of rows": first.rows}
    for each, array in list(case.inputs.items())[:4]:
        if each == base_name(each):
            traits |= {f"{each}.shape[{axis - array.ndim}]": size for axis, size in enumerate(array.shape)}
        else:
            traits["the count of tensors"] = sum(base_name(x) == base_name(name) for x in case.inputs)
    traits |= {"values": first.source, "first": name, "options": case.options}
    traits["form"] = first.form
    changed = [n for n, x in case.options.items() if not is_spelt(x, case.operator.defaults[n])]
    traits["statements"] = [
        *(f"{each} is {value!r}" for each, value in case.options.items()),
        *(f"{each} is not at its default" for each in sorted(changed)),
        *(f"{each} is given" for each in sorted(set(map(base_name, case.inputs)))),
    ]
    if score := judgement.scores.get(output):
        error = math.sqrt(score.squared_error / score.squared_value) if score.squared_value else 1
        return Record(traits, judgement.outcome.outputs[output].shape, score.failing_box, error)
    return Record(traits)


def is_spelt(value: Any, plain: Any) -> bool:
    """Whether an option's value is `plain`, alone or for each axis."""
    return bool(value == plain or (isinstance(value, tuple) and set(value) == {plain}))


def in_common(failing: Sequence[Record], every: Sequence[Traits], shown: Record) -> str:
    """Such as "only the last element along axis -1, when the width is 1 past a multiple of 1,024".

    A position must also hold of the shrunk case that is `shown` beside it.
    """
    chosen, left = list[str](), list(every)
    while len(chosen) < _MOST_TRAITS and len(left) > len(failing):
        rests = [
            ([x for x in left if name in x and test(x[name])], words) for name, test, words in _tests(failing)
        ]
        rest, words = min(rests, key=lambda each: len(each[0]), default=(left, ""))
        if len(rest) > len(left) / 2 or (len(rest) / len(left)) ** len(failing) > _BY_CHANCE:
            break
        chosen.append(words)
        left = rest
    when = f"when {' and '.join(chosen)} ({len(failing)} of {len(left)} such cases, and none of the other"
    parts = [
        _position([*failing, shown] if shown.box else failing),
        f"{when} {len(every) - len(left)})" if chosen else "",
    ]
    return ", ".join(filter(None, parts))


def _tests(failing: Sequence[Record]) -> Iterator[Test]:
    """Those that every failing case meets."""
    shared = [name for name in failing[0].traits if all(name in each.traits for each in failing)]
    for name in shared:
        values = [each.traits[name] for each in failing]
        if type(values[0]) is int:
            yield from _of_sizes(name, values)
    first, families = failing[0].traits["first"], {each.traits["values"] for each in failing}
    if len(families) <= 3:
        yield "values", families.__contains__, f"{first} has {' or '.join(sorted(families))} values"
    for words in failing[0].traits["statements"]:
        if all(words in each.traits["statements"] for each in failing):
            yield "statements", methodcaller("count", words), words


def _of_sizes(name: str, sizes: list[int]) -> Iterator[Test]:
    least, most, distinct = min(sizes), max(sizes), len(set(sizes))
    if least == most:
        yield name, lambda x: x == least, f"{name} is {least:,}"
        return
    block = next((each for each in _BLOCKS if len({size % each for size in sizes}) == 1), 0)
    if block and distinct > 2:
        past, start = least % block, min(least, block)
        words = f"{past:,} past a multiple of {block:,}" if past else f"a multiple of {block:,}"
        yield name, lambda x: x % block == past and x >= start, f"{name} is {words}"
    yield name, lambda x: x >= least, f"{name} is {least:,} or more"
    yield name, lambda x: x <= most, f"{name} is at most {most:,}"


def _position(failing: Sequence[Record]) -> str:
    boxes = [(each.shape, each.box) for each in failing if each.box is not None]
    if len(boxes) < len(failing):
        return ""
    for axis in range(-1, -1 - min(len(shape) for shape, _ in boxes), -1):
        spans = [(*box[axis], shape[axis]) for shape, box in boxes if shape[axis] > 1]
        if math.prod(1 / size for *_, size in spans) > _PLACED_BY_CHANCE or len(spans) < 2:
            continue
        along = "element" if axis == -1 else f"index of axis {axis}"
        if all(start == size - 1 for start, _, size in spans):
            return f"only the last {along}"
        if all(stop == 1 for _, stop, _ in spans):
            return f"only the first {along}"
        for block in _BLOCKS[::-1]:
            is_in_tail = all(start >= size // block * block > 0 for start, _, size in spans)
            if is_in_tail and math.prod(1 - start / size for start, _, size in spans) < _PLACED_BY_CHANCE:
                return f"only past the last whole block of {block:,} along axis {axis}"
    return ""


def plain_error(failing: Sequence[Record], every: Sequence[Traits]) -> float:
    """The median over the cases with plain values, in which one that passes counts as none."""
    usual_form = statistics.mode(each["form"] for each in every)  # another may make any family hostile
    plain = [(family, usual_form) for family in _PLAIN]
    errors = [each.error for each in failing if (each.traits["values"], each.traits["form"]) in plain]
    passing = sum((each["values"], each["form"]) in plain for each in every) - len(errors)
    return statistics.median([*errors, *[0] * passing] or [each.error for each in failing])
