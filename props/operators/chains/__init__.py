"""chain: layers and views in a row, run by torch eagerly and through torch.compile."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ulpcheck.oracles import chains as oracle
from ulpcheck.oracles import pooling
from ulpcheck.oracles.chains import Stage
from ulpcheck.oracles.formats import FLOATS, Shape
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.operator import (
    Accepts,
    Diagnosing,
    Operator,
    Option,
    Reference,
    Sampling,
    Tensor,
    declared,
)
from ulpcheck.props.kernel.signature import Unsupported
from ulpcheck.props.operators.chains.plan import (
    PATTERNS,
    blank,
    corner,
    patterns,
    permuted_gradients,
    plan_chain,
)
from ulpcheck.props.operators.layers import onednn
from ulpcheck.props.process.torch_state import switched

Parameters = Sequence[torch.Tensor] | None

_MOST_STAGES = 16

_OWN: dict[str, Callable[..., torch.Tensor]] = {
    "reshape": torch.reshape,
    "permute": torch.permute,
    "slice": lambda x, dim, start, stop, step: x[
        (slice(None),) * (dim % x.ndim) + (slice(start, stop, step),)
    ],
    "concat": lambda x, dim, branch: torch.cat([x, getattr(F, branch)(x)], dim),
    "batch_norm": lambda x, weight=None, bias=None: F.batch_norm(x, None, None, weight, bias, training=True),
}


def run(input: torch.Tensor, stages: Sequence[Stage], parameters: Parameters = None) -> torch.Tensor:
    for stage in stages:
        function = _OWN[stage[0]] if stage[0] in _OWN else getattr(F, stage[0])
        input = function(input, **oracle.arguments(stage, parameters))
    return input


def _refusing(runner: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    def kernel(input: torch.Tensor, stages: Sequence[Stage], parameters: Parameters = None) -> Any:
        if input.is_cpu and input.element_size() == 2 and any(each[0] == "avg_pool3d" for each in stages):
            raise Unsupported("torch has no avg_pool3d in half precision on the CPU")
        return runner()(input, stages, parameters)

    return kernel


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(run, fullgraph=True, dynamic=False)


_SAMPLE_SHAPE = (2, 8, 6, 5)
_SAMPLE_OPTIONS = {"kernel_size": 3, "stride": 2, "padding": 0, "ceil_mode": True, "count_include_pad": True}
_SAMPLE = corner("", "avg_pool", sizes=_SAMPLE_SHAPE, first=_SAMPLE_OPTIONS)


def _sample(input: torch.Tensor, stages: Sequence[Stage], parameters: Parameters = None) -> Any:
    """Each graph takes seconds, so the default audit compiles one: a lone pooling whose windows overhang."""
    if (input.shape, stages) != (_SAMPLE_SHAPE, (("avg_pool2d", *_SAMPLE_OPTIONS.items()),)):
        raise Unsupported("only `ulpcheck run chain` compiles more than one chain")
    return _compiled()(input, stages, parameters)


def _direct_sums() -> AbstractContextManager[None]:
    """NNPACK's transforms are not direct sums. With one thread, a buffer overrun is no race."""
    return switched(threads=1, nnpack=False)


@contextmanager
def _compiler() -> Iterator[None]:
    _compiled()  # loads Dynamo before the call, so that the first one is watched too
    with _direct_sums():
        yield


def _can_compile() -> bool:
    """Inductor needs a C++ compiler and Python's headers."""
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    return bool(shutil.which(compiler)) and Path(sysconfig.get_path("include"), "Python.h").exists()


def _references() -> Iterator[Reference]:
    yield Reference(_refusing(lambda: run), isolate=True, context=_direct_sums)
    if _can_compile():
        yield Reference(_refusing(_compiled), "compiled", isolate=True, context=_compiler, slow=True)
        others = tuple(("cpu", dtype) for dtype in FLOATS if dtype != "float32")
        yield Reference(_sample, "compiled-sample", context=_compiler, devices=("cpu",), lacks=others)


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
    parameters = [blank(array.shape) for name, array in case.inputs.items() if name != "input"]
    for stage in case.options["stages"]:
        before, shape = shape, oracle.apply(stage, blank(shape), parameters).shape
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
    if not stage[0].startswith("avg_pool") or not options.pop("count_include_pad", True):
        return False
    if options.pop("divisor_override", None):
        return False
    slides = pooling.slides(int(stage[0][-2]), **options)
    return any(s.covered(s.count(size)) > size for s, size in zip(slides, shape[-len(slides) :], strict=True))


def _onednn_risks(case: Case) -> dict[str, bool]:
    found = []
    for stage, input, output in _walk(case):
        if stage[0].startswith("conv"):
            options = dict(stage[1:])
            weight = case.tensors[f"parameters[{options['weight']}]"].shape
            found.append(onednn.risks(stage[0], input, weight, output, options.get("stride", 1)))
    return {risk: any(each[risk] for each in found) for risk in onednn.RISKS}


def _facts(case: Case) -> dict[str, Any]:
    walk = [(stage, shape) for stage, shape, _ in _walk(case)]
    names = [stage[0] for stage, _ in walk]
    layers = {*names, *(dict(stage[1:]).get("branch") for stage, _ in walk)}
    letters = "".join(name[0].upper() if name in oracle.VIEWS else "." for name in names)
    return {
        "pattern": next((each for each in PATTERNS if letters == ".".join(each) + "."), ""),
        "has_windows": any("conv" in name or "pool" in name for name in names),
        "has_pool": any("pool" in name for name in names),
        "has_batch_norm": "batch_norm" in names,
        "has_sigmoid": "sigmoid" in layers,
        "has_sigmoid_or_tanh": "sigmoid" in layers or "tanh" in layers,
        "batch_norm_of_one": any(stage[0] == "batch_norm" and x[0] == 1 and len(x) > 3 for stage, x in walk),
        **_onednn_risks(case),
        "depthwise_conv3d": any(
            stage[0] == "conv3d" and 1 < dict(stage[1:]).get("groups", 1) == x[-4] for stage, x in walk
        ),
        "overhanging_average": any(_counts_overhang(stage, shape) for stage, shape in walk),
    }


_STAGES = Accepts(
    "a tuple of stages such as (('conv2d', ('weight', 0), ('stride', 2)), ('relu',)), "
    "which number their weights and biases from 0",
    _are_stages,
)

OPERATORS = (
    Operator(
        "chain",
        oracle.chain,
        declared(oracle.chain, Tensor("input"), Option("stages", _STAGES), Tensor("parameters", many=True)),
        Sampling(plan_chain, (_SAMPLE, *permuted_gradients(), *patterns()), breadth=5),
        tuple(_references()),
        Diagnosing(_facts, _beginnings),
    ),
)
