"""The layers' oracles: their values against ONNX's cases, and their gradients against mpmath's."""

from functools import partial

import numpy as np
import pytest
import torch

import ulpcheck
from tests.helpers import AS_GIVEN, bounded, onnx_cases
from ulpcheck.oracles import activations, convolution, pooling
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.graph import Leaf
from ulpcheck.oracles.engine.numbers import MP, MPMATH
from ulpcheck.oracles.gradients import gradients
from ulpcheck.oracles.parts.windows import Slide, sliding
from ulpcheck.props.operators.concat import concat


def onnx_slides(attributes, sizes, kernel):
    """ONNX may pad the two ends of an axis differently, which torch's arguments cannot say."""
    rank, mode = len(sizes), attributes.get("auto_pad", b"NOTSET")
    pads, slides = attributes.get("pads", [0] * 2 * rank), []
    for axis, (size, taps) in enumerate(zip(sizes, kernel, strict=True)):
        steps = [attributes.get(name, [1] * rank)[axis] for name in ("strides", "dilations")]
        slide = Slide(taps, *steps, pads[axis], pads[rank + axis], bool(attributes.get("ceil_mode")))
        if mode.startswith(b"SAME"):
            total = max(slide.covered(-(-size // slide.stride)) - size, 0)
            before = (total + (mode == b"SAME_LOWER")) // 2
            slide = slide._replace(before=before, after=total - before)
        slides.append(slide)
    return slides


def padded(x, slides, fill):
    return np.pad(x, [(0, 0), (0, 0), *((each.before, each.after) for each in slides)], constant_values=fill)


def agrees(formula, expected, written_to=0.0):
    """Within the bound, and the digits to which ONNX's source spells the answer."""
    ball = formula.evaluate()
    return (
        ball.value.shape == expected.shape and (abs(ball.value - expected) <= ball.error + written_to).all()
    )


def test_onnxs_convolutions():
    cases = onnx_cases("Conv")
    assert len(cases) >= 6
    for attributes, (x, weight), (y,) in cases:
        _, stride, dilation, before, after, _ = zip(
            *onnx_slides(attributes, x.shape[2:], weight.shape[2:]), strict=True
        )
        assert before == after
        inputs = {"input": x, "weight": weight, "stride": stride, "padding": before, "dilation": dilation}
        assert ulpcheck.judge("conv2d", inputs, {"output": y}, contract="strict").verdict == "pass"


def test_onnxs_transposed_convolutions():
    cases = onnx_cases("ConvTranspose")
    assert len(cases) >= 11
    for attributes, (x, weight), (y,) in cases:
        slides = onnx_slides({**attributes, "auto_pad": b"NOTSET"}, x.shape[2:], weight.shape[2:])
        _, stride, dilation, before, _, _ = zip(*slides, strict=True)
        # Where ONNX asks for an output's shape, what is more is output_padding, and what is less is cut off.
        sizes = zip(slides, x.shape[2:], y.shape[2:], strict=True)
        extra = [max(wanted - slide.covered(size), 0) for slide, size, wanted in sizes]
        full = convolution.conv_transpose(
            bounded(x), bounded(weight), None, stride, before, extra, attributes.get("group", 1), dilation
        )
        assert agrees(full[tuple(map(slice, y.shape))], y), attributes


def test_onnxs_max_pools():
    cases = onnx_cases("MaxPool")
    assert len(cases) >= 17
    for attributes, (x,), (y, *_) in cases:
        x, slides = x.astype(np.float32), onnx_slides(attributes, x.shape[2:], attributes["kernel_shape"])
        kernel, stride, dilation, before, after, (ceil_mode, *_) = zip(*slides, strict=True)
        if before != after or any(each.before > each.taps // 2 for each in slides):
            x, before = padded(x, slides, -np.inf), 0
        formula = pooling.max_pool(bounded(x), kernel, stride, before, dilation, ceil_mode, rank=len(kernel))
        assert agrees(formula, y), attributes


def test_onnxs_average_pools():
    cases = onnx_cases("AveragePool")
    assert len(cases) >= 19
    for attributes, (x,), (y,) in cases:
        slides = onnx_slides(attributes, x.shape[2:], attributes["kernel_shape"])
        kernel, stride, dilation, before, after, (ceil_mode, *_) = zip(*slides, strict=True)
        counts_padding = bool(attributes.get("count_include_pad"))
        if before == after and set(dilation) == {1} and all(each.before <= each.taps // 2 for each in slides):
            arguments = kernel, stride, before, ceil_mode, counts_padding
            formula = pooling.avg_pool(bounded(x), *arguments, rank=len(kernel))
        else:  # beyond torch's arguments, but not beyond the windows
            if counts_padding:  # ONNX's reference counts the overhang of a dilated window as well
                sizes = list(zip(slides, x.shape[2:], strict=True))
                overhangs = [max(each.covered(each.count(size)) - size, 0) for each, size in sizes]
                slides = [
                    each._replace(after=each.after + more)
                    for each, more in zip(slides, overhangs, strict=True)
                ]
                x, slides = padded(x, slides, 0), [each._replace(before=0, after=0) for each in slides]
            windows = sliding(x.shape[2:], slides)
            totals = windows.gather(bounded(x).reshape(*x.shape[:2], -1), 0).sum(-1, keepdim=False)
            formula = (totals / windows.inside.sum(1)).reshape(*x.shape[:2], *windows.outputs)
        is_spelt_out = np.array_equal(y, y.astype(np.float64).round(4).astype(y.dtype))
        assert agrees(formula, y, 1e-4 * is_spelt_out), attributes


@pytest.mark.parametrize(("theirs", "ours"), [("GlobalAveragePool", "avg"), ("GlobalMaxPool", "max")])
def test_onnxs_global_pools(theirs, ours):
    cases = onnx_cases(theirs)
    assert len(cases) >= 2
    for _, (x,), (y,) in cases:
        name = f"adaptive_{ours}_pool{x.ndim - 2}d"
        assert ulpcheck.judge(name, {"input": x, "output_size": 1}, {"output": y}).verdict == "pass"


FORMULAS = {
    "linear": (convolution.linear, (2, 2, 3), (4, 3), (4,)),
    "conv1d": (partial(convolution.conv, padding="same", dilation=3), (2, 2, 5), (3, 2, 2), (3,)),
    "conv2d": (
        partial(convolution.conv, stride=(2, 1), padding=1, groups=2),
        (1, 4, 4, 2),
        (2, 2, 3, 2),
        (2,),
    ),
    "conv3d": (partial(convolution.conv, stride=2, dilation=(1, 2, 1)), (2, 3, 4, 2), (2, 2, 2, 2, 1)),
    "conv_transpose": (
        partial(convolution.conv_transpose, stride=(2, 1), padding=1, output_padding=1, groups=2, dilation=2),
        (1, 2, 2, 3),
        (2, 2, 2, 2),
        (4,),
    ),
    "max_pool": (
        partial(pooling.max_pool, kernel_size=3, stride=2, padding=1, ceil_mode=True, rank=2),
        (2, 4, 5),
    ),
    "avg_pool": (
        partial(pooling.avg_pool, kernel_size=3, stride=2, padding=1, ceil_mode=True, rank=2),
        (2, 4, 5),
    ),
    "adaptive_max_pool": (partial(pooling.adaptive_max_pool, output_size=(3, 4), rank=2), (2, 5, 3)),
    "adaptive_avg_pool": (partial(pooling.adaptive_avg_pool, output_size=(2, None, 4), rank=3), (1, 5, 2, 3)),
    "concat": (lambda *parts: concat(list(parts), 0), (2, 3), (1, 3)),
    "softplus": (partial(activations.softplus, beta=0.5, threshold=1.0), (24,)),
    "tanh gelu": (partial(activations.gelu, approximate="tanh"), (24,)),
    **{name: (getattr(activations, name), (24,)) for name in ("relu", "sigmoid", "tanh", "gelu", "silu")},
}


@pytest.mark.parametrize("name", FORMULAS)
def test_each_gradient_is_mpmaths_numerical_derivative(name):
    (formula, *shapes), random = FORMULAS[name], np.random.default_rng(0)
    inputs = [bounded(random.normal(size=shape) * 3) for shape in shapes]
    output = formula(*inputs)
    upstream = random.normal(size=output.shape)
    for position, gradient in enumerate(gradients([(output, bounded(upstream))], inputs)):
        point = inputs[position].evaluate(MPMATH).value
        direction = MPMATH.lift(random.normal(size=gradient.shape))

        def loss(step, position=position, point=point, direction=direction):
            moved = list(inputs)
            moved[position] = Bounded(Leaf(AS_GIVEN, output.arithmetic, point + direction * step))
            return (formula(*moved).evaluate(MPMATH).value * upstream).sum()

        analytic = (gradient.evaluate(MPMATH).value * direction).sum()
        assert abs(MP.diff(loss, 0, h=2.0**-60) - analytic) < 1e-25 * abs(analytic)


@pytest.mark.parametrize(
    ("name", "options", "exact"),
    [
        ("sigmoid", {}, lambda x: 1 / (1 + MP.exp(-x))),
        ("tanh", {}, MP.tanh),
        ("softplus", {"beta": 2.0}, lambda x: x if x > 10 else MP.log1p(MP.exp(2 * x)) / 2),
        ("gelu", {}, lambda x: x * MP.ncdf(x)),
        ("silu", {}, lambda x: x / (1 + MP.exp(-x))),
    ],
)
def test_an_activations_value_is_its_definition(name, options, exact):
    x = np.array([-700, -31, -9.5, -1, -1e-9, 0, 0.3, 5, 12, 31, 800])
    values = getattr(activations, name)(bounded(x), **options).evaluate(MPMATH).value
    assert all(abs(got - exact(MP.mpf(each))) < 1e-40 for got, each in zip(values, x, strict=True))


@pytest.mark.parametrize(
    ("name", "shapes", "options", "complaint"),
    [
        ("conv2d", [(1, 3, 4, 4), (2, 2, 1, 1)], {}, "input has 3 channels, but weight and groups need 2"),
        ("conv2d", [(1, 2, 4, 4), (2, 2, 1)], {}, "weight must have 4 axes"),
        ("conv2d", [(4, 4), (2, 2, 1, 1)], {}, "2 spatial size"),
        ("conv1d", [(1, 2, 4), (3, 1, 1)], {"groups": 2}, "a multiple of groups=2"),
        ("conv1d", [(1, 1, 2), (1, 1, 3)], {}, "no window of size"),
        ("conv1d", [(1, 1, 4), (1, 1, 3), (2,)], {}, "bias has shape"),
        ("conv1d", [(1, 1, 4), (1, 1, 3)], {"padding": "same", "stride": 2}, "needs a stride of 1"),
        ("conv2d", [(1, 1, 4, 4), (1, 1, 3, 3)], {"stride": (1, 1, 1)}, "or a tuple of 2"),
        (
            "conv_transpose1d",
            [(1, 1, 4), (1, 1, 3)],
            {"output_padding": 1},
            "smaller than stride or dilation",
        ),
        ("conv_transpose1d", [(1, 1, 1), (1, 1, 1)], {"padding": 1}, "leaves no output"),
        ("linear", [(2, 3), (3, 2)], {}, r"\(out, in\)"),
        ("max_pool1d", [(1, 1, 4)], {"kernel_size": 2, "padding": 2}, "at most half"),
        ("avg_pool2d", [(1, 4, 4)], {"kernel_size": 2, "divisor_override": 0}, "other than 0"),
        ("adaptive_avg_pool2d", [(1, 4, 4)], {"output_size": (2,)}, "one number or 2 of them"),
        ("adaptive_max_pool1d", [(1, 1, 0)], {"output_size": 1}, "nothing to pool"),
        ("softplus", [(2,)], {"beta": 0}, "must not be 0"),
    ],
)
def test_arguments_that_do_not_fit_are_named(name, shapes, options, complaint):
    tensors = dict(zip(["input", "weight", "bias"], map(torch.ones, shapes), strict=False))
    with pytest.raises(ValueError, match=complaint):
        ulpcheck.judge(name, tensors | options, {"output": torch.ones(1)})
