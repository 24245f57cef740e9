"""Define an operator by its formula, and get its oracle, bounds, gradients and search.

    import torch.nn.functional as F
    from ulpcheck import formula

    @formula.operator(gate="... width", up="... width")
    def swiglu(gate, up):
        return formula.stored(F.silu(gate)) * up

    ulpcheck.verify(swiglu, my_kernel)

A formula is torch code. Each built-in operator is here too, as in `formula.rms_norm(x)`.
docs/own-operator.md has more.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ulpcheck.errors import BadType
from ulpcheck.oracles.bounded import UnsupportedFormula
from ulpcheck.props import operators
from ulpcheck.props.cases.axes import AxisRule
from ulpcheck.props.cases.description import Description, indices, mask, tensor
from ulpcheck.props.cases.operator import Judging, Operator, Sampling
from ulpcheck.props.tracing.formulas import call_built_in, either, over_bounded, saved, signature_of, stored
from ulpcheck.props.tracing.trace import active
from ulpcheck.props.verdicts.invariants import conserved

__all__ = [
    "UnsupportedFormula",
    "axis",
    "either",
    "indices",
    "mask",
    "operator",
    "saved",
    "stored",
    "tensor",
]

axis = AxisRule


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class _Own(Operator):
    function: Callable[..., Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """The formula itself, for use inside another."""
        if active() is None:
            raise BadType(
                f"{self.name} is an operator, not a kernel; write ulpcheck.verify({self.name}, kernel)"
            )
        return self.function(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"<operator {self.name}{inspect.signature(self.function)}>"


def operator(*axes: AxisRule, **arguments: object) -> Callable[[Callable[..., Any]], _Own]:
    """Makes an operator of the decorated formula, which returns a tensor or a dict of named ones.

    Args:
        axes: `axis(...)` for any axis that needs more than its name.
        arguments: for each tensor its axes, as in "... width", or `tensor`, `indices` or `mask`; for each
            option a list of values to try. A tensor that defaults to None is optional. An option that is
            left out keeps its default.
    """
    if not all(isinstance(each, AxisRule) for each in axes):
        raise BadType('describe each argument by name, as in @operator(x="... width")')

    def decorate(function: Callable[..., Any]) -> _Own:
        if not inspect.isfunction(function) or not function.__name__.isidentifier():
            raise BadType(f"a formula must be a function made with def, which names it; got {function!r}")
        name, described = operators.unclaimed(function.__name__), Description(function, axes, arguments)
        formula = partial(described.checked, partial(over_bounded, function))
        sampling = Sampling(described.plan, (*described.ties(), *described.boundary()))
        judging = Judging(invariants=conserved)
        own = _Own(name, formula, described.arguments, sampling, judging=judging, function=function)
        vars(own).update(__module__=function.__module__, __doc__=function.__doc__)  # where to import it from
        operators.define(own, function.__module__)
        return own

    return decorate


def __getattr__(name: str) -> Any:
    if name.startswith("_") or name not in operators.built_in():
        raise AttributeError(f"formula has no {name}; a formula calls torch's own functions")
    function: Any = partial(call_built_in, operators.built_in()[name])
    function.__signature__ = signature_of(operators.built_in()[name])
    return function


def __dir__() -> list[str]:
    return sorted({*__all__, *operators.built_in()})
