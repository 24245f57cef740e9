"""The audit's plan: a job for each operator, kernel and dtype."""

from collections.abc import Mapping, Sequence
from typing import Any

from ulpcheck.errors import BadValue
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
    device, planned = devices.available(settings.get("device", "cpu")), []
    if kernel and devices.is_fragile(device.type):
        settings["isolate"] = True
    for operator in map(operator_named, dict.fromkeys(names)) if names else operators.built_in().values():
        if isinstance(operator, Unbound):  # an example has dtypes of its own
            usual: Sequence[Any] = [None]
        else:
            usual = operator.sampling.dtypes if kernel else every_dtype(operator)
        # MPS has no float64.
        chosen = dtypes or [each for each in usual if each != "float64" or devices.is_usable(device, each)]
        if kernel or isinstance(operator, Unbound):  # a reference is its own kernel
            planned += jobs(operator, function, source=kernel, dtype=chosen, **settings)
            continue
        references = [each for each in operator.references if each.runs_on(device.type)]
        if not names:
            references = [x for x in references if not x.slow and (worker.IS_AVAILABLE or not x.isolate)]
        elif not references:
            raise BadValue(f"torch has no kernel for {operator.name} on {device}; pass yours with --kernel")
        for reference in references:
            found = jobs(operator, reference, dtype=chosen, **settings)
            planned += [job for job in found if reference.runs_on(device.type, job.space.dtypes[""])]
    if not planned:
        raise BadValue(f"torch has no kernel for that dtype on {device}; pass yours with --kernel")
    return planned


def every_dtype(operator: Operator) -> list[Any]:
    """Its formats, and float32 parameters beside each half-precision one."""
    parameters = {name: "float32" for name, tensor in operator.tensors.items() if tensor.parameter}
    mixed = [{operator.required[0]: half, **parameters} for half in ("float16", "bfloat16") if parameters]
    return [*operator.sampling.dtypes, *mixed]
