"""Splitting an audit between machines, and joining their reports."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ulpcheck.errors import BadValue
from ulpcheck.props import files
from ulpcheck.props.records import casefiles
from ulpcheck.report.model import Report
from ulpcheck.report.results import Run
from ulpcheck.runs.jobs import Job


def positions(jobs: int, number: int, count: int) -> list[int]:
    """Dealt like cards, each round starting one shard further on, so that none gets one dtype alone."""
    return [position for position in range(jobs) if _owner(position, count) == number]


def digest(planned: Sequence[Job], *settings: object) -> str:
    """The same on machines that were asked for the same audit."""
    described = [
        vars(job.space)
        | {"operator": job.space.operator.name, "kernel": job.kernel.name}
        | {"contract": job.conditions.contract.name, "device": job.conditions.device.partition(":")[0]}
        for job in planned
    ]
    return hashlib.sha256(repr([described, settings]).encode()).hexdigest()[:16]


def read(path: Path) -> Report:
    with casefiles.reading(path):
        try:
            return Report.from_json(json.loads(files.decoded(path.read_bytes())))
        except json.JSONDecodeError:
            raise BadValue("it is not JSON, or is cut short; copy it again") from None


def merged(reports: Sequence[Report]) -> Report:
    """The report of the whole audit. Raises ValueError unless these are all of its shards, once each."""
    first, by_number = reports[0], dict[int, Report]()
    for report in reports:
        if not report.shard or not first.shard:
            raise BadValue("only the reports of `ulpcheck run --shard` can be merged")
        if report.seed != first.seed or replace(report.shard, number=first.shard.number) != first.shard:
            raise BadValue("these shards are of different audits; give each the same arguments and seed")
        if by_number.setdefault(report.shard.number, report) is not report:
            raise BadValue(f"shard {report.shard.number}/{report.shard.count} is there twice; leave one out")
    assert first.shard is not None
    count = first.shard.count
    if (missing := next(n for n in itertools.count(1) if n not in by_number)) <= count:
        raise BadValue(f"shard {missing}/{count} is missing; without it the audit is not whole")

    total, environment = sum(len(report.runs) for report in reports), by_number[1].environment
    runs: dict[int, Run] = {}
    for number, report in by_number.items():
        note = _differences(report, by_number[1])
        if len(places := positions(total, number, count)) != len(report.runs):
            raise BadValue(f"shard {number}/{count} has the wrong number of runs; write it again")
        for position, run in zip(places, report.runs, strict=True):
            runs[position] = replace(run, notes=[*run.notes, f"ran with {note}"]) if note else run
    return Report(first.seed, [runs[position] for position in range(total)], environment)


def _owner(position: int, count: int) -> int:
    return (position + position // count) % count + 1


def _differences(report: Report, first: Report) -> str:
    return ", ".join(
        f"{key} {value}"
        for group, details in report.environment.items()
        for key, value in details.items()
        if first.environment.get(group, {}).get(key) != value
    )
