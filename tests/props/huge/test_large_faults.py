"""Planted faults at a small wrap point: each is caught, told from the others, and placed."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks import overflowing
from benchmarks.overflowing import truncating, wrapping
from benchmarks.zoo import CORRECT
from tests.helpers import needs_cuda
from ulpcheck.props import operators
from ulpcheck.props.huge.budget import elements_for
from ulpcheck.props.huge.case import build, rows_of
from ulpcheck.props.huge.trial import Trial
from ulpcheck.props.huge.verdicts import Result
from ulpcheck.props.operators.softmax.huge import CLASS_COUNTS
from ulpcheck.runs import running
from ulpcheck.tools import large

BITS = 18
ROWS, ROW = (2**BITS // 50 + 40, 50), (1, 2**BITS + 2**12 + 5)
DEVICES = ["cpu", pytest.param("cuda", marks=[needs_cuda, pytest.mark.cuda])]


def results(operator, kernel, shape=None, **keywords):
    """In this process, and without the class counts, which do not shrink with the wrap point."""
    events, keywords = [], {"layouts": "contiguous", **keywords}
    for job, recipe in large.plan(operator, kernel, shape, 0, wrap=2**BITS, **keywords):
        if recipe.shape not in CLASS_COUNTS:
            case = build(job.space.operator, recipe)
            Trial(job.kernel, case, job.conditions, running.known(job), events.append).run()
    return [each for each in events if isinstance(each, Result)]


def forward(operator, kernel, shape, **keywords):
    return results(operator, kernel, shape, backward=False, **keywords)[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("operator", sorted(operators.with_huge_cases()))
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.thorough)])
def test_torchs_kernels_pass(operator, dtype, device):
    found = results(operator, None, dtype=dtype, device=device, layouts="any")
    assert [each.message for each in found if each.verdict not in ("pass", "known", "inconclusive")] == []
    assert sum(each.verdict == "inconclusive" for each in found) < len(found) / 3


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [n for n, each in CORRECT.items() if each.operator in operators.with_huge_cases()]
)
def test_kernels_written_another_way_never_fail(name):
    entry = CORRECT[name]
    settings = {key: value for key, value in entry.settings.items() if key not in ("shape", "isolate")}
    for shape in [(1500,)] if entry.operator == "adamw" else [(1500, 7), (2, 1500), (130, 140)]:
        found = results(entry.operator, entry.kernel, shape, **{"dtype": entry.dtypes[::3], **settings})
        assert [each.message for each in found if each.verdict == "fail"] == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("where", ["read", "write"])
@pytest.mark.parametrize(("dtype", "bits"), [("float32", BITS), ("float16", BITS), ("bfloat16", BITS + 1)])
@pytest.mark.parametrize("operator", ["softmax", "layer_norm"])
def test_a_wrapped_offset_is_placed(operator, dtype, bits, where, device):
    kernel = wrapping(getattr(overflowing, operator), bits, where)
    shape = rows_of(50, elements_for(dtype, 2**BITS))
    found = forward(operator, kernel, shape, dtype=dtype, device=device)
    assert (found.verdict, found.kind) == ("fail", "indexing")
    if where == "read" or shape[0] * 50 < 1.5 * 2**bits:  # otherwise it overwrites all that was right
        assert 0 <= found.offset - 2**bits <= 50
        assert f"2^{bits})" in found.message


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("operator", ["softmax", "layer_norm"])
def test_a_truncated_length_is_named(operator, dtype):
    found = forward(operator, truncating(getattr(overflowing, operator), BITS), ROW, dtype=dtype)
    assert (found.verdict, found.kind, found.offset) == ("fail", "indexing", ROW[1] % 2**BITS)
    assert f"kept in {BITS} bits" in found.message


def statistics_of(length):
    def kernel(input):
        variance, mean = torch.var_mean(input[:, :length].double(), -1, correction=0, keepdim=True)
        return ((input - mean) * (variance + 1e-5).rsqrt()).to(input.dtype)

    return kernel


@pytest.mark.parametrize(("length", "offset"), [(2**BITS, 2**BITS), (-1, ROW[1] - 1), (4101, 4101)])
def test_statistics_that_miss_the_tail_are_caught_though_every_element_is_written(length, offset):
    found = forward("layer_norm", statistics_of(length), ROW)
    assert (found.verdict, found.kind, found.offset) == ("fail", "indexing", offset)


def test_a_lost_tail_is_caught_where_the_contracts_own_bound_says_nothing():
    found = forward("layer_norm", statistics_of(-1), (1, 2**22), dtype="bfloat16", contract="standard")
    assert (found.verdict, found.kind) == ("fail", "indexing")


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("rows", [20_480, 300_000])
def test_a_loss_that_drops_its_last_row_is_caught(rows, reduction):
    def kernel(input, target, ignore_index):
        return F.nll_loss(input[:-1], target[:-1], ignore_index=ignore_index, reduction=reduction)

    found = forward("nll_loss", kernel, (rows, 3), fixed={"reduction": reduction})
    assert (found.verdict, found.kind, found.offset) == ("fail", "indexing", 3 * (rows - 1))


def test_an_unwritten_last_element_is_caught():
    def kernel(input):
        output = torch.empty_like(input)
        output.view(-1)[:-1] = input.softmax(-1).view(-1)[:-1]
        return output if input.numel() > 2**BITS else input.softmax(-1)

    found = forward("softmax", kernel, ROWS)
    assert (found.verdict, found.kind, found.offset) == ("fail", "indexing", ROWS[0] * 50 - 1)


def test_a_gradient_that_stops_at_the_wrap_is_caught():
    def kernel(input, target, reduction):
        input.register_hook(
            lambda grad: torch.where(torch.arange(len(grad))[:, None] * 50 < 2**BITS, grad, 0)
        )
        return F.cross_entropy(input, target, reduction=reduction)

    found = results("cross_entropy", kernel, ROWS)
    assert [each.verdict for each in found] == ["pass", "fail"] * 3
    assert all(each.kind == "indexing" and 0 <= each.offset - 2**BITS < 100 for each in found[1::2])


def test_an_optimizer_that_stops_at_the_wrap_is_caught():
    def kernel(params, grads, exp_avgs, exp_avg_sqs, *, step, lr, betas, eps, weight_decay):
        lists = [[each[: 2**BITS] for each in some] for some in (params, grads, exp_avgs, exp_avg_sqs)]
        CORRECT["adamw_lerp"].kernel(
            *lists, step=step, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay
        )

    found = forward("adamw", kernel, ROW[1:], dtype="bfloat16")
    assert (found.verdict, found.kind, found.offset) == ("fail", "indexing", 2**BITS)


def in_sequence(input):
    def mean(terms):
        return torch.from_numpy(terms.numpy().cumsum(-1, "float32")[:, -1:]) / input.shape[-1]

    centred = input - mean(input)
    return centred * (mean(centred * centred) + 1e-5).rsqrt()


@pytest.mark.parametrize(("contract", "verdict"), [("standard", "inconclusive"), ("strict", "fail")])
def test_accuracy_lost_in_a_long_sum_is_not_called_indexing(contract, verdict):
    found = forward("layer_norm", in_sequence, (1, 2**22), contract=contract)
    assert (found.verdict, found.kind, found.offset) == (verdict, "accuracy", None)
    assert ("too wide to tell" in found.message) == (contract == "standard")


def test_a_fault_that_needs_no_size_is_called_that():
    found = forward("softmax", lambda input: (input * 1.01).softmax(-1), ROWS)
    assert (found.verdict, found.kind) == ("fail", "any size")
    assert "(mpmath)" in found.message


def overwriting(input, target):
    loss = F.cross_entropy(input.clone(), target)
    input.data.view(-1)[2**BITS] = 0
    return loss


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (overwriting, "input changed"),
        (lambda input, target: F.cross_entropy(input, target)[None], "shape"),
        (lambda input, target: F.cross_entropy(input, target).double(), "dtype"),
        (lambda input, target: input.view(7, -1), "exception"),
    ],
)
def test_what_is_checked_beside_the_values(kernel, kind):
    found = forward("cross_entropy", kernel, ROWS)
    assert (found.verdict, found.kind) == ("fail", kind)


def test_a_kernel_may_overwrite_what_it_declares():
    assert [each.verdict for each in results("cross_entropy", overwriting, ROWS, mutates="input")] == [
        "pass"
    ] * 2
