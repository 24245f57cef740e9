"""Writing files whole, and reading TOML as people save it. Nothing here loads torch."""

import difflib
import json
import math
import os
import re
import tempfile
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_path

from ulpcheck.errors import BadValue

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # the first that fits is right, though another may look likelier


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """The file is whole or as it was, whatever interrupts. A link is followed, and a pipe is written to."""
    if path.exists() and not path.is_file():
        with path.open("wb") as file:
            write(file)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            write(file)
        os.replace(draft, path)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda file: file.write(text.encode()))


def read_text(path: Path) -> str:
    """In UTF-8, or as Windows editors and shells write it. Every line ends in a newline."""
    try:
        readings = from_path(path, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    except OSError as error:
        raise BadValue(f"cannot read {path}: {error.strerror}") from None
    if (text := min(readings, key=lambda each: _ENCODINGS.index(each.encoding), default=None)) is None:
        raise BadValue(f"cannot read {path}: it is not text; save it as UTF-8")
    return re.sub("\r\n?", "\n", str(text))


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise BadValue(f"cannot read {path}: it is not JSON, or is cut short; copy it again") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a page
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place, lines = re.search(r"\(at line (\d+), column \d+\)$", str(error)), text.split("\n")
        quoted = f"; mend or remove {lines[int(place[1]) - 1][:80]!r}" if place else ""
        raise BadValue(f"{path} is not valid TOML: {error}{quoted}") from None


def check_keys(keys: Iterable[str], known: Iterable[str], where: str, kind: str = "key") -> None:
    known = list(known)
    for key in keys:
        if key not in known:
            raise BadValue(f"{where}: unknown {kind} {key!r}; {guess(key, known)}use {', '.join(known)}")


def guess(word: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word).lower(), list(known), 1)
    return f"did you mean {close[0]!r}? Otherwise " if close else ""
