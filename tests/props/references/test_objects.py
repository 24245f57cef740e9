"""Examples that hold their tensors in objects, and modules that keep tensors in plain attributes."""

import threading
from collections import UserDict
from dataclasses import dataclass

import pytest
import torch

import ulpcheck
from tests.helpers import verify
from tests.props.references.conftest import fails, passes


@dataclass(frozen=True, slots=True)
class Rotation:
    cos: torch.Tensor
    name: str = "rotary"


class Layer:
    def __init__(self, keys):
        self.keys = keys


class Cache:
    def __init__(self, keys):
        self.layers = [Layer(keys)]

    def update(self, new):
        self.layers[0].keys = torch.cat([self.layers[0].keys, new])
        return self.layers[0].keys


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (Rotation, lambda held: held.cos),
        (lambda x: UserDict(cos=x), lambda held: held["cos"]),
        (Cache, lambda held: held.layers[0].keys),
    ],
    ids=["dataclass", "mapping", "nested"],
)
def test_a_tensor_in_an_object_is_drawn_and_its_gradient_judged(hold, read):
    def reference(x, held):
        return x * read(held)

    x, cos = torch.randn(3, 4), torch.randn(4)
    passes(reference, lambda x, held: read(held) * x, x, hold(cos))
    assert "output" in str(fails(reference, lambda x, held: x * cos, x, hold(cos), shape="example"))
    assert "grad_held." in str(fails(reference, lambda x, held: x * read(held).detach(), x, hold(cos)))


def test_a_tensor_that_the_reference_puts_in_an_argument_is_judged():
    def cached(x, cache):
        return cache.update(x).sum(0)

    def in_a_dict(x, state, sign=1):
        total = state["sum"] + x
        state["sum"] = sign * total
        return total * 2

    x, cache = torch.randn(3, 4), Cache(keys := torch.randn(5, 4))
    with pytest.warns(ulpcheck.UncheckedWarning, match="layers.0.keys is judged, but no gradient"):
        passes(cached, cached, x, cache)
    assert cache.layers[0].keys is keys
    negating = fails(in_a_dict, lambda x, state: in_a_dict(x, state, -1), x, {"sum": torch.randn(3, 4)})
    assert "new.arguments.1.sum is wrong" in str(negating)


def test_an_object_that_cannot_be_taken_apart_is_refused():
    loop = Layer(torch.randn(4))
    loop.parent = loop
    for value, message in [(loop, "holds itself"), (threading.Lock(), "cannot be copied")]:
        with pytest.raises(TypeError, match=message):
            verify(lambda x, other: x * 2, example=(torch.randn(4), value))


def test_an_attribute_that_a_kernel_fills_in_place_is_put_back():
    class Kernel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.last = torch.zeros(4)

        def forward(self, x):
            self.last.copy_(x.detach())
            return x * 2

    passes(lambda x: x * 2, kernel := Kernel(), torch.randn(4), shape="example")
    assert not kernel.last.any()


@pytest.mark.parametrize("through", [lambda out: out, lambda out: out.data], ids=["torch", "Triton"])
def test_a_kernel_may_return_an_attribute_that_it_fills(through):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, module):
            through(module.out).copy_(x * 2)
            return module.out

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2, None

    class Kernel(torch.nn.Module):
        def forward(self, x):
            return Doubled.apply(x, self)

    kernel = Kernel()
    kernel.out = torch.zeros(4)
    assert ulpcheck.check(lambda x: x * 2, kernel, example=torch.randn(4))
    assert not kernel.out.any()
