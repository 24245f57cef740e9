"""Which huge cases a kernel gets, within the memory that is free. Nothing large is allocated here."""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.cases.plan import Space
from ulpcheck.props.huge.case import UPSTREAM, HugeCase, HugeRecipe, Variant, build, plan_of
from ulpcheck.props.huge.verdicts import Result
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.process import machine

MOST_ELEMENTS = 2**40
LAYOUTS = ("contiguous", "permuted", "channels_last")  # those with no gaps
# Beside a case's tensors: a worker that has loaded torch, and the 256 MiB that checking may take.
OVERHEAD = 512 * 2**20

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


class Fitted(NamedTuple):
    """As much of a case as fits, if any does, and a refusal for each direction that does not."""

    recipe: HugeRecipe | None
    refusals: list[Result]


def elements_for(dtype: str, wrap: int = 2**31) -> int:
    """Past a signed offset's reach, or an unsigned one's in half precision, by more than a stray block."""
    limit = wrap * (2 if dtypes.NUMPY[dtype].itemsize == 2 else 1)
    return limit + limit // 512 + 37


def check_shape(shape: object) -> None:
    is_valid = (
        isinstance(shape, tuple) and 0 < len(shape) <= 8 and all(type(n) is int and n > 0 for n in shape)
    )
    if not (is_valid and isinstance(shape, tuple) and math.prod(shape) <= MOST_ELEMENTS):
        raise BadValue(
            f"the shape must be 1 to 8 positive sizes, such as 8192,52100, within 2^40 elements; got {shape}"
        )


def recipes(space: Space, kernel: Kernel, shapes: list[Shape], seed: int) -> Iterator[HugeRecipe]:
    """Each variant that the kernel can take, once."""
    plan, seen = plan_of(space.operator), []
    for name, value in space.fixed.items():
        if name in space.operator.tensors and value is not None:
            raise BadValue(f"huge cases build their own tensors, so {name} can be fixed only as None")
    for shape in shapes:
        for variant in plan.variants(shape):
            recipe = _recipe(space, kernel, shape, variant, seed)
            if recipe and recipe not in seen:
                seen.append(recipe)
                yield recipe


def _recipe(space: Space, kernel: Kernel, shape: Shape, variant: Variant, seed: int) -> HugeRecipe | None:
    operator, varied = space.operator, space.varied
    options = {name: value for name, value in variant.extras.items() if name in varied}
    options |= {name: value for name, value in space.fixed.items() if name in operator.options}
    for name, value in variant.options.items():
        if name not in varied and value != options.get(name, operator.options[name].default):
            return None
        options[name] = value
    wanted = {*variant.optional, *kernel.always}
    optional = tuple(name for name in operator.tensors if name in wanted and name in varied)
    if variant.layout not in space.layouts or not set(variant.needs) <= set(optional):
        return None
    upstream = "own" if space.backward else "none"
    return HugeRecipe(
        operator.name, shape, dict(space.dtypes), variant.layout, options, optional, upstream, seed
    )


def fitted(operator: Operator, recipe: HugeRecipe, budget: int, is_torchs: bool, may_share: bool) -> Fitted:
    needed = needs(build(operator, recipe), is_torchs)

    def refusal(direction: str) -> Result:
        sizes = size_text(needed[direction]), size_text(budget)
        return Result(recipe, direction, "refused", "it needs {}, and may use {}".format(*sizes), "memory")

    if needed["forward"] > budget:
        return Fitted(None, [refusal(direction) for direction in needed])
    if needed.get("backward", 0) <= budget:
        return Fitted(recipe, [])
    if may_share and plan_of(operator).shares(recipe):
        shared = replace(recipe, upstream="shared")
        needed = needs(build(operator, shared), is_torchs)
        if needed["backward"] <= budget:
            return Fitted(shared, [])
    return Fitted(replace(recipe, upstream="none"), [refusal("backward")])


def needs(case: HugeCase, is_torchs: bool) -> dict[str, int]:
    """Bytes for each direction. What another's kernel holds beside its tensors cannot be known."""
    recipe = case.source

    def size(table: Shape, dtype: str) -> int:
        return math.prod(case.full(table)) * dtypes.NUMPY[dtype].itemsize

    given = {name: size(each.shape, each.dtype.name) for name, each in case.tensors.items()}
    made = {
        name: size(each.shape, case.dtype_of(name))
        for name, each in case.expected(STANDARD).items()
        if name not in given
    }
    scratch = plan_of(case.operator).scratch(recipe) if is_torchs else (0, 0)
    held = OVERHEAD + sum(given[name] for name in case.inputs)
    gradients = sum(made.pop(GRADIENT + name) for name in case.differentiated)
    needed = {"forward": held + sum(made.values()) + int(scratch[0] * given[case.first])}
    if recipe.upstream != "none":
        upstream = given[UPSTREAM] if recipe.upstream == "own" else 0
        backward = held + upstream + gradients + int(scratch[1] * given[case.first])
        needed["backward"] = max(backward, needed["forward"])
    return needed


def parse_size(size: str | int) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d*)?) *([a-z]*)", str(size).strip().lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise BadValue(f"the memory limit must be a size such as 20GiB or 500MB, not {size!r}")
    return int(float(match[1]) * _UNITS[match[2]])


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


def is_exhaustion(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "bad_alloc", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in phrases
    )
