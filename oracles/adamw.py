"""One step of AdamW on lists of tensors. notebooks/adamw.ipynb derives the allowances.

With c1 = 1 - b1^t and c2 = 1 - b2^t, or both 1 without bias correction:

    m = b1 m + (1 - b1) g          v = b2 v + (1 - b2) g^2
    mode 0 (torch):         w = w (1 - lr wd) - (lr / c1) m / (sqrt(v / c2) + eps)
    mode 1 (transformers):  w = (w - (lr sqrt(c2) / c1) m / (sqrt(v) + eps)) (1 - lr wd)

`standard` admits scalars in float32 or double, moving averages as written or as a lerp from either end, and
any usual order of the step and the decay. A kernel may also store a moment, an unscaled gradient or the
decayed weight in its own tensor, and read it again.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.arrays import asarray
from ulpcheck.oracles.bounded import Bounded, apply
from ulpcheck.oracles.engine.ball import Ball, Machine
from ulpcheck.oracles.engine.tables import primitive
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.functions import maximum, rounded, sqrt
from ulpcheck.oracles.parts.adamw_scalars import Average, Hyperparameters, coefficients
from ulpcheck.oracles.parts.tensor_lists import elementwise, format_of
from ulpcheck.oracles.rules.allowances import allowance, range_error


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
    settings = Hyperparameters(step, lr, betas, eps, weight_decay, mode, bias_correction, grad_scale)
    return elementwise(partial(_update, settings, maximize, amsgrad), lists)


def _update(settings: Hyperparameters, maximize: bool, amsgrad: bool, **old: Bounded) -> dict[str, Bounded]:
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
    moved = moved.admitting(in_any_order, w, m, v, denominator, c2=k.c2, gain=k.gain, growth=k.growth)
    return {"params": moved, **new}


def _unchanged(**old: Bounded) -> dict[str, Bounded]:
    return {name: each.exact() for name, each in old.items() if name != "grads"}


def moving_average(old: Bounded, new: Bounded, k: Average) -> Bounded:
    """beta*old + (1 - beta)*new, as written or as a lerp, which rounds the difference of the two."""
    return apply(average, old, new, k=k)


def _averaged(m: Machine, old: Ball, new: Ball, k: Average) -> Array:
    return asarray(old.value * m.numbers.number(k.beta) + new.value * m.numbers.number(1 - k.beta))


@primitive(_averaged)
def average(m: Machine, y: Ball, old: Ball, new: Ball, k: Average) -> Array:
    reaches, limit = (old.reach, new.reach), m.arithmetic.working.largest
    error = reaches[0] * k.from_old + reaches[1] * k.from_new + k.floor
    for operand, weight in ((old, k.beta), (new, 1 - k.beta)):
        error = error if operand.is_exact else error + operand.error * float(weight)
    if reaches[0].max() + reaches[1].max() < limit:
        return asarray(error)
    # A lerp overflows sooner, and makes NaN of an infinity. A NaN stays one in every form.
    is_nan = np.isnan(old.size) | np.isnan(new.size)
    return np.where(is_nan, 0, np.where(reaches[0] + reaches[1] < limit, error, np.inf))


def _written(x: Bounded, tensor: Bounded, **how: Any) -> Bounded:
    """`x`, which a kernel in several stages writes to `tensor` and reads again."""
    format = format_of(tensor)
    return rounded(x, format, **how) if x.arithmetic.rounds_between_stages(format) else x


def _reread(x: Bounded, tensor: Bounded) -> Bounded:
    """Likewise, but with no underflow, which only `loose` admits.

    In float16 a first gradient of 1e-3 would leave v = 0, and make the step 100,000 times too long.
    """
    return _written(x, tensor, scale=1, in_range=True)


@allowance
def in_any_order(
    arithmetic: Arithmetic,
    own: Ball,
    w: Ball,
    m: Ball,
    v: Ball,
    denominator: Ball,
    *,
    c2: float,
    gain: float,
    growth: float,
) -> Array:
    """A weight is not judged if m/c1, m/denominator, v/c2 or weight_decay*w could overflow on the way."""

    def overflow(w: Array, m: Array, v: Array, denominator: Array) -> Array:
        direction = gain * m / np.minimum(denominator, 1)
        largest = np.maximum(growth * np.maximum(w, direction), v / c2)
        return range_error(arithmetic, [largest], 0, headroom=2)  # for the sum of two of them

    at_worst = overflow(w.size.max(), m.size.max(), v.size.max(), denominator.size.min())
    return overflow(w.size, m.size, v.size, denominator.size) if at_worst else at_worst
