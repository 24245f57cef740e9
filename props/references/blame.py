"""Naming the known faults of torch's by which a reference fails against itself.

Each of its calls that is a built-in operator is run again alone, on the tensors that it really had. A fault
is named only if that call fails, and the fault explains it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props import operators
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.layouts import Placement
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.cases.states import OUTPUT, USUAL
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.signature import bind
from ulpcheck.props.kernel.training import perform
from ulpcheck.props.records import schema
from ulpcheck.props.tracing import names
from ulpcheck.props.verdicts.judge import Judgement, judge

_MOST_CALLS = 32


def faults_behind(judgement: Judgement, conditions: Conditions) -> list[str]:
    case, device, calls = judgement.case, torch.device(conditions.device), _Calls()
    assert case.operator.call is not None
    with calls:
        perform(bind(case.operator, None), case.in_state(USUAL), device, case.operator.call["overwrites"])
    found = []
    for each in calls.cases:
        known = [
            x for x in operators.known_faults() if x.applies(each.operator.name, "torch", conditions.device)
        ]
        with suppress(ValueError):
            alone = judge(
                each, perform(bind(each.operator, None), each, device), judgement.contract, confirm=False
            )
            found += [x.id for x in known if any(x.explains(alone, problem) for problem in alone.problems)]
    return list(dict.fromkeys(found))


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.cases: list[Case] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, keywords, case = getattr(function, "__name__", ""), kwargs or {}, None
        if (
            name in operators.built_in()
            and len(self.cases) < _MOST_CALLS
            and names.takes(name, function, args, keywords)
        ):
            with suppress(ValueError, TypeError):
                case = _case(operators.built_in()[name], args, keywords)
        result = function(*args, **keywords)
        if case:
            self.cases.append(case)
            if result.requires_grad:
                result.register_hook(lambda g, case=case: _add(case, GRADIENT + OUTPUT, g))
        return result


def _case(operator: Operator, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Case:
    given = names.bind(operator.name, arguments, keywords).arguments
    options = schema.read_options({n: x for n, x in given.items() if n in operator.options}, operator)
    case = Case(operator, {}, options, "float32")
    for name in [name for name in operator.tensors if given.get(name) is not None]:
        _add(case, name, given[name])
    return replace(
        case, output_dtype=next(x.dtype.name for x in case.tensors.values() if x.dtype.name in FORMATS)
    )


def _add(case: Case, name: str, tensor: torch.Tensor) -> None:
    case.tensors[name] = dtypes.as_array(name, tensor).copy()
    case.placements[name] = Placement(tensor.stride())
