# The Python blocks of docs/operators/norms.md.

import torch
import ulpcheck


def layer_norm(x, weight, bias, eps):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + eps) * weight + bias


def one_pass(x, eps):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x * x).mean(-1, keepdim=True) - mean * mean + eps)


ulpcheck.verify("layer_norm", layer_norm, shape=(8, 64), examples=20)
try:
    ulpcheck.verify("layer_norm", one_pass, backward=False)
except ulpcheck.Failure as failure:
    print(failure)
