"""The options that several subcommands have, and the reading of their values."""

import ast
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ulpcheck import settings
from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import Contract


def option(name: str, metavar: str | None, help: str, panel: str | None = None) -> Any:
    """An option with a metavar needs its name too, since some versions of typer would name it after that."""
    return typer.Option(*name.split(), help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


def _limit(name: str, metavar: str | None, help: str) -> Any:
    return option(name, metavar, help, "What the kernel supports")


Names = list[str] | None
Kernel = Annotated[str | None, option("--kernel", "MODULE:FUNCTION", "Your kernel, in place of torch's own.")]
Operator = Annotated[
    str | None, option("--operator", "MODULE:NAME", "The case's reference or formula, if any.")
]
Device = Annotated[str, typer.Option(help="A torch device.")]
OtherDevice = Annotated[str | None, option("--device", None, "A torch device, in place of the case's own.")]
Shape = Annotated[
    Names, _limit("--shape", "SIZES", "The first tensor's, such as _,4096 or 1..8,64; weight=64; example.")
]
Layouts = Annotated[str, _limit("--layouts", "NAMES", "any, as by default; or contiguous,offset.")]
Timeout = Annotated[float, typer.Option(help="Seconds after which an isolated call has hung.")]
Seed = Annotated[
    str | None, option("--seed", "N|random", "Decides the drawn cases. By default ULPCHECK_SEED, or 0.")
]
Json = Annotated[Path | None, option("--json", "FILE", "Write the report here.")]


@dataclass(frozen=True)
class OfCases:
    """The options of every command that makes cases."""

    dtype: Annotated[
        Names,
        _limit(
            "--dtype",
            "DTYPE",
            "Such as bfloat16 or float8_e4m3fn; or input=bfloat16,weight=float32. May be repeated.",
        ),
    ] = None
    contract: Annotated[
        str,
        typer.Option(
            help="strict, standard, eager or loose, with any changes: standard,accumulator=float16."
        ),
    ] = "standard"
    backward: Annotated[bool, _limit("", None, "Judge gradients too, as by default.")] = True
    fixed: Annotated[Names, _limit("--fixed", "NAME=VALUE", "An argument that does not vary.")] = None
    vary: Annotated[Names, _limit("--vary", "NAME", "An argument that the signature cannot name.")] = None
    mutates: Annotated[
        Names, _limit("--mutates", "NAME", "What the kernel may overwrite: an input, output or workspace.")
    ] = None

    def dtypes(self) -> list[Any]:
        found: list[Any] = []
        for text in self.dtype or []:
            found += [assignments(listed([text]), "--dtype")] if "=" in text else listed([text]) or [text]
        return found

    def keywords(self) -> dict[str, Any]:
        """The others, as `verify` takes them."""
        return {
            "contract": contract_from(self.contract),
            "backward": None if self.backward else False,
            "fixed": assignments(self.fixed, "--fixed"),
            "vary": listed(self.vary),
            "mutates": listed(self.mutates),
        }


@dataclass(frozen=True)
class OfSearch(OfCases):
    """Those of every command that searches."""

    shape: Shape = None
    layouts: Layouts = "any"
    examples: Annotated[int | None, typer.Option(min=0, help="Cases to draw after the boundary cases.")] = (
        None
    )
    isolate: Annotated[
        bool, option("--isolate", None, "Call the kernel in a worker that may crash or hang.")
    ] = False
    example: Annotated[
        str | None,
        option("--example", "MODULE:NAME", "A reference's arguments, or a function that makes them."),
    ] = None
    values: Annotated[
        Names, _limit("--values", "NAME=LOW,HIGH", "A range, such as p=0,1 or g=None,0; or starts=example.")
    ] = None
    nonfinite: Annotated[
        bool | None, _limit("--nonfinite/--finite", None, "Whether NaN and infinities are drawn.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        """But for `examples`. The example is still a name, which each process imports."""
        return super().keywords() | {
            "shape": shapes(self.shape),
            "layouts": listed([self.layouts]),
            "isolate": self.isolate,
            "example": self.example,
            "values": assignments(self.values, "--values"),
            "nonfinite": self.nonfinite,
        }


def check_one_operator(kernel: str | None, operators: Sequence[str]) -> None:
    if kernel and len(operators) != 1:
        raise BadValue("with --kernel, name the one operator that it computes, such as softmax, before it")


def contract_from(text: str) -> Contract:
    name, *changes = listed([text]) or [text]
    return Contract.named(name).replace(**assignments(changes, "--contract"))


def seed_from(text: str | None) -> int:
    return settings.chosen_seed() if text is None else settings.read_seed(text, "--seed")


def assignments(texts: Names, option: str) -> dict[str, Any]:
    """Each value as Python would read it, or else as text."""
    found = {}
    for text in texts or []:
        name, is_assigned, value = text.partition("=")
        if not is_assigned:
            raise BadValue(f"{option} takes name=value, not {text!r}")
        found[name.strip()] = _literal(value.strip())
    return found


def shapes(texts: Names) -> Any:
    """One of `sizes`, or several by name."""
    if texts and len(texts) == 1 and "=" not in texts[0]:
        return sizes(texts[0])
    if not all("=" in text for text in texts or []):
        raise BadValue("with several shapes, name each tensor, as in --shape input=_,64 --shape weight=64")
    return {name.strip(): sizes(value) for name, _, value in (text.partition("=") for text in texts or [])}


def sizes(text: str) -> tuple[int | range | None, ...] | str:
    """A shape written as 8,4096, in which _ leaves a size free and 1..8 gives its least and its most."""
    try:
        return "example" if text.strip() == "example" else tuple(map(_size, text.strip("()[], ").split(",")))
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


def listed(texts: Names) -> list[str]:
    return [each.strip() for text in texts or [] for each in text.split(",") if each.strip()]


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _size(text: str) -> int | range | None:
    return None if text.strip() in ("_", "None") else span(text) if ".." in text else int(text)
