"""Recipes and conditions as plain data, for tokens and case files. Reading trusts nothing."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import CONTRACTS, STANDARD, STRICT, Contract
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes, limits
from ulpcheck.props.cases.call_spec import CallSpec
from ulpcheck.props.cases.case import Case, Recipe, TensorRecipe, check_arguments
from ulpcheck.props.cases.layouts import LAYOUTS
from ulpcheck.props.cases.operator import Operator, base_name
from ulpcheck.props.cases.states import IN_A_ROW, MODES, ORDERS, OVERLAPPING, USUAL, State, fits
from ulpcheck.props.cases.values import ASSORTED, FAMILIES
from ulpcheck.props.kernel.guards import COPIES
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.process import machine
from ulpcheck.props.records import typed

MOST_ELEMENTS = 2**28
MOST_AXES = 16
_MOST_EARLIER = 64  # calls in a row
# What reading data of the wrong shape or type can raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def operator_of(recipe: Mapping[str, Any] | None, name: str, find: Callable[..., Operator]) -> Operator:
    """`find` gives the operator of a name; and of a reference's name and how it is called."""
    return find(name, typed.read(CallSpec, recipe["call"])) if recipe and recipe.get("call") else find(name)


def conditions_data(conditions: Conditions) -> dict[str, Any]:
    """A contract is kept as its difference from a named one, so that it follows that one's corrections."""
    contract = conditions.contract
    base = CONTRACTS.get(contract.name.partition("(")[0], STANDARD)
    changes = {name: value for name, value in vars(contract).items() if value != getattr(base, name)}
    return dict(typed.written(conditions, is_brief=True)) | {"contract": [base.name, changes]}


def read_recipe(data: Mapping[str, Any], operator: Operator) -> Recipe:
    return _checked(typed.read(Recipe, _of_today(data)), operator)


def _of_today(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Format 2 had a flag for one family."""
    found = copy.deepcopy(dict(recipe))
    for each in filter(None, [found, found.get("state", {}).get("other")]):
        for tensor in each["tensors"].values():
            if tensor.pop("assorted", False):
                tensor |= {"family": ASSORTED, "level": 0}
    return found


def _checked(recipe: Recipe, operator: Operator) -> Recipe:
    """With the operator's own call, and all its options."""
    for name, tensor in recipe.tensors.items():
        _check_tensor(operator, name, tensor)
    if chunked := _chunked(recipe.tensors):
        needed = sum(math.prod(each.shape) * dtypes.NUMPY[each.dtype].itemsize for each in chunked)
        machine.require_bytes(needed * COPIES, "it", "replay it on a larger machine")
    sizes = (math.prod(size or 1 for size in x.shape) for x in recipe.tensors.values() if x not in chunked)
    check(sum(sizes) <= MOST_ELEMENTS, f"it has over {MOST_ELEMENTS} elements")
    is_floating = {recipe.output_dtype, *recipe.outputs.values()} <= set(FLOATS)
    check(is_count(recipe.seed) and is_floating, "its seed or dtypes are not valid")
    operator.check_names(recipe.constants, "it", operator.tensors)
    _check_state(state := recipe.state, operator)
    if state.other:
        state = dataclasses.replace(state, other=_checked(state.other, operator))
    options = read_options(recipe.options, operator)
    return dataclasses.replace(recipe, options=options, state=state, call=operator.call)


def _check_state(state: State, operator: Operator) -> None:
    is_known = (
        state.mode in MODES
        and state.order in ORDERS
        and state.out in ["", *LAYOUTS]
        and state.own_state in ["", *operator.sampling.own_states]
    )
    check(is_known, "it has a state of training that this version does not know; upgrade ulpcheck")
    is_valid = (
        is_count(state.variant)
        and (0 < state.earlier <= _MOST_EARLIER if state.order == IN_A_ROW else not state.earlier)
        and (not state.other or (state.order in (*OVERLAPPING, IN_A_ROW) and state.other.state == USUAL))
    )
    check(is_valid, "its state of training is not valid")


def read_options(data: Mapping[str, Any], operator: Operator) -> dict[str, Any]:
    """An option that the operator has gained since takes its default."""
    operator.check_names(data, "it", operator.options)
    return {
        name: operator.checked_option(name, data.get(name, each.default))
        for name, each in operator.options.items()
    }


def read_conditions(data: Mapping[str, Any]) -> Conditions:
    base, changes = data["contract"]
    contract = dataclasses.replace(Contract.named(base), **changes)
    found = typed.read(Conditions, {name: value for name, value in data.items() if name != "contract"})
    check(found.timeout > 0, "its timeout is not valid")
    return dataclasses.replace(found, contract=contract)


def _chunked(tensors: Mapping[str, TensorRecipe]) -> list[TensorRecipe]:
    """Those that are drawn in short chunks need little beyond their own memory, and only that limits them."""
    return [
        x for x in tensors.values() if 0 < x.chunk * math.prod(x.shape[axis] for axis in x.along) <= 2**24
    ]


def check_case(case: Case) -> None:
    """Options such as a padding can make a huge result of small tensors."""
    check_arguments(case)
    sizes = (math.prod(each.shape) for each in case.expected(STRICT).values())
    chunked = _chunked(case.recipe.tensors) if case.recipe else []
    most = MOST_ELEMENTS + 2 * sum(math.prod(each.shape) for each in chunked)  # an output and a gradient
    check(sum(sizes) <= most, f"its results have over {most} elements")
    check(fits(case), "its state of training does not fit its tensors")
    if case.state.other:
        check_case(case.other())


def check(condition: bool, reason: str) -> None:
    if not condition:
        raise BadValue(reason)


def check_format(subject: str, found: int, newest: int) -> None:
    check(
        found <= newest, f"{subject} has format {found}, and this ulpcheck reads up to {newest}; upgrade it"
    )


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _check_tensor(operator: Operator, name: str, tensor: TensorRecipe) -> None:
    spec = operator.tensors.get(base_name(name))
    rank, size = len(tensor.shape), math.prod(tensor.shape) if all(map(is_count, tensor.shape)) else -1
    check(
        size >= 0 and rank <= MOST_AXES and tensor.dtype in dtypes.NUMPY,
        f"{name} has no valid shape or dtype",
    )
    is_valid = (
        tensor.along == tuple(axis for axis in range(rank) if axis in tensor.along)
        and all(map(is_count, (*tensor.along, tensor.variant, tensor.chunk)))
        and not (tensor.chunk and tensor.form)
        and all(abs(each) < 2**30 for each in (tensor.level, tensor.scale))
        and (tensor.limits == () or limits.are_valid(tensor.limits))
        and all(is_count(at) and at < size for at, _ in tensor.specials)
    )
    if is_valid and tensor.unwritten:
        axes, slots = tensor.unwritten
        is_valid = tensor.dtype in FLOATS and all(map(is_count, (*axes, *slots))) and max(axes) < rank
    check(is_valid, f"{name}'s recipe is not valid")
    is_known = (
        tensor.family in FAMILIES
        and tensor.layout in LAYOUTS
        and tensor.form in ["", *(spec.forms if spec else [])]
    )
    check(is_known, f"{name} uses values or a layout that this version does not know; upgrade ulpcheck")
