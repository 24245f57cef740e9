import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ulpcheck import Contract
from ulpcheck.oracles.contracts import CONTRACTS, STANDARD
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props.cases import dtypes


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_rounding_of_every_number_and_midpoint(name):
    format = FORMATS[name]
    with np.errstate(invalid="ignore"):
        numbers = np.arange(2**15, dtype=np.int16).view(dtypes.NUMPY[name]).astype(np.float64)
    numbers = numbers[np.isfinite(numbers)]
    low, high = numbers[:-1], numbers[1:]
    middle = (low + high) / 2

    assert (format.round(numbers) == numbers).all()
    assert (format.spacing(low) == high - low).all()
    assert (format.round(np.nextafter(middle, 0)) == low).all()
    assert (format.round(-np.nextafter(middle, np.inf)) == -high).all()
    assert (format.round(middle) == np.where(np.arange(len(low)) % 2, high, low)).all()
    assert (format.rounding_error(high) == (high - low) / 2).all()
    assert (numbers[1], numbers[-1]) == (format.smallest, format.largest)
    assert format.round([np.nextafter(format.overflow, 0), format.overflow]).tolist() == [
        format.largest,
        np.inf,
    ]


@given(st.floats())
def test_rounding_agrees_with_the_hardware(value):
    with np.errstate(all="ignore"):
        np.testing.assert_equal(FORMATS["float32"].round(value), np.float64(np.float32(value)))
    np.testing.assert_equal(FORMATS["float64"].round(value), value)


def test_a_derived_contract_says_what_changed():
    derived = Contract.named("strict").replace(exp_ulps=8)
    assert (derived.name, derived.exp_ulps, derived.sum_depth) == ("strict(exp_ulps=8)", 8, "tree")
    assert Contract() == STANDARD
    assert list(CONTRACTS) == ["strict", "standard", "eager", "loose", "ada", "hopper", "blackwell"]


@pytest.mark.parametrize(
    "change",
    [
        {"accumulator": "int8"},
        {"sum_depth": 0},
        {"exp_ulps": -1},
        {"exp_ulps": float("nan")},
        {"online": "yes"},
    ],
)
def test_a_contract_refuses_nonsense(change):
    with pytest.raises(ValueError, match=f"{next(iter(change))} must be"):
        STANDARD.replace(**change)


def test_an_unknown_field_lists_the_fields():
    with pytest.raises(TypeError, match=r"no 'rtol'.*accumulator"):
        STANDARD.replace(rtol=1e-3)
