"""The dispatch mode that sees every ATen call, and hands each to the judge."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

import torch

from ulpcheck.errors import MISUSE, BadValue
from ulpcheck.oracles.contracts import Contract
from ulpcheck.props import subnormals
from ulpcheck.props.kernel import devices
from ulpcheck.props.process import internals
from ulpcheck.props.references import aten
from ulpcheck.props.tracing import factories
from ulpcheck.props.tracing.overloads import described, tensors_in
from ulpcheck.props.watching import lossy, reading
from ulpcheck.props.watching.calls import THREAD, CallJudge, Checked, Taken, taken
from ulpcheck.props.watching.nonfinite import NOT_FINITE, Origins, first_nonfinite
from ulpcheck.props.watching.places import OPTIMIZER, Place, Places

T = TypeVar("T")

UNSEEN = "code that torch cannot see"
_PASS_ITS_MODULE = "pass its module in references="
# These have no arithmetic to judge.
_IDLE = (
    "fill_",
    "zero_",
    "_foreach_zero_",
    "_local_scalar_dense",
    "bernoulli_",
    "normal_",
    "uniform_",
    "_amp_update_scale_",
)
_LIBRARIES = ("c10d", "_c10d_functional", "_dtensor", "fsdp", "profiler", "prim", "inductor")
# In the metadata of each of autograd's nodes that is judged with a module.
WITHIN_A_KERNEL = "ulpcheck"


class Listener(Protocol):
    """It is called while the tensors still hold what the call made."""

    def checked(self, place: Place, checked: Checked) -> None: ...

    def lossy(self, place: Place, call: str, loss: lossy.Loss) -> None: ...

    def unjudged(self, place: Place, call: str, reason: str) -> None: ...


class Watcher(internals.Onlooker):
    def __init__(
        self, model: torch.nn.Module | None, contract: Contract, listener: Listener, judge: CallJudge
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.places, self.losses, self.listener = Places(model), lossy.Losses(), listener
        self.is_within_a_kernel = False
        self.origins = Origins(self.places.weights)
        self.doubt: str | None = None
        self._contract, self.judge, self._contracts = contract, judge, dict[torch.device, Contract]()
        self._eps: WeakKeyDictionary[torch.UntypedStorage, float] = WeakKeyDictionary()
        self._unwritten: WeakKeyDictionary[torch.UntypedStorage, Place] = WeakKeyDictionary()

    @contextmanager
    def watching(self, undo: ExitStack) -> Iterator[None]:
        self.places.follow(undo, self.is_judging)
        for module, path in self.places.paths.items():
            for name, buffer in module.named_buffers(path, recurse=False):
                self.losses.enter_rounded(buffer, f"the buffer {name}")
        with self:
            yield

    def is_judging(self) -> bool:
        return threading.current_thread().name.startswith(THREAD)

    def contract_on(self, device: torch.device) -> Contract:
        if device not in self._contracts:
            self._contracts[device] = devices.resolved(self._contract, device)
        return self._contracts[device]

    def in_its_thread(self, work: Callable[[], T]) -> T:
        """That has none of the watched code's modes, hooks or autocast."""

        def alone() -> T:
            # A hook may be waiting for this on a device's thread, which would then never run a backward pass.
            with subnormals.keeping_subnormals(), torch.autograd.set_multithreading_enabled(False):
                return work()

        return self.judge.thread.submit(alone).result()

    @contextmanager
    def noting(self, place: Place, name: str, is_needed: bool = False) -> Iterator[None]:
        """Whatever stops a call from being judged must not stop the step."""
        try:
            with internals.without_modes():
                yield
        except MISUSE as error:
            self.leave_out(place, name, str(error).partition("\n")[0], is_needed)
        except Exception as error:
            self.leave_out(place, name, f"ulpcheck could not follow it: {error!r}"[:200], is_needed=True)

    def leave_out(self, place: Place, name: str, reason: str, is_needed: bool) -> None:
        """Without a call that `is_needed`, the step is no pass."""
        self.listener.unjudged(place, name, reason)
        if is_needed and not self.doubt:
            self.doubt = f"{name} in {place.module or 'the top level'} could not be judged: {reason}"

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return internals.hidden_from_dynamo(Watcher._dispatch)(self, function, types, args, kwargs or {})

    def _dispatch(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(map(reading.has_no_values, tensors_in([args, kwargs]))):
            return function(*args, **kwargs)
        if not set(types) <= {torch.Tensor, torch.nn.Parameter}:  # a subclass's own plain calls come here
            return NotImplemented
        node = internals.running_node()
        is_within = node is not None and WITHIN_A_KERNEL in node.metadata
        if self.is_within_a_kernel or (is_within and not torch.is_grad_enabled()):
            return function(*args, **kwargs)
        if not hasattr(function, "overloadpacket"):  # such as flex_attention
            self.listener.unjudged(self.places.here(), function.name(), _PASS_ITS_MODULE)
            return function(*args, **kwargs)
        if function.namespace in _LIBRARIES:
            self._mark_written([args, kwargs])
            return function(*args, **kwargs)
        place = self.places.here(args)
        if described(function).is_view:
            return function(*args, **kwargs)
        if reading.is_capturing():
            self.leave_out(place, described(function).name, reading.CAPTURED, is_needed=False)
            return function(*args, **kwargs)
        return self._call(place, function, args, kwargs)

    def _call(self, place: Place, overload: Any, arguments: Any, keywords: Any) -> Any:
        function, calls = aten.call_of(overload), list[Taken]()
        name, given = function.__name__, function.by_name(arguments, keywords)
        is_factory = name in _IDLE or factories.is_factory(name, arguments) or name.endswith("_like")
        has_floats = any(each.is_floating_point() for each in tensors_in(given))
        if name in ("ones_like", "_local_scalar_dense") and has_floats and arguments[0].numel() == 1:
            with self.noting(place, name):
                if name == "_local_scalar_dense":
                    self.origins.enter_item(place, arguments[0])
                elif arguments[0].requires_grad:  # autograd makes a loss's first gradient so
                    self.origins.enter_loss(place, arguments[0])
        if not is_factory and (has_floats or name == "_to_copy"):
            with self.noting(place, name):
                self._notice_unseen([x for key, x in given.items() if key not in function.written])
                calls = list(taken(function, given))
        result = overload(*arguments, **keywords)
        if any(map(reading.has_no_values, tensors_in(result))):
            return result
        with self.noting(place, name):
            self._mark_written([result, [given.get(each) for each in function.written]])
            if is_factory:
                self._made(place, name, arguments, result)
        for call in calls:
            own = place._replace(module=self.places.parameter(call.real)) if len(calls) > 1 else place
            with self.noting(own, name):
                call.finish(result)
                self._finish(own if own.module else place, call, has_floats)
        return result

    def _finish(self, place: Place, call: Taken, has_floats: bool) -> None:
        if not any(each.numel() for each in call.made):
            return
        if any(each.layout is not torch.strided for each in tensors_in([call.real, call.made])):
            raise BadValue("sparse tensors are not supported")
        tags = [self.losses.tag(each) for each in tensors_in(call.real)]
        is_update = place.direction == OPTIMIZER and any(
            internals.storage_key(each) in self.places.weights for each in call.made[:1]
        )
        for loss in list(self.losses.of_the_values(call, place, is_update)):
            self.listener.lossy(place, call.name, loss)
        floats = {at: each for at, each in enumerate(call.made) if each.is_floating_point() and each.numel()}
        spoiled = {at: self.losses.tag(each).is_spoiled for at, each in floats.items()}
        self.origins.enter(place, call.name, call.real, [(floats[at], spoiled[at]) for at in floats])
        if not has_floats:
            return
        if "eps" in call.given and len(call.made) > 1:
            self._eps[call.made[-1].untyped_storage()] = call.given["eps"]
        if not all(each.most < math.inf for each in tags):
            raise BadValue(NOT_FINITE)
        for at in [at for at in floats if spoiled[at]]:
            call.look_at(at, first_nonfinite(floats[at]))
        eps = self._eps.get(call.real["rstd"].untyped_storage()) if "rstd" in call.real else None
        contract, has_masks = self.contract_on(call.made[0].device), any(x.least == -math.inf for x in tags)
        checked = self.in_its_thread(lambda: self.judge.check(call, contract, eps, has_masks))
        self.listener.checked(place, checked)
        for loss in (
            [] if checked.is_wrong or checked.known else lossy.of_the_errors(checked, place.direction)
        ):
            self.listener.lossy(place, call.name, loss)

    def _made(self, place: Place, name: str, arguments: Any, result: Any) -> None:
        for each in _dense(result):
            self.losses.forget(each)
            if "empty" in name and each.numel() and each.is_floating_point():
                self._unwritten[each.untyped_storage()] = place
        if name == "arange" and result.is_floating_point():
            exact = torch.arange(*arguments, dtype=torch.float64, device="cpu")
            for loss in lossy.of_integers(exact, reading.borrowed(result)):
                self.listener.lossy(place, name, loss)
                self.losses.enter_rounded(result, f"the result of arange{place.line}")

    def _mark_written(self, tensors: Any) -> None:
        for each in _dense(tensors) if self._unwritten else ():
            self._unwritten.pop(each.untyped_storage(), None)

    def _notice_unseen(self, read: Any) -> None:
        """Memory that no call wrote to was filled by a kernel of another kind, such as Triton's."""
        for each in _dense(read) if self._unwritten else ():
            if place := self._unwritten.pop(each.untyped_storage(), None):
                self.listener.unjudged(place, UNSEEN, _PASS_ITS_MODULE)


def _dense(tensors: Any) -> Iterator[torch.Tensor]:
    return (each for each in tensors_in(tensors) if each.layout is torch.strided)
