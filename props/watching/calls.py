"""One ATen call: taking what is needed of its tensors while they hold it, and judging that."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import LOOSE, Contract
from ulpcheck.oracles.engine.regions import Region
from ulpcheck.oracles.formats import Shape
from ulpcheck.props import operators
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.process.internals import storage_key
from ulpcheck.props.references import aten
from ulpcheck.props.references.aten import AtenCall
from ulpcheck.props.tracing.overloads import described, mapped, tensors_in
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.verdicts.ordinary import spread_over
from ulpcheck.props.watching import built_in, dropout
from ulpcheck.props.watching.reading import borrowed
from ulpcheck.props.watching.sampling import Position, Sampler

ELEMENTS, OPERATIONS = 2048, 2**20  # of one call's sample
THREAD = "ulpcheck-judge"
_END = 64  # elements at each end of an elementwise call, which its sample always has
_ATTENTIONS = ("_attention", "_attention_forward")
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"
# Their tags do not say so.
_POINTWISE = (
    "_to_copy",
    "copy_",
    "masked_fill_",
    "_fused_adamw_",
    "_fused_adam_",
    "native_dropout",
    "gelu",
    "gelu_backward",
)
_OF_WHOLE_MEMBERS = ("_foreach_norm", "_foreach_max", "_foreach_powsum")


@dataclass
class Checked:
    """The `judgement` may be of a part of the `case`."""

    name: str
    case: Case
    outcome: Outcome
    judgement: Judgement
    elements: int  # of all its results, judged or not
    known: list[KnownFault] = field(default_factory=list)
    sample: list[str] = field(default_factory=list)  # in words, what positions refer to
    is_unfused: bool = False  # it is right if it may round each of its own steps to storage

    @property
    def is_wrong(self) -> bool:
        return bool(self.judgement.problems) and not (self.known or self.is_unfused)


class Taken:
    """A call, or one member's of a call on lists. Make it before the call runs, and then `finish` it."""

    def __init__(self, function: AtenCall, given: Mapping[str, Any], member: int | None) -> None:
        self.function, self.name, self._member, self._whole = function, function.__name__, member, given
        # Attention's saved logsumexp is the kernel's own affair: it is padded, and holds infinities.
        self._is_attention = self.name.removesuffix("_backward").endswith(_ATTENTIONS)
        self.real = given = {n: x for n, x in given.items() if not (self._is_attention and n == "logsumexp")}
        self.is_pointwise = _is_pointwise(function.overload)
        self._shape = np.broadcast_shapes(*(x.shape for x in tensors_in(given))) if self.is_pointwise else ()
        self._cut = _scattered(self._shape) if math.prod(self._shape) > ELEMENTS else borrowed
        self.suspects: dict[int, Position] = {}  # by the number of the result
        self.given = {name: mapped(self._cut, each) for name, each in given.items()}
        written = _storages([given.get(name) for name in function.written])
        for name, operand in given.items():  # any may be the one that is written to, as in add(x, y, out=x)
            if written and written & _storages(operand):
                self.given[name] = mapped(torch.clone, self.given[name])

    def finish(self, returned: Any) -> None:
        self._result = returned
        if self._member is not None and returned is not None:
            returned = [returned[self._member]]
        self.made = self.function.results(returned, self.real)
        if self._is_attention and not self.name.endswith("_backward"):
            del self.made[1:]
        if self._is_attention and self._is_built_in and 0 < self.real.get("dropout_p", 0) < 1:
            self.given["kept"] = dropout.kept_weights(self.function, self._whole, returned)
        if self.real.get("non_blocking"):  # a copy to the host lands before the next one that blocks
            self.real.get("src", self.real["input"]).new_zeros(()).item()
        self.results = [self._cut(each) for each in self.made]
        listed = returned if isinstance(returned, list | tuple) else [returned]
        self._returned = [
            None if each is None else self._cut(each) for each in listed[:3] if self._is_built_in
        ]
        self._after = {
            n: mapped(self._cut, self.real.get(n)) for n in self.function.written if self._is_built_in
        }

    def look_at(self, number: int, position: Position) -> None:
        """Makes that element of a result one of the sample. Raises BadValue if its operands are gone."""
        if self._cut is borrowed:
            self.suspects[number] = position
        elif not self.function.written and len(position) == len(self._shape):
            self._cut = _scattered(self._shape, position)
            self.given = {name: mapped(self._cut, each) for name, each in self.real.items()}
            self.finish(self._result)
        elif self.results[number].double().isfinite().all():
            raise BadValue("it makes a NaN or an infinity in place, outside the sample")

    @property
    def _is_built_in(self) -> bool:
        return self.name in built_in.CALLS

    def case(self, eps: float | None) -> tuple[Case, dict[str, torch.Tensor]]:
        """`eps` is that of the forward call whose statistics it reads."""
        given: dict[str, Any] = self.given | ({} if eps is None else {"eps": eps})
        if self._is_built_in and (found := built_in.case_of(self.name, given, self._returned, self._after)):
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
    if not function.__name__.startswith(("_foreach_", "_fused_adam", _UNSCALING)):
        yield Taken(function, given, None)
        return
    for at in range(len(next(each for each in given.values() if isinstance(each, list | tuple)))):
        own = {name: x[at : at + 1] if isinstance(x, list | tuple) else x for name, x in given.items()}
        yield Taken(function, own, at)


@dataclass
class CallJudge:
    calls: int = 0  # it moves each sample
    sampler: Sampler = field(default_factory=lambda: Sampler(ELEMENTS, OPERATIONS))
    # It ends when this is dropped. One for each step would leak, since gmpy2 never frees a thread's cache.
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, THREAD))

    def check(self, call: Taken, contract: Contract, eps: float | None, has_masks: bool) -> Checked:
        """Raises BadValue or BadType for a call that cannot be judged."""
        case, results = call.case(eps)
        device, self.calls = call.made[0].device, self.calls + 1
        outcome = Outcome({n: as_judged(each) for n, each in results.items()}, device=str(device))
        places = {call.made[number].shape: position for number, position in call.suspects.items()}
        suspects = {name: places[x.shape] for name, x in results.items() if x.shape in places}
        part = self.sampler.part(case, outcome, contract, self.calls, has_masks, suspects)
        judgement = judge(*part, contract, confirm=False, partial=True)
        if judgement.outcome.skipped:
            raise BadValue(judgement.outcome.skipped)
        is_cut = call.is_pointwise or "kept" in call.given
        sizes = call.made[: len(results)] if is_cut else results.values()
        checked = Checked(call.name, case, outcome, judgement, sum(each.numel() for each in sizes))
        if judgement.problems:
            _explain(checked, device.type)
        if checked.is_wrong:
            checked.judgement = judge(*part, contract, partial=True)
            checked.sample = [
                f"positions count within {_spelt(name, boxes)}, the part that was judged"
                for name, boxes in part[0].boxes.items()
                if part[1].outputs[name].shape != outcome.outputs[name].shape
                and judgement.scores[name].is_wrong
            ]
            if call.results[0].shape != call.made[0].shape:
                checked.sample.append(f"these are {ELEMENTS:,} elements from all over the call's")
            if "kept" in call.given:
                checked.sample.append("these are the last sample's heads that share the key's last head")
        return checked


def _spelt(name: str, boxes: list[Region]) -> str:
    parts = [f"{name}[{', '.join(f'{start}:{stop}' for start, stop in box)}]" for box in boxes]
    return f"torch.cat([{', '.join(parts)}])" if parts[1:] else parts[0]


def _storages(operands: Any) -> set[int]:
    return {storage_key(each) for each in tensors_in(operands) if each.layout == torch.strided}


def as_judged(result: torch.Tensor) -> Any:
    return dtypes.as_array(
        "a result", result if result.is_floating_point() or result.is_complex() else result.double()
    )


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
    return (is_tagged or op.name in (*_POINTWISE, _UNSCALING)) and not op.outs


@lru_cache(256)
def _scattered(shape: Shape, suspect: Position | None = None) -> Callable[[torch.Tensor], torch.Tensor]:
    """Takes the same elements of each tensor: its two ends, the suspect, and others from all over it."""
    size = math.prod(shape)
    ends = [
        *range(_END),
        *range(size - _END, size),
        *([np.ravel_multi_index(suspect, shape)] if suspect else []),
    ]
    flat = np.append(spread_over(size, ELEMENTS - len(ends)), ends)
    index = tuple(map(torch.from_numpy, np.unravel_index(flat, shape)))
    # A tensor with no axes stays so, since its dtype then counts for less.
    return lambda tensor: borrowed(tensor.detach().expand(shape)[index] if tensor.ndim else tensor)
