"""The CUDA contract's constants, against a real GPU. test_emulated_hardware.py needs none."""

import pytest
import torch

from tests.helpers import bounded, needs_cuda, ratios, setting
from ulpcheck.oracles import functions
from ulpcheck.oracles.contracts import STANDARD, STRICT
from ulpcheck.props.kernel import devices

pytestmark = [needs_cuda, pytest.mark.cuda]

COUNT = 2**20
LOG2_E, LN_2 = "0f3FB8AA3B", "0f3F317218"
# What nvcc emits for __expf, __logf, sqrtf, rsqrtf and __fdividef under --use_fast_math.
FAST = {
    "exp": (f"mul.ftz.f32 $0, $1, {LOG2_E}; ex2.approx.ftz.f32 $0, $0;", lambda x, y: functions.exp(x)),
    "log": (f"lg2.approx.ftz.f32 $0, $1; mul.ftz.f32 $0, $0, {LN_2};", lambda x, y: functions.log(x)),
    "sqrt": ("sqrt.approx.ftz.f32 $0, $1;", lambda x, y: x**0.5),
    "rsqrt": ("rsqrt.approx.ftz.f32 $0, $1;", lambda x, y: x**-0.5),
    "divide": ("div.approx.ftz.f32 $0, $1, $2;", lambda x, y: x / y),
}


def arguments(name, dtype=torch.float32, seed=0):
    """Half of them over the whole range, and half near 1."""
    uniform = torch.rand(COUNT, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    if name in ("exp", "expm1", "tanh", "erf"):
        return torch.cat([uniform[::2] * 200 - 110, uniform[1::2] * 8 - 4]).to(dtype)
    return torch.cat([torch.exp2(uniform[::2] * 277 - 149), 0.5 + 1.5 * uniform[1::2]]).to(dtype)


@pytest.mark.parametrize("name", FAST)
def test_fast_instructions_meet_standard_and_not_strict(name):
    instruction = pytest.importorskip("tests.oracles.ptx").instruction
    assembly, formula = FAST[name]
    x, y = arguments(name), arguments(name, seed=1)
    got = instruction(assembly, x.cuda(), y.cuda())
    worst = ratios(got, formula(bounded(x), bounded(y))).max()
    assert worst <= 1 < ratios(got, formula(bounded(x, STRICT), bounded(y, STRICT))).max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf"])
def test_library_functions_meet_strict(name, dtype):
    x = arguments(name, dtype)
    worst = ratios(getattr(torch, name)(x.cuda()), getattr(functions, name)(bounded(x, STRICT))).max()
    assert 0.05 < worst <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tf32", [False, True])
def test_matrix_products_meet_the_contract_that_the_flags_give(dtype, tf32):
    with setting(torch.backends.cuda.matmul, "allow_tf32", tf32):
        contract = devices.resolved(STANDARD, torch.device("cuda"))
    generator = torch.Generator().manual_seed(0)
    for rows, inner, columns in [(64, 8, 64), (32, 64, 48), (16, 1024, 16), (8, 32768, 8)]:
        a = torch.randn(rows, inner, generator=generator).to(dtype)
        b = torch.randn(inner, columns, generator=generator).to(dtype)
        with setting(torch.backends.cuda.matmul, "allow_tf32", tf32):
            got = a.cuda() @ b.cuda()
        assert ratios(got, bounded(a, contract) @ bounded(b, contract)).max() <= 1
        if tf32 and dtype is torch.float32 and inner == 64 and torch.cuda.get_device_capability() >= (8, 0):
            assert ratios(got, bounded(a) @ bounded(b)).max() > 1
