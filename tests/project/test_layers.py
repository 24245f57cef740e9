"""The import contracts can fail: each planted import, in a copy of the source, breaks one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LINT = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"

pytest.importorskip("importlinter")


@pytest.mark.parametrize(
    ("file", "planted"),
    [
        ("props/cases/values.py", "import ulpcheck.settings"),
        ("props/kernel/call.py", "def hidden():\n    from ulpcheck.props.verdicts import judge"),
        ("oracles/engine/graph.py", "from ulpcheck.oracles.rules import sums"),
        ("ulpcheck/report/outline.py", "import ulpcheck"),
        ("props/in_no_layer.py", ""),
    ],
)
def test_an_upward_import_fails(file, planted, tmp_path):
    for folder in ("ulpcheck", "oracles", "props"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("*.pyc")
        )
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / file).open("a") as source:
        source.write(f"{planted}\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", LINT], cwd=tmp_path, env=environment, capture_output=True)
    assert result.returncode == 1
    assert b"BROKEN" in result.stdout
    assert Path(file).stem.encode() in result.stdout
