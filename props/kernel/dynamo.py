"""Watching torch.compile: whether compiled code really ran, and how many graphs a run may cost.

torch has no public way to tell, so for the length of a call two of Dynamo's functions are wrapped. Should a
release stop calling the first from a graph, compiled kernels become inconclusive; they never pass unseen.
"""

import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.states import USUAL, State
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.process.internals import COMPILING

LEFT_OUT = "it needed too many compiled graphs; raise examples, or narrow shape, layouts and fixed"

# A run of n cases may compile _FIRST_GRAPHS + sqrt(n) times. Graphs are released as the run goes on, or its
# first few kinds of case would take them all. Shrinking gets some more, and so does each new trait.
_FIRST_GRAPHS, _SHRINKING_GRAPHS = 4, 12
# So many other states of training get a graph each. The rest run only where they fit one.
_STATE_GRAPHS = 5
_NO_LIMIT = {"cache_size_limit": 10**6, "accumulated_cache_size_limit": 10**6}
_GRAPH_PREFIX = "__compiled_fn"  # of each graph's name, in the code that calls it


class Interrupted(BaseException):
    """Leaves the kernel's call. Dynamo would take an Exception for a reason to run eager."""


@dataclass
class Watch:
    """One call of a kernel. It is interrupted if it does what it may not."""

    may_enter: bool = True
    may_compile: bool = True
    entries: list[int] = field(default_factory=list)  # for each call of a compiled function, the graphs run
    compiled: list[CodeType] = field(default_factory=list)
    error: str | None = None  # that Dynamo hid by running eager

    @property
    def eager(self) -> str | None:
        """Why some compiled function ran as plain Python, if one did."""
        return self.error or (None if all(self.entries) else "no compiled graph was called")

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            COMPILING.wrapping("eval_frame._callback_from_stance", self._switching),
            COMPILING.wrapping("convert_frame._compile", self._compiling),
            COMPILING.find("config").patch(**_NO_LIMIT) if COMPILING.is_ready else nullcontext(),
        ):
            yield

    def _switching(self, switch: Callable[[Any], Any], callback: Any) -> Any:
        """Dynamo turns itself on for a compiled function, and off for each graph that it made of one."""
        wrapper, *outer = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(2))]
        if callback is None:
            names = (name for code in outer for name in code.co_names)
            if self.entries and any(name.startswith(_GRAPH_PREFIX) for name in names):
                self.entries[-1] += 1
        elif wrapper not in outer:
            self.entries.append(0)
            if not self.may_enter:
                raise Interrupted
        return switch(callback)

    def _compiling(
        self, compile: Callable[..., Any], code: CodeType, *arguments: Any, **keywords: Any
    ) -> Any:
        if not self.may_compile:
            raise Interrupted
        self.compiled.append(code)
        try:
            return compile(code, *arguments, **keywords)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:200]
            is_unsupported = isinstance(error, COMPILING.find("exc.Unsupported", "exc.UserError"))
            is_graph_break = is_unsupported and "limit" not in reason.lower()
            if not is_graph_break:
                self.error = f"{type(error).__name__}: {reason}"
            raise


def forget(codes: set[CodeType]) -> None:
    """With the limit back, a function that kept a run's graphs would run eager for every new shape."""
    for code in codes:
        COMPILING.find("eval_frame.remove_from_cache")(code)


@dataclass
class Compilations:
    """A run's account of compiled code."""

    cases: int = 0
    compiled: int = 0  # cases that ran as compiled code
    graphs: int = 0  # cases that needed compiling
    traits: set[tuple[str, Any]] = field(default_factory=set)  # of the cases that were not left out
    eager: list[str] = field(default_factory=list)
    has_failed: bool = False
    states: set[State] = field(default_factory=set)  # that got a graph
    states_left_out: int = 0

    def may_compile(self, case: Case) -> bool:
        allowed = _FIRST_GRAPHS + math.isqrt(self.cases) + _SHRINKING_GRAPHS * self.has_failed
        if case.state != USUAL and not self.has_failed:
            return len(self.states) < _STATE_GRAPHS and _guarded(case.state) not in self.states
        return self.graphs - len(self.states) < allowed or not _traits(case) <= self.traits

    def enter(self, case: Case, outcome: Outcome) -> None:
        if case.state != USUAL:  # a kernel may run eager there on purpose
            self.states_left_out += outcome.skipped == LEFT_OUT
            if outcome.compilation and outcome.compilation.is_new:
                self.graphs += 1
                self.states |= set() if self.has_failed else {_guarded(case.state)}
            return
        self.cases += 1
        if outcome.compilation:
            self.graphs += outcome.compilation.is_new
            self.traits |= _traits(case)
            if not any(array.size for array in outcome.outputs.values()):
                return  # an early return for an empty tensor has nothing to compile
            if outcome.compilation.eager:
                self.eager.append(outcome.compilation.eager)
            else:
                self.compiled += 1

    @property
    def notes(self) -> Iterator[str]:
        if count := self.compiled:
            yield f"torch.compile: compiled code ran in {count} case(s), from {self.graphs} compilation(s)"
        if count := self.states_left_out:
            yield f"warning: torch.compile: {count} call(s) in other states were left out"

    @property
    def doubt(self) -> str | None:
        if not self.eager:
            return None
        return (
            f"torch.compile fell back to eager in {len(self.eager)} case(s) ({self.eager[0]}), which say "
            "nothing of compiled code; call torch.compiler.reset() first, and compile with fullgraph=True"
        )


def _guarded(state: State) -> State:
    """As much of a state as a graph depends on."""
    return State(state.mode, state.frozen, out="contiguous" if state.has_out else "")


def _traits(case: Case) -> set[tuple[str, Any]]:
    """What a run must not leave out altogether: each layout, and each value of a flag or a word."""
    named = {**case.options, **case.operator.facts(case)}
    layouts = {("layout", each.layout) for each in case.recipe.tensors.values()} if case.recipe else set()
    return layouts | {(name, value) for name, value in named.items() if isinstance(value, bool | str)}
