"""Each elementwise rule, against real arithmetic in each format."""

import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ulpcheck
from tests.helpers import bounded, in_format, ratios
from ulpcheck.oracles import functions
from ulpcheck.oracles.bounded import apply, where
from ulpcheck.oracles.contracts import STANDARD, STRICT
from ulpcheck.oracles.engine.numbers import MPMATH
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.oracles.rules import elementwise
from ulpcheck.oracles.rules.allowances import wider
from ulpcheck.props.cases import dtypes

# Real arithmetic in a half format rounds every intermediate to it.
NATIVE = STRICT.replace(intermediates="storage", accumulator="storage")

# The formula, and the same on torch tensors.
PRIMITIVES = {
    **{name: (getattr(operator, name),) * 2 for name in ("add", "sub", "mul", "truediv")},
    **{
        name: (
            lambda a, b, name=name: getattr(functions, name)(a),
            lambda a, b, name=name: getattr(torch, name)(a),
        )
        for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos")
    },
    "arctan2": (functions.arctan2, torch.atan2),
    "power": (lambda a, b: apply(elementwise.power, abs(a), b), lambda a, b: a.abs() ** b),
    "floor": (lambda a, b: functions.floor(a), lambda a, b: a.floor()),
    "maximum": (functions.maximum, torch.maximum),
    "where": (lambda a, b: where(a > b, a, -b), lambda a, b: torch.where(a > b, a, -b)),
}


def numbers(name):
    format = FORMATS[name]
    special = st.sampled_from(
        [0.0, 1.0, format.largest, format.smallest, format.smallest_normal, np.inf, np.nan]
    )
    anywhere = st.builds(
        np.ldexp,
        st.floats(1, 2, exclude_max=True),
        st.integers(-format.max_exponent - 8, format.max_exponent),
    )
    return st.builds(operator.mul, st.sampled_from([1.0, -1.0]), special | anywhere | st.floats(0, 100))


def real(primitive, a, b):
    return PRIMITIVES[primitive][1](dtypes.to_torch(a), dtypes.to_torch(b))


def sample(name, seed, count=400):
    random, format = np.random.default_rng(seed), FORMATS[name]
    exponents = np.where(
        random.random(count) < 0.7,
        random.uniform(-4, 6, count),
        random.uniform(-1.05, 1, count) * format.max_exponent,
    )
    return in_format(random.choice([-1, 1, 1], count) * np.exp2(exponents), name)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_one_operation_is_within_its_bound(primitive, name):
    @given(st.lists(st.tuples(numbers(name), numbers(name)), min_size=3, max_size=3))
    def check(pairs):
        a, b = (in_format(each, name) for each in zip(*pairs, strict=True))
        if primitive == "log1p" and torch.__version__ < "2.7":  # there torch.tensor([3e38]).log1p() is inf
            a = np.where(a.astype(float) > (1e307 if name == "float64" else 1e38), np.ones_like(a), a)
        formula = PRIMITIVES[primitive][0](bounded(a, NATIVE), bounded(b, NATIVE))
        assert ratios(real(primitive, a, b), formula, MPMATH).max() <= 1

    check()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("primitive", PRIMITIVES)
@pytest.mark.parametrize("ulps", [0, 5, 100])
def test_an_operand_off_by_its_whole_error_is_within_the_bound_and_nears_it(primitive, name, ulps):
    exact = [sample(name, seed) for seed in (0, 1)]
    off = [
        in_format(
            x.astype(float)
            * (1 + np.sign(sample(name, 2 + i).astype(float)) * 2 * ulps * FORMATS[name].unit),
            name,
        )
        for i, x in enumerate(exact)
    ]
    errors = [np.abs(x.astype(float) - y.astype(float)) for x, y in zip(exact, off, strict=True)]
    operands = [
        bounded(x, NATIVE).admitting(wider, error, by="the test")
        for x, error in zip(exact, errors, strict=True)
    ]
    found = ratios(real(primitive, *off), PRIMITIVES[primitive][0](*operands), MPMATH)
    if primitive == "sqrt":  # the rule takes an argument as clamped at zero
        found = found[off[0] >= 0]
    assert found.max() <= 1 + 2.0**-40
    is_exact, is_rough = primitive in ("maximum", "where", "floor"), primitive in ("arctan2", "power")
    assert found.max() >= {0: 0 if is_exact else 0.05, 5: 0.3, 100: 0.3 if is_rough else 0.85}[ulps]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_the_screen_agrees_with_mpmath_to_within_its_doubt(primitive, name):
    special = in_format([0, np.inf, -np.inf, np.nan, 1, -1], name)
    a = np.concatenate([sample(name, 0), np.repeat(special, 6)])
    b = np.concatenate([sample(name, 1), np.tile(special, 6)])
    formula = PRIMITIVES[primitive][0](bounded(a), bounded(b))
    screen, exact = formula.evaluate(), formula.evaluate(MPMATH)
    np.testing.assert_allclose(screen.errors, exact.errors, rtol=1e-9, atol=1e-320)

    known = np.isfinite(exact.errors) & np.isfinite(exact.size)
    high = screen.value[known].astype(float)
    difference = MPMATH.size(MPMATH.lift(high) + MPMATH.lift(screen.value[known] - high) - exact.value[known])
    assert (difference <= screen.numbers.doubt(formula.arithmetic) * exact.errors[known] + 5e-324).all()
    required = np.isfinite(exact.errors) & ~known
    np.testing.assert_equal(screen.value[required].astype(float), exact.value[required].astype(float))


def test_overflow_in_the_contracts_arithmetic_makes_the_bound_infinite():
    x = bounded(np.float32([1e19, 1e20]))
    assert np.isinf((x * x / x).evaluate().error).tolist() == [False, True]


def test_the_lowest_number_is_as_good_a_mask_as_infinity():
    x = bounded(np.float32([np.finfo(np.float32).min, -np.inf]))
    assert functions.exp(x - 3).evaluate().error.max() < 1e-37


@pytest.mark.parametrize(
    ("exact", "got", "passes"),
    [
        (np.nan, np.nan, True),
        (np.nan, 0, False),
        (1, np.nan, False),
        (np.inf, np.inf, True),
        (np.inf, -np.inf, False),
        (np.inf, 65504, False),
        (65519, 65504, True),
        (65519, np.inf, False),
        (65520, np.inf, True),
        (70000, 65504, False),
        (70000, -np.inf, False),
        (3e-8, 6e-8, True),
        (4e-6, 0, False),
    ],
)
def test_the_last_rounding_to_float16(exact, got, passes):
    assert (ratios(np.float16([got]), bounded(np.float32([exact]), STANDARD))[0] <= 1) == passes


def test_at_a_tie_a_nan_gradient_may_be_passed_over_and_elsewhere_it_may_not():
    x, upstream = np.float32([0, 1, 2]), np.float32([np.nan, np.nan, 1])

    def failing(*gradient):
        outputs = {"output": x, "grad_input": np.float32(gradient)}
        return (
            ulpcheck.judge("relu", {"input": x, "grad_output": upstream}, outputs)
            .scores["grad_input"]
            .failing
        )

    assert [failing(0, np.nan, 1), failing(np.nan, np.nan, 1), failing(0, 0, 1)] == [0, 0, 1]
