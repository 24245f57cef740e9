"""`ulpcheck judge`."""

from pathlib import Path
from typing import Annotated

import typer

from ulpcheck.cli.options import OperatorOption, assignments, conclude, contract_from, opened
from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.runs.importing import operator_named


def judge(
    subject: Annotated[str, typer.Argument(metavar="OP_OR_CASE_FILE")],
    inputs: Annotated[
        Path | None, typer.Argument(help="After OP: an .npz or .pt of tensors and options by name.")
    ] = None,
    outputs: Annotated[Path | None, typer.Argument(help="The outputs, if they are in another file.")] = None,
    options: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="An option that the dump lacks.")
    ] = None,
    contract: Annotated[
        str | None,
        typer.Option(help="strict, standard, eager or loose. By default the case's own, or standard."),
    ] = None,
    device: Annotated[
        str, typer.Option(help="Where a dump was computed, which decides on TF32. It need not be here.")
    ] = "cpu",
    operator: OperatorOption = None,
) -> None:
    """Judge a result from elsewhere: a case file's saved output, or a dump. No kernel runs."""
    from ulpcheck import api
    from ulpcheck.props.kernel import devices
    from ulpcheck.tools import dumps, replay

    chosen = contract_from(contract) if contract else None
    if inputs is None:
        if options or not (subject.endswith(".npz") or Path(subject[:255]).is_file()):
            raise BadValue(
                "give a case file alone, or an operator and a dump: ulpcheck judge softmax dump.npz"
            )
        conclude(replay.rejudged(opened(subject, operator)[0], chosen))
    found = operator_named(subject)
    given, results = dumps.read(found, inputs, outputs)
    given |= assignments(options or [], "--set")
    resolved = devices.resolved(chosen or STANDARD, replay.named_device(device))
    conclude(api.judge(found, given, results, contract=resolved))
