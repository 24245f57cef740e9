"""The ATen calls that are one direction of a built-in operator, and so have its bounds and known faults."""

from collections.abc import Mapping
from typing import Any

import torch

from ulpcheck.props import operators
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.layouts import Placement
from ulpcheck.props.cases.operator import flattened
from ulpcheck.props.records import schema
from ulpcheck.props.watching import dropout

_OUTPUT, _INPUT = ("output",), ("grad_input",)
_AFFINE, _HEADS = ("grad_input", "grad_weight", "grad_bias"), ("grad_query", "grad_key", "grad_value")
_ATTENTION = "scaled_dot_product_attention"
_BACKENDS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
_POOLS = {"max_pool{}d_with_indices": "max_pool{}d", "avg_pool{}d": "avg_pool{}d"}
_POOLS |= {"_adaptive_avg_pool{}d": "adaptive_avg_pool{}d"}

# For each: the operator, and its names for the first results.
CALLS: dict[str, tuple[str, tuple[str, ...]]] = {
    "mm": ("linear", _OUTPUT),
    "addmm": ("linear", _OUTPUT),
    "convolution": ("conv", _OUTPUT),
    "convolution_backward": ("conv", _AFFINE),
    "_fused_rms_norm": ("rms_norm", _OUTPUT),
    "_fused_rms_norm_backward": ("rms_norm", _AFFINE[:2]),
    **{f"{library}_batch_norm": ("batch_norm", _OUTPUT) for library in ("cudnn", "miopen")},
    **{f"{library}_batch_norm_backward": ("batch_norm", _AFFINE) for library in ("cudnn", "miopen")},
    **dict.fromkeys(["_fused_adamw_", "_fused_adam_"], ("adamw", ())),
    **{f"native_{name}_norm": (f"{name}_norm", _OUTPUT) for name in ("layer", "batch", "group")},
    **{f"native_{name}_norm_backward": (f"{name}_norm", _AFFINE) for name in ("layer", "batch", "group")},
    **{f"_{name}": (name, _OUTPUT) for name in ("softmax", "log_softmax")},
    **{f"_{name}_backward_data": (f"{name}_backward", _OUTPUT) for name in ("softmax", "log_softmax")},
    **{f"{name}_forward": ("nll_loss", _OUTPUT) for name in ("nll_loss", "nll_loss2d")},
    **{f"{name}_backward": ("nll_loss", _INPUT) for name in ("nll_loss", "nll_loss2d")},
    **{f"{name}_backward": (name, _INPUT) for name in ("gelu", "silu", "softplus")},
    **{f"_scaled_dot_product_{name}": (_ATTENTION, _OUTPUT) for name in _BACKENDS},
    **{f"_scaled_dot_product_{name}_backward": (_ATTENTION, _HEADS) for name in _BACKENDS},
    **{
        call.format(rank) + ending: (name.format(rank), results)
        for call, name in _POOLS.items()
        for rank in (2, 3)
        for ending, results in [("", _OUTPUT), ("_backward", _INPUT)]
    },
}
_SYNONYMS = {
    **dict.fromkeys(["grad_out", "grad_out_"], "grad_output"),
    "attn_bias": "attn_mask",
    "group": "num_groups",
    "train": "training",
    "epsilon": "eps",
    "exponential_average_factor": "momentum",
}
_BY_HEAD = ("query", "key", "value", "attn_mask", "grad_output", *_OUTPUT, *_HEADS)
_STATISTICS = ("running_mean", "running_var")
_STATES = ("exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")


def case_of(
    name: str, given: Mapping[str, Any], returned: Any, after: Mapping[str, Any]
) -> tuple[Case, dict[str, torch.Tensor]] | None:
    """With the results by name. `after` has the arguments that the call changed."""
    (kind, names), results = CALLS[name], returned if isinstance(returned, list | tuple) else [returned]
    outputs = {key: each for key, each in zip(names, results, strict=False) if each is not None}
    arguments = {_SYNONYMS.get(key, key): each for key, each in given.items()}
    if name == "_fused_adam_" and arguments["weight_decay"]:  # only without that is it AdamW
        return None
    if name.removesuffix("_backward") == "_scaled_dot_product_flash_attention":
        arguments["causal_corner"] = "bottom_right"
    if kind == "conv":
        kind += ("_transpose" if arguments["transposed"] else "") + f"{arguments['input'].ndim - 2}d"
    if not _translated(kind, arguments, outputs, after):
        return None
    if "grad_bias" in outputs and arguments.get("bias") is None:
        arguments["bias"] = torch.zeros_like(outputs["grad_bias"])
    operator = dropout.operator() if "kept" in arguments else operators.built_in()[kind]
    tensors = flattened({key: arguments.get(key) for key in [*operator.tensors, "grad_output"]})
    options = {key: each for key, each in arguments.items() if key in operator.options and each != []}
    case = Case(
        operator,
        {key: dtypes.as_array(key, each) for key, each in tensors.items()},
        schema.read_options(options, operator),
        dtypes.name_of(outputs.get("output", next(iter(tensors.values()))).dtype),
        {key: Placement(each.stride()) for key, each in tensors.items()},
    )
    return case, outputs


def _translated(
    kind: str, arguments: dict[str, Any], outputs: dict[str, Any], after: Mapping[str, Any]
) -> bool:
    """Into the operator's terms, in place. False if the call is not quite that operator."""
    is_backward = "output" not in outputs
    if kind == "linear":
        bias = arguments["input"] if "mat1" in arguments else None
        arguments.update(input=arguments.get("mat1", arguments["input"]), weight=arguments["mat2"].T)
        arguments.update(bias=bias)
        is_plain = bias is None or bias.shape == arguments["mat2"].shape[1:]
        return bool(is_plain and arguments.get("alpha", 1) == arguments.get("beta", 1) == 1)
    if kind == "adamw":
        outputs |= flattened({"params": after["input"], **{key: after[key] for key in _STATES}})
        arguments.update(params=arguments["input"], betas=(arguments["beta1"], arguments["beta2"]))
        arguments.update(step=int(arguments["state_steps"][0]))
        for name, plain in (("grad_scale", float), ("found_inf", bool)):  # a GradScaler's
            if (tensor := arguments.pop(name, None)) is not None:
                arguments[name] = plain(tensor.flatten()[0])
        return True
    if kind == "batch_norm":
        if is_backward and arguments.get("training", True):
            arguments.update(dict.fromkeys(_STATISTICS))
        outputs |= {key: after[key] for key in _STATISTICS if arguments[key] is not None and not is_backward}
    elif kind == "nll_loss":
        arguments["reduction"] = ("none", "mean", "sum")[arguments["reduction"]]
    elif kind == _ATTENTION:
        if "kept" in arguments:
            key = arguments["key"]
            for table in (arguments, outputs):
                table |= {n: dropout.last_group(table[n], key) for n in _BY_HEAD if table.get(n) is not None}
        arguments["enable_gqa"] = arguments["query"].shape[:-2] != arguments["key"].shape[:-2]
    elif kind.startswith("adaptive") and is_backward:
        arguments["output_size"] = arguments["grad_output"].shape[-int(kind[-2]) :]
    return "eps" in arguments or not kind.endswith("_norm")
