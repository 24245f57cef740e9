"""The results that a reference admits where its trace alone gives no one finite value.

An infinity or a NaN from a pole or an overflow is outside its domain. One that it writes as a constant, that
a cast defines, or that comes in with an input is part of its meaning. A tie may be broken in any way, but in
one way for all the results.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ulpcheck.errors import MISUSE
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.simulation import Step, noise_of
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.parts.rewriting import values_of
from ulpcheck.oracles.rules.allowances import derived_bound
from ulpcheck.props.cases.case import Case
from ulpcheck.props.references.traced import Traced
from ulpcheck.props.tracing.decisions import Answers, Decisions

Formulas = dict[str, Bounded]
Finish = Callable[[Case, Formulas], Formulas]


def within_the_domain(case: Case, formulas: Formulas) -> Formulas:
    """An element whose exact value is NaN or infinite is not judged, until `variants` has found its cause."""
    return {name: x.admitting(outside_the_domain, x, holds_nan=False) for name, x in formulas.items()}


def variants(case: Case, contract: Contract, outputs: Mapping[str, Array]) -> Iterator[Case]:
    """The case with its open elements settled, in each admissible way. `outputs` are the kernel's."""
    arithmetic, traced = case.arithmetic(contract), case.operator.formula
    assert isinstance(traced, Traced)
    stored = {name: Bounded.stored(array, arithmetic, name) for name, array in case.inputs.items()}
    decisions = traced.decisions(stored | case.options)
    finish: Finish = within_the_domain
    if decisions.nonfinite or case.has_nonfinite:
        finish = partial(_holding_nonfinite, holds_nan=case.has_nonfinite or "nan" in decisions.nonfinite)
    own = _returned_indices(decisions, outputs)
    ways = _ways(decisions, own)
    if finish is within_the_domain and not own and not ways:
        return
    for saturates in [False, True] if decisions.may_saturate else [False]:
        answers = [Answers(own | way, saturates) for way in ways or [{}]]
        yield from (_answered(case, each, finish) for each in answers)
        if ways and case.differentiated:
            yield _answered(case, answers[0], partial(_sharing_gradients, answers=answers, finish=finish))


def _answered(case: Case, answers: Answers, finish: Finish) -> Case:
    traced = case.operator.formula
    assert isinstance(traced, Traced)
    operator = replace(case.operator, formula=replace(traced, answers=answers), finish=finish)
    return replace(case, operator=operator)


def _returned_indices(decisions: Decisions, outputs: Mapping[str, Array]) -> dict[int, Array]:
    """The kernel's own, for each ranking whose indices are among the results."""
    found: dict[int, Array] = {}
    for name in [name for name in decisions.returned if name in outputs]:
        indices = decisions.returned[name]
        (places,) = values_of([indices.arranged(indices.ranking().places())])
        if places.shape == outputs[name].shape:
            given = found.setdefault(indices.step, np.full(indices.ranking().shape, np.nan))
            given.flat[places.astype(np.intp)] = np.nan_to_num(outputs[name], nan=-1)
    return found


def _ways(decisions: Decisions, answered: Mapping[int, Array]) -> list[dict[int, Array]]:
    """To break one tie, of the first ranking that has a small one. All the others stay open."""
    for step, ranking in sorted(decisions.rankings.items()):
        if ranking.is_used and step not in answered and (ways := ranking.ways()):
            return [{step: each} for each in ways]
    return []


def _sharing_gradients(
    case: Case, formulas: Formulas, answers: Sequence[Answers], finish: Finish
) -> Formulas:
    """Tied elements may share their gradient evenly, as those of `amax` do."""
    each_way = [_whole(_answered(case, each, finish), formulas) for each in answers]
    return {
        name: sum((each[name] for each in each_way[1:]), own) / len(each_way)
        if case.direction(name) == "backward"
        else own
        for name, own in each_way[0].items()
    }


def _holding_nonfinite(case: Case, formulas: Formulas, holds_nan: bool) -> Formulas:
    """An element that is finite once the inputs, the constants and the casts are is no pole."""
    traced = case.operator.formula
    assert isinstance(traced, Traced)
    tensors = {name: _made_finite(each) for name, each in case.tensors.items()}
    twin = _answered(replace(case, tensors=tensors), replace(traced.answers, is_finite=True), lambda _, x: x)
    finite = dict(formulas)
    with suppress(*MISUSE):
        found = _whole(twin, formulas)
        finite |= {name: x for name, x in found.items() if name in finite and x.shape == finite[name].shape}
    return {n: x.admitting(outside_the_domain, finite[n], holds_nan=holds_nan) for n, x in formulas.items()}


def _whole(case: Case, like: Formulas) -> Formulas:
    """Its formulas, uncut if it is a sample, and in the arithmetic of `like`."""
    arithmetic = next(iter(like.values())).arithmetic
    return Case.expected(
        case, arithmetic.contract, simulated=arithmetic.simulated, selects=arithmetic.selects
    )


def _made_finite(array: Array) -> Array:
    is_finite = np.isfinite(array)
    return np.where(is_finite, array, array[is_finite][0] if is_finite.any() else np.ones((), array.dtype))


@derived_bound
def outside_the_domain(arithmetic: Arithmetic, own: Ball, finite: Ball, *, holds_nan: bool) -> Array:
    """A NaN that infinite constants make, as in a row that is all masked, is a pole of its own."""
    if np.isfinite(own.size.max(initial=0)):
        return own.error
    is_meant = np.isfinite(finite.size) if holds_nan else np.isfinite(finite.size) & np.isinf(own.size)
    return np.where(np.isfinite(own.size) | is_meant, own.error, np.inf)


@noise_of(outside_the_domain)
def _adds_none(step: Step, own: Ball, other: Ball, *, holds_nan: bool) -> Array:
    return step.y.error
