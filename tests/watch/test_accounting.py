"""A module is held to all that `verify` holds it to, and a step passes only if its references were used."""

import copy
import gc
import warnings
from types import MethodType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ulpcheck
from ulpcheck.props.watching.module_calls import ModuleCall

pytestmark = pytest.mark.filterwarnings("ignore::ulpcheck.UncheckedWarning")


def plain(module, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * module.weight


def fused(module, x):
    return F.rms_norm(x, module.weight.shape, module.weight, 1e-6)


class Norm(nn.Module):
    def __init__(self, kernel=fused, width=8):
        super().__init__()
        self.weight, self.kernel = nn.Parameter(torch.randn(width)), kernel

    def forward(self, x):
        return self.kernel(self, x)


def negated(module, x):
    return -fused(module, x)


def with_negated_gradient(x):
    return 2 * x.detach() - x


def watched(model, references=None, step=None):
    with ulpcheck.watch(model, {Norm: plain} if references is None else references) as report:
        step() if step else model(torch.randn(4, 8, requires_grad=True)).sin().sum().backward()
    return report


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (lambda m, x: fused(m, x).detach(), "output has no gradient"),
        (lambda m, x: fused(m, x).detach().requires_grad_(), "output has no gradient"),
        (lambda m, x: fused(m, x.detach()), "grad_x is wrong"),
        (lambda m, x: fused(m, x).bfloat16(), "output is bfloat16, not float32"),
        (lambda m, x: fused(m, x)[None], "output has shape (1, 4, 8)"),
    ],
)
def test_dtype_shape_and_gradients_are_as_the_references(kernel, said):
    def model(kernel):
        last = nn.Linear(8, 8)
        last.register_forward_pre_hook(lambda _, given: given[0].float())
        return nn.Sequential(nn.Linear(8, 8), Norm(kernel), last)

    with warnings.catch_warnings():
        warnings.simplefilter("error", ulpcheck.UncheckedWarning)
        assert watched(model(fused))
    report = watched(model(kernel))
    assert not report
    assert any(each.message.startswith("1, ") and said in each.message for each in report.failures), str(
        report
    )


def test_a_result_that_the_reference_detaches_too_needs_no_gradient():
    def reference(module, x):
        return plain(module, x.detach())

    norm, x = (
        Norm(lambda m, x: fused(m, x.detach())).requires_grad_(False),
        torch.randn(4, 8, requires_grad=True),
    )
    assert watched(norm, {Norm: reference}, lambda: (norm(x) * x).sum().backward())


@pytest.mark.parametrize("is_wrong", [False, True])
def test_one_tensor_that_is_passed_twice_has_its_gradient_judged(is_wrong):
    class Product(nn.Module):
        def forward(self, q, k):
            return with_negated_gradient(q * k) if is_wrong else k * q

    module, x = Product(), torch.randn(4, 8, requires_grad=True)
    report = watched(module, {Product: lambda m, q, k: q * k}, lambda: module(x, x).sin().sum().backward())
    assert report.verdict == ("fail" if is_wrong else "pass")


@pytest.mark.parametrize(("kernel", "verdict"), [(fused, "pass"), (negated, "fail")])
@pytest.mark.parametrize("way", ["by name", "without a model", "patched", "subclass"])
def test_forward_is_met_however_it_is_called(way, kernel, verdict):
    class Derived(Norm):
        def forward(self, x):
            return super().forward(x)

    module, forward = (Derived if way == "subclass" else Norm)(kernel), Norm.forward
    if way == "patched":
        module.forward = MethodType(kernel, module)
    before = dict(vars(module))
    report = watched(
        None if way == "without a model" else module, step=lambda: module.forward(torch.randn(4, 8))
    )
    assert report.verdict == verdict, str(report)
    assert (Norm.forward, vars(module).get("forward")) == (forward, before.get("forward"))


def with_one(value, position):
    def kernel(module, x):
        y = fused(module, x)
        y[position] = value
        return y

    return kernel


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("value", "position"), [(torch.nan, -1), (torch.inf, (300, 777)), (0.0, 500)])
def test_a_wrong_row_or_element_of_a_large_result_is_found(value, position):
    module, x = Norm(with_one(value, position), 1024), torch.randn(1024, 1024)
    assert watched(module, step=lambda: module(x)).verdict == "fail"


def test_a_large_result_that_is_right_passes():
    module, x = Norm(width=1024), torch.randn(1024, 1024, requires_grad=True)
    assert watched(module, step=lambda: module(x).sin().sum().backward())


class Spoiling(torch.utils._python_dispatch.TorchDispatchMode):
    """One of torch's own calls, with a fault."""

    def __init__(self, call, position, value):
        super().__init__()
        self.call, self.position, self.value = call, position, value

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket is self.call:
            result[self.position] = self.value
        return result


@pytest.mark.parametrize("call", [torch.ops.aten.mm, torch.ops.aten.tanh], ids=["mm", "tanh"])
@pytest.mark.parametrize(("position", "value"), [((0, 0), 99), ((-1, -1), 99), ((100, 211), torch.nan)])
def test_a_sample_holds_both_ends_and_any_nan(call, position, value):
    x, weight = torch.randn(300, 16), torch.randn(16, 400)
    with Spoiling(call, position, value), ulpcheck.watch() as report:
        (x @ weight).tanh()
    assert [call.__name__ in each.message for each in report.failures] == [True], str(report)


def test_a_call_that_reads_a_storage_is_not_judged_as_if_it_read_a_tensor():
    x = torch.randn(6, 6)
    with pytest.warns(ulpcheck.UncheckedWarning, match="as_strided_copy"):
        assert watched(None, {}, lambda: torch.as_strided_copy(x[1:], (2, 2), (1, 2), 1).sin())


def test_a_step_that_uses_none_of_its_references_is_inconclusive():
    with pytest.warns(ulpcheck.UncheckedWarning, match="none of references= was used") as caught:
        assert watched(Norm(negated), {nn.RMSNorm: plain}).verdict == "inconclusive"
    assert caught[0].filename == __file__


def test_a_spare_key_beside_a_used_one_is_a_warning():
    with pytest.warns(ulpcheck.UncheckedWarning, match="no module is a RMSNorm"):
        assert watched(Norm(), {Norm: plain, nn.RMSNorm: plain})


def test_one_of_two_modules_that_cannot_be_judged_leaves_the_step_inconclusive():
    model = nn.Sequential(Norm(), Norm(lambda m, x: (negated(m, x),)))
    report = watched(model, step=lambda: model(torch.randn(4, 8)))
    assert report.verdict == "inconclusive"
    assert "Norm in 1 could not be judged" in str(report)


@pytest.mark.thorough
def test_a_module_inside_a_compiled_parent_leaves_the_step_inconclusive():
    model = nn.Sequential(Norm(), torch.compile(nn.Sequential(Norm(negated)), backend="aot_eager"))
    report = watched(model, step=lambda: model(torch.randn(4, 8)))
    assert report.verdict in ("fail", "inconclusive"), str(report)


@pytest.mark.parametrize("kernel", [fused, negated, lambda m, x: with_negated_gradient(fused(m, x))])
def test_a_module_inside_another_with_a_reference_is_judged(kernel):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = Norm(kernel)

        def forward(self, x):
            return x + self.norm(x)

    report = watched(Block(), {Norm: plain, Block: Block.forward})
    assert [each.message[:5] for each in report.failures][:1] == ([] if kernel is fused else ["norm,"])
    assert bool(report) == (kernel is fused)


def test_an_argument_that_the_reference_overwrites_is_judged():
    class Residual(nn.Module):
        def forward(self, x, residual):
            return x + residual

    module, references = Residual(), {Residual: lambda m, x, residual: residual.add_(x)}
    report = watched(module, references, lambda: module(torch.randn(4), torch.randn(4)))
    assert "residual is wrong" in report.failures[0].message


def test_an_argument_that_only_the_module_overwrites_is_a_warning():
    module = nn.ReLU(inplace=True)
    with pytest.warns(ulpcheck.UncheckedWarning, match="it overwrites input, whose new value is not judged"):
        assert watched(module, {nn.ReLU: lambda m, input: input.relu()}, lambda: module(torch.randn(64)))


def test_an_error_of_ulpchecks_own_leaves_the_step_inconclusive(monkeypatch):
    monkeypatch.setattr("ulpcheck.props.watching.calls.CallJudge.check", lambda *_: 1 / 0)
    report = watched(nn.Sequential(Norm(), nn.Tanh()))
    assert report.verdict == "inconclusive"
    assert "ZeroDivisionError" in str(report)


class Logarithm(nn.Module):
    def forward(self, x):
        return x.log()


@pytest.mark.parametrize("ending", ["backward", "item", "kept", "dropped"])
def test_a_loss_that_turns_nan_fails_at_the_call_that_began_it(ending):
    model, kept = nn.Sequential(nn.Linear(8, 8), Logarithm(), nn.Linear(8, 8)), []

    def step():
        loss = model(torch.randn(4, 8)).square().mean()
        {"backward": loss.backward, "item": loss.item, "kept": lambda: kept.append(loss)}.get(ending, list)()
        if ending != "dropped":
            torch.ones(3).sum()

    (failure,) = watched(model, {}, step).failures
    assert failure.message.startswith("1, forward: log (at ")
    assert "makes the first NaN or inf, and the loss" in failure.message


def test_a_loss_that_is_infinite_fails_and_so_does_nan_in_the_data():
    model = nn.Linear(8, 8)
    (failure,) = watched(model, {}, lambda: (model(torch.ones(8)) * 1e3).exp().sum().backward()).failures
    assert "forward: exp" in failure.message
    data = torch.full((4, 8), torch.nan)
    (failure,) = watched(model, {}, lambda: model(data).sum().backward()).failures
    assert "is the first to read a NaN or inf" in failure.message


def test_masks_and_a_nan_that_never_reaches_the_loss_do_not_fail():
    x = torch.randn(4, 8, requires_grad=True)

    def step():
        scores = x.masked_fill(torch.eye(4, 8, dtype=torch.bool), -torch.inf)
        scores.min().item()
        (scores.softmax(-1)[:, 5].sum() + x.detach().log().nan_to_num().sum()).backward()

    assert watched(None, {}, step)


def test_a_weight_that_turns_nan_fails_at_the_backward_call_that_began_it():
    model = nn.Linear(8, 8, bias=False)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(torch.zeros(4, 8)).square().sum().sqrt().backward()
        optimizer.step()

    (failure,) = watched(model, {}, step).failures
    assert "backward: div" in failure.message
    assert "a weight is then not finite" in failure.message


def test_gradients_that_overflow_under_a_scaler_do_not_fail():
    model = nn.Sequential(nn.Linear(8, 8), Norm(), nn.Linear(8, 8))
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", 2.0**40)

    def step():
        with torch.autocast("cpu", torch.float16):
            loss = model[2](model[1](model[0](torch.randn(4, 8)).float())).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        assert not nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite()
        scaler.step(optimizer)

    with pytest.warns(ulpcheck.UncheckedWarning, match="its operands hold NaN or infinity"):
        report = watched(model, step=step)
    assert report, str(report)


def test_a_weight_that_is_updated_by_hand_or_a_loss_with_its_own_gradient_still_fails():
    model = nn.Linear(8, 8, bias=False)

    def by_hand():
        model(torch.zeros(4, 8)).square().sum().sqrt().backward()
        model.weight.data.add_(model.weight.grad, alpha=-0.1)

    assert "a weight is then not finite" in watched(model, {}, by_hand).failures[0].message
    model = nn.Linear(8, 8)
    report = watched(model, {}, lambda: model(torch.randn(4, 8)).sqrt().backward(torch.ones(4, 8)))
    assert "forward: sqrt" in report.failures[0].message


def test_an_integer_made_of_an_infinity_and_a_sparse_gradient_do_not_spoil_a_step():
    table = nn.Embedding(10, 8, sparse=True)

    def step():
        torch.arange(4.0).log().long()
        table(torch.tensor([1, 2, 2])).sin().sum().backward()

    assert watched(table, {}, step)


@pytest.mark.parametrize("factor", [0, 1])
def test_a_gradient_that_is_zero_throughout_is_held_to_its_absolute_bound(factor):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.randn(16, 1))

        def forward(self, x):
            return (x + self.bias).softmax(-1) + factor * (self.bias - self.bias.detach())

    module, x = Shifted().bfloat16(), torch.randn(16, 8).bfloat16()
    references = {Shifted: lambda m, x: (x + m.bias).softmax(-1)}
    report = watched(module, references, lambda: (module(x) * 100).sin().sum().backward())
    assert report.verdict == ("fail" if factor else "pass"), str(report)


def test_a_module_whose_work_its_fused_parent_does_needs_no_call():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = Norm()

        def forward(self, x):
            return x + fused(self.norm, x)

    assert watched(Block(), {Norm: plain, Block: lambda m, x: x + plain(m.norm, x)})


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_that_was_not_asked_for_is_not_missing(create_graph):
    module, x = Norm(lambda m, x: x * m.weight), torch.randn(4, 8, requires_grad=True)

    def step():
        (gradient,) = torch.autograd.grad(module(x).sin().sum(), x, create_graph=create_graph)
        gradient.square().sum().backward() if create_graph else None

    report = watched(module, {Norm: lambda m, x: m.weight * x}, step)
    assert report, str(report)
    assert any("create_graph" in each for each in report.warnings) == create_graph


def test_a_module_that_changes_its_own_parameter_is_a_warning():
    def kernel(module, x):
        with torch.no_grad():
            module.weight.mul_(2)
        return fused(module, x)

    with pytest.warns(ulpcheck.UncheckedWarning, match="it overwrites weight"):
        watched(Norm(kernel))


def test_a_copy_of_a_patched_module_computes_with_its_own_weights():
    module, copies, x = Norm(), [], torch.randn(4, 8)
    module.forward = MethodType(fused, module)
    watched(module, step=lambda: copies.append(copy.deepcopy(module)))
    copies[0].weight.data.zero_()
    assert not copies[0](x).any()


def test_a_call_whose_graph_is_gone_is_not_kept():
    module = Norm()

    def step():
        for _ in range(5):
            module(torch.randn(4, 8))
        gc.collect()
        assert not [each for each in gc.get_objects() if type(each) is ModuleCall and each.waiting]

    assert watched(module, step=step)


def test_a_reference_gets_a_cache_as_it_was_before_the_call():
    class Summing(nn.Module):
        def forward(self, x, cache):
            cache.seen.append(x)
            return sum(cache.seen) * 2

    def reference(module, x, cache):
        cache.seen.append(x)
        return 2 * sum(cache.seen)

    module, cache = Summing(), SimpleNamespace(seen=[])
    report = watched(module, {Summing: reference}, lambda: [module(torch.randn(64), cache) for _ in range(3)])
    assert report, str(report)


def test_a_cache_that_the_reference_adds_to_is_a_warning():
    class Negating(nn.Module):
        def forward(self, x, cache):
            cache.seen.append(-x)
            return x * 2

    def reference(module, x, cache):
        cache.seen.append(x)
        return 2 * x

    module, cache = Negating(), SimpleNamespace(seen=[])
    with pytest.warns(ulpcheck.UncheckedWarning, match=r"sets arguments\.1\.seen\.0, which is not judged"):
        watched(module, {Negating: reference}, lambda: module(torch.randn(64), cache))
