"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

import ulpcheck
from benchmarks import fault_page
from ulpcheck import api
from ulpcheck.props import operators
from ulpcheck.props.search import boundary

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name(page):
    return str(page.relative_to(ROOT))


def code(page):
    """The page with all but its Python blocks blanked, so that a traceback names the right line."""
    parts = re.split(
        r"(?<=^```python\n)(.*?)(?=^```)", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL
    )
    return "".join(part if number % 2 else "\n" * part.count("\n") for number, part in enumerate(parts))


@pytest.mark.parametrize("page", [page for page in PAGES if code(page).strip()], ids=name)
def test_the_code_on_a_page_runs(page, examples, tmp_path, monkeypatch):
    if examples < 100 and "Failure" not in code(page):  # fewer cases, unless it counts on finding a fault
        monkeypatch.setattr(boundary, "_themes", boundary._brief)
        monkeypatch.setitem(api.verify.__kwdefaults__, "examples", examples)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {"__name__": "manual"}
    exec(compile(code(page), name(page), "exec"), names)
    for key, value in names.items():
        if key.startswith("test_") and not hasattr(value, "pytestmark"):
            value()


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    links = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)",
        re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL),
    )
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_argument_and_contract_field_is_documented():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/operators/*.md"))
    for operator in operators.built_in().values():
        if operator.references:
            assert [each.name for each in operator.arguments if f"`{each.name}" not in text] == []
    text = (ROOT / "docs/contracts.md").read_text("utf-8")
    assert [field for field in vars(ulpcheck.Contract()) if f"`{field}`" not in text] == ["name"]


def test_the_page_of_faults_is_up_to_date():
    assert fault_page.PAGE.read_text("utf-8") == fault_page.page(), "run python -m benchmarks.fault_page"
    assert fault_page.page().count("\n### ") == len(operators.known_faults())
