"""What a pinned shape costs: its memory, which may refuse it, and its work, which buys fewer cases."""

import math
from dataclasses import replace

from ulpcheck.props.cases import dtypes
from ulpcheck.props.kernel.guards import COPIES
from ulpcheck.props.process import machine
from ulpcheck.runs.jobs import Job

# Up to so many elements in the largest tensor a run has all its cases. Past that it has this many in all.
_USUAL, _IN_ALL = 2**21, 2**26
_LEAST_CASES, _ELEMENTS_A_CASE = 4, 2**17


def afforded(job: Job) -> Job:
    """Raises BadValue before anything is allocated."""
    space = job.space
    least = [[each[0] if each else 1 for each in pin] for pin in space.pins.values()]
    shape = max(least, key=math.prod, default=[])
    if (elements := math.prod(shape)) <= _USUAL:
        return job
    machine.require_bytes(
        elements
        * dtypes.NUMPY[space.dtypes[""]].itemsize
        * 2
        * COPIES,  # with as much for the kernel's own use
        f"a case of shape {tuple(shape)}",
        "pin fewer rows, or for a built-in operator use `ulpcheck large`",
    )
    stride = max(space.stride, elements // _ELEMENTS_A_CASE * 2)
    cases = max(_IN_ALL // elements, _LEAST_CASES)
    return replace(job, space=replace(space, stride=stride, most_cases=cases))
