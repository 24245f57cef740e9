"""Pairs whose kernel comes from torch, transformers, fla or Liger. Each imports its own library."""

import importlib.util
import inspect
import math
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .parts import BF16, FP32, randn
from .registry import Sides, pair


@pair(has_backward=False)
def hf_mamba2() -> Sides:
    """transformers: Mamba2's one-token update, which works in place, in a loop against its chunked scan."""
    from transformers.models.mamba2 import modeling_mamba2 as m

    step, scan = inspect.unwrap(m.mamba2_selective_state_update), inspect.unwrap(m.mamba2_chunk_scan)

    @torch.no_grad()
    def reference(x: Tensor, dt: Tensor, A_log: Tensor, B: Tensor, C: Tensor) -> Tensor:
        state = x.new_zeros(x.shape[0], x.shape[2], x.shape[3], B.shape[-1])
        A, out = -A_log.exp()[:, None, None], []
        for t in range(x.shape[1]):
            dt_now = dt[:, t, :, None].expand_as(x[:, t])
            out.append(step(state, x[:, t], dt_now, A, B[:, t], C[:, t], dt_softplus=True))
        return torch.stack(out, 1)

    @torch.no_grad()
    def kernel(x: Tensor, dt: Tensor, A_log: Tensor, B: Tensor, C: Tensor) -> Any:
        return scan(x, dt, -A_log.exp(), B, C, chunk_size=8, dt_softplus=True)

    x, dt = randn(FP32, 2, 12, 4, 8), randn(FP32, 2, 12, 4) - 2
    B, C = randn(FP32, 2, 12, 1, 6), randn(FP32, 2, 12, 1, 6)
    return reference, kernel, (x, dt, torch.arange(1.0, 5).log(), B, C)


def experts(dtype: torch.dtype, implementation: str) -> Sides:
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    def build(name: str) -> torch.nn.Module:
        config = MixtralConfig(
            hidden_size=32, intermediate_size=48, num_local_experts=4, num_attention_heads=4
        )
        config._experts_implementation = name
        module: torch.nn.Module = MixtralExperts(config)
        return module.to(dtype)

    reference, kernel = build("eager"), build(implementation)
    for each in reference.parameters():
        torch.nn.init.normal_(each, std=0.15)
    kernel.load_state_dict(reference.state_dict())
    weights, index = torch.randn(10, 4).softmax(-1).topk(2)
    shares = (weights / weights.sum(-1, keepdim=True)).to(dtype)
    return reference, kernel, (randn(dtype, 10, 32), index, shares)


@pair()
def hf_experts_grouped() -> Sides:
    """transformers: Mixtral's loop over experts against grouped_mm."""
    return experts(BF16, "grouped_mm")


def fla_naive(name: str) -> ModuleType:
    """fla's naive.py by itself: the package's own import wants a GPU driver."""
    package = importlib.util.find_spec("fla")
    if package is None or package.submodule_search_locations is None:
        raise ModuleNotFoundError("No module named 'fla'", name="fla")
    root = Path(package.submodule_search_locations[0])
    spec = importlib.util.spec_from_file_location(f"fla_{name}_naive", root / "ops" / name / "naive.py")
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pair()
def fla_simple_gla() -> Sides:
    """fla: naive_recurrent_simple_gla against naive_chunk_simple_gla."""
    m = fla_naive("simple_gla")

    def reference(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Any:
        return m.naive_recurrent_simple_gla(q, k, v, g)[0]

    def kernel(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Any:
        return m.naive_chunk_simple_gla(q, k, v, g, chunk_size=8)[0]

    q, k, v = (randn(FP32, 2, 12, 3, 8) for _ in range(3))
    return reference, kernel, (q, k, v, F.logsigmoid(randn(FP32, 2, 12, 3)))


@pair(fault="backward is a segfault if x is channels-last and needs no gradient")
def decomp_group_norm() -> Sides:
    """torch: the decomposition of native_group_norm against the native kernel."""
    from torch._decomp import decomposition_table

    decomposed = decomposition_table[torch.ops.aten.native_group_norm.default]

    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return decomposed(x, weight, bias, x.shape[0], x.shape[1], x.shape[2] * x.shape[3], 4, 1e-5)[0]

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.group_norm(x, 4, weight, bias, 1e-5)

    return reference, kernel, (randn(FP32, 2, 8, 5, 6), randn(FP32, 8), randn(FP32, 8))


@pair()
def compile_add_norm() -> Sides:
    """A residual add, an RMS norm and a SiLU gate against torch.compile of the same."""

    def reference(x: Tensor, residual: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        h = (x + residual).float()
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return weight * h.to(x.dtype) * F.silu(gate)

    example = (*[randn(BF16, 8, 64) for _ in range(3)], randn(BF16, 64))
    return reference, torch.compile(reference, dynamic=True), example


@pair(fault="it adds up the weight gradient in bfloat16, one pair of sequences at a time")
def liger_dpo() -> Sides:
    """DPO as TRL spells it against Liger's chunked fused linear DPO. The frozen model takes no gradient."""
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss

    fused = LigerFusedLinearDPOLoss(beta=0.1, compiled=False)

    def reference(x: Tensor, weight: Tensor, target: Tensor, ref_x: Tensor, ref_weight: Tensor) -> Tensor:
        def logps(x: Tensor, weight: Tensor) -> Tensor:
            return (
                F.linear(x, weight).float().log_softmax(-1).gather(-1, target[..., None]).squeeze(-1).sum(-1)
            )

        with torch.no_grad():
            frozen = logps(ref_x, ref_weight)
        chosen, rejected = (logps(x, weight) - frozen).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    def kernel(x: Tensor, weight: Tensor, target: Tensor, ref_x: Tensor, ref_weight: Tensor) -> Any:
        return fused(weight, x, target, None, ref_x, ref_weight)[0]

    x, ref_x = randn(BF16, 4, 6, 16), randn(BF16, 4, 6, 16)
    weight, ref_weight = randn(BF16, 40, 16, scale=0.25), randn(BF16, 40, 16, scale=0.25)
    return reference, kernel, (x, weight, torch.randint(40, (4, 6)), ref_x, ref_weight)


@pair(fault="the loss is wrong where a probability underflows")
def liger_jsd() -> Sides:
    """The Jensen-Shannon loss spelt out against Liger's chunked fused linear JSD."""
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    fused = LigerFusedLinearJSDLoss(
        weight_hard_loss=0.0, weight_soft_loss=1.0, compiled=False, chunk_size=1024
    )

    def reference(x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor) -> Tensor:
        log_q = F.linear(x, weight).log_softmax(-1)
        log_p = F.linear(teacher_x, teacher_weight).detach().log_softmax(-1)
        log_m = torch.logsumexp(torch.stack([log_q, log_p]) + math.log(0.5), 0)
        to_q, to_p = (
            F.kl_div(log_m, each, reduction="batchmean", log_target=True) for each in (log_q, log_p)
        )
        return 0.5 * to_q + 0.5 * to_p

    def kernel(x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor) -> Any:
        return fused(x, weight, teacher_x, teacher_weight, torch.zeros(len(x), dtype=torch.long))

    student = randn(FP32, 12, 16), randn(FP32, 40, 16, scale=0.25)
    return reference, kernel, (*student, randn(FP32, 12, 24), randn(FP32, 40, 24, scale=0.2))


@pair(has_backward=False)
def fused_adamw() -> Sides:
    """The AdamW paper's step against torch._fused_adamw_."""
    lr, b1, b2, eps, decay, step = 1e-3, 0.9, 0.999, 1e-8, 0.01, 10

    @torch.no_grad()
    def reference(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g * g
        m_hat, v_hat = m / (1 - b1**step), v / (1 - b2**step)
        return p - lr * (m_hat / (v_hat.sqrt() + eps) + decay * p), m, v

    @torch.no_grad()
    def kernel(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        p, g, m, v = (each.clone(memory_format=torch.contiguous_format) for each in (p, g, m, v))
        torch._fused_adamw_(
            [p], [g], [m], [v], [], [torch.tensor(float(step))],
            lr=lr, beta1=b1, beta2=b2, weight_decay=decay, eps=eps, amsgrad=False, maximize=False,
        )  # fmt: skip
        return p, m, v

    p, g, m = randn(FP32, 8, 40, scale=0.02), randn(FP32, 8, 40, scale=0.01), randn(FP32, 8, 40, scale=0.003)
    return reference, kernel, (p, g, m, randn(FP32, 8, 40, scale=0.001).square())
