"""Kernels with inputs of any size, and the usual check: a float64 reference and `assert_close`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = dict[str, Tensor]
ATTENTION, HEAD = "scaled_dot_product_attention", 64


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def softmax(input: Tensor) -> Tensor:
    return _wide(input).softmax(-1).to(input.dtype)


def layer_norm(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(_wide(input), weight.shape, _wide(weight), _wide(bias)).to(input.dtype)


def rms_norm(input: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(_wide(input), weight.shape, _wide(weight), torch.finfo().eps).to(input.dtype)


def cross_entropy(input: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(_wide(input), target).to(input.dtype)


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(_wide(query), _wide(key), _wide(value)).to(query.dtype)


KERNELS: dict[str, Callable[..., Tensor]] = {
    **{each.__name__: each for each in (softmax, layer_norm, rms_norm, cross_entropy)},
    ATTENTION: attention,
}


@dataclass
class Workload:
    """For attention, `rows` is the length."""

    name: str
    rows: int
    width: int
    dtype: str
    backward: bool
    device: str = "cpu"

    def __post_init__(self) -> None:
        torch.manual_seed(0)
        self.kernel, dtype = KERNELS[self.name], getattr(torch, self.dtype)
        shape = (1, 1, self.rows, HEAD) if self.name == ATTENTION else (self.rows, self.width)
        self.inputs: Tensors = {
            name: torch.randint(self.width, shape[:1], device=self.device)
            if name == "target"
            else torch.randn(
                shape[-1:] if name in ("weight", "bias") else shape, dtype=dtype, device=self.device
            )
            for name in self.kernel.__annotations__
            if name != "return"
        }
        self.upstream = torch.randn(() if "target" in self.inputs else shape, dtype=dtype, device=self.device)

    def results(self, dtype: torch.dtype | None = None) -> Tensors:
        """Computed in `dtype`, and given in the inputs' own."""
        floating = {
            n: x.to(dtype or x.dtype).detach() for n, x in self.inputs.items() if x.is_floating_point()
        }
        output = self.kernel(
            **self.inputs | {n: x.requires_grad_(self.backward) for n, x in floating.items()}
        )
        found: dict[str, Any] = {"output": output.detach()}
        if self.backward:
            torch.autograd.backward(output, self.upstream.to(output.dtype))
            found |= {f"grad_{name}": each.grad for name, each in floating.items()}
        return {name: each.to(self.upstream.dtype) for name, each in found.items()}

    def usual_check(self, results: Tensors) -> None:
        torch.testing.assert_close(results, self.results(torch.float64), rtol=2e-2, atol=2e-2)
