"""Running many jobs: in several processes, within a time budget, with progress shown, until Ctrl-C.

A job's cases depend on the job and the seed alone, so it does not matter which process runs it, or when.
"""

import functools
import math
import os
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rich.progress import Progress

from ulpcheck.props.process import machine
from ulpcheck.props.process.worker import Died, Worker, shared
from ulpcheck.props.search.budget import Budget
from ulpcheck.report.results import Run
from ulpcheck.runs import running
from ulpcheck.runs.jobs import Job
from ulpcheck.runs.progress import bar

Planner = Callable[[], list[Job]]

_WORKER_BYTES = 2**30
_JOBS_PER_WORKER = 4  # fewer would not repay its start
_GPU_WORKERS = 2  # each holds a context of its own in the GPU's memory
_STEPS = 5  # lines of progress, where there is no terminal for a bar
_GRACE = 5.0  # seconds in which a worker may hand in its results after Ctrl-C


def default_workers(planned: Sequence[Job], has_budget: bool) -> int:
    limits = [machine.cores(), machine.free_bytes() // _WORKER_BYTES]
    limits += [] if has_budget else [-(-len(planned) // _JOBS_PER_WORKER)]
    limits += [] if planned[0].conditions.device == "cpu" else [_GPU_WORKERS]
    return max(1, min(limits)) if os.name == "posix" else 1


def run_all(
    planner: Planner,
    positions: Sequence[int],
    budget: Budget,
    seed: int,
    processes: int = 1,
) -> tuple[list[Run], list[Exception]]:
    """The runs of those jobs, and the errors that ended any of them, which must not cost the others.

    Each worker calls `planner` for itself, so that no kernel need be pickled. The jobs share the time.
    """
    with tempfile.TemporaryDirectory(prefix="ulpcheck-") as folder, bar() as progress, shared():
        schedule = _Schedule(planner, positions, min(processes, len(positions)), budget.seconds, progress)
        task = functools.partial(_run, budget=budget, seed=seed, flag=Path(folder, "stop"))
        with _on_interrupt(Path(folder, "stop")), suppress(KeyboardInterrupt):
            if schedule.processes > 1:
                _in_workers(schedule, planner, task, Path(folder, "stop"))
            else:
                schedule.serve(lambda position, share: task(schedule.planned[position], share))
    runs = [
        schedule.runs.get(position) or replace(running.blank(schedule.planned[position]), interrupted=True)
        for position in positions
    ]
    return runs, schedule.errors


class _Schedule:
    def __init__(
        self, planner: Planner, positions: Sequence[int], processes: int, seconds: float, progress: Progress
    ) -> None:
        self.planned, self.waiting, self.processes = planner(), deque(positions), processes
        self.runs: dict[int, Run] = {}
        self.errors: list[Exception] = []
        self._deadline, self._lock = time.monotonic() + seconds, threading.Lock()
        self._progress, self._bar = progress, progress.add_task("", total=len(positions))

    def serve(self, run: Callable[[int, float], Run]) -> None:
        """Runs waiting jobs until there are none. Each gets an even share of the time that is left."""
        while True:
            with self._lock:
                if not self.waiting:
                    return
                share = (self._deadline - time.monotonic()) / math.ceil(len(self.waiting) / self.processes)
                position = self.waiting.popleft()
            job = self.planned[position]
            self._progress.update(self._bar, description=f"{job.space.operator.name}, {job.dtype}")
            unfinished = replace(running.blank(job), notes=["no time was left; allow more"])
            try:
                self.runs[position] = run(position, share) if share > 0 else unfinished
            except Exception as error:
                self.errors.append(error)
                last_line = str(error).strip().rpartition("\n")[2]
                self.runs[position] = replace(unfinished, notes=[f"an error ended the run: {last_line}"])
            self._progress.advance(self._bar)
            done, total = len(self.runs), self._progress.tasks[0].total or 0
            if self._progress.disable and total > _STEPS**2 and done * _STEPS % total < _STEPS:
                print(f"ulpcheck: {done} of {total:.0f} runs done", file=sys.stderr, flush=True)
            if self.runs[position].interrupted:
                return


def _in_workers(schedule: _Schedule, planner: Planner, task: Callable[..., Run], flag: Path) -> None:
    def run(worker: Worker, position: int, share: float) -> Run:
        try:
            return worker.call(_in_worker, planner, position, task, share, False)
        except Died as died:
            if flag.exists():
                return replace(running.blank(schedule.planned[position]), interrupted=True)
            result = worker.call(_in_worker, planner, position, task, share, True)
            result.notes.append(f"its process {died}, so it ran again with the kernel isolated")
            return result

    # Idle threads that spin would take the other workers' cores. Their number stays, since results follow it.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    with ExitStack() as stack:
        pool = [stack.enter_context(Worker()) for _ in range(schedule.processes)]
        threads = stack.enter_context(ThreadPoolExecutor(len(pool)))
        futures = [threads.submit(schedule.serve, functools.partial(run, worker)) for worker in pool]
        try:
            while not flag.exists():
                done, pending = wait(futures, 0.1, FIRST_EXCEPTION)
                if not pending or any(each.exception() for each in done):
                    break
            flag.touch()
            wait(futures, _GRACE)
        finally:
            flag.touch()
            while wait(futures, 0.1).not_done:
                for pid in filter(None, [worker.pid for worker in pool]):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
        for future in futures:
            future.result()


_planned: list[Job] = []  # a worker serves one audit, and plans it once


def _in_worker(planner: Planner, position: int, task: Callable[..., Run], share: float, isolate: bool) -> Run:
    _planned[:] = _planned or planner()
    job = _planned[position]
    return task(replace(job, conditions=replace(job.conditions, isolate=True)) if isolate else job, share)


def _run(job: Job, seconds: float, budget: Budget, seed: int, flag: Path) -> Run:
    own = replace(budget, seconds=seconds, spends_time_on_cases=True)
    return running.run(job, own, seed, is_interrupted=flag.exists)


@contextmanager
def _on_interrupt(flag: Path) -> Iterator[None]:
    """The first Ctrl-C, or a cancelled CI job's SIGTERM, lets the current cases finish. The next does not."""

    def handle(*_: object) -> None:
        if flag.exists():
            raise KeyboardInterrupt
        flag.touch()
        with suppress(OSError):  # the terminal may be gone
            os.write(2, b"\nulpcheck: stopping; Ctrl-C again stops at once\n")

    with machine.on_ending(handle):
        yield
