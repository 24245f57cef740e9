"""The far side of worker.py: an idle process that forks workers and ends them, and a worker's own loop.

Forking is unsafe once torch has used threads or a GPU, so the supervisor is spawned and computes nothing.
It runs no kernel either, so it can always end a worker, even one that hangs with the interpreter's lock.
"""

import ctypes
import faulthandler
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import cloudpickle

# What every worker would import. Autograd loads the second, and sympy with it, in its first call.
_PRELOADED = ("torch", "torch.fx.experimental.symbolic_shapes", "ulpcheck.props.kernel.isolated")
_PR_SET_PDEATHSIG = 1

channel: Connection | None = None  # to the parent, in a worker


def supervise() -> NoReturn:
    """Each request on stdin brings a worker's files. The first is its lifeline, which the parent shuts."""
    requests, parent = socket.socket(fileno=os.dup(0)), os.getppid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":  # macOS's system libraries do not survive a fork
        for name in _PRELOADED:
            with suppress(ImportError):  # the worker reports it
                importlib.import_module(name)
    gc.freeze()
    workers: dict[Any, int] = {}  # their ids, by their lifelines
    try:
        while os.getppid() == parent:  # a fork of the parent may hold the sockets open
            for ready in wait([requests, *workers], 0.25):
                if ready in workers:
                    _end(ready, workers.pop(ready))
                else:
                    first, *files = socket.recv_fds(requests, 1, 4)[1]  # it raises once the parent is gone
                    lifeline = socket.socket(fileno=first)
                    workers[lifeline] = _fork(files, [requests, lifeline, *workers])
    finally:
        for lifeline, worker in workers.items():
            _end(lifeline, worker)
        os._exit(0)


def _fork(files: list[int], own: list[socket.socket]) -> int:
    with warnings.catch_warnings(action="ignore"):  # of numpy's idle threads, which handle a fork
        worker = os.fork()
    if worker == 0:
        for each in own:
            each.close()
        _work(*files)
    os.setpgid(worker, worker)
    for file in files:
        os.close(file)
    return worker


def _end(lifeline: Any, worker: int) -> None:
    """Ends whatever the worker started too, and sends its exit status."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)
    os.kill(worker, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with lifeline, suppress(OSError):
        lifeline.sendall(b"%d" % status)


def _work(descriptor: int, stdout: int, stderr: int) -> NoReturn:
    global channel
    status = 1
    try:
        import resource

        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        if sys.platform == "linux":  # in case the supervisor itself is killed
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # shrinking a crash would leave dozens
        faulthandler.enable(all_threads=False)
        channel = Connection(descriptor)
        # The end of the channel tells of this process's death, so no other may hold it open.
        os.set_inheritable(descriptor, False)
        os.register_at_fork(after_in_child=channel.close)
        while True:
            channel.send_bytes(_reply(channel.recv_bytes()))
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _reply(request: bytes) -> bytes:
    failure = "unloadable"
    try:
        function, arguments = pickle.loads(request)
        failure = "raised"
        return bytes(cloudpickle.dumps(("returned", function(*arguments))))
    except Exception as error:
        error.add_note("In the worker:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
        with suppress(Exception):  # not every exception can be rebuilt
            pickle.loads(reply := bytes(cloudpickle.dumps((failure, error))))
            return reply
        return pickle.dumps((failure, RuntimeError(f"{type(error).__name__}: {error}")))
