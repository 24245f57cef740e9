from dataclasses import replace

import pytest
import torch

import ulpcheck
from ulpcheck.props.search import boundary, search


@pytest.fixture(autouse=True)
def _one_boundary_case_of_each_kind(monkeypatch, request):
    """But for the thorough profile, and for tests that ask for `every_boundary_case`."""
    torch.manual_seed(0)
    is_quick = (request.config.getoption("--hypothesis-profile") or "quick") == "quick"
    if is_quick and "every_boundary_case" not in request.fixturenames:
        monkeypatch.setattr(
            search, "boundary_sketches", lambda space: boundary.boundary_sketches(replace(space, brief=True))
        )


@pytest.fixture
def every_boundary_case():
    pass


def passes(reference, kernel=None, *example, **keywords):
    """The run, in which the reference was within its own bounds."""
    (run,) = ulpcheck.verify(reference, kernel, **{"example": example, "examples": 5, **keywords}).runs
    assert not [note for note in run.notes if "excused" in note]
    return run


def fails(reference, kernel, *example, **keywords):
    with pytest.raises(ulpcheck.Failure) as raised:
        ulpcheck.verify(reference, kernel, **{"example": example, "examples": 5, **keywords})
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
