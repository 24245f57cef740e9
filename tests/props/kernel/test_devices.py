import subprocess
import sys

import pytest

import ulpcheck
from tests import cuda_stand_in


def test_on_emulated_cuda(request):
    try:
        environment = cuda_stand_in.environment()
    except cuda_stand_in.Unavailable as reason:
        pytest.skip(str(reason))
    profile = request.config.getoption("--hypothesis-profile") or "quick"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/emulated"]
    command += ["--hypothesis-profile", profile]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cuda_stand_in.ROOT, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("device", "message"),
    [("gpu0", "unknown device 'gpu0'"), ("cuda:99", "not available"), ("meta", "not available")],
)
def test_a_device_that_cannot_be_used_is_misuse(device, message):
    with pytest.raises(ValueError, match=message):
        ulpcheck.verify("softmax", device=device)
