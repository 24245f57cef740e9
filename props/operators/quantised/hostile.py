"""The inputs on which quantisers go wrong, made block by block. Stored tokens depend on every bit."""

from collections.abc import Callable

import numpy as np

from ulpcheck.oracles.formats import ELEMENTS, FLOATS, Array, Format
from ulpcheck.oracles.parts.blocks import Block, Blocks
from ulpcheck.oracles.quantisers import E4M3
from ulpcheck.props.cases.case import RawTensor


class _Blocked:
    """A quantiser's input, as rows. `ids` numbers each element's block."""

    def __init__(self, raw: RawTensor, block: Block | None = None) -> None:
        options, input = raw.recipe.options, raw.recipe.tensors["input"]
        self.values, self.stream, self.format = raw.values, raw.stream, FLOATS[input.dtype]
        self.element, self.is_nvfp4 = ELEMENTS[options.get("format", "e2m1")], "two_level" in options
        blocks = Blocks.of(input.shape, block or options["block"])
        places = [np.arange(length) // size for length, size in zip(blocks.shape, blocks.sizes, strict=True)]
        self.ids = np.reshape(np.ravel_multi_index(np.ix_(*places), blocks.counts), (-1, input.width))

    def each(self, stop: int) -> Array:
        """One integer for each block, at all its elements."""
        return np.asarray(self.stream.integers(stop, self.ids.max() + 1)[self.ids])

    def every(self, stop: int) -> Array:
        return self.stream.integers(stop, *self.ids.shape)

    def maxima(self, sizes: Array) -> Array:
        np.maximum.at(found := np.zeros(self.ids.max() + 1), self.ids, sizes.reshape(self.ids.shape))
        return found

    def led_by(self, top: Array | float, others: Array) -> Array:
        """One element of each block is `top`, and no other is larger. Each has a sign of its own."""
        lots = self.stream.uniform(*self.ids.shape)
        is_leader = lots == self.maxima(lots)[self.ids]
        return np.asarray(np.where(is_leader, top, np.minimum(others, top)) * (1 - 2 * self.every(2)))

    def nudged(self, values: Array, ulps: Array) -> Array:
        return np.asarray(values + ulps * self.format.spacing(values * (1 - 2.0**-30)))

    def powers(self) -> Array:
        """Of two, for the scales: those that e4m3 holds, as far as float16 holds the elements."""
        most = min(9, self.format.max_exponent - self.element.max_exponent)
        return np.asarray(np.ldexp(1.0, most - 1 - self.each(15)))

    def ties(self) -> Array:
        """The scale is a power of two, so each tie reaches the rounding as one, or as an ulp beside one."""
        ties = self.nudged(_ties_of(self.element, self.every(2**16)), np.take([0, 0, -1, 1], self.every(4)))
        return self.led_by(self.element.largest, ties) * self.powers()

    def scale_steps(self) -> Array:
        """Each largest magnitude lies on a step of the scale in some mode, or to one side of it."""
        element, power = self.element, 2.0**self.element.max_exponent
        steps = np.take([power, element.largest, power * (2 - element.unit)], self.each(3)) * self.powers()
        if self.is_nvfp4:
            steps = element.largest * _ties_of(E4M3, self.each(2**16))
        elif self.format.name != "float16":  # a logarithm is coarser far from 1
            steps = np.ldexp(steps, self.each(2) * (self.each(81) - 60))
        ulps = [0, 0, -1, 1, -2, 2, *([-1024, 1024] if self.format.name == "float32" else [])]
        top = self.nudged(steps, np.take(ulps, self.each(len(ulps))))
        return self.led_by(top, top * self.stream.uniform(*top.shape))

    def zero_blocks(self) -> Array:
        return np.where((self.each(3) == 0) | (self.ids == self.ids.max() // 2), 0, self.values)

    def outliers(self) -> Array:
        """The rest of a block falls among the subnormal codes, or below them."""
        return self.led_by(np.ldexp(4 + np.abs(self.values), 1 + self.each(20)), np.abs(self.values))

    def uneven_blocks(self) -> Array:
        """Neighbours have other scales, down to e4m3's subnormal ones."""
        return np.asarray(np.ldexp(self.values, 4 - self.each(24)))

    def least_scales(self) -> Array:
        """Around float32's least normal number, and e8m0's least."""
        exponents = self.element.max_exponent + 3 - self.each(28)
        return np.asarray(np.ldexp(self.values * self.format.smallest_normal, exponents))


def _ties_of(format: Format, lots: Array) -> Array:
    """Halfway between two codes, the subnormal ones included. `lots` are below 2^16."""
    binades = round(format.largest / format.smallest).bit_length()
    steps = np.ldexp(1 + lots % 256 / 256, lots // 256 % (binades + 1) - 1)
    below = format.round(steps * format.smallest, np.floor)
    below = np.where(below < format.largest, below, 0)
    return np.asarray(below + format.spacing(below) / 2)


def _form(name: str) -> Callable[[RawTensor], Array]:
    return lambda raw: getattr(_Blocked(raw), name.replace(" ", "_"))()


_NAMES = ("ties", "scale steps", "zero blocks", "outliers", "uneven blocks", "least scales")
FORMS = {name: _form(name) for name in _NAMES}


def calibrated(raw: RawTensor) -> Array:
    """A given scale: about right for the input, or stale, so that codes saturate or lose their range."""
    input, shape = _Blocked(raw, "tensor" if "two_level" in raw.recipe.options else None), raw.values.shape
    sizes = np.abs(np.nan_to_num(raw.built["input"].astype(np.float64), posinf=0, neginf=0))
    amax = input.maxima(sizes).reshape(shape)
    right = np.where(amax > 0, amax, 1) / (input.element.largest * (E4M3.largest if input.is_nvfp4 else 1))
    stale = np.take([1, 1, 0.7, 0.1, 3], raw.stream.integers(5, *shape))
    scale = np.clip(right * stale, 2.0**-100, 2.0**120)
    scale = np.where(raw.stream.integers(2, *shape), scale, np.ldexp(0.5, np.frexp(scale)[1]))
    return np.asarray(1 / scale if raw.recipe.options["inverse"] else scale)
