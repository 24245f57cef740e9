"""Faults in multi-tensor AdamW."""

import torch

from benchmarks.zoo.adamw_correct import (
    Slot,
    Step,
    adamw_kernel,
    average,
    descend,
    load,
    plain,
    store,
    update,
)
from benchmarks.zoo.adamw_faulty import state
from benchmarks.zoo.entry import faulty


@faulty("adamw", "option", state(mode=1, bias_correction=False))
@adamw_kernel
def adamw_folded_rate_keeps_second_correction(slots: list[Slot], h: Step) -> None:
    """With bias correction off, mode 1 still folds the root of the second correction into its rate."""
    corrections = (h.corrections[0], 1 - h.beta2**h.step) if h.mode == 1 else h.corrections
    update(slots, h, lambda s, h: descend(average(s, h), h, corrections))


@faulty("adamw", "rare value", state(betas=(0.0, 0.999)))
@adamw_kernel
def adamw_without_momentum_skips_store(slots: list[Slot], h: Step) -> None:
    """The path for beta1 = 0 steps along the gradient itself, and never stores the first moment."""
    update(slots, h, lambda s, h: plain(s, h)._replace(m=s.m) if h.beta1 == 0 else plain(s, h))


@faulty("adamw", "block edge", state(*[(4,)] * 40, grad_scale=8.0))
@adamw_kernel
def adamw_only_first_launch_unscales(slots: list[Slot], h: Step) -> None:
    """The arguments are cleared after a launch of 36 tensors, and later launches have no gradient scale."""
    update(slots[:36], h)
    update(slots[36:], h._replace(grad_scale=None))


@faulty("adamw", "tail", state((7,), (8,)))
@adamw_kernel
def adamw_packed_gradients_read_without_padding(slots: list[Slot], h: Step) -> None:
    """Gradients are packed at multiples of 4 elements, but read back at offsets without that padding."""
    if h.found_inf or not slots:
        return
    packed = torch.cat([torch.cat([s.g.flatten(), s.g.new_zeros(-s.g.numel() % 4)]) for s in slots])
    start = 0
    for slot in slots:
        g = packed[start : start + slot.g.numel()].view(slot.g.shape)
        store(slot, plain(load(slot._replace(g=g), h), h))
        start += g.numel()
