"""A report for the terminal."""

import io
import textwrap
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ulpcheck.props.verdicts.message import percent
from ulpcheck.props.verdicts.verdict import RANKS, gravest
from ulpcheck.report import step
from ulpcheck.report.results import Finding, Results, Row, Run

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_STYLES = {
    "fail": "bold red",
    "stopped": "dim",
    "inconclusive": "magenta",
    "known": "yellow",
    "pass": "green",
}
_MOST_ROWS = 48
_GRID_LEGEND = (
    "Each figure is the worst error/bound, forward and backward, leaving out known faults (*). "
    "--long gives each dtype and direction a row."
)
STATISTICAL_NOTE = (
    "Well-mixed cases use the statistical rules, whose false-alarm rate is measured, not proved."
)
_TYPICAL_NOTE = (
    "The typical-error test (~) judged {} case(s). It skips hostile or few values, and sharp bounds."
)
_MOST_BANDS, _MOST_FAULTS, _MOST_REMARKS, _WIDTH = 4, 6, 10, 160
_OVERVIEW_LEGEND = """
Each figure is the worst error/bound: a kernel's error over the most that rounding explains. Over 1 is wrong.
* and "known": a recorded fault showed too, and is left out of the figure. ?: no error could be seen."""
_NEXT = """
To check a kernel of your own against its plain PyTorch version, write in a test:

    import ulpcheck
    x, weight = torch.randn(4, 64), torch.randn(64)
    ulpcheck.verify(reference, kernel, example=(x, weight))
"""
_MEANINGS = {
    "pass": "Every result was within rounding of the exact one, apart from the known faults.",
    "fail": "Some result was further off than rounding explains, and no known fault is the cause.",
    "inconclusive": "Nothing failed, but some run could not have seen an error.",
}
_BRIEF_NOTE = "This was the short list of boundary cases. Name operators, or pass --examples, for all of it."


def show(report: Results, console: Console, long: bool = False, verbose: bool = False) -> None:
    """Known faults come first, so that the table and any failure are what stays on the screen."""

    def write(lines: Iterable[str]) -> None:
        for line in lines:  # plain text, since it quotes the user's
            print(line, file=console.file)

    if report.is_of_a_step:
        return write(_of_a_step(report, long or verbose))
    if not (long or verbose) and len({run.operator for run in report.runs}) > 1:
        return _overview(report, console, write)
    write(f"{finding.message}\n  {seen}\n" for finding, seen in known_faults(report))
    is_grid = not long and len(report.rows) > _MOST_ROWS
    console.print(grid(report, by_kernel(report)) if is_grid else table(report))
    write([_GRID_LEGEND] if is_grid else [])
    write(f"\n{each.message}" for each in [*report.failures, *tolerated(report)])
    write(["", *remarks(report)])


def _overview(report: Results, console: Console, write: Callable[[Iterable[str]], None]) -> None:
    """Of many operators: a line for each, and what to do next."""
    console.print(grid(report, _grouped(report.runs, lambda run: run.operator)))
    write([_OVERVIEW_LEGEND])
    if faults := [finding for finding, _ in known_faults(report)]:
        write([f"\nThe worst of the {len(faults)} known fault(s) that showed; --verbose has a case of each:"])
        write(
            textwrap.shorten(f"{x.rank}: {x.fault or x.known}", _WIDTH, initial_indent="  ")
            for x in faults[:_MOST_FAULTS]
        )
    write(f"\n{each.message}" for each in [*report.failures, *tolerated(report)])
    doubtful = [x for x in report.runs if verdict_of(x.rows) == "inconclusive"]
    write(list(_notes(doubtful))[:_MOST_REMARKS])
    *caveats, summary = _ending(report)
    write([*caveats, _NEXT, _MEANINGS[report.verdict], summary])


def _of_a_step(report: Results, long: bool) -> Iterator[str]:
    yield from step.summary(report)
    yield from (f"\n{each.message}" for each in report.failures)
    for title, lines in step.lists(report, long).items():
        yield from [f"\n{title}", *(f"  {each}" for each in lines)]
    if errors := [each for run in report.runs for each in run.errors]:
        shown = text_table(*step.error_map(errors, None if long else step.MOST_MODULES))
        yield f"\n{shown}\n{step.MAP_LEGEND}"


def as_text(report: Results, long: bool = False, verbose: bool = False) -> str:
    return _plain(lambda console: show(report, console, long, verbose), width=200)


def text_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    result = _table(headings)
    for row in rows:
        result.add_row(*map(Text, row))
    return _plain(lambda console: console.print(result), width=400)


def table(report: Results) -> Table:
    """A row for each operator, kernel, dtype and direction."""
    numeric = ["cases", "error/bound", "resolution", "blind"]
    result = _table(["operator", "dtype", "direction", *numeric, "verdict"], numeric)
    for name, runs in by_kernel(report).items():
        for row in rows_of(runs):
            figures = (str(row.cases), f"{row.ratio:.3g}", f"{row.resolution:.1e}", percent(row.blind))
            cells = (name, row.dtype, row.direction, *figures)
            result.add_row(*map(Text, cells), Text(row.verdict, _STYLES[row.verdict]))
    return result


def grid(report: Results, groups: dict[str, list[Run]]) -> Table:
    """A row for each group of runs, and a column for each dtype."""
    dtypes = list(dict.fromkeys(run.dtype for run in report.runs))
    numeric = ["cases", *(each.replace("float", "f") for each in dtypes)]
    result = _table(["operator", *numeric, "verdict"], numeric)
    result.padding = 0
    for name, runs in groups.items():
        rows = rows_of(runs)
        by_dtype = _grouped(rows, lambda row: row.dtype)
        cases = sum(run.cases for run in runs)
        cells = [cell(by_dtype.get(dtype, [])) for dtype in dtypes]
        result.add_row(
            Text(name), Text(str(cases)), *cells, Text(verdict_of(rows), _STYLES[verdict_of(rows)])
        )
    return result


def tolerated(report: Results) -> list[Finding]:
    return [finding for run in report.runs for finding in run.findings if finding.is_tolerated]


def known_faults(report: Results) -> Iterator[tuple[Finding, str]]:
    """Each once and the worst first, by its shortest case, with everywhere that it showed."""
    found = [(run, finding) for run in report.runs for finding in run.findings if finding.known]
    found.sort(key=lambda pair: RANKS.index(pair[1].rank or RANKS[-1]))
    for group in _grouped(found, lambda pair: pair[1].known).values():
        _, shortest = min(group, key=lambda pair: ("= <" in pair[1].message, len(pair[1].message)))
        count = sum(finding.cases for _, finding in group)
        yield (
            replace(shortest, rank=group[0][1].rank),
            f"seen in {count} case(s): {_places([run for run, _ in group])}",
        )


def remarks(report: Results) -> Iterator[str]:
    """Whatever a reader must know beside the table and the findings."""
    runs = report.runs
    yield from _notes(runs)
    seen = {finding.known for finding in report.known}
    for fault, count in sum((Counter(run.unseen) for run in runs), Counter()).items():
        if fault not in seen:
            yield f"Known fault {fault} did not reproduce, in {count} case(s) that met its condition."
    if len({run.operator for run in runs}) == 1:
        yield f"Varied: {', '.join(report.varied)}."
    if len(runs) <= _MOST_BANDS:
        yield from (line for run in runs for line in _bands(run, f"{run.dtype} " if len(runs) > 1 else ""))
    if any(run.bands for run in runs):
        yield _TYPICAL_NOTE.format(sum(run.typical for run in runs))
    if any(run.statistical for run in runs):
        yield STATISTICAL_NOTE
    yield from _ending(report)


def _notes(runs: list[Run]) -> Iterator[str]:
    for note, group in _grouped([(run, each) for run in runs for each in run.notes], lambda p: p[1]).items():
        yield f"{_places([run for run, _ in group])}: {note}"
    for reason, count in sum((Counter(run.skipped) for run in runs), Counter()).most_common(5):
        yield f"{_places([run for run in runs if reason in run.skipped])}: {count} case(s) skipped: {reason}"


def _ending(report: Results) -> Iterator[str]:
    runs, seen = report.runs, {finding.known for finding in report.known}
    if any(run.brief for run in runs):
        yield _BRIEF_NOTE
    if unfinished := sum(run.interrupted for run in runs):
        yield f"Interrupted: {unfinished} of {len(runs)} runs did not finish."
    shard = f", shard {report.shard.number}/{report.shard.count}" if report.shard else ""
    found = f"{len(report.failures)} failure(s), {len(seen)} known fault(s)"
    yield f"{report.verdict}: {report.cases} cases, {found}, seed {report.seed}{shard}"


def _bands(run: Run, label: str) -> Iterator[str]:
    for output, bands in _grouped(run.bands, lambda each: each.output).items():
        figures = [f"{'~' if x.by_typical_error else ''}{x.resolution:.1e} to {x.most:,}" for x in bands]
        yield f"Resolution of {label}{output}, by the terms of its longest sum: {'; '.join(figures)}."


def _table(headings: Sequence[str], numeric: Sequence[str] = ()) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        result.add_column(heading, justify="right" if heading in numeric else "left", overflow="fold")
    return result


def _plain(write: Callable[[Console], object], width: int) -> str:
    text = io.StringIO()
    write(Console(file=text, width=width, color_system=None, force_jupyter=False))
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def by_kernel(report: Results) -> dict[str, list[Run]]:
    is_mixed = len({run.kernel for run in report.runs}) > 1
    devices = len({run.device for run in report.runs}) > 1

    def label(run: Run) -> str:
        details = [run.kernel] if is_mixed and run.kernel != "torch" else []
        if devices:
            details.append(run.device)
        return f"{run.operator} ({', '.join(details)})" if details else run.operator

    return _grouped(report.runs, label)


def rows_of(runs: list[Run]) -> list[Row]:
    return [row for run in runs for row in run.rows]


def cell(rows: list[Row]) -> Text:
    if not rows:
        return Text()
    verdict, ratio = verdict_of(rows), f"{max(row.ratio for row in rows):.2f}"
    return Text(
        {"fail": "FAIL ", "known": f"{ratio}*", "pass": f"{ratio} "}.get(verdict, "? "), _STYLES[verdict]
    )


def verdict_of(rows: list[Row]) -> str:
    return gravest(row.verdict for row in rows)


def _places(runs: list[Run]) -> str:
    def listed(names: Iterable[str]) -> str:
        distinct = list(dict.fromkeys(names))
        return ", ".join(distinct[:6]) + (f" and {len(distinct) - 6} more" if len(distinct) > 6 else "")

    return f"{listed(run.operator for run in runs)} in {listed(run.dtype for run in runs)}"


def _grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
