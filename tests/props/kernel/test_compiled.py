"""A compiled kernel passes only as compiled code, and costs a bounded number of graphs."""

import math

import pytest
import torch

import ulpcheck
from tests.helpers import verify
from ulpcheck.props.kernel import dynamo

NARROW = {"backward": False, "layouts": "contiguous", "examples": 0}


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


def softmax(x):
    return x.softmax(-1)


def counting(calls):
    def backend(graph, examples):
        calls.append(0)
        number = len(calls) - 1

        def run(*arguments):
            calls[number] += 1
            return graph(*arguments)

        return run

    return backend


@pytest.mark.thorough
def test_every_case_runs_a_graph_past_the_recompile_limit():
    calls = []
    kernel = torch.compile(softmax, backend=counting(calls), dynamic=False)
    report = ulpcheck.verify("softmax", lambda x: kernel(x), shape=(range(1, 9), range(1, 40)), **NARROW)
    (run,) = report.runs
    assert 8 < len(calls) <= 5 + math.isqrt(run.cases + report.skipped) + dynamo._STATE_GRAPHS
    assert sum(calls) >= run.cases
    assert list(run.skipped) == [dynamo.LEFT_OUT]
    assert f"compiled code ran in {run.cases} case(s), from {len(calls)} compilation(s)" in str(report)

    kernel(torch.ones(2, 3, 4, 5))  # the run's graphs must not have used up the function's limit
    assert calls[-1] == 1


def test_a_flag_is_compiled_both_ways_whatever_the_budget(monkeypatch):
    monkeypatch.setattr(dynamo, "_FIRST_GRAPHS", -1000)
    inner, seen = torch.compile(torch.nn.functional.gelu, backend="eager"), set()

    def kernel(x, approximate):
        y = inner(x, approximate=approximate)
        seen.add(approximate)
        return y

    verify("gelu", kernel, shape=(8,), **NARROW)
    assert seen == {"none", "tanh"}


def refusing(graph, examples):
    raise RuntimeError("no code for this graph")


@pytest.mark.parametrize(
    ("backend", "setting"),
    [
        (refusing, lambda: torch._dynamo.config.patch(suppress_errors=True)),
        ("eager", lambda: torch._dynamo.config.patch(disable=True)),
        ("eager", lambda: torch.compiler.set_stance("force_eager")),
    ],
    ids=["suppressed error", "disabled", "stance"],
)
def test_a_silent_fall_back_is_inconclusive(backend, setting):
    kernel = torch.compile(softmax, backend=backend)
    with setting(), pytest.raises(ulpcheck.Inconclusive, match="fell back to eager"):
        verify("softmax", lambda x: kernel(x), shape=(2, 3), **NARROW)


def test_a_function_that_had_hit_its_limit_is_inconclusive():
    kernel = torch.compile(softmax, backend="eager", dynamic=False)
    with torch._dynamo.config.patch(cache_size_limit=1):
        for width in (4, 5):
            kernel(torch.ones(width))
    with pytest.raises(ulpcheck.Inconclusive, match=r"torch\.compiler\.reset"):
        verify("softmax", kernel, shape=(2, 3), **NARROW)


def test_a_graph_break_is_no_fall_back():
    def broken(x):
        x = x.clone()
        torch._dynamo.graph_break()
        return x.softmax(-1)

    assert verify("softmax", torch.compile(broken, backend="eager"), shape=(2, 3), **NARROW).cases


def test_a_fault_of_the_compiler_alone_is_found():
    def wrong(graph, examples):
        return lambda *arguments: [each * 1.001 for each in graph(*arguments)]

    kernel = torch.compile(
        lambda x: x.softmax(-1), backend=wrong
    )  # torch 2.7 has given up on `softmax` by now
    with pytest.raises(ulpcheck.Failure, match="output is wrong"):
        verify("softmax", kernel, shape=(2, 3), **NARROW)


def test_the_checks_do_not_change_what_is_compiled():
    modes = []

    def backend(graph, examples):
        modes.append(torch.are_deterministic_algorithms_enabled())
        return graph

    verify("softmax", torch.compile(lambda x: x.softmax(-1), backend=backend), shape=(2, 3), **NARROW)
    assert set(modes) == {False}


@pytest.mark.thorough
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_compiled_closure_is_watched_in_a_worker(is_lazy):
    made = torch.compile(lambda x: x.softmax(-1), backend="aot_eager", fullgraph=True)
    kernel = (
        (lambda x: torch.compile(torch.softmax, backend="eager")(x, -1)) if is_lazy else lambda x: made(x)
    )
    report = verify("softmax", kernel, shape=(2, 3), isolate=True, **NARROW)
    assert f"compiled code ran in {report.cases} case(s)" in str(report)
