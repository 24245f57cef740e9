"""The wrong kernels that were aimed at the manual's caveats: none passes in silence, and no twin fails."""

import pytest

from benchmarks.caveats import SUBJECTS
from benchmarks.caveats.scoring import outcome

# Whether these are wrong depends on what the kernel's author promises, so the user is told and must decide.
WARNED = {
    "combine_loses_repeated_tokens": "token was drawn without repeats",
    "causal_mask_ignores_the_prefix": "scores[1] = scores[2] were only tried equal",
    "output_comes_from_a_pool": "a call overwrote the output of the one before",
    "quantiser_floor_erases_small_gradients": "raises a block's largest magnitude up to 0.0001",
}
NOT_JUDGED = ["document_mask_is_one_key_too_wide"]  # it has no floating-point tensor
LOSSY = "rotary_positions_are_bfloat16"
# The kinds that no other test has.
IN_CI = [
    "tied_top_k_gradient_piles_up",
    "log_loss_drops_its_floor",
    "half_gelu_returns_its_clamped_input",
    "loss_counts_ignored_tokens",
    "causal_mask_ignores_the_prefix",
    "adam_corrects_as_on_the_first_step",
    "cache_swallows_the_version_error",
    "unscale_does_not_notice_nan",
    "closed_over_embedding_trains_its_padding",
    "empty_row_has_logsumexp_zero",
    "token_shift_crosses_a_document",
    "scaler_takes_the_blame_for_nan",
    "backward_saturates_under_the_scaler",
    "observer_records_the_signed_maximum",
]


@pytest.mark.sampled(15)
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in IN_CI else pytest.mark.thorough) for x in SUBJECTS if x != LOSSY],
)
def test_the_wrong_kernel_is_found_and_its_twin_is_not(name, monkeypatch, tmp_path):
    monkeypatch.setenv("ULPCHECK_PROFILE", "quick")
    (wrong, said), (mended, why) = (outcome(name, each, str(tmp_path)) for each in (True, False))
    if name in NOT_JUDGED:
        assert (wrong, mended) == ("inconclusive", "inconclusive")
        return
    assert mended in ("pass", "warned"), why
    assert wrong == ("warned" if name in WARNED else "fail")
    assert WARNED.get(name, "") in said


def test_positions_that_a_cast_makes_equal_are_reported_as_lossy():
    assert "integers" in [each.kind for each in SUBJECTS[LOSSY](True).lossy]
    assert not SUBJECTS[LOSSY](False).lossy
