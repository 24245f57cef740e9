"""What the norms' own corners find, and what they must let pass. No seed enters them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from benchmarks.zoo import CORRECT, FAULTY
from benchmarks.zoo.norms_correct import FRONTS
from tests.helpers import TO_THE_FIRST_FAILURE, UNEXPLAINED, verify
from tests.operators.norms.norm_arrangements import ARRANGEMENTS
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props import operators
from ulpcheck.props.cases.case import build
from ulpcheck.props.cases.plan import Plan
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.runs import audit
from ulpcheck.runs.jobs import jobs

NORMS = [*FRONTS, "rms_norm"]


def corners(operator, kernel=None, **settings):
    (job,) = jobs(operators.find(operator), kernel, **settings)
    with Examiner(job.kernel, job.conditions) as examiner:
        for number, scenario in enumerate(job.space.operator.sampling.boundary):
            try:
                recipe = Plan(job.space, scenario, Stream(number).index).finish().recipe
            except Unfit:
                continue
            yield examiner.examine(build(job.space.operator, recipe))[0]


def failures(*arguments, **settings):
    return (judgement for judgement in corners(*arguments, **settings) if judgement.problems)


def recipes(operator, kernel=None, **settings):
    (job,) = jobs(operators.find(operator), kernel, **settings)
    return [each.recipe for each in boundary_draws(job.space)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("operator", ["layer_norm", "batch_norm"])
@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_other_arrangements_pass(name, operator):
    dtype = "float16" if name.startswith("saves") else "float32"
    assert not list(map(str, failures(operator, FRONTS[operator](ARRANGEMENTS[name]), dtype=dtype)))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("operator", FRONTS)
@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_other_arrangements_pass_a_search(name, operator, dtype):
    assert (
        ulpcheck.verify(operator, FRONTS[operator](ARRANGEMENTS[name]), dtype=dtype, seed=0).verdict == "pass"
    )


@pytest.mark.parametrize("algorithm", ["two_pass", "welford", "scale_and_shift", "sequential"])
def test_stable_algorithms_pass_on_long_rows(algorithm):
    kernel = CORRECT[f"layer_norm_{algorithm}"].kernel
    assert not list(map(str, failures("layer_norm", kernel, shape=(8, 4096))))


@pytest.mark.sampled(10)
@pytest.mark.parametrize("shape", [None, (8, 4096)])
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize(
    "name", ["layer_norm_one_pass", "group_norm_clamped_one_pass", "layer_norm_unbiased"]
)
def test_wrong_variances_fail(name, dtype, shape):
    entry = FAULTY[name]
    with pytest.raises(ulpcheck.Failure):
        verify(entry.operator, entry.kernel, TO_THE_FIRST_FAILURE, dtype=dtype, shape=shape, backward=False)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_llamas_rms_norm_is_standard_but_not_strict(dtype):
    kernel, settings = CORRECT["rms_norm_as_llama"].kernel, {"dtype": dtype, "shape": (8, 64), "examples": 0}
    assert verify("rms_norm", kernel, **settings).verdict == "pass"
    with pytest.raises(ulpcheck.Failure):
        verify("rms_norm", kernel, UNEXPLAINED, contract="strict", **settings)


def test_the_statistics_of_an_empty_batch_are_not_judged_but_its_bias_gradient_is():
    kernel = CORRECT["batch_norm_textbook"].kernel
    ulpcheck.verify("batch_norm", kernel, shape=(range(3), 2, 3), layouts="contiguous", examples=0)
    one, none = torch.ones(1), torch.ones(0, 1)
    inputs = {"input": none, "bias": one, "grad_output": none}
    assert ulpcheck.judge("batch_norm", inputs, {"grad_bias": one}).verdict == "fail"


def plain_half(input, weight, bias, eps):
    deviation = input - input.mean(-1, keepdim=True)
    return deviation * (deviation.square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_arithmetic_needs_the_loose_contract(dtype):
    assert any(failures("layer_norm", plain_half, dtype=dtype))
    assert not list(map(str, failures("layer_norm", plain_half, dtype=dtype, contract="loose")))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_weight_gradient_summed_in_half_fails_with_no_bias_to_give_it_away(dtype):
    faulty = FAULTY["layer_norm_half_parameter_gradients"].kernel
    with pytest.raises(ulpcheck.Failure, match="grad_weight"):
        verify(
            "layer_norm",
            lambda input, weight: faulty(input, weight=weight),
            TO_THE_FIRST_FAILURE,
            dtype=dtype,
        )


@pytest.mark.parametrize(
    ("fault", "operator", "dtype"),
    [
        ("layer-norm-sums-rows-in-half", "layer_norm", "bfloat16"),
        ("norm-misreads-channels-last-gradient", "batch_norm", "float64"),
        ("norm-misreads-channels-last-gradient", "instance_norm", "float64"),
        ("group-norm-one-pass-variance", "group_norm", "float32"),
    ],
)
def test_torchs_faults_are_found(fault, operator, dtype):
    (known,) = (each for each in operators.known_faults() if each.id == fault)
    if not known.applies(operator, "torch", "cpu"):
        pytest.skip(f"recorded for torch {known.torch}")
    found = failures(operator, dtype=dtype)
    assert any(known.explains(judgement, problem) for judgement in found for problem in judgement.problems)


def test_strict_sees_sequential_sums_in_channels_last_batch_norm(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # each thread sums its own share, so the error depends on their number
    run = partial(failures, "batch_norm", backward=False)
    assert any(each.case.recipe.tensors["input"].layout == "channels_last" for each in run(contract="strict"))
    assert not list(map(str, run()))


def test_a_kernel_that_names_normalized_shape_gets_a_tuple():
    drawn = recipes("layer_norm", lambda input, normalized_shape: input)
    shapes = [(each.tensors["input"].shape, each.options["normalized_shape"]) for each in drawn]
    assert all(
        type(normalized) is tuple and shape[-len(normalized) :] == normalized for shape, normalized in shapes
    )
    assert {1, 2} <= {len(normalized) for _, normalized in shapes}


@pytest.mark.parametrize(
    ("operator", "settings", "holds"),
    [
        ("layer_norm", {"fixed": {"normalized_shape": (3, 5)}}, lambda shape: shape[-2:] == (3, 5)),
        ("rms_norm", {"fixed": {"normalized_shape": 7}}, lambda shape: shape[-1] == 7),
        ("layer_norm", {"shape": {"weight": (2, 6)}}, lambda shape: shape[-2:] == (2, 6)),
        ("group_norm", {"fixed": {"num_groups": 5}}, lambda shape: shape[1] % 5 == 0),
        ("group_norm", {"shape": (None, 7, None)}, lambda shape: shape[1] == 7),
        ("batch_norm", {"shape": (1, 2), "fixed": {"training": False}}, lambda shape: shape == (1, 2)),
    ],
)
def test_settings_shape_the_input(operator, settings, holds):
    assert all(holds(each.tensors["input"].shape) for each in recipes(operator, **settings))


def test_inference_is_drawn_only_for_a_kernel_that_takes_running_statistics():
    assert {each.options["training"] for each in recipes("batch_norm")} == {True, False}
    assert all(each.options["training"] for each in recipes("batch_norm", lambda input, training: input))
    with pytest.raises(ValueError, match="running_mean and running_var"):
        recipes("batch_norm", lambda input: input, fixed={"training": False})


def test_a_mix_of_dtypes_that_torch_refuses_is_skipped():
    x, weight = torch.ones(2, 2), torch.ones(2, dtype=torch.float64)
    with pytest.raises(RuntimeError):
        F.layer_norm(x, (2,), weight)
    with pytest.raises(ulpcheck.Unsupported):
        operators.find("layer_norm").references[0].function(x, normalized_shape=None, weight=weight)


@pytest.mark.parametrize("operator", NORMS)
def test_the_audit_keeps_float32_parameters_beside_half_inputs(operator):
    mixes = [each for each in audit.every_dtype(operators.find(operator)) if isinstance(each, dict)]
    assert [(each["input"], each["weight"]) for each in mixes] == [
        ("float16", "float32"),
        ("bfloat16", "float32"),
    ]
