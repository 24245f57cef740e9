"""`ulpcheck.large` and `ulpcheck large` as users meet them: workers, memory, tokens and exit statuses."""

import json
import os
import shlex
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

import ulpcheck
from benchmarks import overflowing
from ulpcheck.cli import app
from ulpcheck.props import operators
from ulpcheck.props.huge import records
from ulpcheck.props.process import worker
from ulpcheck.props.records.tokens import HUGE
from ulpcheck.tools import large

SHAPE = (5283, 50)
SMALL = {"shape": SHAPE, "dtype": "float32", "layouts": "contiguous"}
OPTIONS = ["--shape", "5283,50", "--dtype", "float32", "--layouts", "contiguous"]
SAMPLE = Path(__file__).parents[2] / "compatibility/release_04e6976/stored/huge-1.json"
TOKEN = json.loads(SAMPLE.with_name("huge-tokens.json").read_text())["sample"]["token"]

wraps = overflowing.wrapping(overflowing.softmax, 18)


@pytest.fixture(scope="module", autouse=True)
def _one_import_of_torch():
    with worker.shared():
        yield


def opened(token_or_path):
    case, conditions, message = records.opened(token_or_path, operators.find)
    return case.source, conditions, message


def command(*arguments):
    return CliRunner().invoke(app, list(arguments))


def test_a_pass_judges_every_element_in_both_directions():
    report = ulpcheck.large("softmax", lambda input: input.softmax(-1), **SMALL)
    assert [(each.direction, each.elements) for each in report.results] == [
        ("forward", 5283 * 50),
        ("backward", 5283 * 50),
    ]
    assert 0 < report.ratio < 1
    assert report.resolution < 1e-4
    stored = ulpcheck.Report.from_json(json.loads(json.dumps(report.to_json())))
    assert [(row.direction, row.verdict) for row in stored.rows] == [
        ("forward", "pass"),
        ("backward", "pass"),
    ]
    assert (stored.cases, stored.ratio) == (1, report.ratio)


@pytest.mark.thorough
def test_a_failure_replays_from_its_token_and_its_file():
    with pytest.raises(ulpcheck.Failure, match=r"indexing.*about 2\^18") as raised:
        ulpcheck.large("softmax", wraps, backward=False, **SMALL)
    failure = raised.value
    assert failure.path.stat().st_size < 4096
    for handle in (failure.token, failure.path):
        assert ulpcheck.replay(handle, wraps).verdict == "fail"
    assert ulpcheck.replay(failure.token).verdict == "pass"
    assert "about 2^18" in command("show", str(failure.path)).stdout


def test_the_command_prints_a_replay_that_fails_too(tmp_path):
    kernel = ["--kernel", f"{__name__}:wraps"]
    run = command("large", "softmax", *kernel, *OPTIONS, "--no-backward", "--json", str(tmp_path / "r.json"))
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (run.exit_code, result["kind"], result["offset"]) == (1, "indexing", 262_150)
    printed = shlex.split(run.stdout.partition("replay: ")[2].partition("\n")[0])
    assert os.path.samefile(printed[2], result["path"])
    assert command(*printed[1:]).exit_code == 1
    assert command("replay", result["token"], *kernel).exit_code == 1


@pytest.mark.parametrize(
    ("fate", "verdict"),
    [(signal.SIGSEGV, "fail"), pytest.param(signal.SIGKILL, "refused", marks=pytest.mark.thorough)],
)
def test_a_killed_kernel_loses_no_other_result(fate, verdict):
    def kernel(input, target, reduction):
        if reduction == "sum":
            input.register_hook(lambda grad: os.kill(os.getpid(), fate))
        return F.nll_loss(input, target, reduction=reduction)

    report = large.run(large.plan("nll_loss", kernel, seed=0, **SMALL))
    assert [each.verdict for each in report.results] == ["pass"] * 3 + [verdict] + ["pass"] * 2
    assert fate.name in report.results[3].message


def test_what_does_not_fit_is_refused_with_its_size_and_nothing_runs():
    run = command("large", "layer_norm", "--dtype", "bfloat16", "--max-memory", "1GiB")
    assert run.exit_code == 3
    assert "layer_norm (1, 4303355941), bfloat16, forward: refused: it needs 16.5 GiB" in run.stdout
    with pytest.raises(ulpcheck.Inconclusive, match="it needs"):
        ulpcheck.large("softmax", lambda input: 1 / 0, max_memory="1GiB")


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="only Linux enforces the limit")
def test_a_kernel_that_takes_more_than_the_limit_is_stopped_and_not_blamed():
    def kernel(input):
        return input.softmax(-1) + torch.empty(2**29)[0] * 0

    with pytest.raises(ulpcheck.Inconclusive, match="memory ran out while running"):
        ulpcheck.large("softmax", kernel, max_memory="600MiB", **SMALL)


def test_an_output_with_no_gradient_names_the_remedy():
    with pytest.raises(TypeError, match="backward=False"):
        ulpcheck.large("softmax", lambda input: input.detach().softmax(-1), **SMALL)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["softmax_backward"], "these have huge cases: adamw"),
        (["softmax", "--shape", "_,4"], "positive sizes"),
        (["softmax", "--shape", "0,4"], "positive sizes"),
        (["softmax", "--shape", "9999999,9999999"], "2^40"),
        (["nll_loss", "--shape", "4"], "N,C"),
        (["softmax", "--max-memory", "lots"], "20GiB"),
        (["softmax", "--layouts", "sliced"], "layouts"),
        (["softmax", "--fixed", "dim=5"], "dim=5"),
        (["--kernel", "torch:softmax"], "name the one operator"),
    ],
)
def test_misuse_names_its_remedy(arguments, remedy):
    run = command("large", *arguments)
    assert (run.exit_code, remedy in run.stderr) == (2, True)


def test_the_same_case_has_the_same_token():
    for recipe, conditions, *_ in map(opened, (TOKEN, SAMPLE)):
        assert HUGE.pack(vars(recipe), conditions) == TOKEN


def test_damaged_tokens_and_files_are_refused(tmp_path):
    for token in (TOKEN[:-9], TOKEN + "AAAA"):
        with pytest.raises(ValueError, match="copy it again"):
            opened(token)
    with pytest.raises(ValueError, match="starts with ulpbig1_; copy it whole"):
        opened("ulpbig")
    with pytest.raises(ValueError, match="upgrade"):
        opened("ulpbig2_x")
    for change in ({"shape": [2**50]}, {"dtypes": {}}, {"layout": "broadcast"}, {"seed": "x"}, {"more": 1}):
        data = json.loads(SAMPLE.read_text())
        data["recipe"] |= change
        (tmp_path / "case.json").write_text(json.dumps(data))
        with pytest.raises(ValueError, match="no valid huge case"):
            opened(tmp_path / "case.json")


@pytest.mark.ulpcheck_large
@pytest.mark.parametrize(
    ("operator", "name", "dtype", "shape"),
    [
        ("softmax", "softmax_reads_in_31_bits", "bfloat16", (43_033_560, 50)),
        ("layer_norm", "layer_norm_writes_in_32_bits", "float16", (86_067_119, 50)),
        ("layer_norm", "layer_norm_length_in_32_bits", "bfloat16", (1, 4_300_000_000)),
    ],
)
def test_planted_faults_are_caught_at_full_size(operator, name, dtype, shape):
    settings = {"dtype": dtype, "shape": shape, "backward": False}
    with pytest.raises(ulpcheck.Failure, match=r"indexing.*(about 2\^3[12]|kept in 32 bits)"):
        ulpcheck.large(operator, getattr(overflowing, name), **settings)
