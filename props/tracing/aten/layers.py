"""Matrix products, and the calls that have a built-in oracle, which admits their usual algorithms."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ulpcheck.oracles import activations, attention, convolution, losses, norms, pooling, softmax
from ulpcheck.oracles.bounded import Bounded, dot
from ulpcheck.oracles.formats import FLOAT32, FLOAT64, Shape
from ulpcheck.oracles.functions import either
from ulpcheck.oracles.moments import about_mean
from ulpcheck.oracles.parts.windows import adaptive_windows, slides
from ulpcheck.oracles.scaled_products import scaled_mm
from ulpcheck.props.tracing import rounding
from ulpcheck.props.tracing.aten.elementwise import log_sigmoid, scaled
from ulpcheck.props.tracing.aten.steps import (
    also_by,
    backward_of,
    held,
    in_half_also_by,
    is_narrow,
    is_upcast,
    number,
    with_steps,
)
from ulpcheck.props.tracing.ranking import Indices
from ulpcheck.props.tracing.table import CALL, define

_REDUCTIONS = ("none", "mean", "sum")


def _matmul(first: Bounded, second: Bounded) -> Bounded:
    a = first if first.ndim > 1 else first.unsqueeze(0)
    b = second if second.ndim > 1 else second.unsqueeze(-1)
    if min(a.ndim, b.ndim) > 2 and is_narrow():
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = _in_batch(a, batch), _in_batch(b, batch)
    product = a.matmul(b, blas=True)
    return product.squeeze([axis for axis, each in ((-2, first), (-1, second)) if each.ndim == 1])


def _in_batch(x: Bounded, batch: Shape) -> Bounded:
    """torch expands a batch, and stores its gradient before it sums that."""
    spread = x.expand(batch + x.shape[-2:])
    return x if spread is x else rounding.with_held_gradient(spread, CALL.get().format)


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


def _scaled_product(*arguments: Any) -> Any:
    *operands, scale_result, _, use_fast_accum = arguments
    if scale_result is not None:  # whose meaning depends on the device
        return NotImplemented
    return scaled_mm(*operands, use_fast_accum=use_fast_accum)


def _einsum(equation: str, operands: Sequence[Bounded], path: Any = None) -> Any:
    """One product of two tensors, even an outer one, so that it may go to a tensor core."""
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


def _rms_norm(x: Bounded, shape: Shape, weight: Bounded | None, eps: float | None) -> Bounded:
    default = 2 * (FLOAT64 if CALL.get().dtype == "float64" else FLOAT32).unit
    return norms.rms_norm(x, shape, weight, default if eps is None else eps)


def _statistics(rows: Bounded, axes: tuple[int, ...], eps: float) -> list[Bounded]:
    """The mean and rstd. The plain formulas give their gradients, which a norm's moments lack."""
    mean, moments = rows.mean(axes), about_mean(rows, axes, eps)
    rstd = (((rows - mean) ** 2).mean(axes) + moments.eps) ** -0.5
    return [either(mean, as_a_norm_does=moments.mean), either(rstd, as_a_norm_does=moments.rstd)]


def _native_layer_norm(x: Bounded, shape: Shape, weight: Any, bias: Any, eps: float) -> list[Bounded]:
    axes = x.axes(range(-len(shape), 0))
    return [norms.layer_norm(x, shape, weight, bias, eps), *_statistics(x, axes, eps)]


def _native_group_norm(x: Bounded, weight: Any, bias: Any, *options: Any) -> list[Bounded]:
    samples, channels, positions, groups, eps = options
    rows = x.reshape(samples, groups, channels // groups * positions)
    return [norms.group_norm(x, groups, weight, bias, eps), *_statistics(rows, (2,), eps)]


def _by_channel(norm: Callable[..., Any], x: Bounded, weight: Any, bias: Any, *rest: Any) -> Any:
    mean, variance, training, momentum, eps, *_ = rest
    found = norm(x, mean, variance, weight, bias, training, momentum, eps)
    if isinstance(found, Bounded):
        return found
    if training:
        CALL.get().update(3, found["running_mean"])
        CALL.get().update(4, found["running_var"])
    return found["output"]


def _loss(loss: Callable[..., Bounded], x: Bounded, target: Any, weight: Any, *rest: Any) -> Any:
    if isinstance(target, Bounded) and weight is not None:  # only then do class weights have a gradient
        return NotImplemented
    reduction, ignored, *smoothing = rest
    return loss(x, x.constant(target), weight, ignored, _REDUCTIONS[reduction], *smoothing)


def _cross_entropy(*arguments: Any) -> Any:
    return _loss(partial(losses.cross_entropy, is_upcast=is_upcast()), *arguments)


def _binary_cross_entropy(x: Bounded, target: Bounded, weight: Any, positive: Any, reduction: int) -> Bounded:
    """Of logits. torch's gradient is sigmoid(x) - target, which cancels."""

    def gain(target: Bounded) -> Bounded:
        return number(1) if positive is None else held(1 + held(held(positive - 1) * target))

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
    each = each if weight is None else with_steps(held(each), 1) * weight
    each = with_steps(held(each), 1) if reduction else each
    return each.mean() if reduction == 1 else each.sum() if reduction else each


def _attention(query: Bounded, key: Bounded, value: Bounded, mask: Any, *rest: Any, **how: Any) -> Bounded:
    mask = None if mask is None else query.constant(mask)
    return attention.scaled_dot_product_attention(query, key, value, mask, *rest, **how)


def _flash_attention(query: Bounded, key: Bounded, value: Bounded, *rest: Any, **how: Any) -> Any:
    return _attention(query, key, value, how.pop("attn_mask", None), *rest, enable_gqa=True, **how), None


def _with_indices(pool: Any, x: Bounded, *options: Any, rank: int) -> tuple[Bounded, Indices]:
    if pool is pooling.max_pool:
        windows = pooling.sliding_windows(x.shape, slides(rank, *options))
    else:
        windows = adaptive_windows(x.shape, options[0], rank)
    taps = windows.gather(x.reshape(*x.shape[:-rank], math.prod(windows.inputs)), -np.inf)
    return pool(x, *options, rank=rank), CALL.get().tensors.decisions.rank(taps, labels=windows.table)


def _softmax_backward(g: Bounded, y: Bounded, dim: int, dtype: Any) -> Bounded:
    """Its own gradient in y is a chain of calls."""

    def in_y(upstream: Bounded, g: Bounded, y: Bounded, _: Bounded) -> Bounded:
        first, second = (held(held(held(y * a).sum(dim)) * b) for a, b in ((g, upstream), (upstream, g)))
        return held(held(upstream * g) - first) - second

    whole = partial(softmax.softmax_backward, dim=dim)
    return in_half_also_by(whole, lambda upstream, g, y, _: whole(upstream, y), in_y)(g, y)


def _convolution_backward(g: Bounded, x: Bounded, weight: Bounded, bias: Any, *options: Any) -> list[Bounded]:
    zeros = number(0).expand(g.shape[1:2])
    return backward_of(lambda *tensors: _convolution(*tensors, *options), g, x, weight, zeros)


def _flash_attention_backward(g: Bounded, *tensors_and_options: Any, **how: Any) -> list[Bounded]:
    query, key, value, _, _, *rest = tensors_and_options
    return backward_of(lambda *tensors: _flash_attention(*tensors, *rest, **how)[0], g, query, key, value)


def _pool_backward(pool: Any, g: Bounded, x: Bounded, *options: Any, rank: int) -> Bounded:
    plain = [each for each in options if each is not None]
    adaptive = [] if plain else [g.shape[-rank:]]
    return backward_of(lambda cut: pool(cut, *plain, *adaptive, rank=rank), g, x)[0]


def _pool(names: str, rule: Callable[..., Any], **traits: Any) -> None:
    """Defines it for each rank."""
    define({names.format(rank): partial(rule, rank=rank) for rank in (1, 2, 3)}, **traits)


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
        "cross_entropy_loss": _cross_entropy,
        "nll_loss_nd": partial(_loss, losses.nll_loss),
        "binary_cross_entropy_with_logits": _binary_cross_entropy,
        "scaled_dot_product_attention": _attention,
        "_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
        "_softmax_backward_data": _softmax_backward,
        "_log_softmax_backward_data": lambda g, y, dim, dtype: softmax.log_softmax_backward(g, y, dim),
        "convolution_backward": _convolution_backward,
    }
)
define({"batch_norm": partial(_by_channel, norms.batch_norm)}, updated=(3, 4))
define({"instance_norm": partial(_by_channel, norms.instance_norm)}, updated=(3, 4))
define({"_scaled_dot_product_flash_attention_for_cpu_backward": _flash_attention_backward}, unread=(4, 5))
_pool("avg_pool{}d", pooling.avg_pool)
_pool("adaptive_avg_pool{0}d _adaptive_avg_pool{0}d", pooling.adaptive_avg_pool)
_pool("max_pool{}d", pooling.max_pool, rounds=False)
_pool("max_pool{}d_with_indices", partial(_with_indices, pooling.max_pool), rounds=False)
_pool("adaptive_max_pool{}d", partial(_with_indices, pooling.adaptive_max_pool), rounds=False)
_pool("avg_pool{}d_backward", partial(_pool_backward, pooling.avg_pool))
_pool("_adaptive_avg_pool{}d_backward", partial(_pool_backward, pooling.adaptive_avg_pool))
_pool("max_pool{}d_with_indices_backward", partial(_pool_backward, pooling.max_pool), unread=(7,))
