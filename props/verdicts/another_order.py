"""The bounds of a reference's results for a kernel that has another order of operations."""

import math
from collections.abc import Iterator, Mapping

from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.oracles.parts import reordering
from ulpcheck.oracles.parts.reordering import ALONG_A_SCAN, neighbours, rms
from ulpcheck.oracles.parts.rewriting import bounds_of, found_later, largest_of
from ulpcheck.oracles.rules.allowances import at_least
from ulpcheck.props.cases.case import GRADIENT, Case

Formulas = Mapping[str, Bounded]


def admitting(formulas: Formulas, extra: Mapping[str, Array]) -> dict[str, Bounded]:
    """`extra` is what `allowances` gave for the same case."""
    found = dict(zip(formulas, reordering.with_rounded_factors([*formulas.values()]), strict=True))
    return {
        name: x.admitting(reordering.another_order, found_later(x, "neighbours", extra[name].view))
        for name, x in found.items()
    }


def allowances(case: Case, formulas: Formulas) -> dict[str, Array]:
    """What each result's bound gains from its neighbours: one float64 array, on the screen's device."""
    results = dict(zip(formulas, reordering.with_rounded_factors([*formulas.values()]), strict=True))
    formats = [FLOATS[case.dtype_of(name)] for name in formulas]
    extra = dict(zip(formulas, reordering.of_other_steps([*results.values()], formats), strict=True))
    if case.operator.call and case.operator.call.scans:
        extra |= _along_scans(case, formulas, results, extra, case.operator.call.scans)
    return dict(zip(extra, bounds_of([*extra.values()]), strict=True))


def _along_scans(
    case: Case, formulas: Formulas, results: Formulas, extra: Formulas, scans: Mapping[str, int]
) -> dict[str, Bounded]:
    """A chunked scan adds up the logarithms of its decays, and takes exp of their differences."""
    forward = [each for name, each in formulas.items() if case.direction(name) == "forward"]
    gates, exponents = reordering.decays(forward)
    steps = max(case.tensors[name].shape[axis] for name, axis in scans.items() if name in case.tensors)
    largest = largest_of(exponents) if exponents else 0
    share = ALONG_A_SCAN * case.storage.unit + steps * largest * forward[0].arithmetic.unit

    found = {}
    for name, x in results.items():
        tensor = name.removeprefix(GRADIENT) if case.direction(name) == "backward" else name
        if case.dtype_of(name) == "float64" and case.storage.name != "float64":  # integers
            continue
        sizes = [neighbours(x, [scans[tensor]] if tensor in scans else [])]
        if tensor != name and tensor in gates:
            sizes += _terms_of_a_gate(case, results, math.prod(x.shape), steps)
            sizes += _terms_by_element(case, results, tensor)
        if tensor != name and tensor not in scans:
            sizes += _terms_by_norm(case, results, math.prod(x.shape))
        found[name] = extra[name].admitting(at_least, *sizes, times=share, by="neighbours along a scan")
    return found


def _terms_by_element(case: Case, results: Formulas, gate: str) -> Iterator[Bounded]:
    """Where a gate has their shape, its gradient's terms are known: q * grad_q and k * grad_k."""
    for name, array in case.inputs.items():
        gradient = results.get(GRADIENT + name)
        if gradient is not None and name != gate and array.shape == case.tensors[gate].shape:
            yield gradient * Bounded.stored(array, gradient.arithmetic)


def _terms_by_norm(case: Case, results: Formulas, elements: int) -> Iterator[Bounded]:
    """A parameter's gradient correlates two sequences. An FFT, in working precision, errs by their norms."""
    for name, array in case.upstream.items():
        output, upstream = results[name], Bounded.stored(array, results[name].arithmetic)
        times = math.sqrt(array.size / max(elements, 1)) * output.arithmetic.working.unit / case.storage.unit
        yield (rms(output, output.axes(None), times) * rms(upstream, upstream.axes(None))).reshape(())


def _terms_of_a_gate(case: Case, results: Formulas, elements: int, steps: int) -> Iterator[Bounded]:
    """Its gradient is found as a running sum of differences, whose terms are like output * upstream."""
    for name, upstream in case.upstream.items():
        products = results[name] * Bounded.stored(upstream, results[name].arithmetic)
        times = math.sqrt(steps * upstream.size / max(elements, 1))
        yield rms(products, products.axes(None), times).reshape(())
