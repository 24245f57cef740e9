"""Which states of training are tried on which case.

Trying each on every case would take many times as long. So a kind of state gets the first case with each
trait, and others by chance; and each of its variants gets an ordinary case, on which a fault would show.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ulpcheck.props.cases.call_spec import CallSpec
from ulpcheck.props.cases.case import Case, Recipe, build
from ulpcheck.props.cases.layouts import VARIANTS
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.plan import Draw, Space
from ulpcheck.props.cases.states import IN_A_ROW, OUT, OVERLAPPING, State, fits, in_words
from ulpcheck.props.cases.values import ASSORTED, MODERATE, WELL_MIXED, Stream
from ulpcheck.props.kernel.dynamo import LEFT_OUT
from ulpcheck.props.kernel.outcome import Digests
from ulpcheck.props.kernel.problems import REUSED
from ulpcheck.props.search.configs import Configs
from ulpcheck.props.search.examiner import Examined, Examiner
from ulpcheck.props.verdicts.account import OF_THE_REFERENCE
from ulpcheck.props.verdicts.judge import Judgement

_EVERY_SUBSET_UP_TO = 4  # inputs
_MOST_TENSORS = 600  # a longer list costs as much as all the other calls together
_SMALL = 4096  # elements of a case
_MOST_TUNED = 2**16  # elements of a case on which all of an autotuner's configs run in one call
# Kernels take another path from some size on. These many doublings make one band of sizes.
_BAND = 4
_LONG = 8  # earlier calls in a row, after which a short history has wrapped round


class Kind(NamedTuple):
    name: str
    variants: list[State]
    one_in: int = 64  # cases get it by chance
    follows: tuple[str, ...] = ()  # the traits of which each new value gets it; "" stands for all
    is_tried_whole: bool = False  # a small case gets every variant


class _Waiting(NamedTuple):
    source: Case | Recipe  # a drawn case is built again, since a run's would not all fit in memory
    draw: Draw | None
    usual: Digests
    states: list[tuple[str, State]]  # each with its kind


class States:
    """One run's. They follow from the cases alone. A brief run leaves all but the rows to chance."""

    def __init__(self, space: Space, examiner: Examiner, configs: Configs) -> None:
        self._space, self._examiner, self._configs = space, examiner, configs
        self.waiting: deque[_Waiting] = deque()
        unseen = f"no call with {OUT}= was judged; make it take one, or leave it out of vary"
        self.doubt = unseen if examiner.kernel.takes_out else None
        self._met: defaultdict[str, set[Any]] = defaultdict(set)  # by kind: its name, traits and variants
        self._earlier: deque[Recipe] = deque(maxlen=4)
        self._reasons: dict[object, str] = {}  # each kind's first, since an exception's text may hold sizes
        self._abandoned: set[str] = set()

    def schedule(self, case: Case, usual: Judgement, draw: Draw | None, digests: Digests) -> None:
        """For a case that has had its usual call."""
        if not case.recipe or len(case.tensors) > _MOST_TENSORS:
            return
        stream, is_telling, traits = Stream(case.recipe.seed, "states"), _is_telling(usual), _traits(usual)
        other = max(self._earlier, key=partial(_unlike_sizes, case.recipe), default=None)
        is_brief, is_small, chosen = self._examiner.meter.budget.is_brief, case.elements <= _SMALL, []
        kinds = [*_of_any_kernel(case, other), *self._of_some_kernels(case, other)]
        for kind, variants, one_in, follows, is_tried_whole in kinds:
            is_lucky, start, met = not stream.index(one_in), stream.index(2**16), self._met[kind]
            if not variants or (case.is_vast and (kind in met or variants[0].order not in ("", IN_A_ROW))):
                continue
            untried = [each for each in variants if is_telling and replace(each, other=None) not in met]
            followed = {kind, *(each for each in traits if each[0] in follows or "" in follows)}
            if is_lucky or ((untried or not followed <= met) and (kind == IN_A_ROW or not is_brief)):
                pool = untried or variants
                for state in variants if is_tried_whole and is_small else [pool[start % len(pool)]]:
                    met.update(followed, [replace(state, other=None)] if is_telling else [])
                    if state.mode == "inference_mode":  # what is first cached there is no use in training
                        chosen.append(("no gradient", State("no_grad", tuple(case.differentiable))))
                    chosen.append((kind, state))
        if is_telling and (is_small or not self._earlier):
            self._earlier.append(case.recipe)
        if chosen:
            self.waiting.append(_Waiting(case.recipe if draw else case, draw, digests, chosen))

    def schedule_image(self, case: Case, judgement: Judgement, draw: Draw) -> None:
        """For a case in another layout. A first layer's images are channels-last and need no gradient.

        A batch of one does not stand for the others, since its strides may not tell its format.
        """
        first, met = case.first_recipe, self._met["subset"]
        is_an_image = first.layout == "channels_last" and len(first.shape) > 3 and min(first.shape[1:]) > 1
        if not (is_an_image and case.has_reference and case.differentiable[1:]):
            return
        if (trait := ("image", first.shape[0] == 1)) not in met and not judgement.problems:
            met.add(trait)
            states = [("subset", State(frozen=(next(iter(case.tensors)),)))]
            self.waiting.append(_Waiting(draw.recipe, draw, judgement.outcome.digests(), states))

    def calls(self) -> Iterator[Examined]:
        while self.waiting:
            source, draw, usual, states = self.waiting.popleft()
            case = source if isinstance(source, Case) else build(self._space.operator, source)
            for kind, state in states:
                yield from self._tried(case.in_state(state), kind, usual, draw)

    def _tried(self, case: Case, kind: str, usual: Digests, draw: Draw | None) -> Iterator[Examined]:
        examiner, configs = self._examiner, self._configs
        if kind in self._abandoned or examiner.rules_out(case.state):
            return
        if case.state.tuning and examiner.meter.is_short_of_time and any(configs.account.values()):
            return  # one call would launch them all, and the report names those that are not judged
        judgement = examiner.reexamine(configs.in_turn(case), usual)
        outcome = judgement.outcome
        if outcome.skipped and outcome.warning:
            self._abandoned.add(kind)
        if outcome.skipped in (LEFT_OUT, REUSED):  # the run's notes say so
            return
        if outcome.skipped:
            key = kind, outcome.skipped in OF_THE_REFERENCE
            outcome.skipped = self._reasons.setdefault(key, f"{in_words(case)}: {outcome.skipped}")
        elif case.state.has_out:
            self.doubt = None
        yield judgement, draw
        if not (outcome.skipped or judgement.problems or set(judgement.case.configs) <= set(case.configs)):
            configs.enter(judgement, draw)  # as of a kernel that is only for inference
            yield from configs.rerun(judgement, usual, draw)

    def _of_some_kernels(self, case: Case, other: Recipe | None) -> Iterator[Kind]:
        kernel, call, every = self._examiner.kernel, case.operator.call, tuple(case.differentiable)
        if case.configs and case.elements <= _MOST_TUNED:
            yield Kind("tuning", [State(tuning=True)], follows=("width",))
        # The masks of earlier calls' dropouts are not known.
        if kernel.stateful and case.recipe and call and not call.dropouts and _has_ordinary_values(case):
            yield Kind(IN_A_ROW, _rows(case, case.recipe, call), is_tried_whole=True)
            resized = [State(order=IN_A_ROW, earlier=1, other=other)] if other else []
            yield Kind("at other sizes", resized, 16, follows=("width", "rows"))
        own = [
            State(own_state=name)
            for name, each in case.operator.sampling.own_states.items()
            if set(each.keywords) <= set(kernel.told) and self._space.fixed.keys().isdisjoint(each.varies)
        ]
        yield Kind("own", [x for x in own if fits(case.in_state(x))], 1, is_tried_whole=True)  # few cases do
        if kernel.takes_out:
            layouts = [each for each in self._space.layouts if each != "broadcast"] or ["contiguous"]
            buffers = [State(frozen=every, out=x, variant=n) for x in layouts for n in range(VARIANTS)]
            yield Kind("out buffer", [x for x in buffers if x.out != "contiguous" or not x.variant], 1)
            aliases = [State(frozen=every, alias=name) for name in case.inputs]
            yield Kind("out alias", [x for x in aliases if fits(case.in_state(x))], 1, is_tried_whole=True)


def _of_any_kernel(case: Case, other: Recipe | None) -> Iterator[Kind]:
    """`other` is an earlier case, whose shapes and options differ."""
    arguments, every = _arguments(case), tuple(case.differentiable)
    # Without gradients a kernel often takes a path of its own, and such a call is cheap.
    yield Kind("no gradient", [State("no_grad", every)], 16, follows=("",))
    modes = [State("inference_mode", every), State("inference_mode"), State("no_grad"), State(frozen=every)]
    yield Kind("mode", modes if every else modes[:1])
    counts = range(1, len(every)) if len(every) <= _EVERY_SUBSET_UP_TO else (1, len(every) - 1)
    subsets = [State(frozen=each) for count in counts for each in itertools.combinations(every, count)]
    is_assorted = case.first_recipe.family == ASSORTED  # so that each backward path meets zeros and ties
    yield Kind("subset", subsets, 32, ("width", "arguments", "is assorted"), is_tried_whole=is_assorted)
    pairs = [State(order=order, differing=x) for order in OVERLAPPING for x in (arguments, arguments[:1])]
    pairs += [State(order=order, other=other) for order in OVERLAPPING if other]
    yield Kind("two calls", pairs, follows=("width",))
    # A kernel may cache always, only when no gradient is recorded, or only what needs none.
    changed = [State(mode, order="changed", differing=arguments) for mode in ("", "no_grad")]
    changed.append(State("inference_mode", every, "changed", differing=arguments))  # which keeps no versions
    for argument in arguments:
        frozen = tuple(name for name in every if base_name(name) == argument)
        changed.append(State(order="changed", frozen=frozen, differing=(argument,)))
    yield Kind("changed", changed, follows=("is strided",))
    yield Kind("second backward", [State(order="again")] if every else [], follows=("width",))


def _rows(case: Case, recipe: Recipe, call: CallSpec) -> list[State]:
    """Calls of one module in a row, of which the last is judged. Trained parameters change in most."""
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


def _unlike_sizes(first: Recipe, second: Recipe) -> int:
    """A size that a kernel keeps between calls shows only beside a call that has another."""
    shapes = [(x.shape, second.tensors[n].shape) for n, x in first.tensors.items() if n in second.tensors]
    return sum(a != b for one, other in shapes for a, b in zip(one, other, strict=False))


def _arguments(case: Case) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(base_name, case.inputs)))


def _traits(judgement: Judgement) -> set[Any]:
    """What may decide a kernel's path. Constants have none: another call would get the same numbers."""
    case, first, defaults = judgement.case, judgement.case.first_recipe, judgement.case.operator.defaults
    if first.family == "constant" and not first.specials:
        return set()
    return {
        ("is strided", bool(case.strided)),
        ("arguments", _arguments(case)),
        ("is assorted", first.family == ASSORTED),
        ("is simulated", any(x.typical for x in judgement.scores.values())),  # only that sees a slight error
        ("width", first.width.bit_length() // _BAND),
        ("rows", first.rows.bit_length() // _BAND),
        *((n, v if isinstance(v, bool | str) else v == defaults[n]) for n, v in case.options.items()),
    }


def _is_telling(judgement: Judgement) -> bool:
    """Ordinary numbers, bounds that see, and no result that is all zeros."""
    has_no_zeros = all(each.any() for each in judgement.outcome.outputs.values() if each.size)
    return has_no_zeros and _has_ordinary_values(judgement.case) and judgement.verdict != "inconclusive"


def _has_ordinary_values(case: Case) -> bool:
    assert case.recipe is not None
    first, *others = case.recipe.tensors.values()
    has_constants = any(each.family == "constant" and not each.specials for each in others)
    return first.family in ("normal", WELL_MIXED, ASSORTED, MODERATE) and not has_constants
