"""torch's three AdamW kernels, with signatures like any user's."""

from functools import partial
from itertools import compress
from typing import Any

import torch
from torch.optim.adamw import adamw as functional_adamw

from ulpcheck.props.cases.operator import Reference
from ulpcheck.props.kernel.signature import Unsupported
from ulpcheck.props.operators.adamw.optimizers import Missed, own_steps
from ulpcheck.props.operators.shared import signed

Tensors = list[torch.Tensor]


def _adamw(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    maximize: bool,
    amsgrad: bool,
    max_exp_avg_sqs: Tensors | None = None,
    grad_scale: float | None = None,
    found_inf: bool = False,
    missed_steps: Missed = (),
    path: str,
) -> None:
    lists = [params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs or []]
    if len({each[0].dtype for each in lists if each}) > 1:
        raise Unsupported("torch's AdamW takes parameters, gradients and moments of one dtype")
    settings: dict[str, Any] = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
    settings |= {"beta1": betas[0], "beta2": betas[1], "maximize": maximize, "amsgrad": amsgrad}
    settings |= {"fused": True} if path == "fused" else {"foreach": path == "foreach"}
    if grad_scale is not None or found_inf:
        lists[1] = [each.clone() for each in grads]  # it writes them back unscaled, by design
        for name, value in (("grad_scale", grad_scale), ("found_inf", found_inf)):
            settings[name] = None if value is None else params[0].new_tensor(value, dtype=torch.float32)
    own, device = own_steps(step, missed_steps, len(params)), params[0].device if path == "fused" else "cpu"
    steps = list(torch.tensor([each - 1 for each in own if each], dtype=torch.float32, device=device))
    params, grads, means, squares, peaks = (list(compress(each, own)) for each in lists)
    try:
        with torch.no_grad():
            functional_adamw(params, grads, means, squares, peaks, steps, **settings)
    except RuntimeError as error:
        if path == "fused" and "same dtype, device, and layout" in str(error):
            raise Unsupported("on this device the fused kernel refuses layouts that differ") from error
        raise


def _reference(path: str, *without: str, **how: Any) -> Reference:
    return Reference(signed(partial(_adamw, path=path), _adamw, "path", *without), path, **how)


REFERENCES = (
    _reference("for-loop", "grad_scale", "found_inf", aliases=(torch.optim.AdamW,)),
    _reference("foreach", "grad_scale", "found_inf"),
    _reference("fused"),
)
