"""Photographs the report of the README's failing test, with Chromium: python -m benchmarks.readme_picture"""

import contextlib
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image

import ulpcheck
from ulpcheck.report import html

ROOT = Path(__file__).parent.parent.absolute()
PICTURE = ROOT / "docs" / "report.png"
WIDTH, HEIGHT = 1000, 1034
# The page is our own and loads nothing. Chromium's sandbox does not start as root.
CHROMIUM = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking", "--hide-scrollbars"]


def report_of_the_readme() -> ulpcheck.Report:
    code = (ROOT / "README.md").read_text("utf-8").split("```python\n")[1].split("```")[0]
    Path("test_norm.py").write_text(code, "utf-8")
    sys.path.insert(0, str(Path.cwd()))
    torch.manual_seed(0)
    try:
        importlib.import_module("test_norm").test_norm()
    except ulpcheck.Failure as failure:
        for finding in failure.report.failures:
            finding.maps = []  # each would show a single element
        return failure.report
    raise SystemExit("the README's test passed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("report.html").write_text(html.page(report_of_the_readme()), "utf-8")
        size = f"--window-size={WIDTH},{HEIGHT}"
        subprocess.run([*CHROMIUM, size, "--screenshot=report.png", "report.html"], check=True)
        Image.open("report.png").convert("RGB").quantize(128).save(PICTURE, optimize=True)
