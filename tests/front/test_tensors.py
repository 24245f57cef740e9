"""A failure's tensors, the place that its text gives, and the file that its command names."""

import pickle
import shlex

import pytest
import torch

import ulpcheck
from tests.front import kernels
from tests.front.conftest import cli, failure
from tests.front.references import example, scale, wrong


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def outside(seen):
    return ~((seen.got.double() - seen.exact).abs() <= seen.bound)


def test_a_failure_gives_its_arguments_and_each_result():
    found = failure(scale, wrong, example=example())
    given, seen = found.arguments, found.compared("grad_x")
    assert list(given) == ["x", "weight", "grad_output.0", "grad_output.1", "shift"]
    x, upstream = given["x"].requires_grad_(), [given["grad_output.0"], given["grad_output.1"]]
    (got,) = torch.autograd.grad(wrong(x, given["weight"], given["shift"]), x, upstream)
    assert torch.equal(seen.got, got)
    exact = upstream[0].double() * given["weight"] + upstream[1][..., None]
    torch.testing.assert_close(seen.exact, exact, rtol=1e-14, atol=0)
    assert outside(seen).sum() == found.report.failures[0].judgement.scores["grad_x"].failing > 0

    seen.got.zero_()
    assert torch.equal(found.compared("grad_x").got, got)
    assert all(
        map(torch.equal, pickle.loads(pickle.dumps(found)).compared("grad_x"), found.compared("grad_x"))
    )
    with pytest.raises(
        ValueError, match=r"'grad_y' is not among .*: output\.0, output\.1, grad_x, grad_weight"
    ):
        found.compared("grad_y")


def test_the_arguments_have_the_strides_that_made_it_fail():
    found = failure("softmax", kernels.ignores_strides, layouts=["sliced"], backward=False)
    x = found.arguments["input"]
    assert not x.is_contiguous()
    torch.testing.assert_close(kernels.ignores_strides(x), found.compared("output").got, equal_nan=True)


def test_a_kernel_that_raised_has_arguments_and_no_results():
    def kernel(x, index):
        raise RuntimeError(f"no {index.dtype}")

    given = torch.randn(5, 3), torch.tensor([4, 0], dtype=torch.int32)
    found = failure(lambda x, index: x.index_select(0, index), kernel, example=given)
    assert found.arguments["index"].dtype == torch.int32
    with pytest.raises(ValueError, match=r"no result of this case was compared.*no torch\.int32"):
        found.compared("output")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("operator", ["softmax", lambda input: input.exp() / input.exp().sum(-1, True)])
def test_the_bound_is_the_one_that_decides(operator, dtype):
    x = torch.randn(4, 6).to(dtype)
    y = x.double().softmax(-1).to(dtype)
    right = ulpcheck.judge(operator, {"input": x}, {"output": y})
    seen = right.compared("output")
    assert (seen.got.dtype, seen.exact.shape, seen.bound.shape) == (dtype, y.shape, y.shape)
    assert torch.equal(right.arguments["input"], x)
    assert not outside(seen).any()
    worst = right.scores["output"].worst
    assert seen.bound[worst.position] == pytest.approx(worst.bound, rel=1e-4, abs=0)
    y[2, 3] = seen.exact[2, 3] + 3 * seen.bound[2, 3]
    off = ulpcheck.judge(operator, {"input": x}, {"output": y})
    assert off.verdict == "fail"
    assert outside(off.compared("output")).nonzero().tolist() == [[2, 3]]


def test_an_element_that_the_reference_gets_as_wrong_has_no_bound():
    ids = torch.tensor([0] * 4096 + [1] * 3)
    inputs = {"table": torch.ones(2, 1).half(), "ids": ids, "grad_output": torch.ones(4099, 1).half()}
    outputs = {"grad_table": torch.tensor([[2048], [2]]).half()}  # torch's float16 sum stops at 2,048 too
    seen = ulpcheck.judge(lambda table, ids: torch.embedding(table, ids), inputs, outputs).compared(
        "grad_table"
    )
    assert seen.exact.tolist() == [[4096], [3]]
    assert outside(seen).tolist() == [[False], [True]]


@pytest.mark.filterwarnings("ignore::ulpcheck.UncheckedWarning")
@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_a_single_number_and_an_empty_result_keep_their_shapes(shape):
    x = torch.ones(shape)
    seen = ulpcheck.judge("relu", {"input": x}, {"output": x}).compared("output")
    assert [each.shape for each in seen] == [shape] * 3
    assert torch.equal(seen.exact, x.double())


def test_the_text_says_where_before_it_gives_the_inputs():
    x = torch.randn(2, 4, 5, 16)
    y = x.tanh()
    y[1, 2, :, 12:] += 1
    lines = str(ulpcheck.judge("tanh", {"input": x}, {"output": y})).splitlines()
    assert lines[1].endswith("20 of 640 elements fail, all in output[1, 2, :, 12:16]")
    assert lines[2].startswith("  input = ")


def test_the_command_names_the_file_from_the_current_folder():
    found = failure(scale, wrong, example=example(), shape="example")
    words = shlex.split(found.report.failures[0].command)
    assert words[:3] == ["ulpcheck", "replay", f"cases/{found.path.name}"]
    assert "ulp2_" not in str(found)
    assert cli(*words[1:]).status == 1
    found.path.unlink()
    assert cli("replay", found.token, *words[3:]).status == 1


TESTS = """
import torch, ulpcheck

def test_module(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    reference, kernel = torch.nn.LayerNorm(4), torch.nn.LayerNorm(4, eps=0.1)
    ulpcheck.verify(reference, kernel, example=(torch.randn(2, 4),), shape="example", examples=0)
"""


@pytest.mark.thorough
def test_pytest_replays_a_references_file_and_gives_the_token_in_ci(pytester, monkeypatch):
    failure(scale, wrong, example=example())  # an inner session forgets the modules that it first imported
    pytester.makepyfile(test_mine=TESTS)
    monkeypatch.setenv("ULPCHECK_DIR", str(pytester.path / "kept"))
    monkeypatch.setenv("CI", "true")
    summary = dict(line.strip().partition(": ")[::2] for line in pytester.runpytest().outlines)
    assert "--ulpcheck-replay=kept/LayerNorm-float32-" in summary["replay"]
    pytester.runpytest(*shlex.split(summary["replay"])[1:]).assert_outcomes(failed=1)
    for file in pytester.path.glob("kept/*"):
        file.unlink()
    assert "--ulpcheck-replay=ulp2_" in summary["without the file"]
    pytester.runpytest(*shlex.split(summary["without the file"])[1:]).assert_outcomes(failed=1)
