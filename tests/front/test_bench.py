"""`ulpcheck bench`: its rows, its verdicts, and what its clock covers. No test here depends on speed."""

import json
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from ulpcheck.cli import app
from ulpcheck.props import operators
from ulpcheck.props.cases import dtypes
from ulpcheck.props.huge.case import HugeCase, HugeRecipe, build
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.signature import bind
from ulpcheck.tools import bench as timing

QUICK = ["--dtype", "float32", "--repeats", "1", "--examples", "0", "--layouts", "contiguous"]


def mean_over_all_rows(input, target, ignore_index, reduction):
    losses = F.nll_loss(input, target, ignore_index=ignore_index, reduction="none")
    return losses if reduction == "none" else getattr(losses, reduction)()


def wrong_when_large(input):
    return input.softmax(-1) * (1.5 if input.numel() >= 2**22 else 1)


def crashing(input):
    os.kill(os.getpid(), signal.SIGSEGV)


def bench(tmp_path, operator, kernel, *options):
    path = tmp_path / "bench.json"
    arguments = ["bench", operator, "--kernel", f"{__name__}:{kernel}", "--json", str(path), *QUICK, *options]
    run = CliRunner().invoke(app, arguments)
    return run, json.loads(path.read_text())["rows"]


@pytest.mark.thorough
def test_each_row_has_its_own_verdict_beside_its_times(tmp_path):
    run, rows = bench(tmp_path, "nll_loss", "mean_over_all_rows", "--shape", "64,10")
    assert [(row["reduction"], row["direction"], row["verdict"]) for row in rows[:5]] == [
        *((reduction, each, "pass") for reduction in ("none", "sum") for each in ("forward", "backward")),
        ("mean", "forward", "fail"),
    ]
    assert all(row["seconds"] > 0 and row["torch_seconds"] > 0 and row["shape"] == [64, 10] for row in rows)
    assert (run.exit_code, "ulpcheck replay" in run.stdout) == (1, True)


def test_the_timed_case_is_itself_judged(tmp_path):
    run, rows = bench(tmp_path, "softmax", "wrong_when_large", "--shape", "4096,1024", "--no-backward")
    assert (run.exit_code, [row["verdict"] for row in rows]) == (1, ["fail"])


@pytest.mark.thorough
def test_a_crash_costs_only_its_rows(tmp_path):
    run, rows = bench(tmp_path, "softmax", "crashing", "--no-backward", "--dtype", "float16")
    assert [(row["verdict"], row["seconds"]) for row in rows] == [("fail", None)] * 2
    assert "SIGSEGV" in run.stdout


def test_the_clock_covers_one_synchronised_call_and_skips_the_warm_up(monkeypatch):
    now, log, costs = [0.0], [], iter([900] * timing.WARM_UP + [1, 50, 3])
    case = build(operators.find("softmax"), HugeRecipe("softmax", (3, 4), {"": "float32"}, upstream="own"))

    def kernel(input):
        log.append("call")
        now[0] += next(costs)
        assert torch.equal(input, dtypes.to_torch(case.tensors["input"]))
        input.register_hook(lambda grad: now.__setitem__(0, now[0] + 7))
        return input.mul_(1).softmax(-1) + input.data.zero_()

    def written(case, name, device, write=HugeCase.written):
        now[0] += 1000
        return write(case, name, device)

    monkeypatch.setattr(HugeCase, "written", written)
    monkeypatch.setattr(timing, "perf_counter", lambda: log.append("clock") or now[0])
    monkeypatch.setattr(timing, "synchronize", lambda device: log.append("wait"))
    kernels, conditions = [bind(operators.find("softmax"), kernel)], Conditions(mutates=("input",))
    assert timing.medians(kernels, case, conditions, 3) == [{"forward": 3, "backward": 7}]
    assert log[:5] == ["wait", "clock", "call", "wait", "clock"]
