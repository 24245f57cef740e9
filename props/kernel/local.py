"""A kernel in this process: which checks each case gets, and the further calls that name a fault's cause."""

import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import CodeType
from typing import Any

from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.scanning import has_nan
from ulpcheck.props.cases.states import USUAL
from ulpcheck.props.kernel import autotuning, devices, dynamo, guards, triton
from ulpcheck.props.kernel.allocations import Allocations, native_poison
from ulpcheck.props.kernel.outcome import Compilation, Outcome
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.kernel.training import perform
from ulpcheck.props.process import internals

# Guarding allocations costs microseconds for each torch function. A kernel that calls more than this many
# is a loop in Python, so cases as large as that one go without.
_MOST_CALLS = 1000
# A NaN is lost in a comparison, so some cases that show none are run with the other poison too.
_FIRST_PROBES, _PROBE_INTERVAL = 4, 16
# Deterministic mode changes a GPU's choice of algorithm, so only one seed in so many gets it there.
_DETERMINISTIC_INTERVAL = 4
# A call sets switches that all threads share, and must find them as it left them.
_ONE_AT_A_TIME = threading.RLock()


class Caller(AbstractContextManager["Caller"]):
    """Use it in a `with` block, which drops the graphs that it made torch.compile keep."""

    def __init__(self, kernel: Kernel, device: str, mutates: Sequence[str]) -> None:
        self._kernel, self._device, self._mutates = kernel, devices.available(device), mutates
        self._cases = self._calls = 0  # calls of torch's functions, in the kernel's last call
        self._guards_below = 0 if kernel.reference else math.inf  # elements; torch allocates in C++
        self._is_compiled = self._is_broken = self._has_misread = False
        self._codes: set[CodeType] = set()
        # It is told of each pass before it runs, and likewise of the configs that the autotuners have taken.
        self.tell: Callable[[str | list[str]], None] = lambda step: None

    def __exit__(self, *exception: object) -> None:
        dynamo.forget(self._codes)

    def __call__(self, case: Case, may_compile: bool = True) -> Outcome:
        run = partial(self._watched, case, may_compile)
        # The probe of a vast case comes first and leaves only digests, so that one result is held at a time.
        probed = run(guards.everywhere(case)).digests() if case.is_vast and self._is_due(case) else None
        outcome = run()
        if outcome.exception and self._guards(case) and not self._is_broken:
            # A guarded tensor cannot grow in C++, for instance. A kernel that raises by chance still fails.
            plain = run(guard=False)
            return plain if not plain.exception and run().exception else outcome
        if self._should_probe(case, outcome) and not (probed and probed == outcome.digests()):
            misreads = guards.misreads(case, outcome.outputs, lambda large: run(large).outputs)
            outcome.problems += misreads
            self._has_misread |= bool(misreads)
        is_repeated = case.state.order or case.state.tuning
        if self._calls > _MOST_CALLS and not is_repeated and not outcome.problems:
            self._guards_below = case.elements
        self._cases += 1
        return outcome

    def _watched(
        self, case: Case, may_compile: bool, large: Collection[str] = (), guard: bool = True
    ) -> Outcome:
        """A call is made again if the kernel imports something that must be hooked."""
        while True:
            with _ONE_AT_A_TIME, self._kernel.context():
                hooked = [each.is_ready for each in internals.HOOKS]
                outcome = self.attempt(case, large, guard and self._guards(case), may_compile)
            if self._is_broken or hooked == [each.is_ready for each in internals.HOOKS]:
                return outcome

    def attempt(self, case: Case, large: Collection[str], guard: bool, may_compile: bool = True) -> Outcome:
        """One call. Guards and deterministic mode would change what torch.compile builds: it gets neither."""
        if self._is_broken:
            return Outcome(skipped="an earlier case left the device or the group unusable")
        is_large = guards.FRESH in large
        allocations = Allocations(is_large) if guard and not self._is_compiled else None
        # One that turns out to be compiled is begun again, unless that would leave other ranks waiting.
        watch = dynamo.Watch(self._is_compiled or bool(self._kernel.shared), may_compile)
        is_chosen = case.recipe is not None and case.recipe.seed % _DETERMINISTIC_INTERVAL == 1
        is_native = not (is_large or self._is_compiled) and (self._device.type == "cpu" or is_chosen)
        start, checks = time.monotonic(), {"large": large, "allocations": allocations, "begin": self.tell}
        try:
            with (
                autotuning.configured(case, self.tell) as tuning,
                watch.watching(),
                triton.launches() as launched,
                native_poison(self._device) if is_native else nullcontext(),
            ):
                outcome = self._pass_isolate_true_to_survive_a_crash(case, checks)
        except dynamo.Interrupted:
            if self._is_compiled:
                return Outcome(skipped=dynamo.LEFT_OUT)
            self._is_compiled = True
            return self.attempt(case, large, guard, may_compile)
        finally:
            self._codes.update(watch.compiled)
        self._is_broken, outcome.interpreted, outcome.tuning = outcome.broke_device, bool(launched), tuning
        if watch.entries:
            self._is_compiled = True
            outcome.compilation = Compilation(bool(watch.compiled), watch.eager)
        self._calls = allocations.calls if allocations else 0
        outcome.elements_made = allocations.elements if allocations else 0
        outcome.seconds = time.monotonic() - start
        return outcome

    def _pass_isolate_true_to_survive_a_crash(self, case: Case, checks: dict[str, Any]) -> Outcome:
        """After a segfault pytest shows nothing but the names of the functions that were running."""
        return perform(self._kernel, case, self._device, self._mutates, **checks)

    def _guards(self, case: Case) -> bool:
        is_affordable = self._has_misread or case.elements < self._guards_below
        return is_affordable and not self._is_compiled and not internals.GUARDING.loss

    def _should_probe(self, case: Case, outcome: Outcome) -> bool:
        if self._kernel.reference or not outcome.outputs or outcome.exception:
            return False
        return self._is_due(case) or self._has_misread or any(map(has_nan, outcome.outputs.values()))

    def _is_due(self, case: Case) -> bool:
        is_its_turn = self._cases < _FIRST_PROBES or not self._cases % _PROBE_INTERVAL
        return is_its_turn and case.state == USUAL and not self._kernel.reference
