"""`ulpcheck run`, `merge`, `compare` and `flaky`."""

import functools
import json
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ulpcheck import settings
from ulpcheck.cli import options, stored
from ulpcheck.cli.options import option
from ulpcheck.cli.output import EXIT_STATUS, INTERRUPTED, check_writable, say, write
from ulpcheck.errors import BadValue
from ulpcheck.runs.importing import example_named, imported, operator_named

if TYPE_CHECKING:
    from ulpcheck.report.model import Report

_KERNEL = "MODULE:FUNCTION, or torch, or the name of one of torch's kernels in the audit."
_REPEATS, _REPEATS_AFTER_SEEDS = 1000, 20


@dataclass(frozen=True)
class Outputs:
    """Where a report goes, and how much of it."""

    json_file: options.Json = None
    html_file: Annotated[
        Path | None, option("--html", "FILE", "Write the report here, as one page with plots.")
    ] = None
    long: Annotated[bool, option("--long", None, "A row for each dtype and direction, however many.")] = False
    verbose: Annotated[
        bool, option("--verbose -v", None, "Also a case of each known fault, and every note.")
    ] = False

    def check(self, inputs: Sequence[str | None]) -> None:
        paths = [each for each in (self.json_file, self.html_file) if each]
        for path in paths:
            check_writable(path, inputs)
        if len(set(map(os.path.realpath, paths))) < len(paths):
            raise BadValue(f"--json and --html both name {self.html_file}; give each a file of its own")

    def publish(self, report: "Report") -> None:
        """Whichever of the terminal and the files fails, the others have the report."""
        from ulpcheck.report import html, outline

        with ExitStack() as afterwards:
            if page := self.html_file:  # last, since its plots take seconds
                afterwards.callback(lambda: write(page, html.page(report)))
            text = functools.partial(outline.as_text, report, self.long, self.verbose, for_stdout=True)
            afterwards.callback(lambda: say(text()))
            if self.json_file:
                write(self.json_file, json.dumps(report.to_json()))


def run(
    operators: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OP]...", help="A name, or MODULE:NAME of a reference. By default all, briefly."
        ),
    ] = None,
    kernel: options.Kernel = None,
    *,
    search: options.OfSearch,
    device: options.Device = "cpu",
    seed: options.Seed = None,
    timeout: options.Timeout = 60,
    time: Annotated[
        str | None, option("--time", "DURATION", "Search for this long, such as 90s or 10m.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Processes. By default the cores; 2 on a GPU.")
    ] = None,
    shard: Annotated[
        str | None, option("--shard", "I/N", "Run part I of N, from 1; see `ulpcheck merge`.")
    ] = None,
    outputs: Outputs,
) -> int:
    """Audit torch's own kernels, or yours."""
    from ulpcheck.props.process import worker
    from ulpcheck.props.search.budget import Budget
    from ulpcheck.report.model import Report
    from ulpcheck.report.results import Shard
    from ulpcheck.runs import audit, pool, shards

    options.check_one_operator(kernel, names := operators or [])
    (number, count), seconds, chosen_seed = _shard(shard), options.seconds(time), options.seed_from(seed)
    examples = search.examples if time else settings.chosen_examples(search.examples)
    is_brief = not (names or time) and examples is None
    budget = audit.BRIEF if is_brief else Budget(examples, seconds=seconds)
    keywords: dict[str, Any] = search.keywords() | {"device": device, "timeout": timeout}
    planner = functools.partial(audit.plan, names, kernel, search.dtypes(), **keywords)
    planned = planner()
    outputs.check([kernel, search.example, *names])
    if count > len(planned):
        raise BadValue(f"this audit has {len(planned)} job(s), too few for {count} shards; use fewer")
    positions = shards.positions(len(planned), number, count)
    processes = jobs or pool.default_workers([planned[each] for each in positions], bool(time))

    say(f"ulpcheck: seed {chosen_seed}")
    if not (names or worker.IS_AVAILABLE):
        say("ulpcheck: torch's kernels that can crash are left out, since Windows has no workers")
    running = pool.Pool(planner, planned, budget, chosen_seed)
    report = Report.of(chosen_seed, running.run(positions, processes))
    if shard:
        report.shard = Shard(number, count, shards.digest(planned, budget.examples, is_brief))
    if report.cases or not running.errors:
        outputs.publish(report)
    if running.errors:
        raise running.errors[0]
    return INTERRUPTED if report.is_cut_short and not report.failures else EXIT_STATUS[report.verdict]


def _shard(text: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "1/1" if text is None else text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BadValue(f"--shard takes I/N with I from 1 to N, such as 1/4; not {text!r}")
    return int(match[1]), int(match[2])


def merge(
    reports: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Each shard's --json file.")],
    outputs: Outputs,
) -> int:
    """Join the reports of an audit's shards or of a watched step's ranks, or show one report again."""
    from ulpcheck.runs import shards

    found = list(map(shards.read, reports))
    outputs.check(list(map(str, reports)))
    report = found[0] if len(found) == 1 and not found[0].shard else shards.merged(found)
    outputs.publish(report)
    return EXIT_STATUS[report.verdict]


def compare(
    operator: Annotated[str, typer.Argument(metavar="OP")],
    first: Annotated[str, typer.Argument(help=_KERNEL)] = "torch",
    second: Annotated[str, typer.Argument(help="Likewise.")] = "torch",
    device: Annotated[str, typer.Option(help="One torch device, or one for each: cpu,cuda.")] = "cpu",
    *,
    search: options.OfSearch,
    seed: options.Seed = None,
    timeout: options.Timeout = 60,
) -> int:
    """Run two kernels or devices on the same cases, and say which is wrong, or that they merely differ."""
    from ulpcheck.props.kernel import devices
    from ulpcheck.tools import compare

    places = [each.strip() for each in device.split(",")]
    if first == second and len(set(places)) == 1:
        raise BadValue("both sides are the same; name two kernels, or two devices as in --device cpu,cuda")
    kernels: dict[str, Any] = {name: imported(name) for name in (first, second) if ":" in name}
    found = operator_named(operator)
    torchs = {"torch": None} | {each.name: each for each in getattr(found, "references", ())}
    kernels |= torchs
    if unknown := [name for name in (first, second) if name not in kernels]:
        raise BadValue(f"unknown kernel {unknown[0]!r}; use module:function, or {', '.join(torchs)}")
    keywords = search.keywords()
    keywords |= {"example": example_named(search.example), "examples": search.examples}
    keywords |= {"dtype": search.dtypes() or None, "timeout": timeout, "seed": options.seed_from(seed)}
    keywords |= {"isolate": search.isolate or any(map(devices.is_fragile, places))}
    keywords |= {"device": places if len(places) > 1 else device}
    say(f"ulpcheck: seed {keywords['seed']}")
    say(comparison := compare.compare(found, kernels[first], kernels[second], **keywords))
    return EXIT_STATUS[comparison.verdict]


def flaky(
    subject: Annotated[str, typer.Argument(metavar="TOKEN_OR_FILE_OR_OP", help="An operator needs --seeds.")],
    kernel: options.Kernel = None,
    repeats: Annotated[
        int | None, typer.Option(min=2, help="Identical calls: by default 1000, or 20 after --seeds.")
    ] = None,
    seeds: Annotated[
        str | None, option("--seeds", "FIRST..LAST", "Search once with each of these seeds.")
    ] = None,
    device: options.OtherDevice = None,
    operator: options.Operator = None,
    *,
    search: options.OfSearch,
) -> int:
    """Measure how often a case fails, or a range of seeds, and whether identical calls agree."""
    from ulpcheck.props import operators
    from ulpcheck.props.search.budget import Budget
    from ulpcheck.runs import audit
    from ulpcheck.tools import flaky

    if seeds is not None:
        span, budget = _seeds(seeds), Budget(settings.chosen_examples(search.examples))
        dtypes: list[Any] = search.dtypes() or [None]
        planned = audit.plan([subject], kernel, dtypes, device=device or "cpu", **search.keywords())
        return EXIT_STATUS[flaky.of_seeds(planned, budget, span, repeats or _REPEATS_AFTER_SEEDS, say)]
    if subject in operators.built_in():
        raise BadValue(f"for an operator, name the seeds, as in: ulpcheck flaky {subject} --seeds 0..19")
    if replace(search, examples=search.examples or None) != options.OfSearch():
        raise BadValue("a case has its own settings; give it only --kernel, --device and --repeats")
    recording, function = stored.opened(subject, operator, kernel)
    return EXIT_STATUS[flaky.of_case(recording, function, device, repeats or _REPEATS, say)]


def _seeds(text: str) -> range:
    with suppress(ValueError):
        if (span := options.span(text)) and span.start >= 0 and span.stop < 2**63:
            return span
    raise BadValue(f"--seeds takes the first and the last, such as 0..19; not {text!r}")
