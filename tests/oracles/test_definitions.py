"""Each family's admitted algorithms have the value of its plain definition, and no smaller a bound."""

import itertools
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import in_format
from tests.oracles import definitions
from ulpcheck.oracles import (
    activations,
    adamw,
    attention,
    convolution,
    functions,
    losses,
    norms,
    pooling,
    softmax,
)
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded, where
from ulpcheck.oracles.contracts import CONTRACTS, STANDARD
from ulpcheck.oracles.engine.graph import in_order
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.oracles.gradients import gradients
from ulpcheck.oracles.parts.loss_rows import Batch
from ulpcheck.oracles.parts.windows import Slide, sliding
from ulpcheck.oracles.rules import selection
from ulpcheck.props import operators
from ulpcheck.props.cases.case import build
from ulpcheck.props.cases.plan import Space
from ulpcheck.props.search.boundary import boundary_draws

ROWS, IMAGE, HEADS = (4, 7), (2, 3, 7), (2, 5, 4)
TARGET = np.array([6, 0, -100, 3])
WINDOWS = sliding((7,), [Slide(3, stride=2, before=1, after=1)])
STEP = {"step": 3, "lr": 0.1, "betas": (0.75, 0.875), "eps": 2.0**-20, "weight_decay": 0.5}


def loss(name, reduction, smoothing=0.0, weighted=False, soft=False):
    def arguments(x, other):
        target = definitions.plain_softmax(other).exact() if soft else x.constant(TARGET)
        return target, abs(other[0]).detach() if weighted else None

    def plain(x, other):
        target, weight = arguments(x, other)
        batch = Batch(x, target, weight, -100, reduction)
        if name == "nll_loss":
            return definitions.plain_nll_loss(x, batch)
        return definitions.plain_cross_entropy(x, target, batch, smoothing)

    def admitted(x, other):
        options = {"label_smoothing": smoothing} if smoothing else {}
        return getattr(losses, name)(x, *arguments(x, other), reduction=reduction, **options)

    return plain, admitted, [ROWS, ROWS]


def optimiser(position, name):
    def plain(w, g, m, v):
        return definitions.plain_adamw(w, g, m, v, **STEP)[position].detach()

    def admitted(w, g, m, v):
        return adamw.adamw([w], [g], [m], [v], **STEP)[name][0].detach()

    return plain, admitted, [ROWS] * 4


def channel(each):
    return each.reshape(1, -1, 1)


def causal(x):
    return where(x.constant(np.tril(np.ones((5, 5), bool))), 0, -math.inf)


# The definition, the oracle, and the shapes of their tensors.
FAMILIES = {
    "softmax": (definitions.plain_softmax, softmax.softmax, [ROWS]),
    "log_softmax": (definitions.plain_log_softmax, softmax.log_softmax, [ROWS]),
    "softmax_backward": (definitions.plain_softmax_backward, softmax.softmax_backward, [ROWS, ROWS]),
    "logsumexp": (definitions.plain_logsumexp, partial(losses.logsumexp, keepdim=True), [ROWS]),
    **{
        f"{name}-{reduction}-{'-'.join(options)}": loss(name, reduction, **options)
        for reduction in ("none", "sum", "mean")
        for name, options in [
            ("nll_loss", {}),
            ("nll_loss", {"weighted": True}),
            ("cross_entropy", {}),
            ("cross_entropy", {"weighted": True, "smoothing": 0.25}),
            ("cross_entropy", {"soft": True}),
            ("cross_entropy", {"soft": True, "weighted": True, "smoothing": 0.25}),
        ]
    },
    "layer_norm": (
        lambda x, w, b: definitions.plain_norm(x, (1,), 1e-5, w, b),
        lambda x, w, b: norms.layer_norm(x, 7, w, b),
        [ROWS, (7,), (7,)],
    ),
    "rms_norm": (
        lambda x, w: definitions.plain_norm(x, (1,), 1e-5, w, centred=False),
        lambda x, w: norms.rms_norm(x, 7, w, 1e-5),
        [ROWS, (7,)],
    ),
    **{
        name: (
            lambda x, w, b, axes=axes: definitions.plain_norm(x, axes, 1e-5, channel(w), channel(b)),
            lambda x, w, b, oracle=oracle: oracle(x, weight=w, bias=b),
            [IMAGE, (3,), (3,)],
        )
        for name, axes, oracle in [
            ("batch_norm", (0, 2), norms.batch_norm),
            ("instance_norm", (2,), norms.instance_norm),
            ("group_norm", (1, 2), partial(norms.group_norm, num_groups=1)),
        ]
    },
    **{
        name: (getattr(definitions, f"plain_{name}"), getattr(activations, name), [ROWS])
        for name in ("relu", "sigmoid", "softplus", "gelu", "silu")
    },
    "tanh": (functions.tanh, activations.tanh, [ROWS]),
    "gelu-tanh": (
        *(partial(each, approximate="tanh") for each in (definitions.plain_gelu, activations.gelu)),
        [ROWS],
    ),
    "linear": (definitions.plain_linear, convolution.linear, [ROWS, (3, 7), (3,)]),
    "conv": (
        partial(definitions.plain_conv, windows=WINDOWS),
        partial(convolution.conv, stride=2, padding=1),
        [IMAGE, (5, 3, 3), (5,)],
    ),
    "max_pool": (
        lambda x: definitions.plain_max_pool(x, WINDOWS),
        lambda x: pooling.max_pool(x, 3, 2, 1, rank=1),
        [IMAGE],
    ),
    "avg_pool": (
        lambda x: definitions.plain_avg_pool(x, WINDOWS, np.asarray(3)),
        lambda x: pooling.avg_pool(x, 3, 2, 1, rank=1),
        [IMAGE],
    ),
    "attention": (
        partial(definitions.plain_attention, scale=0.3),
        partial(attention.scaled_dot_product_attention, scale=0.3),
        [HEADS] * 3,
    ),
    "attention-causal": (
        lambda q, k, v: definitions.plain_attention(q, k, v, 0.5, causal(q)),
        partial(attention.scaled_dot_product_attention, is_causal=True),
        [HEADS] * 3,
    ),
    **{f"adamw-{name}": optimiser(at, name) for at, name in enumerate(["params", "exp_avgs", "exp_avg_sqs"])},
}


def same_values(first, second):
    np.testing.assert_allclose(first.value.astype(float), second.value.astype(float), rtol=1e-9, atol=1e-12)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=settings().max_examples // 5)
@given(
    dtype=st.sampled_from(["float32", "bfloat16"]),
    contract=st.sampled_from(["standard", "strict"]),
    scale=st.sampled_from([1, 4, 0.125]),
    seed=st.integers(0, 2**16),
)
def test_the_oracle_has_its_definitions_value_and_no_smaller_a_bound(family, dtype, contract, scale, seed):
    definition, oracle, shapes = FAMILIES[family]
    random, arithmetic = np.random.default_rng(seed), Arithmetic(CONTRACTS[contract], FORMATS[dtype])

    def tensor(shape, form=np.asarray):
        return Bounded.stored(in_format(form(random.normal(size=shape) * scale), dtype), arithmetic)

    # AdamW's fourth tensor is a second moment.
    inputs = [tensor(shape, np.abs if position == 3 else np.asarray) for position, shape in enumerate(shapes)]
    results = definition(*inputs), oracle(*inputs)
    plain, admitted = (each.evaluate() for each in results)
    same_values(plain, admitted)
    assert (admitted.errors >= plain.errors * (1 - 1e-4)).all(), (plain.errors / admitted.errors).max()

    upstream = tensor(plain.value.shape)
    for pair in zip(*(gradients([(each, upstream)], inputs) for each in results), strict=True):
        same_values(*(each.evaluate() for each in pair))


def choices(operator, dtype):
    """Each node that admits several algorithms, in the operator's first few ordinary cases."""
    # Past a low threshold, softplus works out a slope from its output that it then does not select.
    varied = [each.name for each in operator.arguments if each.name != "threshold"]
    space = Space(operator, {"": dtype}, operator.differentiable, varied=varied)
    for draw in itertools.islice(boundary_draws(space), 7):
        results = build(operator, replace(draw.recipe, seed=1)).expected(STANDARD).values()
        nodes = in_order([each.node for each in results], lambda node: node.operands)
        yield from (node for node in nodes if node.primitive == selection.either)


@pytest.mark.parametrize(
    "name",
    [
        *("softmax", "log_softmax", "softmax_backward", "nll_loss", "cross_entropy", "logsumexp"),
        *("layer_norm", "rms_norm", "instance_norm", "sigmoid", "tanh", "softplus", "silu"),
        "scaled_dot_product_attention",
    ],
)
def test_every_admitted_algorithm_has_a_name_and_the_same_value(name):
    nodes = list(choices(operators.find(name), "bfloat16"))
    assert nodes
    for node in nodes:
        assert len(node.params["admits"].split(" or ")) == len(node.operands) - 1
        chosen = Bounded(node).evaluate()
        for algorithm in (Bounded(each).expand(node.shape).evaluate() for each in node.operands):
            same_values(chosen, algorithm)
            assert (chosen.errors >= algorithm.errors).all()
