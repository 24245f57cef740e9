"""Could a derived gradient replace a hand-written one? Run: python -m benchmarks.derived_gradients

For each operator: the median of derived bound / hand-written bound for the input's gradient, and the worst
error / derived bound over the zoo's correct kernels. A hand-written gradient can go only if the first is
near or below 1 in every row, and the second never above it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

import ulpcheck
from benchmarks.zoo import CORRECT
from benchmarks.zoo.parts import normal
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.props import operators
from ulpcheck.props.kernel.signature import bind
from ulpcheck.props.tracing.formulas import over_bounded
from ulpcheck.tools.judge import given

ROWS, WIDTH = 16, 100


def _log_softmax(x: Any) -> Any:
    centred = x - x.amax(-1, keepdim=True).detach()
    return centred - centred.exp().sum(-1, keepdim=True).log()


def _softmax(x: Any) -> Any:
    weights = (x - x.amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True)


def _rms_norm(x: Any, eps: float | None) -> Any:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


PLAIN: dict[str, Callable[..., Any]] = {
    "softmax": lambda input, **_: _softmax(input),
    "log_softmax": lambda input, **_: _log_softmax(input),
    "cross_entropy": lambda input, target, **_: -_log_softmax(input).gather(1, target[:, None]).mean(),
    "rms_norm": lambda input, eps, **_: _rms_norm(input, eps),
    "layer_norm": lambda input, eps, **_: _rms_norm(input - input.mean(-1, keepdim=True), eps),
    "sigmoid": lambda input: 1 / (1 + (-input).exp()),
    "silu": lambda input: input / (1 + (-input).exp()),
}
_NORM = {"normalized_shape": (WIDTH,), "eps": 1e-5}
OTHERS: dict[str, dict[str, Any]] = {
    "cross_entropy": {"target": torch.arange(ROWS)},
    "rms_norm": _NORM,
    "layer_norm": _NORM,
}


def compare(name: str, x: torch.Tensor) -> tuple[float, float]:
    by_hand = operators.find(name)
    derived = replace(by_hand, formula=partial(over_bounded, PLAIN[name]))
    upstream = normal(*(() if name == "cross_entropy" else x.shape), dtype=x.dtype, seed=1)
    inputs = {"input": x, "grad_output": upstream, **OTHERS.get(name, {})}
    case, _ = given(by_hand, inputs, {"grad_input": x})
    bounds = []
    for each in (derived, by_hand):
        ball = replace(case, operator=each).expected(STANDARD)["grad_input"].evaluate()
        bounds.append(ball.error + case.storage.rounding_error(ball.reach))

    ratios = []
    for entry in CORRECT.values():
        if entry.operator == name and case.storage.name in entry.dtypes and not entry.settings:
            kernel, leaf = bind(by_hand, entry.kernel), x.clone().requires_grad_()
            if not kernel.cannot_take(case):
                (got,) = torch.autograd.grad(kernel(case.options | inputs | {"input": leaf}), leaf, upstream)
                ratios.append(ulpcheck.judge(derived, inputs, {"grad_input": got}).ratio)
    return float(np.median(bounds[0] / bounds[1])), max(ratios)


def main() -> None:
    print(f"{'operator':14} {'dtype':9} {'mean':>5} {'derived/by hand':>16} {'error/derived':>14}")
    for name in PLAIN:
        for dtype, mean in [("float32", 0), ("float32", 12), ("float32", 1000), ("bfloat16", 0)]:
            width, worst = compare(name, (normal(ROWS, WIDTH) + mean).to(getattr(torch, dtype)))
            print(f"{name:14} {dtype:9} {mean:5} {width:16.2f} {worst:14.2f}")


if __name__ == "__main__":
    main()
