"""A project's settings: its TOML file, then the environment, then pytest's options. No torch here."""

import math
import os
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

from ulpcheck.errors import BadValue
from ulpcheck.props import files
from ulpcheck.props.verdicts.verdict import RANKS

FORMAT_VERSION = 3  # 2 added fail_on, and 3 time
PROFILES = {"quick": 10, "thorough": 2000, "soak": 20_000}  # examples
_OURS = re.compile(r"""^[\s\[]*(?:tool\s*[.=][\s{]*)?["']?ulpcheck["']?\s*[]=.]""", re.MULTILINE)
_PROFILE_KEYS = ("seed", "examples", "time")
_KEYS = ("format", *_PROFILE_KEYS, "folder", "corpus", "fail_on", "profile", "fault")


@dataclass(frozen=True)
class Settings:
    """A seed or a number of examples that is None is left to the caller's default."""

    folder: Path
    seed: int | None = None
    examples: int | None = None
    corpus: Path | None = None
    faults: Any = field(default_factory=list)  # the [[fault]] tables, which known_faults.read checks
    source: str = ""
    fail_on: tuple[str, ...] = RANKS
    time: float = math.inf  # seconds for one call of `verify`


# For as long as pytest's session lasts: the "seed" and "profile" of its options, and its "root" folder.
overrides: dict[str, Any] = {}


def current() -> Settings:
    """Raises ValueError, naming the file and the key."""
    path, profile = _file(), overrides.get("profile") or os.environ.get("ULPCHECK_PROFILE")
    chosen = _read(_table(path) if path else {}, path or Path("ulpcheck.toml"), profile)
    for where, seed in (("ULPCHECK_SEED", os.getenv("ULPCHECK_SEED")), ("the seed", overrides.get("seed"))):
        if seed not in (None, ""):
            chosen["seed"] = read_seed(seed, where)
    chosen["folder"] = Path(os.environ.get("ULPCHECK_DIR") or chosen.get("folder", ".ulpcheck")).absolute()
    return Settings(**chosen)


def chosen_examples(given: object) -> int | None:
    """None leaves the number to the budget."""
    return current().examples if given is None else _count(given, "examples")


def chosen_seed(given: object = None) -> int:
    return current().seed or 0 if given is None else _count(given, "seed")


def chosen_time(given: object) -> float:
    return current().time if given is None else _seconds(given, "time")


def _seconds(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise BadValue(f"{name} must be a number of seconds above 0, with no quotes; not {value!r}")
    return value


def _count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise BadValue(f"{name} must be a whole number from 0, with no quotes; not {value!r}")
    return int(value)


def read_seed(value: object, where: str) -> int:
    text = str(value).strip()
    if text == "random":
        return _random_seed()
    if not (text.isascii() and text.isdigit() and len(text) < 100):
        raise BadValue(f'{where} must be a whole number from 0, or "random"; not {value!r}')
    return int(text)


@cache
def _random_seed() -> int:
    """One for the process, so that the seed that was printed is the seed of every run."""
    return secrets.randbelow(10**9)


def _file() -> Path | None:
    """The nearest, up to the repository's root: from the current folder, and then from pytest's."""
    if named := os.environ.get("ULPCHECK_SETTINGS"):
        return Path(named)
    for start in filter(None, [Path.cwd(), overrides.get("root")]):
        for folder in [start, *start.parents]:
            own, project = Path(folder, "ulpcheck.toml"), Path(folder, "pyproject.toml")
            if os.path.isfile(own):
                return own
            # Another tool's broken pyproject.toml is not ours to complain of.
            may_be_ours = os.path.isfile(project) and _OURS.search(files.read_text(project))
            if may_be_ours and "ulpcheck" in files.read_toml(project).get("tool", {}):
                return project
            if os.path.exists(folder / ".git"):
                break
    return None


def _table(path: Path) -> dict[str, Any]:
    data = files.read_toml(path)
    table = data.get("tool", {}).get("ulpcheck", {}) if path.name == "pyproject.toml" else data
    if not isinstance(table, dict):
        raise BadValue(f"{path}: the settings are one table; write [tool.ulpcheck], in single brackets")
    return table


def _read(data: Mapping[str, Any], path: Path, profile: str | None) -> dict[str, Any]:
    """The fields of `Settings` that the file and the profile give."""
    if str(version := data.get("format", 1)) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise BadValue(f"{path} has format {version!r}, and this ulpcheck reads {FORMAT_VERSION}; upgrade it")
    files.check_keys(data, _KEYS, str(path))
    own = data.get("profile", {})
    if not isinstance(own, dict) or not all(isinstance(each, dict) for each in own.values()):
        raise BadValue(f"{path}: a profile is a table, as in [profile.nightly]")
    profiles = {name: {"examples": examples} for name, examples in PROFILES.items()}
    for name, table in own.items():
        files.check_keys(table, _PROFILE_KEYS, f"{path}, profile {name}")
        profiles[name] = _values(table, f"{path}, profile {name}")
    files.check_keys([profile] if profile else [], profiles, "ulpcheck", "profile")

    chosen: dict[str, Any] = _values(data, str(path)) | profiles.get(profile or "", {})
    chosen |= {key: path.absolute().parent / chosen[key] for key in ("folder", "corpus") if key in chosen}
    if "corpus" in chosen and not chosen["corpus"].is_dir():
        raise BadValue(f"{path}: the corpus {chosen['corpus']} is not a folder; make it, or mend the name")
    return chosen | {"faults": data.get("fault", []), "source": str(path)}


def _values(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    readers: dict[str, Any] = {"seed": read_seed, "examples": _count, "time": _seconds}
    readers |= {"folder": _path, "corpus": _path, "fail_on": _ranks}
    return {key: read(table[key], f"{where}: {key}") for key, read in readers.items() if key in table}


def _ranks(value: object, name: str) -> tuple[str, ...]:
    ranks = [value] if isinstance(value, str) else value
    if not isinstance(ranks, list) or not ranks:
        raise BadValue(f"{name} must list some of {', '.join(RANKS)}, or no test could fail")
    files.check_keys(ranks, RANKS, name, "rank")
    return tuple(ranks)


def _path(value: object, name: str) -> Path:
    if not isinstance(value, str) or not value:
        raise BadValue(f"{name} must be a folder's name in quotes, not {value!r}")
    return Path(value.replace("\\", "/")).expanduser()


@dataclass
class RunningTest:
    """The test that pytest is running, through which the plugin and `verify` speak."""

    selector: str  # selects it on pytest's command line
    saved: list[str] = field(default_factory=list)  # the tokens with which it failed last time
    replay: str | None = None  # the only case to run, if there is one
    start: Path = field(default_factory=Path.cwd)  # pytest's folder, which a test may leave
    reports: list[Any] = field(default_factory=list)
    conclusions: dict[Any, Callable[[], None]] = field(default_factory=dict)  # to call if the test passes
    cleanup: ExitStack = field(default_factory=ExitStack)


test: RunningTest | None = None
