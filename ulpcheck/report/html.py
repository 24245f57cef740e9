"""A report or a judgement as HTML: a page of its own, or a notebook's output."""

import importlib.util
import os
from collections.abc import Iterator, Sequence

from ulpcheck.props.verdicts.judge import Judgement
from ulpcheck.props.verdicts.verdict import GRAVEST_FIRST, gravest
from ulpcheck.report import markup, outline, tables
from ulpcheck.report.error_maps import ErrorMap, error_maps
from ulpcheck.report.markup import Html, tag
from ulpcheck.report.results import Finding, Results, grouped

# A broken device fails every run. Past these, only the pictures are left out.
_MOST_MAPPED_FINDINGS, _MOST_PLOTTED_KERNELS = 12, 80
_RATIOS = "The worst error/bound by size, and then by value family. Above the line is wrong."


def page(report: Results) -> str:
    """One file that needs no other, and has no script."""
    machine = [
        tag("p", f"{name}: " + ", ".join(f"{key} {value}" for key, value in facts.items()), kind="aside")
        for name, facts in report.environment.items()
        if facts
    ]
    return markup.document(f"ulpcheck: {report.verdict}", of_report(report, *machine))


def of_report(report: Results, *footer: Html) -> Html:
    """The failures come first, and the known faults after the table and its notes."""
    parts = list(outline.parts(report, long=False, verbose=True))
    faults = [each for each in parts if isinstance(each, Finding) and each.known]
    failures = [each for each in parts if isinstance(each, Finding) and not each.known]
    boxes = [_finding(report, each, n < _MOST_MAPPED_FINDINGS) for n, each in enumerate(failures + faults)]
    others = [
        markup.table(each) if isinstance(each, tables.Table) else tag("p", each.strip("\n"))
        for each in parts
        if each and not isinstance(each, Finding)
    ]
    body = [*boxes[: len(failures)], *others, *boxes[len(failures) :]]
    if not report.is_of_a_step:
        body += _kernels(report)
    return markup.fragment(*_heading("ulpcheck", report.verdict), *body, *footer)


def of_judgement(judgement: Judgement) -> Html:
    table = [markup.table(tables.of_scores(judgement))] if judgement.scores else []
    heading, maps = _heading(judgement.case.operator.name, judgement.verdict), _maps(error_maps(judgement))
    return markup.fragment(*heading, tag("pre", str(judgement)), *table, *maps)


def _heading(subject: str, verdict: str) -> Iterator[Html]:
    yield tag("h2", f"{subject}: ", tag("span", verdict, kind=verdict))
    if not _can_plot():
        yield tag("p", "For the plots, install matplotlib: pip install matplotlib", kind="aside")


def _finding(report: Results, finding: Finding, is_mapped: bool) -> Html:
    """The command has a box of its own, which one click selects."""
    # Pages and notebooks are read elsewhere, where this folder's own path means nothing.
    message = finding.message.replace(f"saved: {os.path.join(os.getcwd(), '')}", "saved: ")
    message = message.replace(f"\n  replay: {finding.command}", "")
    body = [tag("pre", message), tag("pre", finding.command, kind="command")]
    body += _maps(finding.maps if is_mapped else [])
    if finding.known:
        return markup.section(finding.fault or finding.known, "known", body)
    run = next(run for run in report.runs if any(each is finding for each in run.findings))
    return markup.section(f"{run.operator}: {run.kernel}, {run.dtype}, {run.device}", "fail", body)


def _maps(maps: Sequence[ErrorMap]) -> Iterator[Html]:
    """A figure for each output."""
    for output, own in grouped(maps if _can_plot() else [], lambda each: each.output).items():
        from ulpcheck.report import plots

        caption = f"Error/bound in {output}, of shape {tuple(own[0].shape)}. A cell shows its worst element."
        yield markup.figure(plots.error_map(own), caption)


def _kernels(report: Results) -> Iterator[Html]:
    """The gravest first. Where there are several, each has a section with its rows."""
    kernels = tables.by_kernel(report)
    verdicts = {name: gravest(run.verdict for run in runs) for name, runs in kernels.items()}
    for number, name in enumerate(sorted(kernels, key=lambda name: GRAVEST_FIRST.index(verdicts[name]))):
        figures = []
        if number < _MOST_PLOTTED_KERNELS and _can_plot():
            from ulpcheck.report import plots

            figures = [markup.figure(png, _RATIOS)] if (png := plots.ratios(kernels[name])) else []
        rows = markup.table(tables.of_rows({name: kernels[name]}))
        yield from [markup.section(name, verdicts[name], [rows, *figures])] if len(kernels) > 1 else figures


def _can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None
