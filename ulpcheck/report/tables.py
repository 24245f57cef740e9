"""A report's tables, for the terminal and for HTML alike."""

import io
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text
from rich.theme import Theme

from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.message import percent
from ulpcheck.props.verdicts.verdict import gravest
from ulpcheck.report.results import Results, Row, Run

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

GRID_LEGEND = "Each figure is the worst error/bound, forward and backward, leaving out known faults (*)."
_FIGURES = ["error/bound", "resolution", "blind"]
_COLOURS = Theme(
    {"fail": "bold red", "stopped": "dim", "inconclusive": "magenta", "known": "yellow", "pass": "green"}
)


class Table(NamedTuple):
    """A cell that is a Text has a verdict for its style."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str | Text]]
    numeric: Collection[str] = ()  # the headings of the columns that are aligned to the right
    padding: int = 1

    def text(self, for_stdout: bool = False) -> str:
        """For a terminal, in its width and colours."""
        table = rich.table.Table(
            box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, self.padding)
        )
        for heading in self.headings:
            table.add_column(heading, justify="right" if heading in self.numeric else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*(each if isinstance(each, Text) else Text(each) for each in row))
        if not (for_stdout and (console := Console(theme=_COLOURS)).is_terminal):
            console = Console(file=io.StringIO(), width=400, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(table)
        return "\n".join(map(str.rstrip, captured.get().splitlines()))

    def __str__(self) -> str:
        return self.text()


def of_rows(kernels: dict[str, list[Run]]) -> Table:
    """A row for each kernel, dtype and direction."""
    rows: list[Sequence[str | Text]] = [
        (name, x.dtype, x.direction, str(x.cases), *_figures(x.ratio, x.resolution, x.blind), _verdict([x]))
        for name, runs in kernels.items()
        for x in rows_of(runs)
    ]
    return Table(
        ["operator", "dtype", "direction", "cases", *_FIGURES, "verdict"], rows, ["cases", *_FIGURES]
    )


def of_scores(judgement: Judgement) -> Table:
    numeric = ["elements", "failing", *_FIGURES]
    rows = [
        [
            name,
            str(x.elements),
            str(x.failing),
            *_figures(x.ratio, x.resolution, x.blind / max(x.elements, 1)),
        ]
        for name, x in judgement.scores.items()
    ]
    return Table(["output", *numeric], rows, numeric)


def grid(groups: dict[str, list[Run]]) -> Table:
    """A row for each group of runs, and a column for each dtype."""
    dtypes = list(dict.fromkeys(run.dtype for runs in groups.values() for run in runs))
    rows: list[Sequence[str | Text]] = []
    for name, runs in groups.items():
        cells = [_worst(rows_of([run for run in runs if run.dtype == dtype])) for dtype in dtypes]
        rows.append([name, str(sum(run.cases for run in runs)), *cells, _verdict(rows_of(runs))])
    numeric = ["cases", *(each.replace("float", "f") for each in dtypes)]
    return Table(["operator", *numeric, "verdict"], rows, numeric, padding=0)


def _figures(ratio: float, resolution: float, blind: float) -> list[str]:
    return [f"{ratio:.3g}", f"{resolution:.1e}", percent(blind)]


def _verdict(rows: list[Row]) -> Text:
    return Text(verdict_of(rows), verdict_of(rows))


def _worst(rows: list[Row]) -> Text:
    if not rows:
        return Text()
    verdict, ratio = verdict_of(rows), f"{max(row.ratio for row in rows):.2f}"
    return Text({"fail": "FAIL ", "known": f"{ratio}*", "pass": f"{ratio} "}.get(verdict, "? "), verdict)


def by_kernel(report: Results) -> dict[str, list[Run]]:
    is_mixed = len({run.kernel for run in report.runs}) > 1
    devices = len({run.device for run in report.runs}) > 1

    def label(run: Run) -> str:
        details = [run.kernel] if is_mixed and run.kernel != "torch" else []
        if devices:
            details.append(run.device)
        return f"{run.operator} ({', '.join(details)})" if details else run.operator

    return grouped(report.runs, label)


def rows_of(runs: list[Run]) -> list[Row]:
    return [row for run in runs for row in run.rows]


def verdict_of(rows: list[Row]) -> str:
    return gravest(row.verdict for row in rows)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
