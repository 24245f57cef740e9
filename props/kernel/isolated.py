"""Calling a kernel in a worker, and deciding which case is to blame when the worker dies."""

import ctypes
import gc
import os
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.kernel.autotuning import Tuning
from ulpcheck.props.kernel.local import Caller
from ulpcheck.props.kernel.outcome import Outcome, Problem
from ulpcheck.props.process import worker

_LOADING_SECONDS = 600  # imports and a device's start are not the kernel's time
_BLAMING_SECONDS = 30
_HISTORY_BYTES = 2**28
# A hasty call gets this many times the slowest that returned, and at least so many seconds. A hang that is
# reported has had the whole timeout.
_PATIENCE, _PATIENCE_AFTER_HANG, _STEADY_PATIENCE = 4, 0.5, 5


class _AfterReturning(Exception):
    """Holds an exception from a worker in which the same case had already run to its end."""


class _Escaped(Exception):
    """An exception from ulpcheck's own code in the worker, and the crash that it may stand for."""

    def __init__(self, error: Exception, direction: str, lead: str, configs: list[str]) -> None:
        self.may_be_misuse = not isinstance(error, _AfterReturning)
        error = error if self.may_be_misuse else error.args[0]
        message = f"{lead} left the worker broken ({type(error).__name__}: {error})"
        self.error = error
        self.outcome = Outcome(problems=[Problem("crash", direction, message)], tuning=Tuning(ran=configs))


class Isolated:
    """Runs cases in turn in a worker. `save` writes a case's file, which is there during its call.

    A kernel that `is_steady` does not stop to tune itself, so a hang need not cost the whole timeout.
    """

    def __init__(
        self,
        caller: Callable[[], Caller],
        timeout: float,
        save: Callable[[Path, Case], None],
        is_steady: bool,
    ) -> None:
        self._caller, self._timeout, self._save = caller, timeout, save
        self._worker = worker.Worker()
        self._history: deque[Case] = deque()  # what this worker has survived
        self._slowest, self._least_patience = 0.0, _STEADY_PATIENCE if is_steady else timeout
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
        if not _died(outcome) or not earlier:
            return outcome
        # Memory that one call corrupts may kill a later one, so only a fresh worker's death is proof.
        alone = self._attempt(case)
        if _died(alone):
            return alone
        deadline = time.monotonic() + _BLAMING_SECONDS
        for suspect in reversed(earlier):
            self.retire()
            if time.monotonic() < deadline and _died(guilty := self._attempt(suspect, has_run=True)):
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
        try:
            return self._once(case, may_compile, patient)
        except _Escaped as first:
            crash, may_be_misuse = first.outcome, may_be_misuse and first.may_be_misuse
        if not may_be_misuse:
            return crash
        try:
            again = self._once(case, may_compile, patient)
        except _Escaped as second:
            if second.may_be_misuse:
                raise second.error from None
            return crash
        self.retire()
        return again if _died(again) else crash

    def _once(self, case: Case, may_compile: bool, patient: bool) -> Outcome:
        with suppress(OSError):  # a read-only folder must not stop the run
            self._save(self._pending, case)
        if not self._history:
            self._load(case.operator)
        patience = max(self._least_patience, _PATIENCE * self._slowest)
        timeout = self._timeout if patient else min(self._timeout, patience)
        started, reached, configs = time.monotonic(), [("forward", "forward")], list[str]()

        def hear(message: Any) -> None:
            if isinstance(message, list):
                configs[:] = message
            else:
                reached.append(message)

        try:
            bare = replace(case, operator=None)  # type: ignore[arg-type]
            outcome = self._worker.call(
                _call, bare, may_compile, not self._history, timeout=timeout, on_progress=hear
            )
        except worker.Died as death:
            self._history.clear()
            if death.cause == "hang":
                self._least_patience = _PATIENCE_AFTER_HANG
            direction, lead = reached[-1]
            problem = Problem(death.cause, direction, f"{lead} {death}")
            is_hasty = death.cause == "hang" and timeout < self._timeout
            retry = partial(self._patiently, case) if is_hasty else None
            return Outcome(problems=[problem], retry=retry, tuning=Tuning(ran=configs))
        except Exception as error:
            self.retire()
            raise _Escaped(error, *reached[-1], configs) from None
        self._slowest = max(self._slowest, time.monotonic() - started)
        self._remember(case)
        if outcome.broke_device:
            self.retire()
        return outcome

    def _patiently(self, case: Case) -> Outcome:
        self.retire()
        return self._attempt(case, patient=True)

    def _load(self, operator: Operator) -> None:
        try:
            if self._worker.call(_load, self._caller, operator, timeout=_LOADING_SECONDS):
                self._least_patience = self._timeout
        except worker.Died as death:
            raise BadValue(f"loading the kernel {death}; check that its module can be imported") from None

    def _remember(self, case: Case) -> None:
        self._history.append(case)
        held = sum(array.nbytes for each in self._history for array in each.tensors.values())
        while held > _HISTORY_BYTES and len(self._history) > 1:
            held -= sum(array.nbytes for array in self._history.popleft().tensors.values())


def _died(outcome: Outcome) -> bool:
    return any(problem.cause in ("crash", "hang") for problem in outcome.problems)


# The rest runs in the worker.

_loaded: dict[str, Any] = {}


def _load(caller: Callable[[], Caller], operator: Operator) -> bool:
    """Whether it is one of torch's that compiles, which takes long enough to look like a hang."""
    _loaded.update(caller=(ready := caller()), operator=operator)
    return ready.is_compiled_reference()


def _call(bare: Case, may_compile: bool, is_first: bool) -> Outcome:
    """A worker's first case may be on trial or replayed, so any damage that it does must show now."""
    caller: Caller = _loaded["caller"]
    case = replace(bare, operator=_loaded["operator"])
    directions: list[str] = []
    is_repeat = False

    def stir() -> None:
        if is_first and directions:
            worker.progress((directions[-1], f"{directions[-1]} corrupted memory: the process then"))
            _stir_heap()

    def begin(direction: str) -> None:
        nonlocal is_repeat
        stir()
        is_repeat |= direction in directions
        if is_repeat:  # the direction that ran last before may have done the damage
            worker.progress((directions[-1], f"when the case was run again, {direction}"))
        else:
            directions.append(direction)
            worker.progress((direction, direction))

    outcome = caller(case, may_compile, begin, worker.progress)
    if is_first and not outcome.broke_device:
        try:
            caller(case, may_compile, begin)
            stir()
        except Exception as error:
            raise _AfterReturning(error) from None
    return outcome


def _stir_heap() -> None:
    """Makes the allocator walk its lists, which is when it notices that they were overwritten."""
    gc.collect(1)
    blocks = [np.empty(int(1.25**power), np.uint8) for power in range(12, 60) for _ in range(8)]
    del blocks[::2]
    blocks.clear()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
