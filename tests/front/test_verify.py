"""verify: what the signature and the settings let a kernel see, and what comes back."""

import functools
import inspect
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests import helpers
from tests.front import kernels
from tests.front.conftest import failure

SMALL = (range(1, 5), range(1, 9))


def verify(kernel, operator="softmax", **keywords):
    return helpers.verify(operator, kernel, **{"examples": 6, "shape": SMALL, **keywords})


def inputs_seen(**keywords):
    seen = []
    verify(lambda x: seen.append(x.detach()) or kernels.right(x), **keywords)
    return seen


def test_a_right_kernel_gets_a_report_and_the_seed_comes_first(capsys):
    report = ulpcheck.verify("softmax", kernels.right, shape=SMALL, examples=15, seed=7)
    assert capsys.readouterr().out.startswith("ulpcheck: softmax, seed 7")
    assert (report.verdict, report.seed, report.varied) == ("pass", 7, ["input", "dim"])
    assert [row.direction for row in report.rows] == ["forward", "backward"]
    assert report.cases > 15
    assert 0 < report.ratio <= 1
    assert report.resolution < 1e-4


def test_the_defaults_are_the_documented_ones():
    drawn = ulpcheck.verify("relu", shape=(9,)).cases - ulpcheck.verify("relu", shape=(9,), examples=0).cases
    assert drawn == 20
    assert inspect.signature(ulpcheck.verify).parameters["timeout"].default == 60


def test_a_failure_is_shrunk_saved_and_explained():
    found = failure("softmax", kernels.ignores_strides, helpers.BRIEF, layouts=["sliced"])
    assert isinstance(found, AssertionError)
    assert found.path.is_file()
    assert found.report.failures[0].judgement.case.tensors["input"].size <= 4
    for words in ("is wrong", "(mpmath)", "passes when: input is contiguous"):
        assert words in str(found)
    assert f"replay {found.path.relative_to(Path.cwd())} " in str(found)


def test_a_failure_crosses_processes():
    found = failure("softmax", lambda x: kernels.scaled(x))
    copy = pickle.loads(pickle.dumps(found))
    assert (copy.token, copy.path, str(copy)) == (found.token, found.path, str(found))


def test_a_failure_is_saved_though_its_folder_cannot_be_made(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ULPCHECK_DIR", str(tmp_path / "file" / "cases"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert failure("softmax", kernels.scaled).path.is_file()


def test_the_seed_alone_decides_the_cases():
    first, again, other = ([x.tolist() for x in inputs_seen(seed=seed)] for seed in (1, 1, 2))
    assert first == again != other


def test_a_fault_that_never_recurs_is_reported_with_its_first_case():
    seen = []

    def once(x):
        seen.append(x.detach().clone())
        return kernels.right(x) * (2 if len(seen) == 3 else 1)

    found = failure("softmax", once, helpers.BRIEF)
    assert torch.equal(torch.from_numpy(found.report.failures[0].judgement.case.tensors["input"]), seen[2])
    assert "flaky" in str(found)
    assert "passes when" not in str(found)


def test_an_option_varies_only_if_it_is_named():
    dims, keywords = set(), []
    verify(lambda x, dim: dims.add(dim) or kernels.right(x, dim))
    verify(lambda *args, **kwargs: keywords.append(kwargs) or kernels.right(*args))
    assert len(dims) > 1
    assert not any(keywords)


def test_vary_names_what_a_signature_cannot():
    dims = set()
    verify(lambda x, **rest: dims.add(rest["dim"]) or kernels.right(x, **rest), vary=["dim"])
    assert len(dims) > 1


def test_fixed_reaches_the_oracle_and_a_kernel_that_names_it():
    dims = set()
    verify(lambda x, dim: dims.add(dim) or kernels.right(x, dim), fixed={"dim": 0})
    assert dims == {0}
    verify(lambda x: kernels.right(x, 0), fixed={"dim": 0})
    failure("softmax", lambda x: kernels.right(x, 0), shape=SMALL)


def test_a_partials_keywords_are_fixed():
    assert verify(functools.partial(kernels.right, dim=0)).varied == ["input"]


def test_an_unknown_parameter_keeps_its_default():
    assert verify(lambda x, scale=1: kernels.right(x) * scale).verdict == "pass"


def test_an_optional_tensor_is_none_only_if_that_is_its_default():
    def norm(x, weight):
        seen.add(weight is None)
        weight = None if weight is None else weight.double()
        return F.layer_norm(x.double(), x.shape[-1:], weight).float()

    seen = set()
    verify(norm, "layer_norm", backward=False)
    assert seen == {False}
    verify(lambda x, weight=None: norm(x, weight), "layer_norm", backward=False, examples=30)
    assert seen == {False, True}


def test_a_kernel_may_return_a_dict():
    assert verify(lambda x: {"output": kernels.right(x)}).verdict == "pass"


def test_torchs_function_is_known_by_identity_and_a_wrapper_is_not_excused():
    report = verify(F.log_softmax, "log_softmax", dtype="bfloat16")
    assert report.runs[0].kernel == "torch"
    if not report.known:
        pytest.skip("this torch does not round log_softmax's sum")
    failure("log_softmax", lambda x, dim: F.log_softmax(x, dim), dtype="bfloat16", shape=SMALL, examples=15)


def test_several_dtypes():
    assert {x.dtype for x in inputs_seen(dtype=[torch.float16, "bf16"])} == {torch.float16, torch.bfloat16}


def test_a_dtype_for_each_argument_and_the_output():
    def mixed(x, weight):
        seen.add((x.dtype, weight.dtype))
        return F.layer_norm(x.double(), x.shape[-1:], weight.double()).float()

    seen, dtype = set(), {"input": torch.bfloat16, "weight": torch.float32}
    verify(mixed, "layer_norm", dtype=dtype | {"output": torch.float32}, backward=False)
    assert seen == {(torch.bfloat16, torch.float32)}
    assert "output is float32, not bfloat16" in str(failure("layer_norm", mixed, dtype=dtype, backward=False))


@pytest.mark.parametrize("shape", [(range(2, 4), None, 7), {"input": (range(2, 4), None, 7)}])
def test_a_shape_pins_rank_and_sizes(shape):
    shapes = {tuple(x.shape) for x in inputs_seen(shape=shape, examples=0)}
    assert all(len(each) == 3 and each[0] in (2, 3) and each[2] == 7 for each in shapes)
    assert len({each[1] for each in shapes}) > 1


def test_layouts():
    assert all(x.is_contiguous() for x in inputs_seen(layouts="contiguous"))
    assert not all(x.is_contiguous() for x in inputs_seen())


def test_an_input_may_change_only_if_declared():
    assert "mutates=['input']" in str(failure("softmax", kernels.overwrites, backward=False))
    verify(kernels.overwrites, backward=False, mutates=["input"])


def test_an_exception_is_a_failure_even_a_value_error():
    def refuses(x):
        raise ValueError("no thanks")

    assert "forward raised ValueError: no thanks" in str(failure("softmax", refuses))


def test_unsupported_cases_are_skipped_and_counted():
    def even(x):
        if x.shape[-1] % 2:
            refusals.append(x)
            raise ulpcheck.Unsupported("odd width")
        return kernels.right(x)

    refusals = []
    report = verify(even)
    assert report.skipped == len(refusals) > 0
    assert "skipped: odd width" in str(report)


def unsupported(x):
    raise ulpcheck.Unsupported


@pytest.mark.parametrize(
    ("kernel", "keywords"),
    [
        (unsupported, {}),
        (kernels.right, {"shape": (0, 3)}),
        (kernels.right, {"contract": ulpcheck.Contract(exp_ulps=2.0**40), "shape": (2, 5)}),
    ],
    ids=["all skipped", "no elements", "bounds too wide"],
)
def test_a_run_that_could_see_nothing_is_no_pass(kernel, keywords):
    with pytest.raises(ulpcheck.Inconclusive) as raised:
        verify(kernel, **keywords)
    assert raised.value.report.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("keywords", "error", "remedy"),
    [
        ({"operator": "sofmax"}, ValueError, "did you mean 'softmax'"),
        ({"kernel": "softmax"}, TypeError, "must be a function"),
        ({"kernel": lambda x, axis: x}, TypeError, "By name: dim"),
        ({"kernel": lambda: 0}, TypeError, "no parameter for input"),
        ({"kernel": lambda x: x.tolist()}, TypeError, "return a tensor"),
        ({"kernel": lambda x: kernels.right(x).detach()}, ValueError, "backward=False"),
        ({"kernel": kernels.scaled, "vary": ["dim"]}, TypeError, "add it to the signature"),
        ({"dtype": torch.int32}, ValueError, "use float64"),
        ({"dtype": []}, ValueError, "name at least one"),
        ({"dtype": {"weight": "float32"}}, ValueError, "has only input"),
        ({"device": "gpu"}, ValueError, "such as cpu"),
        ({"contract": "lax"}, ValueError, "strict, standard, eager, loose"),
        ({"layouts": "diagonal"}, ValueError, "contiguous"),
        ({"shape": 5}, TypeError, "tuple of sizes"),
        ({"shape": (-1, 5)}, ValueError, "tuple of sizes"),
        ({"fixed": {"axis": 0}}, ValueError, "has only input, dim"),
        ({"fixed": {"dim": "last"}}, ValueError, "an integer"),
        ({"fixed": {"dim": 4}}, ValueError, "does not fit rank 2"),
        ({"fixed": {"dim": 0}, "vary": ["dim"]}, ValueError, "keep one"),
        ({"mutates": ["weight"]}, ValueError, "has only input"),
        ({"examples": -1}, ValueError, "whole number"),
        ({"seed": 1.5}, ValueError, "whole number"),
        ({"timeout": 0}, ValueError, "positive"),
    ],
)
def test_misuse_names_its_remedy(keywords, error, remedy):
    with pytest.raises(error, match=remedy):
        ulpcheck.verify(**{"operator": "softmax", "kernel": kernels.right, "shape": SMALL, **keywords})
