"""What the public functions return and raise."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from ulpcheck.errors import BadValue
from ulpcheck.props import references
from ulpcheck.props.records import casefiles
from ulpcheck.props.verdicts import judge
from ulpcheck.report import storing, tensors
from ulpcheck.report.environment import environment
from ulpcheck.report.html import of_judgement, of_report
from ulpcheck.report.outline import as_text
from ulpcheck.report.results import Results, Run


class Judgement(judge.Judgement):
    """The verdict on one case, which a notebook shows with its plots."""

    __module__ = "ulpcheck"

    @classmethod
    def of(cls, judgement: judge.Judgement) -> "Judgement":
        return cls(**vars(judgement))

    def compared(self, name: str) -> tensors.Compared:
        """One result, such as "output" or "grad_x", as the tensors `got`, `exact` and `bound`."""
        return tensors.compared(self, name)

    @property
    def arguments(self) -> dict[str, Any]:
        """The case's tensors, with their strides, and its options. "grad_output" is the upstream gradient."""
        return tensors.arguments(self.case, self.outcome.device)

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def _repr_html_(self) -> str | None:
        return of_judgement(self)


class Report(Results):
    @classmethod
    def of(cls, seed: int, runs: list[Run]) -> Self:
        """Of runs that were made on this machine."""
        return cls(seed, runs, environment(runs[0].device) if runs else {})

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


class _NoPass(AssertionError):
    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def _repr_html_(self) -> str | None:
        return self.report._repr_html_()


class Failure(_NoPass):
    """A kernel is wrong. `token` and `path` each replay the shrunk case."""

    __module__ = "ulpcheck"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        first = report.failures[0]
        self.token, self.path = first.token, Path(first.path) if first.path else None

    def compared(self, name: str) -> tensors.Compared:
        """One result of the first failing case, as the tensors `got`, `exact` and `bound`."""
        return self._judgement.compared(name)

    @property
    def arguments(self) -> dict[str, Any]:
        """That case's tensors and options, as a `Judgement` gives them."""
        return self._judgement.arguments

    @property
    def _judgement(self) -> Judgement:
        """From the case file, if the failure came from another process."""
        if (kept := self.report.failures[0].judgement) is not None:
            return Judgement.of(kept)
        if not self.path or self.path.suffix != ".npz":
            raise BadValue("this failure kept no tensors; its message has all that is known of it")
        saved = casefiles.load(self.path, partial(references.recorded, given=None))
        assert saved.outcome is not None
        return Judgement.of(judge.judge(saved.case, saved.outcome, saved.conditions.contract))

    def __str__(self) -> str:
        return "\n".join(finding.message for finding in self.report.failures)


class Inconclusive(_NoPass):
    """The run could not have seen an error, so it is no pass."""

    __module__ = "ulpcheck"

    def __str__(self) -> str:
        return f"inconclusive: a gross error could have been missed\n{self.report}"
