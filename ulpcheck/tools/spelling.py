"""Names and tensors as the source of a script that needs only torch."""

import base64
import re
import zlib
from typing import Any

import numpy as np
import torch

from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases import dtypes

_MOST_LITERAL = 128  # elements


def variable(name: str) -> str:
    """With a mark where the name is one that the script uses for itself."""
    word = re.sub(r"\W", "_", name.removesuffix("]"), flags=re.ASCII)
    taken = "device|result|outputs|kernel|passed|guards|placed|refill|check|unpack|torch|sys|zlib|inf|nan"
    taken += "|reference|copy|functools|inspect|flat"
    return f"{word}_" if re.fullmatch(f"{taken}|t[0-9]+|(other|own)_.*", word) else word


def values(array: Array) -> str:
    dtype, flat = f"torch.{array.dtype.name}", np.ascontiguousarray(array).reshape(-1)
    if not array.size:
        return f"torch.empty({array.shape}, dtype={dtype})"
    if array.size > 4 and (dtypes.bits(flat) == dtypes.bits(flat)[0]).all():
        return f"torch.full({array.shape}, {_number(flat[0])!r}, dtype={dtype})"
    if array.size <= _MOST_LITERAL:
        nested = np.array([_number(each) for each in flat], object).reshape(array.shape).tolist()
        return f"torch.tensor({nested!r}, dtype={dtype})"
    text = base64.encodebytes(zlib.compress(flat.tobytes(), 9)).decode()
    return f'unpack({dtype}, {array.shape}, """\n{text}""")'


def _number(element: Any) -> Any:
    """In the fewest digits that torch reads as the same number."""
    if element.dtype.name not in FLOATS:
        return element.item()
    value, dtype = float(element), getattr(torch, element.dtype.name)
    spellings = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    fitting = (each for each in spellings if abs(each) <= torch.finfo(dtype).max)  # torch.full refuses more
    return next((each for each in fitting if torch.tensor(each, dtype=dtype).item() == value), value)
