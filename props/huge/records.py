"""Tokens and case files of huge cases. Both hold the recipe alone, and reading trusts neither."""

import base64
import json
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props import files, operators
from ulpcheck.props.cases.operator import plain
from ulpcheck.props.huge import case, families, planning
from ulpcheck.props.huge.families import Recipe
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.records import schema

# The version of the encoding and of the generator: lines.py, families.py and the operators' tables.
VERSION = 1
PREFIX, SUFFIX = "ulpbig", ".json"
MOST_BYTES = 2**20


def is_huge(token_or_path: object) -> bool:
    text = os.fspath(token_or_path) if isinstance(token_or_path, str | os.PathLike) else ""
    return isinstance(text, str) and (text.lstrip().startswith(PREFIX) or text.endswith(SUFFIX))


def token(recipe: Recipe, conditions: Conditions) -> str:
    packed = zlib.compress(json.dumps(_data(recipe, conditions), separators=(",", ":")).encode(), 9)
    return f"{PREFIX}{VERSION}_{base64.urlsafe_b64encode(packed).decode().rstrip('=')}"


def save(path: Path, recipe: Recipe, conditions: Conditions, found: Mapping[str, Any]) -> None:
    """`found` is for people: the message, the kernel's name and versions."""
    files.write_text(
        path, json.dumps({"format": VERSION, **_data(recipe, conditions), "found": found}, indent=1)
    )


def opened(token_or_path: str | os.PathLike[str]) -> tuple[Recipe, Conditions, str]:
    """Also the message that a file holds. Raises ValueError for anything but a sound token or file."""
    text = os.fspath(token_or_path)
    source = text if text.endswith(SUFFIX) else "the token"
    content = files.read_text(Path(text)) if text.endswith(SUFFIX) else None
    try:
        data = _unpacked(text) if content is None else json.loads(content)
        version = int(data["format"])
    except (ValueError, zlib.error, TypeError, LookupError, ArithmeticError, RecursionError):
        raise BadValue(f"{source} is damaged, cut short or not a huge case; copy it again, whole") from None
    if version > VERSION:
        raise BadValue(f"{source} has format {version}, and this ulpcheck reads up to {VERSION}; upgrade it")
    try:
        message = str(data.get("found", {}).get("message", ""))
        return _recipe(data["recipe"]), schema.read_conditions(data["conditions"]), message
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise BadValue(f"{source} holds no valid huge case: {error}") from None


def _data(recipe: Recipe, conditions: Conditions) -> dict[str, Any]:
    return {"recipe": vars(recipe), "conditions": schema.conditions_data(conditions)}


def _unpacked(text: str) -> dict[str, Any]:
    match = re.fullmatch(rf"{PREFIX}(\d{{1,6}})_([\w-]*)", "".join(text.split()))  # a terminal may wrap it
    if not match:
        raise BadValue(text)
    if int(match[1]) > VERSION:
        return {"format": match[1]}
    decompressor = zlib.decompressobj()
    content = decompressor.decompress(base64.urlsafe_b64decode(match[2] + "=="), MOST_BYTES)
    schema.check(decompressor.eof and not decompressor.unused_data, "its length is wrong")
    return {**json.loads(content), "format": match[1]}


def _recipe(data: Mapping[str, Any]) -> Recipe:
    family = families.find(str(data["operator"]))
    operator = operators.find(family.operator)
    operator.check_names(data["options"], "it", operator.options)
    options = {name: operator.checked_option(name, value) for name, value in data["options"].items()}
    recipe = replace(Recipe(**{name: plain(value) for name, value in data.items()}), options=options)
    planning.check_shape(recipe.shape)
    family.variants(recipe.shape)  # refuses a rank that it has no tables for
    operator.check_names(recipe.optional, "it", operator.tensors)
    is_valid = (
        all(each in FORMATS for each in recipe.dtypes.values())
        and recipe.layout in planning.LAYOUTS
        and recipe.upstream in ("none", "own", "shared")[: 2 + family.shares(recipe)]
        and schema.is_count(recipe.seed)
    )
    schema.check(is_valid, "its dtypes, layout, gradient or seed are not valid")
    case.build(recipe).expected(Conditions().contract)
    return recipe
