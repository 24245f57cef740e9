"""`ulpcheck merge`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ulpcheck.cli import options
from ulpcheck.errors import BadValue
from ulpcheck.props import files

if TYPE_CHECKING:
    from ulpcheck.report.model import Report


def merge(
    reports: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Each shard's --json file.")],
    json_file: options.JsonOption = None,
    html_file: options.HtmlOption = None,
    long: options.LongOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Join the reports of an audit's shards or of a watched step's ranks, or show one report again."""
    from ulpcheck.runs import shards

    options.check_outputs(json_file, html_file)
    found = list(map(_read, reports))
    for output in (json_file, html_file):
        options.check_spared(output, *map(str, reports))
    report = found[0] if len(found) == 1 and not found[0].shard else shards.merged(found)
    options.publish(report, json_file, long, html_file, verbose)
    raise typer.Exit(options.EXIT_STATUS[report.verdict])


def _read(path: Path) -> "Report":
    from ulpcheck.report.model import Report

    text = files.read_text(path)
    try:
        return Report.from_json(json.loads(text))
    except (json.JSONDecodeError, RecursionError):
        raise BadValue(f"cannot read {path}: it is not JSON, or is cut short; copy it again") from None
    except ValueError as error:
        raise BadValue(f"cannot read {path}: {error}") from None
