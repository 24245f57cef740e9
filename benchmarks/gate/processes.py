"""Running each of many tasks in a process of its own, under caps on memory and time."""

import contextlib
import multiprocessing
import os
import resource
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

import psutil

Task = Callable[[], tuple[str, str]]  # gives an outcome and a message; it must be picklable

GIB = 2**30
SAMPLE_SECONDS = 0.1
# The cap is on CPU time, which a busy machine changes little. This ends a task that hangs without computing.
CLOCK_FACTOR = 5

_CONTEXT = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class Caps:
    """Both count the task's process and all that it starts."""

    gib: float
    seconds: float


@dataclass(frozen=True)
class Result:
    outcome: str  # the task's own, or error, crash, memory or time
    message: str
    seconds: float  # of CPU
    gib: float  # the most resident memory in any sample


def run_capped(
    tasks: Mapping[str, Task], caps: Caps, jobs: int = 1, preload: Sequence[str] = ()
) -> Generator[tuple[str, Result], None, None]:
    """Each task's name and result, as it ends. The modules in `preload` are imported once for all tasks."""
    _CONTEXT.set_forkserver_preload([__name__, *preload])
    waiting, running = deque(tasks), dict[str, _Worker]()
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                name = waiting.popleft()
                running[name] = _Worker(tasks[name], caps)
            wait([each.connection for each in running.values()], SAMPLE_SECONDS)
            for name, worker in list(running.items()):
                if result := worker.result():
                    running.pop(name).stop()
                    yield name, result
    finally:
        for worker in running.values():
            worker.stop()


class _Worker:
    def __init__(self, task: Task, caps: Caps) -> None:
        self.connection, other_end = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_work, args=(task, other_end))
        self._process.start()
        other_end.close()
        assert self._process.pid
        self._pid, self._caps, self._started = self._process.pid, caps, time.monotonic()
        self._seconds = self._gib = 0.0
        self._seen: set[psutil.Process] = set()

    def result(self) -> Result | None:
        """None while the task goes on within its caps."""
        self._sample()
        ending = self._ending()
        return Result(*ending, round(self._seconds, 2), round(self._gib, 3)) if ending else None

    def stop(self) -> None:
        """The group holds what a crash left behind, and the samples what has left the group."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        for each in self._seen:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        self._process.kill()
        self._process.join()
        self.connection.close()

    def _sample(self) -> None:
        seconds, resident = 0.0, 0
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._pid)
            family = [root, *root.children(recursive=True)]
            self._seen.update(family)
            for each in family:
                times = each.cpu_times()
                seconds += times.user + times.system + times.children_user + times.children_system
                resident += each.memory_info().rss
        self._seconds, self._gib = max(self._seconds, seconds), max(self._gib, resident / GIB)

    def _ending(self) -> tuple[str, str] | None:
        if self._gib > self._caps.gib:
            return "memory", f"more than {self._caps.gib:g} GiB"
        if self._seconds > self._caps.seconds:
            return "time", f"more than {self._caps.seconds:g} s of CPU"
        if self.connection.poll():
            with contextlib.suppress(EOFError, ConnectionError):
                outcome, message = self.connection.recv()
                return outcome, message
            self._process.join(SAMPLE_SECONDS)  # it has closed the pipe, so it is about to end
        if (status := self._process.exitcode) is not None:
            return "crash", str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"
        if time.monotonic() - self._started > CLOCK_FACTOR * self._caps.seconds:
            return "time", f"more than {CLOCK_FACTOR * self._caps.seconds:g} s on the clock"
        return None


def _work(task: Task, connection: Connection) -> None:
    os.setsid()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):  # standard output and standard error
            os.dup2(nowhere.fileno(), descriptor)
    guard = threading.Thread(target=_end_with_the_parent, daemon=True)
    guard.start()
    try:
        connection.send(task())
    except MemoryError as error:
        connection.send(("memory", f"MemoryError: {error}"))
    except Exception as error:
        connection.send(("error", f"{type(error).__name__}: {error}\n{traceback.format_exc()}"))
    guard.join()  # the parent takes a last sample, and then ends this process


def _end_with_the_parent() -> None:
    """A parent that is killed cannot stop its workers."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)
