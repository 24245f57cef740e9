"""Correct kernels for the user formulas."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parts import Pullback, hand_written, through
from . import problems
from .formulas import QUINTIC
from .registry import correct
from .steps import (
    in_sequence,
    normalise,
    one_hot,
    partial_products,
    picked,
    product,
    reduced,
    rms_normalise,
    running_logsumexp,
    tiles,
)


@correct(problems.DENSE_GELU)
def dense_gelu_epilogue(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The pre-activation is stored, and backward forms the slope from it."""

    def rule(z: Tensor) -> tuple[Tensor, Pullback]:
        cdf = 0.5 * (1 + (z * math.sqrt(0.5)).erf())
        return z * cdf, lambda g: [g * (cdf + z * (-0.5 * z * z).exp() / math.sqrt(2 * math.pi))]

    z = product(x, weight, lambda a, b: in_sequence(partial_products(a, b, 128))) + bias.float()
    return hand_written(rule, through(z, x.dtype)).to(x.dtype)


@correct(problems.GATED)
def gated_tiles_recomputed(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Tiles of 64 inner units add to the output. Backward keeps only the inputs."""

    def rule(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> tuple[Tensor, Pullback]:
        def pullback(g: Tensor) -> list[Tensor]:
            a, b, hidden = x @ gate.T, x @ up.T, g @ down
            s = a.sigmoid()
            da, db = hidden * b * (s * (1 + a * (1 - s))), hidden * (a * s)
            return [da @ gate + db @ up, da.T @ x, db.T @ x, g.T @ (a * s * b)]

        terms = ((F.silu(x @ gate[t].T) * (x @ up[t].T)) @ down[:, t].T for t in tiles(len(gate), 64))
        return in_sequence(terms), pullback

    return hand_written(rule, x.float(), gate.float(), up.float(), down.float()).to(x.dtype)


@correct(problems.GATED, contract="loose")
def gated_step_by_step(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Eager code: every call rounds to bfloat16."""
    hidden = F.silu(product(x, gate).to(x.dtype)) * product(x, up).to(x.dtype)
    return product(hidden, down).to(x.dtype)


@correct(problems.RESIDUAL)
def residual_norm_fused(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> dict[str, Tensor]:
    """The norm reads the sum from registers, before it is rounded."""
    total = x.float() + residual.float()
    return {"output": (rms_normalise(total, eps) * weight.float()).to(x.dtype), "total": total.to(x.dtype)}


@correct(problems.POST_NORM)
def post_norm_split_k(x: Tensor, weight: Tensor, residual: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    total = product(x, weight, lambda a, b: in_sequence(partial_products(a, b, 768))) + residual.float()
    return (normalise(total, 1e-5) * gain.float() + shift.float()).to(x.dtype)


@correct(problems.PRE_NORM)
def pre_norm_in_prologue(x: Tensor, gain: Tensor, weight: Tensor) -> Tensor:
    """The normalised row is rounded, as an operand of the tensor cores."""
    return product((rms_normalise(x.float(), 1e-6) * gain.float()).to(x.dtype), weight).to(x.dtype)


@correct(problems.HEAD)
def head_tiles_of_classes(x: Tensor, weight: Tensor, target: Tensor, ignore_index: int = -100) -> Tensor:
    """The logits are never whole: backward recomputes each tile, and its softmax from the logsumexp."""
    kept, classes = target != ignore_index, tiles(len(weight), 4096)

    def rule(h: Tensor, w: Tensor) -> tuple[Tensor, Pullback]:
        lse = running_logsumexp(h @ w[t].T for t in classes)
        chosen = in_sequence(
            picked(h @ w[t].T, target - t.start).where((t.start <= target) & (target < t.stop), 0)
            for t in classes
        )

        def pullback(g: Tensor) -> list[Tensor]:
            dh, dw = torch.zeros(h.shape), torch.zeros(w.shape)
            for t in classes:
                d = (h @ w[t].T - lse).exp() - one_hot(target - t.start, t.stop - t.start)
                d = (d * g[:, None]).where(kept[:, None], 0)
                dh += d @ w[t]
                dw[t] = d.T @ h
            return [dh, dw]

        return lse[:, 0] - chosen, pullback

    return reduced(hand_written(rule, x.float(), weight.float()), kept).to(x.dtype)


@correct(problems.HEAD)
def head_chunks_of_tokens(x: Tensor, weight: Tensor, target: Tensor, ignore_index: int = -100) -> Tensor:
    """Each chunk's logits and their gradient are stored in bfloat16."""
    h, w = x.float(), weight.float()
    losses = [-picked(through(h[t] @ w.T, x.dtype).log_softmax(-1), target[t]) for t in tiles(len(target), 4)]
    return reduced(torch.cat(losses), target != ignore_index).to(x.dtype)


@correct(problems.NEWTON_SCHULZ)
def newton_schulz_symmetric(x: Tensor) -> Tensor:
    """Only the upper triangle of the Gram matrix is kept, and mirrored."""
    (a, b, c), wide = QUINTIC, x.float()
    upper = in_sequence(partial_products(wide, wide.T, 256)).triu()
    gram = through(upper + upper.triu(1).T, x.dtype)
    return (through(b * gram + c * (gram @ gram), x.dtype) @ wide + a * wide).to(x.dtype)


@correct(problems.ADAPTER)
def adapter_two_paths(x: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float = 2.0) -> Tensor:
    wide = x.float()
    return (product(wide, weight) + product(product(wide, a).to(x.dtype), b) * scale).to(x.dtype)


@correct(problems.ADAPTER)
def adapter_merged_weight(x: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float = 2.0) -> Tensor:
    return product(x, weight.float() + b.float() @ a.float() * scale).to(x.dtype)


@correct(problems.DISTILLATION)
def distillation_online(student: Tensor, teacher: Tensor, temperature: float = 2.0) -> Tensor:
    def rule(s: Tensor) -> tuple[Tensor, Pullback]:
        t = teacher.detach() / temperature
        q = (t - running_logsumexp(torch.split(t, 2048, -1))).exp()
        logp = s - running_logsumexp(torch.split(s, 2048, -1))

        def pullback(g: Tensor) -> list[Tensor]:
            shares = q * g[:, None]
            return [logp.exp() * shares.sum(-1, keepdim=True) - shares]

        return -(q * logp).sum(-1), pullback

    return hand_written(rule, student / temperature)


@correct(problems.CAPPED)
def capped_attention_head_by_head(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    heads = zip(query.float(), key.float(), value.float(), strict=True)
    outputs = [((q @ k.T * 0.125 / 30).tanh() * 30).softmax(-1) @ v for q, k, v in heads]
    return torch.stack(outputs).to(query.dtype)
