"""From the user's arguments to jobs: one for each dtype, checked, with any misuse named."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes, limits
from ulpcheck.props.cases.case import GRADIENT
from ulpcheck.props.cases.operator import Operator, Reference, base_name, plain
from ulpcheck.props.cases.plan import Space
from ulpcheck.props.cases.request import EXAMPLE, Request, names_in, pin
from ulpcheck.props.cases.states import OUT, OUTPUT, WORKSPACE
from ulpcheck.props.kernel import devices
from ulpcheck.props.kernel.guards import COPIES
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.signature import Kernel, bind
from ulpcheck.props.process import machine
from ulpcheck.props.references import Unbound, binding
from ulpcheck.props.references.operator import OWN_KERNEL
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.subnormals import keeping_subnormals
from ulpcheck.runs.importing import import_name

KEYWORDS = tuple(each.name for each in fields(Request))


@dataclass(frozen=True)
class Job:
    space: Space
    kernel: Kernel
    conditions: Conditions
    source: str | None = None  # what --kernel would import it by

    @property
    def dtype(self) -> str:
        return dtypes.label({"": self.space.dtypes[""], **self.space.dtypes})


def keywords_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a function's arguments that make a `Request`."""
    return {name: arguments[name] for name in KEYWORDS if name in arguments}


def check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise BadValue(f"timeout must be a positive number of seconds, not {timeout!r}")


@keeping_subnormals()
def jobs(
    operator: Operator | Unbound,
    kernel: Callable[..., Any] | Reference | None = None,
    *,
    seed: int = 0,
    source: str | None = None,
    is_searched: bool = True,
    is_alone: bool = False,
    **keywords: Any,
) -> list[Job]:
    """`keywords` make a `Request`, and `source` is the name by which the command line imported the kernel.

    A shape that is only timed, and not searched, need not fit in memory. With `is_alone` the example is the
    only case, so nothing is learnt of how to draw others.
    """
    request, planned = Request(**keywords), []
    check_timeout(request.timeout)
    for asked in [replace(request, dtype=dtype) for dtype in _listed(request.dtype)]:
        if isinstance(operator, Unbound):
            found, settled = binding.bound(operator, kernel, asked, seed, is_alone)
            planned.append(_job(found, settled, kernel, source, is_searched))
        else:
            planned.append(_job(operator, asked, kernel, source, is_searched))
    return planned


def _job(operator: Operator, asked: Request, function: Any, source: str | None, is_searched: bool) -> Job:
    _check_that_it_applies(asked, operator)
    kernel = bind(operator, function, asked.vary)
    fixed = _fixed(operator, kernel, asked)
    device = devices.available(asked.device or "cpu")
    pins = asked.pins(operator.required[0], {})
    operator.check_names(pins, "shape", operator.tensors)
    pins |= {n: pin(n, each.shape) for n, each in fixed.items() if n in operator.tensors and each is not None}
    space = Space(
        operator,
        operator.sampling.settle_dtypes(_dtypes(operator, asked.dtype), fixed),
        backward=operator.differentiable if asked.backward is None else bool(asked.backward),
        constants=_without_gradients(operator, asked.backward),
        layouts=asked.layouts,
        pins=pins,
        fixed=fixed,
        varied=[name for name in kernel.arguments if name not in fixed],
        always=kernel.always,
        mutates=asked.mutates,
        contract=devices.resolved(Contract.named(asked.contract), device),
        limits={name: plain(span) for name, span in asked.values.items()},
        nonfinite=operator.sampling.nonfinite if asked.nonfinite is None else asked.nonfinite,
    )
    for dtype in set(space.dtypes.values()):
        devices.check_dtype(device, dtype)
    _check_limits(space)
    if is_searched:
        _require_memory(space)
    if kernel.takes_out and list(next(boundary_draws(space)).build(operator).output_shapes) != [OUTPUT]:
        raise BadValue(f"{operator.name} returns no single tensor for {OUT!r}; leave that out of vary")
    space = replace(space, mutates=(mutates := _mutated(space)))
    conditions = Conditions(
        contract=space.contract,
        device=str(device),
        fixed=tuple(fixed),
        vary=asked.vary,
        mutates=mutates,
        isolate=bool(asked.isolate) or must_isolate(kernel, str(device)),
        timeout=asked.timeout,
        reference=kernel.reference.name if kernel.reference else "",
    )
    if kernel.reference:
        return Job(space, kernel, conditions)
    named = replace(kernel, name=source or kernel.name)
    return Job(space, named, conditions, source or import_name(function))


def _check_that_it_applies(asked: Request, operator: Operator) -> None:
    if asked.example is not None or asked.keeps_shapes:
        raise BadType(
            f"an example is for a reference, and {operator.name} draws its own arguments; use shape="
        )
    if asked.masks is not None:
        raise BadType(f"masks is for a reference that calls dropout, and {operator.name} has none")
    if asked.backward and not operator.differentiable:
        raise BadValue(f"{operator.name} has no gradients; leave out backward=True")
    operator.check_names([name for name in asked.vary if name != OUT], "vary")
    operator.check_names(asked.values, "values")


def _fixed(operator: Operator, kernel: Kernel, asked: Request) -> dict[str, Any]:
    """With what a functools.partial binds."""
    fixed = {**kernel.bound, **asked.fixed}
    operator.check_names(fixed, "fixed")
    for name in operator.required:
        if name not in kernel.arguments and name not in fixed:
            raise BadType(f"the kernel has no parameter for {name}; add one, or pass fixed={{{name!r}: ...}}")
    for name, value in fixed.items():
        if name in asked.vary or name in asked.values:
            other = "vary" if name in asked.vary else "values"
            raise BadValue(f"{name} is both fixed and in {other}; keep one of the two")
        if name in operator.options:
            fixed[name] = operator.checked_option(name, value)
        elif value is not None or name in operator.required:
            fixed[name] = dtypes.as_array(f"fixed {name}", value, operator.tensors[name].dtypes)
    return fixed


def _check_limits(space: Space) -> None:
    for name, span in space.limits.items():
        if not limits.are_valid(span):
            remedy = f', or "{EXAMPLE}"' if space.operator.call else "; for one value, use fixed="
            raise BadValue(
                f"the values of {name} must be a range such as (0, 1) or (None, 0){remedy}; got {span!r}"
            )
        if name not in space.varied:
            raise BadType(
                f"values names {name}, which the kernel does not take; add it to the signature, or to vary"
            )
        if name in space.operator.tensors and FLOATS.keys() & space.operator.tensors[name].dtypes:
            low, high = limits.inner_ends(span, FLOATS[space.dtype(name)])
            if low > high:
                raise BadValue(f"no {space.dtype(name)} number lies in the range {span} of {name}; widen it")


def _mutated(space: Space) -> tuple[str, ...]:
    """Its `mutates`, in which "grad_output" stands for the upstream gradient of every output."""
    operator, upstream = space.operator, []
    if any(str(name).startswith(GRADIENT) and name not in operator.tensors for name in space.mutates):
        drawn = next(boundary_draws(replace(space, backward=True))).recipe.tensors
        upstream = [name for name in drawn if base_name(name) not in operator.tensors]
    known = dict.fromkeys([*operator.tensors, GRADIENT + OUTPUT, OUTPUT, WORKSPACE, *upstream])
    operator.check_names(space.mutates, "mutates", known)
    return tuple(dict.fromkeys([*space.mutates, *(upstream if GRADIENT + OUTPUT in space.mutates else [])]))


def _without_gradients(operator: Operator, backward: bool | Sequence[str] | None) -> tuple[str, ...]:
    possible = [name for name, each in operator.tensors.items() if each.differentiable]
    wanted = names_in(backward, "backward") if backward and isinstance(backward, Iterable) else possible
    if unknown := [name for name in wanted if name not in possible]:
        raise BadValue(f"backward names {unknown[0]!r}, but only {', '.join(possible)} can have a gradient")
    return tuple(name for name in possible if name not in wanted)


def _require_memory(space: Space) -> None:
    """Refuses a pinned shape before anything is allocated. Half of what it needs is the kernel's own."""
    least = [[each[0] if each else 1 for each in sizes] for sizes in space.pins.values()]
    shape = max(least, key=math.prod, default=[])
    ours = math.prod(shape) * dtypes.NUMPY[space.dtypes[""]].itemsize * COPIES
    remedy = "pin fewer rows, or for a built-in operator use `ulpcheck large`"
    machine.require_bytes(2 * ours, f"a case of shape {tuple(shape)}", remedy)


def must_isolate(kernel: Kernel, device: str) -> bool:
    """torch's kernels that can crash."""
    own = kernel.reference
    return own is not None and own.name != OWN_KERNEL and (own.isolate or devices.is_fragile(device))


def _listed(dtype: Any) -> list[Any]:
    if not isinstance(dtype, list | tuple | set | frozenset):
        return [dtype]
    if not dtype:
        raise BadValue("dtype is empty, so nothing would be checked; name at least one")
    in_order = dtype if isinstance(dtype, Sequence) else sorted(dtype, key=str)
    return [one for each in in_order for one in _listed(each)]


def _dtypes(operator: Operator, dtype: Any) -> dict[str, str]:
    declared = [name for each in operator.tensors.values() for name in each.dtypes]
    if not isinstance(dtype, Mapping):
        return {"": dtypes.float_name("float32" if dtype is None else dtype, declared)}
    operator.check_names(dtype, "dtype", [*operator.tensors, "output"])
    named = {name: dtypes.float_name(each, declared) for name, each in dtype.items()}
    return {"": named.get(operator.required[0], "float32"), **named}
