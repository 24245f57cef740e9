"""Worker processes: what reaches them, how they die, and that none is left."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

import ulpcheck
from ulpcheck.props.process.worker import Died, Worker, progress, shared


@pytest.fixture(scope="module", autouse=True)
def _torch_is_imported_once():
    with shared():
        yield


@pytest.fixture
def worker():
    with Worker() as worker:
        yield worker


def test_a_closure_runs_in_one_other_process(worker):
    offset = 3
    assert worker.call(lambda x: x + offset, 4) == 7
    assert worker.call(os.getpid) == worker.call(os.getpid) == worker.pid != os.getpid()


def test_an_exception_comes_back_and_the_worker_lives(worker):
    pid = worker.call(os.getpid)
    with pytest.raises(ZeroDivisionError):
        worker.call(lambda: 1 / 0)
    assert worker.call(os.getpid) == pid


def test_prints_reach_the_parents_streams(worker, capsys):
    assert worker.call(lambda: (print("out"), os.write(1, b"\x80\x04"), os.write(2, b"err"), 5)[-1]) == 5
    out, err = capsys.readouterr()
    assert (out[:3], err) == ("out", "err")


@pytest.mark.parametrize(
    ("death", "words"),
    [
        (lambda: ctypes.string_at(0), r"SIGSEGV.*\(at test_workers.py:\d+\)"),
        (lambda: (os.write(2, b"bad chunk\n"), os.abort()), "SIGABRT.*it wrote: bad chunk"),
        (lambda: os._exit(3), "with status 3"),
        (lambda: sys.exit(4), "with status 4"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "out of memory"),
        (lambda: os._exit(5) if os.fork() else time.sleep(600), "with status 5"),
    ],
)
def test_a_crash_is_described_and_survived(worker, death, words):
    with pytest.raises(Died, match=words) as raised:
        worker.call(lambda: (progress("halfway"), death()))
    assert (raised.value.cause, raised.value.progress) == ("crash", "halfway")
    assert worker.call(abs, -1) == 1


def test_a_hang_that_holds_the_interpreter_is_ended(worker):
    pid = worker.call(os.getpid)
    with pytest.raises(Died) as raised:
        worker.call(lambda: ctypes.PyDLL(None).sleep(600), timeout=0.2)
    assert raised.value.cause == "hang"
    assert not psutil.pid_exists(pid)


def test_progress_arrives_in_order(worker):
    heard = []
    worker.call(lambda: [progress(each) for each in range(3)], on_progress=heard.append)
    assert heard == [0, 1, 2]


def test_the_worker_has_the_parents_settings(worker, monkeypatch, tmp_path):
    (tmp_path / "only_here.py").write_text("value = 11")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ULPCHECK_EXAMPLE", "set late")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    threads = torch.get_num_threads()

    def settings():
        flags = torch.get_num_threads(), torch.backends.mkldnn.enabled
        return __import__("only_here").value, os.environ["ULPCHECK_EXAMPLE"], *flags

    torch.set_num_threads(3)
    try:
        assert worker.call(settings) == (11, "set late", 3, False)
    finally:
        torch.set_num_threads(threads)


def test_a_module_that_cannot_be_imported_is_copied(worker, monkeypatch):
    module = type(sys)("loaded_by_path")
    exec("def double(x): return 2 * x", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert worker.call(module.double, 4) == 8


def test_what_cannot_be_sent_is_misuse(worker):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="top level of an importable module"):
        worker.call(lambda: lock)


@pytest.mark.thorough
def test_workers_nest(worker):
    def outer():
        with Worker() as inner:
            return inner.call(os.getpid)

    pid = worker.call(outer)
    assert pid != worker.pid
    assert not psutil.pid_exists(pid)


HANGS = """
import ctypes, pathlib, signal
from ulpcheck.props.process import worker as workers
signal.signal(signal.SIGINT, signal.default_int_handler)
with workers.Worker() as worker:
    hang = lambda: (workers.progress(0), ctypes.PyDLL(None).sleep(600))
    worker.call(hang, on_progress=lambda _: print("hanging", flush=True))
"""


@pytest.mark.thorough
@pytest.mark.parametrize("ending", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.thorough)])
def test_no_worker_outlives_an_unguarded_script(tmp_path, ending):
    (tmp_path / "hangs.py").write_text(HANGS)
    environment = os.environ | {"PYTHONPATH": str(Path(ulpcheck.__file__).parents[1])}
    command = (
        [sys.executable, "-c", "import hangs"] if ending == signal.SIGINT else [sys.executable, "hangs.py"]
    )
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"hanging\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(ending)
    assert len(family) == 2
    _, alive = psutil.wait_procs(family, timeout=10)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
