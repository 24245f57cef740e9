"""A reference with `verify`'s keywords, or with `judge`'s inputs, as an operator and its settings."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from hypothesis.strategies import SearchStrategy

from ulpcheck.errors import BadType, BadValue
from ulpcheck.oracles.formats import FLOATS
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.cases.sizes import Pin
from ulpcheck.props.kernel import devices
from ulpcheck.props.references import Unbound, remember
from ulpcheck.props.references.drawing import Drawing
from ulpcheck.props.references.example import Example, defaults_of
from ulpcheck.props.references.example_run import ExampleRun
from ulpcheck.props.references.masks import REMEDY
from ulpcheck.props.references.modules import owner_of, signature_of
from ulpcheck.props.references.operator import OfReference, operator_of
from ulpcheck.props.references.strategy import examples_of, typical
from ulpcheck.props.references.trees import flat
from ulpcheck.props.verdicts.account import WARNING

EXAMPLE = "example"  # as a shape, or among the values


class Bound(NamedTuple):
    operator: OfReference
    dtype: dict[str, str]
    pins: dict[str, Pin]
    device: torch.device
    has_nonfinite: bool
    tested_for_nan: list[str]


def bound(
    reference: Unbound,
    example: Any,
    dtype: Any,
    shape: Any,
    values: Mapping[str, Any],
    fixed: Mapping[str, Any],
    read_pin: Callable[[str, Any], Pin],
    backward: bool,
    has_workspace: bool,
    masks: Any = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    is_alone: bool = False,
) -> Bound:
    """For one dtype: None, a name, or a mapping."""
    if (key := repr(dtype)) in reference.bound:
        found: Bound = reference.bound[key]
        return found
    defaults = defaults_of(reference.function)
    more = {name: fixed.get(name, defaults[name]) for name in [*values, *fixed] if name in defaults}
    arguments = _from_shapes(reference, shape) if example is None else example
    lists = {name: fixed[name] for name in built_in(reference, fixed)}
    of_arguments = partial(Example.of, reference.function, more=more | lists, replacing=lists)
    examples = examples_of(arguments, of_arguments, seed) if isinstance(arguments, SearchStrategy) else []
    taken_apart = partial(of_arguments, typical(examples) if examples else arguments)
    run = partial(_run_on_example, reference, dtype=dtype, wanted=[*values], device=device)
    example_run, casts = run(taken_apart())
    if backward and example_run.held and owner_of(reference.function) is None:
        example_run, casts = run(taken_apart(in_closure=True))
    if backward and example_run.held:
        raise BadValue(
            f"the reference holds a tensor of shape {tuple(example_run.held[0].shape)} that needs a "
            "gradient, and is no argument and no parameter of one module; make it an argument of both sides, "
            "or pass a module that owns it. If its gradient is not wanted, detach it or call "
            "requires_grad_(False)"
        )
    _check_masks(masks, example_run.call.dropouts)
    example_run.judge_what_it_sets(has_workspace)
    given = example_run.example
    floating = [name for name, each in given.tensors.items() if each.is_floating_point()]
    arrays = example_run.arrays

    if isinstance(shape, str) and shape == EXAMPLE:
        shape = {name: each.shape for name, each in arrays.items()}
    shapes = (
        shape if isinstance(shape, Mapping) else {} if shape is None else {next(iter(given.tensors)): shape}
    )
    pins = {
        name: read_pin(name, arrays[name].shape if sizes == EXAMPLE and name in arrays else sizes)
        for name, sizes in shapes.items()
    }
    for name in [name for name in pins if name in arrays and len(pins[name]) != arrays[name].ndim]:
        raise BadValue(f"the shape of {name} must have {arrays[name].ndim} axes, as in the example")
    kept = [name for name, each in values.items() if each == EXAMPLE] + list(fixed)
    call = example_run.call  # a table that keeps its values is a constant, unless it needs a gradient
    call.optional += [
        name for name in kept if name in call.gradients and not given.tensors[name].requires_grad
    ]
    others = [of_arguments(each, in_closure=call.in_closure) for each in examples]
    ranged = [name for name in values if name not in kept]
    drawing = example_run.alone() if is_alone else example_run.drawing(kept, ranged, pins, others)
    if not drawing.scales:
        raise BadValue("every floating-point tensor keeps its values, so nothing would be drawn; use judge")
    operator = operator_for(reference, example_run, drawing, has_workspace, masks)
    operator.check_names(casts.keys() - floating, "dtype", [*floating, "output"])
    own = {name: each.dtype.name for name, each in arrays.items() if each.dtype.name in FLOATS}
    reference.bound[key] = found = Bound(
        remember(operator),
        own | {name: each for name, each in casts.items() if name not in floating},
        pins,
        torch.device(call.device),
        not all(np.isfinite(arrays[name]).all() for name in drawing.scales),
        sorted(example_run.observed.tested_for_nan),
    )
    return found


def _check_masks(masks: Any, dropouts: list[str] | None) -> None:
    if masks is not None and not callable(masks):
        raise BadType(f"masks must be a function of the kernel's arguments, not a {type(masks).__name__}")
    if masks is not None and not dropouts:
        raise BadValue(
            "masks is given, but the reference calls no dropout on the example; is it in eval mode?"
        )
    if masks is None and not all(dropouts or ()):
        raise BadValue(
            f"no result shows each bit of the dropout's mask alone, so it cannot be found; {REMEDY}"
        )


def built_in(reference: Unbound, fixed: Mapping[str, Any]) -> list[str]:
    """The fixed arguments that are lists of numbers. Those never vary, so they become part of the call."""
    return [name for name, x in fixed.items() if isinstance(x, tuple | list) and name in reference.arguments]


def _run_on_example(
    reference: Unbound, example: Example, dtype: Any, wanted: list[str], device: str | torch.device | None
) -> tuple[ExampleRun, dict[str, str]]:
    """With the dtypes that `dtype` gives to tensors and results."""
    home = example.call.device
    example.call.device = home if device is None else str(devices.available(device))
    example.note_autocast()
    floating = [name for name, each in example.tensors.items() if each.is_floating_point()]
    named = dtype if isinstance(dtype, Mapping) else {} if dtype is None else dict.fromkeys(floating, dtype)
    casts = {name: dtypes.float_name(each) for name, each in named.items()}
    own = {name: casts[name] for name in floating if name in casts}
    run = ExampleRun(reference.function, example, own, wanted, takes_dropout=True)
    if example.call.device != home and run.natively(run.arrays) is None:  # it holds tensors where it lives
        example.call.device = home
        run = ExampleRun(reference.function, example, own, wanted, takes_dropout=True)
    return run, casts


def operator_for(
    reference: Unbound,
    example_run: ExampleRun,
    drawing: Drawing | None,
    has_workspace: bool = False,
    masks: Any = None,
) -> OfReference:
    objects = example_run.example.objects
    call = replace(example_run.call, fingerprint=reference.fingerprint)
    if drawing:  # the first tensor is the one that each case is mainly about, so it must be drawn
        first = next(iter(drawing.scales))
        call.names = [first, *(name for name in call.names if name != first)]
        drawing = replace(drawing, arrays={first: drawing.arrays[first], **drawing.arrays})
    operator = operator_of(
        reference.name, reference.function, call, objects, drawing, reference.import_name, masks
    )
    notes = (*operator.notes, *(WARNING + each for each in example_run.warnings()))
    doubts = tuple(example_run.doubts(has_workspace))
    return replace(operator, notes=notes, doubts=doubts, dtypes_of_results=example_run.dtypes_of_results)


def _from_shapes(reference: Unbound, shape: Any) -> tuple[torch.Tensor, ...]:
    """With no example, `shape` may give the sizes of required arguments that are all tensors."""
    signature = signature_of(reference.function)
    parameters = signature.parameters.values() if signature else ()
    names = [x.name for x in parameters if x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD] or [
        "input"
    ]
    shapes: list[Any] = [shape.get(name) if isinstance(shape, Mapping) else shape for name in names]
    if not all(isinstance(each, tuple | list) and all(type(size) is int for size in each) for each in shapes):
        raise BadType(
            f"{reference.name} is taken for a reference, which needs an example, as in "
            "verify(reference, kernel, example=(x, weight)) or --example module:name. For a built-in "
            'operator, its name comes first, as in verify("softmax", kernel)'
        )
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.rand(each, generator=generator, device="cpu") for each in shapes]
    return tuple(each.to(torch.get_default_device()) for each in drawn)


def for_judging(
    reference: Unbound, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
) -> tuple[Operator, dict[str, Any], dict[str, Any]]:
    """The operator, and the inputs and outputs under its flat names."""
    signature, owner = signature_of(reference.function), owner_of(reference.function)
    own = {*(dict(owner.named_parameters()) | dict(owner.named_buffers()))} if owner is not None else set()
    taken = set(signature.parameters) if signature else set()
    inputs = {name: _as_tensor(each) for name, each in inputs.items()}
    upstream = {n: x for n, x in inputs.items() if n.startswith(GRADIENT) and n not in taken}
    arguments = {n: x for n, x in inputs.items() if n not in upstream and (n in taken or n not in own)}
    example = Example.of(reference.function, arguments, {})
    example.tensors.update({n: x for n, x in inputs.items() if n in own - taken})
    example.note_autocast()
    example_run = ExampleRun(reference.function, example, wanted=list(inputs))
    operator = operator_for(reference, example_run, None)

    def flattened(given: Mapping[str, Any]) -> dict[str, Any]:
        found = {n.replace("[", ".").replace("]", ""): x for n, x in flat("", given).items()}
        return {
            n: x.double() if isinstance(x, torch.Tensor) and not x.is_floating_point() else x
            for n, x in found.items()
        }

    results = {name: _as_tensor(each) for name, each in flat("", outputs).items()}
    return operator, example_run.arrays | example.options | flattened(upstream), flattened(results)


def _as_tensor(value: Any) -> Any:
    return dtypes.to_torch(np.array(value)) if isinstance(value, np.ndarray) else value
