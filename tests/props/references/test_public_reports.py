"""Faults that were reported of public kernels, imitated. Each is caught, and its mended kernel passes."""

import pytest
import torch
import torch.nn.functional as F
from torch import rand, randn

import ulpcheck
from tests.helpers import OWN_ORDER
from tests.props.references.conftest import fails, passes


def test_a_divergence_in_which_zero_times_its_logarithm_is_nan():
    """Liger-Kernel, pull request 262."""

    def reference(log_q, p):
        return F.kl_div(log_q, p.detach(), reduction="sum")

    def kernel(least):
        return lambda log_q, p: (p.detach() * (p.detach().clamp(min=least).log() - log_q)).sum()

    example = randn(2, 3).log_softmax(-1), randn(2, 3).softmax(-1)
    failure = fails(reference, kernel(0), *example)
    assert "got nan" in str(failure)
    assert (failure.report.failures[0].judgement.case.tensors["p"] == 0).any()
    passes(reference, kernel(1e-45), *example)


def amax_that_counts_ties_in(dtype):
    class Amax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x == x.amax(-1, keepdim=True))
            return x.amax(-1)

        @staticmethod
        def backward(ctx, g):
            (is_top,) = ctx.saved_tensors
            return (is_top * g[..., None].float() / is_top.sum(-1, keepdim=True).to(dtype)).half()

    return Amax.apply


@pytest.mark.thorough
def test_a_maximum_that_counts_its_ties_in_float16():
    """tinygrad, issue 12296."""
    example = randn(2, 5).half()
    failure = fails(lambda x: x.amax(-1), amax_that_counts_ties_in(torch.float16), example)
    assert failure.report.failures[0].judgement.case.tensors["x"].shape[-1] > 65_504
    assert "grad_x" in str(failure)
    passes(lambda x: x.amax(-1), amax_that_counts_ties_in(torch.float32), example)


def power(minds_zero):
    class Power(torch.autograd.Function):
        @staticmethod
        def forward(ctx, base, exponent):
            ctx.save_for_backward(base, exponent)
            return base**exponent

        @staticmethod
        def backward(ctx, g):
            base, exponent = ctx.saved_tensors
            slope = base**exponent * base.log()
            slope = torch.where(base == 0, 0, slope) if minds_zero else slope
            return g * torch.where(exponent == 0, 0, exponent * base ** (exponent - 1)), g * slope

    return Power.apply


def test_a_power_whose_exponent_gets_nan_at_a_base_of_zero():
    """MLX, issue 628."""
    example = rand(4) + 0.5, rand(4) + 2
    failure = fails(lambda base, exponent: base**exponent, power(False), *example)
    assert "grad_exponent is wrong" in str(failure)
    assert (failure.report.failures[0].judgement.case.tensors["base"] == 0).any()
    passes(lambda base, exponent: base**exponent, power(True), *example)


def test_attention_whose_gradient_is_wrong_at_one_head_size():
    """TransformerEngine, issue 3216."""

    def attention(q, k, v):
        return (q @ k.mT * q.shape[-1] ** -0.5).float().softmax(-1).to(q.dtype) @ v

    def kernel(wrong_at):
        def fused(q, k, v):
            cut = torch.cat([q[..., :128], q[..., 128:].detach()], -1) if q.shape[-1] == wrong_at else q
            return attention(cut.float(), k.float(), v.float()).to(q.dtype)

        return fused

    example = [randn(2, 1, 3, 16).bfloat16() for _ in "qkv"]
    shape = {"q": (2, 1, 3, range(64, 257, 64))}
    failure = fails(attention, kernel(256), *example, shape=shape)
    assert "grad_q is wrong" in str(failure)
    assert "256)" in str(failure)
    passes(attention, kernel(None), *example, shape=shape)


def test_a_softmax_backward_that_is_wrong_when_out_is_its_saved_output():
    """llama.cpp, pull request 27096."""

    def reference(dy, y):
        return y * (dy - (dy * y).sum(-1, keepdim=True))

    def faulty(dy, y, out):
        total = (dy * y).sum(-1, keepdim=True)
        return torch.sub(dy, total, out=out).mul_(y)

    def mended(dy, y, out):
        return out.copy_(reference(dy, y))

    example, settings = (randn(2, 4), randn(2, 4).softmax(-1)), {"vary": ["out"], "backward": False}
    assert "out" in str(fails(reference, faulty, *example, **settings))
    passes(reference, mended, *example, **settings)


def recurrence(q, k, v, g):
    state, outputs = q.new_zeros(len(q), k.shape[-1], v.shape[-1]), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None].exp() + k[:, t, :, None] * v[:, t, None, :]
        outputs.append((q[:, t, :, None] * state).sum(1))
    return torch.stack(outputs, 1)


def in_chunks(q, k, v, g, read=lambda state: state):
    state, outputs = q.new_zeros(len(q), k.shape[-1], v.shape[-1]), []
    for qs, ks, vs, gs in zip(*(each.split(8, 1) for each in (q, k, v, g)), strict=True):
        decay = gs.cumsum(1)
        is_earlier = torch.ones(qs.shape[1], qs.shape[1], dtype=torch.bool).tril()[..., None]
        between = torch.where(is_earlier, decay[:, :, None] - decay[:, None], -torch.inf).exp()
        scores = (qs[:, :, None] * ks[:, None] * between).sum(-1)
        outputs.append(scores @ vs + (qs * decay.exp()) @ read(state))
        state = state * decay[:, -1, :, None].exp() + (ks * (decay[:, -1:] - decay).exp()).mT @ vs
    return torch.cat(outputs, 1)


@pytest.mark.thorough
def test_gated_linear_attention_that_reads_its_state_transposed():
    """vLLM, pull request 40956."""
    example, values = (*(randn(1, 12, 4) for _ in "qkv"), -rand(1, 12, 4)), {"g": (None, 0)}
    both = ulpcheck.either(recurrence, in_chunks)
    failure = fails(both, lambda *x: in_chunks(*x, read=lambda state: state.mT), *example, values=values)
    assert failure.report.failures[0].judgement.case.tensors["q"].shape[1] > 8
    passes(both, in_chunks, *example, values=values, shape="example")


@pytest.mark.thorough
def test_the_chunked_scan_is_admitted_only_as_another_order():
    example = *(randn(1, 12, 4) for _ in "qkv"), -rand(1, 12, 4)
    passes(recurrence, in_chunks, *example, shape="example")
    fails(recurrence, in_chunks, *example, shape="example", contract=OWN_ORDER)
