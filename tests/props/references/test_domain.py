"""The example and the kernel say what is meant: magnitudes, sizes, layouts and gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests.helpers import BRIEF, TO_THE_FIRST_FAILURE, quick_first, verify
from tests.props.references.conftest import fails, passes, seen_by, with_gradient_times
from ulpcheck.props.records import casefiles
from ulpcheck.props.references import recorded
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.search.fitting import Rule

WHOLE = Budget(examples=5)


def magnitudes(calls):
    sizes = torch.cat([x.abs().flatten() for x, *_ in calls])
    return sizes[sizes > 0].min().item(), sizes.max().item()


def test_magnitudes_follow_the_example_unless_they_are_opened():
    x = torch.randn(4, 8) * 2.0**-10
    assert magnitudes(seen_by(torch.neg, x, budget=WHOLE, backward=False)[1]) == (2.0**-34, 2.0**6)
    least, most = magnitudes(
        seen_by(torch.neg, x, budget=WHOLE, backward=False, values={"input": (None, None)})[1]
    )
    assert least < 1e-30
    assert most > 1e30


def softmax(x):
    return x.softmax(-1)


def limited(is_taken, error=AssertionError):
    widths = set()

    def kernel(x):
        if not is_taken(x):
            raise error("not taken")
        widths.add(x.shape[1])
        return softmax(x)

    return kernel, widths


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("is_taken", "error", "words"),
    [
        (lambda x: x.shape[1] % 8 == 0, AssertionError, "x[1] is a multiple of 8"),
        (lambda x: x.shape[1].bit_count() == 1, ValueError, "x[1] is a power of two"),
        (lambda x: x.shape[1] <= 128, NotImplementedError, "x[1] is any size up to 128"),
        (lambda x: x.is_contiguous(), AssertionError, "layouts that the kernel refuses"),
    ],
)
def test_a_stated_limit_is_learnt_and_the_search_goes_on_inside_it(is_taken, error, words):
    kernel, widths = limited(is_taken, error)
    run = passes(softmax, kernel, torch.randn(4, 32))
    assert any(words in note for note in run.notes)
    assert len(widths) > 4
    assert not run.warnings


def test_a_fault_inside_a_stated_limit_is_found():
    def kernel(x):
        assert x.shape[1] % 8 == 0
        return softmax(x) * (1 + (x.shape[1] > 512))

    fails(softmax, kernel, torch.randn(4, 32), budget=TO_THE_FIRST_FAILURE)


def unpacking(x):
    _, _ = x[:2] if len(x) else (0, 0)
    return softmax(x)


@pytest.mark.parametrize(
    "kernel",
    [
        limited(lambda x: x.shape[1] % 8 == 0, RuntimeError)[0],
        limited(lambda x: x.shape[1] != 32)[0],
        limited(lambda x: x.numel() and x.abs().max() < 10)[0],
        unpacking,
    ],
    ids=["another exception", "the example", "values", "no statement"],
)
def test_other_exceptions_fail(kernel):
    assert "forward raised" in str(fails(softmax, kernel, torch.randn(4, 32), budget=TO_THE_FIRST_FAILURE))


@pytest.mark.parametrize(
    ("taken", "refused", "words", "nearest"),
    [
        ({16, 24, 32}, {8, 17}, "a multiple of 8 from 16", 104),
        ({64, 80, 128}, {96}, "64 or 80 or 128", 80),
        ({32}, {16, 64}, "32", 32),
    ],
)
def test_a_rule_fits_what_was_tried(taken, refused, words, nearest):
    rule = Rule(1, taken, refused)
    assert (str(rule), rule.nearest(100)) == (words, nearest)


def scaled(x, table):
    return x * table


def with_a_constant(x, table):
    return x * table.detach()


def test_a_missing_gradient_is_called_missing_and_each_remedy_works():
    example = torch.randn(4, 8), torch.randn(8)
    message = str(failure := fails(scaled, with_a_constant, *example))
    assert "grad_table is missing" in message
    assert "got 0" not in message
    assert "pass backward=['x'], or for constant tables values={'table': 'example'}" in message
    assert "grad_table is missing" in str(ulpcheck.replay(failure.token, with_a_constant, operator=scaled))
    assert casefiles.load(failure.path, partial(recorded, given=None)).outcome.absent == ("grad_table",)
    passes(scaled, with_a_constant, *example, backward=["x"])
    passes(scaled, with_a_constant, *example, values={"table": "example"})


def test_an_input_that_needs_no_gradient_in_the_example_may_get_none_but_not_a_wrong_one():
    example = torch.randn(4, 8, requires_grad=True), torch.randn(8)
    assert any("left out: grad_table" in note for note in passes(scaled, with_a_constant, *example).notes)
    fails(scaled, lambda x, table: x * with_gradient_times(table, 2), *example)
    assert "grad_x is missing" in str(fails(scaled, lambda x, table: x.detach() * table, *example))


def test_backward_names_the_gradients_of_a_built_in_operator_and_its_token_keeps_them():
    def kernel(input, weight, factor=1):
        return F.linear(with_gradient_times(input, factor), weight.detach())

    verify("linear", lambda input, weight: F.linear(input, weight.detach()), backward=["input"])
    with pytest.raises(ulpcheck.Failure) as raised:
        verify("linear", lambda input, weight: kernel(input, weight, 2), backward=["input"])
    assert ulpcheck.replay(raised.value.token, lambda input, weight: F.linear(input, weight.detach()))
    with pytest.raises(ValueError, match="backward names 'w', but only input, weight, bias"):
        verify("linear", F.linear, backward=["w"])


def test_an_output_without_a_gradient_is_named():
    message = str(fails(lambda x: (x.sin(), x), lambda x: (x.detach().sin(), x), torch.randn(4, 8)))
    assert "the kernel's output.0 carries no gradient" in message
    assert "backward=False" in message


def test_under_autocast_both_sides_are_and_so_is_a_replay():
    example = torch.randn(4, 8), torch.randn(5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        passes(F.linear, F.linear, *example)
        token = fails(F.linear, lambda x, weight: F.linear(x, weight) * 2, *example).token
    assert ulpcheck.replay(token, F.linear, operator=F.linear)


def test_a_fixed_tuple_reaches_both_sides():
    def step(x, betas=(0.9, 0.99)):
        return x * betas[0]

    for example in [(torch.randn(4, 8),), (torch.randn(4, 8), (0.5, 0.5))]:
        passes(step, lambda x, betas: x * 0.25, *example, fixed={"betas": (0.25, 0.5)})


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x: with_gradient_times(x, 1.03).tanh() * 1e-5, "1.03 times the exact value"),
        (lambda x: with_gradient_times(x, -1).tanh() * 1e-5, "with the wrong sign"),
        (lambda x: torch.cat([x[:-1].tanh(), x[-1:].tanh() * 1.001]) * 1e-5, "only in the last row"),
    ],
)
def test_an_error_that_rounding_does_not_make_is_a_wrong_result(kernel, words):
    failure = fails(lambda x: x.tanh() * 1e-5, kernel, torch.randn(8, 32), budget=BRIEF)
    assert f"rank gross: a wrong result, {words}" in str(failure)
    assert "behaves as if" not in str(failure)


def test_integers_are_not_called_float64():
    message = str(fails(lambda x: (x > 0).to(torch.uint8), lambda x: (x > 0).float(), torch.randn(4, 8)))
    assert "output is float32, not an integer" in message
    assert "pass dtype" not in message


def test_a_decorators_module_is_named_after_its_function():
    def decorated(function):
        class Func(torch.nn.Module):
            def forward(self, x):
                return function(x)

        return Func()

    assert passes(decorated(softmax), softmax, torch.randn(4, 8)).operator == "own.softmax"


@pytest.mark.parametrize("seed", quick_first([0, 1, 2, 3]))
def test_channels_last_images_are_tried_without_a_gradient(seed):
    def reference(x, weight):
        return x * weight[:, None, None]

    def kernel(x, weight):
        is_channels_last = x.stride(1) == 1 < min(x.shape)
        is_a_first_layer = weight.requires_grad and not x.requires_grad and is_channels_last
        return reference(x, with_gradient_times(weight, 2) if is_a_first_layer else weight)

    fails(reference, kernel, torch.randn(2, 4, 5, 6), torch.randn(4), budget=TO_THE_FIRST_FAILURE, seed=seed)
