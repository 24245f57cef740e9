"""Every name, parameter, command and flag that a release had is still there. surface.py records them."""

import ast
import inspect
import json

import pytest
import torch

import ulpcheck
from tests.compatibility import surface
from tests.compatibility.helpers import frozen, label
from tests.helpers import bounded
from ulpcheck.props.operators import built_in
from ulpcheck.props.tracing.tensor import over_bounded

HAS_EXAMPLE = "KEYWORD_ONLY example=None"
OPENED = {
    "KEYWORD_ONLY dtype=torch.float32": "KEYWORD_ONLY dtype=None",
    "KEYWORD_ONLY device='cpu'": "KEYWORD_ONLY device=None",
}


@pytest.fixture(params=frozen("surface.json"), ids=label)
def released(request):
    return json.loads(request.param.read_text())


def accepts(old, new):
    """Whether every call that fits the `old` parameters means the same to the `new` ones."""

    def spelt(parameters):  # no caller writes the name of *args or **kwargs
        return [each.split()[0] if each.startswith("VAR_") else each for each in parameters]

    def by_position(parameters):
        return [each for each in parameters if each.startswith(("POSITIONAL", "VAR_POSITIONAL"))]

    # None stands for the old default, unless there is an example, which no released call has.
    old, new = spelt([OPENED.get(each, each) for each in old] if HAS_EXAMPLE in new else old), spelt(new)
    if new == ["VAR_POSITIONAL", "VAR_KEYWORD"]:  # a formula's functions, which a test below calls
        return True
    in_order = by_position(new)[: len(by_position(old))] == by_position(old)
    added = set(new) - set(old)
    return in_order and set(old) <= set(new) and all("=" in each or each.startswith("VAR_") for each in added)


def offers(owner, path, parameters):
    """Wherever it is defined now, so long as it is found under its old name."""
    holder, _, name = path.rpartition(".")
    owner = getattr(owner, holder, None) if holder else owner
    if not hasattr(owner, name):
        return inspect.isclass(owner) and name in surface.members(owner)
    return parameters is None or accepts(parameters, surface.parameters(getattr(owner, name)))


def test_every_name_is_there_and_takes_the_same_calls(released):
    owners = surface.owners()
    broken = [
        f"{title}: {path}"
        for title, names in released["names"].items()
        for path, parameters in names.items()
        if not offers(owners[title], path, parameters)
    ]
    assert broken == []


def test_a_named_operator_is_still_checked_in_float32_on_the_cpu():
    (run,) = ulpcheck.verify("relu", shape=(2,), layouts="contiguous", examples=0).runs
    assert (run.dtype, run.device) == ("float32", "cpu")


def formula_calls(name, parameters, x):
    """By position; by keyword with every default spelt out; and with only the last option."""
    values = {
        "dim": 0,
        "dims": [0],
        "dim0": 0,
        "dim1": 1,
        "chunks": 2,
        "repeats": 2,
        "sizes": (2, 2),
        "min": 0,
    }
    values |= {"fill_value": 2, "value": 2, "exponent": 2, "split_size_or_sections": 2, "tensors": [x, x]}
    values |= {"index": torch.zeros((4, 4) if name == "gather" else 2, dtype=torch.long), "equation": "ij->j"}
    values |= {"mask": x > 1, "condition": x > 1}
    spread = {"sizes": (4, 4), "dims": (1, 0), "shape": (2, 8), "operands": (x,)}
    fixed, required, optional = [], {}, {}
    for kind, parameter in map(str.split, parameters):
        key, _, default = parameter.partition("=")
        if kind == "VAR_POSITIONAL":
            fixed, required = [*required.values(), *spread[key]], {}
        elif kind == "POSITIONAL_ONLY":
            fixed.append(x)
        elif default and key != "min":
            optional[key] = ast.literal_eval(default)
        else:
            required[key] = values.get(key, x)
    last = {"keepdim": True} if "keepdim" in optional else {}
    return [([*fixed, *required.values()], {}), (fixed, required | optional), (fixed, required | last)]


def test_a_formulas_functions_take_their_released_keywords(released):
    def total(x, function, number):
        arguments, keywords = formula_calls(*function, x)[number]
        found = getattr(ulpcheck.formula, function[0])(*arguments, **keywords)
        return (found[0] if isinstance(found, tuple | list) else found * 1.0).sum() + x.sum()

    x, own = bounded(torch.arange(1.0, 17).reshape(4, 4) / 8), {*built_in(), *ulpcheck.formula.__all__}
    functions = [each for each in released["names"]["ulpcheck.formula"].items() if each[0] not in own]
    functions = [each for each in functions if "." not in each[0]]
    assert len(functions) > 50
    for function in functions:
        totals = [over_bounded(total, x=x, function=function, number=each).evaluate() for each in range(3)]
        assert len({float(each.value) for each in totals}) == 1, function


def test_the_lists_of_names_have_lost_none(released):
    for title, listed in [("ulpcheck", ulpcheck.__all__), ("ulpcheck.formula", dir(ulpcheck.formula))]:
        assert {path for path in released["names"][title] if "." not in path} <= set(listed)


def test_every_command_takes_the_same_arguments_and_flags(released):
    commands = surface.commands()
    for name, old in released["commands"].items():
        new, count = commands[name], len(old["arguments"])
        assert new["arguments"][:count] == old["arguments"], name
        assert {flag: new["flags"].get(flag) for flag in old["flags"]} == old["flags"], name
        added = new["arguments"][count:] + [new["flags"][flag] for flag in new["flags"].keys() - old["flags"]]
        assert not any(each.endswith("required") for each in added), name


def test_pytest_takes_the_same_flags(released, pytestconfig):
    assert [flag for flag in released["pytest"] if pytestconfig.getoption(flag, "gone") == "gone"] == []


@pytest.mark.parametrize(
    ("new", "is_accepted"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=3, *, e=4, c=2, **more: 0, True),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=0, *, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, is_accepted):
    assert accepts(surface.parameters(lambda a, b=1, *, c=2: 0), surface.parameters(new)) == is_accepted
