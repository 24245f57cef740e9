"""Kernels that use what only a GPU has: a second stream, a captured graph, and compiled code."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests.gpu.device import DEVICE, MARKS
from tests.helpers import needs_cuda

pytestmark = MARKS
verify = partial(ulpcheck.verify, device=DEVICE, examples=20, seed=0)


def on_a_side_stream(factor):
    backend = getattr(torch, torch.device(DEVICE).type)
    side, busy = backend.Stream(), torch.ones(2048 if DEVICE != "cpu" else 1, device=DEVICE).diag()

    def softmax(input):
        side.wait_stream(backend.current_stream())
        with backend.stream(side):
            busy @ busy  # so that a reader who does not wait finds no result yet
            output = input.softmax(-1) * factor
        backend.current_stream().wait_stream(side)
        if output.is_cuda:
            output.record_stream(backend.current_stream())
        return output

    return softmax


def test_a_kernel_on_a_side_stream_passes():
    verify("softmax", on_a_side_stream(1))


def test_a_slight_fault_on_a_side_stream_fails():
    with pytest.raises(ulpcheck.Failure, match="output is wrong"):
        verify("softmax", on_a_side_stream(1.001))


def test_a_caller_on_a_side_stream_is_judged_alike():
    backend = getattr(torch, torch.device(DEVICE).type)
    with backend.stream(backend.Stream()):
        verify("softmax", on_a_side_stream(1))


@needs_cuda
def test_a_captured_graph_passes_with_a_warning_of_its_reused_buffer():
    static = torch.zeros(8, 64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    static.softmax(-1)
    with torch.cuda.graph(graph):
        output = static.softmax(-1)

    def replayed(input):
        static.copy_(input)
        graph.replay()
        return output

    (run,) = verify("softmax", replayed, shape=(8, 64), backward=False).runs
    assert any("mutates=['workspace']" in note for note in run.notes)


def test_a_gradient_that_goes_to_the_wrong_input_when_one_is_frozen_fails():
    class Swapped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, dy):
            (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
            return dy @ weight * needs[1], dy.T @ x * needs[0]

    with pytest.raises(ulpcheck.Failure, match="needing a gradient"):
        verify("linear", lambda input, weight: Swapped.apply(input, weight), shape=(None, None))


def test_compiled_code_passes():
    compiled = torch.compile(lambda input: F.gelu(input), dynamic=True)
    verify("gelu", compiled, dtype="bfloat16", shape=(range(2, 64), range(2, 5000)), layouts="contiguous")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["swiglu", "add_rms_norm", "linear_cross_entropy"])
def test_an_example_passes(name, dtype):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    verify(example[name], example["fused"], dtype=dtype)
