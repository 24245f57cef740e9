"""What a run of huge cases found."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ulpcheck.props.huge.verdicts import Result
from ulpcheck.props.verdicts.verdict import ACCEPTED, UNJUDGED, overall
from ulpcheck.report.document import document
from ulpcheck.report.model import Report
from ulpcheck.report.results import Finding
from ulpcheck.report.storing import FORMAT_VERSION
from ulpcheck.report.text import text_table

_TIGHTENED_NOTE = "* By a bound for sums of limited depth, since the contract's own is too wide here."


@dataclass(repr=False)
class LargeReport(Report):
    """`results` has one entry for each case and direction, those that did not fit included."""

    results: list[Result] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    is_cut_short: bool = False  # by Ctrl-C
    needs_all: bool = False  # as in a replay, where a pass of forward alone is no pass of the case

    @property
    def verdict(self) -> str:
        """A pass needs a case that saw something for each operator that ran, and at least one that ran."""
        seeing = {each.recipe.operator for each in self._judged if each.verdict != "inconclusive"}
        decisive = [e for e in self._judged if e.verdict != "inconclusive" or e.recipe.operator not in seeing]
        verdicts = [each.verdict for each in (self.results if self.needs_all else decisive)]
        return overall(verdicts + (["inconclusive"] if self.is_cut_short else []))

    @property
    def _judged(self) -> list[Result]:
        return [each for each in self.results if each.verdict not in UNJUDGED]

    @property
    def cases(self) -> int:
        return sum(each.direction == "forward" for each in self._judged)

    @property
    def skipped(self) -> int:
        return sum(each.verdict in UNJUDGED and each.direction == "forward" for each in self.results)

    @property
    def ratio(self) -> float:
        """The worst error / bound, known faults aside."""
        ratios = [each.ratio for each in self.results if each.verdict in ("pass", "fail")]
        return max((math.inf if math.isnan(each) else each for each in ratios), default=0.0)

    @property
    def resolution(self) -> float:
        return max((each.resolution for each in self.results if each.verdict == "pass"), default=math.inf)

    @property
    def failures(self) -> list[Finding]:
        return self.findings

    def to_json(self) -> dict[str, Any]:
        body = {**self.environment, "results": list(map(dataclasses.asdict, self.results))}
        return document(FORMAT_VERSION, self.verdict, self.seed, body)

    def __str__(self) -> str:
        headings = ("operator", "shape", "dtype", "case", "direction", "error/bound", "resolution")
        rows = list(map(_cells, self._judged))
        table = [text_table((*headings, "check/kernel", "verdict"), rows)] if rows else []
        return "\n".join([*table, *self._remarks()])

    @property
    def warnings(self) -> list[str]:
        unjudged = [each for each in self.results if each.verdict not in ("fail", *ACCEPTED)]
        return [f"{each.label}: {each.verdict}: {each.message}".replace("\n", "\n  ") for each in unjudged]

    def _remarks(self) -> Iterator[str]:
        if any(each.is_tightened for each in self.results):
            yield _TIGHTENED_NOTE
        known = [each for each in self.results if each.verdict == "known"]
        for line, count in Counter(line for each in known for line in each.message.splitlines()).items():
            yield f"{line} ({count} row(s))"
        yield from self.warnings
        yield from (f"\n{each.message}" for each in self.findings)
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
        figure(result.check_time / max(result.kernel_time, 1e-9), ".2f"),
        f"{result.verdict} ({result.kind})" if result.kind else result.verdict,
    ]
