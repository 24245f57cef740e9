"""`ulpcheck bench`."""

import json
from typing import Annotated

import typer

from ulpcheck.cli import options
from ulpcheck.props.process import machine
from ulpcheck.props.verdicts.verdict import overall
from ulpcheck.report.document import document

FORMAT_VERSION = 1


def bench(
    operators: Annotated[list[str], typer.Argument(metavar="OP...")],
    kernel: options.KernelOption = None,
    dtype: options.DtypeOption = None,
    device: options.DeviceOption = "cpu",
    contract: options.ContractOption = "standard",
    shape: options.ShapeOption = None,
    backward: options.BackwardOption = True,
    layouts: Annotated[str, typer.Option(metavar="NAMES", help="A row for each.")] = "contiguous,permuted",
    fixed: options.FixedOption = None,
    vary: options.VaryOption = None,
    mutates: options.MutatesOption = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed calls of each kernel for each row.")] = 15,
    examples: Annotated[int, typer.Option(min=0, help="Cases to draw for each row's verdict.")] = 5,
    timeout: Annotated[float, typer.Option(help="Seconds after which a row has hung.")] = 3600,
    seed: options.SeedOption = None,
    json_file: options.JsonOption = None,
) -> None:
    """Time a kernel beside torch's, with each row's verdict next to its speed."""
    from rich.console import Console
    from rich.progress import track

    from ulpcheck.report.environment import environment
    from ulpcheck.tools import bench, large

    options.check_writable(json_file)
    keywords = options.keywords(contract, backward, shape, layouts, fixed, vary, mutates)
    dtypes, chosen = options.dtypes(dtype) or large.DTYPES, options.seed_from(seed)
    planned = list(bench.plan(operators, kernel, dtypes, device=device, timeout=timeout, **keywords))
    options.check_spared(json_file, kernel, *operators)
    options.say(f"ulpcheck: bench, seed {chosen}")
    console, rows, is_cut_short = Console(stderr=True), [], False
    try:
        found = bench.run(planned, repeats, examples, chosen, timeout)
        shown = track(
            found, "", len(planned), console=console, transient=True, disable=not console.is_terminal
        )
        with machine.on_ending():
            for some in shown:
                rows += some
    except KeyboardInterrupt:
        is_cut_short = True
    finally:  # whatever ends the run, the rows so far are shown
        if rows:
            options.say(bench.as_text(rows))
    verdict = overall([row.verdict for row in rows] + (["inconclusive"] if is_cut_short else []))
    options.say(f"\n{verdict}: medians of {repeats} calls on {device}")
    if json_file:
        body = {**environment(device), "rows": list(map(vars, rows))}
        options.write(json_file, json.dumps(document(FORMAT_VERSION, verdict, chosen, body, lambda _: None)))
    raise typer.Exit(options.INTERRUPTED if is_cut_short else options.EXIT_STATUS[verdict])
