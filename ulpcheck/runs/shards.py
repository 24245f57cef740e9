"""Splitting an audit between machines, and joining their reports."""

import hashlib
import itertools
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
    return [position for position in range(jobs) if (position + position // count) % count + 1 == number]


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
    data = files.read_json(path)
    with casefiles.reading(path):
        return Report.from_json(data)


def merged(reports: Sequence[Report]) -> Report:
    """The report of the whole audit. Raises ValueError unless these are all of its shards, once each."""
    by_number = {report.shard.number: report for report in reports if report.shard}
    audits = {(each.seed, each.shard.count, each.shard.plan) for each in reports if each.shard}
    if not all(each.shard for each in reports):
        raise BadValue("only the reports of `ulpcheck run --shard` can be merged")
    if len(audits) > 1:
        raise BadValue("these shards are of different audits; give each the same arguments and seed")
    if len(by_number) < len(reports):
        raise BadValue("a shard is there twice; leave one out")
    seed, count, _ = audits.pop()
    if (missing := next(n for n in itertools.count(1) if n not in by_number)) <= count:
        raise BadValue(f"shard {missing}/{count} is missing; without it the audit is not whole")

    total, first, runs = sum(len(each.runs) for each in reports), by_number[1], dict[int, Run]()
    for number, report in by_number.items():
        if len(places := positions(total, number, count)) != len(report.runs):
            raise BadValue(f"shard {number}/{count} has the wrong number of runs; write it again")
        differences = [each for each in _facts(report) if each not in _facts(first)]
        notes = [f"ran with {', '.join(differences)}"] if differences else []
        for position, run in zip(places, report.runs, strict=True):
            runs[position] = replace(run, notes=run.notes + notes)
    return Report(seed, [runs[position] for position in range(total)], first.environment)


def _facts(report: Report) -> list[str]:
    return [f"{key} {value}" for group in report.environment.values() for key, value in group.items()]
