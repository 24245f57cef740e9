"""A kernel of the zoo beside its operator's plain reference."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.zoo import Entry, references
from benchmarks.zoo.entry import Kernel
from benchmarks.zoo.parts import widen

from .problem import Problem
from .zoo_examples import example_for


def zoo_problem(entry: Entry, dtype: str) -> Problem:
    example = example_for(entry, getattr(torch, dtype))
    reference, kernel = references.reference(entry.operator), entry.kernel
    if entry.operator == "adamw":
        reference = torch.no_grad()(reference)
    if entry.operator == "avg_pool3d":
        reference = _avg_pool3d
    if entry.operator == "group_norm" and "bias" in example and "weight" not in example:
        reference = _group_norm_with_bias
    if example.get("found_inf"):  # a skipped step changes nothing, so there would be no result to judge
        reference, kernel = _returning_params(reference), _returning_params(kernel)
    keywords = dict(entry.settings)
    if entry.operator.endswith("_backward"):  # nobody asks these kernels for a gradient
        keywords["backward"] = False
    # Against a reference, `fixed` can name a scalar argument, but no tuple and no operator's convention.
    scalars = [name for name, each in example.items() if isinstance(each, int | float | str)]
    fixed = {name: each for name, each in keywords.pop("fixed", {}).items() if name in scalars}
    if fixed:
        keywords["fixed"] = fixed
    return Problem(reference, kernel, example, keywords)


def _avg_pool3d(input: Tensor, **options: Any) -> Tensor:
    """torch has none for the 16-bit dtypes on a CPU."""
    return F.avg_pool3d(widen(input), **options).to(input.dtype)


def _group_norm_with_bias(input: Tensor, num_groups: int, bias: Tensor) -> Tensor:
    """torch's backward raises if there is a bias but no weight."""
    return F.group_norm(input, num_groups, torch.ones_like(bias), bias)


def _returning_params(step: Kernel) -> Kernel:
    @functools.wraps(step)
    @torch.no_grad()
    def stepped(**arguments: Any) -> list[Tensor]:
        step(**arguments)
        return [each.clone() for each in arguments["params"]]

    return stepped
