"""What "passes when" tells the author of a kernel that is right for less than was asked of it."""

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests.helpers import BRIEF, verify
from ulpcheck.props.search.budget import Budget

PLAIN = {"layouts": "contiguous"}


def message(operator, kernel, budget=BRIEF, **settings):
    with pytest.raises(ulpcheck.Failure) as caught:
        verify(operator, kernel, budget, examples=0, **settings)
    return str(caught.value)


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("operator", "kernel", "words"),
    [
        ("rms_norm", lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6), "eps is 1e-06"),
        ("gelu", lambda x: F.gelu(x, approximate="tanh"), "approximate is 'tanh'"),
        ("nll_loss", lambda x, t: F.nll_loss(x, t, reduction="sum"), "reduction is 'sum'"),
        ("logsumexp", lambda x: x.logsumexp(-1, keepdim=True), "keepdim is True"),
        ("conv1d", lambda x, weight: F.conv1d(x, weight, padding=1), "padding is 1"),
    ],
)
def test_an_option_that_is_built_in_is_named(operator, kernel, words):
    assert f"passes when: {words} (if the kernel has that built in" in message(operator, kernel, **PLAIN)


def test_an_option_that_was_stated_is_not_second_guessed():
    assert "built in" not in message("gelu", lambda x: F.gelu(x), fixed={"approximate": "tanh"}, shape=(8,))
    assert "built in" not in message("gelu", lambda x, approximate: F.gelu(x), shape=(8,))


def test_a_failure_that_needs_a_mask_says_so():
    def kernel(x):
        return (x - 0 * x).softmax(-1)

    assert "passes when: input has no -inf" in message("softmax", kernel, backward=False)


def test_a_kernel_that_raises_is_told_how_to_leave_cases_out():
    def kernel(x):
        return x[:, :].softmax(-1)

    assert "pass shape= or fixed=" in message("softmax", kernel, Budget())
    assert "pass shape=" not in message("softmax", kernel, shape=(None,))  # no case would be left


def test_an_input_that_is_upcast_twice_is_suggested():
    def kernel(x):
        return (x.float() - x.float().logsumexp(-1, keepdim=True)).to(x.dtype)

    assert "upcast more than once" in message("log_softmax", kernel, dtype=torch.float16)
