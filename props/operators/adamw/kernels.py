"""torch's three AdamW kernels, with signatures like any user's."""

from functools import partial
from itertools import compress
from typing import Any

import torch
from torch.optim.adamw import adamw as functional_adamw

from ulpcheck.oracles.adamw import adamw
from ulpcheck.props.cases.operator import Reference
from ulpcheck.props.kernel.signature import Unsupported
from ulpcheck.props.operators.adamw.optimizers import own_steps
from ulpcheck.props.operators.shared import refusing, signed

_SCALING = ("grad_scale", "found_inf")  # which only the fused kernel takes


def _adamw(path: str, *given: list[torch.Tensor], step: int, **settings: Any) -> None:
    lists, first = [*given, settings.pop("max_exp_avg_sqs", None) or []], given[0][0]
    if len({each[0].dtype for each in lists if each}) > 1:
        raise Unsupported("torch's AdamW takes parameters, gradients and moments of one dtype")
    settings["beta1"], settings["beta2"] = settings.pop("betas")
    settings |= {"fused": True} if path == "fused" else {"foreach": path == "foreach"}
    if any((scaling := {name: settings.pop(name, None) for name in _SCALING}).values()):
        lists[1] = [each.clone() for each in lists[1]]  # it writes them back unscaled, by design
        settings |= {n: first.new_tensor(x, dtype=torch.float32) for n, x in scaling.items() if x is not None}
    own = own_steps(step, settings.pop("missed_steps", ()), len(given[0]))
    device = first.device if path == "fused" else "cpu"
    steps = list(torch.tensor([each - 1 for each in own if each], dtype=torch.float32, device=device))
    params, grads, means, squares, peaks = (list(compress(each, own)) for each in lists)
    signs = ["same dtype, device, and layout"] if path == "fused" else []
    with refusing("on this device the fused kernel refuses layouts that differ", *signs), torch.no_grad():
        functional_adamw(params, grads, means, squares, peaks, steps, **settings)


def _reference(path: str, *without: str, **how: Any) -> Reference:
    return Reference(signed(partial(_adamw, path), adamw, "mode", "bias_correction", *without), path, **how)


REFERENCES = (
    _reference("for-loop", *_SCALING, aliases=(torch.optim.AdamW,)),
    _reference("foreach", *_SCALING),
    _reference("fused"),
)
