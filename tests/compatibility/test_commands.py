"""Each command and each of pytest's flags, really run, with the exit status that scripts rely on."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.compatibility.helpers import FIRST, KERNELS, cli, python

CASE = FIRST / "stored/case.npz"
RIGHT, SCALED, STRIDES = (f"{KERNELS}:{name}" for name in ("right", "scaled", "ignores_strides"))
TINY = ("--dtype", "float32", "--shape", "2,3", "--layouts", "contiguous", "--no-backward")
RUN = ("run", "softmax", *TINY, "--examples", 0, "-j", 1)


def written(name):
    return json.loads(Path(name).read_text())


@pytest.mark.parametrize(
    ("kernel", "status", "verdict"),
    [(RIGHT, 0, "pass"), (SCALED, 1, "fail"), (f"{KERNELS}:declines", 3, "inconclusive")],
)
def test_run(kernel, status, verdict):
    cli(*RUN, "--kernel", kernel, "--seed", 7, "--json", "report.json", status=status)
    report = written("report.json")
    assert (report["verdict"], report["seed"]) == (verdict, 7)
    assert [(row["dtype"], row["direction"]) for row in report["rows"]] == [("float32", "forward")]


def test_run_in_shards_and_merge():
    settings = ("--dtype", "input=float64", "--fixed", "dim=0", "--contract", "loose,exp_ulps=9")
    for part in (1, 2):
        cli(*RUN, "--kernel", RIGHT, *settings, "--shard", f"{part}/2", "--json", f"{part}.json")
    cli("merge", "1.json", "2.json", "--long", "--json", "all.json")
    assert [row["dtype"] for row in written("all.json")["rows"]] == ["float32", "float64"]
    cli("merge", "1.json", status=2)


@pytest.mark.thorough
def test_run_in_workers_against_the_clock_with_a_page():
    cli("run", "softmax", *TINY, "--kernel", RIGHT, "--isolate", "--time", "20s", "--html", "report.html")
    assert "<table" in Path("report.html").read_text("utf-8")


def test_replay():
    assert "wrong" in cli("replay", CASE, "--kernel", STRIDES, status=1)
    assert "pass" in cli("replay", CASE, "--kernel", RIGHT, "--device", "cpu")


def test_show():
    assert "input.contiguous = False" in cli("show", CASE, "--facts")


def test_repro():
    cli("repro", CASE, "--kernel", STRIDES, "-o", "bug.py")
    with pytest.raises(SystemExit) as ended:
        runpy.run_path("bug.py", run_name="__main__")
    assert ended.value.code == 1


def test_judge():
    x = torch.arange(6.0).reshape(2, 3) ** 2 / 9
    torch.save({"input": x, "output": x.softmax(0)}, "dump.pt")
    assert "pass" in cli("judge", "softmax", "dump.pt", "--set", "dim=0", "--contract", "standard")
    np.savez("inputs.npz", input=x.numpy())
    np.save("output.npy", x.softmax(0).numpy())
    assert "fail" in cli("judge", "softmax", "inputs.npz", "output.npy", status=1)


def test_flaky():
    assert "3 of 3" in cli("flaky", CASE, "--kernel", STRIDES, "--repeats", 3, status=1)
    assert "2 of 2" in cli("flaky", "softmax", "--kernel", SCALED, "--seeds", "0..1", *TINY, status=1)


def test_compare():
    assert "the second is wrong" in cli("compare", "softmax", "torch", SCALED, *TINY, status=1)


def test_large():
    cli("large", "softmax", "--kernel", SCALED, *TINY, "--json", "large.json", status=1)
    assert [(each["direction"], each["verdict"]) for each in written("large.json")["results"]] == [
        ("forward", "fail")
    ]
    assert "refused" in cli("large", "softmax", "--dtype", "float32", "--max-memory", "1GiB", status=3)


def test_bench():
    cli("bench", "softmax", "--kernel", RIGHT, *TINY, "--repeats", 1, "--examples", 0, "--json", "bench.json")
    assert [row["verdict"] for row in written("bench.json")["rows"]] == ["pass"]


@pytest.mark.parametrize(
    "command", ["run", "large", "bench", "compare", "replay", "show", "repro", "judge", "flaky", "merge"]
)
def test_misuse(command):
    assert cli(command, "nothing", status=2)


def test_the_program_itself():
    assert "replay" in python("-m", "ulpcheck", "--help")


TESTS = """
import pytest
import ulpcheck
from tests.compatibility import kernels

@pytest.mark.ulpcheck_large
def test_right():
    report = ulpcheck.verify("softmax", kernels.right, dtype="bfloat16")
    assert (report.seed, report.cases) == (5, 1)

def test_wrong():
    ulpcheck.verify("softmax", kernels.ignores_strides, dtype="bfloat16")
"""


@pytest.mark.thorough
def test_pytests_flags():
    Path("test_mine.py").write_text(TESTS)
    flags = ("--ulpcheck-seed=5", "--ulpcheck-profile=quick", f"--ulpcheck-replay={CASE}", "--ulpcheck-large")
    printed = python("-m", "pytest", "--strict-markers", *flags, status=1)
    assert "FAILED test_mine.py::test_wrong" in printed
    assert "1 failed, 1 passed" in printed
    assert "ulpcheck replay ulp" in printed
