"""A report or a judgement as HTML: a page of its own, or a notebook's output."""

import importlib
import os
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.verdict import overall, rank
from ulpcheck.report import markup, step, tables
from ulpcheck.report.error_maps import ErrorMap, error_maps
from ulpcheck.report.markup import Content, tag
from ulpcheck.report.results import Finding, Results, Row, Run
from ulpcheck.report.tables import rows_of, verdict_of
from ulpcheck.report.text import known_faults, remarks, tolerated

NO_PLOTS = "For the plots, install matplotlib: pip install matplotlib"
# A broken device fails every run. Past these, only the pictures are left out.
_MOST_MAPPED_FAILURES, _MOST_MAPPED_FAULTS, _MOST_PLOTTED_KERNELS = 12, 60, 80
_RATIOS = "The worst error/bound by size, and then by value family. Above the line is wrong."


def page(report: Results) -> str:
    """One file that needs no other, and has no script."""
    return markup.document(f"ulpcheck: {report.verdict}", *_report(report, True), *_machine(report))


def of_report(report: Results) -> str:
    return markup.fragment(*_report(report, False))


def of_judgement(judgement: Judgement) -> str:
    return markup.fragment(
        tag("h2", f"{judgement.case.operator.name}: ", _verdict(judgement.verdict)),
        tag("pre", str(judgement)),
        markup.table(tables.of_scores(judgement)) if judgement.scores else None,
        *(_maps(error_maps(judgement)) if _can_plot() else [_aside(NO_PLOTS)]),
    )


def _report(report: Results, is_page: bool) -> Iterator[Content]:
    yield tag("h1" if is_page else "h2", "ulpcheck: ", _verdict(report.verdict))
    if report.is_of_a_step:
        yield from _step(report)
        return
    *others, summary = remarks(report)
    yield tag("p", summary.removeprefix(f"{report.verdict}: "))
    if not _can_plot():
        yield _aside(NO_PLOTS)
    yield from _failures(report)
    by_urgency = sorted(tables.by_kernel(report).items(), key=lambda each: _urgency(rows_of(each[1])))
    if len(by_urgency) == 1:
        yield tag("h2", f"{by_urgency[0][0]}: {report.runs[0].kernel}")
        yield from _results(*by_urgency[0], is_plotted=True)
    elif by_urgency:
        yield from [tag("h2", "Summary"), _grid(dict(by_urgency), is_page), _aside(tables.GRID_LEGEND)]
    if others:
        yield tag("ul", *(tag("li", each) for each in others))
    yield from _known_faults(report)
    if len(by_urgency) > 1:
        yield tag("h2", "Operators")
        for number, (name, runs) in enumerate(by_urgency):
            verdict, results = verdict_of(rows_of(runs)), _results(name, runs, number < _MOST_PLOTTED_KERNELS)
            anchor = {"id": f"kernel-{number}"} if is_page else {}  # in a notebook, ids would clash
            title = tag("summary", f"{name}: ", _verdict(verdict))
            yield tag(
                "details",
                title,
                tag("div", *results, **anchor),
                **({"open": ""} if verdict == "fail" else {}),
            )


def _step(report: Results) -> Iterator[Element]:
    yield from (tag("p", each.removeprefix(f"{report.verdict}: ")) for each in step.summary(report))
    yield from (tag("div", *_finding(each, False), kind="finding") for each in report.failures)
    for title, lines in step.lists(report, long=False).items():
        yield from [tag("h2", title.rstrip(":")), tag("ol", *(tag("li", each) for each in lines))]
    if (table := step.by_module(report, None)).rows:
        yield from [tag("h2", "Error by module"), markup.table(table), _aside(step.LEGEND)]


def _failures(report: Results) -> Iterator[Element]:
    runs = {id(finding): run for run in report.runs for finding in run.findings}
    found = [(runs[id(finding)], finding) for finding in [*report.failures, *tolerated(report)]]
    if found:
        yield tag("h2", "Failures")
    for number, (run, finding) in enumerate(found):
        title = tag("h3", f"{run.operator}: {run.kernel}, {run.dtype}, {run.device}")
        yield tag("div", title, *_finding(finding, number < _MOST_MAPPED_FAILURES), kind="finding")
    if len(found) > _MOST_MAPPED_FAILURES and _can_plot():
        yield _aside(f"Only the first {_MOST_MAPPED_FAILURES} failures have maps.")


def _known_faults(report: Results) -> Iterator[Element]:
    if faults := list(known_faults(report)):
        yield tag("h2", "Known faults")
    for number, (finding, seen) in enumerate(faults):
        label = finding.fault.partition(": ")[0] or finding.known
        title = tag("summary", tag("span", label, kind="known"), " ", tag("span", seen, kind="aside"))
        yield tag("details", title, *_finding(finding, number < _MOST_MAPPED_FAULTS, most=1))


def _finding(finding: Finding, is_mapped: bool, most: int | None = None) -> Iterator[Element]:
    """The command has a box of its own, which one click selects."""
    before, line, after = finding.message.rpartition(f"\n  replay: {finding.command}")
    yield tag("pre", before if line else finding.message)
    yield tag("pre", finding.command, kind="command")
    if line and after.strip():
        # Pages and notebooks are read elsewhere, where this folder's own path means nothing.
        after = after.replace(f"saved: {os.path.join(os.getcwd(), '')}", "saved: ")
        yield tag("pre", "\n".join(map(str.strip, after.strip().splitlines())), kind="aside")
    if is_mapped and _can_plot():
        yield from _maps(finding.maps, most)


def _maps(maps: Sequence[ErrorMap], most: int | None = None) -> Iterator[Element]:
    """A figure for each output."""
    from ulpcheck.report import plots

    for output in list(dict.fromkeys(each.output for each in maps))[:most]:
        own = [each for each in maps if each.output == output]
        caption = f"Error/bound in {output}, of shape {tuple(own[0].shape)}."
        if own[0].axes or own[0].grid != own[0].lengths:
            caption += " A cell shows the worst of its elements"
            caption += ", over all the other axes." if own[0].axes else "."
        yield markup.figure(plots.error_map(own), plots.OVERSAMPLING, caption)


def _results(name: str, runs: list[Run], is_plotted: bool) -> Iterator[Element]:
    if (table := tables.of_rows({name: runs})).rows:
        yield markup.table(table._replace(headings=table.headings[1:], rows=[x[1:] for x in table.rows]))
    if is_plotted and _can_plot():
        from ulpcheck.report import plots

        if png := plots.ratios(runs):
            yield markup.figure(png, plots.OVERSAMPLING, _RATIOS)


def _grid(kernels: dict[str, list[Run]], is_linked: bool) -> Element:
    table = markup.table(tables.grid(kernels))
    for number, cell in enumerate(table.findall(".//tbody/tr/td[1]") if is_linked else ()):
        cell.append(tag("a", cell.text, href=f"#kernel-{number}"))
        cell.text = None
    return table


def _machine(report: Results) -> Iterator[Element]:
    yield tag("h2", "Machine")
    for name, facts in report.environment.items():
        if facts:
            yield _aside(f"{name}: " + ", ".join(f"{key} {value}" for key, value in facts.items()))


def _urgency(rows: list[Row]) -> int:
    return rank(overall(row.verdict for row in rows))


def _verdict(verdict: str) -> Element:
    return tag("span", verdict, kind=verdict)


def _aside(text: str) -> Element:
    return tag("p", text, kind="aside")


def _can_plot() -> bool:
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        return False
    return True
