"""Operators written as other calls of torch's, where its decomposition is missing or rounds too seldom."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, view_as_complex, view_as_real
from torch.nn.functional import pad

from ulpcheck.props.tracing.overloads import Overload

# In these `_foreach` calls, the last argument is one that the call on one tensor takes only by name.
_LAST_BY_NAME = {"_foreach_norm": "dtype", "_foreach_addcmul": "value", "_foreach_addcdiv": "value"}
_VERY_UNLIKELY = -(2.0**15)  # a log-probability that stands for zero, and whose gradient is not NaN


def _trilinear(first: Tensor, second: Tensor, third: Tensor, *axes: Sequence[int]) -> Tensor:
    factors = [first, second, third]
    for at, missing in enumerate(axes[:3]):
        for axis in sorted(missing):
            factors[at] = factors[at].unsqueeze(axis)
    return (factors[0] * factors[1] * factors[2]).sum(list(axes[3]))


def _distances(first: Tensor, second: Tensor, p: float, compute_mode: Any) -> Any:
    return torch.linalg.vector_norm(first.unsqueeze(-2) - second.unsqueeze(-3), p, -1)


def _pair_distances(x: Tensor, p: float) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


def _count_below(
    edges: Tensor, x: Any, *, out_int32: bool = False, right: bool = False, **how: Any
) -> Tensor:
    values = torch.as_tensor(x, dtype=None if torch.is_tensor(x) else edges.dtype).unsqueeze(-1)
    edges = edges if edges.ndim == 1 else edges.unsqueeze(-2)
    is_below = edges <= values if right or how.get("side") == "right" else edges < values
    return is_below.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _renorm(x: Tensor, p: float, dim: int, most: float) -> Tensor:
    others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    norms = torch.linalg.vector_norm(x, p, others, keepdim=True)
    is_over = norms > most
    return torch.where(is_over, x * (most / (torch.where(is_over, norms, 1) + 1e-7)), x)


def _renormed(weight: Tensor, indices: Tensor, most: float, p: float) -> Tensor:
    is_used = torch.zeros(len(weight), 1, dtype=torch.bool).index_fill(0, indices.flatten().long(), True)
    return torch.where(is_used, _renorm(weight, p, 0, most), weight)


def _in_groups(a: Tensor, b: Tensor, ends: Tensor | None, bias: Any, dtype: Any) -> Tensor:
    """A product for each expert. Rows or columns past the last of the `ends` are left undefined by torch."""
    if ends is None:
        return (a @ b).to(dtype or a.dtype)
    spans = [slice(*each) for each in itertools.pairwise([0, *ends.tolist()])]
    if a.ndim == b.ndim:
        return torch.stack([a[:, span] @ b[span] for span in spans]).to(dtype or a.dtype)
    if b.ndim == 2:
        return _in_groups(b.T, a.mT, ends, bias, dtype).T
    used = torch.cat([a[span] @ each for span, each in zip(spans, b, strict=True)])
    return pad(used, (0, 0, 0, len(a) - len(used)), value=math.nan).to(dtype or a.dtype)


def _ctc_loss(log_p: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int, *rest: Any) -> Any:
    """Its gradient, as torch's, is that in the logits of which `log_p` is the log-softmax."""
    frames, lengths = torch.as_tensor(frames), torch.as_tensor(lengths)
    labels = torch.split(targets, lengths.tolist()) if targets.ndim == 1 else targets
    paths = torch.full((len(lengths), 2 * int(lengths.max()) + 1), blank)
    for sample, length in enumerate(lengths.tolist()):
        paths[sample, 1 : 2 * length : 2] = labels[sample][:length]
    may_skip, places = pad(paths, (2, 0), value=blank)[:, :-2] != paths, torch.arange(paths.shape[1])
    is_running = (torch.arange(len(log_p))[:, None] < frames).unsqueeze(-1)
    is_end = (places == 2 * lengths[:, None]) | (places == 2 * lengths[:, None] - 1)
    chosen = log_p.gather(2, paths.expand(len(log_p), -1, -1)).clamp(min=_VERY_UNLIKELY)
    steps = list(zip(chosen.detach(), is_running, strict=True))
    # Alpha and beta are the log-probabilities of all the ways to a place, and of all the ways on from it.
    first = torch.where(places == 0, 0, _VERY_UNLIKELY).to(log_p.dtype).expand(paths.shape)
    alphas, betas = [first], [torch.where(is_end, 0, _VERY_UNLIKELY).to(log_p.dtype)]
    for frame, runs in steps:
        alphas.append(torch.where(runs, _joined(alphas[-1], may_skip) + frame, alphas[-1]))
    may_be_skipped = pad(may_skip, (0, 2))[:, 2:].flip(1)
    for frame, runs in steps[:0:-1]:
        onward = _joined((betas[-1] + frame).flip(1), may_be_skipped).flip(1)
        betas.append(torch.where(runs, onward, betas[-1]))
    loss = -torch.where(is_end, alphas[-1], _VERY_UNLIKELY).logsumexp(1)
    shares = (torch.stack(alphas[1:]) + torch.stack(betas[::-1]) + loss[:, None]).exp()
    # These two are zero, and carry the gradient.
    mass = torch.where(is_running, log_p.exp(), 0).sum((0, 2))
    taken = torch.where(is_running, shares * (chosen - chosen.detach()), 0).sum((0, 2))
    found = loss + (mass - mass.detach()) - taken
    return torch.where(loss > -_VERY_UNLIKELY / 2, math.inf, found), torch.zeros(0)


def _joined(log_p: Tensor, may_skip: Tensor) -> Tensor:
    """The three ways to a place: from itself, from the one before, and past a blank."""
    earlier = pad(log_p, (2, 0), value=_VERY_UNLIKELY)
    ways = [log_p, earlier[:, 1:-1], torch.where(may_skip, earlier[:, :-2], _VERY_UNLIKELY)]
    return torch.stack(ways).logsumexp(0)


def _huber_loss(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    gap = (x - target).abs()
    edge = gap.new_full((), delta)  # torch rounds it to the dtype
    each = torch.where(gap < edge, 0.5 * gap * gap, edge * (gap - 0.5 * edge))
    return each.mean() if reduction == 1 else each.sum() if reduction else each


def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """By substitution, a row at a time."""
    if not left:
        return _solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if upper:
        backwards = _solve_triangular(a.flip(-1, -2), b.flip(-2), upper=False, unitriangular=unitriangular)
        return backwards.flip(-2)
    b = b.expand(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    solved = b[..., :0, :]
    for at in range(a.shape[-1]):
        row = b[..., at : at + 1, :]
        row = row - a[..., at : at + 1, :at] @ solved if at else row
        solved = torch.cat([solved, row if unitriangular else row / a[..., at : at + 1, at : at + 1]], -2)
    return solved


def _triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unitriangular: bool) -> Any:
    matrix = a.mT if transpose else a
    solved = _solve_triangular(matrix, b, upper=upper != transpose, unitriangular=unitriangular)
    return solved, a.expand(*solved.shape[:-2], *a.shape[-2:]).clone()


def _fake_quantised(x: Tensor, scale: Any, zero: Any, least: int, most: int) -> tuple[Tensor, Tensor]:
    """The gradient passes straight through, wherever the code is in range."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    with torch.no_grad():
        code = (wide * (1 / scale)).round() + zero
        is_in_range = (code >= least) & (code <= most)
        value = (code.clamp(least, most) - zero) * scale
        defined = torch.where(torch.as_tensor(scale) == 0, torch.nan, 1.0)  # as x / scale would be
    return (value + torch.where(is_in_range, (wide - wide.detach()) * defined, 0)).to(x.dtype), is_in_range


def _fake_quantised_channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int, *ends: int) -> Any:
    shape = [-1 if at == axis % x.ndim else 1 for at in range(x.ndim)]
    return _fake_quantised(x, scale.reshape(shape), zero.reshape(shape), *ends)


def _and_mean(spread: Callable[..., Tensor]) -> Callable[..., Any]:
    """Backward finds the two gradients apart, and adds them."""
    return lambda x, dim, **how: (spread(x, dim, **how), x.mean(dim, how.get("keepdim", False)))


def _ignoring_nan(choose: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: choose(torch.where(a.isnan(), b, a), torch.where(b.isnan(), a, b))


def _for_each(op: Overload, *arguments: Any, **keywords: Any) -> Any:
    call = torch.linalg.vector_norm if op.name == "_foreach_norm" else op.of_each
    count = len(next(each for each in arguments if isinstance(each, list | tuple)))
    columns = [each if isinstance(each, list | tuple) else [each] * count for each in arguments]
    rows, last = zip(*columns, strict=True), _LAST_BY_NAME.get(op.name.rstrip("_"))
    found = [call(*row[:-1], **{last: row[-1]}) if last else call(*row, **keywords) for row in rows]
    return None if op.name.endswith("_") else found


def by_other_calls(op: Overload, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    """For a `_foreach` call, or one that takes one dtype and gives another, as only a GPU's kernels do."""
    if op.name in ("_softmax", "_log_softmax") and arguments[2]:
        return lambda x, dim, half_to_float: op.function(x.float(), dim, False)
    if op.name.endswith("softmax_backward_data") and arguments[3] != arguments[0].dtype:
        return lambda g, y, dim, dtype: op.function(g, y, dim, g.dtype).to(dtype)
    if op.name in ("mm", "bmm", "addmm", "baddbmm") and isinstance(dtype := arguments[-1], torch.dtype):
        return lambda *given, **how: getattr(torch, op.name)(*(x.to(dtype) for x in given[:-1]), **how)
    return partial(_for_each, op) if op.of_each else None


REWRITTEN: dict[str, Callable[..., Any]] = {
    "_trilinear": _trilinear,
    "addbmm": lambda x, a, b, beta=1, alpha=1: torch.addmm(
        x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha
    ),
    "_cdist_forward": _distances,
    "_pdist_forward": _pair_distances,
    "fmax": _ignoring_nan(torch.maximum),
    "fmin": _ignoring_nan(torch.minimum),
    "nonzero": lambda x: (x != 0).nonzero(),
    "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
    "allclose": lambda *arguments: bool(torch.isclose(*arguments).all()),
    "searchsorted": _count_below,
    "var_mean": _and_mean(torch.ops.aten.var.correction),
    "std_mean": _and_mean(torch.ops.aten.std.correction),
    "huber_loss": _huber_loss,
    "fake_quantize_per_tensor_affine_cachemask": _fake_quantised,
    "fake_quantize_per_channel_affine_cachemask": _fake_quantised_channels,
    "renorm": _renorm,
    "embedding_renorm": _renormed,
    "_grouped_mm": _in_groups,
    "_ctc_loss": _ctc_loss,
    "linalg_solve_triangular": _solve_triangular,
    "triangular_solve": _triangular_solve,
}


# The complex arithmetic of rotary embeddings, written with real and imaginary parts


def _parts(z: Any) -> tuple[Any, Any]:
    if not torch.is_tensor(z):
        return z.real, z.imag
    return (z.real, z.imag) if z.is_complex() else (z, 0)


def _complex(real: Tensor, imaginary: Tensor) -> Tensor:
    return view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))  # type: ignore[no-untyped-call]


def _complex_sum(z: Any, w: Any, alpha: float = 1) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    return _complex(a + alpha * c, b + alpha * d)


def _complex_product(z: Any, w: Any) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    return _complex(a * c - b * d, a * d + b * c)


def _complex_copy(z: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    wanted = dtype or z.dtype
    copy = view_as_real(z).to(wanted.to_real(), copy=True)
    return view_as_complex(copy) if wanted.is_complex else copy[..., 0]


BY_PARTS: dict[str, Callable[..., Tensor]] = {
    "complex": _complex,
    "polar": lambda size, angle: _complex(size * angle.cos(), size * angle.sin()),
    "_conj": lambda z: _complex(z.real, -z.imag),
    "add": _complex_sum,
    "sub": lambda z, w, alpha=1: _complex_sum(z, w, -alpha),
    "mul": _complex_product,
    "clone": _complex_copy,
    "_to_copy": _complex_copy,
    "index": lambda z, indices: view_as_complex(torch.ops.aten.index(view_as_real(z), indices)),
}
