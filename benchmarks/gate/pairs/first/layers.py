"""Imitations of fused GPU kernels for the layers of a network."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, apply, mm32, randn
from benchmarks.gate.pairs.registry import Sides, pair


class LoRA(torch.autograd.Function):
    SCALE = 2.0

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, down, up)
        rows = x.flatten(0, -2)
        out = torch.addmm(rows @ weight.T, rows @ down.T, up.T, alpha=LoRA.SCALE)
        return out.reshape(*x.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        x, weight, down, up = ctx.saved_tensors
        rows, dy = x.flatten(0, -2), grad.flatten(0, -2)
        ddown, dup = LoRA.SCALE * ((dy @ up).T @ rows), LoRA.SCALE * (dy.T @ (rows @ down.T))
        dx = torch.addmm(dy @ weight, dy @ up, down, alpha=LoRA.SCALE)
        return dx.reshape(x.shape), None, ddown, dup


@pair()
def unsloth_lora() -> Sides:
    """PEFT's LoRA layer on a frozen weight against Unsloth's addmm and hand-written backward."""

    def reference(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return F.linear(x, weight.detach()) + F.linear(F.linear(x, down), up) * LoRA.SCALE

    def kernel(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return apply(LoRA, x, weight.detach(), down, up)

    weights = randn(BF16, 40, 48, scale=0.15), randn(BF16, 8, 48, scale=0.15), randn(BF16, 40, 8, scale=0.05)
    return reference, kernel, (randn(BF16, 2, 9, 48), *weights)


class CausalConvolution(torch.autograd.Function):
    @staticmethod
    def windows(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        width = weight.shape[1]
        windows = F.pad(x.float(), (width - 1, 0)).unfold(-1, width, 1)
        total = bias.float()[:, None]
        for tap in range(width):
            total = total + weight.float()[:, tap, None] * windows[..., tap]
        return windows, total

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if not 2 <= weight.shape[1] <= 4:
            raise ValueError("the width must be between 2 and 4")
        assert x.shape[1] == len(weight) == len(bias)
        ctx.save_for_backward(x, weight, bias)
        total = CausalConvolution.windows(x, weight, bias)[1]
        return (total / (1 + torch.exp(-total))).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, weight, bias = ctx.saved_tensors
        windows, total = CausalConvolution.windows(x, weight, bias)
        gate, width = torch.sigmoid(total), weight.shape[1]
        d = grad.float() * gate * (1 + total * (1 - gate))
        dx = (F.pad(d, (0, width - 1)).unfold(-1, width, 1) * weight.float().flip(1)[:, None]).sum(-1)
        return tuple(each.to(x.dtype) for each in (dx, (windows * d[..., None]).sum((0, 2)), d.sum((0, 2))))


@pair()
def causal_conv1d_silu() -> Sides:
    """A depthwise F.conv1d, cut to be causal, and a SiLU against causal-conv1d's fused taps."""

    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out = F.conv1d(x, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
        return F.silu(out[..., : x.shape[-1]])

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return apply(CausalConvolution, x, weight, bias)

    example = randn(BF16, 2, 24, 30), randn(BF16, 24, 4, scale=0.4), randn(BF16, 24, scale=0.2)
    return reference, kernel, example


class GeGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        assert gate.shape == up.shape
        ctx.save_for_backward(gate, up)
        e = gate.float()
        return (0.5 * e * (torch.erf(e * math.sqrt(0.5)) + 1)).to(up.dtype) * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        e = gate.float()
        cdf = 0.5 * (torch.erf(e * math.sqrt(0.5)) + 1)
        slope = cdf + e * torch.exp(-0.5 * e * e) / math.sqrt(2 * math.pi)
        return ((grad * up).float() * slope).to(gate.dtype), grad * (cdf * e).to(up.dtype)


@pair()
def unsloth_geglu() -> Sides:
    """F.gelu(gate) * up against Unsloth's exact GeGLU, recomputed in backward."""

    def reference(gate: Tensor, up: Tensor) -> Tensor:
        return F.gelu(gate) * up

    def kernel(gate: Tensor, up: Tensor) -> Tensor:
        return apply(GeGLU, gate, up)

    return reference, kernel, (randn(BF16, 2, 8, 96, scale=1.5), randn(BF16, 2, 8, 96))


class Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, logits: Tensor) -> Tensor:
        assert rows.shape[:2] == logits.shape
        power = (logits - logits.amax(-1, keepdim=True)).exp()
        shares = power * power.sum(-1, keepdim=True).reciprocal()
        out = torch.zeros(rows.shape[0], rows.shape[2])
        for slot in range(rows.shape[1]):
            out += rows[:, slot].float() * shares[:, slot, None]
        ctx.save_for_backward(rows, shares)
        return out.to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, shares = ctx.saved_tensors
        dshares = mm32(rows, grad[..., None]).squeeze(-1)
        dlogits = shares * (dshares - (dshares * shares).sum(-1, keepdim=True))
        return (grad.float()[:, None] * shares[..., None]).to(rows.dtype), dlogits


@pair()
def moe_combine() -> Sides:
    """Experts' outputs mixed by a softmax of float32 router logits against Transformer Engine's merge."""

    def reference(rows: Tensor, logits: Tensor) -> Tensor:
        return (rows * logits.softmax(-1).to(rows.dtype)[..., None]).sum(1)

    def kernel(rows: Tensor, logits: Tensor) -> Tensor:
        return apply(Unpermute, rows, logits)

    return reference, kernel, (randn(BF16, 14, 4, 48), randn(FP32, 14, 4))


class Winograd(torch.autograd.Function):
    """F(2x2, 3x3). The input's gradient is the same algorithm with the filters turned round."""

    @staticmethod
    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        into = x.new_tensor([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
        spread = x.new_tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
        back = x.new_tensor([[1, 1, 1, 0], [0, 1, -1, -1]])
        height, width = x.shape[2:]
        tiles = F.pad(x, (1, 1 + width % 2, 1, 1 + height % 2)).unfold(2, 4, 2).unfold(3, 4, 2)
        products = torch.einsum("nchwij,ocij->nohwij", into @ tiles @ into.T, spread @ weight @ spread.T)
        out = (back @ products @ back.T).transpose(3, 4).flatten(4).flatten(2, 3)
        return out[..., :height, :width].contiguous()

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        if weight.shape[1:] != (x.shape[1], 3, 3):
            raise ValueError("the filters must be 3 by 3, over all channels")
        ctx.save_for_backward(x, weight)
        return Winograd.convolve(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        dweight = (grad.flatten(2) @ F.unfold(x, 3, padding=1).mT).sum(0).reshape(weight.shape)
        return Winograd.convolve(grad, weight.flip(2, 3).transpose(0, 1)), dweight


@pair()
def winograd_conv() -> Sides:
    """A 3 by 3 F.conv2d against Winograd's algorithm, as cuDNN runs it."""

    def reference(x: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(x, weight, padding=1)

    def kernel(x: Tensor, weight: Tensor) -> Tensor:
        return apply(Winograd, x, weight)

    return reference, kernel, (randn(FP32, 2, 6, 9, 10), randn(FP32, 8, 6, 3, 3, scale=0.15))


class LinearSquaredReLU(torch.autograd.Function):
    @staticmethod
    def product(a: Tensor, b: Tensor) -> Tensor:
        total = torch.zeros(a.shape[0], b.shape[1])
        for left, right in zip(torch.split(a, 32, 1), torch.split(b, 32, 0), strict=True):
            total += mm32(left, right)
        return total

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        assert x.shape[1] == weight.shape[1]
        assert bias.shape == weight.shape[:1]
        before = LinearSquaredReLU.product(x, weight.T) + bias.float()
        ctx.save_for_backward(x, weight, before.to(x.dtype))
        return before.relu().square().to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, weight, before = ctx.saved_tensors
        d = (2 * grad.float() * before.float().relu()).to(x.dtype)
        grads = LinearSquaredReLU.product(d, weight), LinearSquaredReLU.product(d.T, x), d.float().sum(0)
        return tuple(each.to(x.dtype) for each in grads)


@pair()
def linear_squared_relu() -> Sides:
    """relu(F.linear) squared against flash-attn's Triton matmul with the activation as its epilogue."""

    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.relu(F.linear(x, weight, bias)).square()

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return apply(LinearSquaredReLU, x, weight, bias)

    half = torch.float16
    example = randn(half, 18, 80), randn(half, 40, 80, scale=0.1), randn(half, 40, scale=0.1)
    return reference, kernel, example
