"""Operators of a user's own: describing, drawing, judging, naming and replaying them."""

import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import ulpcheck
from benchmarks.zoo.parts import normal, with_gradient
from ulpcheck import formula
from ulpcheck.props import operators
from ulpcheck.props.cases.case import build, check_arguments
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.records import tokens
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.runs.jobs import jobs

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def _definitions_end_with_the_test(monkeypatch):
    monkeypatch.setattr(operators, "_defined", {})


@pytest.fixture
def affine():
    @formula.operator(x="... width", weight="width", bias="width", gain=[2.0, -0.5])
    def affine(x, weight, bias=None, gain=1.0):
        y = x * weight * gain
        return y if bias is None else y + bias

    return affine


def forgets_gain(x, weight, gain):
    return x * weight


def cases(operator, kernel=None, **settings):
    """The boundary cases, each checked as a given one would be."""
    (job,) = jobs(operator, kernel or operator.function, **settings)
    found = [build(operator, each.recipe) for each in boundary_draws(job.space)]
    for case in found:
        check_arguments(case)
    assert len(found) > 20
    return found


def shapes(found, name):
    return {each.tensors[name].shape for each in found if name in each.tensors}


def test_axes_options_and_optional_tensors_all_vary(affine):
    found = cases(affine)
    assert {len(shape) for shape in shapes(found, "x")} == {1, 2, 3, 4}
    assert max(shapes(found, "weight"))[0] > 1024
    assert max(np.prod(shape[:-1]) for shape in shapes(found, "x")) > 1024
    assert {each.options["gain"] for each in found} == {1.0, 2.0, -0.5}
    assert {"bias" in each.tensors for each in found} == {True, False}


def test_the_kernels_signature_and_the_pins_narrow_the_search(affine):
    found = cases(affine, lambda x, weight: x, shape={"weight": (48,), "x": (None, 3, None)})
    assert {shape[1:] for shape in shapes(found, "x")} == {(3, 48)}
    assert {(each.options["gain"], "bias" in each.tensors) for each in found} == {(1.0, False)}


def test_each_axis_of_a_product_is_long_in_turn_within_the_budget():
    @formula.operator(x="tokens hidden", weight="classes hidden")
    def logits(x, weight):
        return x @ weight.T

    found = cases(logits)
    assert min(np.max(list(shapes(found, "weight")), axis=0)) > 1024
    assert max(each.tensors["grad_output"].size for each in found) <= 2**19


def test_listed_sizes_products_and_numbers():
    @formula.operator(formula.axis("heads", [2, 6]), x="rows heads*half 2*half 3")
    def same(x):
        return x * x

    found = shapes(cases(same), "x")
    assert {(2 * a // b, b % 2, c) for _, a, b, c in found} == {(2, 0, 3), (6, 0, 3)}
    assert len({shape[2] for shape in found}) > 5


def test_indices_masks_and_positive_tensors_hold_valid_values():
    @formula.operator(
        table="classes width",
        ids=formula.indices("tokens", below="classes", ignored="padding"),
        keep=formula.mask("tokens width", broadcast=True),
        scale=formula.tensor("width", positive=True, gradient=False),
    )
    def lookup(table, ids, keep, scale, padding=-7):
        rows = table[ids.clamp(min=0)] * scale.log()
        return torch.where(keep & (ids != padding)[:, None], rows, 0)

    found = cases(lookup)
    for case in found:
        table, ids, keep, scale = case.inputs.values()
        assert set(ids.tolist()) <= {-7, *range(len(table))}
        assert (scale > 0).all()
        assert keep.dtype == bool
        assert case.differentiated == ["table"]
    assert any(-7 in each.tensors["ids"] for each in found)
    assert any(each.tensors["keep"].shape[0] < len(each.tensors["ids"]) for each in found)
    assert ulpcheck.replay(tokens.encode(found[0].recipe, Conditions()), lookup.function).verdict == "pass"


@pytest.mark.sampled(2)
@pytest.mark.parametrize("backward", [True, False])
def test_a_formula_rules_out_cases_by_raising(backward):
    @formula.operator(x="... width")
    def pairs(x):
        if x.shape[-1] < 3:
            raise ValueError("the width must be 3 or more")
        return x[..., 2:] * x[..., :-2]

    assert min(shape[-1] for shape in shapes(cases(pairs, backward=backward), "x")) >= 3
    with pytest.raises(ValueError, match="the width must be 3 or more"):
        cases(pairs, shape=(1, 2), backward=backward)


@pytest.mark.thorough
def test_each_output_has_an_upstream_gradient_of_its_own():
    @formula.operator(x="width")
    def both(x):
        return {"double": 2 * x, "square": x * x}

    x, a, b = (normal(5, seed=seed) for seed in range(3))
    inputs = {"x": x, "grad_double": a, "grad_square": b}
    assert ulpcheck.judge(both, inputs, {"square": x * x, "grad_x": 2 * a + 2 * x * b}).verdict == "pass"
    assert ulpcheck.judge(both, inputs, {"grad_x": 2 * a + 2 * x * a}).verdict == "fail"
    with pytest.raises(ulpcheck.Failure, match="grad_x is wrong"):
        ulpcheck.verify(both, lambda x: {"double": 2 * x, "square": with_gradient(x * x, torch.abs)})


def test_one_operator_inside_another(affine):
    @formula.operator(x="width")
    def squared(x):
        return affine(x, x, gain=3)

    x = normal(5)
    assert ulpcheck.judge("squared", {"x": x}, {"output": 3 * x * x}).verdict == "pass"
    with pytest.raises(TypeError, match="not a kernel"):
        squared(x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": normal(3)}, r"weight has shape \(3,\), but here its axes 'width' are \(4\)"),
        ({"weight": normal(1)}, "weight has shape"),
        ({"bias": normal(1, 4)}, "bias has shape"),
        ({"x": normal()}, "x has shape"),
        ({"gain": "large"}, "gain must be a finite number"),
    ],
)
def test_judge_checks_what_it_is_given(affine, changes, message):
    with pytest.raises(ValueError, match=message):
        ulpcheck.judge(affine, {"x": normal(2, 4), "weight": normal(4)} | changes, {"output": normal(2, 4)})


@pytest.mark.parametrize(
    ("describe", "message"),
    [
        (lambda: formula.operator(lambda x: x), "describe each argument by name"),
        (lambda: formula.operator(y="n"), "first argument"),
        (lambda: formula.operator(x="n"), "describe y"),
        (lambda: formula.operator(x="n", y="n", z="n"), "'z' is described"),
        (lambda: formula.operator(x="n, m", y="n"), "cannot read 'n,'"),
        (lambda: formula.operator(x="n ...", y="n"), "cannot read '...'"),
        (lambda: formula.operator(x="n*m", y="n"), "list the sizes"),
        (lambda: formula.operator(x="n", y="n", eps=0.1), "list of values"),
        (lambda: formula.operator(x="n", y="n", eps="n"), "default can only be None"),
        (lambda: formula.operator(x="n", y=[object()]), "options are None"),
        (lambda: formula.operator(x=formula.mask("n"), y="n"), "cannot be a mask"),
        (lambda: formula.operator(x="n", y=formula.indices("n", below="m")), "below 'm'"),
        (lambda: formula.operator(x="n", y=formula.mask("n", unless="causal")), "not an option"),
        (lambda: formula.operator(formula.axis("m"), x="n", y="n"), "no tensor has an axis 'm'"),
        (lambda: formula.operator(formula.axis("n", []), x="n", y="n"), "must be a list"),
        (lambda: formula.operator(formula.axis("n", role="long"), x="n", y="n"), '"width" or "rows"'),
    ],
)
def test_a_faulty_description_is_refused_with_its_remedy(describe, message):
    def function(x, y, eps=0.5):
        return x

    with pytest.raises((TypeError, ValueError), match=message):
        describe()(function)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: (x, x), "returned a tuple"),
        (lambda x: None, "returned a NoneType"),
        (lambda x: {"x": x}, "cannot call an output 'x'"),
        (lambda x: x + x[1:], r"add cannot take shapes \[\(5,\), \(4,\)\]"),
        (lambda x: torch.fft.rfft(x), "fft"),
    ],
)
def test_a_faulty_formula_is_misuse_and_not_the_kernels_failure(result, message):
    @formula.operator(x="n")
    def faulty(x):
        return result(x)

    with pytest.raises(TypeError, match=message):
        ulpcheck.verify(faulty, lambda x: x)


@pytest.mark.thorough
def test_a_failure_shrinks_and_replays_from_its_token_and_its_file(affine):
    with pytest.raises(ulpcheck.Failure) as caught:
        ulpcheck.verify("affine", forgets_gain)
    for handle in (caught.value.token, caught.value.path):
        judgement = ulpcheck.replay(handle, forgets_gain)
        assert (judgement.verdict, judgement.case.tensors["x"].size) == ("fail", 1)
        assert ulpcheck.replay(handle, affine.function, operator=affine).verdict == "pass"
        with pytest.raises(ValueError, match="one of affine, not of softmax"):
            ulpcheck.replay(handle, forgets_gain, operator="softmax")


def test_a_name_never_means_two_operators(affine):
    @formula.operator(x="n")
    def softmax(x):
        return x

    assert operators.find("softmax") is operators.built_in()["softmax"]
    assert operators.find(softmax.name) is softmax
    operators.define(replace(affine), "another_module")
    with pytest.raises(ValueError, match="another_module; pass the operator"):
        operators.find("affine")


def test_a_token_never_imports(affine, tmp_path, monkeypatch):
    (tmp_path / "named_by_a_token.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    recipe = replace(cases(affine)[0].recipe, operator="named_by_a_token:affine")
    with pytest.raises(ValueError, match="import its module first"):
        ulpcheck.replay(tokens.encode(recipe, Conditions()), forgets_gain)
    assert "named_by_a_token" not in sys.modules


@pytest.mark.thorough
def test_an_isolated_kernel(affine):
    with pytest.raises(ulpcheck.Failure, match="output, grad_x, grad_weight are wrong"):
        ulpcheck.verify(affine, lambda x, weight, gain: x * weight, isolate=True)


@pytest.mark.thorough
def test_the_printed_command_replays_in_a_new_process(tmp_path, monkeypatch):
    (tmp_path / "ops.py").write_text(
        "from ulpcheck import formula\n@formula.operator(x='... n')\ndef cube(x):\n    return x**3\n"
    )
    (tmp_path / "kernels.py").write_text("def square(x):\n    return x * x\n")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(*words):
        return subprocess.run([sys.executable, "-m", *words], cwd=tmp_path, capture_output=True, text=True)

    first = run("ulpcheck", "run", "ops:cube", "--kernel", "kernels:square", "--dtype", "float32")
    assert first.returncode == 1, first.stderr
    command = shlex.split(first.stdout.partition("replay: ")[2].partition("\n")[0])
    assert command[-2:] == ["--operator", "ops:cube"]
    again, unnamed = run(*command), run(*command[:-2])
    assert (again.returncode, unnamed.returncode) == (1, 2)
    assert "cube: output, grad_x are wrong" in again.stdout
    assert "--operator" in unnamed.stderr


def test_products_may_be_grouped_another_way_at_the_ends_of_the_range():
    @formula.operator(a="n", b="n", c="n")
    def product(a, b, c):
        return a * (b * c)

    def verdict(values, kernel):
        inputs = {name: torch.tensor([value]) for name, value in zip("abc", values, strict=True)}
        return ulpcheck.judge(product, inputs, {"output": kernel(**inputs)}).verdict

    assert verdict([1e30, 1e30, 1e-30], lambda a, b, c: (a * b) * c) == "inconclusive"
    assert verdict([1e-30, 1e-20, 1e30], lambda a, b, c: (a * b) * c) != "fail"
    assert verdict([1e10, 1e10, 1e10], lambda a, b, c: (a * b) * c) == "pass"
    assert verdict([1e10, 1e10, 1e10], lambda a, b, c: (a * b) * c * 1.00001) == "fail"


def test_gradients_may_be_added_in_another_order_and_in_storage():
    @formula.operator(x="n", a="n", b="n", c="n")
    def shared(x, a, b, c):
        return x * a + x * b + x * c

    for dtype in (torch.float32, torch.bfloat16):
        x, a, b, c, dy = (normal(2000, dtype=dtype, seed=seed) for seed in range(5))
        inputs = {"x": x, "a": a, "b": b, "c": c, "grad_output": dy}
        for first, second, third in [(a, b, c), (c, a, b), (b, c, a)]:
            got = dy * first + dy * second + dy * third
            assert ulpcheck.judge(shared, inputs, {"grad_x": got}).verdict == "pass"
            assert ulpcheck.judge(shared, inputs, {"grad_x": got * 1.05}).verdict == "fail"
