"""The search on AdamW: which cases it makes, which kernels pass, and optimiser classes as kernels."""

import math
from functools import partial

import pytest
import torch

import ulpcheck
from benchmarks.zoo import CORRECT, FAULTY, TUNED_ON
from tests.helpers import UNEXPLAINED, verify
from tests.operators.adamw.adamw_kernels import KERNELS, is_admitted
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props import operators
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.budget import Budget
from ulpcheck.report.model import Report
from ulpcheck.runs import running
from ulpcheck.runs.jobs import jobs

ADAMW = operators.find("adamw")
PLAIN = CORRECT["adamw_double_scalars"].kernel
thorough = partial(pytest.param, marks=pytest.mark.thorough)


def brief(kernel, examples=0, **settings):
    (job,) = jobs(ADAMW, kernel, **settings)
    return Report(0, [running.run(job, Budget(examples, is_brief=True), 0)], {})


def in_each_dtype(zoo, quick):
    """The quick profile takes one dtype, in turn, of each of the first `quick` kernels."""
    entries = [entry for entry in zoo.values() if entry.operator == "adamw"]
    for number, entry in enumerate(entries):
        for dtype in entry.dtypes:
            is_quick = number < quick and dtype == entry.dtypes[number % len(entry.dtypes)]
            case = pytest.param if is_quick else thorough
            yield case(entry.kernel, dtype, id=f"{entry.name}-{dtype}")


@pytest.mark.parametrize(("kernel", "dtype"), list(in_each_dtype(CORRECT, quick=2)))
def test_correct_kernels_pass(kernel, dtype, examples):
    report = brief(kernel, examples, dtype=dtype)
    assert report.verdict == "pass", str(report)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_other_correct_forms_pass(kernel, dtype, examples):
    contract = "standard" if is_admitted(kernel, dtype) else "loose"
    assert (
        ulpcheck.verify("adamw", kernel, dtype=dtype, contract=contract, examples=examples).verdict == "pass"
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("kernel", "dtype"), list(in_each_dtype(TUNED_ON, quick=6)))
def test_faulty_kernels_fail_with_no_luck(kernel, dtype):
    (job,) = jobs(ADAMW, kernel, dtype=dtype)
    assert running.run(job, Budget(0, explains=False), 0).findings


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("name", ["adamw_no_decay", "adamw_other_mode"])
def test_wrong_formulas_fail_in_every_dtype(name, dtype):
    with pytest.raises(ulpcheck.Failure):
        verify(ADAMW, partial(FAULTY[name].kernel, mode=0), UNEXPLAINED, dtype=dtype)


@pytest.mark.parametrize(
    "dtype",
    [
        {"params": "float32", "grads": "float16"},
        thorough({"params": "bfloat16", "exp_avgs": "float32", "exp_avg_sqs": "float32"}),
    ],
    ids=str,
)
def test_float32_beside_half_gradients(dtype):
    assert brief(PLAIN, dtype=dtype).verdict == "pass"

    def squares_in_half(params, grads, exp_avgs, exp_avg_sqs):
        for w, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
            squared = 0.999 * v + 0.001 * (g * g).float()
            PLAIN([w], [g], [m], [v], step=1, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)
            v.copy_(squared)

    assert brief(squares_in_half, dtype=dtype).verdict == "fail"


def test_torch_claims_no_mixed_dtypes():
    assert brief(None, dtype={"grads": "bfloat16"}).verdict == "inconclusive"


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("reference", "dtype", "faults"),
    [
        (2, "float32", {"fused-adamw-ignores-strides", "fused-adamw-leaves-its-view"}),
        (0, "float16", {"adamw-divides-by-zero", "adamw-rounds-every-operation"}),
    ],
)
def test_the_boundary_cases_find_torchs_faults(reference, dtype, faults):
    report = brief(ADAMW.references[reference], dtype=dtype)
    assert report.verdict == "pass", str(report)
    assert {finding.known for finding in report.runs[0].findings} == faults


def recipes(kernel=PLAIN, **settings):
    return [draw.recipe for draw in boundary_draws(jobs(ADAMW, kernel, **settings)[0].space)]


def test_the_boundary_cases_cross_the_limits():
    drawn = recipes()
    lists = [
        [math.prod(t.shape) for n, t in each.tensors.items() if n.startswith("params")] for each in drawn
    ]
    assert max(map(len, lists)) > 770
    assert {0, 65_536, 65_537, 131_073} <= {size for sizes in lists for size in sizes}
    assert any(len(sizes) > 32 and sizes[-1] == 0 for sizes in lists)
    assert {1, 2**24 + 1} <= {each.options["step"] for each in drawn}
    assert {(each.options["mode"], each.options["bias_correction"]) for each in drawn} == {
        (0, True),
        (1, True),
        (1, False),
    }
    assert all(each.options["amsgrad"] == ("max_exp_avg_sqs[0]" in each.tensors) for each in drawn)


def test_a_pinned_shape_holds_for_every_tensor_and_keeps_the_hard_values():
    drawn = recipes(shape=(8, 512))
    assert {tensor.shape for each in drawn for tensor in each.tensors.values()} == {(8, 512)}
    assert {"near_zero", "exact"} <= {each.tensors["grads[0]"].family for each in drawn}
    assert any(each.options["found_inf"] for each in drawn)


@pytest.mark.thorough
def test_a_trajectory_goes_on_from_the_kernels_own_state_and_replays():
    last = {}

    def stale_on_its_own_state(params, grads, exp_avgs, exp_avg_sqs, *, step, lr):
        is_own = step == 3 and torch.equal(last.get("m", torch.zeros(0)), exp_avgs[0].flatten())
        rest = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
        PLAIN(params, grads, exp_avgs, exp_avg_sqs, step=step - is_own, lr=lr, **rest)
        last["m"] = exp_avgs[0].flatten().clone()

    (failure,) = brief(stale_on_its_own_state).failures
    assert "call 3 of a sequence" in failure.message
    assert ulpcheck.replay(failure.token, stale_on_its_own_state).verdict == "fail"
    assert ulpcheck.replay(failure.path, PLAIN).verdict == "pass"


@pytest.mark.thorough
@pytest.mark.parametrize("fixed", [{}, {"step": 2}], ids=str)
def test_a_kernel_that_is_not_told_the_step_gets_no_trajectory(fixed):
    calls = []

    def one_step(params, grads, exp_avgs, exp_avg_sqs, grad_scale=1.0):
        calls.append([each.clone() for each in params])
        settings = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01, "step": 1} | fixed
        PLAIN(params, grads, exp_avgs, exp_avg_sqs, grad_scale=float(grad_scale), **settings)

    ulpcheck.verify(ADAMW, one_step, fixed=fixed, examples=0)
    # It does get each tensor of a list again, alone.
    assert any(
        len(first) == 3
        and all(len(call) == 1 for call in rest)
        and all(map(torch.equal, first, [call[0] for call in rest]))
        for first, *rest in zip(calls, calls[1:], calls[2:], calls[3:], strict=False)
    )


def test_amsgrad_and_its_state_go_together():
    with pytest.raises(ValueError, match="amsgrad needs max_exp_avg_sqs; name it"):
        ulpcheck.verify("adamw", lambda p, g, m, v, amsgrad=False: None)
    with pytest.raises(ValueError, match="max_exp_avg_sqs needs amsgrad"):
        ulpcheck.verify("adamw", lambda p, g, m, v, max_exp_avg_sqs=None: None)


class OwnNames(torch.optim.Optimizer):
    """It keeps float32 moments and weights under other names, and counts steps in an attribute."""

    def __init__(self, params, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.taken = 0

    def initial(self, weight):
        return torch.zeros_like(weight, dtype=torch.float32)

    def step(self):
        self.taken += 1
        for w in self.param_groups[0]["params"]:
            state = self.state[w]
            if not state:
                state.update(square=self.initial(w), mean=self.initial(w), master=w.detach().float().clone())
            lists = [[each] for each in (state["master"], w.grad, state["mean"], state["square"])]
            PLAIN(*lists, step=self.taken, **self.defaults)
            w.detach().copy_(state["master"])


class StartsAboveZero(OwnNames):
    def initial(self, weight):
        return super().initial(weight) + 1e-3


def test_an_optimiser_class_is_varied_in_what_its_constructor_names():
    report = brief(OwnNames, dtype="bfloat16")
    assert report.verdict == "pass", str(report)
    assert report.runs[0].varied[4:] == ["step", "lr", "betas", "eps", "weight_decay"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("wrong", [StartsAboveZero, torch.optim.Adam], ids=lambda each: each.__name__)
def test_a_wrong_optimiser_class_fails(wrong):
    (failure,) = brief(wrong).failures
    assert "is wrong" in failure.message or "are wrong" in failure.message


def test_a_partial_of_torchs_class_is_a_users_kernel():
    fused = partial(torch.optim.AdamW, fused=True, eps=1e-6)
    report = brief(fused, layouts="contiguous")
    assert report.verdict == "pass", str(report)
    assert {"amsgrad", "maximize"} <= set(report.runs[0].varied)
    assert "eps" not in report.runs[0].varied
    assert brief(fused, layouts=["contiguous", "permuted"]).verdict == "fail"
    assert jobs(ADAMW, torch.optim.AdamW)[0].kernel.reference is ADAMW.references[0]


def test_an_optimiser_with_other_state_is_told_what_to_do():
    with pytest.raises(TypeError, match="is not AdamW's 2 moments; pass a function"):
        brief(torch.optim.SGD)


@pytest.mark.thorough
def test_an_optimiser_class_runs_in_a_worker():
    assert brief(partial(torch.optim.AdamW, foreach=True), isolate=True).verdict == "pass"
