"""The property runs: each of torch's kernels is within its bounds, known faults aside."""

import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from tests.helpers import needs_cuda, setting
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props import operators
from ulpcheck.props.cases import dtypes
from ulpcheck.props.process.internals import onednn_has_bfloat16
from ulpcheck.props.process.worker import Died, Worker
from ulpcheck.report.model import Report
from ulpcheck.runs import audit, running

QUICK_DTYPES = ("float32", "bfloat16")
# oneDNN picks its code by the CPU's model. On this kind of CPU, all of its faults are recorded and repeat.
IS_AUDITED_CPU = torch.backends.cpu.get_cpu_capability() == "AVX2" and not any(
    getattr(torch.ops.mkldnn, f"_is_mkldnn_{half}_supported")() for half in ("bf16", "fp16")
)


def runs(device, *marks):
    for job in audit.plan([], None, [], device=device):
        slow = [] if job.dtype in QUICK_DTYPES else [pytest.mark.thorough]
        name = f"{job.space.operator.name}-{job.kernel.name}-{job.dtype}-{device}"
        yield pytest.param(job, id=name, marks=[*slow, *marks])


def cuda_runs():
    if not torch.cuda.is_available():
        return [pytest.param(None, id="cuda", marks=[needs_cuda, pytest.mark.cuda])]
    return list(runs("cuda", pytest.mark.cuda))


@pytest.mark.parametrize("job", [*runs("cpu"), *cuda_runs()])
def test_torch_is_within_its_bounds(job, examples):
    is_quick = examples < 100
    with ExitStack() as stack:
        if is_quick and not IS_AUDITED_CPU:
            stack.enter_context(setting(torch.backends.mkldnn, "enabled", False))
        run = running.run(replace(job, space=replace(job.space, brief=is_quick)), examples, seed=0)
    report = Report(0, [run], {})
    assert report.verdict == "pass", str(report)


def is_beyond_rounding(reproduction):
    names = {"torch": torch, "F": torch.nn.functional}
    exec(reproduction, names)
    got, right = names["got"].detach().cpu(), torch.as_tensor(names["right"]).detach().cpu().double()
    format = FORMATS[dtypes.name_of(got.dtype)]
    # A half type is computed in float32 and rounded once. In the others every step rounds.
    roundings = 1.01 if got.element_size() == 2 else 100
    return not (
        (got.double() - right).abs().numpy() <= roundings * format.rounding_error(right.abs().numpy())
    ).all()


def faults():
    for fault in operators.known_faults():
        marks = [needs_cuda, pytest.mark.cuda] if fault.devices[0] == "cuda" else []
        yield pytest.param(fault, id=fault.id, marks=marks)


@pytest.mark.parametrize("fault", list(faults()))
def test_known_fault_reproduces_in_plain_torch(fault):
    if not fault.applies(fault.operators[0], fault.kernels[0], fault.devices[0]):
        pytest.skip(f"recorded for torch {fault.torch}")
    if fault.id.startswith("avx512-") and not onednn_has_bfloat16():
        pytest.skip("this CPU has no bfloat16 instructions")
    if "compile" in fault.reproduction and not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    if not {"crash", "exception"} & set(fault.causes):
        reproduces = is_beyond_rounding(fault.reproduction)
    else:
        with Worker() as worker:
            try:
                reproduces = worker.call(is_beyond_rounding, fault.reproduction, timeout=30)
            except Died:
                reproduces = "crash" in fault.causes
            except RuntimeError:
                reproduces = "exception" in fault.causes
    if not reproduces and not IS_AUDITED_CPU and fault.devices[0] == "cpu":
        pytest.skip("recorded on another kind of CPU")
    assert reproduces
