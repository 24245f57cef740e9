"""softmax, log_softmax and their backward kernels."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles import softmax as oracle
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.formats import Array, Shape
from ulpcheck.props.cases.case import Case, RawTensor
from ulpcheck.props.cases.operator import INTEGER, Operator, Option, Reference, Sampling, Tensor, one_of
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import Axis
from ulpcheck.props.cases.values import FAMILIES, portable_exp, portable_log
from ulpcheck.props.kernel.signature import Unsupported
from ulpcheck.props.operators.shared import is_stated, operator_for
from ulpcheck.props.operators.softmax.huge import SOFTMAX
from ulpcheck.props.process import internals

DIM = Option("dim", INTEGER)
LOGITS = Tensor("input", masks=True)


def rows_along_dim(plan: Plan, *names: str) -> tuple[Shape, list[int]]:
    """One shape for the named tensors, and the axes that `dim` reduces."""
    pinned = next((name for name in names if name in plan.space.pins), names[0])
    rank = plan.rank(pinned, [1, 2, 2, 2, 3, 3, 4, 5])
    dim = plan.option("dim", [-1] * max(rank, 1) + [*range(rank), *range(-rank, -1)])
    dims = dim if isinstance(dim, tuple) else (dim,)
    plan.require(all(-rank <= each < rank for each in dims), f"dim={dim} does not fit rank {rank}")
    widths = {each % rank: Axis(f"width {number}", "width") for number, each in enumerate(dims)}
    axes = [widths.get(axis, Axis(f"rows {axis}", "rows")) for axis in range(rank)]
    return plan.shapes(dict.fromkeys(names, axes))[names[0]], list(widths)


def log_probabilities(raw: RawTensor) -> Array:
    centred = raw.values - raw.values.max(1, keepdims=True)
    total = np.add.accumulate(portable_exp(centred), 1)[:, -1:]  # in sequence, so the same bits everywhere
    return np.asarray(centred - portable_log(total))


def probabilities(raw: RawTensor) -> Array:
    return portable_exp(log_probabilities(raw))


def _as_drawn(raw: RawTensor) -> Array:
    return np.where(np.isinf(raw.values), 0, raw.values)


def _plan_forward(plan: Plan) -> None:
    shape, along = rows_along_dim(plan, "input")
    # Libraries differ on a row with nothing left, so it is drawn only once the convention is stated.
    if draws_masked_rows := is_stated(plan, "masked_rows"):
        plan.option("masked_rows", ["nan", "zero"])
    plan.tensor("input", shape, along, families=list(FAMILIES) if draws_masked_rows else None)


def _plan_backward(plan: Plan) -> None:
    shape, along = rows_along_dim(plan, "grad_output", "output")
    plan.tensor("output", shape, along)  # first, so that the scenario's family is its own
    plan.tensor("grad_output", shape, along)


def _facts(case: Case) -> dict[str, Any]:
    shape = next(iter(case.tensors.values())).shape
    return {"last_axis": not shape or case.options["dim"] % len(shape) == len(shape) - 1}


def _forward(formula: Callable[..., Bounded], *conventions: Option) -> Operator:
    sampling = Sampling(_plan_forward, (Scenario(5, 4, "masked_rows"),), huge=SOFTMAX)
    return operator_for(formula, (LOGITS, DIM, *conventions), sampling, _facts)


def _backward(backward: Callable[..., Bounded], true_output: Callable[[RawTensor], Array]) -> Operator:
    @wraps(backward)
    def formula(grad_output: Bounded, output: Bounded, dim: int) -> Bounded:
        if grad_output.shape != output.shape:
            raise BadValue(f"grad_output has shape {grad_output.shape}, but output has {output.shape}")
        return backward(grad_output, output, dim)

    def reference(grad_output: torch.Tensor, output: torch.Tensor, dim: int) -> Any:
        if not (kernel := internals.backward_kernel(backward.__name__)):
            raise Unsupported("this torch does not offer that kernel")
        return kernel(grad_output, output, dim, output.dtype)

    forms = {"forward's result": true_output, "any numbers": _as_drawn}
    output = Tensor("output", differentiable=False, masks=True, forms=forms)
    arguments = (Tensor("grad_output", differentiable=False), output, DIM)
    return operator_for(formula, arguments, Sampling(_plan_backward), _facts, (Reference(reference),))


OPERATORS = (
    _forward(oracle.softmax, Option("masked_rows", one_of("nan", "zero"))),
    _forward(oracle.log_softmax),
    _backward(oracle.softmax_backward, probabilities),
    _backward(oracle.log_softmax_backward, log_probabilities),
)
