"""`ulpcheck replay`, `show`, `repro` and `judge`, which take a stored case or a dump."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ulpcheck.cli import options
from ulpcheck.cli.options import option
from ulpcheck.cli.output import EXIT_STATUS, check_writable, say, write
from ulpcheck.errors import BadValue
from ulpcheck.runs.importing import imported, operator_named

if TYPE_CHECKING:
    from ulpcheck.props.records.casefiles import Recording
    from ulpcheck.props.verdicts.judge import Judgement

Case = Annotated[str, typer.Argument(metavar="TOKEN_OR_FILE", help="From a failure's message.")]


def opened(case: str, operator: str | None, kernel: str | None = None) -> tuple["Recording", Any]:
    """The case and the kernel. The kernel is imported first, since its module may define the operator."""
    from ulpcheck.runs import corpus

    function = imported(kernel) if kernel else None
    return corpus.opened(case, operator_named(operator) if operator else None), function


def _concluded(judgement: "Judgement") -> int:
    say(f"{judgement}\n{judgement.verdict}: error/bound {judgement.ratio:.3g}")
    return EXIT_STATUS[judgement.verdict]


def replay(
    case: Case,
    kernel: options.Kernel = None,
    device: options.OtherDevice = None,
    operator: options.Operator = None,
) -> int:
    """Run a failure's case again."""
    from ulpcheck import api

    function = imported(kernel) if kernel else None
    own = operator_named(operator) if operator else None
    if not kernel:
        say("ulpcheck: no --kernel was given, so this runs torch's own kernel, or the reference")
    return _concluded(api.replay(case, function, device=device, operator=own))


def show(
    case: Case,
    facts: Annotated[
        bool, option("--facts", None, "Also list what a known fault's `when` can test.")
    ] = False,
    operator: options.Operator = None,
) -> int:
    """Explain a token or a case file. No kernel runs, and no device is needed."""
    from ulpcheck.tools.show import explained

    say(explained(case, operator_named(operator) if operator else None, facts))
    return 0


def repro(
    case: Case,
    output: Annotated[Path | None, option("--output -o", "FILE", "In place of standard output.")] = None,
    kernel: options.Kernel = None,
    device: options.OtherDevice = None,
    operator: options.Operator = None,
) -> int:
    """Write a case as a script that needs only torch, for a bug report."""
    import torch

    from ulpcheck.tools.repro import script

    torch.manual_seed(0)  # as the script does, so that a module's random constants are the same in both
    recording, function = opened(case, operator, kernel)
    check_writable(output, [case, kernel, operator])
    text = script(recording, function, kernel or operator, device)
    if output:
        write(output, text)
    else:
        say(text.removesuffix("\n"))
    return 0


def judge(
    subject: Annotated[str, typer.Argument(metavar="OP_OR_CASE_FILE")],
    inputs: Annotated[
        Path | None, typer.Argument(help="After OP: an .npz or .pt of tensors and options by name.")
    ] = None,
    outputs: Annotated[Path | None, typer.Argument(help="The outputs, if they are in another file.")] = None,
    more: Annotated[options.Names, option("--set", "NAME=VALUE", "An option that the dump lacks.")] = None,
    contract: Annotated[
        str | None,
        typer.Option(help="strict, standard, eager or loose. By default the case's own, or standard."),
    ] = None,
    device: Annotated[
        str, typer.Option(help="Where a dump was computed, which decides on TF32. It need not be here.")
    ] = "cpu",
    operator: options.Operator = None,
) -> int:
    """Judge a result from elsewhere: a case file's saved output, or a dump. No kernel runs."""
    from ulpcheck import api
    from ulpcheck.props.kernel import devices
    from ulpcheck.tools import dumps, replay

    chosen = options.contract_from(contract or "standard")
    if inputs is None:
        if more or not (subject.endswith(".npz") or Path(subject[:255]).is_file()):
            raise BadValue("give a case file alone, or an operator and a dump, as in softmax dump.npz")
        return _concluded(replay.rejudged(opened(subject, operator)[0], chosen if contract else None))
    found = operator_named(subject)
    given, results = dumps.read(found, inputs, outputs)
    given |= options.assignments(more, "--set")
    resolved = devices.resolved(chosen, devices.named(device))
    return _concluded(api.judge(found, given, results, contract=resolved))
