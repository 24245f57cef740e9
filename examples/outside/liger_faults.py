"""Faults of liger-kernel 0.8.7, without ulpcheck. Each test fails while its fault is there.

Run `pytest --runxfail examples/outside/liger_faults.py`. It needs transformers, and
`pip install --no-deps triton liger-kernel`.
"""

import math

import interpreter  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
import triton
from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss, LigerFusedLinearJSDLoss
from liger_kernel.ops.mlp import _ensure_tma_compatible
from liger_kernel.transformers import functional, liger_llama4_text_rotary_pos_emb
from liger_kernel.transformers.experimental.embedding import LigerEmbedding
from liger_kernel.transformers.vocab_parallel_cross_entropy import LigerVocabParallelCrossEntropy
from torch.testing import assert_close
from transformers.models.llama4.modeling_llama4 import apply_rotary_emb

pytestmark = pytest.mark.xfail(raises=(AssertionError, ValueError, triton.TritonError), strict=True)


@pytest.fixture(autouse=True)
def on_the_device(device):
    with torch.device(device):
        yield


def test_linear_cross_entropy_trains_a_head_on_frozen_hidden_states():
    x, weight, target = torch.ones(1, 1), torch.zeros(2, 1, requires_grad=True), torch.tensor([0])
    functional.liger_fused_linear_cross_entropy(x, weight, target).backward()
    assert weight.grad is not None


def test_chunked_jsd_with_a_confident_teacher():
    one, student, teacher = torch.ones(1, 1), torch.tensor([[0.0], [7]]), torch.tensor([[0.0], [-110]])
    loss = LigerFusedLinearJSDLoss(0, 1, compiled=False)(one, student, one, teacher, torch.tensor([0]))
    assert loss.item() == pytest.approx(0.690, abs=1e-3)  # it is 0.346


def test_dpo_adds_up_a_long_batch_in_bfloat16():
    x, target = torch.ones(1024, 1, 1), torch.arange(2).repeat_interleave(512)[:, None]
    gradients = []
    for dtype in (torch.bfloat16, torch.float32):
        weight, given = torch.zeros(2, 1, dtype=dtype, requires_grad=True), x.to(dtype)
        loss = LigerFusedLinearDPOLoss(compiled=False)(weight, given, target, None, given, weight.detach())[0]
        gradients += torch.autograd.grad(loss, weight)
    assert_close(gradients[0].float(), gradients[1], rtol=0.05, atol=0)


def test_linear_kl_divergence_of_a_confidently_wrong_student():
    x, weight, p = torch.ones(1, 1), torch.tensor([[100.0], [0]]), torch.tensor([[0.0, 1]])
    assert functional.liger_fused_linear_kl_div(x, weight, p).item() == pytest.approx(100)  # it is NaN


def test_parallel_cross_entropy_smooths_far_logits():
    logits, target = torch.tensor([[[110.0, 0]]]), torch.tensor([[0]])
    loss = LigerVocabParallelCrossEntropy(label_smoothing=0.1)(logits, target)
    assert_close(loss[0, 0], F.cross_entropy(logits[0], target[0], label_smoothing=0.1))  # inf for 5.5


def test_llama4_rope_with_other_positions_in_each_sequence():
    q, angles = torch.ones(2, 1, 1, 2), torch.tensor([0, math.pi]).view(2, 1, 1)
    table = torch.polar(torch.ones_like(angles), angles)
    assert_close(liger_llama4_text_rotary_pos_emb(q.clone(), q.clone(), table), apply_rotary_emb(q, q, table))


def test_embedding_with_a_loaded_padding_row():
    liger, plain = LigerEmbedding(2, 1, padding_idx=0), torch.nn.Embedding(2, 1, padding_idx=0)
    for each in (liger, plain):
        each.load_state_dict({"weight": torch.ones(2, 1)})
    assert_close(liger(torch.tensor([0])), plain(torch.tensor([0])))  # 0 for 1


def test_fused_mlp_takes_a_transposed_upstream_gradient():
    """Its backward begins with this call, which checks the strides before the copy that mends them."""
    assert _ensure_tma_compatible(torch.ones(1, 32, 5).mT).is_contiguous()


def test_three_residual_streams():
    x, update, shares, mixture = torch.ones(1, 3, 1), torch.ones(1, 1), torch.ones(1, 3), torch.ones(1, 3, 3)
    assert_close(functional.liger_mhc_post_res(x, update, shares, mixture), 4 * x)  # it does not compile
