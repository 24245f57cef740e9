"""A batch is all the calls on one set of values: the usual one, and others in other layouts and states.
An autotuned kernel's other configs are among them.

The exact results and their bounds are computed once for a batch, and a call that gives the bits of the usual
one needs none. The other states come after all the usual calls of a run. So what they leave behind in a
kernel, and the graphs that they compile, cannot fail a usual call.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ulpcheck.props.cases.case import Case, Recipe, build
from ulpcheck.props.cases.plan import Draw, Space
from ulpcheck.props.cases.states import OUT, USUAL, State, in_words
from ulpcheck.props.kernel.autotuning import substitutions
from ulpcheck.props.kernel.dynamo import LEFT_OUT
from ulpcheck.props.kernel.outcome import Digests
from ulpcheck.props.kernel.problems import REUSED
from ulpcheck.props.search.configs import Configs
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.search.layouts import Layouts
from ulpcheck.props.search.states import Kind, StateSchedule
from ulpcheck.props.verdicts.account import WARNING
from ulpcheck.props.verdicts.judge import Expected, Judgement

_KEPT_BYTES = 2**26  # beyond that, a case that waits for its states is built again from its recipe
# A case gets two other layouts, or one if it has more than the first of these elements. Past the second
# it gets none, unless the run's first case was about as large.
_SMALL, _LARGE = 2**12, 2**15


class Examined(NamedTuple):
    """One call's judgement and its next steps', up to the first that fails. A saved case has no draw."""

    judgements: list[Judgement]
    draw: Draw | None


class _Waiting(NamedTuple):
    source: Case | Recipe
    draw: Draw | None
    usual: Digests
    states: list[tuple[Kind, State]]


class Batches:
    """One run's. Of the calls beside the usual ones, it gives only those that were wrong or skipped."""

    def __init__(self, space: Space, examiner: Examiner) -> None:
        self._space, self._examiner = space, examiner
        self._layouts, self.configs = Layouts(), Configs()
        self._schedule = StateSchedule(space, examiner.kernel, examiner.meter.budget.is_brief)
        self._waiting: deque[_Waiting] = deque()
        self._bytes = self._first_elements = 0
        self._reasons: dict[Kind, str] = {}  # each kind's first, since an exception's text may hold sizes
        self._abandoned: set[Kind] = set()
        self._has_seen_out = False
        self.doubt: str | None = None  # why the run is no pass

    def examine(self, case: Case, draw: Draw | None) -> Iterator[Examined]:
        """The usual call first. A saved case that names its configs runs in those alone."""
        expected, saved = self._examiner.expected(case, draw), case.configs
        judgements = self._examiner.examine(self.configs.in_turn(case), expected)
        usual = judgements[0]
        if not saved:
            self.configs.enter(usual, draw)
        self._examiner.caveats += [WARNING + each for each in substitutions(case, usual.case)]
        yield Examined(judgements, draw)
        is_whole = not (usual.outcome.skipped or usual.outcome.problems or usual.mismatches)
        if not is_whole or case.recipe is None:
            return
        case, digests = case.with_configs(usual.case.configs), usual.outcome.digests()
        if not saved:
            yield from self._in_other_configs(usual, digests, draw, expected)
        if case.state != USUAL:
            return
        assert case.recipe is not None
        if states := self._schedule.states(usual):
            self._bytes += sum(each.nbytes for each in case.tensors.values())
            source = case if self._bytes <= _KEPT_BYTES else case.recipe
            self._waiting.append(_Waiting(source, draw, digests, states))
        for other in self._other_layouts(draw) if draw else ():
            laid_out = case.laid_out_as(other.recipe).with_configs(case.configs)
            judgement = self._examiner.reexamine(laid_out, digests, expected)
            if judgement.problems or judgement.outcome.skipped:
                yield Examined([judgement], other)
            elif states := self._schedule.in_a_memory_format(judgement.case):
                self._waiting.append(_Waiting(judgement.case, other, judgement.outcome.digests(), states))

    def _in_other_configs(
        self, first: Judgement, usual: Digests, draw: Draw | None, expected: Expected | None = None
    ) -> Iterator[Examined]:
        meter = self._examiner.meter
        for case in self.configs.others(first):
            if meter.is_late or meter.is_interrupted() or (meter.is_short_of_time and not self.configs.due):
                return
            self.configs.enter(judgement := self._examiner.reexamine(case, usual, expected), draw)
            if judgement.problems or judgement.outcome.skipped:
                yield Examined([judgement], draw)

    def _other_layouts(self, draw: Draw) -> Iterator[Draw]:
        is_first = not self._first_elements
        self._first_elements = self._first_elements or draw.elements
        if draw.elements > max(_LARGE, 4 * self._first_elements):
            return
        is_brief = self._examiner.meter.budget.is_brief
        if not (is_brief or self._examiner.meter.is_spent):
            yield from self._layouts.each_alone(draw)
        for _ in range(2 if draw.elements <= _SMALL and not is_brief else 1):
            is_affordable = is_first or not self._examiner.meter.is_spent
            if is_affordable and (other := self._layouts.another(draw)):
                yield other

    def in_other_states(self, is_over: Callable[[], bool] = lambda: False) -> Iterator[Examined]:
        """The cases so far."""
        while self._waiting and not is_over():
            source, draw, usual, states = self._waiting.popleft()
            case = source if isinstance(source, Case) else build(self._space.operator, source)
            for kind, state in states:
                if not is_over():
                    yield from self._tried(case.in_state(state), kind, usual, draw)
        self._bytes, self.doubt = 0, None
        if self._examiner.kernel.takes_out and not self._has_seen_out:
            self.doubt = f"no call with {OUT}= was judged; make it take one, or leave it out of vary"

    @property
    def has_states_left(self) -> bool:
        return bool(self._waiting)

    def _tried(self, case: Case, kind: Kind, usual: Digests, draw: Draw | None) -> Iterator[Examined]:
        if kind in self._abandoned or self._examiner.rules_out(case.state):
            return
        meter, configs = self._examiner.meter, self.configs.account.judged
        if case.state.tuning and meter.is_short_of_time and not all(configs.values()):
            return  # one call would launch them all, and the report names those that are not judged
        judgement = self._examiner.reexamine(self.configs.in_turn(case), usual)
        outcome = judgement.outcome
        if not outcome.skipped:
            self._has_seen_out |= case.state.has_out
            if judgement.problems:
                yield Examined([judgement], draw)
            elif not set(judgement.case.configs) <= set(case.configs):  # as of a kernel only for inference
                self.configs.enter(judgement, draw)
                yield from self._in_other_configs(judgement, usual, draw)
            return
        if outcome.warning:
            self._abandoned.add(kind)
        if outcome.skipped in (LEFT_OUT, REUSED):  # the run's notes say so
            return
        outcome.skipped = self._reasons.setdefault(kind, f"{in_words(case)}: {outcome.skipped}")
        yield Examined([judgement], draw)
