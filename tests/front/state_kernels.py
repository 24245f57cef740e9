"""Kernels that are right in the usual call. Some stay right in every state of training, and some do not."""

import os
import weakref

import torch
from torch.autograd.function import once_differentiable

import ulpcheck
from ulpcheck import formula


@formula.operator(x="rows width", weight="width", bias="width")
def affine(x, weight, bias):
    return x * weight + bias


def by_hand(forward, backward):
    """A kernel of `affine`, whose `forward(ctx, x, weight, bias)` and `backward(ctx, grad)` are given."""
    function = type(
        "ByHand",
        (torch.autograd.Function,),
        {"forward": staticmethod(forward), "backward": staticmethod(backward)},
    )
    return lambda x, weight, bias: function.apply(x, weight, bias)


def _saving(ctx, x, weight, bias):
    ctx.save_for_backward(x, weight)
    return x * weight + bias


def _gradients(grad, x, weight):
    return grad * weight, (grad * x).sum(0), grad.sum(0)


def _from_saved(ctx, grad):
    return _gradients(grad, *ctx.saved_tensors)


def _where_needed(needs):
    def backward(ctx, grad):
        pairs = zip(_from_saved(ctx, grad), needs(*ctx.needs_input_grad), strict=True)
        return tuple(each if is_needed else None for each, is_needed in pairs)

    return by_hand(_saving, backward)


def plain(x, weight, bias):
    return x * weight + bias


only_what_is_needed = _where_needed(lambda x, weight, bias: (x, weight, bias))
swaps_needs = _where_needed(lambda x, weight, bias: (x, bias, weight))
wrong_in_one_subset = _where_needed(lambda x, weight, bias: (x, weight, bias and (weight or not x)))
differentiable_once = by_hand(_saving, once_differentiable(_from_saved))


def cuts_the_graph(x, weight, bias):
    with torch.set_grad_enabled(x.requires_grad):
        return plain(x, weight, bias)


def _drops_bias(is_fast):
    return lambda x, weight, bias: x * weight if is_fast(x, weight, bias) else plain(x, weight, bias)


wrong_under_no_grad = _drops_bias(lambda *_: not torch.is_grad_enabled())
wrong_under_inference = _drops_bias(lambda *_: torch.is_inference_mode_enabled())
wrong_without_gradients = _drops_bias(lambda *tensors: not any(each.requires_grad for each in tensors))
wrong_for_wide_rows_under_no_grad = _drops_bias(lambda x, *_: x.shape[1] > 20 and not torch.is_grad_enabled())


def in_place_under_no_grad(x, weight, bias):
    can_reuse = not torch.is_grad_enabled() and x.is_contiguous()
    return x.mul_(weight).add_(bias) if can_reuse else plain(x, weight, bias)


def in_double_under_no_grad(x, weight, bias):
    return plain(x if torch.is_grad_enabled() else x.double(), weight, bias).to(x.dtype)


def in_any_order(x, weight, bias):
    order = torch.randperm(len(x))
    return plain(x[order], weight, bias)[order.argsort()]


def refuses_no_grad(x, weight, bias):
    assert torch.is_grad_enabled(), f"for training only, not {x.shape}"
    return plain(x, weight, bias)


def aborts_under_no_grad(x, weight, bias):
    return plain(x, weight, bias) if torch.is_grad_enabled() else os._exit(3)


def returns_more_under_no_grad(x, weight, bias):
    y = plain(x, weight, bias)
    return y if torch.is_grad_enabled() else (y, None) if len(x) % 2 else {"output": y, "sum": y.sum()}


_WORKSPACES, _LAST, _STACK = {}, {}, []


def _workspace(name, like):
    return _WORKSPACES.setdefault((name, like.shape, like.dtype), torch.zeros(like.shape, dtype=like.dtype))


def _into_workspace(ctx, x, weight, bias):
    ctx.kept = _workspace("x", x).copy_(x), weight
    return plain(x, weight, bias)


def _into_static_buffers(ctx, x, weight, bias):
    return _workspace("output", x).copy_(_into_workspace(ctx, x, weight, bias)).detach()


def _with_global_size(ctx, x, weight, bias):
    _LAST["rows"] = len(x)
    return _saving(ctx, x, weight, bias)


def _by_global_size(ctx, grad):
    return *_from_saved(ctx, grad)[:2], (grad.double().mean(0).nan_to_num() * _LAST["rows"]).to(grad.dtype)


def _onto_stack(ctx, x, weight, bias):
    _STACK.append((x, weight))
    return plain(x, weight, bias)


def _exclusively(ctx, x, weight, bias):
    if _LAST.get("user", lambda: None)():
        raise RuntimeError("the workspace is in use")
    _LAST["user"] = weakref.ref(ctx)
    return _into_workspace(ctx, x, weight, bias)


def _releasing(ctx, grad):
    _LAST.pop("user", None)
    return _from_kept(ctx, grad)


def _from_kept(ctx, grad):
    return _gradients(grad, *ctx.kept)


def _into_static_gradient(ctx, grad):
    first, *others = _from_saved(ctx, grad)
    return _workspace("gradient", first).copy_(first), *others


shares_a_workspace = by_hand(_into_workspace, _from_kept)
shares_a_size = by_hand(_with_global_size, _by_global_size)
keeps_a_stack = by_hand(_onto_stack, lambda ctx, grad: _gradients(grad, *_STACK.pop()))
like_a_cuda_graph = by_hand(_into_static_buffers, _from_kept)
refuses_a_second_call = by_hand(_exclusively, _releasing)
reuses_its_gradient = by_hand(_saving, _into_static_gradient)


def _caching(is_stale, applies=lambda weight: True):
    def kernel(x, weight, bias):
        if not applies(weight) or weight.is_inference():
            return plain(x, weight, bias)
        if not hasattr(weight, "packed") or is_stale(weight, bias):
            weight.packed = weight.detach().clone(), bias.detach().clone()
            weight.versions = weight._version, bias._version, id(bias)
        w, b = weight.packed
        return plain(x, w + (weight - weight.detach()), b + (bias - bias.detach()))

    return kernel


caches_by_version = _caching(lambda w, b: w.versions != (w._version, b._version, id(b)))
caches_for_ever = _caching(lambda w, b: False)
watches_only_the_weight = _caching(lambda w, b: w.versions[::2] != (w._version, id(b)))
caches_what_is_frozen = _caching(lambda w, b: False, lambda weight: not weight.requires_grad)
caches_under_no_grad = _caching(lambda w, b: False, lambda weight: not torch.is_grad_enabled())


def _keeping_a_copy(ctx, x, weight, bias):
    ctx.kept = x.clone(memory_format=torch.contiguous_format), weight
    return plain(x, weight, bias)


def _keeping_dense(ctx, x, weight, bias):
    ctx.kept = x.detach().contiguous(), weight
    return plain(x, weight, bias)


def _using_up(ctx, grad):
    x, weight = ctx.kept
    return grad * weight, x.mul_(grad).sum(0), grad.sum(0)


def _keeping_the_output(ctx, x, weight, bias):
    ctx.output = _saving(ctx, x, weight, bias)
    return ctx.output.detach()


def _into_the_output(ctx, grad):
    first, *others = _from_saved(ctx, grad)
    return ctx.output.copy_(first), *others


uses_up_what_it_saved = by_hand(_keeping_a_copy, _using_up)
uses_up_its_input = by_hand(_keeping_dense, _using_up)
overwrites_its_output = by_hand(_keeping_the_output, _into_the_output)


# Softmax's backward, into a buffer.


def _softmax_backward(dy, y):
    return y * (dy - (y * dy).sum(-1, keepdim=True))


def into_out(dy, y, out=None):
    return _softmax_backward(dy, y) if out is None else out.copy_(_softmax_backward(dy, y))


def out_first(out, dy, y):
    out.copy_(_softmax_backward(dy, y))


def overwrites_y_early(dy, y, out):
    total = (y * dy).sum(-1, keepdim=True)
    return torch.sub(dy, total, out=out).mul_(y)


def takes_out_for_dense(dy, y, out=None):
    return into_out(dy, y, None if out is None else out.contiguous())


def adds_to_out(dy, y, out=None):
    return _softmax_backward(dy, y) if out is None else out.mul_(0).add_(_softmax_backward(dy, y))


def refuses_out(dy, y, out=None):
    if out is not None:
        raise ulpcheck.Unsupported
    return _softmax_backward(dy, y)


class Adam(torch.optim.Optimizer):
    """`count` is the step whose bias correction a tensor gets."""

    def __init__(self, params, lr, betas, eps, weight_decay):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def count(self, weight, stepping):
        return self.state[weight]["step"]

    def idle(self, weight):
        pass

    @torch.no_grad()
    def step(self):
        lr, (beta1, beta2), eps, decay = (self.defaults[n] for n in ("lr", "betas", "eps", "weight_decay"))
        stepping = [w for w in self.param_groups[0]["params"] if w.grad is not None or self.idle(w)]
        for w in stepping:
            if not self.state[w]:
                self.state[w].update(step=0, exp_avg=torch.zeros_like(w), exp_avg_sq=torch.zeros_like(w))
            self.state[w]["step"] += 1
        for w in stepping:
            m, v, t = self.state[w]["exp_avg"], self.state[w]["exp_avg_sq"], self.count(w, stepping)
            m.lerp_(w.grad, 1 - beta1)
            v.mul_(beta2).addcmul_(w.grad, w.grad, value=1 - beta2)
            denominator = (v / (1 - beta2**t)).sqrt() + eps
            w.mul_(1 - lr * decay).addcdiv_(m, denominator, value=-lr / (1 - beta1**t))


class SharesOneCount(Adam):
    def count(self, weight, stepping):
        return self.state[stepping[-1]]["step"]


class DecaysIdleTensors(Adam):
    def idle(self, weight):
        weight.mul_(1 - self.defaults["lr"] * self.defaults["weight_decay"])


class NeedsEveryGradient(Adam):
    def idle(self, weight):
        raise RuntimeError("a gradient is None")
