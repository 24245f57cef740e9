"""Correct Triton kernels, as people write them: a product, attention's forward pass, and RMS norm."""

import torch
import triton
import triton.language as tl


@triton.jit
def _product(x, w, y, rows, columns, terms, PRECISION: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, terms, BLOCK):
        term = start + tl.arange(0, BLOCK)
        left = tl.load(x + row * terms + term[None, :], (row < rows) & (term[None, :] < terms), 0.0)
        right = tl.load(w + column * terms + term[:, None], (column < columns) & (term[:, None] < terms), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(y + row * columns + column, total, (row < rows) & (column < columns))


def linear(input, weight, precision="tf32"):
    (columns, terms), y = weight.shape, input.new_empty(*input.shape[:-1], len(weight))
    if y.numel():
        rows = y.numel() // columns
        grid = (triton.cdiv(rows, 64), triton.cdiv(columns, 64))
        _product[grid](input.contiguous(), weight.contiguous(), y, rows, columns, terms, precision, 64)
    return y


@triton.jit(do_not_specialize=["queries", "keys"])
def _attend(q, k, v, y, queries, keys, scale, HEAD: tl.constexpr, BLOCK: tl.constexpr):
    batch, lane = tl.program_id(1), tl.arange(0, HEAD)[None, :]
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    mine = (batch * queries + row) * HEAD + lane
    query = tl.load(q + mine, row < queries, 0.0)
    top, total = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    output = tl.zeros((BLOCK, HEAD), tl.float32)
    for start in range(0, keys, BLOCK):
        at = start + tl.arange(0, BLOCK)
        theirs, is_there = (batch * keys + at[:, None]) * HEAD + lane, at[:, None] < keys
        scores = tl.dot(query, tl.trans(tl.load(k + theirs, is_there, 0.0))) * scale
        scores = tl.where(at[None, :] < keys, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        value = tl.load(v + theirs, is_there, 0.0)
        output = tl.dot(weights.to(value.dtype), value, output * kept[:, None])
        top, total = higher, total * kept + tl.sum(weights, 1)
    tl.store(y + mine, output / total[:, None], row < queries)


def attention(query, key, value):
    (batch, heads, queries, head), y = query.shape, query.new_empty(query.shape)
    dense = (each.contiguous() for each in (query, key, value))
    _attend[triton.cdiv(queries, 64), batch * heads](*dense, y, queries, key.shape[2], head**-0.5, head, 64)
    return y


@triton.jit(do_not_specialize=["width"])
def _normalise(x, w, y, dy, dx, dw, width, eps, BACKWARD: tl.constexpr, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    at, is_there = tl.program_id(0) * width + lane, lane < width
    row, weight = tl.load(x + at, is_there, 0.0).to(tl.float32), tl.load(w + lane, is_there, 0.0)
    factor = tl.rsqrt(tl.sum(row * row) / width + eps)
    unit = row * factor
    if BACKWARD:
        upstream = tl.load(dy + at, is_there, 0.0).to(tl.float32)
        weighted = upstream * weight
        tl.store(dx + at, (weighted - unit * (tl.sum(weighted * unit) / width)) * factor, is_there)
        tl.atomic_add(dw + lane, upstream * unit, is_there)
    else:
        tl.store(y + at, unit * weight, is_there)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        ctx.save_for_backward(x, weight)
        ctx.eps, y = eps, torch.empty_like(x)
        _normalise[(len(x),)](x, weight, y, None, None, None, x.shape[1], eps, False, 4096)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dx, dw = torch.empty_like(x), torch.zeros_like(weight, dtype=torch.float32)
        _normalise[(len(x),)](x, weight, None, dy.contiguous(), dx, dw, x.shape[1], ctx.eps, True, 4096)
        return dx, dw.to(weight.dtype), None


def rms_norm(input, weight, eps=1e-6):
    """Of a matrix, up to 4,096 wide."""
    weight = input.new_ones(input.shape[1]) if weight is None else weight
    return _RMSNorm.apply(input.contiguous(), weight.contiguous(), eps)
