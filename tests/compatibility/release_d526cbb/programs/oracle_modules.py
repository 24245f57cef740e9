"""The oracle modules, used as the notebooks use them."""

import numpy as np
import torch
import torch.nn.functional as F

from ulpcheck import Contract
from ulpcheck.oracles.activations import relu
from ulpcheck.oracles.adamw import adamw
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.attention import scaled_dot_product_attention
from ulpcheck.oracles.bounded import Bounded, dot, where
from ulpcheck.oracles.convolution import conv, linear
from ulpcheck.oracles.formats import BFLOAT16, FLOAT16, FLOAT32, FORMATS
from ulpcheck.oracles.functions import either, exp, stored, with_gradient
from ulpcheck.oracles.gradients import gradients
from ulpcheck.oracles.losses import cross_entropy
from ulpcheck.oracles.moments import about_mean, total
from ulpcheck.oracles.norms import layer_norm
from ulpcheck.oracles.pooling import avg_pool
from ulpcheck.oracles.softmax import log_softmax, softmax, softmax_backward

U = 2.0**-24


def bounded(array, contract="standard", well_mixed=False):
    return Bounded.stored(array, Arithmetic(Contract.named(contract), FORMATS[array.dtype.name], well_mixed))


def check(formula, exact):
    """The value is exact, and the bound admits a float32 result without admitting much more."""
    ball, exact = formula.evaluate(), np.asarray(exact)
    assert formula.shape == exact.shape
    assert formula.ndim == exact.ndim
    assert np.allclose(ball.value, exact, rtol=1e-11, atol=1e-13)
    assert np.all(np.abs(exact.astype(np.float32) - ball.value) <= ball.error + U * np.abs(exact))
    assert np.all(ball.error < 1e-3)


assert (FLOAT32.unit, FLOAT16.largest, BFLOAT16.precision) == (U, 65504, 8)
assert BFLOAT16.round(np.array([1 + 2.0**-9, 1 + 3 * 2.0**-9])).tolist() == [1, 1 + 2.0**-7]

a, b = np.random.default_rng(0).uniform(-2, 2, (2, 3, 8)).astype(np.float32)
x, y = bounded(a), bounded(b)
tx, ty = torch.tensor(a).double(), torch.tensor(b).double()
target = np.array([0, 7, 3])

check((x * y + 1) / 2 - abs(x), (tx * ty + 1) / 2 - abs(tx))
check(exp(x).sum(-1), tx.exp().sum(-1, keepdim=True))
check(x @ y.T, tx @ ty.T)
check(dot(x, y, 1), (tx * ty).sum(1, keepdim=True))
check(where(x > 0, x, y)[1:, ::2], tx.where(tx > 0, ty)[1:, ::2])
check(relu(x), tx.relu())
check(softmax(x), tx.softmax(-1))
check(log_softmax(x, 0), tx.log_softmax(0))
check(softmax_backward(y, x), tx * (ty - (tx * ty).sum(-1, keepdim=True)))
check(layer_norm(x, (8,), y[0], y[1]), F.layer_norm(tx, (8,), ty[0], ty[1]))
check(linear(x, y), F.linear(tx, ty))
check(conv(x[None], y[None, :, :3]), F.conv1d(tx[None], ty[None, :, :3]))
check(avg_pool(x[None], 2, rank=1), F.avg_pool1d(tx[None], 2))
check(cross_entropy(x, Bounded.stored(target, x.arithmetic)), F.cross_entropy(tx, torch.tensor(target)))
check(scaled_dot_product_attention(x, y, y), F.scaled_dot_product_attention(tx, ty, ty))

zero = bounded(np.zeros_like(a))
check(adamw([x], [y], [zero], [zero], lr=0.5)["params"][0], tx * (1 - 0.005) - 0.5 * ty / (ty.abs() + 1e-8))

moments = about_mean(x, (1,), 1e-5)
check(moments.mean, tx.mean(1, keepdim=True))
check(moments.variance, tx.var(1, correction=0, keepdim=True))
check(moments.rstd, (tx.var(1, correction=0, keepdim=True) + 1e-5).rsqrt())

# Gradients: derived, and replaced.
(derived,) = gradients([(softmax(x), y)], [x])
check(derived, torch.autograd.functional.vjp(lambda each: each.softmax(-1), tx, ty)[1])
(replaced,) = gradients([(with_gradient(x * x, (x, lambda g, result: g * 3)), y)], [x])
check(replaced, 3 * ty)

# Rules of one's own, which are handed balls.
product = x * y
error = product.evaluate().error
assert np.all((U * np.abs(a * b) / 2 <= error) & (error <= 4 * U * np.abs(a * b)))
noise = total(product, (1,), lambda ball: ball.error).evaluate().value
assert np.allclose(np.asarray(noise, float), error.sum(1, keepdims=True), atol=0)

roundabout = (product + 1000) - 1000
assert np.all(either(product, roundabout).evaluate().error >= roundabout.evaluate().error)
assert np.all(roundabout.evaluate().error > 100 * error)
assert not np.any(product.exact().evaluate().error)

# What the contract and the storage format decide.
half = bounded(a.astype(np.float16))
assert np.all(stored(half * half).evaluate().error > 100 * (half * half).evaluate().error)
terms = np.random.default_rng(1).uniform(0, 1, 4096).astype(np.float32)
tree, walk, worst = (
    bounded(terms, *each).sum().evaluate().error.item() for each in [("strict",), ("standard", True), ()]
)
assert 0 < max(tree, walk) < worst / 10

print("done")
