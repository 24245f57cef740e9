"""Progress where no bar can be drawn."""

import warnings

from rich.console import Console

import ulpcheck
from ulpcheck.runs import progress

SMALL = {"shape": (2,), "layouts": "contiguous", "examples": 0}


def test_redirected_output_gets_lines(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_BETWEEN_LINES", -1)
    ulpcheck.verify("relu", **SMALL)
    assert "ulpcheck: relu, float32: 2 cases so far" in capsys.readouterr().err


def test_jupyter_without_widgets_gets_no_warnings(monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", -1)
    monkeypatch.setattr(progress, "Console", lambda stderr: Console(force_jupyter=True))
    monkeypatch.setattr(progress, "find_spec", lambda name: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ulpcheck.verify("relu", **SMALL)
    assert not [each for each in caught if "ipywidgets" in str(each.message)]
