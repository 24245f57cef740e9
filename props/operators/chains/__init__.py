"""chain: layers and views in a row, run by torch eagerly and through torch.compile."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ulpcheck.oracles import chains as oracle
from ulpcheck.oracles.chains import Stage
from ulpcheck.oracles.formats import FLOATS, Shape
from ulpcheck.oracles.parts import windows
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.operator import Accepts, Option, Reference, Sampling, Tensor
from ulpcheck.props.kernel.signature import Unsupported
from ulpcheck.props.operators.chains import plan
from ulpcheck.props.operators.layers import onednn
from ulpcheck.props.operators.shared import operator_for
from ulpcheck.props.process.torch_state import switched

Parameters = Sequence[torch.Tensor] | None

_MOST_STAGES = 16
# Each graph takes seconds, so the default audit compiles one: a lone pooling whose windows overhang.
_SAMPLE_SHAPE = (2, 8, 6, 5)
_SAMPLE_OPTIONS = {"kernel_size": 3, "stride": 2, "padding": 0, "ceil_mode": True, "count_include_pad": True}

_OWN: dict[str, Callable[..., torch.Tensor]] = {
    "reshape": torch.reshape,
    "permute": torch.permute,
    "slice": lambda x, dim, start, stop, step: x[(*[slice(None)] * (dim % x.ndim), slice(start, stop, step))],
    "concat": lambda x, dim, branch: torch.cat([x, getattr(F, branch)(x)], dim),
    "batch_norm": lambda x, weight=None, bias=None: F.batch_norm(x, None, None, weight, bias, training=True),
}


def run(input: torch.Tensor, stages: Sequence[Stage], parameters: Parameters = None) -> torch.Tensor:
    for stage in stages:
        function = _OWN[stage[0]] if stage[0] in _OWN else getattr(F, stage[0])
        input = function(input, **oracle.arguments(stage, parameters))
    return input


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(run, fullgraph=True, dynamic=False)


def _kernel(name: str, input: torch.Tensor, stages: Sequence[Stage], parameters: Parameters = None) -> Any:
    if input.is_cpu and input.element_size() == 2 and any(each[0] == "avg_pool3d" for each in stages):
        raise Unsupported("torch has no avg_pool3d in half precision on the CPU")
    is_sample = input.shape == _SAMPLE_SHAPE and stages == (("avg_pool2d", *_SAMPLE_OPTIONS.items()),)
    if name == "compiled-sample" and not is_sample:
        raise Unsupported("only `ulpcheck run chain` compiles more than one chain")
    return (run if name == "torch" else _compiled())(input, stages, parameters)


def _context(name: str) -> AbstractContextManager[None]:
    """NNPACK's transforms are not direct sums. With one thread, a buffer overrun is no race."""
    if name != "torch":
        _compiled()  # loads Dynamo before the call, so that the first one is watched too
    return switched(threads=1, nnpack=False)


def _references() -> Iterator[Reference]:
    kinds: dict[str, dict[str, Any]] = {"torch": {"isolate": True}}
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if shutil.which(compiler) and Path(sysconfig.get_path("include"), "Python.h").exists():  # for Inductor
        others = tuple(("cpu", dtype) for dtype in FLOATS if dtype != "float32")
        kinds["compiled"] = {"isolate": True, "slow": True}
        kinds["compiled-sample"] = {"devices": ("cpu",), "lacks": others}
    for name, traits in kinds.items():
        yield Reference(partial(_kernel, name), name, context=partial(_context, name), **traits)


def _are_stages(stages: Any) -> bool:
    def is_stage(stage: Any) -> bool:
        is_named = type(stage) is tuple and stage[:1] in [(name,) for name in oracle.VIEWS | oracle.LAYERS]
        return is_named and all(type(e) is tuple and len(e) == 2 and type(e[0]) is str for e in stage[1:])

    if not (type(stages) is tuple and 0 < len(stages) <= _MOST_STAGES and all(map(is_stage, stages))):
        return False
    positions = oracle.positions(stages)
    return positions == list(range(len(positions)))


def _walk(case: Case) -> Iterator[tuple[Stage, Shape, Shape]]:
    """Each stage with the shapes of its input and its output."""
    shape = case.tensors["input"].shape
    parameters = [array.shape for name, array in case.inputs.items() if name != "input"]
    for stage in case.options["stages"]:
        before, shape = shape, plan.shape_after(stage, shape, parameters)
        yield stage, before, shape


def _beginnings(case: Case) -> Iterator[tuple[str, Case]]:
    for count, (stage, _, shape) in enumerate(_walk(case), 1):
        stages, upstream = case.options["stages"][:count], GRADIENT + "output"
        kept = ["input", *(f"parameters[{position}]" for position in oracle.positions(stages))]
        tensors = {name: case.tensors[name] for name in kept}
        placements = {name: case.placement(name) for name in kept}
        if case.upstream:
            tensors[upstream] = np.resize(case.tensors[upstream], shape)
        beginning = replace(case, tensors=tensors, options={"stages": stages}, placements=placements)
        yield oracle.spelt(stage), beginning if count < len(case.options["stages"]) else case


def _counts_overhang(stage: Stage, shape: Shape) -> bool:
    """Whether it is an average that counts its padding, and whose last window reaches beyond that."""
    options = dict(stage[1:])
    counts_padding = options.pop("count_include_pad", True) and not options.pop("divisor_override", None)
    if not (stage[0].startswith("avg_pool") and counts_padding):
        return False
    slides = windows.slides(int(stage[0][-2]), **options)
    return any(s.covered(s.count(size)) > size for s, size in zip(slides, shape[-len(slides) :], strict=True))


def _stage_facts(case: Case, stage: Stage, input: Shape, output: Shape) -> dict[str, bool]:
    name, options = stage[0], dict(stage[1:])
    layers, risks = {name, options.get("branch")}, dict.fromkeys(onednn.RISKS, False)
    weight = f"parameters[{options.get('weight')}]"
    if name.startswith("conv"):
        risks = onednn.risks(name, input, case.tensors[weight].shape, output, options.get("stride", 1))
    return risks | {
        "has_windows": "conv" in name or "pool" in name,
        "has_pool": "pool" in name,
        "has_batch_norm": name == "batch_norm",
        "has_sigmoid": "sigmoid" in layers,
        "has_sigmoid_or_tanh": "sigmoid" in layers or "tanh" in layers,
        "batch_norm_of_one": name == "batch_norm" and input[0] == 1 and len(input) > 3,
        "strided_batch_norm_weight": name == "batch_norm" and weight in case.strided,
        "depthwise_conv3d": name == "conv3d" and 1 < options.get("groups", 1) == input[-4],
        "overhanging_average": _counts_overhang(stage, input),
    }


def _facts(case: Case) -> dict[str, Any]:
    """Its pattern of views, and whatever holds of any stage."""
    letters = "".join(name[0].upper() if name in oracle.VIEWS else "." for name, *_ in case.options["stages"])
    pattern = next((each for each in plan.PATTERNS if letters == ".".join(each) + "."), "")
    found = [_stage_facts(case, *each) for each in _walk(case)]
    return {"pattern": pattern} | {fact: any(each[fact] for each in found) for fact in found[0]}


_STAGES = Accepts(
    "a tuple of stages such as (('conv2d', ('weight', 0), ('stride', 2)), ('relu',)), "
    "which number their weights and biases from 0",
    _are_stages,
)
_ARGUMENTS = (Tensor("input"), Option("stages", _STAGES), Tensor("parameters", many=True))
_SAMPLE = plan.corner(_SAMPLE_SHAPE, "", "avg_pool", **_SAMPLE_OPTIONS)
_SAMPLING = Sampling(plan.plan_chain, (_SAMPLE, *plan.permuted_gradients(), *plan.patterns()), breadth=5)
_CHAIN = operator_for(oracle.chain, _ARGUMENTS, _SAMPLING, _facts, tuple(_references()))
OPERATORS = (replace(_CHAIN, beginnings=_beginnings),)
