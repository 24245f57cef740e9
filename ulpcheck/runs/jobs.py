"""From the user's arguments to jobs: one for each dtype, checked, with any misuse named."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes, limits
from ulpcheck.props.cases.case import GRADIENT
from ulpcheck.props.cases.layouts import LAYOUTS
from ulpcheck.props.cases.limits import Limits
from ulpcheck.props.cases.operator import Operator, Reference, base_name, plain
from ulpcheck.props.cases.plan import Space
from ulpcheck.props.cases.sizes import Pin
from ulpcheck.props.cases.states import OUT, OUTPUT, WORKSPACE
from ulpcheck.props.kernel import devices
from ulpcheck.props.kernel.guards import COPIES
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.signature import Kernel, bind
from ulpcheck.props.process import machine
from ulpcheck.props.references import Unbound, binding
from ulpcheck.props.references.binding import EXAMPLE
from ulpcheck.props.references.operator import OWN_KERNEL
from ulpcheck.props.references.optimizers import example_of_steps
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.coverage import is_deep
from ulpcheck.props.subnormals import keeping_subnormals
from ulpcheck.runs.importing import import_name


@dataclass(frozen=True)
class Job:
    space: Space
    kernel: Kernel
    conditions: Conditions
    source: str | None = None  # what --kernel would import it by

    @property
    def dtype(self) -> str:
        return dtypes.label({"": self.space.dtypes[""], **self.space.dtypes})


@keeping_subnormals()
def jobs(
    operator: Operator | Unbound,
    kernel: Callable[..., Any] | Reference | None = None,
    *,
    example: Any = None,
    dtype: Any = None,
    device: str | torch.device | None = None,
    contract: str | Contract = "standard",
    backward: bool | Sequence[str] | None = None,
    layouts: str | Sequence[str] = "any",
    shape: Any = None,
    values: Mapping[str, Any] | None = None,
    nonfinite: bool | None = None,
    fixed: Mapping[str, Any] | None = None,
    vary: Sequence[str] = (),
    mutates: Sequence[str] = (),
    isolate: bool = False,
    timeout: float = 60,
    masks: Callable[..., Any] | None = None,
    seed: int = 0,
    is_searched: bool = True,
    is_alone: bool = False,
) -> list[Job]:
    """The keywords are `verify`'s. A shape that is only timed, and not searched, need not fit in memory.

    With `is_alone` the example is the only case, so nothing is learnt of how to draw others.
    """
    if not isinstance(fixed or {}, Mapping):
        raise BadType(f"fixed must map argument names to values, as in {{'dim': 0}}; got {fixed!r}")
    if not isinstance(values or {}, Mapping):
        raise BadType(f"values must map argument names to ranges, as in {{'p': (0, 1)}}; got {values!r}")
    plan = partial(_jobs, kernel=kernel, contract=contract, backward=backward, layouts=layouts)
    plan = partial(plan, fixed=fixed, vary=vary, isolate=isolate, timeout=timeout, is_searched=is_searched)
    if not isinstance(operator, Unbound):
        if example is not None or (isinstance(shape, str) and shape == EXAMPLE):
            raise BadType(
                f"an example is for a reference, and {operator.name} draws its own arguments; use shape="
            )
        if masks is not None:
            raise BadType(f"masks is for a reference that calls dropout, and {operator.name} has none")
        nonfinite = operator.sampling.nonfinite if nonfinite is None else bool(nonfinite)
        return plan(
            operator, dtype, device or "cpu", _pins(operator, shape), values or {}, nonfinite, mutates
        )
    if steps := example_of_steps(operator.function, kernel, example, bool(isolate)):
        example, plan = steps, partial(plan, layouts="contiguous")
    planned, lists = [], binding.built_in(operator, fixed or {})
    plan = partial(plan, fixed={name: each for name, each in (fixed or {}).items() if name not in lists})
    for each in _listed(dtype):
        wants = (backward is None or bool(backward), WORKSPACE in _names(mutates, "mutates"))
        found = binding.bound(
            operator,
            example,
            each,
            shape,
            values or {},
            fixed or {},
            _pin,
            *wants,
            masks,
            seed,
            device,
            is_alone,
        )
        assert found.operator.call is not None
        found.operator.check_names(found.pins, "shape", found.operator.tensors)
        found.operator.check_names(values or {}, "values")
        (job,) = plan(
            found.operator,
            found.dtype,
            device or found.device,
            found.pins,
            {name: span for name, span in (values or {}).items() if span != EXAMPLE},
            found.has_nonfinite if nonfinite is None else nonfinite,
            [*dict.fromkeys([*_names(mutates, "mutates"), *found.operator.call.overwrites])],
        )
        if nonfinite is None and found.tested_for_nan and not found.has_nonfinite:
            job = replace(job, space=replace(job.space, nonfinite=True, only_nonfinite=found.tested_for_nan))
        if (key := f"depth of {each!r}") not in operator.bound:
            operator.bound[key] = not is_alone and is_deep(job.space)
        planned.append(replace(job, space=replace(job.space, is_deep=operator.bound[key])))
    return planned


def _jobs(
    operator: Operator,
    dtype: Any,
    device: str | torch.device,
    pins: Mapping[str, Pin],
    values: Mapping[str, Any],
    nonfinite: bool,
    mutates: Sequence[str],
    *,
    kernel: Callable[..., Any] | Reference | None,
    contract: str | Contract,
    backward: bool | Sequence[str] | None,
    layouts: str | Sequence[str],
    fixed: Mapping[str, Any] | None,
    vary: Sequence[str],
    isolate: bool,
    timeout: float,
    is_searched: bool,
) -> list[Job]:
    vary, mutates = _names(vary, "vary"), _names(mutates, "mutates")
    operator.check_names([name for name in vary if name != OUT], "vary")
    upstream = [name for name in mutates if str(name).startswith(GRADIENT) and name not in operator.tensors]
    known = dict.fromkeys([*operator.tensors, GRADIENT + OUTPUT, OUTPUT, WORKSPACE])
    operator.check_names([name for name in mutates if name not in upstream], "mutates", known)
    if backward and not operator.differentiable:
        raise BadValue(f"{operator.name} has no gradients; leave out backward=True")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise BadValue(f"timeout must be a positive number of seconds, not {timeout!r}")

    bound = bind(operator, kernel, vary)
    constants = _constants(operator, bound, {**bound.bound, **(fixed or {})})
    if both := [name for name in vary if name in constants]:
        raise BadValue(f"{both[0]} is both fixed and in vary; keep one of the two")
    place = devices.available(device)
    reference = bound.reference
    conditions = Conditions(
        contract=devices.resolved(Contract.named(contract), place),
        device=str(place),
        fixed=tuple(constants),
        vary=vary,
        mutates=mutates,
        isolate=bool(isolate) or must_isolate(bound, str(place)),
        timeout=timeout,
        reference=reference.name if reference else "",
    )
    pins = dict(pins) | {
        name: _pin(name, value.shape)
        for name, value in constants.items()
        if name in operator.tensors and value is not None
    }
    common: dict[str, Any] = {
        "backward": operator.differentiable if backward is None else bool(backward),
        "constants": _without_gradients(operator, backward),
        "layouts": _layouts(layouts),
        "pins": pins,
        "fixed": constants,
        "varied": [name for name in bound.arguments if name not in constants],
        "always": bound.always,
        "mutates": mutates,
        "contract": conditions.contract,
        "limits": _limits(operator, bound, values, constants),
        "nonfinite": nonfinite,
    }
    source = None if reference else import_name(kernel)
    settled = [operator.sampling.settle_dtypes(_dtypes(operator, each), constants) for each in _listed(dtype)]
    spaces = [Space(operator, each, **common) for each in settled]
    for each in {name for space in spaces for name in space.dtypes.values()}:
        devices.check_dtype(place, each)
    for name, span in common["limits"].items():
        for space in (
            spaces if name in operator.tensors and FLOATS.keys() & operator.tensors[name].dtypes else ()
        ):
            if (ends := limits.inner_ends(span, FLOATS[space.dtype(name)]))[0] > ends[1]:
                raise BadValue(f"no {space.dtype(name)} number lies in the range {span} of {name}; widen it")
    for space in spaces if is_searched else ():
        _require_memory(space)
    if bound.takes_out and list(next(boundary_draws(spaces[0])).build(operator).output_shapes) != [OUTPUT]:
        raise BadValue(
            f"{operator.name} does not return one tensor, so it has no {OUT!r}; leave that out of vary"
        )
    if upstream:  # "grad_output" stands for that of every output
        drawn = next(boundary_draws(replace(spaces[0], backward=True))).recipe.tensors
        own = [name for name in drawn if base_name(name) not in operator.tensors]
        operator.check_names(upstream, "mutates", known | dict.fromkeys(own))
        mutates = tuple(dict.fromkeys([*mutates, *own * (GRADIENT + OUTPUT in upstream)]))
        conditions, spaces = (
            replace(conditions, mutates=mutates),
            [replace(x, mutates=mutates) for x in spaces],
        )
    return [Job(space, bound, conditions, source) for space in spaces]


def _without_gradients(operator: Operator, backward: bool | Sequence[str] | None) -> tuple[str, ...]:
    if not backward or not isinstance(backward, Iterable):
        return ()
    possible = [name for name, each in operator.tensors.items() if each.differentiable]
    wanted = _names(backward, "backward")
    if unknown := [name for name in wanted if name not in possible]:
        raise BadValue(f"backward names {unknown[0]!r}, but only {', '.join(possible)} can have a gradient")
    return tuple(name for name in possible if name not in wanted)


def _require_memory(space: Space) -> None:
    """Refuses a pinned shape before anything is allocated. Half of what it needs is the kernel's own."""
    least = [[each[0] if each else 1 for each in pin] for pin in space.pins.values()]
    shape = max(least, key=math.prod, default=[])
    ours = math.prod(shape) * dtypes.NUMPY[space.dtypes[""]].itemsize * COPIES
    remedy = "pin fewer rows, or for a built-in operator use `ulpcheck large`"
    machine.require_bytes(2 * ours, f"a case of shape {tuple(shape)}", remedy)


def must_isolate(kernel: Kernel, device: str) -> bool:
    """torch's kernels that can crash."""
    is_torchs = kernel.reference is not None and kernel.reference.name != OWN_KERNEL
    return bool(is_torchs and kernel.reference and (kernel.reference.isolate or devices.is_fragile(device)))


def _names(names: Iterable[str] | None, what: str) -> tuple[str, ...]:
    if isinstance(names, str):
        return (names,)
    if not isinstance(names or (), Iterable):
        raise BadType(f"{what} must be a list of names, not {names!r}")
    return tuple(names or ())


def _constants(operator: Operator, kernel: Kernel, fixed: Mapping[str, Any]) -> dict[str, Any]:
    operator.check_names(fixed, "fixed")
    for name in operator.required:
        if name not in kernel.arguments and name not in fixed:
            raise BadType(f"the kernel has no parameter for {name}; add one, or pass fixed={{{name!r}: ...}}")
    constants = {}
    for name, value in fixed.items():
        if name in operator.options:
            constants[name] = operator.checked_option(name, value)
        else:
            is_absent = value is None and name in operator.optional
            declared = operator.tensors[name].dtypes
            constants[name] = None if is_absent else dtypes.as_array(f"fixed {name}", value, declared)
    return constants


def _limits(
    operator: Operator, kernel: Kernel, values: Mapping[str, Any], constants: Mapping[str, Any]
) -> dict[str, Limits]:
    operator.check_names(values, "values")
    found = {name: plain(span) for name, span in values.items()}
    for name, span in found.items():
        if not limits.are_valid(span):
            remedy = f', or "{EXAMPLE}"' if operator.call else "; for one value, use fixed="
            raise BadValue(
                f"the values of {name} must be a range such as (0, 1) or (None, 0){remedy}; got {span!r}"
            )
        if name in constants:
            raise BadValue(f"{name} is both fixed and in values; keep one of the two")
        if name not in kernel.arguments:
            raise BadType(
                f"values names {name}, which the kernel does not take; add it to the signature, or to vary"
            )
    return found


def _listed(dtype: Any) -> list[Any]:
    if not isinstance(dtype, list | tuple | set | frozenset):
        return [dtype]
    if not dtype:
        raise BadValue("dtype is empty, so nothing would be checked; name at least one")
    return [
        one
        for each in (dtype if isinstance(dtype, Sequence) else sorted(dtype, key=str))
        for one in _listed(each)
    ]


def _dtypes(operator: Operator, dtype: Any) -> dict[str, str]:
    declared = [name for each in operator.tensors.values() for name in each.dtypes]
    if not isinstance(dtype, Mapping):
        return {"": dtypes.float_name("float32" if dtype is None else dtype, declared)}
    operator.check_names(dtype, "dtype", [*operator.tensors, "output"])
    named = {name: dtypes.float_name(each, declared) for name, each in dtype.items()}
    return {"": named.get(operator.required[0], "float32"), **named}


def _layouts(layouts: str | Sequence[str]) -> list[str]:
    asked = [str(name).replace("-", "_") for name in _names(layouts, "layouts")]
    if asked == ["any"]:
        return list(LAYOUTS)
    if not asked or not set(asked) <= set(LAYOUTS):
        raise BadValue(f'unknown layouts {layouts!r}; use "any", or some of {", ".join(LAYOUTS)}')
    return [name for name in LAYOUTS if name in asked]


def _pins(operator: Operator, shape: Any) -> dict[str, Pin]:
    shapes = shape if isinstance(shape, Mapping) else {} if shape is None else {operator.required[0]: shape}
    operator.check_names(shapes, "shape", operator.tensors)
    return {name: _pin(name, sizes) for name, sizes in shapes.items()}


def _pin(name: str, sizes: Any) -> Pin:
    remedy = (
        f"the shape of {name} must be a tuple of sizes, ranges and Nones, as in (None, 4096); got {sizes!r}"
    )
    if not isinstance(sizes, list | tuple):
        raise BadType(remedy)
    pin = tuple(range(size, size + 1) if type(size) is int else size for size in sizes)
    if not all(
        each is None or (isinstance(each, range) and each and each.start >= 0 and each.step > 0)
        for each in pin
    ):
        raise BadValue(remedy)
    return pin
