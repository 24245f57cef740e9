"""Faulty kernels for the user formulas."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parts import Pullback, hand_written, through, without_tail
from . import problems
from .formulas import QUINTIC
from .registry import faulty
from .slips_faulty import summed_in, with_bits
from .steps import (
    in_sequence,
    inverse_rms,
    normalise,
    one_hot,
    partial_products,
    picked,
    product,
    reduced,
    rms_gradient,
    row_losses,
)


@faulty(problems.DENSE_GELU, "gradient")
def dense_gelu_slope_of_quick_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Forward is the exact GELU, and backward differentiates z * sigmoid(1.702 z)."""

    def rule(z: Tensor) -> tuple[Tensor, Pullback]:
        s = (1.702 * z).sigmoid()
        return F.gelu(z), lambda g: [g * s * (1 + 1.702 * z * (1 - s))]

    return hand_written(rule, product(x, weight) + bias.float()).to(x.dtype)


@faulty(problems.DENSE_GELU, "formula")
def dense_gelu_table_not_interpolated(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The normal distribution function comes from a table with steps of 1/16, at the entry below."""
    z = product(x, weight) + bias.float()
    at = z.detach().clamp(-16, 16)
    below = z + ((at * 16).floor() / 16 - at)
    return (z * (0.5 + 0.5 * torch.erf(below * 0.5**0.5))).to(x.dtype)


@faulty(problems.GATED, "precision")
def gated_hidden_saved_as_fp8(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The hidden activations are saved for the last weight's gradient with the four bits of e4m3."""
    wide = x.float()
    hidden = F.silu(product(wide, gate)) * product(wide, up)
    return product(hidden, down, for_weight=lambda g, h: g @ with_bits(h, 4)).to(x.dtype)


@faulty(problems.GATED, "gradient")
def gated_input_gradient_short_of_units(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The input's gradient misses the last 8 inner units of the up projection."""
    wide = x.float()
    lifted = product(wide, up, for_input=lambda g, w: g[:, :-8] @ w[:-8])
    return product(F.silu(product(wide, gate)) * lifted, down).to(x.dtype)


@faulty(problems.RESIDUAL, "tail")
def residual_norm_last_block_before_add(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> dict[str, Tensor]:
    """The sum of squares reads the last 256 columns before the residual has been added to them."""

    def rule(total: Tensor) -> tuple[Tensor, Pullback]:
        rstd = inverse_rms(torch.cat([total[:, :-256], x[:, -256:].float()], -1), eps)
        return total * rstd, lambda g: [rms_gradient(g, total * rstd, rstd)]

    total = x.float() + residual.float()
    return {"output": (hand_written(rule, total) * weight.float()).to(x.dtype), "total": total.to(x.dtype)}


@faulty(problems.POST_NORM, "tail")
def post_norm_edge_tile_one_step_short(
    x: Tensor, weight: Tensor, residual: Tensor, gain: Tensor, shift: Tensor
) -> Tensor:
    """The rows after the last whole tile of 16 take a path whose product ends 16 terms early."""

    def forward(a: Tensor, b: Tensor) -> Tensor:
        whole = len(a) // 16 * 16
        return torch.cat([a[:whole] @ b, a[whole:, :-16] @ b[:-16]])

    total = product(x, weight, forward) + residual.float()
    return (normalise(total, 1e-5) * gain.float() + shift.float()).to(x.dtype)


@faulty(problems.PRE_NORM, "gradient")
def pre_norm_rstd_taken_as_constant(x: Tensor, gain: Tensor, weight: Tensor) -> Tensor:
    """No gradient flows through the rstd, which a kernel of its own computes."""
    wide = x.float()
    return product(wide * inverse_rms(wide.detach(), 1e-6) * gain.float(), weight).to(x.dtype)


@faulty(problems.HEAD, "gradient")
def head_input_gradient_misses_last_tile(
    x: Tensor, weight: Tensor, target: Tensor, ignore_index: int = -100
) -> Tensor:
    """The softmax's share of the input's gradient leaves out the partial last tile of 4,096 classes."""

    def rule(h: Tensor, w: Tensor) -> tuple[Tensor, Pullback]:
        logp = (h @ w.T).log_softmax(-1)

        def pullback(g: Tensor) -> list[Tensor]:
            p, hot = logp.exp() * g[:, None], one_hot(target, len(w)) * g[:, None]
            covered = without_tail(p, 4096)
            return [(F.pad(covered, (0, len(w) - covered.shape[1])) - hot) @ w, (p - hot).T @ h]

        return -picked(logp, target), pullback

    return reduced(hand_written(rule, x.float(), weight.float()), target != ignore_index).to(x.dtype)


@faulty(problems.HEAD, "precision")
def head_denominator_in_storage(
    x: Tensor, weight: Tensor, target: Tensor, ignore_index: int = -100
) -> Tensor:
    """Tiles of 128 classes add their exponentials to a bfloat16 total."""

    def logsumexp(logits: Tensor) -> Tensor:
        top = logits.amax(-1, keepdim=True)
        sums = (tile.sum(-1, keepdim=True) for tile in torch.split((logits - top).exp(), 128, -1))
        return top + summed_in(x.dtype, sums).log()

    kept = target != ignore_index
    return reduced(row_losses(product(x, weight), target, kept, logsumexp), kept).to(x.dtype)


@faulty(problems.NEWTON_SCHULZ, "block edge")
def newton_schulz_corner_tile_not_transposed(x: Tensor) -> Tensor:
    """The Gram matrix's corner tile of 16 is mirrored to the lower triangle without being transposed."""
    (a, b, c), wide = QUINTIC, x.float()
    gram = through(in_sequence(partial_products(wide, wide.T, 256)), x.dtype)
    gram[-16:, :16] = gram[:16, -16:]
    return (a * wide + (b * gram + c * (gram @ gram)) @ wide).to(x.dtype)


@faulty(problems.ADAPTER, "gradient")
def adapter_input_gradient_unscaled(
    x: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float = 2.0
) -> Tensor:
    """The adapter's share of the input's gradient lacks the scale."""
    wide = x.float()
    narrow = product(wide, a, for_input=lambda g, a: g @ a / scale)
    return (product(wide, weight) + product(narrow, b) * scale).to(x.dtype)


@faulty(problems.DISTILLATION, "block edge")
def distillation_last_row_stale_normaliser(
    student: Tensor, teacher: Tensor, temperature: float = 2.0
) -> Tensor:
    """The teacher's last row is divided by the sum of exponentials of the row before."""
    t = teacher.detach() / temperature
    weights = (t - t.amax(-1, keepdim=True)).exp()
    totals = weights.sum(-1, keepdim=True)
    totals[-1] = totals[-2] * (t[-2].max() - t[-1].max()).exp()
    return -(weights / totals * (student / temperature).log_softmax(-1)).sum(-1)


@faulty(problems.CAPPED, "gradient")
def capped_attention_backward_ignores_cap(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Backward leaves out the slope of the tanh that caps the scores."""
    s = query.float() @ key.float().mT * 0.125
    capped = hand_written(lambda s: ((s / 30).tanh() * 30, lambda g: [g]), s)
    return (capped.softmax(-1) @ value.float()).to(query.dtype)
