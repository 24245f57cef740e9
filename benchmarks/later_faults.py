"""Scores the faulty kernels of zoo/later/ with a default run, on each of the scoreboard's seeds.

python -m benchmarks.later_faults
"""

import warnings

from benchmarks.scoreboard.scoring import SEEDS, rejecting_seeds
from benchmarks.zoo.later import SETS

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for title, entries in SETS.items():
        found = {name: rejecting_seeds(each, each.dtypes[0]) for name, each in entries.items()}
        counts = [sum(seed in each for each in found.values()) for seed in SEEDS]
        missed = [name for name, seeds in found.items() if len(seeds) < len(SEEDS)]
        print(f"{title} set: caught {counts} of {len(found)}; missed: {', '.join(missed) or 'none'}")
