import pytest
import torch

import ulpcheck
from tests.helpers import BRIEF, UNEXPLAINED, verify


@pytest.fixture(autouse=True)
def _the_same_examples():
    torch.manual_seed(0)


def passes(reference, kernel=None, *example, budget=BRIEF, **keywords):
    """The run, in which the reference was within its own bounds."""
    (run,) = verify(reference, kernel, budget, **{"example": example, **keywords}).runs
    assert not [note for note in run.notes if "excused" in note]
    return run


def fails(reference, kernel, *example, budget=UNEXPLAINED, **keywords):
    with pytest.raises(ulpcheck.Failure) as raised:
        verify(reference, kernel, budget, **{"example": example, **keywords})
    return raised.value


def seen_by(reference, *example, **keywords):
    """The arguments of each call of a kernel that is the reference."""
    calls = []

    def kernel(*arguments):
        calls.append([each.detach().clone() if torch.is_tensor(each) else each for each in arguments])
        return reference(*arguments)

    return passes(reference, kernel, *example, **keywords), calls


def with_gradient_times(x, factor):
    return x + (x - x.detach()) * (factor - 1)


def results_of(reference, **inputs):
    """The reference's own results and gradients."""
    leaves = {name: x.clone().requires_grad_() for name, x in inputs.items() if x.is_floating_point()}
    output = reference(**inputs | leaves)
    upstream = torch.randn_like(output)
    found = torch.autograd.grad(output, list(leaves.values()), upstream)
    outputs = {"output": output, **{f"grad_{name}": x for name, x in zip(leaves, found, strict=True)}}
    return inputs | {"grad_output": upstream}, outputs
