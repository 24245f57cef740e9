"""`check` judges the example alone."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import ulpcheck
from tests.props.references.conftest import with_gradient_times


def reference(x, weight):
    return weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def kernel(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def wrong_gradient(x, weight):
    return kernel(with_gradient_times(x, 1.02), weight)


@pytest.fixture
def example():
    torch.manual_seed(0)
    return torch.randn(4, 64), torch.randn(64)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_it_passes_a_right_kernel_in_silence_and_fails_a_wrong_gradient(example, dtype, capsys):
    report = ulpcheck.check(reference, kernel, example=example, dtype=dtype)
    assert (bool(report), report.cases, capsys.readouterr().out) == (True, 1, "")
    with pytest.raises(ulpcheck.Failure, match="grad_x is wrong") as raised:
        ulpcheck.check(reference, wrong_gradient, example=example, dtype=dtype)
    assert "from an earlier run" not in str(raised.value)
    for stored in (raised.value.token, raised.value.path):
        assert not ulpcheck.replay(stored, wrong_gradient, operator=reference)
        assert ulpcheck.replay(stored, kernel, operator=reference)


@pytest.mark.parametrize("backward", [False, ["weight"]])
def test_backward_is_as_for_verify(example, backward):
    assert ulpcheck.check(reference, wrong_gradient, example=example, backward=backward)


def test_the_kernel_sees_only_the_example_with_its_own_strides():
    x, seen = torch.randn(6, 30, 7).permute(2, 0, 1)[::2, :, ::3], []

    def recording(x):
        seen.append((x.detach().clone(), x.stride()))
        return x.sin()

    ulpcheck.check(torch.sin, recording, example=x)
    assert seen
    assert all(torch.equal(each, x) and strides == x.stride() for each, strides in seen)
    assert not x.requires_grad


def test_a_module_keeps_its_parameters_and_their_gradients_are_judged():
    torch.manual_seed(0)
    module, x = torch.nn.Linear(8, 3), torch.randn(5, 8)
    assert ulpcheck.check(module, lambda x, weight, bias: x @ weight.T + bias, example=x)
    with pytest.raises(ulpcheck.Failure, match="grad_bias is wrong"):
        ulpcheck.check(module, lambda x, weight, bias: x @ weight.T + with_gradient_times(bias, 2), example=x)
    assert module.weight.grad is None


def test_offsets_get_no_warning_and_dropout_is_followed():
    def packed(x, offsets):
        return torch.cat([F.dropout(each.softmax(0)) for each in x.tensor_split(offsets[1:-1].tolist())])

    def one_dropout(x):
        return F.dropout(x) + 1

    x = torch.randn(8, 4)
    assert not ulpcheck.check(
        lambda x, n: x[: n[0]], lambda x, n: x[: n[0]], example=(x, torch.tensor([3]))
    ).warnings
    assert not ulpcheck.check(packed, packed, example=(x, torch.tensor([0, 8]))).warnings
    assert ulpcheck.check(one_dropout, one_dropout, example=x)


def test_a_result_that_cannot_be_judged_is_no_pass():
    with pytest.raises(ulpcheck.Inconclusive):
        ulpcheck.check(torch.log, torch.zeros_like, example=-torch.ones(4), backward=False)


def test_misuse_names_the_remedy(example):
    with pytest.raises(TypeError, match="for softmax, use verify or judge"):
        ulpcheck.check("softmax", kernel, example=example)
    with pytest.raises(TypeError, match="for a strategy of them, use verify"):
        ulpcheck.check(reference, kernel, example=st.just(example))
