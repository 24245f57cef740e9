"""pytest's options, header and summary, and the failures that run first next time. It loads no torch.

Under xdist the controller chooses the seed, and the workers send their failures back on the tests' reports.

pytest loads this wherever ulpcheck is installed, so it uses nothing newer than pytest 7.0 and pluggy 1.0.
"""

from __future__ import annotations

import base64
import json
import os
import re
import shlex
import sys
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from ulpcheck import settings
from ulpcheck.props import files
from ulpcheck.props.process import older_triton

FORMAT_VERSION = 1
_MOST_BYTES = 2**26  # of a case file sent to the controller; a larger one stays, and its token travels
_LONGEST_TOKEN = 2000  # that is printed; a longer one spells out an example


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ulpcheck").addoption
    add("--ulpcheck-seed", metavar="N|random", help="The seed of every verify() that names none.")
    add("--ulpcheck-profile", metavar="NAME", help="quick, thorough, soak, or one in your settings.")
    add("--ulpcheck-replay", metavar="TOKEN_OR_FILE", help="Run only this case, in each test that it fits.")
    add("--ulpcheck-large", action="store_true", help="Run the tests marked ulpcheck_large.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ulpcheck_large: needs many GiB; skipped without --ulpcheck-large")
    if not hasattr(pytest, "version_tuple"):  # before 7.0, `verify` works as it does outside pytest
        return
    config.add_cleanup(partial(setattr, settings, "overrides", settings.overrides))
    try:
        config.pluginmanager.register(_Plugin(config), "ulpcheck-session")
    except ValueError as error:
        raise pytest.UsageError(f"ulpcheck: {error}") from None


def pytest_collectstart() -> None:
    older_triton.defer_the_driver()  # a conftest.py may only now have set TRITON_INTERPRET


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("ulpcheck_large") and not config.getoption("ulpcheck_large"):
            item.add_marker(pytest.mark.skip(reason="needs --ulpcheck-large"))


class _Plugin:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.is_worker = config, hasattr(config, "workerinput")
        sent = getattr(config, "workerinput", {}).get("ulpcheck", {})
        self.options = sent.get("options") or {
            "seed": config.getoption("ulpcheck_seed"),
            "profile": config.getoption("ulpcheck_profile") or os.environ.get("ULPCHECK_PROFILE"),
        }
        settings.overrides = self.options | {"root": config.rootpath}
        self.settings = settings.current()
        replay = config.getoption("ulpcheck_replay")
        self.replay = os.path.abspath(replay) if replay and os.path.exists(replay) else replay
        if self.replay:
            from ulpcheck.runs import corpus

            corpus.operator_of(self.replay)  # a damaged one is refused before any test runs
        self.index = self.settings.folder / "failed.json"
        self.saved: dict[str, list[str]] = sent["saved"] if sent else _read_index(self.index)
        self.failures: list[dict[str, Any]] = []
        self.counts: dict[str, dict[str, Any]] = {}  # by test

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        options = self.options | {"seed": self.settings.seed}
        node.workerinput["ulpcheck"] = {"options": options, "saved": self.saved}

    def pytest_report_header(self) -> str:
        profile = f", profile {self.options['profile']}" if self.options["profile"] else ""
        return f"ulpcheck: seed {self.settings.seed or 0}{profile}"

    def pytest_sessionstart(self) -> None:
        if self.config.getoption("verbose", 0) < 0:  # there is no header
            self._say_seed()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self) -> None:
        if self.config.getoption("verbose", 0) > 0:
            self._say_seed()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, None]:
        outer = settings.test
        settings.test = settings.RunningTest(_selector(item), self.saved.get(item.nodeid, []), self.replay)
        try:
            with settings.test.cleanup:
                yield
        finally:
            settings.test = outer

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self) -> None:
        """After the test itself, unless that raised."""
        test = settings.test
        if test and test.reports and not any(each.runs for each in test.reports):
            pytest.skip("the case given to --ulpcheck-replay is not of this test")
        for conclude in test.conclusions.values() if test else ():
            conclude()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        made, test = (yield), settings.test
        if call.excinfo and call.excinfo.type is AssertionError and not made.excinfo:
            made.get_result().sections += _verdicts_held(call.excinfo.traceback[-1].locals)
        if not (test and test.reports and call.when == "call") or made.excinfo:
            return
        report, causes = made.get_result(), _reports_in(call.excinfo.value) if call.excinfo else []
        failures = [
            {"token": each.token, "command": each.command, "seed": str(own.seed), "path": each.path}
            | {"headline": each.message.partition("\n")[0], "test": test.selector, "id": report.nodeid}
            | {"file": _packed(each.path) if self.is_worker else None}
            for own in test.reports
            if any(own is cause for cause in causes)
            for each in own.failures
        ]
        report.ulpcheck = {
            "failures": failures,
            "has_run": any(each.runs for each in test.reports),
            "known": [finding.known for each in test.reports for finding in each.known],
            "tolerated": sum(len(each.tolerated) for each in test.reports),
            "inconclusive": sum(each.verdict == "inconclusive" for each in test.reports if each.runs),
        }

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.is_worker or not (found := getattr(report, "ulpcheck", None)):
            return
        self.counts[report.nodeid] = found
        self.failures += map(self._received, found["failures"] if report.failed else [])
        tokens = [each["token"] for each in self.failures if each["id"] == report.nodeid]  # its subtests' too
        if not self.replay and (tokens or (report.passed and report.nodeid in self.saved)):
            self._remember(report.nodeid, tokens)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._replayed_nothing() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        write, tests = terminalreporter.write_line, self.counts.values()
        counts = {
            "known fault(s) seen": len({name for each in tests for name in each["known"]}),
            "inconclusive run(s)": sum(each["inconclusive"] for each in tests),
            "failure(s) of a rank that fail_on leaves out": sum(each["tolerated"] for each in tests),
        }
        if self.failures or self._replayed_nothing():
            terminalreporter.section("ulpcheck")
        if any(counts.values()):
            write("ulpcheck: " + ", ".join(f"{count} {what}" for what, count in counts.items() if count))
        if self._replayed_nothing():
            write("The case fits no verify() in these tests; `ulpcheck show` gives its operator and dtype.")
        profile = [f"--ulpcheck-profile={self.options['profile']}"] if self.options["profile"] else []
        # A log in CI outlives its case files, and a case that is being replayed is being passed on.
        is_read_elsewhere = self.replay or os.environ.get("CI") or os.environ.get("BUILD_NUMBER")
        for failure in self.failures:
            rerun = ["pytest", failure["test"], f"--ulpcheck-seed={failure['seed']}", *profile]
            write(f"{failure['id']}: {failure['headline']}")
            write(f"  replay: {failure['command']}")
            write(f"  rerun:  {shlex.join(rerun)}")
            write(f"  saved:  {failure['path']}")
            if is_read_elsewhere and len(failure["token"]) <= _LONGEST_TOKEN:
                write(f"  without the file: {_with_case(failure['command'], failure['token'])}")

    def _replayed_nothing(self) -> bool:
        has_run = any(each["has_run"] for each in self.counts.values())
        return bool(self.replay) and not (has_run or self.is_worker or self.config.option.collectonly)

    def _say_seed(self) -> None:
        """Straight to the terminal, where a crash cannot lose it. The default seed goes without saying."""
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        if terminal and self.settings.seed is not None and not self.is_worker:
            terminal.write_line(self.pytest_report_header())

    def _received(self, failure: dict[str, Any]) -> dict[str, Any]:
        """With a worker's case file written into the controller's folder."""
        if not (packed := failure.pop("file")):
            return failure
        path = self.settings.folder / (re.sub(r"[^\w-]", "_", Path(failure["path"]).stem) + ".npz")
        with suppress(OSError):
            files.write_atomically(path, lambda file: file.write(base64.b64decode(packed)))
            is_moved = str(path) != failure["path"]
            command = _with_case(failure["command"], str(path)) if is_moved else failure["command"]
            return failure | {"path": str(path), "command": command}
        return failure

    def _remember(self, test: str, tokens: list[str]) -> None:
        """At once, since the session may crash; and on top of what another session has written since."""
        self.saved = {name: each for name, each in (_read_index(self.index) | {test: tokens}).items() if each}
        text = json.dumps({"format": FORMAT_VERSION, "tests": self.saved}, indent=1)
        with suppress(OSError):
            files.write_text(self.index, text)


def _with_case(command: str, case: str) -> str:
    """A failure's command, with another name for its case."""
    if not command.startswith(("ulpcheck replay ", "pytest ")):
        return command
    words = shlex.split(command)
    words[2] = f"--ulpcheck-replay={case}" if words[0] == "pytest" else case
    return shlex.join(words)


def _reports_in(error: BaseException) -> list[Any]:
    """Hypothesis raises a group for several failures, and for one that does not recur."""
    if isinstance(error, BaseExceptionGroup):
        return [report for each in error.exceptions for report in _reports_in(each)]
    return [getattr(error, "report", None)]


def _verdicts_held(variables: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """pytest shows one line of the report in `assert report, report`."""
    if model := sys.modules.get("ulpcheck.report.model"):
        for name, each in variables.items():
            if name.isidentifier() and isinstance(each, model.Report | model.Judgement) and not each:
                yield f"ulpcheck: {name}", str(each)


def _selector(item: pytest.Item) -> str:
    """From the folder in which pytest was started. Not the node's id, to which xdist may add a group."""
    start, nodes = item.config.invocation_params.dir, item.listchain()
    path = item.path.relative_to(start) if item.path.is_relative_to(start) else item.path
    return "::".join([str(path), *(each.name for each in nodes if isinstance(each, pytest.Class)), item.name])


def _read_index(path: Path) -> dict[str, list[str]]:
    """It is only a cache, so one that cannot be read is empty."""
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        if (data := json.loads(files.read_text(path)))["format"] == FORMAT_VERSION:
            return {test: list(map(str, tokens)) for test, tokens in data["tests"].items()}
    return {}


def _packed(path: str | None) -> str | None:
    with suppress(OSError):
        if path and os.path.getsize(path) <= _MOST_BYTES:
            return base64.b64encode(Path(path).read_bytes()).decode()
    return None
