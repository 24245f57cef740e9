"""Naming the line of the user's code that was running."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

_LIBRARY, _HERE = sysconfig.get_path("stdlib"), str(Path(__file__).parents[2])


def users_place(innermost_first: Iterable[tuple[str, Any]]) -> str:
    """The first file and line outside torch, Triton, Python's library and ulpcheck, ready for a message."""
    places = (f" (at {_name(file)}:{line})" for file, line in innermost_first if _is_users(file))
    return next(places, "")


def _name(file: str) -> str:
    """A notebook's cell is run as a file with a random name, so it is given its prompt, such as In[3]."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    label = shell and getattr(shell.compile, "format_code_name", lambda file: None)(file)
    return str(label[1]) if label else os.path.basename(file)


def users_code_names(keyword: str) -> bool:
    """Whether the innermost function of the user's that is running passes that keyword to any call."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
    constants = next((each.co_consts for each in codes if _is_users(each.co_filename)), ())
    return any(keyword in (each if type(each) is tuple else (each,)) for each in constants)


def _is_users(file: str) -> bool:
    is_pythons = file.startswith(("<", _LIBRARY)) and "-packages" not in file
    is_tritons = f"-packages{os.sep}triton{os.sep}" in file
    return not (is_pythons or is_tritons or file.startswith((torch.__path__[0] + os.sep, _HERE + os.sep)))


def stack() -> Iterator[tuple[str, int]]:
    return ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe(1)))
