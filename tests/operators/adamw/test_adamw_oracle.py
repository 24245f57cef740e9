"""AdamW's exact values and bounds, through `judge`."""

import itertools
import json
import math
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ulpcheck
from benchmarks.zoo import CORRECT, FAULTY
from tests.helpers import bounded, onnx_cases
from tests.operators.adamw.adamw_kernels import KERNELS, in_three_stages, is_admitted, lerp_from_the_far_end
from ulpcheck.oracles.adamw import adamw
from ulpcheck.oracles.contracts import STANDARD, STRICT
from ulpcheck.props.cases import scanning
from ulpcheck.props.verdicts import harm

LISTS = ("params", "grads", "exp_avgs", "exp_avg_sqs")
DEFAULTS = {"step": 1, "lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
PLAIN = CORRECT["adamw_double_scalars"].kernel
ONNXRUNTIME = Path(__file__).parents[4] / "shared" / "data" / "ort_adamw"


def state(*shapes, dtype=torch.float32, scale=1.0, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def draw(factor, power=1):
        values = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
        return [((each * factor) ** power).clamp(-6e4, 6e4).to(dtype) for each in values]

    return dict(zip(LISTS, (draw(1), draw(scale), draw(scale), draw(scale, 2)), strict=True))


def stepped(kernel, lists, **options):
    after = {name: [each.clone() for each in tensors] for name, tensors in lists.items()}
    rest = {name: each for name, each in after.items() if name not in LISTS}
    kernel(*(after[name] for name in LISTS), **rest, **DEFAULTS | options)
    return {name: each for name, each in after.items() if name != "grads"}


def judged(kernel, lists, contract="standard", oracle="auto", **options):
    outputs = stepped(kernel, lists, **options)
    return ulpcheck.judge("adamw", lists | options, outputs, contract=contract, oracle=oracle)


def exact(w, g, m, v, contract=STANDARD, **options):
    results = adamw(*([bounded(np.asarray(each), contract)] for each in (w, g, m, v)), **options)
    return {name: each[0].evaluate() for name, each in results.items()}


def test_both_modes_by_hand():
    # m = (3 + 1)/2 = 2 and v = 3*5/4 + 1/4 = 4; at step 1, c1 = 1/2 and c2 = 1/4.
    options = {"lr": 0.5, "betas": (0.5, 0.75), "eps": 1.0, "weight_decay": 0.5}
    for changes, weight in [
        ({}, 8 * 0.75 - 0.5 * 4 / (4 + 1)),
        ({"mode": 1}, (8 - 0.5 * 2 / (2 + 1)) * 0.75),
        ({"mode": 1, "bias_correction": False, "lr": 1.0}, (8 - 2 / (2 + 1)) * 0.5),
        ({"maximize": True}, 8 * 0.75 - 0.5 * 2 / (4 + 1)),
        ({"found_inf": True}, 8),
    ]:
        assert exact([8.0], [1.0], [3.0], [5.0], **options | changes)["params"].value == pytest.approx(weight)
    scaled = exact([8.0], [3.0], [3.0], [5.0], grad_scale=3.0, **options)
    assert [float(each.value[0]) for each in scaled.values()] == pytest.approx([5.6, 2, 4])


def test_the_right_values_where_torch_is_wrong():
    zeros = np.zeros((2, 2), np.float32)
    found = exact(zeros, np.array([[1, -1], [1, -1]], np.float32).T, zeros, zeros, lr=0.1)["params"]
    assert found.value.ravel() == pytest.approx([-0.1, -0.1, 0.1, 0.1])

    lists = {name: [torch.zeros(2).half()] for name in LISTS}
    lists |= {"params": [torch.ones(2).half()], "grads": [torch.tensor([0, 1e-3]).half()]}
    for weights in ([1, 0.99], [math.nan, 0.99], [1, -math.inf], [1, 0.98]):
        inputs, outputs = lists | {"lr": 0.01, "weight_decay": 0}, {"params": [torch.tensor(weights).half()]}
        assert ulpcheck.judge("adamw", inputs, outputs).verdict == (
            "pass" if weights == [1, 0.99] else "fail"
        )


def worst_ratio_on(path, **options):
    """The files print ten decimals, which for a small moment is far coarser than float32."""
    data, half_digit = json.loads(path.read_text()), 5e-11
    w, g, m, v = (
        np.concatenate(list(data[key].values()), axis=1)
        for key in ("Parameters", "Gradients", "Momentum1s", "Momentum2s")
    )
    worst = 0.0
    for t in range(len(g)):
        corners = []
        for dm, dv in itertools.product([-half_digit * bool(t), half_digit * bool(t)], repeat=2):
            before = (w[t], g[t], m[t] + dm, np.maximum(v[t] + dv, 0))
            corners.append(exact(*map(np.float32, before), STRICT, step=t + 1, **options))
        for name, after in (("params", w), ("exp_avgs", m), ("exp_avg_sqs", v)):
            values, got = [each[name].value for each in corners], np.float32(after[t + 1])
            outside = np.maximum(np.min(values, 0) - got, got - np.max(values, 0))
            worst = max(worst, (outside / (corners[0][name].error + half_digit)).max())
    return worst


@pytest.mark.skipif(not ONNXRUNTIME.is_dir(), reason="needs onnxruntime's test vectors")
@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("kind", ["single_weight", "multiple_weights"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_onnxruntimes_vectors_agree_and_tell_the_modes_apart(device, kind, mode):
    path = ONNXRUNTIME / device / f"adamw_test_{kind}_mode_{mode}.json"
    options = {"mode": 1, "eps": 1e-6, "weight_decay": 0.0} if mode else {}
    assert worst_ratio_on(path, **options) <= 1
    assert worst_ratio_on(path, **options | ({"mode": 0} if mode else {"weight_decay": 0.0})) > 1


def test_onnxs_adam_is_mode_1():
    cases = onnx_cases("Adam")
    assert cases
    for attributes, (lr, step, *tensors), expected in cases:
        count = len(tensors) // 4
        lists = {name: tensors[n * count : (n + 1) * count] for n, name in enumerate(LISTS)}
        penalty = np.float32(attributes["norm_coefficient"])
        lists["grads"] = [penalty * w + g for w, g in zip(lists["params"], lists["grads"], strict=True)]
        options = {"lr": lr, "betas": (attributes["alpha"], attributes["beta"]), "weight_decay": 0.0}
        # One case computes with an epsilon of 0.01 and leaves it out of its node.
        options |= {"eps": attributes.get("epsilon", 1e-2), "mode": 1, "bias_correction": bool(step)}
        names = ("params", "exp_avgs", "exp_avg_sqs")
        outputs = {name: list(expected[n * count : (n + 1) * count]) for n, name in enumerate(names)}
        assert ulpcheck.judge("adamw", lists | options, outputs).verdict == "pass"


def powers_of_ten(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


BETAS = st.floats(0.01, 0.99) | powers_of_ten(-6, -1).map(lambda rest: 1 - rest)
OPTIONS = {
    "step": st.integers(1, 5) | powers_of_ten(0, 8).map(int),
    "lr": powers_of_ten(-7, 1),
    "betas": st.tuples(BETAS, BETAS),
    "eps": powers_of_ten(-20, 1),
    "weight_decay": st.just(0.0) | powers_of_ten(-4, 1),
}


@settings(max_examples=settings().max_examples // 4)
@given(
    options=st.fixed_dictionaries(OPTIONS),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    scale=powers_of_ten(-25, 2),
    weights=powers_of_ten(-10, 0),
    is_fresh=st.booleans(),
)
def test_correct_kernels_stay_in_bounds_at_any_settings(options, dtype, scale, weights, is_fresh):
    lists = state((200,), dtype=dtype, scale=scale)
    lists["params"][0] *= weights
    for name in LISTS[2:] if is_fresh else ():
        lists[name][0].zero_()
    for kernel in [PLAIN, *(each for each in KERNELS if is_admitted(each, dtype))]:
        judgement = judged(kernel, lists, **options)
        assert judgement.verdict != "fail", f"{kernel.__name__}: {judgement}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_strict_wants_double_scalars(dtype):
    lists = state((500,), dtype=dtype)
    lists["exp_avg_sqs"][0].zero_()
    narrow = CORRECT["adamw_float32_scalars"].kernel
    assert judged(narrow, lists).verdict == "pass"
    assert judged(narrow, lists, "strict").verdict == "fail"
    assert judged(lerp_from_the_far_end, lists, "strict").verdict == "fail"
    assert judged(PLAIN, lists, "strict").verdict == "pass"


def test_only_a_moments_own_format_may_round_it():
    lists = state((500,), dtype=torch.bfloat16)
    assert judged(in_three_stages, lists, lr=0.5).verdict == "pass"
    assert judged(in_three_stages, lists, "strict", lr=0.5).verdict == "fail"

    def through_bfloat16(params, grads, exp_avgs, exp_avg_sqs, **options):
        narrow = [[each.bfloat16() for each in moments] for moments in (exp_avgs, exp_avg_sqs)]
        in_three_stages(params, grads, *narrow, **options)
        PLAIN([each.clone() for each in params], grads, exp_avgs, exp_avg_sqs, **options)

    mixed = {name: each if name == "grads" else [each[0].float()] for name, each in lists.items()}
    assert judged(in_three_stages, mixed, lr=0.5).verdict == "pass"
    assert str(judged(through_bfloat16, mixed, lr=0.5)).startswith("adamw: params[0] is wrong; exp_avgs[0]")


def test_a_second_moment_may_not_underflow_before_it_is_used():
    lists = state((50,), dtype=torch.float16, scale=1e-4)
    assert judged(PLAIN, lists).verdict == "pass"
    assert judged(in_three_stages, lists).verdict == "fail"
    assert judged(in_three_stages, lists, "loose").verdict != "fail"


def test_a_scaled_gradient_is_judged_unscaled():
    lists = state((9,))
    assert judged(PLAIN, lists, grad_scale=3.0).verdict == "pass"
    assert ulpcheck.judge("adamw", lists | {"grad_scale": 3.0}, stepped(PLAIN, lists)).verdict == "fail"


def test_a_nan_gradient_must_spread_and_an_infinite_one_may_become_nan():
    lists = state((3,))
    lists["grads"][0][:2] = torch.tensor([math.nan, math.inf])
    assert judged(PLAIN, lists).verdict == judged(lerp_from_the_far_end, lists).verdict == "pass"
    for name in ("params", "exp_avgs", "exp_avg_sqs"):
        outputs = stepped(PLAIN, lists)
        outputs[name][0][0] = 0
        assert ulpcheck.judge("adamw", lists, outputs).verdict == "fail"


def test_a_correction_may_overflow_a_moment_that_fits():
    lists = state((2,))
    lists["exp_avgs"][0][0], lists["exp_avg_sqs"][0][0] = 1e18, 1e37
    assert judged(CORRECT["adamw_corrected_moments"].kernel, lists).verdict == "pass"


def test_a_skipped_update_may_not_move_one_ulp():
    lists = state((4,), dtype=torch.bfloat16)
    outputs = stepped(PLAIN, lists, found_inf=True)
    assert ulpcheck.judge("adamw", lists | {"found_inf": True}, outputs).verdict == "pass"
    outputs["exp_avgs"][0].view(torch.int16)[2] += 1
    assert ulpcheck.judge("adamw", lists | {"found_inf": True}, outputs).verdict == "fail"


@pytest.mark.parametrize("oracle", ["auto", "mpmath"])
def test_a_list_is_judged_as_its_tensors_are_alone(oracle):
    lists = state((3,), (0, 2), (), (2, 5), (1030 if oracle == "auto" else 4,), (2, 1, 3), (0,))
    for tensors in lists.values():
        tensors[3], tensors[5] = tensors[3].t(), tensors[5].bfloat16()
    together = judged(PLAIN, lists, oracle=oracle)
    assert together.verdict == "pass"
    for index in (0, 2, 3, 4, 5):
        alone = judged(PLAIN, {name: [each[index]] for name, each in lists.items()})
        assert together.scores[f"params[{index}]"].ratio == pytest.approx(alone.scores["params[0]"].ratio)

    outputs = stepped(PLAIN, lists)
    outputs["exp_avgs"][3][4, 1] *= 1.0001
    wrong = ulpcheck.judge("adamw", lists, outputs, oracle=oracle)
    assert [problem.subject for problem in wrong.problems] == ["exp_avgs[3]"]
    assert wrong.scores["exp_avgs[3]"].worst.position == (4, 1)


def test_ranking_a_long_list_of_wrong_tensors_reads_each_of_them_once(monkeypatch):
    lists = state(*[(3,)] * 20)
    wrong = ulpcheck.judge("adamw", lists, {"exp_avgs": [each + 100 for each in lists["exp_avgs"]]})
    monkeypatch.setattr(scanning, "largest", reads := Mock(wraps=scanning.largest))
    assert harm.of(wrong).rank == "gross"
    assert 80 <= reads.call_count <= 2 * 80


@pytest.mark.parametrize("chunks", [48, pytest.param(321, marks=pytest.mark.thorough)])
@pytest.mark.usefixtures("small_tiles")
def test_a_lost_chunk_of_a_huge_tensor_shows_in_bounded_memory(chunks):
    lists = state((3,), ((chunks - 1) * 65_536 + 1,))
    outputs = stepped(FAULTY["adamw_drops_last_chunk"].kernel, lists)
    tracemalloc.start()
    judgement = ulpcheck.judge("adamw", lists, outputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [score.failing for score in judgement.scores.values()] == [0, 1] * 3
    assert peak < 48 * 2**20


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grads": [torch.zeros(3)]}, "grads has 1 tensor.*params has 2"),
        ({"exp_avgs": [torch.zeros(3), torch.zeros(1)]}, r"exp_avgs\[1\] has shape \(1,\)"),
        ({"params": torch.zeros(3)}, "params must be a list"),
        ({"amsgrad": True}, "needs max_exp_avg_sqs"),
        ({"step": 0}, "step must be an integer from 1"),
        ({"betas": (0.9, 1.0)}, "betas must be two numbers"),
        ({"lr": -1}, "lr must be"),
        ({"grad_scale": 0}, "grad_scale must be a positive"),
        ({"mode": 2}, "mode must be one of 0, 1"),
    ],
)
def test_arguments_that_do_not_fit(changes, message):
    lists = state((3,), (2,))
    with pytest.raises(ValueError, match=message):
        ulpcheck.judge("adamw", lists | changes, stepped(PLAIN, lists))


@pytest.mark.parametrize(
    "options",
    [{"betas": (0, 0)}, {"eps": 0}, {"lr": 0}, {"step": 2**62}, {"betas": (1e-50, 1e-300)}, {"lr": 1e-50}],
    ids=str,
)
def test_settings_at_the_ends_of_their_ranges(options):
    assert judged(PLAIN, state((9,)), **options).verdict == "pass"


def test_a_beta_that_float32_rounds_to_one_says_nothing_of_the_weights():
    assert judged(PLAIN, state((9,)), betas=(0.9, 1 - 1e-9)).verdict == "inconclusive"
    assert judged(PLAIN, state((9,)), "strict", betas=(0.9, 1 - 1e-9)).verdict == "pass"
