"""A failure says how bad it is and why: the worst leads, and no hint is better than a wrong one."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from benchmarks.zoo import FAULTY
from tests.compatibility.helpers import cli
from tests.helpers import UNEXPLAINED, quick_first, verify
from ulpcheck.props.search.evidence import Record, in_common

ATTENTION = "scaled_dot_product_attention"
ROWS = {"shape": (None, None), "layouts": "contiguous"}


def failure(*arguments, **keywords):
    with pytest.raises(ulpcheck.Failure) as raised:
        verify(*arguments, **{"examples": 10} | keywords)
    return raised.value


def leading(*arguments, **keywords):
    return failure(*arguments, **keywords).report.failures[0]


def at_worst(finding):
    got, exact = re.search(r"at worst: \S+(?: \d+\])? is (\S+) for (\S+),", finding.message).groups()
    return float(got), float(exact)


def one_pass(x):
    mean = x.mean(-1, keepdim=True)
    variance = (x * x).mean(-1, keepdim=True) - mean * mean
    return (x - mean) * torch.rsqrt(variance + 1e-5)


def misplaced_epsilon(x):
    return (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True, correction=0) + 1e-5)


def drops_its_tail(x):
    width = x.shape[-1]
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights[..., : width - (width > 1 and width % 16 == 1)].sum(-1, keepdim=True)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("examples", [3, 10])  # with few, an unusual form of normal values is most of them
@pytest.mark.parametrize(
    ("operator", "kernel"),
    [("layer_norm", one_pass), ("layer_norm", misplaced_epsilon), ("softmax", drops_its_tail)],
)
def test_a_fault_of_the_algorithm_is_not_blamed_on_half_precision(operator, kernel, examples):
    assert "float16" not in str(failure(operator, kernel, backward=False, examples=examples, **ROWS))


@pytest.mark.parametrize(
    "name",
    quick_first(
        ["pinned_layer_norm_backward_divides_by_block", "pinned_group_norm_variance_skips_first_element"]
    ),
)
def test_the_mild_forms_of_a_gross_error_are_not_blamed_on_half_precision(name):
    entry = FAULTY[name]
    raised = failure(entry.operator, entry.kernel, dtype="float16", examples=3, **entry.settings)
    assert raised.report.failures[0].rank == "gross"
    assert "behaves as if" not in str(raised)


def test_attention_that_is_too_large_is_not_blamed_on_its_scale():
    def kernel(query, key, value):
        return F.scaled_dot_product_attention(query, key, value) * 1.1

    assert "passes when" not in str(failure(ATTENTION, kernel, backward=False, examples=0))


def test_a_one_pass_variance_is_gross_and_its_subtraction_is_named():
    finding = leading("layer_norm", one_pass, backward=False, **ROWS)
    assert finding.rank in ("gross", "extreme")
    assert re.search(r"loses it at: (sub|rsqrt) \(at test_ranking.py:\d+\)", finding.message), finding.message


@pytest.mark.thorough
def test_a_bias_gradient_leads_with_its_thousands_of_rows_and_torchs_fault(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # each thread sums its own share, so the error depends on their number

    def layer_norm(x, weight, bias):  # as timm's LayerNorm calls it
        return F.layer_norm(x, weight.shape, weight, bias, 1e-5)

    raised = failure("layer_norm", layer_norm, dtype="bfloat16", **ROWS)
    finding = raised.report.failures[0]
    assert (finding.rank, raised.token) == ("gross", finding.token)
    assert "ordinary values reach it" in finding.message
    assert re.search(r"at worst: grad_bias\[\d+\] is 256 for \d{4,}", finding.message), finding.message
    assert "inherits torch's known fault layer-norm-sums-rows-in-half" in finding.message
    assert (
        ulpcheck.replay(finding.worst_token, layer_norm).ratio
        > ulpcheck.replay(finding.token, layer_norm).ratio
    )


def rms_norm_in_steps(x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


def test_squares_that_overflow_float16_lead_and_get_no_wider_contract():
    settings = {"dtype": "float16", "fixed": {"eps": 1e-6}, "backward": False, **ROWS}
    first, *others = failure("rms_norm", rms_norm_in_steps, **settings).report.failures
    assert first.rank in ("gross", "extreme")
    assert "passes when" not in first.message
    assert "mul (at test_ranking.py" in first.message
    assert "makes the first inf or NaN, in float16" in first.message
    assert [each.rank for each in others] == ["precision"]


def test_two_faults_are_two_findings_and_the_worse_one_is_carried():
    def slight(x):
        return x.softmax(-1) * 1.0001

    def both(x):
        return slight(x) if x.is_contiguous() else slight(x.contiguous()).roll(1, -1)

    raised = failure("softmax", both, backward=False)
    assert [each.rank for each in raised.report.failures] == ["gross", "precision"]
    assert "passes when: input is contiguous" not in raised.report.failures[1].message
    assert ulpcheck.replay(raised.token, both).ratio > 100 * ulpcheck.replay(raised.token, slight).ratio


def test_without_a_hint_the_evidence_is_given():
    def kernel(x):
        y = x.softmax(-1)
        if x.shape[-1] > 64 and x.shape[-1] % 64 == 1:
            y[..., -1] = -1
        return y

    message = leading("softmax", kernel, backward=False, **ROWS).message
    assert "fails: only the last element, when the width is 1 past a multiple of 64" in message


@pytest.mark.thorough
def test_rows_that_fail_for_their_values_are_not_called_a_region():
    def reference(x, weight):
        return weight * x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    def kernel(x, weight):
        return weight * x / (torch.sqrt(x.pow(2).mean(-1, keepdim=True)) + 1e-6)

    torch.manual_seed(1)
    with pytest.raises(ulpcheck.Failure) as raised:
        ulpcheck.verify(reference, kernel, example=(torch.randn(4, 64), torch.randn(64)), seed=1)
    assert "only in" not in str(raised.value)


def test_a_position_is_named_only_if_the_case_that_is_shown_has_it():
    first, second = (Record({}, {}, shape=(1000,), box=((at, at + 1),)) for at in (0, 1))
    assert in_common([first] * 3, [first] * 3, first) == "only the first element"
    assert in_common([first] * 3, [first] * 3, second) == ""


def test_a_nan_does_not_hide_a_tensors_range():
    x = torch.arange(20.0).masked_fill(torch.arange(20) == 1, torch.nan)
    with pytest.raises(ulpcheck.Failure, match="0 to 19, and NaN"):
        ulpcheck.check(lambda x: x.nan_to_num(), lambda x: 2 * x, example=x, backward=False)


def test_an_error_that_tritons_interpreter_wraps_is_placed_at_the_kernels_line():
    class InterpreterError(Exception):
        pass

    def interpreted(x):
        return x[0, 0, 0]

    def kernel(x):
        try:
            return interpreted(x)
        except IndexError as error:
            raise InterpreterError(repr(error)) from error

    with pytest.raises(ulpcheck.Failure, match=f"test_ranking.py:{interpreted.__code__.co_firstlineno + 1}"):
        ulpcheck.check(torch.exp, kernel, example=torch.ones(3))


def softmax_in_steps(x):
    weights = (x - x.amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True)


def gelu_in_steps(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


IN_STEPS = {
    "softmax": (softmax_in_steps, {}),
    "rms_norm": (rms_norm_in_steps, {"eps": 1e-6}),
    "gelu": (gelu_in_steps, {"approximate": "tanh"}),
    "silu": (lambda x: x * x.sigmoid(), {}),
}


@pytest.mark.parametrize("name", quick_first(IN_STEPS))
def test_bfloat16_steps_pass_eager_and_fail_it_with_a_gradient_two_percent_off(name, examples):
    kernel, fixed = IN_STEPS[name]
    settings = {"dtype": "bfloat16", "fixed": fixed, "layouts": "contiguous"}
    verify(name, kernel, contract="eager", shape=(None, range(1, 4097)), examples=examples, **settings)

    def two_percent_off(x):
        view = x.view_as(x)
        if view.requires_grad:
            view.register_hook(lambda g: g * 1.02)
        return kernel(view)

    wide = {"contract": "eager", "shape": (16, 4096), "examples": 0, **settings}
    assert "grad_input is wrong" in str(failure(name, two_percent_off, UNEXPLAINED, **wide))


@pytest.mark.parametrize("name", quick_first(["softmax", "silu"]))
def test_a_failure_that_eager_explains_says_so_first(name):
    message = leading(name, IN_STEPS[name][0], dtype="bfloat16", **ROWS).message
    assert message.splitlines()[1].startswith('  passes when: contract="eager"'), message
    assert "(at test_ranking.py:" in message


def test_an_approximate_tanh_is_named():
    def approximate(x):
        return x.tanh() * (1 + 2.0**-12 * (x.clamp(-9, 9) * 1000).sin())

    assert "tanh.approx" in str(failure("tanh", approximate, backward=False))
    verify("tanh", approximate, backward=False, contract=ulpcheck.Contract(special_ulps=4096), examples=0)


def test_only_the_chosen_ranks_fail_a_test(tmp_path, monkeypatch):
    (tmp_path / "mine.toml").write_text('fail_on = ["crash", "gross", "extreme"]')
    monkeypatch.setenv("ULPCHECK_SETTINGS", str(tmp_path / "mine.toml"))
    report = ulpcheck.verify("sigmoid", lambda x: x.sigmoid() * 1.0001, backward=False, examples=0)
    assert (report.verdict, report.failures) == ("pass", [])
    assert "fail_on in the settings leaves this rank out" in str(report)
    assert leading("sigmoid", lambda x: x.sigmoid() * 2, backward=False).rank == "gross"
    for text, words in [("[]", "no test could fail"), ('["gros"]', "did you mean 'gross'")]:
        (tmp_path / "mine.toml").write_text(f"fail_on = {text}")
        with pytest.raises(ValueError, match=words):
            ulpcheck.verify("sigmoid")


def remedy(name, *arguments, **keywords):
    """The keyword that the failure offers, which must then make the run pass."""
    offered = eval(re.search(rf"pass {name}=(\[.*?\]|{{.*?}})", str(failure(*arguments, **keywords)))[1])
    verify(*arguments, **keywords | {name: offered, "examples": 5})
    return offered


def test_the_remedy_for_an_overwritten_upstream_gradient_works():
    @ulpcheck.formula.operator(x="rows width")
    def two(x):
        return {"a": x * 2, "b": x * 3}

    def kernel(x):
        a = x * 2
        a.register_hook(lambda g: (g.clone(), g.zero_())[0]) if a.requires_grad else None
        return {"a": a, "b": x * 3}

    assert remedy("mutates", two, kernel, layouts="contiguous") == ["grad_a"]
    verify(two, kernel, mutates=["grad_output"], examples=0)
    with pytest.raises(ValueError, match="grad_a"):
        ulpcheck.verify(two, kernel, mutates=["grad_c"])


def test_the_remedy_for_an_in_place_module_works():
    assert "name it in mutates=" in str(failure("relu", torch.nn.ReLU(inplace=True)))
    verify("relu", torch.nn.ReLU(inplace=True), mutates=["input"], examples=5)


@pytest.mark.thorough
def test_the_remedy_for_an_option_that_is_refused_works():
    def kernel(x, target, label_smoothing=0.0):
        assert label_smoothing < 1
        return F.cross_entropy(x, target, label_smoothing=label_smoothing)

    keywords = {"examples": 40, "backward": False, **ROWS}
    assert "pass shape= or fixed=" in str(failure("cross_entropy", kernel, **keywords))
    verify("cross_entropy", kernel, fixed={"label_smoothing": 0.0}, **keywords)


def test_a_replay_with_no_kernel_says_whose_kernel_ran():
    token = failure("relu", torch.abs, backward=False).token
    assert "runs torch's own kernel" in cli("replay", token)


def attention(query, key, value, attn_mask=None, is_causal=False, *, hidden=-torch.inf, offset=False):
    scores = query @ key.mT * query.shape[-1] ** -0.5
    if is_causal:
        shape = scores.shape[-2:]
        attn_mask = torch.ones(shape, dtype=torch.bool).tril((shape[1] - shape[0]) * offset)
    if attn_mask is not None:
        is_hidden = ~attn_mask if attn_mask.dtype is torch.bool else attn_mask == -torch.inf
        scores = (scores if attn_mask.dtype is torch.bool else scores + attn_mask).masked_fill(
            is_hidden, -torch.inf
        )
        scores = scores.masked_fill(is_hidden.expand_as(scores).all(-1, keepdim=True), hidden)
    return scores.softmax(-1) @ value


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("how", "fixed"),
    quick_first(
        [
            ({"hidden": 0.0, "offset": True}, {"masked_rows": "mean", "causal_corner": "bottom_right"}),
            ({}, {"masked_rows": "nan"}),
            ({"hidden": 0.0}, {"masked_rows": "mean"}),
        ]
    ),
)
def test_attentions_conventions(how, fixed):
    def kernel(query, key, value, attn_mask=None, is_causal=False):
        return attention(query, key, value, attn_mask, is_causal, **how)

    settings = {"shape": dict.fromkeys(["query", "key"], (1, 1, range(1, 20), 8)), "examples": 30}
    ulpcheck.verify(ATTENTION, kernel, fixed=fixed, **settings)
    *others, (name, value) = fixed.items()
    assert f"{name} is {value!r}" in str(failure(ATTENTION, kernel, fixed=dict(others), **settings))


@pytest.mark.parametrize("seed", quick_first([0, 2, 4]))
def test_a_wrong_output_leads_the_wrong_gradients_that_come_with_it(seed):
    def reference(x, weight):
        return weight * x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    def kernel(x, weight):  # its gradient is NaN at zero, which the boundary cases find first
        return weight * x / (torch.sqrt(x.pow(2).mean(-1, keepdim=True)) + 1e-6)

    torch.manual_seed(0)
    with pytest.raises(ulpcheck.Failure, match=r"^reference: output"):
        ulpcheck.verify(reference, kernel, example=(torch.randn(4, 64), torch.randn(64)), seed=seed)


def test_mpmath_confirms_as_many_wrong_outputs_as_a_message_shows():
    def reference(x):
        return {f"y{n}": x * n for n in range(1, 13)}

    x = torch.tensor([1.5, 2.5])
    scores = ulpcheck.judge(reference, {"x": x}, reference(2 * x)).scores.values()
    assert all(each.failing for each in scores)
    assert [each.worst.oracle == "mpmath" for each in scores] == [True] * 10 + [False] * 2


def test_a_half_precision_sum_on_the_cpu_is_not_blamed_on_tf32():
    def attention(query, key, value):
        return (query @ key.mT).softmax(-1) @ value

    def head_by_head(query, key, value):  # autograd adds up value's gradients in bfloat16
        heads = [attention(each.float(), key.float(), value.float()) for each in query.split(1, 1)]
        return torch.cat(heads, 1).to(query.dtype)

    generator = torch.Generator().manual_seed(1)
    example = tuple(torch.randn(2, heads, 8, 8, generator=generator).bfloat16() for heads in (300, 1, 1))
    with pytest.raises(ulpcheck.Failure, match=r"behaves as if it (rounds|accumulates).* bfloat16"):
        ulpcheck.check(attention, head_by_head, example=example, contract=ulpcheck.Contract(reorders=False))


def truncated(x):
    return x + ((x.detach().contiguous().view(torch.int32) & -(2**13)).view(torch.float32) - x).detach()


def product_failure(run, kernel, draw=torch.randn):
    generator = torch.Generator().manual_seed(0)
    example = draw(64, 256, generator=generator), draw(256, 48, generator=generator)
    with pytest.raises(ulpcheck.Failure) as raised:
        run(lambda a, b: a @ b, kernel, example=example)
    return raised.value.report.failures[0]


@pytest.mark.parametrize(("run", "draw"), [(ulpcheck.verify, torch.randn), (ulpcheck.check, torch.rand)])
def test_operands_truncated_to_tf32_are_not_called_a_factor(run, draw):
    finding = product_failure(run, lambda a, b: truncated(a) @ truncated(b), draw)
    assert finding.rank == "precision"
    assert "behaves as if it multiplies in TF32" in finding.message


@pytest.mark.parametrize("run", [ulpcheck.verify, ulpcheck.check])
def test_a_factor_as_slight_as_truncation_is_still_named(run):
    finding = product_failure(run, lambda a, b: a @ b * 0.999)
    assert "0.999 times the exact value" in finding.message
    assert "TF32" not in finding.message


def test_a_slight_factor_with_no_matrix_product_is_named_on_any_values():
    example = torch.rand(16, 1024, generator=torch.Generator().manual_seed(0))
    with pytest.raises(ulpcheck.Failure, match=r"0\.99902 times the exact value"):
        ulpcheck.check(lambda x: x.mean(-1), lambda x: x.sum(-1) / 1025, example=(example,))
