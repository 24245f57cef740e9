"""A quick part of the scoreboard: each check accepts and rejects what its own rule says."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest

from benchmarks.scoreboard.__main__ import main, table
from benchmarks.scoreboard.checks import RIVALS
from benchmarks.scoreboard.scoring import OURS, SEEDS, Score, score
from benchmarks.zoo import CORRECT, FAULTY, Entry
from benchmarks.zoo.parts import with_gradient

SMALL = {"shape": (range(1, 4), range(2, 40)), "layouts": "contiguous"}
BY_VALUE = {"assert_close", "KernelBench", "FlashAttention", OURS}


def scored(kernel, dtype="float64"):
    return score(Entry("planted", "softmax", kernel, settings=SMALL, kind="formula"), dtype)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("kernel", "rejecting"),
    [
        (lambda x: x.softmax(-1) * 1.01, BY_VALUE),
        (lambda x: x.softmax(-1) * (1 + 1e-5), BY_VALUE - {"KernelBench"}),
        (lambda x: x.softmax(-1) * (1 + 1e-10), {"FlashAttention", OURS}),
        (lambda x: with_gradient(x, lambda grad: 2 * grad).softmax(-1), {*RIVALS, OURS}),
        (lambda x: x.softmax(-1)[:, 1:], {*RIVALS, OURS}),
    ],
    ids=["1e-2", "1e-5", "1e-10", "gradient", "shape"],
)
def test_each_check_sees_errors_down_to_its_tolerance(kernel, rejecting):
    assert scored(kernel).on_randn == rejecting


@pytest.mark.thorough
def test_randn_misses_a_tail_that_the_drawn_inputs_show_to_every_check_of_values():
    found = score(FAULTY["softmax_drops_tail"], "float32")
    assert (found.on_randn, found.on_drawn, found.seeds) == (set(), BY_VALUE, set(SEEDS))
    assert "| ulpcheck | ulpcheck's | 1 | 0 |" in table([found], [])


@pytest.mark.thorough
def test_on_the_drawn_inputs_only_the_bounds_accept_a_correct_kernel():
    found = score(replace(CORRECT["softmax_from_logsumexp"], settings=SMALL), "float32")
    assert found.on_drawn & BY_VALUE == BY_VALUE - {OURS}


@pytest.mark.parametrize(
    ("name", "seeds", "complaint"),
    [
        ("softmax_drops_tail", SEEDS, None),
        ("softmax_drops_tail", SEEDS[1:], "Missed: softmax_drops_tail"),
        ("softmax_from_logsumexp", [], None),
        ("softmax_from_logsumexp", [0], "False alarms: softmax_from_logsumexp"),
    ],
)
def test_the_command_fails_on_a_miss_or_a_false_alarm(name, seeds, complaint, monkeypatch):
    found = set(), {OURS} if 0 in seeds else set(), set(seeds)
    monkeypatch.setattr("benchmarks.scoreboard.__main__.score", lambda entry, dtype: Score(entry, *found))
    monkeypatch.setattr(
        "benchmarks.scoreboard.__main__.ProcessPoolExecutor", lambda **_: ThreadPoolExecutor()
    )
    with pytest.raises(SystemExit, match=complaint) if complaint else nullcontext():
        main([name])
