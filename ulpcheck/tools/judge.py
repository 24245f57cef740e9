"""Judging tensors that the user supplies."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.arrays import OnDevice
from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case, check_arguments
from ulpcheck.props.cases.device_arrays import copied, where_it_lies
from ulpcheck.props.cases.operator import Operator, Tensor, base_name, flattened
from ulpcheck.props.kernel import devices
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.records import schema
from ulpcheck.props.references import Unbound
from ulpcheck.props.references.binding import for_judging
from ulpcheck.props.references.operator import OfReference
from ulpcheck.props.subnormals import keeping_subnormals
from ulpcheck.props.verdicts.account import Account, warnings_in
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.verdicts.on_device import screening_on
from ulpcheck.props.verdicts.ordinary import looks_well_mixed


@keeping_subnormals()
def judged(
    operator: Operator | Unbound,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    contract: Contract,
    screen: bool,
) -> Judgement:
    if not all(isinstance(each, Mapping) for each in (inputs, outputs)):
        raise BadType('inputs and outputs are dicts by name, as in {"input": x}, {"output": y}')
    with screening_on(device := _device_of(outputs)):
        if isinstance(operator, Unbound):
            operator, inputs, outputs = for_judging(operator, inputs, outputs)
        case, outcome = given(operator, inputs, outputs)
    # The upstream gradient of a loss is one factor of everything, and no term of a sum.
    many = {name: each for name, each in case.tensors.items() if name in case.inputs or each.size > 1}
    case = replace(case, well_mixed=looks_well_mixed(many.items()))
    outcome.device = str(device)
    return judge(case, outcome, devices.resolved(contract, device), screen=screen, partial=True)


def _device_of(outputs: Mapping[str, Any]) -> torch.device:
    tensors = [each for each in flattened(outputs).values() if isinstance(each, torch.Tensor)]
    return tensors[0].device if tensors else torch.device("cpu")


def unchecked(judgement: Judgement) -> Iterator[str]:
    """What a pass does not cover, or why it is none."""
    case, outputs, account = judgement.case, judgement.outcome.outputs, Account()
    account.enter(judgement)
    yield from account.warnings
    if judgement.verdict == "inconclusive" and account.doubt:
        yield account.doubt
    for name in [name for name in case.inputs if case.operator.updates(name) and name not in outputs]:
        yield f"{name} is changed in place, and its new value is not among the outputs"
    if isinstance(case.operator, OfReference):
        yield from [*warnings_in(case.operator.notes), *case.operator.doubts]
        for name, dtype in case.operator.dtypes_of_results.items():
            if name in outputs and not FLOATS[outputs[name].dtype.name].holds(FLOATS[dtype]):
                yield f"{name} is judged as {outputs[name].dtype.name}, though the reference gives {dtype}"


def given(operator: Operator, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> tuple[Case, Outcome]:
    known = [each.name for each in operator.arguments]
    upstream = [name for name in inputs if str(name).startswith(GRADIENT) and name not in known]
    operator.check_names([name for name in inputs if name not in upstream], "inputs")
    tensors = _arrays({name: inputs.get(name) for name in [*operator.tensors, *upstream]}, operator.tensors)
    options = schema.read_options(
        {name: inputs[name] for name in operator.options if name in inputs}, operator
    )
    results = _arrays(_decoded(Case(operator, tensors, options, "float32"), outputs), {})
    absent = [name for name, value in outputs.items() if value is None]
    if not results:
        raise _is_none(absent[0]) if absent else BadValue('nothing would be judged; pass {"output": y} too')
    for name, array in results.items():
        if array.dtype.name not in FLOATS:
            raise BadValue(f"{name} is {array.dtype.name}; it must be {' or '.join(FLOATS)}")

    case = Case(operator, tensors, options, results.get("output", next(iter(results.values()))).dtype.name)
    try:
        expected = check_arguments(case)
    except BadValue:
        raise
    except (ValueError, IndexError) as error:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in tensors.items())
        raise BadValue(f"these do not fit together as {operator.name}'s arguments: {shapes}") from error
    # None is right for what does not exist, such as the gradient of a bias that was not given.
    floating = {base_name(name) for name, array in tensors.items() if array.dtype.name in FLOATS}
    gradients = {GRADIENT + x for x in floating if not upstream and operator.tensors[x].differentiable}
    if lost := [name for name in absent if name in {*map(base_name, expected), *gradients}]:
        raise _is_none(lost[0])
    for name, array in results.items():
        if name not in expected and base_name(name) in gradients:
            raise BadValue(f'to judge {name}, add "grad_output" to the inputs')
        operator.check_names([name], "outputs", expected)
        if array.shape != expected[name].shape:
            raise BadValue(f"{name} has shape {array.shape}, but these inputs give {expected[name].shape}")
    return case, Outcome(results)


def _decoded(case: Case, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
    if not case.operator.judging.decode:
        return outputs
    check_arguments(case)
    arrays = {n: where_it_lies(n, x, dtypes.CODES + dtypes.USUAL) for n, x in flattened(outputs).items()}
    device = _device_of(outputs) if any(isinstance(x, OnDevice) for x in arrays.values()) else "cpu"
    return case.decoded({name: copied(each, device) for name, each in arrays.items()})


def _is_none(name: str) -> BadValue:
    cause = ", as when the graph is cut or its input needs no gradient" if name.startswith(GRADIENT) else ""
    return BadValue(f"{name} is None{cause}; pass a tensor, or leave {name} out to judge only the rest")


def _arrays(values: Mapping[str, Any], specs: Mapping[str, Tensor]) -> dict[str, Array]:
    for name, value in flattened(values).items():
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_meta):
            raise BadValue(f"{name} must be a dense tensor that holds values")
    return {
        name: where_it_lies(name, value, specs[name].dtypes if name in specs else ())
        for name, value in flattened(values).items()
    }
