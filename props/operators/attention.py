"""scaled_dot_product_attention, described as a user describes an operator."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ulpcheck.oracles.attention import scaled_dot_product_attention as oracle
from ulpcheck.props.cases.axes import AxisRule
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.description import Description, mask
from ulpcheck.props.cases.operator import Reference, Sampling
from ulpcheck.props.cases.plan import Plan, Scenario, unless_brief
from ulpcheck.props.cases.values import WELL_MIXED
from ulpcheck.props.operators.shared import operator_for, refusing, signed

# Mostly multiples of 8, which every CUDA backend takes.
HEAD_SIZES = (8, 8, 8, 16, 16, 32, 64, 40, 128, 3, 4, 1, 20, 72)
# Many kernels refuse these, and may, unless the user has pinned a head.
LARGE_HEADS = (192, 256)

AXES = (
    AxisRule("...", (1, 2, 2, 3), counts=[2]),  # batch and heads
    AxisRule("group", (1, 2, 2, 3, 4), when="enable_gqa"),
    AxisRule("queries", range(1, 16386), sometimes="keys"),
    AxisRule("keys", range(1, 4100)),
    AxisRule("head", HEAD_SIZES + LARGE_HEADS),
    AxisRule("value_head", HEAD_SIZES + LARGE_HEADS, usually="head"),
)
CONVENTIONS = {"masked_rows": ["zero", "nan", "mean"], "causal_corner": ["top_left", "bottom_right"]}
SCORES = "...*group queries keys"
ARGUMENTS = {
    "query": "...*group queries head",
    "key": "... keys head",
    "value": "... keys value_head",
    "attn_mask": mask(SCORES, additive=True, empty_rows=True, broadcast=True, unless="is_causal"),
    "is_causal": [False, True],
    "scale": [None, 1.0, 0.3, 0.01, 4.0, -0.5, 0.0],
    "enable_gqa": [False, True],
    **CONVENTIONS,
}
_DESCRIBED = Description(signed(oracle, oracle, "kept"), AXES, ARGUMENTS)
_REFUSALS = ("No available kernel", "No viable backend", "No execution plans support")


def _refusing(*arguments: Any, **keywords: Any) -> torch.Tensor:
    with refusing("the backend lacks these dtypes, shapes, strides or masks", *_REFUSALS):
        return F.scaled_dot_product_attention(*arguments, **keywords)


def _only(backend: str) -> AbstractContextManager[Any]:
    """By name, since torch 2.11 cannot pickle an SDPBackend for a worker."""
    return sdpa_kernel(getattr(SDPBackend, backend))


_KERNEL = signed(_refusing, oracle, "kept", *CONVENTIONS)
REFERENCES = (
    # Whichever backend torch picks. Each is audited on its own below.
    Reference(_KERNEL, aliases=(F.scaled_dot_product_attention,), slow=True),
    Reference(_KERNEL, "math", context=partial(_only, "MATH")),
    Reference(_KERNEL, "flash", context=partial(_only, "FLASH_ATTENTION"), devices=("cpu", "cuda")),
    Reference(_KERNEL, "efficient", context=partial(_only, "EFFICIENT_ATTENTION"), devices=("cuda",)),
    Reference(_KERNEL, "cudnn", context=partial(_only, "CUDNN_ATTENTION"), devices=("cuda",)),
)

_PLAIN = {"has attn_mask": False, "is_causal": False, "scale": None, "value_head is head": True}
_CAUSAL, _TWO_HEADS = _PLAIN | {"is_causal": True}, _PLAIN | {"value_head is head": False}
_GROUPED = {"enable_gqa": True, "size group": 2, "size ...1": 2}
_ALONE = {"enable_gqa": False, "size ...0": 1, "size ...1": 1}
_MASKED = {"has attn_mask": True, "is_causal": False, "rank attn_mask": 4, "size head": 16, "size ...0": 2}
_MASKED |= {f"repeat attn_mask {index}": False for index in range(4)}
_PADDED = {"size ...1": 3, "enable_gqa": False, "repeat attn_mask 1": True, "repeat attn_mask 2": True}
_EQUAL_GRADIENTS = {"values grad_output": "constant", "level grad_output": 1}
_LARGE = [{"size head": head, "size ...0": 1, "value_head is head": True} for head in LARGE_HEADS]
_CORNERS = (
    Scenario(33, 33, WELL_MIXED, prefer=_CAUSAL),
    Scenario(17, 17, prefer=_CAUSAL | _GROUPED),
    # Long sums over the queries, for the gradients of key and value.
    Scenario(3, 1025, WELL_MIXED, prefer=_PLAIN),
    Scenario(2, 16385, "constant", 0, prefer=_PLAIN | _EQUAL_GRADIENTS),
)
_MORE_CORNERS = unless_brief(
    # Several tiles each way, with the diagonal through their corners, beside them and past them.
    *(Scenario(*sizes, WELL_MIXED, prefer=_CAUSAL) for sizes in [(129, 129), (70, 131), (131, 65)]),
    Scenario(65, 67, WELL_MIXED, prefer=_PLAIN | _GROUPED),
    # Heads that a kernel pads, to a vector or to a power of two.
    *(Scenario(9, 5, WELL_MIXED, prefer=_PLAIN | {"size head": head}) for head in (3, 20, 40, 72, 128)),
    # The long product of a large head widens a half-precision bound, unless the scores are small.
    *(Scenario(9, 5, WELL_MIXED, prefer=_CAUSAL | _GROUPED | head) for head in _LARGE),
    *(Scenario(65, 33, level=-3, prefer=_PLAIN | _ALONE | head) for head in _LARGE),
    *(Scenario(5, 4, level=-3, unusual=True, layout=None, prefer=head) for head in _LARGE),
    Scenario(9, 5, WELL_MIXED, prefer=_TWO_HEADS | {"size head": 192, "size value_head": 128}),
    Scenario(9, 5, WELL_MIXED, prefer=_TWO_HEADS | {"size head": 8, "size value_head": 72}),
    # Decoding has kernels of its own, which split a long cache of keys.
    *(Scenario(601, queries, WELL_MIXED, prefer=_MASKED | _GROUPED) for queries in (1, 2)),
    Scenario(9, 5, WELL_MIXED, prefer=_MASKED | _PADDED),
    # Small scores keep a half-precision bound narrow, so that one lost or extra key shows.
    *(Scenario(keys, 3, level=-3, others="uniform", prefer=_PLAIN) for keys in (33, 130, 513)),
    # A maximum that rises with every tile, and scores far below the zero of a padded key.
    Scenario(1100, 2, "constant", 1, "ramp", prefer=_PLAIN | {"scale": 0.3}),
    Scenario(257, 2, "constant", -37, "ramp", prefer=_PLAIN | {"scale": 0.3}),
    Scenario(130, 2, "constant", -37, "constant", prefer=_PLAIN),
    # As deep as in training, with enough queries for the typical-error test to pool.
    Scenario(2048, 32, WELL_MIXED, prefer=_PLAIN | _ALONE | {"size head": 32}),
    *_DESCRIBED.boundary(),
)


def _plan(plan: Plan) -> None:
    _DESCRIBED.plan(plan)
    names = ("query", "key", "value")
    pinned = [pin[-1] for name, pin in plan.space.pins.items() if name in names and pin and pin[-1]]
    large = {plan.recipes[name].shape[-1] for name in names} & set(LARGE_HEADS)
    plan.is_tentative = not all(any(size in each for each in pinned) for size in large)


def _facts(case: Case) -> dict[str, Any]:
    query, key = case.tensors["query"].shape, case.tensors["key"].shape
    return {"queries": query[-2], "keys": key[-2], "head": query[-1], "grouped": query[:-2] != key[:-2]}


_SAMPLING = Sampling(_plan, (*_CORNERS, *_MORE_CORNERS), breadth=8)
# The oracle checks the shapes itself, since given ones may broadcast as drawn ones do not.
OPERATORS = (operator_for(oracle, _DESCRIBED.arguments, _SAMPLING, _facts, REFERENCES),)
