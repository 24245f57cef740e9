"""torch's three AdamW kernels, with signatures like any user's."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch.optim.adamw import adamw as functional_adamw

from ulpcheck.props.cases.operator import Reference
from ulpcheck.props.kernel.signature import Unsupported
from ulpcheck.props.operators.adamw.optimizers import Missed, own_steps

Tensors = list[torch.Tensor]


def _torch_step(
    lists: tuple[Tensors, Tensors, Tensors, Tensors],
    peaks: Tensors | None,
    step: int,
    missed: Missed,
    **settings: Any,
) -> None:
    if len({each[0].dtype for each in (*lists, peaks or lists[0])}) > 1:
        raise Unsupported("torch's AdamW takes parameters, gradients and moments of one dtype")
    device = lists[0][0].device if settings.get("fused") else "cpu"
    own = own_steps(step, missed, len(lists[0]))
    steps = list(torch.tensor([each - 1 for each in own if each], dtype=torch.float32, device=device))
    params, grads, means, squares, peaks = (list(compress(each, own)) for each in (*lists, peaks or []))
    beta1, beta2 = settings.pop("betas")
    with torch.no_grad():
        functional_adamw(params, grads, means, squares, peaks, steps, beta1=beta1, beta2=beta2, **settings)


def _unfused(foreach: bool) -> Callable[..., None]:
    def adamw(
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
        missed_steps: Missed = (),
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"maximize": maximize, "amsgrad": amsgrad, "foreach": foreach}
        _torch_step(
            (params, grads, exp_avgs, exp_avg_sqs), max_exp_avg_sqs, step, missed_steps, **settings, **flags
        )

    return adamw


def _fused(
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
    found_inf: bool,
    missed_steps: Missed = (),
) -> None:
    settings: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
    settings |= {"maximize": maximize, "amsgrad": amsgrad, "fused": True}
    if grad_scale is not None or found_inf:
        grads = [each.clone() for each in grads]  # it writes them back unscaled, by design
        for name, value in (("grad_scale", grad_scale), ("found_inf", found_inf)):
            settings[name] = None if value is None else params[0].new_tensor(value, dtype=torch.float32)
    try:
        _torch_step((params, grads, exp_avgs, exp_avg_sqs), max_exp_avg_sqs, step, missed_steps, **settings)
    except RuntimeError as error:
        if "same dtype, device, and layout" in str(error):
            raise Unsupported("on this device the fused kernel refuses layouts that differ") from error
        raise


REFERENCES = (
    Reference(_unfused(foreach=False), "for-loop", aliases=(torch.optim.AdamW,)),
    Reference(_unfused(foreach=True), "foreach"),
    Reference(_fused, "fused"),
)
