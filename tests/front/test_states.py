"""The states of training: faulty kernels fail in the state that is named, and correct ones still pass."""

import json
import runpy
from pathlib import Path

import hypothesis
import pytest
import torch

import ulpcheck
from tests.front import state_kernels as kernels
from tests.front.conftest import cli
from tests.front.conftest import failure as brief_failure
from ulpcheck import formula
from ulpcheck.props import operators
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.records import tokens
from ulpcheck.props.search import boundary
from ulpcheck.props.search.budget import Budget
from ulpcheck.runs.jobs import jobs

MODULE = kernels.__name__
ATTENTION = "scaled_dot_product_attention"
LISTS = {"shape": {"params": (range(1, 9),)}, "layouts": "contiguous"}
OUT = {"vary": ["out"]}


def verify(operator, kernel, **keywords):
    return ulpcheck.verify(operator, kernel, **{"examples": 0, **keywords})


def failure(operator, kernel, **keywords):
    """A brief run leaves the states to chance."""
    return brief_failure(operator, kernel, budget=Budget(), **keywords)


def script_status(case, kernel, *words):
    assert cli("repro", case, "-o", "script.py", "--kernel", f"{MODULE}:{kernel}", *words).status == 0
    with pytest.raises(SystemExit) as ended:
        runpy.run_path("script.py")
    return ended.value.code


def assert_fails_everywhere(operator, name, right, words, **keywords):
    """In `verify`, from its token and its file, and in a script; and the `right` kernel in none of them."""
    found = failure(operator, getattr(kernels, name), **keywords)
    assert words in str(found)
    assert "flaky" not in str(found)
    for handle in (found.token, found.path):
        assert ulpcheck.replay(handle, getattr(kernels, name)).verdict == "fail"
    assert ulpcheck.replay(found.token, getattr(kernels, right)).verdict == "pass"
    assert (script_status(found.token, name), script_status(found.path, right)) == (1, 0)
    return found.report.failures[0].judgement.case


@pytest.mark.sampled(18)
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("swaps_needs", "needing a gradient\n"),
        ("wrong_in_one_subset", "called with only x and bias needing a gradient\n"),
        ("wrong_without_gradients", "called with no input needing a gradient\n"),
        ("wrong_under_no_grad", "called under torch.no_grad()\n"),
        ("wrong_under_inference", "called under torch.inference_mode()\n"),
        ("in_place_under_no_grad", "overwrote 1 of 1 elements of x"),
        ("shares_a_workspace", "two calls alive at once"),
        ("shares_a_size", "one call at a time, pass mutates=['workspace']"),
        ("keeps_a_stack", "an earlier call's backward runs between"),
        ("caches_for_ever", "changed in place since an earlier call"),
        ("watches_only_the_weight", "called after bias changed in place"),
        ("caches_what_is_frozen", "called with only x and bias needing a gradient, after weight changed"),
        ("caches_under_no_grad", "called under torch.no_grad(), after"),
        ("uses_up_what_it_saved", "called in a second backward"),
        ("overwrites_its_output", "backward overwrote the forward's output"),
    ],
)
def test_a_fault_is_named_by_its_state_shrunk_and_replayed(name, words):
    case = assert_fails_everywhere(kernels.affine, name, "plain", words)
    assert case.tensors["x"].size == 1


def test_a_cut_graph_in_a_state_is_a_wrong_gradient_and_no_misuse():
    token = failure(kernels.affine, kernels.cuts_the_graph).token
    assert "grad_weight" in str(ulpcheck.replay(token, kernels.cuts_the_graph))


@pytest.mark.thorough
def test_a_path_that_only_some_sizes_take_is_shrunk_to_its_first():
    assert "shape (1, 21)" in str(failure(kernels.affine, kernels.wrong_for_wide_rows_under_no_grad))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("count", "subsets"), [(4, 14), (6, 12)])
def test_each_subset_of_inputs_or_each_alone_and_each_left_out(count, subsets):
    seen = set()

    def concat(tensors):
        seen.add(tuple(each.requires_grad for each in tensors))
        return torch.stack(tensors).double().sum(0).float()

    @formula.operator(**dict.fromkeys("abcdef", "width"))
    def total(a, b, c, d, e=None, f=None):
        return a + b + c + d + (0 if e is None else e + f)

    verify(
        total,
        (lambda a, b, c, d: concat([a, b, c, d]))
        if count == 4
        else lambda a, b, c, d, e, f: concat([a, b, c, d, e, f]),
    )
    assert len(seen) == subsets + 2
    assert {sum(each) for each in seen} == ({0, 1, 2, 3, 4} if count == 4 else {0, 1, 5, 6})


@pytest.mark.sampled(12)
@pytest.mark.parametrize(
    ("name", "mutates"),
    [
        ("only_what_is_needed", []),
        ("differentiable_once", []),
        ("in_double_under_no_grad", []),
        ("in_any_order", []),
        ("caches_by_version", []),
        ("uses_up_its_input", ["x"]),
        ("in_place_under_no_grad", ["x"]),
        ("overwrites_its_output", ["output"]),
        ("uses_up_what_it_saved", ["workspace"]),
        ("shares_a_workspace", ["workspace"]),
        ("like_a_cuda_graph", ["workspace"]),
    ],
)
def test_a_correct_kernel_passes_with_no_remark(name, mutates):
    (run,) = verify(kernels.affine, getattr(kernels, name), mutates=mutates).runs
    assert (run.skipped, run.warnings) == ({}, [])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["like_a_cuda_graph", "reuses_its_gradient"])
def test_a_reused_buffer_gets_a_warning(name):
    (note,) = verify(kernels.affine, getattr(kernels, name)).warnings
    assert "mutates=['workspace']" in note


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("refuses_no_grad", "no input needing a gradient: forward raised AssertionError"),
        ("refuses_a_second_call", "RuntimeError: the workspace is in use"),
        ("returns_more_under_no_grad", "under torch.no_grad()"),
    ],
)
def test_raising_in_a_state_is_a_counted_skip(name, reason):
    report = verify(kernels.affine, getattr(kernels, name))
    assert (report.cases, report.skipped > 0) == (verify(kernels.affine, kernels.plain).cases, True)
    assert reason in str(report)


def test_a_workspace_is_not_first_made_under_inference_mode():
    last = {}

    def kernel(x, weight, bias):
        if last.get("shape") != x.shape:
            last.update(shape=x.shape, ones=torch.ones(x.shape))
        assert not last["ones"].is_inference()
        return kernels.plain(x * last["ones"], weight, bias)

    assert not verify(kernels.affine, kernel).skipped


@pytest.mark.thorough
def test_a_known_fault_can_name_a_state():
    Path("ulpcheck.toml").write_text(
        'format = 1\n[[fault]]\nid = "eval"\nsummary = "no bias"\noperators = "affine"\noutputs = "output"\n'
        'kernels = "*"\nwhen = { "state.mode" = ["no_grad", "inference_mode"] }'
    )
    assert [each.known for each in verify(kernels.affine, kernels.wrong_under_no_grad).known] == ["eval"]
    assert "no input needing" in str(failure(kernels.affine, kernels.wrong_without_gradients))


def test_a_drawn_case_is_checked_in_other_states():
    @hypothesis.settings(max_examples=10, phases=[hypothesis.Phase.generate])
    @hypothesis.given(ulpcheck.cases(kernels.affine, shape=(2, 3)))
    def check(case):
        case.check(kernels.only_what_is_needed)
        case.check(kernels.uses_up_what_it_saved)

    with pytest.raises(ulpcheck.Failure, match="second backward"):
        check()


@pytest.mark.thorough
def test_compare_tries_the_states_too():
    found = ulpcheck.compare(kernels.affine, kernels.plain, kernels.wrong_under_no_grad, examples=0)
    assert found.wrong == ["second"]


@pytest.mark.thorough
def test_states_in_a_worker():
    assert "two calls" in str(failure(kernels.affine, kernels.shares_a_workspace, isolate=True))
    report = verify(kernels.affine, kernels.aborts_under_no_grad, isolate=True)
    assert report.skipped
    assert "warning: under torch.no_grad()" in str(report)


@pytest.mark.thorough
def test_states_of_a_compiled_kernel():
    torch.compiler.reset()
    right, wrong = (
        torch.compile(each, backend="aot_eager") for each in (kernels.plain, kernels.wrong_under_no_grad)
    )
    assert verify(kernels.affine, right).verdict == "pass"
    assert "under torch.no_grad()" in str(failure(kernels.affine, wrong))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("overwrites_y_early", "called with out= the same tensor as output"),
        ("takes_out_for_dense", "unwritten"),
        ("adds_to_out", "called with out= a buffer in the contiguous layout"),
    ],
)
def test_a_fault_with_out(name, words):
    assert_fails_everywhere("softmax_backward", name, "into_out", words, **OUT)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("operator", "kernel"),
    [("softmax_backward", kernels.out_first), ("sigmoid", torch.sigmoid)],
    ids=["required", "torch's"],
)
def test_a_correct_kernel_with_out(operator, kernel):
    report = verify(operator, kernel, shape=(3, 5), **OUT)
    assert ("out" in report.varied, report.skipped) == (True, 0)


def test_out_is_never_passed_unseen():
    with pytest.raises(ulpcheck.Inconclusive, match="no call with out= was judged"):
        verify("softmax_backward", kernels.refuses_out, **OUT)
    for operator, kernel, keywords, remedy in [
        ("softmax_backward", kernels.out_first, {}, r"pass vary=\['out'\]"),
        ("softmax", lambda x: x, OUT, "add it to the signature"),
        ("softmax", None, OUT, "pass a function"),
        ("adamw", lambda p, g, m, v, out=None: None, OUT, "leave that out of vary"),
    ]:
        with pytest.raises((TypeError, ValueError), match=remedy):
            verify(operator, kernel, **keywords)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "words"),
    [("SharesOneCount", "different step counts"), ("DecaysIdleTensors", "gradient of None")],
)
def test_an_optimiser_must_count_each_tensors_steps(name, words):
    assert_fails_everywhere("adamw", name, "Adam", words, **LISTS)


@pytest.mark.thorough
def test_an_optimiser_may_refuse_none_or_have_its_step_fixed():
    assert "a gradient is None" in str(verify("adamw", kernels.NeedsEveryGradient, **LISTS))
    assert not verify("adamw", kernels.SharesOneCount, fixed={"step": 4}, **LISTS).skipped


def attention(wrong_at=0, most=256):
    def kernel(query, key, value):
        assert max(query.shape[-1], value.shape[-1]) <= most
        if query.shape[-1] == wrong_at:
            query = query.detach() + (query - query.detach()) / 2
        return torch.nn.functional.scaled_dot_product_attention(query.float(), key.float(), value.float()).to(
            key.dtype
        )

    return kernel


@pytest.mark.thorough
@pytest.mark.parametrize("head", [192, 256])
def test_a_gradient_that_is_wrong_at_one_large_head(head):
    found = failure(ATTENTION, attention(wrong_at=head), dtype="bfloat16")
    assert "grad_query is wrong" in str(found)
    assert found.report.failures[0].judgement.case.tensors["query"].shape[-1] == head
    assert ulpcheck.replay(found.path, attention(most=128)).verdict == "inconclusive"


@pytest.mark.thorough
def test_a_large_head_may_be_refused_unless_it_is_pinned():
    assert verify(ATTENTION, attention(most=128)).skipped >= 4
    assert "raised AssertionError" in str(failure(ATTENTION, attention(most=128), shape=(1, 1, 2, 256)))


@pytest.mark.parametrize(
    ("axes", "dim", "pin", "shapes"),
    [
        ("... width", -1, None, [(1, 66_000)]),
        ("... width", 0, None, [(66_000, 1)]),
        ("batch tokens width", 1, None, [(1, 66_000, 1)]),
        ("rows width", 0, (None, 4096), []),
        ("rows width", None, None, []),
    ],
)
def test_more_ties_than_float16_can_count(axes, dim, pin, shapes):
    @formula.operator(x=axes)
    def top(x):
        return x * 2 if dim is None else x.amax(dim)

    (job,) = jobs(top, lambda x: x, dtype="float16", shape=pin)
    cases = [each.build(top) for each in boundary.boundary_draws(job.space) if each.recipe.tentative]
    assert [each.tensors["x"].shape for each in cases] == shapes
    assert all((each.tensors["x"] == 1).all() and each.tensors["grad_output"].all() for each in cases)


@pytest.mark.parametrize(
    "state",
    [
        {"mode": "newer"},
        {"frozen": 3},
        {"alias": "weight", "frozen": ["input"]},
        {"out": "broadcast", "frozen": ["input"]},
        {"order": "again", "other": {}},
        {"circumstance": "first idle"},
    ],
    ids=json.dumps,
)
def test_a_token_with_no_valid_state_is_refused(state):
    (job,) = jobs(operators.find("softmax"))
    sound = tokens.encode(next(boundary.boundary_draws(job.space)).recipe, Conditions())
    recipe = tokens.ORDINARY.unpack(sound)[1]["recipe"] | {"state": state}
    with pytest.raises(ValueError, match=r"state of training|is not valid"):
        ulpcheck.replay(tokens.ORDINARY.pack(recipe, Conditions()))
