"""The attention oracle against mpmath and torch, its conventions, and the zoo's kernels through verify."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from benchmarks.zoo import CORRECT, FAULTY, TUNED_ON
from benchmarks.zoo.parts import normal
from tests.helpers import bounded
from ulpcheck.oracles.attention import scaled_dot_product_attention
from ulpcheck.oracles.engine import tiling
from ulpcheck.oracles.engine.numbers import MP, MPMATH
from ulpcheck.props import operators
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.runs.jobs import jobs

NAME = "scaled_dot_product_attention"
INPUTS = ("query", "key", "value")


def heads(queries=5, keys=7, count=(2, 2), size=8, dtype=torch.float32):
    shapes = [(1, count[0], queries, size), (1, count[1], keys, size), (1, count[1], keys, size)]
    return {
        name: normal(*shape, dtype=dtype, seed=seed)
        for seed, (name, shape) in enumerate(zip(INPUTS, shapes, strict=True))
    }


def judged(kernel, inputs, **settings):
    leaves = {name: inputs[name].clone().requires_grad_() for name in INPUTS}
    output = kernel(**inputs | leaves)
    upstream = normal(*output.shape, dtype=output.dtype, seed=9)
    found = torch.autograd.grad(output, list(leaves.values()), upstream)
    outputs = {"output": output} | {f"grad_{name}": each for name, each in zip(INPUTS, found, strict=True)}
    return ulpcheck.judge(NAME, inputs | {"grad_output": upstream}, outputs, **settings)


def zoo(entries):
    return [name for name, entry in entries.items() if entry.operator == NAME]


def test_the_exact_value_is_the_definition_in_mpmath():
    q, k, v = (each[0, 0].double() for each in heads(3, 4, size=3).values())
    got = scaled_dot_product_attention(bounded(q), bounded(k), bounded(v), is_causal=True).evaluate(MPMATH)
    q, k, v = (MP.matrix(each.tolist()) for each in (q, k, v))
    scores = q * k.T / MP.sqrt(3)
    for row, column in np.ndindex(3, 3):
        weights = [MP.exp(scores[row, key]) for key in range(row + 1)]
        exact = sum(weight * v[key, column] for key, weight in enumerate(weights)) / sum(weights)
        assert abs(got.value[row, column] - exact) < 1e-40


WIDE = torch.float64
CASES = {
    "plain": heads(dtype=WIDE),
    "causal, more keys": heads(dtype=WIDE) | {"is_causal": True},
    "causal, more queries": heads(7, 3, dtype=WIDE) | {"is_causal": True},
    "boolean mask": heads(dtype=WIDE) | {"attn_mask": normal(5, 7) > 0},
    "masked rows": heads(dtype=WIDE) | {"attn_mask": normal(2, 5, 1) > 0},
    "additive mask": heads(dtype=WIDE) | {"attn_mask": normal(1, 1, 1, 7, dtype=WIDE), "scale": -0.3},
    "grouped": heads(count=(6, 2), dtype=WIDE) | {"enable_gqa": True},
    "one shared head": heads(count=(3, 1), dtype=WIDE),
    "no batch": {name: each[0, 0] for name, each in heads(dtype=WIDE).items()},
    "narrow values": heads(dtype=WIDE) | {"value": normal(1, 2, 7, 3, dtype=WIDE)},
}


@pytest.mark.parametrize("case", CASES)
def test_conventions_are_torchs(case):
    judgement = judged(F.scaled_dot_product_attention, CASES[case], contract="strict")
    assert judgement.verdict == "pass", str(judgement)
    assert judgement.resolution < 1e-12


def test_a_fully_masked_row_must_be_zero():
    inputs = heads(2, 3, (1, 1)) | {"attn_mask": torch.tensor([[True], [False]])}
    output = F.scaled_dot_product_attention(**inputs)
    assert ulpcheck.judge(NAME, inputs, {"output": output}).verdict == "pass"
    for wrong in (math.nan, 1e-30):
        output[0, 0, 1] = wrong
        assert ulpcheck.judge(NAME, inputs, {"output": output}).verdict == "fail"


def test_no_keys_give_zeros():
    inputs = heads(2, 0) | {"is_causal": True}
    assert ulpcheck.judge(NAME, inputs, {"output": torch.zeros(1, 2, 2, 8)}).verdict == "pass"
    assert ulpcheck.judge(NAME, inputs, {"output": torch.ones(1, 2, 2, 8)}).verdict == "fail"


def test_a_dominant_key_keeps_the_bound_narrow_though_its_score_is_rounded():
    inputs = heads(1, 4, (1, 1), dtype=torch.bfloat16)
    inputs["key"][0, 0, 2] = 40 * inputs["query"][0, 0, 0]
    judgement = ulpcheck.judge(NAME, inputs, {"output": inputs["value"][:, :, 2:3]})
    assert judgement.verdict == "pass"
    assert judgement.resolution < 0.01


@pytest.mark.parametrize(
    ("kernel", "admitted_by"),
    [
        ("attention_plain", {"strict", "flash", "standard"}),
        ("attention_flash", {"flash", "standard"}),
        ("attention_library_calls", {"standard"}),
    ],
)
def test_each_switch_admits_its_own_algorithm(kernel, admitted_by):
    flash = ulpcheck.Contract().replace(round_saved=False)
    inputs = heads(40, 6, dtype=torch.bfloat16) | {"scale": 1.3}
    for name, contract in {"strict": "strict", "flash": flash, "standard": "standard"}.items():
        verdict = judged(CORRECT[kernel].kernel, inputs, contract=contract).verdict
        assert verdict == ("pass" if name in admitted_by else "fail"), name


def test_tiles_and_mpmath_agree_with_the_whole(monkeypatch):
    inputs = heads(9, 12, (4, 2), 4) | {"is_causal": True, "enable_gqa": True}
    kernel = CORRECT["attention_flash"].kernel
    whole, exact = judged(kernel, inputs).ratio, judged(kernel, inputs, oracle="mpmath").ratio
    for name in ("AT_ONCE", "TILE", "LONGEST_ROW"):
        monkeypatch.setattr(tiling, name, 128)
    assert 0 < whole < 1
    assert [exact, judged(kernel, inputs).ratio] == pytest.approx([whole, whole], rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dropout_p": 0.1}, "dropout_p must be 0"),
        ({"key": normal(1, 2, 7, 4)}, "head size of query"),
        ({"value": normal(1, 2, 6, 8)}, "length of value"),
        ({"query": normal(1, 4, 5, 8)}, "enable_gqa=True"),
        ({"query": normal(1, 3, 5, 8), "enable_gqa": True}, "must divide"),
        ({"attn_mask": normal(7, 5)}, "does not broadcast"),
        ({"query": normal(8)}, "head size"),
    ],
)
def test_arguments_that_do_not_fit_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        ulpcheck.judge(NAME, heads() | changes, {"output": normal(1, 2, 5, 8)})


def recipes(kernel, **settings):
    (job,) = jobs(operators.find(NAME), kernel, backward=False, **settings)
    return [each.recipe for each in boundary_draws(job.space)]


def test_pins_hold_for_every_case():
    shape = {"query": (2, 14, None, 64), "key": (2, 2, range(16, 200), 64)}
    found = recipes(lambda q, k, v, attn_mask=None: q, shape=shape, fixed={"enable_gqa": True})
    assert len(found) > 40
    assert {each.tensors["query"].shape[:2] for each in found} == {(2, 14)}
    assert all(each.tensors["value"].shape == each.tensors["key"].shape for each in found)


def test_a_mask_is_never_drawn_with_the_causal_flag():
    drawn = {
        (each.options["is_causal"], "attn_mask" in each.tensors and each.tensors["attn_mask"].dtype)
        for each in recipes(CORRECT["attention_plain"].kernel)
    }
    assert drawn == {(True, False), (False, False), (False, "bool"), (False, "float32")}


def test_a_backend_that_refuses_a_case_skips_it():
    flash = next(each for each in operators.find(NAME).references if each.name == "flash")
    with flash.context(), pytest.raises(ulpcheck.Unsupported):
        flash.function(**{"dropout_p": 0.0, "is_causal": False, "enable_gqa": False} | CASES["narrow values"])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", zoo(CORRECT))
def test_correct_kernels_pass_across_tiles(name, dtype):
    inputs = heads(67, 130, (4, 2), dtype=getattr(torch, dtype)) | {"is_causal": True, "enable_gqa": True}
    assert judged(CORRECT[name].kernel, inputs).verdict == "pass"


def test_a_lerp_between_tiles_may_lose_a_value_far_below_the_others():
    tensors = [[1.0]], [[0.0], [30.0]], [[1.0], [1e-9]]
    inputs = {name: torch.tensor([[each]]) for name, each in zip(INPUTS, tensors, strict=True)}
    kernel = CORRECT["attention_ring"].kernel
    assert not judged(kernel, inputs).problems
    assert judged(kernel, inputs, contract=ulpcheck.Contract(online=False)).verdict == "fail"


def test_a_rescale_may_underflow_a_small_upstream_gradient_before_a_large_value_multiplies_it():
    key, value = (torch.linspace(*ends, 65).view(1, 1, 65, 1) for ends in [(1, 0), (1e15, 2e15)])
    key[..., -1, :] = 60
    inputs = {"query": torch.ones(1, 1, 1, 1), "key": key, "value": value}
    upstream, kernel = torch.full((1, 1, 1, 1), 1e-21), CORRECT["attention_online_by_autograd"].kernel
    (gradient,) = torch.autograd.grad(kernel(**inputs | {"key": key.requires_grad_()}), key, upstream)
    assert not ulpcheck.judge(NAME, inputs | {"grad_output": upstream}, {"grad_key": gradient}).problems


@pytest.mark.parametrize("name", zoo(TUNED_ON))
def test_faulty_kernels_fail_on_their_witness(name):
    inputs = {key: value for key, value in FAULTY[name].witness().items() if key != "grad_output"}
    assert judged(FAULTY[name].kernel, inputs).verdict == "fail"
    assert not judged(CORRECT["attention_flash"].kernel, inputs).problems


@pytest.mark.thorough
@pytest.mark.parametrize("name", zoo(CORRECT))
def test_correct_kernels_pass_the_search(name, examples):
    ulpcheck.verify(NAME, CORRECT[name].kernel, dtype=list(CORRECT[name].dtypes), examples=examples // 5)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, each) for name in zoo(TUNED_ON) for each in FAULTY[name].dtypes]
)
def test_the_boundary_cases_catch_every_faulty_kernel(name, dtype):
    with pytest.raises(ulpcheck.Failure):
        ulpcheck.verify(NAME, FAULTY[name].kernel, dtype=dtype, examples=0)
