"""One ATen call: taking what is needed of its tensors while they hold it, and judging that."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import LOOSE, Contract
from ulpcheck.oracles.formats import Shape
from ulpcheck.props import operators, subnormals
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.process.internals import storage_key
from ulpcheck.props.references import aten
from ulpcheck.props.references.aten import AtenCall
from ulpcheck.props.tracing.overloads import described, mapped, tensors_in
from ulpcheck.props.verdicts.account import Account
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.verdicts.ordinary import spread_over
from ulpcheck.props.watching import built_in, dropout
from ulpcheck.props.watching.reading import THREAD, borrowed, dense
from ulpcheck.props.watching.sampling import Position, Sampler

T = TypeVar("T")

ELEMENTS, OPERATIONS = 2048, 2**20  # of one call's sample
_END = 64  # elements at each end of an elementwise call, which its sample always has
_ATTENTIONS = ("_attention", "_attention_forward")
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"
_ON_LISTS = ("_fused_adamw_", "_fused_adam_", _UNSCALING)  # beside the `_foreach` calls, and pointwise
# Their tags do not say so.
_POINTWISE = ("_to_copy", "copy_", "masked_fill_", "native_dropout", "gelu", "gelu_backward")
_OF_WHOLE_MEMBERS = ("_foreach_norm", "_foreach_max", "_foreach_powsum")


@dataclass
class Checked:
    """The `judgement` may be of a part of the `case`."""

    case: Case
    outcome: Outcome
    judgement: Judgement
    elements: int  # of all its results, judged or not
    known: list[KnownFault] = field(default_factory=list)
    is_unfused: bool = False  # it is right if it may round each of its own steps to storage

    @property
    def is_wrong(self) -> bool:
        return bool(self.judgement.problems) and not (self.known or self.is_unfused)


class Taken:
    """A call, or one member's of a call on lists. Make it before the call runs, and then `finish` it."""

    def __init__(self, function: AtenCall, given: Mapping[str, Any], member: int | None) -> None:
        self.function, self.name, self._member, self._whole = function, function.__name__, member, given
        self.plain_name = self.name.removeprefix("_foreach_").strip("_")
        # Attention's saved logsumexp is the kernel's own affair: it is padded, and holds infinities.
        self._is_attention = self.name.removesuffix("_backward").endswith(_ATTENTIONS)
        self.real = given = {n: x for n, x in given.items() if not (self._is_attention and n == "logsumexp")}
        self.is_pointwise = _is_pointwise(function.overload)
        self._shape = np.broadcast_shapes(*(x.shape for x in tensors_in(given))) if self.is_pointwise else ()
        self._cut = _scattered(self._shape) if math.prod(self._shape) > ELEMENTS else borrowed
        self.suspects: dict[Shape, Position] = {}  # by the shape of their result
        self.given = {name: mapped(self._cut, each) for name, each in given.items()}
        written = set(map(storage_key, dense([given.get(name) for name in function.written])))
        for name, operand in given.items():  # any may be the one that is written to, as in add(x, y, out=x)
            if written and written.intersection(map(storage_key, dense(operand))):
                self.given[name] = mapped(torch.clone, self.given[name])

    def finish(self, returned: Any) -> None:
        self._returned = returned if self._member is None or returned is None else [returned[self._member]]
        self.made = self.function.results(self._returned, self.real)
        if self._is_attention and not self.name.endswith("_backward"):
            del self.made[1:]
        if self._is_attention and self.name in built_in.CALLS and 0 < self.real.get("dropout_p", 0) < 1:
            self.given["kept"] = dropout.kept_weights(self.function, self._whole, returned)
        if self.real.get("non_blocking"):  # a copy to the host lands before the next one that blocks
            self.real.get("src", self.real["input"]).new_zeros(()).item()
        self.results = [self._cut(each) for each in self.made]

    def look_at(self, number: int, position: Position) -> None:
        """Makes that element of a result one of the sample. Raises BadValue if its operands are gone."""
        if self._cut is borrowed:
            self.suspects[self.made[number].shape] = position
        elif not self.function.written and len(position) == len(self._shape):
            self._cut = _scattered(self._shape, position)
            self.given = {name: mapped(self._cut, each) for name, each in self.real.items()}
            self.results = [self._cut(each) for each in self.made]
        elif self.results[number].double().isfinite().all():
            raise BadValue("it makes a NaN or an infinity in place, outside the sample")

    def case(self, eps: float | None) -> tuple[Case, dict[str, torch.Tensor]]:
        """`eps` is that of the forward call whose statistics it reads."""
        given: dict[str, Any] = self.given | ({} if eps is None else {"eps": eps})
        if self.name in built_in.CALLS:
            results = dict(zip(map(id, self.made), self.results, strict=True))
            returned, after = mapped(lambda each: results.get(id(each)), (self._returned, self.real))
            if found := built_in.case_of(self.name, given, returned, after):
                return found
        if self.name == "native_dropout":  # given its mask, it is the same product as its gradient
            scale = 1 / (1 - given["p"]) if given["train"] is not False and given["p"] < 1 else 1.0
            masked = {"grad_output": given["input"], "mask": self.results[1], "scale": scale}
            product = aten.call_of(torch.ops.aten.native_dropout_backward.default)
            return aten.case_of(product, masked, self.results[:1])
        if self.name == _UNSCALING:
            factors = {"input": given["input"][0], "other": given["inv_scale"]}
            return aten.case_of(aten.call_of(torch.ops.aten.mul.Tensor), factors, self.results[:1])
        if self.name.startswith("as_strided"):
            raise BadValue("it reads memory outside its operand")
        if described(self.function.overload).is_random:
            raise BadValue("it draws random numbers")
        if not aten.has_oracle(self.function.overload):
            raise BadValue("it has no oracle; pass the module that calls it in references=")
        return aten.case_of(self.function, self.given, self.results)


def taken(function: AtenCall, given: Mapping[str, Any]) -> Iterator[Taken]:
    if not function.__name__.startswith(("_foreach_", *_ON_LISTS)):
        yield Taken(function, given, None)
        return
    for at in range(len(next(each for each in given.values() if isinstance(each, list | tuple)))):
        own = {name: x[at : at + 1] if isinstance(x, list | tuple) else x for name, x in given.items()}
        yield Taken(function, own, at)


class CallJudge:
    """One serves all the steps of a run."""

    def __init__(self) -> None:
        self._calls, self._sampler = 0, Sampler(ELEMENTS, OPERATIONS)
        self.accounts = defaultdict[torch.nn.Module, Account](Account)  # of those called with a reference
        self._eps: WeakKeyDictionary[torch.UntypedStorage, float] = WeakKeyDictionary()  # of a norm's rstd
        # It ends with this. One for each step would leak, since gmpy2 never frees a thread's cache.
        self._thread = ThreadPoolExecutor(1, THREAD, torch.autograd.set_multithreading_enabled, (False,))

    def in_its_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        """That has none of the watched code's modes, hooks or autocast.

        It runs its own backward passes, since a hook may be waiting for it on a device's thread.
        """
        return self._thread.submit(subnormals.keeping_subnormals()(work), *arguments).result()

    def check(self, call: Taken, contract: Contract, has_masks: bool) -> Checked:
        """Raises BadValue or BadType for a call that cannot be judged."""
        if "eps" in call.given and len(call.made) > 1:
            self._eps[call.made[-1].untyped_storage()] = call.given["eps"]
        eps = self._eps.get(call.real["rstd"].untyped_storage()) if "rstd" in call.real else None
        case, results = call.case(eps)
        device, self._calls = call.made[0].device, self._calls + 1
        outcome = Outcome({n: as_judged(each) for n, each in results.items()}, device=str(device))
        suspects = {name: call.suspects[x.shape] for name, x in results.items() if x.shape in call.suspects}
        part = self._sampler.part(case, outcome, contract, self._calls, has_masks, suspects)
        judgement = judge(*part, contract, confirm=False, partial=True)
        if judgement.outcome.skipped:
            raise BadValue(judgement.outcome.skipped)
        sizes = call.made[: len(results)] if call.is_pointwise or "kept" in call.given else results.values()
        checked = Checked(case, outcome, judgement, sum(each.numel() for each in sizes))
        if judgement.problems:
            _explain(checked, device.type)
        if checked.is_wrong:
            checked.judgement = judge(*part, contract, partial=True)
        return checked


def as_judged(result: torch.Tensor) -> Any:
    is_inexact = result.is_floating_point() or result.is_complex()
    return dtypes.as_array("a result", result if is_inexact else result.double())


def _explain(checked: Checked, device: str) -> None:
    judgement, operator = checked.judgement, checked.case.operator
    faults = [each for each in operators.known_faults() if each.applies(operator.name, "torch", device)]
    found = [next((x for x in faults if x.explains(judgement, each)), None) for each in judgement.problems]
    if all(found):
        checked.known = [each for each in dict.fromkeys(found) if each]
    elif operator.call and checked.case.storage.precision < 24 and checked.case.output_dtype != "float32":
        unfused = judgement.contract.replace(accumulator=LOOSE.accumulator, intermediates=LOOSE.intermediates)
        again = judge(judgement.case, judgement.outcome, unfused, confirm=False, partial=True)
        checked.is_unfused = again.verdict == "pass"


@lru_cache(4096)
def _is_pointwise(overload: Any) -> bool:
    op = described(overload)
    if op.of_each:
        return op.name not in _OF_WHOLE_MEMBERS
    forms = [getattr(op.functional, name) for name in op.functional.overloads()] if op.functional else []
    is_tagged = any(torch.Tag.pointwise in each.tags for each in [overload, *forms])
    return (is_tagged or op.name in (*_POINTWISE, *_ON_LISTS)) and not op.outs


@lru_cache(256)
def _scattered(shape: Shape, suspect: Position | None = None) -> Callable[[torch.Tensor], torch.Tensor]:
    """Takes the same elements of each tensor: its two ends, the suspect, and others from all over it."""
    size = math.prod(shape)
    ends = [*range(_END), *range(size - _END, size)]
    ends += [int(np.ravel_multi_index(suspect, shape))] if suspect else []
    flat = np.append(spread_over(size, ELEMENTS - len(ends)), ends)
    index = tuple(map(torch.from_numpy, np.unravel_index(flat, shape)))
    # A tensor with no axes stays so, since its dtype then counts for less.
    return lambda tensor: borrowed(tensor.detach().expand(shape)[index] if tensor.ndim else tensor)
