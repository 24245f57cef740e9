"""fla-core's kernels against its own references, or torch's. Run `pytest examples/outside/fla_kernels.py`.

It needs `pip install triton fla-core`. Choose some of the kernels with -k.
"""

from functools import partial

import interpreter  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
from fla import ops
from fla.modules import activations
from fla.modules.causal_conv1d.ops import causal_conv1d
from fla.modules.fused_cross_entropy.ops import cross_entropy_loss
from fla.modules.fused_kl_div.ops import fused_kl_div_loss
from fla.modules.fused_linear_cross_entropy.ops import fused_linear_cross_entropy_loss
from fla.modules.grpo.ops import fused_grpo_loss, grpo_loss_torch
from fla.modules.norm import fused_norm_gate, layernorm, layernorm_gated
from fla.modules.norm.l2norm import l2norm
from fla.modules.rotary.ops import rotary_embedding, rotary_embedding_ref
from fla.modules.token_shift.naive import naive_token_shift
from fla.modules.token_shift.ops import token_shift
from fla.ops.attn.naive import naive_parallel_attn
from fla.ops.delta_rule.naive import delta_rule_recurrence
from fla.ops.forgetting_attn.naive import naive_forgetting_attn
from fla.ops.gated_delta_rule.gate import fused_gdn_gate, naive_gdn_gate
from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
from fla.ops.gla.naive import naive_recurrent_gla
from fla.ops.hgrn import chunk_hgrn, fused_recurrent_hgrn
from fla.ops.hgrn.naive import naive_recurrent_hgrn
from fla.ops.kda.gate import fused_kda_gate, naive_kda_gate
from fla.ops.kda.naive import naive_recurrent_kda
from fla.ops.linear_attn.naive import naive_recurrent_linear_attn
from fla.ops.retention.naive import naive_retention
from fla.ops.rwkv7.fused_k_update import fused_k_rwkv7, k_update_ref
from fla.ops.simple_gla.naive import naive_recurrent_simple_gla
from fla.ops.utils import chunk_global_cumsum, chunk_local_cumsum, mean_pooling, softmax_fwd
from table import ROWS, row
from torch import rand, randint, randn, randn_like

import ulpcheck


def first(function, **options):
    """Leaves out the final state."""
    return lambda *inputs: function(*inputs, **options)[0]


def heads_first(function):
    """For the references that take the head before the time."""
    return lambda *inputs: function(*(each.transpose(1, 2) for each in inputs)).transpose(1, 2)


def powglu(x, y):
    base = torch.where(x > 0, x, 1)
    return torch.where(x > 0, base ** (3 / (base.sqrt() + 1)), x) * x.sigmoid() * y


def convolution(x, weight, bias):
    padded = F.pad(x.mT, (weight.shape[1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).mT


def kl_div(x, teacher, weight, teacher_weight):
    logs = F.linear(x, weight).log_softmax(-1), F.linear(teacher, teacher_weight).log_softmax(-1)
    return F.kl_div(*logs, reduction="batchmean", log_target=True)


def gated_delta_rule(q, k, v, g, beta):
    return naive_recurrent_gated_delta_rule(q, k, v, beta, g)[0]


torch.manual_seed(0)
x, y, weight, bias, target = randn(3, 40), randn(3, 40), randn(40), randn(40), randint(40, (3,))
tokens, heads, angles = randn(1, 5, 40), randn(1, 5, 2, 16), randn(5, 8)
short = partial(row, time=8)
by_row = partial(row, shape=(ROWS, range(1, 16_385)))  # the norms raise RuntimeError for rows over 64 KB

ACTIVATIONS = [
    short("elu_p1", activations.elu_p1, activations.ops.ELUPlusOneFunction.apply, x),  # on a CPU, plain torch
    short("logsigmoid", lambda x: F.logsigmoid(x), activations.logsigmoid, x),
    short("powglu", powglu, activations.powglu, x, y),
    short("sigmoid", lambda x: x.sigmoid(), activations.sigmoid, x),
    short("sigmoidglu", lambda x, y: x.sigmoid() * y, activations.sigmoidglu, x, y),
    short("swiglu", lambda x, y: F.silu(x) * y, activations.swiglu, x, y),
    short("swish", lambda x: F.silu(x), activations.swish, x),
    row(
        "swiglu_linear",
        lambda x, y, w, b: F.linear(F.silu(x) * y, w, b),
        activations.swiglu_linear,
        *(x, y, randn(7, 40), randn(7)),
    ),
    row("fused_gdn_gate", naive_gdn_gate, fused_gdn_gate, randn(1, 5, 2), randn(2), randn(2)),
    row("fused_kda_gate", naive_kda_gate, fused_kda_gate, heads, randn(2), randn(32)),
    row("fused_k_rwkv7", k_update_ref, fused_k_rwkv7, tokens, rand(1, 5, 40), weight),
]
NORMS = [
    by_row("l2norm", lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6), l2norm, x),
    by_row("layer_norm", layernorm.layer_norm_ref, layernorm.layer_norm, x, weight, bias),
    by_row("rms_norm", layernorm.rms_norm_ref, layernorm.rms_norm, x, weight, bias, y),
    by_row(
        "group_norm",
        partial(layernorm.group_norm_ref, num_groups=2),
        partial(layernorm.group_norm, num_groups=2),
        *(x, weight, bias),
    ),
    by_row("rmsnorm_fn", layernorm_gated.rms_norm_ref, layernorm_gated.rmsnorm_fn, x, weight, bias, y),
    by_row(
        "layer_norm_gated",
        lambda x, g, w, b: F.layer_norm(x, w.shape, w, b, 1e-6) * F.silu(g),
        fused_norm_gate.layer_norm_gated,
        *(x, y, weight, bias),
    ),
    by_row("softmax_fwd", lambda x: x.softmax(-1), softmax_fwd, x, backward=False),
]
LOSSES = [
    by_row(
        "cross_entropy_loss",
        lambda x, target: F.cross_entropy(x, target, reduction="none"),
        first(cross_entropy_loss),
        *(x, target),
    ),
    by_row(
        "fused_linear_cross_entropy_loss",
        lambda x, target, w: F.cross_entropy(F.linear(x, w), target),
        fused_linear_cross_entropy_loss,
        *(randn(3, 8), target, randn(40, 8)),
        fault="backward scales the saved gradients in place, so a second backward is wrong",
    ),
    by_row(
        "fused_kl_div_loss",
        kl_div,
        fused_kl_div_loss,
        *(randn(3, 8), randn(3, 8), randn(40, 8), randn(40, 8)),
        backward=["x", "weight"],
    ),
    row(
        "fused_grpo_loss",
        grpo_loss_torch,
        fused_grpo_loss,
        *(randn(2, 4, 40), -3 * rand(2, 3), randint(40, (2, 3)), randn(2)),
        backward=["logits"],
    ),
]
ALONG_TIME = [
    row(
        "causal_conv1d",
        convolution,
        first(causal_conv1d, activation="silu"),
        *(tokens, randn(40, 4), bias),
    ),
    row("token_shift", naive_token_shift, token_shift, tokens),
    row(
        "rotary_embedding",
        rotary_embedding_ref,
        rotary_embedding,
        *(heads, angles.cos(), angles.sin()),
        backward=["x"],
    ),
    row("chunk_global_cumsum", lambda x: x.cumsum(1), chunk_global_cumsum, heads, backward=False),
    row(
        "chunk_local_cumsum",
        lambda x: torch.cat([each.cumsum(1) for each in x.split(16, 1)], 1),
        partial(chunk_local_cumsum, chunk_size=16),
        randn(1, 20, 2),
        backward=False,
    ),
    row(
        "mean_pooling",
        lambda x: torch.stack([each.mean(1) for each in x.split(16, 1)], 1),
        partial(mean_pooling, chunk_size=16),
        randn(1, 20, 2, 8),
    ),
]


def sequences(names, length):
    k, gates = randn(1, length, 2, 16), F.logsigmoid(randn(1, length, 2, 16))
    tensors = {"q": randn_like(k), "k": F.normalize(k, dim=-1), "v": randn(1, length, 2, 8)}
    tensors |= {"gates": gates, "gate": gates[..., 0].clone(), "beta": rand(1, length, 2)}
    return [tensors[name] for name in names.split()]


def recurrent(kernel, reference, names, **keywords):
    return row(kernel.__name__, reference, first(kernel), *sequences(names, 5), **keywords)


def chunked(kernel, reference, names, **options):
    """The example is longer than one chunk."""
    return row(kernel.__name__, reference, first(kernel, **options), *sequences(names, 70), time=60)


decays = F.logsigmoid(randn(1, 5, 40))
RECURRENCES = [
    row("fused_recurrent_hgrn", first(naive_recurrent_hgrn), first(fused_recurrent_hgrn), tokens, decays),
    row("chunk_hgrn", first(naive_recurrent_hgrn), first(chunk_hgrn), tokens, decays, time=60),
    recurrent(ops.fused_recurrent_gla, first(naive_recurrent_gla), "q k v gates"),
    recurrent(ops.fused_recurrent_simple_gla, first(naive_recurrent_simple_gla), "q k v gate"),
    recurrent(ops.fused_recurrent_retention, heads_first(naive_retention), "q k v"),
    recurrent(ops.fused_recurrent_linear_attn, first(naive_recurrent_linear_attn), "q k v"),
    recurrent(ops.fused_recurrent_delta_rule, heads_first(first(delta_rule_recurrence)), "q k v beta"),
    recurrent(ops.fused_recurrent_kda, first(naive_recurrent_kda), "q k v gates beta", backward=False),
    chunked(ops.chunk_gla, first(naive_recurrent_gla), "q k v gates"),
    chunked(ops.chunk_simple_gla, first(naive_recurrent_simple_gla), "q k v gate"),
    chunked(ops.chunk_retention, heads_first(naive_retention), "q k v"),
    chunked(ops.chunk_linear_attn, first(naive_recurrent_linear_attn), "q k v", normalize=False),
    chunked(ops.chunk_gated_delta_rule, gated_delta_rule, "q k v gate beta"),
    chunked(ops.chunk_kda, first(naive_recurrent_kda), "q k v gates beta"),
    row("parallel_attn", first(naive_parallel_attn), ops.parallel_attn, *sequences("q k v", 5)),
    row(
        "parallel_forgetting_attn",
        naive_forgetting_attn,
        ops.parallel_forgetting_attn,
        *sequences("q k v gate", 5),
    ),
]


@pytest.mark.parametrize(
    ("reference", "kernel", "keywords"), ACTIVATIONS + NORMS + LOSSES + ALONG_TIME + RECURRENCES
)
def test(reference, kernel, keywords, device):
    ulpcheck.verify(reference, kernel, device=device, **keywords)
