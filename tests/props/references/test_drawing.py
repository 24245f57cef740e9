"""What is drawn for a reference: sizes, integers, ranges of values, and NaN."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import rand, randn, tensor

import ulpcheck
from tests.helpers import bounded, verify
from tests.props.references.conftest import fails, passes, seen_by
from ulpcheck.errors import OutsideDomain
from ulpcheck.props import references
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.runs.jobs import jobs


def shapes(calls):
    return {tuple(tuple(each.shape) for each in call if torch.is_tensor(each)) for call in calls}


def test_equal_axes_vary_together_and_the_examples_sizes_are_run():
    run, calls = seen_by(lambda a, b: a @ b, randn(6, 11), randn(11, 13))
    assert ((6, 11), (11, 13)) in shapes(calls)
    assert all(a[1] == b[0] for a, b in shapes(calls))
    assert min(len({each[at][axis] for each in shapes(calls)}) for at in (0, 1) for axis in (0, 1)) > 3
    assert "a[1] = b[0]" in run.notes[0]


def test_shape_example_pins_every_axis():
    _, calls = seen_by(lambda a, b: a @ b, randn(3, 5), randn(5, 2), shape="example")
    assert shapes(calls) == {((3, 5), (5, 2))}


def test_shape_unties_axes_that_are_equal_by_chance():
    _, calls = seen_by(lambda a, b: a * b, randn(4, 4), randn(4), shape=(range(1, 4), None))
    assert all(a[0] < 4 and a[1] == b[0] for a, b in shapes(calls))
    assert len({b for _, b in shapes(calls)}) > 3


def test_an_axis_of_one_stays_broadcast():
    _, calls = seen_by(lambda x, scale: x * scale, randn(3, 5), randn(3, 1))
    assert {scale[1] for _, scale in shapes(calls)} == {1}


def test_a_size_varies_only_as_far_as_the_reference_takes_it():
    def pairs(x):
        first, second = x.chunk(2, -1)
        return first * second

    run, calls = seen_by(pairs, randn(3, 8))
    assert {x[1] % 2 for (x,) in shapes(calls)} == {0}
    assert "in steps of 2" in run.notes[0]


def test_class_indices_are_drawn_below_the_count_of_classes():
    _, calls = seen_by(lambda x, y: F.cross_entropy(x, y), randn(4, 7), tensor([1, -100, 6, 1]))
    assert all(((y < x.shape[1]) & (y >= 0) | (y == -100)).all() for x, y in calls)
    assert any((y > 7).any() for _, y in calls)
    assert any((y == -100).any() and len(y) != 4 for _, y in calls)


def test_offsets_follow_the_size_that_they_index():
    def segments(x, starts):
        return torch.stack([x[a:b].sum(0) for a, b in itertools.pairwise(starts)])

    _, calls = seen_by(segments, randn(9, 4), tensor([0, 2, 9]))
    assert all(starts[0] == 0 and starts[-1] == len(x) and starts.diff().min() >= 0 for x, starts in calls)
    assert len({x.shape for x, _ in calls}) > 3


def test_lengths_that_positions_are_compared_with_fit_that_axis():
    def masked_sum(x, lengths):
        return (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1)

    _, calls = seen_by(masked_sum, randn(3, 10), tensor([4, 7, 2]))
    assert len(shapes(calls)) > 3
    assert all(((lengths > 0) & (lengths <= x.shape[1])).all() for x, lengths in calls)


def test_the_search_stays_mostly_inside_the_domain_and_visits_its_edge():
    run, calls = seen_by(lambda p: torch.xlogy(p, p), rand(3, 4), backward=False)
    assert sum(bool((p >= 0).all()) for (p,) in calls) > 0.75 * len(calls)
    assert any((p == 0).any() for (p,) in calls)
    assert any("mostly drawn at least 0" in note for note in run.notes)


def test_the_rest_of_a_case_is_judged_beside_an_element_outside_the_domain():
    def verdict(*output):
        return ulpcheck.judge(
            lambda x: x.sqrt(), {"x": tensor([-1.0, 4, 9])}, {"output": tensor(output)}
        ).verdict

    assert (verdict(7.0, 2, 3), verdict(math.nan, 2, 3.1)) == ("pass", "fail")


def test_a_case_on_which_the_reference_raises_is_not_the_kernels():
    def checked(x):
        if x.abs().max() > 100:
            raise ValueError("too large")
        return x * x

    passes(checked, lambda x: x.clamp(-100, 100) * x, randn(3, 4), backward=False)


def test_values_gives_a_range_or_keeps_the_examples():
    def decay(x, g, w, rate):
        return x * (g * rate).exp() * w

    w, values = randn(4), {"g": (None, 0), "w": "example", "rate": (0.5, 2)}
    _, calls = seen_by(decay, randn(3, 4), -rand(3, 4), w, 1.0, values=values)
    assert all((g <= 0).all() and torch.equal(its, w) for _, g, its, _ in calls)
    assert {rate for *_, rate in calls} >= {0.5, 2}


def test_values_serves_a_built_in_operator():
    seen = []

    def kernel(input, target, label_smoothing):
        seen.append((input.detach().abs().max() if input.numel() else 0, label_smoothing))
        return F.cross_entropy(input, target, label_smoothing=label_smoothing)

    values = {"input": (-2, 2), "label_smoothing": (0, 0.5)}
    verify("cross_entropy", kernel, values=values, examples=5)
    assert tuple(map(max, zip(*seen, strict=True))) == (2, 0.5)


def swallows_nan(x):
    return torch.where(x > 0, x, 0)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("operator", "example"), [("relu", None), (F.relu, (randn(3, 4),))])
def test_a_nan_must_not_vanish_where_nonfinite_is_on(operator, example):
    passes(operator, swallows_nan, example=example)
    passes(operator, lambda x: x.relu(), example=example, nonfinite=True)
    assert "nan" in str(fails(operator, swallows_nan, example=example, nonfinite=True))


def test_nonfinite_is_on_if_the_example_holds_one():
    fails(F.relu, swallows_nan, tensor([1, math.nan, -2]))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "operator", ["softmax", "layer_norm", "gelu", "linear", "max_pool1d", "cross_entropy"]
)
def test_torchs_own_kernel_passes_with_nonfinite_inputs(operator):
    passes(operator, example=None, nonfinite=True)


def test_the_scores_of_a_fused_attention_count_in_the_budget():
    reference = references.find(lambda q, k, v: F.scaled_dot_product_attention(q, k, v))
    (job,) = jobs(reference, example=tuple(torch.randn(2, 3, 16, 8) for _ in range(3)), backward=False)
    drawn = [each.recipe.tensors for each in boundary_draws(job.space)]
    scores = [math.prod(each["q"].shape[:-1]) * each["k"].shape[-2] for each in drawn]
    assert 2**16 < max(scores) <= 2**22


@pytest.mark.sampled(2)
@pytest.mark.parametrize("function", [F.conv2d, F.conv_transpose2d])
def test_the_unfolded_input_of_a_convolution_counts_in_the_budget(function):
    reference = references.find(lambda x, weight: function(x, weight))
    (job,) = jobs(reference, example=(randn(2, 4, 9, 9), randn(4, 4, 3, 3)))
    drawn = [each.recipe.tensors for each in boundary_draws(job.space)]
    assert max(math.prod(x["grad_output"].shape[2:] + x["weight"].shape[2:]) for x in drawn) <= 2**22


def test_a_size_that_leaves_a_convolution_no_output_is_outside_the_domain():
    reference = references.find(lambda x, weight: F.conv_transpose2d(x, weight, padding=1))
    (job,) = jobs(reference, example=(randn(2, 2, 3, 3), randn(2, 2, 2, 2)), shape="example")
    with pytest.raises(OutsideDomain, match="has an empty result"):
        job.space.operator.formula(x=bounded(randn(2, 2, 1, 1)), weight=bounded(randn(2, 2, 2, 2)))
    assert job.space.operator.doubt is None


def test_a_wider_layer_keeps_the_size_of_its_results():
    _, calls = seen_by(lambda x, weight: x @ weight.T, randn(3, 8), randn(11, 8))
    wide = [weight for x, weight in calls if x.shape[1] > 1000]
    assert any(0.5 < weight.norm(dim=1).median() / 8**0.5 < 2 and weight.std() > 0.01 for weight in wide)


def test_an_index_stays_as_long_as_what_it_gathers_from():
    """A next-token loss has one logit more than it has targets."""

    def next_tokens(logits, ids):
        return logits[:, :-1].gather(2, ids[..., None])

    _, calls = seen_by(next_tokens, randn(2, 4, 9), torch.randint(9, (2, 3)))
    assert all(logits.shape[:2] == (len(ids), ids.shape[1] + 1) for logits, ids in calls)
    assert len(shapes(calls)) > 3
