"""A wrong kernel that names only what it must is a Failure of every operator, diagnosis and all."""

from inspect import Parameter, Signature

import pytest

import ulpcheck
from benchmarks.zoo.references import reference
from tests.helpers import UNEXPLAINED, verify
from ulpcheck.props import operators

# A chain has no optional option. Those that deal in codes have such kernels in their own zoo.
NAMES = [name for name, each in operators.built_in().items() if name != "chain" and not each.judging.decode]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_kernel_with_no_optional_argument_fails(name):
    required = operators.find(name).required

    def kernel(*arguments):
        if name != "adamw":  # whose kernel is wrong by doing nothing
            return reference(name)(*arguments) + 1

    kernel.__signature__ = Signature([Parameter(each, Parameter.POSITIONAL_ONLY) for each in required])
    with pytest.raises(ulpcheck.Failure, match=r"(is|are) wrong"):
        verify(name, kernel, UNEXPLAINED, examples=0, backward=False, layouts="contiguous")
