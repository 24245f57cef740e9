"""Names and tensors as the source of a script that needs only torch."""

import base64
import re
import zlib
from collections.abc import Iterable

import numpy as np

from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.verdicts.message import literal

_MOST_LITERAL = 128  # elements


def variable(name: str) -> str:
    """With a mark where the name is one that the script uses for itself."""
    word = re.sub(r"\W", "_", name.removesuffix("]"), flags=re.ASCII)
    taken = "device|result|outputs|kernel|passed|guards|placed|refill|check|unpack|torch|sys|zlib|inf|nan"
    taken += "|kept|reference|copy|functools|inspect|flat"
    return f"{word}_" if re.fullmatch(f"{taken}|t[0-9]+|other_.*", word) else word


def listed(names: Iterable[str], prefix: str = "") -> str:
    return ", ".join(prefix + variable(name) for name in names)


def member(name: str) -> str:
    return f"outputs[{base_name(name)!r}]{name.removeprefix(base_name(name))}"


def values(array: Array) -> str:
    dtype, flat = f"torch.{array.dtype.name}", np.ascontiguousarray(array).reshape(-1)
    if not array.size:
        return f"torch.empty({array.shape}, dtype={dtype})"
    if array.size > 4 and (dtypes.bits(flat) == dtypes.bits(flat)[0]).all():
        return f"torch.tensor({literal(flat[:1].reshape(()))}, dtype={dtype}).repeat({array.shape})"
    if array.size <= _MOST_LITERAL:
        return f"torch.tensor({literal(array)}, dtype={dtype})"
    text = base64.encodebytes(zlib.compress(flat.tobytes(), 9)).decode()
    return f'unpack({dtype}, {array.shape}, """\n{text}""")'
