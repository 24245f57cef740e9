"""A known fault with a looser bound excuses no gross error but the one that it records."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests.helpers import quick_first
from ulpcheck.props import operators
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.process import worker
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.verdicts.judge import judge
from ulpcheck.props.verdicts.known import read
from ulpcheck.runs.jobs import jobs

BUILT_IN = [
    replace(fault, operators=[name for name in fault.operators if name in operators.built_in()])
    for fault in operators.known_faults()
]
LOOSER = [fault for fault in BUILT_IN if fault.operators and fault.within is not None]
SIZES = ((5, 3), (600, 2), (3, 600), (40, 40), (3000, 1), (2, 3000))
GROSS = {"zero": np.zeros_like, "negated": np.negative}


@pytest.fixture(autouse=True, scope="module")
def _workers_share_one_import_of_torch():
    with worker.shared():
        yield


@cache
def gross_errors(operator, dtype, sizes):
    """torch's results on normal values of any scale, each zeroed and negated in turn."""
    job, stream, found = jobs(operators.find(operator), None, dtype=dtype)[0], Stream(0, operator), []
    with Examiner(job.kernel, job.conditions) as examiner:
        for number, (width, rows) in enumerate(sizes):
            try:
                drawn = Plan(
                    job.space, Scenario(width, rows, unusual=bool(number % 2)), stream.index
                ).finish()
            except Unfit:
                continue
            case = drawn.build(job.space.operator)
            outcome = examiner.run(case)
            for name, got in outcome.outputs.items():
                for kind, change in GROSS.items() if len(np.unique(got[np.isfinite(got)])) >= 4 else ():
                    wrong = replace(outcome, outputs={name: change(got)}, problems=[])
                    found += [
                        (kind, judge(case, wrong, job.conditions.contract, confirm=False, partial=True))
                    ]
    return found


@pytest.mark.sampled(12)
@pytest.mark.parametrize("fault", LOOSER, ids=lambda fault: fault.id)
def test_no_shipped_fault_excuses_a_zeroed_or_negated_result(fault, examples):
    """It is tried as if every case met its condition."""
    names, sizes = (fault.operators[:2], SIZES[:4]) if examples < 100 else (fault.operators, SIZES * 4)
    dtype = fault.when.get("dtype", "bfloat16")
    verdicts = [
        (kind, str(wrong), replace(fault, when={}).explains(wrong, problem))
        for operator in names
        for kind, wrong in gross_errors(operator, dtype if isinstance(dtype, str) else dtype[-1], sizes)
        for problem in wrong.problems
        if problem.subject.partition("[")[0] in fault.outputs
    ]
    assert verdicts
    assert [text for kind, text, is_excused in verdicts if is_excused and kind not in fault.unseen] == []


def is_excused(faults, judgement):
    assert judgement.problems
    return all(any(fault.explains(judgement, each) for fault in faults) for each in judgement.problems)


def shipped(operator):
    return [each for each in LOOSER if each.applies(operator, "torch", "cpu")]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


@pytest.mark.thorough
@pytest.mark.parametrize("classes", [512, 5000])
def test_a_negated_loss_is_not_torchs_rounding(classes):
    inputs = {"input": normal(300, classes), "target": torch.arange(300), "label_smoothing": 0.1}
    negated = {"output": -F.cross_entropy(**inputs)}
    assert not is_excused(shipped("cross_entropy"), ulpcheck.judge("cross_entropy", inputs, negated))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("operator", "shapes"),
    [
        ("layer_norm", {"input": (4096, 8), "weight": (8,), "grad_output": (4096, 8)}),
        ("conv2d", {"input": (16, 2, 18, 18), "weight": (2, 2, 3, 3), "grad_output": (16, 2, 16, 16)}),
    ],
)
def test_a_zero_weight_gradient_is_not_torchs_sum_in_half(operator, shapes):
    inputs = {name: normal(*shape) for name, shape in shapes.items()}
    zero = ulpcheck.judge(operator, inputs, {"grad_weight": torch.zeros_like(inputs["weight"])})
    assert not is_excused(shipped(operator), zero)


def test_a_users_fault_is_narrowed_only_if_it_has_a_looser_bound():
    x = normal(2, 60_000).abs()
    entry = {"id": "a", "summary": "b", "operators": "logsumexp", "outputs": "output", "kernels": "*"}
    looser = read([entry | {"within": {"accumulator": "storage", "intermediates": "storage"}}], "mine")
    negated = ulpcheck.judge("logsumexp", {"input": x}, {"output": -x.logsumexp(-1)})
    assert is_excused(read([entry], "mine"), negated)
    assert not is_excused(looser, negated)
    short = torch.tensor([[0, -1, -2]]).bfloat16()
    rounded = (short.float().logsumexp(-1) + 2**-8).bfloat16()
    assert is_excused(looser, ulpcheck.judge("logsumexp", {"input": short}, {"output": rounded}))


@pytest.mark.thorough
@pytest.mark.parametrize("factor", quick_first([1.5, 3]))
def test_a_scaled_gradient_over_many_classes_is_not_torchs_underflow(factor):
    x, target = normal(2, 128_256).half(), torch.tensor([0, 7])
    wide = x.float().requires_grad_()
    F.cross_entropy(wide, target, label_smoothing=0.1).backward()
    inputs = {"input": x, "target": target, "label_smoothing": 0.1, "grad_output": torch.ones(()).half()}
    scaled = ulpcheck.judge("cross_entropy", inputs, {"grad_input": (wide.grad * factor).half()})
    assert not is_excused(shipped("cross_entropy"), scaled)
