"""CUDA's fused attention with dropout, which keeps no mask but only the seed of one.

Its backward call shows the mask: if every weight is 1 and the output's gradient picks one query for each
channel, the value's gradient is those queries' rows of the mask.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from ulpcheck.errors import BadValue
from ulpcheck.props import operators
from ulpcheck.props.cases.operator import Operator, Tensor
from ulpcheck.props.process import internals
from ulpcheck.props.references import aten
from ulpcheck.props.verdicts.masks import wrong_share

NAME = "attention_with_dropout"
# The backward calls' names for what forward is given or returns.
_IN_BACKWARD = {
    "output": "out",
    "log_sumexp": "logsumexp",
    "rng_state": "philox_seed",
    "unused": "philox_offset",
}


@cache
def operator() -> Operator:
    plain = operators.built_in()["scaled_dot_product_attention"]
    own = [each for each in plain.arguments if each.name != "masked_rows"]
    kept = Tensor("kept", differentiable=False, dtypes=("bool",))
    return replace(plain, name=NAME, arguments=(*own, kept))


def last_group(tensor: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """Of the last sample, the heads that share the key's last head. Only their mask is kept."""
    tensor = tensor[(None,) * (4 - tensor.ndim)]
    return tensor[-1:, -max(tensor.shape[1] // key.shape[1], 1) :]


def kept_weights(function: aten.AtenCall, given: Mapping[str, Any], returned: Any) -> torch.Tensor:
    """For `last_group`, on the host. `function` is the forward or the backward call."""
    name, known = function.__name__.removesuffix("_backward"), dict(given)
    if name == function.__name__:
        results = internals.schema_of(function.overload).returns
        known |= {_IN_BACKWARD.get(x.name, x.name): each for x, each in zip(results, returned, strict=True)}
    if known["logsumexp"] is None or not known["logsumexp"].numel():
        raise BadValue("it draws a dropout mask, which only a call that needs gradients can show")
    backward = aten.call_of(getattr(torch.ops.aten, f"{name}_backward").default)
    query, key, out = known["query"], known["key"], known["out"]
    probe = {"is_causal": False, **known, "attn_bias": None, "grad_input_mask": [True, True, True, False]}
    probe |= {each: torch.zeros_like(known[each]) for each in ("query", "out", "logsumexp")}
    for each in ("key", "value"):  # one for each head, or their gradients would be added up
        probe[each] = query.new_zeros(*query.shape[:2], *known[each].shape[2:])
    (queries, channels), rows = out.shape[2:], list[torch.Tensor]()
    for start in range(0, queries, channels):
        picking = probe[backward.names[0]] = torch.zeros_like(out)
        picking[:, :, start : start + channels].diagonal(dim1=2, dim2=3).fill_(1)
        gradient = backward.overload(**{each: probe[each] for each in backward.names if each in probe})[2]
        rows.append((last_group(gradient, key) != 0).mT.cpu())
    kept = torch.cat(rows, 2)[:, :, :queries]
    # Only where a causal mask from either corner hides nothing.
    is_shown = torch.ones_like(kept[0, 0]).tril(min(kept.shape[3] - queries, 0))
    seen = kept[:, :, is_shown] if probe["is_causal"] else kept
    if words := wrong_share(seen.numpy(), 1 - known["dropout_p"]):
        raise BadValue(f"the mask that its backward call shows {words}")
    return kept
