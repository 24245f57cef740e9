"""The inputs on which quantisers go wrong, made block by block. Stored tokens depend on every bit."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ulpcheck.oracles.formats import ELEMENTS, FLOATS, Array, Format
from ulpcheck.oracles.parts.blocks import Blocks
from ulpcheck.props.cases.case import RawTensor, Recipe

E4M3 = ELEMENTS["e4m3"]


class _Blocked(NamedTuple):
    """`ids` numbers each element's block."""

    raw: RawTensor
    ids: Array
    element: Format

    def each(self, stop: int) -> Array:
        """One integer for each block, at all its elements."""
        return np.asarray(self.raw.stream.integers(stop, self.ids.max() + 1)[self.ids])

    def every(self, stop: int) -> Array:
        return self.raw.stream.integers(stop, *self.ids.shape)

    def led_by(self, top: Array, others: Array) -> Array:
        """One element of each block is `top`, and no other is larger. Each has a sign of its own."""
        lots = self.raw.stream.uniform(*self.ids.shape)
        is_leader = lots == _maxima(lots, self.ids)[self.ids]
        return np.asarray(np.where(is_leader, top, np.minimum(others, top)) * (1 - 2 * self.every(2)))

    def nudged(self, values: Array, ulps: Array) -> Array:
        return np.asarray(values + ulps * FLOATS[self.raw.tensor.dtype].spacing(values * (1 - 2.0**-30)))

    def powers(self) -> Array:
        """Of two, for the scales: those that e4m3 holds, as far as float16 holds the elements."""
        most = min(9, FLOATS[self.raw.tensor.dtype].max_exponent - self.element.max_exponent)
        return np.asarray(np.ldexp(1.0, most - 1 - self.each(15)))


def _ids(recipe: Recipe, is_whole: bool = False) -> Array:
    blocks = Blocks.of(recipe.tensors["input"].shape, "tensor" if is_whole else recipe.options["block"])
    places = [np.arange(length) // size for length, size in zip(blocks.shape, blocks.sizes, strict=True)]
    return np.asarray(np.ravel_multi_index(np.ix_(*places), blocks.counts))


def _maxima(sizes: Array, ids: Array) -> Array:
    found = np.zeros(ids.max() + 1)
    np.maximum.at(found, ids, sizes)
    return found


def _element(recipe: Recipe) -> Format:
    return ELEMENTS[recipe.options.get("format", "e2m1")]


def _form(make: Callable[[_Blocked], Array]) -> Callable[[RawTensor], Array]:
    def form(raw: RawTensor) -> Array:
        return make(_Blocked(raw, _ids(raw.recipe).reshape(raw.values.shape), _element(raw.recipe)))

    return form


def _ties_of(format: Format, lots: Array) -> Array:
    """Halfway between two codes, the subnormal ones included. `lots` are below 2^16."""
    binades = round(format.largest / format.smallest).bit_length()
    below = format.round(
        np.ldexp(1 + lots % 256 / 256, lots // 256 % (binades + 1) - 1) * format.smallest, np.floor
    )
    below = np.where(below < format.largest, below, 0)
    return np.asarray(below + format.spacing(below) / 2)


def _ties(b: _Blocked) -> Array:
    """The scale is a power of two, so that each tie reaches the rounding as one, or as an ulp beside one."""
    ties = b.nudged(_ties_of(b.element, b.every(2**16)), np.take([0, 0, -1, 1], b.every(4)))
    return b.led_by(np.full(ties.shape, b.element.largest), ties) * b.powers()


def _steps(b: _Blocked) -> Array:
    """Each largest magnitude lies on a step of the scale in some mode, or to one side of it."""
    element, power = b.element, 2.0**b.element.max_exponent
    steps = np.take([power, element.largest, power * (2 - element.unit)], b.each(3)) * b.powers()
    if "two_level" in b.raw.recipe.options:
        steps = element.largest * _ties_of(E4M3, b.each(2**16))
    elif b.raw.tensor.dtype != "float16":  # a logarithm is coarser far from 1
        steps = np.ldexp(steps, b.each(2) * (b.each(81) - 60))
    ulps = [0, 0, -1, 1, -2, 2, *([-1024, 1024] if b.raw.tensor.dtype == "float32" else [])]
    top = b.nudged(steps, np.take(ulps, b.each(len(ulps))))
    return b.led_by(top, top * b.raw.stream.uniform(*top.shape))


def _zeros(b: _Blocked) -> Array:
    return np.where((b.each(3) == 0) | (b.ids == b.ids.max() // 2), 0, b.raw.values)


def _outliers(b: _Blocked) -> Array:
    """The rest of a block falls among the subnormal codes, or below them."""
    sizes = np.abs(b.raw.values)
    return b.led_by(np.ldexp(4 + sizes, 1 + b.each(20)), sizes)


def _uneven(b: _Blocked) -> Array:
    """Neighbours have other scales, down to e4m3's subnormal ones."""
    return np.asarray(np.ldexp(b.raw.values, 4 - b.each(24)))


def _least(b: _Blocked) -> Array:
    """Scales around float32's least normal number, and e8m0's least."""
    least = FLOATS[b.raw.tensor.dtype].smallest_normal
    return np.asarray(np.ldexp(b.raw.values * least, b.element.max_exponent + 3 - b.each(28)))


FORMS = {
    "ties": _form(_ties),
    "scale steps": _form(_steps),
    "zero blocks": _form(_zeros),
    "outliers": _form(_outliers),
    "uneven blocks": _form(_uneven),
    "least scales": _form(_least),
}


def calibrated(raw: RawTensor) -> Array:
    """A given scale: about right for the input, or stale, so that codes saturate or lose their range."""
    recipe, stream = raw.recipe, raw.stream
    is_nvfp4 = "two_level" in recipe.options
    sizes = np.abs(np.nan_to_num(raw.built["input"].astype(np.float64), posinf=0, neginf=0))
    amax = _maxima(sizes, _ids(recipe, is_nvfp4)).reshape(raw.values.shape)
    right = np.where(amax > 0, amax, 1) / (_element(recipe).largest * (E4M3.largest if is_nvfp4 else 1))
    scale = np.clip(
        right * np.take([1, 1, 0.7, 0.1, 3], stream.integers(5, *amax.shape)), 2.0**-100, 2.0**120
    )
    scale = np.where(stream.integers(2, *amax.shape), scale, np.ldexp(0.5, np.frexp(scale)[1]))
    return np.asarray(1 / scale if recipe.options["inverse"] else scale)
