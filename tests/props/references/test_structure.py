"""Offsets, lengths, permutations and page tables are drawn with their structure."""

import itertools

import pytest
import torch
from hypothesis import strategies as st

import ulpcheck
from tests.helpers import BRIEF, TO_THE_FIRST_FAILURE
from tests.props.references.conftest import fails, passes, seen_by
from ulpcheck.props import references
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.references.structures import PATTERNS, Segments
from ulpcheck.runs.jobs import jobs


def attend(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def packed(q, k, v, cu_seqlens, max_seqlen):
    spans = [slice(*each) for each in itertools.pairwise(cu_seqlens.tolist())]
    return torch.cat([attend(q[each], k[each], v[each]) for each in spans])


def packed_kernel(stops_at_an_empty_one=False, block=None):
    def kernel(q, k, v, cu_seqlens, max_seqlen):
        out = q * 0 + k * 0 + v * 0
        for start, end in itertools.pairwise(cu_seqlens.tolist()):
            if start == end and stops_at_an_empty_one:
                break
            end = min(end, start + max_seqlen) - (
                block is not None and (end - start) % block == 1 < end - start
            )
            out[start:end] = attend(q[start:end], k[start:end], v[start:end])
        return out

    return kernel


def of_packed():
    return *(torch.randn(16, 4) for _ in range(3)), torch.tensor([0, 8, 16], dtype=torch.int32), 8


@pytest.mark.thorough
def test_packed_attention_passes_with_no_warning():
    run = passes(packed, packed_kernel(), *of_packed())
    assert "drawn with their structure: cu_seqlens as offsets, max_seqlen as the longest" in run.notes
    assert not run.warnings


@pytest.mark.thorough
def test_a_fault_at_an_empty_segment_or_past_a_block_is_found_and_replays():
    failure = fails(packed, packed_kernel(stops_at_an_empty_one=True), *of_packed())
    assert not ulpcheck.replay(failure.token, packed_kernel(stops_at_an_empty_one=True), operator=packed)
    assert ulpcheck.replay(failure.token, packed_kernel(), operator=packed)
    fails(packed, packed_kernel(block=64), *of_packed(), budget=TO_THE_FIRST_FAILURE)


@pytest.mark.thorough
def test_a_kernel_may_refuse_empty_segments():
    def kernel(q, k, v, cu_seqlens, max_seqlen):
        assert cu_seqlens.diff().all(), "no empty sequence"
        return packed(q, k, v, cu_seqlens, max_seqlen)

    assert any("no empty sequence" in each for each in passes(packed, kernel, *of_packed()).warnings)


@pytest.mark.parametrize("pattern", dict.fromkeys(PATTERNS))
def test_drawn_offsets_are_valid(pattern):
    structure = Segments({"offsets": "offsets"}, ("x", 0))
    for total, count, seed in itertools.product([0, 1, 5, 64, 200], [1, 2, 7], range(8)):
        (offsets,) = structure.drawn({"x": (total,), "offsets": (count + 1,)}, pattern, Stream(seed)).values()
        assert (offsets[0], offsets[-1], len(offsets)) == (0, total, count + 1)
        assert (offsets[1:] >= offsets[:-1]).all()


def gathered(cache, pages, length):
    return cache[pages.long()].flatten(0, 1)[:length]


def decode(q, k_cache, v_cache, table, lengths):
    rows = zip(q, table, lengths.tolist(), strict=True)
    return torch.stack(
        [attend(x[None], gathered(k_cache, t, n), gathered(v_cache, t, n))[0] for x, t, n in rows]
    )


def decoding_kernel(last_page=lambda length: (length - 1) % 4 + 1, masks_values=True):
    def kernel(q, k_cache, v_cache, table, lengths):
        out = []
        for x, pages, length in zip(q, table, lengths.tolist(), strict=True):
            count = -(-length // 4)
            k, v = (gathered(each, pages, 4 * count) for each in (k_cache, v_cache))
            is_live = torch.arange(4 * count) < 4 * (count - 1) + last_page(length)
            weights = torch.where(is_live, k @ x / len(x) ** 0.5, -torch.inf).softmax(-1)
            out.append(weights @ (torch.where(is_live[:, None], v, 0) if masks_values else v))
        return torch.stack(out)

    return kernel


def of_paged():
    caches = torch.randn(7, 4, 5), torch.randn(7, 4, 5)
    return torch.randn(2, 5), *caches, torch.tensor([[0, 1, 2], [3, 4, 5]]).int(), torch.tensor([6, 11]).int()


def test_paged_decoding_passes_with_no_warning():
    run = passes(decode, decoding_kernel(), *of_paged(), backward=False)
    assert "drawn with their structure: lengths as lengths, table as a page table" in run.notes
    assert not run.warnings


def test_a_full_last_page_is_tried():
    failure = fails(decode, decoding_kernel(lambda length: length % 4), *of_paged(), backward=False)
    case = failure.report.failures[0].judgement.case
    assert (case.tensors["lengths"] % 4 == 0).any()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_one_page", [False, True])
def test_a_slot_that_nobody_wrote_holds_nan(is_one_page):
    one = (
        torch.randn(1, 5),
        torch.randn(1, 4, 5),
        torch.randn(1, 4, 5),
        torch.tensor([[0]]),
        torch.tensor([3]),
    )
    failure = fails(
        decode,
        decoding_kernel(masks_values=False),
        *(one if is_one_page else of_paged()),
        backward=False,
        budget=BRIEF,
    )
    assert "that the reference never reads hold no NaN" in str(failure)
    assert ulpcheck.replay(failure.token, decoding_kernel(), operator=decode)


def by_lengths(x, lengths):
    return (x * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]).sum(1) / lengths[:, None]


def by_sizes(x, weight, sizes):
    return torch.cat([part @ each for part, each in zip(x.split(sizes.tolist()), weight, strict=True)])


def scattered(x, order):
    return torch.zeros_like(x).index_put((order,), x)


def with_a_row_each(x, shift, offsets):
    return torch.cat([x[offsets[at] : offsets[at + 1]] + shift[at] for at in range(len(offsets) - 1)])


X = torch.linspace(-2, 2, 50).view(10, 5)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("reference", "example", "kinds", "is_valid"),
    [
        (
            by_lengths,
            (X.expand(3, 10, 5).clone(), torch.tensor([3, 3, 4])),
            "lengths as lengths",
            lambda x, lengths: ((lengths >= 1) & (lengths <= x.shape[1])).all(),
        ),
        (
            by_sizes,
            (X, X[:6].reshape(3, 5, 2), torch.tensor([3, 3, 4])),
            "sizes as sizes",
            lambda x, weight, sizes: sizes.sum() == len(x) and len(sizes) == len(weight),
        ),
        (
            scattered,
            (X, torch.tensor([3, 1, 0, 2, 9, 8, 4, 5, 7, 6])),
            "order as a permutation",
            lambda x, order: order.sort()[0].tolist() == list(range(len(x))),
        ),
        (
            with_a_row_each,
            (X, X[:2], torch.tensor([0, 4, 10])),
            "offsets as offsets",
            lambda x, shift, offsets: offsets[-1] == len(x) and len(offsets) == len(shift) + 1,
        ),
        (
            lambda x, offsets, positions: with_a_row_each(x, x.new_ones(len(offsets)), offsets),
            (X, torch.tensor([0, 4, 10]), torch.tensor([0, 1, 2, 3, 0, 1, 2, 3, 4, 5])),
            "offsets as offsets, positions as positions in segments",
            lambda x, offsets, positions: positions.tolist() == [i for n in offsets.diff() for i in range(n)],
        ),
    ],
    ids=["lengths", "sizes", "permutation", "a row each", "positions"],
)
def test_a_structure_varies_and_stays_valid(reference, example, kinds, is_valid):
    run, calls = seen_by(reference, *example, backward=False)
    assert f"drawn with their structure: {kinds}" in run.notes
    assert all(is_valid(*each) for each in calls)
    assert len({tuple(each[-1].tolist()) for each in calls}) > 4


def test_an_unknown_structure_stays_and_the_warning_names_the_remedy():
    def reference(x, offsets, codes):
        return with_a_row_each(x, x.new_ones(len(offsets)), offsets)

    (job,) = jobs(references.find(reference), example=(X, torch.tensor([0, 4, 10]), torch.tensor([40, -6])))
    (warning,) = [each for each in job.space.operator.notes if each.startswith("warning")]
    assert "offsets, codes" in warning
    assert "pass a Hypothesis strategy of examples as example=" in warning


@st.composite
def packed_examples(draw):
    sizes = draw(st.lists(st.integers(0, 9), min_size=1, max_size=5))
    offsets = torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32)
    return *(torch.randn(sum(sizes), 4) for _ in range(3)), offsets, max(sizes)


@pytest.mark.thorough
def test_a_failure_shrinks_among_the_strategys_examples():
    wrong = packed_kernel(stops_at_an_empty_one=True)
    failure = fails(packed, wrong, example=packed_examples(), budget=BRIEF, examples=30)
    assert len(failure.arguments["q"]) < 9  # of up to 45; which examples are drawn depends on Hypothesis
    assert ulpcheck.replay(failure.token, packed_kernel(), operator=packed)


def test_a_strategy_decides_the_integers_and_a_token_needs_none():
    assert not passes(packed, packed_kernel(), example=packed_examples()).warnings
    wrong = packed_kernel(stops_at_an_empty_one=True)
    failure = fails(packed, wrong, example=packed_examples(), examples=30)
    references._SEEN.clear()
    assert ulpcheck.replay(failure.token, wrong, operator=packed).verdict == "fail"
    assert ulpcheck.replay(failure.token, packed_kernel(), operator=packed).verdict != "fail"


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        (st.sampled_from([(X,), (X[0],)]), "differ in kind"),
        (st.sampled_from([(X,), (X.half(),)]), "differ in kind"),
        (st.nothing(), "gave no examples"),
        (st.integers(), "example must be a tuple"),
    ],
)
def test_a_bad_strategy_is_refused(strategy, words):
    with pytest.raises((ValueError, TypeError), match=words):
        passes(torch.sin, torch.sin, example=strategy)
