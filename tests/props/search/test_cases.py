"""`ulpcheck.cases`, in Hypothesis tests as a user writes them."""

import functools
import os
import pickle
import random
import re
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

import ulpcheck
from tests.front import kernels
from tests.helpers import quick_first
from ulpcheck.props import operators

SMALL = (range(1, 4), range(2, 9))
ONE_ROW = {"shape": (range(1, 40),), "layouts": "contiguous"}
pytestmark = pytest.mark.filterwarnings("error::hypothesis.errors.HypothesisWarning")


def run(strategy, test, seed=0, **changes):
    """Under Hypothesis's defaults, health checks included. A deadline would make these tests timed."""
    defaults = hypothesis.settings.get_profile("default")
    settings = hypothesis.settings(defaults, **{"database": None, "deadline": None, **changes})
    hypothesis.seed(seed)(settings(given(strategy)(lambda case: test(case))))()


def some(operator="softmax", count=12, **keywords):
    found = []
    run(ulpcheck.cases(operator, **keywords), found.append, max_examples=count)
    return found


def shrunk(kernel, operator="softmax", seed=0, without=(), **keywords):
    """The case that Hypothesis reports, and its failure."""
    tried, strategy = [], ulpcheck.cases(operator, **keywords)
    phases = set(Phase) - {Phase.explain, *without}  # that one traces every line, and is slow
    with pytest.raises(ulpcheck.Failure) as raised:
        run(strategy, lambda case: tried.append(case) or case.check(kernel), seed, phases=phases)
    return tried[-1], raised.value


def wrong_if(condition):
    return lambda x, dim=-1: kernels.right(x, dim) * (1.5 if condition(x, dim) else 1)


def saved_files():
    return list(Path(os.environ["ULPCHECK_DIR"]).glob("*"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("seed", "width", "keywords"),
    quick_first([(0, 17, ONE_ROW), (0, 17, {}), (1, 300, {}), (2, 1024, {}), (3, 4096, {})]),
)
def test_a_fault_above_some_width_shrinks_to_the_next(seed, width, keywords):
    case, failure = shrunk(
        wrong_if(lambda x, dim: x.shape[-1] > width), seed=seed, backward=False, **keywords
    )
    assert repr(case) == f"<softmax: float32; input ({width + 1},)>"
    assert saved_files() == [failure.path]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("condition", "keywords", "summary"),
    [
        (
            lambda x, dim: not x.is_contiguous(),
            {"layouts": ["contiguous", "sliced"]},
            "float32; input (2,[ 1]*) sliced",
        ),
        (lambda x, dim: (x.abs() > 500).any() and x.isfinite().all(), {}, r"float32; input (1,) \w+"),
        (lambda x, dim: dim == 0, {"vary": ["dim"]}, "float32; input (1,); dim=0"),
        (lambda x, dim: x.dtype == torch.half, {"dtype": ["float32", "half"]}, "float16; input (1,)"),
    ],
    ids=["layout", "family", "option", "dtype"],
)
def test_a_fault_shrinks_to_the_one_thing_that_it_needs(condition, keywords, summary):
    case, _ = shrunk(wrong_if(condition), backward=False, **keywords)
    assert re.fullmatch(summary.replace("(", r"\(").replace(")", r"\)"), repr(case)[len("<softmax: ") : -1])


def test_the_last_failure_is_explained_saved_and_replays():
    moderate = {"input": (-10, 10)}  # near overflow, a replay of the right kernel would be inconclusive
    _, failure = shrunk(kernels.ignores_strides, without=[Phase.shrink], shape=SMALL, values=moderate)
    assert type(failure) is ulpcheck.Failure
    for words in ("(mpmath)", "passes when: input is contiguous", str(failure.path)):
        assert words in str(failure)
    assert failure.report.verdict == "fail"
    assert ulpcheck.replay(failure.token, kernels.ignores_strides).verdict == "fail"
    assert ulpcheck.replay(failure.path, kernels.right).verdict == "pass"


def test_a_failure_caught_inside_a_test_is_saved_only_if_that_is_asked_for():
    caught = []

    def test(case):
        with pytest.raises(ulpcheck.Failure, match="is wrong") as raised:
            case.check(wrong_if(lambda x, dim: True))
        caught.append(raised.value)

    run(
        ulpcheck.cases("softmax", shape=SMALL, backward=False, values={"input": (-4, 4)}),
        test,
        max_examples=4,
    )
    assert saved_files() == []
    assert [caught[0].path] == saved_files()
    assert (
        caught[0].report.failures[0].token == caught[0].token == pickle.loads(pickle.dumps(caught[0])).token
    )


@pytest.mark.thorough
def test_a_failure_replays_first_from_hypothesiss_database():
    seen = []

    phases = [Phase.reuse, Phase.generate, Phase.shrink]

    @hypothesis.settings(
        database=InMemoryExampleDatabase(), derandomize=False, max_examples=200, phases=phases
    )
    @given(ulpcheck.cases("softmax", backward=False))
    def test(case):
        seen.append(repr(case))
        case.check(wrong_if(lambda x, dim: x.shape[-1] > 5))

    for _ in range(2):
        seen.clear()
        with pytest.raises(ulpcheck.Failure):
            test()
    assert seen[0] == "<softmax: float32; input (6,)>"


@pytest.mark.sampled(3)
@pytest.mark.parametrize("operator", operators.built_in().values(), ids=lambda each: each.name)
def test_no_health_check_trips_for_any_operator(operator):
    assert len(some(operator.name, vary=operator.optional)) == 12


@pytest.mark.parametrize(
    ("operator", "function"),
    [("softmax", F.softmax), ("cross_entropy", F.cross_entropy), ("layer_norm", F.layer_norm)],
)
def test_the_arguments_suit_torchs_function(operator, function):
    for case in some(operator, dtype="float64"):
        assert function(**case.arguments).dtype == torch.float64


def test_the_arguments_have_their_strides_and_are_copies():
    for case in some(shape=(3, 4), layouts=["sliced"]):
        assert not case.arguments["input"].is_contiguous()
        case.arguments["input"].fill_(torch.nan)
        case.arguments["dim"] = 7
        case.check(lambda x, dim: kernels.right(x, dim) * (2 if x.isnan().any() else 1))
    assert all(isinstance(case.arguments["tensors"], list) for case in some("concat"))


def test_an_optional_argument_keeps_its_default_unless_it_is_named():
    def values(name, **keywords):
        return [case.arguments[name] for case in some("layer_norm", 16, **keywords)]

    assert set(values("eps")) == {1e-5}
    assert set(values("eps", fixed={"eps": 0.5})) == {0.5}
    assert len(set(values("eps", vary=["eps"]))) > 1
    assert set(values("weight")) == {None}
    assert {each is None for each in values("weight", vary=["weight"])} == {False, True}


def test_a_kernel_gets_the_normalized_shape_if_it_needs_one():
    def norm(x, normalized_shape):
        return F.layer_norm(x.double(), normalized_shape).float() + 1

    for kernel in (norm, lambda x: norm(x, x.shape[-1:])):
        with pytest.raises(ulpcheck.Failure, match="output is wrong") as raised:
            some("layer_norm", 1, backward=False)[0].check(kernel)
        assert ulpcheck.replay(raised.value.token, kernel).verdict == "fail"


@pytest.mark.parametrize(
    ("operator", "keywords", "kernel", "reason"),
    [
        ("softmax", {"vary": ["dim"]}, kernels.scaled, "no such keyword"),
        ("softmax", {"fixed": {"dim": 0}}, kernels.scaled, "dim=0, which the kernel does not take"),
        ("softmax", {}, functools.partial(kernels.right, dim=0), "the kernel binds 0"),
        ("layer_norm", {}, kernels.biased, "needs weight"),
        ("rms_norm", {}, lambda x, eps=1e-6: x, "needs eps"),
    ],
)
def test_a_kernel_that_does_not_fit_the_case_is_a_type_error(operator, keywords, kernel, reason):
    with pytest.raises(TypeError, match=reason):
        some(operator, 1, **keywords)[0].check(kernel)


def test_a_convention_may_be_built_into_the_kernel():
    with pytest.raises(ulpcheck.Failure):
        some(count=1, fixed={"masked_rows": "zero"})[0].check(kernels.scaled)


@pytest.mark.parametrize(
    ("keywords", "error", "remedy"),
    [
        ({"examples": 5}, TypeError, "max_examples"),
        ({"seed": 5}, TypeError, "hypothesis.seed"),
        ({"kernel": kernels.right}, TypeError, "case.check"),
        ({"shapes": (2, 2)}, TypeError, "its keywords are example, dtype"),
        ({"shape": (2, 2), "fixed": {"dim": 4}}, ValueError, "does not fit rank 2"),
        ({"vary": ["axis"]}, ValueError, "has only input"),
    ],
)
def test_misuse_is_refused_before_any_draw(keywords, error, remedy):
    with pytest.raises(error, match=remedy):
        ulpcheck.cases("softmax", **keywords)


def test_an_output_with_no_gradient_is_misuse():
    with pytest.raises(ValueError, match="backward=False"):
        some(count=1, shape=(2, 3))[0].check(lambda x: kernels.right(x).detach())


def test_one_case_that_shows_nothing_is_not_inconclusive():
    def unless_narrow(x):
        if x.shape[-1] < 9:
            raise ulpcheck.Unsupported
        return kernels.right(x)

    assert some(count=1, shape=(0, 3))[0].check(kernels.right) is None
    for width in (3, 9):
        assert some(count=1, shape=(2, width))[0].check(unless_narrow) is None


def test_memory_is_checked():
    with pytest.raises(ulpcheck.Failure, match="mutates"):
        some(count=1, shape=SMALL, backward=False)[0].check(kernels.overwrites)


def test_the_users_known_faults_excuse_a_case(tmp_path, monkeypatch):
    (case,) = some(count=1, backward=False)
    with pytest.raises(ulpcheck.Failure):
        case.check(kernels.scaled)
    fault = 'id = "a"\nsummary = "b"\noperators = "softmax"\nkernels = "*:scaled"\noutputs = "output"'
    (tmp_path / "own.toml").write_text(f"[[fault]]\n{fault}")
    monkeypatch.setenv("ULPCHECK_SETTINGS", str(tmp_path / "own.toml"))
    case.check(kernels.scaled)


def test_a_formula_has_cases():
    @ulpcheck.formula.operator(x="... width", by=[2.0, 3.0])
    def stretched(x, by=2.0):
        return x * by

    case, _ = shrunk(lambda x, by: x * 2, stretched, without=[Phase.shrink], vary=["by"])
    assert case.arguments["by"] == 3


@pytest.mark.thorough
def test_an_isolated_kernel_may_crash():
    *right, wrong = some(count=3, isolate=True) + some(count=1, dtype="float16", isolate=True)
    for case in right:
        case.check(kernels.segfaults_in_float16)
    with pytest.raises(ulpcheck.Failure, match="SIGSEGV") as raised:
        wrong.check(kernels.segfaults_in_float16)
    assert saved_files() == [raised.value.path]


def test_a_check_steers_and_may_be_repeated(monkeypatch):
    scores, target = [], hypothesis.target
    monkeypatch.setattr(hypothesis, "target", lambda score, label: scores.append(target(score, label=label)))
    run(ulpcheck.cases("softmax", shape=SMALL), lambda case: case.check() or case.check(), max_examples=6)
    assert len(scores) == 6
    assert 0 < max(scores) <= 1


def test_checks_count_against_neither_the_deadline_nor_a_health_check(monkeypatch):
    now = [0.0]

    def slow(x):
        now[0] += 3600 * (1 + random.random())
        return kernels.right(x)

    strategy = ulpcheck.cases("softmax", shape=SMALL)
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    run(strategy, lambda case: case.check(slow), max_examples=16, deadline=200)
    assert now[0] > 0


@pytest.mark.parametrize("seeks", quick_first([ulpcheck.verify, ulpcheck.compare]), ids=["verify", "compare"])
def test_a_search_inside_a_test_leaves_that_test_alone(seeks, monkeypatch):
    def draws(work):
        def test(data):
            first = data.draw(st.integers(0, 99))
            work()
            hypothesis.target(first)
            seen.append((first, data.draw(st.integers(0, 99)), random.random(), np.random.random()))

        seen = []
        run(st.data(), test, max_examples=2)
        return seen

    searched = draws(
        lambda: seeks(
            "softmax", kernels.right, shape=(1, 2), backward=False, examples=2, layouts="contiguous"
        )
    )
    assert searched == draws(lambda: None)
