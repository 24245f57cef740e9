"""Shared by many tests."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from ulpcheck.api import concluded, searched
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.oracles.engine.ball import NO_ERROR
from ulpcheck.oracles.engine.tables import define
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props import references
from ulpcheck.props.cases import dtypes
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.verdicts.scores import measure
from ulpcheck.runs.jobs import jobs

AS_GIVEN = define("mpmath's own numbers", lambda m, array: array, lambda m, y, array: NO_ERROR)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


BRIEF = Budget(examples=3, is_brief=True)
# For a test that reads only the verdict.
UNEXPLAINED = Budget(examples=3, is_brief=True, explains=False)
TO_THE_FIRST_FAILURE = Budget(explains=False)
OWN_ORDER = STANDARD.replace(reorders=False)


def verify(operator, kernel=None, budget=BRIEF, seed=0, examples=None, **keywords):
    """`ulpcheck.verify` within a budget."""
    budget = budget if examples is None else replace(budget, examples=examples)
    return concluded(searched(jobs(references.find(operator), kernel, **keywords), budget, seed))


@contextmanager
def setting(backend, name, value):
    """monkeypatch cannot undo a change to one of torch's backend flags."""
    before = getattr(backend, name)
    setattr(backend, name, value)
    try:
        yield
    finally:
        setattr(backend, name, before)


def in_format(values, name):
    with np.errstate(all="ignore"):
        return FORMATS[name].round(values).astype(dtypes.NUMPY[name])


def bounded(array, contract=STANDARD, well_mixed=False):
    array = dtypes.as_array("array", array)
    return Bounded.stored(array, Arithmetic(contract, FORMATS[array.dtype.name], well_mixed))


def ratios(got, formula, numbers=None):
    """Error / bound of each element."""
    with np.errstate(all="ignore"):
        return measure(dtypes.as_array("got", got), formula.evaluate(numbers), formula.arithmetic)[2]


@cache
def onnx_cases(op_type, module=None):
    """ONNX's own cases for one operator: its attributes, inputs and expected outputs."""
    onnx = pytest.importorskip("onnx")
    from onnx.backend.test.case import node

    # Building all of them takes many seconds. An older onnx lacks some of these modules.
    pytest.importorskip(f"{node.__name__}.{module or op_type.lower()}")
    graphs = [(case.model.graph.node, case.data_sets[0]) for case in node._NodeTestCases]
    return [
        ({each.name: onnx.helper.get_attribute_value(each) for each in nodes[0].attribute}, *data)
        for nodes, data in graphs
        if [each.op_type for each in nodes] == [op_type]
    ]


def quick_first(cases, count=1):
    """Parameters of a slow test, of which only the thorough profile runs more than `count`."""
    return [
        pytest.param(*each if type(each) is tuple else [each], marks=[pytest.mark.thorough] * (at >= count))
        for at, each in enumerate(cases)
    ]
