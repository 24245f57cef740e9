"""Calling a kernel again, in other states of training, on cases that it has got right.

These calls come after all the usual ones. So what they leave behind in a kernel, and the graphs that they
compile, cannot fail a usual call. A result with the bits of the usual call's needs no oracle.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ulpcheck.props.cases.case import Case, Recipe, build
from ulpcheck.props.cases.plan import Sketch, Space
from ulpcheck.props.cases.states import OUT, USUAL, State, in_words
from ulpcheck.props.kernel.dynamo import LEFT_OUT
from ulpcheck.props.kernel.outcome import Digests
from ulpcheck.props.kernel.problems import REUSED
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.search.itinerary import Itinerary, Kind
from ulpcheck.props.verdicts.judge import Judgement

_KEPT_BYTES = 2**26  # beyond that, a case is built again from its recipe


class _Stop(NamedTuple):
    source: Case | Recipe
    sketch: Sketch | None
    usual: Digests
    states: list[tuple[Kind, State]]


@dataclass
class Tour:
    space: Space
    examiner: Examiner
    doubt: str | None = None  # why the run is no pass

    def __post_init__(self) -> None:
        self._itinerary = Itinerary(self.space, self.examiner.kernel)
        self._stops: deque[_Stop] = deque()
        self._bytes = 0
        self._reasons: dict[Kind, str] = {}  # each kind's first, since an exception's text may hold sizes
        self._abandoned: set[Kind] = set()
        self._has_seen_out = False

    def add(self, judgement: Judgement, sketch: Sketch | None) -> None:
        """Takes in a case's usual call."""
        case = judgement.case
        if case.recipe is None or case.state != USUAL or case.position:
            return
        is_whole = not (judgement.outcome.skipped or judgement.outcome.problems or judgement.mismatches)
        if is_whole and (states := self._itinerary.states(judgement)):
            self._bytes += sum(each.nbytes for each in case.tensors.values())
            source = case if self._bytes <= _KEPT_BYTES else case.recipe
            self._stops.append(_Stop(source, sketch, judgement.outcome.digests(), states))

    def run(self, is_over: Callable[[], bool] = lambda: False) -> Iterator[tuple[Judgement, Sketch | None]]:
        """The calls that were wrong or skipped."""
        while self._stops and not is_over():
            source, sketch, usual, states = self._stops.popleft()
            case = source if isinstance(source, Case) else build(self.space.operator, source)
            for kind, state in states:
                if not is_over() and (judgement := self._tried(case.in_state(state), kind, usual)):
                    yield judgement, sketch
        self._bytes = 0
        is_unseen = self.examiner.kernel.takes_out and not self._has_seen_out and not is_over()
        self.doubt = (
            f"no call with {OUT}= was judged; make it take one, or leave it out of vary"
            if is_unseen
            else None
        )

    def _tried(self, case: Case, kind: Kind, usual: Digests) -> Judgement | None:
        if kind in self._abandoned or self.examiner.rules_out(case.state):
            return None
        judgement = self.examiner.reexamine(case, usual)
        outcome = judgement.outcome
        if not outcome.skipped:
            self._has_seen_out |= case.state.has_out
            return judgement if judgement.problems else None
        if outcome.warning:
            self._abandoned.add(kind)
        if outcome.skipped in (LEFT_OUT, REUSED):  # the run's notes say so
            return None
        outcome.skipped = self._reasons.setdefault(kind, f"{in_words(case)}: {outcome.skipped}")
        return judgement
