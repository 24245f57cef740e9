"""A pass of `verify` means that a gross error would have shown, at every size that it ran."""

import json
import re
import runpy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from benchmarks.depth import kernels
from benchmarks.depth.problems import orthogonalised
from tests.compatibility.helpers import cli
from tests.helpers import TO_THE_FIRST_FAILURE, UNEXPLAINED, quick_first, verify
from ulpcheck import formula
from ulpcheck.props.search.budget import Meter, Share

HEADS = dict.fromkeys(["query", "key", "value"], (1, 1, 512, 64))


def scaled_back(x, factor):
    """The same values, whose gradient is so many times too large."""
    if x.requires_grad:
        x = x.view_as(x)
        x.register_hook(lambda gradient: gradient * factor)
    return x


def is_ordinary(x):
    return 0.9 < x.std() < 1.1 and x.abs().max() > 3


def half_operands(input, weight):
    return right(input.half().float(), weight.half().float()) if is_ordinary(input) else right(input, weight)


def right(input, weight):
    return F.linear(input, weight)


def one_row_off(input, weight):
    output = right(input, weight)
    if is_ordinary(input):
        output[-1] += 0.1 * (-1) ** torch.arange(output.shape[-1])
    return output


def failure(operator, kernel, budget=TO_THE_FIRST_FAILURE, **keywords):
    with pytest.raises(ulpcheck.Failure) as raised:
        verify(operator, kernel, budget, examples=0, **keywords)
    return raised.value


@pytest.mark.thorough
def test_a_gradient_5_percent_too_large_fails_at_512_keys():
    def kernel(query, key, value):
        return kernels.ATTENTION["fused"](query=scaled_back(query, 1.05), key=key, value=value)

    found = failure("scaled_dot_product_attention", kernel, dtype="bfloat16", shape=HEADS)
    assert "grad_query is wrong" in str(found)


@pytest.mark.thorough
def test_newton_schulz_is_seen_through_all_its_steps():
    pinned = {"dtype": "bfloat16", "shape": (16, 64), "backward": False}
    report = ulpcheck.verify(orthogonalised, lambda x: kernels.newton_schulz(x), examples=5, **pinned)
    assert report.resolution < 0.1
    found = failure(orthogonalised, lambda x: kernels.newton_schulz(x, (kernels.QUINTIC[0], 0, 0)), **pinned)
    assert "output is wrong" in str(found)


@pytest.mark.parametrize("kernel", quick_first([half_operands, one_row_off]))
def test_a_typical_failure_replays_from_its_token_its_file_and_its_script(kernel, tmp_path):
    found = failure("linear", kernel, shape={"input": (24, 8192), "weight": (24, 8192)}, backward=False)
    assert "fails the typical-error test" in str(found)
    for case in (found.token, found.path):
        assert [ulpcheck.replay(case, each).verdict for each in (kernel, right)] == ["fail", "pass"]
    for each, status in [(kernel, 1), (right, 0)]:
        cli("repro", found.path, "--kernel", f"{__name__}:{each.__name__}", "-o", tmp_path / "script.py")
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(tmp_path / "script.py")
        assert ended.value.code == status


def test_a_typical_failure_counts_only_if_it_recurs_on_fresh_values():
    pinned = {"shape": {"input": (24, 8192), "weight": (24, 8192)}, "backward": False}
    found = failure("linear", half_operands, UNEXPLAINED, **pinned)
    unlucky = found.report.failures[0].judgement.case.tensors["input"]

    def kernel(input, weight):
        return (half_operands if input.equal(torch.tensor(unlucky)) else right)(input, weight)

    assert verify("linear", kernel, UNEXPLAINED, examples=0, **pinned).verdict == "pass"


def test_a_default_run_goes_as_deep_as_training():
    report = ulpcheck.verify("linear", right, examples=0, backward=False)
    assert any(each.most >= 8192 and each.resolution < 1e-3 for each in report.runs[0].bands)
    assert "Resolution of output, by the terms of its longest sum: " in str(report)
    assert (
        ulpcheck.Report.from_json(json.loads(json.dumps(report.to_json()))).runs[0].bands
        == report.runs[0].bands
    )


@pytest.mark.thorough
def test_a_negated_gradient_does_not_pass_under_loose():
    def kernel(input):
        return F.layer_norm(scaled_back(input, -1 if input.shape[-1] >= 512 else 1), input.shape[-1:])

    with pytest.raises((ulpcheck.Failure, ulpcheck.Inconclusive)):
        verify(
            "layer_norm",
            kernel,
            TO_THE_FIRST_FAILURE,
            dtype="bfloat16",
            contract="loose",
            examples=0,
            shape=(2, None),
        )


def test_a_contract_that_admits_a_gross_error_at_some_sizes_gets_a_warning():
    def kernel(input):
        return F.rms_norm(input.float(), input.shape[-1:], eps=2.0**-23).to(input.dtype)

    settings = {"dtype": "bfloat16", "contract": "loose", "backward": False, "fixed": {"eps": 2.0**-23}}
    report = verify("rms_norm", kernel, examples=0, **settings)
    assert "warning: a gross error in output would not have been seen" in str(report)
    with pytest.raises(ulpcheck.Inconclusive, match="contract loose admits one, and"):
        verify("rms_norm", kernel, examples=0, shape=(1, 8192), **settings)


def test_a_blind_formula_says_where_why_and_what_to_do():
    @formula.operator(x="rows width")
    def lost(x):
        return (x + 1e9).sum(-1) - 1e9 * x.shape[-1]

    with pytest.raises(ulpcheck.Inconclusive) as raised:
        verify(lost, lambda x: x.sum(-1), shape=(4, 100), backward=False, examples=0)
    for words in ("longest sum has 100 terms", "its bound is", "pass a shape="):
        assert words in str(raised.value)


def test_skips_that_leave_only_trivial_cases_are_no_pass():
    def kernel(input):
        if input.shape[-1] > 1:
            raise ulpcheck.Unsupported
        return torch.ones_like(input)

    with pytest.raises(ulpcheck.Inconclusive, match="refused every case wider than 1"):
        ulpcheck.verify("softmax", kernel, backward=False, examples=0)


@pytest.mark.filterwarnings("ignore::ulpcheck.UncheckedWarning")
@pytest.mark.parametrize("work", [0, 5e5], ids=["no further case", "a few"])
def test_a_blind_size_with_no_time_for_plainer_cases_counts_as_not_reached(work, monkeypatch):
    @formula.operator(x="rows width")
    def lost(x):
        return (x + 1e5).sum(-1) - 1e5 * x.shape[-1]

    run = partial(verify, lost, lambda x: x.sum(-1), shape=(4, range(2, 5000)), backward=False, examples=0)
    with pytest.raises(ulpcheck.Inconclusive):
        run()
    began = {}
    monkeypatch.setattr(Meter, "begin", lambda meter, share: began.setdefault(share, meter.work))
    monkeypatch.setattr(Meter, "is_late", property(lambda x: x.work >= began.get(Share.BANDS, 1e99) + work))
    warnings = "\n".join(run().warnings)
    assert re.search(r"time ran out .* gross error in output would not .* has [\d,]+.* terms", warnings)
