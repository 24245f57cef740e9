"""What a run draws for a loss, and what it finds."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from benchmarks.zoo import CORRECT, FAULTY
from tests.helpers import TO_THE_FIRST_FAILURE, verify
from ulpcheck.props import operators
from ulpcheck.props.cases.case import build
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.budget import Budget
from ulpcheck.runs import running
from ulpcheck.runs.jobs import jobs


def job_of(operator, kernel=None, **settings):
    (job,) = jobs(operators.find(operator), kernel, **settings)
    return job


def cases(operator, kernel=None, **settings):
    space = job_of(operator, kernel, backward=False, **settings).space
    return [build(space.operator, each.recipe) for each in boundary_draws(space)]


@cache
def torchs_cases():
    return cases("cross_entropy")


def kept(case):
    return case.tensors["target"] != case.options["ignore_index"]


def has_indices(case):
    return case.tensors["target"].dtype == np.int64


def classes(case):
    return case.tensors["input"].shape[min(case.tensors["input"].ndim - 1, 1)]


CORNERS = {
    "the last of many classes": lambda case: 131_072 <= classes(case) - 1 in case.tensors["target"],
    "a mean of many rows": lambda case: kept(case).sum() > 65_536 and case.options["reduction"] == "mean",
    "an ignored class": lambda case: (
        0 <= case.options["ignore_index"] < classes(case) and not kept(case).all()
    ),
    "ignored past the end": lambda case: (
        case.options["ignore_index"] >= classes(case) and not kept(case).all()
    ),
    "ignored -1": lambda case: case.options["ignore_index"] == -1 and not kept(case).all(),
    "all ignored": lambda case: kept(case).size > 1 and not kept(case).any(),
    "a target of no weight": lambda case: (
        "weight" in case.tensors and not case.tensors["weight"][case.tensors["target"][kept(case)]].all()
    ),
    "smoothing with weights": lambda case: case.options["label_smoothing"] and "weight" in case.tensors,
    "masked logits": lambda case: np.isinf(case.tensors["input"]).any(),
}


@pytest.mark.parametrize("corner", CORNERS)
def test_no_corner_depends_on_luck(corner):
    assert any(map(CORNERS[corner], filter(has_indices, torchs_cases())))


def test_a_kernel_may_refuse_an_unbatched_input():
    def kernel(x, target):
        return -x.log_softmax(1).gather(1, target[:, None]).mean()

    report = ulpcheck.verify("cross_entropy", kernel, examples=0, backward=False, layouts="contiguous")
    assert report.verdict == "pass"
    assert report.skipped > 0


def test_every_rank_and_both_kinds_of_target_are_drawn():
    assert {case.tensors["input"].ndim for case in torchs_cases()} == {1, 2, 3, 4, 5}
    assert set(map(has_indices, torchs_cases())) == {False, True}


def test_a_mean_always_has_something_to_divide_by():
    for case in filter(has_indices, torchs_cases()):
        weight = case.tensors.get("weight", np.ones(classes(case)))
        assert case.options["reduction"] != "mean" or weight[case.tensors["target"][kept(case)]].sum() > 0


def test_a_kernel_gets_only_the_targets_that_it_claims():
    drawn = cases("cross_entropy", lambda input, target: None, shape=(None, None))
    assert all(has_indices(case) and kept(case).all() and kept(case).ndim == 1 for case in drawn)
    drawn = cases("cross_entropy", lambda input, target: None, fixed={"ignore_index": -100})
    assert any(not kept(case).all() for case in drawn)


@pytest.mark.parametrize(
    "settings", [{"fixed": {"target_kind": "probabilities"}}, {"dtype": {"target": "float32"}}]
)
def test_probabilities_are_drawn_on_request(settings):
    for case in cases("cross_entropy", lambda input, target: None, **settings):
        target = case.tensors["target"]
        assert target.shape == case.tensors["input"].shape
        assert np.allclose(target.sum(min(target.ndim - 1, 1), dtype=np.float64), 1)


def failures(job):
    return [each for each in running.run(job, Budget(0, is_brief=True), seed=0).findings if not each.known]


def zero_if_all_ignored(input, target, ignore_index):
    total = F.nll_loss(input, target, ignore_index=ignore_index, reduction="sum")
    return total / (target != ignore_index).sum().clamp(min=1)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("fixed", "fails"), [({}, False), ({"all_ignored": "zero"}, False), ({"all_ignored": "nan"}, True)]
)
def test_a_mean_of_nothing_is_judged_once_its_convention_is_stated(fixed, fails):
    job = job_of("nll_loss", zero_if_all_ignored, shape=(range(50), range(1, 50)), fixed=fixed)
    assert bool(failures(job)) == fails


@pytest.mark.parametrize(("kind", "fails"), [("detached", False), ("probabilities", True)])
def test_a_target_needs_no_gradient_if_it_is_detached(kind, fails):
    job = job_of(
        "cross_entropy",
        lambda input, target: F.cross_entropy(input, target.detach()),
        shape=(range(9), range(1, 50)),
        fixed={"target_kind": kind},
    )
    assert bool(failures(job)) == fails


class GradientOverLogits(torch.autograd.Function):
    """Forward leaves the gradient where the logits were, as fused kernels for large vocabularies do."""

    @staticmethod
    def forward(ctx, logits, target, ignore_index):
        x, is_kept = logits.float(), (target != ignore_index)[:, None]
        column, share = target[:, None] * is_kept, is_kept / is_kept.sum()
        lse = x.logsumexp(1, keepdim=True)
        rows = ((lse - x.gather(1, column)) * share).where(is_kept, 0).to(logits.dtype)
        ctx.gradient = logits.detach().copy_(
            (x - lse).exp().scatter_add(1, column, -torch.ones_like(lse)) * share
        )
        return rows.sum()

    @staticmethod
    def backward(ctx, dy):
        return ctx.gradient * dy, None, None


@pytest.mark.parametrize("dtype", ["float16", pytest.param("float32", marks=pytest.mark.thorough)])
def test_a_fused_kernel_that_overwrites_its_logits_passes(dtype):
    job = job_of(
        "cross_entropy",
        lambda logits, target, ignore_index: GradientOverLogits.apply(logits, target, ignore_index),
        dtype=dtype,
        shape=(None, None),
        mutates=["input"],
    )
    assert not failures(job)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["cross_entropy_base_two", "cross_entropy_gradient_in_forward"])
def test_float32_weights_beside_half_precision_logits(name):
    dtype = {"input": "bfloat16", "weight": "float32"}
    assert not failures(
        job_of("cross_entropy", CORRECT[name].kernel, dtype=dtype, shape=(range(50), range(1, 50)))
    )


@pytest.mark.parametrize("name", ["nll_loss_mean_by_count", "nll_loss_writes_at_ignored_target"])
def test_faults_that_miopens_tests_missed_are_found(name):
    with pytest.raises(ulpcheck.Failure):
        verify("nll_loss", FAULTY[name].kernel, TO_THE_FIRST_FAILURE, examples=0)


@pytest.mark.thorough
def test_torchs_float16_overflows_are_found_unaided():
    job = job_of("cross_entropy", dtype="float16")
    x, target = torch.zeros(40_000, 10).half(), torch.zeros(40_000, dtype=torch.long)
    if F.cross_entropy(x, target).isfinite():
        pytest.skip("this torch does not overflow")
    found = {each.known for each in running.run(job, Budget(0, is_brief=True), seed=0).findings}
    assert found >= {"loss-sum-overflows", "loss-count-overflows", "label-smoothing-overflows"}
