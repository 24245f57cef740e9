import subprocess
import sys

import pytest

import ulpcheck
from tests import cuda_stand_in


def on_emulated_cuda(*arguments):
    """Python's output for them."""
    try:
        environment = cuda_stand_in.environment()
    except cuda_stand_in.Unavailable as reason:
        pytest.skip(str(reason))
    command = [sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cuda_stand_in.ROOT, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
# The parts of `make gpu` that need no stream, graph, compiler or arithmetic of a real GPU's. In bfloat16
# the CPU's kernels have known faults, which are not excused on CUDA.
GPU_PARTS = {
    "watch": [*PYTEST, "tests/gpu/test_watch.py", "-k", "not bfloat16"],
    "streams": [*PYTEST, "tests/gpu/test_streams.py", "-k", "frozen or (an_example and float32)"],
    "large": [*PYTEST, "tests/props/huge/test_large_faults.py", "-m", "cuda"],
    "audit": ["-m", "ulpcheck", "run", "softmax", "--dtype", "float32", "--device", "cuda"],
}


def test_the_emulated_tests(request):
    profile = request.config.getoption("--hypothesis-profile") or "quick"
    assert " passed" in on_emulated_cuda(*PYTEST, "tests/emulated", "--hypothesis-profile", profile)


@pytest.mark.thorough
@pytest.mark.parametrize("part", GPU_PARTS)
def test_a_part_of_make_gpu_passes_when_emulated(part):
    assert "pass" in on_emulated_cuda(*GPU_PARTS[part]).splitlines()[-1]


@pytest.mark.parametrize(
    ("device", "message"),
    [("gpu0", "unknown device 'gpu0'"), ("cuda:99", "not available"), ("meta", "not available")],
)
def test_a_device_that_cannot_be_used_is_misuse(device, message):
    with pytest.raises(ValueError, match=message):
        ulpcheck.verify("softmax", device=device)
