"""What a report says, part by part. The terminal and HTML show the same parts."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ulpcheck.errors import listed
from ulpcheck.props.verdicts.verdict import RANKS
from ulpcheck.report import step, tables
from ulpcheck.report.results import Finding, Results, Run, grouped
from ulpcheck.report.tables import Table

Part = str | Finding | Table

_MOST_ROWS, _MOST_BANDS, _MOST_FAULTS, _MOST_REMARKS, _WIDTH = 48, 4, 6, 10, 160
_LEGEND = """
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


def as_text(report: Results, long: bool = False, verbose: bool = False, for_stdout: bool = False) -> str:
    def spelt(part: Part) -> str:
        if isinstance(part, Finding):
            return f"{part.message}\n" if part.known else f"\n{part.message}"
        return part.text(for_stdout) if isinstance(part, Table) else part

    return "\n".join(map(spelt, parts(report, long, verbose)))


def parts(report: Results, long: bool, verbose: bool) -> Iterator[Part]:
    if report.is_of_a_step:
        return step.parts(report, long or verbose)
    has_several = len({run.operator for run in report.runs}) > 1
    return _overview(report) if has_several and not (long or verbose) else _in_full(report, long)


def _in_full(report: Results, long: bool) -> Iterator[Part]:
    """Known faults come first, so that the table and any failure are what stays on the screen."""
    runs, kernels, faults = report.runs, tables.by_kernel(report), _known_faults(report)
    yield from faults.values()
    if long or len(report.rows) <= _MOST_ROWS:
        yield tables.of_rows(kernels)
    else:
        yield tables.grid(kernels)
        yield f"{_LEGEND}\n--long gives each dtype and direction a row."
    yield from report.failures + report.tolerated
    yield from ["", *_notes(runs)]
    for fault, count in sum((Counter(run.unseen) for run in runs), Counter()).items():
        if fault not in faults:
            yield f"Known fault {fault} did not reproduce, in {count} case(s) that met its condition."
    if len({run.operator for run in runs}) == 1:
        yield f"Varied: {', '.join(report.varied)}."
    if len(runs) <= _MOST_BANDS:
        yield from (line for run in runs for line in _bands(run, f"{run.dtype} " if len(runs) > 1 else ""))
    if any(run.bands for run in runs):
        skipped = "It skips hostile or few values, and sharp bounds."
        yield f"The typical-error test (~) judged {sum(run.typical for run in runs)} case(s). {skipped}"
    if any(run.statistical for run in runs):
        yield "Well-mixed cases use the statistical rules, whose false-alarm rate is measured, not proved."
    yield from _ending(report)


def _overview(report: Results) -> Iterator[Part]:
    """Of many operators: a line for each, and what to do next."""
    yield tables.grid(grouped(report.runs, lambda run: run.operator))
    yield _LEGEND
    if faults := list(_known_faults(report).values()):
        yield f"\nThe worst of the {len(faults)} known fault(s) that showed; --verbose has a case of each:"
        for each in faults[:_MOST_FAULTS]:
            yield textwrap.shorten(f"{each.rank}: {each.fault or each.known}", _WIDTH, initial_indent="  ")
    yield from [*report.failures, *report.tolerated]
    yield from list(_notes([run for run in report.runs if run.verdict == "inconclusive"]))[:_MOST_REMARKS]
    *caveats, summary = _ending(report)
    yield from [*caveats, _NEXT, _MEANINGS[report.verdict], summary]


def _known_faults(report: Results) -> dict[str | None, Finding]:
    """By id and the worst first: the shortest case of each, with everywhere that it showed."""
    faults = {}
    by_rank = sorted(report.known, key=lambda each: RANKS.index(each.rank or RANKS[-1]))
    for fault, group in grouped(by_rank, lambda each: each.known).items():
        shortest = min(group, key=lambda each: ("= <" in each.message, len(each.message)))
        runs = [run for run in report.runs if any(each.known == fault for each in run.findings)]
        seen = f"seen in {sum(each.cases for each in group)} case(s): {_places(runs)}"
        faults[fault] = replace(shortest, rank=group[0].rank, message=f"{shortest.message}\n  {seen}")
    return faults


def _notes(runs: list[Run]) -> Iterator[str]:
    for note in dict.fromkeys(each for run in runs for each in run.notes):
        yield f"{_places([run for run in runs if note in run.notes])}: {note}"
    for reason, count in sum((Counter(run.skipped) for run in runs), Counter()).most_common(5):
        yield f"{_places([run for run in runs if reason in run.skipped])}: {count} case(s) skipped: {reason}"


def _ending(report: Results) -> Iterator[str]:
    runs, seen = report.runs, {finding.known for finding in report.known}
    if any(run.brief for run in runs):
        yield "This was the short list of boundary cases. Name operators, or pass --examples, for all of it."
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
    return f"{listed((run.operator for run in runs), 6)} in {listed((run.dtype for run in runs), 6)}"
