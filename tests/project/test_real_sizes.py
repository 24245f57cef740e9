"""The kernels at real sizes are what they claim to be, judged by torch in float64 and never by ulpcheck."""

import inspect
import math
from functools import cache
from typing import Any

import pytest
import torch
from torch import Tensor

from benchmarks import zoo
from benchmarks.zoo.entry import Entry, Kernel
from benchmarks.zoo.real_sizes import CORRECT, FAULTY, PROBLEM_OF, problems
from benchmarks.zoo.real_sizes.problems import Arguments, Problem
from benchmarks.zoo.real_sizes.references import reference

Results = dict[str, Tensor]

STATE = ("params", "exp_avgs", "exp_avg_sqs")
FROZEN = {"low_rank_adapter": "weight", "distillation_loss": "teacher"}
# The ids are numbers, so that a run does not tell what the faults are.
EACH_FAULTY = pytest.mark.parametrize("entry", FAULTY.values(), ids=map(str, range(len(FAULTY))))
EACH_CORRECT = pytest.mark.parametrize("entry", CORRECT.values(), ids=list(CORRECT))


def mapped(change: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: mapped(change, item) for name, item in value.items()}
    if isinstance(value, list):
        return [mapped(change, item) for item in value]
    return change(value.detach()) if isinstance(value, Tensor) and value.is_floating_point() else value


def run(problem: Problem, kernel: Kernel, arguments: Arguments) -> Results:
    """The outputs and their gradients, or the updated state."""
    arguments = mapped(torch.clone, arguments)
    upstream = {name: arguments.pop(f"grad_{name}") for name in problem.upstream}
    names = [name for name in problem.shapes if upstream and name != FROZEN.get(problem.operator)]
    leaves = [arguments[name].requires_grad_() for name in names]
    returned = kernel(**arguments)
    if returned is None:
        return {name: arguments[name][0] for name in STATE}
    results = returned if isinstance(returned, dict) else {"output": returned}
    if upstream:
        grads = torch.autograd.grad([results[name] for name in upstream], leaves, list(upstream.values()))
        results |= {f"grad_{name}": grad for name, grad in zip(names, grads, strict=True)}
    return mapped(lambda x: x, results)


def in_float64(problem: Problem, arguments: Arguments) -> Results:
    return run(problem, reference(problem.operator), mapped(Tensor.double, arguments))


@cache
def exact(problem: Problem) -> Results:
    return in_float64(problem, problem.witness())


def errors(problem: Problem, got: Results, truth: Results) -> dict[str, float]:
    """Each result's mean error, as a share of its mean magnitude. Infinities must match."""
    dtype = getattr(torch, problem.dtype)
    assert {n: (x.shape, x.dtype) for n, x in got.items()} == {n: (x.shape, dtype) for n, x in truth.items()}
    floor = torch.finfo(dtype).tiny
    return {
        name: float(
            (got[name] - x).abs().masked_fill(got[name] == x, 0).mean()
            / (x.nan_to_num(0, 0, 0).abs().mean() + floor)
        )
        for name, x in truth.items()
    }


@cache
def errors_on_witness(name: str) -> dict[str, float]:
    problem = PROBLEM_OF[name]
    return errors(problem, run(problem, (CORRECT | FAULTY)[name].kernel, problem.witness()), exact(problem))


def are_small(found: dict[str, float], entry: Entry) -> bool:
    limit = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5}[entry.dtypes[0]]
    return all(error < limit for error in found.values())


def test_the_set_is_whole_and_apart_from_the_zoo() -> None:
    assert len(CORRECT) == len(FAULTY) == 40
    assert not PROBLEM_OF.keys() & (zoo.CORRECT.keys() | zoo.FAULTY.keys())
    for entry in (CORRECT | FAULTY).values():
        assert len(entry.dtypes) == 1
        assert all(math.prod(shape) <= 2**20 for shape in entry.settings["shape"].values())


@EACH_CORRECT
def test_correct_kernel_is_close(entry: Entry) -> None:
    assert are_small(errors_on_witness(entry.name), entry)


@EACH_FAULTY
def test_faulty_kernel_is_further_off_than_any_correct_one(entry: Entry) -> None:
    problem, found = PROBLEM_OF[entry.name], errors_on_witness(entry.name)
    assert entry.witness == problem.witness
    assert entry.description
    assert "\n" not in entry.description
    controls = [errors_on_witness(name) for name in CORRECT if PROBLEM_OF[name] is problem]
    assert any(found[name] > max(5e-4, *(1.8 * each[name] for each in controls)) for name in found)
    assert all(error < 0.3 for error in found.values())


def hostile(entry: Entry) -> Arguments:
    """The witness with its axes reversed in memory, whole blocks masked, and other options."""
    problem = PROBLEM_OF[entry.name]
    arguments = problem.witness()
    if problem.operator in ("softmax", "log_softmax", "cross_entropy"):
        arguments["input"] = arguments["input"] * 4 + 30
        arguments["input"][0, : arguments["input"].shape[1] // 2] = -math.inf
    if problem is problems.MASKED:
        arguments["attn_mask"][0], arguments["attn_mask"][1, :700] = False, False
    options = {"scale": -0.05, "ignore_index": 5, "reduction": "sum", "maximize": True, "temperature": 1.0}
    named = inspect.signature(entry.kernel).parameters
    arguments |= {name: value for name, value in options.items() if name in named}
    if "target" in arguments:
        arguments["target"][1] = 5
    axes = [list(range(rank))[::-1] for rank in range(5)]
    return mapped(lambda x: x.permute(axes[x.dim()]).contiguous().permute(axes[x.dim()]), arguments)


@EACH_CORRECT
def test_correct_kernel_is_close_on_hostile_inputs(entry: Entry) -> None:
    problem, arguments = PROBLEM_OF[entry.name], hostile(entry)
    got = run(problem, entry.kernel, arguments)
    assert are_small(errors(problem, got, in_float64(problem, arguments)), entry)
