"""The device under test. With DEVICE=cpu, `make gpu` rehearses these tests as far as a CPU allows."""

import os

import pytest

from tests.helpers import needs_cuda

DEVICE = os.environ.get("ULPCHECK_TESTED_DEVICE", "cuda")
MARKS = [pytest.mark.cuda, *[needs_cuda] * (DEVICE != "cpu")]
