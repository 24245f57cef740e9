"""Quantisers: to fp8 with float32 scales, to MX, and to NVFP4. notebooks/quantised.ipynb derives the rules.

Each finds a scale for every block from its largest magnitude, and then rounds each element over its scale
to a code. Where several scales are admissible, a code must suit the one that the kernel chose. So each
quantiser can be given that kernel's own scales, as `chosen`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, Operand, apply, where
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.formats import E8M0, ELEMENTS, Array, Format
from ulpcheck.oracles.functions import isfinite, isnan, maximum, undefined
from ulpcheck.oracles.parts.blocks import Block, Blocks
from ulpcheck.oracles.rules import grids
from ulpcheck.oracles.rules.allowances import allowance, derived_bound

MODES = ("floor", "rceil", "even", "ceil")
E4M3, E2M1 = ELEMENTS["e4m3"], ELEMENTS["e2m1"]

Chosen = Mapping[str, Bounded]


class Conventions(NamedTuple):
    """docs/quantised.md says what each means."""

    block: Block
    inverse: bool
    amax_eps: float
    stochastic: bool
    format: str = "e2m1"
    mode: str = "floor"
    two_level: bool = False
    swizzled: bool = False


class Quantised(NamedTuple):
    scales: dict[str, Bounded]
    quotient: Bounded  # what each code is rounded from
    top: Bounded  # for each code, the largest magnitude that it depends on

    def codes(self, how: Conventions) -> Bounded:
        ways = (np.floor, np.ceil) if how.stochastic else (np.rint, np.rint)
        down, up = (partial(ELEMENTS[how.format].saturating.round, way=each) for each in ways)
        return apply(grids.on_a_grid, self.quotient, down=down, up=up)


def results(
    quantiser: Callable[..., Quantised], input: Bounded, scale: Bounded | None = None, **options: Any
) -> dict[str, Bounded]:
    """A NaN must stay one. Kernels agree on nothing else in its block, or in that of an infinity."""
    found = quantiser(input, scale, how := Conventions(**options), {})
    codes = _if_finite(found.codes(how), found.top)
    return found.scales | {"codes": where(isnan(input.exact()), np.nan, codes)}


def quantize(input: Bounded, scale: Bounded | None, how: Conventions, chosen: Chosen) -> Quantised:
    """scales = amax / largest, unless they are given as `scale`; codes = round(input / scales)."""
    blocks = _blocks(input, how.block, scale)
    if scale is not None:
        return Quantised({}, _over(input, blocks.spread(scale), how.inverse), input)
    amax = blocks.maxima(abs(input))
    scales = _float_scale(amax, ELEMENTS[how.format].largest, how)
    used = _before_storing(chosen["scales"]) if chosen else scales
    quotient = _over(input, blocks.spread(used), how.inverse)
    return Quantised({"scales": _if_finite(scales, amax)}, quotient, blocks.spread(amax))


def quantize_mx(input: Bounded, scale: None, how: Conventions, chosen: Chosen) -> Quantised:
    """Each scale is a power of two, which `mode` finds from the block's largest magnitude."""
    element, blocks = ELEMENTS[how.format], _blocks(input, how.block)
    amax = blocks.maxima(abs(input))
    raised = _between(amax, maximum(amax, how.amax_eps)) if how.amax_eps else amax
    size = (raised / element.largest).admitting(by_a_logarithm, raised) if how.mode == "rceil" else raised
    # A kernel that flushes subnormals cannot hold the least scale, and may take the next.
    least = E8M0.smallest * (2 if input.contract.flush_to_zero else 1)
    down, up = (partial(_power_of_two, how, each) for each in (E8M0.smallest, least))
    if how.inverse:  # the reciprocal rises with the negated size
        size, down, up = -size, up, down
    scales = _or_any(apply(grids.on_a_grid, size, down=down, up=up), _may_vanish(amax, 1))
    used = blocks.spread(chosen["scales"].exact() if chosen else scales)
    quotient = _over(input, used, how.inverse)
    if input.contract.flush_to_zero:
        is_least = (used.exact() > 1 / least if how.inverse else used.exact() < least).exact()
        quotient = where(is_least, _between(0, quotient), quotient)
    return Quantised({"scales": _if_finite(scales, amax)}, quotient, blocks.spread(amax))


def quantize_nvfp4(input: Bounded, scale: Bounded | None, how: Conventions, chosen: Chosen) -> Quantised:
    """e2m1 codes, e4m3 scales, and a scale for the tensor, which is given, or with `two_level` computed."""
    blocks, whole, found = _blocks(input, how.block), _blocks(input, "tensor", scale), {}
    amax = top = blocks.maxima(abs(input))
    if scale is None and how.two_level:
        top = amax.max()
        scale = _float_scale(top, E4M3.largest * E2M1.largest, how)
        found["tensor_scale"] = _if_finite(scale, top).reshape(())
        scale = _before_storing(chosen["tensor_scale"]) if chosen else scale
    wanted = amax / E2M1.largest
    if scale is not None:
        wanted = _over(wanted, scale := whole.spread(scale), how.inverse)
    # Some kernels keep subnormal scales, and others raise them to the least normal number.
    down, up = partial(_e4m3_scale, 0), partial(_e4m3_scale, E4M3.smallest_normal)
    may_vanish = maximum(_may_vanish(amax, E2M1.largest), _may_vanish(wanted, 1))
    scales = _or_any(apply(grids.on_a_grid, wanted, down=down, up=up), may_vanish)
    found["scales"] = _if_finite(scales, top)

    used = chosen["scales"].exact() if chosen else scales
    used = used if scale is None else _over(used, scale, not how.inverse)
    top = blocks.spread(top) if top is amax else top
    return Quantised(found, _over(input, blocks.spread(used), False), top)


def _blocks(input: Bounded, block: Block, scale: Bounded | None = None) -> Blocks:
    if not input.ndim or 0 in input.shape:
        raise BadValue(f"the input has shape {input.shape}; a quantiser needs an axis, and an element")
    blocks = Blocks.of(input.shape, block)
    if scale is not None and not blocks.fit(scale.shape):
        raise BadValue(
            f"scale has shape {scale.shape}, but an input of shape {blocks.shape} in blocks of "
            f"{blocks.sizes} needs {blocks.counts}; change the scale, or block"
        )
    return blocks


# Scales


def _float_scale(amax: Bounded, largest: float, how: Conventions) -> Bounded:
    """Kernels clamp the largest magnitude, or add to it, so as not to divide by zero."""
    sizes = amax, amax + how.amax_eps if how.amax_eps else amax
    ends = [largest / each if how.inverse else each / largest for each in sizes]
    return _or_any(_between(*(each.admitting(another_division) for each in ends)), _may_vanish(amax, largest))


def _power_of_two(how: Conventions, least: float, size: Array) -> Array:
    """`size` is the largest magnitude, or for "rceil" that over the element's largest number."""
    element, sign = ELEMENTS[how.format], -1 if how.inverse else 1
    size = np.clip(sign * size, least * 2.0**-64, 2.0**256)
    if how.mode == "even":  # to the element's precision; a tie at the step goes up, since that is to even
        size = size / (1 - element.unit / 2)
    fraction, exponent = np.frexp(size)
    exponent = exponent - (fraction == 0.5 if how.mode.endswith("ceil") else 1)
    exponent = exponent - (0 if how.mode == "rceil" else element.max_exponent)
    return asarray(np.clip(np.ldexp(1.0, exponent), least, E8M0.largest) ** sign)


def _e4m3_scale(least: float, wanted: Array) -> Array:
    return E4M3.saturating.round(np.maximum(wanted, least))


def _may_vanish(size: Bounded, divisor: float) -> Bounded:
    return (size <= divisor * size.arithmetic.floor).exact()


def _or_any(scales: Bounded, condition: Bounded) -> Bounded:
    """Every finite scale gives a block of zeros its value."""
    largest = scales.constant(E8M0.largest).exact()
    return where(condition, _between(-largest, largest), scales)


def _if_finite(x: Bounded, amax: Bounded) -> Bounded:
    return undefined(x, where(isfinite(amax.exact()), 0, 1), "its block has a NaN or an infinity")


def _before_storing(scales: Bounded) -> Bounded:
    """The kernel may have divided by another rounding of it, or multiplied by largest / amax."""
    return scales.exact().admitting(another_division).admitting(another_division)


def _between(a: Operand, b: Operand) -> Bounded:
    return apply(grids.between, a, b)


@allowance
def another_division(arithmetic: Arithmetic, own: Ball) -> Array:
    return own.reach * arithmetic.division + arithmetic.floor


@derived_bound
def by_a_logarithm(arithmetic: Arithmetic, own: Ball, amax: Ball) -> Array:
    """Many kernels take ceil(log2(amax / largest)) as it stands, so the logarithm's error can move the step.

    Where the quotient is a power of two there is no doubt: amax times the rounded reciprocal is exact too.
    """
    contract, size = arithmetic.contract, np.clip(own.size, E8M0.smallest, E8M0.largest)
    shift = np.abs(np.log(size)) * arithmetic.function_error(contract.log_ulps)
    shift += 2 * contract.log_absolute_ulps * arithmetic.registers.unit
    is_step = (amax.error == 0) & _is_power_of_two(own.size, arithmetic.working)
    return np.where(is_step & (arithmetic.working is arithmetic.registers), 0, own.error + size * shift)


# Quotients


def _over(x: Bounded, scale: Bounded, inverse: bool) -> Bounded:
    """A kernel may take reciprocals on the way."""
    quotient = (x * scale if inverse else x / scale).admitting(another_division)
    return quotient.admitting(exact_by_a_power_of_two, x, scale)


@derived_bound
def exact_by_a_power_of_two(arithmetic: Arithmetic, own: Ball, x: Ball, scale: Ball) -> Array:
    """So a tie stays a tie, and must go to even."""
    working = arithmetic.working
    is_exact = (x.error == 0) & (scale.error == 0) & _is_power_of_two(scale.size, working)
    return np.where(is_exact & ((own.size >= working.smallest_normal) | (x.size == 0)), 0, own.error)


def _is_power_of_two(size: Array, format: Format) -> Array:
    return asarray((np.frexp(size)[0] == 0.5) & (size >= format.smallest_normal))
