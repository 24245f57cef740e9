"""Errors that a known fault's looser bound admits only because it is too wide to see a gross one.

Such a bound excuses nothing. Where torch is wrong there all the same, its fault names the kinds of error that
it makes, and each kind is recognised from the result.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.numbers import screen_for
from ulpcheck.oracles.engine.regions import flat_positions
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases import scanning
from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.ordinary import spread_over, why_not_ordinary
from ulpcheck.props.verdicts.scores import measure
from ulpcheck.props.verdicts.typical import GROSS

# n terms of either sign, added in sequence, lose about 0.3 u n in rms. That is half a rounding of each term,
# so a bound for this depth, with the terms' own rounding, leaves six standard deviations.
_SHORT_SUM = 2
# A term just over half an ulp adds a whole one. Only the last binade can double so, and the rest adds less.
_MOST_OVERSHOOT = 1.6
# A sum has not cancelled much if a few roundings of each term cost no more than this share of it.
_UNCANCELLED = 1 / 16
_DRIFT = 1 / 8
_MARGINAL = 1.25  # of error over bound
_UNDERFLOWS = 8  # outside that sum
# Two roundings of bfloat16. However wide the bound is, so small an error is no gross one in hiding.
_SLIGHT = 2.0**-7
# So many different values are not all one multiple of the exact ones by chance.
_TELLING = 4
_ALL_MEASURED = 2**22  # elements of an output
_MULTIPLES = {0.0: "zero", -1.0: "negated", 2.0: "doubled", 0.5: "halved"}


class _Measures(NamedTuple):
    place: Array  # row-major
    exact: Array
    error: Array
    bound: Array
    ratio: Array


class ExcessErrors:
    """Those of one output that the contract does not admit, beside the bound of a `looser` one."""

    def __init__(self, judgement: Judgement, name: str, looser: Contract) -> None:
        self._judgement, self._name, self._looser = judgement, name, looser
        own = _measures(judgement, judgement.contract)[name]
        # The typical-error test fails an output as a whole.
        self._wrong = own.ratio > 1 if (own.ratio > 1).any() else own.error > 0
        self.exact, self.error = own.exact[self._wrong], own.error[self._wrong]
        self._is_marginal = ((own.ratio > 1) & (own.ratio < _MARGINAL))[self._wrong]
        self.got = _got(judgement, name)[self._wrong]
        # What has cancelled to nearly nothing is measured beside the typical element.
        sizes = np.abs(own.exact[np.isfinite(own.exact) & (own.exact != 0)])
        self.scale = np.fmax(np.abs(self.exact), np.median(sizes) if sizes.size else 0)
        self.bound = self._bound(looser)

    def objections(self, kinds: Sequence[str]) -> Iterator[str]:
        """Why an error that is within the looser bound is still not excused."""
        with np.errstate(all="ignore"):
            unseen = ~(self.bound < GROSS * self.scale) & ~(self.error <= _SLIGHT * np.abs(self.exact))
            if (
                self.bound < GROSS * self.scale
            ).mean() >= 1 / 2:  # the typical element sees, and the others are no further off
                unseen &= ~(self.error < GROSS * self.scale)
            left = unseen
            for kind in kinds:
                left = left & ~KINDS[kind](self) if left.any() else left
            multiple = self._multiple(unseen, kinds) if kinds and unseen.any() else None
        blind = f"the looser bound is too wide to see a gross error in {self._name}"
        if multiple:
            yield f"{blind}, and that is {multiple}"
        elif left.any() and kinds:
            yield f"{blind}, and its error is no {' or '.join(kinds)}"
        elif left.any():
            yield f"{blind}; tighten within, or put in its place a limit such as when.ratio = {{ max = 100 }}"

    @cached_property
    def in_short_sums(self) -> Array:
        """The looser bound, without what long sums and their rescaling add to it in the worst case."""
        return self._bound(self._looser.replace(sum_depth=_SHORT_SUM, online=False))

    @cached_property
    def may_overflow(self) -> Array:
        """At a depth of 1 / 2u a sum's bound grows by two thirds, which covers `_MOST_OVERSHOOT`."""
        depth = 2 ** (self._judgement.case.storage.precision - 1)
        return np.asarray(np.isinf(self._bound(self._looser.replace(sum_depth=depth, online=False))))

    @cached_property
    def is_uncancelled(self) -> Array:
        return np.asarray(self.in_short_sums < _UNCANCELLED * np.abs(self.exact))

    @cached_property
    def is_patterned(self) -> bool:
        """Equal or ordered terms round alike, so that their errors add up. Real data may have them."""
        case = self._judgement.case
        has_repeats = any(0 in each.strides for each in case.placements.values())
        return not case.recipe or has_repeats or bool(why_not_ordinary(case))

    @cached_property
    def by_underflow(self) -> float:
        """Half the format's least step in each term of the longest sum, which an argument may multiply."""
        case = self._judgement.case
        largest = max(1, *(scanning.largest(x) for x in case.tensors.values() if x.dtype.name in FLOATS))
        terms = self._judgement.scores[self._name].depth + _UNDERFLOWS
        return terms * case.storage.smallest / 2 * largest

    def _bound(self, contract: Contract) -> Array:
        return np.asarray(_measures(self._judgement, contract)[self._name].bound[self._wrong])

    def _multiple(self, unseen: Array, kinds: Sequence[str]) -> str | None:
        """Rounding scatters. It does not make one gross multiple of many values, or of an uncancelled sum."""
        for factor, name in _MULTIPLES.items():
            if (factor == 0 and "zero" in kinds) or (factor == 1 / 2 and {"stall", "any"} & set(kinds)):
                continue
            is_near = unseen & (np.abs(self.got - factor * self.exact) < self.error / 4)
            is_near &= self.error > GROSS / 2 * self.scale
            if factor == 2:  # a tie's whole gradient is twice the half that stands for it, and is admitted
                is_near &= ~self._is_marginal
            is_gross = unseen & ~(self.error <= GROSS / 2 * self.scale)
            if not is_near.any() or is_near.sum() < 0.9 * is_gross.sum():
                continue
            # Hostile values cancel or underflow to nothing in earnest, and a stalled sum is nearly nothing.
            if factor == 0 and (self.is_patterned or not (self.got[is_near] == 0).any()):
                is_near &= (self.got == 0) & self.is_uncancelled
            if _count_of_sizes(self.exact[is_near]) >= _TELLING or (is_near & self.is_uncancelled).any():
                return name
        return None


def _count_of_sizes(values: Array) -> int:
    """Values within a fifth of each other are one, since any error that they share is near one multiple."""
    return len(np.unique(np.copysign(np.exp2(np.floor(4 * np.log2(np.abs(values)))), values)))


def as_a_whole(judgement: Judgement, name: str, kinds: Sequence[str]) -> Iterator[str]:
    """Two results that are some other fault's, whatever the bound: all zeros, and the exact one negated."""
    own, got = _measures(judgement, judgement.contract)[name], _got(judgement, name)
    exact, bound = own.exact, own.bound
    with np.errstate(all="ignore"):
        is_judged = np.abs(exact) > bound
        if len(np.unique(exact[is_judged])) < _TELLING:
            return
        is_negated = (np.abs(got + exact) <= bound)[is_judged].all()
    if is_negated or not (got.any() or "zero" in kinds):
        yield f"{name} is {'negated' if is_negated else 'zero'}"


def _rounding(errors: ExcessErrors) -> Array:
    """Where a step could have overflowed the bound says nothing, but a finite result did not overflow."""
    bound = np.where(np.isinf(errors.in_short_sums), _DRIFT * errors.scale, errors.in_short_sums)
    return np.asarray(np.isfinite(errors.got) & (errors.error <= bound))


def _drift(errors: ExcessErrors) -> Array:
    return np.asarray((errors.error < _DRIFT * errors.scale) & errors.is_patterned)


def _stall(errors: ExcessErrors) -> Array:
    """Terms of one sign leave a sum of that sign. Patterned ones that cancel later can leave anything."""
    share = errors.got / errors.exact
    keeps_sign = (share > 0) & (share < _MOST_OVERSHOOT)
    return np.where(errors.is_uncancelled, keeps_sign, np.isfinite(errors.got) & errors.is_patterned)


def _overflow(errors: ExcessErrors) -> Array:
    is_lost = ~np.isfinite(errors.got)
    return is_lost & errors.may_overflow if is_lost.any() else is_lost


# docs/torch-faults.md says what each means.
KINDS: dict[str, Callable[[ExcessErrors], Array]] = {
    "rounding": _rounding,
    "drift": _drift,
    "stall": _stall,
    "overflow": _overflow,
    "underflow": lambda errors: np.asarray(errors.error <= errors.by_underflow),
    "instability": lambda errors: np.isinf(errors.in_short_sums) & np.isfinite(errors.got),
    "zero": lambda errors: np.asarray(errors.got == 0),
    "any": lambda errors: np.ones(errors.got.shape, bool),
}

# Kept while the judgement lives, since a list of tensors can have thousands of problems to explain.
_MEASURED: WeakKeyDictionary[Judgement, dict[Contract, dict[str, _Measures]]] = WeakKeyDictionary()


def _got(judgement: Judgement, name: str) -> Array:
    places = _measures(judgement, judgement.contract)[name].place
    return np.asarray(judgement.outcome.outputs[name].flat[places], np.float64)


def _measures(judgement: Judgement, contract: Contract) -> dict[str, _Measures]:
    """The elements of each wrong output, by the screen. Every contract gets the same ones."""
    known = _MEASURED.setdefault(judgement, {})
    if contract not in known:
        own = {} if contract == judgement.contract else _measures(judgement, judgement.contract)
        names = [name for name, score in judgement.scores.items() if score.is_wrong]
        formulas, outputs = (
            judgement.formulas(contract),
            [judgement.outcome.outputs[name] for name in names],
        )
        arithmetic, found = formulas[names[0]].arithmetic, [list[_Measures]() for _ in names]
        evaluation = Evaluation(screen_for(arithmetic), [formulas[name].node for name in names])

        def digest(position: int, ball: Ball, got: Array) -> list[Array]:
            return [ball.numbers.lower(ball.value), *measure(got, ball, arithmetic)]

        for position, region, arrays in evaluation.digests(digest, outputs):
            places, shape = flat_positions(region, outputs[position].shape), outputs[position].shape
            chosen = (
                _among(places, own[names[position]].place) if own else _telling(arrays[-1], math.prod(shape))
            )
            found[position].append(_Measures(places[chosen], *(each.flat[chosen] for each in arrays)))
        joined = [[np.concatenate(each) for each in zip(*pieces, strict=True)] for pieces in found]
        known[contract] = {
            name: _Measures(*(each[order] for each in arrays))
            for name, arrays in zip(names, joined, strict=True)
            for order in [np.argsort(arrays[0], kind="stable")]
        }
    return known[contract]


def _telling(ratio: Array, elements: int) -> Array:
    """All of a tile; or of a large output, the tile's worst elements and as many from all over it."""
    if elements <= _ALL_MEASURED:
        return np.arange(ratio.size)
    count = -(-ratio.size * _ALL_MEASURED // (8 * elements))
    return np.union1d(np.argpartition(ratio, -count, None)[-count:], spread_over(ratio.size, count))


def _among(places: Array, wanted: Array) -> Array:
    """Where in `places` the wanted ones are. Both are sorted."""
    near = wanted[slice(*np.searchsorted(wanted, [places[0], places[-1] + 1]))]
    found = np.searchsorted(places, near)
    return np.asarray(found[places[found] == near])
