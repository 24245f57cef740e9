"""What a quantiser returns, as the numbers that it stands for.

The results may come in any order, or in a dict. Codes and scales may be bytes, or have their format's dtype,
or be plain floats. A script for a bug report gets a copy of this file, so it needs only torch.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch

from ulpcheck.errors import BadValue
from ulpcheck.props.kernel.signature import Unsupported

Shape = tuple[int, ...]
Results = dict[str, torch.Tensor]

_DTYPES = {"e4m3": "float8_e4m3fn", "e2m1": "float4_e2m1fn_x2", "e8m0": "float8_e8m0fnu"}
_DTYPES |= {name: f"float8_{name}" for name in ("e5m2", "e4m3fnuz", "e5m2fnuz")}
_PLAIN = ("float32", "bfloat16", "float16", "float64")
_SYNONYMS = {"scale": "scales", "output": "codes"}


def quantised(returned: Any, shapes: Mapping[str, Shape], options: Mapping[str, Any]) -> Results:
    shape, block, is_nvfp4 = shapes["input"], options["block"], "two_level" in options
    last = {"tensor": shape, "row": shape[-1:]}.get(block, (block,) if isinstance(block, int) else block)
    sizes = (1,) * (len(shape) - len(last)) + last
    wanted = {"codes": (options.get("format", "e2m1"), shape)}
    if is_nvfp4 or "scale" not in shapes:
        counts = tuple(-(-length // size) for length, size in zip(shape, sizes, strict=True))
        wanted["scales"] = ("e4m3" if is_nvfp4 else "e8m0" if "mode" in options else "float32", counts)
    if options.get("two_level") and "scale" not in shapes:
        wanted["tensor_scale"] = ("float32", ())

    def read(name: str, tensor: torch.Tensor) -> torch.Tensor:
        format, size = wanted[name]
        values = _values(name, tensor, format, size)
        if name == "scales" and options.get("swizzled"):
            return _unswizzled(values, size)
        return values if name == "codes" else _reshaped(values, size)

    def fit(name: str, tensor: torch.Tensor) -> int:
        """A format's own dtype says more than a shape, which says more than bytes or floats do."""
        if name not in wanted:
            return 0
        format, size = wanted[name]
        try:
            is_shaped = read(name, tensor).shape == size
        except BadValue:
            return -1
        return 2 * is_shaped + 3 * (_name(tensor) == _DTYPES.get(format, format))

    named = _named(returned, [*wanted, "scale"] if "scale" in shapes else [*wanted], fit)
    results = {name: read(name, named[name]) for name in reversed(wanted) if name in named}
    if results.keys() == wanted.keys() and all(x.shape == wanted[n][1] for n, x in results.items()):
        for name in results.keys() - {"codes"}:
            multiplies = bool(options["inverse"]) and name == ("tensor_scale" if is_nvfp4 else "scales")
            results["codes"] = _nan_under(results[name], multiplies, results["codes"], sizes)
    return results


def product(returned: Any, shapes: Mapping[str, Shape], options: Mapping[str, Any]) -> Results:
    """It may have any floating dtype, and is judged with one rounding to that."""
    results = dict(returned) if isinstance(returned, Mapping) else {"output": returned}
    if list(results) != ["output"] or not results["output"].is_floating_point():
        raise BadValue("the result must be one floating-point tensor, called output")
    return results


def _name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _named(returned: Any, names: list[str], fit: Any) -> Results:
    """A tuple's members, which may come under their positions, are told apart by how well they `fit`."""
    if not isinstance(returned, Mapping):
        returned = dict(enumerate(returned if isinstance(returned, tuple | list) else [returned]))
    given = {str(key): each for key, each in returned.items() if each is not None}
    if not all(map(str.isdigit, given)):
        given = {key if key in names else _SYNONYMS.get(key, key): each for key, each in given.items()}
        if unknown := [key for key in given if key not in names]:
            raise BadValue(f"there is no result called {unknown[0]!r}; name them {', '.join(names)}")
        return given
    if len(given) > len(names):
        remedy = "pass two_level=True" if len(given) == 3 and "scales" in names else "return no others"
        raise BadValue(f"the kernel gave {len(given)} tensors for {' and '.join(names)}; {remedy}")
    orders = [dict(zip(x, given.values(), strict=True)) for x in itertools.permutations(names, len(given))]
    scores = [sum(fit(*each) for each in order.items()) for order in orders]
    best = [order for order, score in zip(orders, scores, strict=True) if score == max(scores)]
    if len(best) > 1 and max(scores) >= 2 * len(given):
        raise Unsupported("its results are alike in shape and dtype; return a dict, to name them")
    return best[0]


def _values(name: str, tensor: torch.Tensor, format: str, shape: Shape) -> torch.Tensor:
    """bfloat16 holds every code."""
    dtype, own = _name(tensor), _DTYPES.get(format)
    if dtype in _PLAIN:
        return tensor.detach()
    if format == "float32" or dtype not in (own, "uint8", "int8"):
        allowed = "float32" if format == "float32" else f"{own} or uint8" if own else "uint8"
        other = next((key for key, each in _DTYPES.items() if each == dtype), None)
        remedy = f"; if that is meant, set format to {other!r}" if name == "codes" and other else ""
        raise BadValue(f"{name} is {dtype}, but it must be {allowed}{remedy}")
    bits = tensor.detach().view(torch.uint8).long()
    if format == "e2m1" and bits.ndim and bits.shape[-1] == -(-shape[-1] // 2):  # the low nibble is first
        bits = torch.stack([bits & 15, bits >> 4], -1).flatten(-2)[..., : shape[-1]]
    return _table(format).to(bits.device)[bits]


@functools.cache
def _table(format: str) -> torch.Tensor:
    """The value of each byte, or NaN for one that is no code."""
    if format == "e8m0":
        values = [2.0 ** (byte - 127) for byte in range(255)]
    elif format in ("e2m1", "e2m3", "e3m2"):
        exponents, steps = 2 ** int(format[1]), 2 ** int(format[3])
        fields = itertools.product(range(exponents), range(steps))
        sizes = [((e > 0) + m / steps) * 2.0 ** (max(e, 1) + 1 - exponents // 2) for e, m in fields]
        values = sizes + [-each for each in sizes]
    else:
        dtype = getattr(torch, _DTYPES[format])
        values = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().tolist()
    return torch.tensor(values + [math.nan] * (256 - len(values)), dtype=torch.bfloat16, device="cpu")


def _reshaped(scales: torch.Tensor, shape: Shape) -> torch.Tensor:
    """They may be flat, or have their leading axes joined, or lack axes of size 1."""
    own, wanted = ([size for size in each if size != 1] for each in (scales.shape, shape))
    fits = scales.numel() == math.prod(shape) and (len(own) <= 1 or own[-1] == wanted[-1])
    return scales.reshape(shape) if fits else scales


def _unswizzled(scales: torch.Tensor, shape: Shape) -> torch.Tensor:
    """From cuBLAS's tiles of 128 by 4. In a tile, rows that are 32 apart lie side by side."""
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    down, across = -(-rows // 128), -(-columns // 4)
    if scales.numel() != (count := 512 * down * across):
        raise BadValue(f"swizzled scales of shape {shape} take {count} bytes, not {scales.numel()}")
    tiles = scales.reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(128 * down, 4 * across)[:rows, :columns].reshape(shape)


def _nan_under(scales: torch.Tensor, multiply: bool, codes: torch.Tensor, sizes: Shape) -> torch.Tensor:
    """No code has a value under a scale that is not finite. That is how fp4 holds a NaN."""
    is_void = ~scales.isfinite() | ((scales == 0) & multiply)
    for axis in [axis for axis, count in enumerate(scales.shape) if count > 1]:
        blocks = torch.arange(codes.shape[axis], device=codes.device) // sizes[axis]
        is_void = is_void.index_select(axis, blocks)
    return codes.masked_fill(is_void, math.nan)
