"""Kernels that draw random numbers: dropout, and stochastic rounding."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests.helpers import TO_THE_FIRST_FAILURE, verify
from tests.props.references.conftest import fails, passes
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.verdicts.masks import mask_problems

P = 0.25


def reference(x, bias, residual):
    return residual + F.dropout(x + bias, P)


def own_mask(shape, keep=1 - P):
    """From a generator of its own, which torch's seeds."""
    return torch.from_numpy(np.random.default_rng(int(torch.randint(2**31, ()))).random(shape) < keep)


def fused(mask_of=own_mask, redraws=False, scale=1 / (1 - P)):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias, residual):
            ctx.mask = mask_of(x.shape)
            return (residual.float() + torch.where(ctx.mask, (x.float() + bias.float()) * scale, 0)).to(
                x.dtype
            )

        @staticmethod
        def backward(ctx, upstream):
            gradient = torch.where(
                mask_of(upstream.shape) if redraws else ctx.mask, upstream.float() * scale, 0
            )
            return gradient.to(upstream.dtype), gradient.sum(0).to(upstream.dtype), upstream

    return lambda x, bias, residual: Fused.apply(x, bias, residual)


def kernel_that_redraws(x, bias, residual):
    return fused(redraws=True)(x, bias, residual)


def example(dtype=torch.float32):
    return tuple(torch.randn(shape).to(dtype) for shape in [(4, 8), (8,), (4, 8)])


def caught(kernel, **keywords):
    return str(fails(reference, kernel, *example(), budget=TO_THE_FIRST_FAILURE, **keywords)).splitlines()[0]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_with_its_own_generator_passes_and_leaves_the_users_alone(dtype):
    given, before = example(dtype), random.getstate()
    assert not passes(reference, fused(), *given).warnings
    assert random.getstate() == before


def test_a_new_mask_in_backward_fails_and_replays():
    failure = fails(reference, kernel_that_redraws, *example())
    assert "grad_x, grad_bias are wrong; output, grad_residual are within" in str(failure)
    for stored in (failure.token, failure.path):
        assert not ulpcheck.replay(stored, kernel_that_redraws, operator=reference)
        assert ulpcheck.replay(stored, fused(), operator=reference)


@pytest.mark.thorough
def test_the_script_of_such_a_failure_has_its_seed(tmp_path):
    path = fails(reference, kernel_that_redraws, *example()).path
    for kernel, status in [("kernel_that_redraws", 1), ("RIGHT", 0)]:
        names = ["--kernel", f"{__name__}:{kernel}", "--operator", f"{__name__}:reference"]
        made = subprocess.run([sys.executable, "-m", "ulpcheck", "repro", path, *names], capture_output=True)
        assert not made.returncode, made.stderr
        assert subprocess.run([sys.executable, "-c", made.stdout]).returncode == status


RIGHT = fused()


@pytest.mark.sampled(8)
@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (fused(scale=1), "output, grad_x, grad_bias are wrong"),
        (fused(lambda shape: own_mask(shape, P)), "dropout keeps 2"),
        (fused(lambda shape: own_mask(shape, 1)), "dropout "),
        (fused(lambda shape: own_mask(shape[1:]).expand(shape)), "further along axis 0"),
        (fused(lambda shape: torch.from_numpy(np.resize(own_mask(1024), shape))), "has a mask that repeats"),
        (
            fused(lambda shape: torch.rand(shape, generator=torch.Generator().manual_seed(1)) > P),
            "the same mask at every call",
        ),
    ],
    ids=["no scale", "inverted", "no dropout", "each row", "each block", "each call"],
)
def test_a_faulty_dropout_fails_for_its_own_cause(kernel, words):
    assert words in caught(kernel)


def test_a_mask_that_does_not_follow_the_seed_is_refused():
    def unseeded(shape):
        return torch.from_numpy(np.random.default_rng(int.from_bytes(os.urandom(4))).random(shape) > P)

    with pytest.raises(ValueError, match="another dropout mask after the same seed; pass masks="):
        passes(reference, fused(unseeded), *example())


@pytest.mark.parametrize(
    "function",
    [
        torch.nn.Dropout(0.1),
        torch.nn.Dropout1d(0.5),
        lambda x: F.dropout(x.relu(), 0.5),
        lambda x: F.dropout(x.tril().exp().tril(), 0.5),
        lambda x: torch.native_dropout(x, 0.3, True)[0],
    ],
    ids=["elements", "channels", "zeros", "hidden bits", "native"],
)
@pytest.mark.sampled(6)
def test_torchs_own_dropout_passes(function):
    passes(function, function, torch.randn(3, 4, 8))


def attention(q, k, v):
    return F.dropout((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1), P) @ v


def torchs_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=P)


def its_mask(q, k, v):
    return F.dropout(torch.ones(*q.shape[:-1], k.shape[-2]), P) != 0


@pytest.mark.parametrize("plain", [attention, torchs_attention])
@pytest.mark.thorough
def test_attention_with_dropout_needs_its_masks(plain):
    given = [torch.randn(2, 3, 6, 4) for _ in range(3)]
    with pytest.raises(ValueError, match="cannot be found; pass masks="):
        passes(plain, torchs_attention, *given)
    passes(plain, torchs_attention, *given, masks=its_mask)
    fails(plain, torchs_attention, *given, masks=lambda *x: ~its_mask(*x), budget=TO_THE_FIRST_FAILURE)


@pytest.mark.parametrize(
    ("masks", "words"),
    [
        (
            lambda x, bias, residual: own_mask(x.T.shape),
            r"shape \(8, 4\), but the reference drops from shape \(4, 8\)",
        ),
        (lambda x, bias, residual: [x > 0, x > 0], "masks gave 2 tensor"),
        (torch.ones(4, 8), "masks must be a function"),
    ],
)
def test_bad_masks_are_refused(masks, words):
    with pytest.raises((ValueError, TypeError), match=words):
        passes(reference, fused(), *example(), masks=masks)


def test_masks_without_dropout_are_refused_and_so_is_dropout_without_a_kernel():
    with pytest.raises(ValueError, match="calls no dropout"):
        passes(torch.sin, torch.sin, torch.randn(4), masks=torch.ones_like)
    with pytest.raises(TypeError, match="draws random numbers"):
        ulpcheck.judge(lambda x: F.dropout(x), {"x": torch.ones(4)}, {"output": torch.ones(4)})


def test_two_ranks_that_draw_the_same_mask_for_their_shards_fail():
    shard = (np.random.default_rng(0).random((3, 50)) < 0.5) * 1.0
    (problem,) = mask_problems([((3, 100), 0.5)], Outcome(masks=(np.tile(shard, 2),)))
    assert "itself 50 further along axis 1" in problem.message


@pytest.mark.sampled(2)
@pytest.mark.parametrize("keep", [0.1, 0.5, 0.9, 0.999])
def test_independent_masks_raise_no_alarm(keep):
    generator = np.random.default_rng(0)
    for shape in [(3,), (4, 8), (2, 3, 40, 40)] * 30:
        masks = tuple((generator.random(shape) < keep) * 1.0 for _ in range(2))
        assert not list(mask_problems([(shape, keep)] * 2, Outcome(masks=masks)))


# Stochastic rounding

STOCHASTIC = ulpcheck.Contract().replace(rounding="stochastic")


def rounded(x, dtype=torch.bfloat16, noise=torch.rand_like):
    """To a neighbour, with a chance of how near that is."""
    info = torch.finfo(dtype)
    size = x.double().abs().clamp(info.smallest_normal, info.max)
    step = torch.ldexp(torch.tensor(info.eps, dtype=torch.float64), torch.frexp(size)[1] - 1)
    return (x.sign() * step * (x.double().abs() / step + noise(size)).floor()).to(dtype)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("wide", "dtype"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float8_e4m3fn),
        (torch.float64, torch.float32),
        (torch.float32, torch.float16),
    ],
)
def test_stochastic_rounding_passes_under_its_contract_alone(wide, dtype):
    how = {"backward": False, "values": {"x": (-400, 400)}, "example": (torch.randn(16, 64, dtype=wide),)}
    assert not verify(lambda x: x.to(dtype), lambda x: rounded(x, dtype), contract=STOCHASTIC, **how).warnings
    if wide is torch.float32:
        with pytest.raises(ulpcheck.Failure):
            verify(lambda x: x.to(dtype), lambda x: rounded(x, dtype), TO_THE_FIRST_FAILURE, **how)
    with pytest.raises(ulpcheck.Failure, match="is rounded to nearest, not stochastically"):
        verify(lambda x: x.to(dtype), lambda x: x.to(dtype), TO_THE_FIRST_FAILURE, contract=STOCHASTIC, **how)


@pytest.mark.parametrize(
    ("noise", "words"),
    [
        (torch.zeros_like, "has a biased rounding"),
        (lambda x: torch.rand_like(x) / 2, "has a biased rounding"),
        (lambda x: torch.rand_like(x) * 3 - 1, "output is wrong"),
    ],
    ids=["truncation", "a bit short", "too far"],
)
def test_a_faulty_stochastic_rounding_fails(noise, words):
    x = torch.randn(64, 64)
    judgement = ulpcheck.judge(
        lambda x: x.bfloat16(), {"x": x}, {"output": rounded(x, noise=noise)}, contract=STOCHASTIC
    )
    assert words in str(judgement)
    assert not judgement


def test_a_number_that_needs_no_rounding_stays():
    x = torch.tensor([1.5, 3.0])
    wrong = {"output": torch.tensor([1.5078125, 3.0]).bfloat16()}
    assert ulpcheck.judge(lambda x: x.bfloat16(), {"x": x}, wrong, contract=STOCHASTIC).verdict == "fail"


def test_an_optimiser_may_round_its_weights_alone_stochastically():
    def step(p, g, m, cast=lambda x: x.bfloat16()):
        m = 0.9 * m.float() + g.float()
        return cast(p.float() - 0.01 * m), m.bfloat16()

    given = [torch.randn(16, 64).bfloat16() for _ in range(3)]
    plain, how = (lambda p, g, m: step(p, g, m)), {"contract": STOCHASTIC, "backward": False}
    passes(plain, lambda p, g, m: step(p, g, m, rounded), *given, **how)
    fails(plain, plain, *given, budget=TO_THE_FIRST_FAILURE, **how)


def test_too_few_roundings_to_show_a_bias_get_a_warning():
    x = torch.randn(8)
    with pytest.warns(ulpcheck.UncheckedWarning, match="might have passed as stochastic"):
        assert ulpcheck.judge(lambda x: x.bfloat16(), {"x": x}, {"output": x.bfloat16()}, contract=STOCHASTIC)
