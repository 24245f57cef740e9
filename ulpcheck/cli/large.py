"""`ulpcheck large`."""

import json
from typing import Annotated

import typer

from ulpcheck.cli import options
from ulpcheck.props.process import machine


def large(
    operators: Annotated[
        list[str] | None, typer.Argument(metavar="[OP]...", help="By default, all that have huge cases.")
    ] = None,
    kernel: options.KernelOption = None,
    dtype: options.DtypeOption = None,
    device: options.DeviceOption = "cpu",
    contract: options.ContractOption = "standard",
    shape: Annotated[
        str | None, typer.Option(metavar="N,C", help="The first tensor's sizes, in place of the usual ones.")
    ] = None,
    backward: options.BackwardOption = True,
    layouts: options.LayoutsOption = "any",
    fixed: options.FixedOption = None,
    vary: options.VaryOption = None,
    mutates: options.MutatesOption = None,
    max_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Such as 20GiB. By default, what the device has free.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which a call has hung.")] = 3600,
    seed: options.SeedOption = None,
    json_file: options.JsonOption = None,
) -> None:
    """Judge every element of tensors past 2^31 and 2^32 elements."""
    from ulpcheck.tools.large import DTYPES, plan_named, run

    options.check_writable(json_file)
    keywords = options.keywords(contract, backward, None, layouts, fixed, vary, mutates)
    keywords |= {"shape": options.sizes(shape), "seed": options.seed_from(seed), "timeout": timeout}
    keywords |= {"dtype": options.dtypes(dtype) or DTYPES, "device": device}
    planned = plan_named(operators or [], kernel, **keywords)
    options.check_spared(json_file, kernel, *operators or [])
    with machine.on_ending():
        report = run(planned, max_memory)
    try:
        if json_file:
            options.write(json_file, json.dumps(report.to_json()))
    finally:
        options.say(report)
    raise typer.Exit(options.INTERRUPTED if report.is_cut_short else options.EXIT_STATUS[report.verdict])
