"""Any region of a formula, and any tiling of it, gives what the whole gives."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st

import ulpcheck
from tests.helpers import bounded
from ulpcheck.oracles.bounded import dot
from ulpcheck.oracles.engine import threads, tiling
from ulpcheck.oracles.engine.numbers import DOUBLE, EXTENDED, MPMATH
from ulpcheck.oracles.engine.regions import cut
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.functions import concatenate
from ulpcheck.oracles.gradients import gradients
from ulpcheck.oracles.softmax import softmax

SHAPES = [
    shape
    for rank in (1, 2, 3, 4)
    for shape in itertools.product([1, 2, 3, 4, 6, 12, 24], repeat=rank)
    if math.prod(shape) == 24
]


@st.composite
def formulas(draw, most_steps=5):
    """A few random steps, as a formula and as the numpy array that it stands for."""
    array = np.random.default_rng(0).normal(size=draw(st.sampled_from(SHAPES))).astype(np.float32)
    x, array = bounded(array), array.astype(float)
    for step in draw(
        st.lists(
            st.sampled_from(["reshape", "permute", "take", "join", "sum", "max", "dot", "softmax"]),
            max_size=most_steps,
        )
    ):
        axis = draw(st.integers(0, x.ndim - 1))
        if step == "reshape":
            shape = draw(
                st.sampled_from(SHAPES if array.size == 24 else [(-1,), x.shape[::-1], (1, -1, x.shape[0])])
            )
            x, array = x.reshape(shape), array.reshape(shape)
        elif step == "permute":
            order = draw(st.permutations(range(x.ndim)))
            x, array = x.permute(*order), array.transpose(order)
        elif step == "take":
            index = np.array(draw(st.lists(st.integers(0, x.shape[axis] - 1), min_size=1, max_size=5)))
            x, array = x.take(index, axis), array.take(index, axis)
        elif step == "join":
            x, array = concatenate([x, x * x], axis), np.concatenate([array, array * array], axis)
        elif step == "dot":
            x, array = x + dot(x, x, axis, start=1.0), array + (array * array).sum(axis, keepdims=True) + 1
        elif step == "softmax":
            y = np.exp(array - array.max(axis, keepdims=True))
            y /= y.sum(axis, keepdims=True)
            (x,), array = (
                gradients([(softmax(x, axis), x)], [x]),
                y * (array - (y * array).sum(axis, keepdims=True)),
            )
        else:
            x, array = x - getattr(x, step)(axis), array - getattr(array, step)(axis, keepdims=True)
    return x, array


@given(formulas(), st.data())
def test_a_region_equals_that_part_of_the_whole(drawn, data):
    x, array = drawn
    region = tuple(
        tuple(sorted(data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2)))) for size in x.shape
    )
    (part,) = Evaluation(MPMATH, [x.node]).balls([(x.node, region)])
    np.testing.assert_allclose(part.value.astype(float), cut(array, region), rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(part.errors, cut(x.evaluate(MPMATH).errors, region), rtol=1e-6)


@given(formulas(most_steps=3))
def test_tiles_cover_the_whole_once(drawn):
    x, array = drawn
    values, errors = np.full((2, *x.shape), np.nan)
    with pytest.MonkeyPatch.context() as patch:
        for name, elements in {"AT_ONCE": 4, "TILE": 4, "LONGEST_ROW": 6, "KEPT": 1000}.items():
            patch.setattr(tiling, name, elements)
        for _, region, ball in Evaluation(DOUBLE, [x.node]).pieces():
            assert np.isnan(cut(values, region)).all()
            cut(values, region)[...], cut(errors, region)[...] = ball.value, ball.error
    np.testing.assert_allclose(values, array, rtol=1e-9, atol=1e-9)
    assert (errors >= 0.5 * x.evaluate().errors).all()


def test_one_element_costs_its_row_and_not_the_tensor():
    y = softmax(bounded(np.ones((1000, 8), np.float32)))
    run = Evaluation(MPMATH, [y.node])
    assert run.balls([(y.node, ((500, 501), (3, 4)))])[0].value == 0.125
    assert run.operations < 100


@pytest.mark.parametrize(("shape", "dim"), [((1024, 1024), 1), ((1024, 1024), 0), ((2**20,), 0)])
def test_judging_needs_less_memory_than_the_tensor(shape, dim, monkeypatch):
    for name, elements in {"TILE": 2**13, "LONGEST_ROW": 2**13, "THREADS": 2}.items():
        monkeypatch.setattr(tiling, name, elements)
    x, y = np.zeros(shape, np.float32), np.full(shape, 1 / shape[dim], np.float32)
    ulpcheck.judge("softmax", {"input": x[:1]}, {"output": y[:1]})
    tracemalloc.start()
    judgement = ulpcheck.judge("softmax", {"input": x, "dim": dim}, {"output": y}, contract="strict")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert judgement.verdict == "pass"
    assert peak < x.nbytes


@pytest.mark.parametrize(
    ("function", "exact"), [("exp", [np.inf, 0]), ("expm1", [np.inf, -1]), ("tanh", [1, -1])]
)
def test_an_argument_beyond_every_format_does_not_abort_the_process(function, exact):
    huge = MPMATH.apply("exp", MPMATH.lift(np.float64([1e12, 1e12]))) * [1, -1]
    assert MPMATH.lower(MPMATH.apply(function, huge)).tolist() == exact
    assert MPMATH.lower(MPMATH.apply("power", MPMATH.lift(np.float64([2, 2])), huge)).tolist() == [np.inf, 0]


@pytest.mark.parametrize("numbers", [DOUBLE, EXTENDED], ids=lambda each: each.name)
def test_the_screens_erf_is_within_a_few_roundings(numbers):
    x = np.concatenate([np.linspace(-8, 8, 601), np.geomspace(1e-300, 1, 200), np.arange(1, 99) / 512])
    exact = MPMATH.apply("erf", MPMATH.lift(x))
    errors = numbers.apply("erf", numbers.lift(x)) - [numbers.number(each) for each in exact]
    assert (numbers.size(errors) <= 6 * numbers.unit * MPMATH.size(exact)).all()


def test_the_users_mpmath_precision_is_left_alone():
    import mpmath

    with mpmath.workprec(10):
        third = (bounded(np.float32([1])) / 3).evaluate(MPMATH).value[0]
        assert mpmath.mp.prec == 10
    assert abs(3 * third - 1) < 1e-45


def test_a_thin_tensor_is_read_along_its_long_axis_with_the_same_result():
    array = np.random.default_rng(0).normal(size=(600, 2, 1)).astype(np.float32)
    thin, wide = softmax(bounded(array), 1).evaluate(), softmax(bounded(array.T.copy()), 1).evaluate()
    assert thin.value.strides[0] == thin.value.itemsize
    np.testing.assert_allclose([thin.value.T, thin.error.T], [wide.value, wide.error], rtol=1e-14)


def test_blas_gets_its_threads_back_when_the_last_user_leaves(monkeypatch):
    def counts():
        found = threadpoolctl.threadpool_info()
        return {each["num_threads"] for each in found if each["filepath"] in paths}

    if not (paths := [each.filepath for each in threads._blas().lib_controllers]):
        pytest.skip("this numpy's BLAS has no threads of its own")
    monkeypatch.setattr(threads, "_CORES", threads.THREADS)
    with threads._blas().limit(limits=2):
        with threads.share_of_blas():
            softmax(bounded(np.ones(3, np.float32)), 0).evaluate()
            assert counts() == {1}
        assert counts() == {2}
