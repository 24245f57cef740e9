"""A case in its state of training: its own two passes, and those of any other call around them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ulpcheck.errors import BadType
from ulpcheck.props import subnormals
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.states import OVERLAPPING, USUAL
from ulpcheck.props.kernel.call import Call, KernelRaised
from ulpcheck.props.kernel.devices import current_device
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.kernel.passes import may_overwrite
from ulpcheck.props.kernel.problems import REUSED, REUSED_GRADIENT, REUSED_OUTPUT
from ulpcheck.props.kernel.seeding import restoring_generators, seed_all
from ulpcheck.props.kernel.signature import Kernel


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """Records gradients, whatever mode the caller is in. Tensors for a kernel must be made within it too."""
    # Leaving inference mode turns autograd's threads back on, which `watch` may have turned off.
    has_threads = torch.autograd.is_multithreading_enabled()
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(has_threads),
        current_device(device),
    ):
        yield


class Other(NamedTuple):
    """A call that a state of training sets beside the case's own. Its results are not judged."""

    case: Case
    shared: Collection[str]  # the tensors that are the same objects in both
    refilled: Collection[str] = ()  # those of them that hold its numbers while it runs


def other_calls(case: Case, mutates: Collection[str]) -> list[Other]:
    order = case.state.order
    same = [name for name in case.inputs if base_name(name) not in case.state.differing]
    kept = [name for name in same if not may_overwrite(case, name, mutates)]
    if order == "changed":
        return [Other(case.other(), case.tensors, [name for name in case.tensors if name not in kept])]
    if order == "again":
        return [Other(case.other(), case.inputs)]
    if order in OVERLAPPING:
        return [Other(case.other(), [] if case.state.other else kept)]
    return [Other(each, case.held, case.refilled) for each in case.earlier]


def perform(
    kernel: Kernel, case: Case, device: torch.device, mutates: Sequence[str], **checks: Any
) -> Outcome:
    """`checks` are further fields of the Call."""
    generators = restoring_generators(device) if case.recipe and case.recipe.is_seeded else nullcontext()
    with training_on(device), subnormals.flushing(subnormals.are_flushed()), generators:
        own = Call(kernel, case, device, mutates, **checks)
        try:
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
    order, others = case.state.order, other_calls(case, own.mutates)
    if order in OVERLAPPING:
        return _overlapping(own, own.beside(others[0].case, others[0].shared), is_first=order == "nested")
    with own.keeping_state():
        for earlier, shared, refilled in [] if order == "again" else others:
            own.refill(earlier, refilled)
            call = own.beside(earlier, shared)
            call.forward()
            call.backward()
            own.refill(case, refilled)
            torch.clear_autocast_cache()  # torch's own stale copy, if the whole run is under autocast
        own.forward()
        if order == "again":
            own.backward(unseen=own.beside(others[0].case, others[0].shared))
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
