"""Value families, layouts, and the plans that choose between them."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ulpcheck
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props import operators
from ulpcheck.props.cases.case import Recipe, TensorRecipe, build, check_arguments
from ulpcheck.props.cases.layouts import LAYOUTS, VARIANTS, place
from ulpcheck.props.cases.plan import redraw
from ulpcheck.props.cases.sizes import BUDGET
from ulpcheck.props.cases.values import FAMILIES, edges, portable_exp, portable_log
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.strategies import random_draws
from ulpcheck.runs.jobs import jobs


def space(name="softmax", kernel=None, **settings):
    return jobs(operators.find(name), kernel, **settings)[0].space


def draws(space, examples=30, seed=0):
    return [*boundary_draws(space, is_brief=True), *random_draws(space, examples, seed)]


def filled(family, level, dtype="float32", shape=(6, 40)):
    recipe = Recipe("softmax", {"input": TensorRecipe(shape, dtype, (1,), family, level)}, {}, dtype)
    return build(operators.find("softmax"), recipe).tensors["input"].astype(float)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "masked_rows"])
def test_a_family_is_finite_but_for_masks_and_leaves_every_row_something(name, dtype):
    for level in FAMILIES[name].levels:
        for width in (1, 2, 40):
            values = filled(name, level, dtype, (6, width))
            assert (np.isfinite(values) | (FAMILIES[name].masks & (values == -np.inf))).all()
            assert np.isfinite(values).any(1).all()


@pytest.mark.parametrize("dtype", FORMATS)
def test_families_reach_the_ends_of_each_format(dtype):
    format, tiny = FORMATS[dtype], np.abs(filled("subnormal", 2, dtype))
    assert ((tiny > 0) & (tiny < format.smallest_normal)).any()
    assert np.abs(filled("near_overflow", 1, dtype)).max() > format.largest / 2
    large = filled("large_mean", 13, dtype)
    assert (np.ptp(large, 1) > 0).all()
    assert (large.std(1) < np.abs(large.mean(1)) / 50).all()


def test_needles_visit_the_tail_and_the_block_edges():
    assert edges(4099)[:4] == [4098, 0, 4096, 4095]
    assert filled("needle", 48, shape=(4, 4099)).argmax(1).tolist() == [4098, 0, 4096, 4095]


def test_the_portable_functions_are_accurate():
    x = np.linspace(-60, 60, 1001)
    np.testing.assert_allclose(portable_exp(x), np.exp(x), rtol=1e-13)
    np.testing.assert_allclose(portable_log(np.exp(x)), x, atol=1e-13)


@given(
    st.sampled_from(list(LAYOUTS)),
    st.lists(st.integers(0, 4), max_size=5).map(tuple),
    st.integers(0, VARIANTS - 1),
)
def test_a_layout_fits_its_buffer_and_overlaps_only_when_broadcast(layout, shape, variant):
    placement = place(layout, shape, variant)
    tensor = torch.arange(placement.span(shape)).as_strided(shape, *placement)
    assert layout == "broadcast" or len(tensor.unique()) == math.prod(shape)
    assert placement.is_dense_in(shape, "contiguous") == tensor.is_contiguous()


@pytest.mark.parametrize("shape", [None, (1, 9)])
def test_the_boundary_reaches_every_family_at_every_level(shape):
    reached = set()
    for draw in boundary_draws(space(shape=shape)):
        tensor = draw.recipe.tensors["input"]
        members = FAMILIES[tensor.family].members
        for row in range(min(tensor.rows, 99)):
            reached.add(
                members[(tensor.level + row) % len(members)] if members else (tensor.family, tensor.level)
            )
    plain = {name: each for name, each in FAMILIES.items() if not each.members and name != "masked_rows"}
    assert reached >= {(name, level) for name, each in plain.items() for level in each.levels}


def test_the_boundary_reaches_the_extreme_sizes():
    inputs = [each.recipe.tensors["input"] for each in boundary_draws(space())]
    assert {0, 1, 31, 32, 33, 1024, 4097, 131073} <= {each.width for each in inputs}
    assert max(each.rows for each in inputs) > 65536


def test_the_gradient_gets_true_softmaxes_and_signed_and_subnormal_ones():
    operator = operators.find("softmax_backward")
    recipes = [each.recipe for each in boundary_draws(space("softmax_backward", shape=(3, 9)))]
    outputs = [build(operator, each).tensors["output"] for each in recipes]
    assert any(y.min() > 0 and np.allclose(y.sum(1), 1) for y in outputs)
    assert any(y.min() < -1 for y in outputs)
    assert any(((y != 0) & (abs(y) < 1e-39)).any() for y in outputs)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", operators.built_in())
def test_drawn_cases_are_valid_within_budget_and_rebuilt_from_their_choices(name):
    operator = operators.find(name)
    own = {} if operator.references else {"kernel": lambda input, **_: None, "vary": operator.optional}
    brief = space(name, **own)
    for found in draws(brief, examples=10)[::3]:
        assert max(math.prod(each.shape) for each in found.recipe.tensors.values()) <= 8 * BUDGET
        assert (
            redraw(brief, {key: choice.value for key, choice in found.choices.items()}).recipe == found.recipe
        )
        case = build(brief.operator, found.recipe)
        check_arguments(case)
        assert all(each.node.largest <= 8 * BUDGET for each in case.expected(STANDARD).values())


def test_pins_hold_in_every_case_and_leave_the_rest_free():
    shapes = [
        each.recipe.tensors["input"].shape for each in draws(space(shape=(None, range(8, 65, 8), 1000)))
    ]
    assert all(middle in range(8, 65, 8) and last == 1000 for _, middle, last in shapes)
    assert len({shape[0] for shape in shapes}) > 2 < len({shape[1] for shape in shapes})


def test_settings_that_leave_no_case_are_misuse():
    with pytest.raises(ValueError, match="dim=3 does not fit rank 2"):
        ulpcheck.verify("softmax", shape=(2, 2), fixed={"dim": 3})


def test_a_threshold_shrinks_to_its_first_failing_size():
    def kernel(x):
        y = x.softmax(-1)
        return y * 1.01 if x.shape[-1] > 300 else y

    with pytest.raises(ulpcheck.Failure) as caught:
        ulpcheck.verify("softmax", kernel, backward=False, examples=0)
    (tensor,) = caught.value.report.failures[0].judgement.case.recipe.tensors.values()
    assert (tensor.shape, tensor.family, tensor.layout) == ((301,), "normal", "contiguous")


def test_a_stride_fault_shrinks_to_a_few_elements_and_is_named():
    def kernel(x):
        return x.as_strided(x.shape, torch.empty(x.shape).stride()).softmax(-1)

    with pytest.raises(ulpcheck.Failure, match="passes when: input is contiguous") as caught:
        ulpcheck.verify("softmax", kernel, backward=False, examples=0, layouts=["contiguous", "permuted"])
    assert caught.value.report.failures[0].judgement.case.tensors["input"].shape == (2, 2)


def test_drawn_cases_are_not_near_copies_of_one_another():
    (job,) = jobs(operators.find("layer_norm"))
    firsts = [each.recipe.tensors["input"] for each in random_draws(job.space, 200, 0)]
    assert len({(each.shape, each.family) for each in firsts}) > 150
