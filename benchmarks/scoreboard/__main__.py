"""Prints a line for each kernel whose name matches, then the tables of docs/results.md.

The exit status is 1 if ulpcheck misses a fault on any seed, or rejects a correct kernel.
"""

import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase

import torch

from benchmarks.zoo import CORRECT, FAULTY

from .checks import RIVALS
from .scoring import OURS, SEEDS, Score, score


def table(faulty: Sequence[Score], correct: Sequence[Score]) -> str:
    lines = [
        f"| Check | Inputs | Faults caught, of {len(faulty)} | Correct kernels rejected, of {len(correct)} |",
        "|---|---|--:|--:|",
    ]
    for inputs, field in (("randn", "on_randn"), ("ulpcheck's", "on_drawn")):
        for check in [*RIVALS, OURS]:
            counts = [sum(check in getattr(each, field) for each in side) for side in (faulty, correct)]
            lines.append(f"| {check} | {inputs} | {counts[0]} | {counts[1]} |")
    by_seed = ", ".join(str(sum(seed in each.seeds for each in faulty)) for seed in SEEDS)
    missed = [each for each in faulty if len(each.seeds) < len(SEEDS)]
    lines += [
        f"\nFaults that `verify` catches on seeds {SEEDS[0]} to {SEEDS[-1]}: {by_seed}",
        f"Missed on some seed: {_names(missed)}",
        f"Of those, caught by a rival on randn: {_names([e for e in missed if e.on_randn - {OURS}])}",
    ]
    return "\n".join(lines)


def _names(scores: Sequence[Score]) -> str:
    return ", ".join(each.entry.name for each in scores) or "none"


def _scored(name: str, dtype: str) -> tuple[set[str], set[str], set[int]]:
    """In a worker, to which a kernel cannot be sent."""
    warnings.simplefilter("ignore")
    found = score((FAULTY | CORRECT)[name], dtype)
    return found.on_randn, found.on_drawn, found.seeds


def main(patterns: Sequence[str]) -> None:
    # A fault in the first dtype in which it shows; the correct kernels take their dtypes in turn.
    runs = [(each, each.dtypes[0]) for each in FAULTY.values()]
    runs += [(each, each.dtypes[number % len(each.dtypes)]) for number, each in enumerate(CORRECT.values())]
    runs = [run for run in runs if any(fnmatchcase(run[0].name, each) for each in patterns or ["*"])]
    scores = []
    with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        futures = [pool.submit(_scored, entry.name, dtype) for entry, dtype in runs]
        for (entry, dtype), future in zip(runs, futures, strict=True):
            scores.append(found := Score(entry, *future.result()))
            on_randn, on_drawn = (
                ", ".join(sorted(each)) or "none" for each in (found.on_randn, found.on_drawn)
            )
            print(
                f"{entry.name}, {dtype}: rejected on randn by {on_randn}; on ulpcheck's by {on_drawn}",
                flush=True,
            )
    if not scores:
        raise SystemExit("no kernel's name matches; a pattern looks like 'softmax_*'")
    print("\n" + table([e for e in scores if e.entry.kind], [e for e in scores if not e.entry.kind]))
    missed = [each for each in scores if each.entry.kind and len(each.seeds) < len(SEEDS)]
    alarms = [each for each in scores if not each.entry.kind and OURS in each.on_randn | each.on_drawn]
    if missed or alarms:
        raise SystemExit(f"Missed: {_names(missed)}. False alarms: {_names(alarms)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
