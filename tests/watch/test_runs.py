"""`watch` within a whole run: every Nth step, and under the tools that training stacks use."""

import gc
import json
import shutil
import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ulpcheck
from tests.watch.models import Norm, plain_norm

pytestmark = pytest.mark.filterwarnings("ignore::ulpcheck.UncheckedWarning")


def test_every_nth_step_is_watched_and_each_finding_has_its_step():
    model, modes = nn.Sequential(Norm(8), Norm(8)), []
    watching = ulpcheck.watch(model, {Norm: plain_norm}, every=3)
    for step in range(10):
        model[1].factor = 1.01 if step >= 4 else 1
        with watching as report:
            modes.append(torch._C._len_torch_dispatch_stack())
            model(torch.randn(4, 8, requires_grad=True)).sin().sum().backward()
            torch.full((2,), 2e4 * (step == 3)).half() * 8
        assert report.verdict == ("fail" if step >= 6 else "pass")
    assert modes == [1, 0, 0] * 3 + [1]
    again = ulpcheck.Report.from_json(json.loads(json.dumps(report.to_json())))
    assert [(each.step, each.cases) for each in again.failures] == [(6, 2)]
    assert again.failures[0].message.startswith("step 6: 1, backward: Norm")
    assert [(each.kind, each.step) for each in again.lossy] == [("overflow", 3)]
    assert "everything: step 3: " in str(again)


def test_a_resumed_run_sets_the_step_and_a_decorated_function_counts_its_calls():
    watching = ulpcheck.watch(every=100)
    watching.step = 199
    step = watching(lambda: torch.zeros(()).log().neg().item())
    assert (step(), watching.report.runs) == (torch.inf, [])
    step()
    assert ([each.step for each in watching.report.failures], watching.step) == ([200], 201)


def test_what_is_left_out_of_every_step_is_warned_of_once():
    watching = ulpcheck.watch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(4):
            with watching:
                torch.rand(3).sin().lgamma() if step < 3 else torch.rand(3).digamma()
    assert [("digamma" in str(each.message), each.filename) for each in caught] == [
        (False, __file__),
        (True, __file__),
    ]


def test_a_doubt_about_one_step_outlasts_it():
    watching = ulpcheck.watch()
    with pytest.raises(ZeroDivisionError), watching:
        int(torch.rand(3).sin().sum()) / 0
    with watching as report:
        torch.rand(3).sin()
    assert (report.verdict, report.runs[0].doubt) == ("inconclusive", "an exception ended the block")


@pytest.mark.parametrize("every", [0, 2.0, True, None])
def test_every_is_a_count_of_steps(every):
    with pytest.raises(ValueError, match="whole number of steps"):
        ulpcheck.watch(every=every)


def test_a_step_cannot_begin_inside_itself():
    with (watching := ulpcheck.watch()), pytest.raises(ValueError, match="already inside a step"), watching:
        pytest.fail("the step ran")


def test_a_long_run_keeps_a_limited_record_and_counts_every_call():
    watching = ulpcheck.watch(model := nn.Sequential(Norm(8)), {Norm: plain_norm})
    for _ in range(6):
        with watching as report:
            model(torch.randn(4, 8)).sin().sum().backward()
            model.zero_grad()
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each).__name__ in ("ModuleCall", "Watcher")]
    assert len(report.runs[0].samples) <= 16 < report.cases == sum(row.cases for row in report.rows)
    assert report.ratio == max(each.ratio for each in report.runs[0].errors)


def test_the_steps_storages_can_still_be_resized():
    model, x = nn.Sequential(nn.Linear(8, 8), Norm(8)), torch.randn(4, 8)
    with ulpcheck.watch(model, {Norm: plain_norm}):
        (y := model(x)).sum().backward()
    ulpcheck.judge(
        "linear", {"input": x.clone(), "weight": model[0].weight}, {"output": x @ model[0].weight.T}
    )
    assert all(each.untyped_storage().resizable() for each in (x, y, *model.parameters()))


def test_tensors_without_values_pass_through():
    from torch._subclasses import FakeTensorMode

    with ulpcheck.watch() as report:
        real = torch.randn(3).sin()
        torch.ones(3, device="meta").cos()
        with FakeTensorMode(allow_non_fake_inputs=True):
            (torch.arange(3.0) + real.exp()).sum()
    assert (report.verdict, report.cases, report.runs[0].unjudged) == ("pass", 1, [])


class Block(nn.Module):
    def __init__(self, factor=1, breaks=False):
        super().__init__()
        self.linear, self.norm, self.breaks = nn.Linear(8, 8), Norm(8, factor), breaks

    def forward(self, x):
        y = self.linear(x)
        return self.norm(eager_tanh(y) if self.breaks else y.tanh())


def eager_tanh(x):
    """A graph break, which leaves Dynamo waiting for the next frame."""
    return torch.compiler.disable(lambda: None)() or x.add(x.nonzero().numel() * 0).tanh()


def plain_block(module, x):
    return plain_norm(module.norm, module.linear(x).tanh())


def trained(prepare, factor, is_watched, steps=2, is_scaled=False, breaks=False):
    """Watches every other step. `prepare` gives the model to watch, and the function that calls it."""
    torch.manual_seed(0)
    model, forward = prepare(nn.Sequential(Block(1, breaks), Block(factor, breaks)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler, losses = torch.amp.GradScaler("cpu", 256.0, enabled=is_scaled), []
    watching = ulpcheck.watch(model, {Block: plain_block}, every=2) if is_watched else nullcontext()
    for _ in range(steps):
        with watching as report:
            with torch.autocast("cpu", torch.float16, enabled=is_scaled):
                losses.append(forward(torch.randn(16, 8, requires_grad=True)).float().sin().mean())
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return report, [
        each.detach().flatten().view(torch.int32).tolist() for each in (*losses, *model.parameters())
    ]


def assert_fits(prepare, **options):
    report, bits = trained(prepare, 1, True, **options)
    assert report, str(report)
    assert bits == trained(prepare, 1, False, **options)[1]
    (failure,) = trained(prepare, 1.05, True, **options)[0].failures
    assert failure.message.replace("._orig_mod", "").startswith("step 0: 1, backward: Block")
    return report


def checkpointed(is_reentrant):
    return lambda model: (model, lambda x: checkpoint(model, x, use_reentrant=is_reentrant))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_under_checkpointing(is_reentrant):
    assert not assert_fits(checkpointed(is_reentrant)).runs[0].unjudged


@pytest.mark.thorough
def test_under_a_scaler():
    assert not assert_fits(lambda model: (model, model), is_scaled=True).runs[0].unjudged


def wrapped(backend):
    return lambda model: (own := nn.Sequential(*(torch.compile(x, backend=backend) for x in model)), own)


def in_place(backend):
    return lambda model: (model, [each.compile(backend=backend) for each in model] and model)


@pytest.fixture
def graphs():
    """A backend for torch.compile, and the graphs that it has been given."""
    torch.compiler.reset()

    def backend(graph, inputs):
        backend.seen.append(graph)
        return graph

    backend.seen = []
    return backend


@pytest.mark.thorough
@pytest.mark.parametrize("compiled", [wrapped, in_place])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_under_the_compiler(compiled, backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    torch.compiler.reset()
    assert not assert_fits(compiled(backend)).runs[0].unjudged


@pytest.mark.thorough
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize(
    "compiled",
    [wrapped, in_place, lambda backend: lambda model: (own := torch.compile(model, backend=backend), own)],
)
def test_watching_compiles_none_of_ulpcheck_and_nothing_at_each_step(compiled, breaks, graphs):
    bits = trained(compiled(graphs), 1, False, steps=8, breaks=breaks)[1]
    unwatched = len(graphs.seen)
    torch.compiler.reset()
    graphs.seen.clear()
    assert trained(compiled(graphs), 1, True, steps=8, breaks=breaks)[1] == bits
    assert unwatched <= len(graphs.seen) <= 2 * unwatched


@pytest.mark.thorough
@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")
def test_under_fsdp2_and_tensor_parallelism(tmp_path):
    command = [sys.executable, "-m", "tests.watch.sharded", str(tmp_path)]
    ranks = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[2]) for rank in "01"]
    try:
        assert [each.wait(600) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    for rank in "01":
        for name, found in json.loads((tmp_path / f"{rank}.json").read_text()).items():
            right, wrong = (ulpcheck.Report.from_json(found[each]) for each in ("right", "wrong"))
            assert found["is_unchanged"], name
            if name.endswith("below the reference"):
                assert (right.verdict, wrong.verdict) == ("inconclusive", "inconclusive"), name
                assert "differ between the ranks" in right.runs[0].doubt
            else:
                assert (right.verdict, right.warnings) == ("pass", []), f"{name}: {right}"
                assert [x.message.startswith(f"rank {rank}: step 0: 1") for x in wrong.failures] == [True], (
                    name
                )
