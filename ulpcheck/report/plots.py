"""A report's plots, as PNG files. Only this module needs matplotlib."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from PIL import Image  # which matplotlib requires

from ulpcheck.props.cases.values import FAMILIES
from ulpcheck.props.search.search import Sample
from ulpcheck.report.axes import MOST_AXES
from ulpcheck.report.error_maps import NO_BOUND, ErrorMap, edges
from ulpcheck.report.results import Run
from ulpcheck.report.tables import grouped

PIXELS_PER_INCH, OVERSAMPLING = 96, 1.5
_STYLE = {
    "text.parse_math": False,  # labels quote the user's names
    "font.size": 8.5,
    "legend.frameon": False,
    "axes.edgecolor": "#888888",
}
_FAMILY, _FAILS, _KNOWN = "family of values", "failure", "known fault"
_DECADES = 3  # shown on either side of error/bound = 1
_RATIO_LABELS = ["≤ 0.001", "0.01", "0.1", "1", "10", "100", "≥ 1000"]
_COLOURS = {"float64": "#332288", "float32": "#0077bb", "float16": "#009988", "bfloat16": "#aa4499"}
_COLOURS |= {_FAILS: "#cc1111", _KNOWN: "#dd9900"}
_OTHER_COLOURS = ("#999933", "#555555", "#88ccee", "#774411")
_MARKERS = {"forward": "o", "backward": "^"}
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


class _Point(NamedTuple):
    dtype: str
    sample: Sample
    sizes: dict[str, int]  # of its case, by axis

    @property
    def series(self) -> tuple[str, str]:
        """Its colour's name, and its marker's. Known faults are kept apart, so that they hide nothing."""
        kind = _KNOWN if self.sample.excused else _FAILS if self.sample.ratio > 1 else self.dtype
        return kind, self.sample.direction


def ratios(runs: Sequence[Run]) -> bytes | None:
    """Error/bound by the size of each axis and by value family, or None where no error could have shown."""
    seen = [(run, each) for run in runs for each in run.samples if each.sees or each.ratio > 1]
    if not seen:
        return None
    points = [_Point(run.dtype, each, _sizes(run, each)) for run, each in seen]
    names = list(dict.fromkeys(name for each in points for name in each.sizes))[:MOST_AXES]
    families = [_FAMILY] * max(len(names), 1)
    mosaic = [names + families] if len(names) <= 2 else [names, families]
    with _figure(9.6, 1.6 + 1.7 * len(mosaic)) as figure:
        panels = figure.subplot_mosaic(mosaic, sharey=True)
        kinds, directions = map(dict.fromkeys, zip(*(each.series for each in points), strict=True))
        colours = {kind: _COLOURS.get(kind, other) for kind, other in zip(kinds, cycle(_OTHER_COLOURS))}
        for name in names:
            sized = [each for each in points if name in each.sizes]
            _by_size(panels[name], sized, colours, name, labels=12 / len(mosaic[0]))
        _by_family(last := panels[_FAMILY], points, colours)
        is_over = any(each.sample.ratio > 1 for each in points)
        last.set_yticks(range(-_DECADES, _DECADES + 1), _RATIO_LABELS)
        last.set_ylim(-_DECADES - 0.25, _DECADES + 0.25 if is_over else 0.4)
        figure.supylabel("error / bound", fontsize="medium")
        keys = [
            *(Patch(color=colour, label=kind) for kind, colour in colours.items()),
            *(
                Line2D([], [], color="#777777", marker=_MARKERS.get(x, "o"), ls="", label=x)
                for x in directions
            ),
        ]
        figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), handlelength=0.8)
        return _png(figure)


def _sizes(run: Run, sample: Sample) -> dict[str, int]:
    """A run of one shape has no axes, and nor has an older report."""
    if not run.axes:
        return {"elements of the first tensor": max(sample.size, 1)}
    return {name: sizes[sample.case - 1] for name, sizes in run.axes if sizes[sample.case - 1]}


def _by_size(
    panel: Axes, points: Sequence[_Point], colours: dict[str, str], name: str, labels: float
) -> None:
    def place(point: _Point) -> float:
        return round(4 * math.log2(point.sizes[name])) / 4  # four to an octave

    _scatter(panel, points, colours, place)
    octaves = max(math.ceil(max(map(place, points))), 2)
    powers = range(0, octaves + 1, math.ceil(octaves / labels))
    panel.set_xticks(powers, [f"{2**power:,}" for power in powers])
    panel.set(xlim=(-0.08 * octaves, 1.1 * octaves), xlabel=name)


def _by_family(panel: Axes, points: Sequence[_Point], colours: dict[str, str]) -> None:
    present = dict.fromkeys(each.sample.family for each in points)
    dtypes = list(dict.fromkeys(each.dtype for each in points))
    families = [name for name in dict.fromkeys([*FAMILIES, *present]) if name in present]

    def place(point: _Point) -> float:
        beside = (dtypes.index(point.dtype) + 0.5) / len(dtypes) - 0.5
        return families.index(point.sample.family) + 0.7 * beside

    _scatter(panel, points, colours, place)
    panel.set_xticks(range(len(families)), families, rotation=40, ha="right", rotation_mode="anchor")
    panel.set_xlim(-0.6, len(families) - 0.4)


def error_map(maps: Sequence[ErrorMap]) -> bytes:
    """One output's, side by side. The lengths here are in inches."""
    widths = [min(0.5 + 0.5 * each.grid[1], 5.3, 9.4 / len(maps) - 0.8) for each in maps]
    height = max(min(0.1 + 0.3 * each.grid[0], 2.4 if each.axes else 1.7) for each in maps)
    with _figure(max(sum(widths) + 0.8 * len(maps), 6.4), height + 0.85) as figure:
        panels = figure.subplots(1, len(maps), width_ratios=widths, squeeze=False)[0]
        for panel, each, width in zip(panels, maps, widths, strict=True):
            _draw_map(panel, each, width, height)
        keys = [Patch(facecolor=colour, edgecolor="#888888", label=label) for _, label, colour in _SHADES]
        spacing = {"handlelength": 1, "handletextpad": 0.4, "columnspacing": 1}
        figure.legend(handles=keys, loc="outside upper left", ncols=len(keys), **spacing)
        return _png(figure)


def _draw_map(axes: Axes, errors: ErrorMap, width: float, height: float) -> None:
    cells, (rows, columns), (down, across) = np.array(errors.cells), errors.lengths, errors.sides
    shades = np.searchsorted([most for most, _, _ in _SHADES[:-1]], cells)
    y, x = (np.array(edges(*each)) - 0.5 for each in zip(errors.lengths, errors.grid, strict=True))
    palette = ListedColormap([colour for _, _, colour in _SHADES])
    axes.pcolormesh(x, y, shades, cmap=palette, vmin=-0.5, vmax=len(_SHADES) - 0.5)
    axes.invert_yaxis()
    for axis, length, room in ((axes.xaxis, columns, width), (axes.yaxis, rows, height)):
        # Every index where there is room, so that a head can be read off.
        label = 0.14 if axis is axes.yaxis else 0.04 + 0.08 * len(f"{length:,}")
        most = length if length * label <= room else int(room / label / 1.5)
        axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 4, 8, 10], integer=True, min_n_ticks=1))
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_xlabel(f"index in axis {across[0]}" if across else "a single number")
    axes.set_ylabel(" and ".join(f"axis {each}" for each in down))
    axes.tick_params(bottom=bool(across), labelbottom=bool(across), left=bool(down), labelleft=bool(down))
    if rows <= 8 and columns <= min(8, 2 * width):
        for (row, column), cell in np.ndenumerate(cells):
            text = "" if cell == NO_BOUND else format(cell, ".3g" if 0.01 <= cell < 1000 else ".1g")
            ink = "white" if cell > 10 else "black"
            axes.text(column, row, text, color=ink, ha="center", va="center", fontsize=7)


def _scatter(
    axes: Axes, points: Sequence[_Point], colours: dict[str, str], place: Callable[[_Point], float]
) -> None:
    """The worst at each place."""
    for (kind, direction), series in grouped(points, lambda each: each.series).items():
        places = grouped(series, place)
        worst = [max(each.sample.ratio for each in at_one) for at_one in places.values()]
        heights = np.log10(np.clip(worst, 10.0**-_DECADES, 10.0**_DECADES))
        look = (
            {"markersize": 7, "zorder": 3} if kind == _FAILS else {"markersize": 4, "alpha": 0.75, "mew": 0}
        )
        axes.plot([*places], heights, _MARKERS.get(direction, "o"), color=colours[kind])[0].set(**look)
    axes.axhline(0, color="black", linewidth=0.9, zorder=1.8)
    axes.grid(color="#eeeeee")


@contextmanager
def _figure(width: float, height: float) -> Iterator[Figure]:
    """Whatever style the user has chosen, which is left as it was."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure((width, height), PIXELS_PER_INCH * OVERSAMPLING, layout="constrained")


def _png(figure: Figure) -> bytes:
    """With a palette, since a page may hold a hundred of these."""
    canvas, file = FigureCanvasAgg(figure), io.BytesIO()
    pixels, size = canvas.print_to_buffer()  # type: ignore[no-untyped-call]
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, "png")
    return file.getvalue()
