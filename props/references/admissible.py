"""The results that a reference admits where its trace alone gives no one finite value.

An infinity or a NaN from a pole or an overflow is outside its domain. One that it writes as a constant, that
a cast defines, or that comes in with an input is part of its meaning. A tie may be broken in any way, but in
one way for all the results.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ulpcheck.errors import MISUSE
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.simulation import Step, noise_of
from ulpcheck.oracles.formats import FLOAT16, Array
from ulpcheck.oracles.rules.allowances import derived_bound
from ulpcheck.props.cases.case import Case
from ulpcheck.props.references.traced import answered, stored_in, traced_of
from ulpcheck.props.tracing.decisions import Decisions
from ulpcheck.props.verdicts.excuses import references_own

Formulas = dict[str, Bounded]
Finish = Callable[[Case, Formulas], Formulas]
Way = dict[int, Array]  # indices, by the number of their ranking

# How many ties are tried, and in a ranking of up to how many elements. A search has many cases to try.
_OF_A_DRAWN_CASE, _OF_A_GIVEN_CASE = (2, 2**11), (8, 2**16)


def within_the_domain(case: Case, formulas: Formulas) -> Formulas:
    """An element whose exact value is NaN or infinite is not judged, until `variants` has found its cause."""
    return {name: x.admitting(outside_the_domain, x, holds_nan=False) for name, x in formulas.items()}


def variants(case: Case, contract: Contract, outputs: Mapping[str, Array]) -> Iterator[Iterator[Case]]:
    """For each tie that is tried, the case with it broken in each way. `outputs` are the kernel's."""
    traced, stored = traced_of(case), stored_in(case.arithmetic(contract), case.inputs)
    decisions = traced.run(stored | case.options | case.formula_keywords, traced.answers).decisions
    finish: Finish = within_the_domain
    if decisions.nonfinite or case.has_nonfinite:
        finish = partial(_holding_nonfinite, holds_nan=case.has_nonfinite or "nan" in decisions.nonfinite)
    if case.storage is FLOAT16 and case.has_reference:
        theirs = references_own(case, str(traced.device)).outputs
        finish = partial(_past_overflows, mine=outputs, theirs=theirs, finish=finish)
    own = _returned_indices(decisions, outputs)
    ties = _ties(case, decisions, own)

    def each_way(ways: Sequence[Way]) -> Iterator[Case]:
        for saturates in [False, True] if decisions.may_saturate else [False]:
            cases = [_finished(answered(case, indices=own | x, saturates=saturates), finish) for x in ways]
            yield from cases
            if cases[1:] and case.differentiated:
                yield _finished(cases[0], partial(_sharing_gradients, ways=cases))

    if ties or own or finish is not within_the_domain:
        yield from map(each_way, ties) if ties else [each_way([{}])]


def _finished(case: Case, finish: Finish) -> Case:
    return replace(case, operator=case.operator.judged_with(finish=finish))


def _returned_indices(decisions: Decisions, outputs: Mapping[str, Array]) -> dict[int, Array]:
    """The kernel's own, for each ranking whose indices are among the results."""
    found: dict[int, Array] = {}
    for name, (ranking, places) in decisions.returned.items():
        if name in outputs and places.shape == outputs[name].shape:
            given = found.setdefault(decisions.rankings.index(ranking), np.full(ranking.shape, np.nan))
            given.flat[places] = np.nan_to_num(outputs[name], nan=-1)
    return found


def _ties(case: Case, decisions: Decisions, known: Way) -> list[list[Way]]:
    """Those of the first ranking that has short ones. While one is tried, all the others stay open."""
    most, largest = _OF_A_DRAWN_CASE if case.is_drawn else _OF_A_GIVEN_CASE
    for step, ranking in enumerate(decisions.rankings):
        is_open = ranking.is_used and not ranking.in_any_order and step not in known
        if is_open and math.prod(ranking.x.shape) <= largest and (ties := ranking.ties(most)):
            return [[{step: way} for way in ways] for ways in ties]
    return []


def _sharing_gradients(case: Case, formulas: Formulas, ways: Sequence[Case]) -> Formulas:
    """Tied elements may share their gradient evenly, as those of `amax` do."""
    first, *others = (_whole(each, formulas) for each in ways)
    gradients = [name for name in first if case.direction(name) == "backward"]
    return first | {name: sum((each[name] for each in others), first[name]) / len(ways) for name in gradients}


def _holding_nonfinite(case: Case, formulas: Formulas, holds_nan: bool) -> Formulas:
    """An element that is finite once the inputs, the constants and the casts are is no pole."""
    tensors = {name: _made_finite(each) for name, each in case.tensors.items()}
    finite = dict(formulas)
    with suppress(*MISUSE):
        found = _as_traced(answered(replace(case, tensors=tensors), is_finite=True), formulas)
        finite |= {name: x for name, x in found.items() if name in finite and x.shape == finite[name].shape}
    return {n: x.admitting(outside_the_domain, finite[n], holds_nan=holds_nan) for n, x in formulas.items()}


def _past_overflows(
    case: Case, formulas: Formulas, mine: Mapping[str, Array], theirs: Mapping[str, Array], finish: Finish
) -> Formulas:
    """Training reaches float16's overflows, and a reference may be right despite one, as in tanh(inf)."""
    wide = _as_traced(answered(case, is_unbounded=True), formulas)
    narrowed = dict(formulas)
    for name, x in formulas.items():
        if name in mine and name in theirs and mine[name].shape == theirs[name].shape == wide[name].shape:
            # A kernel's own steps may overflow in other places. But forward must make no NaN of that.
            is_spared = np.isinf(mine[name]) | (np.isnan(mine[name]) & (case.direction(name) == "backward"))
            own = x.constant(np.where(is_spared, np.nan, theirs[name].astype(np.float64)))
            narrowed[name] = x.admitting(unless_it_overflowed, wide[name], own)
    return finish(case, narrowed)


def _as_traced(case: Case, like: Formulas) -> Formulas:
    return _whole(_finished(case, lambda _, formulas: formulas), like)


def _whole(case: Case, like: Formulas) -> Formulas:
    """Its formulas, uncut if it is a sample, and in the arithmetic of `like`."""
    theirs = next(iter(like.values())).arithmetic
    return Case.expected(case, theirs.contract, simulated=theirs.simulated, selects=theirs.selects)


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


@derived_bound
def unless_it_overflowed(arithmetic: Arithmetic, own: Ball, wide: Ball, references: Ball) -> Array:
    """The bound that a wider range would give, where the reference's own result is within it."""
    is_right = own.numbers.size(references.value - own.value) <= wide.error + FLOAT16.spacing(own.size)
    return np.where(np.isinf(own.error) & is_right, wide.error, own.error)


@noise_of(outside_the_domain, unless_it_overflowed)
def _adds_none(step: Step, *operands: Ball, **params: Any) -> Array:
    return step.y.error
