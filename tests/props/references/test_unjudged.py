"""Whatever is not judged is counted, and reaches the user as a warning or as an inconclusive run."""

import types
import warnings

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch import nn

import ulpcheck
from tests.helpers import verify
from tests.props.references.conftest import fails, passes
from ulpcheck.props.tracing.table import RULES


def inconclusive(reference, kernel, *example, **keywords):
    with pytest.raises(ulpcheck.Inconclusive) as raised:
        verify(reference, kernel, example=example, examples=5, **keywords)
    return str(raised.value)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("calls", torch.tensor(3))

    def forward(self, x, counts):
        self.mean.lerp_(x.mean(0), 0.1)
        self.calls += 1
        return x - self.mean


def overwriting(x, counts):
    counts += (x > 0).sum(0)
    return x.mul_(3)


def routed(x, counts):
    weights, experts = x.softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True), experts, counts[experts]


def partly_written(x, counts):
    buffer = torch.empty_like(x)
    buffer[1:] = x[1:]
    return buffer


REFERENCES = {
    "floats": lambda x, counts: (x.softmax(-1), x.sum()),
    "poles": lambda x, counts: (x.log(), 1 / x, (x * 40).exp()),
    "masks": lambda x, counts: (
        x.masked_fill(x > 1, -torch.inf),
        x.masked_fill(x > 0, -torch.inf).softmax(-1),
    ),
    "discrete": lambda x, counts: {
        "above": x * 3 > 3,
        "bins": (x * 2).floor().long(),
        "count": (x > 0).sum(),
    },
    "indices": lambda x, counts: (x.argmax(-1), x.argsort(-1), x.cummax(0).indices),
    "hidden ties": lambda x, counts: x.cumsum(-1).gather(-1, x.argmax(-1, keepdim=True)),
    "routed": routed,
    "fp8": lambda x, counts: ((x * 32768).to(torch.float8_e5m2), (x * 256).to(torch.float8_e4m3fnuz)),
    "half": lambda x, counts: (x.bfloat16() * 1000 + 1).sum(-1) - x.bfloat16().sum(-1) * 1000,
    "overwriting": overwriting,
    "buffers": Stateful(),
    "unwritten": partly_written,
}


def all_results(reference, x, counts):
    """By `judge`'s names, with whatever the call changes."""
    given = {"x": x.clone(), "counts": counts.clone()}
    own = Stateful() if isinstance(reference, nn.Module) else reference
    returned = own(**given)
    if not isinstance(returned, dict):
        returned = (
            {f"output.{at}": y for at, y in enumerate(returned)}
            if type(returned) is tuple
            else {"output": returned}
        )
    changed = dict(own.named_buffers()) if isinstance(own, nn.Module) else given if own is overwriting else {}
    return {name: each.clone() for name, each in (returned | changed).items()}


def grossly_changed(result, position):
    """By more than any element's size; an infinity, a NaN or a mask is turned into something else."""
    wide = result.double()
    old, changed = wide.flatten()[position], wide.clone().flatten()
    if result.dtype is torch.bool:
        changed[position] = 1 - old
    elif result.element_size() == 1:  # it would overflow
        changed[position] = 8 if not old.isfinite() or old <= 0 else -8
    else:
        changed[position] = old + 4 * wide.nan_to_num(0, 0, 0).abs().max() + 9 if old.isfinite() else 1
    return changed.reshape(result.shape).to(result.dtype)


@pytest.mark.sampled(12)
@pytest.mark.filterwarnings("ignore::ulpcheck.UncheckedWarning")
@pytest.mark.parametrize("kind", REFERENCES)
@hypothesis.settings(max_examples=max(hypothesis.settings().max_examples // 20, 2))
@hypothesis.given(seed=st.integers(0, 2**16), step=st.sampled_from([1, 0.5, 2**-20]))
def test_a_gross_change_of_any_one_element_fails_or_is_among_the_counted(kind, seed, step):
    """Coarse steps make ties, zeros and thresholds."""
    reference, generator = REFERENCES[kind], np.random.default_rng(seed)
    x = torch.tensor(np.round(generator.normal(size=(2, 4)) / step) * step, dtype=torch.float32)
    inputs = {"x": x, "counts": torch.tensor([5, 0, 2, 9])}
    results = all_results(reference, **inputs)
    right = ulpcheck.judge(reference, inputs, results)
    assert right.verdict != "fail"
    assert right.scores.keys() == results.keys()
    for name, result in results.items():
        changed = [results | {name: grossly_changed(result, at)} for at in range(result.numel())]
        missed = sum(ulpcheck.judge(reference, inputs, each).verdict != "fail" for each in changed)
        assert missed <= sum(right.unjudged.get(name, {}).values()), name


def test_a_plain_pass_gives_no_warning_and_is_true():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ulpcheck.UncheckedWarning)
        x = torch.randn(4, 8)
        report = verify(lambda x: x.softmax(-1), lambda x: x.softmax(-1), example=(x,), examples=5)
        assert report
        assert ulpcheck.judge("softmax", {"input": x}, {"output": x.softmax(-1)})
    assert not ulpcheck.judge("softmax", {"input": x}, {"output": x})
    assert not fails(lambda x: x * 2, lambda x: x, x).report


def test_an_inconclusive_judgement_is_false_and_says_why():
    with pytest.warns(ulpcheck.UncheckedWarning, match="no element of output was judged"):
        judgement = ulpcheck.judge(lambda x: x.log(), {"x": -torch.rand(9)}, {"output": torch.zeros(9)})
    assert (judgement.verdict, bool(judgement)) == ("inconclusive", False)


def test_judge_says_what_it_was_not_given_or_was_given_narrower():
    x, counts = torch.randn(2, 4), torch.zeros(4, dtype=torch.long)
    with pytest.warns(ulpcheck.UncheckedWarning, match="counts is changed in place") as caught:
        assert ulpcheck.judge(overwriting, {"x": x, "counts": counts}, {"output": (3 * x).bfloat16()})
    assert "output is judged as bfloat16, though the reference gives float32" in str(caught[0].message)
    assert caught[0].filename == __file__


def test_skipped_cases_are_a_warning_at_the_line_of_the_call():
    def kernel(x):
        if x.shape[-1] > 64:
            raise ulpcheck.Unsupported("too wide")
        return x * 2

    with pytest.warns(ulpcheck.UncheckedWarning, match=r"\d+ case\(s\) skipped: too wide") as caught:
        report = verify(lambda x: x * 2, kernel, example=(torch.randn(4, 8),), examples=0)
    assert caught[0].filename == __file__
    assert ulpcheck.Report.from_json(report.to_json()).warnings == report.warnings != []


def test_a_reference_with_no_kernel_is_no_silent_pass():
    with pytest.warns(ulpcheck.UncheckedWarning, match="no kernel was given"):
        passes(lambda x: x * 2, None, torch.randn(4))


def test_a_result_that_no_ordinary_case_judges_makes_the_run_inconclusive():
    def reference(x):
        return x * 2, (-x.abs()).sqrt()

    message = inconclusive(reference, lambda x: (x * 2, x * 0), torch.randn(4, 8), backward=False)
    assert "no element of output.1 was judged on ordinary values" in message
    assert "it has no finite value" in message


def test_cases_with_more_ties_than_can_be_followed_are_a_warning():
    def reference(x):
        return x.cumsum(-1).gather(-1, x.argmax(-1, keepdim=True))

    with pytest.warns(ulpcheck.UncheckedWarning, match="some cases were not run, since .* too many ways"):
        passes(reference, reference, torch.randn(4, 8))


def test_an_object_that_holds_tensors_makes_the_run_inconclusive():
    def reference(x, factor=3):
        return x * 2, types.SimpleNamespace(cache=[x * factor])

    message = inconclusive(lambda x: reference(x), lambda x: reference(x, 4), torch.randn(4))
    assert "output.1 is an object whose tensors are not judged" in message


def test_a_write_to_a_tensor_that_is_no_argument_makes_the_run_inconclusive():
    total = torch.zeros(())

    def reference(x):
        total.add_(x.detach().sum())
        own = torch.tensor([1.0, 1.0])
        own[0] = 2
        return x * own[0]

    assert "shape () that is no argument" in inconclusive(reference, lambda x: x * 2, torch.randn(4))
    passes(reference, lambda x: x * 2, torch.randn(4), mutates=["workspace"])


def test_an_attribute_that_the_reference_sets_is_a_warning():
    class Keeping(nn.Module):
        def forward(self, x):
            self.penalty = x.square().sum()
            return x * 2

    with pytest.warns(ulpcheck.UncheckedWarning, match="sets self.penalty, and the kernel sets none"):
        passes(Keeping(), lambda x: x * 2, torch.randn(4))


@pytest.mark.parametrize("error", [ZeroDivisionError, ValueError])
def test_an_error_of_ulpchecks_own_on_some_cases_makes_the_run_inconclusive(monkeypatch, error):
    rule = RULES["neg"]

    def broken(x):
        if x.shape[-1] > 64:
            raise error("a bug")
        return rule.function(x)

    monkeypatch.setitem(RULES, "neg", rule._replace(function=broken))
    message = inconclusive(lambda x: -x, lambda x: x * (-1 if x.shape[-1] <= 64 else 1), torch.randn(4, 8))
    assert "ulpcheck failed on a case that the reference takes" in message


def test_a_reference_whose_backward_always_raises_excuses_nothing():
    def reference(x):
        return x.sigmoid().mul_(2)

    passes(reference, lambda x: x.sigmoid() * 2, torch.randn(4, 8))
    fails(reference, lambda x: x.sigmoid() * (2 if x.shape[-1] < 64 else 3), torch.randn(4, 8))


def faulty(spoil):
    """A reference that is traced as x * 2, and whose own run is spoiled in its first element."""

    def reference(x):
        y = x * 2
        if torch.utils._python_dispatch._get_current_dispatch_mode() is None:
            y[0] = spoil
        return y

    return reference


@pytest.mark.filterwarnings("ignore::ulpcheck.UncheckedWarning")
@pytest.mark.parametrize(
    ("theirs", "mine", "verdict"),
    [
        (2.2, 1.9, "pass"),
        (2.2, 2.3, "fail"),
        (0.0, 0.0, "pass"),
        (0.0, 0.5, "pass"),
        (0.0, 3.5, "fail"),
        (1e30, -2.0, "fail"),
        (torch.nan, 0.0, "fail"),
        (torch.nan, torch.nan, "pass"),
        (torch.inf, torch.nan, "fail"),
    ],
)
def test_a_gross_error_is_excused_only_if_the_reference_shares_it(theirs, mine, verdict):
    output = torch.tensor([mine, 2, 2, 2])
    judgement = ulpcheck.judge(faulty(theirs), {"x": torch.ones(4)}, {"output": output})
    assert judgement.verdict == verdict
    assert ("1 excused in output" in str(judgement)) == (verdict == "pass")


CASES = """
import hypothesis, torch, ulpcheck

def kernel(x):
    if x.shape[-1] >= {refused}:
        raise ulpcheck.Unsupported("not this")
    return x * 2 * (1 if {is_right} or not (x == -100).any() else 0)

@hypothesis.settings(max_examples=40, deadline=None, derandomize=True)
@hypothesis.given(ulpcheck.cases(lambda x: x * 2, example=(torch.tensor([[1.0, -100, 3]]),)))
def test_it(case):
    case.check(kernel)
"""


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("refused", "is_right", "outcome", "said"),
    [
        (0, True, {"failed": 1}, "*Inconclusive*"),
        (4, True, {"passed": 1}, "*case(s) skipped: not this"),
        (2**30, False, {"failed": 1}, "*-100*"),
    ],
    ids=["all skipped", "some skipped", "wrong on the example"],
)
def test_a_hypothesis_test_keeps_the_same_account(pytester, refused, is_right, outcome, said):
    pytester.makepyfile(CASES.format(refused=refused, is_right=is_right))
    result = pytester.runpytest_inprocess()
    result.assert_outcomes(**outcome)
    result.stdout.fnmatch_lines([said])


def test_outside_pytest_a_skipped_case_warns_at_once(monkeypatch):
    monkeypatch.setattr("ulpcheck.settings.test", None)

    def kernel(x):
        raise ulpcheck.Unsupported("never")

    @hypothesis.settings(max_examples=3)
    @hypothesis.given(ulpcheck.cases("relu"))
    def check(case):
        case.check(kernel)

    with pytest.warns(ulpcheck.UncheckedWarning, match="skipped: never"):
        check()
