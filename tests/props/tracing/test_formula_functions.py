"""What a formula can call: each does as torch's does, has the right derivative, or names itself."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.zoo.parts import normal
from tests.helpers import AS_GIVEN, bounded
from ulpcheck import formula
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine import graph
from ulpcheck.oracles.engine.numbers import MP, MPMATH
from ulpcheck.oracles.gradients import gradients
from ulpcheck.props.operators import built_in
from ulpcheck.props.tracing.formulas import over_bounded

X, Y = (normal(2, 3, 4, dtype=torch.float64, seed=seed) for seed in (1, 2))
INDEX = torch.tensor([2, 0, 2, 1])

# Each runs on torch's tensors and on a formula's. The key starts with the function that it is there for.
AS_IN_TORCH = {
    "add": lambda x, y: 1 + x + y[0] + np.float32(2),
    "sub": lambda x, y: 1 - x - y[:, :1],
    "mul": lambda x, y: 0.3 * x * y * x,
    "mul by a constant tensor": lambda x, y: torch.arange(4.0) * x * torch.ones(3, 1),
    "div": lambda x, y: 2 / x / y[..., :1] / 3,
    "neg": lambda x, y: -(+x),
    "abs": lambda x, y: abs(x) + y.abs(),
    "pow": lambda x, y: x**3 + y**-2 + x**0 + abs(y) ** 1.5 + abs(x).pow(0.3),
    "pow of a number": lambda x, y: 10**x + abs(x) ** y,
    "square": lambda x, y: torch.square(x),
    "reciprocal": lambda x, y: x.reciprocal(),
    "sqrt": lambda x, y: abs(x).sqrt(),
    "rsqrt": lambda x, y: torch.rsqrt(abs(x)),
    "exp": lambda x, y: x.exp() + torch.exp(y),
    "exp2": lambda x, y: x.exp2(),
    "expm1": lambda x, y: torch.special.expm1(x),
    "log": lambda x, y: abs(x).log(),
    "log2": lambda x, y: abs(x).log2(),
    "log1p": lambda x, y: abs(x).log1p(),
    "erf": lambda x, y: x.erf(),
    "maximum": lambda x, y: torch.maximum(x, y) + torch.max(x, y[0]),
    "minimum": lambda x, y: x.minimum(y) + x.min(y[0]),
    "clamp": lambda x, y: x.clamp(-0.5, 0.5) + y.clamp(max=0.1) + torch.clip(y, min=0),
    "where": lambda x, y: torch.where(x > y, x, y[0] * y) + x.where(y > 0, 0.5),
    "where, by a constant": lambda x, y: torch.where(INDEX > 1, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 7),
    "gt": lambda x, y: x * (x > y),
    "ge": lambda x, y: x * (x >= x),
    "lt": lambda x, y: x * (x < 0.1) + y * (torch.zeros(4) < y),
    "le": lambda x, y: x * (x <= y),
    "eq": lambda x, y: y * (x == x.amax(-1, keepdim=True)),
    "ne": lambda x, y: y * (x != x[:1]),
    "logical_not": lambda x, y: x * ~(y > 0),
    "logical_and": lambda x, y: x * ((y > 0) & (x > 0)),
    "logical_or": lambda x, y: x * ((y > 0) | (x > 0)),
    "sum": lambda x, y: x.sum(-1) + y.sum() + x.sum((0, 2)) + y.sum(axis=2, keepdims=True)[..., 0],
    "mean": lambda x, y: x.mean(1) + y.mean() + torch.mean(x, dim=(1, 2), keepdim=True)[0],
    "amax": lambda x, y: x.amax(1) + y.max() + x.max(1).values + y.max(dim=1, keepdim=True)[0][:, 0],
    "amin": lambda x, y: x.amin((0, 1)) + y.min() + torch.min(x, 0).values,
    "var": lambda x, y: x.var(-1) + y.var(-1, correction=0),
    "std": lambda x, y: x.std(-1, keepdim=True),
    "matmul": lambda x, y: x @ y.mT + x @ y[0].T,
    "matmul of vectors": lambda x, y: x @ y[0, 0] + (y[0, :, 0] @ x)[:, :3] + x[0, 0] @ y[0, 0],
    "einsum": lambda x, y: torch.einsum("bik,bjk->jbi", x, y) + torch.einsum("bik,k->i", x, y[0, 0]),
    "reshape": lambda x, y: x.reshape(4, -1) + y.view((4, 6)),
    "permute": lambda x, y: x.permute(2, 0, 1) + y.permute((2, 0, 1)),
    "transpose": lambda x, y: x.transpose(0, -1)[0] + y[..., 0].t(),
    "unsqueeze": lambda x, y: x.unsqueeze(-2) + y[:, :, None],
    "squeeze": lambda x, y: x[:1, :1].squeeze() + y[:, :1].squeeze(1),
    "expand": lambda x, y: x[:, :1].expand(5, -1, 3, 4),
    "flatten": lambda x, y: x.flatten(1) + y.flatten()[:12],
    "unflatten": lambda x, y: x.unflatten(-1, (2, -1)),
    "split": lambda x, y: x.split(3, -1)[1] * y.split([1, 3], dim=2)[1],
    "chunk": lambda x, y: math.prod(x.chunk(2, dim=-1)),
    "unbind": lambda x, y: math.prod(x.unbind(1)) + math.prod(y)[0],
    "cat": lambda x, y: torch.cat([x, y[:, :1], x], 1),
    "concat": lambda x, y: torch.concat([x, y]),
    "stack": lambda x, y: torch.stack([x, y], -1),
    "flip": lambda x, y: x.flip([0, -1]),
    "repeat_interleave": lambda x, y: x.repeat_interleave(2, dim=1),
    "index_select": lambda x, y: x.index_select(1, INDEX) + y[:, INDEX] + x[..., [0, -1, 1, 1], :],
    "index_select by slices": lambda x, y: x[1, ::2, 1:] + y[..., -1, :3],
    "gather": lambda x, y: x.gather(1, INDEX.expand(2, 2, 4)),
    "tril": lambda x, y: x.tril(),
    "triu": lambda x, y: torch.triu(x, 1),
    "zeros_like": lambda x, y: x + torch.zeros_like(y),
    "ones_like": lambda x, y: x + torch.ones_like(y),
    "full_like": lambda x, y: x * torch.full_like(y, 3),
    "sin": lambda x, y: torch.sin(x) + y.cos(),
    "cumsum": lambda x, y: x.cumsum(-1) + y.cumprod(1),
    "remainder": lambda x, y: x % 2 + 7 // y.detach(),
    "a branch": lambda x, y: x * y if x.sum() > 0 else -x,
    "a mask as an index": lambda x, y: x[y > 0],
    "topk": lambda x, y: y.gather(-1, x.topk(2).indices) * x.sort().values[..., :2],
    "in place": lambda x, y: x.clone().mul_(2).add_(y, alpha=3),
    "sum of no axes": lambda x, y: x.sum([]) + y.amax([]),
    "var, by position": lambda x, y: x.var(False) + y.var(-1, unbiased=False),
    "a negative base": lambda x, y: x ** torch.tensor(2.0),
    "into a new tensor": lambda x, y: torch.zeros(2, 3, 4, dtype=x.dtype).copy_(x).index_add_(2, INDEX, y),
    "a float64 constant": lambda x, y: x @ torch.full((4,), 0.1, dtype=torch.float64),
    "detach": lambda x, y: x * y.detach(),
    "casts": lambda x, y: (x.double() * y).to(x.dtype).contiguous().type_as(y) * x.size(-1) * x.dim(),
}
OWN = {
    "either": lambda x, y: formula.either(x * (y + 1), x * y + x),
    "stored": lambda x, y: formula.stored(x * y),
    "saved": lambda x, y: formula.saved(x * y),
    "a built-in operator": lambda x, y: formula.rms_norm(x, weight=y[0, 0], eps=0.5),
}
# Positional arguments, so that their order is checked too.
BUILT_IN = {
    "softmax": lambda x, y: F.softmax(x, 1) + y.softmax(0),
    "log_softmax": lambda x, y: F.log_softmax(x, dim=-1) + torch.log_softmax(y, 1),
    "logsumexp": lambda x, y: x.logsumexp(1, True),
    "cross_entropy": lambda x, y: F.cross_entropy(
        x, INDEX.expand(2, 4), ignore_index=0, label_smoothing=0.25
    ),
    "nll_loss": lambda x, y: F.nll_loss(x, INDEX.expand(2, 4), reduction="none"),
    "layer_norm": lambda x, y: F.layer_norm(x, (4,), y[0, 0], y[0, 1], 0.5),
    "rms_norm": lambda x, y: F.rms_norm(x, [4], y[0, 0], 0.5),
    "group_norm": lambda x, y: F.group_norm(x, 3, y[0, :, 0], y[1, :, 0], 0.5),
    "batch_norm": lambda x, y: F.batch_norm(x, None, None, y[0, :, 0], y[1, :, 0], True, 0.1, 0.5),
    "instance_norm": lambda x, y: F.instance_norm(x, weight=y[0, :, 0], eps=0.5),
    "activations": lambda x, y: F.silu(x) + F.gelu(y, approximate="tanh") + F.relu(x) + F.softplus(y, 2),
    "methods": lambda x, y: x.sigmoid() + y.tanh() + torch.tanh(x) + F.sigmoid(y),
    "linear": lambda x, y: F.linear(x, y[0], y[1, :, 0]),
    "conv1d": lambda x, y: F.conv1d(x, y[..., :2], y[:, 0, 0], 2, 1, 1, 1),
    "conv_transpose1d": lambda x, y: F.conv_transpose1d(x, y.transpose(0, 1), None, 2, 1, 0, 1, 3),
    "pooling": lambda x, y: F.max_pool1d(x, 2, 1, 1) + F.avg_pool1d(y, 2, 1, 1, False, False),
    "adaptive pooling": lambda x, y: F.adaptive_avg_pool1d(x, 3) + F.adaptive_max_pool1d(y, 3),
    "attention": lambda x, y: F.scaled_dot_product_attention(x, y, x * y, None, 0.0, True),
    "attention, masked": lambda x, y: F.scaled_dot_product_attention(
        x, y, y, (x[..., :3] > 0) | (INDEX[:3] < 1)
    ),
}
TORCH = AS_IN_TORCH | BUILT_IN


def test_every_built_in_operator_can_be_called():
    assert {*built_in()} <= set(dir(formula))


@pytest.mark.parametrize("name", TORCH)
def test_values_and_gradients_are_torchs(name):
    leaves = [X.clone().requires_grad_(), Y.clone().requires_grad_()]
    wanted = TORCH[name](*leaves)
    upstream = normal(*wanted.shape, dtype=torch.float64, seed=3)
    slopes = torch.autograd.grad(wanted, leaves, upstream, materialize_grads=True)

    x, y = bounded(X), bounded(Y)
    result = over_bounded(TORCH[name], x=x, y=y)
    for got, right in zip(
        [result, *gradients([(result, bounded(upstream))], [x, y])], [wanted, *slopes], strict=True
    ):
        assert got.shape == right.shape
        np.testing.assert_allclose(got.evaluate().value.astype(float), right.detach(), rtol=1e-11, atol=1e-12)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", [each for each in AS_IN_TORCH | OWN if each not in ("detach", "a branch")])
def test_reverse_mode_is_mpmaths_numerical_derivative(name):
    function, x, y = (AS_IN_TORCH | OWN)[name], bounded(X.float()), bounded(Y.float())
    result = over_bounded(function, x=x, y=y)
    upstream = bounded(normal(*result.shape, seed=3))
    slopes = [each.evaluate(MPMATH).value for each in gradients([(result, upstream)], [x, y])]
    directions = [MPMATH.lift(normal(*X.shape, seed=seed).numpy()) for seed in (4, 5)]

    def moved(start, direction, step):
        value = start.evaluate(MPMATH).value + step * direction
        return Bounded(graph.Leaf(AS_GIVEN, start.arithmetic, value))

    def loss(step):
        there = over_bounded(function, x=moved(x, directions[0], step), y=moved(y, directions[1], step))
        return (there * upstream).sum().evaluate(MPMATH).value.item()

    derived = sum((slope * direction).sum() for slope, direction in zip(slopes, directions, strict=True))
    assert abs(derived) > 1e-3
    assert abs(derived - MP.diff(loss, 0, h=MP.ldexp(1, -60))) < 1e-25 * abs(derived)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.half(), "a cast to torch.float16"),
        (lambda x: x.to(torch.float16), "a cast to torch.float16"),
        (lambda x: x.sum(dtype=torch.float16), "a cast to torch.float16"),
        (lambda x: F.dropout(x), r"draws random numbers.*test_formula_functions.py:\d+"),
        (lambda x: torch.linalg.qr(x), r"linalg_qr is not supported.*test_formula_functions.py:\d+"),
        (lambda x: np.exp(x), "takes computed numbers out of torch"),
        (lambda x: math.exp(x), "only one element tensors"),
        (lambda x: torch.autograd.grad(x.sum(), x), "cannot run a backward pass"),
        (lambda x: formula.rms_norm(x, epsilon=1), "rms_norm takes only"),
        (lambda x: max(x, 0), "more than one value is ambiguous"),
        (lambda x: x[x], "indices must be"),
        (lambda x: ~x, "only implemented on integer and Boolean"),
        (lambda x: torch.einsum("ijj->i", x), "einsum"),
        (lambda x: formula.either(x, x.sum(-1, keepdim=True)), "spellings of one value"),
    ],
)
def test_what_is_unsupported_is_named(function, named):
    with pytest.raises(formula.UnsupportedFormula, match=named):
        over_bounded(function, x=bounded(X))


def test_a_cast_to_storage_is_a_rounding():
    def bound(function):
        return over_bounded(function, x=bounded(X.bfloat16())).evaluate().error

    assert (bound(lambda x: x.float().exp().to(x.dtype)) == bound(lambda x: formula.stored(x.exp()))).all()
    assert (bound(lambda x: formula.stored(x.exp())) > 100 * bound(lambda x: x.exp())).all()


def test_either_admits_the_gradient_of_each_spelling():
    def bound(function):
        x = bounded(X.float())
        return gradients([(over_bounded(function, x=x), bounded(Y.float()))], [x])[0].evaluate().error

    def sharp(x):
        return x * x

    def blunt(x):
        return (x + 1000) * x - 1000 * x

    np.testing.assert_allclose(bound(lambda x: formula.either(sharp(x), blunt(x))), bound(blunt), rtol=1e-3)
    assert (bound(blunt) > 10 * bound(sharp)).all()
