"""scaled_dot_product_attention, described as a user describes an operator."""

import inspect
import warnings
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ulpcheck.oracles.attention import scaled_dot_product_attention as oracle
from ulpcheck.props.cases.axes import axis
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.description import described, mask
from ulpcheck.props.cases.operator import Diagnosing, Option, Reference, Sampling, one_of
from ulpcheck.props.cases.plan import Plan, Scenario, unless_brief
from ulpcheck.props.cases.values import WELL_MIXED
from ulpcheck.props.kernel.signature import Unsupported
from ulpcheck.props.operators.shared import signed

# Mostly multiples of 8, which every CUDA backend takes.
HEAD_SIZES = (8, 8, 8, 16, 16, 32, 64, 40, 128, 3, 4, 1, 20, 72)
# Many kernels refuse these, and may, unless the user has pinned a head.
LARGE_HEADS = (192, 256)

AXES = (
    axis("...", (1, 2, 2, 3), counts=[2]),  # batch and heads
    axis("group", (1, 2, 2, 3, 4), when="enable_gqa"),
    axis("queries", range(1, 16386), sometimes="keys"),
    axis("keys", range(1, 4100)),
    axis("head", HEAD_SIZES + LARGE_HEADS),
    axis("value_head", HEAD_SIZES + LARGE_HEADS, usually="head"),
)
CONVENTIONS = {"masked_rows": ["zero", "nan", "mean"], "causal_corner": ["top_left", "bottom_right"]}
ARGUMENTS = {
    "query": "...*group queries head",
    "key": "... keys head",
    "value": "... keys value_head",
    "attn_mask": mask(
        "...*group queries keys", additive=True, empty_rows=True, broadcast=True, unless="is_causal"
    ),
    "is_causal": [False, True],
    "scale": [None, 1.0, 0.3, 0.01, 4.0, -0.5, 0.0],
    "enable_gqa": [False, True],
    **CONVENTIONS,
}

_REFUSALS = ("No available kernel", "No viable backend", "No execution plans support")


def _refusing(*arguments: Any, **keywords: Any) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a refusal comes with one for each backend
        try:
            return F.scaled_dot_product_attention(*arguments, **keywords)
        except RuntimeError as error:
            if any(words in str(error) for words in _REFUSALS):
                raise Unsupported(
                    "the backend does not take these dtypes, shapes, strides or masks"
                ) from error
            raise


torchs = signed(_refusing, oracle, "kept", *CONVENTIONS)


def _only(backend: str) -> AbstractContextManager[Any]:
    """By name, since torch 2.11 cannot pickle an SDPBackend for a worker."""
    return sdpa_kernel(getattr(SDPBackend, backend))


def _backend(name: str, backend: str, *devices: str) -> Reference:
    return Reference(torchs, name, context=partial(_only, backend), devices=devices)


REFERENCES = (
    # Whichever backend torch picks. Each is audited on its own below.
    Reference(torchs, aliases=(F.scaled_dot_product_attention,), slow=True),
    _backend("math", "MATH"),
    _backend("flash", "FLASH_ATTENTION", "cpu", "cuda"),
    _backend("efficient", "EFFICIENT_ATTENTION", "cuda"),
    _backend("cudnn", "CUDNN_ATTENTION", "cuda"),
)


def _corners() -> tuple[Scenario, ...]:
    plain = {"has attn_mask": False, "is_causal": False, "scale": None, "value_head is head": True}
    causal = plain | {"is_causal": True}
    grouped = {"enable_gqa": True, "size group": 2, "size ...1": 2}
    equal_gradients = {"values grad_output": "constant", "level grad_output": 1}
    two_heads = {"size head": 192, "value_head is head": False, "size value_head": 128}
    decoding = {
        "has attn_mask": True,
        "is_causal": False,
        "rank attn_mask": 4,
        "size head": 16,
        "size ...0": 2,
    }
    decoding |= {f"repeat attn_mask {index}": False for index in range(4)}
    padding = {"size ...1": 3, "enable_gqa": False, "repeat attn_mask 1": True, "repeat attn_mask 2": True}
    more = unless_brief(
        # Several tiles each way, with the diagonal through their corners, beside them and past them.
        *(Scenario(*sizes, WELL_MIXED, prefer=causal) for sizes in [(129, 129), (70, 131), (131, 65)]),
        Scenario(65, 67, WELL_MIXED, prefer=plain | grouped),
        # Heads that a kernel pads, to a vector or to a power of two.
        *(Scenario(9, 5, WELL_MIXED, prefer=plain | {"size head": head}) for head in (3, 20, 40, 72, 128)),
        *(scenario for head in LARGE_HEADS for scenario in _large_head(head, plain, causal | grouped)),
        Scenario(9, 5, WELL_MIXED, prefer=plain | two_heads),
        Scenario(9, 5, WELL_MIXED, prefer=plain | two_heads | {"size head": 8, "size value_head": 72}),
        # Decoding has kernels of its own, which split a long cache of keys.
        *(Scenario(601, queries, WELL_MIXED, prefer=decoding | grouped) for queries in (1, 2)),
        Scenario(9, 5, WELL_MIXED, prefer=decoding | padding),
        # Small scores keep a half-precision bound narrow, so that one lost or extra key shows.
        *(Scenario(keys, 3, level=-3, others="uniform", prefer=plain) for keys in (33, 130, 513)),
        # A maximum that rises with every tile, and scores far below the zero of a padded key.
        *(
            Scenario(keys, 2, "constant", level, "ramp", prefer=plain | {"scale": 0.3})
            for keys, level in [(1100, 1), (257, -37)]
        ),
        Scenario(130, 2, "constant", -37, "constant", prefer=plain),
        # As deep as in training, with enough queries for the typical-error test to pool.
        Scenario(2048, 32, WELL_MIXED, prefer=plain | {"size head": 32, "size ...0": 1, "size ...1": 1}),
        *(each for each in _DESCRIBED.sampling.boundary if not each.only_if),
    )
    return (
        Scenario(33, 33, WELL_MIXED, prefer=causal),
        Scenario(17, 17, prefer=causal | grouped),
        # Long sums over the queries, for the gradients of key and value.
        Scenario(3, 1025, WELL_MIXED, prefer=plain),
        Scenario(2, 16385, "constant", 0, prefer=plain | equal_gradients),
        *more,
    )


def _large_head(head: int, plain: dict[str, Any], causal: dict[str, Any]) -> list[Scenario]:
    """So long a product widens a half-precision bound, unless the scores are small."""
    sizes = {"size head": head, "size ...0": 1}
    return [
        Scenario(9, 5, WELL_MIXED, prefer=causal | sizes),
        Scenario(65, 33, level=-3, prefer=plain | sizes | {"size ...1": 1, "enable_gqa": False}),
        Scenario(5, 4, level=-3, unusual=True, layout=None, prefer=sizes | {"value_head is head": True}),
    ]


def _plan(plan: Plan) -> None:
    _DESCRIBED.sampling.plan(plan)
    names = ("query", "key", "value")
    pinned = [pin[-1] for name, pin in plan.space.pins.items() if name in names and pin and pin[-1]]
    plan.is_tentative = any(
        size in LARGE_HEADS and not any(size in each for each in pinned)
        for size in (plan.shape(name)[-1] for name in names)
    )


def _facts(case: Case) -> dict[str, Any]:
    query, key = case.tensors["query"].shape, case.tensors["key"].shape
    return {"queries": query[-2], "keys": key[-2], "head": query[-1], "grouped": query[:-2] != key[:-2]}


_DESCRIBED = described(
    oracle.__name__, oracle, inspect.signature(signed(oracle, oracle, "kept")), AXES, ARGUMENTS
)

OPERATORS = (
    replace(
        _DESCRIBED,
        formula=oracle,  # which checks shapes itself, since given ones may broadcast as drawn ones do not
        arguments=tuple(
            replace(each, accepts=one_of(*CONVENTIONS[each.name]))
            if isinstance(each, Option) and each.name in CONVENTIONS
            else each
            for each in _DESCRIBED.arguments
        ),
        sampling=Sampling(_plan, _corners(), breadth=8),
        references=REFERENCES,
        diagnosing=Diagnosing(_facts),
    ),
)
