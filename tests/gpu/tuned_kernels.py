"""Autotuned Triton kernels, each with a config that cannot launch."""

import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": block}) for block in (8, 16, 32, 64, 128)], key=["count"])
@triton.heuristics({"IS_WHOLE": lambda named: named["count"] % named["BLOCK"] == 0})
@triton.jit
def _relu(x, y, count, IS_WRONG: tl.constexpr, IS_WHOLE: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 16, "too small a block")
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if IS_WHOLE:
        tl.store(y + at, tl.maximum(tl.load(x + at), 0.0))
    else:
        end = count
        if IS_WRONG and BLOCK == 64:
            end += 1
        tl.store(y + at, tl.maximum(tl.load(x + at, at < count, 0.0), 0.0), at < end)


def relu(input, *, is_wrong=False):
    y = input.new_empty(input.shape)
    if count := y.numel():
        _relu[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](input.contiguous(), y, count, is_wrong)
    return y


def wrong_relu(input):
    """In one config it writes an element past the end."""
    return relu(input, is_wrong=True)


# The last needs more shared memory than any GPU has.
TILES = [(32, 32, 2), (64, 32, 3), (128, 1024, 2)]


@triton.autotune([triton.Config({"BLOCK": b, "STEP": s}, num_stages=n) for b, s, n in TILES], key=["terms"])
@triton.jit
def _product(x, w, y, rows, columns, terms, BLOCK: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, terms, STEP):
        term = start + tl.arange(0, STEP)
        left = tl.load(x + row * terms + term[None, :], (row < rows) & (term[None, :] < terms), 0.0)
        right = tl.load(w + column * terms + term[:, None], (column < columns) & (term[:, None] < terms), 0.0)
        total = tl.dot(left, right, total)
    tl.store(y + row * columns + column, total, (row < rows) & (column < columns))


def linear(input, weight):
    """Of a matrix."""
    y = input.new_empty(len(input), len(weight))

    def grid(meta):
        return tuple(triton.cdiv(size, meta["BLOCK"]) for size in y.shape)

    _product[grid](input.contiguous(), weight.contiguous(), y, *y.shape, input.shape[1])
    return y
