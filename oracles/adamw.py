"""One step of AdamW on lists of tensors. notebooks/adamw.ipynb derives the allowances.

With c1 = 1 - b1^t and c2 = 1 - b2^t, or both 1 without bias correction:

    m = b1 m + (1 - b1) g          v = b2 v + (1 - b2) g^2
    mode 0 (torch):         w = w (1 - lr wd) - (lr / c1) m / (sqrt(v / c2) + eps)
    mode 1 (transformers):  w = (w - (lr sqrt(c2) / c1) m / (sqrt(v) + eps)) (1 - lr wd)

`standard` admits scalars in float32 or double, moving averages as written or as a lerp from either end, and
any usual order of the step and the decay. A kernel may also store a moment, an unscaled gradient or the
decayed weight in its own tensor, and read it again.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate, cycle, islice

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded, apply
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.views import Piece
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.oracles.functions import maximum, saved, sqrt
from ulpcheck.oracles.parts import adamw_scalars as scalars
from ulpcheck.oracles.rules.allowances import allowance, range_error

# Smaller tensors are joined, so that the cost follows the elements. mpmath can afford so many at once.
BATCH = 1024


def adamw(
    params: Sequence[Bounded],
    grads: Sequence[Bounded],
    exp_avgs: Sequence[Bounded],
    exp_avg_sqs: Sequence[Bounded],
    *,
    step: int = 1,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    mode: int = 0,
    bias_correction: bool = True,
    maximize: bool = False,
    amsgrad: bool = False,
    max_exp_avg_sqs: Sequence[Bounded] | None = None,
    grad_scale: float | None = None,
    found_inf: bool = False,
    missed_steps: Sequence[int | None] = (),
) -> dict[str, list[Bounded]]:
    """The new state. The tensors in turn are `missed_steps` behind, and for None they miss this step."""
    lists = {"params": params, "grads": grads, "exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    if max_exp_avg_sqs is not None:
        lists["max_exp_avg_sqs"] = max_exp_avg_sqs
    elif amsgrad:
        raise BadValue("amsgrad=True needs max_exp_avg_sqs, the largest second moments so far")

    def update(missed: int | None, old: Mapping[str, Bounded]) -> dict[str, Bounded]:
        new = {name: each.exact() for name, each in old.items() if name != "grads"}
        if found_inf or missed is None:
            return new
        w, g = old["params"], old["grads"]
        if grad_scale is not None:
            g = _reread(g * scalars.reciprocal(g, grad_scale), g)
        new["exp_avgs"] = apply(scalars.average, old["exp_avgs"], -g if maximize else g, beta=betas[0])
        new["exp_avg_sqs"] = apply(scalars.average, old["exp_avg_sqs"], g * g, beta=betas[1])
        m, v = (_reread(new[name], old[name]) for name in ("exp_avgs", "exp_avg_sqs"))
        if amsgrad:
            new["max_exp_avg_sqs"] = maximum(old["max_exp_avg_sqs"], v)
            v = _reread(new["max_exp_avg_sqs"], old["max_exp_avg_sqs"])

        c1, c2 = (scalars.correction(b if bias_correction else 0, step - missed, w.arithmetic) for b in betas)
        denominator = sqrt(v) + scalars.epsilon(w, eps, None if mode else c2)
        descent, kept = m * scalars.step_size(w, lr, c1, c2) / denominator, scalars.kept(w, lr, weight_decay)
        if not weight_decay:
            moved = w - descent
        else:
            own = FLOATS[stored_array(w).dtype.name]
            moved = saved(w - descent, own) * kept if mode else saved(w * kept, own) - descent
        sizes = {"c1": float(c1.exact), "c2": float(c2.exact), "growth": max(1, lr) * max(1, weight_decay)}
        return new | {"params": moved.admitting(in_any_order, w, m, v, denominator, **sizes)}

    return elementwise(update, list(islice(cycle(missed_steps or [0]), len(params))), lists)


def _reread(x: Bounded, tensor: Bounded) -> Bounded:
    """`x`, which a kernel may write to `tensor` and read again. Only `loose` admits an underflow there.

    In float16 a first gradient of 1e-3 would leave v = 0, and make the step 100,000 times too long.
    """
    return saved(x, FLOATS[stored_array(tensor).dtype.name], scale=1, in_range=True)


@allowance
def in_any_order(
    arithmetic: Arithmetic, own: Ball, *operands: Ball, c1: float, c2: float, growth: float
) -> Array:
    """A weight is not judged if m/c1, m/denominator, v/c2 or weight_decay*w could overflow on the way."""
    w, m, v, denominator = (each.size for each in operands)
    direction = m / c1 / np.minimum(denominator, 1)
    largest = np.maximum(growth * np.maximum(w, direction), v / c2)
    return range_error(arithmetic, [largest], 0, headroom=2)  # for the sum of two of them


def elementwise(
    formula: Callable[..., Mapping[str, Bounded]],
    settings: Sequence[Hashable],
    lists: Mapping[str, Sequence[Bounded]],
) -> dict[str, list[Bounded]]:
    """`formula(setting, tensors by name)` at each position of `lists`, which are inputs. No gradients."""
    (first, models), *others = lists.items()
    for name, tensors in others:
        if len(tensors) != len(models):
            raise BadValue(f"{name} has {len(tensors)} tensor(s), but {first} has {len(models)}")
        for at, (tensor, model) in enumerate(zip(tensors, models, strict=True)):
            if tensor.shape != model.shape:
                raise BadValue(f"{name}[{at}] has shape {tensor.shape}, but {first}[{at}] has {model.shape}")

    sizes, filled = [stored_array(each).size for each in models], Counter[Hashable]()
    batches = defaultdict[Hashable, list[int]](list)
    for at, size in enumerate(sizes):
        kind = settings[at], *(stored_array(tensors[at]).dtype for tensors in lists.values())
        filled[kind] += size if size < BATCH else 0
        batches[(kind, filled[kind] // BATCH) if size < BATCH else at].append(at)

    results = defaultdict[str, list[Bounded]](lambda: list(models))
    for batch in batches.values():
        given = {name: _joined([tensors[at] for at in batch]) for name, tensors in lists.items()}
        for name, x in formula(settings[batch[0]], given).items():
            for at, start in zip(batch, accumulate((sizes[at] for at in batch), initial=0), strict=False):
                results[name][at] = Bounded(Piece(x.node, start, models[at].shape)) if batch[1:] else x
    return dict(results)


def stored_array(tensor: Bounded) -> Array:
    assert tensor.leaf is not None
    return tensor.leaf.array


def _joined(tensors: Sequence[Bounded]) -> Bounded:
    if len(tensors) == 1:
        return tensors[0]
    return Bounded.stored(np.concatenate([stored_array(x).ravel() for x in tensors]), tensors[0].arithmetic)
