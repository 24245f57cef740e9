"""A report for the terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ulpcheck.props.verdicts.verdict import RANKS
from ulpcheck.report import step, tables
from ulpcheck.report.results import Finding, Results, Run
from ulpcheck.report.tables import grouped

_MOST_ROWS = 48
_STATISTICAL_NOTE = (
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


def as_text(report: Results, long: bool = False, verbose: bool = False, for_stdout: bool = False) -> str:
    if report.is_of_a_step:
        return "\n".join(_of_a_step(report, long or verbose))
    if not (long or verbose) and len({run.operator for run in report.runs}) > 1:
        return "\n".join(_overview(report, for_stdout))
    return "\n".join(_in_full(report, long, for_stdout))


def _in_full(report: Results, long: bool, for_stdout: bool) -> Iterator[str]:
    """Known faults come first, so that the table and any failure are what stays on the screen."""
    yield from (f"{finding.message}\n  {seen}\n" for finding, seen in known_faults(report))
    if long or len(report.rows) <= _MOST_ROWS:
        yield tables.of_rows(tables.by_kernel(report)).text(for_stdout)
    else:
        yield tables.grid(tables.by_kernel(report)).text(for_stdout)
        yield f"{tables.GRID_LEGEND} --long gives each dtype and direction a row."
    yield from (f"\n{each.message}" for each in [*report.failures, *tolerated(report)])
    yield from ["", *remarks(report)]


def _overview(report: Results, for_stdout: bool) -> Iterator[str]:
    """Of many operators: a line for each, and what to do next."""
    yield tables.grid(grouped(report.runs, lambda run: run.operator)).text(for_stdout)
    yield _OVERVIEW_LEGEND
    if faults := [finding for finding, _ in known_faults(report)]:
        yield f"\nThe worst of the {len(faults)} known fault(s) that showed; --verbose has a case of each:"
        for each in faults[:_MOST_FAULTS]:
            yield textwrap.shorten(f"{each.rank}: {each.fault or each.known}", _WIDTH, initial_indent="  ")
    yield from (f"\n{each.message}" for each in [*report.failures, *tolerated(report)])
    doubtful = [run for run in report.runs if tables.verdict_of(run.rows) == "inconclusive"]
    yield from list(_notes(doubtful))[:_MOST_REMARKS]
    *caveats, summary = _ending(report)
    yield from [*caveats, _NEXT, _MEANINGS[report.verdict], summary]


def _of_a_step(report: Results, long: bool) -> Iterator[str]:
    yield from step.summary(report)
    yield from (f"\n{each.message}" for each in report.failures)
    for title, lines in step.lists(report, long).items():
        yield from [f"\n{title}", *(f"  {each}" for each in lines)]
    if (table := step.by_module(report, None if long else step.MOST_MODULES)).rows:
        yield f"\n{table}\n{step.LEGEND}"


def tolerated(report: Results) -> list[Finding]:
    return [finding for run in report.runs for finding in run.findings if finding.is_tolerated]


def known_faults(report: Results) -> Iterator[tuple[Finding, str]]:
    """Each once and the worst first, by its shortest case, with everywhere that it showed."""
    found = [(run, finding) for run in report.runs for finding in run.findings if finding.known]
    found.sort(key=lambda pair: RANKS.index(pair[1].rank or RANKS[-1]))
    for group in grouped(found, lambda pair: pair[1].known).values():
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
        yield _STATISTICAL_NOTE
    yield from _ending(report)


def _notes(runs: list[Run]) -> Iterator[str]:
    for note, group in grouped([(run, each) for run in runs for each in run.notes], lambda p: p[1]).items():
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
    for output, bands in grouped(run.bands, lambda each: each.output).items():
        figures = [f"{'~' if x.by_typical_error else ''}{x.resolution:.1e} to {x.most:,}" for x in bands]
        yield f"Resolution of {label}{output}, by the terms of its longest sum: {'; '.join(figures)}."


def _places(runs: list[Run]) -> str:
    operators, dtypes = (
        step.listed((run.operator for run in runs), 6),
        step.listed((run.dtype for run in runs), 6),
    )
    return f"{operators} in {dtypes}"
