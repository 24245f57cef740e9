"""A part of `python -m benchmarks.opinfo`: the oracle agrees with torch on its own samples."""

import pytest
import torch

opinfo = pytest.importorskip("benchmarks.opinfo")
pytestmark = pytest.mark.filterwarnings("ignore")

OPERATORS = [
    "addmm",
    "amax",
    "atan2",
    "cat",
    "clamp",
    "cumprod",
    "cumsum",
    "einsum",
    "gather",
    "index_add",
    "index_put",
    "lerp",
    "logsumexp",
    "masked_fill",
    "pow",
    "roll",
    "scatter_add",
    "sort",
    "std",
    "topk",
    "tril",
    "unfold",
    "var_mean",
    "where",
    "nn.functional.conv_transpose2d",
    "nn.functional.glu",
    "nn.functional.kl_div",
    "nn.functional.huber_loss",
    "nn.functional.mish",
]
MODULES = ["nn.BatchNorm1d", "nn.GRUCell", "nn.PReLU", "nn.RMSNorm"]


def test_values_and_gradients_agree_in_float64():
    entries = dict([*opinfo.operators(torch.float64), *opinfo.modules(torch.float64)])
    torch.manual_seed(0)
    found = {name: opinfo.verdict(entries[name](), opinfo.disagreement) for name in OPERATORS + MODULES}
    assert {name: each for name, each in found.items() if each[0] != "works"} == {}


def test_a_wrong_gradient_is_a_disagreement():
    judgement = opinfo.judged(opinfo.Sample(lambda x: x.sin(), {"x": torch.randn(5, dtype=torch.float64)}))
    assert opinfo.disagreement(judgement) is None
    judgement.outcome.outputs["grad_x"] = judgement.outcome.outputs["grad_x"] * 1.00001
    assert "grad_x is" in opinfo.disagreement(judgement)
