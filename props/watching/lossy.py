"""Lossy places: calls that are right for their dtypes, and destroy information all the same."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ulpcheck.oracles.formats import FLOAT32, FLOATS, Format
from ulpcheck.props.cases import dtypes
from ulpcheck.props.tracing.overloads import mapped, tensors_in
from ulpcheck.props.tracing.table import RULES
from ulpcheck.props.watching.calls import Checked, Taken
from ulpcheck.props.watching.places import BACKWARD, Place
from ulpcheck.props.watching.reading import borrowed

# A place is named if it loses so many bits, and leaves no more than half of float32's.
LEAST_LOST, MOST_LEFT = 3, 12
_CANCELLING = ("add", "sub", "rsub", "addcmul", "log")
# These turn their argument's absolute error into a relative one, wherever in a product that came from.
_OF_AN_ANGLE = ("sin", "cos", "tan", "remainder", "fmod")
_CASTS = ("to_copy", "copy")
_PRODUCTS = ("mul", "div", "mm", "bmm", "reciprocal")
_NUDGE = 2.0**-30


class Rounding(NamedTuple):
    format: Format
    source: str  # in words


class Tag(NamedTuple):
    """How the numbers in a storage were rounded."""

    last: Rounding | None = None
    coarsest: Rounding | None = None  # of its factors too


class Loss(NamedTuple):
    kind: str
    bits: float
    what: str
    remedy: str


class Losses:
    def __init__(self) -> None:
        self._tags: WeakKeyDictionary[torch.UntypedStorage, Tag] = WeakKeyDictionary()
        self.first_narrowed: str = ""  # the first result in half precision that another call computes with

    def enter_rounded(self, tensor: torch.Tensor, source: str) -> None:
        """One that no call of ours has seen being made."""
        if (format := _format(tensor)) and not format.holds(FLOAT32):
            self._tags[tensor.untyped_storage()] = Tag(None, Rounding(format, source))

    def of_a_factory(self, place: Place, arguments: Any, made: torch.Tensor) -> Loss | None:
        self._tags.pop(made.untyped_storage(), None)
        if place.call != "arange" or not made.is_floating_point():
            return None
        if loss := _of_integers(torch.arange(*arguments, dtype=torch.float64, device="cpu"), borrowed(made)):
            self.enter_rounded(made, f"the result of {place.site}")
        return loss

    def of_the_values(self, call: Taken, is_update: bool) -> Loss | None:
        """Of a call on finite numbers, before it is entered."""
        name, format = call.plain_name, _format(call.made[0])
        if not (format and call.is_pointwise and call.results[0].numel()):
            return None
        if is_update and not format.holds(FLOAT32):
            return _of_an_update(call, format)
        if name in _CANCELLING or name in _OF_AN_ANGLE:
            return self._magnified(call, name in _OF_AN_ANGLE)
        return _of_integers(_source(call), call.results[0]) if name in _CASTS else None

    def enter(self, call: Taken, place: Place) -> None:
        name = call.plain_name
        rule = RULES.get(name) or RULES.get(f"_{name}")
        tags = [self._tag(each) for each in tensors_in(call.real["src"] if name == "copy" else call.real)]
        narrowed = [x.last for x in tags if x.last and not x.last.format.holds(FLOAT32)]
        if narrowed and not self.first_narrowed:
            self.first_narrowed = f"{narrowed[0].source}, whose result is held in {narrowed[0].format.name}"
        if name in _CASTS and _format(call.made[0]):
            rounds = not bool((_source(call).double() == call.results[0].double()).all())
        else:
            rounds = not rule or rule.rounds
        factors = [each.coarsest for each in tags if not rounds or name in (*_PRODUCTS, *_CASTS)]
        for each in call.made:
            if format := _format(each):
                own = Rounding(format, f"the result of {name}{place.line}") if rounds else None
                last = own or _coarsest([x.last for x in tags])
                self._tags[each.untyped_storage()] = Tag(last, _coarsest([*factors, own]))

    def _tag(self, tensor: torch.Tensor) -> Tag:
        return self._tags.get(tensor.untyped_storage(), Tag())

    def _magnified(self, call: Taken, is_of_an_angle: bool) -> Loss | None:
        """Each operand in turn is nudged, to see what the result makes of its last rounding."""
        wide = mapped(widened, call.given)
        for name, each in wide.items():
            tag = next((self._tag(x) for x in tensors_in(call.real[name])), Tag())
            if not (rounding := tag.coarsest if is_of_an_angle else tag.last):
                continue
            exact = call.function(**wide)
            nudged = call.function(**wide | {name: mapped(lambda x: x * (1 + _NUDGE), each)})
            if not (rms := float(exact.square().mean().sqrt())) > 0:
                continue
            factors = (nudged - exact).abs() / _NUDGE / exact.abs().clamp(min=rms)
            bits = math.log2(max(float(np.quantile(factors.numpy(), 0.99)), 1))
            if bits >= LEAST_LOST and rounding.format.precision - bits <= MOST_LEFT:
                how = "takes an angle" if is_of_an_angle else "cancels a number"
                what = f"{how} rounded to {rounding.format.name}, and magnifies that {2**bits:,.0f}-fold"
                is_wide, source = rounding.format.holds(FLOAT32), rounding.source
                remedy = "use a form that does not cancel" if is_wide else f"keep {source} in float32"
                return Loss("angle" if is_of_an_angle else "cancellation", bits, what, remedy)
        return None


def _of_integers(source: torch.Tensor, result: torch.Tensor) -> Loss | None:
    """Whole numbers, such as positions, of which a cast makes neighbours equal."""
    exact, rounded, format = source.double(), result.double(), dtypes.name_of(result.dtype)
    if exact.numel() > 1 and bool((exact == exact.round()).all()) and (top := exact.abs().max()) < 2**31:
        step = 2 * float((rounded - exact).abs().max())
        if 0 < step < math.inf and len(np.unique(exact.numpy())) > len(np.unique(rounded.numpy())):
            what = f"rounds whole numbers up to {int(top):,} to {format}, in steps of {step:g}"
            return Loss("integers", math.log2(step), what, "keep them as integers, or in a wider dtype")
    return None


def of_the_errors(checked: Checked, direction: str) -> Iterator[Loss]:
    """A right result that is much further from the exact one than a rounding."""
    for name, score in checked.judgement.scores.items():
        got = checked.judgement.outcome.outputs[name]
        format = FLOATS[got.dtype.name]
        if not 0 < score.squared_value < math.inf or not 0 < score.squared_error < math.inf:
            continue
        relative = math.sqrt(score.squared_error / score.squared_value)
        bits = min(math.log2(relative / format.unit), format.precision)
        is_tiny = math.sqrt(score.squared_value / got.size) < format.smallest_normal
        if checked.is_unfused and score.is_wrong:
            what = f"is a kernel of torch's that rounds its own steps to {format.name}"
            yield Loss("unfused", max(bits, 1), what, "call it in float32")
        elif bits >= LEAST_LOST and is_tiny and not format.quantises:  # what such a cast loses is meant
            what = f"underflows in {format.name}, where {np.mean(got == 0):.0%} of its result is zero"
            remedy = "scale the loss, as GradScaler does" if direction == BACKWARD else "scale its values up"
            yield Loss("underflow", bits, what, f"{remedy}, or use bfloat16")


def _of_an_update(call: Taken, format: Format) -> Loss | None:
    before, after = next(tensors_in(call.given["input"])).double(), call.results[0].double()
    if call.name.startswith("_fused_"):
        has_gradient = next(tensors_in(call.given["grads"])) != 0
        share = float((after == before)[has_gradient].double().mean().nan_to_num())
    else:
        exact = next(tensors_in(call.function(**mapped(widened, call.given))))
        wanted = float((exact - before).norm())
        share = min(float((after - exact).norm()) / wanted, 1) if wanted else 0
    if not share >= 2.0**-LEAST_LOST:
        return None
    what = f"loses {share:.0%} of an update as it rounds a {format.name} weight"
    return Loss("update", format.precision + math.log2(share), what, "keep the weights in float32")


def _source(cast: Taken) -> torch.Tensor:
    return next(tensors_in(cast.given.get("src", cast.given["input"])))


def _coarsest(roundings: list[Rounding | None]) -> Rounding | None:
    return min(filter(None, roundings), key=lambda each: each.format.precision, default=None)


def _format(tensor: torch.Tensor) -> Format | None:
    return FLOATS.get(dtypes.name_of(tensor.dtype))


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
