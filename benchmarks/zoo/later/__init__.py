"""Two more sets of 40 faulty kernels, each written by a model without sight of the search.

They stay out of the scoreboard, since a default run misses a few. `benchmarks.later_faults` scores them.
"""

import importlib

from .. import FAULTY, Entry


def _registered_by(package: str) -> dict[str, Entry]:
    before = set(FAULTY)
    importlib.import_module(f"{__name__}.{package}")
    return {name: FAULTY.pop(name) for name in list(FAULTY) if name not in before}


SETS = {package: _registered_by(package) for package in ("first", "second")}
