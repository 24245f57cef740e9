"""The complex arithmetic of rotary embeddings, written with real and imaginary parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, view_as_complex, view_as_real


def _parts(z: Any) -> tuple[Any, Any]:
    if not torch.is_tensor(z):
        return z.real, z.imag
    return (z.real, z.imag) if z.is_complex() else (z, 0)


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))  # type: ignore[no-untyped-call]


def _sum(z: Any, w: Any, alpha: float = 1) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    return _joined(a + alpha * c, b + alpha * d)


def _product(z: Any, w: Any) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    return _joined(a * c - b * d, a * d + b * c)


def _copy(z: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    wanted = dtype or z.dtype
    copy = view_as_real(z).to(wanted.to_real(), copy=True)
    return view_as_complex(copy) if wanted.is_complex else copy[..., 0]


BY_PARTS: dict[str, Callable[..., Tensor]] = {
    "complex": _joined,
    "polar": lambda size, angle: _joined(size * angle.cos(), size * angle.sin()),
    "_conj": lambda z: _joined(z.real, -z.imag),
    "add": _sum,
    "sub": lambda z, w, alpha=1: _sum(z, w, -alpha),
    "mul": _product,
    "clone": _copy,
    "_to_copy": _copy,
    "index": lambda z, indices: view_as_complex(torch.ops.aten.index(view_as_real(z), indices)),
}
