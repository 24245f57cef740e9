"""What the public functions return and raise."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ulpcheck.props.verdicts import judge
from ulpcheck.report import storing
from ulpcheck.report.html import of_judgement, of_report
from ulpcheck.report.results import Results
from ulpcheck.report.text import as_text


class Judgement(judge.Judgement):
    """The verdict on one case, which a notebook shows with its plots."""

    __module__ = "ulpcheck"

    @classmethod
    def of(cls, judgement: judge.Judgement) -> "Judgement":
        return cls(**vars(judgement))

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def _repr_html_(self) -> str | None:
        return of_judgement(self)


class Report(Results):
    def to_json(self) -> dict[str, Any]:
        """Strict JSON, in which a number that is not finite is a string."""
        return storing.to_json(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Report":
        """The inverse of `to_json`, but for the findings' judgements. Raises ValueError for anything else."""
        return Report(**vars(storing.from_json(data)))

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __str__(self) -> str:
        return as_text(self)

    def __repr__(self) -> str:
        return f"<Report: {self.verdict}, {self.cases} cases, error/bound {self.ratio:.3g}, seed {self.seed}>"

    def _repr_html_(self) -> str | None:
        return of_report(self)


class Failure(AssertionError):
    """A kernel is wrong. `token` and `path` each replay the shrunk case."""

    __module__ = "ulpcheck"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        first = report.failures[0]
        self.report, self.token, self.path = report, first.token, Path(first.path) if first.path else None

    def __str__(self) -> str:
        return "\n".join(finding.message for finding in self.report.failures)

    def _repr_html_(self) -> str | None:
        return self.report._repr_html_()


class Inconclusive(AssertionError):
    """The run could not have seen an error, so it is no pass."""

    __module__ = "ulpcheck"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"inconclusive: no error could have been seen\n{self.report}"

    def _repr_html_(self) -> str | None:
        return self.report._repr_html_()
