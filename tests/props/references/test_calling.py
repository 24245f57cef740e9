"""How a reference and its kernel are called: arguments, results, modules, and what is refused."""

import copy
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import ulpcheck
from tests.helpers import BRIEF, verify
from tests.props.references.conftest import fails, passes, with_gradient_times
from ulpcheck.props import references


def rms_norm(x, weight, eps=1e-6):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def fused(x, weight, eps=1e-6):
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


class Norm(nn.Module):
    def __init__(self, name="weight", function=rms_norm, width=8):
        super().__init__()
        self.name, self.function = name, function
        self.register_parameter(name, nn.Parameter(torch.ones(width)))

    def forward(self, x):
        return self.function(x, getattr(self, self.name))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_more_accurate_kernel_passes(dtype):
    assert passes(rms_norm, fused, randn(4, 8), randn(8), dtype=dtype).dtype == dtype


def test_the_dtypes_are_the_examples():
    run = passes(rms_norm, None, randn(4, 8).bfloat16(), randn(8))
    assert run.dtype == "bfloat16+float32"


def test_a_rounding_that_the_reference_does_not_make_fails():
    failure = fails(rms_norm, lambda x, weight: fused(x, weight.bfloat16()), randn(4, 8), randn(8))
    assert "output" in str(failure)


def test_a_failure_is_shrunk():
    def drops_the_tail(x, weight):
        return fused(x, weight) * (torch.arange(x.shape[-1]) < 16)

    assert "shape (1, 17)" in str(fails(rms_norm, drops_the_tail, randn(4, 8), randn(8), budget=BRIEF))


def test_a_dict_goes_by_name_and_keeps_its_other_values():
    def kernel(*, weight, eps, x):
        assert eps == 0.25
        return fused(x, weight, eps)

    passes(rms_norm, kernel, example={"eps": 0.25, "x": randn(4, 8), "weight": randn(8)})


Pair = namedtuple("Pair", "low high")


@pytest.mark.parametrize(
    ("pack", "name"),
    [
        (lambda a, b: (a, None, b), "output.2"),
        (lambda a, b: [a, b], "output.1"),
        (Pair, "output.1"),
        (lambda a, b: {"first": a, "second": b}, "second"),
    ],
)
def test_each_of_several_results_is_judged(pack, name):
    failure = fails(lambda x: pack(x.sin(), x * 3), lambda x: pack(x.sin(), x * 3.001), randn(5))
    assert f"{name}, grad_x are wrong" in str(failure)


def test_tensors_inside_an_argument_are_drawn():
    def rotate(x, angles):
        return x * angles[0] + x.flip(-1) * angles[1]

    def kernel(x, angles):
        return rotate(x, (angles[0], with_gradient_times(angles[1], 1.01)))

    assert "grad_angles.1 is wrong" in str(fails(rotate, kernel, randn(3, 4), (randn(4), randn(4))))


def test_an_integer_result_is_judged():
    passes(lambda x: x.max(-1), lambda x: (x.amax(-1), x.argmax(-1)), randn(3, 5), backward=False)
    failure = fails(lambda x: x.argmax(-1), lambda x: x.abs().argmax(-1), randn(3, 5))
    assert "output is wrong" in str(failure)


def test_a_reference_that_works_in_place_is_judged_by_what_it_leaves():
    def step(p, g):
        p.add_(g, alpha=-0.1)

    passes(step, lambda p, g: p.sub_(g * 0.1), randn(6), randn(6))
    assert "p is wrong" in str(fails(step, lambda p, g: p.sub_(g * 0.11), randn(6), randn(6)))


def test_a_module_that_works_in_place_needs_no_setting():
    passes(nn.ReLU(inplace=True), lambda x: x.clamp_(min=0), randn(3, 4))
    assert "input is wrong" in str(fails(nn.ReLU(inplace=True), F.relu, randn(3, 4)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "kernel",
    [Norm("weight", fused), Norm("gamma", fused), fused, lambda x, gain: fused(x, gain)],
    ids=["by name", "by order", "a function, by name", "a function, by order"],
)
def test_both_sides_get_the_drawn_parameters(kernel):
    passes(Norm(), kernel, randn(4, 8))


def test_a_kernel_that_hides_weights_of_its_own_is_refused():
    hidden = [Norm()]
    with pytest.raises(TypeError, match="parameters cannot be given to this kernel"):
        verify(Norm(), lambda x: hidden[0](x), example=(randn(4, 8),))


def test_a_kernel_that_needs_its_weights_of_one_fails():
    assert "output" in str(fails(Norm(), Norm("weight", lambda x, w: fused(x, w * w)), randn(4, 8)))


def test_a_parameters_gradient_is_judged_under_its_name():
    reference = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), Norm(width=6))
    kernel = copy.deepcopy(reference)
    kernel[2].function = lambda x, weight: rms_norm(x, with_gradient_times(weight, 1.02))
    assert "grad_2.weight is wrong" in str(fails(reference, kernel, randn(3, 4)))


def test_a_buffer_that_changes_is_judged():
    passes(nn.BatchNorm1d(3), nn.BatchNorm1d(3), randn(5, 3), shape=(range(2, 200), 3))
    assert "running_mean" in str(fails(nn.BatchNorm1d(3), nn.BatchNorm1d(3, momentum=0.11), randn(5, 3)))


def test_the_users_modules_tensors_and_random_state_are_left_as_they_were():
    reference = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0))
    x, kernel = randn(5, 4, requires_grad=True), copy.deepcopy(reference)
    kernel[1].eps = 0.1
    reference(x).square().sum().backward()

    def state():
        tensors = [
            x,
            *reference.state_dict(keep_vars=True).values(),
            *kernel.state_dict(keep_vars=True).values(),
        ]
        found = [(id(t), t.tolist(), t.grad is None or t.grad.tolist()) for t in tensors]
        return found, torch.get_rng_state().tolist(), reference.training

    before = state()
    fails(reference, kernel, x, dtype="float64")
    assert state() == before


def test_a_decorators_module_that_imports_inside_is_named_after_its_function():
    def decorated(function):
        import torch as inner

        class Func(nn.Module):
            def forward(self, x, weight):
                return function(inner.as_tensor(x), weight)

        return Func()

    assert references.find(decorated(fused)).name == "fused"


def test_a_decorated_method_is_called_without_self():
    class Model:
        @torch.no_grad()
        def double(self, x):
            return x * 2

    assert ulpcheck.check(Model().double, lambda x: x + x, example=randn(4)).varied == ["x"]


def test_dropout_in_eval_mode_is_no_random_number():
    passes(nn.Dropout(0.5).eval(), lambda x: x * 1, randn(3))


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: torch.linalg.qr(x).Q, r"linalg_qr is not supported \(at test_calling.py:\d+\)"),
        (lambda x: x + torch.randn_like(x), r"randn_like draws random numbers.*test_calling.py"),
        (lambda x: torch.tensor(x.tolist()), r"tolist\(\) takes computed numbers.*test_calling.py"),
        (lambda x: torch.fft.fft(x).abs(), r"fft_fft calls, is not supported.*test_calling.py"),
    ],
)
def test_what_cannot_be_followed_is_named_with_its_line(reference, message):
    x, state = randn(3, 3), torch.get_rng_state()
    with pytest.raises(TypeError, match=message):
        verify(reference, example=(x,))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("reference", "kernel", "keywords", "error", "message"),
    [
        (Norm(), Norm(width=9), {}, TypeError, r"\(weight \(9,\)\) do not match the reference's"),
        (Norm(), nn.LayerNorm(8), {}, TypeError, "do not match the reference's"),
        (torch.sin, lambda x: (x, x), {}, TypeError, "returns output.0, output.1, but the reference"),
        (torch.sin, lambda x, y: x, {}, TypeError, "cannot be called with the example's arguments"),
        (torch.sin, None, {"example": None}, TypeError, "needs an example"),
        (torch.sin, None, {"example": 3}, TypeError, "must be a tuple"),
        (torch.sin, None, {"example": (torch.arange(3),)}, TypeError, "no floating-point tensor"),
        (lambda x: x @ x, None, {}, ValueError, "on the example.*pass an example that it takes"),
        (lambda x: None, None, {}, ValueError, "returns no tensor"),
        (torch.sin, None, {"shape": (3,)}, ValueError, "must have 2 axes"),
        (torch.sin, None, {"values": {"y": (0, 1)}}, ValueError, "values names 'y'"),
        (torch.sin, None, {"values": {"input": (1, 0)}}, ValueError, "must be a range"),
        ("softmax", None, {}, TypeError, "an example is for a reference"),
    ],
)
def test_misuse_is_named(reference, kernel, keywords, error, message):
    with pytest.raises(error, match=message):
        verify(reference, kernel, **{"example": (randn(4, 8),), **keywords})


def test_judge_takes_a_reference_by_its_parameters_names():
    inputs = {"x": randn(4, 8), "weight": randn(8), "eps": 0.5}
    assert ulpcheck.judge(rms_norm, inputs, {"output": fused(**inputs)}).verdict == "pass"
    assert ulpcheck.judge(rms_norm, inputs, {"output": fused(**inputs) * 1.0001}).verdict == "fail"


def test_judge_takes_a_modules_own_parameters_or_given_ones():
    layer, x, weight = nn.Linear(4, 3), randn(2, 4), randn(3, 4)
    assert ulpcheck.judge(layer, {"input": x}, {"output": layer(x)}).verdict == "pass"
    outputs = {"output": F.linear(x, weight, layer.bias)}
    assert ulpcheck.judge(layer, {"input": x}, outputs).verdict == "fail"
    assert ulpcheck.judge(layer, {"input": x, "weight": weight}, outputs).verdict == "pass"
