"""fla-core's autotuned kernels, in every config. Run `pytest examples/outside/fla_kernels.py`.

It needs `pip install triton fla-core`.
"""

import torch
import torch.nn.functional as F
from fla.modules.activations import swiglu
from fla.modules.norm.l2norm import l2norm
from fla.ops.hgrn import fused_recurrent_hgrn

import ulpcheck


def test_swiglu(device, rows):
    def reference(x, y):
        return F.silu(x) * y

    example = torch.randn(3, 40, device=device), torch.randn(3, 40, device=device)
    ulpcheck.verify(reference, swiglu, example=example, shape={"x": (rows, range(1, 8200))})


def test_l2norm(device):
    def reference(x):
        return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)

    example = (torch.randn(3, 40, device=device),)
    ulpcheck.verify(reference, l2norm, example=example, shape={"x": (range(1, 130), range(1, 513))})


def test_recurrence(device):
    def reference(x, g):
        state, states = torch.zeros_like(x[:, 0]), []
        for step in range(x.shape[1]):
            states.append(state := g[:, step].exp() * state + x[:, step])
        return torch.stack(states, 1)

    example = torch.randn(1, 3, 40, device=device), F.logsigmoid(torch.randn(1, 3, 40, device=device))
    shape = {"x": (1, range(1, 4 if device == "cpu" else 300), range(1, 260))}
    ulpcheck.verify(reference, lambda x, g: fused_recurrent_hgrn(x, g)[0], example=example, shape=shape)
