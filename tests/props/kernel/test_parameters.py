"""A pass says so if the kernel has parameters that it did not check."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import verify


class LosesItsWeightsGradient(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))
        self.weight.register_hook(lambda gradient: gradient * torch.nan)

    def forward(self, x, normalized_shape):
        return F.rms_norm(x, normalized_shape) / self.weight


MODULE = LosesItsWeightsGradient()


def report(kernel, **keywords):
    return str(verify("rms_norm", kernel, shape=(3, 8), examples=0, **keywords))


@pytest.mark.parametrize(
    ("kernel", "name"),
    [(MODULE, "weight"), (MODULE.forward, "weight"), (lambda x: MODULE(x, (8,)), "one of shape (8,)")],
)
def test_the_report_names_unchecked_parameters(kernel, name):
    assert f"warning: the kernel's own parameters ({name}) were not checked" in report(kernel)


def test_there_is_no_warning_where_no_parameter_gets_a_gradient():
    def as_advised(x, weight):
        return torch.func.functional_call(norm, {"weight": weight}, x)

    norm, frozen = torch.nn.RMSNorm(8), LosesItsWeightsGradient().requires_grad_(False)
    assert "parameters" not in report(as_advised, fixed={"normalized_shape": (8,)})
    assert "parameters" not in report(frozen)
    assert "parameters" not in report(MODULE, backward=False)
