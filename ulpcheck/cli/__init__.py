"""The `ulpcheck` command. Each subcommand has a module of its name, and loads torch only once it runs."""

import functools
import importlib
import io
import pkgutil
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ulpcheck import errors
from ulpcheck.cli.options import BUG, INTERRUPTED, MISUSE
from ulpcheck.version import __version__


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Python's own status for an uncaught exception is 1, which would blame the kernel."""

    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            command(**arguments)
        except (typer.Exit, typer.BadParameter, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None
        except errors.MISUSE as error:
            print(f"ulpcheck: {error}", file=sys.stderr)
            raise typer.Exit(MISUSE) from None
        except Exception:
            traceback.print_exc()
            print("ulpcheck: this is a bug in ulpcheck or an operator, not a verdict", file=sys.stderr)
            raise typer.Exit(BUG) from None

    return guarded


app = typer.Typer(
    help="Test training kernels against exact results, with derived error bounds.\n\n"
    "Exit status: 0 passed or only known faults, 1 a failure, 2 misuse, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for name in [each.name for each in pkgutil.iter_modules(__path__) if each.name != "options"]:
    app.command()(_guarded(getattr(importlib.import_module(f"ulpcheck.cli.{name}"), name)))


def _say_version(is_asked: bool) -> None:
    if is_asked:
        print(f"ulpcheck {__version__}")
        raise typer.Exit


@app.callback()
def _before_any(
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, help="Print it, and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow encoding must not cost the report
        sys.stdout.reconfigure(errors="replace")
    app(prog_name="ulpcheck")
