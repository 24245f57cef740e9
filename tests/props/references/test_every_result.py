"""Each kind of result is judged: a wrong kernel fails, beside a correct one that passes."""

import dataclasses
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ulpcheck
from tests.helpers import verify
from tests.props.references.conftest import fails, passes, seen_by, with_gradient_times


def wrong(failure):
    """The results that its first line calls so."""
    return re.match(r"\w+: (.*?) (is|are) wrong", str(failure))[1].split(", ")


def of_example(reference, kernel, *example):
    inputs = dict(zip(reference.__code__.co_varnames, example, strict=False))
    found = kernel(*example)
    outputs = (
        {f"output.{at}": x for at, x in enumerate(found)} if isinstance(found, tuple) else {"output": found}
    )
    return ulpcheck.judge(reference, inputs, outputs)


# The example


def masked_loss(x, y):
    return torch.where(y == -100, 0.0, (x - y) ** 2)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("rows", [6, 1200])
def test_the_example_is_the_first_case_and_its_failure_replays(rows):
    x, y = torch.randn(rows, 8), torch.randn(8, rows).T
    y[3:] = -100
    _, calls = seen_by(masked_loss, x, y, shape="example")
    assert all(map(torch.equal, calls[0], (x, y)))
    assert calls[0][1].stride() == y.stride()

    def kernel(x, y):
        return (x - y) ** 2

    failure = fails(masked_loss, kernel, x, y, shape="example")
    assert "<example values" in str(failure)
    assert failure.path.name in failure.report.failures[0].command
    for case in (failure.token, failure.path):
        assert ulpcheck.replay(case, kernel).verdict == "fail"
        assert ulpcheck.replay(case, masked_loss)


def test_a_token_that_lacks_its_values_is_not_rebuilt_from_another_example():
    x, y = torch.randn(1200, 8), torch.full((1200, 8), -100.0)
    failure = fails(masked_loss, lambda x, y: (x - y) ** 2, x, y, shape="example")
    passes(masked_loss, masked_loss, x + 1, y, shape="example")
    with pytest.raises(ValueError, match="replay the case file"):
        ulpcheck.replay(failure.token, masked_loss)


@pytest.mark.parametrize("keywords", [{"values": {"x": (0, 1)}}, {"shape": (None, range(8, 17))}])
def test_an_example_that_the_keywords_rule_out_is_not_run(keywords):
    x = torch.randn(3, 5)
    _, calls = seen_by(lambda x: x * 2, x, **keywords)
    assert not any(each.shape == x.shape and torch.equal(each, x) for (each,) in calls)


# Constants that are not finite


def causal(x, fill=-torch.inf, diagonal=1):
    return x.masked_fill(torch.ones(x.shape[-2:], dtype=torch.bool).triu(diagonal), fill)


MASKED = {
    "masked_fill": lambda x, m: x.masked_fill(m, -torch.inf),
    "where": lambda x, m: torch.where(m, torch.tensor(-torch.inf), x),
    "added": lambda x, m: x + torch.zeros_like(x).masked_fill(m, -torch.inf),
    "full": lambda x, m: torch.where(m, torch.full_like(x, -torch.inf), x),
}


@pytest.mark.parametrize("fill", [0.0, -1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("spelling", MASKED)
def test_a_masks_infinity_must_be_matched(spelling, fill):
    x, m = torch.randn(6, 7), torch.randn(6, 7) > 0
    assert of_example(MASKED[spelling], MASKED["masked_fill"], x, m).unjudged == {}
    assert of_example(MASKED[spelling], lambda x, m: x.masked_fill(m, fill), x, m).verdict == "fail"


def test_a_kernel_with_no_causal_mask_or_a_late_one_fails():
    def reference(x):
        return causal(x)

    x = torch.randn(6, 7)
    passes(reference, lambda x: x + causal(torch.zeros_like(x)), x, backward=False)
    fails(reference, lambda x: x * 1, x, backward=False)
    fails(reference, lambda x: causal(x, diagonal=2), x)


def test_a_constant_is_followed_through_later_calls_and_may_be_nan():
    def log_probabilities(x):
        return causal(x).log_softmax(-1)

    def padded(x):
        return F.pad(x, (0, 2), value=torch.nan)

    x = torch.randn(6, 7)
    for reference in (log_probabilities, padded):
        assert of_example(reference, reference, x).unjudged == {}
        assert of_example(reference, lambda x, own=reference: own(x).nan_to_num(), x).verdict == "fail"


def test_a_pole_and_a_row_that_is_all_masked_stay_outside_the_domain_and_are_counted():
    def reference(x, m):
        return x.masked_fill(m, -torch.inf).softmax(-1), x.log()

    x, m = torch.rand(20, 5) + 1, torch.zeros(20, 5, dtype=torch.bool)
    x[0, :2], m[1] = torch.tensor([0.0, -1.0]), True
    judgement = of_example(reference, lambda x, m: tuple(y.nan_to_num() for y in reference(x, m)), x, m)
    assert judgement
    assert judgement.unjudged == {
        "output.0": {"it has no finite value": 5},
        "output.1": {"it has no finite value": 2},
    }


def test_a_mask_among_the_inputs_does_not_come_out_as_nan():
    def reference(x, bias):
        return x + bias

    x, bias = torch.randn(6, 7), causal(torch.zeros(6, 7))
    assert of_example(reference, reference, x, bias)
    assert of_example(reference, lambda x, bias: x + bias + 0 * bias, x, bias).verdict == "fail"


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz], ids=str)
def test_an_fp8_cast_overflows_as_torchs_does_or_saturates(dtype):
    def reference(x):
        return x.to(dtype)

    def saturating(x):
        return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)

    def zeroing(x):
        return torch.where(reference(x).float().isfinite(), x, 0).to(dtype)

    x = torch.tensor([1.0, 2, 7e4, -1e5])
    verdicts = [of_example(reference, each, x).verdict for each in (reference, saturating, zeroing)]
    assert verdicts == ["pass", "pass", "fail"]
    if dtype is torch.float8_e5m2:
        passes(reference, saturating, torch.randn(4, 8), backward=False)
        fails(reference, zeroing, torch.randn(4, 8), backward=False)


# Ties


def last_argmax(x):
    return x.shape[-1] - 1 - x.flip(-1).argmax(-1)


def last_top(x, k=2):
    indices = x.shape[-1] - 1 - x.flip(-1).sort(dim=-1, descending=True, stable=True).indices[..., :k]
    return x.gather(-1, indices), indices


def test_a_tied_index_is_one_of_the_tied_ones():
    def summed(x):
        return ((x == x.amax(-1, keepdim=True)) * torch.arange(x.shape[-1])).sum(-1)

    passes(lambda x: x.argmax(-1), last_argmax, torch.randn(6, 8))
    fails(lambda x: x.argmax(-1), summed, torch.randn(6, 8))


TOP = {
    "topk": lambda x: x.topk(2).indices,
    "narrowed": lambda x: x.topk(2).indices.to(torch.int32),
    "argsort": lambda x: x.argsort(-1, descending=True)[..., :2].contiguous(),
    "transposed": lambda x: x.T.topk(2, 0).indices.T,
}


@pytest.mark.parametrize("spelling", TOP)
@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ([7, 2], "pass"),
        ([1, 5], "pass"),
        ([1, 1], "fail"),
        ([2, 2], "fail"),
        ([0, 1], "fail"),
        ([1, 8], "fail"),
    ],
)
def test_a_top_k_has_no_repeats(spelling, answer, verdict):
    x = torch.tensor([[1.0, 3, 3, 3, 3, 3, 3, 3]])
    assert of_example(TOP[spelling], lambda x: torch.tensor([answer]), x).verdict == verdict


def test_a_top_k_that_repeats_a_tied_index_fails_a_search():
    def by_matching(x):
        return (x.unsqueeze(-2) == x.topk(2).values.unsqueeze(-1)).int().argmax(-1)

    passes(TOP["topk"], lambda x: last_top(x)[1], torch.randn(6, 8))
    fails(TOP["topk"], by_matching, torch.randn(6, 8))


def test_a_stable_sort_has_one_answer():
    def reference(x):
        return x.sort(dim=-1, descending=True, stable=True).indices

    x = torch.tensor([[1.0, 3, 3, 2]])
    assert of_example(reference, reference, x)
    assert of_example(reference, lambda x: last_top(x, 4)[1], x).verdict == "fail"


def test_the_other_results_follow_the_kernels_own_indices():
    def route(x, table):
        weights, experts = x.softmax(-1).topk(2, sorted=False)
        return weights * table[experts], experts.int()

    def kernel(x, table, of_table=lambda x: last_top(x)[1]):
        weights, experts = (each.flip(-1) for each in last_top(x.softmax(-1)))
        return weights * table[of_table(x).flip(-1)], experts.int()

    x, table = torch.randn(5, 8).round(), torch.randn(8)
    x[0] = 0
    assert of_example(route, kernel, x, table).unjudged == {}
    first = partial(kernel, of_table=lambda x: x.sort(dim=-1, descending=True, stable=True).indices[..., :2])
    assert of_example(route, first, x, table).verdict == "fail"


def test_a_gradient_goes_where_the_kernels_own_index_says():
    def elsewhere(x):
        return x.sort(dim=-1, descending=True, stable=True).values[..., :2], last_top(x)[1]

    passes(lambda x: tuple(x.topk(2)), last_top, torch.randn(6, 8))
    assert wrong(fails(lambda x: tuple(x.topk(2)), elsewhere, torch.randn(6, 8))) == ["grad_x"]


@pytest.mark.thorough
def test_without_indices_a_small_case_must_break_its_ties_in_one_way():
    def sparse(x, top=lambda x: x.topk(2)):
        values, indices = top(x)
        return torch.zeros_like(x).scatter(-1, indices, values)

    def reference(x):
        return sparse(x)

    passes(reference, lambda x: sparse(x, last_top), torch.randn(6, 8))
    fails(reference, lambda x: x * (x >= x.topk(2).values[..., -1:]), torch.randn(6, 8))


def test_tied_elements_may_share_a_gradient_but_not_each_take_it_whole():
    def reference(x):
        return x.topk(1).values

    def whole(x):
        top = x.detach().amax(-1, keepdim=True)
        return top + torch.where(x == top, x - x.detach(), 0).sum(-1, keepdim=True)

    passes(reference, lambda x: x.amax(-1, keepdim=True), torch.randn(6, 8))
    assert wrong(fails(reference, whole, torch.randn(6, 8))) == ["grad_x"]


def test_a_tied_index_of_a_pooling_lies_in_its_window():
    def reference(x):
        return F.max_pool1d(x, 2, return_indices=True)

    x = torch.ones(1, 1, 4)
    for answer, verdict in [([1, 2], "pass"), ([0, 1], "fail")]:
        assert (
            of_example(reference, lambda x, at=answer: (x[..., :2], torch.tensor([[at]])), x).verdict
            == verdict
        )


# State and overwritten arguments


class Uncounted(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True, 0.1)


def test_an_integer_buffer_is_judged():
    passes(nn.BatchNorm1d(4), nn.BatchNorm1d(4), torch.randn(6, 4))
    assert wrong(fails(nn.BatchNorm1d(4), Uncounted(4), torch.randn(6, 4))) == ["num_batches_tracked"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_an_integer_argument_that_the_reference_updates_is_judged(dtype):
    def counting(x, counts, update=torch.Tensor.add_):
        update(counts, (x > 0).sum(0))
        return x.relu()

    def reference(x, counts):
        return counting(x, counts)

    example = torch.randn(6, 4), torch.zeros(4, dtype=dtype)
    passes(reference, counting, *example)
    for update in (torch.Tensor.sub_, torch.Tensor.copy_):
        assert wrong(fails(reference, partial(counting, update=update), *example, mutates=["counts"])) == [
            "counts"
        ]


def test_narrow_integers_that_the_reference_leaves_alone_must_not_change():
    def kernel(x, ids):
        found = x[ids.long()]
        ids.zero_()
        return found

    failure = fails(
        lambda x, ids: x[ids], kernel, torch.randn(9), torch.tensor([3, 1, 3]).int(), backward=False
    )
    assert "overwrote" in str(failure)


def test_an_argument_that_is_overwritten_and_returned_is_judged():
    def reference(p, g):
        return p.sub_(g, alpha=0.1)

    example = torch.randn(6, 4), torch.randn(6, 4)
    passes(reference, lambda p, g: p.copy_(p - 0.1 * g), *example)
    assert wrong(fails(reference, lambda p, g: p - 0.1 * g, *example)) == ["p"]


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


def test_the_fields_of_a_dataclass_are_results():
    passes(lambda x: (x * 2, Pair(x, x * 3)), lambda x: (x + x, Pair(x, 3 * x)), torch.randn(4))
    failure = fails(lambda x: (x * 2, Pair(x, x * 3)), lambda x: (x + x, Pair(x, x)), torch.randn(4))
    assert "output.1.second" in wrong(failure)


# What the kernel is handed


class Rotary(nn.Module):
    def __init__(self, base, persistent=False):
        super().__init__()
        self.register_buffer("frequencies", base ** (-torch.arange(0, 8, 2) / 8), persistent)

    def forward(self, x):
        angles = torch.arange(len(x))[:, None] * self.frequencies
        u, v = x.chunk(2, -1)
        return torch.cat([u * angles.cos() - v * angles.sin(), v * angles.cos() + u * angles.sin()], -1)


def test_a_buffer_that_is_not_saved_stays_the_kernels_own():
    assert not passes(Rotary(1e4), Rotary(1e4), torch.randn(6, 8)).warnings
    fails(Rotary(1e4), Rotary(10.0), torch.randn(6, 8))
    fails(Rotary(1e4, persistent=True), Rotary(10.0), torch.randn(6, 8))


def test_a_saved_buffer_is_handed_over_with_a_warning_if_it_differed():
    with pytest.warns(ulpcheck.UncheckedWarning, match="the kernel's own frequencies differed"):
        passes(Rotary(1e4, persistent=True), Rotary(10.0, persistent=True), torch.randn(6, 8))


def test_a_kernel_may_not_change_a_buffer_that_the_reference_leaves():
    class Drifting(Rotary):
        def forward(self, x):
            found = super().forward(x)
            self.frequencies = self.frequencies * 2
            return found

    failure = fails(Rotary(1e4, persistent=True), Drifting(1e4, persistent=True), torch.randn(6, 8))
    assert "it changed its buffer frequencies" in str(failure)


def test_a_cached_mask_that_grows_is_no_state():
    class Causal(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.ones(0, 0, dtype=torch.bool), persistent=False)

        def forward(self, x):
            if self.mask.shape != x.shape:
                self.mask = torch.ones(x.shape, dtype=torch.bool).triu(1)
            return x.masked_fill(self.mask, 0)

    passes(Causal(), lambda x: x.tril(), torch.randn(3, 5))


def test_a_leaf_in_a_closure_is_refused_unless_its_gradient_is_not_wanted():
    weight, x = torch.randn(8, requires_grad=True), torch.randn(4, 8)
    with pytest.raises(
        ValueError, match=r"a tensor of shape \(8,\) that needs a gradient.*make it an argument"
    ):
        verify(lambda x: x * weight, lambda x: x * with_gradient_times(weight, -1), example=(x,))
    passes(lambda x: x * weight, lambda x: weight * x, x, backward=False)
    weight.requires_grad_(False)
    passes(lambda x: x * weight, lambda x: weight * x, x)


def test_the_parameters_of_a_module_in_a_closure_are_judged():
    layer, x = nn.Linear(8, 3), torch.randn(4, 8)

    def reference(x):
        return layer(x).tanh()

    def kernel(x, factor):
        return (x @ with_gradient_times(layer.weight, factor).T + layer.bias).tanh()

    passes(reference, partial(kernel, factor=1), x)
    failure = fails(reference, partial(kernel, factor=-1), x)
    assert wrong(failure) == ["grad_weight"]
    assert ulpcheck.replay(failure.path, partial(kernel, factor=1), operator=reference)


# Indices


def log_probabilities(x, ids):
    return x.log_softmax(-1).gather(-1, ids[..., None])[..., 0]


def test_gathered_ids_are_drawn_though_the_example_has_no_repeat():
    example = torch.randn(2, 3, 50), torch.tensor([[7, 3, 20], [9, 41, 0]])
    run = passes(log_probabilities, log_probabilities, *example, shape="example")
    assert (run.varied, run.warnings) == (["x", "ids"], [])
    fails(
        log_probabilities, lambda x, ids: log_probabilities(x, ids.clamp(max=48)), *example, shape="example"
    )


@pytest.mark.parametrize("ids", [[[4, 0, 2], [1, 5, 3]], [[4, 0, 2], [2, 5, 4]]], ids=["all", "in a row"])
def test_indices_without_repeats_are_drawn_without_them(ids):
    with pytest.warns(ulpcheck.UncheckedWarning, match="ids was drawn without repeats"):
        _, calls = seen_by(
            lambda x, ids: x.gather(-1, ids), torch.randn(2, 9), torch.tensor(ids), shape="example"
        )
    assert all(len(set(row)) == 3 for _, drawn in calls for row in drawn.tolist())
    assert {each for _, drawn in calls for each in drawn.flatten().tolist()} == set(range(9))


def test_what_is_kept_is_not_listed_as_varied():
    def reference(x, starts, scale, dim):
        return x[starts].cumsum(dim) * scale

    with pytest.warns(ulpcheck.UncheckedWarning, match="kept as in the example: starts"):
        run, calls = seen_by(reference, torch.randn(9, 4, 4), torch.tensor([0, 2, 3, 7]), 0.5, 1)
    assert run.varied == ["x", "scale"]
    assert {(scale, dim) for _, _, scale, dim in calls} == {(0.5, 1), (0.25, 1)}


# Precision that the reference asks for


def fused_cross_entropy(is_stored_first):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, target):
            p, is_target = x.float().softmax(-1), F.one_hot(target, x.shape[-1])
            p = p.to(x.dtype).float() if is_stored_first else p
            ctx.save_for_backward(((p - is_target) / len(x)).to(x.dtype))
            return F.cross_entropy(x.float(), target)

        @staticmethod
        def backward(ctx, upstream):
            return ctx.saved_tensors[0] * upstream, None

    return lambda x, target: Fused.apply(x, target)


def test_a_softmax_that_is_stored_before_one_is_subtracted_fails_against_float32():
    def reference(x, target):
        return F.cross_entropy(x.float(), target)

    example = torch.randn(4, 10).bfloat16(), torch.tensor([1, 0, 9, 1])
    passes(reference, fused_cross_entropy(False), *example)
    assert wrong(fails(reference, fused_cross_entropy(True), *example)) == ["grad_x"]
    confident = {
        "x": torch.tensor([[7.0, 0]]).bfloat16(),
        "target": torch.tensor([0]),
        "grad_output": torch.ones(()),
    }
    for gradient, verdict in [([-9.11e-4, 9.11e-4], "pass"), ([0, 9.11e-4], "fail")]:
        assert (
            ulpcheck.judge(reference, confident, {"grad_x": torch.tensor([gradient]).bfloat16()}).verdict
            == verdict
        )


@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("ignore::ulpcheck.UncheckedWarning")
@pytest.mark.parametrize("shape", [(8, 64), (64, 128), (16, 1000)])
def test_a_logsumexps_gradient_times_one_and_a_half_is_no_pass(shape):
    x, upstream = (torch.randn(shape) * 50).bfloat16(), torch.randn(shape[0]).bfloat16()
    inputs, exact = {"input": x, "grad_output": upstream}, x.double().softmax(-1) * upstream[:, None]
    from_saved = (x.float() - x.logsumexp(-1, keepdim=True)).exp() * upstream[:, None]
    for gradient in (exact, from_saved):
        assert not ulpcheck.judge("logsumexp", inputs, {"grad_input": (1.5 * gradient).bfloat16()})

    def widened(input):
        return input.float().logsumexp(-1).bfloat16()

    verdicts = [
        ulpcheck.judge(widened, inputs, {"grad_input": (k * exact).bfloat16()}).verdict for k in (1, 1.5)
    ]
    assert verdicts == ["pass", "fail"]


def muon(p, g, m, nesterov=True, steps=5):
    m = m.lerp(g, 0.05)
    x = (g.lerp(m, 0.95) if nesterov else m).bfloat16()
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(steps):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return p * (1 - 0.02 * 0.1) - 0.02 * x.float()


@pytest.mark.thorough
def test_a_step_is_judged_on_its_update():
    def reference(p, g, m):
        return muon(p, g, m)

    p, g, m = torch.randn(16, 32) * 0.02, torch.randn(16, 32), torch.randn(16, 32)
    right = of_example(reference, muon, p, g, m)
    assert right
    assert 0.02 < right.resolution < 0.1
    assert of_example(reference, partial(muon, steps=4), p, g, m).verdict == "fail"
    assert "times g, where rounding" in str(of_example(reference, partial(muon, nesterov=False), p, g, m))

    def longer(p, g, m):
        return p + (muon(p, g, m) - p) * (1 + 1.5 * right.resolution)

    assert "its change from p is" in str(of_example(reference, longer, p, g, m))


def test_an_update_that_rounding_hides_gets_a_warning():
    def reference(p, g):
        return p - 3e-3 * g

    with pytest.warns(ulpcheck.UncheckedWarning, match="output is p with a small update"):
        judgement = of_example(
            reference, reference, torch.randn(8, 32).bfloat16(), torch.randn(8, 32).bfloat16()
        )
    assert judgement.resolution > 0.5


# What the reference shows that it handles


def test_a_number_is_not_varied_past_another_or_if_it_is_a_size():
    def reference(x, count, low, high):
        return (x.sum(-1) / count).clamp(low, high)

    _, calls = seen_by(reference, torch.randn(2, 4), 4, 0.8, 1.2, shape="example")
    assert {tuple(each[1:]) for each in calls} == {(4, 0.8, 1.2), (4, 0.4, 1.2)}


def test_a_kernel_that_ignores_a_number_fails_with_the_remedy():
    def reference(x, scale):
        return x * scale

    assert "pass fixed={'scale': 0.3}" in str(fails(reference, lambda x, scale: x * 0.3, torch.randn(4), 0.3))
    passes(reference, lambda x, scale: x * 0.3, torch.randn(4), 0.3, fixed={"scale": 0.3})


def test_nan_is_drawn_only_in_the_input_that_is_tested_for_it():
    _, calls = seen_by(lambda x, y: torch.where(y.isnan(), 0, x * y), torch.randn(4), torch.randn(4))
    assert [any(each.isnan().any() for each in side) for side in zip(*calls, strict=True)] == [False, True]


def test_the_logarithm_of_a_mask_is_a_constant():
    def reference(x, keep):
        return x + keep.float().log()

    x, keep = torch.randn(6, 7), torch.randn(6, 7) > 0
    assert of_example(reference, lambda x, keep: x.masked_fill(~keep, -torch.inf), x, keep).unjudged == {}
    assert of_example(reference, lambda x, keep: x * keep, x, keep).verdict == "fail"


def test_a_float16_overflow_that_the_reference_survives_makes_no_nan():
    def reference(x):
        return x * (x * x * x).tanh()

    def kernel(x):
        grown = (2 * x * x * x).exp()
        return x * (grown - 1) / (grown + 1)

    x = torch.tensor([60.0, -50]).half()
    assert of_example(reference, lambda x: reference(x.float()).half(), x).unjudged == {}
    assert of_example(reference, kernel, x).verdict == "fail"
