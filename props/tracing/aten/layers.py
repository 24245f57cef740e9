"""Matrix products, and the calls that have a built-in oracle, which admits their usual algorithms."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ulpcheck.oracles import activations, attention, convolution, losses, norms, pooling, softmax
from ulpcheck.oracles.bounded import Bounded, dot
from ulpcheck.oracles.formats import FLOAT32, FLOAT64, Array, Shape
from ulpcheck.oracles.functions import either
from ulpcheck.oracles.gradients import gradients
from ulpcheck.oracles.moments import about_mean
from ulpcheck.oracles.parts.windows import Windows, sliding, spatial_sizes
from ulpcheck.oracles.scaled_products import scaled_mm
from ulpcheck.props.tracing import rounding
from ulpcheck.props.tracing.aten.elementwise import log_sigmoid, scaled
from ulpcheck.props.tracing.aten.ordering import FIRST
from ulpcheck.props.tracing.ranking import Indices, Ranking
from ulpcheck.props.tracing.table import (
    CALL,
    Updating,
    also_by,
    constant,
    define,
    held,
    in_half_also_by,
    is_narrow,
    is_upcast,
    with_steps,
)

_REDUCTIONS = ("none", "mean", "sum")
_RANKS = (1, 2, 3)


def _matmul(first: Bounded, second: Bounded) -> Bounded:
    a, b = (
        first if first.ndim > 1 else first.unsqueeze(0),
        second if second.ndim > 1 else second.unsqueeze(-1),
    )
    if min(a.ndim, b.ndim) > 2 and rounding.is_narrow(format := CALL.get().format, a):
        # torch expands a batch, and stores its gradient before it sums that.
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (
            x
            if x.shape[:-2] == batch
            else rounding.with_held_gradient(x.expand(batch + x.shape[-2:]), format)
            for x in (a, b)
        )
    product = a.matmul(b, blas=True)
    return product.squeeze([axis for axis, each in ((-2, first), (-1, second)) if each.ndim == 1])


def _added_product(start: Bounded, a: Bounded, b: Bounded, *, beta: float = 1, alpha: float = 1) -> Bounded:
    if (beta, alpha, a.ndim, b.ndim, start.shape) == (1, 1, 2, 2, b.shape[1:]):
        return convolution.linear(a, b.T, start)
    if alpha == 1:
        product = held(_matmul(a, b))
    else:  # backward, too, holds each product before it scales it
        product = held(held(_matmul(with_steps(a, 1), with_steps(b, 1))) * alpha)
    if beta not in (0, 1):  # and it scales the gradient before it sums over a broadcast
        start = held(with_steps(start.expand(product.shape), 1) * beta)
    return product + start if beta else product


def _added_outer(start: Bounded, a: Bounded, b: Bounded, *, beta: float = 1, alpha: float = 1) -> Bounded:
    """Unlike the other products, it rounds its factors to the dtype, and scales `a` first."""
    if alpha != 1:
        a, b = scaled(with_steps(a, 1), alpha), with_steps(b, 1)
    product = held(a.unsqueeze(1) * b)
    if beta not in (0, 1):
        start = scaled(with_steps(start.expand(product.shape), 1), beta)
    return product + start if beta else product


def _scaled_product(
    a: Bounded,
    b: Bounded,
    scale_a: Bounded,
    scale_b: Bounded,
    bias: Bounded | None = None,
    scale_result: Bounded | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Any:
    if scale_result is not None:  # whose meaning depends on the device
        return NotImplemented
    return scaled_mm(a, b, scale_a, scale_b, bias, use_fast_accum=use_fast_accum)


def _einsum(equation: str, operands: Sequence[Bounded], path: Any = None) -> Any:
    """One product of two tensors. torch takes the others apart."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms, letters = given.split(","), list(dict.fromkeys(result + given.replace(",", "")))
    is_plain = arrow and "." not in equation and all(len(set(each)) == len(each) for each in terms)
    if not is_plain or len(terms) != 2 or not set(terms[0]) ^ set(terms[1]) <= set(result):
        return NotImplemented

    def aligned(term: str, x: Bounded) -> Bounded:
        ordered = x.permute(*(term.index(letter) for letter in letters if letter in term))
        return ordered[tuple(slice(None) if letter in term else None for letter in letters)]

    summed = range(len(result), len(letters))
    a, b = map(aligned, terms, operands)
    if is_narrow() and a.count(summed) == b.count(summed) == 1:  # torch multiplies, and backward holds that
        return NotImplemented
    return dot(a, b, summed, blas=True).squeeze(summed)


def _convolution(x: Bounded, weight: Bounded, bias: Bounded | None, *options: Any) -> Bounded:
    stride, padding, dilation, transposed, output_padding, groups, *_ = options
    if transposed:
        return convolution.conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return convolution.conv(x, weight, bias, stride, padding, dilation, groups)


def _rms_norm(x: Bounded, shape: Shape, weight: Bounded | None = None, eps: float | None = None) -> Bounded:
    default = 2 * (FLOAT64 if CALL.get().dtype == "float64" else FLOAT32).unit
    return norms.rms_norm(x, shape, weight, default if eps is None else eps)


def _statistics(rows: Bounded, axes: tuple[int, ...], eps: float, shape: Shape) -> list[Bounded]:
    """The mean and rstd. The plain formulas give their gradients, which a norm's moments lack."""
    mean, moments = rows.mean(axes), about_mean(rows, axes, eps)
    rstd = (((rows - mean) ** 2).mean(axes) + moments.eps) ** -0.5
    return [
        either(plain, as_a_norm_does=own).reshape(shape)
        for plain, own in [(mean, moments.mean), (rstd, moments.rstd)]
    ]


def _native_layer_norm(x: Bounded, shape: Shape, weight: Any, bias: Any, eps: float) -> list[Bounded]:
    axes, kept = x.axes(range(-len(shape), 0)), x.shape[: -len(shape)] + (1,) * len(shape)
    return [norms.layer_norm(x, shape, weight, bias, eps), *_statistics(x, axes, eps, kept)]


def _native_group_norm(x: Bounded, weight: Any, bias: Any, *options: Any) -> list[Bounded]:
    samples, channels, positions, groups, eps = options
    rows = x.reshape(samples, groups, channels // groups * positions)
    return [norms.group_norm(x, groups, weight, bias, eps), *_statistics(rows, (2,), eps, (samples, groups))]


def _by_channel(norm: Callable[..., Any], x: Bounded, weight: Any, bias: Any, *rest: Any) -> Any:
    mean, variance, training, momentum, eps, *_ = rest
    found = norm(x, mean, variance, weight, bias, training, momentum, eps)
    if isinstance(found, Bounded):
        return found
    return Updating(found["output"], {3: found["running_mean"], 4: found["running_var"]} if training else {})


def _loss(loss: Callable[..., Bounded], x: Bounded, target: Any, weight: Any = None, *rest: Any) -> Any:
    if isinstance(target, Bounded) and weight is not None:  # only then do class weights have a gradient
        return NotImplemented
    reduction, ignored, *smoothing = rest + (1, -100)[len(rest) :]
    return loss(x, x.constant(target), weight, ignored, _REDUCTIONS[reduction], *smoothing)


def _reduced(each: Bounded, reduction: int) -> Bounded:
    each = with_steps(held(each), 1) if reduction else each
    return each.mean(keepdim=False) if reduction == 1 else each.sum(keepdim=False) if reduction else each


def _binary_cross_entropy_of_logits(
    x: Bounded, target: Bounded, weight: Any = None, positive: Any = None, reduction: int = 1
) -> Bounded:
    """torch's gradient is sigmoid(x) - target, which cancels."""

    def gain(target: Bounded) -> Bounded:
        return constant(1) if positive is None else held(1 + held(held(positive - 1) * target))

    def loss(x: Bounded, target: Bounded) -> Bounded:
        return held(held(1 - target) * x) - held(gain(target) * held(log_sigmoid(x)))

    def in_x(g: Bounded, x: Bounded, target: Bounded, _: Bounded) -> Bounded:
        wanted = target if positive is None else held(positive * target)
        return g * held(held(gain(target) * held(activations.sigmoid(x))) - wanted)

    def in_target(g: Bounded, x: Bounded, target: Bounded, _: Bounded) -> Bounded:
        if positive is None:
            return g * -x
        return g * held(held(log_sigmoid(-x)) - held(positive * held(log_sigmoid(x))))

    each = also_by(loss, in_x, in_target)(x, target)
    return _reduced(each if weight is None else with_steps(held(each), 1) * weight, reduction)


def _attention(query: Bounded, key: Bounded, value: Bounded, mask: Any = None, *rest: Any, **how: Any) -> Any:
    if (rest and rest[0]) or query.ndim < 2:  # dropout, which is then refused by name
        return NotImplemented
    mask = None if mask is None else query.constant(mask)
    return attention.scaled_dot_product_attention(query, key, value, mask, *rest, **how)


def _flash_attention(query: Bounded, key: Bounded, value: Bounded, *rest: Any, **how: Any) -> Any:
    found = _attention(query, key, value, how.pop("attn_mask", None), *rest, enable_gqa=True, **how)
    return found if found is NotImplemented else (found, None)


def _winners(x: Bounded, windows: Windows) -> Indices:
    channels = x.shape[: -len(windows.inputs)]

    def ranking(given: Array | None) -> Ranking:
        return Ranking(windows.gather(x.reshape(*channels, -1), -np.inf), FIRST, given, labels=windows.table)

    return CALL.get().decisions.rank(ranking, lambda each: each.reshape(channels + windows.outputs))


def _max_pool(rank: int, x: Bounded, *options: Any) -> tuple[Bounded, Indices]:
    windows = sliding(spatial_sizes(x.shape, rank), pooling.slides(rank, *options))
    return pooling.max_pool(x, *options, rank=rank), _winners(x, windows)


def _adaptive_max_pool(rank: int, x: Bounded, size: Shape) -> tuple[Bounded, Indices]:
    return pooling.adaptive_max_pool(x, size, rank=rank), _winners(
        x, pooling.adaptive_windows(x.shape, size, rank)
    )


def _back(forward: Callable[..., Any], g: Bounded, *inputs: Bounded) -> list[Bounded]:
    """A backward call is the gradient of its forward oracle."""
    cuts = [each.detach() for each in inputs]
    return gradients([(forward(*cuts), g)], cuts)


def _softmax_backward(g: Bounded, y: Bounded, dim: int, dtype: Any) -> Bounded:
    """Its own gradient in y is a chain of calls."""

    def in_y(upstream: Bounded, g: Bounded, y: Bounded, _: Bounded) -> Bounded:
        first, second = (held(held(held(y * a).sum(dim)) * b) for a, b in ((g, upstream), (upstream, g)))
        return held(held(upstream * g) - first) - second

    whole = partial(softmax.softmax_backward, dim=dim)
    return in_half_also_by(whole, lambda upstream, g, y, _: whole(upstream, y), in_y)(g, y)


def _convolution_backward(g: Bounded, x: Bounded, weight: Bounded, bias: Any, *options: Any) -> list[Bounded]:
    zeros = constant(0).expand(g.shape[1:2])
    return _back(lambda *tensors: _convolution(*tensors, *options), g, x, weight, zeros)


def _flash_attention_backward(g: Bounded, *tensors_and_options: Any, **how: Any) -> list[Bounded]:
    query, key, value, _, _, *rest = tensors_and_options
    return _back(lambda *tensors: _flash_attention(*tensors, *rest, **how)[0], g, query, key, value)


def _pool_backward(pool: Any, rank: int, g: Bounded, x: Bounded, *options: Any) -> Bounded:
    plain = [each for each in options if each is not None]
    adaptive = [] if plain else [g.shape[-rank:]]
    return _back(lambda cut: pool(cut, *plain, *adaptive, rank=rank), g, x)[0]


define(
    {
        "linear": convolution.linear,
        "matmul mm bmm mv dot vdot": _matmul,
        "addmm addmv baddbmm": _added_product,
        "addr": _added_outer,
        "einsum": _einsum,
        "_scaled_mm": _scaled_product,
        "convolution _convolution": _convolution,
        "_softmax": lambda x, dim, half_to_float: softmax.softmax(x, dim),
        "_safe_softmax": lambda x, dim, dtype=None: softmax.softmax(x, dim, masked_rows="zero"),
        "_log_softmax": lambda x, dim, half_to_float: softmax.log_softmax(x, dim),
        "layer_norm": lambda x, *rest: norms.layer_norm(x, *rest[:4]),
        "native_layer_norm": _native_layer_norm,
        "native_group_norm": _native_group_norm,
        "rms_norm": _rms_norm,
        "group_norm": lambda x, *rest: norms.group_norm(x, *rest[:4]),
        "batch_norm": partial(_by_channel, norms.batch_norm),
        "instance_norm": partial(_by_channel, norms.instance_norm),
        "cross_entropy_loss": lambda *given: _loss(
            partial(losses.cross_entropy, is_upcast=is_upcast()), *given
        ),
        "nll_loss_nd": partial(_loss, losses.nll_loss),
        "binary_cross_entropy_with_logits": _binary_cross_entropy_of_logits,
        "scaled_dot_product_attention": _attention,
        "_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
        **{f"avg_pool{n}d": partial(pooling.avg_pool, rank=n) for n in _RANKS},
        **{
            f"adaptive_avg_pool{n}d _adaptive_avg_pool{n}d": partial(pooling.adaptive_avg_pool, rank=n)
            for n in _RANKS
        },
    }
)
define(
    {
        **{f"max_pool{n}d": partial(pooling.max_pool, rank=n) for n in _RANKS},
        **{f"max_pool{n}d_with_indices": partial(_max_pool, n) for n in _RANKS},
        **{f"adaptive_max_pool{n}d": partial(_adaptive_max_pool, n) for n in _RANKS},
    },
    rounds=False,
)
define(
    {
        "_softmax_backward_data": _softmax_backward,
        "_log_softmax_backward_data": lambda g, y, dim, dtype: softmax.log_softmax_backward(g, y, dim),
        "convolution_backward": _convolution_backward,
        **{
            name.format(n): partial(_pool_backward, pool, n)
            for name, pool in [
                ("avg_pool{}d_backward", pooling.avg_pool),
                ("_adaptive_avg_pool{}d_backward", pooling.adaptive_avg_pool),
            ]
            for n in _RANKS[1:]
        },
    }
)
define({"_scaled_dot_product_flash_attention_for_cpu_backward": _flash_attention_backward}, unread=(4, 5))
define(
    {f"max_pool{n}d_with_indices_backward": partial(_pool_backward, pooling.max_pool, n) for n in _RANKS[1:]},
    unread=(7,),
)
