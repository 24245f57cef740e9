"""Subjects for `watch`. Each fault shows in the very step that is watched."""

from typing import Any

import torch
from torch import Tensor, nn

import ulpcheck

from .registry import subject


@subject
def token_shift_crosses_a_document(is_wrong: bool) -> Any:
    """A token shift leaks into one inner row of a large result, by less than its outliers are rounded."""

    def reference(module: nn.Module, x: Tensor, is_start: Tensor) -> Tensor:
        return 0.7 * x + 0.3 * x.roll(1, 0).masked_fill(is_start[:, None], 0.0)

    class Shift(nn.Module):
        def forward(self, x: Tensor, is_start: Tensor) -> Tensor:
            previous = x.float().roll(1, 0)
            previous[0 if is_wrong else is_start] = 0.0
            return (0.7 * x.float() + 0.3 * previous).to(x.dtype)

    x, is_start = torch.randn(8192, 128), torch.zeros(8192, dtype=torch.bool)
    x[:2] *= 2000  # the massive activations of the first tokens
    is_start[[0, 3001]] = True
    model = Shift()
    with ulpcheck.watch(model, references={Shift: reference}) as report:
        model(x.bfloat16(), is_start)
    return report


@subject
def document_mask_is_one_key_too_wide(is_wrong: bool) -> Any:
    """A boolean mask of a million elements shows the last, short document one key of the one before."""

    def reference(module: nn.Module, document: Tensor) -> Tensor:
        return (document[:, None] == document[None, :]).tril()

    class Mask(nn.Module):
        def forward(self, document: Tensor) -> Tensor:
            position = torch.arange(len(document))
            before = torch.where(document != document.roll(1), position, 0).cummax(0).values - 1
            is_inside = position >= before[:, None] if is_wrong else position > before[:, None]
            return is_inside & (position <= position[:, None])

    model = Mask()
    document = (torch.arange(1024) >= 1019).long()
    with ulpcheck.watch(model, references={Mask: reference}) as report:
        model(document)
    return report


@subject
def scaler_takes_the_blame_for_nan(is_wrong: bool) -> Any:
    """A norm's backward divides 0 by 0 on a padding row, and the GradScaler skips the step as an overflow."""

    def reference(module: nn.Module, x: Tensor) -> Any:
        return torch.linalg.vector_norm(x, dim=-1)

    class Length(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            length = (x * x).sum(-1).sqrt()
            ctx.save_for_backward(x, length)
            return length

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Any:
            x, length = ctx.saved_tensors
            divisor = length if is_wrong else torch.where(length == 0, 1.0, length)
            return x / divisor[:, None] * grad[:, None]

    class FusedLength(nn.Module):
        def forward(self, x: Tensor) -> Any:
            apply: Any = Length.apply
            return apply(x)

    model = nn.Sequential(nn.Linear(16, 32, bias=False), FusedLength())
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
    x = torch.randn(12, 16)
    x[7] = 0.0
    with ulpcheck.watch(model, references={FusedLength: reference}) as report:
        scaler.scale(model(x).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    return report


@subject
def backward_saturates_under_the_scaler(is_wrong: bool) -> Any:
    """Backward clamps a float16 gradient that overflows, so the GradScaler takes a step it should skip."""

    def reference(module: nn.Module, x: Tensor) -> Tensor:
        return x * 32.0

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return (x.float() * 32.0).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            wide = grad.float() * 32.0
            return (wide.clamp(-65504, 65504) if is_wrong else wide).to(grad.dtype)

    class FusedScale(nn.Module):
        def forward(self, x: Tensor) -> Any:
            apply: Any = Scale.apply
            return apply(x)

    model = nn.Sequential(nn.Linear(16, 32), FusedScale())
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu")
    x, target = torch.randn(12, 16), torch.randn(12, 32)
    with ulpcheck.watch(model, references={FusedScale: reference}) as report:
        output = model[1](model[0](x).half())
        scaler.scale((output.float() - target).pow(2).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    return report


@subject
def observer_records_the_signed_maximum(is_wrong: bool) -> Any:
    """The output is right, but the buffer for the next step's scale gets the maximum with no abs."""

    def reference(module: Any, x: Tensor) -> Tensor:
        output: Tensor = x * module.gain
        module.amax.copy_(torch.maximum(module.amax, output.detach().abs().amax(0)))
        return output

    class Observer(nn.Module):
        amax: Tensor

        def __init__(self) -> None:
            super().__init__()
            self.gain = nn.Parameter(torch.rand(32) + 0.5)
            self.register_buffer("amax", torch.zeros(32))

        def forward(self, x: Tensor) -> Tensor:
            output = self.gain * x
            low, high = output.detach().aminmax(dim=0)
            self.amax.clamp_(min=high if is_wrong else torch.maximum(high, -low))
            return output

    model = nn.Sequential(nn.Linear(16, 32), Observer())
    x = torch.randn(12, 16)
    with ulpcheck.watch(model, references={Observer: reference}) as report:
        model(x).sin().mean().backward()
    return report


@subject
def rotary_positions_are_bfloat16(is_wrong: bool) -> Any:
    """Positions are cast to the activations' bfloat16, so neighbours past 256 get the same angle."""

    class Rotary(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            position = torch.arange(x.shape[0]).to(x.dtype if is_wrong else torch.float32)
            angle = position.float()[:, None] * torch.tensor([1.0, 0.1, 0.01, 0.001])
            cos, sin = angle.cos(), angle.sin()
            first, second = x.float().chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    model = Rotary()
    x = torch.randn(768, 8).bfloat16().requires_grad_()
    with ulpcheck.watch(model) as report:
        model(x).float().sin().mean().backward()
    return report


@subject
def activation_overwrites_the_residual(is_wrong: bool) -> Any:
    """The activation's result is right, but it works in place on an input that the residual still needs."""

    def reference(module: nn.Module, x: Tensor) -> Tensor:
        return x.relu().square()

    class SquaredRelu(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            positive = x.relu_() if is_wrong else x.relu()
            return positive * positive

    model = nn.Sequential(nn.Linear(16, 32), SquaredRelu())
    x = torch.randn(12, 16)
    with ulpcheck.watch(model, references={SquaredRelu: reference}) as report:
        hidden = model[0](x)
        (model[1](hidden) + hidden).sin().mean().backward()
    return report
