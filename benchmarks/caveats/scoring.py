"""What ulpcheck makes of one kernel."""

import os
import warnings

import torch

import ulpcheck

from .registry import SUBJECTS


def outcome(name: str, is_wrong: bool, folder: str) -> tuple[str, str]:
    """The verdict, or "warned" for a pass with a warning; and what was said. It changes the environment."""
    os.environ["ULPCHECK_DIR"] = folder
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ulpcheck.UncheckedWarning)
        try:
            found = SUBJECTS[name](is_wrong)
        except (ulpcheck.Failure, ulpcheck.Inconclusive) as error:
            return error.report.verdict, str(error)
    said = [" ".join(str(x.message).split()) for x in caught if x.category is ulpcheck.UncheckedWarning]
    return ("warned", said[0]) if found and said else (found.verdict, "" if found else str(found))
