"""Which states of training are tried on which case.

Trying each on every case would take many times as long. So a kind of state gets the first case with each
trait, and others by chance; and each of its variants gets an ordinary case, on which a fault would show.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ulpcheck.props.cases.case import Case, Recipe
from ulpcheck.props.cases.layouts import VARIANTS
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Space
from ulpcheck.props.cases.states import IN_A_ROW, OVERLAPPING, State, fits
from ulpcheck.props.cases.values import ASSORTED, MODERATE, WELL_MIXED, Stream
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.verdicts.judge import Judgement

Names = tuple[str, ...]

_EVERY_SUBSET_UP_TO = 4  # inputs
_MOST_TENSORS = 600  # a longer list costs as much as all the other calls together
_SMALL = 4096  # elements of a case
_MOST_TUNED = 2**16  # elements of a case on which all of an autotuner's configs run in one call
# Kernels take another path from some size on. These many doublings make one band of sizes.
_BAND = 4
_LONG = 8  # earlier calls in a row, after which a short history has wrapped round


class Kind(NamedTuple):
    name: str
    one_in: int  # cases get it by chance
    follows: tuple[str, ...] = ()  # the traits of which each new value gets it; "" stands for all
    is_tried_whole: bool = False  # a small case gets every variant
    is_in_brief_runs: bool = False  # and not only by chance


# Without gradients a kernel often takes a path of its own, and such a call is cheap.
NO_GRADIENT = Kind("no gradient", 16, ("",))
MODE = Kind("mode", 64)
SUBSET = Kind("subset", 32, ("width", "arguments"))
TWO_CALLS = Kind("two calls", 64, ("width",))
CHANGED = Kind("changed", 64, ("is strided",))
AGAIN = Kind("second backward", 64, ("width",))
TUNING = Kind("tuning", 64, ("width",))
ROW = Kind("in a row", 64, is_tried_whole=True, is_in_brief_runs=True)
RESIZED = Kind("in a row, at other sizes", 16, ("width", "rows"))
OWN_STATE = Kind("own state", 1, is_tried_whole=True)  # few cases suit one
# `vary` asks for these.
OUT_BUFFER, OUT_ALIAS = Kind("out buffer", 1), Kind("out alias", 1, is_tried_whole=True)

# Stand for the two orders with an earlier case as the other call, whose shapes and options differ.
_BESIDE_EARLIER = [State(order=order) for order in OVERLAPPING]
# Likewise for the row whose earlier call has other sizes.
_AFTER_OTHER_SIZES = State(order=IN_A_ROW, earlier=1, variant=1)


@dataclass
class StateSchedule:
    """It follows from the cases alone, so a seed repeats it. A brief run leaves it all to chance."""

    space: Space
    kernel: Kernel
    is_brief: bool = False
    _traits: dict[Kind, set[Any]] = field(default_factory=dict)
    _tried: defaultdict[Any, set[State]] = field(default_factory=lambda: defaultdict(set))
    _earlier: deque[Recipe] = field(default_factory=lambda: deque(maxlen=4))
    _images: set[bool] = field(default_factory=set)  # whether each that was tried is a batch of one

    def states(self, judgement: Judgement) -> list[tuple[Kind, State]]:
        """For a case that has had its usual call."""
        case, chosen = judgement.case, list[tuple[Kind, State]]()
        assert case.recipe is not None
        if len(case.tensors) > _MOST_TENSORS:
            return []
        stream, is_telling = Stream(case.recipe.seed, "states"), _is_telling(judgement)
        is_small = case.elements <= _SMALL
        arguments, every, traits = _arguments(case), tuple(case.differentiable), _traits(judgement)
        kinds = self._variants(case, arguments, every)
        if judgement.outcome.tuning.ran and case.elements <= _MOST_TUNED:
            kinds[TUNING] = [State(tuning=True)]
        for kind, variants in kinds.items():
            is_lucky, start = not stream.index(kind.one_in), stream.index(2**16)
            tried = self._tried[kind]
            untried = [each for each in variants if each not in tried] if is_telling else []
            followed = {each for each in traits if each[0] in kind.follows or "" in kind.follows}
            is_new = kind not in self._traits or not followed <= self._traits[kind]
            if case.is_vast and (kind in self._traits or kind in (TWO_CALLS, CHANGED, AGAIN)):
                continue
            if variants and (
                is_lucky or ((untried or is_new) and (kind.is_in_brief_runs or not self.is_brief))
            ):
                pool = untried or variants
                picked = variants if kind.is_tried_whole and is_small else [pool[start % len(pool)]]
                self._traits.setdefault(kind, set()).update(traits)
                tried.update(picked if is_telling else ())
                other = max(self._earlier, key=partial(_unlike_sizes, case.recipe), default=None)
                chosen += [(kind, _with_other(each, other)) for each in picked]
        if is_telling and (is_small or not self._earlier):
            self._earlier.append(case.recipe)
        # What a kernel first caches under inference_mode it can never use in training.
        if any(state.mode == "inference_mode" for _, state in chosen) and chosen[0][0] != NO_GRADIENT:
            chosen.insert(0, (NO_GRADIENT, State("no_grad", every)))
        return sorted(chosen, key=lambda each: (each[0] != NO_GRADIENT, each[1].mode != "inference_mode"))

    def in_a_memory_format(self, case: Case) -> list[tuple[Kind, State]]:
        """A first layer's images are channels-last and need no gradient.

        A batch of one does not stand for the others, since its strides may not tell its format.
        """
        name, first = next(iter(case.tensors)), case.first_recipe
        is_an_image = first.layout == "channels_last" and len(first.shape) > 3 and min(first.shape[1:]) > 1
        is_alone = first.shape[:1] == (1,)
        if is_alone in self._images or not (is_an_image and case.has_reference and case.differentiable[1:]):
            return []
        self._images.add(is_alone)
        return [(SUBSET, State(frozen=(name,)))]

    def _variants(self, case: Case, arguments: Names, every: Names) -> dict[Kind, list[State]]:
        variants = dict(_of_any_operator(arguments, every))
        if self._earlier:
            variants[TWO_CALLS] = variants[TWO_CALLS] + _BESIDE_EARLIER
        # The masks of earlier calls' dropouts are not known.
        call = case.operator.call
        if self.kernel.stateful and call and not call.dropouts and _has_ordinary_values(case):
            variants[ROW], variants[RESIZED] = _rows(case), [_AFTER_OTHER_SIZES] if self._earlier else []
        variants[OWN_STATE] = [
            State(own_state=name)
            for name, each in case.operator.sampling.own_states.items()
            if set(each.keywords) <= set(self.kernel.told)
            and not set(each.varies) & set(self.space.fixed)
            and each.suits(case)
        ]
        if self.kernel.takes_out:
            layouts = [each for each in self.space.layouts if each != "broadcast"] or ["contiguous"]
            variants[OUT_BUFFER] = [
                State(frozen=every, out=layout, variant=variant)
                for layout in layouts
                for variant in range(1 if layout == "contiguous" else VARIANTS)
            ]
            aliases = [State(frozen=every, alias=name) for name in case.inputs]
            variants[OUT_ALIAS] = [each for each in aliases if fits(case.in_state(each))]
        return variants


@lru_cache(maxsize=256)
def _of_any_operator(arguments: Names, every: Names) -> Mapping[Kind, list[State]]:
    """`every` input that can have a gradient."""
    inference = [State("inference_mode", every), State("inference_mode")]
    return {
        NO_GRADIENT: [State("no_grad", every)],
        MODE: inference + ([State("no_grad"), State(frozen=every)] if every else []),
        SUBSET: [State(frozen=each) for each in _proper_subsets(every)],
        TWO_CALLS: [
            State(order=order, differing=each) for order in OVERLAPPING for each in (arguments, arguments[:1])
        ],
        CHANGED: list(_after_changing(arguments, every)),
        AGAIN: [State(order="again")] if every else [],
    }


def _rows(case: Case) -> list[State]:
    """Calls of one module in a row, of which the last is judged. Trained parameters change in most."""
    assert case.operator.call is not None
    assert case.recipe is not None
    call, recipe = case.operator.call, case.recipe
    constant = [*call.optional, *call.updated, *recipe.constants]
    trained = tuple(x for x in call.parameters if x not in constant and not recipe.tensors[x].kept)
    row = State(order=IN_A_ROW, differing=trained)
    rows = [
        replace(row, earlier=2),
        replace(row, earlier=1),
        replace(row, earlier=2, differing=()),
        replace(row, earlier=3, mode="no_grad", frozen=tuple(case.differentiable)),
        replace(row, earlier=_LONG),
    ]
    return list(dict.fromkeys(rows))


def _with_other(state: State, other: Recipe | None) -> State:
    if state == _AFTER_OTHER_SIZES:
        return replace(state, other=other, variant=0)
    return replace(state, other=other) if state in _BESIDE_EARLIER else state


def _proper_subsets(names: Names) -> list[Names]:
    count = len(names)
    sizes = range(1, count) if count <= _EVERY_SUBSET_UP_TO else (1, count - 1)
    return [each for size in sizes for each in itertools.combinations(names, size)]


def _after_changing(arguments: Names, differentiable: Names) -> Iterator[State]:
    """A kernel may cache always, only what needs no gradient, or only when none is recorded."""
    changed = State(order="changed", differing=arguments)
    yield changed
    for argument in arguments:
        frozen = tuple(name for name in differentiable if base_name(name) == argument)
        yield replace(changed, differing=(argument,), frozen=frozen)
    yield replace(changed, mode="no_grad")
    yield replace(changed, mode="inference_mode", frozen=differentiable)  # whose tensors have no version


def _unlike_sizes(first: Recipe, second: Recipe) -> int:
    """A size that a kernel keeps between calls shows only beside a call that has another."""
    shapes = [
        (each.shape, second.tensors[n].shape) for n, each in first.tensors.items() if n in second.tensors
    ]
    return sum(a != b for one, other in shapes for a, b in zip(one, other, strict=False))


def _arguments(case: Case) -> Names:
    return tuple(dict.fromkeys(map(base_name, case.inputs)))


def _traits(judgement: Judgement) -> set[Any]:
    """What may decide a kernel's path. Constants have none: another call would get the same numbers."""
    case = judgement.case
    assert case.recipe is not None
    first = case.first_recipe
    if first.family == "constant" and not first.specials:
        return set()
    sizes = {"width": first.width, "rows": first.rows}
    defaults = case.operator.defaults
    return {
        ("is strided", any(each.layout != "contiguous" for each in case.recipe.tensors.values())),
        ("arguments", _arguments(case)),
        ("is simulated", any(x.typical for x in judgement.scores.values())),  # only that sees a slight error
        *((name, size.bit_length() // _BAND) for name, size in sizes.items()),
        *((n, v if isinstance(v, bool | str) else v == defaults[n]) for n, v in case.options.items()),
    }


def _is_telling(judgement: Judgement) -> bool:
    """Ordinary numbers, bounds that see, and no result that is all zeros."""
    return (
        _has_ordinary_values(judgement.case)
        and judgement.verdict != "inconclusive"
        and all(each.any() for each in judgement.outcome.outputs.values() if each.size)
    )


def _has_ordinary_values(case: Case) -> bool:
    assert case.recipe is not None
    first, *others = case.recipe.tensors.values()
    return first.family in ("normal", WELL_MIXED, ASSORTED, MODERATE) and not any(
        each.family == "constant" and not each.specials for each in others
    )
