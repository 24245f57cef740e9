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
import select
import signal
import socket
import struct
import sys
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import cloudpickle

NUMBER = struct.Struct("q")  # a request is FORK or a process to end; the reply, a process or its exit status
FORK = 0

# What every worker would import. Autograd loads the second, and sympy with it, in its first call.
_PRELOADED = ("torch", "torch.fx.experimental.symbolic_shapes", "ulpcheck.props.kernel.isolated")
_PR_SET_PDEATHSIG = 1

channel: Connection | None = None  # to the parent, in a worker


def supervise(descriptor: int, parent: int) -> NoReturn:
    control = socket.socket(fileno=descriptor)
    if sys.platform == "linux":  # macOS's system libraries do not survive a fork
        for name in _PRELOADED:
            with suppress(ImportError):  # the worker reports it
                importlib.import_module(name)
    gc.freeze()
    children: set[int] = set()
    try:
        while os.getppid() == parent:  # a fork of the parent may hold the socket open
            if select.select([control], [], [], 0.25)[0] and not _answer(control, children):
                break
    finally:
        for child in children:
            _end(child)
        os._exit(0)


def _answer(control: socket.socket, children: set[int]) -> bool:
    request, descriptors, _, _ = socket.recv_fds(control, NUMBER.size, 3)
    if not request:
        return False
    (number,) = NUMBER.unpack(request)
    if number == FORK:
        with warnings.catch_warnings(action="ignore"):  # of numpy's idle threads, which handle a fork
            reply = os.fork()
        if reply == 0:
            control.close()
            _work(*descriptors)
        children.add(reply)
        os.setpgid(reply, reply)
        for each in descriptors:
            os.close(each)
    else:
        children.remove(number)
        reply = _end(number)
    control.sendall(NUMBER.pack(reply))
    return True


def _end(child: int) -> int:
    """Ends whatever the worker started, too."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)
    os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _work(descriptor: int, stdout: int, stderr: int) -> NoReturn:
    global channel
    status = 1
    try:
        import resource

        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        os.set_inheritable(descriptor, False)
        if sys.platform == "linux":  # in case the supervisor itself is killed
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # shrinking a crash would leave dozens
        faulthandler.enable(all_threads=False)
        channel = Connection(descriptor)
        while True:
            channel.send_bytes(_reply(channel.recv_bytes()))
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _reply(request: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(request)
    except Exception as error:
        return _failure("unloadable", error)
    try:
        return bytes(cloudpickle.dumps(("returned", function(*arguments))))
    except Exception as error:
        error.add_note("In the worker:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
        return _failure("raised", error)


def _failure(kind: str, error: Any) -> bytes:
    try:
        pickle.loads(reply := bytes(cloudpickle.dumps((kind, error))))
    except Exception:  # not every exception can be rebuilt
        return pickle.dumps((kind, RuntimeError(f"{type(error).__name__}: {error}")))
    return reply
