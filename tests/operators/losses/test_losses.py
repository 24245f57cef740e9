"""The loss oracles: their values, their gradients, what their bounds admit, and what they refuse."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests.helpers import bounded, onnx_cases, ratios
from ulpcheck.oracles import losses
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import STRICT
from ulpcheck.oracles.engine.numbers import MP, MPMATH
from ulpcheck.oracles.gradients import gradients
from ulpcheck.oracles.parts.loss_rows import Batch, product, staged

INF = math.inf


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(dtype)


def verdict(operator, inputs, **outputs):
    return ulpcheck.judge(operator, inputs, outputs).verdict


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("op_type", "module", "operator"),
    [
        ("NegativeLogLikelihoodLoss", None, "nll_loss"),
        ("SoftmaxCrossEntropyLoss", "softmax_cross_entropy_loss", "cross_entropy"),
    ],
)
def test_onnx_cases_agree(op_type, module, operator):
    cases = onnx_cases(op_type, module)
    assert len(cases) >= 18
    for attributes, tensors, (expected, *_) in cases:
        inputs = dict(zip(["input", "target", "weight"], tensors, strict=False))
        inputs["reduction"] = attributes.get("reduction", b"mean").decode()
        inputs["ignore_index"] = attributes.get("ignore_index", -100)
        expected = np.asarray(expected, np.float32)
        # Not "pass": some losses are 1e-17, which no bound in float32 can resolve.
        assert verdict(operator, inputs, output=expected) != "fail", attributes
        wrong = np.asarray(expected + 0.01 * np.maximum(abs(expected), 0.1), np.float32)
        assert verdict(operator, inputs, output=wrong) == "fail", attributes


@pytest.mark.filterwarnings("ignore:divide by zero")  # as ONNX builds its empty case
def test_onnx_logsumexp_cases_agree():
    cases = onnx_cases("ReduceLogSumExp", "reduce_log_sum_exp")
    assert len(cases) >= 6
    for attributes, (x, axes), (expected,) in cases:
        dim = tuple(axes.tolist()) or tuple(range(x.ndim))
        inputs = {"input": x, "dim": dim, "keepdim": bool(attributes.get("keepdims", 1))}
        assert verdict("logsumexp", inputs, output=np.asarray(expected)) == "pass"


def by_definition(x, target, weight, reduction, smoothing, normalise):
    """Each loss as one line of mpmath. A class of 1 is ignored."""
    rows, total = [], 0
    for logits, wanted in zip(x, target, strict=True):
        lse = MP.log(sum(map(MP.exp, logits))) if normalise else 0
        is_soft = np.ndim(wanted) > 0
        q = wanted if is_soft else np.arange(len(logits)) == wanted
        a = [
            w * (each * (1 - MP.mpf(smoothing)) + MP.mpf(smoothing) / len(q))
            for w, each in zip(weight, q * 1, strict=True)
        ]
        is_kept = is_soft or wanted != 1
        rows.append(is_kept * sum(each * (lse - logit) for each, logit in zip(a, logits, strict=True)))
        total += 1 if is_soft else is_kept * weight[wanted]
    return np.array(rows if reduction == "none" else sum(rows) / (total if reduction == "mean" else 1))


def assert_gradient(formula, function, at):
    """`function` takes an array of mpmath numbers, and is differentiated numerically at `at`."""
    found, at = formula.evaluate(MPMATH).value, MPMATH.lift(at)
    for position in np.ndindex(at.shape):
        direction = np.zeros(at.shape)
        direction[position] = 1
        assert abs(found[position] - MP.diff(lambda h, d=direction: function(at + d * h), 0)) < 1e-35


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(
    ("operator", "smoothing", "is_soft"),
    [("nll_loss", 0, False), *itertools.product(["cross_entropy"], [0, 0.3], [False, True])],
)
def test_values_and_gradients_are_mpmaths(operator, smoothing, is_soft, reduction):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((3, 4)), rng.random(4)
    target = rng.random((3, 4)) if is_soft else np.array([3, 1, 0])
    dy = np.asarray(rng.standard_normal(3 if reduction == "none" else ()))
    logits = bounded(x)
    wanted = Bounded.stored(target, logits.arithmetic)
    options = {"label_smoothing": smoothing} if smoothing else {}
    loss = getattr(losses, operator)(
        logits, wanted, bounded(weight), -100 if is_soft else 1, reduction, **options
    )

    def exact(x, target):
        return by_definition(x, target, MPMATH.lift(weight), reduction, smoothing, operator != "nll_loss")

    x_exact, target_exact = MPMATH.lift(x), MPMATH.lift(target) if is_soft else target
    assert np.max(np.abs(loss.evaluate(MPMATH).value - exact(x_exact, target_exact))) < 1e-40
    dx, dq = gradients([(loss, bounded(dy))], [logits, wanted])
    assert_gradient(dx, lambda x: np.sum(exact(x, target_exact) * dy), x)
    if is_soft:
        assert_gradient(dq, lambda q: np.sum(exact(x_exact, q) * dy), target)


@pytest.mark.parametrize("dim", [0, -1, (0, 2)])
def test_logsumexp_gradient_is_mpmaths(dim):
    x = normal(2, 3, 2, dtype=torch.float64).numpy()
    logits = bounded(x)
    result = losses.logsumexp(logits, dim)
    dy = normal(*result.shape, dtype=torch.float64, seed=1).numpy()
    (dx,) = gradients([(result, bounded(dy))], [logits])
    assert_gradient(dx, lambda x: np.sum(MPMATH.apply("log", MPMATH.apply("exp", x).sum(dim)) * dy), x)


@pytest.mark.parametrize(
    ("shape", "options", "right"),
    [
        ((40_000, 10), {}, 2.302585),
        ((70_000, 10), {}, 2.302585),
        ((1, 32_000), {"label_smoothing": 0.1}, 10.3735),
    ],
)
def test_float16_totals_must_not_overflow(shape, options, right):
    x = bounded(torch.zeros(shape).half())
    formula = losses.cross_entropy(x, x.constant(np.zeros(shape[0], np.int64)), **options)
    assert ratios(torch.tensor(right).half(), formula) <= 1
    for wrong in (right * 1.02, INF, math.nan):
        assert ratios(torch.tensor(wrong).half(), formula) > 1


def test_a_gradient_that_a_count_of_infinity_made_zero_fails():
    x = bounded(torch.zeros(70_000, 2).half())
    loss = losses.nll_loss(x, x.constant(np.zeros(70_000, np.int64)))
    (dx,) = gradients([(loss, bounded(torch.tensor(1.0).half()))], [x])
    assert ratios(torch.zeros(70_000, 2).half(), dx)[:, 0].min() > 100


def test_a_tiny_loss_may_be_zero_but_a_small_one_may_not():
    inputs = {"input": torch.tensor([[20.0, 0]]), "target": torch.tensor([0])}
    assert verdict("cross_entropy", inputs, output=torch.tensor(0.0)) != "fail"
    inputs["input"] = torch.tensor([[0, -6]]).bfloat16()
    assert verdict("cross_entropy", inputs, output=torch.tensor(0.00247569).bfloat16()) == "pass"
    assert verdict("cross_entropy", inputs, output=torch.tensor(0.0).bfloat16()) == "fail"


def test_only_strict_sees_a_loss_that_changes_with_a_shift():
    inputs = {"input": torch.full((1, 3), 1e8), "target": torch.tensor([0])}
    assert ulpcheck.judge("cross_entropy", inputs, {"output": torch.tensor(0.693)}).verdict == "inconclusive"
    for got, expected in [(0.693, "fail"), (math.log(3), "pass")]:
        outputs = {"output": torch.tensor(got)}
        assert ulpcheck.judge("cross_entropy", inputs, outputs, contract="strict").verdict == expected


def test_an_unweighted_sum_of_integers_is_exact():
    x = bounded(np.tile(np.float32([[1, -3]]), (5000, 1)))
    ball = losses.nll_loss(x, x.constant(np.arange(5000) % 2), reduction="sum").evaluate()
    assert (ball.value, ball.error) == (5000, 0)


@pytest.mark.parametrize("operator", ["nll_loss", "cross_entropy"])
@pytest.mark.parametrize("rows", [0, 2])
def test_a_mean_of_nothing_follows_the_convention(operator, rows):
    inputs = {"input": normal(rows, 3), "target": torch.full((rows,), -100), "grad_output": torch.tensor(1.0)}
    nan, zero, dx = torch.tensor(math.nan), torch.tensor(0.0), torch.zeros(rows, 3)
    assert verdict(operator, inputs, output=nan, grad_input=dx) == "pass"
    assert verdict(operator, inputs, output=zero) == "fail"
    assert verdict(operator, inputs | {"all_ignored": "zero"}, output=zero, grad_input=dx) == "pass"
    assert verdict(operator, inputs | {"all_ignored": "zero"}, output=nan) == "fail"
    assert verdict(operator, inputs | {"reduction": "sum"}, output=nan) == "fail"


def test_masked_logits():
    x = torch.tensor([[-INF, 0, 0], [-INF, 0, 0], [-INF, -INF, -INF]])
    inputs = {"input": x, "target": torch.tensor([1, 0, -100]), "reduction": "none"}
    assert verdict("cross_entropy", inputs, output=torch.tensor([math.log(2), INF, 0])) == "pass"
    for wrong in ([math.nan, INF, 0], [math.log(2), 1e38, 0], [math.log(2), INF, math.nan]):
        assert verdict("cross_entropy", inputs, output=torch.tensor(wrong)) == "fail"


@pytest.mark.parametrize("got", [math.nan, math.log(2)])
def test_no_probability_on_a_masked_class_is_not_judged(got):
    inputs = {"input": torch.tensor([[-INF, 0, 0]]), "target": torch.tensor([[0.0, 1, 0]])}
    assert verdict("cross_entropy", inputs, output=torch.tensor(got)) == "inconclusive"


@pytest.mark.parametrize("gradient", [math.nan, 0.0])
def test_logsumexp_of_infinities(gradient):
    inputs = {"input": torch.tensor([[-INF, -INF], [0, INF], [0, -INF]]), "grad_output": torch.ones(3)}
    dx = torch.tensor([[gradient] * 2, [0, gradient], [1, 0]])
    assert verdict("logsumexp", inputs, output=torch.tensor([-INF, INF, 0]), grad_input=dx) == "pass"
    assert verdict("logsumexp", inputs, output=torch.tensor([math.nan, INF, 0])) == "fail"


@pytest.mark.parametrize(
    ("operator", "changes", "message"),
    [
        ("nll_loss", {"target": torch.tensor([0, 3])}, "target 3 is neither a class from 0 to 2"),
        ("nll_loss", {"target": torch.tensor([0, -1])}, "pass it as ignore_index"),
        ("nll_loss", {"target": torch.tensor([0])}, r"integers of shape \(2,\)"),
        ("nll_loss", {"target": torch.zeros(2, 3)}, "must be int64"),
        ("nll_loss", {"weight": torch.ones(2)}, r"need \(3,\)"),
        ("nll_loss", {"input": torch.zeros(2, 0)}, "C at least 1"),
        ("nll_loss", {"input": torch.tensor(0.0)}, "C at least 1"),
        ("nll_loss", {"reduction": "average"}, "'none', 'sum', 'mean'"),
        ("cross_entropy", {"target": torch.zeros(2)}, "holds floats"),
        ("cross_entropy", {"target": torch.zeros(2, 3, dtype=torch.long)}, "holds integers"),
        ("cross_entropy", {"target": torch.zeros(2, 3), "ignore_index": 1}, "leave out ignore_index"),
        ("cross_entropy", {"target_kind": "probabilities"}, "input's shape"),
        ("cross_entropy", {"label_smoothing": 1.5}, "from 0 to 1"),
    ],
)
def test_arguments_that_do_not_fit(operator, changes, message):
    inputs = {"input": normal(2, 3), "target": torch.tensor([0, 1])} | changes
    with pytest.raises(ValueError, match=message):
        verdict(operator, inputs, output=torch.tensor(0.0))


@pytest.mark.parametrize("numbers", [None, MPMATH])
def test_pick_and_put_move_values_and_errors_unchanged(numbers):
    x = bounded(normal(2, 4, 3)) / 3
    index = np.array([[[3, 0, -1]], [[1, 1, 2]]])
    batch = Batch(x, x.constant(index[:, 0]), None, -1, "none")
    whole, picked = x.evaluate(numbers), batch.pick(x)
    hit = np.arange(4)[:, None] == index
    for ball, keep in [
        (picked, lambda a: a.sum(1, keepdims=True)),
        (batch.put(picked), np.asarray),
    ]:
        found = ball.evaluate(numbers)
        assert (found.value == keep(whole.value * hit)).all()
        assert (found.error == keep(whole.error * hit)).all()


def test_pick_streams_rows_that_are_too_long_for_one_tile():
    values = np.arange(2 * 600_001, dtype=np.float32).reshape(2, -1)
    x = bounded(values)
    ball = Batch(x, x.constant(np.array([600_000, 0])), None, -1, "none").pick(x).evaluate()
    assert ball.value.ravel().tolist() == [600_000, 600_001]
    assert ball.is_exact


def test_product_admits_every_order_even_out_of_range():
    sizes = np.float32([1e-30, 3e-12, 0.7, 5e10, 1e30])
    factors = [np.ascontiguousarray(each) for each in np.array(list(itertools.product(sizes, repeat=3))).T]
    formula = product(*(bounded(each, STRICT) for each in factors))
    with np.errstate(all="ignore"):
        for a, b, c in itertools.permutations(factors):
            assert ratios(a * b * c, formula).max() <= 1
        assert (ratios(a * b * c * np.float32(1 + 2**-21), formula) > 1).sum() > 30


def test_staging_costs_only_what_the_number_loses():
    counts = bounded(torch.zeros(1).half()).constant(np.float32([0, 2048, 2049, 70_001]))
    assert staged(counts).evaluate().error.tolist() == [0, 0, 1, INF]
    assert staged(counts, overflows=False).evaluate().error.tolist() == [0, 0, 1, 32]
    assert staged(bounded(torch.ones(1).half(), STRICT).constant(2049)).evaluate().error == 0


@pytest.mark.thorough
@pytest.mark.usefixtures("small_tiles")
def test_judging_takes_far_less_memory_than_the_logits():
    x = normal(128, 1).expand(128, 50_000).add(normal(50_000, seed=1)).requires_grad_()
    target, weight = torch.arange(128) * 390, normal(50_000).abs()
    loss = F.cross_entropy(x, target, weight)
    inputs = {"input": x, "target": target, "weight": weight, "grad_output": torch.tensor(1.0)}
    outputs = {"output": loss, "grad_input": torch.autograd.grad(loss, x)[0]}
    verdict("cross_entropy", inputs, **outputs)  # pays for the imports
    tracemalloc.start()
    try:
        assert verdict("cross_entropy", inputs, **outputs) == "pass"
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * x.numel() / 2  # half of one float64 copy


def test_the_targets_gradient_may_come_from_the_other_classes():
    x = np.random.default_rng(0).normal(size=(64, 2000)).astype(np.float32)
    weights = np.exp(x - x.max(1, keepdims=True))
    total = weights.sum(1, keepdims=True)
    gradient = weights / total
    gradient[:, -1] = -np.add.accumulate(weights[:, :-1], 1)[:, -1] / total[:, 0]
    inputs = {"input": x, "target": np.full(64, 1999), "reduction": "sum", "grad_output": np.ones((), "f4")}
    assert ulpcheck.judge("cross_entropy", inputs, {"grad_input": gradient}).verdict == "pass"
    gradient[:, -1] *= 1.001
    assert ulpcheck.judge("cross_entropy", inputs, {"grad_input": gradient}).verdict == "fail"


def test_the_sum_of_the_class_weights_may_be_stored():
    x, weight = torch.tensor([[-100.0, -100.0]]).half(), torch.tensor([1.0, 1 + 2**-10]).half()
    lse = x.float().logsumexp(1)
    loss = (lse * weight.sum().float() - x.float() @ weight.float()) / 2
    inputs = {"input": x, "target": torch.tensor([0]), "weight": weight, "label_smoothing": 1.0}
    judged = [
        ulpcheck.judge(
            "cross_entropy", inputs | {"reduction": "none"}, {"output": loss.half()}, contract=each
        )
        for each in (ulpcheck.Contract(), ulpcheck.Contract(round_saved=False))
    ]
    assert [each.verdict for each in judged] == ["pass", "fail"]
