"""These tests need the CUDA stand-in. tests/props/kernel/test_devices.py runs them in a process with it."""

from tests.cuda_stand_in import IS_ACTIVE

collect_ignore_glob = [] if IS_ACTIVE else ["test_*.py"]
