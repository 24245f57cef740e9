import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ulpcheck


def test_the_device_path_on_a_simulated_device():
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot register a device from Python")
    tests = Path(__file__).with_name("on_simulated_device.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(tests)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tests.parents[3])
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("device", "message"),
    [("gpu0", "unknown device 'gpu0'"), ("cuda:99", "not available"), ("meta", "not available")],
)
def test_a_device_that_cannot_be_used_is_misuse(device, message):
    with pytest.raises(ValueError, match=message):
        ulpcheck.verify("softmax", device=device)
