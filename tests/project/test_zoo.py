"""The zoo through `verify`: no correct kernel fails, and no faulty one passes."""

import pytest

import ulpcheck
from benchmarks.zoo import CORRECT, FAULTY
from tests.helpers import TO_THE_FIRST_FAILURE, verify


def verified(entry, dtype, **keywords):
    return ulpcheck.verify(entry.operator, entry.kernel, dtype=dtype, **keywords | dict(entry.settings))


def some_of(entries, every):
    """The quick profile takes one in `every`; each family's own tests name the kernels that matter most."""
    return [
        pytest.param(entry, id=entry.name, marks=[pytest.mark.thorough] if number % every else [])
        for number, entry in enumerate(entries.values())
    ]


@pytest.mark.parametrize("entry", some_of(CORRECT, 60))
def test_a_correct_kernel_passes(entry, examples):
    dtypes = entry.dtypes if examples > 100 else entry.dtypes[:1]
    assert verified(entry, dtypes, examples=examples).ratio <= 1


@pytest.mark.sampled(2)
@pytest.mark.parametrize("entry", some_of(FAULTY, 21))
def test_a_faulty_kernel_fails(entry):
    with pytest.raises(ulpcheck.Failure) as caught:
        verify(entry.operator, entry.kernel, TO_THE_FIRST_FAILURE, dtype=entry.dtypes[0], **entry.settings)
    assert ulpcheck.replay(caught.value.token, entry.kernel).verdict == "fail"
