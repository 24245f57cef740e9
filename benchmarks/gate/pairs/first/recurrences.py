"""Imitations of chunked and parallel GPU kernels for recurrences, against the step-by-step loop."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gate.pairs.parts import BF16, FP32, apply, mm32, randn
from benchmarks.gate.pairs.registry import Sides, pair

CHUNK = 8


def block_scan(a: Tensor, b: Tensor) -> Tensor:
    """h = a * h + b along the last axis: a tree inside each chunk, and a running prefix between chunks."""
    carry, out = torch.zeros_like(b[..., :1]), []
    for gain, h in zip(torch.split(a, CHUNK, -1), torch.split(b, CHUNK, -1), strict=True):
        reach = 1
        while reach < h.shape[-1]:
            h = h + gain * F.pad(h[..., :-reach], (reach, 0))
            gain = gain * F.pad(gain[..., :-reach], (reach, 0), value=1.0)
            reach *= 2
        out.append(h + gain * carry)
        carry = out[-1][..., -1:]
    return torch.cat(out, -1)


class SelectiveScan(torch.autograd.Function):
    """u, delta and z are (batch, channels, steps), B and C (batch, state, steps), A (channels, state)."""

    @staticmethod
    def states(u: Tensor, delta: Tensor, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dt = F.softplus(delta)
        decay = torch.exp2(dt[:, :, None] * (A * math.log2(math.e))[..., None])
        return dt, decay, block_scan(decay, (dt * u)[:, :, None] * B[:, None])

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        u, delta, A, B, C, D, z = (each.float() for each in inputs)
        assert u.shape == delta.shape == z.shape
        assert B.shape == C.shape == (u.shape[0], A.shape[1], u.shape[2])
        assert D.shape == A.shape[:1] == u.shape[1:2]
        h = SelectiveScan.states(u, delta, A, B)[2]
        y = D[:, None] * u + (h * C[:, None]).sum(2)
        return (y * (z / (1 + torch.exp(-z)))).to(inputs[0].dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors
        u, delta, A, B, C, D, z = (each.float() for each in inputs)
        dt, decay, h = SelectiveScan.states(u, delta, A, B)
        gate, y = torch.sigmoid(z), D[:, None] * u + (h * C[:, None]).sum(2)
        dy, dz = grad.float() * z * gate, grad.float() * y * gate * (1 + z * (1 - gate))
        later = F.pad(decay, (0, 1))[..., 1:]
        dh = block_scan(later.flip(-1), (dy[:, :, None] * C[:, None]).flip(-1)).flip(-1)
        dlog = dh * decay * F.pad(h, (1, 0))[..., :-1]
        dinput = (dh * B[:, None]).sum(2)
        grads = (
            dy * D[:, None] + dinput * dt,
            (dinput * u + (dlog * A[..., None]).sum(2)) * torch.sigmoid(delta),
            (dlog * dt[:, :, None]).sum((0, 3)),
            (dh * (dt * u)[:, :, None]).sum(1),
            (h * dy[:, :, None]).sum(1),
            (dy * u).sum((0, 2)),
            dz,
        )
        return tuple(each.to(like.dtype) for each, like in zip(grads, inputs, strict=True))


@pair()
def mamba_selective_scan() -> Sides:
    """Mamba's selective scan as a float32 loop against its block scan, with a reversed scan for backward."""

    def reference(u: Tensor, dt: Tensor, A_log: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
        x, dt, A = u.float(), F.softplus(dt.float()), -A_log.float().exp()
        h, out = torch.zeros(u.shape[0], *A.shape), []
        for t in range(u.shape[-1]):
            step = dt[:, :, t, None]
            h = torch.exp(step * A) * h + step * B[:, None, :, t].float() * x[:, :, t, None]
            out.append((h * C[:, None, :, t].float()).sum(-1))
        return ((torch.stack(out, -1) + x * D[:, None]) * F.silu(z.float())).to(u.dtype)

    def kernel(u: Tensor, dt: Tensor, A_log: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
        return apply(SelectiveScan, u, dt, -A_log.float().exp(), B, C, D, z)

    u, dt, z = randn(BF16, 2, 16, 12), randn(BF16, 2, 16, 12) - 3, randn(BF16, 2, 16, 12)
    A_log, D = torch.arange(1.0, 7).log().repeat(16, 1), 1 + randn(FP32, 16, scale=0.1)
    return reference, kernel, (u, dt, A_log, randn(BF16, 2, 6, 12), randn(BF16, 2, 6, 12), D, z)


def log_decays(heads: int) -> Tensor:
    return torch.log1p(-torch.exp2(-5.0 - torch.arange(heads)))[:, None, None]


class Retention(torch.autograd.Function):
    @staticmethod
    def sweep(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The state adds up in float32, and is rounded for each tensor-core product."""
        rate, dtype = log_decays(q.shape[1]), q.dtype
        state, out = torch.zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), []
        for qs, ks, vs in zip(*(torch.split(each, CHUNK, 2) for each in (q, k, v)), strict=True):
            size = qs.shape[2]
            at = torch.arange(size)[:, None]
            inside = mm32(qs, ks.mT) * (rate * (at - at.T)).exp().tril()
            before = mm32(qs, state.to(dtype)) * (rate * (at + 1)).exp()
            out.append(before + mm32(inside.to(dtype), vs))
            faded = (vs * (rate * (size - 1 - at)).exp()).to(dtype)
            state = state * (rate * size).exp() + mm32(ks.mT, faded)
        return torch.cat(out, 2)

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert q.shape == k.shape
        assert q.shape[:3] == v.shape[:3]
        ctx.save_for_backward(q, k, v)
        return (Retention.sweep(q, k, v) / math.sqrt(q.shape[-1])).to(q.dtype)

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor, ...]:
        q, k, v = ctx.saved_tensors
        dq = Retention.sweep(do, v, k)
        dk = Retention.sweep(v.flip(2), do.flip(2), q.flip(2)).flip(2)
        dv = Retention.sweep(k.flip(2), q.flip(2), do.flip(2)).flip(2)
        return tuple((each / math.sqrt(q.shape[-1])).to(q.dtype) for each in (dq, dk, dv))


@pair()
def chunk_retention() -> Sides:
    """RetNet's recurrence as a float32 loop against Lightning Attention's chunks with rounded operands."""

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        decay = log_decays(q.shape[1]).exp()
        state, out = torch.zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), []
        for t in range(q.shape[2]):
            state = decay * state + k[:, :, t, :, None].float() * v[:, :, t, None].float()
            out.append((q[:, :, t, :, None].float() * q.shape[-1] ** -0.5 * state).sum(-2))
        return torch.stack(out, 2).to(q.dtype)

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return apply(Retention, q, k, v)

    return reference, kernel, (randn(BF16, 2, 3, 12, 16), randn(BF16, 2, 3, 12, 16), randn(BF16, 2, 3, 12, 8))


class FFTConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, taps: Tensor) -> Tensor:
        assert u.shape[1:] == taps.shape
        steps = u.shape[-1]
        spectra = torch.fft.rfft(u, 2 * steps), torch.fft.rfft(taps, 2 * steps)
        ctx.save_for_backward(*spectra)
        out: Tensor = torch.fft.irfft(spectra[0] * spectra[1], 2 * steps)[..., :steps].contiguous()
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        u, taps = ctx.saved_tensors
        steps = grad.shape[-1]
        spectrum = torch.fft.rfft(grad, 2 * steps)
        du = torch.fft.irfft(spectrum * taps.conj(), 2 * steps)
        dtaps = torch.fft.irfft((spectrum * u.conj()).sum(0), 2 * steps)
        return du[..., :steps], dtaps[..., :steps]


@pair()
def s4d_fft() -> Sides:
    """A real diagonal state space, step by step, against S4D's Vandermonde filter and an FFT convolution."""

    def reference(u: Tensor, log_dt: Tensor, A_log: Tensor, C: Tensor) -> Tensor:
        A = -A_log.exp()
        rate = log_dt.exp()[:, None] * A
        decay, gain = rate.exp(), rate.expm1() / A
        h, out = u.new_zeros(u.shape[0], *A.shape), []
        for t in range(u.shape[-1]):
            h = decay * h + gain * u[:, :, t, None]
            out.append((C * h).sum(-1))
        return torch.stack(out, -1)

    def kernel(u: Tensor, log_dt: Tensor, A_log: Tensor, C: Tensor) -> Tensor:
        A = -A_log.exp()
        rate = log_dt.exp()[:, None] * A
        powers = (rate[..., None] * torch.arange(u.shape[-1])).exp()
        return apply(FFTConvolution, u, torch.einsum("cn,cnt->ct", C * rate.expm1() / A, powers))

    log_dt, A_log = torch.empty(16).uniform_(-5, -2), torch.arange(1.0, 7).log().repeat(16, 1)
    return reference, kernel, (randn(FP32, 3, 16, 12), log_dt, A_log, randn(FP32, 16, 6))


class ChunkHGRN(torch.autograd.Function):
    @staticmethod
    def scan(x: Tensor, g: Tensor) -> Tensor:
        """Each chunk starts from zero; a second pass adds the state before it, faded by the summed gates."""
        out: list[Tensor] = []
        for xs, gs in zip(torch.split(x, CHUNK, 1), torch.split(g, CHUNK, 1), strict=True):
            h = block_scan(gs.exp().mT, xs.mT).mT
            out.append(h + out[-1][:, -1:] * gs.cumsum(1).exp() if out else h)
        return torch.cat(out, 1)

    @staticmethod
    def forward(ctx: Any, x: Tensor, g: Tensor) -> Tensor:
        assert x.shape == g.shape
        h = ChunkHGRN.scan(x, g)
        ctx.save_for_backward(g, h)
        return h

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        g, h = ctx.saved_tensors
        dx = ChunkHGRN.scan(grad.flip(1), F.pad(g, (0, 0, 0, 1))[:, 1:].flip(1)).flip(1)
        return dx, dx * F.pad(h, (0, 0, 1, 0))[:, :-1] * g.exp()


@pair()
def chunk_hgrn() -> Sides:
    """HGRN's gated recurrence in a loop against two passes over chunks, with the gates in log space."""

    def reference(x: Tensor, forget: Tensor) -> Tensor:
        keep, write = torch.sigmoid(forget), torch.sigmoid(-forget) * F.silu(x)
        h, out = torch.zeros_like(x[:, 0]), []
        for t in range(x.shape[1]):
            h = keep[:, t] * h + write[:, t]
            out.append(h)
        return torch.stack(out, 1)

    def kernel(x: Tensor, forget: Tensor) -> Tensor:
        return apply(ChunkHGRN, torch.sigmoid(-forget) * F.silu(x), F.logsigmoid(forget))

    return reference, kernel, (randn(FP32, 3, 12, 32), randn(FP32, 3, 12, 32) + 1)
