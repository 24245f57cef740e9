"""What the subcommands share: options, the reading of their values, exit statuses and output."""

import ast
import errno
import functools
import inspect
import json
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from ulpcheck import settings
from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import Contract
from ulpcheck.props import files
from ulpcheck.runs.importing import imported, operator_named, parts

if TYPE_CHECKING:
    from ulpcheck.props.records.casefiles import Recording
    from ulpcheck.props.verdicts.judge import Judgement
    from ulpcheck.report.model import Report

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
MISUSE, BUG, INTERRUPTED = 2, 70, 130


def _option(*names: str, help: str, metavar: str | None = None, panel: str | None = None) -> Any:
    """An option with a metavar needs its name too, since some versions of typer would name it after that."""
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


def _setting(*names: str, help: str, metavar: str | None = None) -> Any:
    return _option(*names, help=help, metavar=metavar, panel="What the kernel supports")


Names = list[str] | None
CaseArgument = Annotated[str, typer.Argument(metavar="TOKEN_OR_FILE", help="From a failure's message.")]
KernelOption = Annotated[
    str | None, _option("--kernel", metavar="MODULE:FUNCTION", help="Your kernel, in place of torch's own.")
]
OperatorOption = Annotated[
    str | None, _option("--operator", metavar="MODULE:NAME", help="The case's reference or formula, if any.")
]
ExampleOption = Annotated[
    str | None,
    _option(
        "--example", metavar="MODULE:NAME", help="A reference's arguments, or a function that makes them."
    ),
]
ValuesOption = Annotated[
    Names,
    _setting(
        "--values", metavar="NAME=LOW,HIGH", help="A range, such as p=0,1 or g=None,0; or starts=example."
    ),
]
NonfiniteOption = Annotated[
    bool | None, _setting("--nonfinite/--finite", help="Whether NaN and infinities are drawn.")
]
DtypeOption = Annotated[
    Names,
    _setting(
        "--dtype",
        metavar="DTYPE",
        help="Such as bfloat16 or float8_e4m3fn; or input=bfloat16,weight=float32. May be repeated.",
    ),
]
DeviceOption = Annotated[str, typer.Option(help="A torch device.")]
OtherDeviceOption = Annotated[str | None, _option(help="A torch device, in place of the case's own.")]
ContractOption = Annotated[
    str,
    typer.Option(help="strict, standard, eager or loose, with any changes: standard,accumulator=float16."),
]
BackwardOption = Annotated[bool, _setting(help="Judge gradients too, as by default.")]
ShapeOption = Annotated[
    Names,
    _setting(
        "--shape", metavar="SIZES", help="The first tensor's, such as _,4096 or 1..8,64; weight=64; example."
    ),
]
LayoutsOption = Annotated[
    str, _setting("--layouts", metavar="NAMES", help="any, as by default; or contiguous,offset.")
]
FixedOption = Annotated[
    Names, _setting("--fixed", metavar="NAME=VALUE", help="An argument that does not vary.")
]
VaryOption = Annotated[
    Names, _setting("--vary", metavar="NAME", help="An argument that the signature cannot name.")
]
MutatesOption = Annotated[
    Names,
    _setting(
        "--mutates", metavar="NAME", help="What the kernel may overwrite: an input, output or workspace."
    ),
]
IsolateOption = Annotated[
    bool, _option("--isolate", help="Call the kernel in a worker that may crash or hang.")
]
TimeoutOption = Annotated[float, typer.Option(help="Seconds after which an isolated call has hung.")]
ExamplesOption = Annotated[int | None, typer.Option(min=0, help="Cases to draw after the boundary cases.")]
SeedOption = Annotated[
    str | None,
    _option("--seed", metavar="N|random", help="Decides the drawn cases. By default ULPCHECK_SEED, or 0."),
]
JsonOption = Annotated[Path | None, _option("--json", metavar="FILE", help="Write the report here.")]
HtmlOption = Annotated[
    Path | None, _option("--html", metavar="FILE", help="Write the report here, as one page with plots.")
]
VerboseOption = Annotated[
    bool, _option("--verbose", "-v", help="Also a case of each known fault, and every note.")
]
LongOption = Annotated[bool, _option("--long", help="A row for each dtype and direction, however many.")]


def keywords(
    contract: str, backward: bool, shape: Names, layouts: str, fixed: Names, vary: Names, mutates: Names
) -> dict[str, Any]:
    """Those options, as `verify` takes them."""
    return {
        "contract": contract_from(contract),
        "backward": None if backward else False,
        "shape": _shapes(shape or []),
        "layouts": _listed([layouts]),
        "fixed": assignments(fixed or [], "--fixed"),
        "vary": _listed(vary or []),
        "mutates": _listed(mutates or []),
    }


@dataclass(frozen=True)
class SearchOptions:
    """The options of every command that searches. One parameter of this type stands for them all."""

    dtype: DtypeOption = None
    contract: ContractOption = "standard"
    backward: BackwardOption = True
    shape: ShapeOption = None
    layouts: LayoutsOption = "any"
    fixed: FixedOption = None
    vary: VaryOption = None
    mutates: MutatesOption = None
    examples: ExamplesOption = None
    isolate: IsolateOption = False
    example: ExampleOption = None
    values: ValuesOption = None
    nonfinite: NonfiniteOption = None

    def keywords(self) -> dict[str, Any]:
        """`verify`'s, but for dtype and examples. The example is still a name, which each process imports."""
        found = keywords(
            self.contract, self.backward, self.shape, self.layouts, self.fixed, self.vary, self.mutates
        )
        found |= {"isolate": self.isolate, "example": self.example, "nonfinite": self.nonfinite}
        return found | {"values": assignments(self.values or [], "--values")}


def with_search(command: Callable[..., None]) -> Callable[..., None]:
    """typer has no groups of options, so it is shown the fields of `search` in that parameter's place."""
    shared = inspect.signature(SearchOptions).parameters

    @functools.wraps(command)
    def spread(**arguments: Any) -> None:
        command(search=SearchOptions(**{name: arguments.pop(name) for name in shared}), **arguments)

    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for own in inspect.signature(command).parameters.values()
        for each in (shared.values() if own.name == "search" else [own])
    ]
    vars(spread)["__signature__"] = inspect.Signature(parameters)
    return spread


def contract_from(text: str) -> Contract:
    name, *changes = _listed([text]) or [text]
    return Contract.named(name).replace(**assignments(changes, "--contract"))


def dtypes(texts: Names) -> list[Any]:
    found: list[Any] = []
    for text in texts or []:
        found += [assignments(_listed([text]), "--dtype")] if "=" in text else _listed([text]) or [text]
    return found


def seed_from(text: str | None) -> int:
    return settings.chosen_seed() if text is None else settings.read_seed(text, "--seed")


def assignments(texts: Sequence[str], option: str) -> dict[str, Any]:
    """Each value as Python would read it, or else as text."""
    if wrong := [text for text in texts if "=" not in text]:
        raise BadValue(f"{option} takes name=value, not {wrong[0]!r}")
    return {name.strip(): _literal(value.strip()) for name, _, value in (t.partition("=") for t in texts)}


def sizes(text: str | None) -> tuple[int | range | None, ...] | None:
    """A shape written as 8,4096, in which _ leaves a size free and 1..8 gives its least and its most."""
    if text is None:
        return None
    try:
        return tuple(map(_size, text.strip("()[], ").split(",")))
    except ValueError:
        raise BadValue(f"--shape takes sizes such as 8,4096 or _,4096 or 1..8,64; not {text!r}") from None


def span(text: str) -> range:
    """Such as 1..8, both ends included."""
    first, last = map(int, text.split(".."))
    return range(first, last + 1)


def seconds(text: str | None) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(s|m|min|h|)", (text or "").strip())
    if text is not None and not (match and float(match[1])):
        raise BadValue(f"--time takes a duration such as 90, 90s, 10m or 2h; not {text!r}")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1) if match else math.inf


def check_writable(path: Path | None) -> None:
    """Before a long run, not after it."""
    if path is None:
        return
    folder = next((each for each in path.absolute().parents if os.path.exists(each)), path)
    if os.path.isdir(path) or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise BadValue(f"cannot write {path}; name a file in a folder that you may write to")


def check_outputs(json_file: Path | None, html_file: Path | None) -> None:
    check_writable(json_file)
    check_writable(html_file)
    if json_file and html_file and os.path.realpath(json_file) == os.path.realpath(html_file):
        raise BadValue(f"--json and --html both name {html_file}; give each a file of its own")


def publish(
    report: "Report",
    json_file: Path | None,
    long: bool = False,
    html_file: Path | None = None,
    verbose: bool = False,
) -> None:
    """Whichever of the terminal and the files fails, the others have the report."""
    from rich.console import Console

    from ulpcheck.report import html
    from ulpcheck.report.text import as_text, show

    with ExitStack() as afterwards:
        if html_file:  # last, since its plots take seconds
            afterwards.callback(lambda: write(html_file, html.page(report)))
        if (console := Console()).is_terminal:
            afterwards.callback(show, report, console, long, verbose)
        else:
            afterwards.callback(lambda: say(as_text(report, long, verbose)))
        if json_file:
            write(json_file, json.dumps(report.to_json()))


def opened(case: str, operator: str | None, kernel: str | None = None) -> tuple["Recording", Any]:
    """The case and the kernel. The kernel is imported first, since its module may define the operator."""
    from ulpcheck.runs import corpus

    function = imported(kernel) if kernel else None
    return corpus.opened(case, operator_named(operator) if operator else None), function


def conclude(judgement: "Judgement") -> NoReturn:
    say(f"{judgement}\n{judgement.verdict}: error/bound {judgement.ratio:.3g}")
    raise typer.Exit(EXIT_STATUS[judgement.verdict])


def say(text: object) -> None:
    """A reader that has left, as `head` does, changes no verdict."""
    try:
        print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.ENOSPC:
            print("ulpcheck: the output is cut short, since the disk is full", file=sys.stderr)


def check_spared(output: Path | None, *inputs: str | None) -> None:
    """`inputs` are files, or module:name of what has been imported. The settings are always one."""
    for name in filter(None, [*inputs, settings.current().source] if output and output.exists() else ()):
        module = sys.modules.get(parts(name)[1]) if ":" in name and not os.path.exists(name) else None
        path = getattr(module, "__file__", None) or name
        if output and os.path.exists(path) and output.samefile(path):
            raise BadValue(f"{output} is an input of this command, and would be lost; name another file")


def write(path: Path, text: str) -> None:
    try:
        files.write_text(path, text)
    except OSError as error:
        raise BadValue(f"cannot write {path}: {error.strerror}") from None


def _listed(texts: Sequence[str]) -> list[str]:
    return [each.strip() for text in texts for each in text.split(",") if each.strip()]


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _size(text: str) -> int | range | None:
    return None if text.strip() in ("_", "None") else span(text) if ".." in text else int(text)


def _sizes_or_example(text: str) -> Any:
    return "example" if text.strip() == "example" else sizes(text)


def _shapes(texts: Sequence[str]) -> Any:
    if len(texts) == 1 and "=" not in texts[0]:
        return _sizes_or_example(texts[0])
    if not all("=" in text for text in texts):
        raise BadValue("with several shapes, name each tensor, as in --shape input=_,64 --shape weight=64")
    return {
        name.strip(): _sizes_or_example(value) for name, _, value in (text.partition("=") for text in texts)
    }
