"""From the user's arguments to jobs: one for each dtype, checked, with any misuse named."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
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


@dataclass
class Request:
    """The keywords of `verify` that say what a kernel supports and how it is called."""

    example: Any = None
    dtype: Any = None
    device: str | torch.device | None = None
    contract: str | Contract = "standard"
    backward: bool | Sequence[str] | None = None
    layouts: str | Sequence[str] = "any"
    shape: Any = None
    values: Mapping[str, Any] = field(default_factory=dict)
    nonfinite: bool | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    vary: tuple[str, ...] = ()
    mutates: tuple[str, ...] = ()
    masks: Callable[..., Any] | None = None
    isolate: bool = False
    timeout: float = 60

    def __post_init__(self) -> None:
        self.fixed, self.values = self.fixed or {}, self.values or {}
        self.vary, self.mutates = _names(self.vary, "vary"), _names(self.mutates, "mutates")
        if not isinstance(self.fixed, Mapping):
            raise BadType(f"fixed must map argument names to values, as in {{'dim': 0}}; got {self.fixed!r}")
        if not isinstance(self.values, Mapping):
            raise BadType(f"values must map arguments to ranges, as in {{'p': (0, 1)}}; got {self.values!r}")
        check_timeout(self.timeout)


KEYWORDS = tuple(each.name for each in fields(Request))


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
    asked, planned = Request(**keywords), []
    for dtype in _listed(asked.dtype):
        if isinstance(operator, Unbound):
            job = _of_a_reference(operator, kernel, replace(asked, dtype=dtype), seed, is_searched, is_alone)
        else:
            job = _of_an_operator(operator, kernel, replace(asked, dtype=dtype), is_searched)
        if source and not job.kernel.reference:
            job = replace(job, kernel=replace(job.kernel, name=source), source=source)
        planned.append(job)
    return planned


def _of_an_operator(operator: Operator, kernel: Any, asked: Request, is_searched: bool) -> Job:
    if asked.example is not None or (isinstance(asked.shape, str) and asked.shape == EXAMPLE):
        raise BadType(
            f"an example is for a reference, and {operator.name} draws its own arguments; use shape="
        )
    if asked.masks is not None:
        raise BadType(f"masks is for a reference that calls dropout, and {operator.name} has none")
    if asked.nonfinite is None:
        asked.nonfinite = operator.sampling.nonfinite
    return _job(operator, kernel, asked, _pins(operator, asked.shape), is_searched)


def _of_a_reference(
    reference: Unbound, kernel: Any, asked: Request, seed: int, is_searched: bool, is_alone: bool
) -> Job:
    if steps := example_of_steps(reference.function, kernel, asked.example, bool(asked.isolate)):
        asked.example, asked.layouts = steps, "contiguous"
    wants = (asked.backward is None or bool(asked.backward), WORKSPACE in asked.mutates)
    given = (asked.example, asked.dtype, asked.shape, asked.values, asked.fixed)
    found = binding.bound(reference, *given, _pin, *wants, asked.masks, seed, asked.device, is_alone)
    operator, lists = found.operator, binding.built_in(reference, asked.fixed)
    assert operator.call is not None
    operator.check_names(found.pins, "shape", operator.tensors)
    operator.check_names(asked.values, "values")
    settled = replace(
        asked,
        dtype=found.dtype,
        device=asked.device or found.device,
        values={name: span for name, span in asked.values.items() if span != EXAMPLE},
        nonfinite=found.has_nonfinite if asked.nonfinite is None else asked.nonfinite,
        fixed={name: each for name, each in asked.fixed.items() if name not in lists},
        mutates=tuple(dict.fromkeys([*asked.mutates, *operator.call.overwrites])),
    )
    job = _job(operator, kernel, settled, found.pins, is_searched)
    if asked.nonfinite is None and found.tested_for_nan and not found.has_nonfinite:
        job = replace(job, space=replace(job.space, nonfinite=True, only_nonfinite=found.tested_for_nan))
    if (key := f"depth of {asked.dtype!r}") not in reference.bound:
        reference.bound[key] = not is_alone and is_deep(job.space)
    return replace(job, space=replace(job.space, is_deep=reference.bound[key]))


def _job(operator: Operator, kernel: Any, asked: Request, pins: Mapping[str, Pin], is_searched: bool) -> Job:
    operator.check_names([name for name in asked.vary if name != OUT], "vary")
    if asked.backward and not operator.differentiable:
        raise BadValue(f"{operator.name} has no gradients; leave out backward=True")
    bound = bind(operator, kernel, asked.vary)
    constants = _constants(operator, bound, {**bound.bound, **asked.fixed})
    if both := [name for name in asked.vary if name in constants]:
        raise BadValue(f"{both[0]} is both fixed and in vary; keep one of the two")
    given = {name: each for name, each in constants.items() if name in operator.tensors and each is not None}
    place = devices.available(asked.device or "cpu")
    space = Space(
        operator,
        operator.sampling.settle_dtypes(_dtypes(operator, asked.dtype), constants),
        backward=operator.differentiable if asked.backward is None else bool(asked.backward),
        constants=_without_gradients(operator, asked.backward),
        layouts=_layouts(asked.layouts),
        pins={**pins, **{name: _pin(name, each.shape) for name, each in given.items()}},
        fixed=constants,
        varied=[name for name in bound.arguments if name not in constants],
        always=bound.always,
        mutates=asked.mutates,
        contract=devices.resolved(Contract.named(asked.contract), place),
        limits=_limits(operator, bound, asked.values, constants),
        nonfinite=bool(asked.nonfinite),
    )
    _check_dtypes(space, place)
    if is_searched:
        _require_memory(space)
    if bound.takes_out and list(next(boundary_draws(space)).build(operator).output_shapes) != [OUTPUT]:
        raise BadValue(
            f"{operator.name} does not return one tensor, so it has no {OUT!r}; leave that out of vary"
        )
    mutates = _mutated(space)
    conditions = Conditions(
        contract=space.contract,
        device=str(place),
        fixed=tuple(constants),
        vary=asked.vary,
        mutates=mutates,
        isolate=bool(asked.isolate) or must_isolate(bound, str(place)),
        timeout=asked.timeout,
        reference=bound.reference.name if bound.reference else "",
    )
    source = None if bound.reference else import_name(kernel)
    return Job(replace(space, mutates=mutates), bound, conditions, source)


def _check_dtypes(space: Space, device: torch.device) -> None:
    for dtype in set(space.dtypes.values()):
        devices.check_dtype(device, dtype)
    for name, span in space.limits.items():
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
