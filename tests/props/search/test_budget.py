"""A run stays within its budget of work and of the kernel's memory, and its few cases still cover much."""

import itertools
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests.helpers import TO_THE_FIRST_FAILURE, verify
from ulpcheck.props.cases.covering import Covering
from ulpcheck.props.search.budget import Budget

ATTENTION = "scaled_dot_product_attention"


@pytest.mark.parametrize("seed", range(5))
def test_every_pair_of_choices_soon_meets(seed):
    """Independent draws of these take about 50 cases."""
    covering, pairs = Covering(seed), set()
    for _ in range(24):
        traits = []
        for name in "abcde":
            traits.append((name, covering.pick(name, range(3), traits or [("first", None)])))
        pairs |= set(itertools.combinations(traits, 2))
    assert len(pairs) == 10 * 9


def test_a_value_that_is_listed_twice_comes_more_often():
    covering = Covering(0)
    counts = Counter(covering.pick("x", "aab", [("any", None)]) for _ in range(90))
    assert 55 <= counts["a"] <= 65


def test_less_work_gives_fewer_cases_and_says_so():
    less, more = (verify("tanh", budget=Budget(0, work)) for work in (1e6, 8e8))
    assert 4 <= less.cases < more.cases / 2
    assert "each case is so much work" in str(less)
    assert "each case is so much work" not in str(more)


def test_the_same_seed_gives_the_same_cases_where_the_work_runs_out():
    first, second = (verify("softmax", budget=Budget(work=2e7), seed=3).runs[0] for _ in range(2))
    assert first.samples == second.samples


@pytest.mark.thorough
def test_sizes_stop_growing_before_the_kernels_own_tensors_outgrow_memory():
    largest = 0

    def through_a_square(x):
        nonlocal largest
        largest = max(largest, x.shape[-1] ** 2)
        assert largest <= 2**28
        torch.empty(x.shape[-1], x.shape[-1], dtype=torch.uint8)
        return x * 2

    report = verify(
        lambda x: x * 2, through_a_square, Budget(0), example=(torch.randn(3, 8),), backward=False
    )
    assert largest > 2**20
    assert "the kernel would take too much memory" in str(report)


def test_the_first_failure_is_printed_before_it_is_shrunk(capsys):
    printed = []

    def kernel(x):
        printed.append(capsys.readouterr().out)
        return -x.tanh()

    with pytest.raises(ulpcheck.Failure):
        verify("tanh", kernel, backward=False)
    assert sum("output is wrong; looking into it" in each for each in printed) == 1


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", ["input", "weight", "bias"])
def test_each_tensor_is_misaligned_alone_where_vectors_divide_it(name):
    def kernel(input, weight, bias):
        tensors = {"input": input, "weight": weight, "bias": bias}
        is_dense = all(each.is_contiguous() for each in tensors.values()) and weight.numel() % 8 == 0
        misaligned = [key for key, each in tensors.items() if each.storage_offset() % 4]
        return F.layer_norm(input, weight.shape, weight, bias) + (is_dense and misaligned == [name])

    with pytest.raises(ulpcheck.Failure):
        verify("layer_norm", kernel, TO_THE_FIRST_FAILURE, examples=0, backward=False)


def test_a_head_of_a_fixed_size_leaves_room_for_many_keys():
    def kernel(query, key, value):
        is_decoding = query.shape[-2] == 1 and key.shape[-2] > 512 and key.shape[1] > 1
        return F.scaled_dot_product_attention(query, key, value) + is_decoding

    with pytest.raises(ulpcheck.Failure):
        verify(ATTENTION, kernel, TO_THE_FIRST_FAILURE, examples=0, backward=False)


def test_a_gradient_that_cancels_over_a_long_sum_is_no_blind_spot():
    def normalised(x, bias):
        return F.batch_norm(x + bias, None, None, training=True)

    example = torch.randn(8192, 2), torch.randn(2) / 64
    assert verify(normalised, normalised, example=example, shape="example", examples=0)
