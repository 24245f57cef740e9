"""The zoo is what it claims to be, judged by torch in float64 and so independently of ulpcheck."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from torch import Tensor

from benchmarks.zoo import CORRECT, FAULTY, Entry
from benchmarks.zoo.adamw_faulty import state
from benchmarks.zoo.attention_faulty import heads
from benchmarks.zoo.later import SETS
from benchmarks.zoo.parts import normal
from benchmarks.zoo.references import reference

Arguments = dict[str, Any]
Results = dict[str, Tensor]

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

EVERY_FAULT = FAULTY | SETS["first"] | SETS["second"]
STATE = ("running_mean", "running_var", "params", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")
DIFFERENTIABLE = ("input", "weight", "bias", "tensors", "query", "key", "value")


def cast(value: Any, dtype: torch.dtype) -> Any:
    """A contiguous copy, since some of torch's kernels are wrong in other layouts."""
    if isinstance(value, dict):
        return {name: cast(item, dtype) for name, item in value.items()}
    if isinstance(value, list):
        return [cast(item, dtype) for item in value]
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().to(dtype).clone(memory_format=torch.contiguous_format)
    return value


def named_tensors(arguments: Arguments, names: tuple[str, ...]) -> Results:
    values = {name: arguments[name] for name in names if arguments.get(name) is not None}
    lists = {name: value if isinstance(value, list) else [value] for name, value in values.items()}
    return {f"{name}[{i}]": item for name, items in lists.items() for i, item in enumerate(items)}


def run(operator: str, kernel: Callable[..., Any], arguments: Arguments) -> Results:
    """The output, the updated state and, if there is a "grad_output", the gradients."""
    arguments = dict(arguments)
    upstream = None if operator.endswith("_backward") else arguments.pop("grad_output", None)
    names = ("input",) if operator in ("nll_loss", "cross_entropy") else DIFFERENTIABLE
    leaves = {} if upstream is None else named_tensors(arguments, names)
    for leaf in leaves.values():
        leaf.requires_grad_()
    output = kernel(**arguments)
    results = named_tensors(arguments, STATE) | ({} if output is None else {"output": output.detach()})
    if leaves:
        grads = torch.autograd.grad(output, list(leaves.values()), upstream)
        results |= {f"grad_{name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return results


def wrong(got: Results, exact: Results, dtype: torch.dtype, stored_steps: int = 0) -> list[str]:
    """The results that are off by more than an ulp of storage plus 100 ulps of the accumulator.

    `stored_steps` admits that many ulps of the largest element, for intermediates rounded to storage.
    """
    stored = torch.finfo(dtype)
    accumulated = torch.finfo(torch.promote_types(dtype, torch.float32))

    def close(value: Tensor, truth: Tensor) -> bool:
        size = truth.nan_to_num(0, 0, 0).abs()
        largest = size.max() if size.numel() else 0
        slack = (
            stored.eps * (size + stored.tiny) + (100 * accumulated.eps + stored_steps * stored.eps) * largest
        )
        same = (value == truth) | (value.isnan() & truth.isnan())
        return bool((same | ((value.double() - truth).abs() <= slack)).all())

    assert {name: (x.shape, x.dtype) for name, x in got.items()} == {
        name: (x.shape, dtype) for name, x in exact.items()
    }
    return [name for name in exact if not close(got[name], exact[name])]


def softmax_inputs(operator: str) -> Iterator[Arguments]:
    masked = normal(2, 300)
    masked[:, :260] = -math.inf
    for x, dim in [(normal(3, 37, 2), 1), (masked, -1), (normal(1), 0), (normal(0, 3), 1), (normal(), 0)]:
        if operator.endswith("_backward"):
            y = reference(operator.removesuffix("_backward"))(x, dim)
            yield {"grad_output": normal(*x.shape, seed=1), "output": y, "dim": dim}
        else:
            yield {"input": x, "dim": dim}


def loss_inputs(operator: str) -> Iterator[Arguments]:
    x, target, weight = normal(2, 40, 3), torch.tensor([[0, 39, 7], [7, 2, 1]]), normal(40).abs()
    for reduction in ("none", "sum", "mean"):
        yield {"input": x, "target": target, "weight": weight, "ignore_index": 7, "reduction": reduction}
    yield {"input": normal(3), "target": torch.tensor(2)}
    yield {"input": normal(2, 3), "target": torch.tensor([-100, -100])}
    yield {"input": normal(0, 3), "target": torch.zeros(0, dtype=torch.long)}
    yield {"input": torch.tensor([[-math.inf] * 40 + [0.0, 1.0]]), "target": torch.tensor([40])}
    if operator == "cross_entropy":
        yield {"input": x, "target": target, "weight": weight, "ignore_index": 7, "label_smoothing": 0.2}
        yield {"input": x, "target": x.flip(0).softmax(1), "weight": weight, "label_smoothing": 0.2}


def norm_inputs(operator: str) -> Iterator[Arguments]:
    groups = {"num_groups": 2} if operator == "group_norm" else {}
    shape = (4, 67) if operator in ("layer_norm", "rms_norm") else (4,)
    affine: Arguments = {"input": normal(3, 4, 67) + 2, "weight": normal(*shape), "eps": 0.01, **groups}
    affine |= {} if operator == "rms_norm" else {"bias": normal(*shape, seed=1)}
    yield affine | ({"normalized_shape": shape} if len(shape) == 2 else {})
    yield {"input": normal(1, 2, 3, 5) * 0.01, "eps": 1e-5, **groups}
    yield {"input": normal(0, 2, 3), **groups}
    if operator == "batch_norm":
        for training in (True, False):
            yield affine | {"running_mean": normal(4), "running_var": normal(4).abs(), "training": training}


def adamw_inputs(operator: str) -> Iterator[Arguments]:
    yield state((3, 5), (0,), ())()
    yield state(mode=1, bias_correction=False, maximize=True, grad_scale=8.0, eps=0.1)()
    yield state((2,), (3,), mode=1, amsgrad=True)()
    yield state(found_inf=True)()


def convolution_inputs(operator: str) -> Iterator[Arguments]:
    rank = int(operator[-2])
    x, weight = normal(2, 4, *(7, 6, 5)[:rank]), normal(4, 2, *(3, 2, 1)[:rank], seed=1)
    options = {"stride": (2, 1, 3)[:rank], "padding": (1, 0, 2)[:rank], "dilation": 2, "groups": 2}
    extra: Arguments = {"output_padding": 1} if "transpose" in operator else {}
    yield {"input": x, "weight": weight, "bias": normal(4), **options, **extra}
    yield {"input": x[:0], "weight": weight, "groups": 2}
    yield {"input": x[0], "weight": weight, "groups": 2} | ({} if extra else {"padding": "same"})


def linear_inputs(operator: str) -> Iterator[Arguments]:
    yield {"input": normal(2, 3, 37), "weight": normal(5, 37, seed=1), "bias": normal(5)}
    yield {"input": normal(1), "weight": normal(1, 1)}
    yield {"input": normal(0, 3), "weight": normal(2, 3)}
    yield {"input": normal(2, 0), "weight": normal(3, 0), "bias": normal(3)}


def pooling_inputs(operator: str) -> Iterator[Arguments]:
    rank = int(operator[-2])
    shape = (1, 2, *(6, 5, 4)[:rank])
    # Distinct in every format, since a tie's gradient may go either way.
    x = (normal(math.prod(shape)).argsort().view(shape) - 120) / 64
    if "adaptive" in operator:
        yield {"input": x, "output_size": (4, 7, 2)[:rank]}
        yield {"input": x[0], "output_size": 1}
        return
    yield {"input": x[0], "kernel_size": 2}
    yield {"input": x[:0], "kernel_size": 2}
    options = {"input": x, "kernel_size": 3, "stride": (2, 3, 1)[:rank], "padding": 1, "ceil_mode": True}
    yield dict(options)
    yield options | ({"dilation": 2} if "max" in operator else {"count_include_pad": False})


def attention_inputs(operator: str) -> Iterator[Arguments]:
    mask = normal(5, 70) > 0
    mask[0], mask[1, :40] = False, False
    yield heads(5, 70, attn_mask=mask)()
    yield heads(40, 35, (4, 2), is_causal=True, enable_gqa=True)()
    yield heads(2, 3, attn_mask=normal(2, 3), scale=0.3)()
    yield heads(0, 3)()


def concat_inputs(operator: str) -> Iterator[Arguments]:
    yield {"tensors": [normal(2, 3, 2), normal(2, 0, 2), normal(2, 1, 2, seed=1)], "dim": 1}
    yield {"tensors": [normal(2), normal(3, seed=1)], "dim": -1}


def activation_inputs(operator: str) -> Iterator[Arguments]:
    options: dict[str, Arguments] = {
        "gelu": {"approximate": "tanh"},
        "softplus": {"beta": 2.0, "threshold": 3.0},
    }
    yield {"input": normal(3, 9) * 3} | options.get(operator, {})
    yield {"input": torch.tensor([-200.0, -1.0, 0.5, 200.0])}
    yield {"input": normal(0)}


def plain_inputs(operator: str) -> Iterator[Arguments]:
    families = {
        "softmax|logsumexp": softmax_inputs,
        "loss|entropy": loss_inputs,
        "norm": norm_inputs,
        "adamw": adamw_inputs,
        "concat": concat_inputs,
        "conv": convolution_inputs,
        "linear": linear_inputs,
        "pool": pooling_inputs,
        "attention": attention_inputs,
        "": activation_inputs,
    }
    return next(inputs for pattern, inputs in families.items() if re.search(pattern, operator))(operator)


def test_every_operator_has_both_sides() -> None:
    assert {entry.operator for entry in CORRECT.values()} == {entry.operator for entry in FAULTY.values()}


@pytest.mark.parametrize("entry", EVERY_FAULT.values(), ids=list(EVERY_FAULT))
def test_fault_shows_on_its_witness(entry: Entry) -> None:
    assert entry.witness
    assert entry.description
    operator, dtype = entry.operator, getattr(torch, entry.dtypes[0])
    exact = run(operator, reference(operator), cast(entry.witness(), torch.float64))
    faults = wrong(run(operator, entry.kernel, entry.witness()), exact, dtype)
    assert faults
    if "grad_output" in entry.witness() and not operator.endswith("_backward"):
        assert "output" not in faults
    # Rounding does not explain the error if torch, accumulating as usual, stays within the same slack.
    control = run(
        operator, reference(operator), cast(entry.witness(), torch.promote_types(dtype, torch.float32))
    )
    assert not wrong(cast(control, dtype), exact, dtype)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("entry", CORRECT.values(), ids=list(CORRECT))
def test_correct_kernel_agrees_with_torch(entry: Entry) -> None:
    operator = entry.operator
    for case in plain_inputs(operator):
        output = run(operator, reference(operator), cast(case, torch.float64)).get("output")
        if output is not None:
            case.setdefault("grad_output", normal(*output.shape, seed=9))
        for dtype in (getattr(torch, name) for name in entry.dtypes):
            exact = run(operator, reference(operator), cast(cast(case, dtype), torch.float64))
            assert not wrong(run(operator, entry.kernel, cast(case, dtype)), exact, dtype, stored_steps=4)
