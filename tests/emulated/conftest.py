"""These tests need the CUDA stand-in. tests/props/kernel/test_devices.py runs them in a process with it."""

import pytest

from tests.cuda_stand_in import IS_ACTIVE
from ulpcheck.props.process import worker

collect_ignore_glob = [] if IS_ACTIVE else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def _workers_import_torch_once():
    """Each failure on CUDA starts a worker, to try torch's own kernel."""
    with worker.shared():
        yield
