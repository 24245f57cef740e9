"""The quantisers: what they admit, how they read a kernel's results, and what they refuse."""

import ctypes
import runpy

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings

import ulpcheck
from benchmarks.zoo.quantised import parts
from benchmarks.zoo.quantised import quantisers as zoo
from tests.compatibility.helpers import cli
from tests.helpers import verify
from ulpcheck.oracles.formats import E8M0, ELEMENTS
from ulpcheck.props.operators.quantised import decoding

E4M3 = torch.float8_e4m3fn
ZOO = "benchmarks.zoo.quantised.quantisers"


def verdict(operator, x, codes, scales, contract="standard", **options):
    outputs = {"codes": torch.as_tensor(codes), "scales": torch.as_tensor(scales)}
    inputs = {"input": torch.as_tensor(x), **options}
    return "fail" if ulpcheck.judge(operator, inputs, outputs, contract=contract).problems else "pass"


@pytest.mark.parametrize("name", [*ELEMENTS, "e8m0"])
def test_every_byte_is_read_as_ml_dtypes_reads_it(name):
    dtype = getattr(ml_dtypes, ELEMENTS.get(name, E8M0).name)
    count, table = 2 ** ml_dtypes.finfo(dtype).bits, decoding._table(name).double().numpy()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(table[:count], np.arange(count, dtype="u1").view(dtype).astype(float))
    assert np.isnan(table[count:]).all()


@pytest.mark.parametrize(
    ("operator", "scale", "options", "admitted"),
    [
        ("quantize", 3.0, {}, [16, 18]),
        ("quantize_mx", 4.0, {}, [16]),
        ("quantize_mx", 4.0, {"stochastic": True}, [16, 18]),
    ],
)
def test_a_tie_admits_both_neighbours_only_after_a_rounding(operator, scale, options, admitted):
    x = [[448 * scale, 17 * scale]]
    codes = [14.0, 15.0, 16.0, 17.0, 18.0, 20.0]
    assert [c for c in codes if verdict(operator, x, [[448, c]], [[scale]], **options) == "pass"] == admitted


@pytest.mark.parametrize("scale", [0.0, 1e-12, 1.0])
def test_a_row_of_zeros_may_have_any_finite_scale(scale):
    assert verdict("quantize", [[0.0, 0.0]], [[0.0, 0.0]], [[scale]]) == "pass"


@pytest.mark.parametrize(
    ("code", "scale"), [(torch.nan, 0.0), (0.0, torch.inf), (0.0, torch.nan), (1.0, 1.0)]
)
def test_a_row_of_zeros_must_come_back_as_zeros(code, scale):
    assert verdict("quantize", [[0.0, 0.0]], [[0.0, code]], [[scale]]) == "fail"


def test_codes_must_suit_the_scale_that_was_chosen():
    x, floor = [[2.0**-20, 2.0**-21]], [[2.0**-14 / 448]]
    assert verdict("quantize", x, [[7.0, 3.5]], floor) == "pass"
    assert verdict("quantize", x, [[448.0, 224.0]], [[2.0**-20 / 448]]) == "pass"
    assert verdict("quantize", x, [[448.0, 224.0]], floor) == "fail"
    assert verdict("quantize", x, [[7.0, 3.5]], floor, amax_eps=1e-12) == "fail"


@pytest.mark.parametrize(
    ("special", "code", "scale", "found"),
    [
        (torch.nan, 0.0, torch.nan, "pass"),
        (torch.nan, 6.0, 1.0, "fail"),
        (torch.inf, 6.0, 2.0**125, "pass"),
        (torch.inf, 0.0, torch.nan, "pass"),
        (torch.inf, 0.0, 2.0**125, "fail"),
        (-torch.inf, 6.0, 2.0**125, "fail"),
    ],
)
def test_a_nan_must_survive_and_an_infinity_may_saturate(special, code, scale, found):
    assert verdict("quantize_mx", [[special, 0]], [[code, 0]], [[scale]], format="e2m1") == found


def test_no_block_scale_is_asked_for_under_an_infinite_tensor_scale():
    inputs = {"input": torch.tensor([[1.0, torch.inf]]), "block": 1, "two_level": True}
    outputs = {
        "codes": torch.zeros(1, 2),
        "scales": torch.ones(1, 2),
        "tensor_scale": torch.tensor(torch.inf),
    }
    assert not ulpcheck.judge("quantize_nvfp4", inputs, outputs).problems


def test_only_a_kernel_that_may_flush_can_misuse_the_least_scale():
    x, least = [[2.0**-120, 2.0**-121]], [[2.0**-127]]
    for contract, found in [("standard", "pass"), ("strict", "fail")]:
        assert verdict("quantize_mx", x, [[128.0, 64.0]], least, contract) == "pass"
        assert verdict("quantize_mx", x, [[64.0, 32.0]], least, contract) == found


def test_stochastic_rounding_must_be_unbiased():
    x = torch.randn(32, 512)

    def judged(kernel):
        codes, scales = kernel(x)
        return ulpcheck.judge("quantize", {"input": x, "stochastic": True}, {"codes": codes, "scale": scales})

    assert judged(zoo.fp8_stochastic).verdict == "pass"
    assert "towards the nearer code" in str(judged(zoo.fp8_by_row))
    assert "away from zero" in str(judged(zoo.fp8_truncates))


def as_own_dtypes(codes, scales):
    return [scales.view(torch.float8_e8m0fnu), None, codes.view(torch.float4_e2m1fn_x2)]


@pytest.mark.parametrize(
    "returned",
    [
        lambda codes, scales: (scales.flatten(), codes),
        lambda codes, scales: {"scale": parts.powers(scales), "codes": parts.unpacked(codes)},
        lambda codes, scales: (torch.stack([codes & 15, codes >> 4], -1).flatten(-2).char(), scales),
        pytest.param(as_own_dtypes, marks=pytest.mark.skipif(torch.__version__ < "2.8", reason="no fp4")),
    ],
    ids=["flat scales first", "floats by name", "a code to a byte", "torch's dtypes"],
)
def test_results_may_come_in_any_usual_form(returned):
    results = returned(*zoo.mxfp4(x := torch.randn(3, 64)))
    found = decoding.quantised(results, {"input": (3, 64)}, {"format": "e2m1", "block": 32} | MX)
    assert ulpcheck.judge("quantize_mx", {"input": x, "format": "fp4_e2m1"}, found).verdict == "pass"


MX = {"mode": "floor", "inverse": False}


def test_results_that_cannot_be_told_apart_are_not_guessed_at():
    alike = torch.zeros(32, 16, dtype=torch.uint8)
    options = {"format": "e2m1", "block": 32, "swizzled": True} | MX
    with pytest.raises(ulpcheck.Unsupported, match="return a dict"):
        decoding.quantised((alike, alike), {"input": (32, 32)}, options)


X = torch.ones(4, 64)
CODES, SCALES = X.to(E4M3), torch.ones(4, 1)


@pytest.mark.parametrize(
    ("operator", "inputs", "outputs", "message"),
    [
        ("quantize", {}, {"scales": SCALES.expand(4, 2)}, r"scales has shape \(4, 2\).*\(4, 1\)"),
        ("quantize", {}, {"scales": SCALES.byte()}, "scales is uint8, but it must be float32"),
        ("quantize", {}, {"codes": X.to(torch.float8_e5m2)}, "set format to 'e5m2'"),
        ("quantize", {}, {"data": CODES}, "name them codes, scales"),
        ("quantize", {"scale": torch.ones(3)}, {}, r"needs \(4, 1\)"),
        ("quantize", {"scale": SCALES.half()}, {}, "scale is float16; it must be float32"),
        ("quantize", {"block": 0}, {}, "block must be"),
        ("quantize", {"input": X[0], "block": (2, 2)}, {}, "too few axes"),
        ("quantize", {"input": X[:0]}, {}, "needs an axis, and an element"),
        ("quantize", {"format": "e2m1"}, {}, "format must be one of 'e4m3'"),
        ("quantize_mx", {"mode": "round"}, {}, "mode must be one of 'floor'"),
        ("quantize_mx", {"swizzled": True}, {"scales": SCALES}, "take 512 bytes, not 4"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(operator, inputs, outputs, message):
    with pytest.raises(ValueError, match=message):
        ulpcheck.judge(operator, {"input": X} | inputs, outputs or {"codes": CODES})


def test_the_format_is_not_taken_for_the_dtype():
    with pytest.raises(ValueError, match=r"pass fixed=\{'format': 'float8_e5m2'\}"):
        ulpcheck.verify("quantize", zoo.fp8_by_row, dtype=torch.float8_e5m2)


def failure(operator, kernel, **keywords):
    with pytest.raises(ulpcheck.Failure) as raised:
        ulpcheck.verify(operator, kernel, examples=0, **keywords)
    return raised.value


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("operator", "kernel", "hint"),
    [
        ("quantize", zoo.fp8_with_a_scale_of_one_for_zeros, "format is 'e4m3fnuz'"),
        ("quantize_mx", zoo.mxfp4, "format is 'e2m1'"),
        ("quantize_nvfp4", zoo.nvfp4_two_levels, "two_level is True"),
        pytest.param("quantize", zoo.fp8_loses_a_nan, "the input has no NaN", marks=pytest.mark.thorough),
    ],
)
def test_a_failure_names_the_convention_that_the_kernel_has(operator, kernel, hint):
    assert f"passes when: {hint}" in str(failure(operator, kernel))


def test_a_drawn_case_lets_a_kernel_have_its_conventions_built_in():
    @settings(max_examples=3)
    @given(ulpcheck.cases("quantize_mx", fixed={"format": "e2m1"}, shape=(2, 32)))
    def holds(case):
        assert list(case.arguments) == ["input", "format"]
        case.check(zoo.mxfp4)

    holds()


def test_truncation_is_not_taken_for_stochastic_rounding():
    assert "stochastic" not in str(failure("quantize", zoo.fp8_truncates))


def test_a_failure_replays_and_becomes_a_script(tmp_path):
    found = failure("quantize_mx", zoo.mxfp4_swaps_nibbles, fixed={"format": "e2m1"})
    assert "codes is wrong" in cli("judge", found.path, status=1)
    for case in (found.token, found.path):
        for kernel, status in [("mxfp4_swaps_nibbles", 1), ("mxfp4", 0)]:
            cli("replay", case, "--kernel", f"{ZOO}:{kernel}", status=status)
            cli("repro", case, "--kernel", f"{ZOO}:{kernel}", "-o", tmp_path / "bug.py")
            assert "from ulpcheck" not in (tmp_path / "bug.py").read_text()
            with pytest.raises(SystemExit, match=str(status)):
                runpy.run_path(str(tmp_path / "bug.py"))


@pytest.mark.parametrize("dtype", [E4M3, torch.uint8])
def test_a_write_past_the_codes_is_seen(dtype):
    def kernel(x):
        codes, scales = zoo.fp8_by_row(x)
        own = torch.empty(x.shape, dtype=dtype).copy_(codes.view(dtype))
        ctypes.memset(own.data_ptr() + own.numel(), 0, hasattr(own.untyped_storage(), "is_between_bands"))
        return own, scales

    assert "wrote outside" in str(failure("quantize", kernel))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("floor", [1e-5, 1e-12])
def test_a_floor_that_amax_eps_admits_is_measured(floor):
    def kernel(x):
        scale = x.abs().amax(-1, keepdim=True).clamp(min=floor) / 448
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    report = verify("quantize", kernel, examples=0)
    floors = [each for each in report.warnings if "raises a block's largest magnitude" in each]
    assert ["up to 1e-05" in each for each in floors] == ([True] if floor > 1e-12 else [])


@pytest.mark.parametrize(
    ("operator", "kernel", "shape"),
    [
        ("quantize", zoo.fp8_by_row, (2048, 1024)),
        pytest.param("quantize", zoo.fp8_by_row, (4096, 4096), marks=pytest.mark.thorough),
        pytest.param("quantize_mx", lambda x: zoo.mxfp8(x)[::-1], (4096, 4096), marks=pytest.mark.thorough),
        pytest.param("quantize_nvfp4", zoo.nvfp4_one_level, (4096, 4096), marks=pytest.mark.thorough),
    ],
)
def test_one_wrong_code_shows_in_a_weight_of_real_size(operator, kernel, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    codes, scales = kernel(x)
    codes.view(torch.uint8)[-1, -1] ^= 2
    scores = ulpcheck.judge(operator, {"input": x}, {"codes": codes, "scales": scales}).scores
    assert (scores["codes"].failing, scores["scales"].failing) == (1, 0)
    assert scores["codes"].worst.position[0] == shape[0] - 1
