"""The drawn cases: what they reach, what decides them, and how `verify` has Hypothesis shrink one."""

import math
import random
import sys
from collections import Counter
from dataclasses import replace

import pytest

from tests.front import kernels
from ulpcheck.props import operators
from ulpcheck.props.cases.layouts import LAYOUTS
from ulpcheck.props.cases.sizes import LADDER
from ulpcheck.props.cases.values import FAMILIES
from ulpcheck.props.search import strategies
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.search.strategies import random_draws
from ulpcheck.runs import running
from ulpcheck.runs.jobs import jobs


def drawn(examples=200, seed=0):
    (job,) = jobs(operators.find("softmax"), backward=False)
    return [each.recipe for each in random_draws(job.space, examples, seed)]


@pytest.mark.parametrize("bands", [strategies._WIDTHS, strategies._ROWS], ids=["widths", "rows"])
def test_some_draw_gives_each_size_or_among_the_longest_its_neighbour(bands):
    def draws(low, high):
        return (
            strategies._share_up_to(bands, high) - strategies._share_up_to(bands, low)
        ) * strategies._QUANTILES

    assert min(draws(size - 1, size) for size in range(1, 5001)) >= 1
    assert min(draws(size - 2, size) for size in range(5002, LADDER[-1], 97)) >= 1


def test_drawn_cases_reach_every_family_layout_and_scale():
    inputs = [each.tensors["input"] for each in drawn(600)]
    assert {each.family for each in inputs} == set(FAMILIES) - {"masked_rows"}
    assert {each.layout for each in inputs} == set(LAYOUTS)
    widths = [each.shape[each.along[0]] for each in inputs]
    scales = Counter(sum(width > edge for edge in (130, 4096, 20_000)) for width in widths)
    assert scales[0] > 400
    assert min(scales[1], scales[2]) > 30
    assert scales[3]
    assert max(math.prod(each.shape) // width for each, width in zip(inputs, widths, strict=True)) > 4096


def test_drawn_cases_differ_in_more_than_their_numbers():
    assert len({repr(replace(each, seed=0)) for each in drawn()}) > 180


def test_constants_in_the_users_source_do_not_change_a_seeds_cases(tmp_path, monkeypatch):
    before = drawn(60)
    (tmp_path / "many_constants.py").write_text(f"SIZES = {[*range(600), 4097, 65535, 2**23]}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "many_constants", __import__("many_constants"))
    assert drawn(60) == before


def shrunk(kernel, budget=Budget(0), **keywords):  # noqa: B008
    """The failing input of a run."""
    (job,) = jobs(operators.find("softmax"), kernel, backward=False)
    finding, *_ = running.run(job, budget, 0, **keywords).findings
    return finding.judgement.case.recipe.tensors["input"]


def wrong_above(width, widths):
    return lambda x: widths.append(x.shape[-1]) or kernels.right(x) * (1.5 if x.shape[-1] > width else 1)


def test_shrinking_leaps_over_sizes_that_pass():
    tensor = shrunk(lambda x: kernels.right(x) * (1.5 if x.shape[-1] > 64 and x.shape[-1] % 32 == 1 else 1))
    assert tensor.shape == (65,)


def test_an_interrupt_ends_the_shrinking_and_keeps_the_failure():
    widths = []
    tensor = shrunk(wrong_above(300, widths), is_interrupted=lambda: max(widths, default=0) > 300)
    assert {width for width in widths if width > 300} == {tensor.shape[-1]}


def test_a_spent_budget_ends_the_shrinking_and_keeps_the_failure():
    widths = []
    tensor = shrunk(wrong_above(300, widths), Budget(explains=False))
    assert {width for width in widths if width > 300} == {tensor.shape[-1]}


def test_hypothesis_does_not_reseed_a_flaky_kernel():
    numbers = []

    def flaky(x):
        numbers.append(random.random())
        return kernels.right(x) * (1.5 if 40 <= len(numbers) < 43 else 1)

    shrunk(flaky)
    assert len(set(numbers[:40])) == 40


@pytest.mark.parametrize(
    ("name", "shape", "tensor", "end"),
    [
        ("softmax", (range(1, 91), range(1, 3001)), "input", (90, 3000)),
        ("scaled_dot_product_attention", {"key": (1, 2, range(1, 521), 64)}, "key", (1, 2, 520, 64)),
    ],
)
def test_the_boundary_reaches_the_end_of_a_range(name, shape, tensor, end):
    (job,) = jobs(operators.find(name), shape=shape, backward=False)
    assert end in {each.recipe.tensors[tensor].shape for each in boundary_draws(job.space)}
