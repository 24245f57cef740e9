"""Rotary embeddings that multiply by a complex table, as Llama's first code did."""

import pytest
import torch
from torch import randn

import ulpcheck
from tests.props.references.conftest import fails, passes, results_of

TABLE = torch.polar(torch.ones(5, 4), torch.arange(20.0).reshape(5, 4))


def by_complex_numbers(x, table):
    pairs = torch.view_as_complex(x.float().contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * table[:, None]).flatten(-2).to(x.dtype)


def by_real_ones(x, table, sign=1):
    (a, b), cos, sin = x.float().unflatten(-1, (-1, 2)).unbind(-1), table.real[:, None], table.imag[:, None]
    return torch.stack([a * cos - sign * b * sin, sign * a * sin + b * cos], -1).flatten(-2).to(x.dtype)


def backwards(x, table):
    return by_real_ones(x, table, -1)


def test_a_table_that_is_an_argument():
    x = randn(5, 3, 8).bfloat16()
    passes(by_complex_numbers, by_real_ones, x, TABLE)
    assert "output" in str(fails(by_complex_numbers, backwards, x, TABLE))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "table",
    [
        lambda at: TABLE.to(at.device)[at].conj(),
        lambda at: 0.5 * torch.polar(torch.ones(5, 4), -at[:, None] / torch.arange(1.0, 5)) - TABLE,
    ],
)
def test_a_table_that_is_held_or_made(table):
    def using(rotate):
        return lambda x: rotate(x, table(torch.arange(5)))

    passes(using(by_complex_numbers), using(by_real_ones), randn(5, 3, 8), shape="example")
    fails(using(by_complex_numbers), using(backwards), randn(5, 3, 8), shape="example")


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: x * TABLE, "return torch.view_as_real"),
        (lambda x: (x * TABLE).exp().real, "exp of complex numbers"),
    ],
)
def test_the_rest_is_refused_with_a_remedy(reference, words):
    with pytest.raises(TypeError, match=words):
        passes(reference, reference, randn(5, 4))


def test_a_copy_in_another_layout_keeps_its_gradient():
    def reference(x):
        return torch.view_as_real(torch.view_as_complex(x).T.contiguous())

    inputs, outputs = results_of(reference, x=randn(5, 4, 2))
    assert ulpcheck.judge(reference, inputs, outputs).excused == {}
    assert ulpcheck.judge(reference, inputs, outputs | {"grad_x": torch.zeros(5, 4, 2)}).verdict == "fail"
