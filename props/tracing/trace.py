"""The one front end: it runs torch code for real, and builds the graph from the ATen calls that it meets."""

import inspect
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ulpcheck.errors import OutsideDomain, Untraceable
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded, UnsupportedFormula
from ulpcheck.oracles.formats import FLOATS, Format
from ulpcheck.props.cases import dtypes
from ulpcheck.props.process import internals
from ulpcheck.props.process.places import stack, users_place
from ulpcheck.props.tracing import aten, factories, rounding
from ulpcheck.props.tracing.decisions import Decisions
from ulpcheck.props.tracing.dropout import Dropout, Dropouts, as_a_factor
from ulpcheck.props.tracing.overloads import Overload, described, mapped, tensors_in
from ulpcheck.props.tracing.table import CALL, RULES, Rule, RuleContext, Updating
from ulpcheck.props.tracing.tensors import Tensors

Arguments = Sequence[Any]
Keywords = dict[str, Any]
# Told of each call that is run for real: its name, its rule if it has one, its arguments and its result.
Observer = Callable[[str, Rule | None, Arguments, Any], None]

# What these say of a result, the real call's result says too.
_OF_THE_RESULT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_INDEX_DTYPES = (None, torch.int64, torch.int32, torch.int16)  # None is the same as before
_DROPPING = ("bernoulli", "bernoulli_", "native_dropout")
_ACTIVE = threading.local()


class Trace(internals.DispatchMode):
    def __init__(self, arithmetic: Arithmetic, decisions: Decisions, rounds: bool) -> None:
        internals.TRACING.require()
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors = Tensors(arithmetic, decisions, rounds)
        self.observe: Observer = lambda name, rule, arguments, result: None
        self.is_of_example = (
            False  # of the example, on which checks are made that are too costly for every case
        )
        self.has_autograd = False  # the code runs a backward pass of its own
        self.dropouts: Dropouts | None = None  # without them, dropout is refused as any random call is
        self._opened: list[Any] = []  # the calls that are being taken apart

    @contextmanager
    def running(self) -> Iterator[None]:
        earlier, _ACTIVE.trace = active(), self
        try:
            with torch.enable_grad() if self.has_autograd else internals.below_autograd(), self:
                yield
        finally:
            _ACTIVE.trace = earlier

    def paused(self) -> AbstractContextManager[Any]:
        """For ulpcheck's own work in the middle of the traced code."""
        return internals.without_modes()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {
            key: torch.device("cpu") if key == "device" else each for key, each in (kwargs or {}).items()
        }
        arguments, keywords = mapped(self.tensors.own, (args, keywords))
        op = described(function)
        rule = RULES.get(op.name)
        if "norm" not in op.name:  # there an infinity names the norm
            arguments = tuple(map(self._constant, arguments))
            keywords = {key: self._constant(each) for key, each in keywords.items()}
        if (on_the_cpu := aten.for_the_cpu(op.name, arguments, keywords)) is not None:
            with self:
                return on_the_cpu()
        if op.name in ("complex", "polar") or any(each.is_complex() for each in tensors_in(arguments)):
            return self._of_complex_numbers(function, op, arguments, keywords)
        if op.of_each:
            return self._for_each(op, arguments, keywords)
        if op.is_composite and (op.outs or not rule):
            return self._taken_apart(function, op, arguments, keywords)
        if op.is_view:
            return self._view(function, op, arguments, keywords)
        if self.dropouts and op.name in _DROPPING:
            return self._dropout(self.dropouts, op.name, *arguments, **_chance_among(keywords))
        if op.is_random and not rule:
            _refuse(f"{op.name} draws random numbers, which have no exact result", _STEADY)
        if op.name in aten.REWRITTEN and any(map(self._is_computed, tensors_in(arguments))):
            self._real(function, op, None, *mapped(self.tensors.settled, (arguments, keywords)))
            with self:
                return aten.REWRITTEN[op.name](*arguments, **keywords)
        if op.name == "_local_scalar_dense":
            return self._number(arguments[0])
        keeps_indices = op.name in ("_to_copy", "clone") and keywords.get("dtype") in _INDEX_DTYPES
        if keeps_indices and (indices := self.tensors.indices(arguments[0])):
            self.tensors.bind(copy := self._real(function, op, None, arguments, keywords), indices, True)
            return copy
        if self._is_of_integers(op, arguments, keywords):
            return self._natively(function, op, arguments, keywords)
        if op.name == "copy_":
            return self._copy(*arguments[:2])
        if op.functional or op.outs:
            return self._by_its_functional_form(function, op, arguments, keywords)
        if rule and (result := self._by_rule(function, op, rule, arguments, keywords)) is not NotImplemented:
            return result
        if factories.is_factory(op.name, arguments):
            return self._made(function, op, arguments, keywords)
        if not any(each.is_floating_point() for each in tensors_in((arguments, keywords))):
            settled, named = mapped(self.tensors.settled, (arguments, keywords))
            if not any(each.is_floating_point() for each in tensors_in(function(*settled, **named))):
                return self._natively(function, op, settled, named)
        elif not any(map(self.tensors.varies, tensors_in(arguments))) and not internals.decomposition(
            function
        ):
            return self._as_they_are(self._real(function, op, None, arguments, keywords))
        return self._taken_apart(function, op, arguments, keywords)

    # Calls that need no rule

    def _real(
        self, function: Any, op: Overload, rule: Rule | None, arguments: Arguments, keywords: Keywords
    ) -> Any:
        result = function(*arguments, **keywords)
        for each in tensors_in(result):
            is_odd = each.is_floating_point() and dtypes.name_of(each.dtype) not in FLOATS
            if is_odd or (each.is_complex() and not op.is_view):
                _refuse(f"{op.name} gives {dtypes.name_of(each.dtype)}", f"use {', '.join(FLOATS)}")
        self.observe(op.name, rule, arguments, result)
        return result

    def _of_complex_numbers(
        self, function: Any, op: Overload, arguments: Arguments, keywords: Keywords
    ) -> Any:
        """A complex tensor is always a view of a real one, whose last axis has its two parts."""
        if op.name in aten.BY_PARTS:
            with self:
                return aten.BY_PARTS[op.name](*arguments, **keywords)
        if op.is_view:
            return self._view(function, op, arguments, keywords)
        if not op.is_composite:
            _refuse(f"{op.name} of complex numbers is not supported", "write that step with real ones")
        return self._taken_apart(function, op, arguments, keywords)

    def _constant(self, argument: Any) -> Any:
        if type(argument) is not float or math.isfinite(argument):
            return argument
        return float(self.tensors.decisions.constant(np.asarray(argument)))

    def _is_computed(self, tensor: torch.Tensor) -> bool:
        return tensor.is_floating_point() and self.tensors.varies(tensor)

    def _is_of_integers(self, op: Overload, arguments: Arguments, keywords: Keywords) -> bool:
        """Whether it writes to integers, from integers alone."""
        if op.functional or op.outs or op.name == "copy_":
            target = keywords[op.outs[0]] if op.outs else arguments[0]
            return not any(each.is_floating_point() for each in tensors_in((target, arguments, keywords)))
        return False

    def _natively(self, function: Any, op: Overload, arguments: Arguments, keywords: Keywords) -> Any:
        if op.functional or op.outs or op.name == "copy_":
            for each in tensors_in([keywords[name] for name in op.outs] or arguments[0]):
                self.tensors.settle_in_place(each)
        result = self._real(function, op, None, *mapped(self.tensors.settled, (arguments, keywords)))
        for each in tensors_in(result):
            if not self.tensors.knows(each):
                self.tensors.bind(each, None)
        return result

    def _view(self, function: Any, op: Overload, arguments: Arguments, keywords: Keywords) -> Any:
        source = arguments[0]
        is_cut, was_empty = self.tensors.is_cut(source), not source.numel()
        result = self._real(function, op, None, arguments, keywords)
        if op.name == "lift_fresh":
            self.tensors.fresh.add(internals.storage_key(result))
        if op.name.startswith("resize") and was_empty:
            self.tensors.bind(result.zero_(), None)
        elif op.name.startswith("detach") or (is_cut and torch.Tag.inplace_view not in function.tags):
            for each in tensors_in(result):
                self.tensors.detach(each)
        return result

    def _number(self, tensor: torch.Tensor) -> Any:
        self.observe("item", None, [tensor], None)
        if self._is_computed(tensor):
            return self.tensors.decisions.number(self.tensors.read(tensor))
        return self.tensors.settled(tensor).item()

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        with self:
            fitted = source.to(target.dtype)
            fitted = fitted.reshape(fitted.shape[max(fitted.ndim - target.ndim, 0) :]).expand(target.shape)
        if target.is_floating_point():
            self.tensors.write(target, self.tensors.read(fitted), self.tensors.varies(fitted))
        else:
            self.tensors.settle_in_place(target)
        return target.copy_(self.tensors.settled(fitted).clone())

    def _dropout(
        self, dropouts: Dropouts, name: str, x: torch.Tensor, p: Any = None, train: Any = True
    ) -> Any:
        if p is None and name == "bernoulli_":
            p = 0.5
        if isinstance(chances := x if p is None else p, torch.Tensor):
            if self.tensors.varies(chances) or (chances != chances.flatten()[:1]).any():
                _refuse(f"{name} has chances that differ", "draw the mask outside and pass it in")
            p = float(chances.max()) if chances.numel() else 1
        keep = p if name != "native_dropout" else 1 if train is False else 1 - p
        shape = tuple(x.shape)
        mask = dropouts.next_mask(Dropout(shape, keep)) if 0 < keep < 1 else np.full(shape, float(keep))
        factor = torch.tensor(mask > 0, device=x.device).to(x.dtype)
        self.tensors.bind(
            factor, as_a_factor(mask, self.tensors.arithmetic) if x.is_floating_point() else None
        )
        with self:
            if name == "native_dropout":
                return x * factor * (1 / keep if keep else 0), factor != 0
            return x.copy_(factor) if name == "bernoulli_" else factor

    def _by_its_functional_form(
        self, function: Any, op: Overload, arguments: Arguments, keywords: Keywords
    ) -> Any:
        targets = [keywords.pop(name) for name in op.outs] or [arguments[0]]
        with self:
            found = (op.functional or function.overloadpacket)(*arguments, **keywords)
            for target, each in zip(targets, tensors_in(found), strict=True):
                if op.outs and target.shape != each.shape:
                    target.resize_(each.shape)
                if not torch.can_cast(each.dtype, target.dtype) or target.shape != each.shape:
                    raise RuntimeError(
                        f"the result of {op.name} does not fit the tensor that it is written to"
                    )
                target.copy_(each)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _for_each(self, op: Overload, arguments: Arguments, keywords: Keywords) -> Any:
        each_call = torch.linalg.vector_norm if op.name == "_foreach_norm" else op.of_each
        count = len(next(each for each in arguments if isinstance(each, list | tuple)))
        columns = [each if isinstance(each, list | tuple) else [each] * count for each in arguments]
        if op.name.startswith(("_foreach_addcmul", "_foreach_addcdiv")) and len(columns) == 4:
            with self:
                found = [each_call(*row[:3], value=row[3]) for row in zip(*columns, strict=True)]
        else:
            with self:
                found = [each_call(*row, **keywords) for row in zip(*columns, strict=True)]
        return None if op.name.endswith("_") else found

    def _made(self, function: Any, op: Overload, arguments: Arguments, keywords: Keywords) -> Any:
        result = self._real(function, op, None, arguments, keywords)
        for each in tensors_in(result):
            value = None
            if each.is_floating_point():
                value = factories.exact_value(function, arguments, keywords, each, self.tensors.arithmetic)
                value = rounding.held(value, self.tensors.format(each), sharp=True)
            self.tensors.bind(each, value)
        return result

    def _taken_apart(self, function: Any, op: Overload, arguments: Arguments, keywords: Keywords) -> Any:
        parts = (
            internals.decomposition(function)
            if op.name in aten.BY_THE_COMPILER or not op.is_composite
            else None
        )
        if parts and op.name in aten.UNFUSED and arguments[0].dtype in (torch.float16, torch.bfloat16):
            parts = inspect.unwrap(parts)  # it is a decorator that widens the arguments
        is_circular = not op.is_composite and self._opened.count(function) > 1
        if is_circular or not (parts or op.is_composite):
            outer = next((each for each in self._opened if each.namespace == "aten"), function)
            within = f", which {described(outer).name} calls," if outer is not function else ""
            _refuse(f"the operator {op.name}{within} is not supported", "write that step with other calls")
        self._opened.append(function)
        try:
            # Only the plain backend of attention shows its dropout.
            with sdpa_kernel(SDPBackend.MATH) if op.is_random else nullcontext(), self:
                if parts:
                    return parts(*arguments, **keywords)
                return internals.as_composite(function, *arguments, **keywords)
        finally:
            self._opened.pop()

    # Calls that have one

    def _by_rule(
        self, function: Any, op: Overload, rule: Rule, arguments: Arguments, keywords: Keywords
    ) -> Any:
        tensors, unread = self.tensors, {at: arguments[at] for at in rule.unread}
        arguments = [None if at in unread else each for at, each in enumerate(arguments)]
        if not rule.is_elementwise:
            arguments, keywords = mapped(tensors.settled, (arguments, keywords))
        given = list(tensors_in((arguments, keywords)))
        varies = any(map(tensors.varies, given))
        for each in given[1:] * (op.name in aten.UPDATING):  # before the real call changes their numbers
            tensors.read(each)
        if op.is_random and any(type(each) is float and each for each in arguments):
            return NotImplemented
        result = self._real(
            function, op, rule, [unread.get(*each) for each in enumerate(arguments)], keywords
        )
        results = list(tensors_in(result))
        if not varies and (rule.is_step or not any(each.is_floating_point() for each in results)):
            return self._as_they_are(result)
        if not varies and op.name == "log" and result.isinf().any() and not result.isnan().any():
            stand_in = tensors.decisions.constant(dtypes.to_numpy(result))  # a mask, as of log(keep)
            if tensors.decisions.answers.is_finite:
                return self._as_they_are(dtypes.to_torch(stand_in))
        if rule.rounds and not results[0].is_floating_point():
            return NotImplemented

        format = self._format(rule, arguments, results[0])
        is_cast = rule.is_elementwise or keywords.get("dtype") is not None
        operands, named = mapped(
            lambda each: self._operand(each, rule, results[0], format, is_cast),
            (arguments, {key: each for key, each in keywords.items() if key not in _OF_THE_RESULT}),
        )
        call = RuleContext(
            function, tensors.arithmetic, dtypes.name_of(results[0].dtype), format, tensors.decisions
        )
        found = _applied(rule, op, call, operands, named, is_empty=not results[0].numel())
        if found is NotImplemented:
            return found
        if isinstance(found, Updating):
            for position, new in found.updates.items():
                tensors.write(
                    arguments[position], rounding.held(new, tensors.format(arguments[position])), True
                )
            found = found.result
        contents = found if isinstance(found, list | tuple) else [found]
        return self._bound(op, rule, result, contents, varies)

    def _as_they_are(self, result: Any) -> Any:
        """Constants decide a discrete step as torch does, since a kernel has no better way to."""
        result = mapped(lambda each: each.clone() if self.tensors.knows(each) else each, result)
        for each in tensors_in(result):
            self.tensors.bind(each, None)
        return result

    def _format(self, rule: Rule, arguments: Arguments, result: torch.Tensor) -> Format | None:
        """A comparison's is that of its operands."""
        if result.is_floating_point() or not (rule.is_elementwise and self.tensors.rounds):
            return self.tensors.format(result)
        common = torch.result_type(*arguments) if len(arguments) == 2 else arguments[0].dtype
        return FLOATS.get(dtypes.name_of(common))

    def _operand(
        self, tensor: torch.Tensor, rule: Rule, result: torch.Tensor, format: Format | None, is_cast: bool
    ) -> Any:
        if not (tensor.is_floating_point() or rule.is_elementwise):
            return tensor.numpy().copy()
        x, own = self.tensors.read(tensor), self.tensors.format(tensor)
        is_spread = rule.is_elementwise and tensor.shape != result.shape
        if own is format and not is_spread:
            return rounding.with_held_gradient(x, own, rule.steps)
        x = rounding.with_held_gradient(x, own)
        if is_cast and format and tensor.dtype is not torch.bool and not (own and format.holds(own)):
            x = rounding.held(x, format, sharp=True) if own else rounding.converted(x, format)
        if rule.is_elementwise and rule.steps and own and rounding.is_narrow(format, x):
            x = rounding.with_held_gradient(x.expand(tuple(result.shape)), format, rule.steps)
        return x

    def _bound(self, op: Overload, rule: Rule, result: Any, contents: Sequence[Any], varies: bool) -> Any:
        real = list(result) if isinstance(result, list | tuple) else [result]
        for at, (each, content) in enumerate(zip(real, contents, strict=True)):
            if each is None:
                continue
            if self.tensors.knows(each):  # as a pooling of one element returns its input
                each = real[at] = each.clone()
            if isinstance(content, Bounded):
                content = content.expand(tuple(each.shape)) if rule.is_elementwise else content
                if content.shape != each.shape:
                    raise Untraceable(f"the oracle of {op.name} does not take these shapes{_place()}")
                content = rounding.held(content, self.tensors.format(each)) if rule.rounds else content
            self.tensors.bind(each, content if content is not None else _refusing(op.name, at), varies)
        return type(result)(real) if isinstance(result, list | tuple) else real[0]


_STEADY = "draw them outside and pass them in, or for dropout use verify, p=0 or eval()"


def active() -> Trace | None:
    """The trace that this thread is running."""
    return getattr(_ACTIVE, "trace", None)


def _applied(
    rule: Rule, op: Overload, call: RuleContext, operands: Arguments, keywords: Keywords, is_empty: bool
) -> Any:
    token = CALL.set(call)
    try:
        with np.errstate(all="ignore"):
            return rule.function(*operands, **keywords)
    except (ValueError, IndexError) as error:  # torch took arguments that the oracle does not
        if op.is_composite and not isinstance(error, OutsideDomain):
            return NotImplemented
        if is_empty:
            raise OutsideDomain(f"{op.name} has an empty result{_place()}") from error
        raise Untraceable(
            f"the oracle of {op.name} does not take these arguments: {error}{_place()}"
        ) from error
    finally:
        CALL.reset(token)


def _chance_among(keywords: Keywords) -> Keywords:
    """The generator makes no difference, since the mask is given."""
    return {name: each for name, each in keywords.items() if name != "generator"}


def _refusing(name: str, position: int) -> Callable[[], NoReturn]:
    return lambda: _refuse(f"result {position} of {name} is not supported", "use only its others")


def _place() -> str:
    return users_place(stack())


def _refuse(what: str, remedy: str) -> NoReturn:
    raise UnsupportedFormula(f"{what}{_place()}; {remedy}")
