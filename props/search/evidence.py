"""What the failing cases have in common, and the others mostly lack. It describes, and names no cause."""

import math
import statistics
from collections.abc import Container, Iterator, Sequence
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
_MOST_TRAITS, _MOST_FAMILIES = 2, 3
_MOST_SHAPES = 8  # an optimiser may have hundreds
_ENDLESS = 2**63


class Record(NamedTuple):
    """What a run keeps of a case."""

    traits: dict[str, Any]  # each completes "... is" with a size or with words
    shapes: dict[str, Shape]  # of its first inputs
    family: str = ""  # of its first tensor
    form: str = ""
    shape: Shape = ()  # of the output that was wrong
    box: Region | None = None  # that holds its failing elements
    error: float = 1  # its rms error, over its rms


def record_of(judgement: Judgement, output: str = "") -> Record:
    case, first = judgement.case, judgement.case.first_recipe
    name, shapes = next(iter(case.tensors)), {n: x.shape for n, x in list(case.inputs.items())[:_MOST_SHAPES]}
    traits: dict[str, Any] = {"the width": first.width, "the count of rows": first.rows}
    for each, shape in list(shapes.items())[:4]:
        if each == base_name(each):
            traits |= {f"{each}.shape[{axis - len(shape)}]": size for axis, size in enumerate(shape)}
        else:
            traits["the count of tensors"] = sum(base_name(x) == base_name(name) for x in case.inputs)
    traits[f"the family of {name}"] = first.source
    for option, value in case.options.items():
        traits[option], default = repr(value), case.operator.defaults[option]
        if value != default and not (isinstance(value, tuple) and set(value) == {default}):  # for each axis
            traits[f"the value of {option}"] = "not its default"
    traits |= dict.fromkeys(map(base_name, case.inputs), "given")
    if not (score := judgement.scores.get(output)):
        return Record(traits, shapes, first.source, first.form)
    shape = judgement.outcome.outputs[output].shape
    error = math.sqrt(score.squared_error / score.squared_value) if score.squared_value else 1
    return Record(traits, shapes, first.source, first.form, shape, score.failing_box, error)


def in_common(failing: Sequence[Record], every: Sequence[Record], shown: Record) -> str:
    """Such as "only the last element along axis -1, when the width is 1 past a multiple of 1,024".

    A position must also hold of the shrunk case that is `shown` beside it.
    """
    chosen, left = list[str](), [each.traits for each in every]
    while len(chosen) < _MOST_TRAITS and len(left) > len(failing):
        rests = [
            ([each for each in left if name in each and each[name] in values], f"{name} is {words}")
            for name in failing[0].traits
            for values, words in _descriptions(name, {each.traits.get(name) for each in failing})
        ]
        rest, words = min(rests, key=lambda each: len(each[0]), default=(left, ""))
        if len(rest) > len(left) / 2 or (len(rest) / len(left)) ** len(failing) > _BY_CHANCE:
            break
        chosen.append(words)
        left = rest
    counts = f"{len(failing)} of {len(left)} such cases, and none of the other {len(every) - len(left)}"
    when = f"when {' and '.join(chosen)} ({counts})" if chosen else ""
    return ", ".join(filter(None, [_position([*failing, shown] if shown.box else failing), when]))


def _descriptions(name: str, values: set[Any]) -> Iterator[tuple[Container[Any], str]]:
    """Simple sets that hold all those values of a trait, each with its words."""
    if None in values:
        return
    least, most = min(values), max(values)
    if isinstance(least, str):
        if len(values) <= (_MOST_FAMILIES if name.startswith("the family") else 1):
            yield values, " or ".join(sorted(values))
    elif least == most:
        yield values, f"{least:,}"
    else:
        block = next((each for each in _BLOCKS if len({size % each for size in values}) == 1), 0)
        if block and len(values) > 2:
            past = least % block
            words = f"{past:,} past a multiple of {block:,}" if past else f"a multiple of {block:,}"
            yield range(min(least, block + past), _ENDLESS, block), words
        yield range(least, _ENDLESS), f"{least:,} or more"
        yield range(most + 1), f"at most {most:,}"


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


def plain_error(failing: Sequence[Record], every: Sequence[Record]) -> float:
    """The median over the cases with plain values, in which one that passes counts as none."""
    usual_form = statistics.mode(each.form for each in every)  # another may make any family hostile
    plain = [("normal", usual_form), (WELL_MIXED, usual_form)]
    errors = [each.error for each in failing if (each.family, each.form) in plain]
    passing = sum((each.family, each.form) in plain for each in every) - len(errors)
    return statistics.median([*errors, *[0] * passing] or [each.error for each in failing])
