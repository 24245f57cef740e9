"""A report as JSON, and back."""

from collections.abc import Iterable, Mapping, Sequence
from types import GenericAlias
from typing import Any, TypeVar

from ulpcheck.errors import BadValue
from ulpcheck.props.records.schema import MALFORMED, check_format, is_count
from ulpcheck.props.search.coverage import BandResolution
from ulpcheck.props.search.search import Sample
from ulpcheck.props.verdicts.verdict import RANKS, overall
from ulpcheck.report.axes import Axis
from ulpcheck.report.document import document
from ulpcheck.report.error_maps import ErrorMap
from ulpcheck.report.results import Errors, Finding, Lossy, Results, Run, Shard, Unjudged

T = TypeVar("T")

FORMAT_VERSION = 2
# The others describe the machine. "results" repeats the runs of huge cases, in more detail.
_OWN_KEYS = ("format", "verdict", "seed", "shard", "rows", "runs", "results")


def to_json(results: Results) -> dict[str, Any]:
    runs = list(map(_stored_run, results.runs))
    shard = {"shard": vars(results.shard)} if results.shard else {}
    body = {**results.environment, **shard, "rows": list(map(vars, results.rows)), "runs": runs}
    return document(FORMAT_VERSION, results.verdict, results.seed, body)


def from_json(data: Mapping[str, Any]) -> Results:
    version = data.get("format") if isinstance(data, Mapping) else None
    if type(version) is int:
        check_format("the report", version, FORMAT_VERSION)
    try:
        environment = {key: dict(value) for key, value in data.items() if key not in _OWN_KEYS}
        shard = _typed(Shard, data["shard"]) if "shard" in data else None
        report = Results(int(data["seed"]), list(map(_read_run, data["runs"])), environment, shard)
        # Version 1 could write "pass" for a failure in a direction that has no row.
        by_rows = overall("pass" if row.verdict == "stopped" else row.verdict for row in report.rows)
        is_sound = type(version) is int and data["verdict"] in (report.verdict, by_rows)
    except MALFORMED:
        is_sound = False
    if not is_sound:
        raise BadValue("this is not a report of ulpcheck's, or it is damaged; write it again with --json")
    return report


def _stored_run(run: Run) -> dict[str, Any]:
    kept = {key: value for key, value in vars(run).items() if key != "bands"}
    return kept | {"sights": run.bands, "findings": list(map(_stored, run.findings))}


def _stored(finding: Finding) -> dict[str, Any]:
    kept = {key: value for key, value in vars(finding).items() if key != "judgement"}
    return kept | {"maps": list(map(vars, finding.maps))}


def _read_finding(data: Mapping[str, Any]) -> Finding:
    if data.get("rank", "") not in ("", *RANKS):
        raise ValueError
    return _typed(Finding, {**data, "maps": list(map(ErrorMap.from_json, data.get("maps", [])))})


def _read_run(data: Mapping[str, Any]) -> Run:
    later: dict[str, Any] = {"lossy": Lossy, "unjudged": Unjudged, "errors": Errors, "axes": Axis}
    tables = {name: _tuples(kind, data.get(name, [])) for name, kind in later.items()}
    tables["bands"] = _tuples(BandResolution, data.get("sights", []))
    tables["samples"] = _tuples(Sample, data["samples"])
    for _, sizes in tables["axes"]:
        if not all(map(is_count, sizes)) or not all(
            0 < each.case <= len(sizes) for each in tables["samples"]
        ):
            raise ValueError
    return _typed(Run, {**data, **tables, "findings": list(map(_read_finding, data["findings"]))})


def _tuples(kind: type[T], rows: Iterable[Sequence[Any]]) -> list[T]:
    """An earlier version's rows may lack the last fields."""
    kinds = list(kind.__annotations__.values())
    return [kind(*(made(x) for made, x in zip(kinds[: len(row)], row, strict=True))) for row in rows]


def _typed(kind: type[T], data: Mapping[str, Any]) -> T:
    """Leaves out keys that a later version added."""
    known = {name: each for name, each in kind.__annotations__.items() if name in data}
    if not all(_is_a(data[name], wanted) for name, wanted in known.items()):
        raise TypeError
    return kind(**{name: data[name] for name in known})


def _is_a(value: Any, wanted: Any) -> bool:
    if not isinstance(wanted, GenericAlias):
        return isinstance(value, wanted)
    items = value.values() if isinstance(value, dict) else value
    return type(value) is wanted.__origin__ and all(isinstance(each, wanted.__args__[-1]) for each in items)
