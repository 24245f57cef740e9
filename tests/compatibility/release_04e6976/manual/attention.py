# The Python blocks of docs/operators/attention.md.

import torch

import ulpcheck


def attention(query, key, value, scale=None):
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    return scores.softmax(-1) @ value


ulpcheck.verify("scaled_dot_product_attention", attention, dtype=torch.bfloat16, examples=0)
