"""Subjects for `verify`: state, optimisers, closures, casts and return types."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import ulpcheck

from .registry import subject


@subject
def adam_corrects_as_on_the_first_step(is_wrong: bool) -> Any:
    """Adam's bias corrections lack the power of the step, which is right only on the first."""

    def reference(weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: int) -> Tensor:
        mean.mul_(0.9).add_(grad, alpha=0.1)
        square.mul_(0.99).addcmul_(grad, grad, value=0.01)
        return weight.sub_(0.01 * (mean / (1 - 0.9**step)) / ((square / (1 - 0.99**step)).sqrt() + 1e-8))

    def kernel(weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: int) -> Tensor:
        first, second = (1 - 0.9, 1 - 0.99) if is_wrong else (1 - 0.9**step, 1 - 0.99**step)
        mean.copy_(0.9 * mean + 0.1 * grad)
        square.copy_(0.99 * square + 0.01 * grad * grad)
        return weight.addcdiv_(mean, (square / second).sqrt_().add_(1e-8), value=-0.01 / first)

    example = (torch.randn(8, 24), torch.randn(8, 24), 0.1 * torch.randn(8, 24), torch.rand(8, 24), 1)
    return ulpcheck.verify(reference, kernel, example=example, backward=False)


@subject
def running_mean_never_decays(is_wrong: bool) -> Any:
    """The running mean is added to but not decayed, which is right only while the buffer is zero."""

    class Centre(nn.Module):
        running_mean: Tensor

        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("running_mean", torch.zeros(24))

        def forward(self, x: Tensor) -> Tensor:
            mean = x.mean(0)
            self.running_mean.mul_(0.9).add_(0.1 * mean.detach())
            return x - mean

    class FusedCentre(Centre):
        def forward(self, x: Tensor) -> Tensor:
            mean = x.sum(0) / x.shape[0]
            old = self.running_mean if is_wrong else 0.9 * self.running_mean
            self.running_mean.copy_(torch.add(old, mean.detach(), alpha=0.1))
            return x - mean

    return ulpcheck.verify(Centre(), FusedCentre(), example=(torch.randn(10, 24),))


@subject
def output_comes_from_a_pool(is_wrong: bool) -> Any:
    """The output is a buffer kept for each shape, so the next layer's call overwrites this one's result."""
    pool: dict[Any, Tensor] = {}

    def reference(gate: Tensor, up: Tensor) -> Tensor:
        return gate.relu() * up

    def kernel(gate: Tensor, up: Tensor) -> Tensor:
        key = (gate.shape, gate.dtype, torch.is_inference_mode_enabled())
        if key not in pool:
            pool[key] = torch.empty(gate.shape, dtype=gate.dtype)
        scratch = torch.clamp(gate.detach(), min=0, out=pool[key])
        return scratch.mul_(up.detach()) if is_wrong else scratch * up.detach()

    example = (torch.randn(6, 32), torch.randn(6, 32))
    return ulpcheck.verify(reference, kernel, example=example, backward=False)


@subject
def frozen_norm_forgets_epsilon(is_wrong: bool) -> Any:
    """The backward for a frozen weight recomputes the scale without epsilon, so a row of zeros gives NaN."""

    def reference(x: Tensor, weight: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-12) * weight

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
            ctx.save_for_backward(x, weight)
            return functional.rms_norm(x, weight.shape, weight, 1e-12)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
            x, weight = ctx.saved_tensors
            is_frozen = not ctx.needs_input_grad[1]
            scale = torch.rsqrt((x * x).mean(-1, keepdim=True) + (0.0 if is_wrong and is_frozen else 1e-12))
            unit, weighted = x * scale, grad * weight
            grad_x = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
            return grad_x, None if is_frozen else (grad * unit).sum(0)

    return ulpcheck.verify(reference, Norm.apply, example=(torch.randn(6, 32), torch.randn(32)))


@subject
def cache_swallows_the_version_error(is_wrong: bool) -> Any:
    """An inference tensor's version raises, and is taken for 0, so a table changed in place goes stale."""
    cache: dict[str, Any] = {}

    def reference(x: Tensor, log_scale: Tensor) -> Tensor:
        return x * log_scale.exp()

    def kernel(x: Tensor, log_scale: Tensor) -> Tensor:
        try:
            version = log_scale._version
        except RuntimeError:
            if not is_wrong:
                return x * log_scale.exp()
            version = 0
        if cache.get("source") is not log_scale or cache["version"] != version:
            cache.update(source=log_scale, version=version, scale=log_scale.detach().exp())
        return torch.mul(x, cache["scale"])

    return ulpcheck.verify(reference, kernel, example=(torch.randn(6, 32), torch.randn(32)), backward=False)


@subject
def saturating_cast_hides_the_overflow(is_wrong: bool) -> Any:
    """The overflow flag is read from e5m2 codes that have saturated, so the loss scale never backs off."""

    def reference(grad: Tensor) -> tuple[Tensor, Tensor]:
        codes = (grad * 1024).to(torch.float8_e5m2).float()
        return codes.clamp(-57344, 57344), codes.isinf().any(-1)

    def kernel(grad: Tensor) -> tuple[Tensor, Tensor]:
        scaled = grad * 1024
        codes = scaled.clamp(-57344, 57344).to(torch.float8_e5m2).float()
        return codes, (codes.isinf() if is_wrong else scaled.abs() >= 61440).any(-1)

    return ulpcheck.verify(reference, kernel, example=(torch.randn(6, 32),), backward=False)


@subject
def unscale_does_not_notice_nan(is_wrong: bool) -> Any:
    """The test for a bad gradient is a comparison with the largest number, which a NaN passes."""

    def reference(grad: Tensor) -> dict[str, Tensor]:
        return {"grad": grad / 1024, "skip": ~grad.isfinite().all()}

    def kernel(grad: Tensor) -> dict[str, Tensor]:
        size, largest = grad.abs(), torch.finfo(grad.dtype).max
        is_bad = size > largest if is_wrong else ~(size <= largest)
        return {"grad": grad * 2**-10, "skip": is_bad.any()}

    return ulpcheck.verify(reference, kernel, example=(torch.randn(6, 32),), backward=False)


@dataclasses.dataclass
class Routed:
    weights: Tensor
    load: Tensor


@subject
def expert_load_wraps_in_int16(is_wrong: bool) -> Any:
    """The count of tokens for each expert is kept in int16, and wraps when one gets over 32,767."""

    def reference(logits: Tensor) -> Routed:
        return Routed(logits.sigmoid(), (logits > 0).sum(0))

    def kernel(logits: Tensor) -> Routed:
        load = logits.gt(0).sum(0, dtype=torch.int16 if is_wrong else torch.int32)
        return Routed(torch.sigmoid(logits), load.long())

    return ulpcheck.verify(reference, kernel, example=(torch.randn(48, 8),))


@subject
def closed_over_embedding_trains_its_padding(is_wrong: bool) -> Any:
    """The lookup ignores the closed-over table's padding_idx, so the padding row gets a gradient."""
    table = nn.Embedding(500, 8, padding_idx=1)

    def reference(ids: Tensor) -> Any:
        return table(ids) * 4.0

    def kernel(ids: Tensor, weight: Tensor) -> Tensor:
        rows = weight[ids]
        if not is_wrong:
            rows = torch.where(ids.eq(1)[..., None], rows.detach(), rows)
        return rows * 4.0

    return ulpcheck.verify(reference, kernel, example=(torch.randint(2, 500, (3, 12)),))


@subject
def quantiser_floor_erases_small_gradients(is_wrong: bool) -> Any:
    """The largest magnitude has a floor of 1e-4, meant for activations, so small gradients become zeros."""

    def kernel(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.float()
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-4 if is_wrong else 1e-12) / 448
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    return ulpcheck.verify("quantize", kernel)
