"""What several verdicts come to."""

import pytest

from ulpcheck.props.verdicts.verdict import gravest, overall


@pytest.mark.parametrize(
    ("verdicts", "worst", "together"),
    [
        ([], "inconclusive", "inconclusive"),
        (["pass"], "pass", "pass"),
        (["pass", "known"], "known", "pass"),
        (["known", "refused"], "refused", "inconclusive"),
        (["pass", "skipped"], "skipped", "inconclusive"),
        (["skipped", "inconclusive"], "inconclusive", "inconclusive"),
        (["pass", "stopped"], "stopped", "inconclusive"),
        (["inconclusive", "stopped", "fail"], "fail", "fail"),
    ],
)
def test_only_accepted_verdicts_make_a_pass(verdicts, worst, together):
    assert (gravest(verdicts), overall(verdicts)) == (worst, together)
