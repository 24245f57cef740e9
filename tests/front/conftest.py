import os
from pathlib import Path
from typing import NamedTuple

import pytest
from typer.testing import CliRunner

import ulpcheck
from tests.helpers import UNEXPLAINED, verify
from ulpcheck import settings
from ulpcheck.cli import app

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests/compatibility/release_04e6976/stored"
KERNELS = "tests.front.kernels"


@pytest.fixture(autouse=True)
def _a_project_of_its_own(monkeypatch, tmp_path):
    """In an empty folder, with none of the settings of the session that runs these tests."""
    for name in ("SEED", "PROFILE", "SETTINGS"):
        monkeypatch.delenv(f"ULPCHECK_{name}", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setattr(settings, "overrides", {})
    monkeypatch.setattr(settings, "test", None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".git").mkdir()


class Result(NamedTuple):
    status: int
    out: str
    err: str


def cli(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    return Result(result.exit_code, result.stdout, result.stderr)


def refused(*words):
    """The one line that the command has to say of its misuse."""
    status, _, message = cli(*words)
    assert status == 2, message
    assert message.startswith("ulpcheck: ")
    assert message.count("\n") == 1
    return message


def failure(operator, kernel, budget=UNEXPLAINED, **keywords):
    """By default as it was first found, with no shrinking and no hints."""
    with pytest.raises(ulpcheck.Failure) as raised:
        verify(operator, kernel, budget, **{"examples": 0, **keywords})
    return raised.value
