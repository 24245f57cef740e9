"""A report of huge cases: an ordinary one, with a table that has a row for each case."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ulpcheck.props.huge.verdicts import Result
from ulpcheck.props.verdicts.verdict import UNJUDGED
from ulpcheck.report import markup, storing
from ulpcheck.report.model import Report
from ulpcheck.report.tables import Table


@dataclass(repr=False)
class LargeReport(Report):
    """`results` has one entry for each case and direction, those that did not fit included."""

    results: list[Result] = field(default_factory=list)

    @property
    def resolution(self) -> float:
        return max((each.resolution for each in self.results if each.verdict == "pass"), default=math.inf)

    def to_json(self) -> dict[str, Any]:
        return storing.to_json(self, results=self.results)

    def _repr_html_(self) -> str:
        return markup.fragment(markup.tag("pre", str(self)))

    def __str__(self) -> str:
        headings = ("operator", "shape", "dtype", "case", "direction", "error/bound", "resolution", "verdict")
        rows = [_cells(each) for each in self.results if each.verdict not in UNJUDGED]
        table = [Table(headings, rows).text()] if rows else []
        return "\n".join([*table, *self._remarks()])

    def _remarks(self) -> Iterator[str]:
        if any(each.is_tightened for each in self.results):
            yield "* By a bound for sums of limited depth, since the contract's own is too wide here."
        known = [each for each in self.results if each.verdict == "known"]
        for line, count in Counter(line for each in known for line in each.message.splitlines()).items():
            yield f"{line} ({count} row(s))"
        yield from self.warnings
        yield from (f"\n{each.message}" for each in self.failures)
        counts = Counter(each.verdict for each in self.results)
        summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        ending = ", then interrupted" if self.is_cut_short else ""
        yield f"\n{self.verdict}: {summary}{ending}; seed {self.seed}"


def _cells(result: Result) -> list[str]:
    def figure(number: float, style: str) -> str:
        return "" if math.isnan(number) else format(number, style)

    recipe = result.recipe
    is_shared = recipe.upstream == "shared"
    return [
        recipe.operator,
        str(recipe.shape),
        result.dtype,
        ", ".join(filter(None, [result.settings, "gradient is input" if is_shared else ""])),
        result.direction,
        figure(result.ratio, ".3g") + ("*" if result.is_tightened else ""),
        figure(result.resolution, ".1e"),
        f"{result.verdict} ({result.kind})" if result.kind else result.verdict,
    ]
