"""The pytest plugin."""

import functools
import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import ulpcheck
from tests.front import kernels
from tests.front.conftest import failure
from tests.helpers import BRIEF

TESTS = """
import os, pathlib, pytest, ulpcheck
from tests.front import kernels

SMALL = {"shape": (range(1, 3), range(2, 7)), "layouts": "contiguous", "backward": False}

def logged(x):
    with open("calls.txt", "a") as file:
        print(bool((x.abs() > 500).any()), x.tolist(), file=file)
    return kernels.right(x) if os.path.exists("mended") else kernels.wrong_for_rare_values(x)

def test_right():
    ulpcheck.verify("softmax", kernels.right, dtype="float16", examples=2, **SMALL)

@pytest.mark.parametrize("name", ["a b; $c"])
def test_wrong(name):
    ulpcheck.verify("softmax", lambda x: logged(x), examples=10, **SMALL)

def test_expected():
    with pytest.raises(ulpcheck.Failure):
        ulpcheck.verify("softmax", kernels.scaled, dtype="float64", shape=(1, 2), backward=False, examples=0)
"""


@functools.cache
def _import_all():
    """An inner session forgets the modules that it was first to import."""
    failure("softmax", kernels.scaled, BRIEF, shape=(2, 3))
    ulpcheck.verify("softmax", kernels.right, shape=(2, 3), examples=1)


@pytest.fixture
def project(pytester, monkeypatch):
    _import_all()
    monkeypatch.delenv("ULPCHECK_DIR")
    pytester.makepyfile(test_mine=TESTS)
    return pytester


def line(result, label):
    """What the summary has after the label."""
    summary = str(result.stdout).rpartition("= ulpcheck =")[2]
    return re.search(rf"^  {label}: +(.*)$", summary, re.MULTILINE)[1]


def calls():
    text = Path("calls.txt").read_text()
    Path("calls.txt").unlink()
    return text.splitlines()


@pytest.mark.thorough
def test_the_seed_is_in_the_header_and_before_each_test(project, monkeypatch):
    monkeypatch.setenv("ULPCHECK_SEED", "8")
    project.runpytest("-k", "right", "-s").stdout.fnmatch_lines(["ulpcheck: seed 8", "*softmax, seed 8"])
    project.runpytest("-k", "right", "-q").stdout.fnmatch_lines(["ulpcheck: seed 8"])
    verbose = project.runpytest("-k", "right", "-v", "--ulpcheck-seed", "9")
    verbose.stdout.fnmatch_lines(["ulpcheck: seed 9", "ulpcheck: seed 9", "*test_right PASSED*"])


def test_a_profile_sets_the_examples(project):
    project.makefile(".toml", ulpcheck="[profile.tiny]\nexamples = 3")
    project.makepyfile(
        test_tiny="from ulpcheck import settings\ndef test(): assert settings.chosen_examples(None) == 3"
    )
    assert project.runpytest("test_tiny.py", "--ulpcheck-profile", "tiny").ret == pytest.ExitCode.OK
    assert (
        project.runpytest("test_tiny.py", "--ulpcheck-profile", "quick").ret == pytest.ExitCode.TESTS_FAILED
    )


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("seed=x", "whole number"),
        ("profile=thorugh", "did you mean 'thorough'"),
        ("replay=ulp1_ab", "damaged"),
    ],
)
def test_a_bad_option_is_a_usage_error(pytester, option, words):
    result = pytester.runpytest(f"--ulpcheck-{option}")
    assert (result.ret, words in str(result.stderr)) == (pytest.ExitCode.USAGE_ERROR, True)


@pytest.mark.thorough
def test_the_summarys_command_replays_a_lambdas_case_alone(project):
    whole = project.runpytest("--ulpcheck-seed", "3")
    whole.assert_outcomes(passed=2, failed=1)
    assert str(whole.stdout).count("  rerun:") == 1
    assert Path(line(whole, "saved")).is_file()
    calls()
    program, *words = shlex.split(line(whole, "replay"))
    assert program == "pytest"
    project.runpytest(*words).assert_outcomes(failed=1)
    # Its diagnosis may also call the kernel with the case's -inf taken out.
    assert len({each.partition(" ")[2].replace("-inf", "0.0") for each in calls()}) == 1

    Path("mended").touch()
    project.runpytest(words[1], "-k", "not expected").assert_outcomes(passed=1, skipped=1)
    elsewhere = project.runpytest(words[1], "-k", "right")
    assert (elsewhere.ret, "fits no verify()" in str(elsewhere.stdout)) == (pytest.ExitCode.USAGE_ERROR, True)


DRAWN = """
import os, hypothesis, ulpcheck
from tests.front import kernels

def drawn(dtype):
    return hypothesis.given(ulpcheck.cases("softmax", dtype=dtype, shape=(1, range(1, 9)), backward=False))

few = hypothesis.settings(max_examples=5, deadline=None, database=None)

@few
@drawn("float32")
def test_wrong(case):
    case.check(lambda x: kernels.right(x) * (1 if os.path.exists("mended") else 2))

@few
@drawn("float64")
def test_right(case):
    case.check(kernels.right)
"""


def test_a_failure_under_given_is_summed_up_and_replayed_as_one_of_verify(project):
    ulpcheck.cases("softmax")  # as in `project`
    project.makepyfile(test_mine=DRAWN)
    whole = project.runpytest()
    whole.assert_outcomes(passed=1, failed=1)
    assert list(Path(".ulpcheck").absolute().glob("*.npz")) == [Path(line(whole, "saved"))]
    _, test, option = shlex.split(line(whole, "replay"))
    project.runpytest(test, option).assert_outcomes(failed=1)
    Path("mended").touch()
    project.runpytest(option).assert_outcomes(passed=1, skipped=1)


def test_the_command_selects_a_method_from_a_folder_below_the_root(project, monkeypatch):
    project.makeini("[pytest]")
    method = "import ulpcheck\nclass TestIt:\n def test(self): ulpcheck.verify('softmax', lambda x: x.exp())"
    project.mkdir("below").joinpath("test_below.py").write_text(method)
    monkeypatch.chdir("below")
    assert line(project.runpytest(), "rerun") == "pytest test_below.py::TestIt::test --ulpcheck-seed=0"


@pytest.mark.thorough
def test_a_failure_runs_first_until_it_is_mended(project):
    project.runpytest("-k", "wrong")
    assert calls()[0].startswith("False")
    assert list(json.loads(Path(".ulpcheck/failed.json").read_text())["tests"]) == [
        "test_mine.py::test_wrong[a b; $c]"
    ]
    project.runpytest("-k", "wrong", "--ulpcheck-seed", "77").assert_outcomes(failed=1)
    assert calls()[0].startswith("True")
    Path("mended").touch()
    project.runpytest("-k", "wrong").assert_outcomes(passed=1)
    assert json.loads(Path(".ulpcheck/failed.json").read_text())["tests"] == {}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "index", ["{", '{"format": 1, "tests": {"test_mine.py::test_right": ["ulp1_stale"]}}']
)
def test_a_damaged_record_of_failures_is_ignored(project, index):
    project.mkdir(".ulpcheck").joinpath("failed.json").write_text(index)
    project.runpytest("-k", "right").assert_outcomes(passed=1)


def test_large_tests_run_only_when_asked_for(pytester):
    pytester.makepyfile("import pytest\n@pytest.mark.ulpcheck_large\ndef test(): pass")
    pytester.runpytest("--strict-markers").assert_outcomes(skipped=1)
    pytester.runpytest("--strict-markers", "--ulpcheck-large").assert_outcomes(passed=1)


def test_a_session_that_verifies_nothing_loads_no_torch(pytester):
    pytester.makepyfile(
        "import sys\ndef test(): assert 'ulpcheck' in sys.modules and 'torch' not in sys.modules"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.thorough
def test_a_failure_under_xdist_recurs_alone_with_its_seed(project):
    tests = TESTS.replace("kernels.wrong_for_rare_values(x)", "wrong(x)").replace(
        "examples=10", "examples=300"
    )
    project.makepyfile(test_mine=tests.replace("range(2, 7)", "range(2, 100)") + DRAWN_ONLY)
    whole = project.runpytest_subprocess("-n", "2", "--ulpcheck-seed", "random")
    whole.assert_outcomes(passed=2, failed=1)
    seed, first_calls = re.search(r"^ulpcheck: seed (\d+)", str(whole.stdout), re.MULTILINE)[1], calls()
    assert line(whole, "rerun").endswith(f"--ulpcheck-seed={seed}")
    Path(".ulpcheck/failed.json").unlink()
    alone = project.runpytest_subprocess(*shlex.split(line(whole, "rerun"))[1:])
    assert line(alone, "replay") == line(whole, "replay")
    assert calls() == first_calls


DRAWN_ONLY = """
def wrong(x):
    '''At widths that any seed draws, though not in the same cases.'''
    return kernels.right(x) * (2 if 34 <= x.shape[-1] < 64 else 1)
"""

SERVER = """
import socket, sys
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("main_thread_only")
socketserver.startserver(socket.socket(fileno=int(sys.argv[1])))
"""


@pytest.mark.thorough
def test_a_socket_workers_case_file_comes_back(project, monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, monkeypatch.context() as remote:
        remote.setenv("ULPCHECK_DIR", str(tmp_path / "remote"))
        command = [sys.executable, "-c", SERVER, str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], stdout=subprocess.DEVNULL)
        address = f"socket=127.0.0.1:{listener.getsockname()[1]}//chdir={project.path}"
    try:
        result = project.runpytest_subprocess("-d", "--tx", address, "-k", "wrong", "--ulpcheck-seed", "6")
    finally:
        server.kill()
        server.wait()
    result.assert_outcomes(failed=1)
    path = Path(line(result, "saved"))
    assert path.parent == project.path / ".ulpcheck"
    assert path.read_bytes() == (tmp_path / "remote" / path.name).read_bytes()
    assert line(result, "rerun").endswith("--ulpcheck-seed=6")
    assert ulpcheck.replay(path, kernels.wrong_for_rare_values).verdict == "fail"


@pytest.mark.thorough
def test_the_summary_counts_known_faults_and_inconclusive_runs_even_when_quiet(pytester):
    pytester.makepyfile(
        """
        import pytest, ulpcheck

        def declines(x):
            raise ulpcheck.Unsupported

        def test_known():
            ulpcheck.verify("log_softmax", dtype="bfloat16", shape=(4, 9), examples=0)

        @pytest.mark.xfail(raises=ulpcheck.Inconclusive)
        def test_blind():
            ulpcheck.verify("softmax", declines, examples=0)
        """
    )
    result = pytester.runpytest_subprocess("-q")
    result.stdout.fnmatch_lines(["ulpcheck: 1 known fault(s) seen, 1 inconclusive run(s)"])


def test_a_failed_assert_on_a_verdict_shows_all_of_it(project):
    project.makepyfile(
        test_held="""
        import torch, ulpcheck

        def test_held():
            verdict = ulpcheck.judge("relu", {"input": torch.ones(3)}, {"output": torch.zeros(3)})
            assert verdict, verdict
        """
    )
    project.runpytest("test_held.py").stdout.fnmatch_lines(
        ["*- ulpcheck: verdict -*", "*", "  worst output*"]
    )
