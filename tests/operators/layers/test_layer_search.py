"""The layers' plans: what they draw, and the kernels and faults that they are run on."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from benchmarks.zoo import CORRECT
from ulpcheck.oracles.parts import windows
from ulpcheck.props import operators
from ulpcheck.props.cases.case import build
from ulpcheck.props.cases.sizes import BUDGET
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.search.strategies import random_draws
from ulpcheck.report.model import Report
from ulpcheck.runs import running
from ulpcheck.runs.jobs import jobs


def job_for(name, kernel=None, **settings):
    (job,) = jobs(operators.find(name), kernel, **settings)
    return job


def searched(name, kernel=None, examples=0, **settings):
    return Report(
        0, [running.run(job_for(name, kernel, **settings), Budget(examples, is_brief=True), seed=0)], {}
    )


def recipes(name, brief=True, **settings):
    return [each.recipe for each in boundary_draws(job_for(name, **settings).space, brief)]


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("conv2d_unfold_matmul", "bfloat16"),
        ("conv2d_tap_loop", "float32"),
        ("conv_transpose1d_scatter", "float64"),
        ("max_pool2d_last_tie", "float16"),
        ("max_pool2d_even_split", "float32"),
    ],
)
def test_kernels_written_another_way_pass(name, dtype, examples):
    report = searched(CORRECT[name].operator, CORRECT[name].kernel, examples, dtype=dtype)
    assert report.verdict == "pass", str(report)


def test_max_pooling_by_padding_and_amax_passes(examples):
    def kernel(x, kernel_size, padding=0):
        (taps,), (side,) = np.ravel(kernel_size), np.ravel(padding)
        return F.pad(x, (side, side), value=-math.inf).unfold(-1, taps, taps).amax(-1)

    report = searched("max_pool1d", kernel, examples)
    assert report.verdict == "pass", str(report)


def test_a_kernel_may_refuse_padding_by_name_but_not_by_number():
    def kernel(input, weight, padding=0, *, refused=str):
        if isinstance(padding, refused):
            raise TypeError("no such padding")
        return CORRECT["conv1d_unfold_matmul"].kernel(input, weight, padding=padding)

    report = searched("conv1d", kernel)
    assert (report.verdict, report.skipped > 0) == ("pass", True)
    assert searched("conv1d", lambda x, w, padding=0: kernel(x, w, padding, refused=tuple)).verdict == "fail"


@pytest.mark.thorough
def test_torchs_own_loops_pass_without_onednn(examples):
    (reference,) = [each for each in operators.find("conv2d").references if each.name == "no-onednn"]
    with reference.context():
        assert not torch.backends.mkldnn.enabled
    report = searched("conv2d", reference, examples)
    assert report.verdict == "pass", str(report)


@pytest.mark.thorough
@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="a fault of x86 code")
@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="seen in torch 2.13")
def test_the_search_finds_the_overrun_in_onednn_and_goes_on():
    report = searched("conv2d", examples=20)
    assert [finding.known for finding in report.known] == ["conv-pointwise-corrupts-heap"]
    assert report.verdict == "pass"
    assert report.cases == len(recipes("conv2d")) + 20


@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d"])
def test_the_unfolded_windows_fit_the_budget(name):
    for recipe in recipes(name, brief=False):
        x, weight, y = (recipe.tensors[each].shape for each in ("input", "weight", "grad_output"))
        unfolded = x[0] * max(x[1] * math.prod(y[2:]), y[1] * math.prod(x[2:])) * math.prod(weight[2:])
        assert unfolded <= BUDGET, recipe


def test_convolutions_cover_the_blocks_of_channels_and_every_option():
    space = job_for("conv2d").space
    more = random_draws(space, Budget().draws(space.operator.sampling.breadth), 0)
    drawn = recipes("conv2d", brief=False) + [each.recipe for each in more]
    assert {7, 8, 9, 15, 16, 17, 32, 33} <= {each.tensors["weight"].shape[0] for each in drawn}
    assert {7, 8, 9, 15, 16, 17, 32, 33} <= {each.tensors["weight"].shape[1] for each in drawn}
    assert any(each.options["groups"] > 1 and each.tensors["weight"].shape[1] == 1 for each in drawn)
    slides = [
        windows.slides(2, 2, *(each.options[name] for name in ("stride", "padding", "dilation")))
        for each in drawn
    ]
    for field in ("stride", "dilation", "before", "after"):
        assert any(getattr(rows, field) != getattr(columns, field) for rows, columns in slides)


@pytest.mark.parametrize(
    ("name", "shape", "fixed"),
    [
        ("conv2d", {"input": (None, 24, 9, 9)}, {}),
        ("conv2d", {"weight": (6, 1, 3, 3)}, {"groups": 3, "padding": "same"}),
        ("conv1d", {"input": (3, None)}, {"stride": 5}),
        ("conv_transpose2d", {"weight": (4, 2, 4, 4)}, {"output_padding": 1}),
        ("linear", {"weight": (5,)}, {}),
        ("max_pool2d", {"input": (1, 2, 2, 2)}, {}),
        ("avg_pool1d", {"input": (None, None, 40)}, {"kernel_size": 40, "stride": 1}),
        ("adaptive_avg_pool2d", {"input": (3, 7, 7)}, {"output_size": (None, 1)}),
        ("concat", {"tensors": (2, None, 3)}, {"dim": 1}),
    ],
)
def test_pinned_shapes_and_fixed_options_are_kept(name, shape, fixed):
    ((tensor, pin),) = shape.items()
    drawn = recipes(name, shape=shape, fixed=fixed)
    assert len(drawn) > 10
    for recipe in drawn:
        sizes = next(each.shape for key, each in recipe.tensors.items() if key.startswith(tensor))
        assert all(wanted in (None, size) for wanted, size in zip(pin, sizes, strict=True))
        assert fixed.items() <= recipe.options.items()


def test_options_that_fit_no_case_are_misuse():
    with pytest.raises(ValueError, match="at most half"):
        ulpcheck.verify("max_pool1d", fixed={"kernel_size": 2, "padding": 2})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_activation_meets_every_finite_half_precision_number(dtype):
    (recipe,) = [each for each in recipes("tanh", dtype=dtype) if each.tensors["input"].shape == (2**16,)]
    met = build(operators.find("tanh"), recipe).tensors["input"]
    every = np.arange(2**16, dtype=np.uint16).view(met.dtype)
    with np.errstate(invalid="ignore"):
        assert set(met.view(np.uint16)) == set(every[np.isfinite(every)].view(np.uint16))
