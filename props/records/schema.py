"""Recipes and conditions as plain data, for tokens and case files. Reading trusts nothing."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import CONTRACTS, STANDARD, Contract
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes, limits
from ulpcheck.props.cases.call_spec import CallSpec
from ulpcheck.props.cases.case import Case, Recipe, TensorRecipe, check_arguments
from ulpcheck.props.cases.operator import Operator, Tensor, base_name
from ulpcheck.props.cases.states import IN_A_ROW, OVERLAPPING, USUAL, fits
from ulpcheck.props.cases.values import ASSORTED
from ulpcheck.props.kernel.guards import COPIES
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.process import machine
from ulpcheck.props.records import typed

MOST_ELEMENTS = 2**28
MOST_AXES = 16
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


def read_recipe(data: dict[str, Any], operator: Operator) -> Recipe:
    for recipe in filter(None, [data, data.get("state", {}).get("other")]):
        for tensor in recipe["tensors"].values():
            if tensor.pop("assorted", False):  # format 2 had this flag for one family
                tensor |= {"family": ASSORTED, "level": 0}
    return _checked(typed.read(Recipe, data), operator)


def _checked(recipe: Recipe, operator: Operator) -> Recipe:
    """With the operator's own call, and all its options."""
    for name, tensor in recipe.tensors.items():
        check(_is_valid(tensor, operator.tensors.get(base_name(name))), f"{name}'s recipe is {typed.INVALID}")
    if chunked := _chunked(recipe):
        needed = sum(math.prod(each.shape) * dtypes.NUMPY[each.dtype].itemsize for each in chunked)
        machine.require_bytes(needed * COPIES, "it", "replay it on a larger machine")
    sizes = (math.prod(size or 1 for size in x.shape) for x in recipe.tensors.values() if x not in chunked)
    check(sum(sizes) <= MOST_ELEMENTS, f"it has over {MOST_ELEMENTS} elements")
    operator.check_names(recipe.constants, "it", operator.tensors)
    state = recipe.state
    is_valid = (
        state.own_state in ["", *operator.sampling.own_states]
        and bool(state.earlier) == (state.order == IN_A_ROW)
        and (not state.other or (state.order in (*OVERLAPPING, IN_A_ROW) and state.other.state == USUAL))
    )
    check(is_valid, f"its state of training is {typed.INVALID}")
    state = replace(state, other=state.other and _checked(state.other, operator))
    return replace(recipe, options=read_options(recipe.options, operator), state=state, call=operator.call)


def _is_valid(tensor: TensorRecipe, spec: Tensor | None) -> bool:
    """What its fields' annotations cannot say."""
    axes = range(len(tensor.shape))
    return (
        len(axes) <= MOST_AXES
        and tensor.along == tuple(axis for axis in axes if axis in tensor.along)
        and (not tensor.form or (spec is not None and tensor.form in spec.forms and not tensor.chunk))
        and (not tensor.limits or limits.are_valid(tensor.limits))
        and all(at < math.prod(tensor.shape) for at, _ in tensor.specials)
        and (not tensor.unwritten or (tensor.dtype in FLOATS and max(tensor.unwritten[0]) in axes))
    )


def read_options(data: Mapping[str, Any], operator: Operator) -> dict[str, Any]:
    """An option that the operator has gained since takes its default."""
    operator.check_names(data, "it", operator.options)
    return {name: operator.checked_option(name, x) for name, x in {**operator.defaults, **data}.items()}


def read_conditions(data: Mapping[str, Any]) -> Conditions:
    base, changes = data["contract"]
    found = typed.read(Conditions, {name: value for name, value in data.items() if name != "contract"})
    check(found.timeout > 0, "its timeout is not valid")
    return replace(found, contract=replace(Contract.named(base), **changes))


def _chunked(recipe: Recipe | None) -> list[TensorRecipe]:
    """Those that are drawn in short chunks need little beyond their own memory, and only that limits them."""
    tensors = recipe.tensors if recipe else {}
    return [each for each in tensors.values() if 0 < each.chunk * each.width <= 2**24]


def check_case(case: Case) -> None:
    """Options such as a padding can make a huge result of small tensors."""
    sizes = [math.prod(each.shape) for each in check_arguments(case).values()]
    most = MOST_ELEMENTS + 2 * sum(math.prod(x.shape) for x in _chunked(case.recipe))  # and for its gradient
    check(sum(sizes) <= most, f"its results have over {most} elements")
    check(fits(case), "its state of training does not fit its tensors")
    if case.state.other:
        check_case(case.other())


def check(condition: bool, reason: str) -> None:
    if not condition:
        raise BadValue(reason)


def check_format(subject: str, found: int, newest: int) -> None:
    if found > newest:
        raise BadValue(f"{subject} has format {found}, and this ulpcheck reads up to {newest}; upgrade it")


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63
