"""The one front end: it runs torch code for real, and builds the graph from the ATen calls that it meets."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes
from ulpcheck.props.process import internals
from ulpcheck.props.tracing import factories
from ulpcheck.props.tracing.aten.rewritten import BY_PARTS, REWRITTEN, by_other_calls
from ulpcheck.props.tracing.overloads import Overload, described, mapped, tensors_in
from ulpcheck.props.tracing.table import RULES, Call, Rule
from ulpcheck.props.tracing.tensors import Tensors, refusal

Arguments = Sequence[Any]
Keywords = dict[str, Any]
# Told of each call that is run for real: its name, its rule if it has one, its arguments and its result.
Observer = Callable[[str, Rule | None, Arguments, Any], None]

ACTIVE: ContextVar["Trace | None"] = ContextVar("trace", default=None)
active = ACTIVE.get  # the trace that this thread is running

_INDEX_DTYPES = (None, torch.int64, torch.int32, torch.int16)  # None is the same as before
_DROPPING = ("bernoulli", "bernoulli_", "native_dropout")
_STEADY = "draw them outside and pass them in, or for dropout use verify, p=0 or eval()"
# torch's own way to take these apart may end in a library's call for the whole of them.
_BY_THE_COMPILER = ("lstm",)
# Their decompositions widen half precision first. torch's own kernels, or their gradients, round each step.
_UNFUSED = (
    *("linalg_cross", "glu", "logit", "sinc", "special_entr", "logaddexp2"),
    *("mse_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy"),
)


class Trace(internals.DispatchMode):
    """`has_autograd` is for code that runs a backward pass of its own."""

    def __init__(self, tensors: Tensors, has_autograd: bool = False, takes_dropout: bool = False) -> None:
        internals.TRACING.require()
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors, self.has_autograd, self._takes_dropout = tensors, has_autograd, takes_dropout
        self.observe: Observer = lambda name, rule, arguments, result: None
        self.is_of_example = False  # on which checks are made that are too costly for every case
        self._opened: list[Any] = []  # the calls that are being taken apart

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, tensors = described(function), self.tensors
        arguments = [self._received(op, each) for each in (*args, *op.defaults[len(args) :])]
        keywords = {key: self._received(op, each) for key, each in (kwargs or {}).items()}
        if "device" in keywords:
            keywords["device"] = torch.device("cpu")
        rule, given = RULES.get(op.name), list(tensors_in(arguments))
        is_complex = op.name in ("complex", "polar") or any(each.is_complex() for each in given)
        if spelling := BY_PARTS.get(op.name) if is_complex else by_other_calls(op, arguments):
            with self:
                return spelling(*arguments, **keywords)
        if op.is_composite and (op.outs or is_complex or not rule):
            return self._taken_apart(op, arguments, keywords)
        if op.is_view:
            return self._view(op, arguments, keywords)
        if is_complex:
            raise refusal(f"{op.name} of complex numbers is not supported", "write that step with real ones")
        if self._takes_dropout and op.name in _DROPPING and not op.outs:
            return self._dropout(op.name, *arguments)
        if op.is_random and not rule:
            raise refusal(f"{op.name} draws random numbers, which have no exact result", _STEADY)
        if op.name in REWRITTEN and any(map(tensors.is_computed, given)):
            self._real(op, *mapped(tensors.settled, (arguments, keywords)))
            with self:
                return REWRITTEN[op.name](*arguments, **keywords)
        if op.name == "_local_scalar_dense":
            self.observe("item", None, given, None)
            return tensors.number(given[0])
        keeps_indices = op.name in ("_to_copy", "clone") and keywords.get("dtype") in _INDEX_DTYPES
        if keeps_indices and (indices := tensors.indices(given[0])):
            return tensors.bind(self._real(op, arguments, keywords), indices, varies=True)
        if op.functional or op.outs:
            return self._in_place(op, arguments, keywords)
        if rule and (result := self._by_rule(op, rule, arguments, keywords)) is not NotImplemented:
            return result
        if factories.is_factory(op.name, arguments):
            return factories.entered(tensors, self._real(op, arguments, keywords), op, arguments, keywords)
        if not _has_floats([given, keywords]):
            settled, named = mapped(tensors.settled, (arguments, keywords))
            if not _has_floats(function(*settled, **named)):
                return tensors.as_they_are(self._real(op, settled, named))
        elif not any(map(tensors.varies, given)) and not internals.decomposition(function):
            return tensors.as_they_are(self._real(op, arguments, keywords))
        # A decomposition may skip a step for an argument that is left out.
        return self._taken_apart(op, arguments[: len(args)], keywords)

    def _received(self, op: Overload, argument: Any) -> Any:
        # In a norm, an infinity only names the order.
        if type(argument) is float and not math.isfinite(argument) and "norm" not in op.name:
            return float(self.tensors.decisions.constant(np.asarray(argument)))
        return mapped(self.tensors.own, argument)

    def _real(self, op: Overload, arguments: Arguments, keywords: Keywords, rule: Rule | None = None) -> Any:
        result = op.function(*arguments, **keywords)
        for each in tensors_in(result):
            is_odd = each.is_floating_point() and dtypes.name_of(each.dtype) not in FLOATS
            if is_odd or (each.is_complex() and not op.is_view):
                raise refusal(f"{op.name} gives {dtypes.name_of(each.dtype)}", f"use {', '.join(FLOATS)}")
        self.observe(op.name, rule, arguments, result)
        return result

    def _view(self, op: Overload, arguments: Arguments, keywords: Keywords) -> Any:
        is_cut, was_empty = self.tensors.is_cut(arguments[0]), not arguments[0].numel()
        result = self._real(op, arguments, keywords)
        if op.name == "lift_fresh":  # the code made it itself, as by torch.tensor, and so may write to it
            self.tensors.memory(result).is_users = False
        if op.name.startswith("resize") and was_empty:
            self.tensors.bind(result.zero_(), None)
        elif op.name.startswith("detach") or (is_cut and torch.Tag.inplace_view not in op.function.tags):
            self.tensors.detached.update((id(each), each) for each in tensors_in(result))
        return result

    def _dropout(self, name: str, x: torch.Tensor, p: Any = None, train: Any = True) -> Any:
        if isinstance(chances := x if p is None else p, torch.Tensor):
            if self.tensors.varies(chances) or (chances != chances.flatten()[:1]).any():
                raise refusal(f"{name} has chances that differ", "draw the mask outside and pass it in")
            p = float(chances.max()) if chances.numel() else 1
        keep = p if name != "native_dropout" else 1 if train is False else 1 - p
        mask = self.tensors.decisions.mask(tuple(x.shape), keep)
        factor = torch.tensor(mask > 0, device=x.device).to(x.dtype)
        self.tensors.bind(factor, factories.of_mask(self.tensors, mask) if x.is_floating_point() else None)
        with self:
            if name == "native_dropout":
                return x * factor * (1 / keep if keep else 0), factor != 0
            return x.copy_(factor) if name == "bernoulli_" else factor

    def _in_place(self, op: Overload, arguments: Arguments, keywords: Keywords) -> Any:
        """Or with `out=`. It is the functional form and a copy, unless it has only integers."""
        targets = [keywords[name] for name in op.outs] or arguments[:1]
        if not _has_floats([arguments, keywords]):
            for target in tensors_in(targets):
                self.tensors.settle_in_place(target)
            return self._real(op, *mapped(self.tensors.settled, (arguments, keywords)))
        if op.name == "copy_":
            return self._copy(*arguments[:2])
        others = {key: each for key, each in keywords.items() if key not in op.outs}
        with self:
            found = (op.functional or op.function.overloadpacket)(*arguments, **others)
            for target, each in zip(targets, tensors_in(found), strict=True):
                if op.outs and target.shape != each.shape:
                    target.resize_(each.shape)
                if not torch.can_cast(each.dtype, target.dtype) or target.shape != each.shape:
                    raise RuntimeError(f"the result of {op.name} does not fit the tensor that it goes to")
                target.copy_(each)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        with self:
            fitted = source.to(target.dtype)
            fitted = fitted.reshape(fitted.shape[max(fitted.ndim - target.ndim, 0) :]).expand(target.shape)
        if target.is_floating_point():
            self.tensors.write(target, self.tensors.read(fitted), self.tensors.varies(fitted))
        else:
            self.tensors.settle_in_place(target)
        return target.copy_(self.tensors.settled(fitted).clone())

    def _taken_apart(self, op: Overload, arguments: Arguments, keywords: Keywords) -> Any:
        is_by_torch = op.is_composite and op.name not in _BY_THE_COMPILER
        parts = None if is_by_torch else internals.decomposition(op.function)
        if parts and op.name in _UNFUSED and arguments[0].dtype in (torch.float16, torch.bfloat16):
            parts = inspect.unwrap(parts)  # it is a decorator that widens the arguments
        if not op.is_composite and (not parts or self._opened.count(op.function) > 1):  # or it is circular
            outer = next((each for each in self._opened if each.namespace == "aten"), op.function)
            what = op.name if outer is op.function else f"{op.name}, which {described(outer).name} calls,"
            raise refusal(f"the operator {what} is not supported", "write that step with other calls")
        self._opened.append(op.function)
        try:
            # Only the plain backend of attention shows its dropout.
            with sdpa_kernel(SDPBackend.MATH) if op.is_random else nullcontext(), self:
                if parts:
                    return parts(*arguments, **keywords)
                return internals.as_composite(op.function, *arguments, **keywords)
        finally:
            self._opened.pop()

    def _by_rule(self, op: Overload, rule: Rule, arguments: Arguments, keywords: Keywords) -> Any:
        if op.is_random and any(type(each) is float and each for each in arguments):  # attention's dropout
            return NotImplemented
        tensors, unread = self.tensors, {at: arguments[at] for at in rule.unread}
        arguments = [None if at in unread else each for at, each in enumerate(arguments)]
        if not rule.is_elementwise:
            arguments, keywords = mapped(tensors.settled, (arguments, keywords))
        for each in tensors_in([arguments[at] for at in rule.updated]):  # before the real call changes them
            tensors.read(each)
        varies = any(map(tensors.varies, tensors_in((arguments, keywords))))
        result = self._real(op, [unread.get(*each) for each in enumerate(arguments)], keywords, rule)
        if not varies and (rule.is_step or not _has_floats(result)):
            return tensors.as_they_are(result)
        if not varies and op.name == "log" and result.isinf().any() and not result.isnan().any():
            stand_in = tensors.decisions.constant(dtypes.to_numpy(result))  # a mask, as of log(keep)
            if tensors.decisions.answers.is_finite:
                return tensors.as_they_are(dtypes.to_torch(stand_in))
        if rule.rounds and not _has_floats(result):
            return NotImplemented
        return Call(tensors, op, rule, arguments, keywords, result, varies).applied()


def _has_floats(value: Any) -> bool:
    return any(each.is_floating_point() for each in tensors_in(value))
