"""scaled_mm: its exact value, its bound on a tensor core, and what it refuses."""

import runpy

import pytest
import torch

import ulpcheck
from benchmarks.zoo.quantised import parts
from benchmarks.zoo.quantised import products as zoo
from tests.compatibility.helpers import cli
from tests.helpers import verify
from ulpcheck.props import operators
from ulpcheck.props.operators.quantised.products import torchs
from ulpcheck.props.search.boundary import boundary_draws, essential_scenarios
from ulpcheck.runs.jobs import jobs

E4M3 = torch.float8_e4m3fn
ONE = torch.tensor(1.0)
HOPPER = ulpcheck.Contract.named("hopper")
needs_e8m0 = pytest.mark.skipif(not hasattr(torch, "float8_e8m0fnu"), reason="this torch has no e8m0")


def operands(terms, rows=8, columns=16):
    a, b = torch.randn(rows, terms).to(E4M3), torch.randn(terms, columns).to(E4M3)
    return {"a": a, "b": b, "scale_a": ONE, "scale_b": ONE}


def verdict(inputs, output, contract="standard"):
    return ulpcheck.judge("scaled_mm", inputs, {"output": output}, contract=contract).verdict


def test_the_shapes_and_dtypes_of_given_scales_say_which_terms_share_one():
    inputs = operands(256, columns=256) | {"scale_a": torch.rand(8, 2), "scale_b": torch.rand(2, 2)}
    right = zoo.product_by_tiles_on_hopper(**inputs)
    assert verdict(inputs, right, "hopper") == "pass"
    assert verdict(inputs | {"scale_b": inputs["scale_b"].T}, right, "hopper") == "fail"

    a, b = torch.randint(256, (2, 32, 32), dtype=torch.uint8)
    scale_a, scale_b = torch.randint(120, 130, (2, 32, 2), dtype=torch.uint8)
    inputs = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b.T}
    assert verdict(inputs, zoo.product_mxfp4(**inputs)) == "pass"
    assert verdict(inputs, zoo.product_swaps_nibbles(**inputs)) == "fail"


@pytest.mark.thorough
def test_each_contract_admits_its_own_tensor_core_and_no_worse_one():
    inputs = operands(4096, 2, 2)
    inputs |= {name: inputs[name].float().abs().to(E4M3) for name in "ab"}  # so that every cut goes one way
    cores = [{"bits": 25, "promote": None}, {}, {"promote": None}]
    outputs = [parts.tensor_core(inputs["a"], inputs["b"], **each) for each in cores]
    on_a_gpu = ulpcheck.Contract().replace(truncating_sums=True)
    for contract, admitted in [
        ("blackwell", 1),
        ("hopper", 2),
        (on_a_gpu, 2),
        (HOPPER.replace(promote_every="never"), 3),
    ]:
        assert [verdict(inputs, each, contract) == "pass" for each in outputs] == [
            n < admitted for n in range(3)
        ]
    assert verdict(inputs, outputs[1]) == "fail"
    assert verdict(inputs | {"use_fast_accum": True}, outputs[2], "hopper") == "pass"


def test_a_subnormal_code_is_aligned_as_a_normal_one():
    a, b = torch.tensor([[2.0**-16, 1.75]]), torch.tensor([[2.0**15], [1.75 * 2.0**-14]])
    inputs = {"a": a.to(torch.float8_e5m2), "b": b.to(torch.float8_e5m2), "scale_a": ONE, "scale_b": ONE}
    cut = parts.tensor_core(inputs["a"], inputs["b"])
    assert (cut.item(), verdict(inputs, cut, "hopper"), verdict(inputs, cut)) == (0.5, "pass", "fail")


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("kernel", "contract", "hint"),
    [
        (zoo.product_is_never_promoted, "hopper", "passes when: it is never promoted"),
        (zoo.product_is_promoted_every_512, "hopper", "passes when: it is promoted every 512 terms"),
        (zoo.product_on_hopper, "standard", 'keep 13 bits (if that is meant, pass contract="hopper")'),
        (zoo.product_is_promoted_to_bfloat16, "standard", None),
    ],
)
def test_a_failure_says_how_often_the_sum_is_promoted(kernel, contract, hint):
    with pytest.raises(ulpcheck.Failure) as raised:
        verify("scaled_mm", kernel, contract=contract, shape={"a": (1, 1024), "b": (1024, 4)}, examples=0)
    assert hint in str(raised.value) if hint else "it is promoted" not in str(raised.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale_a": torch.ones(3, 1)}, r"scale_a has shape \(3, 1\).*\(8, 1\) for row"),
        ({"scale_b": torch.ones(16, 1)}, r"\(1, 16\) for row"),
        ({"scale_a": ONE.half()}, "scale_a is float16; it must be float32"),
        ({"scaling": "mxfp8"}, "must be float8_e8m0fnu for mxfp8"),
        ({"scaling": "nvfp4"}, "a is float8_e4m3fn, but nvfp4 needs uint8"),
        ({"scaling": "1x64"}, "scaling must be one of"),
        ({"a": torch.ones(8, 32)}, "a is float32; it must be float8_e4m3fn"),
        ({"b": torch.ones(16, 32).to(E4M3)}, r"must be \(M, K\) and \(K, N\)"),
        ({"bias": torch.ones(8)}, r"it must be \(16,\)"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(changes, message):
    with pytest.raises(ValueError, match=message):
        verdict(operands(32) | changes, torch.ones(8, 16))


def test_a_dtype_that_this_torch_lacks_is_refused(monkeypatch):
    monkeypatch.delattr(torch, "float8_e8m0fnu", raising=False)
    with pytest.raises(ValueError, match=r"has no float8_e8m0fnu; upgrade it, or pass dtype=.*uint8"):
        ulpcheck.cases("scaled_mm", fixed={"scaling": "mxfp8"})
    with pytest.raises(ValueError, match="has no float8_e8m0fnu; upgrade it"):
        ulpcheck.cases(
            "scaled_mm",
            dtype=dict.fromkeys(["scale_a", "scale_b"], "float8_e8m0fnu"),
            fixed={"scaling": "mxfp8"},
        )


@pytest.mark.parametrize("field", [{"promote_every": 0}, {"promote_every": "often"}, {"fp8_sum_bits": 0.5}])
def test_a_contract_refuses_a_tensor_core_that_cannot_be(field):
    with pytest.raises(ValueError, match="must be"):
        HOPPER.replace(**field)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("scales", ["uint8", pytest.param("float8_e8m0fnu", marks=needs_e8m0)])
def test_packed_operands_replay_and_go_into_a_script(scales, tmp_path):
    dtype = dict.fromkeys(["scale_a", "scale_b"], scales)
    with pytest.raises(ulpcheck.Failure) as raised:
        ulpcheck.verify("scaled_mm", zoo.product_swaps_nibbles, dtype=dtype, fixed={"scaling": "mxfp4"})
    for case in (raised.value.token, raised.value.path):
        for name, status in [("product_swaps_nibbles", 1), ("product_mxfp4", 0)]:
            cli("replay", case, "--kernel", f"{zoo.__name__}:{name}", status=status)
            cli("repro", case, "--kernel", f"{zoo.__name__}:{name}", "-o", tmp_path / "bug.py")
            with pytest.raises(SystemExit, match=str(status)):
                runpy.run_path(str(tmp_path / "bug.py"))


def test_a_large_shape_gets_its_stalling_sum_too():
    (job,) = jobs(operators.find("scaled_mm"), shape={"a": (1, 256), "b": (256, 1)})
    forms = [each.recipe.tensors["a"].form for each in boundary_draws(job.space)]
    assert "stalling" in forms[: len(essential_scenarios(job.space))]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch has no scaled product on the CPU")
def test_torchs_product_is_judged_in_a_reference_and_under_watch():
    inputs = operands(64)
    right = torchs(**inputs)
    assert ulpcheck.judge(torchs, inputs, {"output": right}).verdict == "pass"
    assert ulpcheck.judge(torchs, inputs, {"output": right * 1.01}).verdict == "fail"
    short = {"output": parts.tensor_core(inputs["a"], inputs["b"])}
    assert ulpcheck.judge(torchs, inputs, short, contract="hopper").verdict == "pass"
    with ulpcheck.watch() as report:
        torchs(**inputs)
    assert (report.verdict, report.runs[0].unjudged) == ("pass", []), str(report)
