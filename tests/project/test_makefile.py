"""`make gpu` leaves out no test that needs a GPU."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_file_of_gpu_tests_is_in_a_part():
    makefile = (ROOT / "Makefile").read_text()
    marked = {
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "tests").rglob("test_*.py")
        if re.search(r"\b(needs_cuda|ON_CUDA|MARKS)\b", path.read_text("utf-8"))
    }
    assert marked == set(re.findall(r"tests/\S+\.py", makefile)) | {"tests/project/test_makefile.py"}
    parts = re.findall(r"addprefix gpu-,(.*)\)", makefile)[0].split()
    assert sorted(parts) == sorted(re.findall(r"^part_(\w+) =", makefile, re.MULTILINE))
