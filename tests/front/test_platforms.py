"""Other versions, platforms and containers, and files as people really have them."""

import ast
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stdout
from operator import attrgetter
from pathlib import Path

import hypothesis
import mpmath
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import ulpcheck
from tests.front import kernels
from tests.front.conftest import ROOT, SAMPLES, cli, failure, refused
from tests.helpers import BRIEF, verify
from ulpcheck import pytest_plugin, settings
from ulpcheck.cli import app
from ulpcheck.oracles.engine import numbers
from ulpcheck.props import files, operators
from ulpcheck.props.process import internals, machine, torch_state, worker
from ulpcheck.props.search.budget import Budget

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
    monkeypatch.setattr(worker, "IS_AVAILABLE", False)
    message = str(failure("conv1d", lambda x, w: 2 * F.conv1d(x, w), BRIEF, backward=False))
    assert "output is wrong" in message


def test_without_workers_the_audit_leaves_out_what_may_crash_and_says_so(monkeypatch):
    monkeypatch.setattr(worker, "IS_AVAILABLE", False)
    few = {name: operators.find(name) for name in ("relu", "conv1d")}
    monkeypatch.setattr(operators, "built_in", lambda: few)
    status, out, _ = cli("run", "--dtype", "float32", "--jobs", 1)
    assert (status, "relu" in out, "conv1d" in out, "are left out" in out) == (0, True, False, True)
    assert "WSL" in refused("run", "conv1d")


@pytest.mark.sampled(2)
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


def test_the_version_is_printed():
    assert cli("--version").out == f"ulpcheck {ulpcheck.__version__}\n"


def test_a_kernel_that_exits_fails():
    assert "raised SystemExit" in str(failure("relu", lambda x: sys.exit()))


@pytest.mark.thorough
def test_a_run_whose_reader_has_left_keeps_its_status():
    words = [
        "run",
        "relu",
        "--dtype",
        "float32",
        "--shape",
        "2",
        "--layouts",
        "contiguous",
        "--examples",
        "0",
    ]
    with subprocess.Popen([sys.executable, "-m", "ulpcheck", *words], stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0


@pytest.mark.sampled(2)
@pytest.mark.parametrize("command", ["show", "replay", "repro", "flaky --repeats 2", "compare"])
def test_so_does_every_other_command(command):
    token = failure("relu", lambda x: x.abs(), backward=False).token
    words = (
        ["relu", "torch.nn.functional:relu", "--examples=0", "--shape=9"] if command == "compare" else [token]
    )
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", 1) as pipe, redirect_stdout(pipe), pytest.raises(SystemExit, match="0"):
        app([*command.split(), *words])


@pytest.mark.skipif(os.name != "posix", reason="it needs SIGHUP")
def test_a_hangup_that_nohup_ignores_stays_ignored():
    before, heard = signal.signal(signal.SIGHUP, signal.SIG_IGN), []
    with machine.on_ending(lambda number, _: heard.append(number)):
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGHUP, before)
    assert heard == [signal.SIGTERM]


def test_a_cancelled_bench_keeps_its_report(monkeypatch):
    def cancelled(*arguments):
        yield []
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("ulpcheck.tools.bench.run", cancelled)
    assert cli("bench", "softmax", "--json", "bench.json").status == 130
    assert json.loads(Path("bench.json").read_text())["verdict"] == "inconclusive"


@pytest.mark.skipif(os.name != "posix", reason="it needs SIGHUP, links and pipes")
def test_a_hangup_keeps_the_report_and_links_and_pipes_stay(monkeypatch):
    monkeypatch.setattr(kernels, "right", lambda x: signal.raise_signal(signal.SIGHUP) or x.softmax(-1))
    monkeypatch.setattr(signal, "raise_signal", once(signal.raise_signal))
    Path("link.json").symlink_to("real.json")
    cli(
        "run", "softmax", "--kernel", "tests.front.kernels:right", "--dtype", "float32", "--json", "link.json"
    )
    assert Path("link.json").is_symlink()
    assert json.loads(Path("real.json").read_text())["verdict"] == "inconclusive"
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(Path("pipe").read_text)
        files.write_text(Path("pipe"), "through")
    assert (read.result(), Path("pipe").is_fifo()) == ("through", True)


def once(function):
    waiting = [function]
    return lambda *arguments: waiting.pop()(*arguments) if waiting else None


def test_no_command_overwrites_its_own_input():
    Path("mine.py").write_text(source := "def f(x):\n    return x.abs()\n")
    token = failure("relu", lambda x: x.abs(), backward=False).token
    assert "would be lost" in refused("repro", token, "--kernel", "mine.py:f", "-o", "mine.py")
    assert "would be lost" in refused("run", "relu", "--kernel", "mine:f", "--json", "mine.py")
    for command in ("bench", "large"):
        assert "would be lost" in refused(command, "softmax", "--kernel", "mine:f", "--json", "mine.py")
    assert Path("mine.py").read_text() == source
    shutil.copy(SAMPLES / "report.json", "report.json")
    assert "would be lost" in refused("merge", "report.json", "--json", "./report.json")
    Path("ulpcheck.toml").write_text("seed = 7")
    assert "would be lost" in refused("repro", token, "-o", "ulpcheck.toml")


def test_two_lambdas_that_fail_on_one_case_have_two_files():
    paths = [failure("relu", each, backward=False).path for each in (lambda x: x + 1, lambda x: x - 1)]
    assert len(set(paths)) == 2


@pytest.mark.thorough
def test_verify_works_under_inference_mode_and_from_threads_and_leaves_the_switches():
    before = torch_state.current(torch_state.SWITCHES)
    with torch.inference_mode():
        verify("relu", lambda x: x.relu(), examples=2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: verify("tanh", lambda x: x.tanh(), shape=(9,), examples=2), range(4)))
    assert torch_state.current(torch_state.SWITCHES) == before


def softmax_of_product(x, w):
    return (x @ w).softmax(-1)


def test_what_is_drawn_depends_on_no_global_switch():
    def drawn(context):
        seen = []

        def kernel(x, w):
            seen.append([each.detach().view(torch.int32).tolist() for each in (x, w)])
            return softmax_of_product(x, w)

        example = torch.ones(2, 3), torch.ones(3, 3)
        with context:
            before = torch_state.current(torch_state.SWITCHES)
            verify(softmax_of_product, kernel, example=example, shape="example", examples=3)
            assert torch_state.current(torch_state.SWITCHES) == before
        return seen

    usual = drawn(nullcontext())
    assert drawn(torch.no_grad()) == usual
    switches = {"default_dtype": torch.float64, "flush_denormal": True, "deterministic": 2, "mkldnn": False}
    with mpmath.workdps(3), np.errstate(all="raise"):
        assert drawn(torch_state.switched(**switches)) == usual


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_a_reference_is_not_taken_to_overwrite_its_inputs(mode):
    with mode():
        found = failure(lambda x: x * 2, lambda x: x.mul_(2), example=(torch.ones(3),), backward=False)
    assert "overwrote" in str(found)


def test_verify_works_inside_a_test_of_hypothesis():
    @hypothesis.settings(max_examples=1)
    @hypothesis.given(hypothesis.strategies.integers(2, 3))
    def holds(width):
        assert verify("relu", lambda x: x.relu(), shape=(width,), examples=2).cases > 2

    holds()


def test_a_failure_in_a_subtest_is_remembered(pytester):
    if not hasattr(pytest, "Subtests"):
        pytest.skip("subtests came with pytest 9")
    pytester.makepyfile("""
        import ulpcheck

        def test_both(subtests):
            for kernel in (lambda x: x.abs(), lambda x: x.relu()):
                with subtests.test():
                    ulpcheck.verify("relu", kernel, shape=(4,), backward=False, examples=0)
    """)
    assert pytester.runpytest_inprocess().ret == 1
    (tokens,) = json.loads((settings.current().folder / "failed.json").read_text())["tests"].values()
    assert [ulpcheck.replay(each, lambda x: x.abs()).verdict for each in tokens] == ["fail"]


@pytest.mark.thorough
def test_a_device_without_float64_is_told_so(monkeypatch):
    def zeros(*sizes, dtype=None, **keywords):
        if dtype is torch.float64:
            raise TypeError("the MPS framework doesn't support float64")
        return torch.empty(*sizes, dtype=dtype, **keywords).zero_()

    monkeypatch.setattr(torch, "zeros", zeros)
    assert "has no float64" in refused("run", "relu", "--dtype", "float64")
    for kernel in ([], ["--kernel", "torch.nn.functional:relu"]):
        status, out, _ = cli("run", "relu", "--examples", 0, "--shape", 9, "--no-backward", *kernel)
        assert (status, "bfloat16" in out, "float64" in out) == (0, True, False)


def test_without_extended_precision_float64_is_still_judged(monkeypatch):
    monkeypatch.setattr(numbers.EXTENDED, "unit", numbers.DOUBLE.unit)
    small = {"dtype": "float64", "shape": (3,), "examples": 0, "backward": False}
    verify("tanh", lambda x: x.tanh(), **small)
    failure("tanh", lambda x: x.tanh() * (1 + 2**-46), **small)


def test_a_pt_file_gets_a_warning_where_its_loader_is_unsafe(monkeypatch):
    torch.save({"input": torch.ones(2), "output": torch.ones(2)}, "dump.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    with pytest.warns(UserWarning, match="can run code"):
        assert cli("judge", "relu", "dump.pt").status == 0


def test_an_annotation_may_name_what_only_a_type_checker_imports():
    names = {}
    annotation = "Tensor" if sys.version_info >= (3, 14) else "'Tensor'"
    exec(f"def f(x: {annotation}) -> {annotation}: return x.relu()", names)
    verify("relu", names["f"], examples=0)
    verify(names["f"], names["f"], example=(torch.ones(3),), shape="example", examples=0)


def test_a_shape_that_cannot_fit_is_refused_with_the_figure():
    assert "needs about 59,604.6 GiB" in refused("run", "softmax", "--shape", "1000000,1000000")


def test_a_large_shape_gets_few_cases_with_several_kinds_of_rows():
    pinned = {"shape": (40, 50), "budget": Budget(work=1)}
    report = verify("layer_norm", lambda x: F.layer_norm(x, (50,)), **pinned)
    assert report.cases == 4
    assert "each case is so much work" in str(report)

    def wrong_on_constant_rows(x):
        return F.layer_norm(x, (50,)) + (x.amax(-1, keepdim=True) == x.amin(-1, keepdim=True))

    with pytest.raises(ulpcheck.Failure) as raised:
        verify("layer_norm", wrong_on_constant_rows, **pinned)
    assert ulpcheck.replay(raised.value.token, wrong_on_constant_rows).verdict == "fail"


@pytest.mark.parametrize("name", ["dump.safetensors", "old.pt", "A.NPZ"])
def test_each_kind_of_dump_is_read(name):
    tensors = {"input": (x := torch.randn(5)), "output": x.softmax(-1)}
    with open(name, "wb") as file:
        if name == "A.NPZ":
            np.savez(file, **{key: each.numpy() for key, each in tensors.items()})
        elif name == "old.pt":
            torch.save(tensors, file, _use_new_zipfile_serialization=False)
        else:
            file.write(safetensors.torch.save(tensors))
    status, _, message = cli("judge", "softmax", name)
    is_refused_by_torch = name == "old.pt" and torch.__version__ >= "2.14" and "old format" in message
    assert status == 2 * is_refused_by_torch, message


def test_a_half_precision_result_that_was_saved_wider_gets_a_hint():
    x = torch.randn(64, generator=torch.Generator().manual_seed(0)).bfloat16()
    judgement = ulpcheck.judge("softmax", {"input": x.float()}, {"output": x.softmax(-1).float()})
    assert "every number of output is one of bfloat16" in str(judgement)


def test_settings_in_pyproject_are_found_however_the_table_is_written():
    for text in ["[tool]\nulpcheck = {seed = 7}", '[tool."ulpcheck"]\nseed = 7', "tool.ulpcheck.seed = 7"]:
        Path("pyproject.toml").write_text(text)
        assert settings.current().seed == 7
    Path("pyproject.toml").write_text("[[tool.ulpcheck]]\nseed = 7")
    assert "in single brackets" in refused("run", "relu")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```toml\nseed = 7\n```", "mend or remove '```toml'"),
        ("seed = 7\nfolder = \u201ccases\u201d", "mend or remove 'folder = \u201ccases\u201d'"),
        ('examples = "7"', "with no quotes"),
    ],
)
def test_settings_as_pasted_are_refused_with_the_cause(text, message):
    Path("ulpcheck.toml").write_text(text, "utf-8")
    assert message in refused("run", "relu")


def test_a_token_may_be_pasted_with_its_quotes():
    token = failure("relu", lambda x: x.abs(), backward=False).token
    assert {ulpcheck.replay(f"{quote}{token}{quote}").verdict for quote in "'\"`"} == {"pass"}


def test_a_containers_limits_count(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000")
    assert machine.cores() >= 1
    (tmp_path / "cpu.max").write_text("50000 100000")
    assert machine.cores() == 1


def dropped(monkeypatch, name):
    owner, _, last = name.rpartition(".")
    monkeypatch.delattr(attrgetter(owner)(torch), last)


def test_without_dynamos_private_names_only_the_proof_of_compiling_is_lost(monkeypatch):
    importlib.import_module("torch._dynamo")
    dropped(monkeypatch, "_dynamo.eval_frame.remove_from_cache")
    report = verify("relu", lambda x: x.relu(), examples=0)
    assert "cannot tell whether compiled code ran" in str(report)


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("_C._get_tracing_state", "cannot guard the tensors"),
        ("_C._current_autograd_node", "cannot follow torch's calls"),
        ("utils._python_dispatch._disable_current_modes", "cannot follow torch's calls"),
        ("_C._get_nnpack_enabled", ""),
        ("_C._has_mkldnn", ""),
    ],
)
def test_without_another_private_name_a_kernel_is_still_checked(name, note, monkeypatch):
    dropped(monkeypatch, name)
    small = {"shape": (2, 3), "backward": False, "examples": 0}
    assert note in str(verify("relu", lambda x: torch.empty_like(x).copy_(x.relu()), **small))
    assert "output is wrong" in str(failure("relu", lambda x: x.abs(), **small))


def test_what_needs_a_lost_name_says_so(monkeypatch):
    dropped(monkeypatch, "_C._AutoDispatchBelowADInplaceOrView")
    with ulpcheck.watch() as report:
        assert torch.ones(2).sum() == 2
    assert (report.verdict, "cannot follow" in str(report)) == ("inconclusive", True)
    with pytest.raises(ValueError, match="cannot read a reference on this torch"):
        verify(lambda x: x * 2, lambda x: x + x, example=(torch.ones(3),))


def test_this_torch_has_every_private_name():
    importlib.import_module("torch._dynamo")
    assert internals.warnings() == []
