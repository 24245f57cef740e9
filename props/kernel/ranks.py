"""A kernel on several ranks. Rank 0 alone decides each call; the others make it and send the outcome.

So no other rank's clock, memory, seed or files can put the ranks out of step.
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.kernel.local import Caller
from ulpcheck.props.kernel.outcome import Outcome, Problem, named_ranks
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.process.ranks import Lost, Ranks, portable, raise_any

_UNUSABLE = "so the case is not shrunk, and the group cannot be used again"


class _Order(NamedTuple):
    """One call, for every rank to make."""

    job: int
    case: Case  # without its operator, of which each rank has its own
    mutates: Sequence[str]
    large: Collection[str]
    guard: bool


class LastCall(NamedTuple):
    job: int
    case: Case  # likewise
    outcome: Outcome


def bare(case: Case) -> Case:
    """Without its operator, for a process that has its own."""
    return replace(case, operator=None)  # type: ignore[arg-type]


class Leader(Caller):
    """Rank 0's caller. Each of its outcomes stands for those of all the ranks."""

    def attempt(self, case: Case, large: Collection[str], guard: bool, may_compile: bool = True) -> Outcome:
        assert self._kernel.shared is not None
        ranks, job = self._kernel.shared
        if ranks.broken:
            return Outcome(skipped="an earlier case left the group unusable")
        ranks.tell(_Order(job, bare(case), self._mutates, large, guard))
        own = super().attempt(case, large, guard)
        outcomes = [own, *ranks.answers(_waiting_time(ranks, own))]
        raise_any(each for each in outcomes if not isinstance(each, Lost))
        outcome = _ending(ranks, outcomes) or _merged(outcomes)
        if outcome.broke_device:
            self._is_broken = True
            ranks.broken = f"on {named_ranks(outcome.ranks)}, {outcome.problems[0].message}"
        return outcome


def follow(ranks: Ranks, jobs: Sequence[tuple[Operator, Kernel, str]]) -> Any:
    """Makes each call that rank 0 orders, of a job's kernel on its device.

    Gives the first other message, or the LastCall if rank 0 is lost.
    """
    callers, message = dict[Any, Caller](), ranks.ask()
    with ExitStack() as stack:
        while isinstance(order := message, _Order):
            operator, kernel, device = jobs[order.job]
            if (key := (order.job, *order.mutates)) not in callers:
                callers[key] = stack.enter_context(Caller(kernel, device, order.mutates))
            try:
                own = callers[key].attempt(replace(order.case, operator=operator), order.large, order.guard)
            except Exception as error:
                message = ranks.ask(portable(error, f"on rank {ranks.rank}: "), ranks.timeout)
                continue
            try:
                message = ranks.ask(own, _waiting_time(ranks, own))
            except Lost as lost:
                return LastCall(order.job, order.case, _loss(ranks, lost, own))
    return message


def _was_stuck(ranks: Ranks, outcome: Outcome) -> bool:
    """It raised, and late enough for that to be a collective's giving up."""
    return bool(outcome.skipped or outcome.exception) and outcome.seconds > 0.9 * ranks.patience


def _waiting_time(ranks: Ranks, own: Outcome) -> float:
    return ranks.timeout - ranks.patience if _was_stuck(ranks, own) else ranks.timeout


def _loss(ranks: Ranks, lost: Lost, own: Outcome) -> Outcome:
    if own.seconds > ranks.timeout and not lost.is_late:  # a rank that comes back late finds the other gone
        lost = Lost(ranks.rank, is_late=True)
    words = "call did not return within the timeout" if lost.is_late else "process ended"
    problem = Problem("hang" if lost.is_late else "crash", "forward", f"the {words}, {_UNUSABLE}")
    return Outcome(problems=[problem], broke_device=True, ranks=(lost.rank,))


def _ending(ranks: Ranks, outcomes: Sequence[Any]) -> Outcome | None:
    """Of the rank that is to blame, if the ranks are out of step for good."""
    if lost := [each for each in outcomes if isinstance(each, Lost)]:
        return _loss(ranks, lost[0], outcomes[0])
    if not (stuck := [rank for rank, each in enumerate(outcomes) if _was_stuck(ranks, each)]):
        return None
    rank = min(range(len(outcomes)), key=lambda each: (each in stuck, not outcomes[each].problems))
    outcome = outcomes[rank]
    did = f"the kernel refused the case ({outcome.skipped})" if outcome.skipped else "the kernel returned"
    problem = next(iter(outcome.problems), Problem("hang", "forward", did))
    words = f"{problem.message}; {named_ranks(stuck)} waited in vain for a collective, {_UNUSABLE}"
    return Outcome(problems=[problem._replace(message=words)], broke_device=True, ranks=(rank,))


def _merged(outcomes: Sequence[Outcome]) -> Outcome:
    """The worst that is known before judging, with the others that differ from it."""
    distinct: dict[str, Outcome] = {}
    for rank, each in enumerate(outcomes):
        key = repr([each.digests(), each.problems, each.skipped, each.absent, each.cut])
        distinct.setdefault(key, each).ranks += (rank,)
    first, *others = sorted(
        distinct.values(), key=lambda x: (not x.broke_device, not x.problems, x.is_refused, not x.skipped)
    )
    first.others = () if first.problems or first.skipped else tuple(others)
    return first
