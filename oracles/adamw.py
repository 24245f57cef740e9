"""One step of AdamW on lists of tensors. notebooks/adamw.ipynb derives the rules below the formula."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.bounded import Bounded, pointwise, widen
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import maximum, sqrt
from ulpcheck.oracles.parts.adamw_scalars import Average, Coefficients, Settings, coefficients
from ulpcheck.oracles.parts.tensor_lists import elementwise, format_of
from ulpcheck.oracles.rules.elementwise import store


def adamw(
    params: Sequence[Bounded],
    grads: Sequence[Bounded],
    exp_avgs: Sequence[Bounded],
    exp_avg_sqs: Sequence[Bounded],
    *,
    max_exp_avg_sqs: Sequence[Bounded] | None = None,
    step: int = 1,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    mode: int = 0,
    bias_correction: bool = True,
    maximize: bool = False,
    amsgrad: bool = False,
    grad_scale: float | None = None,
    found_inf: bool = False,
) -> dict[str, list[Bounded]]:
    """The parameters and moments after the step."""
    if amsgrad and max_exp_avg_sqs is None:
        raise BadValue("amsgrad=True needs max_exp_avg_sqs, the largest second moments so far")
    lists = {"params": params, "grads": grads, "exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    if max_exp_avg_sqs is not None:
        lists["max_exp_avg_sqs"] = max_exp_avg_sqs
    if found_inf:
        return elementwise(_unchanged, lists)
    settings = Settings(step, lr, betas, eps, weight_decay, mode, bias_correction, grad_scale)
    return elementwise(partial(_update, settings, maximize, amsgrad), lists)


def _update(settings: Settings, maximize: bool, amsgrad: bool, **old: Bounded) -> dict[str, Bounded]:
    w, g = old["params"], old["grads"]
    k = coefficients(settings, w.arithmetic)
    if settings.grad_scale is not None:
        g = _reread(k.unscale.times(g), g)
    m = moving_average(old["exp_avgs"], -g if maximize else g, k.first)
    v = moving_average(old["exp_avg_sqs"], g * g, k.second)
    new = {"exp_avgs": m, "exp_avg_sqs": v}
    m, v = _reread(m, old["exp_avgs"]), _reread(v, old["exp_avg_sqs"])
    if amsgrad:
        new["max_exp_avg_sqs"] = maximum(old["max_exp_avg_sqs"], v)
        v = _reread(new["max_exp_avg_sqs"], old["max_exp_avg_sqs"])
    elif "max_exp_avg_sqs" in old:
        new["max_exp_avg_sqs"] = old["max_exp_avg_sqs"].exact()

    denominator = k.eps.plus(sqrt(v))
    descent = k.step_size.times(m) / denominator
    if not settings.weight_decay:
        moved = w - descent
    elif settings.mode == 0:
        moved = _written(k.keep.times(w), w) - descent
    else:
        moved = k.keep.times(_written(w - descent, w))
    return {"params": _unless_any_order_overflows(moved, w, m, v, denominator, k), **new}


def _unchanged(**old: Bounded) -> dict[str, Bounded]:
    return {name: each.exact() for name, each in old.items() if name != "grads"}


def moving_average(old: Bounded, new: Bounded, k: Average) -> Bounded:
    """beta*old + (1 - beta)*new, as written or as a lerp, which rounds the difference of the two."""

    def rule(m: Machine, old: Ball, new: Ball) -> Ball:
        value = old.value * k.beta.value(m.numbers) + new.value * k.rest.value(m.numbers)
        reaches, limit = (old.reach, new.reach), m.arithmetic.working.largest
        error = reaches[0] * k.from_old + reaches[1] * k.from_new + k.floor
        for operand, weight in ((old, k.beta), (new, k.rest)):
            error = error if operand.is_exact else error + operand.error * weight.nearest
        if not reaches[0].max() + reaches[1].max() < limit:
            # A lerp overflows sooner, and makes NaN of an infinity. A NaN stays one in every form.
            is_nan = np.isnan(old.size) | np.isnan(new.size)
            error = np.where(is_nan, 0, np.where(reaches[0] + reaches[1] < limit, error, np.inf))
        return Ball(m.numbers, value, error)

    return pointwise(rule, [old, new])


def _written(x: Bounded, tensor: Bounded) -> Bounded:
    """`x`, which a kernel in several stages writes to `tensor` and reads again."""
    return pointwise(partial(store, target=format_of(tensor)), [x]) if _may_round(x, tensor) else x


def _reread(x: Bounded, tensor: Bounded) -> Bounded:
    """Likewise, but with no underflow: a second moment lost that way makes the step many times too long."""
    unit = format_of(tensor).unit
    return widen(x, lambda ball: unit * ball.reach, x) if _may_round(x, tensor) else x


def _may_round(x: Bounded, tensor: Bounded) -> bool:
    return x.contract.round_saved and not format_of(tensor).holds(x.arithmetic.working)


def _unless_any_order_overflows(
    moved: Bounded, w: Bounded, m: Bounded, v: Bounded, denominator: Bounded, k: Coefficients
) -> Bounded:
    """Other associations form m/c1, m/denominator, v/c2 or weight_decay*w, where the formula does not."""
    limit = moved.arithmetic.working.largest / 2  # for the sum of two of them

    def fits(w: Array, m: Array, v: Array, denominator: Array) -> Array:
        direction = k.gain * m / np.minimum(denominator, 1)
        return np.asarray((k.growth * np.maximum(w, direction) < limit) & (v < limit * k.c2))

    def rule(_: Machine, moved: Ball, w: Ball, m: Ball, v: Ball, denominator: Ball) -> Ball:
        if fits(w.size.max(), m.size.max(), v.size.max(), denominator.size.min()):
            return moved
        is_judged = fits(w.size, m.size, v.size, denominator.size) | ~moved.numbers.is_finite(moved.value)
        return moved.with_error(np.where(is_judged, moved.error, np.inf))

    return pointwise(rule, [moved, w, m, v, denominator])
