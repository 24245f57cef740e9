"""The `ulpcheck` command. A subcommand loads torch only once it runs."""

import dataclasses
import functools
import inspect
import io
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ulpcheck import errors
from ulpcheck.cli import huge, searches, stored
from ulpcheck.cli.output import BUG, INTERRUPTED, MISUSE
from ulpcheck.version import __version__

app = typer.Typer(
    help="Test training kernels against exact results, with derived error bounds.\n\n"
    "Exit status: 0 passed or only known faults, 1 a failure, 2 misuse, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _register(command: Callable[..., int]) -> None:
    """`command` gives its exit status. A parameter that is a dataclass stands for its fields' options."""
    groups, options = dict[str, Any](), list[inspect.Parameter]()
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
        options += inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{x.name: arguments.pop(x.name) for x in dataclasses.fields(group)})
        try:
            status = command(**arguments)
        except KeyboardInterrupt:
            status = INTERRUPTED
        except errors.MISUSE as error:
            print(f"ulpcheck: {error}", file=sys.stderr)
            status = MISUSE
        except Exception:  # Python's own status for it is 1, which would blame the kernel
            traceback.print_exc()
            print("ulpcheck: this is a bug in ulpcheck or an operator, not a verdict", file=sys.stderr)
            status = BUG
        raise typer.Exit(status)

    vars(run)["__signature__"] = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in options])
    app.command()(run)


_COMMANDS: list[Any] = [searches.run, searches.merge, searches.compare, searches.flaky]
_COMMANDS += [stored.replay, stored.show, stored.repro, stored.judge, huge.large, huge.bench]
for _command in sorted(_COMMANDS, key=lambda each: each.__name__):
    _register(_command)


@app.callback(invoke_without_command=True)
def _before_any(
    version: Annotated[bool, typer.Option("--version", help="Print it, and exit.")] = False,
) -> None:
    if version:
        print(f"ulpcheck {__version__}")
        raise typer.Exit


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow encoding must not cost the report
        sys.stdout.reconfigure(errors="replace")
    app(prog_name="ulpcheck")
