"""Tokens: one shell-safe word from which a case is rebuilt, bit for bit."""

import base64
import json
import re
import zlib
from collections.abc import Callable
from typing import Any

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.case import Case, Recipe, build
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.records import schema

# The version of the encoding and of the generator: values.py, layouts.py and the operators' forms.
VERSION = 1
MOST_BYTES = 2**24
PATTERN = re.compile(r"ulp(\d{1,6})_([A-Za-z0-9_-]*)")

# Words that most tokens hold, so that they need not. Part of the format: never edit it.
_DICTIONARY = (
    b'"mutates":"isolate":true,"reference":"torch","device":"cuda:0","fixed":["float64","bfloat16","float16",'
    b'"weight":"bias":"target":"int64","form":"plants":"variant":"layout":"family":"level":"grad_output":{"shape":['
    b'{"recipe":{"operator":"","tensors":{"input":{"shape":[],"dtype":"float32","along":[1]}},"options":{"dim":-1},'
    b'"output_dtype":"float32","seed":0},"conditions":{"contract":["standard",{"tf32_matmul":false,'
    b'"tf32_convolution":false,"truncating_sums":false,"reduced_precision_sums":false}]}}'
)


def encode(recipe: Recipe, conditions: Conditions) -> str:
    data = {"recipe": schema.recipe_data(recipe), "conditions": schema.conditions_data(conditions)}
    compressor = zlib.compressobj(9, zdict=_DICTIONARY)
    packed = compressor.compress(json.dumps(data, separators=(",", ":")).encode()) + compressor.flush()
    return f"ulp{VERSION}_{base64.urlsafe_b64encode(packed).decode().rstrip('=')}"


def decode(token: str, find: Callable[[str], Operator]) -> tuple[Case, Conditions]:
    """`find` gives the operator of a name. Raises ValueError for anything but a sound token."""
    name, data = _unpacked(token)
    operator = find(name)
    try:
        conditions = schema.read_conditions(data["conditions"])
        case = build(operator, schema.read_recipe(data["recipe"], operator))
        schema.check_case(case)
        return case, conditions
    except schema.MALFORMED as error:
        raise BadValue(f"the token holds no valid case: {error}") from None


def operator_name(token: str) -> str:
    return _unpacked(token)[0]


def _unpacked(token: str) -> tuple[str, dict[str, Any]]:
    match = PATTERN.fullmatch("".join(token.split()))  # a terminal may have wrapped it
    if not match:
        raise BadValue(
            f"{token[:40]!r} is not a file, nor a token, which starts with ulp{VERSION}_; copy it whole"
        )
    if int(match[1]) > VERSION:
        raise BadValue(
            f"this token has format {match[1]}, and this ulpcheck reads up to {VERSION}; upgrade it"
        )
    try:
        decompressor = zlib.decompressobj(zdict=_DICTIONARY)
        text = decompressor.decompress(base64.urlsafe_b64decode(match[2] + "=="), MOST_BYTES)
        if len(text) < MOST_BYTES:
            schema.check(decompressor.eof and not decompressor.unused_data, "its length is wrong")
            data = json.loads(text)
            return str(data["recipe"]["operator"]), data
    except (zlib.error, *schema.MALFORMED):
        raise BadValue(
            "the token is damaged or cut short; copy it again, whole, or use the case file"
        ) from None
    raise BadValue(f"the token unpacks to over {MOST_BYTES >> 20} MiB; use the case file")
