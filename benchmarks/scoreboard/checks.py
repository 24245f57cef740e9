"""Each check says whether it accepts a trial. All get the gradients too, and accept a NaN that is right."""

from collections.abc import Callable

import torch
from torch import Tensor

from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.operator import grouped
from ulpcheck.props.verdicts.judge import judge

from .trials import Trial

Check = Callable[[Trial], bool]

# Elements. gradcheck calls the kernel twice for each one whenever it fails.
GRADCHECK_UP_TO = 400


def assert_close(trial: Trial) -> bool:
    return all(is_within_defaults(trial.got[name], exact) for name, exact in trial.exact.items())


def is_within_defaults(got: Tensor, exact: Tensor) -> bool:
    """Default tolerances, against float64."""
    try:
        torch.testing.assert_close(got, exact.to(got.dtype), equal_nan=True)
    except AssertionError:
        return False
    return True


def kernelbench(trial: Trial) -> bool:
    """allclose at 1e-4, or 1e-2 for half types."""

    def is_close(got: Tensor, exact: Tensor) -> bool:
        tolerance = 1e-2 if got.element_size() == 2 else 1e-4
        return torch.allclose(got, exact.to(got.dtype), tolerance, tolerance, equal_nan=True)

    return all(is_close(trial.got[name], exact) for name, exact in trial.exact.items())


def flash_attention(trial: Trial) -> bool:
    return all(is_within_twice(trial.got[name], trial.torchs[name], x) for name, x in trial.exact.items())


def is_within_twice(got: Tensor, torchs: Tensor, exact: Tensor) -> bool:
    """The largest error is at most twice torch's own, plus twice the rounding of adding 0.3."""
    rounded = exact.to(got.dtype)
    floor = _largest_error(rounded + 0.3 - 0.3, rounded)
    return _largest_error(got, rounded) <= 2 * _largest_error(torchs, rounded) + 2 * floor


def gradcheck(trial: Trial) -> bool:
    """The kernel's gradients against its own finite differences, in float64, on small and finite cases."""
    case = trial.cast("float64")
    names = case.differentiated
    sizes = [case.tensors[name].size for name in names]
    if not sizes or 0 in sizes or sum(sizes) > GRADCHECK_UP_TO:
        return True

    def output(*leaves: Tensor) -> Tensor:
        # Fresh copies, since a kernel may update its running statistics.
        tensors = {name: dtypes.to_torch(each.copy()) for name, each in case.inputs.items()}
        tensors |= {name: leaf.clone() for name, leaf in zip(names, leaves, strict=True)}
        result: Tensor = trial.job.kernel(grouped(tensors) | case.options)
        return result

    leaves = [dtypes.to_torch(case.tensors[name].copy()).requires_grad_() for name in names]
    if not all(each.isfinite().all() for each in [*leaves, *trial.exact.values()]):
        return True
    return torch.autograd.gradcheck(
        output, leaves, fast_mode=True, check_undefined_grad=False, raise_exception=False
    )


def derived_bounds(trial: Trial) -> bool:
    return not judge(trial.case, trial.outcome, trial.job.conditions.contract, confirm=False).problems


def _largest_error(got: Tensor, exact: Tensor) -> float:
    agrees = (got == exact) | (got.isnan() & exact.isnan())
    errors = (got.double() - exact.double()).abs().nan_to_num(torch.inf, torch.inf).masked_fill(agrees, 0)
    return float(errors.max()) if errors.numel() else 0.0


RIVALS: dict[str, Check] = {
    "assert_close": assert_close,
    "KernelBench": kernelbench,
    "FlashAttention": flash_attention,
    "gradcheck": gradcheck,
}
