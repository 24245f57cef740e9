"""Importing what the user names on the command line, and finding the name that would import a kernel."""

import functools
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ulpcheck.errors import BadValue

if TYPE_CHECKING:
    from ulpcheck.props.cases.operator import Operator
    from ulpcheck.props.references import Unbound


def parts(name: str) -> tuple[Path, str, str]:
    """Of `module:attribute` or `file.py:attribute`: the folder to import from, the module, the attribute."""
    module, _, attribute = name.rpartition(":")
    if module in ("", "__main__") or not all(each.isidentifier() for each in attribute.split(".")):
        raise BadValue(
            f"cannot import {name!r}: write module:function or file.py:function, "
            "for a function at the top level of a module"
        )
    if module.endswith(".py") and not os.path.isfile(module):
        raise BadValue(f"cannot import {name!r}: there is no file {module}")
    return *(_located(Path(module)) if module.endswith(".py") else (Path(), module)), attribute


def imported(name: str) -> Any:
    """The current folder is searched too."""
    folder, module, attribute = parts(name)
    for each in map(os.fspath, dict.fromkeys([Path.cwd(), folder.absolute()])):
        if each not in sys.path[:2]:
            sys.path.insert(0, each)
    try:
        found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise BadValue(f"cannot import {name!r}: {type(error).__name__}: {error}") from None
    if found is None:  # an optional import that failed, which would otherwise mean torch's own kernel
        raise BadValue(f"{name} is None here, so there is nothing to check")
    return found


def operator_named(text: str) -> "Operator | Unbound":
    """On the command line: a name, or module:name for a formula or a reference."""
    from ulpcheck.props import references

    return references.find(imported(text) if ":" in text else text, text)


def example_named(name: str | None) -> Any:
    """Made under a fixed seed, so that every process and every run has the same one."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        found = name and imported(name)
        try:
            return found() if callable(found) else found
        except Exception as error:  # it is the user's code
            raise BadValue(f"{name}() raised {type(error).__name__}: {error}") from None


def import_name(kernel: Any) -> str | None:
    """The name by which another process, started in this folder, would import `kernel`."""
    inner = kernel.func if isinstance(kernel, functools.partial) else getattr(kernel, "__self__", kernel)
    module = sys.modules.get(getattr(inner, "__module__", None) or "")
    attribute = module and _attribute(module, kernel)
    if not module or not attribute or not os.path.isfile(file := getattr(module, "__file__", None) or ""):
        return None
    path = Path(file).absolute()
    if module.__name__ == "__main__" and b"__main__" not in path.read_bytes():
        return None  # importing a script with no guard would run it
    folder, dotted = _located(path)
    if folder.name.endswith("-packages") or path.suffix != ".py":
        return f"{module.__name__}:{attribute}"
    if folder == Path.cwd() and all(part.isidentifier() for part in dotted.split(".")):
        return f"{dotted}:{attribute}"
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{attribute}"


def _attribute(module: ModuleType, kernel: Any) -> str | None:
    """By identity, since a wrapper such as torch.compile's takes the name of what it wraps."""
    owner = getattr(kernel, "__self__", None)
    for name, value in vars(module).items():
        if value is kernel:
            return name
        if owner is not None and value is owner:
            return f"{name}.{kernel.__name__}"
    return None


def _located(path: Path) -> tuple[Path, str]:
    """The folder from which the file is imported, and its dotted name there."""
    folder, parts = path.absolute().parent, [] if path.stem == "__init__" else [path.stem]
    while (folder / "__init__.py").exists() and folder != folder.parent:
        folder, parts = folder.parent, [folder.name, *parts]
    return folder, ".".join(parts)
