"""The audit's plan: a job for each operator, kernel and dtype."""

from collections.abc import Mapping, Sequence
from typing import Any

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props import operators
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.kernel import devices
from ulpcheck.props.process import worker
from ulpcheck.props.references import Unbound
from ulpcheck.props.search.budget import Budget
from ulpcheck.runs.importing import example_named, imported, operator_named
from ulpcheck.runs.jobs import Job, jobs

# For a sweep over hundreds of kernels, in which the boundary cases do most of the work.
BRIEF = Budget(examples=1, is_brief=True)


def plan(
    names: Sequence[str],
    kernel: str | None,
    dtypes: Sequence[str | Mapping[str, str] | None],
    example: str | None = None,
    **settings: Any,
) -> list[Job]:
    """`kernel` is module:function, or None for torch's own, and `example` such a name too.

    The other keywords are `verify`'s.
    """
    settings["example"] = example_named(example)
    function = None if kernel is None else imported(kernel)  # first, since its module may define the operator
    chosen = [operator_named(name) for name in dict.fromkeys(names)] or list(operators.built_in().values())
    if kernel is None:
        return _torchs(chosen, bool(names), list(dtypes), settings)
    if devices.is_fragile(str(settings.get("device"))):
        settings["isolate"] = True
    (operator,) = chosen
    return jobs(operator, function, source=kernel, dtype=dtypes or _usual(operator, settings), **settings)


def every_dtype(operator: Operator) -> list[Any]:
    """Its formats, and float32 parameters beside each half-precision one."""
    parameters = {name: "float32" for name, tensor in operator.tensors.items() if tensor.parameter}
    mixed = [{operator.required[0]: half, **parameters} for half in ("float16", "bfloat16") if parameters]
    return [*operator.sampling.dtypes, *mixed]


def _on_device(dtypes: list[Any], settings: Mapping[str, Any]) -> list[Any]:
    """MPS has no float64."""
    device = devices.available(settings.get("device", "cpu"))
    return [each for each in dtypes if each != "float64" or devices.has_dtype(device, each)]


def _usual(operator: Operator | Unbound, settings: Mapping[str, Any]) -> Sequence[str | None]:
    """An example has dtypes of its own."""
    if isinstance(operator, Unbound):
        return _on_device([*FORMATS], settings) if settings["example"] is None else [None]
    return _on_device([*operator.sampling.dtypes], settings)


def _torchs(
    chosen: Sequence[Operator | Unbound], is_named: bool, dtypes: list[Any], settings: Mapping[str, Any]
) -> list[Job]:
    device = devices.available(settings.get("device", "cpu")).type
    planned = []
    for operator in chosen:
        if isinstance(operator, Unbound):  # it is its own kernel
            planned += jobs(operator, dtype=dtypes or _usual(operator, settings), **settings)
            continue
        references = [
            each
            for each in operator.references
            if (is_named or (not each.slow and (worker.IS_AVAILABLE or not each.isolate)))
            and device in (each.devices or [device])
        ]
        if is_named and not references:
            raise BadValue(f"torch has no kernel for {operator.name} on {device}; pass yours with --kernel")
        for reference in references:
            found = jobs(
                operator, reference, dtype=dtypes or _on_device(every_dtype(operator), settings), **settings
            )
            planned += [job for job in found if (device, job.space.dtypes[""]) not in reference.lacks]
    if not planned:
        raise BadValue(f"torch has no kernel for that dtype on {device}; pass yours with --kernel")
    return planned
