"""Kernels that touch memory they should not get the right cause, and those that only look odd get none."""

import ctypes
import itertools

import pytest
import torch

import ulpcheck
from tests.helpers import verify
from ulpcheck.props import operators
from ulpcheck.props.cases.case import Recipe, TensorRecipe, build
from ulpcheck.props.kernel import local
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.signature import bind
from ulpcheck.props.search.examiner import Examiner


def raw(tensor, start, count):
    """Memory by address, as a native kernel sees it."""
    size = tensor.element_size()
    memory = (ctypes.c_char * (count * size)).from_address(tensor.data_ptr() + start * size)
    return torch.frombuffer(memory, dtype=tensor.dtype)


def softmax_with(forward=lambda x, y: y, backward=lambda dy, dx: dx):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.y = x.double().softmax(-1)
            return forward(x, ctx.y.to(x.dtype).clone())

        @staticmethod
        def backward(ctx, dy):
            return backward(dy, (ctx.y * (dy - (ctx.y * dy).sum(-1, keepdim=True))).to(dy.dtype))

    return lambda x: Softmax.apply(x)


def writes_past_its_result(given, result):
    out = torch.empty_like(result).copy_(result)
    raw(out, out.numel(), 1).fill_(0)
    return out


def copies_one_too_many(given, result):
    out = result.new_zeros(result.shape)
    raw(out, out.numel(), 1).copy_(raw(given, given.numel(), 1))
    return out.copy_(result)


def writes_before_a_workspace(given, result):
    raw(torch.zeros(4, dtype=torch.int32), -1, 1).fill_(0)
    return result


def writes_past_its_input(given, result):
    raw(given, given.numel(), 1).add_(0)
    return result


def overwrites_its_input(given, result):
    raw(given, 0, 1).fill_(7)
    return result


def skips_an_element(given, result):
    out = torch.empty(result.shape, dtype=result.dtype)
    out.view(-1)[:-1] = result.reshape(-1)[:-1]
    return out


def accumulates_into_empty(given, result):
    return torch.empty_like(result).mul_(0).add_(result)


def masks_by_multiplying(given, result):
    return result + 0 * raw(given, given.numel(), 1)[0]


def compares_with_a_stray(given, result):
    return result * 0 if given.numel() and raw(given, given.numel(), 1) > 1000 else result


def computes_a_nan(given, result):
    return result * float("nan")


def judgement_of(kernel, dtype="float32", shape=(3, 5), seed=0):
    operator = operators.find("softmax")
    tensors = dict.fromkeys(["input", "grad_output"], TensorRecipe(shape, dtype, (1,)))
    case = build(operator, Recipe("softmax", tensors, {"dim": -1, "masked_rows": "nan"}, dtype, seed))
    with Examiner(bind(operator, kernel), Conditions()) as examiner:
        return examiner.examine(case)[-1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        (writes_past_its_result, "stray write", "outside {result} (at test_memory_checks.py:"),
        (copies_one_too_many, "stray write", "1 element(s), the first at offset 15"),
        (writes_before_a_workspace, "stray write", "a tensor that {direction} allocated"),
        (writes_past_its_input, "stray write", "outside {given}: 1 element(s)"),
        (overwrites_its_input, "input changed", "overwrote 1 of 15 elements of {given}"),
        (skips_an_element, "unwritten", "left 1 of 15 elements of {result} (first [2, 4]) unwritten"),
        (accumulates_into_empty, "unwritten", "read memory that it allocated and never wrote"),
        (masks_by_multiplying, "stray read", "read outside {given}, which reached 15 of 15"),
        (compares_with_a_stray, "stray read", "read outside {given},"),
        (computes_a_nan, "value", "{result} is wrong"),
    ],
)
def test_each_fault_gets_its_cause(fault, cause, words, direction, dtype):
    given, result = ("input", "output") if direction == "forward" else ("grad_output", "grad_input")
    problem, *others = judgement_of(softmax_with(**{direction: fault}), dtype).problems
    assert problem.cause == cause
    assert words.format(given=given, result=result, direction=direction) in problem.message
    assert all(each.cause == "value" for each in others)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("fault", [writes_past_its_result, skips_an_element, compares_with_a_stray])
def test_a_memory_fault_is_shrunk_and_replays(fault):
    kernel = softmax_with(fault)
    with pytest.raises(ulpcheck.Failure) as raised:
        verify("softmax", kernel, layouts="contiguous")
    replayed = ulpcheck.replay(raised.value.token, kernel)
    assert replayed.case.tensors["input"].size <= 2
    assert (
        replayed.problems[0].cause == raised.value.report.failures[0].judgement.problems[0].cause != "value"
    )


def grows_its_output(given, result):
    return torch.empty(1, dtype=result.dtype).resize_(result.shape).copy_(result)


def grows_its_storage(given, result):
    out = torch.empty(1, dtype=result.dtype)
    out.untyped_storage().resize_(result.nbytes)
    return out.as_strided(result.shape, result.stride()).copy_(result)


def addresses_its_storage(given, result):
    out = torch.empty(result.numel(), dtype=result.dtype).copy_(result.flatten())
    assert out.untyped_storage().nbytes() == result.nbytes
    assert out.data_ptr() % 64 == 0
    return out.as_strided(result.shape, result.stride(), 0)


def ignores_what_it_never_wrote(given, result):
    return torch.where(torch.ones_like(result, dtype=torch.bool), result, torch.empty_like(result))


def allocates_under_vmap(given, result):
    return torch.vmap(lambda row: torch.zeros_like(row) + row)(result)


def allocates_in_a_loop(given, result):
    return sum(torch.zeros_like(result) for _ in range(100)) + torch.full_like(result, 2) * result / 2


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    "habit",
    [
        grows_its_output,
        grows_its_storage,
        addresses_its_storage,
        ignores_what_it_never_wrote,
        allocates_under_vmap,
        allocates_in_a_loop,
    ],
)
def test_guards_raise_no_false_alarm(habit, direction):
    assert judgement_of(softmax_with(**{direction: habit})).verdict == "pass"


@pytest.mark.parametrize(
    "fill",
    [
        lambda workspace, result: workspace.resize_(result.shape).copy_(result),
        lambda workspace, result: torch.mul(result, 1, out=workspace.resize_(0)),
    ],
    ids=["resize_", "out"],
)
def test_a_workspace_kept_between_calls_can_grow(fill):
    kept = []

    def through_workspace(given, result):
        kept.append(kept.pop() if kept else torch.empty(result.shape))
        return fill(kept[0], result).clone()

    kernel = softmax_with(through_workspace)
    assert [judgement_of(kernel, shape=(2, width)).verdict for width in (2, 50)] == ["pass", "pass"]


def test_a_result_that_varies_by_itself_is_not_blamed_on_memory():
    signs = itertools.cycle([-1, 1])
    problems = judgement_of(softmax_with(lambda x, y: y * next(signs))).problems
    assert [problem.cause for problem in problems] == ["value"]


def test_an_exception_by_chance_is_not_blamed_on_the_guards():
    divisors = iter([0, 1, 1])
    problems = judgement_of(softmax_with(lambda x, y: y * (1 // next(divisors)))).problems
    assert [problem.cause for problem in problems] == ["exception"]


def test_a_python_loop_loses_its_guards_on_large_cases():
    was_guarded = {}

    def loop(x):
        was_guarded.setdefault(x.numel(), []).append(torch.overrides.has_torch_function([x]))
        for _ in range(min(x.numel(), 2 * local._MOST_CALLS)):
            x.dim()
        return x.softmax(-1)

    ulpcheck.verify("softmax", loop, examples=0, layouts="contiguous", shape=(1, range(5000)))
    assert all(calls[0] for size, calls in was_guarded.items() if size < 900)
    assert not any(calls[-1] for size, calls in was_guarded.items() if size > 2000)


def test_torchs_mode_is_restored():
    modes = []
    judgement_of(lambda x: (modes.append(torch.are_deterministic_algorithms_enabled()), x.softmax(-1))[1])
    assert modes[0]
    assert not torch.are_deterministic_algorithms_enabled()


@torch.library.custom_op("ulpcheck_tests::relu", mutates_args=())
def custom_relu(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty(3, 3).copy_(x.relu())
    raw(y, 9, 1).fill_(0)  # within torch's own padding
    return y


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="needs a later torch")
@pytest.mark.parametrize("operator", [custom_relu, torch.ops.ulpcheck_tests.relu], ids=["function", "packet"])
def test_what_a_custom_operator_allocates_is_guarded(operator):
    with pytest.raises(ulpcheck.Failure, match="wrote outside output"):
        verify("relu", lambda x: operator(x), shape=(3, 3), backward=False)
