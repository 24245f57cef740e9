"""Faults in multi-tensor AdamW."""

import torch
from torch import Tensor

from benchmarks.zoo.adamw_correct import Slot, Step, adamw_kernel, average, descend, load, plain, update
from benchmarks.zoo.adamw_faulty import state
from benchmarks.zoo.entry import faulty


@faulty("adamw", "option", state(betas=(0.0, 0.99)))
@adamw_kernel
def adamw_zero_beta1_skips_moment_store(slots: list[Slot], h: Step) -> None:
    """The path for beta1 = 0 steps along the gradient itself, and never stores the first moment."""
    update(slots, h, lambda s, h: plain(s, h)._replace(m=s.m) if h.beta1 == 0 else plain(s, h))


@faulty("adamw", "option", state(amsgrad=True, found_inf=True))
@adamw_kernel
def adamw_skipped_step_raises_peak(slots: list[Slot], h: Step) -> None:
    """found_inf guards every store but that of amsgrad's maximum."""
    update(slots, h)
    for slot in slots if h.found_inf else []:
        peak = average(load(slot, h), h).peak
        if slot.peak is not None and peak is not None:
            slot.peak.copy_(peak)


@faulty("adamw", "block edge", state(*[(3,)] * 38, grad_scale=8.0))
@adamw_kernel
def adamw_later_launches_lose_grad_scale(slots: list[Slot], h: Step) -> None:
    """The arguments are cleared after each launch of 36 tensors, and grad_scale is not set again."""
    update(slots[:36], h)
    update(slots[36:], h._replace(grad_scale=None))


@faulty(
    "adamw",
    "rare value",
    state((768,), scale=300.0),
    dtypes=("float32", "bfloat16"),
    layouts="contiguous",
)
def pinned_adamw_square_saturates_like_half(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """The squared gradient is capped at 65,504, a guard meant for float16 state, in wider formats too."""

    def rule(s: Slot, h: Step) -> Slot:
        v = h.beta2 * s.v + (1 - h.beta2) * (s.g * s.g).clamp(max=65504)
        return descend(average(s, h)._replace(v=v), h)

    slots = [Slot(w, g, m, v, None) for w, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True)]
    with torch.no_grad():
        update(slots, Step(step, lr, *betas, eps, weight_decay, 0, True, False, None, False), rule)
