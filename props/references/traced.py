"""A reference's formula: the trace of one call, in which each dtype is a rounding that a kernel may make."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ulpcheck.errors import MISUSE, OutsideDomain
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.engine.ball import Ball
from ulpcheck.oracles.engine.simulation import Step, noise_of
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.oracles.functions import passed_on, with_gradient
from ulpcheck.oracles.rules.allowances import derived_bound
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case, Typed
from ulpcheck.props.kernel.problems import raised
from ulpcheck.props.references.calling import Called, autocasting
from ulpcheck.props.tracing.custom import NeedsAutograd, intercepted
from ulpcheck.props.tracing.decisions import Decisions
from ulpcheck.props.tracing.graphs import joined
from ulpcheck.props.tracing.rounding import before_last_rounding
from ulpcheck.props.tracing.trace import Trace


@dataclasses.dataclass
class Traced:
    """`watch` is given the first trace of each call, with its real arguments, before it runs."""

    called: Called
    call: Mapping[str, Any]
    watch: Callable[[Trace, Mapping[str, Any]], None] = lambda trace, given: None
    has_autograd: bool = False

    def __call__(self, /, **arguments: Any) -> dict[str, Bounded]:
        try:
            return self._results(arguments)
        except NeedsAutograd:
            self.has_autograd = True
            return self._results(arguments)

    def _results(self, arguments: Mapping[str, Any]) -> dict[str, Bounded]:
        stored = {name: each for name, each in arguments.items() if isinstance(each, Bounded)}
        floating = {name: each for name, each in stored.items() if _array(each).dtype.name in FLOATS}
        inputs = {name: _as_input(each) for name, each in floating.items()}
        dtype_of: dict[str, str] = {}

        def run(decisions: Decisions) -> dict[str, Bounded]:
            trace = Trace(next(iter(floating.values())).arithmetic, decisions, rounds=True)
            trace.has_autograd = self.has_autograd
            trace.tensors.inputs += inputs.values()
            real = {name: dtypes.to_torch(np.array(_array(each), order="C")) for name, each in stored.items()}
            for name, tensor in real.items():
                trace.tensors.bind(tensor, inputs.get(name), varies=name in inputs)
                tensor.requires_grad_(name in self.call["gradients"] and name not in self.call["overwrites"])
            if decisions == Decisions():
                self.watch(trace, real)
            found = self._returned(trace, {**arguments, **real}) | {n: real[n] for n in self.call["updated"]}
            dtype_of.update({name: dtypes.name_of(each.dtype) for name, each in found.items()})
            return {
                name: _as_result(trace.tensors.result(trace.tensors.own(x)), dtype_of[name])
                for name, x in found.items()
            }

        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            autocasting("cpu", None),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")  # of odd cases, which are not the user's doing
            results = joined(run, list(inputs.values()), list(floating.values()))
        return {
            name: Typed(each, dtype_of[name], name in self.call["differentiable"])
            if dtype_of[name] in FLOATS
            else Typed(each, "float64", False)
            for name, each in results.items()
        }

    def _returned(self, trace: Trace, given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        try:
            with intercepted(trace):
                return self.called.results(given, {})
        except MISUSE:
            raise
        except Exception as error:
            raise OutsideDomain(raised("the reference", error).message) from error


def _array(stored: Bounded) -> Array:
    assert stored.leaf is not None
    return stored.leaf.array


def _as_input(stored: Bounded) -> Bounded:
    format, stored.gathers_in = FLOATS[_array(stored).dtype.name], stored.arithmetic.working
    return with_gradient(stored, (stored, lambda g, _: before_last_rounding(g, format)))


def _as_result(x: Bounded, dtype: str) -> Bounded:
    return with_gradient(before_last_rounding(x, FLOATS[dtype]), (x, passed_on)) if dtype in FLOATS else x


def within_the_domain(case: Case, formulas: dict[str, Bounded]) -> dict[str, Bounded]:
    """An element whose exact value is NaN or infinite from finite inputs is not judged."""
    finite = formulas
    if case.has_nonfinite:
        tensors = {name: _made_finite(each) for name, each in case.tensors.items()}
        try:
            found = dataclasses.replace(case, tensors=tensors).expected(
                next(iter(formulas.values())).contract
            )
            finite = {
                name: found[name] if found[name].shape == x.shape else x for name, x in formulas.items()
            }
        except (OutsideDomain, KeyError):
            pass
    return {name: each.admitting(outside_the_domain, finite[name]) for name, each in formulas.items()}


def _made_finite(array: Array) -> Array:
    is_finite = np.isfinite(array)
    return np.where(is_finite, array, array[is_finite][0] if is_finite.any() else np.ones((), array.dtype))


@derived_bound
def outside_the_domain(arithmetic: Arithmetic, own: Ball, from_finite_inputs: Ball) -> Array:
    if np.isfinite(own.size.max(initial=0)):
        return own.error
    return np.where(np.isfinite(own.size) | np.isfinite(from_finite_inputs.size), own.error, np.inf)


@noise_of(outside_the_domain)
def _adds_none(step: Step, own: Ball, other: Ball) -> Array:
    return step.y.error
