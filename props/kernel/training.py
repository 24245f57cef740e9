"""A case in its state of training: its own two passes, and those of any other call around them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from ulpcheck.errors import BadType
from ulpcheck.props import subnormals
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.states import OVERLAPPING, USUAL
from ulpcheck.props.kernel.allocations import Allocations
from ulpcheck.props.kernel.call import Call, KernelRaised
from ulpcheck.props.kernel.devices import current_device
from ulpcheck.props.kernel.guards import Poison
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.kernel.passes import recording_gradients
from ulpcheck.props.kernel.problems import REUSED, REUSED_GRADIENT, REUSED_OUTPUT
from ulpcheck.props.kernel.seeding import restoring_generators, seed_all
from ulpcheck.props.kernel.signature import Kernel


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """Leaving inference mode turns autograd's threads back on, which `watch` may have turned off."""
    has_threads = torch.autograd.is_multithreading_enabled()
    with (
        recording_gradients(),
        torch.autograd.set_multithreading_enabled(has_threads),
        current_device(device),
    ):
        yield


def perform(
    kernel: Kernel,
    case: Case,
    device: torch.device,
    mutates: Sequence[str] = (),
    poison: Poison = Poison(),  # noqa: B008
    allocations: Allocations | None = None,
    begin: Callable[[str], None] = lambda direction: None,
    within: AbstractContextManager[Any] = nullcontext(),  # noqa: B008
) -> Outcome:
    """`allocations` guards what the kernel makes, and it runs `within` that. `begin` is told of each pass."""
    generators = restoring_generators(device) if case.recipe and case.recipe.is_seeded else nullcontext()
    with training_on(device), subnormals.flushing(subnormals.are_flushed()), generators:
        own = Call(kernel, case, device, mutates, poison, allocations, begin, within)
        try:
            with kernel.stateful.restoring() if kernel.stateful else nullcontext():
                return _in_order(own, case)
        except KernelRaised as blamed:
            return own.refusal(*blamed.args)
        except BadType as misuse:
            if case.state == USUAL:
                raise
            return Outcome(skipped=str(misuse).partition(";")[0])


def _in_order(own: Call, case: Case) -> Outcome:
    if case.repeats:
        return _repeated(own, case)
    order = case.state.order
    if order in OVERLAPPING:
        return _overlapping(own, own.beside(case.other()), is_first=order == "nested")
    with own.keeping_state():
        if order == "changed":
            own.call_earlier(case.other())
        own.call_in_a_row()
        own.forward()
        if order == "again":
            own.retaining_backward(case.other())
        own.backward()
    return own.finish()


def _repeated(own: Call, case: Case) -> Outcome:
    """Forward alone, after one seed."""
    assert case.recipe is not None
    seed_all(case.recipe.seed)
    own.forward()
    outcome = own.finish()

    def gives_the_same(later: Call) -> bool:
        later.forward()
        return later.finish().digests() == outcome.digests()

    outcome.is_repeated = all(gives_the_same(replace(own)) for _ in range(case.repeats))
    return outcome


def _overlapping(own: Call, other: Call, is_first: bool) -> Outcome:
    """A kernel that hands out one buffer twice serves one call at a time, as a CUDA graph does."""
    first, second = (own, other) if is_first else (other, own)
    first.forward()
    try:
        second.forward()
    except KernelRaised:
        with suppress(KernelRaised):  # one that refuses a second call must be left ready for the next
            first.resume()
        raise
    if (is_reused := bool(first.changed_results("forward"))) or first.shares_results(second):
        with suppress(KernelRaised):
            other.resume()
            own.resume()
        return Outcome(warning=REUSED_OUTPUT if is_reused else None, skipped=REUSED)
    other.resume()
    own.resume()
    outcome = own.finish()
    outcome.warning = REUSED_GRADIENT if other.changed_results("backward") else None
    return outcome
