"""softmax, log_softmax and their backward kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ulpcheck.errors import BadValue
from ulpcheck.oracles import softmax as oracle
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases.case import Case, RawTensor
from ulpcheck.props.cases.operator import (
    INTEGER,
    Diagnosing,
    Operator,
    Option,
    Reference,
    Sampling,
    Tensor,
    declared,
    one_of,
)
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import Axis
from ulpcheck.props.cases.values import FAMILIES, portable_exp, portable_log
from ulpcheck.props.huge.case import HugeSampling
from ulpcheck.props.kernel.signature import Unsupported
from ulpcheck.props.operators.softmax.huge import SOFTMAX
from ulpcheck.props.process import internals

DIM = Option("dim", INTEGER)
LOGITS = Tensor("input", masks=True)


def rows_along_dim(plan: Plan, *names: str) -> tuple[Shape, int]:
    """One shape for the named tensors, and the `dim` along which it is reduced."""
    pinned = next((name for name in names if name in plan.space.pins), names[0])
    rank = plan.rank(pinned, [1, 2, 2, 2, 3, 3, 4, 5])
    dim = plan.option("dim", [-1] * rank + [*range(rank), *range(-rank, -1)])
    plan.require(-rank <= dim < rank, f"dim={dim} does not fit rank {rank}")
    axes = [
        Axis("width", "width") if axis == dim % rank else Axis(f"rows {axis}", "rows") for axis in range(rank)
    ]
    return plan.shapes(dict.fromkeys(names, axes))[names[0]], dim


def log_probabilities(raw: RawTensor) -> Array:
    centred = raw.values - raw.values.max(1, keepdims=True)
    total = np.add.accumulate(portable_exp(centred), 1)[:, -1:]  # in sequence, so the same bits everywhere
    return np.asarray(centred - portable_log(total))


def probabilities(raw: RawTensor) -> Array:
    return portable_exp(log_probabilities(raw))


def _as_drawn(raw: RawTensor) -> Array:
    return np.where(np.isinf(raw.values), 0, raw.values)


def _plan_forward(plan: Plan) -> None:
    shape, dim = rows_along_dim(plan, "input")
    # Libraries differ on a row with nothing left, so it is drawn only once the convention is stated.
    is_stated = plan.varies("masked_rows") or "masked_rows" in plan.space.fixed
    if is_stated:
        plan.option("masked_rows", ["nan", "zero"])
    plan.tensor("input", shape, dim, families=list(FAMILIES) if is_stated else None)


def _plan_backward(plan: Plan) -> None:
    shape, dim = rows_along_dim(plan, "grad_output", "output")
    plan.tensor("output", shape, dim)  # first, so that the scenario's family is its own
    plan.tensor("grad_output", shape, dim)


def _facts(case: Case) -> dict[str, Any]:
    shape = next(iter(case.tensors.values())).shape
    return {"last_axis": not shape or case.options["dim"] % len(shape) == len(shape) - 1}


def _forward(name: str, formula: Callable[..., Bounded], *conventions: Option) -> Operator:
    function = getattr(F, name)
    aliases = (function, getattr(torch, name), getattr(torch.special, name), getattr(torch.Tensor, name))
    reference = Reference(lambda input, dim: function(input, dim), aliases=aliases)
    boundary = (Scenario(5, 4, "masked_rows"),)
    arguments = declared(formula, LOGITS, DIM, *conventions)
    return Operator(
        name,
        formula,
        arguments,
        HugeSampling(_plan_forward, boundary, huge=SOFTMAX),
        (reference,),
        Diagnosing(_facts),
    )


def _backward(
    name: str, backward: Callable[..., Bounded], true_output: Callable[[RawTensor], Array]
) -> Operator:
    def formula(grad_output: Bounded, output: Bounded, dim: int) -> Bounded:
        if grad_output.shape != output.shape:
            raise BadValue(f"grad_output has shape {grad_output.shape}, but output has {output.shape}")
        return backward(grad_output, output, dim)

    def reference(grad_output: torch.Tensor, output: torch.Tensor, dim: int) -> Any:
        if not (kernel := internals.backward_kernel(name)):
            raise Unsupported("this torch does not offer that kernel")
        return kernel(grad_output, output, dim, output.dtype)

    forms = {"forward's result": true_output, "any numbers": _as_drawn}
    arguments = declared(
        backward,
        Tensor("grad_output", differentiable=False),
        Tensor("output", differentiable=False, masks=True, forms=forms),
        DIM,
    )
    return Operator(
        name, formula, arguments, Sampling(_plan_backward), (Reference(reference),), Diagnosing(_facts)
    )


OPERATORS = (
    _forward("softmax", oracle.softmax, Option("masked_rows", one_of("nan", "zero"))),
    _forward("log_softmax", oracle.log_softmax),
    _backward("softmax_backward", oracle.softmax_backward, probabilities),
    _backward("log_softmax_backward", oracle.log_softmax_backward, log_probabilities),
)
