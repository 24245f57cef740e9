"""What a command leaves: its lines, its files and its exit status."""

import errno
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ulpcheck import settings
from ulpcheck.errors import BadValue
from ulpcheck.props import files
from ulpcheck.runs.importing import parts

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
MISUSE, BUG, INTERRUPTED = 2, 70, 130


def say(text: object) -> None:
    """A reader that has left, as `head` does, changes no verdict."""
    try:
        print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.ENOSPC:
            print("ulpcheck: the output is cut short, since the disk is full", file=sys.stderr)


def check_writable(path: Path | None, inputs: Sequence[str | None]) -> None:
    """Before a long run. `inputs` are files, or module:name of what has been imported."""
    if path is None:
        return
    folder = next((each for each in path.absolute().parents if os.path.exists(each)), path)
    if os.path.isdir(path) or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise BadValue(f"cannot write {path}; name a file in a folder that you may write to")
    for name in filter(None, [*inputs, settings.current().source] if path.exists() else ()):
        module = sys.modules.get(parts(name)[1]) if ":" in name and not os.path.exists(name) else None
        source = getattr(module, "__file__", None) or name
        if os.path.exists(source) and path.samefile(source):
            raise BadValue(f"{path} is an input of this command, and would be lost; name another file")


def write(path: Path, text: str) -> None:
    try:
        files.write_text(path, text)
    except OSError as error:
        raise BadValue(f"cannot write {path}: {error.strerror}") from None
