"""The manual's code runs, its links lead somewhere, its tables are fresh, and it stays short."""

import json
import re
from pathlib import Path

import pytest
import torch

import ulpcheck
from benchmarks import fault_page, tables_page
from ulpcheck.props import operators
from ulpcheck.props.cases.layouts import LAYOUTS
from ulpcheck.props.cases.values import FAMILIES

ROOT = Path(__file__).parents[2]
README, MANUAL = ROOT / "README.md", sorted(ROOT.glob("docs/**/*.md"))


def name(page):
    return str(page.relative_to(ROOT))


def code(page):
    """The page with all but its Python blocks blanked, so that a traceback names the right line."""
    parts = re.split(
        r"(?<=^```python\n)(.*?)(?=^```)", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL
    )
    return "".join(part if number % 2 else "\n" * part.count("\n") for number, part in enumerate(parts))


def executed(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    torch.manual_seed(0)
    names = {"__name__": "manual"}
    exec(compile(code(page), name(page), "exec"), names)
    return names


@pytest.mark.parametrize("page", [page for page in MANUAL if code(page).strip()], ids=name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    for key, value in executed(page, tmp_path, monkeypatch).items():
        if key.startswith("test_"):
            value()


def test_the_readmes_kernel_fails_as_the_manual_shows(tmp_path, monkeypatch):
    names = executed(README, tmp_path, monkeypatch)
    with pytest.raises(ulpcheck.Failure) as failure:
        names["test_norm"]()
    assert str(failure.value).splitlines()[0] in (ROOT / "docs/failures.md").read_text("utf-8")


def prose(file):
    text = file.read_text("utf-8")
    if file.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors(file):
    headings = re.findall(r"^#+ (.*)", prose(file), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    "page", [README, ROOT / "CONTRIBUTING.md", *MANUAL, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=name
)
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"`[^`]*`|\$[^$]+\$", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor.lower() in anchors(target)  # Jupyter's keep their capitals


def test_the_pages_that_the_source_names_exist():
    files = [file for folder in ("ulpcheck", "props", "oracles") for file in (ROOT / folder).rglob("*.py")]
    text = "".join(file.read_text("utf-8") for file in files)
    named = set(re.findall(r"docs/[\w/-]+\.md|notebooks/\w+\.ipynb", text))
    assert named
    assert [each for each in named if not (ROOT / each).exists()] == []


def test_the_manual_is_short():
    """Counted as by `wc -w`, so code and the bars of tables count too."""
    written = {README, *MANUAL} - {fault_page.PAGE, tables_page.PAGE}
    assert sum(len(page.read_text("utf-8").split()) for page in written) <= 15_000


def test_every_contract_field_family_and_layout_is_explained():
    text = "".join(page.read_text("utf-8") for page in MANUAL if page != tables_page.PAGE)
    names = [*vars(ulpcheck.Contract()).keys() - {"name"}, *FAMILIES, *LAYOUTS]
    assert [each for each in names if f"`{each}`" not in text] == []


def test_the_tables_are_up_to_date():
    assert tables_page.PAGE.read_text("utf-8") == tables_page.page(), "run python -m benchmarks.tables_page"


def test_the_page_of_faults_is_up_to_date():
    assert fault_page.PAGE.read_text("utf-8") == fault_page.page(), "run python -m benchmarks.fault_page"
    assert fault_page.page().count("\n### ") == len(operators.known_faults())
