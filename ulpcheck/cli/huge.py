"""`ulpcheck large` and `bench`, which run each case in a worker."""

import json
from typing import Annotated

import typer

from ulpcheck.cli import options
from ulpcheck.cli.options import option
from ulpcheck.cli.output import EXIT_STATUS, INTERRUPTED, check_writable, say, write
from ulpcheck.props.process import machine
from ulpcheck.props.verdicts.verdict import overall
from ulpcheck.runs.importing import imported

_BENCH_FORMAT = 1


def large(
    operators: Annotated[
        list[str] | None, typer.Argument(metavar="[OP]...", help="By default, all that have huge cases.")
    ] = None,
    kernel: options.Kernel = None,
    *,
    cases: options.OfCases,
    device: options.Device = "cpu",
    shape: Annotated[
        str | None, option("--shape", "N,C", "The first tensor's sizes, in place of the usual ones.")
    ] = None,
    layouts: options.Layouts = "any",
    max_memory: Annotated[
        str | None, option("--max-memory", "SIZE", "Such as 20GiB. By default, what the device has free.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which a call has hung.")] = 3600,
    seed: options.Seed = None,
    json_file: options.Json = None,
) -> int:
    """Judge every element of tensors past 2^31 and 2^32 elements."""
    from ulpcheck.props.operators import with_huge_cases
    from ulpcheck.tools.large import DTYPES, plan, run

    options.check_one_operator(kernel, operators or [])
    names, function = dict.fromkeys(operators or with_huge_cases()), imported(kernel) if kernel else None
    keywords = cases.keywords()
    keywords |= {"dtype": cases.dtypes() or DTYPES, "layouts": options.listed([layouts])}
    keywords |= {"shape": None if shape is None else options.sizes(shape), "seed": options.seed_from(seed)}
    keywords |= {"device": device, "timeout": timeout, "source": kernel}
    planned = [each for name in names for each in plan(name, function, **keywords)]
    check_writable(json_file, [kernel])
    with machine.on_ending():
        say(report := run(planned, max_memory))
    if json_file:
        write(json_file, json.dumps(report.to_json()))
    return INTERRUPTED if report.is_cut_short else EXIT_STATUS[report.verdict]


def bench(
    operators: Annotated[list[str], typer.Argument(metavar="OP...")],
    kernel: options.Kernel = None,
    *,
    cases: options.OfCases,
    device: options.Device = "cpu",
    shape: options.Shape = None,
    layouts: Annotated[str, typer.Option(metavar="NAMES", help="A row for each.")] = "contiguous,permuted",
    repeats: Annotated[int, typer.Option(min=1, help="Timed calls of each kernel for each row.")] = 15,
    examples: Annotated[int, typer.Option(min=0, help="Cases to draw for each row's verdict.")] = 5,
    timeout: Annotated[float, typer.Option(help="Seconds after which a row has hung.")] = 3600,
    seed: options.Seed = None,
    json_file: options.Json = None,
) -> int:
    """Time a kernel beside torch's, with each row's verdict next to its speed."""
    from ulpcheck.report.environment import environment
    from ulpcheck.report.storing import document
    from ulpcheck.tools import bench, large

    options.check_one_operator(kernel, operators)
    keywords = cases.keywords() | {"shape": options.shapes(shape), "device": device, "timeout": timeout}
    dtypes, chosen = cases.dtypes() or large.DTYPES, options.seed_from(seed)
    planned = list(bench.plan(operators, kernel, dtypes, options.listed([layouts]), **keywords))
    check_writable(json_file, [kernel, *operators])
    say(f"ulpcheck: bench, seed {chosen}")
    rows, is_cut_short = [], False
    try:
        with machine.on_ending():
            for some in bench.run(planned, repeats, examples, chosen):
                rows += some
    except KeyboardInterrupt:
        is_cut_short = True
    finally:  # whatever ends the run, the rows so far are shown
        if rows:
            say(bench.as_text(rows))
    verdict = overall([row.verdict for row in rows] + (["inconclusive"] if is_cut_short else []))
    say(f"\n{verdict}: medians of {repeats} calls on {device}")
    if json_file:
        body = {**environment(device), "rows": rows}
        write(json_file, json.dumps(document(_BENCH_FORMAT, verdict, chosen, body, lambda _: None)))
    return INTERRUPTED if is_cut_short else EXIT_STATUS[verdict]
