"""The property runs: torch's kernels are within their bounds, known faults aside.

Three places where kernels go wrong come first. Each has a twin, which runs the same property on a kernel with
a fault planted there. The last test covers every kernel and dtype.
"""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given

import ulpcheck
from tests.helpers import setting
from tests.torch_kernels.conftest import IS_AUDITED_CPU, ON_CUDA, seeded
from ulpcheck.props.search.budget import Budget
from ulpcheck.report.model import Report
from ulpcheck.runs import audit, running

DTYPES = ["float32", "bfloat16"]
NEAR_ZERO = 1e-20


def softmax_gradient_at_near_zero_y(device, examples, kernel=None):
    """dX = Y * (dY - sum(dY * Y)) is tiny where Y is, so any absolute tolerance would accept a zero."""

    @seeded(3 * examples)
    @given(ulpcheck.cases("softmax_backward", dtype=DTYPES, device=device, vary=["dim"]))
    def holds(case):
        y = case.arguments["output"].abs()
        assume(((y > 0) & (y < NEAR_ZERO)).any())
        case.check(kernel)

    holds()


@pytest.mark.sampled(2)
def test_softmax_gradient_at_near_zero_y(device, examples):
    softmax_gradient_at_near_zero_y(device, examples)


@pytest.mark.thorough
def test_a_softmax_gradient_that_drops_near_zero_y_fails(device, examples):
    def drops_near_zero_y(grad_output, output, dim):
        dy, y = grad_output.double(), output.double()
        dx = y * (dy - (dy * y).sum(dim, keepdim=True))
        return dx.masked_fill(y.abs() < NEAR_ZERO, 0).to(output.dtype)

    with pytest.raises(ulpcheck.Failure, match="got 0, exact"):
        softmax_gradient_at_near_zero_y(device, examples, drops_near_zero_y)


def loss_at_huge_class_counts(loss, device, examples, kernel=None):
    """A language model's vocabulary is wider than any block, and than a 16-bit index."""
    shape = (range(1, 3), range(65_537, 131_074))

    @seeded(examples)
    @given(ulpcheck.cases(loss, dtype=DTYPES, device=device, shape=shape, vary=["reduction"]))
    def holds(case):
        assert case.arguments["input"].shape[1] > 2**16
        case.check(kernel)

    holds()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("loss", ["cross_entropy", "nll_loss"])
def test_loss_at_huge_class_counts(loss, device, examples):
    loss_at_huge_class_counts(loss, device, examples)


@pytest.mark.thorough
def test_a_loss_with_16_bit_targets_fails(device, examples):
    def wraps_its_targets(input, target, reduction):
        return F.nll_loss(input.double(), target % 2**16, reduction=reduction).to(input.dtype)

    with pytest.raises(ulpcheck.Failure, match=r"shape \(1, 65537\)"):
        loss_at_huge_class_counts("nll_loss", device, examples, wraps_its_targets)


def non_contiguous_strides(operator, device, examples, kernel=None):
    """Transposes, slices and expanded tensors reach a kernel as views, whose strides it must follow."""
    layouts = ["permuted", "channels_last", "sliced", "padded", "narrowed", "broadcast"]

    @seeded(3 * examples)
    @given(ulpcheck.cases(operator, dtype=DTYPES, device=device, layouts=layouts))
    def holds(case):
        assume(not case.arguments["input"].is_contiguous())
        case.check(kernel)

    holds()


@pytest.mark.sampled(8)
@pytest.mark.parametrize("operator", ["softmax", "layer_norm", "cross_entropy"])
def test_non_contiguous_strides(operator, device, examples):
    non_contiguous_strides(operator, device, examples)


@pytest.mark.thorough
def test_a_softmax_that_ignores_strides_fails(device, examples):
    def ignores_strides(input):
        packed = input.detach().as_strided(input.shape, torch.empty(input.shape).stride())
        return (packed.double() + (input.double() - input.detach()).nan_to_num()).softmax(-1).to(input.dtype)

    with pytest.raises(ulpcheck.Failure, match="passes when: input is contiguous"):
        non_contiguous_strides("softmax", device, examples, ignores_strides)


def every_kernel_and_dtype():
    has_cuda = torch.cuda.is_available()
    for device, marks in [("cpu", []), *[("cuda", ON_CUDA)] * has_cuda]:
        for job in audit.plan([], None, [], device=device):
            # Shrinking the many known faults of half-precision layers takes most of the time.
            is_layer = job.space.operator.name.startswith(("conv_", "conv1", "conv3", "chain"))
            is_quick = job.dtype in DTYPES[: 1 if is_layer else None] and "compiled" not in job.kernel.name
            slow = [] if is_quick else [pytest.mark.thorough]
            name = f"{job.space.operator.name}-{job.kernel.name}-{job.dtype}-{device}"
            yield pytest.param(job, id=name, marks=[*slow, *marks])
    if not has_cuda:
        yield pytest.param(None, id="cuda", marks=ON_CUDA)


@pytest.mark.sampled(20)
@pytest.mark.parametrize("job", list(every_kernel_and_dtype()))
def test_torch_is_within_its_bounds(job, examples):
    """The boundary cases that `verify` starts with, then drawn ones in which every argument varies."""
    space, is_quick = job.space, examples < 100
    operator = space.operator
    dtype = {name or operator.required[0]: each for name, each in space.dtypes.items()}
    vary = [name for name in space.varied if name in operator.optional]

    @seeded(3 if is_quick else examples)
    @given(ulpcheck.cases(operator, dtype=dtype, device=job.conditions.device, vary=vary))
    def holds(case):
        case.check(job.kernel.reference)

    avoids_onednn = is_quick and not IS_AUDITED_CPU
    with setting(torch.backends.mkldnn, "enabled", False) if avoids_onednn else nullcontext():
        run = running.run(job, Budget(0, is_brief=is_quick, explains=False), seed=0)
        report = Report(0, [run], {})
        assert report.verdict == "pass", str(report)
        if job.kernel.name != "compiled-sample":  # it takes one chain, which is a boundary case
            holds()
