"""A matrix product of stored codes and scales. notebooks/quantised.ipynb derives what a tensor core loses.

Each step of one aligns some exact products and its running sum to the largest exponent among them, and
cuts each off after a few fractional bits. Promotion adds that sum to a float32 one, and starts it again.
"""

import math
from typing import NamedTuple

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, apply, dot, where
from ulpcheck.oracles.contracts import HOPPER, Contract
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.engine.graph import Reduction
from ulpcheck.oracles.engine.simulation import Step, moved, noise_of
from ulpcheck.oracles.engine.tables import primitive, without_error
from ulpcheck.oracles.formats import ELEMENTS, FLOAT8, FLOAT32, FLOATS, Array, Format, Shape
from ulpcheck.oracles.functions import concatenate, maximum
from ulpcheck.oracles.parts.blocks import Blocks
from ulpcheck.oracles.rules.allowances import allowance
from ulpcheck.oracles.rules.sums import Axes, contract

# The fewest products in one step: Ada's. Hopper's 32 cut the running sum half as often.
LEAST_STEP = 16
# A number is on average this many times its own power of two, if its logarithm is evenly spread.
MEAN_SHARE = 1 / (2 * math.log(2))

FP8 = tuple(each.name for each in FLOAT8)
PACKED = ("uint8",)


class Scaling(NamedTuple):
    """The terms that share a scale, and the columns of b that do. None is the whole axis."""

    terms: int | None
    columns: int | None
    codes: tuple[str, ...] = FP8
    scales: tuple[str, ...] = ("float32",)

    def blocks(self, operand: str, shape: Shape) -> Blocks:
        """Of "a" or "b", with that many codes."""
        sizes = (self.columns and 1, self.terms) if operand == "a" else (self.terms, self.columns)
        return Blocks.of(shape, [size or length for size, length in zip(sizes, shape, strict=True)])


_E8M0 = ("float8_e8m0fnu", "uint8")
SCALINGS = {
    "tensor": Scaling(None, None),
    "row": Scaling(None, 1),
    "1x128": Scaling(128, 1),
    "128x128": Scaling(128, 128),
    "mxfp8": Scaling(32, 1, FP8, _E8M0),
    "mxfp4": Scaling(32, 1, PACKED, _E8M0),
    "nvfp4": Scaling(16, 1, PACKED, ("float8_e4m3fn",)),
}
SCALE_DTYPES = tuple(dict.fromkeys(name for each in SCALINGS.values() for name in each.scales))


def scaled_mm(
    a: Bounded,
    b: Bounded,
    scale_a: Bounded,
    scale_b: Bounded,
    bias: Bounded | None = None,
    alpha: Bounded | None = None,
    *,
    scaling: str | None = None,
    use_fast_accum: bool = False,
) -> Bounded:
    """alpha * (a * scale_a) @ (b * scale_b) + bias. With no `scaling`, the shapes and dtypes say which."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise BadValue(f"a and b have shapes {a.shape} and {b.shape}; they must be (M, K) and (K, N)")
    if bias is not None and bias.shape not in (b.shape[1:], (1, b.shape[1])):
        raise BadValue(f"bias has shape {bias.shape}; it must be {b.shape[1:]}")
    if alpha is not None and math.prod(alpha.shape) != 1:
        raise BadValue(f"alpha has shape {alpha.shape}; it must be one number")
    first = _operand("a", a, scale_a, scaling)
    second = _operand("b", b, scale_b, scaling)
    if first.codes.shape[1] != second.codes.shape[0]:
        raise BadValue("one of a and b is packed fp4, and the other is not; pack both, or neither")
    if alpha is not None:
        first = first._replace(scales=first.scales * alpha.reshape(1, 1))

    x, y = (each.codes * each.scales for each in (first, second))
    total = dot(x.unsqueeze(2), y.unsqueeze(0), 1, start=None if bias is None else bias.reshape(1, 1, -1))
    most = x.shape[1] * first.format.largest * second.format.largest
    tops = first.tops(1).unsqueeze(2), second.tops(0).unsqueeze(0)
    total = total.admitting(scales_in_any_order, *tops, most=most)
    every = "never" if use_fast_accum else total.contract.promote_every
    return _on_a_tensor_core(total, first, second, every).squeeze(1)


class _Operand(NamedTuple):
    codes: Bounded
    scales: Bounded  # broadcasts to the codes
    format: Format

    def tops(self, axis: int) -> Bounded:
        return maximum(abs(self.scales).max(axis), 1)

    @property
    def aligned(self) -> Bounded:
        """A subnormal code counts as the least normal one."""
        size = abs(self.codes)
        return where(size > 0, maximum(size, self.format.smallest_normal), 0) * self.scales


def _operand(name: str, codes: Bounded, scale: Bounded, scaling: str | None) -> _Operand:
    dtype, scale_dtype, axis = _dtype(codes, FP8 + PACKED), _dtype(scale, SCALE_DTYPES), int(name == "a")
    if dtype in PACKED:
        codes = _unpacked(codes, axis)

    named = {key: each for key, each in SCALINGS.items() if scaling in (None, key)}
    by_codes = {key: each for key, each in named.items() if dtype in each.codes}
    if not by_codes:
        raise BadValue(f"{name} is {dtype}, but {scaling} needs {' or '.join(SCALINGS[str(scaling)].codes)}")
    typed = {key: each for key, each in by_codes.items() if scale_dtype in each.scales}
    if not typed:
        wanted = ", or ".join(f"{each.scales[0]} for {key}" for key, each in by_codes.items())
        raise BadValue(f"scale_{name} is {scale_dtype}; it must be {wanted}")
    tiled = {key: each.blocks(name, codes.shape) for key, each in typed.items()}
    blocks = next((each for each in tiled.values() if each.fit(scale.shape)), None)
    if blocks is None:
        wanted = ", or ".join(f"{each.counts} for {key}" for key, each in tiled.items())
        raise BadValue(
            f"scale_{name} has shape {scale.shape}, but {name} has {codes.shape} codes, so it must be "
            f"{wanted}, and not swizzled"
        )
    if scale_dtype in _E8M0:
        scale = apply(power_of_two, scale, is_biased=scale_dtype == "uint8")
    return _Operand(codes, blocks.spread(scale), FLOATS.get(dtype, ELEMENTS["e2m1"]))


def _dtype(x: Bounded, among: tuple[str, ...]) -> str:
    """Inside a longer formula, a tensor is computed, and is taken for the first."""
    return x.leaf.dtype.name if x.leaf and x.leaf.dtype.name in among else among[0]


def _unpacked(packed: Bounded, axis: int) -> Bounded:
    pairs = [apply(nibble, packed, shift=shift).unsqueeze(axis + 1) for shift in (0, 4)]
    shape = [2 * size if each == axis else size for each, size in enumerate(packed.shape)]
    return concatenate(pairs, axis + 1).reshape(shape)


_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


@without_error
def nibble(m: Machine, byte: Ball, shift: int) -> Array:
    return asarray(m.numbers.lift(_E2M1)[byte.size.astype(np.intp) >> shift & 15])


def _e8m0(m: Machine, a: Ball, is_biased: bool) -> Array:
    return m.numbers.lift(np.where(a.size == 255, np.nan, np.exp2(a.size - 127)) if is_biased else a.size)


@primitive(_e8m0)
def power_of_two(m: Machine, y: Ball, a: Ball, is_biased: bool) -> Array:
    """The least is subnormal in float32."""
    return np.where((y.size < FLOAT32.smallest_normal) & m.arithmetic.contract.flush_to_zero, y.size, 0)


@allowance
def scales_in_any_order(arithmetic: Arithmetic, own: Ball, a: Ball, b: Ball, *, most: float) -> Array:
    """The codes' sum, which is no more than `most`, may meet one scale first, or the product of the two."""
    underflow = arithmetic.underflow(arithmetic.registers) * (most + a.reach + b.reach)
    return np.where(most * a.reach * b.reach < arithmetic.registers.overflow, underflow, np.inf)


# The tensor core


def kept_bits(contract: Contract) -> int | None:
    """On a GPU that the contract does not name, the fewest that any keeps."""
    return contract.fp8_sum_bits or (HOPPER.fp8_sum_bits if contract.truncating_sums else None)


def _on_a_tensor_core(total: Bounded, first: _Operand, second: _Operand, every: int | str) -> Bounded:
    if not (bits := kept_bits(total.contract)):
        return total
    terms = first.codes.shape[1]
    x, y = first.aligned.unsqueeze(2).node, second.aligned.unsqueeze(0).node
    powers = (0, 1, 2) if total.arithmetic.simulated else (0, 1)
    sums = [Bounded(Reduction(sum_of_powers, [x, y], (1,), power=power)) for power in powers]
    run = min(terms, every) if isinstance(every, int) else terms
    return total.admitting(cut_off, *sums, bits=bits, run=run, terms=terms)


@without_error
def sum_of_powers(m: Machine, a: Ball, b: Ball, axes: Axes, power: int) -> Array:
    """Of the sizes of the finite terms that are not zero. It is for a rule to read."""
    sizes = [np.nan_to_num(each.size, posinf=0) for each in (a, b)]
    first, second = (each**power if power else (each > 0) * 1.0 for each in sizes)
    return m.numbers.lift(contract(first, second, axes))


@allowance
def cut_off(
    arithmetic: Arithmetic, own: Ball, count: Ball, mass: Ball, *_: Ball, bits: int, run: int, terms: int
) -> Array:
    """Each cut loses less than 2^-bits of its run's mass: one for each term, and two for each step.

    The second of those two leaves a float32. No more than the whole mass can be lost.
    """
    products = np.minimum(count.size, run)
    steps = np.minimum(count.size, math.ceil(run / LEAST_STEP))
    share = (products + steps) * 2.0**-bits + steps * max(2.0**-bits, 2 * FLOAT32.unit)
    return asarray(np.minimum(share, 1) * mass.size)


@noise_of(cut_off)
def _cut_at_random(
    step: Step, own: Ball, count: Ball, mass: Ball, squares: Ball, *, bits: int, run: int, terms: int
) -> Array:
    """Each term loses an even share of one unit, towards zero. So the total shrinks too."""
    part, total = run / max(terms, 1), own.size
    level = np.sqrt(squares.size * part + (total * part) ** 2 / 3)  # of the running sum, or the largest term
    unit = MEAN_SHARE * level * 2.0**-bits
    last = MEAN_SHARE * level * max(2.0**-bits, 2 * FLOAT32.unit)
    steps = np.minimum(count.size, terms / LEAST_STEP)
    rms = np.sqrt((count.size * unit**2 + steps * last**2) / 3)
    towards = np.where(mass.size > 0, np.minimum(total / mass.size, 1), 0)
    shrinking = (count.size * unit * towards + steps * last * np.fmin(total * part / level, 1)) / 2
    return step.plus(step.chance.by_position(math.sqrt(3) * rms) + step.chance.shared(moved(own), shrinking))
