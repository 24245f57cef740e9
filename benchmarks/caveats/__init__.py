"""Wrong kernels aimed at the manual's caveats, and their mended twins, written without running ulpcheck."""

from . import for_judge, for_verify_a, for_verify_b, for_watch
from .registry import SUBJECTS

__all__ = ["SUBJECTS", "for_judge", "for_verify_a", "for_verify_b", "for_watch"]
