"""Workers: processes in which a function may crash or hang, and which never outlive their parent."""

import atexit
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, TypeVar

import psutil

from ulpcheck.errors import BadValue
from ulpcheck.props.process import pickling, places, supervisor, torch_state

T = TypeVar("T")

# Not multiprocessing, which runs the user's script again and cannot start from one of its own workers.
_START = (
    "import json, sys; sys.path[:], *rest = json.loads(sys.argv.pop());"
    "from ulpcheck.props.process.supervisor import supervise; supervise(*rest)"
)
IS_AVAILABLE = os.name == "posix"
_MOST_OUTPUT = 2**20  # bytes passed on from one call


class Died(Exception):
    """The worker is gone. `cause` is "crash" or "hang", and `progress` is the last that it reported."""

    def __init__(self, description: str, cause: str, progress: Any) -> None:
        super().__init__(description, cause, progress)
        self.cause, self.progress = cause, progress

    def __str__(self) -> str:
        return str(self.args[0])


def progress(message: Any) -> None:
    """In a worker, tells the caller, whose timeout starts again. Elsewhere, does nothing."""
    if supervisor.channel:
        supervisor.channel.send(("progress", message))


class _Supervisor:
    """Started when first asked, and ended when its last user leaves."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock, self.users = threading.RLock(), 0
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def fork(self, descriptors: Sequence[int]) -> int:
        with self.lock:
            if self._running and self._running[0].poll() is not None:
                self.stop()
            self._running = self._running or self._start()
            if (pid := self.ask(supervisor.FORK, descriptors)) is None:
                raise RuntimeError(f"cannot start a worker; check that {sys.executable} can import torch")
            return pid

    def ask(self, number: int, descriptors: Sequence[int] = ()) -> int | None:
        with self.lock:
            if not self._running:
                return None
            control, reply = self._running[1], b""
            try:
                with suppress(OSError):
                    socket.send_fds(control, [supervisor.NUMBER.pack(number)], descriptors)
                    reply = control.recv(supervisor.NUMBER.size, socket.MSG_WAITALL)
            finally:
                if not reply:  # also if interrupted, since a late reply would answer the wrong question
                    self.stop()
            return int(supervisor.NUMBER.unpack(reply)[0]) if reply else None

    def stop(self) -> None:
        with self.lock:
            if self._running:
                (process, control), self._running = self._running, None
                with suppress(psutil.Error):
                    for worker in psutil.Process(process.pid).children(recursive=True):
                        with suppress(psutil.Error):
                            worker.kill()
                control.close()
                process.kill()
                process.wait()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        near, far = socket.socketpair()
        with far:
            settings = json.dumps([list(map(str, sys.path)), far.fileno(), os.getpid()])
            process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _START, settings],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which then ends its workers
            )
        return process, near


_SUPERVISOR = _Supervisor()
atexit.register(_SUPERVISOR.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_SUPERVISOR.forget)


@contextmanager
def shared() -> Iterator[None]:
    """Within this block only the first worker waits for torch's import. It starts nothing by itself."""
    with _SUPERVISOR.lock:
        _SUPERVISOR.users += 1
    try:
        yield
    finally:
        with _SUPERVISOR.lock:
            _SUPERVISOR.users -= 1
            if not _SUPERVISOR.users and not supervisor.channel:  # a worker's own ends when it does
                _SUPERVISOR.stop()


class Worker:
    """Use it in a `with` block. It starts at the first call, and again after it has died or been closed."""

    def __init__(self) -> None:
        if not IS_AVAILABLE:
            raise BadValue("worker processes need Linux or macOS; on Windows, run under WSL")
        self._process: _Process | None = None
        self._stack = ExitStack()

    def __enter__(self) -> "Worker":
        self._stack.enter_context(shared())
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            self.close()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        timeout: float | None = None,
        on_progress: Callable[[Any], object] = lambda message: None,
    ) -> T:
        """Returns or raises what `function` does. `timeout` is the seconds allowed without progress."""
        by_value: set[str] = set()
        while True:
            kind, value = self._exchange(
                pickling.dumps((function, arguments), by_value), timeout, on_progress
            )
            if kind == "returned":
                return value  # type: ignore[no-any-return]
            if kind == "raised":
                raise value
            by_value |= pickling.missing_modules(value, by_value)

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.end()

    def _exchange(self, request: bytes, timeout: float | None, on_progress: Callable[[Any], object]) -> Any:
        try:
            if not self._process:
                self._process = _Process()
                adoption = pickling.dumps((torch_state.adopt, (torch_state.surroundings(),)))
                kind, error = self._process.exchange(adoption, None, on_progress)
                if kind != "returned":
                    raise error
            return self._process.exchange(request, timeout, on_progress)
        except BaseException:
            self.close()
            raise


class _Process:
    """Its output goes to files, and after each call to sys.stdout and sys.stderr, for pytest and Jupyter."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._logs = [self._stack.enter_context(tempfile.TemporaryFile("a+b", 0)) for _ in range(2)]  # noqa: SIM115
        self._channel: Connection
        self._channel, far = map(self._stack.enter_context, Pipe())
        try:
            self.pid = _SUPERVISOR.fork([far.fileno(), *(log.fileno() for log in self._logs)])
        except BaseException:
            self._stack.close()
            raise
        far.close()
        self._is_ended = False

    def exchange(self, request: bytes, timeout: float | None, on_progress: Callable[[Any], object]) -> Any:
        latest = None
        with suppress(OSError):  # its death shows below
            self._channel.send_bytes(request)
        while True:
            if not self._wait(timeout):
                os.kill(self.pid, signal.SIGABRT)  # so that it says where it is
                self._wait(1)
                raise Died(f"did not return in {timeout:.3g} s{self._last_words()}", "hang", latest)
            try:
                reply = self._channel.recv_bytes() if self._channel.poll() else b""
            except (EOFError, OSError):
                reply = b""
            if not reply:
                last_words = self._last_words()
                raise Died(_fate(self.end()) + last_words, "crash", latest)
            kind, value = pickle.loads(reply)
            if kind != "progress":
                for log, stream in zip(self._logs, (sys.stdout, sys.stderr), strict=True):
                    print(_drained(log), end="", file=stream)
                return kind, value
            on_progress(latest := value)

    def end(self) -> int | None:
        """Its exit status, if that is known."""
        with self._stack:
            is_ended, self._is_ended = self._is_ended, True
            return None if is_ended else _SUPERVISOR.ask(self.pid)

    def _wait(self, timeout: float | None) -> bool:
        """Until it speaks or dies. A process that it forked may hold the channel open after that."""
        deadline = time.monotonic() + (timeout or float("inf"))
        while not self._channel.poll(max(0, min(0.25, deadline - time.monotonic()))):
            try:
                if psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE:
                    break
            except psutil.NoSuchProcess:
                break
            if time.monotonic() >= deadline:
                return False
        return True

    def _last_words(self) -> str:
        """The line of the user's code that was running, and the last line written to stderr."""
        print(_drained(self._logs[0]), end="")
        said, _, stack = _drained(self._logs[1]).partition("Fatal Python error")
        place = places.users_place(re.findall(r'File "(.*)", line (\d+)', stack))
        return place + "".join(f"; it wrote: {line[:300]}" for line in said.strip().splitlines()[-1:])


def _drained(log: IO[bytes]) -> str:
    size = os.fstat(log.fileno()).st_size
    if not size:
        return ""
    text = os.pread(log.fileno(), _MOST_OUTPUT, max(0, size - _MOST_OUTPUT))
    log.truncate(0)
    return text.decode(errors="replace")


def _fate(status: int | None) -> str:
    if status is None or status >= 0:
        return "ended the process" + ("" if status is None else f" with status {status}")
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    meaning = "perhaps out of memory" if -status == signal.SIGKILL else signal.strsignal(-status)
    return f"was killed by {name}, {str(meaning).lower()}"
