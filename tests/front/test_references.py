"""A reference at the front door: the command line, tokens, case files, repro, isolation and `cases`."""

import importlib
import shlex
import subprocess
import sys

import hypothesis
import pytest
import torch

import ulpcheck
from tests.front import references
from tests.front.conftest import cli, failure, refused
from tests.front.references import example, scale, wrong

HOME = "tests.front.references"
RUN = ("run", f"{HOME}:scale", "--example", f"{HOME}:example", "--examples", 0, "--jobs", 1)
RUN += ("--layouts", "contiguous", "--shape", "example")


@pytest.mark.thorough
def test_the_command_runs_a_reference_against_itself_or_a_kernel():
    assert cli(*RUN).status == 0
    status, out, _ = cli(*RUN, "--kernel", f"{HOME}:wrong", "--values", "x=1,2")
    assert status == 1
    assert "shape (3, 5)" in out
    (command,) = [line.partition("replay: ")[2] for line in out.splitlines() if "replay: " in line]
    assert cli(*shlex.split(command)[1:]).status == 1


def test_only_a_reference_takes_an_example_and_it_needs_one():
    assert "needs an example" in refused("run", f"{HOME}:scale")
    assert "an example is for a reference" in refused("run", "softmax", "--example", f"{HOME}:example")


@pytest.mark.thorough
def test_compare_and_flaky_take_a_reference():
    given = ("--example", f"{HOME}:example", "--examples", 0)
    assert cli("compare", f"{HOME}:scale", f"{HOME}:wrong", *given).status == 1
    assert cli("flaky", f"{HOME}:scale", "--seeds", "0..1", "--repeats", 2, *given).status == 0


def test_judge_takes_a_reference_and_a_dump():
    x, weight, shift = example()
    for name, kernel, status in [("right.pt", scale, 0), ("wrong.pt", wrong, 1)]:
        torch.save({"x": x, "weight": weight, "shift": shift, "output": kernel(x, weight, shift)}, name)
        assert cli("judge", f"{HOME}:scale", name).status == status


@pytest.mark.sampled(2)
@pytest.mark.parametrize("by", ["token", "path"])
def test_a_failure_replays(by):
    case = str(getattr(failure(scale, wrong, example=example()), by))
    assert [ulpcheck.replay(case, each).verdict for each in (wrong, scale, None)] == ["fail", "pass", "pass"]
    assert "weight: float32" in cli("show", case, "--operator", f"{HOME}:scale").out
    with pytest.raises(ValueError, match="one of scale, not of wrong"):
        ulpcheck.replay(case, operator=wrong)


@pytest.mark.thorough
def test_another_process_needs_the_reference_named():
    token = failure(scale, wrong, example=example()).token
    done = subprocess.run([sys.executable, "-m", "ulpcheck", "replay", token], capture_output=True, text=True)
    assert done.returncode == 2
    assert "--operator module:name" in done.stderr


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("reference", "kernel", "arguments"),
    [("scale", "wrong", example()), ("layer", "other_layer", references.activations)],
)
def test_repro_writes_a_script_that_needs_no_ulpcheck(reference, kernel, arguments):
    token = failure(getattr(references, reference), getattr(references, kernel), example=arguments).token
    for words, status in [(["--kernel", f"{HOME}:{kernel}"], 1), ([], 0)]:
        script = cli("repro", token, "--operator", f"{HOME}:{reference}", *words).out
        assert "import ulpcheck" not in script
        assert "from ulpcheck" not in script
        with pytest.raises(SystemExit) as ended:
            exec(script, {"__name__": "script"})
        assert ended.value.code == status


def test_a_script_passes_a_mended_kernel_whose_module_draws_a_constant(tmp_path, monkeypatch):
    source = "import torch\nW = torch.randn(4)\nreference = mended = lambda x: x * W\n"
    (tmp_path / "drawing_a_constant.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    reference = importlib.import_module("drawing_a_constant").reference
    token = failure(reference, lambda x: reference(x) * 2, example=torch.randn(3, 4)).token
    del sys.modules["drawing_a_constant"]
    names = ["--operator", "drawing_a_constant:reference", "--kernel", "drawing_a_constant:mended"]
    script = cli("repro", token, *names).out
    del sys.modules["drawing_a_constant"]
    with pytest.raises(SystemExit, match="0"):
        exec(script, {"__name__": "script"})


@pytest.mark.thorough
def test_an_isolated_kernel_may_crash():
    found = failure(scale, references.crashes, example=example(), isolate=True, shape=(1, range(3, 6)))
    assert "SIGABRT" in str(found)


def test_cases_draws_a_references_arguments():
    strategy = ulpcheck.cases(scale, example=example(), shape=(range(1, 9), range(1, 9)))

    @hypothesis.settings(max_examples=5, phases=[hypothesis.Phase.generate])
    @hypothesis.given(strategy)
    def check(kernel, case):
        assert list(case.arguments) == ["x", "weight", "shift"]
        case.check(kernel)

    check(scale)
    with pytest.raises(ulpcheck.Failure):
        check(wrong)
