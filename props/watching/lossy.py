"""Lossy places: calls that are right for their dtypes, and destroy information all the same."""

import math
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ulpcheck.oracles.formats import FLOAT32, FLOATS, Format
from ulpcheck.props.cases import dtypes
from ulpcheck.props.tracing.overloads import mapped, tensors_in
from ulpcheck.props.tracing.table import RULES
from ulpcheck.props.watching.calls import Checked, Taken
from ulpcheck.props.watching.places import Place

# A place is named if it loses so many bits, and leaves no more than half of float32's.
LEAST_LOST, MOST_LEFT = 3, 12
_CANCELLING = ("add", "sub", "rsub", "addcmul", "log")
# These turn their argument's absolute error into a relative one, wherever in a product that came from.
_OF_AN_ANGLE = ("sin", "cos", "tan", "remainder", "fmod")
_PRODUCTS = ("mul", "div", "mm", "bmm", "reciprocal")
_NUDGE = 2.0**-30


class Rounding(NamedTuple):
    format: Format
    source: str  # in words


class Tag(NamedTuple):
    """What is known of the numbers in a storage."""

    last: Rounding | None = None
    coarsest: Rounding | None = None  # of its factors too
    least: float = 0
    most: float = 0
    is_spoiled: bool = False  # it holds a NaN, or an infinity that is no mask


class Loss(NamedTuple):
    kind: str
    bits: float
    what: str
    remedy: str


class Losses:
    def __init__(self) -> None:
        self._tags: WeakKeyDictionary[torch.UntypedStorage, Tag] = WeakKeyDictionary()
        self.first_narrowed: str = ""  # the first result in half precision that another call computes with
        self._has_overflowed = False

    def tag(self, tensor: torch.Tensor) -> Tag:
        return self._tags.get(tensor.untyped_storage(), Tag())

    def forget(self, tensor: torch.Tensor) -> None:
        self._tags.pop(tensor.untyped_storage(), None)

    def enter_rounded(self, tensor: torch.Tensor, source: str) -> None:
        """One that no call of ours has seen being made."""
        if (format := _format(tensor)) and not format.holds(FLOAT32):
            self._tags[tensor.untyped_storage()] = Tag(None, Rounding(format, source))

    def of_the_values(self, call: Taken, place: Place, is_update: bool) -> Iterator[Loss]:
        """Also tags the results, so it must be run to its end for every call."""
        name = call.name.removeprefix("_foreach_").strip("_")
        given = {key: x for key, x in call.real.items() if (name, key) != ("copy", "input")}
        tags = [self.tag(each) for each in tensors_in(given)]
        is_finite = all(-math.inf < each.least <= each.most < math.inf for each in tags)
        narrowed = [x.last for x in tags if x.last and not x.last.format.holds(FLOAT32)]
        if narrowed and not self.first_narrowed:
            self.first_narrowed = f"{narrowed[0].source}, whose result is held in {narrowed[0].format.name}"
        format = _format(call.made[0])
        if format and call.is_pointwise and is_finite and call.results[0].numel():
            if is_update and not format.holds(FLOAT32):
                yield from _of_an_update(call, format)
            elif name in _CANCELLING or name in _OF_AN_ANGLE:
                yield from self._magnified(call, name in _OF_AN_ANGLE)
            elif name in ("to_copy", "copy"):
                yield from of_integers(next(tensors_in({k: call.given[k] for k in given})), call.results[0])
        for each in [x for x in call.made if _format(x) and x.numel()]:
            new = _tag_of(call, name, each, tags, place)
            is_new = _has_overflowed(call, new, tags)
            self._tags[each.untyped_storage()] = new._replace(is_spoiled=is_new or not new.most < math.inf)
            if is_new and not self._has_overflowed:
                self._has_overflowed, held_in = True, dtypes.name_of(each.dtype)
                remedy = "compute it in float32" if each.element_size() < 4 else "look at its operands"
                yield Loss("overflow", math.inf, f"makes the first inf or NaN, in {held_in}", remedy)

    def _magnified(self, call: Taken, is_of_an_angle: bool) -> Iterator[Loss]:
        """Each operand in turn is nudged, to see what the result makes of its last rounding."""
        wide = {name: mapped(_widened, each) for name, each in call.given.items()}
        for name, each in wide.items():
            tag = next((self.tag(x) for x in tensors_in(call.real[name])), Tag())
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
                is_narrow = not rounding.format.holds(FLOAT32)
                remedy = (
                    f"keep {rounding.source} in float32" if is_narrow else "use a form that does not cancel"
                )
                yield Loss("angle" if is_of_an_angle else "cancellation", bits, what, remedy)
                return


def of_integers(source: torch.Tensor, result: torch.Tensor) -> Iterator[Loss]:
    """Whole numbers, such as positions, of which a cast makes neighbours equal."""
    exact, format = source.double(), _format(result)
    if format and exact.numel() > 1 and bool((exact == exact.round()).all()) and exact.abs().max() < 2**31:
        lost = (result.double() - exact).abs()
        if 0 < (step := 2 * float(lost.max())) < math.inf and len(np.unique(exact.numpy())) > len(
            np.unique(result.double().numpy())
        ):
            top = int(exact.abs().max())
            what = f"rounds whole numbers up to {top:,} to {format.name}, in steps of {step:g}"
            yield Loss("integers", math.log2(step), what, "keep them as integers, or in a wider dtype")


def of_the_errors(checked: Checked, direction: str) -> Iterator[Loss]:
    """A right result that is much further from the exact one than a rounding."""
    for name, score in checked.judgement.scores.items():
        got = checked.judgement.outcome.outputs[name]
        format = FLOATS[got.dtype.name]
        if not 0 < score.squared_value < math.inf or not 0 < score.squared_error < math.inf:
            continue
        relative = math.sqrt(score.squared_error / score.squared_value)
        bits = min(math.log2(relative / format.unit), format.precision)
        if checked.is_unfused and score.is_wrong:
            what = f"is a kernel of torch's that rounds its own steps to {format.name}"
            yield Loss("unfused", max(bits, 1), what, "call it in float32")
        elif format.quantises:  # what a cast loses is meant, and is no error
            continue
        elif bits >= LEAST_LOST and math.sqrt(score.squared_value / got.size) < format.smallest_normal:
            what = f"underflows in {format.name}, where {np.mean(got == 0):.0%} of its result is zero"
            remedy = (
                "scale the loss, as GradScaler does" if direction == "backward" else "scale its values up"
            )
            yield Loss("underflow", bits, what, f"{remedy}, or use bfloat16")


def _of_an_update(call: Taken, format: Format) -> Iterator[Loss]:
    if call.name.startswith("_fused_"):
        before, after = next(tensors_in(call.given["input"])).double(), call.results[0].double()
        has_gradient = next(tensors_in(call.given["grads"])) != 0
        share = float((after == before)[has_gradient].double().mean().nan_to_num())
    else:
        exact = next(tensors_in(call.function(**{n: mapped(_widened, x) for n, x in call.given.items()})))
        wanted = float((exact - next(tensors_in(call.given["input"])).double()).norm())
        share = min(float((call.results[0].double() - exact).norm()) / wanted, 1) if wanted else 0
    if share >= 2.0**-LEAST_LOST:
        what = f"loses {share:.0%} of an update as it rounds a {format.name} weight"
        yield Loss("update", format.precision + math.log2(share), what, "keep the weights in float32")


def _tag_of(call: Taken, name: str, result: torch.Tensor, tags: list[Tag], place: Place) -> Tag:
    format, rule = _format(result), RULES.get(name) or RULES.get(f"_{name}")
    assert format is not None
    own: Rounding | None = Rounding(format, f"the result of {name}{place.line}")
    if name in ("to_copy", "copy"):
        source = next(tensors_in(call.given.get("src", call.given["input"])))
        own = None if bool((source.double() == call.results[0].double()).all()) else own
    elif rule and not rule.rounds:
        own = None
    is_product = own is None or name in (*_PRODUCTS, "to_copy", "copy")
    coarsest = _coarsest([*(each.coarsest for each in tags if is_product), own])
    least, most = map(float, (result.float() if format.quantises else result).detach().aminmax())
    return Tag(own or _coarsest([each.last for each in tags]), coarsest, least, most)


def _has_overflowed(call: Taken, result: Tag, operands: list[Tag]) -> bool:
    """A mask's -inf, and what is made of the lowest number, are meant."""
    if math.isnan(result.most):
        return not any(math.isnan(each.most) for each in operands)
    if result.most < math.inf and result.least > -math.inf:
        return False
    sizes = [abs(float(x)) for x in call.given.values() if isinstance(x, int | float)]
    sizes += [
        float(x.double().abs().max()) for x in tensors_in(call.given) if x.is_floating_point() and x.numel()
    ]
    if result.most == math.inf:
        return not any(math.isinf(each) for each in [*sizes, *(x.most for x in operands)])
    largest = torch.finfo(call.made[0].dtype).max if call.made[0].is_floating_point() else math.inf
    return not any(each >= largest / 2 for each in [*sizes, *(-x.least for x in operands)])


def _coarsest(roundings: list[Rounding | None]) -> Rounding | None:
    return min(filter(None, roundings), key=lambda each: each.format.precision, default=None)


def _format(tensor: torch.Tensor) -> Format | None:
    return FLOATS.get(dtypes.name_of(tensor.dtype))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
