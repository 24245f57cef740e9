"""Every constant of the oracles is derived in a notebook, or constants.ipynb says that it is not.

A constant is named by the last part of its module's name and its own, as in `sums.SPLIT_FROM`.
"""

import ast
import importlib
import json
import numbers
import pkgutil
import re
import sys
from pathlib import Path

import pytest

from ulpcheck import oracles
from ulpcheck.props.process.worker import Worker, shared

ROOT = Path(__file__).parents[2]
NOTEBOOKS = ROOT / "notebooks"
# A notebook asserts the bound that it derives, so it fails when one of its constants changes.
DERIVED = {
    "softmax": ["softmax.SHIFT_ROUNDINGS", "softmax.BASE_ROUNDINGS"],
    "long_sums": ["arithmetic.MAXIMA_PER_DOUBLING"],
    "losses": ["losses.SMOOTHING_ROUNDINGS", "losses.VANISHES"],
    "norms": [
        "moments.SQUARE_ROUNDINGS",
        "moments.WELFORD_KEEPS",
        "norms.SHIFT_ROUNDINGS",
        "norms.LERP_ROUNDINGS",
    ],
    "adamw": [
        "adamw_scalars.LERP_ROUNDINGS",
        "adamw_scalars.DECAY_ROUNDINGS",
        "adamw_scalars.MORE_DIVISIONS",
    ],
    "another_order": ["reordering.MERGING", "reordering.ROUNDINGS", "reordering.ALONG_A_SCAN"],
    "quantised": ["scaled_products.LEAST_STEP", "scaled_products.MEAN_SHARE"],
    "activations": [
        "activations.SATURATED",
        "activations.POLYNOMIAL_SLOPE",
        "activations.POLYNOMIAL_ROUNDINGS",
    ],
}
# These decide how the work is divided, or mark a place in a table.
IN_NO_BOUND = [
    "blame.AFFORDABLE",
    "tiling.AT_ONCE",
    "tiling.TILE",
    "tiling.LONGEST_ROW",
    "tiling.KEPT",
    "tiling.BUFFER",
    "threads.THREADS",
    "adamw.BATCH",
    "windows.HOLE",
]


def oracle_modules():
    found = pkgutil.walk_packages(oracles.__path__, f"{oracles.__name__}.")
    return [importlib.import_module(each.name) for each in found]


def own_constants(module):
    """The public upper-case numbers that the module defines, and does not merely import."""
    tree = ast.parse(Path(module.__file__).read_text("utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    imported = {alias.asname or alias.name for node in imports for alias in node.names}
    return {
        name: value
        for name, value in vars(module).items()
        if re.fullmatch(r"[A-Z][A-Z0-9_]*", name) and isinstance(value, numbers.Real) and name not in imported
    }


def constants():
    return {
        f"{module.__name__.rpartition('.')[2]}.{name}": value
        for module in oracle_modules()
        for name, value in own_constants(module).items()
    }


def listed_as_not_derived():
    """The named constants in that notebook's tables, with the values that it gives."""
    cells = json.loads((NOTEBOOKS / "constants.ipynb").read_text("utf-8"))["cells"]
    text = "\n".join("".join(cell["source"]) for cell in cells)
    rows = re.findall(r"^\| `(\w+\.[A-Z0-9_]+)` \| (\S+) \|", text, flags=re.MULTILINE)
    return {key: float(value) for key, value in rows}


def test_every_constant_is_derived_or_listed():
    derived = [key for keys in DERIVED.values() for key in keys]
    assert sorted(constants()) == sorted([*derived, *listed_as_not_derived(), *IN_NO_BOUND]), (
        "name each constant once: in DERIVED, in a table of notebooks/constants.ipynb, or in IN_NO_BOUND"
    )


def test_the_list_gives_the_values_in_use():
    listed, in_use = listed_as_not_derived(), constants()
    assert listed == pytest.approx({key: in_use.get(key) for key in listed}, rel=2e-3)


def double(key):
    """Doubles a constant where it is defined, and in the modules that import it."""
    value, (home, name) = constants()[key], key.split(".")
    for module in oracle_modules():
        is_imported = vars(module).get(name) is value and name not in own_constants(module)
        if is_imported or (module.__name__.endswith(f".{home}") and name in vars(module)):
            setattr(module, name, 2 * value)


def holds(notebook, doubled=None):
    """Whether the notebook's assertions hold. It changes modules and their caches, so it needs a worker."""
    sys.path.insert(0, str(NOTEBOOKS))
    importlib.import_module("matplotlib").use("agg")
    if doubled:
        double(doubled)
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


@pytest.mark.thorough
@pytest.mark.parametrize(
    "notebook",
    [pytest.param(each, marks=[] if each == "softmax" else pytest.mark.thorough) for each in DERIVED],
)
def test_a_changed_constant_fails_its_notebook(notebook):
    with shared():
        assert in_a_worker(notebook)
        assert [each for each in DERIVED[notebook] if in_a_worker(notebook, each)] == []
