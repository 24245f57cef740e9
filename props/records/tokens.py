"""Tokens: one shell-safe word from which a case is rebuilt, bit for bit."""

import base64
import json
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.case import Case, Recipe, build
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.records import schema, typed

QUOTES = "\"'`\u2018\u2019\u201c\u201d"  # that a token may be pasted with

# Words that most tokens hold, so that they need not. Part of the format: never edit it.
_DICTIONARY = (
    b'"mutates":"isolate":true,"reference":"torch","device":"cuda:0","fixed":["float64","bfloat16","float16",'
    b'"weight":"bias":"target":"int64","form":"plants":"variant":"layout":"family":"level":"grad_output":{"shape":['
    b'{"recipe":{"operator":"","tensors":{"input":{"shape":[],"dtype":"float32","along":[1]}},"options":{"dim":-1},'
    b'"output_dtype":"float32","seed":0},"conditions":{"contract":["standard",{"tf32_matmul":false,'
    b'"tf32_convolution":false,"truncating_sums":false,"reduced_precision_sums":false}]}}'
)


@dataclass(frozen=True)
class Envelope:
    """One kind of token: a prefix, a version, and then a recipe and its conditions as compressed JSON."""

    prefix: str
    version: int  # the newest: of the encoding, and of the code that builds a case from its recipe
    most_bytes: int
    dictionary: bytes = b""

    def pack(self, recipe: Mapping[str, Any], conditions: Conditions) -> str:
        text = json.dumps(contents(recipe, conditions), separators=(",", ":"))
        compressor = zlib.compressobj(9, zdict=self.dictionary)
        packed = compressor.compress(text.encode()) + compressor.flush()
        return f"{self.prefix}{self.version}_{base64.urlsafe_b64encode(packed).decode().rstrip('=')}"

    def unpack(self, token: str) -> tuple[str, dict[str, Any]]:
        """The operator's name, and the `contents`, of which nothing else has been checked."""
        word = "".join(token.split()).strip(QUOTES)  # a terminal may have wrapped it
        match = re.fullmatch(rf"{self.prefix}(\d{{1,6}})_([A-Za-z0-9_-]*)", word)
        if not match:
            start = " or ".join(f"{self.prefix}{each + 1}_" for each in range(self.version))
            raise BadValue(
                f"{token[:40]!r} is not a file, nor a token, which starts with {start}; copy it whole"
            )
        schema.check_format("this token", int(match[1]), self.version)
        try:
            decompressor = zlib.decompressobj(zdict=self.dictionary)
            text = decompressor.decompress(base64.urlsafe_b64decode(match[2] + "=="), self.most_bytes)
            if len(text) < self.most_bytes:
                schema.check(decompressor.eof and not decompressor.unused_data, "its length is wrong")
                data = json.loads(text)
                return str(data["recipe"]["operator"]), data
        except (zlib.error, *schema.MALFORMED):
            raise BadValue(
                "the token is damaged or cut short; copy it again, whole, or use the case file"
            ) from None
        raise BadValue(f"the token unpacks to over {self.most_bytes >> 20} MiB; use the case file")


# The version covers cases/values.py, cases/layouts.py, cases/states.py and the operators' forms.
ORDINARY = Envelope("ulp", 2, 2**24, _DICTIONARY)
# The version covers huge/periods.py, huge/case.py and the operators' tables.
HUGE = Envelope("ulpbig", 1, 2**20)


def contents(recipe: Mapping[str, Any], conditions: Conditions) -> dict[str, Any]:
    return {"recipe": recipe, "conditions": schema.conditions_data(conditions)}


def encode(recipe: Recipe, conditions: Conditions) -> str:
    return ORDINARY.pack(typed.written(recipe, is_brief=True), conditions)


def decode(token: str, find: Callable[..., Operator]) -> tuple[Case, Conditions]:
    """`find` gives the operator of a name. Raises ValueError for anything but a sound token."""
    name, data = ORDINARY.unpack(token)
    operator = schema.operator_of(data["recipe"], name, find)
    try:
        conditions = schema.read_conditions(data["conditions"])
        case = build(operator, schema.read_recipe(data["recipe"], operator))
        schema.check_case(case)
        return case, conditions
    except schema.MALFORMED as error:
        raise BadValue(f"the token holds no valid case: {error}") from None
