"""`ulpcheck repro`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ulpcheck.cli import options


def repro(
    case: options.CaseArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="In place of standard output.")
    ] = None,
    kernel: options.KernelOption = None,
    device: options.OtherDeviceOption = None,
    operator: options.OperatorOption = None,
) -> None:
    """Write a case as a script that needs only torch, for a bug report."""
    import torch

    from ulpcheck.props.verdicts.message import headline
    from ulpcheck.tools import replay
    from ulpcheck.tools.repro import script

    options.check_writable(output)
    torch.manual_seed(0)  # as the script does, so that a module's random constants are the same in both
    recording, function = options.opened(case, operator, kernel)
    options.check_spared(output, case, kernel, operator)
    bound = replay.kernel_for(recording, function)
    recording = replace(recording, conditions=replay.moved(recording.conditions, device))
    remark = f"{recording.case.operator.name}, {bound.name}"
    if not recording.outcome and replay.is_here(recording.conditions.device):
        # A token says neither which call of a sequence fails, nor how.
        judgement = replay.replayed(recording, function, None)
        recording = replace(recording, case=judgement.case, outcome=judgement.outcome)
        remark += f", on torch {torch.__version__}: {headline(judgement)}"
    if bound.reference and not recording.conditions.reference:
        which = "the reference" if recording.case.operator.call else "torch's kernel"
        typer.echo(f"ulpcheck: the script calls {which}; for the one that failed, pass --kernel", err=True)
    if bound.reference and recording.case.operator.call:
        bound, kernel = replace(bound, reference=None), operator
    text = script(recording, bound, kernel, remark)
    if output:
        options.write(output, text)
    else:
        options.say(text.removesuffix("\n"))
