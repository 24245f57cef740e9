"""flag-gems' kernels against torch's. Run `pytest examples/outside/gems_kernels.py`, or choose some with -k.

It needs `pip install triton pyyaml sqlalchemy` and `pip install --no-deps flag-gems==5.0.2`.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gems import flag_gems, replaced
from table import ROWS, row
from torch import rand, randint, randn

import ulpcheck


def aten(names, function, *example, **keywords):
    """torch's function, with and without flag-gems' kernels of those names."""
    return row(names.split()[0], function, replaced(function, *names.split()), *example, **keywords)


def rotary(q, k, cos, sin):
    def rotated(x):
        first, second = x.chunk(2, -1)
        c, s = cos[:, None], sin[:, None]
        return torch.cat([first * c - second * s, second * c + first * s], -1)

    return rotated(q), rotated(k)


torch.manual_seed(0)
x, y, z, positive = randn(3, 40), randn(3, 40), randn(3, 40), rand(3, 40) + 0.1
weight, bias, target = randn(40), randn(40), randint(40, (3,))
images, channels = randn(2, 4, 5, 6), (randn(4), randn(4))
short = partial(aten, time=8)
by_row = partial(aten, shape=(ROWS, None))

MINUS_ONE = "exp(x) - 1 loses a small x"
PLUS_ONE = "log(1 + exp(x)) loses a small exp(x)"
STRIDES = "it ignores strides"

ELEMENTWISE = [
    short("acos", lambda x: x.acos(), x.tanh()),
    short("addcdiv", lambda x, y, z: x.addcdiv(y, z, value=0.5), x, y, positive),
    short("addcmul", lambda x, y, z: x.addcmul(y, z, value=0.5), x, y, z),
    short("atan2", lambda x, y: x.atan2(y), x, y),
    short("celu", lambda x: F.celu(x), x, fault=MINUS_ONE),
    short("clamp", lambda x: x.clamp(-1, 1), x),
    short("cos", lambda x: x.cos(), x),
    short("cosh", lambda x: x.cosh(), x),
    short("elu elu_backward", lambda x: F.elu(x), x, fault=MINUS_ONE),
    short("erf", lambda x: x.erf(), x),
    short("exp", lambda x: x.exp(), x),
    short("expm1", lambda x: x.expm1(), x, fault=MINUS_ONE),
    short("gelu gelu_backward", lambda x: F.gelu(x), x),
    short("glu glu_backward", lambda x: F.glu(x), x),
    short("hardsigmoid", lambda x: F.hardsigmoid(x), x, fault=STRIDES),
    short("hypot", lambda x, y: x.hypot(y), x, y),
    short("lerp_tensor", lambda x, y, z: x.lerp(y, z), x, y, positive),
    short("log", lambda x: x.log(), positive),
    short("log10", lambda x: x.log10(), positive),
    short("logaddexp", lambda x, y: x.logaddexp(y), x, y),
    short("logit", lambda x: x.logit(), x.sigmoid(), fault="a transposed input gives a scrambled output"),
    short("maximum", lambda x, y: x.maximum(y), x, y),
    short("pow_tensor_tensor", lambda x, y: x.pow(y), positive, y),
    short("relu threshold_backward", lambda x: x.relu(), x),
    short("rsqrt", lambda x: x.rsqrt(), positive),
    short("sigmoid sigmoid_backward", lambda x: x.sigmoid(), x),
    short("silu silu_backward", lambda x: F.silu(x), x),
    short("softplus", lambda x: F.softplus(x), x, fault=PLUS_ONE),
    short("tanh tanh_backward", lambda x: x.tanh(), x),
    short("true_divide", lambda x, y: x / y, x, positive),
    row(
        "log_sigmoid",
        lambda x: F.logsigmoid(x),
        flag_gems.log_sigmoid,
        x,
        backward=False,
        time=8,
        fault=PLUS_ONE,
    ),
    row("gelu_and_mul", lambda x, y: F.gelu(x) * y, flag_gems.gelu_and_mul, x, y, time=8),
    row("silu_and_mul", lambda x, y: F.silu(x) * y, flag_gems.silu_and_mul, x, y, time=8),
]
REDUCTIONS = [
    by_row("amax", lambda x: x.amax(-1), x),
    by_row("argmax", lambda x: x.argmax(-1), x),
    by_row("cumsum", lambda x: x.cumsum(-1), x),
    by_row("max_dim", lambda x: x.max(-1).values, x),
    aten("mean", lambda x: x.mean(), x),
    by_row("mean_dim", lambda x: x.mean(-1), x),
    by_row("prod_dim", lambda x: x.prod(-1), x),
    by_row("std", lambda x: x.std(-1), x),
    aten("sum", lambda x: x.sum(), x.half(), fault="it keeps its partial sums in the input's dtype"),
    aten("sum_dim", lambda x: x.sum(0), x),
    by_row(
        "var_mean",
        lambda x: torch.stack(torch.var_mean(x, -1)),
        x,
        fault="partial variances are merged by E[x^2] - mean^2",
        time=60,
    ),
    by_row("vector_norm", lambda x: torch.linalg.vector_norm(x, dim=-1), x),
    by_row("softmax softmax_backward", lambda x: x.softmax(-1), x),
    by_row("log_softmax log_softmax_backward", lambda x: x.log_softmax(-1), x),
    aten("avg_pool2d avg_pool2d_backward", lambda x: F.avg_pool2d(x, 2), images),
    aten(
        "embedding embedding_backward",
        lambda i, w: F.embedding(i, w),
        randint(3, (5,)),
        x,
        isolate=True,
        fault="backward ignores the strides of the indices and of the upstream gradient",
    ),
]
NORMS = [
    aten(
        "batch_norm batch_norm_backward",
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        images,
        *channels,
        fault="with no running statistics, it writes them into its input",
    ),
    aten(
        "group_norm group_norm_backward",
        lambda x, w, b: F.group_norm(x, 2, w, b),
        images,
        *channels,
        fault="a group whose size is no power of two takes in the next one's channels",
    ),
    aten(
        "layer_norm layer_norm_backward",
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        randn(2, 3, 40),
        weight,
        bias,
        isolate=True,
        fault="with three axes, backward takes the wrong rows and writes outside the weight's gradient",
    ),
    row(
        "instance_norm",
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        flag_gems.instance_norm,
        images,
        *channels,
    ),
    row(
        "rms_norm",
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-5),
        lambda x, w: flag_gems.rms_norm(x, w.shape, w),
        x,
        weight,
        shape=(ROWS, None),
    ),
    row(
        "skip_layer_norm",
        lambda x, y, w, b: F.layer_norm(x + y, w.shape, w, b),
        lambda x, y, w, b: flag_gems.skip_layer_norm(x, y, w.shape, w, b),
        *(x, y, weight, bias),
        backward=False,
        shape=(ROWS, None),
    ),
    by_row(
        "weight_norm_interface weight_norm_interface_backward",
        lambda v, g: torch._weight_norm(v, g),
        x,
        randn(3, 1),
    ),
]
LOSSES = [
    row(
        "cross_entropy_loss",
        lambda x, t: F.cross_entropy(x, t),
        flag_gems.cross_entropy_loss,
        x,
        target,
        shape=(ROWS, None),
        fault="backward raises if the logits are not contiguous",
    ),
    aten("mse_loss", lambda x, y: F.mse_loss(x, y), x, y),
    aten("nll_loss_forward nll_loss_backward", lambda x, t: F.nll_loss(x, t), x.log_softmax(-1), target),
]
PRODUCTS = [
    aten("addmm", lambda c, a, b: c.addmm(a, b), randn(3, 24), x, randn(40, 24)),
    aten("addmv", lambda c, a, b: c.addmv(a, b), randn(3), x, weight),
    aten("bmm", lambda a, b: a.bmm(b), randn(2, 3, 40), randn(2, 40, 24)),
    aten("dot", lambda a, b: a.dot(b), weight, bias, fault=STRIDES),
    aten("mm", lambda a, b: a.mm(b), x, randn(40, 24)),
    aten("mv", lambda a, b: a.mv(b), x, weight),
    row("outer", lambda a, b: a.outer(b), flag_gems.outer, randn(3), weight),
    aten(
        "conv2d",
        lambda x, w: F.conv2d(x, w),
        images,
        randn(7, 4, 3, 3),
        isolate=True,
        fault="a channels-last weight gets a scrambled gradient",
    ),
    row(
        "apply_rotary_pos_emb",
        rotary,
        flag_gems.apply_rotary_pos_emb,
        *(randn(1, 3, 2, 16), randn(1, 3, 2, 16), x[:, :8].cos(), x[:, :8].sin()),
        backward=False,
    ),
]


@pytest.mark.parametrize(
    ("reference", "kernel", "keywords"), ELEMENTWISE + REDUCTIONS + NORMS + LOSSES + PRODUCTS
)
def test(reference, kernel, keywords, device):
    ulpcheck.verify(reference, kernel, device=device, **keywords)
