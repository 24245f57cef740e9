"""The gate measures what it claims to: its caps hold, its copies are 2% off, and its examples are valid."""

import copy
import functools
import time

import psutil
import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.gate import results, subjects
from benchmarks.gate.pairs import PAIRS
from benchmarks.gate.processes import Caps, Result, run_capped
from benchmarks.gate.subjects import SUBJECTS
from benchmarks.zoo.parts import normal

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

CODE_FOR_EACH_OUTCOME = {
    "pass": "",
    "error": "1 / 0",
    "crash": "import ctypes; ctypes.string_at(0)",
    "memory": "import time; held = b'x' * 2**29; time.sleep(60)",
    "time": "while True: pass",
}


def script(code):
    """A task that runs `code`. It needs only builtins, so its worker does not import this file and torch."""
    return functools.partial(eval, f"exec({code!r}) or ('pass', '')", {})


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.thorough
def test_each_ending_has_its_outcome_and_leaves_no_process(tmp_path):
    start_a_child = "import subprocess, pathlib; child = subprocess.Popen(['sleep', '60'])"
    tasks = {
        name: script(
            f"{start_a_child}; pathlib.Path({str(tmp_path / name)!r}).write_text(str(child.pid))\n{code}"
        )
        for name, code in CODE_FOR_EACH_OUTCOME.items()
    }
    caps = {name: Caps(gib=0.4, seconds=1 if name == "time" else 60) for name in tasks}
    for name, task in tasks.items():
        ((_, result),) = run_capped({name: task}, caps[name])
        assert result.outcome == name, result
        child, deadline = int((tmp_path / name).read_text()), time.monotonic() + 5
        while not has_ended(child):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_task_that_hangs_without_computing_is_ended():
    found = dict(run_capped(dict.fromkeys("ab", functools.partial(time.sleep, 60)), Caps(1, 0.2), jobs=2))
    assert {name: each.outcome for name, each in found.items()} == {"a": "time", "b": "time"}


def test_a_copy_counts_only_beside_an_original_that_passes(tmp_path):
    outcomes = {
        "pair/swiglu": "pass",
        "pair/swiglu/off": "fail",
        "pair/rope": "fail",
        "pair/rope/off": "fail",
    }
    found = {name: Result(outcome, "", 1.0, 0.5) for name, outcome in outcomes.items()}
    assert "| Copies that are 2% off | fail | 2 | 2 |" in results.table(found)
    assert "| pass, and fail | 1 | 2 |" in results.table(found)
    results.save(tmp_path / "gate.json", {"seed": 0}, found)
    assert results.load(tmp_path / "gate.json") == ({"seed": 0}, found)


def built(name):
    try:
        return SUBJECTS[name].build()
    except ModuleNotFoundError as error:
        if error.name not in subjects.OPTIONAL_LIBRARIES:
            raise
        pytest.skip(str(error))


def outputs_and_gradients(kernel, example):
    arguments = [each.clone().requires_grad_(each.is_floating_point()) for each in example]
    leaves = [each for each in arguments if each.requires_grad]
    leaves += kernel.parameters() if isinstance(kernel, torch.nn.Module) else []
    outputs = tree_leaves(kernel(*arguments))
    if not outputs[0].requires_grad:
        return outputs, []
    upstream = [normal(*each.shape, dtype=each.dtype) for each in outputs]
    return outputs, torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)


# Compiling takes too long.
@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", [n for n, x in PAIRS.items() if x.folder == "pair" and "compile" not in n])
def test_a_copy_is_two_percent_off_in_one_place(name):
    original, wrong = built(f"pair/{name}"), built(f"pair/{name}/off")
    outputs, gradients = map(list, outputs_and_gradients(original.kernel, original.example))
    of_reference = outputs_and_gradients(original.reference, original.example)[1]
    assert bool(gradients) == bool(of_reference) == PAIRS[name].has_backward
    changed = gradients or outputs
    assert changed[0].any()
    changed[0] = changed[0] * 1.02
    got = outputs_and_gradients(wrong.kernel, wrong.example)
    torch.testing.assert_close(got, (outputs, gradients), rtol=0, atol=0)


def test_the_copy_of_a_module_keeps_the_names_of_its_parameters():
    wrong = subjects.with_wrong_gradient(torch.nn.Linear(3, 2))
    assert list(dict(wrong.named_parameters())) == ["weight", "bias"]


def results_of(function, example):
    """What it returns, its arguments afterwards, and the gradients."""
    arguments = copy.deepcopy(example)
    leaves = [
        each.requires_grad_()
        for name, value in arguments.items()
        for each in tree_leaves(value)
        if name in ("input", "tensors", "query", "key", "value", "bias")
    ]
    output = function(**arguments)
    gradients = []
    if leaves and output.requires_grad:
        gradients = torch.autograd.grad(output, leaves, normal(*output.shape, dtype=output.dtype, seed=9))
    return [each.detach() for each in tree_leaves([output, arguments, gradients]) if torch.is_tensor(each)]


def test_every_zoo_subject_runs_on_its_example_and_a_correct_one_is_near_its_reference():
    for name, subject in SUBJECTS.items():
        if name.startswith("zoo/"):
            problem = subject.build()
            expected = results_of(problem.reference, problem.example)
            got = results_of(problem.kernel, problem.example)
            assert all(each.isfinite().all() for each in expected), name
            if subject.group == subjects.CORRECT_ZOO:
                for ours, theirs in zip(got, expected, strict=True):
                    if theirs.is_floating_point():
                        slack = 16 * torch.finfo(theirs.dtype).eps * theirs.abs().max().item()
                        torch.testing.assert_close(ours, theirs, rtol=0, atol=slack, msg=name)
