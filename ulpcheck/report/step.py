"""The lists and tables that show what `watch` found."""

import math
from collections.abc import Iterable, Iterator

from ulpcheck.errors import at_most, listed
from ulpcheck.props.verdicts.message import percent
from ulpcheck.props.watching.places import folded
from ulpcheck.report.results import Errors, Finding, Lossy, Results, grouped
from ulpcheck.report.tables import Table

MOST_LOSSY, MOST_UNJUDGED, MOST_MODULES = 5, 8, 40
LEGEND = (
    "Each cell: the worst relative error of one call, and in brackets the worst error/bound. Over 1 is wrong."
)


def modules(paths: Iterable[str], most: int = 8) -> str:
    """Each path whole, as far as they fit."""
    return listed((each or "the top level" for each in paths), most)


def in_brief(paths: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(paths))
    return modules(map(folded, distinct) if len(distinct) > 2 else distinct, 2)


def lossy_line(place: Lossy) -> str:
    if math.isinf(place.bits):
        cost = "everything"
    else:
        cost = "1 bit" if round(place.bits) == 1 else f"{place.bits:.0f} bits"
    calls = f" ({place.calls} calls)" if place.calls > 1 else ""
    step = f"step {place.step}: " if place.step else ""
    return f"{cost}: {step}{place.modules}, {place.direction}: {place.message}{calls}"


def parts(report: Results, long: bool) -> Iterator[str | Finding | Table]:
    known = {each.known: each.message.replace("\n  ", "; ") for each in report.known}
    wrong = f"{len(report.failures)} wrong, {len(known)} known fault(s) of torch's"
    yield f"{report.verdict}: {wrong}, {len(report.lossy)} lossy"
    yield from _coverage(report)
    notes = [each for run in report.runs for each in (run.doubt, *run.notes) if each]
    yield from (f"Note: {each}." for each in dict.fromkeys(notes))
    yield from report.failures
    if lossy := at_most(map(lossy_line, report.lossy), len(report.lossy) if long else MOST_LOSSY):
        yield "\n  ".join(["\nLossy places, by what they lose:", *lossy])
    if known:
        yield "\n  ".join(["\nKnown faults of torch's:", *known.values()])
    if (table := by_module(report, None if long else MOST_MODULES)).rows:
        yield ""
        yield table
        yield LEGEND


def _coverage(report: Results) -> Iterator[str]:
    errors = [each for run in report.runs for each in run.errors]
    unjudged = [each for run in report.runs for each in run.unjudged]
    judged, missed = sum(each.calls for each in errors), sum(each.calls for each in unjudged)
    if not judged + missed:
        yield "No floating-point call was made inside the block; put the training step in it."
        return
    share = sum(each.judged for each in errors) / max(sum(each.elements for each in errors), 1)
    sample = f", on a sample of {percent(share)} of their elements" if 0 < share < 1 else ""
    total = judged + missed
    yield f"Judged {judged:,} of {total:,} floating-point calls ({percent(judged / total)}){sample}."
    for each in sorted(unjudged, key=lambda each: -each.calls)[:MOST_UNJUDGED]:
        yield f"Not judged, {percent(each.calls / total)}: {each.call} in {each.modules}: {each.reason}"
    if len(unjudged) > MOST_UNJUDGED:
        yield f"The JSON has {len(unjudged) - MOST_UNJUDGED} more that were not judged."


def by_module(report: Results, most: int | None) -> Table:
    """A row for each module, with layers folded. Past `most`, those with the least error are left out."""

    def module(each: Errors) -> str:
        return folded(each.module.rpartition(".")[0] if each.direction == "optimizer" else each.module)

    def cell(rows: list[Errors], direction: str) -> str:
        own = [each for each in rows if each.direction == direction]
        return f"{max(x.error for x in own):.0e} ({max(x.ratio for x in own):.2f})" if own else ""

    errors = [each for run in report.runs for each in run.errors]
    directions, groups = list(dict.fromkeys(each.direction for each in errors)), grouped(errors, module)
    by_error = sorted(groups, key=lambda name: -max(max(x.error, x.ratio > 1) for x in groups[name]))
    rows = [
        [name or "the top level", str(sum(x.calls for x in own)), *(cell(own, x) for x in directions)]
        for name, own in groups.items()
        if name in by_error[:most]
    ]
    return Table(["module", "calls", *directions], rows, ["calls", *directions], caption="Error by module")
