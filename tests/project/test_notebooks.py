"""A notebook asserts the bound that it derives, so it fails when the oracle's constant changes."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from ulpcheck.props.process.worker import Worker, shared

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
CONSTANTS = {
    "softmax": ["softmax.SHIFT_ROUNDINGS", "softmax.TERM_ROUNDINGS"],
    "long_sums": ["rules.sums.STATISTICAL_SPREAD", "arithmetic.TREE_LEAF"],
    "losses": ["losses.SHIFT_ROUNDINGS", "losses.SMOOTHING_ROUNDINGS"],
    "norms": [
        "moments.SQUARE_ROUNDINGS",
        "moments.WELFORD_KEEPS",
        "norms.SHIFT_ROUNDINGS",
        "norms.TERM_ROUNDINGS",
    ],
    "adamw": ["parts.adamw_scalars.LERP_ROUNDINGS", "parts.adamw_scalars.DECAY_ROUNDINGS"],
}


def holds(notebook, doubled=None):
    """Whether the notebook's assertions hold. It changes modules and their caches, so it needs a worker."""
    sys.path.insert(0, str(NOTEBOOKS))
    importlib.import_module("matplotlib").use("agg")
    if doubled:
        module, name = doubled.rsplit(".", 1)
        vars(importlib.import_module(f"ulpcheck.oracles.{module}"))[name] *= 2
    names = {"__name__": "notebook", "display": lambda *shown: None}
    try:
        for cell in json.loads((NOTEBOOKS / f"{notebook}.ipynb").read_text("utf-8"))["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), names)
    except AssertionError:
        return False
    return True


def in_a_worker(*arguments):
    with Worker() as worker:
        return worker.call(holds, *arguments)


@pytest.mark.parametrize(
    "notebook",
    [pytest.param(each, marks=[] if each == "softmax" else pytest.mark.thorough) for each in CONSTANTS],
)
def test_a_changed_constant_fails_its_notebook(notebook):
    with shared():
        assert in_a_worker(notebook)
        assert [each for each in CONSTANTS[notebook] if in_a_worker(notebook, each)] == []
