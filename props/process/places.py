"""Naming the line of the user's code that was running."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

_LIBRARY, _HERE = sysconfig.get_path("stdlib"), str(Path(__file__).parents[2])


def users_place(innermost_first: Iterable[tuple[str, Any]]) -> str:
    """The first file and line that is not in torch, Python's library or ulpcheck, ready for a message."""
    for file, line in innermost_first:
        is_pythons = file.startswith(("<", _LIBRARY)) and "-packages" not in file
        if not is_pythons and not file.startswith((torch.__path__[0] + os.sep, _HERE + os.sep)):
            return f" (at {os.path.basename(file)}:{line})"
    return ""


def stack() -> Iterator[tuple[str, int]]:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        yield frame.f_code.co_filename, frame.f_lineno
