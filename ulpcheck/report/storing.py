"""A report as JSON, and back."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ulpcheck.errors import BadValue
from ulpcheck.props.records import typed
from ulpcheck.props.records.schema import MALFORMED, check_format, is_count
from ulpcheck.props.verdicts.verdict import RANKS, overall
from ulpcheck.report.results import Results, Run

FORMAT_VERSION = 2
# The others describe the machine. "results" repeats the runs of huge cases, in more detail.
_OWN_KEYS = ("format", "verdict", "seed", "shard", "rows", "runs", "results")


def document(
    version: int, verdict: str, seed: int, body: Mapping[str, Any], spell: Callable[[float], Any] = str
) -> dict[str, Any]:
    """What every --json file is: strict JSON, in which `spell` gives a number that is not finite."""

    def strict(data: Any) -> Any:
        if isinstance(data, dict):
            return {key: strict(value) for key, value in data.items()}
        if isinstance(data, list):
            return [strict(each) for each in data]
        return spell(data) if isinstance(data, float) and not math.isfinite(data) else data

    return dict(strict(typed.written({"format": version, "verdict": verdict, "seed": seed, **body})))


def to_json(report: Results, **more: Any) -> dict[str, Any]:
    shard = {"shard": report.shard} if report.shard else {}
    body = {**report.environment, **shard, "rows": report.rows, "runs": report.runs, **more}
    return document(FORMAT_VERSION, report.verdict, report.seed, body)


def from_json(data: Mapping[str, Any]) -> Results:
    """Leaves out keys that a later version added."""
    version = data.get("format") if isinstance(data, Mapping) else None
    if type(version) is int:
        check_format("the report", version, FORMAT_VERSION)
    try:
        environment = {key: dict(value) for key, value in data.items() if key not in _OWN_KEYS}
        report = typed.read(Results, {**data, "environment": environment}, is_lenient=True)
        # Version 1 could write "pass" for a failure in a direction that has no row.
        by_rows = overall("pass" if row.verdict == "stopped" else row.verdict for row in report.rows)
        is_sound = data["verdict"] in (report.verdict, by_rows) and all(map(_is_sound, report.runs))
    except MALFORMED:
        is_sound = False
    if not is_sound or type(version) is not int:
        raise BadValue("this is not a report of ulpcheck's, or it is damaged; write it again with --json")
    return report


def _is_sound(run: Run) -> bool:
    return (
        all(each.rank in ("", *RANKS) for each in run.findings)
        and all(errors.fits_its_shape for each in run.findings for errors in each.maps)
        and all(is_count(size) for axis in run.axes for size in axis.sizes)
        and all(0 < each.case <= len(axis.sizes) for axis in run.axes for each in run.samples)
    )
