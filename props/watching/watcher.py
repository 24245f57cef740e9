"""The dispatch mode that sees every ATen call, and hands each to the judge."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ulpcheck.errors import MISUSE, BadValue
from ulpcheck.oracles.contracts import Contract
from ulpcheck.props.kernel import devices
from ulpcheck.props.process import internals
from ulpcheck.props.references import aten
from ulpcheck.props.tracing import factories
from ulpcheck.props.tracing.overloads import described, tensors_in
from ulpcheck.props.watching import lossy, reading
from ulpcheck.props.watching.calls import CallJudge, Checked, Taken, taken
from ulpcheck.props.watching.nonfinite import NOT_FINITE, Origins, first_nonfinite
from ulpcheck.props.watching.places import OPTIMIZER, Place, Places
from ulpcheck.props.watching.sampling import Sampler

_PASS_ITS_MODULE = "pass its module in references="
# These have no arithmetic to judge.
_FILLING = ("fill_", "zero_", "_foreach_zero_", "bernoulli_", "normal_", "uniform_")
_IDLE = (*_FILLING, "_local_scalar_dense", "_amp_update_scale_")
_LIBRARIES = ("c10d", "_c10d_functional", "_dtensor", "fsdp", "profiler", "prim", "inductor")
# In the metadata of each of autograd's nodes that is judged with a module.
WITHIN_A_KERNEL = "ulpcheck"


class Omission(NamedTuple):
    reason: str  # why a call, or a part of one, was not judged
    is_needed: bool = False  # the step is then no pass


Event = Checked | lossy.Loss | Omission


class Watcher(internals.Onlooker):
    """Of one step. `tell` is called while the tensors still hold what the call made."""

    def __init__(self, contract: Contract, tell: Callable[[Place, Event], None], judge: CallJudge) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tell, self.judge, self.contract_on = tell, judge, cache(partial(devices.resolved, contract))
        self.places, self.losses, self.undo = Places(), lossy.Losses(), ExitStack()
        self.origins = Origins(self.places.weights, tell)
        self.open_kernels: list[torch.nn.Module] = []  # those with a reference whose forward is running
        self.module_sampler = Sampler(elements=2**18, operations=2**24)
        self._unwritten: WeakKeyDictionary[torch.UntypedStorage, Place] = WeakKeyDictionary()

    @contextmanager
    def watching(self, model: torch.nn.Module | None, on_module: Callable[[Any], None]) -> Iterator[None]:
        with self.undo:
            self.places.follow(model, self.undo, on_module)
            for name, buffer in () if model is None else model.named_buffers():
                self.losses.enter_rounded(buffer, f"the buffer {name}")
            with self:
                yield

    @contextmanager
    def noting(self, place: Place, is_needed: bool = False) -> Iterator[None]:
        """Whatever stops a call from being judged must not stop the step."""
        try:
            with internals.without_modes():
                yield
        except MISUSE as error:
            self.tell(place, Omission(str(error).partition("\n")[0], is_needed))
        except Exception as error:
            self.tell(place, Omission(f"ulpcheck could not follow it: {error!r}"[:200], is_needed=True))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return internals.hidden_from_dynamo(Watcher._dispatch)(self, function, types, args, kwargs or {})

    def _dispatch(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(map(reading.has_no_values, tensors_in([args, kwargs]))):
            return function(*args, **kwargs)
        if not set(types) <= {torch.Tensor, torch.nn.Parameter}:  # a subclass's own plain calls come here
            return NotImplemented
        node = internals.running_node()
        is_within = node is not None and WITHIN_A_KERNEL in node.metadata and not torch.is_grad_enabled()
        if self.open_kernels or is_within:
            return function(*args, **kwargs)
        if not hasattr(function, "overloadpacket"):  # such as flex_attention
            self.tell(self.places.here(function.name()), Omission(_PASS_ITS_MODULE))
        elif function.namespace in _LIBRARIES:
            self._take_unwritten([args, kwargs])
        else:
            place = self.places.here(aten.call_of(function).__name__, args)
            if not described(function).is_view:
                if not reading.is_capturing():
                    return self._call(place, function, args, kwargs)
                self.tell(place, Omission(reading.CAPTURED))
        return function(*args, **kwargs)

    def _call(self, place: Place, overload: Any, arguments: Any, keywords: Any) -> Any:
        function, name, calls = aten.call_of(overload), place.call, list[Taken]()
        given = function.by_name(arguments, keywords)
        is_factory = name in _IDLE or factories.is_factory(name, arguments)
        has_floats = any(each.is_floating_point() for each in tensors_in(given))
        with self.noting(place):
            if name == "_local_scalar_dense":
                self.origins.enter_item(place, arguments[0])
            elif name == "ones_like" and arguments[0].requires_grad and arguments[0].numel() == 1:
                self.origins.enter_loss(place, arguments[0])  # autograd makes a loss's first gradient so
            elif not is_factory and (has_floats or name == "_to_copy"):
                # Memory that no call wrote to was filled by a kernel of another kind, such as Triton's.
                for made in self._take_unwritten([x for n, x in given.items() if n not in function.written]):
                    self.tell(made._replace(call="code that torch cannot see"), Omission(_PASS_ITS_MODULE))
                calls = list(taken(function, given))
        result = overload(*arguments, **keywords)
        if any(map(reading.has_no_values, tensors_in(result))):
            return result
        with self.noting(place):
            self._take_unwritten([result, [given.get(each) for each in function.written]])
            for each in reading.dense(result) if is_factory else ():
                self._enter_filled(place, arguments, each)
        for call in calls:
            parameter = self.places.parameter(call.real) if len(calls) > 1 else ""
            with self.noting(own := place._replace(module=parameter or place.module)):
                call.finish(result)
                if any(each.numel() for each in call.made):
                    self._enter(own, call, has_floats)
        return result

    def _enter(self, place: Place, call: Taken, has_floats: bool) -> None:
        if any(each.layout is not torch.strided for each in tensors_in([call.real, call.made])):
            raise BadValue("sparse tensors are not supported")
        operands = self.origins.of(call.real)
        is_finite = all(x.most < math.inf for x in operands)
        has_masks = any(x.least == -math.inf for x in operands)
        is_weight = internals.storage_key(call.made[0]) in self.places.weights
        is_update = is_weight and place.direction == OPTIMIZER
        if is_finite and not has_masks and (loss := self.losses.of_the_values(call, is_update)):
            self.tell(place, loss)
        self.losses.enter(call, place)
        self.origins.enter(place, call.real, call.made, call.given)
        if not has_floats:
            return
        if not is_finite:
            raise BadValue(NOT_FINITE)
        for number, result in enumerate(call.made):
            if any(each.is_spoiled for each in self.origins.of(result)):
                call.look_at(number, first_nonfinite(result))
        contract = self.contract_on(call.made[0].device)
        checked = self.judge.in_its_thread(self.judge.check, call, contract, has_masks)
        self.tell(place, checked)
        if not (checked.is_wrong or checked.known):
            for loss in lossy.of_the_errors(checked, place.direction):
                self.tell(place, loss)

    def _enter_filled(self, place: Place, arguments: Any, made: torch.Tensor) -> None:
        self.origins.enter_filled(made)
        if loss := self.losses.of_a_factory(place, arguments, made):
            self.tell(place, loss)
        if "empty" in place.call and made.numel() and made.is_floating_point():
            self._unwritten[made.untyped_storage()] = place

    def _take_unwritten(self, tensors: Any) -> list[Place]:
        """Where those of them were made that no call has touched since. From now on one has."""
        storages = [each.untyped_storage() for each in reading.dense(tensors)] if self._unwritten else []
        return [self._unwritten.pop(each) for each in storages if each in self._unwritten]
