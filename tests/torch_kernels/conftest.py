import hypothesis
import pytest
import torch
from hypothesis import Phase

from tests.helpers import needs_cuda

# oneDNN picks its code by the CPU's model. On this kind of CPU, all of its faults are recorded and repeat.
IS_AUDITED_CPU = torch.backends.cpu.get_cpu_capability() == "AVX2" and not any(
    getattr(torch.ops.mkldnn, f"_is_mkldnn_{half}_supported")() for half in ("bf16", "fp16")
)
ON_CUDA = [needs_cuda, pytest.mark.cuda]


def seeded(examples):
    """The same cases on every machine. Steering follows the errors, which differ, so only long runs steer."""
    phases = [Phase.generate, *[Phase.target] * (examples >= 1000), Phase.shrink]
    settings = hypothesis.settings(max_examples=examples, phases=phases)
    return lambda test: hypothesis.seed(0)(settings(test))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_CUDA)])
def device(request):
    return request.param
