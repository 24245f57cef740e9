"""Records the names that the manual and the notebooks show, and the commands. For a new one:

python -m tests.compatibility.surface > tests/compatibility/release_COMMIT/surface.json
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
from pathlib import Path

import typer

import ulpcheck
from tests.compatibility.helpers import python
from ulpcheck.cli import app

# The syntax that a class may support, beside its named members.
SYNTAX = re.compile(
    r"__(r?(add|sub|mul|truediv|matmul|pow|and|or)|neg|abs|invert|[gl][te]|getitem|len|iter)__"
)


def owner_of(title):
    """A module, or a class of what `large` returns, which has no public name itself."""
    if not title.startswith("large()"):
        return importlib.import_module(title)
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            ulpcheck.large("softmax", dtype="float32", shape=(2, 3), max_memory="1MiB")
        except ulpcheck.Inconclusive as refusal:
            report = refusal.report
    return type(report if title == "large()" else report.results[0])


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


def _code_shown():
    root = Path(ulpcheck.__file__).parents[1]
    texts = [each.read_text("utf-8") for each in [root / "README.md", *root.glob("docs/*.md")]]
    code = [each.read_text("utf-8") for each in root.glob("examples/*.py")]
    for notebook in root.glob("notebooks/*.ipynb"):
        for cell in json.loads(notebook.read_text("utf-8"))["cells"]:
            (code if cell["cell_type"] == "code" else texts).append("".join(cell["source"]))
    return "\n".join([*code, *re.findall(r"```.*?```|`[^`]+`", "\n".join(texts), re.DOTALL)])


def _names_by_module(code):
    found = {"ulpcheck": set(ulpcheck.__all__), "ulpcheck.formula": set(re.findall(r"formula\.(\w+)", code))}
    for module, names in re.findall(r"from (ulpcheck[\w.]*) import (\([^)]*\)|.*)", code):
        found.setdefault(module, set()).update(re.findall(r"(?<!as )\b(?!as\b)\w+", names.partition("#")[0]))
    for module, names in list(found.items()):
        for name in [name for name in names if inspect.ismodule(getattr(owner_of(module), name, None))]:
            found.setdefault(f"{module}.{name}", set()).update(re.findall(rf"\b{name}\.(\w+)", code))
    return {
        module: [x for x in sorted(names) if hasattr(owner_of(module), x)] for module, names in found.items()
    }


def _members_shown(kind, code):
    words = set(re.findall(r"\w+", code))
    return [name for name in members(kind) if name in words or name.startswith("_")]


def _is_called(name, value):
    if SYNTAX.fullmatch(name):  # programs never call these by name
        return False
    if inspect.isclass(value):
        return inspect.isfunction(value.__init__) or inspect.isfunction(value.__new__)
    return inspect.isfunction(value) or inspect.ismethod(value) or hasattr(value, "__signature__")


def _entries(owner, names, code, prefix=""):
    """Parameters for what is called, and None for what is read."""
    for name in names:
        value = getattr(owner, name, None)
        yield prefix + name, parameters(value) if _is_called(name, value) else None
        if inspect.isclass(value):
            yield from _entries(value, _members_shown(value, code), code, f"{name}.")


if __name__ == "__main__":
    code = _code_shown()
    shown = _names_by_module(code)
    shown |= {title: _members_shown(owner_of(title), code) for title in ("large()", "large().results[0]")}
    names = {title: dict(_entries(owner_of(title), shown[title], code)) for title in sorted(shown)}
    print(json.dumps({"names": names, "commands": commands(), "pytest": pytest_flags()}, indent=1))
