"""Chains: the oracle, what the search draws, and what it says of a chain that breaks."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from ulpcheck.oracles import chains as oracle
from ulpcheck.oracles.contracts import STRICT
from ulpcheck.props import operators
from ulpcheck.props.cases.case import build
from ulpcheck.props.cases.covering import Covering
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.operators import chains
from ulpcheck.props.operators.chains import plan
from ulpcheck.props.search.boundary import fitting_draw
from ulpcheck.props.search.budget import Budget
from ulpcheck.runs import running
from ulpcheck.runs.jobs import jobs

CHAIN = operators.find("chain")


def drawn(count, scenario=Scenario(16, 2), **settings):  # noqa: B008
    (job,) = jobs(CHAIN, **settings)
    stream = Stream(0, "chains")
    for _ in range(count):
        try:
            yield build(CHAIN, Plan(job.space, scenario, stream.index).finish().recipe)
        except Unfit:
            continue


def with_layer(name, replacement):
    """Torch in float64 with one rounding after each stage, but for one layer."""

    def kernel(x, stages, parameters=None):
        dtype, wide = x.dtype, parameters and [each.double().contiguous() for each in parameters]
        for stage in stages:
            if stage[0] == name:
                x = replacement(x, **oracle.arguments(stage, parameters))
            elif stage[0] in oracle.VIEWS:
                x = chains.run(x, [stage], wide)
            else:  # a dense tensor in and a dense gradient back avoid torch's faults of layout
                x = chains.run(x.double().contiguous(), [stage], wide)
                if x.requires_grad:
                    x.register_hook(lambda gradient: gradient.clone(memory_format=torch.contiguous_format))
                x = x.to(dtype)
        return x

    return kernel


def test_the_oracle_agrees_with_torch_on_every_kind_of_stage():
    names = set()
    for case in drawn(150, dtype="float64", backward=False):
        input, *parameters = map(torch.from_numpy, case.inputs.values())
        exact = case.expected(STRICT)["output"].evaluate()
        got = chains.run(input, case.options["stages"], parameters)
        np.testing.assert_allclose(got, exact.numbers.lower(exact.value), rtol=1e-8, atol=1e-8)
        names |= {stage[0].rstrip("123d") or stage[0] for stage in case.options["stages"]}
    assert names == {name.rstrip("123d") for name in oracle.VIEWS | oracle.LAYERS}


def test_the_boundary_has_each_pattern_with_six_layers():
    (job,) = jobs(CHAIN, backward=False)
    covering = Covering(0)
    cases = [fitting_draw(job.space, each, covering).build(CHAIN) for each in plan.patterns()]
    assert [CHAIN.facts(case)["pattern"] for case in cases] == [*plan.PATTERNS] * 6


def test_no_stage_exceeds_the_budget_whatever_the_theme():
    cases = list(drawn(100, Scenario(131_073, 131_073)))
    sizes = [math.prod(shape) for case in cases for _, *shapes in chains._walk(case) for shape in shapes]
    sizes += [array.size for case in cases for array in case.tensors.values()]
    assert plan.MOST_ELEMENTS / 4 < max(sizes) <= plan.MOST_ELEMENTS


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_rounding_between_stages_is_admitted(dtype, examples):
    report = ulpcheck.verify(
        "chain", with_layer(None, None), dtype=dtype, layouts="contiguous", examples=examples
    )
    assert report.ratio > 0.1


@pytest.mark.thorough
def test_a_chain_is_shrunk_to_the_stages_that_break_it():
    def ignores_strides(x):
        return x.as_strided(x.shape, torch.empty(x.shape).stride()).double().tanh().to(x.dtype)

    def after_permute(x):
        is_permuted = not x.is_contiguous() and x.untyped_storage().nbytes() >= x.nbytes
        return ignores_strides(x) if is_permuted else x.double().tanh().to(x.dtype)

    kernel = with_layer("tanh", after_permute)
    with pytest.raises(ulpcheck.Failure, match=r"before stage 2, tanh\(\), the first that breaks") as raised:
        ulpcheck.verify("chain", kernel, layouts="contiguous", backward=False, examples=2000)
    replayed = ulpcheck.replay(raised.value.token, kernel)
    assert replayed.verdict == "fail"
    view, layer = replayed.case.options["stages"]
    assert (view[0] in oracle.VIEWS, layer) == (True, ("tanh",))


@pytest.mark.thorough
def test_the_first_stage_that_breaks_is_named_in_a_given_chain():
    stages = (
        ("conv2d", ("weight", 0), ("padding", 1)),
        ("gelu",),
        ("adaptive_avg_pool2d", ("output_size", 1)),
    )
    kernel = with_layer("gelu", lambda x: F.gelu(x, approximate="tanh"))
    with pytest.raises(ulpcheck.Failure, match=r"before stage 2, gelu\(\)"):
        ulpcheck.verify("chain", kernel, fixed={"stages": stages}, shape=(1, 2, 3, 3), layouts="contiguous")


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ((("dropout",),), "must be a tuple of stages"),
        ((("linear", ("weight", 1)),), "must be a tuple of stages"),
        ("relu", "must be a tuple of stages"),
        ((("relu", ("inplace", True)),), r"stage 1, relu\(inplace=True\), does not fit"),
        (
            (("relu",), ("reshape", ("shape", (5,)))),
            r"stage 2, reshape\(shape=\(5,\)\), does not fit shape \(2, 3\)",
        ),
        ((("linear", ("weight", 0)),), "stage 1, linear"),
    ],
)
def test_stages_that_make_no_sense_are_refused(stages, words):
    x = torch.ones(2, 3)
    with pytest.raises(ValueError, match=words):
        ulpcheck.judge("chain", {"input": x, "stages": stages}, {"output": x})


@pytest.mark.thorough
def test_the_search_finds_the_compiled_pooling_fault():
    reference = next((each for each in CHAIN.references if each.name == "compiled"), None)
    if reference is None:
        pytest.skip("needs a C++ compiler")
    (job,) = jobs(CHAIN, reference, layouts="contiguous", timeout=600)
    run = running.run(job, Budget(0), seed=0)
    assert run.doubt is None
    assert all(each.known for each in run.findings)
    assert "compiled-avg-pool-divisor" in [each.known for each in run.findings]
