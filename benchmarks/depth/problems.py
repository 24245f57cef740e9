"""The problems, and their inputs at a given depth."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import ulpcheck
from benchmarks.depth import kernels
from ulpcheck import formula
from ulpcheck.formula import stored

Tensors = dict[str, Tensor]
Kernel = Callable[..., Tensor]


@formula.operator(x="rows width", gate="width hidden", up="width hidden", down="hidden width")
def deep_mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
    return stored(stored(formula.silu(stored(x @ gate))) * stored(x @ up)) @ down


@formula.operator(x="rows width")
def orthogonalised(x: Any) -> Any:
    """Five Newton-Schulz steps, as in Muon, with every result stored."""
    a, b, c = kernels.QUINTIC
    x = stored(x / stored((x * x).sum().sqrt()))
    for _ in range(5):
        gram = stored(x @ x.transpose(-2, -1))
        x = stored(stored(a * x) + stored(stored(stored(b * gram) + stored(c * stored(gram @ gram))) @ x))
    return x


@dataclass(frozen=True)
class Problem:
    """`shapes(depth)` gives each input's shape and scale. The first of `ways` is the plain one."""

    operator: Any
    shapes: Callable[[int], dict[str, tuple[tuple[int, ...], float]]]
    ways: dict[str, Kernel]
    dtype: torch.dtype = torch.bfloat16

    def inputs(self, depth: int, seed: int = 0) -> Tensors:
        random = torch.Generator().manual_seed(seed)
        tensors = {
            name: (torch.randn(shape, generator=random) * scale).to(self.dtype)
            for name, (shape, scale) in self.shapes(depth).items()
        }
        if self.operator == "cross_entropy":
            tensors["target"] = torch.randint(depth, tensors["input"].shape[:1], generator=random)
            tensors["grad_output"] = torch.ones((), dtype=self.dtype)
        return tensors

    def results(self, kernel: Kernel, inputs: Tensors) -> Tensors:
        """The output, and with an upstream gradient the inputs' gradients too."""
        upstream = inputs.get("grad_output")
        leaves = {
            name: each.clone().requires_grad_(upstream is not None and each.is_floating_point())
            for name, each in inputs.items()
            if name != "grad_output"
        }
        output = kernel(**leaves)
        if upstream is not None:
            output.backward(upstream)  # type: ignore[no-untyped-call]
        gradients = {f"grad_{name}": each.grad for name, each in leaves.items() if each.grad is not None}
        return {"output": output.detach(), **gradients}

    def exact(self, inputs: Tensors) -> Tensors:
        wide = {name: each.double() if each.is_floating_point() else each for name, each in inputs.items()}
        return self.results(next(iter(self.ways.values())), wide)

    def judged(self, inputs: Tensors, results: Tensors, **keywords: Any) -> ulpcheck.Judgement:
        rounded = {name: each.to(self.dtype) for name, each in results.items()}
        return ulpcheck.judge(self.operator, inputs, rounded, **keywords)


def _attention(keys: int) -> dict[str, tuple[tuple[int, ...], float]]:
    few, many = ((1, 1, 128, 128), 1.0), ((1, 1, keys, 128), 1.0)
    return {"query": few, "key": many, "value": many, "grad_output": few}


def _mlp(hidden: int) -> dict[str, tuple[tuple[int, ...], float]]:
    rows, wide = ((16, 32), 1.0), ((32, hidden), 32**-0.5)
    return {"x": rows, "gate": wide, "up": wide, "down": ((hidden, 32), hidden**-0.5), "grad_output": rows}


PROBLEMS = {
    "attention": Problem("scaled_dot_product_attention", _attention, kernels.ATTENTION),
    "gated MLP": Problem(deep_mlp, _mlp, kernels.MLP),
    "cross entropy": Problem(
        "cross_entropy", lambda classes: {"input": ((4, classes), 1)}, kernels.CROSS_ENTROPY
    ),
    "RMS norm": Problem(
        "rms_norm",
        lambda rows: {"input": ((rows, 64), 1), "weight": ((64,), 1), "grad_output": ((rows, 64), 1)},
        kernels.RMS_NORM,
    ),
    "linear": Problem(
        "linear",
        lambda terms: dict.fromkeys(["input", "weight"], ((24, terms), 1)),
        kernels.LINEAR,
        torch.float32,
    ),
    "Newton-Schulz": Problem(orthogonalised, lambda width: {"x": ((16, width), 1)}, kernels.NEWTON_SCHULZ),
}
# The depth at which people train each.
TRAINING = {
    "attention": 2048,
    "gated MLP": 8192,
    "cross entropy": 128_256,
    "RMS norm": 4096,
    "linear": 8192,
    "Newton-Schulz": 64,
}
