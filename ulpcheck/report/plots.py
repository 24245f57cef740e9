"""A report's plots, as PNG files. Only this module needs matplotlib."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from PIL import Image  # which matplotlib requires

from ulpcheck.props.search.search import Sample
from ulpcheck.report.error_maps import NO_BOUND, ErrorMap, edges
from ulpcheck.report.results import MOST_AXES, Run

# Labels quote the user's names, which are no mathematics.
_STYLE = {"text.parse_math": False, "font.size": 8.5, "legend.frameon": False, "axes.edgecolor": "#888888"}
_FAMILY, _FAILS, _KNOWN = "family of values", "failure", "known fault"
_RATIOS = {1e-3: "≤ 0.001", 1e-2: "0.01", 0.1: "0.1", 1: "1", 10: "10", 100: "100", 1e3: "≥ 1000"}
_COLOURS = {"float64": "#332288", "float32": "#0077bb", "float16": "#009988", "bfloat16": "#aa4499"}
_COLOURS |= {_FAILS: "#cc1111", _KNOWN: "#dd9900"}
# The most that each shade of a map stands for.
_SHADES = [
    (NO_BOUND, "no bound", "#bbbbbb"),
    (0.0, "exact", "#ffffff"),
    (0.01, "to 0.01", "#e6f0fa"),
    (0.1, "to 0.1", "#bdd7ee"),
    (1.0, "to 1", "#80b5dc"),
    (10.0, "over 1", "#fd9d4c"),
    (1000.0, "over 10", "#d7301f"),
    (math.inf, "over 1000", "#67000d"),
]


def ratios(runs: Sequence[Run]) -> bytes | None:
    """Error/bound by the size of each axis and by value family, or None where no error could have shown."""
    # For each panel, colour and direction, the worst ratio at each place.
    worst = defaultdict[tuple[str, str, str], dict[float | str, float]](dict)
    seen = [(run, each) for run in runs for each in run.samples if each.sees or each.ratio > 1]
    for run, sample in seen:
        # Known faults are kept apart, so that they hide nothing.
        kind = _KNOWN if sample.excused else _FAILS if sample.ratio > 1 else run.dtype
        for name, place in _places(run, sample):
            series = worst[name, kind, sample.direction]
            series[place] = max(series.get(place, min(_RATIOS)), min(sample.ratio, max(_RATIOS)))
    if not worst:
        return None
    sizes = list(dict.fromkeys(name for name, _, _ in worst if name != _FAMILY))[:MOST_AXES]
    mosaic: Any = [sizes, [_FAMILY] * len(sizes)] if sizes else [[_FAMILY]]
    with _figure(5) as figure:
        panels = figure.subplot_mosaic(mosaic, sharey=True)
        for (name, kind, direction), series in [each for each in worst.items() if each[0][0] in panels]:
            marker = "^" if direction == "backward" else "o"
            colour = _COLOURS.get(kind, "#999933" if "bfloat16" in kind else "#555555")  # of mixed dtypes
            (points,) = panels[name].plot([*series], [*series.values()], marker, label=f"{kind}, {direction}")
            points.set(color=colour, markersize=7 if kind == _FAILS else 4, zorder=3 if kind == _FAILS else 2)
        for name, panel in panels.items():
            panel.axhline(1, color="black", linewidth=0.9)
            panel.grid(color="#eeeeee")
            panel.set(xlabel=name, yscale="log")
            if name != _FAMILY:
                panel.set_xscale("log", base=2)
                panel.xaxis.set_major_formatter("{x:,g}")
            panel.tick_params("x", labelrotation=90 if name == _FAMILY else 45)
            panel.minorticks_off()
        panels[_FAMILY].set_yticks([*_RATIOS], [*_RATIOS.values()])
        figure.supylabel("error / bound", fontsize="medium")
        figure.legend(*panels[_FAMILY].get_legend_handles_labels(), loc="outside upper center", ncols=6)
        return _png(figure)


def _places(run: Run, sample: Sample) -> Iterator[tuple[str, float | str]]:
    """In each panel. A run of one shape has no axes, and nor has an older report."""
    sizes = {name: each[sample.case - 1] for name, each in run.axes}
    for name, size in (sizes or {"elements of the first tensor": sample.size}).items():
        if size:
            yield name, 2 ** (round(4 * math.log2(size)) / 4)  # four places to an octave
    yield _FAMILY, sample.family


def error_map(maps: Sequence[ErrorMap]) -> bytes:
    """One output's, side by side."""
    palette = ListedColormap([colour for _, _, colour in _SHADES])
    with _figure(min(1.1 + 0.3 * max(each.grid[0] for each in maps), 3.2)) as figure:
        for panel, each in zip(figure.subplots(1, len(maps), squeeze=False)[0], maps, strict=True):
            shades = np.searchsorted([most for most, _, _ in _SHADES[:-1]], each.cells)
            y, x = (np.array(edges(*side)) - 0.5 for side in zip(each.lengths, each.grid, strict=True))
            panel.pcolormesh(x, y, shades, cmap=palette, vmin=-0.5, vmax=len(_SHADES) - 0.5)
            panel.invert_yaxis()
            for axis, side in zip((panel.yaxis, panel.xaxis), each.sides, strict=True):
                axis.set_major_locator(MaxNLocator(steps=[1, 2, 4, 8, 10], integer=True, min_n_ticks=1))
                axis.set_major_formatter("{x:,.0f}")
                axis.set_label_text(" and ".join(f"axis {number}" for number in side))
        keys = [Patch(facecolor=colour, edgecolor="#888888", label=label) for _, label, colour in _SHADES]
        figure.legend(handles=keys, loc="outside upper left", ncols=len(keys))
        return _png(figure)


@contextmanager
def _figure(inches_high: float) -> Iterator[Figure]:
    """As wide as the page, and whatever style the user has chosen, which is left as it was."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure((9.6, inches_high), 144, layout="constrained")


def _png(figure: Figure) -> bytes:
    """With a palette, since a page may hold a hundred of these."""
    full, small = io.BytesIO(), io.BytesIO()
    figure.savefig(full, format="png")
    image = Image.open(full).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(small, "png")
    return small.getvalue()
