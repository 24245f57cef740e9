"""Every ATen call of a step is judged, and the step is none the wiser."""

import json
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.modules import module as hooks
from torch.optim import optimizer as steps

import ulpcheck
from benchmarks.planted import REFERENCES, Fused, WrongProduct
from tests.compatibility.helpers import cli
from tests.watch.models import Language, Vision, tokens
from ulpcheck.errors import BadValue
from ulpcheck.props.references import aten
from ulpcheck.report import html


def train(model, batch, watching, autocast=None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler(batch.device.type, 256.0, enabled=autocast is torch.float16)
    with watching as report:
        with torch.autocast(batch.device.type, autocast, enabled=bool(autocast)):
            loss = model(batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
    state = [loss, torch.get_rng_state(), *model.state_dict().values(), *(x.grad for x in model.parameters())]
    return report, [each.detach().reshape(-1).view(torch.uint8).tolist() for each in state]


def fused(model):
    for block in model.blocks:
        block.second_norm, block.up = Fused(block.second_norm), Fused(block.up)
    return model


STEPS = {
    "float32": (lambda: (fused(Language(1)), tokens()), {}),
    "bfloat16": (lambda: (fused(Language(1)).bfloat16(), tokens()), {"foreach": True}),
    "autocast": (lambda: (fused(Language(1)), tokens()), {"autocast": torch.bfloat16, "fused": True}),
    "scaled": (lambda: (Language(1), tokens()), {"autocast": torch.float16}),
    "checkpoint": (lambda: (fused(Language(1, reentrant=False)), tokens()), {"fused": True}),
    "reentrant": (lambda: (fused(Language(1, reentrant=True)), tokens()), {"fused": True}),
    "vision": (lambda: (Vision(), torch.randn(4, 3, 12, 12)), {"fused": True}),
    "vision in bfloat16": (lambda: (Vision().bfloat16(), torch.randn(4, 3, 12, 12).bfloat16()), {}),
}


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", STEPS)
def test_a_step_passes_with_all_its_calls_judged_and_no_bit_changed(name):
    make, options = STEPS[name]
    states = []
    for is_watched in (False, True):
        torch.manual_seed(0)
        model, batch = make()
        references = REFERENCES if any(isinstance(each, Fused) for each in model.modules()) else None
        watching = ulpcheck.watch(model, references) if is_watched else nullcontext()
        report, state = train(model, batch, watching, **options)
        states.append(state)
    assert states[0] == states[1]
    (run,) = report.runs
    assert (report.verdict, run.unjudged) == ("pass", []), str(report)
    assert run.directions == ["forward", "backward", "optimizer"]
    assert report.cases > 50


def test_a_known_fault_of_torchs_is_named_and_does_not_fail():
    norm = nn.Sequential(nn.LayerNorm(4)).bfloat16()
    with ulpcheck.watch(norm) as report:
        norm(torch.randn(4096, 4).bfloat16()).sum().backward()
    assert report.verdict == "pass"
    assert [each.known for each in report.known] == ["layer-norm-sums-rows-in-half"]
    assert "0, backward: native_layer_norm_backward (at test_calls.py:" in str(report)


class WrongCall(WrongProduct):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result.mul_(1.01) if function is self.change and args[0].shape == self.weight.shape else result


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("call", "place"),
    [("addcdiv_", "1.weight, optimizer"), ("tanh", "2, forward"), ("tanh_backward", "2, backward")],
)
def test_a_wrong_call_has_its_place_and_a_case_file_that_replays_alone(call, place):
    model = nn.Sequential(nn.Linear(3, 80), nn.Linear(80, 70), nn.Tanh())
    like = model[1].weight if call == "addcdiv_" else torch.empty(40, 70)
    with WrongCall(like, getattr(torch.ops.aten, call).default, False), ulpcheck.watch(model) as report:
        model(torch.randn(40, 3)).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    (failure,) = report.failures
    assert failure.message.startswith(f"{place}: {call} (at test_calls.py:")
    assert " is wrong" in cli("judge", failure.path, status=1)
    assert ulpcheck.replay(failure.path).verdict == "pass"  # torch's own is right
    assert call in cli("show", failure.path)


def test_a_case_file_cannot_name_an_operator_that_is_no_mathematics():
    for name in ("aten::from_file", "aten::_print", "aten::save", "aten::__class__", "os.system"):
        with pytest.raises(BadValue, match="lacks"):
            aten.named(name)


def test_every_hook_is_removed_after_an_exception():
    model = fused(Language(1))
    with pytest.raises(ZeroDivisionError), ulpcheck.watch(model, REFERENCES) as report:
        float(model(tokens()).detach()) / 0
    tables = [hooks._global_forward_hooks, hooks._global_forward_pre_hooks, steps._global_optimizer_pre_hooks]
    tables += [table for each in model.modules() for table in (each._forward_hooks, each._forward_pre_hooks)]
    assert not any(tables)
    assert not torch._C._len_torch_dispatch_stack()
    assert report.verdict == "inconclusive"
    assert "an exception ended the block" in str(report)


def test_a_step_in_which_nothing_was_judged_is_inconclusive():
    with ulpcheck.watch() as report:
        torch.arange(5) + 1
    assert report.verdict == "inconclusive"
    assert "put the training step in it" in str(report)


def test_what_cannot_be_judged_is_listed_with_its_share_and_what_to_pass():
    class Foreign(nn.Module):
        def forward(self, x):
            y = torch.empty_like(x)
            y.numpy()[:] = x.numpy() * 2
            return y

    model = nn.Sequential(Foreign(), nn.Tanh())
    with ulpcheck.watch(model, {nn.GELU: lambda module, x: x}) as report:
        model(torch.randn(3)).lgamma()
    text = str(report)
    assert "Judged 1 of 3 floating-point calls" in text
    assert "33.3%: code that torch cannot see in 0: pass its module in references=" in text
    assert "33.3%: lgamma in the top level" in text
    assert "no module is a GELU" in text


def test_without_a_model_a_module_is_named_by_its_class():
    model = nn.Sequential(nn.Linear(8, 8))
    with WrongProduct(model[0].weight, torch.neg, False), ulpcheck.watch() as report:
        model(torch.randn(8, 8))
    assert report.failures[0].message.startswith("Sequential.0, forward: addmm")


def test_a_report_goes_through_json_and_keeps_a_modules_name_as_text():
    model = nn.ModuleDict({"<script>": nn.Linear(8, 8)}).half()
    with WrongProduct(model["<script>"].weight, torch.neg, False), ulpcheck.watch(model) as report:
        model["<script>"](torch.randn(8, 8).half()) * 1e9
    again = ulpcheck.Report.from_json(json.loads(json.dumps(report.to_json(), allow_nan=False)))
    assert (str(again), again.lossy[0].kind) == (str(report), "overflow")
    for page in (html.page(again), again._repr_html_()):
        assert "<script>" not in page
        assert page.index("&lt;script&gt;") < page.index("Lossy places") < page.index("Error by module")


@pytest.mark.parametrize(
    "misuse",
    [
        partial(ulpcheck.watch, len),
        partial(ulpcheck.watch, None, {nn.ReLU(): len}),
        partial(ulpcheck.watch, None, []),
    ],
)
def test_misuse_is_refused_before_the_step(misuse):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module|maps classes"), misuse():
        pytest.fail("the step ran")


def test_an_operand_may_be_the_tensor_that_is_written_to():
    total, x = torch.ones(8), torch.randn(8)
    with ulpcheck.watch() as report:
        torch.add(total, x, out=total)
        total.mul_(total)
    assert report.verdict == "pass"
    assert "Judged 2 of 2" in str(report)
