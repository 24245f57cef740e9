"""A report's tables, for the terminal and for HTML alike."""

import io
from collections.abc import Collection, Sequence
from typing import NamedTuple

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text
from rich.theme import Theme

from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.message import percent
from ulpcheck.props.verdicts.verdict import gravest
from ulpcheck.report.results import Results, Run, grouped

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
    caption: str = ""  # in HTML

    def text(self, for_stdout: bool = False) -> str:
        """For a terminal, in its width and colours."""
        padding = 0, self.padding
        table = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=padding)
        for heading in self.headings:
            table.add_column(heading, justify="right" if heading in self.numeric else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*(each if isinstance(each, Text) else Text(each) for each in row))
        if not (for_stdout and (console := Console(theme=_COLOURS)).is_terminal):
            console = Console(file=io.StringIO(), width=400, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(table)
        return "\n".join(map(str.rstrip, captured.get().splitlines()))


def of_rows(kernels: dict[str, list[Run]]) -> Table:
    """A row for each kernel, dtype and direction."""
    rows: list[Sequence[str | Text]] = []
    for name, runs in kernels.items():
        for row in (row for run in runs for row in run.rows):
            figures = [str(row.cases), *_figures(row.ratio, row.resolution, row.blind)]
            rows.append([name, row.dtype, row.direction, *figures, Text(row.verdict, row.verdict)])
    numeric = ["cases", *_FIGURES]
    return Table(["operator", "dtype", "direction", *numeric, "verdict"], rows, numeric)


def of_scores(judgement: Judgement) -> Table:
    numeric, rows = ["elements", "failing", *_FIGURES], []
    for name, score in judgement.scores.items():
        figures = _figures(score.ratio, score.resolution, score.blind / max(score.elements, 1))
        rows.append([name, str(score.elements), str(score.failing), *figures])
    return Table(["output", *numeric], rows, numeric)


def grid(groups: dict[str, list[Run]]) -> Table:
    """A row for each group of runs, and a column for each dtype."""
    dtypes = list(dict.fromkeys(run.dtype for runs in groups.values() for run in runs))
    rows: list[Sequence[str | Text]] = []
    for name, runs in groups.items():
        cells = [_worst([run for run in runs if run.dtype == dtype]) for dtype in dtypes]
        verdict = gravest(run.verdict for run in runs)
        rows.append([name, str(sum(run.cases for run in runs)), *cells, Text(verdict, verdict)])
    numeric = ["cases", *(each.replace("float", "f") for each in dtypes)]
    return Table(["operator", *numeric, "verdict"], rows, numeric, padding=0)


def _figures(ratio: float, resolution: float, blind: float) -> list[str]:
    return [f"{ratio:.3g}", f"{resolution:.1e}", percent(blind)]


def _worst(runs: list[Run]) -> Text:
    if not (rows := [row for run in runs for row in run.rows]):
        return Text()
    verdict, ratio = gravest(row.verdict for row in rows), f"{max(row.ratio for row in rows):.2f}"
    return Text({"fail": "FAIL ", "known": f"{ratio}*", "pass": f"{ratio} "}.get(verdict, "? "), verdict)


def by_kernel(report: Results) -> dict[str, list[Run]]:
    is_mixed = len({run.kernel for run in report.runs}) > 1

    def label(run: Run) -> str:
        return f"{run.operator} ({run.kernel})" if is_mixed and run.kernel != "torch" else run.operator

    return grouped(report.runs, label)
