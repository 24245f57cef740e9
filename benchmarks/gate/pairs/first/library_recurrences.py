"""Recurrences whose two sides both come from transformers or fla. Gates arrive as the layer's logits."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.libraries import fla_naive
from benchmarks.gate.pairs.parts import BF16, FP32, randn
from benchmarks.gate.pairs.registry import Sides, pair

CHUNK = 8


def unit(x: Tensor) -> Tensor:
    """The delta rule is stable only with keys of length at most one."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + 1e-6)).to(x.dtype)


def bounded_log_gate(logits: Tensor) -> Tensor:
    """fla's lower-bounded gate, with which no exponential inside a chunk overflows."""
    return -5 * logits.float().sigmoid()


def padded(x: Tensor, axis: int, chunk: int) -> Tensor:
    """Zeros up to a whole number of chunks, as a masked load gives."""
    return F.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, -x.shape[axis] % chunk))


@pair()
def hf_gated_delta_rule() -> Sides:
    """transformers: Qwen3-Next's recurrent gated delta rule against its chunked one."""
    from transformers.models.qwen3_next import modeling_qwen3_next as m

    loop = inspect.unwrap(m.torch_recurrent_gated_delta_rule)
    chunked = inspect.unwrap(m.torch_chunk_gated_delta_rule)

    def reference(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Any:
        return loop(q, k, v, -F.softplus(a.float()), b.sigmoid(), use_qk_l2norm_in_kernel=True)[0]

    def kernel(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Any:
        return chunked(q, k, v, -F.softplus(a.float()), b.sigmoid(), CHUNK, use_qk_l2norm_in_kernel=True)[0]

    gates = randn(BF16, 2, 12, 3) - 2, randn(BF16, 2, 12, 3)
    return reference, kernel, (*[randn(BF16, 2, 12, 3, 16) for _ in range(3)], *gates)


@pair()
def fla_delta_rule() -> Sides:
    """fla: delta_rule_recurrence against delta_rule_chunkwise, with the final state as a second result."""
    m = fla_naive("delta_rule")

    def reference(q: Tensor, k: Tensor, v: Tensor, b: Tensor) -> Any:
        return m.delta_rule_recurrence(q, unit(k), v, b.sigmoid())

    def kernel(q: Tensor, k: Tensor, v: Tensor, b: Tensor) -> Any:
        inputs = (padded(each, 2, CHUNK) for each in (q, unit(k), v, b.sigmoid()))
        out, state = m.delta_rule_chunkwise(*inputs, chunk_size=CHUNK)
        return out[:, :, : q.shape[2]], state

    return reference, kernel, (*[randn(FP32, 2, 3, 12, 8) for _ in range(3)], randn(FP32, 2, 3, 12))


@pair()
def fla_kda() -> Sides:
    """fla: naive_recurrent_kda against naive_chunk_kda, with a gate for each channel."""
    m = fla_naive("kda")

    def reference(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Any:
        return m.naive_recurrent_kda(unit(q), unit(k), v, bounded_log_gate(a), b.sigmoid())[0]

    def kernel(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Any:
        inputs = (padded(each, 1, CHUNK) for each in (unit(q), unit(k), v, bounded_log_gate(a), b.sigmoid()))
        return m.naive_chunk_kda(*inputs, chunk_size=CHUNK)[0][:, : q.shape[1]]

    gates = randn(BF16, 2, 12, 3, 8) - 3, randn(BF16, 2, 12, 3)
    return reference, kernel, (*[randn(BF16, 2, 12, 3, 8) for _ in range(3)], *gates)


@pair()
def fla_comba() -> Sides:
    """fla: naive_recurrent_comba against naive_chunk_comba, from a given state."""
    m = fla_naive("comba")

    def run(form: Any, inputs: tuple[Tensor, ...], **options: int) -> Any:
        q, k, v, a, b, state = inputs
        k, g = unit(k), bounded_log_gate(a)
        feedback = 0.5 * k * g.exp()[..., None]
        return form(unit(q), k, v, feedback, g=g, beta=b.sigmoid(), initial_state=state, **options)[0]

    def reference(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor) -> Any:
        return run(m.naive_recurrent_comba, (q, k, v, a, b, state))

    def kernel(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor) -> Any:
        return run(m.naive_chunk_comba, (q, k, v, a, b, state), chunk_size=CHUNK)

    others = randn(FP32, 2, 12, 3) - 3, randn(FP32, 2, 12, 3), randn(FP32, 2, 3, 8, 8, scale=0.5)
    return reference, kernel, (*[randn(FP32, 2, 12, 3, 8) for _ in range(3)], *others)


@pair()
def fla_linear_attention() -> Sides:
    """fla: naive_recurrent_linear_attn against naive_chunk_linear_attn, whose chunk is always 64."""
    m = fla_naive("linear_attn")

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return m.naive_recurrent_linear_attn(q, k, v)[0]

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return m.naive_chunk_linear_attn(*(padded(each, 1, 64) for each in (q, k, v)))[:, : q.shape[1]]

    return reference, kernel, tuple(randn(BF16, 2, 12, 3, 16) for _ in range(3))


@pair()
def fla_parallel_retention() -> Sides:
    """fla: naive_recurrent_gla with RetNet's fixed decays against naive_retention's parallel form."""
    loop, parallel = fla_naive("gla").naive_recurrent_gla, fla_naive("retention").naive_retention

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Any:
        rates = (1 - torch.exp2(-5.0 - torch.arange(q.shape[1]))).log()
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return loop(q, k, v, rates[:, None].expand(k.shape))[0].transpose(1, 2)

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return parallel(q, k, v)

    return reference, kernel, tuple(randn(FP32, 2, 3, 12, 16) for _ in range(3))
