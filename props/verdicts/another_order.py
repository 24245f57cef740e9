"""The bounds of a reference's results for a kernel that has another order of operations."""

import math
from collections.abc import Mapping

import numpy as np

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.oracles.parts import reordering
from ulpcheck.oracles.parts.reordering import ALONG_A_SCAN, neighbours, rms
from ulpcheck.oracles.parts.rewriting import found_later, values_of
from ulpcheck.props.cases.case import GRADIENT, Case

Formulas = Mapping[str, Bounded]


def admitting(formulas: Formulas, extra: Mapping[str, Array]) -> dict[str, Bounded]:
    """`extra` is what `allowances` gave for the same case."""
    found = dict(zip(formulas, reordering.with_rounded_factors([*formulas.values()]), strict=True))
    return {
        name: x.admitting(reordering.another_order, found_later(x, "neighbours", extra[name].view))
        for name, x in found.items()
    }


@np.errstate(all="ignore")
def allowances(case: Case, formulas: Formulas) -> dict[str, Array]:
    """What each result's bound gains from its neighbours."""
    results = reordering.with_rounded_factors([*formulas.values()])
    formats = [FLOATS[case.dtype_of(name)] for name in formulas]
    values, extra = dict[str, Array](), dict[str, Array]()
    for name, found in zip(formulas, reordering.of_other_steps(results, formats), strict=True):
        values[name], extra[name] = found
    if case.operator.call and case.operator.call.scans:
        along = _along_scans(case, formulas, values, case.operator.call.scans)
        extra = {name: np.maximum(each, along.get(name, 0)) for name, each in extra.items()}
    return {name: np.asarray(each) for name, each in extra.items()}


def _along_scans(
    case: Case, formulas: Formulas, values: Mapping[str, Array], scans: Mapping[str, int]
) -> dict[str, Array]:
    """A chunked scan adds up the logarithms of its decays, and takes exp of their differences."""
    forward = [each for name, each in formulas.items() if case.direction(name) == "forward"]
    gates, exponents = reordering.decays(forward)
    steps = max(case.tensors[name].shape[axis] for name, axis in scans.items() if name in case.tensors)
    largest = max(map(_largest, values_of(exponents)), default=0) if exponents else 0
    share = ALONG_A_SCAN * case.storage.unit + steps * largest * forward[0].arithmetic.unit

    found = {}
    for name, exact in values.items():
        tensor = name.removeprefix(GRADIENT) if case.direction(name) == "backward" else name
        if case.dtype_of(name) == "float64" and case.storage.name != "float64":  # integers
            continue
        sizes = neighbours(exact, [scans[tensor]] if tensor in scans else [])
        if tensor != name and tensor in gates:
            sizes = np.maximum(sizes, _terms_of_a_gate(case, values, exact.size, steps))
        found[name] = share * sizes
    return found


def _terms_of_a_gate(case: Case, values: Mapping[str, Array], elements: int, steps: int) -> float:
    """Its gradient is found as a running sum of differences, whose terms are like output * upstream."""
    products = [np.nan_to_num(np.abs(values[name] * each), posinf=0) for name, each in case.upstream.items()]
    return max(rms(each).item() * math.sqrt(steps * each.size / max(elements, 1)) for each in products)


def _largest(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
