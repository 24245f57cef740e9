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
from ulpcheck.props.kernel.outcome import Conditions, Outcome, Problem
from ulpcheck.props.kernel.ranks import bare
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.process import worker

_LOADING_SECONDS = 600  # imports and a device's start are not the kernel's time
_BLAMING_SECONDS = 30
_HISTORY_BYTES = 2**28
# A hasty call gets this many times the slowest that returned, and at least so many seconds. A hang that is
# reported has had the whole timeout.
_PATIENCE, _PATIENCE_AFTER_HANG, _STEADY_PATIENCE = 4, 0.5, 5
# A worker tells of each step that may kill it: a pass, by its direction; a list of configs; or one of these.
_STIRRING, _RETURNED = "stirring the heap", "the case has run to its end"


class Isolated(worker.Worker):
    """Runs cases in turn in a worker. `save` writes a case's file, which is there during its call."""

    def __init__(self, kernel: Kernel, conditions: Conditions, save: Callable[[Path, Case], None]) -> None:
        super().__init__()
        self._kernel, self._conditions, self._save = kernel, conditions, save
        self.survived: deque[Case] = deque()  # the latest cases that this process has returned from
        # torch's own kernels do not stop to tune themselves, so a hang need not cost the whole timeout.
        is_steady = kernel.reference and "compile" not in kernel.name
        self._slowest, self._least_patience = 0.0, _STEADY_PATIENCE if is_steady else conditions.timeout
        folder = Path(os.environ.get("ULPCHECK_DIR", ".ulpcheck")).absolute()
        self._pending, self._had_folder = folder / f"running-{uuid.uuid4().hex[:10]}.npz", folder.exists()

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        with suppress(OSError):
            self._pending.unlink(missing_ok=True)
            if not self._had_folder:
                self._pending.parent.rmdir()

    def __call__(self, case: Case, may_compile: bool = True, patient: bool = False) -> Outcome:
        if patient:  # a hang gets its second try in a fresh worker
            self.close()
        earlier = list(self.survived)
        outcome, error = self._attempt(case, may_compile, patient)
        if not (error or (earlier and outcome.has_died)):
            return outcome
        # Memory that one call corrupts may kill a later one, so only a fresh worker's death is proof.
        alone, again = self._attempt(case, patient=patient)
        if error and again:  # misuse shows in every worker
            raise again
        if alone.has_died:
            return alone
        deadline = time.monotonic() + _BLAMING_SECONDS
        for suspect in reversed(earlier):
            self.close()
            if time.monotonic() < deadline and (guilty := self._attempt(suspect)[0]).has_died:
                return replace(guilty, culprit=suspect)
        self.close()
        if outcome.retry:  # it was only given little time
            return alone
        doubt = "; it did not recur in a fresh worker, so it is by chance, or earlier calls corrupted memory"
        return replace(outcome, problems=[x._replace(message=x.message + doubt) for x in outcome.problems])

    def close(self) -> int | None:
        """The next case gets a fresh worker."""
        self.survived.clear()
        return super().close()

    def _attempt(self, case: Case, may_compile: bool = True, patient: bool = False) -> tuple[Outcome, Any]:
        """With any exception that escaped before the case had run to its end. The outcome is then a crash.

        A kernel's own exceptions are in its outcome. One that escapes is misuse, or comes of damage.
        """
        with suppress(OSError):  # a read-only folder must not stop the run
            self._save(self._pending, case)
        if not self.survived:
            try:
                self.call(_load, self._kernel, self._conditions, case.operator, timeout=_LOADING_SECONDS)
            except worker.Died as death:
                raise BadValue(f"loading the kernel {death}; check that its module can be imported") from None
        whole, patience = self._conditions.timeout, max(self._least_patience, _PATIENCE * self._slowest)
        timeout = whole if patient else min(whole, patience)
        started, steps = time.monotonic(), list[Any]()
        try:
            arguments = bare(case), may_compile, not self.survived
            outcome = self.call(_call, *arguments, timeout=timeout, on_progress=steps.append)
        except worker.Died as death:
            outcome = _ended(steps, death.cause, str(death))
            if death.cause == "hang":
                self._least_patience = _PATIENCE_AFTER_HANG
                outcome.retry = partial(self, case, patient=True) if timeout < whole else None
            return outcome, None
        except Exception as error:
            self.close()
            outcome = _ended(steps, "crash", f"left the worker broken ({type(error).__name__}: {error})")
            return outcome, None if _RETURNED in steps else error
        self._slowest = max(self._slowest, time.monotonic() - started)
        self.survived.append(case)
        held = sum(array.nbytes for each in self.survived for array in each.tensors.values())
        while held > _HISTORY_BYTES and len(self.survived) > 1:
            held -= sum(array.nbytes for array in self.survived.popleft().tensors.values())
        if outcome.broke_device:
            self.close()
        return outcome, None


def _ended(steps: list[Any], cause: str, words: str) -> Outcome:
    """Of a call whose worker told of these steps. If a pass has run before, the latest may be to blame."""
    passes = [each for each in steps if each in ("forward", "backward")] or ["forward"]
    direction, lead = "backward" if "backward" in passes else "forward", passes[-1]
    if steps[-1:] == [_STIRRING]:
        lead = f"{direction} corrupted memory: the process then"
    elif passes.count(lead) > 1:
        lead = f"when the case was run again, {lead}"
    first_run = steps[: steps.index(_RETURNED)] if _RETURNED in steps else steps
    configs = next((each for each in reversed(first_run) if isinstance(each, list)), [])
    return Outcome(problems=[Problem(cause, direction, f"{lead} {words}")], tuning=Tuning(ran=configs))


# The rest runs in the worker.

_loaded: dict[str, Any] = {}


def _load(kernel: Kernel, conditions: Conditions, operator: Operator) -> None:
    with kernel.context():  # which may load the compiler
        _loaded.update(caller=Caller(kernel, conditions.device, conditions.mutates), operator=operator)


def _call(case: Case, may_compile: bool, is_first: bool) -> Outcome:
    """A worker's first case may be on trial or replayed, so any damage that it does must show now."""
    caller: Caller = _loaded["caller"]
    caller.tell = _stirring_first if is_first else worker.progress
    outcome = caller(case := replace(case, operator=_loaded["operator"]), may_compile)
    if is_first and not outcome.broke_device:
        worker.progress(_RETURNED)
        caller(case, may_compile)
        _stir_heap()
    return outcome


def _stirring_first(step: str | list[str]) -> None:
    if isinstance(step, str):
        _stir_heap()
    worker.progress(step)


def _stir_heap() -> None:
    """Makes the allocator walk its lists, which is when it notices that they were overwritten."""
    worker.progress(_STIRRING)
    gc.collect(1)
    blocks = [np.empty(int(1.25**power), np.uint8) for power in range(12, 60) for _ in range(8)]
    del blocks[::2]
    blocks.clear()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
