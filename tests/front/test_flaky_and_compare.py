"""`ulpcheck flaky`, and comparing two kernels."""

import functools
import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ulpcheck
from tests.front import kernels
from tests.front.conftest import KERNELS, cli, failure
from ulpcheck.tools.flaky import interval

SMALL = {"shape": (2, range(2, 9)), "layouts": "contiguous", "backward": False, "examples": 10}


@pytest.fixture
def token():
    kernels._chance.seed(0)
    return failure("softmax", kernels.scaled, shape=(2, 7), backward=False).token


def test_a_kernel_wrong_one_call_in_20_gets_an_interval_that_holds_5_percent(token):
    status, out, _ = cli("flaky", token, "--kernel", f"{KERNELS}:wrong_one_call_in_20", "--repeats", 400)
    low, high = map(float, re.search(r"of 400 calls.* interval ([\d.]+)% to ([\d.]+)%", out).groups())
    assert status == 1
    assert 2 < low < 5 < high < 10
    assert "differs between identical calls: 2 different results" in out


@pytest.mark.parametrize(("kernel", "words"), [("right", "the same, bit for bit"), ("jitters", "differs")])
def test_a_right_kernel_may_still_vary(token, kernel, words):
    status, out, _ = cli("flaky", token, "--kernel", f"{KERNELS}:{kernel}", "--repeats", 20)
    assert (status, "failed 0 of 20" in out, words in out) == (0, True, True)


@pytest.mark.thorough
def test_a_range_of_seeds():
    words = ("--kernel", f"{KERNELS}:wrong_for_rare_values", "--shape", "1..2,2..6", "--no-backward")
    status, out, _ = cli("flaky", "softmax", "--seeds", "3..6", "--examples", 12, *words)
    seeds = re.search(r"failing seeds: (.*)", out)[1].split(", ")
    assert (status, f"failed {len(seeds)} of 4 seeds" in out, "the same, bit for bit" in out) == (
        1,
        True,
        True,
    )
    assert (
        cli("run", "softmax", "--dtype", "float32", "--seed", seeds[0], "--examples", 12, *words).status == 1
    )


def test_the_interval_at_its_ends_has_a_closed_form():
    assert interval(0, 50) == pytest.approx((0, 1 - 0.025 ** (1 / 50)))
    assert interval(50, 50) == pytest.approx((0.025 ** (1 / 50), 1))


@given(st.integers(1, 25), st.floats(0, 1))
def test_the_interval_holds_the_rate_95_times_in_100(trials, rate):
    counts = [n for n in range(trials + 1) if _interval(n, trials)[0] <= rate <= _interval(n, trials)[1]]
    assert sum(math.comb(trials, n) * rate**n * (1 - rate) ** (trials - n) for n in counts) >= 0.95


_interval = functools.cache(interval)


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("first", "second", "wrong", "result"),
    [
        (kernels.right, kernels.right, [], "identical"),
        (kernels.right, kernels.in_float32, [], "differ"),
        (kernels.scaled, None, ["first"], "first"),
        (None, kernels.scaled, ["second"], "second"),
        (kernels.scaled, kernels.scaled, ["first", "second"], "both"),
    ],
)
def test_the_oracle_says_which_is_wrong(first, second, wrong, result):
    comparison = ulpcheck.compare("softmax", first, second, **SMALL)
    assert (comparison.wrong, comparison.verdict) == (wrong, "fail" if wrong else "pass")
    assert comparison.counts.most_common(1)[0][0] == result
    assert comparison.counts.total() > 10
    assert (comparison.ulps > 0) == (result == "differ") or wrong
    for side, kernel in (("first", first), ("second", second)):
        for finding in getattr(comparison, side).failures:
            assert ulpcheck.replay(finding.token, kernel).verdict == "fail"


def test_right_results_that_assert_close_would_reject():
    def by_logsumexp(x):
        return (x - x.logsumexp(-1, keepdim=True)).exp()

    fixed = {"input": torch.tensor([1000.0, 1000.25, 1000.75])}
    comparison = ulpcheck.compare(
        "softmax", kernels.right, by_logsumexp, fixed=fixed, backward=False, examples=0
    )
    assert (comparison.verdict, comparison.conclusion) == ("pass", "both are right, and merely differ")
    assert comparison.not_close == comparison.counts["differ"] > 0


def test_both_see_the_same_cases_and_only_what_both_take():
    def spy(seen):
        return lambda x, dim=-1: seen.append((x.tolist(), x.stride(), dim)) or kernels.right(x, dim)

    firsts, seconds = [], []
    ulpcheck.compare("softmax", spy(firsts), lambda x: spy(seconds)(x), **SMALL)
    assert firsts == seconds != []


def test_kernels_that_compute_different_things_are_misuse():
    with pytest.raises(ValueError, match="make them agree"):
        ulpcheck.compare("softmax", functools.partial(kernels.right, dim=0), kernels.scaled)


def test_kernels_with_no_case_in_common_are_inconclusive():
    def only(parity):
        def kernel(x):
            if x.shape[-1] % 2 != parity:
                raise ulpcheck.Unsupported
            return kernels.right(x)

        return kernel

    assert ulpcheck.compare("softmax", only(0), only(1), **SMALL).verdict == "inconclusive"


@pytest.mark.thorough
def test_on_the_command_line():
    words = ("--shape", "1..3,2..8", "--examples", 5)
    status, out, _ = cli("compare", "softmax", "torch", f"{KERNELS}:scaled", *words)
    assert (status, out.splitlines()[-1]) == (1, "fail: the second is wrong")
    status, out, _ = cli("compare", "softmax", f"{KERNELS}:right", f"{KERNELS}:in_float32", *words)
    assert (status, out.splitlines()[-1]) == (0, "pass: both are right, and merely differ")
