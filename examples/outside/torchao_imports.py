"""torchao's modules of Triton kernels, which define none unless they see a GPU, and casts to fp8 for them."""

from unittest import mock

import interpreter  # noqa: F401
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter as runtime

__all__ = ["LinearMMConfig", "by_group", "by_row", "inference", "int8_mm", "plain", "tensorwise", "training"]
FP8 = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}


def convert_float(data, source, target, rounding, convert=runtime._convert_float):
    """A GPU rounds to even and saturates. The interpreter's own casts do neither, and know no NaN."""
    if source in FP8:
        return torch.tensor(data).view(FP8[source]).float().numpy().astype(runtime._get_np_dtype(target))
    if target in FP8:
        largest = torch.finfo(FP8[target]).max
        return torch.tensor(data).clamp(-largest, largest).to(FP8[target]).view(torch.uint8).numpy()
    return convert(data, source, target, rounding)


def autotune(configs, key, real=triton.autotune, **options):
    """One of torchao's keys names no argument, which Triton 3.9 refuses."""
    return lambda kernel: real(configs, [each for each in key if each in kernel.arg_names], **options)(kernel)


runtime._convert_float = convert_float
with mock.patch("torch.utils._triton.has_triton", return_value=True), mock.patch("triton.autotune", autotune):
    from torchao.float8.float8_training_tensor import LinearMMConfig
    from torchao.kernel import blockwise_quantization as inference
    from torchao.prototype.blockwise_fp8_training import kernels as training
    from torchao.prototype.float8nocompile.kernels import fp8_dynamic_tensorwise as tensorwise
    from torchao.prototype.moe_training import utils as plain
    from torchao.prototype.moe_training.kernels import float8_rowwise as by_row
    from torchao.prototype.moe_training.kernels import jagged_float8_scales as by_group
    from torchao.prototype.quantized_training import int8_mm

    inference._get_triton_impls()
