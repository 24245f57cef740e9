"""Recurrences with both sides from libraries. Gates and keys are made as the layers make them."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.libraries import fla_naive
from benchmarks.gate.pairs.parts import BF16, FP32, randn
from benchmarks.gate.pairs.registry import Sides, pair


def unit(x: Tensor) -> Tensor:
    return F.normalize(x.float(), dim=-1, eps=1e-6).to(x.dtype)


def padded(chunk: int, *tensors: Tensor) -> list[Tensor]:
    """Zeros after the last step, which no earlier result sees, for forms that want whole chunks."""
    return [F.pad(x, (0, 0) * (x.ndim - 3) + (0, -x.shape[2] % chunk)).contiguous() for x in tensors]


@pair()
def fla_diagonal_plus_low_rank() -> Sides:
    """fla: dplr_recurrence against dplr_chunkwise, with RWKV-7's decay and in-context rate."""
    m = fla_naive("generalized_delta_rule/dplr")

    def inputs(q: Tensor, k: Tensor, v: Tensor, rate: Tensor, w: Tensor) -> tuple[Tensor, ...]:
        return q, k, v, -unit(k), unit(k) * rate.sigmoid(), -math.exp(-0.5) * w.sigmoid()

    def reference(q: Tensor, k: Tensor, v: Tensor, rate: Tensor, w: Tensor) -> Any:
        return m.dplr_recurrence(*inputs(q, k, v, rate, w))[0]

    def kernel(q: Tensor, k: Tensor, v: Tensor, rate: Tensor, w: Tensor) -> Any:
        return m.dplr_chunkwise(*padded(4, *inputs(q, k, v, rate, w)), chunk_size=4)[0][:, :, : q.shape[2]]

    return reference, kernel, tuple(randn(FP32, 2, 2, 12, 8) for _ in range(5))


@pair(has_backward=False)
def fla_identity_plus_low_rank() -> Sides:
    """fla: iplr_recurrence against iplr_chunkwise, which works in place, with the final state too."""
    m = fla_naive("generalized_delta_rule/iplr")

    @torch.no_grad()
    def reference(q: Tensor, k: Tensor, v: Tensor, a: Tensor, state: Tensor) -> Any:
        return m.iplr_recurrence(q, k, v, -unit(a), unit(a), state)

    @torch.no_grad()
    def kernel(q: Tensor, k: Tensor, v: Tensor, a: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        out, last = m.iplr_chunkwise(*padded(8, q, k, v, -unit(a), unit(a)), state, chunk_size=8)
        return out[:, :, : q.shape[2]], last

    return reference, kernel, (*[randn(FP32, 2, 3, 12, 8) for _ in range(4)], randn(FP32, 2, 3, 8, 8))


@pair()
def fla_momentum_delta_rule() -> Sides:
    """fla: the recurrent delta rule with momentum against its chunked form."""
    m = fla_naive("momentum_delta_rule")

    def inputs(q: Tensor, k: Tensor, v: Tensor, a: Tensor, mu: Tensor, b: Tensor) -> dict[str, Tensor]:
        k, log_alpha, log_mu = unit(k), F.logsigmoid(a) / 16, F.logsigmoid(mu) / 16 - 1
        gates = {"log_alpha": log_alpha, "log_mu": log_mu, "beta": b.sigmoid(), "eta": torch.ones_like(b)}
        return {"q": q, "k": k, "v": v, "p": k * log_alpha.exp()[..., None], **gates}

    def reference(q: Tensor, k: Tensor, v: Tensor, a: Tensor, mu: Tensor, b: Tensor) -> Any:
        return m.recurrent_momentum_delta_rule_ref(**inputs(q, k, v, a, mu, b))[0]

    def kernel(q: Tensor, k: Tensor, v: Tensor, a: Tensor, mu: Tensor, b: Tensor) -> Any:
        return m.chunk_momentum_delta_rule_ref(**inputs(q, k, v, a, mu, b), chunk_size=8)[0]

    gates = [randn(FP32, 2, 12, 2) for _ in range(3)]
    return reference, kernel, (*[randn(FP32, 2, 12, 2, 8) for _ in range(3)], *gates)


@pair()
def fla_triadic_delta_rule() -> Sides:
    """fla: naive_recurrent_triadic_gdn against naive_chunk_triadic_gdn and its triangular solve."""
    m = fla_naive("triadic_gdn")

    def side(form: Callable[..., Any], **options: int) -> Callable[..., Any]:
        def run(q: Tensor, k: Tensor, v: Tensor, k2: Tensor, q2: Tensor, g: Tensor, beta: Tensor) -> Any:
            decay = F.logsigmoid(g.float()) / 16
            return form(q, unit(k), v, unit(k2), q2, decay, beta.sigmoid(), **options)[0]

        return run

    first, second = ([randn(BF16, 2, 12, 2, width) for _ in range(3)] for width in (8, 3))
    example = (*first, *second, randn(BF16, 2, 12, 2))
    return side(m.naive_recurrent_triadic_gdn), side(m.naive_chunk_triadic_gdn, chunk_size=8), example


@pair()
def hf_mlstm() -> Sides:
    """transformers: xLSTM's recurrent matrix memory against its chunkwise form, with soft-capped gates."""
    from transformers.models.xlstm import modeling_xlstm as m

    def reference(q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor) -> Any:
        return m.mlstm_recurrent_sequence_native(q, k, v, m.soft_cap(i, 15.0), m.soft_cap(f, 15.0))

    def kernel(q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor) -> Any:
        whole = padded(4, q, k, v, m.soft_cap(i, 15.0), m.soft_cap(f, 15.0))
        return m.mlstm_chunkwise_native_autograd(*whole, chunk_size=4)[:, :, : q.shape[2]]

    gates = randn(FP32, 2, 2, 12) - 2, randn(FP32, 2, 2, 12) + 3
    return reference, kernel, (*[randn(FP32, 2, 2, 12, 8) for _ in range(3)], *gates)
