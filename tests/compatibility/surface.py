"""Records what a release offers to programs. For a new one:

python -m tests.compatibility.surface > tests/compatibility/release_COMMIT/surface.json
"""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re

import typer

import ulpcheck
from tests.compatibility.helpers import python
from ulpcheck.cli import app

# The modules that the notebooks import.
ORACLES = (
    *("activations", "adamw", "arithmetic", "attention", "bounded", "convolution", "formats", "functions"),
    *("gradients", "losses", "moments", "norms", "pooling", "softmax"),
)
# The syntax that a class may support, beside its named members.
SYNTAX = re.compile(
    r"__(r?(add|sub|mul|truediv|matmul|pow|and|or)|neg|abs|invert|[gl][te]|getitem|len|iter)__"
)


def owners():
    """What holds the public names. The classes of what `large` returns have no public name themselves."""
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            ulpcheck.large("softmax", dtype="float32", shape=(2, 3), max_memory="1MiB")
        except ulpcheck.Inconclusive as refusal:
            report = refusal.report
    return {
        "ulpcheck": ulpcheck,
        "ulpcheck.formula": ulpcheck.formula,
        "ulpcheck.cli": importlib.import_module("ulpcheck.cli"),
        **{name: importlib.import_module(name) for name in (f"ulpcheck.oracles.{each}" for each in ORACLES)},
        "large()": type(report),
        "large().results[0]": type(report.results[0]),
    }


def members(kind):
    """A dataclass field with no default is no attribute of its class."""
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    inherited = {name for base in (BaseException, tuple) if issubclass(kind, base) for name in dir(base)}
    names = {*dir(kind), *fields} - inherited
    public = {name for name in names if not name.startswith("_") or name == "_repr_html_"}
    syntax = {name for name in names if SYNTAX.fullmatch(name) and inspect.isfunction(getattr(kind, name))}
    return sorted(public | syntax)


def parameters(function):
    """Each as "KIND name" or "KIND name=default"."""
    return [
        f"{each.kind.name} {each.name}" + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def commands():
    """Each command's arguments in order, and its flags in every spelling."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        found[name] = {"arguments": [], "flags": {}}
        for each in command.params:
            count = "many" if each.multiple or each.nargs < 0 else "one"
            takes = "switch" if getattr(each, "is_flag", False) else count
            summary = f"{takes}, {'required' if each.required else f'default {each.default!r}'}"
            if each.param_type_name == "argument":
                found[name]["arguments"].append(summary)
            else:
                found[name]["flags"] |= dict.fromkeys([*each.opts, *each.secondary_opts], summary)
    return found


def pytest_flags():
    return sorted(set(re.findall(r"--ulpcheck-[a-z-]+[a-z]", python("-m", "pytest", "--help"))))


def _defined_in(module):
    """From its source, since a constant does not say where it was defined."""
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from (each.id for each in ast.walk(target) if isinstance(each, ast.Name))


def _names(title, owner):
    if inspect.isclass(owner):
        return members(owner)
    listed = {
        "ulpcheck": ulpcheck.__all__,
        "ulpcheck.formula": dir(ulpcheck.formula),
        "ulpcheck.cli": ["app", "main"],
    }
    return listed.get(title) or [name for name in _defined_in(owner) if not name.startswith("_")]


def _is_called(name, value):
    if value is ulpcheck.formula.Tensor or SYNTAX.fullmatch(name):  # programs never call these by name
        return False
    if inspect.isclass(value):
        return inspect.isfunction(value.__init__) or inspect.isfunction(value.__new__)
    return inspect.isfunction(value) or inspect.ismethod(value) or hasattr(value, "__signature__")


def _entries(owner, names, prefix=""):
    """Parameters for what is called, and None for what is read."""
    for name in names:
        value = getattr(owner, name, None)
        yield prefix + name, parameters(value) if _is_called(name, value) else None
        if inspect.isclass(value):
            yield from _entries(value, members(value), f"{name}.")


if __name__ == "__main__":
    names = {title: dict(_entries(owner, _names(title, owner))) for title, owner in owners().items()}
    print(json.dumps({"names": names, "commands": commands(), "pytest": pytest_flags()}, indent=1))
