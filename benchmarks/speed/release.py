"""The same command timed in this tree and in the last release's, which git supplies."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.running import seconds

RELEASE, ROOT = "04e6976", Path(__file__).parents[2]
_VERIFY = """
import sys, time, ulpcheck
ulpcheck.verify("relu", shape=(1,), examples=1)
start = time.perf_counter()
ulpcheck.verify(sys.argv[1], dtype=sys.argv[2])
print(time.perf_counter() - start)
"""


def unpack(folder: Path) -> None:
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)


def _python(tree: Path, *arguments: str) -> str:
    """Python looks in the working folder first."""
    return subprocess.run(
        [sys.executable, *arguments], cwd=tree, capture_output=True, check=True, text=True
    ).stdout


def of_verify(tree: Path, name: str, dtype: str) -> float:
    return float(_python(tree, "-c", _VERIFY, name, dtype).split()[-1])


def of_audit(tree: Path) -> float:
    return seconds(partial(_python, tree, "-m", "ulpcheck", "run"), 1)
