"""Faults to plant in one layer of a model, for `watch` to find.

python -m benchmarks.planted [MODEL]    plants each in turn in a pretrained model; see watch_models.py
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import ulpcheck

Change = Callable[[Tensor], Tensor]


def _at(index: Any, factor: float) -> Change:
    def change(x: Tensor) -> Tensor:
        factors = torch.ones_like(x)
        factors[index] = factor
        return x * factors

    return change


def _truncated(x: Tensor) -> Tensor:
    return x + (
        (x.detach().float().view(torch.int32) & -(2**17)).view(torch.float32).to(x.dtype) - x.detach()
    )


# What each changes: a layer's output, its input's or its weight's gradient, or an ATen call's result.
FAULTS: dict[str, tuple[str, Change]] = {
    "output 1% large": ("output", lambda y: y * 1.01),
    "output 1% small": ("output", lambda y: y * 0.99),
    "output shifted": ("output", lambda y: y + 0.05 * y.detach().std()),
    "last token's output zero": ("output", _at((..., -1, slice(None)), 0)),
    "last channel 20% large": ("output", _at((..., -1), 1.2)),
    "output truncated": ("output", _truncated),
    "output clamped": ("output", lambda y: y.clamp(max=float(y.detach().std()))),
    "input's gradient 1% large": ("input", lambda g: g * 1.01),
    "input's gradient 1% small": ("input", lambda g: g * 0.99),
    "input's gradient negated": ("input", lambda g: -g),
    "first token's gradient dropped": ("input", _at((..., 0, slice(None)), 0)),
    "input's gradient truncated": ("input", _truncated),
    "weight's gradient 1% large": ("weight", lambda g: g * 1.01),
    "weight's gradient zero": ("weight", lambda g: g * 0),
    "weight's gradient halved": ("weight", lambda g: g / 2),
    "weight's last gradient dropped": ("weight", _at((..., -1), 0)),
    "forward product 1% large": ("forward call", lambda y: y * 1.01),
    "forward product truncated": ("forward call", _truncated),
    "backward product 1% large": ("backward call", lambda g: g * 1.01),
    "backward product 1% small": ("backward call", lambda g: g * 0.99),
}


class Fused(nn.Module):
    """Stands for a fused kernel of the layer inside."""

    def __init__(self, inner: nn.Module, where: str = "", change: Change = lambda x: x) -> None:
        super().__init__()
        self.inner, self.where, self.change = inner, where, change

    def forward(self, x: Tensor) -> Tensor:
        given = {"input": x.view_as(x), "weight": dict(self.inner.named_parameters())["weight"].clone()}
        if self.where in given:
            given[self.where].register_hook(self.change)  # type: ignore[no-untyped-call]
        y: Tensor = torch.func.functional_call(self.inner, {"weight": given["weight"]}, given["input"])
        return self.change(y) if self.where == "output" else y


REFERENCES: dict[Any, Any] = {Fused: lambda module, x: module.inner(x)}


class WrongProduct(TorchDispatchMode):
    """A library whose matrix product is wrong for one weight, one way round."""

    def __init__(self, weight: Tensor, change: Change, is_backward: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.weight, self.change, self.is_backward = weight, change, is_backward

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_product = function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        is_hit = is_product and args[-1].data_ptr() == self.weight.data_ptr()
        return self.change(result) if is_hit and torch.is_grad_enabled() != self.is_backward else result


@contextmanager
def planted(model: nn.Module, name: str, norms: list[str], products: list[str]) -> Iterator[str]:
    """Fuses all the `norms`, plants the fault in one of them or of the `products`, and gives its path."""
    (where, change), number = FAULTS[name], list(FAULTS).index(name)
    paths = products if where.endswith("call") else norms
    path = paths[number % len(paths)]
    for each in norms:
        model.set_submodule(each, Fused(model.get_submodule(each), *[where, change][: 2 * (each == path)]))  # type: ignore[arg-type]
    try:
        weight = model.get_parameter(f"{path}.weight") if path in products else torch.empty(0)
        with WrongProduct(weight, change, where.startswith("backward")):
            yield path
    finally:
        for each in norms:
            model.set_submodule(each, model.get_submodule(f"{each}.inner"))


def blamed(report: ulpcheck.Report) -> set[str]:
    return {path for each in report.failures for path in each.message.partition(": ")[0].split(", ")[:-1]}


def main(name: str = "distilgpt2") -> int:
    from benchmarks.watch_models import loaded

    model, batch = loaded(name)
    kinds = {path: type(each).__name__ for path, each in model.named_modules()}
    norms = [path for path, kind in kinds.items() if kind.endswith("Norm")]
    products = [path for path, kind in kinds.items() if kind in ("Linear", "Conv1D") and "." in path]
    right = 0
    for fault in FAULTS:
        with planted(model, fault, norms, products) as path, ulpcheck.watch(model, REFERENCES) as report:
            model(**{key: each[:1, :64] for key, each in batch.items()}).loss.backward()
        right += blamed(report) == {path}
        print(f"{fault}, in {path}: blamed on {', '.join(blamed(report)) or 'nothing'}", flush=True)
    print(f"{right} of {len(FAULTS)} are blamed on their own module and no other")
    return len(FAULTS) - right


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
