"""fp8 as a dtype, and a cast to it as part of what a reference means."""

import runpy

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import randn

import ulpcheck
from tests.compatibility.helpers import cli
from tests.helpers import verify
from tests.props.references.conftest import fails, passes
from ulpcheck.oracles.formats import FLOAT8, IN_BLOCKS

E4M3 = torch.float8_e4m3fn
SATURATES = bool(torch.tensor(1e3).to(E4M3).float() == 448)  # from torch 2.12


def codes(format):
    dtype = getattr(ml_dtypes, format.name)
    with np.errstate(invalid="ignore"):
        values = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype(np.float64)
    return np.unique(values[np.isfinite(values)])


@pytest.mark.parametrize("format", FLOAT8 + IN_BLOCKS, ids=lambda each: each.name)
def test_every_code_and_every_tie_agrees_with_ml_dtypes(format):
    values, dtype = codes(format), getattr(ml_dtypes, format.name)
    assert (format.largest, format.smallest) == (values.max(), values[values > 0].min())
    assert (format.round(values) == values).all()
    ties = (values[1:] + values[:-1]) / 2
    if format.name == "float8_e8m0fnu" and np.float32(3).astype(dtype) == 2:
        pytest.skip("ml_dtypes 0.5.0 rounds a tie to the even exponent, where later ones round up")
    near = np.concatenate([ties * (1 - 2.0**-10), ties, ties * (1 + 2.0**-10)])
    near = near[np.abs(near) > 2.0**-126]  # ml_dtypes goes by way of float32
    assert (format.round(near) == near.astype(dtype).astype(np.float64)).all()


@pytest.mark.parametrize("format", FLOAT8, ids=lambda each: each.name)
def test_each_overflows_as_torchs_cast_does(format):
    if format.beyond == 448 and not SATURATES:
        pytest.skip("this torch does not saturate")
    values = np.array([format.overflow * 0.999, format.overflow * 1.001, 1e30, -1e30, np.inf, np.nan])
    cast = torch.from_numpy(values).float().to(getattr(torch, format.name)).double().numpy()
    np.testing.assert_array_equal(format.round(values), cast)


def quantised(x, to=E4M3, least=1e-12):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=least) / 448
    return (x / scale).clamp(-448, 448).to(to).to(E4M3), scale


def by_a_reciprocal(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x * scale.reciprocal()).clamp(-448, 448).to(E4M3), scale


def truncating(x):
    scale = quantised(x)[1]
    return ((x / scale).view(torch.int32) & -(2**20)).view(torch.float32).to(E4M3), scale


def test_a_quantiser_passes_however_it_divides():
    passes(quantised, by_a_reciprocal, randn(4, 32), backward=False)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "kernel",
    [truncating, lambda x: quantised(x, torch.float8_e5m2), lambda x: quantised(x, least=0)],
    ids=["truncation", "e5m2 for e4m3", "a row of zeros"],
)
def test_a_faulty_quantiser_fails_and_replays(kernel):
    failure = fails(quantised, kernel, randn(4, 32), backward=False)
    assert "output.0" in str(failure)
    for case in (failure.token, failure.path):
        assert ulpcheck.replay(case, kernel).verdict == "fail"
        assert not ulpcheck.replay(case, by_a_reciprocal).problems


@pytest.mark.parametrize(("x", "admitted"), [(63.0, [20, 22]), (63.1, [22])])
def test_only_a_tie_admits_two_codes_and_none_admits_a_third(x, admitted):
    def is_admitted(code):
        outputs = {"output": torch.tensor([code]).to(E4M3)}
        return not ulpcheck.judge(lambda x: (x / 3).to(E4M3), {"x": torch.tensor([x])}, outputs).problems

    assert list(filter(is_admitted, [18.0, 20.0, 22.0, 24.0])) == admitted


def test_a_kernel_may_not_skip_the_cast():
    def faked(x):
        return x.clamp(-448, 448).to(E4M3).float()

    passes(faked, faked, randn(4, 32), backward=False)
    fails(faked, lambda x: x.clamp(-448, 448), randn(4, 32), backward=False)


def test_an_fp8_operand_admits_no_other_rounding_to_fp8():
    def product(a, b):
        return (a.float() @ b.float().T).bfloat16()

    example = randn(4, 32).to(E4M3), randn(5, 32).to(E4M3)
    passes(product, product, *example, backward=False)
    fails(product, lambda a, b: product(a, b).to(E4M3).bfloat16(), *example, backward=False)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("format", FLOAT8, ids=lambda each: each.name)
def test_a_built_in_operator_takes_and_gives_fp8(format):
    if format.beyond == 448 and not SATURATES:
        pytest.skip("this torch does not saturate")

    def linear(x, weight, factor=1.0):
        return (x.float() @ weight.float().T * factor).to(x.dtype)

    settings = {"dtype": format.name, "backward": False, "examples": 5}
    verify("linear", linear, **settings)
    with pytest.raises(ulpcheck.Failure, match="output is wrong"):
        verify("linear", lambda x, weight: linear(x, weight, 1.1), **settings)


def test_casts_are_judged_under_watch():
    with ulpcheck.watch() as report:
        codes, scale = quantised(randn(8, 64))
        codes.float() * scale
    assert (report.verdict, report.runs[0].unjudged) == ("pass", []), str(report)


def doubled(x):
    return (x.float().relu() * 2).to(x.dtype)


def test_a_script_holds_fp8_tensors(tmp_path):
    with pytest.raises(ulpcheck.Failure) as raised:
        verify("relu", doubled, dtype=E4M3, backward=False, examples=0)
    assert "dtype=torch.float8_e4m3fn" in str(raised.value)
    for case in (raised.value.token, raised.value.path):
        cli("repro", case, "--kernel", f"{__name__}:doubled", "-o", tmp_path / "bug.py")
        with pytest.raises(SystemExit, match="1"):
            runpy.run_path(str(tmp_path / "bug.py"))
