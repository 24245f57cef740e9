"""`ulpcheck run`."""

import functools
import re
from typing import Annotated, Any

import typer

from ulpcheck import settings
from ulpcheck.cli import options
from ulpcheck.errors import BadValue


@options.with_search
def run(
    operators: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OP]...", help="A name, or MODULE:NAME of a reference. By default all, briefly."
        ),
    ] = None,
    kernel: options.KernelOption = None,
    *,
    search: options.SearchOptions,
    device: options.DeviceOption = "cpu",
    seed: options.SeedOption = None,
    timeout: options.TimeoutOption = 60,
    time: Annotated[
        str | None,
        typer.Option("--time", metavar="DURATION", help="Search for this long, such as 90s or 10m."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Processes. By default the cores; 2 on a GPU.")
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option("--shard", metavar="I/N", help="Run part I of N, from 1; see `ulpcheck merge`."),
    ] = None,
    json_file: options.JsonOption = None,
    html_file: options.HtmlOption = None,
    long: options.LongOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Audit torch's own kernels, or yours."""
    options.check_outputs(json_file, html_file)
    (number, count), seconds, chosen_seed = _shard(shard), options.seconds(time), options.seed_from(seed)
    keywords: dict[str, Any] = search.keywords() | {"device": device, "timeout": timeout}

    from ulpcheck.props.process import worker
    from ulpcheck.props.search.budget import Budget
    from ulpcheck.report.environment import environment
    from ulpcheck.report.model import Report
    from ulpcheck.report.results import Shard
    from ulpcheck.runs import audit, pool, shards

    examples = search.examples if time else settings.chosen_examples(search.examples)
    is_brief = not (operators or time) and examples is None
    budget = audit.BRIEF if is_brief else Budget(examples, seconds=seconds)
    planner = functools.partial(audit.plan, operators or [], kernel, options.dtypes(search.dtype), **keywords)
    planned = planner()
    for output in (json_file, html_file):
        options.check_spared(output, kernel, search.example, *operators or [])
    if count > len(planned):
        raise BadValue(f"this audit has {len(planned)} job(s), too few for {count} shards; use fewer")
    positions = shards.positions(len(planned), number, count)
    processes = jobs or pool.default_workers([planned[each] for each in positions], bool(time))

    options.say(f"ulpcheck: seed {chosen_seed}")
    if not (operators or worker.IS_AVAILABLE):
        options.say("ulpcheck: torch's kernels that can crash are left out, since Windows has no workers")
    runs, errors = pool.run_all(planner, positions, budget, chosen_seed, processes)
    part = Shard(number, count, shards.digest(planned, budget.examples, is_brief)) if shard else None
    report = Report(chosen_seed, runs, environment(planned[0].conditions.device), part)
    if report.cases or not errors:
        options.publish(report, json_file, long, html_file, verbose)
    if errors:
        raise errors[0]
    is_cut_short = any(each.interrupted for each in runs) and not report.failures
    raise typer.Exit(options.INTERRUPTED if is_cut_short else options.EXIT_STATUS[report.verdict])


def _shard(text: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "1/1" if text is None else text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BadValue(f"--shard takes I/N with I from 1 to N, such as 1/4; not {text!r}")
    return int(match[1]), int(match[2])
