"""`watch` on a GPU, whose backward pass runs on a thread of its own."""

import pytest
import torch

import ulpcheck
from benchmarks.planted import REFERENCES, Fused
from tests.gpu.device import DEVICE, MARKS
from tests.watch.test_calls import STEPS, train
from tests.watch.test_modules import AddNorm, add_norm

pytestmark = MARKS


@pytest.mark.parametrize("name", STEPS)
def test_a_step_passes_with_all_its_calls_judged(name):
    make, options = STEPS[name]
    torch.manual_seed(0)
    model, batch = (each.to(DEVICE) for each in make())
    references = REFERENCES if any(isinstance(each, Fused) for each in model.modules()) else None
    report, _ = train(model, batch, ulpcheck.watch(model, references), **options)
    (run,) = report.runs
    assert (report.verdict, run.unjudged) == ("pass", []), str(report)
    assert (run.directions, run.device.partition(":")[0]) == (
        ["forward", "backward", "optimizer"],
        batch.device.type,
    )


def test_a_gradient_that_is_one_percent_off_is_blamed_on_its_module():
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"right": AddNorm(), "wrong": AddNorm(1.01)}).to(DEVICE)
    x = torch.randn(8, 16, device=DEVICE, requires_grad=True)
    with ulpcheck.watch(model, {AddNorm: add_norm}) as report:
        sum(model.wrong(*model.right(x, x.sin())[:2])).tanh().sum().backward()
    assert {each.message.partition(":")[0] for each in report.failures} == {"wrong, backward"}, str(report)
