"""torch gives what numpy gives: function by function, and verdict by verdict."""

import math
import pickle

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.gpu.device import DEVICE, MARKS
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.oracles.engine import tiling
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.oracles.parts.rewriting import values_of
from ulpcheck.props import operators, references
from ulpcheck.props.cases import device_arrays, dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.device_arrays import DeviceArray
from ulpcheck.props.cases.numpy_in_torch import ELEMENTWISE
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.search.strategies import draws
from ulpcheck.props.verdicts.judge import judge
from ulpcheck.props.verdicts.on_device import DeviceScreen
from ulpcheck.runs.jobs import jobs

SIZES = [0.0, 5e-324, 1e-310, 1e-20, 0.3, 0.5, 1.0, 1.5, 2.5, 40.0, 700.0, 745.0, 1e300, math.inf]
NUMBERS = np.array([*SIZES, *(-size for size in SIZES), math.nan])
INTEGERS = np.array([1, 2, 3, 7, 20])
ROWS = np.random.default_rng(0).integers(-3, 4, (4, 5, 6)).astype(float)
ROWS[1, 2, 3], ROWS[2, 0, 0] = math.nan, -math.inf


@pytest.fixture(autouse=True)
def _quietly():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(params=["cpu", pytest.param(DEVICE, marks=MARKS, id="gpu")])
def device(request):
    return request.param


def on_device(array, device="cpu"):
    return DeviceArray(device_arrays.copied(array, device))


def assert_alike(device, work, *arrays):
    """With no help from numpy, which would agree with itself."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_arrays, "_on_host", lambda value: pytest.fail("it was left to numpy"))
        got = work(*(on_device(each, device) for each in arrays))
    wanted = work(*arrays)
    for own, other in zip(got, wanted, strict=True) if type(wanted) is tuple else [(got, wanted)]:
        assert (own.dtype, own.shape) == (other.dtype, other.shape)
        np.testing.assert_allclose(*(np.asarray(x, float) for x in (own, other)), rtol=1e-15, atol=5e-324)


@pytest.mark.parametrize("ufunc", [each for each in ELEMENTWISE if each is not np.matmul], ids=str)
def test_every_elementwise_function_is_numpys(ufunc, device):
    numbers = INTEGERS if ufunc.__name__.startswith(("bitwise", "invert", "right", "floor_")) else NUMBERS
    if ufunc is np.ldexp:
        assert_alike(device, ufunc, np.array([[1.0], [0.75], [2.0**-100]]), np.array([-1060, -3, 0, 5, 1100]))
    elif ufunc is np.remainder:
        assert_alike(device, lambda x: x % 1, numbers)
    else:
        assert_alike(device, ufunc, *(numbers[:, None], numbers)[-ufunc.nin :])


OTHERS = [
    lambda x: x.sum((0, 2), keepdims=True),
    lambda x: x.sum(),
    lambda x: (x > 0).sum(1),
    lambda x: np.sum(x, 1, where=x > 0),
    lambda x: np.count_nonzero(x, (1,)),
    lambda x: x.max(1, initial=2),
    lambda x: x[0].max(),
    lambda x: x.min(initial=np.inf, where=x > 0),
    lambda x: x.any(),
    lambda x: x.all(-1),
    lambda x: (x > 5).any(),
    lambda x: x.sum((1,), keepdims=True, initial=np.float64(0)),
    lambda x: np.add.reduceat(x, np.array([0, 1, 4]), 2),
    lambda x: np.where(x > 0, x, 0),
    lambda x: np.where(x > 0, 0.1, np.inf),
    lambda x: np.where(x > 0, 1, x < 0),
    lambda x: np.where(True, x, ROWS[0]),
    lambda x: (x > 0) * 0.1,
    lambda x: (x > 0) + (x < 0),
    lambda x: x.astype(np.int64) / 3,
    lambda x: x.astype(np.float32) * 0.1,
    lambda x: x**2,
    lambda x: 2**x,
    lambda x: np.maximum(x.astype(np.float32), 1e-300, dtype=np.float64),
    lambda x: (x.view(np.int64) & 0x7FF << 52).view(float),
    lambda x: np.clip(x, -1, ROWS[0] + 1),
    lambda x: np.nan_to_num(x),
    lambda x: np.nan_to_num(x, nan=np.inf, posinf=0),
    lambda x: np.mean(x[0]),
    lambda x: np.median(x[0] / 7 + ROWS[3]),
    lambda x: np.median(x),
    lambda x: np.median(x[0, 0, :5]),
    lambda x: np.vdot(x[0], x[3]),
    lambda x: x[0] @ ROWS[3].T,
    lambda x: np.cumsum(x, 1),
    lambda x: np.cumsum(x > 0, 2),
    lambda x: np.maximum.accumulate(x),
    lambda x: np.sort(x),
    lambda x: x.argmax(),
    lambda x: x[0].argmax(),
    lambda x: np.moveaxis(x, (0, 1), range(-2, 0)),
    lambda x: x.transpose([2, 0, 1]).reshape(6, -1),
    lambda x: x.swapaxes(1, 2).flat[INTEGERS],
    lambda x: x.take(INTEGERS[:3], 1),
    lambda x: x[x > 1],
    lambda x: x[np.ix_([0, 2], [1, 3])],
    lambda x: x[1, 2, 0],
    lambda x: np.concatenate([x, ROWS], 1),
    lambda x: np.broadcast_to(x[:1], (3, 5, 6)) + np.broadcast_to(0.5, (5, 6)),
    lambda x: x + ROWS[::-1],
    lambda x: np.full_like(x, 3),
    lambda x: np.nonzero(x > 2),
    lambda x: np.argwhere(x > 2),
    lambda x: np.flatnonzero(x > 2),
    lambda x: np.bincount((x[0, 0] + 3).astype(int), x[3, 0], 9),
    lambda x: np.searchsorted(INTEGERS * 1.0, x[0]),
    lambda x: np.take_along_axis(x, (x[:1, :, :1] > 0).astype(int), 2),
]


@pytest.mark.parametrize("work", OTHERS, ids=range(len(OTHERS)))
def test_every_other_function_is_numpys(work, device):
    assert_alike(device, work, ROWS)


@pytest.mark.parametrize("dtype", FLOATS)
def test_stored_numbers_are_read_as_numpy_reads_them(dtype, device):
    if "float8" in dtype and torch.__version__ < "2.7":
        pytest.skip("this torch cannot index fp8, so numpy does")
    stored = NUMBERS.astype(dtypes.NUMPY[dtype])
    assert_alike(
        device, lambda x: (x.astype(float), x[INTEGERS], np.isfinite(x), x < 1, np.abs(x[:8]).max()), stored
    )


def test_what_torch_cannot_do_is_left_to_numpy():
    x = on_device(ROWS)
    for work in (np.unique, lambda x: x[::-1], lambda x: x + np.longdouble(1), lambda x: x.sum(()), np.ravel):
        np.testing.assert_array_equal(work(x), work(ROWS), strict=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(x)), ROWS, strict=True)
    with pytest.raises(ValueError, match="read-only"):  # the change would be lost
        x.fill(0)


def test_a_device_that_is_out_of_memory_leaves_the_work_to_numpy(monkeypatch):
    def is_full(*args):
        raise torch.OutOfMemoryError

    x = on_device(ROWS)
    monkeypatch.setattr(device_arrays, "_on_device", is_full)
    lifted = DeviceScreen(torch.device("cpu")).lift(ROWS)
    np.testing.assert_array_equal(x + lifted, 2 * ROWS, strict=True)


@pytest.mark.parametrize("absent", ["cuda:99", "unknown:0"])
def test_a_large_case_from_a_device_that_is_absent_is_judged_in_numpy(absent):
    x = np.linspace(-1, 1, 2 * tiling.AT_ONCE, dtype=np.float32)
    case = Case(operators.find("relu"), {"input": x}, {}, "float32")
    assert judge(case, Outcome({"output": np.maximum(x, 0)}, device=absent), STANDARD).verdict == "pass"


def gated(x, gate):
    return (gate.sigmoid().log().cumsum(0).exp() * x).cumsum(0)


def block(x, weight):
    hidden = torch.nn.functional.gelu(x @ weight)
    return (hidden - hidden.amax(-1, keepdim=True)).softmax(-1)[:, 1:]


def planned(name):
    if name in ("gated", "block"):
        generator = torch.Generator().manual_seed(0)
        example = tuple(torch.randn(8, 8, generator=generator) for _ in range(2))
        return jobs(references.find(globals()[name]), None, example=example, dtype=["float32", "bfloat16"])
    kernel = (lambda input, **options: input) if name.startswith("quantize") else None  # torch has none
    return [each for each in jobs(operators.find(name), kernel) if "64" not in each.dtype]


QUICK = ["softmax", "layer_norm", "linear", "gated"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(each, marks=[] if each in QUICK else pytest.mark.thorough)
        for each in [*operators.built_in(), "gated", "block"]
    ],
)
def test_verdicts_are_the_same_in_torch(name, examples, device):
    ran = []

    @hypothesis.settings(max_examples=max(examples // 50, 5), phases=[hypothesis.Phase.generate])
    @given(
        st.sampled_from(planned(name)).flatmap(lambda job: st.tuples(st.just(job), draws(job.space))),
        st.data(),
    )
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
            for size in ("AT_ONCE", "TILE", "LONGEST_ROW"):  # the same few tiles on both sides
                patch.setattr(tiling, size, elements // 2)
            patch.setattr(DeviceScreen, "scale", 1)
            plain = judge(case, outcome, contract, confirm=False)
            patch.setattr(device_arrays, "can_judge", lambda device: ran.append(name) or True)
            if data.draw(st.booleans(), label="the tensors lie there too"):
                case.tensors.update({n: on_device(x, device) for n, x in case.tensors.items() if x.size > 1})
                outcome.outputs.update(
                    {n: on_device(x, device) for n, x in outcome.outputs.items() if x.size > 1}
                )
            outcome.device = device
            found = judge(case, outcome, contract, confirm=False)
        assert (found.verdict, found.problems) == (plain.verdict, plain.problems)
        for got, wanted in zip(found.scores.values(), plain.scores.values(), strict=True):
            assert (got.failing, got.unbounded, got.aside) == (wanted.failing, wanted.unbounded, wanted.aside)
            assert got.ratio == pytest.approx(wanted.ratio, 1e-4, 1e-6)
            assert min(got.by_bounds, 1) == pytest.approx(min(wanted.by_bounds, 1), 1e-4)

    check()
    assert ran
