"""Runs `ulpcheck.verify` on each subject whose name matches, and counts the right verdicts.

A subject is called pair/NAME, pair/NAME/off for the copy that is 2% off, zoo/correct/NAME or zoo/faulty/NAME.
Its outcome is pass, fail or inconclusive; refused, for ulpcheck's own ValueError or TypeError; error, for any
other exception; crash; memory or time, at a cap; or absent, without a library that it needs.
"""

import argparse
import contextlib
import functools
import os
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from .processes import Caps, Result, run_capped
from .results import changes, line, load, save, table
from .subjects import SUBJECTS, check

PRELOAD = ["benchmarks.gate.subjects", "ulpcheck.api", "torch._dynamo"]
# Idle threads spin, which would make the CPU seconds depend on the number of cores.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gate", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="such as 'pair/*' or '*softmax*'; by default all")
    add("--list", action="store_true", help="print the names that match, and run nothing")
    add("--memory", type=float, default=6.0, metavar="GIB", help="the cap for each subject (%(default)g)")
    add("--time", type=float, default=120.0, metavar="SECONDS", help="its cap on CPU time (%(default)g)")
    add("--jobs", type=int, default=1, help="subjects at a time (%(default)s)")
    add("--seed", type=int, default=0, help="ulpcheck's seed; the examples do not change (%(default)s)")
    add("--json", type=Path, metavar="FILE", help="write the results here, after each subject")
    add("--resume", action="store_true", help="keep the results in the --json file, and run the rest")
    add("--compare", type=Path, metavar="FILE", help="list the outcomes that differ from this earlier run's")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    flags = parser.parse_intermixed_args(arguments)
    for pattern in flags.patterns:
        if not any(fnmatchcase(name, pattern) for name in SUBJECTS):
            parser.error(f"no subject's name matches {pattern!r}; --list prints the names")
    if min(flags.memory, flags.time, flags.jobs) <= 0 or flags.seed < 0:
        parser.error("--memory, --time and --jobs must be above 0, and --seed at least 0")
    if flags.resume and not flags.json:
        parser.error("--resume needs --json")
    if flags.compare and not flags.compare.is_file():
        parser.error(f"there is no file {flags.compare}")
    names = [name for name in SUBJECTS if any(fnmatchcase(name, each) for each in flags.patterns)]
    if flags.list:
        print("\n".join(names))
        return

    earlier = load(flags.compare)[1] if flags.compare else None
    conditions = {"seed": flags.seed, "memory": flags.memory, "time": flags.time}
    results: dict[str, Result] = {}
    if flags.resume and flags.json.exists():
        saved_conditions, results = load(flags.json)
        if saved_conditions != conditions:
            parser.error(f"{flags.json} was made with {saved_conditions}; resume it with the same")

    os.environ.update(ONE_THREAD)
    with tempfile.TemporaryDirectory(prefix="ulpcheck-gate-") as folder:
        tasks = {
            name: functools.partial(check, name, flags.seed, os.path.join(folder, str(number)))
            for number, name in enumerate(names)
            if name not in results
        }
        endings = run_capped(tasks, Caps(flags.memory, flags.time), flags.jobs, PRELOAD)
        with contextlib.closing(endings):
            for name, result in endings:
                results[name] = result
                print(line(name, result), flush=True)
                if flags.json:
                    save(flags.json, conditions, results)

    chosen = {name: results[name] for name in names}
    print("\n" + table(chosen))
    if earlier is not None:
        print("\n" + changes(earlier, chosen))


if __name__ == "__main__":
    main()
