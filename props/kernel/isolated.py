"""Calling a kernel in a worker, and deciding which case is to blame when the worker dies."""

import ctypes
import gc
import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.kernel.autotuning import Tuning
from ulpcheck.props.kernel.local import Caller
from ulpcheck.props.kernel.outcome import Conditions, Outcome, Problem
from ulpcheck.props.kernel.ranks import bare
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.process import internals, worker

_LOADING_SECONDS = 600  # imports and a device's start are not the kernel's time
_BLAMING_SECONDS = 30
_HISTORY_BYTES = 2**28
# A hasty call gets this many times the slowest that returned, and at least so many seconds. A hang that is
# reported has had the whole timeout.
_PATIENCE, _PATIENCE_AFTER_HANG, _STEADY_PATIENCE = 4, 0.5, 5


class _Progress(NamedTuple):
    """How far a call has come. The worker sends it before each step that may kill it."""

    direction: str = "forward"
    lead: str = "forward"  # the words before those of its death
    configs: Sequence[str] = ()
    has_returned: bool = False  # the case has already run to its end

    def ended(self, cause: str, words: str) -> Outcome:
        problem = Problem(cause, self.direction, f"{self.lead} {words}")
        return Outcome(problems=[problem], tuning=Tuning(ran=list(self.configs)))


class Isolated:
    """Runs cases in turn in a worker. `save` writes a case's file, which is there during its call."""

    def __init__(self, kernel: Kernel, conditions: Conditions, save: Callable[[Path, Case], None]) -> None:
        self._kernel, self._conditions, self._save = kernel, conditions, save
        self._worker, self._timeout = worker.Worker(), conditions.timeout
        self._history: deque[Case] = deque()  # what this worker has survived
        # torch's own kernels do not stop to tune themselves, so a hang need not cost the whole timeout.
        self._slowest, self._least_patience = 0.0, _STEADY_PATIENCE if kernel.reference else self._timeout
        folder = Path(os.environ.get("ULPCHECK_DIR", ".ulpcheck")).absolute()
        self._pending, self._had_folder = folder / f"running-{uuid.uuid4().hex[:10]}.npz", folder.exists()

    def __enter__(self) -> "Isolated":
        self._worker.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._worker.__exit__()
        with suppress(OSError):
            self._pending.unlink(missing_ok=True)
            if not self._had_folder:
                self._pending.parent.rmdir()

    def __call__(self, case: Case, may_compile: bool = True) -> Outcome:
        earlier = list(self._history)
        outcome = self._attempt(case, may_compile)
        if not outcome.has_died or not earlier:
            return outcome
        # Memory that one call corrupts may kill a later one, so only a fresh worker's death is proof.
        alone = self._attempt(case)
        if alone.has_died:
            return alone
        deadline = time.monotonic() + _BLAMING_SECONDS
        for suspect in reversed(earlier):
            self.retire()
            if time.monotonic() < deadline and (guilty := self._attempt(suspect, has_run=True)).has_died:
                return replace(guilty, culprit=suspect)
        self.retire()
        if outcome.retry:  # it was only given little time
            return alone
        doubt = (
            f"; it did not recur in a fresh worker, so it is a matter of chance, or of the {len(earlier)} "
            "call(s) before it, which may have corrupted memory"
        )
        return replace(outcome, problems=[x._replace(message=x.message + doubt) for x in outcome.problems])

    @property
    def survived(self) -> int:
        """How many calls this worker is known to have returned from."""
        return len(self._history)

    def retire(self) -> None:
        """The next case gets a fresh worker."""
        self._worker.close()
        self._history.clear()

    def _attempt(
        self, case: Case, may_compile: bool = True, patient: bool = False, has_run: bool = False
    ) -> Outcome:
        """A kernel's own exceptions are in its outcome. One that escapes is misuse, or comes of damage.

        Misuse shows in every fresh worker, and never in a case that `has_run` without it.
        """
        may_be_misuse = not self._history and not has_run
        outcome, error = self._once(case, may_compile, patient)
        if not (error and may_be_misuse):
            return outcome
        again, error = self._once(case, may_compile, patient)
        if error:
            raise error
        self.retire()
        return again if again.has_died else outcome

    def _once(self, case: Case, may_compile: bool, patient: bool) -> tuple[Outcome, Exception | None]:
        """With any exception that escaped before the case had run to its end. The outcome is then a crash."""
        with suppress(OSError):  # a read-only folder must not stop the run
            self._save(self._pending, case)
        if not self._history:
            self._load(case.operator)
        patience = max(self._least_patience, _PATIENCE * self._slowest)
        timeout = self._timeout if patient else min(self._timeout, patience)
        started, heard = time.monotonic(), [_Progress()]
        try:
            arguments = bare(case), may_compile, not self._history
            outcome = self._worker.call(_call, *arguments, timeout=timeout, on_progress=heard.append)
        except worker.Died as death:
            self._history.clear()
            outcome = heard[-1].ended(death.cause, str(death))
            if death.cause == "hang":
                self._least_patience = _PATIENCE_AFTER_HANG
                outcome.retry = partial(self._patiently, case) if timeout < self._timeout else None
            return outcome, None
        except Exception as error:
            self.retire()
            outcome = heard[-1].ended("crash", f"left the worker broken ({type(error).__name__}: {error})")
            return outcome, None if heard[-1].has_returned else error
        self._slowest = max(self._slowest, time.monotonic() - started)
        self._remember(case)
        if outcome.broke_device:
            self.retire()
        return outcome, None

    def _patiently(self, case: Case) -> Outcome:
        self.retire()
        return self._attempt(case, patient=True)

    def _load(self, operator: Operator) -> None:
        try:
            if self._worker.call(_load, self._kernel, self._conditions, operator, timeout=_LOADING_SECONDS):
                self._least_patience = self._timeout
        except worker.Died as death:
            raise BadValue(f"loading the kernel {death}; check that its module can be imported") from None

    def _remember(self, case: Case) -> None:
        self._history.append(case)
        held = sum(array.nbytes for each in self._history for array in each.tensors.values())
        while held > _HISTORY_BYTES and len(self._history) > 1:
            held -= sum(array.nbytes for array in self._history.popleft().tensors.values())


# The rest runs in the worker.

_loaded: dict[str, Any] = {}


def _load(kernel: Kernel, conditions: Conditions, operator: Operator) -> bool:
    """Whether it is one of torch's that compiles, which takes long enough to look like a hang."""
    _loaded.update(caller=_InAWorker(kernel, conditions.device, conditions.mutates), operator=operator)
    with kernel.context():  # which loads the compiler for such a kernel
        return bool(kernel.reference) and internals.is_dynamo_loaded()


def _call(case: Case, may_compile: bool, is_first: bool) -> Outcome:
    caller: _InAWorker = _loaded["caller"]
    return caller.run(replace(case, operator=_loaded["operator"]), may_compile, is_first)


class _InAWorker(Caller):
    def run(self, case: Case, may_compile: bool, is_first: bool) -> Outcome:
        """A worker's first case may be on trial or replayed, so any damage that it does must show now."""
        self._progress, self._directions = _Progress(), list[str]()
        self._is_first, self._is_repeat = is_first, False
        outcome = self(case, may_compile)
        if is_first and not outcome.broke_device:
            self._tell(has_returned=True)
            self(case, may_compile)
            self._stir()
        return outcome

    def begin(self, direction: str) -> None:
        self._stir()
        self._is_repeat |= direction in self._directions
        if self._is_repeat:  # the direction that ran last before may have done the damage
            self._tell(lead=f"when the case was run again, {direction}")
        else:
            self._directions.append(direction)
            self._tell(direction=direction, lead=direction)

    def launching(self, configs: list[str]) -> None:
        if not self._progress.has_returned:
            self._tell(configs=configs)

    def _stir(self) -> None:
        if self._is_first and self._directions:
            self._tell(lead=f"{self._directions[-1]} corrupted memory: the process then")
            _stir_heap()

    def _tell(self, **changes: Any) -> None:
        self._progress = self._progress._replace(**changes)
        worker.progress(self._progress)


def _stir_heap() -> None:
    """Makes the allocator walk its lists, which is when it notices that they were overwritten."""
    gc.collect(1)
    blocks = [np.empty(int(1.25**power), np.uint8) for power in range(12, 60) for _ in range(8)]
    del blocks[::2]
    blocks.clear()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
