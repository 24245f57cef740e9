"""How a kernel was called on one case, and what came of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ulpcheck.errors import listed
from ulpcheck.oracles.contracts import STANDARD, Contract
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases import scanning
from ulpcheck.props.cases.case import Case
from ulpcheck.props.kernel.autotuning import Tuning

Digests = dict[str, tuple[Shape, int]]
FATAL = ("crash", "hang")


class Problem(NamedTuple):
    """One way in which a call was wrong. `subject` is a tensor, an output, "forward" or "backward"."""

    cause: str  # "value", "exception", "shape", "dtype", "stray write", "unwritten", "crash", "hang", ...
    subject: str
    message: str


class Compilation(NamedTuple):
    is_new: bool  # the call compiled something
    eager: str | None  # why it ran as plain Python all the same


@dataclass
class Outcome:
    outputs: dict[str, Array] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    skipped: str | None = None  # why the case says nothing about the kernel
    warning: str | None = None  # of something that the kernel may do on purpose
    is_refused: bool = False  # by the kernel's own assert, ValueError or NotImplementedError
    has_gradient: bool = True
    cut: tuple[str, ...] = ()  # outputs that carry none, though they are given one from upstream
    absent: tuple[str, ...] = ()  # gradients that it did not give, whose outputs are zeros
    is_repeated: bool = False  # all the case's `repeats` gave the same results
    masks: tuple[Array, ...] | None = None  # that its dropouts kept
    device: str = "cpu"
    broke_device: bool = False  # nothing more can run on it in that process
    compilation: Compilation | None = None  # if the kernel went through torch.compile
    interpreted: bool = False  # it launched a kernel in Triton's interpreter
    tuning: Tuning = field(default_factory=Tuning)  # if it has autotuned Triton kernels
    elements_made: int = 0  # in all the results of torch's functions, where those were watched
    seconds: float = 0
    ranks: tuple[int, ...] = ()  # of a group, on which it came about
    others: "tuple[Outcome, ...]" = ()  # those of its other ranks, where they differ
    culprit: Case | None = None  # an earlier case that this is the outcome of: it corrupted the worker
    retry: "Callable[[], Outcome] | None" = None  # for a hang that was not given the whole timeout

    @property
    def exception(self) -> str:
        """The first line of what the kernel raised, if it did."""
        return next((x.message.partition("\n")[0] for x in self.problems if x.cause == "exception"), "")

    @property
    def has_died(self) -> bool:
        return any(each.cause in FATAL for each in self.problems)

    def digests(self) -> Digests:
        return {name: (each.shape, scanning.checksum(each)) for name, each in self.outputs.items()}


def named_ranks(ranks: Sequence[int]) -> str:
    return listed([f"rank {each}" for each in ranks])


@dataclass(frozen=True)
class Conditions:
    """How a case was run. A token keeps these beside the recipe, so that a replay runs it the same way."""

    contract: Contract = STANDARD
    device: str = "cpu"
    fixed: tuple[str, ...] = ()  # arguments that a kernel may have built in
    vary: tuple[str, ...] = ()
    mutates: tuple[str, ...] = ()
    isolate: bool = False
    timeout: float = 60.0
    reference: str = ""  # which of torch's kernels, if it was one
