"""Compiled code gives what numpy gives: operation by operation, and verdict by verdict."""

import itertools
import math

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ulpcheck
from ulpcheck.oracles.engine import tiling
from ulpcheck.oracles.engine.fusion import native
from ulpcheck.oracles.engine.fusion.lanes import _OPERATIONS, BRAIN, STARTS, B, F, I
from ulpcheck.oracles.engine.fusion.programs import Program, Programs
from ulpcheck.oracles.engine.fusion.recording import CALL, Noted, Recording, leaves
from ulpcheck.oracles.engine.numbers import MPMATH
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.oracles.parts.rewriting import values_of
from ulpcheck.props import operators
from ulpcheck.props.cases import dtypes
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.search.strategies import draws
from ulpcheck.props.verdicts.judge import judge
from ulpcheck.runs.jobs import jobs

SIZES = [0.0, 5e-324, 1e-310, 1e-20, 0.3, 0.5, 1.0, 1.5, 2.5, 40.0, 709.7, 710.0, 745.0, 1e308, math.inf]
NUMBERS = {
    F: np.array([*SIZES, *(-size for size in SIZES), math.nan]),
    I: np.arange(-5, 6) * 2**40 + 3,
    B: np.arange(9) % 2 == 0,
}


@pytest.fixture(autouse=True)
def _quietly():
    with np.errstate(all="ignore"):
        yield


def program(work, *inputs):
    recording = Recording()
    result = work(*map(recording.given, inputs))
    assert recording.spoilt_by == ""
    return Program(recording, result), result


def compiled(work, *inputs):
    """Without a call of numpy, which would agree with itself."""
    found, result = program(work, *inputs)
    assert all(each.op.name != CALL for each in leaves(result, Noted))
    return found.run(inputs)[0]


@pytest.mark.parametrize("dtype", _OPERATIONS, ids=str)
def test_every_operation_is_numpys(dtype):
    ufuncs, a = [getattr(np, name) for name in _OPERATIONS[dtype]], NUMBERS[dtype]

    def work(*operands):
        return [ufunc(*operands[-ufunc.nin :]) for ufunc in ufuncs]

    for ufunc, got, wanted in zip(ufuncs, compiled(work, a[:, None], a), work(a[:, None], a), strict=True):
        if ufunc in (np.exp, np.expm1):
            np.testing.assert_allclose(got, wanted, rtol=1e-15, atol=5e-324)
        else:
            np.testing.assert_array_equal(got, wanted, ufunc.__name__, strict=True)


def test_exp_is_as_accurate_as_the_screen_assumes():
    x = np.random.default_rng(0).uniform(-1, 1, 600) * np.repeat([1e-9, 0.4, 1, 700], 150)
    for name, got in zip(["exp", "expm1"], compiled(lambda x: [np.exp(x), np.expm1(x)], x), strict=True):
        exact = MPMATH.apply(name, MPMATH.lift(x))
        assert MPMATH.size((MPMATH.lift(got) - exact) / exact).max() < 6 * 2.0**-53


def test_conversions_are_numpys():
    def work(x, single, brain):
        wide = [each.astype(F) for each in (single, brain, x > 0, x.view(I))]
        return [*wide, x.astype(np.float32), np.where(x > 1, x, 7), np.where(x > 1, True, x < 0)]

    inputs = NUMBERS[F], NUMBERS[F].astype(np.float32), NUMBERS[F].astype(BRAIN)
    for got, wanted in zip(compiled(work, *inputs), work(*inputs), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 5)
@given(st.lists(st.sampled_from([1, 2, 7, 8, 9, 19]), max_size=3), st.data())
def test_reductions_are_numpys_in_any_layout(shape, data):
    rank, random = len(shape), np.random.default_rng(0)
    x = random.integers(-9, 9, [2 * size for size in shape]) * np.ones(())
    x = np.asarray(x)[
        tuple(data.draw(st.sampled_from([slice(n), slice(0, None, 2), slice(-1, n - 1, -1)])) for n in shape)
    ]
    x = np.asarray(x).transpose(data.draw(st.permutations(range(rank))))
    x[tuple(size // 2 for size in x.shape)] = data.draw(st.sampled_from([0, math.nan, math.inf]))
    y = np.asarray(random.integers(1, 9, [data.draw(st.sampled_from([1, size])) for size in x.shape]), F)
    axes = tuple(axis for axis in range(rank) if data.draw(st.booleans()))

    def work(x, y):
        return [getattr(np, name).reduce(x * y, axes, keepdims=True) for name in STARTS]

    for got, wanted in zip(compiled(work, x, y), work(x, y), strict=True):
        np.testing.assert_array_equal(got, wanted)


CONDITIONS = [
    lambda x: x.max(initial=0) < 2,
    lambda x: x.min() >= -1,
    lambda x: np.isfinite(x.sum()),
    lambda x: np.isfinite(x.max()),
    lambda x: np.isnan(x.max()),
    lambda x: (x > 1).any(),
    lambda x: x.all(),
]


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_program_refuses_a_tile_that_would_branch_another_way(condition):
    tiles = [np.array([1.0] * 9 + [each] * 2) for each in (1, 0, 2, -2, 1.7e308, math.inf, math.nan)]
    programs = {bool(condition(tile)): program(lambda x: bool(condition(x)), tile)[0] for tile in tiles[::-1]}
    assert len(programs) == 2
    for answer, tile in itertools.product(programs, tiles):
        assert programs[answer].run([tile]) in (None, (bool(condition(tile)),))
    assert programs[bool(condition(tiles[0]))].run(tiles[:1])


@pytest.mark.parametrize(
    "work", [lambda x: np.asarray(x) * 2, lambda x: x / float(x.sum()), lambda x: x[x > 2].sum() + x]
)
def test_work_that_cannot_be_replayed_is_still_right(work):
    programs = Programs()
    for tile in np.arange(12.0).reshape(3, 4):
        np.testing.assert_array_equal(programs.run("key", lambda each: work(*each), [tile], True), work(tile))


def each_tile_both_ways(patch, elements):
    """Cuts a case of that size into a few tiles. The first of each sweep is compiled."""

    def run(self, key, work, inputs, record):
        plain = work(inputs)
        if vars(self).setdefault("first", key) is not key:
            return plain
        if not (found := program(lambda *noted: work(noted), *inputs)[0].run(inputs)):
            return plain
        fused.append(key)
        return found[0]

    fused = []
    for name in ("AT_ONCE", "TILE", "LONGEST_ROW"):
        patch.setattr(tiling, name, max(elements // 2, 1))
    patch.setattr(Programs, "run", run)
    return fused


QUICK = ["softmax", "rms_norm", "linear"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(each, marks=[] if each in QUICK else pytest.mark.thorough)
        for each in operators.built_in()
    ],
)
def test_verdicts_are_the_same_compiled(name, examples):
    planned, compiled_tiles = (
        [each for each in jobs(operators.find(name), None) if "64" not in each.dtype],
        [],
    )

    @hypothesis.settings(max_examples=max(examples // 50, 4), phases=[hypothesis.Phase.generate])
    @given(st.sampled_from(planned).flatmap(lambda job: st.tuples(st.just(job), draws(job.space))), st.data())
    def check(drawn, data):
        job, draw = drawn
        case, contract = draw.build(job.space.operator), job.conditions.contract
        formulas = case.expected(contract)
        elements = max(each.node.largest for each in formulas.values())
        hypothesis.assume(16 <= elements <= 50_000 and len(formulas) < 12)
        outcome = Outcome()
        for output, exact in zip(formulas, values_of(list(formulas.values())), strict=True):
            dtype = case.dtype_of(output)
            exact.flat[:1] *= 1 + data.draw(st.sampled_from([0, 0, 4, 4000])) * FLOATS[dtype].unit
            outcome.outputs[output] = exact.astype(dtypes.NUMPY[dtype])
        with pytest.MonkeyPatch.context() as patch:
            compiled_tiles.append(each_tile_both_ways(patch, elements))
            fused = judge(case, outcome, contract, confirm=False)
            patch.setattr(Programs, "run", lambda self, key, work, inputs, record: work(inputs))
            plain = judge(case, outcome, contract, confirm=False)
        assert (fused.verdict, fused.problems) == (plain.verdict, plain.problems)
        for got, wanted in zip(fused.scores.values(), plain.scores.values(), strict=True):
            assert (got.failing, got.unbounded) == (wanted.failing, wanted.unbounded)
            assert got.ratio == pytest.approx(wanted.ratio, 1e-4, 1e-6)
            assert min(got.by_bounds, 1) == pytest.approx(min(wanted.by_bounds, 1), 1e-4)

    check()
    assert any(compiled_tiles)


def test_a_large_tensor_is_compiled_and_a_small_one_is_not(monkeypatch):
    texts, compile = [], native.compiled
    monkeypatch.setattr(native, "compiled", lambda text, **how: texts.append(text) or compile(text, **how))
    for rows, is_compiled in [(600, False), (1920, True)]:
        x = torch.randn(rows, 1003, generator=torch.Generator().manual_seed(0))
        y = x.softmax(-1)
        y[-1, -1] *= 1.001
        score = ulpcheck.judge("softmax", {"input": x}, {"output": y}).scores["output"]
        assert (score.failing, score.worst.position, bool(texts)) == (1, (rows - 1, 1002), is_compiled)
