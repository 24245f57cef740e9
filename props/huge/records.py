"""Tokens and case files of huge cases. Both hold the recipe alone, and reading trusts neither."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ulpcheck.errors import BadValue
from ulpcheck.props import files
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.huge import budget
from ulpcheck.props.huge.case import HugeCase, HugeRecipe, build, plan_of
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.records import schema, typed
from ulpcheck.props.records.tokens import HUGE, contents

SUFFIX = ".json"


def is_huge(token_or_path: object) -> bool:
    text = os.fspath(token_or_path) if isinstance(token_or_path, str | os.PathLike) else ""
    return isinstance(text, str) and (text.lstrip().startswith(HUGE.prefix) or text.endswith(SUFFIX))


def save(path: Path, recipe: HugeRecipe, conditions: Conditions, found: Mapping[str, Any]) -> None:
    """`found` is for people: the message, the kernel's name and versions."""
    data = {"format": HUGE.version, **contents(vars(recipe), conditions), "found": found}
    files.write_text(path, json.dumps(data, indent=1))


def opened(
    token_or_path: str | os.PathLike[str], find: Callable[[str], Operator]
) -> tuple[HugeCase, Conditions, str]:
    """Also the message that a file holds. `find` gives the operator of a name.

    Raises ValueError for anything but a sound token or file.
    """
    text = os.fspath(token_or_path)
    is_a_file = text.endswith(SUFFIX)
    source, data = (text, files.read_json(Path(text))) if is_a_file else ("the token", HUGE.unpack(text)[1])
    try:
        schema.check_format("it", int(data["format"]) if is_a_file else 1, HUGE.version)
        message = str(data.get("found", {}).get("message", ""))
        case = _read_case(data["recipe"], find(str(data["recipe"]["operator"])))
        return case, schema.read_conditions(data["conditions"]), message
    except schema.MALFORMED as error:
        raise BadValue(f"{source} holds no valid huge case: {error}") from None


def _read_case(data: Mapping[str, Any], operator: Operator) -> HugeCase:
    plan = plan_of(operator)
    recipe = typed.read(HugeRecipe, data)
    operator.check_names(recipe.options, "it", operator.options)
    options = {name: operator.checked_option(name, value) for name, value in recipe.options.items()}
    recipe = replace(recipe, options=options)
    budget.check_shape(recipe.shape)
    plan.variants(recipe.shape)  # refuses a rank that it has no tables for
    operator.check_names(recipe.optional, "it", operator.tensors)
    schema.check(recipe.upstream != "shared" or plan.shares(recipe), "its input cannot be its gradient")
    case = build(operator, recipe)
    case.expected(Conditions().contract)
    return case
