"""A reference with `verify`'s keywords, or with `judge`'s inputs, as an operator."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from hypothesis.errors import HypothesisException
from hypothesis.strategies import SearchStrategy

from ulpcheck.errors import BadType, BadValue
from ulpcheck.props.cases import dtypes, scanning
from ulpcheck.props.cases.case import GRADIENT
from ulpcheck.props.cases.request import EXAMPLE, Request
from ulpcheck.props.kernel import devices
from ulpcheck.props.kernel.introspection import signature_of
from ulpcheck.props.kernel.modules import owner_of, tensors_of
from ulpcheck.props.references import Unbound, remember
from ulpcheck.props.references.drawing import Drawing
from ulpcheck.props.references.example import Example
from ulpcheck.props.references.example_run import ExampleRun
from ulpcheck.props.references.masks import REMEDY
from ulpcheck.props.references.operator import OfReference, operator_of
from ulpcheck.props.references.optimizers import example_of_steps
from ulpcheck.props.references.trees import flat
from ulpcheck.props.search.strategies import generated
from ulpcheck.props.verdicts.account import WARNING

Bound = tuple[OfReference, Request]  # with the keywords as they would be for a built-in operator
_OF_A_STRATEGY = 120  # examples, about one for each case of a default run


def bound(reference: Unbound, kernel: Any, asked: Request, seed: int, is_alone: bool) -> Bound:
    """For one dtype: None, a name, or a mapping. Every kernel and device gets the first one's operator."""
    if (key := repr(asked.dtype)) not in reference.bound:
        reference.bound[key] = _bound(reference, kernel, asked, seed, is_alone)
    operator, settled = reference.bound[key]
    return operator, replace(settled, device=asked.device or settled.device)


def _bound(reference: Unbound, kernel: Any, asked: Request, seed: int, is_alone: bool) -> Bound:
    if asked.example is None:
        raise BadType(
            f"{reference.name} is taken for a reference, which needs an example, as in "
            "verify(reference, kernel, example=(x, weight)) or --example module:name. For a built-in "
            'operator, its name comes first, as in verify("softmax", kernel)'
        )
    if steps := example_of_steps(reference.function, kernel, asked.example, bool(asked.isolate)):
        asked = replace(asked, example=steps, layouts="contiguous")
    # Lists of numbers never vary, so they become part of the call.
    lists = {n: x for n, x in asked.fixed.items() if isinstance(x, tuple | list) and n in reference.arguments}
    examples = _examples(reference, asked, lists, seed)
    # In this one of a strategy's, sizes are seldom 1, or equal by chance.
    run = _run_on(examples[3 * len(examples) // 4], reference.function, asked)
    _check_masks(asked.masks, run.call.dropouts)
    drawn = examples if isinstance(asked.example, SearchStrategy) else []
    drawing = Drawing(run, asked, [each.arrays(asked.dtype) | each.options for each in drawn], is_alone)
    operator = remember(operator_for(reference, run, drawing))
    operator.check_names(asked.values, "values")
    has_nonfinite = not all(scanning.is_finite(run.arrays[name]) for name in drawing.scales)
    nonfinite = has_nonfinite or sorted(run.observed.tested_for_nan)
    own = {name: each.dtype.name for name, each in run.arrays.items() if name not in run.call.discrete}
    return operator, replace(
        asked,
        example=None,
        masks=None,
        dtype=own | dict(asked.dtype if isinstance(asked.dtype, Mapping) else {}),
        device=run.call.device,
        shape=drawing.pins,
        values={name: span for name, span in asked.values.items() if span != EXAMPLE},
        nonfinite=nonfinite if asked.nonfinite is None else asked.nonfinite,
        fixed={name: each for name, each in asked.fixed.items() if name not in lists},
        mutates=tuple(dict.fromkeys([*asked.mutates, *run.call.overwrites])),
    )


def _examples(reference: Unbound, asked: Request, more: Mapping[str, Any], seed: int) -> list[Example]:
    """An argument that the keywords name is passed, even if the example leaves it at its default."""
    parameters = signature_of(reference.function).parameters.values()
    named = [x for x in parameters if x.default is not x.empty and x.name in [*asked.values, *asked.fixed]]
    defaults = {each.name: asked.fixed.get(each.name, each.default) for each in named}
    taken_apart = partial(Example.of, reference.function, more=more, defaults=defaults)
    if not isinstance(asked.example, SearchStrategy):
        return [taken_apart(asked.example)]
    try:
        examples = [taken_apart(each) for each in generated(asked.example, _OF_A_STRATEGY, seed)]
    except HypothesisException as error:
        raise BadValue(f"the example's strategy gave no examples: {error}") from error
    kinds = list(map(_kind, examples))
    if other := next((each for each in kinds if each != kinds[0]), None):
        raise BadValue(
            f"the strategy's examples differ in kind: one has {kinds[0][0]}, and another {other[0]}. They "
            "need the same arguments, dtypes and ranks; check each kind in a call of its own"
        )
    return sorted(examples, key=_complexity)  # so that lowering a case's choice among them shrinks it


def _kind(example: Example) -> tuple[str, str]:
    tensors = [f"{name} ({dtypes.name_of(x.dtype)}, {x.ndim} axes)" for name, x in example.tensors.items()]
    options = [f"{name} ({type(each).__name__})" for name, each in example.options.items()]
    return ", ".join([*tensors, *options]), repr([example.call.positional, example.call.named])


def _complexity(example: Example) -> tuple[int, int]:
    integers = [each for each in example.tensors.values() if not each.is_floating_point()]
    return sum(x.numel() for x in example.tensors.values()), sum(int(x.long().abs().sum()) for x in integers)


def _run_on(example: Example, function: Any, asked: Request) -> ExampleRun:
    """On the device that is asked for, and with the parameters of a module in its closure, if it can be."""
    run_it, home = partial(ExampleRun, function, example, [*asked.values], asked), example.call.device
    example.call.device = home if asked.device is None else str(devices.available(asked.device))
    example.note_autocast()
    run = run_it()
    if example.call.device != home and run.natively({}) is None:  # it holds tensors where it lives
        example.call.device = home
        run = run_it()
    if asked.backward is not None and not asked.backward:
        return run
    if run.held and owner_of(function, example.call.in_closure) is None:
        example.add_module(function, in_closure=True)
        run = run_it()
    if run.held:
        raise BadValue(
            f"the reference holds a tensor of shape {tuple(run.held[0].shape)} that needs a gradient, and is "
            "no argument and no parameter of one module; make it an argument of both sides, or pass a module "
            "that owns it. If its gradient is not wanted, detach it or call requires_grad_(False)"
        )
    return run


def _check_masks(masks: Any, dropouts: list[str] | None) -> None:
    if masks is not None and not callable(masks):
        raise BadType(f"masks must be a function of the kernel's arguments, not a {type(masks).__name__}")
    if masks is not None and not dropouts:
        raise BadValue("masks is given, but the reference calls no dropout; is it in eval mode?")
    if masks is None and not all(dropouts or ()):
        raise BadValue(f"no result shows each bit of the mask alone, so it cannot be found; {REMEDY}")


def operator_for(reference: Unbound, run: ExampleRun, drawing: Drawing | None) -> OfReference:
    names = [*(drawing or run).arrays, *run.call.options]
    call = replace(run.call, names=names, fingerprint=reference.fingerprint)
    operator = operator_of(reference.name, reference.function, call, run.example.objects, drawing)
    return replace(
        operator,
        import_name=reference.import_name,
        notes=(*operator.notes, *(WARNING + each for each in run.warnings())),
        doubts=tuple(run.doubts()),
        dtypes_of_results=run.dtypes_of_results,
    )


def for_judging(
    reference: Unbound, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
) -> tuple[OfReference, dict[str, Any], dict[str, Any]]:
    """The operator, and the inputs and outputs under its flat names."""
    given = {name: _as_tensor(each) for name, each in inputs.items()}
    others = [name for name in given if name not in signature_of(reference.function).parameters]
    upstream = {name: given.pop(name) for name in others if name.startswith(GRADIENT)}
    own = {name: given.pop(name) for name in others if name in tensors_of(owner_of(reference.function))}
    example = Example.of(reference.function, given, {})
    example.tensors.update(own)
    example.note_autocast()
    run = ExampleRun(reference.function, example, list(inputs))
    return operator_for(reference, run, None), run.arrays | example.options | _flat(upstream), _flat(outputs)


def _flat(given: Mapping[str, Any]) -> dict[str, Any]:
    """As a kernel's results are judged: integers and masks in float64."""
    found = {n.replace("[", ".").replace("]", ""): _as_tensor(x) for n, x in flat("", given).items()}
    integers = {n: x.double() for n, x in found.items() if torch.is_tensor(x) and not x.is_floating_point()}
    return found | integers


def _as_tensor(value: Any) -> Any:
    return dtypes.to_torch(np.array(value)) if isinstance(value, np.ndarray) else value
