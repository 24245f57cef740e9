"""What a reference means: its casts, its discrete steps, its own gradients, and a second algorithm."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn, tensor

import ulpcheck
from tests.helpers import OWN_ORDER, UNEXPLAINED, verify
from tests.props.references.conftest import fails, passes, results_of
from ulpcheck.props import subnormals


def verdict(reference, inputs, **outputs):
    return ulpcheck.judge(reference, inputs, outputs).verdict


def test_a_cast_is_a_rounding_that_a_kernel_may_make_and_need_not():
    def reference(x):
        return x.bfloat16().float() * 3

    passes(reference, None, randn(8))
    passes(reference, lambda x: x * 3, randn(8))
    fails(reference, lambda x: x * 3.05, randn(8))


def test_a_gradient_may_come_from_the_saved_result():
    x, one = tensor([4.0]).bfloat16(), torch.ones(1).bfloat16()
    inputs, exact = {"x": x, "grad_output": one}, (1 - x.double().tanh() ** 2).bfloat16()
    for gradient in (0 * one, exact):
        assert not ulpcheck.judge(lambda x: x.tanh(), inputs, {"grad_x": gradient}).problems
    assert verdict(lambda x: x.tanh(), inputs, grad_x=one / 8) == "fail"


def test_the_references_own_failure_excuses_only_a_kernel_that_is_no_further_off():
    def lookup(table, ids):
        return F.embedding(ids, table)

    ids = torch.cat([torch.zeros(4096), torch.ones(3)]).long()
    inputs = {"table": torch.ones(2, 1).half(), "ids": ids, "grad_output": torch.ones(4099, 1).half()}

    def judged(*gradient):
        return ulpcheck.judge(lookup, inputs, {"grad_table": tensor(gradient).half()[:, None]})

    assert [judged(*each).verdict for each in [(4096, 3), (2048, 3), (3000, 3)]] == ["pass"] * 3
    assert [judged(*each).verdict for each in [(2000, 3), (2048, 2)]] == ["fail"] * 2
    assert judged(2048, 3).excused == {"grad_table": 1}


def test_the_report_counts_what_was_excused_and_names_torchs_fault():
    report = verify(
        lambda x: F.log_softmax(x, -1), example=(randn(3, 9).bfloat16(),), examples=5, contract=OWN_ORDER
    )
    (note,) = [each for each in report.warnings if "outside its own bounds" in each]
    assert "log-softmax-rounds-its-sum" in note
    assert ulpcheck.replay(note.rpartition("see ")[2]).excused
    assert any("excused in output" in each for each in report.warnings)


def router(x, weight):
    scores, experts = (x @ weight).softmax(-1).topk(2)
    return scores * (experts + 1)


@pytest.mark.thorough
def test_a_choice_that_rounding_could_turn_round_admits_either_answer():
    def precise(x, weight):
        return router(x.double(), weight.double()).bfloat16()

    example = randn(6, 8).bfloat16(), randn(8, 5).bfloat16()
    passes(router, precise, *example, shape={"weight": (8, 5)})
    fails(router, lambda x, weight: router(x, weight.flip(1)), *example)


def test_control_flow_on_values_is_followed_in_each_case():
    def clipped(g):
        norm = g.norm()
        return g / norm if norm > 1 else g

    passes(clipped, lambda g: g / g.norm().clamp(min=1), randn(5), backward=False)
    fails(clipped, lambda g: g / g.norm(), randn(5), backward=False)


def test_a_number_that_is_taken_out_carries_its_error():
    passes(lambda x: x / (x.abs().sum().item() + 1), lambda x: x / (x.abs().sum().detach() + 1), randn(7))


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0].abs() <= 1)


def test_a_functions_gradient_is_what_its_backward_computes():
    def through(x, limit):
        inside = x * (x.abs() <= limit)
        return x.sign().detach() + (inside - inside.detach())

    passes(Straight.apply, lambda x: through(x, 1), randn(6))
    assert "grad_" in str(fails(Straight.apply, lambda x: through(x, 2), randn(6)))


class Doubling(torch.autograd.Function):
    """In place, with a default, a constant result, and a gradient that is not its formula's."""

    @staticmethod
    def forward(x, factor=3):
        return x.mul_(2), x.sign()

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.factor = inputs[1]
        ctx.mark_dirty(inputs[0])
        ctx.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(ctx, g, _):
        return g * ctx.factor, None


def test_a_function_may_set_up_its_context_apart_and_be_called_without_gradients():
    apply = Doubling.apply

    def reference(x):
        with torch.no_grad():
            constant = apply(x.clone())[0]
        return apply(apply(x.clone())[0], 5)[0] + constant

    passes(reference, lambda x: 6 * x.detach() + 15 * (x - x.detach()), randn(6), values={"x": (-9, 9)})


def test_a_write_through_a_view_shows_in_its_base():
    def reference(x):
        y = x.clone()
        y[:, ::2].mul_(3)
        y.T[0] += x.sum(1)
        return y

    def kernel(x):
        at = torch.arange(x.shape[1])
        return x * torch.where(at % 2 == 0, 3, 1) + torch.where(at == 0, x.sum(1, keepdim=True), 0)

    passes(reference, kernel, randn(3, 4), shape="example", values={"x": (-1e6, 1e6)})


def test_autocast_in_a_reference_is_a_cast():
    def reference(a, b):
        with torch.autocast("cpu", torch.bfloat16):
            return a @ b

    passes(reference, None, randn(3, 5), randn(5, 4), shape="example")


def test_a_whole_training_step_is_a_reference():
    def step(weight, x, decay=0.1):
        own = weight.detach().clone().requires_grad_()
        optimizer = torch.optim.SGD([own], lr=0.5, weight_decay=decay)
        F.linear(x, own).tanh().square().mean().backward()
        nn.utils.clip_grad_norm_([own], 1.0)
        optimizer.step()
        return own.detach()

    inputs = {"weight": randn(3, 4), "x": randn(5, 4)}
    assert verdict(step, inputs, output=step(**inputs)) == "pass"
    assert verdict(step, inputs, output=step(**inputs, decay=0.1001)) == "fail"


def softmax_by_hand(x):
    e = (x - x.amax(-1, keepdim=True).detach()).exp()
    return e / e.sum(-1, keepdim=True)


def online_softmax(x):
    top, total = x[..., :1].detach(), 0
    for block in x.split(4, -1):
        higher = torch.maximum(top, block.detach().amax(-1, keepdim=True))
        top, total = higher, total * (top - higher).exp() + (block - higher).exp().sum(-1, keepdim=True)
    return (x - top).exp() / total


def test_either_admits_a_second_algorithm_and_no_more():
    both, settings = ulpcheck.either(softmax_by_hand, online_softmax), {"shape": (None, range(1, 30))}
    passes(both, online_softmax, randn(3, 10), **settings)
    fails(both, lambda x: online_softmax(x * 1.001), randn(3, 10), **settings)


def test_either_refuses_another_function():
    with pytest.raises(TypeError, match="function 2 of either gives"):
        verify(ulpcheck.either(torch.sin, torch.tanh), example=(randn(3),))


def is_right(reference, inputs, outputs):
    """With nothing excused, so that it is the bound that admits it."""
    judgement = ulpcheck.judge(reference, inputs, outputs)
    return not (judgement.problems or judgement.excused)


def test_the_gradient_of_rsqrt_may_underflow_as_torchs_does():
    def norm(x, w):
        return w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    assert is_right(norm, *results_of(norm, x=tensor([4.5105653e18]), w=tensor([-1.8313498])))


def power(base, exponent):
    return base**exponent


def test_a_negative_base_has_whole_powers():
    inputs = {"base": tensor([-2.0, -2]), "exponent": tensor([2.0, 3])}
    assert verdict(power, inputs, output=tensor([4.0, -8])) == "pass"
    assert verdict(power, inputs, output=tensor([math.nan, -8])) == "fail"


def test_the_exponents_gradient_at_a_base_of_zero_is_zero():
    inputs, outputs = results_of(power, base=tensor([0.0, 2]), exponent=tensor([2.0, 3]))
    assert is_right(power, inputs, outputs)
    outputs["grad_exponent"][0] = math.nan
    assert ulpcheck.judge(power, inputs, outputs).verdict == "fail"


@pytest.mark.parametrize(
    ("operator", "inputs", "gradient"),
    [
        ("max_pool1d", {"input": [[1.0, 2]], "kernel_size": 2, "grad_output": [[math.inf]]}, [[0, math.inf]]),
        ("relu", {"input": [-1.0], "grad_output": [math.nan]}, [0.0]),
    ],
)
def test_a_gradient_that_is_not_chosen_gets_nothing_of_a_nonfinite_upstream_one(operator, inputs, gradient):
    inputs = {name: tensor(x) if isinstance(x, list) else x for name, x in inputs.items()}
    assert not ulpcheck.judge(operator, inputs, {"grad_input": tensor(gradient)}).problems
    masked = torch.where(tensor(gradient) == 0, math.nan, tensor(gradient))
    assert not ulpcheck.judge(operator, inputs, {"grad_input": masked}).problems
    assert ulpcheck.judge(operator, inputs, {"grad_input": tensor(gradient).nan_to_num() + 1}).problems


def test_a_case_with_no_channels_for_a_depthwise_convolution_is_dropped():
    @ulpcheck.formula.operator(x="batch channels length", weight="channels 1 3")
    def depthwise(x, weight):
        return F.conv1d(x, weight, padding=1, groups=x.shape[1])

    assert verify(depthwise, depthwise.function, examples=5).cases > 10


@pytest.mark.parametrize("oracle", ["auto", "mpmath"])
def test_the_screen_and_mpmath_agree_under_the_needle_rule(oracle):
    inputs, outputs = {"x": tensor([1, 1e-20])}, {"output": tensor(-0.9e-20)}
    assert ulpcheck.judge(lambda x: x.sum(-1) - 1, inputs, outputs, oracle=oracle).verdict == "fail"


@pytest.mark.parametrize("by", ["the user", "the kernel"])
def test_flushing_subnormals_changes_neither_the_drawn_bits_nor_the_oracle(by):
    def run(is_on):
        seen = []

        def relu(input):
            torch.set_flush_denormal(False)
            seen.append(input.detach().clone().numpy().tobytes())
            output = input.relu()
            torch.set_flush_denormal(is_on)
            return output

        torch.set_flush_denormal(is_on and by == "the user")
        try:
            verify("relu", relu, dtype="float64", shape=(9,), backward=False, examples=5)
            assert subnormals.are_flushed() == (is_on and by == "the user")
        finally:
            torch.set_flush_denormal(False)
        return seen

    assert run(True) == run(False)


def test_tf32_is_admitted_beside_a_half_precision_tensor():
    def product(a, b, bias):
        return a @ b + bias

    def tf32(x):
        return (x.view(torch.int32) & -(2**13)).view(torch.float32)

    inputs = {"a": rand(4, 8), "b": rand(8, 4), "bias": torch.zeros(4).half()}
    outputs = {"output": tf32(inputs["a"]) @ tf32(inputs["b"])}
    assert ulpcheck.judge(product, inputs, outputs).verdict == "fail"
    contract = ulpcheck.Contract(tf32_matmul=True)
    assert ulpcheck.judge(product, inputs, outputs, contract=contract).verdict == "pass"


def test_a_turned_step_that_changes_the_terms_but_not_their_sum_is_not_judged():
    def routed(score, x):
        return x[score.argmax()].sum(0)

    x = tensor([[[1.0, 1], [0, 1], [0, 1]], [[2.0**24, 1], [1, 1], [-(2.0**24), 1]]])
    inputs = {"score": tensor([1.0, 1]), "x": x}
    judgement = ulpcheck.judge(routed, inputs, {"output": tensor([0.0, 3])})
    assert not judgement.problems
    assert ulpcheck.judge(routed, inputs, {"output": tensor([0.0, 4])}).problems


@pytest.mark.thorough
def test_a_reference_that_also_returns_indices_is_excused_where_it_fails_itself():
    def pooled(x):
        return F.max_pool1d(x, 600, 1, return_indices=True)

    x = torch.zeros(1, 1, 1199, dtype=torch.bfloat16).index_fill(2, tensor([599]), 1).requires_grad_()
    ones = torch.ones(1, 1, 600, dtype=torch.bfloat16)
    (stalled,) = torch.autograd.grad(pooled(x)[0], x, ones)
    judgement = ulpcheck.judge(pooled, {"x": x, "grad_output.0": ones}, {"grad_x": stalled})
    assert (stalled.max(), judgement.problems, judgement.excused) == (256, [], {"grad_x": 1})


def test_a_gradient_that_underflows_far_below_the_format_is_no_error_of_scale():
    def only_the_faint(logits, x):
        return (logits.softmax(-1)[:, 1:] * x[:, 1:]).sum(-1)

    for gap in range(350, 380, 5):
        logits = F.pad(randn(40, 3) - gap, (1, 0))
        inputs, outputs = results_of(only_the_faint, logits=logits, x=randn(40, 4))
        judgement = ulpcheck.judge(only_the_faint, inputs, outputs)
        assert (judgement.problems, judgement.excused) == ([], {})


def test_a_number_on_a_tie_may_round_either_way_in_each_row():
    """With this scale, each group's largest element lies between two codes."""

    def quantised(divide):
        def function(x):
            groups = x.unflatten(-1, (-1, 32))
            scale = (groups.abs().amax(-1, keepdim=True) / 7.5).clamp(min=1e-7)
            return (divide(groups, scale).round().clamp(-8, 7) * scale).flatten(-2)

        return function

    kernel = quantised(lambda x, scale: x * (1 / scale))
    ulpcheck.check(quantised(torch.div), kernel, example=torch.randn(3, 64), backward=False)


def test_torchs_fake_quantisers_are_references():
    scale, zero = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0, 1, -2], dtype=torch.int32)

    def reference(x, most=7):
        by_channel = torch.fake_quantize_per_channel_affine(x, scale, zero, 0, -8, most)
        return by_channel + torch.fake_quantize_per_tensor_affine(x, 0.125, 1, -8, 7)

    passes(reference, reference, torch.randn(3, 40))
    fails(reference, lambda x: reference(x, 6), torch.randn(3, 40), budget=UNEXPLAINED)


def test_a_fake_quantiser_has_no_meaning_at_a_scale_of_zero():
    def reference(x, scale):
        return torch.fake_quantize_per_channel_affine(x, scale.detach(), torch.zeros(2).int(), 0, -8, 7)

    inputs = {"x": torch.ones(2, 3), "scale": torch.tensor([0.0, 0.5]), "grad_output": torch.ones(2, 3)}
    output, gradient = (torch.tensor([[first], [1.0]]).expand(2, 3) for first in (0, torch.nan))
    assert ulpcheck.judge(reference, inputs, {"output": output, "grad_x": gradient}).verdict != "fail"
    assert ulpcheck.judge(reference, inputs, {"output": output, "grad_x": 2 * gradient}).verdict == "fail"


def test_hardsigmoid_may_be_computed_as_its_documentation_says():
    x = -3 + rand(4, 16) / 8
    ulpcheck.check(lambda x: F.hardsigmoid(x), lambda x: (x * (1 / 6) + 0.5).clamp(0, 1), example=x)
    ulpcheck.check(lambda x: F.hardswish(x), lambda x: x * (x / 6 + 0.5).clamp(0, 1), example=x)
