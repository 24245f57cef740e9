"""Progress where output is redirected, and in Jupyter."""

import pytest
from rich.console import Console

import ulpcheck
from ulpcheck.runs import progress

SMALL = {"shape": (2,), "layouts": "contiguous", "examples": 0}


def test_redirected_output_gets_lines(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_BETWEEN_LINES", -1)
    ulpcheck.verify("relu", **SMALL)
    assert "ulpcheck: relu, float32: 2 cases so far" in capsys.readouterr().err


def test_jupyter_gets_one_bar_which_is_gone_at_the_end(monkeypatch, capsys):
    pytest.importorskip("IPython.display")
    frames = []

    def publish(data, transient, **_):
        frames.append((transient["display_id"], data.get("text/html", "")))

    monkeypatch.setattr("IPython.core.display_functions.publish_display_data", publish)
    monkeypatch.setattr("IPython.core.interactiveshell.InteractiveShell.initialized", lambda: True)
    monkeypatch.setattr(progress, "Console", lambda **more: Console(**{"force_jupyter": True, **more}))
    monkeypatch.setattr(progress, "_BETWEEN_FRAMES", -1)
    with pytest.raises(ulpcheck.Failure):
        ulpcheck.verify("relu", lambda x: x + 1, dtype=["float32", "float16"], seed=7, **SMALL)
    outputs, shown = zip(*frames, strict=True)
    assert len(set(outputs)) == 1
    assert all(words in shown[1] for words in ("<progress", "seed 7", "isolate=True"))
    assert "output is wrong" in shown[-2]
    assert shown[-1] == ""
    assert capsys.readouterr() == ("", "")
