"""Every config of an autotuned kernel is judged. The kernels are torch code, behind Triton's own autotuner
where that is installed, and else behind a stand-in. examples/outside has real ones.
"""

import ctypes
import importlib
import os
import re
import signal
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from hypothesis import Phase, given, settings

import ulpcheck
from tests.helpers import UNEXPLAINED, verify
from tests.props.kernel import tuner_stand_in
from ulpcheck.cli.stored import repro
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.records import tokens, typed
from ulpcheck.props.search.budget import Budget
from ulpcheck.runs import corpus

TUNER = "triton.runtime.autotuner"
HAS_TRITON = bool(find_spec("triton"))
BLOCKS = (16, 48, 80, 112)  # no boundary case lies just beside the last three
SMALL = {"shape": (range(1, 3), range(1, 300)), "layouts": "contiguous", "examples": 0}
WHOLE = Budget()  # a brief run leaves the states to chance
forward = partial(verify, "relu", backward=False, **SMALL)


def triton():
    """Loaded as late as a kernel can."""
    return importlib.import_module(TUNER) if HAS_TRITON else sys.modules.setdefault(TUNER, tuner_stand_in)


@pytest.fixture(autouse=True)
def _no_stand_in_left():
    yield
    if not HAS_TRITON:
        sys.modules.pop(TUNER, None)


class Jitted:
    def __init__(self, fn):
        self.fn = fn

    def run(self, x, y, BLOCK, **options):
        self.fn(x, y, BLOCK)


def no_timer(call, quantiles):
    raise RuntimeError("0 active drivers")


def tuned(body, zeroed=None, restored=None, prune=None, pre_hook=None):
    configs = [triton().Config({"BLOCK": each}, num_stages=3, pre_hook=pre_hook) for each in BLOCKS]
    pruning = {"early_config_prune": prune} if prune else None
    options = {"prune_configs_by": pruning, "do_bench": no_timer}  # Triton 3.2 would ask the driver at once
    return triton().Autotuner(Jitted(body), ["x", "y"], configs, [], zeroed, restored, **options)


def launching(body, make=torch.empty_like, **options):
    def kernel(x):
        tuned(body, **options).run(x, y := make(x))
        return y

    return kernel


def name(kernel, block):
    return f"{kernel}(BLOCK={block}, num_warps=4, num_stages=3)"


def right(x, y, block):
    y.copy_(x.relu())


def wrong_tail(x, y, block):
    y.copy_(x.relu())
    if block == 80 and x.shape[-1] == block + 1:
        y[..., -1] += 1


def crashing(x, y, block):
    if block == 80:
        os.kill(os.getpid(), signal.SIGKILL)
    right(x, y, block)


def with_a_wrong_tail(x):
    return launching(wrong_tail)(x)


def failure_of(check, *arguments, **keywords):
    with pytest.raises(ulpcheck.Failure) as caught:
        check(*arguments, **keywords)
    return caught.value


def test_each_config_runs_around_its_own_blocks_and_the_tuner_is_left_as_it_was():
    seen = set()

    def recording(x, y, block):
        seen.add((block, x.shape[-1]))
        right(x, y, block)

    def kernel(x):
        tuner.run(x, y := torch.empty_like(x))
        assert (tuner.best_config.kwargs["BLOCK"], x.shape[-1]) in seen
        return y

    tuner = tuned(recording)
    tuner.cache["earlier"] = tuner.configs[1]
    before, run = dict(vars(tuner)), type(tuner).run
    assert "configs judged: 4 of 4 in recording" in str(forward(kernel))
    assert {(b, size) for b in BLOCKS for size in (b - 1, b, b + 1, 2 * b, 2 * b + 1)} <= seen
    assert (vars(tuner), tuner.cache, type(tuner).run) == (before, {"earlier": tuner.configs[1]}, run)


@pytest.mark.parametrize("isolate", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_failure_names_its_config_and_replays_it(isolate):
    failure = failure_of(forward, with_a_wrong_tail, isolate=isolate)
    assert re.findall("config: (.*)", str(failure)) == [name("wrong_tail", 80)]
    assert "shape (1, 81)" in str(failure)
    assert f"passes when: the config is {name('wrong_tail', 16)}" in str(failure)
    for saved in (failure.token, failure.path):
        again = ulpcheck.replay(saved, with_a_wrong_tail)
        assert again.verdict == "fail"
        assert name("wrong_tail", 80) in str(again)


def test_a_replay_says_if_its_config_is_gone():
    token = failure_of(forward, with_a_wrong_tail, UNEXPLAINED).token
    without = launching(wrong_tail, prune=lambda configs, named, **keywords: configs[:2])
    with pytest.warns(ulpcheck.UncheckedWarning, match="BLOCK=16.* not one of the saved case's configs"):
        assert ulpcheck.replay(token, without).verdict == "pass"


@pytest.mark.thorough
def test_a_crash_names_its_config():
    failure = failure_of(forward, launching(crashing), UNEXPLAINED, isolate=True)
    assert corpus.opened(failure.token).case.configs == (name("crashing", 80),)


@pytest.mark.thorough
@pytest.mark.skipif(not HAS_TRITON, reason="needs triton")
def test_a_script_without_ulpcheck_runs_the_config(tmp_path):
    token, script = failure_of(forward, with_a_wrong_tail, UNEXPLAINED).token, tmp_path / "script.py"
    repro(token, script, f"{__name__}:with_a_wrong_tail")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "elements are wrong" in done.stdout, done.stderr
    assert done.returncode == 1


def test_a_token_with_damaged_configs_is_refused():
    case = corpus.opened(
        failure_of(forward, launching(lambda x, y, block: y.fill_(9)), UNEXPLAINED).token
    ).case
    token = tokens.ORDINARY.pack(typed.written(case.recipe, is_brief=True) | {"configs": [3]}, Conditions())
    with pytest.raises(ValueError, match="'configs' is not valid"):
        corpus.opened(token)


def test_of_two_kernels_the_wrong_one_is_told_apart():
    def gradient(x, y, block):
        y.copy_((x > 0) * (2 if block == 48 else 1))

    class Relu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return launching(right)(x)

        @staticmethod
        def backward(ctx, upstream):
            return upstream * launching(gradient)(*ctx.saved_tensors)

    message = str(failure_of(verify, "relu", Relu.apply, **SMALL))
    assert f"config: {name('gradient', 48)}" in message
    assert re.findall(r"the config is (\w+)", message) == ["gradient"]


def test_pruned_configs_and_those_without_resources_are_no_fault_but_get_a_warning():
    def limited(x, y, block):
        assert block != 48
        assert block < x.shape[-1] or block == 16
        if block == 112:
            raise triton().OutOfResources(300_000, 200_000, "shared memory")
        right(x, y, block)

    def prune(configs, named, **keywords):
        wide = [each for each in configs[2:] if each.kwargs["BLOCK"] < named["x"].shape[-1]]
        return [configs[0], *wide]

    with pytest.warns(ulpcheck.UncheckedWarning, match="not judged"):
        report = str(forward(launching(limited, prune=prune)))
    assert "2 of 4 in limited" in report
    assert f"pruned them in every case: {name('limited', 48)}" in report
    assert re.search(r"cannot launch here .*shared memory.*: limited\(BLOCK=112", report)


def test_a_kernel_fails_if_no_config_can_launch_or_one_raises_anything_else():
    def too_large(x, y, block):
        raise triton().OutOfResources(300_000, 200_000, "shared memory")

    def dividing(x, y, block):
        right(x, y, 1 // (block - 48))

    assert "OutOfResources" in str(failure_of(forward, launching(too_large), UNEXPLAINED))
    assert name("dividing", 48) in str(failure_of(forward, launching(dividing), UNEXPLAINED))


def test_shrinking_keeps_to_a_config_that_small_sizes_prune():
    def wrong(x, y, block):
        y.fill_(-1 if block == 80 or x.shape[-1] == 3 else 0).add_(x.relu())

    def prune(configs, named, **keywords):
        return configs if named["x"].shape[-1] > 3 else configs[:1]

    message = str(failure_of(forward, launching(wrong, prune=prune), shape=(1, range(3, 40))))
    assert f"config: {name('wrong', 80)}" in message
    assert "shape (1, 4)" in message


def adding(x, y, block):
    y += x.relu()


def doubling(x, y, block):
    y.mul_(2)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "kernel",
    [
        launching(adding, torch.zeros_like, zeroed=["y"]),
        launching(adding, pre_hook=lambda named: named["y"].zero_()),
        launching(doubling, lambda x: x.double().relu().div(2), restored=["y"]),
    ],
    ids=["reset_to_zero", "pre_hook", "restore_value"],
)
def test_the_tuners_hooks_run(kernel):
    assert forward(lambda x: kernel(x).to(x.dtype), shape=(2, 5), budget=WHOLE).verdict == "pass"


def test_a_kernel_that_tuning_spoils_fails():
    failure = failure_of(forward, kernel := launching(adding, torch.zeros_like), WHOLE, shape=(2, 5))
    assert "called as the autotuner tries all its configs" in str(failure)
    assert "reset_to_zero=" in str(failure)
    assert ulpcheck.replay(failure.token, kernel).verdict == "fail"


def test_reset_to_zero_does_not_clear_an_output_once_the_config_is_cached():
    failure_of(forward, launching(adding, zeroed=["y"]), UNEXPLAINED)


def test_the_guard_bands_stay_on():
    def overrunning(x, y, block):
        right(x, y, block)
        if block == 112 and x.shape[-1] == 2 * block + 1:
            ctypes.c_float.from_address(y.data_ptr() + 4 * y.numel()).value = 1

    message = str(failure_of(forward, launching(overrunning), UNEXPLAINED))
    assert "outside output" in message
    assert name("overrunning", 112) in message


def test_a_kernel_that_runs_only_without_gradients_has_its_configs_judged():
    def kernel(x):
        return x.relu() if torch.is_grad_enabled() else with_a_wrong_tail(x)

    message = str(failure_of(verify, "relu", kernel, WHOLE, **SMALL))
    assert "under torch.no_grad()" in message
    assert name("wrong_tail", 80) in message


def test_a_drawn_case_runs_in_every_config():
    @settings(max_examples=3, database=None, derandomize=True, deadline=None, phases=[Phase.generate])
    @given(ulpcheck.cases("relu", backward=False, shape=(1, 81)))
    def run(case):
        case.check(with_a_wrong_tail)

    assert name("wrong_tail", 80) in str(failure_of(run))


def test_it_is_compared_with_a_kernel_that_has_no_configs():
    comparison = ulpcheck.compare(
        "relu", launching(right), lambda x: x.relu(), shape=(2, 5), backward=False, examples=0
    )
    assert comparison.counts["identical"] > 0
