"""A graph as text, a line for each node."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ulpcheck.oracles.engine.graph import Leaf, Node, in_order
from ulpcheck.oracles.formats import Format


def numbered(results: Sequence[Node]) -> dict[Node, str]:
    """What the listing calls each node that computes something: a single number by its value."""
    nodes = in_order([each.origin for each in results[::-1]], lambda node: _operands(node)[::-1])
    numbers = {
        node: f"{float(node.array.flat[0]):g}"
        for node in nodes
        if isinstance(node, Leaf) and _is_number(node)
    }
    return {node: f"%{n}" for n, node in enumerate(each for each in nodes if each not in numbers)} | numbers


def listing(results: Sequence[Node]) -> str:
    names = numbered(results)
    return "\n".join(_line(node, names) for node in names if not _is_number(node) or node in results)


def call(node: Node, operands: Sequence[str] = ()) -> str:
    """Such as "sum(%3, axes=(1,), count=8)". A parameter that is off is left out."""
    params = [f"{name}={_value(each)}" for name, each in node.params.items() if _is_on(each)]
    arguments = ", ".join([*operands, *params])
    return f"{node.primitive}({arguments})" if arguments else node.primitive


def _line(node: Node, names: Mapping[Node, str]) -> str:
    operands = [names[each] for each in _operands(node)]
    if isinstance(node, Leaf) and node.name:
        operands = [node.name]
    return f"{names[node]}: {node.format.name}{list(node.shape)} = {call(node, operands)}"


def _operands(node: Node) -> list[Node]:
    return [each.origin for each in node.operands]


def _is_number(node: Node) -> bool:
    return isinstance(node, Leaf) and not node.name and node.largest == 1


def _is_on(value: Any) -> bool:
    return value is not None and value is not False


def _value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<{value.size} numbers>"
    if isinstance(value, Format):
        return value.name
    if isinstance(value, float):
        return f"{value:.6g}"
    return getattr(value, "__name__", None) or str(value)
