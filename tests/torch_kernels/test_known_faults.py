"""Each known fault of torch's still shows, in its plain torch reproduction."""

import json
import re
import shutil
from dataclasses import asdict, replace
from operator import attrgetter

import pytest
import torch

import ulpcheck
from tests.torch_kernels.conftest import IS_AUDITED_CPU, ON_CUDA
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props import operators
from ulpcheck.props.cases import dtypes
from ulpcheck.props.process.internals import onednn_has_bfloat16
from ulpcheck.props.process.torch_state import switched
from ulpcheck.props.process.worker import Died, Worker
from ulpcheck.props.verdicts.known import read
from ulpcheck.report import html


def results(reproduction):
    names = {"torch": torch, "F": torch.nn.functional}
    exec(reproduction, names)
    return names["got"].detach().cpu(), torch.as_tensor(names["right"]).detach().cpu().double()


def is_beyond_rounding(reproduction):
    got, right = results(reproduction)
    format = FORMATS[dtypes.name_of(got.dtype)]
    # A half type is computed in float32 and rounded once. In the others every step rounds.
    roundings = 1.01 if got.element_size() == 2 else 100
    return not (
        (got.double() - right).abs().numpy() <= roundings * format.rounding_error(right.abs().numpy())
    ).all()


def shows(fault):
    """Any error but the fault's own is raised. A bad address on a GPU would end every later test."""
    needs_worker = "crash" in fault.causes or fault.devices[0] == "cuda"
    try:
        if not needs_worker:
            return is_beyond_rounding(fault.reproduction)
        with Worker() as worker:
            return worker.call(is_beyond_rounding, fault.reproduction, timeout=60)
    except Died as death:
        if death.cause not in fault.causes:
            raise
    except RuntimeError as error:
        if not fault.raises or fault.raises not in str(error):
            raise
    return True


def faults():
    for fault in operators.known_faults():
        marks = ON_CUDA if fault.devices[0] == "cuda" else []
        slow = [pytest.mark.thorough] * ("compile" in fault.reproduction)
        yield pytest.param(fault, id=fault.id, marks=[*slow, *marks])


@pytest.mark.parametrize("fault", list(faults()))
def test_known_fault_reproduces_in_plain_torch(fault):
    if not fault.applies(fault.operators[0], fault.kernels[0], fault.devices[0]):
        pytest.skip(f"recorded for torch {fault.torch}")
    if fault.id.startswith("avx512-") and not onednn_has_bfloat16():
        pytest.skip("this CPU has no bfloat16 instructions")
    if "compile" in fault.reproduction and not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    reproduces = shows(fault)
    if not reproduces and not IS_AUDITED_CPU and fault.devices[0] == "cpu":
        pytest.skip("recorded on another kind of CPU")
    assert reproduces


def test_the_shipped_faults_are_as_valid_as_a_project_must_make_its_own():
    own = ("unseen", "raises", "confirmed")
    shipped = [asdict(each) for each in operators.known_faults()]
    entries = [{key: value for key, value in each.items() if value and key not in own} for each in shipped]
    assert len(read(json.loads(json.dumps(entries)), "torch")) == len(shipped)
    kinds = {"rounding", "drift", "stall", "overflow", "underflow", "instability", "zero", "any"}
    assert {kind for each in shipped for kind in each["unseen"]} == kinds


def test_a_reproduction_counts_only_on_its_own_error():
    fault = next(each for each in operators.known_faults() if each.raises and each.devices[0] == "cpu")
    assert shows(replace(fault, reproduction=f"raise RuntimeError({fault.raises!r})"))
    with pytest.raises(RuntimeError, match="size of tensor"):
        shows(replace(fault, reproduction="torch.ones(2) + torch.ones(3)"))
    for each in operators.known_faults():
        assert "except" not in each.reproduction
        assert bool(each.raises) == ("exception" in each.causes)


@pytest.mark.parametrize(
    "fault", [each for each in operators.known_faults() if not each.confirmed], ids=attrgetter("id")
)
def test_an_unconfirmed_reproduction_runs_and_expects_the_right_result(fault):
    """The CPU agrees with `right`; or where it shares the fault, it does so in float64."""
    on_cpu = fault.reproduction.replace("cuda", "cpu")
    with switched(mkldnn=False):
        if not shows(replace(fault, devices=["cpu"], causes=["value"], reproduction=on_cpu)) or fault.raises:
            return
        with switched(default_dtype=torch.float64):
            got, right = results(
                re.sub(r"(?<=torch\.)b?float16", "float64", on_cpu).replace(".bfloat16()", "")
            )
    assert ((got - right).abs() <= 1e-5 * right.abs() + 1e-12).all()


def test_a_fault_is_called_unconfirmed_wherever_it_is_named(monkeypatch):
    faults = tuple(replace(each, confirmed=False) for each in operators.known_faults())
    monkeypatch.setattr(operators, "known_faults", lambda: faults)
    monkeypatch.setattr(html, "_can_plot", lambda: False)
    report = ulpcheck.verify("logsumexp", dtype="bfloat16", shape=(4, 8), backward=False, examples=0)
    label = "logsumexp-rounds-every-step (unconfirmed)"
    overview = replace(report, runs=[*report.runs, replace(report.runs[0], operator="another")])
    assert all(label in each for each in (str(report), str(overview), report._repr_html_()))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("operator", "dtype", "fault"),
    [
        ("logsumexp", "bfloat16", "logsumexp-rounds-every-step"),
        ("cross_entropy", "float16", "cross-entropy-smooths-in-half"),
    ],
)
def test_a_fault_is_still_known_where_its_looser_bound_is_infinite(operator, dtype, fault):
    assert fault in str(ulpcheck.verify(operator, dtype=dtype, seed=0))


# What each fault's own reproduction does not show: how far its condition and its unseen kinds have to reach.
REACHES = {
    "attention-sums-gradients-in-half": """
q, k = torch.zeros(1, 1, 33, 8, dtype=torch.float16), torch.zeros(1, 1, 8, 8, dtype=torch.float16)
v, dy = torch.ones_like(k, requires_grad=True), torch.zeros_like(q)
dy[0, 0, 0], dy[0, 0, 1], dy[0, 0, -1] = 2048, 1, -2048
(got,), right = torch.autograd.grad(F.scaled_dot_product_attention(q, k, v), v, dy), 1 / 8
""",
    "logsumexp-rounds-every-step": """
x = torch.tensor([140, 139], dtype=torch.bfloat16, requires_grad=True)
(got,), right = torch.autograd.grad(x.logsumexp(0), x), x.double().softmax(0)
""",
    "cross-entropy-smooths-in-half": """
x, target = torch.full((1, 65537), -30.0), torch.tensor([0])
x[0, 0] = 0
half, double = x.half().requires_grad_(), x.double().requires_grad_()
for each in (half, double):
    weight = torch.full_like(each[0], 30)
    F.cross_entropy(each, target, weight, reduction="sum", label_smoothing=1e-3).backward()
got, right = half.grad, double.grad
""",
}


@pytest.mark.parametrize("fault", REACHES)
def test_a_fault_reaches_as_far_as_it_is_recorded(fault):
    reproduces = is_beyond_rounding(REACHES[fault])
    if not reproduces and not IS_AUDITED_CPU:
        pytest.skip("recorded on another kind of CPU")
    assert reproduces
