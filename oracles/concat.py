"""concat: a list of tensors joined along one axis."""

from ulpcheck.errors import BadValue
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.functions import concatenate


def concat(tensors: list[Bounded], dim: int = -1) -> Bounded:
    if not all(each.ndim for each in tensors):
        raise BadValue("a tensor with no axes cannot be joined; give it one with unsqueeze")
    return concatenate(tensors, dim)
