"""The norms' exact values, their gradients, and the bounds' derived rules."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests.helpers import bounded, onnx_cases, ratios
from tests.operators.norms.norm_arrangements import sequential_welford
from ulpcheck.oracles import moments, norms
from ulpcheck.oracles.contracts import STRICT
from ulpcheck.oracles.engine.numbers import MP, MPMATH
from ulpcheck.oracles.gradients import gradients
from ulpcheck.oracles.rules.allowances import wider


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def trailing(attributes, x, weight, bias=None):
    shape = x.shape[attributes.get("axis", -1) :]
    return {"input": x, "normalized_shape": shape, "weight": weight} | (
        {} if bias is None else {"bias": bias}
    )


def batch(attributes, x, weight, bias, mean, var):
    tensors = {"input": x, "running_mean": mean, "running_var": var, "weight": weight, "bias": bias}
    # ONNX's momentum weighs the old statistics.
    return tensors | {
        "training": bool(attributes.get("training_mode")),
        "momentum": 1 - attributes.get("momentum", 0.9),
    }


def affine(attributes, x, weight, bias):
    groups = {"num_groups": attributes["num_groups"]} if "num_groups" in attributes else {}
    return {"input": x, "weight": weight, "bias": bias} | groups


@pytest.mark.parametrize(
    ("op_type", "operator", "arguments"),
    [
        ("LayerNormalization", "layer_norm", trailing),
        ("RMSNormalization", "rms_norm", trailing),
        ("BatchNormalization", "batch_norm", batch),
        ("GroupNormalization", "group_norm", affine),
        ("InstanceNormalization", "instance_norm", affine),
    ],
)
def test_onnx_agrees(op_type, operator, arguments):
    modules = {"batch_norm": "batch_normalization", "instance_norm": "instance_normalization"}
    cases = onnx_cases(op_type, modules.get(operator))
    assert len(cases) >= 2
    for attributes, inputs, outputs in cases:
        given = arguments(attributes, *inputs) | {"eps": attributes.get("epsilon", 1e-5)}
        results = {"output": outputs[0]}
        if given.get("training"):  # ONNX's running variance is the biased one, which torch's is not
            results["running_mean"] = outputs[1]
        assert ulpcheck.judge(operator, given, results, oracle="mpmath").verdict == "pass", attributes


def by_definition(x, axes, weight, bias, eps, centred=True, statistics=None):
    count = int(np.prod([x.shape[axis] for axis in axes]))
    mean = x.sum(axes, keepdims=True) / count if centred else 0
    variance = ((x - mean) ** 2).sum(axes, keepdims=True) / count
    mean, variance = statistics or (mean, variance)
    return (x - mean) / np.frompyfunc(MP.sqrt, 1, 1)(variance + MP.mpf(eps)) * weight + bias


MEAN, VAR = np.array([0.5, -1, 2, 0]), np.array([1.5, 0.25, 3, 1])
# The formula, the shape of its parameters, and its definition in plain mpmath, on an input of (2, 4, 3).
DEFINITIONS = {
    "layer_norm": (
        lambda x, w, b: norms.layer_norm(x, (4, 3), w, b, 0.1),
        (4, 3),
        lambda x, w, b: by_definition(x, (1, 2), w, b, 0.1),
    ),
    "rms_norm": (
        lambda x, w, b: norms.rms_norm(x, None, w, 0.1),
        (3,),
        lambda x, w, b: by_definition(x, (2,), w, 0, 0.1, centred=False),
    ),
    "batch_norm": (
        lambda x, w, b: norms.batch_norm(x, weight=w, bias=b, eps=0.1),
        (4,),
        lambda x, w, b: by_definition(x, (0, 2), w[:, None], b[:, None], 0.1),
    ),
    "batch_norm in inference": (
        lambda x, w, b: norms.batch_norm(x, bounded(MEAN), bounded(VAR), w, b, False, eps=0.1)["output"],
        (4,),
        lambda x, w, b: by_definition(
            x, (), w[:, None], b[:, None], 0.1, statistics=(MEAN[:, None], VAR[:, None])
        ),
    ),
    "group_norm": (
        lambda x, w, b: norms.group_norm(x, 2, w, b, 0.1),
        (4,),
        lambda x, w, b: (
            by_definition(x.reshape(2, 2, 6), (2,), 1, 0, 0.1).reshape(x.shape) * w[:, None] + b[:, None]
        ),
    ),
    "instance_norm": (
        lambda x, w, b: norms.instance_norm(x, weight=w, bias=b, eps=0.1),
        (4,),
        lambda x, w, b: by_definition(x, (2,), w[:, None], b[:, None], 0.1),
    ),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_values_and_gradients_against_mpmaths_derivative(name):
    formula, shape, definition = DEFINITIONS[name]
    shapes = [(2, 4, 3), shape, shape, (2, 4, 3)]
    *arrays, dy = (normal(*each, seed=seed, dtype=np.float64) for seed, each in enumerate(shapes))
    inputs, exact = [bounded(each) for each in arrays], [MPMATH.lift(each) for each in arrays]
    y = formula(*inputs)
    assert abs(y.evaluate(MPMATH).value - definition(*exact)).max() < 1e-40

    for which, gradient in enumerate(gradients([(y, bounded(dy))], inputs)):
        for index, analytic in np.ndenumerate(gradient.evaluate(MPMATH).value):

            def loss(value, which=which, index=index):
                moved = [each.copy() for each in exact]
                moved[which][index] = value
                return (definition(*moved) * dy).sum()

            assert abs(analytic - MP.diff(loss, exact[which][index])) < 1e-35


@pytest.mark.parametrize("operator", ["batch_norm", "instance_norm"])
def test_running_statistics_are_outputs(operator):
    x = np.array([[[1.0, 3.0]], [[5.0, 11.0]]])
    given = {"input": x, "running_mean": np.array([1.0]), "running_var": np.array([2.0]), "momentum": 0.25}
    unbiased = {"batch_norm": 56 / 3, "instance_norm": (2 + 18) / 2}[operator]
    right = {"running_mean": np.array([2.0]), "running_var": np.array([1.5 + unbiased / 4])}
    assert ulpcheck.judge(operator, given, right).verdict == "pass"
    assert (
        ulpcheck.judge(operator, given, {"running_var": right["running_var"] * (1 + 1e-13)}).verdict == "fail"
    )


def test_the_means_error_enters_the_variance_at_second_order():
    x = bounded(normal(4, 256) + 1000, STRICT)
    deviation = x - x.mean(-1)
    composed = (deviation * deviation).mean(-1).evaluate().error
    derived = moments.about_mean(x, (1,), 1e-5).variance.evaluate().error
    assert (derived < composed / 100).all()


@pytest.mark.parametrize("online", [True, False])
def test_welford_needs_the_online_switch(online):
    x = normal(8, 16) + np.float32(1000)
    variance = sequential_welford(torch.from_numpy(x))[1]
    found = moments.about_mean(bounded(x, STRICT.replace(online=online)), (1,), 1e-5)
    assert (ratios((variance + 1e-5).rsqrt(), found.rstd).max() <= 1) == online


@pytest.mark.parametrize("mean", [2**14, 2**18, 2**22, 2**23])
@pytest.mark.parametrize("order", ["random", "sorted", "two levels"])
def test_welfords_deviation_keeps_its_share_however_the_mean_drifts(mean, order):
    spread = normal(16, 2000) * 2
    spread = {"random": spread, "sorted": np.sort(spread), "two levels": np.sign(np.sort(spread))}[order]
    x = (spread + mean).astype(np.float32)
    found = sequential_welford(torch.from_numpy(x))[1].numpy()[:, 0]
    assert (np.sqrt(found) > moments.WELFORD_KEEPS * x.astype(np.float64).std(1)).all()


@pytest.mark.parametrize("centre", [0, 30])
@pytest.mark.parametrize("pattern", ["common", "outward", "inward", "random"])
def test_errors_already_in_the_input_are_carried(centre, pattern):
    x, w, dy, radius = (
        normal(6, 9, dtype=float) + centre,
        normal(9, dtype=float),
        normal(6, 9, seed=1, dtype=float),
        1e-3,
    )
    away = np.sign(x - x.mean(1, keepdims=True))
    signs = {"common": 1, "outward": away, "inward": -away, "random": np.sign(normal(6, 9, seed=2))}[pattern]
    moved = [torch.tensor(x + 0.999 * radius * np.float64(signs)), torch.tensor(w)]
    got = F.layer_norm(moved[0].requires_grad_(), (9,), moved[1].requires_grad_())
    inputs = [bounded(x).admitting(wider, radius, by="the test"), bounded(w)]
    y = norms.layer_norm(inputs[0], weight=inputs[1])

    results = [got.detach(), *torch.autograd.grad(got, moved, torch.tensor(dy))]
    worst = [
        ratios(*pair).max() for pair in zip(results, [y, *gradients([(y, bounded(dy))], inputs)], strict=True)
    ]
    assert max(worst) <= 1
    assert pattern == "common" or worst[0] > 0.3


@pytest.mark.parametrize("formula", [norms.layer_norm, norms.rms_norm])
def test_only_the_row_whose_squares_overflow_is_unbounded(formula):
    error = formula(bounded(np.float32([[1e19, -2e19, 3e19], [1, 2, 4]]))).evaluate().error
    assert np.isinf(error[0]).all()
    assert (error[1] < 1e-4).all()


def test_a_nan_must_fill_its_own_row_and_no_other():
    x = torch.tensor([[1, torch.nan, 3], [1, 2, 4]])
    y = F.layer_norm(x, (3,))
    assert ulpcheck.judge("layer_norm", {"input": x}, {"output": y}).verdict == "pass"
    assert ulpcheck.judge("layer_norm", {"input": x}, {"output": y.nan_to_num()}).verdict == "fail"
    assert ulpcheck.judge("layer_norm", {"input": x}, {"output": y * torch.nan}).verdict == "fail"


def test_right_values_where_libraries_went_wrong():
    x = np.float32([[[40000, 40001], [40002, 40003]]])
    right = np.float32([[[-3, -1], [1, 3]]]) / np.float32(np.sqrt(5))
    assert ulpcheck.judge("group_norm", {"input": x, "num_groups": 1}, {"output": right}).verdict == "pass"
    assert (
        ulpcheck.judge("group_norm", {"input": x, "num_groups": 1}, {"output": right * 1.2}).verdict == "fail"
    )

    ones = torch.ones(8192, 4, dtype=torch.bfloat16)
    given = {"input": ones, "bias": ones[0], "grad_output": ones}
    assert ulpcheck.judge("layer_norm", given, {"grad_bias": ones[0] * 8192}).verdict == "pass"
    assert ulpcheck.judge("layer_norm", given, {"grad_bias": ones[0] * 8128}).verdict == "fail"


@pytest.mark.parametrize(
    ("operator", "given", "message"),
    [
        ("layer_norm", {"normalized_shape": (3,)}, "last sizes"),
        ("layer_norm", {"normalized_shape": ()}, "a size, or a tuple"),
        (
            "layer_norm",
            {"weight": normal(3, 2)},
            r"weight has shape \(3, 2\), but these arguments need \(2,\)",
        ),
        ("rms_norm", {"eps": -1.0}, "0 or more"),
        ("group_norm", {"num_groups": 2}, "must divide the 3 channels"),
        ("batch_norm", {"training": False}, "inference needs them"),
        ("batch_norm", {"running_mean": normal(3)}, "come together"),
        ("batch_norm", {"input": normal(3)}, "batch, channels"),
        (
            "batch_norm",
            {"input": normal(1, 2), "running_mean": normal(2), "running_var": normal(2)},
            "two values",
        ),
        ("instance_norm", {"input": normal(2, 3)}, "batch, channels, length"),
    ],
)
def test_arguments_that_do_not_fit(operator, given, message):
    given = {"input": normal(4, 3, 2)} | given
    with pytest.raises(ValueError, match=message):
        ulpcheck.judge(operator, given, {"output": given["input"]})
