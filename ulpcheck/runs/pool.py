"""Running many jobs: in several processes, within a time budget, with progress shown, until Ctrl-C.

A job's cases depend on the job and the seed alone, so it does not matter which process runs it, or when.
"""

import functools
import math
import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from ulpcheck.props.process import machine
from ulpcheck.props.process.worker import Died, Worker, shared
from ulpcheck.props.search.budget import Budget
from ulpcheck.report.results import Run
from ulpcheck.runs import running
from ulpcheck.runs.jobs import Job
from ulpcheck.runs.progress import Progress

Planner = Callable[[], list[Job]]

_WORKER_BYTES = 2**30
_JOBS_PER_WORKER = 4  # fewer would not repay its start
_GPU_WORKERS = 2  # each holds a context of its own in the GPU's memory
_GRACE = 5.0  # seconds in which a worker may hand in its results after Ctrl-C


def default_workers(planned: Sequence[Job], has_budget: bool) -> int:
    limits = [machine.cores(), machine.free_bytes() // _WORKER_BYTES]
    limits += [] if has_budget else [-(-len(planned) // _JOBS_PER_WORKER)]
    limits += [] if planned[0].conditions.device == "cpu" else [_GPU_WORKERS]
    return max(1, min(limits)) if os.name == "posix" else 1


class Pool:
    """Runs the jobs at some positions of a plan. They share the budget's time.

    Each worker calls `planner` for itself, so that no kernel need be pickled.
    """

    def __init__(self, planner: Planner, planned: list[Job], budget: Budget, seed: int) -> None:
        self._planner, self._planned, self._budget, self._seed = planner, planned, budget, seed
        self._deadline = time.monotonic() + budget.seconds
        self.errors: list[Exception] = []  # that ended a job, and must not cost the others

    def run(self, positions: Sequence[int], processes: int) -> list[Run]:
        self._waiting, self._processes = enumerate(positions), min(processes, len(positions))
        self._runs = {at: replace(running.blank(self._planned[at]), interrupted=True) for at in positions}
        with (
            tempfile.TemporaryDirectory(prefix="ulpcheck-") as folder,
            Progress(len(positions), "runs") as self._progress,
            shared(),
        ):
            self._stop = Path(folder, "stop")  # a file, so that every process sees it
            with machine.on_ending(self._interrupt), suppress(KeyboardInterrupt):
                if self._processes > 1:
                    self._serve_in_workers()
                else:
                    self._serve(None)
        return list(self._runs.values())

    def _interrupt(self, *_: object) -> None:
        """The first Ctrl-C or SIGTERM lets the current cases finish. The next does not."""
        if self._stop.exists():
            raise KeyboardInterrupt
        self._stop.touch()
        with suppress(OSError):  # the terminal may be gone
            os.write(2, b"\nulpcheck: stopping; Ctrl-C again stops at once\n")

    def _serve(self, worker: Worker | None) -> None:
        """Runs waiting jobs until there are none. Each gets an even share of the time that is left."""
        for begun, position in self._waiting:
            if self._stop.exists():
                return
            turns = math.ceil((len(self._runs) - begun) / self._processes)
            share = (self._deadline - time.monotonic()) / turns
            job = self._planned[position]
            self._progress.show(f"{job.space.operator.name}, {job.dtype}")
            unfinished = replace(running.blank(job), notes=["no time was left; allow more"])
            try:
                self._runs[position] = self._run(worker, position, share) if share > 0 else unfinished
            except Exception as error:
                self.errors.append(error)
                last_line = str(error).strip().rpartition("\n")[2]
                self._runs[position] = replace(unfinished, notes=[f"an error ended the run: {last_line}"])
            self._progress.advance()

    def _run(self, worker: Worker | None, position: int, seconds: float) -> Run:
        budget = replace(self._budget, seconds=seconds, spends_time_on_cases=True)
        task = functools.partial(
            running.run, budget=budget, seed=self._seed, is_interrupted=self._stop.exists
        )
        if worker is None:
            return task(self._planned[position])
        try:
            return worker.call(_in_worker, self._planner, position, task, False)
        except Died as died:
            if self._stop.exists():
                return self._runs[position]
            result = worker.call(_in_worker, self._planner, position, task, True)
            result.notes.append(f"its process {died}, so it ran again with the kernel isolated")
            return result

    def _serve_in_workers(self) -> None:
        # Idle threads that spin would take other workers' cores. Their number stays, since results follow it.
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        with ExitStack() as stack:
            workers = [stack.enter_context(Worker()) for _ in range(self._processes)]
            threads = stack.enter_context(ThreadPoolExecutor(len(workers)))
            futures = [threads.submit(self._serve, worker) for worker in workers]
            try:
                while not self._stop.exists() and wait(futures, 0.1).not_done:
                    pass
                wait(futures, _GRACE)
            finally:
                self._stop.touch()
                while wait(futures, 0.1).not_done:
                    for pid in filter(None, [worker.pid for worker in workers]):
                        with suppress(ProcessLookupError):
                            os.kill(pid, signal.SIGKILL)
            for future in futures:
                future.result()


_planned: list[Job] = []  # a worker serves one audit, and plans it once


def _in_worker(planner: Planner, position: int, task: Callable[[Job], Run], isolate: bool) -> Run:
    _planned[:] = _planned or planner()
    job = _planned[position]
    return task(replace(job, conditions=replace(job.conditions, isolate=True)) if isolate else job)
