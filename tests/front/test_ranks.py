"""`group=`. Ranks are slow to start, so one pair runs all the checks that leave its group usable."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ulpcheck

pytestmark = [
    pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")
]
# How each check ends on both ranks, and some of its words.
QUICK = {
    "right": ("pass", "seed 0"),
    "one rank is off": ("Failure", "plain_sums: on rank 1, output"),
    "other shapes": ("BadValue", "shapes is {'x': (3, 4)} on rank 0, and {'x': (3, 5)} on rank 1"),
    "other seeds": ("BadValue", "the ranks pass different arguments: seed is 0"),
    "other references": ("BadValue", "the reference gives another output on rank 1"),
    "misuse on rank 0": ("BadValue", "unknown dtype 'real'"),
    "misuse on rank 1": ("BadValue", "unknown dtype 'real'"),
}
SLOW = {
    "smoothing": ("Failure", "on rank 0 and rank 1, output, grad_logits are wrong"),
    "mended smoothing": ("pass", ""),
    "partial gradients": ("Failure", "passes when: grad_x is summed over the ranks"),
    "nan": ("Failure", "on rank 1, output is wrong"),
    "dtensor": ("pass", ""),
    "wrong dtensor": ("Failure", "output, grad_input are wrong"),
    "dtensor module": ("pass", ""),
}


def on_two_ranks(folder, *names):
    """For each rank that finished a check: how each ended, and its words."""
    command, root = [sys.executable, "-m", "tests.front.two_ranks", str(folder)], Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, rank, *names], cwd=root) for rank in "01"]
    try:
        assert [each.wait(300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    return [json.loads(each.read_text()) for each in sorted(folder.glob("?.json"))]


def assert_agreement(expected, first, second):
    for name, (ending, words) in expected.items():
        for own, text in (first[name], second[name]):
            assert (own, words in text) == (ending, True), f"{name}: {text}"
        assert ending == "BadValue" or first[name] == second[name]


def test_the_ranks_agree_until_one_dies(tmp_path):
    first, second = on_two_ranks(tmp_path, *QUICK, "rank 1 dies")
    assert_agreement(QUICK, first, second)
    assert "1.01 times the exact value" in first["one rank is off"][1]
    assert "shape (8, 1)" in first["one rank is off"][1]
    assert first["rank 1 dies"][0] == "Failure"
    assert "on rank 1, the process ended" in first["rank 1 dies"][1]
    assert [each.name for each in tmp_path.glob("cases*")] == ["cases of 0"]


@pytest.mark.thorough
def test_dtensors_are_gathered_and_further_calls_stay_in_step(tmp_path):
    assert_agreement(SLOW, *on_two_ranks(tmp_path, *SLOW))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("rank 0 raises", "on rank 0, forward raised ZeroDivisionError"),
        ("rank 1 raises", "on rank 1, forward raised ZeroDivisionError"),
        ("rank 0 dies", "on rank 0, the process ended"),
        ("rank 0 hangs", "on rank 0, the call did not return"),
        ("rank 1 hangs", "on rank 1, the call did not return"),
    ],
)
def test_a_rank_that_leaves_the_others_waiting_ends_the_run(name, words, tmp_path):
    endings = [each[name] for each in on_two_ranks(tmp_path, name)]
    assert len(endings) == 2 - ("dies" in name)
    for ending, text in endings:
        assert (ending, words in text) == ("Failure", True), text


def test_a_group_must_be_one_and_cannot_be_isolated():
    with pytest.raises(TypeError, match="group must be a process group"):
        ulpcheck.verify("softmax", torch.softmax, group=2)
    with pytest.raises(ValueError, match="cannot go with group="):
        ulpcheck.verify("softmax", torch.softmax, group=2, isolate=True)
