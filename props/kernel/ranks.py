"""A kernel on several ranks. Rank 0 alone decides each call; the others make it and send the outcome.

So no other rank's clock, memory, seed or files can put the ranks out of step.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.kernel.guards import Poison
from ulpcheck.props.kernel.local import Caller
from ulpcheck.props.kernel.outcome import Outcome, Problem, named_ranks
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.process.ranks import Lost, Raised, Ranks

_UNUSABLE = "so the case is not shrunk, and the group cannot be used again"


class Order(NamedTuple):
    """One call, for every rank to make."""

    job: int
    case: Case  # without its operator, of which each rank has its own
    mutates: Sequence[str]
    poison: Poison
    guard: bool


class _Answer(NamedTuple):
    outcome: Outcome
    was_stuck: bool  # it raised, and late enough for that to be a collective's giving up
    is_late: bool  # the other ranks have stopped waiting for it


class CutOff(Lost):
    """From rank 0, in or after a call."""

    def __init__(self, lost: Lost, order: Order) -> None:
        super().__init__(lost.rank, lost.is_late)
        self.order = order


def bare(case: Case) -> Case:
    """Without its operator, for a process that has its own."""
    return replace(case, operator=None)  # type: ignore[arg-type]


class _InStep(Caller):
    may_interrupt = False  # the other ranks would be left in a collective

    def answer(self, ranks: Ranks, case: Case, poison: Poison, guard: bool) -> _Answer:
        start = time.monotonic()
        outcome = super().attempt(case, poison, guard)
        has_raised = bool(outcome.skipped or outcome.exception)
        seconds = time.monotonic() - start
        return _Answer(outcome, has_raised and seconds > 0.9 * ranks.patience, seconds > ranks.timeout)


class Leader(_InStep):
    """Rank 0's caller. Each of its outcomes stands for those of all the ranks."""

    def attempt(self, case: Case, poison: Poison, guard: bool, may_compile: bool = True) -> Outcome:
        assert self._kernel.shared is not None
        ranks, job = self._kernel.shared
        if ranks.broken:
            return Outcome(skipped="an earlier case left the group unusable")
        ranks.tell(Order(job, bare(case), self._mutates, poison, guard))
        try:
            own = self.answer(ranks, case, poison, guard)
        except Exception:
            ranks.answers(ranks.timeout)
            raise
        answers = {0: own} | ranks.answers(_waiting_time(ranks, own))
        if error := next((each for each in answers.values() if isinstance(each, Raised)), None):
            raise error.again()
        outcome = _ending(answers) or _merged({rank: each.outcome for rank, each in answers.items()})
        if outcome.broke_device:
            self._is_broken = True
            ranks.broken = f"on {named_ranks(outcome.ranks)}, {outcome.problems[0].message}"
        return outcome


def follow(ranks: Ranks, jobs: Sequence[tuple[Operator, Kernel, str]]) -> Any:
    """Makes each call that rank 0 orders, of a job's kernel on its device. Gives the first other message."""
    callers, order, answer = dict[Any, _InStep](), None, None
    try:
        while isinstance(message := ranks.order(), Order):
            order, (operator, kernel, device) = message, jobs[message.job]
            if (key := (order.job, *order.mutates)) not in callers:
                callers[key] = _InStep(kernel, device, order.mutates)
            try:
                answer = callers[key].answer(ranks, replace(order.case, operator=operator), *order[3:])
            except Exception as error:
                ranks.links[0].send(Raised.of(error, f"on rank {ranks.rank}: "), ranks.timeout)
            else:
                ranks.links[0].send(answer, _waiting_time(ranks, answer))
        return message
    except Lost as lost:
        if order is None:
            raise
        raise CutOff(_to_blame(lost, ranks.rank, answer), order) from None
    finally:
        for each in callers.values():
            each.__exit__()


def _waiting_time(ranks: Ranks, own: _Answer) -> float:
    return ranks.timeout - ranks.patience if own.was_stuck else ranks.timeout


def _to_blame(lost: Lost, rank: int, own: _Answer | None) -> Lost:
    """A rank that comes back late finds the other gone."""
    return Lost(rank, is_late=True) if own and own.is_late and not lost.is_late else lost


def lost_outcome(lost: Lost) -> Outcome:
    cause, words = ("hang", "did not return within the timeout") if lost.is_late else ("crash", "ended")
    problem = Problem(cause, "forward", f"the {'call' if lost.is_late else 'process'} {words}, {_UNUSABLE}")
    return Outcome(problems=[problem], broke_device=True, ranks=(lost.rank,))


def _ending(answers: Mapping[int, Any]) -> Outcome | None:
    """Of the rank that is to blame, if the ranks are out of step for good."""
    if lost := [each for each in answers.values() if isinstance(each, Lost)]:
        return lost_outcome(_to_blame(lost[0], 0, answers[0]))
    if not (stuck := [rank for rank, each in answers.items() if each.was_stuck]):
        return None
    rank = min(answers, key=lambda each: (each in stuck, not answers[each].outcome.problems))
    outcome = answers[rank].outcome
    did = f"the kernel refused the case ({outcome.skipped})" if outcome.skipped else "the kernel returned"
    problem = next(iter(outcome.problems), Problem("hang", "forward", did))
    words = f"{problem.message}; {named_ranks(stuck)} waited in vain for a collective, {_UNUSABLE}"
    return Outcome(problems=[problem._replace(message=words)], broke_device=True, ranks=(rank,))


def _merged(outcomes: Mapping[int, Outcome]) -> Outcome:
    """The worst that is known before judging, with the others that differ from it."""
    distinct: dict[str, Outcome] = {}
    for rank, each in outcomes.items():
        key = repr([each.digests(), each.problems, each.skipped, each.absent, each.cut])
        distinct.setdefault(key, each).ranks += (rank,)
    first, *others = sorted(
        distinct.values(), key=lambda x: (not x.broke_device, not x.problems, x.is_refused, not x.skipped)
    )
    first.others = () if first.problems or first.skipped else tuple(others)
    return first
