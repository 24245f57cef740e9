"""The same work in this tree and in the last release's, which git supplies. Times are of the CPU."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed import default_runs

RELEASE, ROOT = "d526cbb", Path(__file__).parents[2]


class Measured(NamedTuple):
    seconds: float
    mebibytes: float
    verdict: str


def unpack(folder: Path) -> None:
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)


def _python(tree: Path, *arguments: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=folder, env=settings, capture_output=True, check=True, text=True
        ).stdout


def of_verify(tree: Path, *arguments: str) -> Measured:
    seconds, mebibytes, verdict = _python(tree, "-P", default_runs.__file__, *arguments).split()[-3:]
    return Measured(float(seconds), float(mebibytes), verdict)


def of_audit(tree: Path) -> float:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent()
    _python(tree, "-m", "ulpcheck", "run", "--jobs", "1")
    return spent() - before
