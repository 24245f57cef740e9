"""Runs Python with the stand-in, on the arguments that follow."""

import os
import sys

from tests.cuda_stand_in import Unavailable, environment

try:
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
except Unavailable as reason:
    sys.exit(str(reason))
