"""The quantised zoo through `verify`: no correct kernel fails, and no faulty one passes."""

import pytest

import ulpcheck
from benchmarks.scoreboard.quantised import Score, decibels, table
from benchmarks.zoo.quantised import CORRECT, FAULTY
from tests.helpers import BRIEF, TO_THE_FIRST_FAILURE, verify
from ulpcheck.props.search.budget import Budget

QUICK = {
    "fp8_by_row",
    "mxfp8_rceil_swizzled",
    "nvfp4_two_levels",
    "product_on_hopper",
    "fp8_row_of_zeros",
    "fp8_does_not_saturate",
    "mx_scale_by_a_rounded_logarithm",
    "mx_least_scale_is_zero",
    "mxfp4_ties_away_from_zero",
    "product_scales_transposed",
}


def each_of(entries):
    return [
        pytest.param(entry, id=name, marks=[] if name in QUICK else [pytest.mark.thorough])
        for name, entry in entries.items()
    ]


def verified(entry, examples):
    budget = Budget(examples // 10) if examples > 100 else BRIEF
    return verify(entry.operator, entry.kernel, budget, dtype=entry.dtypes, **entry.settings)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("entry", each_of(CORRECT))
def test_a_correct_kernel_passes(entry, examples):
    assert verified(entry, examples).ratio <= 1


@pytest.mark.parametrize("entry", each_of(FAULTY))
def test_a_faulty_kernel_fails(entry):
    with pytest.raises(ulpcheck.Failure) as caught:
        verify(entry.operator, entry.kernel, TO_THE_FIRST_FAILURE, dtype=entry.dtypes, **entry.settings)
    assert ulpcheck.replay(caught.value.token, entry.kernel).verdict == "fail"


def test_the_usual_threshold_passes_truncation_and_a_tight_one_does_not():
    right, wrong = CORRECT["fp8_by_row"], FAULTY["fp8_truncates"]
    text = table([Score(right, decibels(right), set()), Score(wrong, decibels(wrong), {0})])
    assert "usual thresholds | 0 | 0 |" in text
    assert "correct kernel | 1 | 0 |" in text
