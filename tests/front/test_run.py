"""`ulpcheck run` and `ulpcheck merge`."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ulpcheck
from tests.front import kernels
from tests.front.conftest import KERNELS, cli, refused
from ulpcheck.cli import output
from ulpcheck.props.search import budget
from ulpcheck.props.search.budget import Budget
from ulpcheck.report.outline import as_text
from ulpcheck.runs import audit, pool, running, shards

SMALL = ("--shape", "2,2..6", "--layouts", "contiguous", "--examples", 3)


def run(*words, file="report.json"):
    result = cli("run", *words, "--json", file)
    return result, json.loads(Path(file).read_text())


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("kernel", "words", "status"),
    [("right", SMALL, 0), ("scaled", SMALL, 1), ("right", ("--shape", "0,4", "--examples", 0), 3)],
)
def test_the_exit_status_is_the_verdict(kernel, words, status):
    result, report = run(
        "softmax", "--kernel", f"{KERNELS}:{kernel}", "--dtype", "float32", "--seed", 4, *words
    )
    assert result.status == status == output.EXIT_STATUS[report["verdict"]]
    assert result.out.startswith("ulpcheck: seed 4\n")
    assert report["versions"]["torch"] == torch.__version__
    assert all(each in result.out for each in ("cases", "error/bound", "resolution", "backward"))


@pytest.mark.thorough
def test_verifys_settings_can_be_said_on_the_command_line():
    words = ["--dtype", "input=bf16,weight=float32", "--fixed", "eps=0.5", "--layouts", "contiguous,offset"]
    words += ["--shape", "input=1..4,_", "--shape", "weight=8", "--mutates", "input", "--no-backward"]
    _, report = run("layer_norm", "--kernel", f"{KERNELS}:biased", "--contract", "strict,exp_ulps=9", *words)
    shown = cli("show", report["runs"][0]["findings"][0]["token"]).out
    for expected in ("eps=0.5", "input: bfloat16, shape (1, 8)", "weight: float32", "strict(exp_ulps=9)"):
        assert expected in shown
    assert ("mutates:  input" in shown, "backward" in shown) == (True, False)


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("run sofmax", "did you mean 'softmax'"),
        ("run softmax --dtype float8", "use float64"),
        ("run softmax --device gpu", "such as cpu"),
        ("run softmax --device cuda:99", "not available"),
        ("run softmax --contract lax", "strict, standard, eager, loose"),
        ("run softmax --contract standard,exp=1", "its fields are"),
        ("run softmax --shape 3x4", "such as 8,4096"),
        ("run softmax --fixed dim", "name=value"),
        ("run softmax --seed -1", "whole number"),
        ("run softmax --time soon", "such as 90"),
        ("run softmax --shard 0/2", "from 1 to N"),
        ("run softmax --shard 1/9", "use fewer"),
        ("run softmax --json .", "cannot write"),
        ("run softmax --kernel nowhere:f", "No module named 'nowhere'"),
        ("run softmax --kernel nowhere.py:f", "no file nowhere.py"),
        ("run softmax --kernel right", "module:function"),
        (f"run softmax --kernel {KERNELS}:absent", "no attribute 'absent'"),
        (f"run softmax --kernel {KERNELS}:missing", "is None"),
        (f"run softmax --kernel {KERNELS}:torch", "must be a function"),
        (f"run softmax --kernel {KERNELS}:overwrites", "--no-backward"),
        (f"run --kernel {KERNELS}:right", "name the one operator"),
        ("replay hello", "nor a token"),
        ("replay ulp1_abcd", "damaged"),
        ("replay ulp9_abcd", "upgrade"),
        ("replay absent.npz", "No such file"),
        ("show .", "Is a directory"),
        ("repro ulp1_", "damaged"),
        ("merge absent.json", "No such file"),
        ("flaky softmax", "--seeds 0..19"),
        ("flaky softmax --seeds 5..1", "the first and the last"),
        ("flaky ulp1_abcd --dtype float16", "its own settings"),
        ("compare softmax", "both sides are the same"),
        ("compare softmax torch fused", "unknown kernel"),
        ("compare softmax --device cpu,cuda:99", "not available"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(words, remedy):
    assert remedy in refused(*words.split())


def test_a_module_that_fails_to_import_is_misuse(tmp_path):
    (tmp_path / "broken_kernel.py").write_text("1 / 0")
    assert "ZeroDivisionError" in refused("run", "softmax", "--kernel", "broken_kernel.py:f")


def test_our_own_value_error_is_neither_misuse_nor_a_verdict(monkeypatch):
    monkeypatch.setattr(running, "run", lambda *args, **keywords: shards.digest([], int("a slip")))
    status, _, err = cli("run", "softmax")
    assert (status, "Traceback" in err, "bug in ulpcheck" in err) == (70, True, True)
    monkeypatch.setattr(running, "run", lambda *args, **keywords: shards.positions(1.5, 1, 1))
    assert cli("run", "softmax").status == 70


def test_an_error_in_one_job_does_not_cost_the_others(monkeypatch):
    right = kernels.right
    monkeypatch.setattr(kernels, "right", lambda x: None if x.dtype == torch.float32 else right(x))
    result, report = run("softmax", "--kernel", f"{KERNELS}:right", "--dtype", "float32,float64", *SMALL)
    assert (result.status, "return a tensor" in result.err) == (2, True)
    assert [row["verdict"] for row in report["rows"][::2]] == ["inconclusive", "pass"]


def test_help_loads_no_torch():
    code = "import sys, ulpcheck.cli, ulpcheck.pytest_plugin; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.thorough
def test_two_shards_merged_equal_one_run():
    words = (
        "softmax",
        "log_softmax",
        "--dtype",
        "float32,float64",
        "--seed",
        5,
        "--jobs",
        1,
        *SMALL,
    )
    whole, report = run(*words)
    parts = [run(*words, "--shard", f"{number}/2", file=f"{number}.json")[1] for number in (1, 2)]
    merged = cli("merge", "2.json", "1.json", "--json", "merged.json")
    assert [len(each["runs"]) for each in parts] == [2, 2]
    assert json.loads(Path("merged.json").read_text()) == report
    assert whole.out.endswith(merged.out)

    run(*words[:-1], 4, "--shard", "2/2", file="other.json")
    assert "shard 2/2 is missing" in refused("merge", "1.json")
    assert "twice" in refused("merge", "1.json", "1.json", "2.json")
    assert "different audits" in refused("merge", "1.json", "other.json")
    assert "--shard" in refused("merge", "1.json", "report.json")


@given(st.integers(1, 300), st.integers(1, 20))
def test_shards_share_the_jobs_evenly(jobs, count):
    parts = [shards.positions(jobs, number, count) for number in range(1, count + 1)]
    assert sorted(each for part in parts for each in part) == list(range(jobs))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


@pytest.mark.thorough
def test_the_report_does_not_depend_on_the_number_of_workers():
    words = ("log_softmax", "--dtype", "float32,bfloat16", "--shape", "2,3", "--examples", 10)
    assert run(*words, "--jobs", 1)[1] == run(*words, "--jobs", 2)[1]


@pytest.mark.thorough
def test_workers_report_failures_and_outlive_a_crash():
    words = ("--dtype", "float16,float32", "--shape", "1,2", "--layouts", "contiguous", "--examples", 0)
    result, report = run("softmax", "--kernel", f"{KERNELS}:segfaults_in_float16", "--jobs", 2, *words)
    assert [row["verdict"] for row in report["rows"]] == ["fail", "stopped", "pass", "pass"]
    assert "SIGSEGV" in result.out
    assert [each for supervisor in psutil.Process().children() for each in supervisor.children()] == []


@pytest.mark.thorough
def test_misuse_in_a_worker_is_still_misuse():
    assert "--no-backward" in refused("run", "softmax", "--kernel", f"{KERNELS}:overwrites", "--jobs", 2)


@pytest.fixture
def clock(monkeypatch):
    """Time that passes a second for each call of `kernels.right`, and not otherwise."""

    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    def timed(x):
        clock.now += 1
        return right(x)

    clock, right = Clock(), kernels.right
    monkeypatch.setattr(kernels, "right", timed)
    for module in (budget, pool):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_a_time_budget_is_shared_and_used(clock):
    words = ("softmax", "--kernel", f"{KERNELS}:right", "--shape", "1..3,2..6", "--jobs", 1)
    result, report = run(*words, "--time", "6m")
    assert result.status == 0
    assert 360 <= clock.now <= 365
    assert all(20 < each["cases"] <= 91 for each in report["runs"])
    result, report = run(*words, "--time", "2")
    assert result.status == 3
    assert "before the last boundary case" in result.out
    assert "no time was left" in result.out


def test_ctrl_c_keeps_what_was_found(monkeypatch):
    def interrupting(x):
        calls.append(x.dtype)
        if calls.count(torch.float32) == 3:  # while the failure is being shrunk
            signal.raise_signal(signal.SIGINT)
        return right(x) * (2 if x.dtype == torch.float32 else 1)

    calls, right = [], kernels.right
    monkeypatch.setattr(kernels, "right", interrupting)
    result, report = run("softmax", "--kernel", f"{KERNELS}:right", *SMALL)
    assert [row["verdict"] for row in report["rows"][::2]] == ["pass", "fail", "inconclusive", "inconclusive"]
    assert (result.status, "Interrupted: 3 of 4" in result.out) == (1, True)
    assert Path(report["runs"][1]["findings"][0]["path"]).is_file()


def test_an_interrupted_run_is_no_pass(monkeypatch):
    right = kernels.right
    calls = itertools.count()
    monkeypatch.setattr(kernels, "right", lambda x: (next(calls) == 4 and signal.raise_signal(2)) or right(x))
    result, report = run("softmax", "--kernel", f"{KERNELS}:right", "--dtype", "float32")
    assert (result.status, report["verdict"], report["runs"][0]["cases"] > 0) == (130, "inconclusive", True)


HANGS = """
import pathlib, time, torch
def kernel(x):
    if x.dtype == torch.float32:
        return x.exp()
    pathlib.Path("hanging").touch()
    time.sleep(600)
"""


@pytest.mark.thorough
def test_ctrl_c_ends_workers_that_hang_and_keeps_the_others_failures(tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS)
    words = [
        "run",
        "softmax",
        "--kernel",
        "hangs:kernel",
        "--dtype",
        "float32,float16",
        "--jobs",
        "2",
        "--json",
        "report.json",
    ]
    with subprocess.Popen([sys.executable, "-m", "ulpcheck", *words], start_new_session=True) as process:
        while process.poll() is None and not (
            os.path.exists("hanging") and list(tmp_path.glob("cases/*.npz"))
        ):
            time.sleep(0.1)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == 1
    assert not [each for each in psutil.wait_procs(children, 10)[1] if each.status() != psutil.STATUS_ZOMBIE]
    verdicts = [row["verdict"] for row in json.loads(Path("report.json").read_text())["rows"]]
    assert verdicts[::2] == ["fail", "inconclusive"]


def test_only_the_default_audit_is_brief(monkeypatch):
    monkeypatch.setattr(
        running,
        "run",
        lambda job, budget, *args, **keywords: replace(running.blank(job), brief=budget.is_brief),
    )
    assert "short list" in cli("run", "--jobs", 1).out
    assert "short list" not in cli("run", "softmax").out


def test_a_long_audit_is_a_grid_with_each_known_fault_once(tmp_path):
    (tmp_path / "ulpcheck.toml").write_text(
        '[[fault]]\nid="off"\nsummary="Off"\noperators="softmax"\noutputs=["output","grad_input"]\nkernels="*"'
    )
    one = running.run(audit.plan(["softmax"], f"{KERNELS}:scaled", ["float32"])[0], Budget(0), 0)
    runs = [
        replace(one, operator=f"op{n}", dtype=dtype) for n in range(20) for dtype in ("float32", "float16")
    ]
    report = ulpcheck.Report(0, runs, {})
    brief, text = str(report), as_text(report, verbose=True)
    assert (len(brief.splitlines()), brief.count("off: Off"), "torch.tensor" in brief) == (37, 1, False)
    assert brief.index("op7") < brief.index("worst error/bound") < brief.index("ulpcheck.verify(reference")
    assert text.count("known fault off") == 1
    assert "torch.tensor([" in text
    assert f"seen in {40 * one.findings[0].cases} case(s)" in text
    assert [
        sum(line.startswith("op7 ") for line in each.splitlines()) for each in (text, as_text(report, True))
    ] == [1, 4]
