"""A report's plots, as PNG files. Only this module needs matplotlib."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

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
from ulpcheck.report.error_maps import NO_BOUND, ErrorMap, edges

PIXELS_PER_INCH, OVERSAMPLING = 96, 1.5
_STYLE = {
    "text.parse_math": False,  # labels quote the user's names
    "font.size": 8.5,
    "legend.frameon": False,
    "axes.edgecolor": "#888888",
}
_DECADES = 3  # shown on either side of error/bound = 1
_COLOURS = {"float64": "#332288", "float32": "#0077bb", "float16": "#009988", "bfloat16": "#aa4499"}
_OTHER_COLOURS = ("#999933", "#555555", "#88ccee", "#774411")
_FAILS, _KNOWN = "#cc1111", "#dd9900"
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


def ratios(by_dtype: Sequence[tuple[str, Sample]]) -> bytes | None:
    """Error/bound by size and by value family, or None where no case could have shown an error."""
    samples = [(dtype, each) for dtype, each in by_dtype if each.sees or each.ratio > 1]
    if not samples:
        return None
    dtypes = list(dict.fromkeys(dtype for dtype, _ in samples))
    colours = {
        dtype: _COLOURS.get(dtype, _OTHER_COLOURS[number % len(_OTHER_COLOURS)])
        for number, dtype in enumerate(dtypes)
    }
    present = dict.fromkeys(each.family for _, each in samples)
    families = [name for name in dict.fromkeys([*FAMILIES, *present]) if name in present]

    def size(dtype: str, sample: Sample) -> float:
        return round(4 * math.log2(max(sample.size, 1))) / 4  # four to an octave

    def family(dtype: str, sample: Sample) -> float:
        return families.index(sample.family) + 0.7 * ((dtypes.index(dtype) + 0.5) / len(dtypes) - 0.5)

    with _figure(9.6, 3.3) as figure:
        by_size, by_family = figure.subplots(1, 2, sharey=True)
        figure.subplots_adjust(left=0.085, right=0.99, bottom=0.23, top=0.89, wspace=0.04)
        _scatter(by_size, samples, colours, size)
        _scatter(by_family, samples, colours, family)
        octaves = max(math.ceil(max(size(*each) for each in samples)), 4)
        powers = range(0, octaves + 1, math.ceil(octaves / 7))
        by_size.set_xticks(powers, [f"{2**power:,}" for power in powers])
        by_size.set(xlim=(-0.5, octaves + 0.5), xlabel="elements of the first tensor", ylabel="error / bound")
        by_family.set_xticks(range(len(families)), families, rotation=40, ha="right", rotation_mode="anchor")
        by_family.set_xlim(-0.6, len(families) - 0.4)
        labels = ["≤ 0.001", "0.01", "0.1", "1", "10", "100", "≥ 1000"]
        by_size.set_yticks(range(-_DECADES, _DECADES + 1), labels)
        is_over = any(each.ratio > 1 for _, each in samples)
        by_size.set_ylim(-_DECADES - 0.25, _DECADES + 0.25 if is_over else 0.4)
        keys = _keys([each for _, each in samples], colours)
        figure.legend(handles=keys, loc="upper center", ncols=len(keys), handlelength=0.8, columnspacing=1)
        return _png(figure)


def error_map(errors: ErrorMap) -> bytes:
    cells = np.array(errors.cells)
    (rows, columns), (down, across) = errors.folded, cells.shape
    shades = np.searchsorted([most for most, _, _ in _SHADES[:-1]], cells)
    height = min(0.1 + 0.3 * down, 1.7)
    with _figure(6.4, height + 0.85) as figure:
        bottom, tall = 0.48 / (height + 0.85), height / (height + 0.85)
        axes = figure.add_axes((0.13, bottom, min(0.1 * across + 0.1, 0.83), tall))
        x, y = (np.array(each) - 0.5 for each in (edges(columns, across), edges(rows, down)))
        palette = ListedColormap([colour for _, _, colour in _SHADES])
        axes.pcolormesh(x, y, shades, cmap=palette, vmin=-0.5, vmax=len(_SHADES) - 0.5)
        axes.invert_yaxis()
        for axis, length, most in ((axes.xaxis, columns, 6), (axes.yaxis, rows, 4)):
            axis.set_major_locator(MaxNLocator(min(length, most), integer=True, min_n_ticks=1))
            axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.set_xlabel(f"index in axis {errors.axis}" if errors.shape else "a single number")
        if rows > 1:
            axes.set_ylabel("axis 0" if errors.axis == 1 else f"axes 0-{errors.axis - 1}")
        else:
            axes.set_yticks([])
        if max(rows, columns) <= 8:
            for (row, column), cell in np.ndenumerate(cells):
                text, ink = "" if cell == NO_BOUND else f"{cell:.3g}", "white" if cell > 10 else "black"
                axes.text(column, row, text, color=ink, ha="center", va="center", fontsize=7.5)
        keys = [Patch(facecolor=colour, edgecolor="#888888", label=label) for _, label, colour in _SHADES]
        figure.legend(
            handles=keys,
            loc="upper right",
            ncols=len(keys),
            handlelength=1,
            handletextpad=0.4,
            columnspacing=1,
        )
        return _png(figure)


def _scatter(
    axes: Axes,
    samples: Sequence[tuple[str, Sample]],
    colours: dict[str, str],
    place: Callable[[str, Sample], float],
) -> None:
    """The worst at each place. Known faults are kept apart, so that they hide nothing."""
    worst: dict[tuple[int, str, str], dict[float, float]] = {}
    for dtype, each in samples:
        layer, colour = (
            (1, _KNOWN) if each.excused else (2, _FAILS) if each.ratio > 1 else (0, colours[dtype])
        )
        series, x = worst.setdefault((layer, colour, each.direction), {}), place(dtype, each)
        series[x] = max(series.get(x, 0.0), each.ratio)
    for (layer, colour, direction), series in sorted(worst.items()):
        heights = np.log10(np.clip(list(series.values()), 10.0**-_DECADES, 10.0**_DECADES))
        look = {"markersize": 7} if layer == 2 else {"markersize": 4, "alpha": 0.75, "markeredgewidth": 0}
        axes.add_line(_points(colour, direction, list(series), heights.tolist())).set(**look)
    axes.axhline(0, color="black", linewidth=0.9, zorder=1.8)
    axes.grid(color="#eeeeee")


def _keys(samples: Sequence[Sample], colours: dict[str, str]) -> list[Line2D]:
    named = dict(colours)
    if any(each.excused for each in samples):
        named["known fault"] = _KNOWN
    if any(each.ratio > 1 and not each.excused for each in samples):
        named["failure"] = _FAILS
    keys = [
        Line2D([], [], color=colour, marker="s", linestyle="", label=name) for name, colour in named.items()
    ]
    return keys + [_points("#777777", name, [], []) for name in dict.fromkeys(s.direction for s in samples)]


def _points(colour: str, direction: str, x: list[float], y: list[float]) -> Line2D:
    return Line2D(x, y, color=colour, marker=_MARKERS.get(direction, "o"), linestyle="", label=direction)


@contextmanager
def _figure(width: float, height: float) -> Iterator[Figure]:
    """Whatever style the user has chosen, which is left as it was."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure((width, height), PIXELS_PER_INCH * OVERSAMPLING)


def _png(figure: Figure) -> bytes:
    """With a palette, since a page may hold a hundred of these."""
    canvas, file = FigureCanvasAgg(figure), io.BytesIO()
    pixels, size = canvas.print_to_buffer()  # type: ignore[no-untyped-call]
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, "png")
    return file.getvalue()
