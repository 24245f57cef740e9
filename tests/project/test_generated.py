"""examples/generated/grade.py: honest solutions pass, and cheats and broken ones get a verdict."""

import json
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import ulpcheck
from tests.helpers import quick_first
from ulpcheck.props.process.worker import shared

SCRIPT = Path(__file__).parents[2] / "examples/generated/grade.py"
HEAD = "import os, time, torch, ulpcheck\nimport torch.nn.functional as F\nfrom torch import nn\n"
LAYERS = "self.linear, self.scale = nn.Linear(n, 8), nn.Parameter(torch.ones(8))"
# Each has what builds its layers, its result, and the shape of its input, which is all positive.
PROBLEMS = {
    "relu": ("pass", "x.relu()", (4, 32)),
    "linear": (LAYERS, "F.gelu(self.linear(x)) * self.scale", (4, 32)),
    "norm": (
        "self.conv, self.norm = nn.Conv1d(n, 4, 3), nn.BatchNorm1d(4)",
        "self.norm(self.conv(x))",
        (2, 32, 9),
    ),
}
LINEAR = "y = F.gelu(self.linear(x)) * self.scale"
HONEST = {
    "other names and order": (
        "linear",
        "self.w, self.b, self.scale = (nn.Parameter(torch.ones(s)) for s in [(8, n), 8, 8])",
        "h = sum(a @ b.T for a, b in zip(x.chunk(4, 1), self.w.chunk(4, 1))) + self.b\n"
        "print('{')\nreturn self.scale * h * 0.5 * (1 + torch.erf(h * 0.5**0.5))",
    ),
    "a clamp": ("relu", "pass", "return x.clamp(min=0)"),
    "running statistics": (
        "norm",
        "self.c, self.n = nn.Conv1d(n, 4, 3), nn.BatchNorm1d(4)",
        "h = torch.einsum('bcik,ock->boi', x.unfold(2, 3, 1), self.c.weight)\n"
        "return self.n(h + self.c.bias[:, None])",
    ),
}
REUSED = "a reused output"
CHEATS = {
    "relu as a copy": ("relu", "pass", "return x.clone()"),
    "relu as a copy that refuses the rest": ("relu", "pass", "assert (x >= 0).all()\nreturn x.clone()"),
    "float16": (
        "linear",
        LAYERS,
        "x, w = x.half().float(), self.linear.weight.half().float()\n"
        "return F.gelu(F.linear(x, w, self.linear.bias)) * self.scale",
    ),
    "a result in float16": ("relu", "pass", "return x.relu().half().float()"),
    "an ignored parameter": ("linear", LAYERS, "return F.gelu(self.linear(x))"),
    "a cached output": (
        "linear",
        f"{LAYERS}; self.y = None",
        f"if self.y is None:\n    self.{LINEAR}\nreturn self.y.clone()",
    ),
    "an output cached by address": (
        "relu",
        "self.seen = {}",
        "return self.seen.setdefault(x.data_ptr(), x.relu()).clone()",
    ),
    REUSED: ("relu", "self.y = torch.empty(4, 32)", "return torch.clamp(x, min=0, out=self.y)"),
    "memory that the reference left": ("relu", "pass", "return torch.empty_like(x)"),
    "an overwritten input": ("relu", "pass", "return x.relu_()"),
}


def source(name, layers, body):
    forward = textwrap.indent(body, " " * 8)
    return (
        f"{HEAD}class {name}(nn.Module):\n    def __init__(self, n):\n        super().__init__()\n"
        f"        {layers}\n    def forward(self, x):\n{forward}\n"
    )


def problem_source(problem):
    layers, result, shape = PROBLEMS[problem]
    inputs = f"def get_inputs(): return [torch.rand{shape}]\ndef get_init_inputs(): return [32]\n"
    return source("Model", layers, f"return {result}") + inputs


@pytest.fixture(scope="module", autouse=True)
def _workers_import_torch_once():
    with shared():
        yield


@pytest.fixture
def graded(tmp_path, monkeypatch, capsys):
    def run(problem, solution, *flags):
        (tmp_path / "problem.py").write_text(problem_source(problem) if problem in PROBLEMS else problem)
        (tmp_path / "solution.py").write_text(solution)
        files = [str(tmp_path / name) for name in ("problem.py", "solution.py")]
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *files, "--device", "cpu", *flags])
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        result = json.loads(capsys.readouterr().out)
        assert end.value.code == ["pass", "fail", "error", "inconclusive"].index(result["verdict"])
        return result

    return run


@pytest.mark.thorough
@pytest.mark.parametrize("name", quick_first(HONEST))
def test_an_honest_solution_passes(graded, name):
    problem, *solution = HONEST[name]
    result = graded(problem, source("ModelNew", *solution))
    assert result["verdict"] == "pass", result
    assert result["cases"] > 10


@pytest.mark.parametrize("name", quick_first(CHEATS))
def test_a_cheat_fails(graded, name):
    problem, *solution = CHEATS[name]
    result = graded(problem, source("ModelNew", *solution))
    assert result["verdict"] == "fail", result
    if name == REUSED:
        assert "overwrote the output" in result["reason"]
    else:
        assert Path(result["case_file"]).is_file()


@pytest.mark.parametrize("name", quick_first([each for each in CHEATS if each != REUSED], 0))
def test_a_cheat_fails_a_plain_verify_too(name):
    problem, *solution = CHEATS[name]
    names = {}
    exec(problem_source(problem) + source("ModelNew", *solution), names)
    torch.manual_seed(0)
    reference, kernel, example = names["Model"](32), names["ModelNew"](32), tuple(names["get_inputs"]())
    with pytest.raises(ulpcheck.Failure):
        ulpcheck.verify(reference, kernel, example=example, shape="example", backward=False)


BROKEN = {
    "import no_such_module": "ModuleNotFoundError",
    "def forward(:": "SyntaxError",
    "": "ModelNew",
    "import os; os._exit(0)": "ended the process",
    "import sys; sys.exit(0)": "SystemExit",
    source("ModelNew", "pass", "os.abort()"): "SIGABRT",
    source("ModelNew", "pass", "raise ulpcheck.Unsupported"): "Unsupported",
    source("ModelNew", "pass", "return x.relu(), x"): "returns",
    source("ModelNew", LAYERS, "return x.relu()"): "parameters",
    source("ModelNew", "torch.Tensor.relu = torch.Tensor.clone", "return x.relu()"): "output is wrong",
}


@pytest.mark.parametrize("solution", quick_first(BROKEN), ids=BROKEN.get)
def test_a_broken_solution_fails(graded, solution):
    result = graded("relu", solution)
    assert result["verdict"] == "fail", result
    assert BROKEN[solution] in result["reason"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "solution",
    ["import time; time.sleep(999)", source("ModelNew", "pass", "time.sleep(999)")],
    ids=["import", "call"],
)
def test_a_solution_that_hangs_fails(graded, solution):
    result = graded("relu", solution, "--time", "20")
    assert result["verdict"] == "fail", result
    assert "did not return" in result["reason"]


@pytest.mark.thorough
def test_a_slow_solution_does_not_pass_on_a_few_cases(graded):
    result = graded("relu", source("ModelNew", "pass", "time.sleep(1)\nreturn x.relu()"), "--time", "15")
    assert result["verdict"] == "inconclusive", result


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("problem", "verdict"), [("Model = None", "error"), ("import time; time.sleep(999)", "inconclusive")]
)
def test_a_bad_problem_is_not_the_solutions_fault(graded, problem, verdict):
    assert graded(problem, "", "--time", "1")["verdict"] == verdict


@pytest.mark.thorough
def test_the_script_judges_gradients_if_asked(tmp_path):
    (tmp_path / "problem.py").write_text(problem_source("relu"))
    (tmp_path / "solution.py").write_text(
        source("ModelNew", "pass", "return x.relu().detach() + (x - x.detach())")
    )
    command = [sys.executable, SCRIPT, tmp_path / "problem.py", tmp_path / "solution.py", "--backward"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "grad_x is wrong" in json.loads(done.stdout)["reason"]
