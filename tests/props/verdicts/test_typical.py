"""The typical-error test, through `judge`, at the depths of training."""

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from benchmarks.depth import kernels
from benchmarks.depth.problems import PROBLEMS, TRAINING
from benchmarks.depth.uneven import UNEVEN
from tests.helpers import OWN_ORDER
from ulpcheck.props.verdicts.runs import Pool
from ulpcheck.props.verdicts.typical import student

ATTENTION, LINEAR = PROBLEMS["attention"], PROBLEMS["linear"]


def slow(*values):
    """An error so near the limit takes all the runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def forward(inputs):
    return {name: each for name, each in inputs.items() if name != "grad_output"}


def wrong(judgement):
    return [each.subject for each in judgement.problems]


@pytest.mark.sampled(16)
@pytest.mark.parametrize(("name", "way"), [(name, way) for name in PROBLEMS for way in PROBLEMS[name].ways])
def test_a_correct_kernel_passes_and_a_gross_error_would_have_shown(name, way):
    problem = PROBLEMS[name]
    inputs = problem.inputs(TRAINING[name])
    judgement = problem.judged(inputs, problem.results(problem.ways[way], inputs))
    assert judgement.verdict == "pass", judgement
    assert judgement.resolution < 0.1


@pytest.mark.sampled(8)
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("attention", "output"),
        *(slow("attention", each) for each in ("grad_query", "grad_key", "grad_value")),
        *(("gated MLP", each) for each in ("output", "grad_x", "grad_gate", "grad_up", "grad_down")),
        slow("cross entropy", "output"),
        slow("cross entropy", "grad_input"),
        ("RMS norm", "grad_weight"),
    ],
)
def test_an_error_of_scale_of_one_percent_is_caught_in_bfloat16(name, output):
    problem = PROBLEMS[name]
    inputs = problem.inputs(TRAINING[name])
    assert wrong(problem.judged(inputs, {output: problem.exact(inputs)[output] * 1.01})) == [output]


@pytest.mark.thorough
def test_a_gradient_2_percent_too_large_is_caught_over_a_whole_vocabulary():
    problem = PROBLEMS["cross entropy"]
    inputs = problem.inputs(128_256)
    assert wrong(problem.judged(inputs, {"grad_input": problem.exact(inputs)["grad_input"] * 1.02}))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("keys", "dropped"), [(512, 1), (2048, 64)])
def test_dropped_keys_are_caught(keys, dropped):
    inputs = forward(ATTENTION.inputs(keys))
    fewer = {name: each[:, :, : keys - dropped] for name, each in inputs.items()}
    judgement = ATTENTION.judged(inputs, ATTENTION.exact(fewer))
    assert "fails the typical-error test" in str(judgement)


@pytest.mark.thorough
def test_a_failure_says_which_test_it_failed_and_by_what_figure():
    inputs = forward(ATTENTION.inputs(2048))
    exact = ATTENTION.exact(inputs)["output"]
    one_row = exact.clone()
    one_row[0, 0, 77] *= 1.2
    scaled, in_a_row = (str(ATTENTION.judged(inputs, {"output": each})) for each in (exact * 1.25, one_row))
    assert "is within its bound, but fails the typical-error test: it is 1.2" in scaled
    assert "in the row output[0, 0, 77, :], its rms error is" in in_a_row
    assert "elements fail" in str(ATTENTION.judged(inputs, {"output": exact + 1}))


def cut_to(x, bits):
    return (x.view(torch.int32) & -(2 ** (24 - bits))).view(torch.float32)


NARROWINGS = {
    "bfloat16": lambda x: x.bfloat16().float(),
    "float16": lambda x: x.half().float(),
    "TF32": lambda x: cut_to(x, 11),
    "one term dropped": lambda x: x[:, :-1],
}


@pytest.mark.parametrize("narrow", NARROWINGS.values(), ids=NARROWINGS)
def test_a_float32_product_of_8192_terms_loses_nothing_unseen(narrow):
    inputs = LINEAR.inputs(8192)
    output = narrow(inputs["input"]) @ narrow(inputs["weight"]).T
    assert wrong(LINEAR.judged(inputs, {"output": output})) == ["output"]


def test_what_a_contract_admits_is_typical_under_it():
    inputs, tf32 = LINEAR.inputs(8192), ulpcheck.Contract.named("standard").replace(tf32_matmul=True)
    results = {"output": cut_to(inputs["input"], 11) @ cut_to(inputs["weight"], 11).T}
    assert LINEAR.judged(inputs, results, contract=tf32).verdict == "pass"
    assert LINEAR.judged(inputs, {"output": results["output"] * 1.01}, contract=tf32).verdict == "fail"


def test_an_allowance_may_be_wholly_systematic():
    x = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0))
    rough, high = ulpcheck.Contract.named("standard").replace(exp_ulps=200), x.softmax(-1) * (1 + 2e-5)
    assert ulpcheck.judge("softmax", {"input": x}, {"output": high}, contract=rough).verdict == "pass"


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["attention", slow("gated MLP")])
def test_a_truncated_output_is_caught(name):
    problem = PROBLEMS[name]
    inputs = forward(problem.inputs(TRAINING[name]))
    truncated = cut_to(problem.exact(inputs)["output"].float(), 8)
    assert wrong(problem.judged(inputs, {"output": truncated})) == ["output"]


def test_newton_schulz_without_its_higher_terms_is_caught():
    problem = PROBLEMS["Newton-Schulz"]
    inputs = problem.inputs(64)
    output = kernels.newton_schulz(inputs["x"], (kernels.QUINTIC[0], 0, 0))
    assert wrong(problem.judged(inputs, {"output": output})) == ["output"]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("change", UNEVEN.values(), ids=UNEVEN)
@pytest.mark.parametrize(
    ("name", "depth"), [("attention", 160), ("gated MLP", 512), ("linear", 4096), ("Newton-Schulz", 64)]
)
def test_uneven_data_raises_no_false_alarm(name, depth, change):
    problem = PROBLEMS[name]
    inputs = problem.inputs(depth)
    first = next(iter(inputs))
    inputs[first] = change(inputs[first].float()).to(problem.dtype)
    way = list(problem.ways.values())[-1]
    judgement = problem.judged(inputs, problem.results(way, inputs))
    assert not judgement.problems, judgement


@pytest.mark.parametrize(("change", "why"), [("constant", "repeat"), ("sorted", "is sorted")])
def test_it_says_where_it_stepped_aside(change, why):
    inputs = {name: UNEVEN[change](each) for name, each in LINEAR.inputs(65_536).items()}
    judgement = LINEAR.judged(inputs, {"output": LINEAR.exact(inputs)["output"] * (1 + 1e-4)})
    assert judgement.verdict == "pass"
    assert any(line.endswith(why) for line in str(judgement).splitlines())


def test_the_same_numbers_get_the_same_figures():
    inputs = LINEAR.inputs(8192)
    results = {"output": inputs["input"].half().float() @ inputs["weight"].T}
    first, second = (LINEAR.judged(inputs, results).scores["output"].typical for _ in range(2))
    assert first.fails
    assert first == second


def test_judge_says_how_much_was_unjudged():
    x = torch.randn(1000, 8, generator=torch.Generator().manual_seed(0))
    x[1:] *= 1e30
    judgement = ulpcheck.judge("layer_norm", {"input": x}, {"output": torch.layer_norm(x, (8,))})
    assert "99.9% unjudged" in str(judgement)


@pytest.mark.parametrize(("freedom", "chance"), [(8, 1e-9), (16, 1e-3), (64, 5e-7)])
def test_students_quantile_is_mpmaths(freedom, chance):
    def tail(t):
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True)

    assert tail(student(freedom, chance)) <= chance < tail(student(freedom, chance) / 1.002)


def test_pools_do_not_depend_on_the_tiles_that_fill_them():
    values = np.random.default_rng(0).random((3, 40, 50))
    pool = Pool(values.shape)
    for rows in [(0, 7), (7, 40)]:
        for columns in [(0, 33), (33, 50)]:
            pool.add(values[:, slice(*rows), slice(*columns)], ((0, 3), rows, columns))
    assert [each.name for each in pool.partitions] == ["whole", "row", "column", "tile", "channel"]
    for partition, totals in zip(pool.partitions, pool.totals, strict=True):
        cells = [
            eval(f"values{partition.subscript(cell)}", {"values": values}) for cell in range(totals.size)
        ]
        np.testing.assert_allclose(totals.ravel(), [each.sum() for each in cells])


@pytest.mark.parametrize(("name", "size"), [("max_pool1d", (5, 1, 1)), ("adaptive_max_pool1d", (7,))])
@pytest.mark.parametrize("seed", range(3))
def test_long_ties_in_every_window_are_no_error_of_scale(name, size, seed):
    """Half of the gradient stands for each share of a tie, and five tied elements get a fifth each."""
    torch.manual_seed(seed)
    pool = getattr(torch.nn.functional, name)
    x = torch.randn(17, 17, 1).expand(-1, -1, 35).clone().requires_grad_()
    upstream = torch.randn_like(y := pool(x, *size))
    options = dict(
        zip(["kernel_size", "stride", "padding"] if len(size) > 1 else ["output_size"], size, strict=True)
    )
    inputs, (gradient,) = (
        {"input": x, "grad_output": upstream, **options},
        torch.autograd.grad(y, x, upstream),
    )
    assert not ulpcheck.judge(name, inputs, {"grad_input": gradient}).problems
    assert ulpcheck.judge(name, inputs, {"grad_input": gradient * 0.5}).problems


def two_products(x, weight):
    return x @ weight @ weight


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("where", "change"),
    [(np.s_[:], 1.0), (np.s_[:], 1.005), (np.s_[3], 1.011), (np.s_[:, 2], 1.012), (np.s_[:16, :16], 1.012)],
)
def test_a_sample_saves_runs_and_changes_no_verdict(where, change, monkeypatch):
    random = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 256, 256, generator=random).bfloat16()
    exact = x.double() @ weight.double() @ weight.double()
    exact[where] *= change

    def judged():
        return ulpcheck.judge(
            two_products, {"x": x, "weight": weight}, {"output": exact.bfloat16()}, contract=OWN_ORDER
        )

    whole = judged()
    monkeypatch.setattr("ulpcheck.props.verdicts.typical.SAMPLED_FROM", 2**10)
    monkeypatch.setattr("ulpcheck.props.verdicts.typical.SAMPLE", 2**10)
    sampled = judged()
    assert sampled.verdict == whole.verdict == ("pass" if change == 1 else "fail")
    assert whole.scores["output"].typical
    assert (sampled.work < whole.work) == (change == 1)


@pytest.mark.filterwarnings("ignore::ulpcheck.UncheckedWarning")
def test_a_kernel_may_be_nearer_than_float64():
    """In float64 two rows' softmax is 1, so their gradient lacks a term that this kernel keeps."""

    def reference(x, weight, target):
        return F.cross_entropy(F.linear(x, weight), target)

    torch.manual_seed(0)
    x, weight, target = torch.randn(3, 1025), torch.randn(2, 1025), torch.zeros(3, dtype=torch.int64)
    gap = weight[0] - weight[1]
    x += (torch.tensor([45, 50, 1]) - x @ gap)[:, None] * gap / (gap @ gap)
    grad_x = -F.linear(x, weight).softmax(-1)[:, 1:] / 3 * gap
    inputs = {"x": x, "weight": weight, "target": target, "grad_output": torch.tensor(1.0)}
    found = ulpcheck.judge(reference, inputs, {"grad_x": grad_x})
    assert found.scores["grad_x"].typical
    assert not found.problems
