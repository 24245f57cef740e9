"""The ATen calls that a CPU lacks, or takes in fewer forms, in plain torch and with CUDA's conventions."""

import math
from functools import partial

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def _wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _softmax(function, x, dim, half_to_float):
    y = function(_wide(x), dim, False)
    return y if half_to_float else y.to(x.dtype)


def _softmax_backward(function, dy, y, dim, input_dtype):
    return function(_wide(dy), _wide(y), dim, _wide(y).dtype).to(input_dtype)


def _product(a, b, out_dtype):
    return (_wide(a) @ _wide(b)).to(out_dtype)


def _addmm(bias, a, b, out_dtype, *, beta=1, alpha=1):
    return torch.addmm(_wide(bias), _wide(a), _wide(b), beta=beta, alpha=alpha).to(out_dtype)


def _rms_norm(x, shape, weight, eps):
    wide = _wide(x)
    squares = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    rstd = (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * rstd if weight is None else wide * rstd * weight).to(x.dtype), rstd


def _rms_norm_backward(dy, x, shape, rstd, weight, wanted):
    normal, scaled = x * rstd, _wide(dy) if weight is None else _wide(dy) * weight
    along = (scaled * normal).mean(list(range(-len(shape), 0)), keepdim=True)
    dx = ((scaled - normal * along) * rstd).to(x.dtype) if wanted[0] else None
    return dx, (dy * normal).sum_to_size(shape).to(weight.dtype) if wanted[1] else None


def _cudnn_batch_norm(*arguments):
    return *aten.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)


def _batch_norm_backward(x, dy, weight, running_mean, running_var, mean, rstd, eps, reserve=None):
    statistics = running_mean, running_var, mean, rstd
    return aten.native_batch_norm_backward(dy, x, weight, *statistics, True, eps, [True] * 3)


# Attention. Each backend returns a seed, from which its backward makes the same dropout mask.


def _scores(q, k, bias, diagonal, scale):
    """`diagonal` is that of the causal mask, as in `tril`, or None."""
    scores = _wide(q) @ _wide(k).mT * _scale(q, scale)
    scores = scores if bias is None else scores + bias
    if diagonal is None:
        return scores
    return scores.masked_fill(torch.ones(scores.shape[-2:]).tril(diagonal) == 0, -math.inf)


def _scale(q, scale):
    return q.shape[-1] ** -0.5 if scale is None else scale


def _dropout_factors(scores, p, seed):
    generator = torch.Generator().manual_seed(int(seed.flatten()[0]))
    return (torch.rand(scores.shape, generator=generator) >= p) / (1 - p)


def _attention(q, k, v, bias, p, diagonal, scale):
    scores = _scores(q, k, bias, diagonal, scale)
    seed = torch.randint(2**31, ()) if p else torch.tensor(0)
    weights = scores.softmax(-1).nan_to_num() * _dropout_factors(scores, p, seed)
    return (weights @ _wide(v)).to(q.dtype), scores.logsumexp(-1), seed


def _attention_backward(dy, q, k, v, bias, logsumexp, p, seed, diagonal, scale):
    scores = _scores(q, k, bias, diagonal, scale)
    weights, factors = (scores - logsumexp[..., None]).exp().nan_to_num(), _dropout_factors(scores, p, seed)
    dweights = _wide(dy) @ _wide(v).mT * factors
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdim=True))
    dq, dk = dscores @ _wide(k) * _scale(q, scale), dscores.mT @ _wide(q) * _scale(q, scale)
    return tuple(each.to(q.dtype) for each in (dq, dk, (weights * factors).mT @ _wide(dy), dscores))


def _bottom_right(q, k, is_causal):
    return k.shape[-2] - q.shape[-2] if is_causal else None


def _top_left(is_causal):
    return 0 if is_causal else None


def _flash(q, k, v, p=0.0, is_causal=False, debug=False, *, scale=None):
    y, logsumexp, seed = _attention(q, k, v, None, p, _bottom_right(q, k, is_causal), scale)
    return y, logsumexp, None, None, q.shape[2], k.shape[2], seed, seed.clone(), q.new_empty(0)


def _flash_backward(dy, q, k, v, y, logsumexp, _q, _k, rows, keys, p, is_causal, seed, offset, *, scale=None):
    diagonal = _bottom_right(q, k, is_causal)
    return _attention_backward(dy, q, k, v, None, logsumexp, p, seed, diagonal, scale)[:3]


def _efficient(q, k, v, bias, has_logsumexp, p=0.0, is_causal=False, *, scale=None):
    y, logsumexp, seed = _attention(q, k, v, bias, p, _top_left(is_causal), scale)
    return y, F.pad(logsumexp, (0, -q.shape[2] % 32), value=math.inf), seed, seed.clone()


def _efficient_backward(
    dy, q, k, v, bias, y, padded, seed, offset, p, wanted, is_causal=False, *, scale=None
):
    logsumexp = padded[..., : q.shape[2]]
    *found, dbias = _attention_backward(dy, q, k, v, bias, logsumexp, p, seed, _top_left(is_causal), scale)
    return *found, dbias if wanted[3] else None


def _cudnn(q, k, v, bias, has_logsumexp, p=0.0, is_causal=False, debug=False, *, scale=None):
    y, logsumexp, seed = _attention(q, k, v, bias, p, _top_left(is_causal), scale)
    return y, logsumexp.unsqueeze(-1).clone(), None, None, q.shape[2], k.shape[2], seed, seed.clone(), None


def _cudnn_backward(dy, q, k, v, y, logsumexp, seed, offset, bias, *sizes_and_options, scale=None):
    p, is_causal = sizes_and_options[-2:]
    return _attention_backward(dy, q, k, v, bias, logsumexp[..., 0], p, seed, _top_left(is_causal), scale)[:3]


KERNELS = {
    "_softmax": partial(_softmax, aten._softmax),
    "_log_softmax": partial(_softmax, aten._log_softmax),
    "_softmax_backward_data": partial(_softmax_backward, aten._softmax_backward_data),
    "_log_softmax_backward_data": partial(_softmax_backward, aten._log_softmax_backward_data),
    "mm.dtype": _product,
    "bmm.dtype": _product,
    "addmm.dtype": _addmm,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "cudnn_batch_norm": _cudnn_batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "miopen_batch_norm": aten.native_batch_norm,
    "miopen_batch_norm_backward": _batch_norm_backward,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "record_stream": lambda tensor, stream: None,
}
