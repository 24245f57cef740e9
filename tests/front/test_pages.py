"""Reports as HTML: the page of `--html`, a notebook's outputs, and the maps of errors."""

import copy
import io
import json
import math
import pickle
import shlex
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch

import ulpcheck
from tests.front import kernels
from tests.front.conftest import KERNELS, SAMPLES, cli, failure, refused
from tests.helpers import verify
from ulpcheck.oracles.engine import tiling
from ulpcheck.props.verdicts import scores
from ulpcheck.report import error_maps
from ulpcheck.report import html as pages
from ulpcheck.report.error_maps import NO_BOUND, ErrorMap
from ulpcheck.report.model import Report

AWKWARD = "</pre><script>a()</script><img src=x onerror='b()'>&amp; $\\nonsense{$ `c` $(d); \"e\" 核"
RUN = ("run", "softmax", "--dtype", "float32", "--shape", "1..3,2..6", "--examples", 0, "--jobs", 1)


class Page(HTMLParser):
    """Each element's name, attributes and own text."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html if isinstance(html, str) else html.read_text("utf-8"))

    def handle_starttag(self, name, attributes):
        self.elements.append({"tag": name, "text": "", **dict(attributes)})

    def handle_data(self, data):
        self.elements[-1:] = [each | {"text": each["text"] + data} for each in self.elements[-1:]]
        self.text += data

    def all(self, name):
        return [each for each in self.elements if name in (each["tag"], each.get("class"))]

    @property
    def commands(self):
        return [each["text"] for each in self.all("command")]

    def is_self_contained(self):
        links = [each[key] for each in self.elements for key in ("src", "href") if key in each]
        return not self.all("script") and all(each.startswith(("data:image/png;", "#")) for each in links)


@pytest.fixture
def plots():
    return pytest.importorskip("ulpcheck.report.plots")


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


def judged(shape, *wrong):
    """Softmax over the last axis, 1% off at each position in `wrong`."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    y = kernels.right(x)
    for position in wrong:
        y[position] *= 1.01
    return ulpcheck.judge("softmax", {"input": x}, {"output": y})


def over(errors):
    return [tuple(each) for each in np.argwhere(np.array(errors.cells) > 1).tolist()]


@pytest.mark.parametrize(
    ("shape", "position", "grid", "cell"),
    [
        ((3, 5), (2, 1), (3, 5), (2, 1)),
        ((7,), (6,), (1, 7), (0, 6)),
        ((2, 9, 1), (1, 7, 0), (2, 9), (1, 7)),
        ((33, 129), (32, 128), (16, 64), (15, 63)),
        ((1, 8, 640), (0, 1, 19), (8, 64), (1, 1)),
    ],
)
def test_a_map_shows_one_wrong_element_where_it_is(shape, position, grid, cell):
    judgement = judged(shape, position)
    (errors,) = error_maps.error_maps(judgement)
    assert np.shape(errors.cells) == grid
    assert over(errors) == [cell]
    assert np.max(errors.cells) == pytest.approx(judgement.ratio, rel=0.01)
    flat = np.ravel_multi_index(position, shape)
    for index, length, cells, at in zip(
        divmod(flat, errors.lengths[1]), errors.lengths, grid, cell, strict=True
    ):
        assert index in range(*error_maps.edges(length, cells)[at : at + 2])


@pytest.mark.parametrize(
    ("shape", "position", "cells"),
    [
        ((2, 3, 4), (1, 0, 3), {(0, 1): (1, 0), (1, 2): (0, 3)}),
        ((2, 40, 5, 128), (1, 37, 4, 127), {(0, 1): (1, 37), (2, 3): (4, 63)}),
        ((2, 1, 3, 4, 5, 6), (0, 0, 2, 3, 1, 5), {(0, 2): (0, 2), (3, 4): (3, 1), (4, 5): (1, 5)}),
    ],
)
def test_the_maps_of_three_or_more_axes_show_every_index(shape, position, cells):
    maps = error_maps.error_maps(judged(shape, position))
    assert {tuple(each.axes): over(each) for each in maps} == {key: [cell] for key, cell in cells.items()}
    assert all(each.fits_its_shape for each in maps)


def test_an_older_map_with_its_axes_folded_still_shows(plots):
    older = ErrorMap("output", [2, 3, 4], [[0.5] * 4] * 6)
    assert older.fits_its_shape
    assert older.sides == ([0, 1], [2])
    assert plots.error_map([older]).startswith(b"\x89PNG")


def test_a_run_keeps_the_size_of_each_axis_that_varies_by_itself():
    def kernel(x, weight):
        return x @ weight * (2 if weight.shape[1] > 8 else 1)

    example = torch.randn(3, 4), torch.randn(4, 5)
    report = failure(lambda x, weight: x @ weight, kernel, example=example, backward=False).report
    (run,) = Report.from_json(data := report.to_json()).runs
    sizes = dict(run.axes)
    assert list(sizes) == ["x.shape[0]", "x.shape[1]", "weight.shape[1]"]
    assert min(sizes["weight.shape[1]"][each.case - 1] for each in run.samples if each.ratio > 1) > 8
    data["runs"][0]["axes"][0][1].pop()
    with pytest.raises(ValueError, match="damaged"):
        Report.from_json(data)


def test_a_map_is_the_same_when_made_piece_by_piece(monkeypatch):
    judgement = judged((3, 11, 70), (0, 0, 0), (2, 10, 69))
    whole, sizes, measure = error_maps.error_maps(judgement), [], scores.measure
    for name in ("AT_ONCE", "TILE", "LONGEST_ROW"):
        monkeypatch.setattr(tiling, name, 300)
    monkeypatch.setattr(scores, "measure", lambda got, *rest: sizes.append(got.size) or measure(got, *rest))
    assert error_maps.error_maps(judgement) == whole
    assert max(sizes) <= 300
    assert list(map(over, whole)) == [[(0, 0), (2, 10)], [(0, 0), (10, 63)]]


def test_a_map_tells_no_bound_from_no_error_and_a_nan_from_both():
    x = torch.tensor([[3e38, -3e38], [1.0, 2.0]])
    y = torch.nn.functional.layer_norm(x.double(), (2,)).float()
    y[1, 1] = torch.nan
    (errors,) = error_maps.error_maps(ulpcheck.judge("layer_norm", {"input": x}, {"output": y}))
    assert errors.cells[0] == [NO_BOUND, NO_BOUND]
    assert 0 <= errors.cells[1][0] <= 1
    assert errors.cells[1][1] == math.inf


def test_rounding_takes_no_cell_across_its_bound():
    assert error_maps._shortened(1.0001) > 1 >= error_maps._shortened(0.9999)


def test_maps_survive_a_worker_and_json_and_may_be_absent():
    report = failure("softmax", kernels.scaled).report
    (maps,) = [each.maps for each in report.failures]
    assert over(maps[0])
    assert pickle.loads(pickle.dumps(report)).failures[0].maps == maps
    data = json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert Report.from_json(data).failures[0].maps == maps

    for damage in ({"cells": []}, {"cells": [[1], [1, 2]]}, {"shape": [0]}, {"shape": "ab"}, {"shape": [99]}):
        damaged = copy.deepcopy(data)
        damaged["runs"][0]["findings"][0]["maps"][0] |= damage
        with pytest.raises(ValueError, match="damaged"):
            Report.from_json(damaged)

    assert "maps" not in (SAMPLES / "report.json").read_text()
    assert cli("merge", SAMPLES / "report.json", "--html", "old.html").status in (0, 1)
    assert Page(Path("old.html")).all("table")


def test_the_page_leads_with_the_failure_whose_command_replays_it(plots):
    status, out, _ = cli(*RUN, "--kernel", f"{KERNELS}:scaled", "--html", "a/run.html", "--json", "run.json")
    page = Page(Path("a/run.html"))
    assert status == 1
    assert page.is_self_contained()
    assert len(page.all("img")) >= 2
    assert page.elements.index(page.all("command")[0]) < page.elements.index(page.all("table")[0])
    (command,) = page.commands
    assert f"replay: {command}\n" in out
    assert cli(*shlex.split(command)[1:]).status == 1

    assert cli("merge", "run.json", "--html", "merged.html").status == 1
    assert Path("merged.html").read_bytes() == Path("a/run.html").read_bytes()


def test_what_a_notebook_shows(plots):
    found, right = failure("softmax", kernels.scaled), verify("softmax", kernels.right, examples=0)
    assert Page(found._repr_html_()).commands == [found.report.failures[0].command]
    assert f"saved: {Path('cases', found.path.name)}" in Page(found._repr_html_()).text
    assert len(Page(right._repr_html_()).all("img")) == 1
    for judgement in (judged((4, 6)), judged((4, 6), (1, 2)), judged(())):
        page = Page(judgement._repr_html_())
        assert f"softmax: {judgement.verdict}" in page.text
        assert f"{judgement.ratio:.3g}" in [each["text"] for each in page.all("td")]
        assert len(page.all("img")) == 1
    assert Page(judged((0, 3))._repr_html_()).all("img") == []


def test_without_matplotlib_the_tables_still_show(no_matplotlib):
    assert cli(*RUN, "--kernel", f"{KERNELS}:scaled", "--html", "run.html").status == 1
    for page in (Page(Path("run.html")), Page(judged((2, 2), (0, 0))._repr_html_())):
        assert page.all("table")
        assert not page.all("img")
        assert page.text.count("pip install matplotlib") == 1


def test_a_long_report_keeps_every_command_but_not_every_picture(plots, monkeypatch):
    report = failure("softmax", kernels.scaled).report
    (run,), png = report.runs, plots.error_map(report.failures[0].maps[:1])
    monkeypatch.setattr(plots, "error_map", lambda errors: png)
    monkeypatch.setattr(plots, "ratios", lambda runs: None)
    passing = replace(run, operator="fine", findings=[])
    report.runs = [passing, *(replace(run, operator=f"op{number}") for number in range(100))]
    page = Page(pages.page(report))
    assert len(page.commands) == 100
    assert len(page.all("img")) == 12 * len({each.output for each in run.findings[0].maps})
    assert page.text.index("fail op99") < page.text.index(f"{passing.verdict} fine")


def test_the_users_words_stay_text_in_the_page(plots):
    def kernel(input):
        if input.dtype == torch.float64:
            raise ulpcheck.Unsupported(f"skip {AWKWARD}")
        if input.dtype == torch.float16:
            raise RuntimeError(f"raise {AWKWARD} \x1b[0m\udcff")
        return kernels.scaled(input)

    kernel.__name__ = kernel.__qualname__ = f"kernel {AWKWARD}"
    reports = [failure("softmax", kernel, dtype=each).report for each in (torch.float16, torch.float32)]
    with pytest.raises(ulpcheck.Inconclusive) as blind:
        verify("softmax", kernel, dtype=torch.float64, examples=0)
    assert f"skip {AWKWARD}" in Page(blind.value._repr_html_()).text

    runs = [run for each in (*reports, blind.value.report) for run in each.runs]
    runs[1].operator, runs[1].dtype = f"operator {AWKWARD}", AWKWARD
    runs[1].findings[0].maps[0] = replace(runs[1].findings[0].maps[0], output=f"output {AWKWARD}")
    report = Report(0, runs, {"hardware": {"cpu": f"cpu {AWKWARD}"}})
    page = Page(pages.page(report).encode().decode())
    assert page.is_self_contained()
    assert not any("onerror" in each for each in page.elements)
    for place in ("kernel", "operator", "raise", "skip", "output", "cpu"):
        assert f"{place} {AWKWARD}" in page.text


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell, and these characters in a name")
def test_a_shell_reads_the_printed_command_as_it_was_meant(no_matplotlib, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = Path('<b>it\'s $(touch a) `touch b`; & "c" *')
    folder.mkdir()
    (folder / "awkward_home.py").write_text("def kernel(input):\n    return input.softmax(-1) * 2\n")
    name = f"{folder}/awkward_home.py:kernel"
    out = cli(*RUN, "--kernel", name, "--html", "run.html").out
    (command,) = Page(Path("run.html")).commands
    assert f"replay: {command}\n" in out
    script = f"ulpcheck() {{ printf '%s\\n' \"$@\"; }}; {command}"
    words = subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.splitlines()
    assert words[2:] == ["--kernel", name]
    assert cli(*words).status == 1


def test_plots_neither_take_nor_change_the_users_style(plots):
    import matplotlib

    errors = [ErrorMap("output", [2], [[0.5, math.inf]])]
    plain = plots.error_map(errors)
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        assert plots.error_map(errors) == plain
        assert matplotlib.rcParams["text.usetex"]


def test_only_a_failure_is_drawn_in_red(plots):
    from PIL import Image

    def has_red(png):
        red, green, blue = np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).T
        return bool(((red > 180) & (green < 50) & (blue < 50)).any())

    (run,) = failure("softmax", kernels.scaled).report.runs

    def plotted(**change):
        return plots.ratios([replace(run, samples=[each._replace(**change) for each in run.samples])])

    assert has_red(plotted())
    assert not has_red(plotted(excused=True))
    assert not has_red(plotted(ratio=1.0))
    assert plotted(ratio=0, sees=False) is None


def test_a_page_that_cannot_be_written_is_refused_before_the_run_and_costs_nothing(monkeypatch):
    assert "cannot write" in refused(*RUN, "--html", ".")
    assert "a file of its own" in refused(*RUN, "--html", "same", "--json", "./same")
    Path("old.json").write_bytes(stored := (SAMPLES / "report.json").read_bytes())
    assert "would be lost" in refused("merge", "old.json", "--html", "old.json")
    assert Path("old.json").read_bytes() == stored

    monkeypatch.setattr(pages, "page", lambda report: Path("late").mkdir() or "")
    status, out, message = cli("merge", "old.json", "--html", "late", "--json", "new.json")
    assert (status, "cannot write late" in message) == (2, True)
    assert "error/bound" in out
    assert json.loads(Path("new.json").read_text())["runs"]
