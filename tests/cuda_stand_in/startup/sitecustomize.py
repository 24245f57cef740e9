"""Python imports this as it starts, so ulpcheck's workers get the stand-in too."""

import ctypes
import os

from tests.cuda_stand_in import LIBRARY

# torch asks once whether it has CUDA, while it is imported.
ctypes.CDLL(os.environ[LIBRARY], ctypes.RTLD_GLOBAL)

from tests.cuda_stand_in import device  # noqa: E402

device.install()
