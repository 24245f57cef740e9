"""Which huge cases a kernel gets, within the memory that is free. Nothing large is allocated here."""

import math
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.cases.plan import Space
from ulpcheck.props.huge.case import UPSTREAM, HugeCase, HugeRecipe, build, plan_of
from ulpcheck.props.huge.verdicts import Result
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.process import machine

MOST_ELEMENTS = 2**40
# Beside a case's tensors: a worker that has loaded torch, and the 256 MiB that checking may take.
OVERHEAD = 512 * 2**20


def elements_for(dtype: str, wrap: int = 2**31) -> int:
    """Past a signed offset's reach, or an unsigned one's in half precision, by more than a stray block."""
    limit = wrap * (2 if dtypes.NUMPY[dtype].itemsize == 2 else 1)
    return limit + limit // 512 + 37


def check_shape(shape: object) -> None:
    sizes = shape if isinstance(shape, tuple) and all(type(n) is int and n > 0 for n in shape) else ()
    if not 0 < len(sizes) <= 8 or math.prod(sizes) > MOST_ELEMENTS:
        example = "such as 8192,52100, within 2^40 elements"
        raise BadValue(f"the shape must be 1 to 8 positive sizes, {example}; got {shape}")


def recipes(space: Space, kernel: Kernel, shape: Shape, seed: int) -> list[HugeRecipe]:
    """Each variant that the kernel can take, once."""
    operator, varied, found = space.operator, space.varied, list[HugeRecipe]()
    if given := [name for name in operator.tensors if space.fixed.get(name) is not None]:
        raise BadValue(f"huge cases build their own tensors, so {given[0]} can be fixed only as None")
    fixed = {name: value for name, value in space.fixed.items() if name in operator.options}
    settled, upstream = operator.defaults | fixed, "own" if space.backward else "none"
    for variant in plan_of(operator).variants(shape):
        extras = {name: value for name, value in variant.extras.items() if name in varied}
        options, wanted = {**extras, **fixed, **variant.options}, (*variant.optional, *kernel.always)
        passed = tuple(name for name in operator.tensors if name in wanted and name in varied)
        recipe = HugeRecipe(
            operator.name, shape, space.dtypes, variant.layout, options, passed, upstream, seed
        )
        takes_options = all(name in varied or x == settled[name] for name, x in variant.options.items())
        takes_tensors = variant.layout in space.layouts and set(variant.needs) <= set(passed)
        if takes_options and takes_tensors and recipe not in found:
            found.append(recipe)
    return found


def fitted(
    operator: Operator, recipe: HugeRecipe, budget: int, is_torchs: bool, may_share: bool
) -> tuple[HugeRecipe | None, list[Result]]:
    """As much of a case as fits, if any does, and a refusal for each direction that does not."""
    needed, refusals = needs(build(operator, recipe), is_torchs), []
    lacks_backward = needed["forward"] <= budget < needed.get("backward", 0)
    if lacks_backward and may_share and plan_of(operator).shares(recipe):
        return fitted(operator, replace(recipe, upstream="shared"), budget, is_torchs, may_share=False)
    for direction in [each for each in needed if needed[each] > budget]:
        message = f"it needs {size_text(needed[direction])}, and may use {size_text(budget)}"
        refusals.append(Result(recipe, direction, "refused", message, "memory"))
    if needed["forward"] > budget:
        return None, refusals
    return replace(recipe, upstream="none") if refusals else recipe, refusals


def needs(case: HugeCase, is_torchs: bool) -> dict[str, int]:
    """Bytes for each direction. What another's kernel holds beside its tensors cannot be known."""
    recipe, plan = case.source, plan_of(case.operator)
    tables = {name: each.shape for name, each in (case.expected(STANDARD) | case.tensors).items()}

    def size(name: str) -> int:
        dtype = case.tensors[name].dtype if name in case.tensors else dtypes.NUMPY[case.dtype_of(name)]
        return math.prod(case.full(tables[name])) * dtype.itemsize

    gradients = [GRADIENT + name for name in case.differentiated]
    forward = OVERHEAD + sum(size(name) for name in tables if name not in (UPSTREAM, *gradients))
    backward = OVERHEAD + sum(map(size, [*case.inputs, *gradients]))
    backward += size(UPSTREAM) if recipe.upstream == "own" else 0
    if is_torchs:  # it also makes the first tensor contiguous
        rows = math.prod(recipe.shape) // plan.width(recipe.shape, case.options)
        statistics = rows * plan.row_bytes(case.options)
        forward += statistics + size(case.first) * (plan.copies[0] + (recipe.layout != "contiguous"))
        backward += statistics + size(case.first) * plan.copies[1]
    return {"forward": forward, "backward": max(forward, backward)} if case.upstream else {"forward": forward}


def parse_size(size: str | int) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d*)?) *([kmgt]?)(i?b|)", str(size).strip().lower())
    if not match or not float(match[1]):
        raise BadValue(f"the memory limit must be a size such as 20GiB or 500MB, not {size!r}")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** ["", *"kmgt"].index(match[2]))


def size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def free_memory(device: torch.device) -> int:
    """In bytes. A device that cannot say is taken to share the host's memory."""
    backend = getattr(torch, device.type, None)
    if device.type != "cpu" and backend and hasattr(backend, "mem_get_info"):
        return int(backend.mem_get_info(device)[0])
    return machine.free_bytes()


def confine(device: torch.device, budget: int) -> None:
    """For a worker: past `budget` an allocation fails, and if the system must kill, it kills this first."""
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(budget / total, 1.0), device)
    if sys.platform != "linux":
        return
    import resource  # Windows has none

    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if device.type == "cpu":
        # The limit counts address space, of which each thread reserves a stack and an arena.
        reserved = psutil.Process().memory_info().data + torch.get_num_threads() * 2**24
        present, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if present == resource.RLIM_INFINITY or present > reserved + budget:
            resource.setrlimit(resource.RLIMIT_DATA, (reserved + budget, hard))
