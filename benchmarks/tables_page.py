"""Writes docs/tables.md from the code: python -m benchmarks.tables_page"""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer.main

from ulpcheck import api, cli
from ulpcheck.oracles.contracts import CONTRACTS, Contract
from ulpcheck.props import operators
from ulpcheck.props.cases.operator import Option, Tensor

PAGE = Path(__file__).parent.parent / "docs" / "tables.md"

Row = Sequence[str]


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(headings: Row, rows: Iterable[Row]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [headings, *rows]]
    head, *body = (f"| {line} |\n" for line in lines)
    return "".join([head, "|---" * len(headings), "|\n", *body])


def _keywords() -> Iterator[Row]:
    described = str(inspect.getdoc(api.verify)).split("Args:\n")[1].split("\n\n")[0]
    meanings = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", described, flags=re.MULTILINE))
    for name, parameter in inspect.signature(api.verify).parameters.items():
        has_default = parameter.default not in (parameter.empty, None, ())
        yield f"`{name}`", f"`{parameter.default!r}`" * has_default, " ".join(meanings[name].split())


def _with_default(argument: Tensor | Option) -> str:
    return f"{argument.name}={argument.default if isinstance(argument, Option) else None!r}"


def _operators() -> Iterator[Row]:
    alike: dict[tuple[str, str], list[str]] = {}
    for name, operator in operators.built_in().items():
        by_name = (_with_default(each) for each in operator.arguments if not each.required)
        alike.setdefault((_code(operator.required), _code(by_name)), []).append(name)
    return ((_code(names), *arguments) for arguments, names in alike.items())


def _contracts() -> Iterator[Row]:
    for field in dataclasses.fields(Contract):
        if field.name != "name":
            yield f"`{field.name}`", *(f"`{getattr(each, field.name)!r}`" for each in CONTRACTS.values())


def _flags() -> Iterator[Row]:
    """A flag that means the same in several commands has one row."""
    group: Any = typer.main.get_command(cli.app)
    users: dict[tuple[str, str], list[str]] = {}
    for name, command in group.commands.items():
        for flag in command.params:
            if flag.param_type_name == "option":
                spelt = " ".join(["/".join([flag.opts[0], *flag.secondary_opts]), flag.metavar or ""])
                users.setdefault((spelt.strip(), flag.help), []).append(name)
    return ((f"`{flag}`", ", ".join(names), meaning) for (flag, meaning), names in sorted(users.items()))


def page() -> str:
    return f"""\
# Keywords, operators, contracts and flags

`python -m benchmarks.tables_page` writes this page from the code.

## Arguments of `verify`

{_table(["Argument", "Default", "Meaning"], _keywords())}
## Operators

[Built-in operators](operators.md) has their conventions. The gradient of `input` is `grad_input`, and so on.

{_table(["Operator", "By position", "By name"], _operators())}
## Named contracts

[Contracts](contracts.md#fields) explains the fields. `None` follows the device and torch's flags.

{_table(["Field", *(f"`{name}`" for name in CONTRACTS)], _contracts())}
## Flags of the `ulpcheck` command

`ulpcheck COMMAND --help` also gives the defaults.

{_table(["Flag", "Commands", "Meaning"], _flags())}"""


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
