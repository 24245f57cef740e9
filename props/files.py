"""Writing files whole, and reading TOML as people save it. Nothing here loads torch."""

import codecs
import difflib
import os
import re
import tempfile
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from ulpcheck.errors import BadValue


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
    try:
        return decoded(path.read_bytes())
    except OSError as error:
        raise BadValue(f"cannot read {path}: {error.strerror}") from None


def decoded(data: bytes) -> str:
    """UTF-8, or what Windows editors and shells write: a BOM, UTF-16, code page 1252, other line ends."""
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
