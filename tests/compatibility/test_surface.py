"""Every name that the latest release showed, and every parameter, command and flag, is still there."""

import inspect
import json

import pytest

import ulpcheck
from tests.compatibility import surface
from tests.compatibility.helpers import frozen, label

# As CHANGELOG.md says.
NEW_DEFAULTS = {
    f"KEYWORD_ONLY {name}={old}": f"KEYWORD_ONLY {name}=None"
    for name, old in [("examples", 200), ("seed", 0)]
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

    new = spelt(new)
    old = [each if each in new else NEW_DEFAULTS.get(each, each) for each in spelt(old)]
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
    broken = [
        f"{title}: {path}"
        for title, names in released["names"].items()
        for path, parameters in names.items()
        if not offers(surface.owner_of(title), path, parameters)
    ]
    assert broken == []


def test_a_named_operator_is_still_checked_in_float32_on_the_cpu():
    (run,) = ulpcheck.verify("relu", shape=(2,), layouts="contiguous", examples=0).runs
    assert (run.dtype, run.device) == ("float32", "cpu")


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
