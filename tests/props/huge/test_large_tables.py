"""Tables stand for huge tensors exactly: in their elements, their exact results and their bounds."""

import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ulpcheck.oracles.contracts import STANDARD, STRICT
from ulpcheck.oracles.engine.numbers import MPMATH
from ulpcheck.props import operators
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.layouts import place
from ulpcheck.props.huge import budget, sweeps
from ulpcheck.props.huge.case import LAYOUTS, HugeRecipe, build, plan_of
from ulpcheck.props.huge.periods import lines_for
from ulpcheck.props.process import machine

CPU = torch.device("cpu")
AFFINE, FLOAT32 = ("weight", "bias"), {"": "float32"}
RUNNING = ("running_mean", "running_var", *AFFINE)
RECIPES = [
    HugeRecipe("softmax", (150, 333), FLOAT32, upstream="own"),
    HugeRecipe("log_softmax", (1, 70_001), {"": "bfloat16"}, upstream="own"),
    HugeRecipe("nll_loss", (301, 140), FLOAT32, "permuted", {"ignore_index": -100}, ("weight",), "own"),
    HugeRecipe("cross_entropy", (140, 301), FLOAT32, options={"label_smoothing": 0.25}, upstream="own"),
    HugeRecipe("cross_entropy", (900, 9), {"": "float16"}, options={"reduction": "sum"}, upstream="own"),
    HugeRecipe("layer_norm", (700, 50), {"": "float16"}, optional=AFFINE, upstream="shared"),
    HugeRecipe("layer_norm", (3, 9001), FLOAT32, upstream="own"),
    HugeRecipe("batch_norm", (1, 2, 999, 5), FLOAT32, optional=RUNNING, upstream="own"),
    HugeRecipe("batch_norm", (131, 257), FLOAT32, optional=RUNNING, upstream="own"),
    HugeRecipe("adamw", (5003,), FLOAT32),
]


def built(recipe):
    return build(operators.find(recipe.operator), recipe)


def classes_along(line):
    found = np.arange(line.length) % line.period
    found[list(line.marks)] = range(line.period, line.classes)
    return found


def spread(table, lines):
    return table[np.ix_(*map(classes_along, lines))] if lines else table


@st.composite
def tensors(draw):
    shape = tuple(draw(st.lists(st.sampled_from([1, 3, 129, 200, 517]), min_size=1, max_size=2)))
    shape = draw(st.sampled_from([shape, (2, *shape), (draw(st.integers(129, 200_000)),)]))
    strides = place(draw(st.sampled_from(LAYOUTS)), shape).strides
    lines, dtype = lines_for(shape, strides), draw(st.sampled_from(["float32", "bfloat16", "float64"]))
    table = np.random.default_rng(0).normal(size=lines.table_shape(shape)).astype(dtypes.NUMPY[dtype])
    return table, lines, sweeps.written(table, lines, shape, strides, CPU)


@pytest.fixture(autouse=True, scope="module")
def _small_chunks():
    """So that small tensors take the paths of huge ones."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"CPU_CHUNK": 2**13, "NARROWEST": 2**9}.items():
            patch.setattr(sweeps, name, value)
        yield


@given(tensors())
def test_a_written_tensor_is_its_table_at_every_position(made):
    table, lines, tensor = made
    along = [lines[size] for size in tensor.shape]
    assert np.array_equal(dtypes.to_numpy(tensor), spread(table, along))
    assert all(np.array_equal(line.counts, np.bincount(classes_along(line))) for line in along)
    for found in (*sweeps.extremes(tensor, lines), dtypes.to_numpy(sweeps.firsts(tensor, lines))):
        assert np.array_equal(found, table)


@given(tensors(), st.data(), st.sampled_from([64.0, -64.0, np.nan, np.inf]))
def test_any_one_changed_element_is_seen_and_found(made, data, value):
    table, lines, tensor = made
    index = tuple(data.draw(st.integers(0, size - 1)) for size in tensor.shape)
    tensor[index] = value
    at = tuple(classes_along(lines[size])[i] for size, i in zip(tensor.shape, index, strict=True))
    ends = [float(each[at]) for each in sweeps.extremes(tensor, lines)]
    assert value in ends or (np.isnan(value) and np.isnan(ends).any())

    exact = table.astype(np.float64)
    offset = sum(i * stride for i, stride in zip(index, tensor.stride(), strict=True))
    found = sweeps.strays(tensor, lines, exact - 1, exact + 1, np.ones(table.shape, bool))
    assert list(found) == [[offset, offset, 1]]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: f"{recipe.operator}{recipe.shape}")
@pytest.mark.parametrize("contract", [STANDARD, STRICT], ids=lambda contract: contract.name)
def test_tables_give_the_values_and_bounds_of_the_whole_tensors(recipe, contract):
    case = built(recipe)
    tensors = {name: dtypes.to_numpy(case.written(name, CPU)) for name in case.tensors}
    whole = Case(operators.find(recipe.operator), tensors, case.arguments, case.output_dtype)
    wanted = whole.expected(contract)
    for name, formula in case.expected(contract).items():
        ball, right, lines = formula.evaluate(), wanted[name].evaluate(), case.lines.of_table(formula.shape)
        assert (np.abs(spread(ball.value, lines) - right.value) <= 1e-6 * right.error).all(), name
        # A rule that tells a row's first maximum from its copies gives them all the first one's bound.
        widening = spread(ball.errors, lines)[right.errors > 0] / right.errors[right.errors > 0]
        assert widening.min(initial=1) > 0.98, name
        assert np.median([*widening, 1]) < 1.02, name


def test_mpmath_counts_classes_too():
    case = built(HugeRecipe("layer_norm", (1, 2**32 + 5), FLOAT32))
    formula = case.expected(STRICT)["output"]
    x, counts = case.tensors["input"][0].astype(np.longdouble), case.lines[2**32 + 5].counts
    centred = x - np.average(x, weights=counts)
    right = centred / np.sqrt(np.average(centred**2, weights=counts) + 1e-5)
    np.testing.assert_allclose(formula.evaluate(MPMATH).value[0].astype(float), right, rtol=1e-11)


@pytest.mark.parametrize("operator", sorted(operators.with_huge_cases()))
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 2**31), ("float16", 2**32), ("bfloat16", 2**32)])
def test_the_real_shapes_pass_the_limit_and_no_wrap_maps_a_table_onto_itself(operator, dtype, limit):
    shapes = plan_of(operators.find(operator)).shapes(budget.elements_for(dtype))
    assert max(np.prod(shape) for shape in shapes) > limit
    for shape in shapes:
        strides = place("contiguous", shape).strides
        lines = lines_for(shape, strides)
        periods = [lines[n].period * stride for n, stride in zip(shape, strides, strict=True) if n in lines]
        assert all(2**bits % period for period in periods for bits in range(64))
        assert np.prod(lines.table_shape(shape)) < 2**17


def test_stored_tokens_rebuild_the_same_bits():
    digest = hashlib.sha256()
    for recipe in RECIPES:
        case = built(recipe)
        digest.update(b"".join(case.contents(name).tobytes() for name in case.tensors))
    assert digest.hexdigest()[:16] == "8e8a4c1ce6a42942"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 900, "a/memory.current": 500}),
        ("0::/not/mounted", {"memory.max": 900, "memory.current": 600, "memory.stat": "inactive_file 100"}),
        ("4:cpu,memory:/a", {"memory/a/memory.limit_in_bytes": 900, "memory/a/memory.usage_in_bytes": 500}),
    ],
)
def test_a_containers_limit_is_found(tmp_path, membership, files):
    for name, content in {"../../../proc/self/cgroup": membership, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    assert list(machine.container_room(tmp_path)) == [400]


def test_sizes_are_read_in_either_kind_of_unit():
    assert [budget.parse_size(each) for each in ("20GiB", "1.5 gb", "3M", 77)] == [
        20 * 2**30,
        1_500_000_000,
        3 * 2**20,
        77,
    ]
    for wrong in ("lots", "0", "-1GiB", "3 parsecs", 1e30):
        with pytest.raises(ValueError, match="such as 20GiB"):
            budget.parse_size(wrong)


def test_backward_shares_the_inputs_buffer_before_it_is_refused():
    recipe = HugeRecipe("layer_norm", (2**32 // 50, 50), {"": "bfloat16"}, optional=AFFINE, upstream="own")
    operator = operators.find("layer_norm")
    fits = [budget.fitted(operator, recipe, gib * 2**30, True, True) for gib in (26, 18, 16)]
    assert [fitting and fitting.upstream for fitting, _ in fits] == ["own", "shared", None]
    assert fits[2][1][0].message == "it needs 17.1 GiB, and may use 16.0 GiB"
    forward, (refusal,) = budget.fitted(operator, recipe, 18 * 2**30, True, False)
    assert (forward.upstream, refusal.direction) == ("none", "backward")
