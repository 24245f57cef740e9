"""The operators. Each module here lists its own in OPERATORS, and its known faults lie in faults/.

A user's own are found here too, once their definition has run. Finding one never imports anything of the
user's, since the name may come from a token or a file.
"""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

from ulpcheck.errors import BadType, BadValue
from ulpcheck.props import files
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.verdicts.known import KnownFault

# Before the name of a user's operator that a built-in one has too, so that no token can mean both.
OWN = "own."

_defined: dict[str, dict[str, Operator]] = {}  # by name, then by module


@cache
def built_in() -> dict[str, Operator]:
    names = [each.name for each in pkgutil.walk_packages(__path__, f"{__name__}.")]
    modules = map(importlib.import_module, sorted(names, key=lambda name: name.rpartition(".")[2]))
    return {operator.name: operator for module in modules for operator in getattr(module, "OPERATORS", ())}


def unclaimed(name: str) -> str:
    return OWN + name if name in built_in() else name


def define(operator: Operator, module: str) -> None:
    """Makes a user's operator known by name. A module's later definition replaces its earlier one."""
    _defined.setdefault(operator.name, {})[module] = operator


def find(operator: str | Operator) -> Operator:
    if isinstance(operator, Operator):
        return operator
    if not isinstance(operator, str):
        raise BadType(
            'the operator comes first: a name, as in verify("softmax", kernel), or a formula decorated with '
            f"ulpcheck.formula.operator; got {operator!r}"
        )
    if operator in built_in():
        return built_in()[operator]
    own = _defined.get(operator, {})
    if len(own) > 1:
        raise BadValue(f"{operator} is defined in {' and in '.join(own)}; pass the operator, not its name")
    if own:
        return next(iter(own.values()))
    names = sorted({*built_in(), *_defined})
    raise BadValue(
        f"unknown operator {operator!r}; {files.guess(operator, names)}use {', '.join(names)}. For your own, "
        "import its module first, or on the command line name it as module:name (to replay, after --operator)"
    )


def with_huge_cases() -> list[str]:
    return [name for name, each in built_in().items() if each.sampling.huge]


@cache
def known_faults() -> tuple[KnownFault, ...]:
    """torch's own faults, from faults/<device>/<family>.toml."""
    paths = sorted(Path(__path__[0]).glob("faults/*/*.toml"), key=lambda each: (each.name, each))
    entries = [entry for path in paths for entry in files.read_toml(path)["fault"]]
    return tuple(KnownFault(**{"kernels": ["torch"], "devices": ["cpu"]} | entry) for entry in entries)
