"""The sdist, which has no symlinks, can run its own tests and be built into a whole wheel."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = ("ulpcheck", "props", "oracles")


def python(folder, code):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def files(root, *folders):
    found = (path for folder in folders for path in (root / folder).rglob("*"))
    return {
        path.relative_to(root).as_posix()
        for path in found
        if path.suffix in (".py", ".toml", ".json", ".npz")
    }


def test_the_sdist_is_whole_and_so_is_its_wheel(tmp_path):
    pytest.importorskip("setuptools", "77")
    clone = tmp_path / "clone"
    shutil.copytree(
        ROOT, clone, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    python(clone, "from setuptools.build_meta import build_sdist; build_sdist('..')")
    (archive,) = tmp_path.glob("*.tar.gz")
    shutil.unpack_archive(archive, tmp_path)
    sdist = tmp_path / archive.name.removesuffix(".tar.gz")
    folders = (*SOURCE, "tests", "benchmarks", "examples")
    assert files(sdist, *folders) == files(clone, *folders)
    found = python(sdist, "import ulpcheck.oracles; print(ulpcheck.oracles.__file__)")
    assert Path(found.strip()).is_relative_to(sdist)

    python(sdist, "from setuptools.build_meta import build_wheel; build_wheel('..')")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = set(wheel.namelist())
    assert {f"ulpcheck/{each.removeprefix('ulpcheck/')}" for each in files(clone, *SOURCE)} <= packed
