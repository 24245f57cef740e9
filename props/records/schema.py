"""Recipes and conditions as plain data, for tokens and case files. Reading trusts nothing."""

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
from ulpcheck.props.cases.operator import Operator, base_name, plain
from ulpcheck.props.cases.states import IN_A_ROW, MODES, ORDERS, OVERLAPPING, State, fits
from ulpcheck.props.cases.values import ASSORTED, FAMILIES
from ulpcheck.props.kernel.guards import COPIES
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.process import machine

MOST_ELEMENTS = 2**28
MOST_AXES = 16
_MOST_EARLIER = 64  # calls in a row
# What reading data of the wrong shape or type can raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_STORED_AS = {"specials": "plants", "chunk": "slab", "own_state": "circumstance"}
_LEFT_OUT_IF_EMPTY = ("tentative", "outputs", "constants", "configs", "is_seeded")


def recipe_data(recipe: Recipe) -> dict[str, Any]:
    data = {
        name: value
        for name, value in vars(recipe).items()
        if name not in ("state", "call", *_LEFT_OUT_IF_EMPTY)
    }
    data["tensors"] = {name: _changed(each) for name, each in recipe.tensors.items()}
    if recipe.call:
        data["call"] = call_data(recipe.call)
    if state := _changed(recipe.state):
        data["state"] = state | ({"other": recipe_data(recipe.state.other)} if recipe.state.other else {})
    return data | {name: value for name in _LEFT_OUT_IF_EMPTY if (value := getattr(recipe, name))}


def call_data(call: CallSpec) -> dict[str, Any]:
    blank = vars(CallSpec([], []))
    return {name: value for name, value in vars(call).items() if value != blank[name]}


def operator_of(recipe: Mapping[str, Any] | None, name: str, find: Callable[..., Operator]) -> Operator:
    """`find` gives the operator of a name; and of a reference's name and how it is called."""
    return find(name, CallSpec(**recipe["call"])) if recipe and recipe.get("call") else find(name)


def conditions_data(conditions: Conditions) -> dict[str, Any]:
    """A contract is kept as its difference from a named one, so that it follows that one's corrections."""
    contract = conditions.contract
    base = CONTRACTS.get(contract.name.partition("(")[0], STANDARD)
    changes = {name: value for name, value in vars(contract).items() if value != getattr(base, name)}
    return _changed(conditions) | {"contract": [base.name, changes]}


def read_recipe(data: Mapping[str, Any], operator: Operator) -> Recipe:
    tensors = {name: _read_tensor(operator, name, each) for name, each in data["tensors"].items()}
    if chunked := _chunked(tensors):
        needed = sum(math.prod(each.shape) * dtypes.NUMPY[each.dtype].itemsize for each in chunked)
        machine.require_bytes(needed * COPIES, "it", "replay it on a larger machine")
    sizes = (math.prod(size or 1 for size in each.shape) for each in tensors.values() if each not in chunked)
    check(sum(sizes) <= MOST_ELEMENTS, f"it has over {MOST_ELEMENTS} elements")
    check(is_count(data["seed"]) and data["output_dtype"] in FLOATS, "its seed or dtype is not valid")
    options, state = read_options(data["options"], operator), _read_state(data.get("state", {}), operator)
    outputs = dict(data.get("outputs", {}))
    check(set(outputs.values()) <= set(FLOATS), "its outputs' dtypes are not valid")
    operator.check_names(constants := tuple(data.get("constants", ())), "it", operator.tensors)
    configs = data.get("configs", [])
    check(type(configs) is list and all(type(each) is str for each in configs), "its configs are not valid")
    more = state, bool(data.get("tentative")), outputs, operator.call, constants, bool(data.get("is_seeded"))
    recipe = Recipe(data["operator"], tensors, options, data["output_dtype"], data["seed"], *more)
    return dataclasses.replace(recipe, configs=tuple(configs))


def _read_state(data: Mapping[str, Any], operator: Operator) -> State:
    state = State(**{name: value for name, value in _fields(data).items() if name != "other"})
    is_known = (
        state.mode in MODES
        and state.order in ORDERS
        and state.out in ["", *LAYOUTS]
        and state.own_state in ["", *operator.sampling.own_states]
    )
    check(is_known, "it has a state of training that this version does not know; upgrade ulpcheck")
    is_valid = (
        type(state.frozen) is type(state.differing) is tuple
        and all(type(each) is str for each in (*state.frozen, *state.differing, state.alias))
        and is_count(state.variant)
        and type(state.tuning) is bool
        and is_count(state.earlier)
        and (0 < state.earlier <= _MOST_EARLIER if state.order == IN_A_ROW else not state.earlier)
        and (
            "other" not in data or (state.order in (*OVERLAPPING, IN_A_ROW) and "state" not in data["other"])
        )
    )
    check(is_valid, "its state of training is not valid")
    return (
        dataclasses.replace(state, other=read_recipe(data["other"], operator)) if "other" in data else state
    )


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
    found = Conditions(contract, **{name: plain(value) for name, value in data.items() if name != "contract"})
    lists = [found.fixed, found.vary, found.mutates]
    check(all(type(each) is tuple for each in lists), "its conditions are not valid")
    check(
        all(type(each) is str for each in (found.device, found.reference, *sum(lists, ()))),
        "its conditions are not valid",
    )
    check(type(found.timeout) in (int, float) and found.timeout > 0, "its timeout is not valid")
    return found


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


def _read_tensor(operator: Operator, name: str, data: Mapping[str, Any]) -> TensorRecipe:
    fields = _fields(data)
    if fields.pop("assorted", False):  # as format 2 has it
        fields |= {"family": ASSORTED, "level": 0}
    tensor = TensorRecipe(**fields)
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
        and all(type(each) is int and abs(each) < 2**30 for each in (tensor.level, tensor.scale))
        and (tensor.limits == () or limits.are_valid(tensor.limits))
        and all(is_count(at) and at < size and type(value) is float for at, value in tensor.specials)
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
    return tensor


def _changed(record: Any) -> dict[str, Any]:
    """The fields that differ from their defaults, under their stored names."""
    defaults = {each.name: each.default for each in dataclasses.fields(record)}
    return {
        _STORED_AS.get(name, name): value for name, value in vars(record).items() if value != defaults[name]
    }


def _fields(data: Mapping[str, Any]) -> dict[str, Any]:
    names = {key: name for name, key in _STORED_AS.items()}
    return {names.get(key, key): plain(value) for key, value in data.items()}
