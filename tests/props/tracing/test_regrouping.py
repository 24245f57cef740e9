"""A kernel may group a formula's products another way, and that widens only the elements that it bears on."""

import functools
import inspect
import itertools

import pytest
import torch

import ulpcheck
from benchmarks.zoo.parts import normal
from ulpcheck import formula
from ulpcheck.props import operators


@pytest.fixture(autouse=True)
def _definitions_end_with_the_test(monkeypatch):
    monkeypatch.setattr(operators, "_defined", {})


def results(kernel, tensors, upstream):
    leaves = [each.clone().requires_grad_() for each in tensors]
    y = kernel(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, upstream)]


def judged(function, tensors, upstream, found):
    names = [f"x{number}" for number in range(len(tensors))]

    def own(**arguments):
        return function(*arguments.values())

    own.__signature__ = inspect.Signature(
        [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names]
    )
    operator = formula.operator(**dict.fromkeys(names, "... width"))(own)
    inputs = dict(zip(names, tensors, strict=True)) | {"grad_output": upstream}
    return ulpcheck.judge(
        operator, inputs, dict(zip(["output", *(f"grad_{n}" for n in names)], found, strict=True))
    )


@pytest.mark.parametrize("large", [1e18, 1e30])
@pytest.mark.parametrize(
    "function", [lambda a, b: a + b, lambda a, b: a * b, lambda a, b: a * b.tanh() * a.mean(-1, keepdim=True)]
)
def test_one_large_element_does_not_widen_the_others(function, large):
    a, b, g = (normal(1000, 1, seed=seed) for seed in range(3))
    a[0] = b[0] = g[0] = large
    right = results(function, [a, b], g)
    assert judged(function, [a, b], g, right).verdict == "pass"
    off = [torch.cat([each[:1], each[1:] + 0.01]) for each in right]
    assert [score.failing for score in judged(function, [a, b], g, off).scores.values()] == [999] * 3


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "function",
    [
        lambda *terms: sum(terms),
        lambda *terms: sum(a * b for a, b in zip(terms[::2], terms[1::2], strict=True)),
        lambda *terms: functools.reduce(lambda y, x: y.sqrt() * x / 20, terms[:4]) + sum(terms[4:]),
    ],
)
def test_many_harmless_arguments(function):
    tensors, g = [10 + normal(4, seed=seed) for seed in range(130)], normal(4)
    right = results(function, tensors, g)
    assert judged(function, tensors, g, right).verdict == "pass"
    assert all(
        each.failing for each in judged(function, tensors, g, [1.01 * x for x in right]).scores.values()
    )


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda a, b, c: a * (b * c), lambda a, b, c: (a * b) * c),
        (lambda a, b, c: a * b / c, lambda a, b, c: a * (b / c)),
        (lambda a, b, c: a / b / c, lambda a, b, c: a / (b * c)),
        (lambda a, b, c: a * b + a * c, lambda a, b, c: a * (b + c)),
        (lambda a, b, c: (a * (b * c)).tanh(), lambda a, b, c: ((a * c) * b).tanh()),
        (lambda a, b, c: a.sqrt() * b * c * 1e4, lambda a, b, c: a.sqrt() * 1e4 * (b * c)),
    ],
)
def test_another_grouping_passes_at_the_ends_of_the_range(function, kernel):
    sizes = [1.1e-30, 1.3e-20, 1.7e-10, 0.7, 1.9e10, 2.3e20, 2.9e30]
    *tensors, g = torch.tensor(list(itertools.product(sizes, repeat=4))).T
    judgement = judged(function, tensors, g, results(kernel, tensors, g))
    assert judgement.verdict == "pass", str(judgement)
