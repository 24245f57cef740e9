"""From a function of stored arrays to its results: every trace that it takes, joined into one graph."""

from collections.abc import Callable, Mapping

from ulpcheck.errors import Undecided
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.functions import undefined, with_gradient
from ulpcheck.oracles.gradients import with_gradients_of
from ulpcheck.oracles.parts.regrouping import in_any_grouping
from ulpcheck.props.tracing.decisions import Answers, Decisions, Whichever
from ulpcheck.props.tracing.ranking import TURNED

Results = Mapping[str, Bounded]


def joined(
    trace: Callable[[Decisions], Results], inputs: list[Bounded], stored: list[Bounded], answers: Answers
) -> Results:
    """`trace` builds the results from `inputs`, which stand for the `stored` arrays."""
    results = dict(trace(decisions := Decisions(answers)))
    if decisions.has_too_many:
        if not decisions.returned:
            raise Undecided(f"{TURNED} in too many ways")
        return {name: _left_open(each, inputs) for name, each in results.items()}
    turned, moved = decisions.others()
    others = [trace(each) for each in [*turned, *moved]]
    if any(each.has_too_many for each in [*turned, *moved]):
        raise Undecided(f"{TURNED} in too many ways")
    if any(each.keys() != results.keys() for each in others):
        raise Undecided(f"{TURNED}, and change what is returned")
    combine = Whichever(len(turned))
    for name in results if others else ():
        spellings = [results[name], *(each[name] for each in others)]
        results[name] = with_gradients_of(combine(*spellings), spellings, inputs, combine)
    return {name: in_any_grouping(each, stored) for name, each in results.items()}


def _left_open(result: Bounded, inputs: list[Bounded]) -> Bounded:
    """Until the kernel's own answers are known."""
    gradients = [(x, lambda g, _, x=x: undefined(x, 1, TURNED)) for x in inputs]
    return with_gradient(undefined(result, 1, TURNED), *gradients)
