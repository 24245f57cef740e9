"""What older versions of pytest, and Windows, lack."""

import ast
from pathlib import Path

import pytest
import torch.nn.functional as F

from tests.front.conftest import ROOT, failure
from ulpcheck import pytest_plugin
from ulpcheck.props.process import worker

POSIX_ONLY = {"resource", "fcntl", "termios", "pwd", "grp", "pty", "tty", "posix", "syslog"}


def test_no_module_needs_posix_to_be_imported():
    def imported(path: Path):
        for statement in ast.parse(path.read_text("utf-8")).body:
            if isinstance(statement, ast.Import):
                yield from (each.name for each in statement.names)
            elif isinstance(statement, ast.ImportFrom):
                yield statement.module

    paths = [path for folder in ("ulpcheck", "props", "oracles") for path in (ROOT / folder).rglob("*.py")]
    assert len(paths) > 100
    assert [path for path in paths if POSIX_ONLY & set(imported(path))] == []


def test_without_workers_a_failure_is_still_reported(monkeypatch):
    """torch's own convolution, which a failure is compared with, would run in a worker."""
    monkeypatch.setattr(worker, "IS_AVAILABLE", False)
    message = str(failure("conv1d", lambda x, w: 2 * F.conv1d(x, w), backward=False))
    assert "output is wrong" in message
    assert "torch's own kernel" not in message


@pytest.mark.parametrize("verbosity", ["-q", "-v"])
def test_the_plugin_does_without_what_pytest_8_added(verbosity, pytester):
    config = pytester.parseconfigure(verbosity, "--ulpcheck-seed=7")
    plugin, said = config.pluginmanager.get_plugin("ulpcheck-session"), []
    config.get_verbosity, plugin._say_seed = None, lambda: said.append(True)
    plugin.pytest_sessionstart()
    plugin.pytest_runtest_logstart()
    assert said == [True]
    hooks = [
        each.pytest_impl for each in vars(pytest_plugin._Plugin).values() if hasattr(each, "pytest_impl")
    ]
    assert {each["wrapper"] for each in hooks} == {False}  # pluggy 1.0 has only `hookwrapper`
