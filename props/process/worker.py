"""Workers: processes in which a function may crash or hang, and which never outlive their parent."""

import importlib
import io
import marshal
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Pipe
from types import CodeType, ModuleType
from typing import IO, Any, Self, TypeVar

import cloudpickle

from ulpcheck.errors import BadType, BadValue
from ulpcheck.props.process import internals, places, supervisor, torch_state

T = TypeVar("T")

# Not multiprocessing, which runs the user's script again and cannot start from one of its own workers.
_START = (
    "import sys; sys.path[:], sys.argv[1:] = sys.argv[1:], [];"
    "from ulpcheck.props.process.supervisor import supervise; supervise()"
)
IS_AVAILABLE = os.name == "posix"
_MOST_OUTPUT = 2**20  # bytes passed on from one call
_LONGEST_WAIT = 10**6  # seconds that `poll` can count
_REMEDY = "define the kernel at the top level of an importable module, or leave out isolate"


class Died(Exception):
    """The worker is gone. `cause` is "crash" or "hang", and `progress` is the last that it reported."""

    def __init__(self, description: str, cause: str = "crash", progress: Any = None) -> None:
        super().__init__(description)
        self.cause, self.progress = cause, progress


def progress(message: Any) -> None:
    """In a worker, tells the caller, whose timeout starts again. Elsewhere, does nothing."""
    if supervisor.channel:
        supervisor.channel.send(("progress", message))


class _Supervisor:
    """Started when first asked, and ended when its last user leaves."""

    def __init__(self) -> None:
        self._lock, self._users = threading.RLock(), 0
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Within this block only the first worker waits for torch's import. It starts nothing by itself."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._process and not (self._users or supervisor.channel):  # a worker's own ends with it
                    self._requests.close()
                    self._process.kill()
                    self._process.wait()

    def fork(self, files: Sequence[Any]) -> None:
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._requests, far = socket.socketpair()
                command = [sys.executable, "-u", "-P", "-c", _START, *map(str, sys.path)]
                with far:  # in a session of its own, since Ctrl-C is for the parent
                    self._process = subprocess.Popen(
                        command, stdin=far.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
                    )
            socket.send_fds(self._requests, [b"\0"], [each.fileno() for each in files])


_SUPERVISOR = _Supervisor()
shared = _SUPERVISOR.shared
if IS_AVAILABLE:
    os.register_at_fork(after_in_child=_SUPERVISOR.__init__)  # type: ignore[misc]


class Worker:
    """Use it in a `with` block. It starts at the first call, and again after it has died or been closed.

    Its output goes to files, and after each call to sys.stdout and sys.stderr, for pytest and Jupyter.
    """

    def __init__(self) -> None:
        if not IS_AVAILABLE:
            raise BadValue("worker processes need Linux or macOS; on Windows, run under WSL")
        self.pid: int | None = None
        self._block, self._files = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        self._block.enter_context(shared())
        return self

    def __exit__(self, *exception: object) -> None:
        with self._block:
            self.close()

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
            request = dumps((function, arguments), by_value)
            try:
                self.pid = self.pid or self._start()
                kind, value = self._exchange(request, timeout, on_progress)
            except BaseException:
                self.close()
                raise
            if kind == "returned":
                return value  # type: ignore[no-any-return]
            if kind == "raised":
                raise value
            by_value |= missing_modules(value, by_value)

    def close(self) -> int | None:
        """Gives the exit status, if that is known."""
        pid, self.pid = self.pid, None
        with self._files, suppress(OSError, ValueError):  # the supervisor may be gone
            if pid:
                self._lifeline.shutdown(socket.SHUT_WR)
                return int(self._lifeline.recv(16))
        return None

    def _start(self) -> int:
        keep = self._files.enter_context
        self._logs = [keep(tempfile.TemporaryFile("a+b", 0)) for _ in range(2)]  # noqa: SIM115
        self._lifeline, far_lifeline = map(keep, socket.socketpair())
        self._channel, far_channel = map(keep, Pipe())
        with suppress(OSError, EOFError):
            with far_lifeline, far_channel:
                _SUPERVISOR.fork([far_lifeline, far_channel, *self._logs])
            self._channel.send((_adopt, (sys.path, os.getcwd(), dict(os.environ), torch_state.current())))
            kind, pid = self._channel.recv()
            if kind == "returned":
                return int(pid)
        raise RuntimeError(f"cannot start a worker; check that {sys.executable} can import torch here")

    def _exchange(self, request: bytes, timeout: float | None, on_progress: Callable[[Any], object]) -> Any:
        latest = None
        with suppress(OSError):  # its death shows below
            self._channel.send_bytes(request)
        while self._channel.poll(timeout and min(timeout, _LONGEST_WAIT)):
            try:
                kind, value = self._channel.recv()
            except (EOFError, OSError):
                last_words = self._last_words()
                raise Died(_fate(self.close()) + last_words, "crash", latest) from None
            if kind != "progress":
                for log, stream in zip(self._logs, (sys.stdout, sys.stderr), strict=True):
                    print(_drained(log), end="", file=stream)
                return kind, value
            on_progress(latest := value)
        assert self.pid is not None
        os.kill(self.pid, signal.SIGABRT)  # so that it says where it is
        self._channel.poll(1)
        raise Died(f"did not return in {timeout:.3g} s{self._last_words()}", "hang", latest)

    def _last_words(self) -> str:
        """The line of the user's code that was running, and the last line written to stderr."""
        print(_drained(self._logs[0]), end="")
        said, _, stack = _drained(self._logs[1]).partition("Fatal Python error")
        place = places.users_place(re.findall(r'File "(.*)", line (\d+)', stack))
        return place + "".join(f"; it wrote: {line[:300]}" for line in said.strip().splitlines()[-1:])


def _adopt(path: list[str], folder: str, environment: Mapping[str, str], switches: Mapping[str, Any]) -> int:
    """A worker's first call, which takes over its parent's surroundings. Gives its id."""
    sys.path[:] = path
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    torch_state.write(switches)
    return os.getpid()


def _drained(log: IO[bytes]) -> str:
    size = os.fstat(log.fileno()).st_size
    text = os.pread(log.fileno(), min(size, _MOST_OUTPUT), max(0, size - _MOST_OUTPUT))
    log.truncate(0)
    return text.decode(errors="replace")


def _fate(status: int | None) -> str:
    if status is None or status >= 0:
        return "ended the process" + ("" if status is None else f" with status {status}")
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    meaning = "perhaps out of memory" if -status == signal.SIGKILL else signal.strsignal(-status)
    return f"was killed by {name}, {str(meaning).lower()}"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and type(value) is not ModuleType:  # torch.backends and its kin
            return importlib.import_module, (value.__name__,)
        if isinstance(value, CodeType):  # cloudpickle may drop the file's name, which messages need
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)  # NotImplemented for what a worker can import by name
        return reduced if reduced is NotImplemented else internals.compilation(value) or reduced


def dumps(value: Any, by_value: Collection[str] = ()) -> bytes:
    """What the modules in `by_value` define is copied, where it would otherwise be imported."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack, io.BytesIO() as file:
        for name in {*by_value, *_being_imported()} - registered:
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        try:
            _Pickler(file).dump(value)
        except Exception as error:  # pickling runs the user's code
            raise BadType(f"cannot send the kernel to a worker ({error}); {_REMEDY}") from None
        return file.getvalue()


def _being_imported() -> Iterable[str]:
    """A module that starts a worker as it is imported would start another if that worker imported it."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        name = frame.f_globals.get("__name__", "__main__")
        is_module = frame.f_code.co_name == "<module>" and name != "__main__"
        if is_module and getattr(sys.modules.get(name), "__dict__", None) is frame.f_globals:
            yield name


def missing_modules(error: Exception, tried: Collection[str]) -> set[str]:
    """Which to copy, after a worker could not import one: pytest and notebooks load some by path."""
    name = error.name if isinstance(error, ModuleNotFoundError) else None
    found = {each for each in list(sys.modules) if name and f"{each}.".startswith(f"{name}.")}
    if found <= set(tried):
        raise BadType(f"a worker cannot load the kernel ({type(error).__name__}: {error}); {_REMEDY}")
    return found
