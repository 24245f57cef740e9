"""A case as a script that needs only torch: its bits and strides, the call, the exact results and bounds."""

import sys
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.formats import FLOAT64, FLOATS, Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.states import in_words
from ulpcheck.props.kernel.devices import is_usable
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.records.casefiles import Recording
from ulpcheck.props.subnormals import keeping_subnormals
from ulpcheck.props.verdicts.judge import judge
from ulpcheck.props.verdicts.message import headline
from ulpcheck.props.verdicts.typical import Figure
from ulpcheck.report.tensors import exact_and_bound
from ulpcheck.tools import replay
from ulpcheck.tools.spelling import member, values, variable
from ulpcheck.tools.staging import Stage

# Each goes into a script that calls it.
_HELPERS = {
    "unpack(": """
def unpack(dtype, shape, text):
    data = bytearray(zlib.decompress(base64.b64decode(text)))
    return torch.frombuffer(data, dtype=dtype).reshape(shape).clone()
""",
    "placed(": '''
guards = []


def placed(values, strides, offset):
    """The same values with these strides, in the middle of memory that nothing should touch."""
    span = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(values.shape, strides))
    layout = (values.shape, strides, 128 + offset)
    inside = torch.arange(span + 256).as_strided(*layout)
    memory = torch.full([span + 256], nan if values.is_floating_point() else 1, dtype=values.dtype)
    memory[inside] = values
    memory = memory.to(device)
    guards.append((memory, torch.ones(span + 256, dtype=torch.bool).index_fill(0, inside.flatten(), False)))
    return memory.as_strided(*layout).detach()
''',
    "refill(": '''
def refill(tensor, values):
    """In place, as an optimiser changes a weight."""
    distinct = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    with torch.inference_mode(tensor.is_inference()):
        tensor.detach()[distinct].copy_(values[distinct])
''',
    "check(": '''
def check(name, got, dtype, exact, bound):
    """Whether every element is within `bound`, the most that rounding can explain, of the exact result."""
    got = torch.zeros(exact.shape, dtype=dtype) if got is None else got  # a gradient that nothing reached
    if (got.shape, got.dtype) != (exact.shape, dtype):
        print(f"{name}: got {got.dtype} {list(got.shape)}, not {dtype} {list(exact.shape)}")
        return False
    got = got.detach().cpu().double()
    right = ((got - exact).abs() <= bound) | (got == exact) | (got.isnan() & exact.isnan()) | bound.isinf()
    right |= got.isinf() & (got.sign() * exact + bound > torch.finfo(dtype).max)
    for index in map(tuple, (~right).nonzero()[:3].tolist()):
        print(f"{name}{list(index)}: got {got[index]:.17g}, exact {exact[index]:.17g} +- {bound[index]:.3g}")
    print(f"{name}: {(~right).sum()} of {right.numel()} elements are wrong")
    return bool(right.all())
''',
    "check_typical(": '''
def check_typical(name, got, exact, slope=inf, norm=inf, against=None):
    """Whether the errors, taken together, are as small as those of correct kernels."""
    error = (got.detach().cpu().double() - exact)[exact.isfinite()]
    against = (exact if against is None else against)[exact.isfinite()]
    along = (error @ against / (against @ against)).nan_to_num()
    print(f"{name}: error of norm {error.norm():.3g} (limit {norm:g}), slope {along:.3g} (limit {slope:g})")
    return bool(error.norm() <= norm and along.abs() <= slope)
''',
}
_GUARDS = """for memory, outside in guards:
    if memory.is_floating_point() and not memory.cpu()[outside].isnan().all():
        print("the kernel wrote outside a tensor")
        passed.append(False)"""


def script(recording: Recording, function: Any, source: str | None, device: str | None) -> str:
    """`source` imports the user's kernel, or else the reference."""
    kernel, conditions = replay.kernel_for(recording, function), replay.moved(recording.conditions, device)
    case, outcome = recording.case, recording.outcome or Outcome()
    remark = f"{case.operator.name}, {kernel.name}"
    if not recording.outcome and is_usable(conditions.device):
        # A token says neither which call of a sequence fails, nor how.
        judgement = replay.replayed(replace(recording, conditions=conditions), function, None)
        case, outcome = judgement.case, judgement.outcome
        remark += f", on torch {torch.__version__}: {headline(judgement)}"
    if kernel.reference and not conditions.reference:
        which = "the reference" if case.operator.call else "torch's kernel"
        print(f"ulpcheck: the script calls {which}; for the one that failed, pass --kernel", file=sys.stderr)
    if case.operator.call:  # a reference is imported, as a user's kernel is
        kernel = replace(kernel, reference=None)
    stage = Stage(kernel, source, conditions, {each.cause for each in outcome.problems})
    with keeping_subnormals():
        sections = [*stage.sections(case), ["passed = [", *_checks(case, outcome, conditions.contract), "]"]]
    body = "\n\n".join("\n".join(each) for each in sections if each)
    body += f"\n{_GUARDS}" if "placed(" in body else ""
    remark += f"; called {state}" if (state := in_words(case)) else ""
    printable = "".join(each if each.isprintable() else " " for each in remark)
    head = ["# A case found by ulpcheck. Exit status: 0 if the result is right, 1 if it is wrong.", "#"]
    head += textwrap.wrap(printable, 110, initial_indent="# ", subsequent_indent="# ")
    head += ["import base64, sys, zlib" if "unpack(" in body else "import sys", "from math import inf, nan"]
    helpers = [text for use, text in _HELPERS.items() if use in body]
    return "\n".join([*head, "\nimport torch\n", *helpers, "", body, "\nsys.exit(0 if all(passed) else 1)\n"])


def _checks(case: Case, outcome: Outcome, contract: Contract) -> Iterator[str]:
    found = judge(case, outcome, contract, confirm=False)
    atypical = {name: x.typical.evidence for name, x in found.scores.items() if x.typical and x.typical.fails}
    blank = {
        name: np.zeros(each.shape, dtypes.NUMPY[_dtype_of(case, outcome, name)])
        for name, each in found.formulas().items()
        if name not in found.unset
    }
    # The script is for any kernel, so whatever this one gave or was excused is left out.
    of_any_kernel = replace(found, outcome=Outcome(blank), excused={})
    for name in blank:
        exact, bound = exact_and_bound(of_any_kernel, name)
        with np.errstate(all="ignore"):  # writing the exact result as a float64 is one more rounding
            bound = np.where(np.isfinite(exact), bound + FLOAT64.spacing(np.abs(exact)), bound)
        if figure := atypical.get(name):
            yield _typical_check(case, name, exact, figure)
        else:
            yield _check(name, _output(case, name), blank[name].dtype.name, exact, bound)
    for cause, name, _ in outcome.problems:
        if cause == "input changed" and name in case.tensors:
            before, label = case.tensors[name].astype(np.float64), f"{name}, which should not change"
            yield _check(label, f"{variable(name)}.double()", "float64", before, np.zeros(before.shape))


def _output(case: Case, name: str) -> str:
    if case.operator.updates(name):
        return variable(name) if case.tensors[name].dtype.name in FLOATS else f"{variable(name)}.double()"
    if case.direction(name) == "backward":
        return f"{variable(name.removeprefix(GRADIENT))}.grad"
    return member(name)


def _dtype_of(case: Case, outcome: Outcome, name: str) -> str:
    """Where that is the kernel's choice, it is the one that the kernel chose."""
    if not case.operator.judging.decode:
        return case.dtype_of(name)
    return outcome.outputs[name].dtype.name if name in outcome.outputs else "bfloat16"


def _check(label: str, got: str, dtype: str, exact: Array, bound: Array) -> str:
    return _call(
        "check", f"{label!r}, {got}, torch.{dtype}", f"exact={values(exact)}", f"bound={values(bound)}"
    )


def _typical_check(case: Case, name: str, exact: Array, figure: Figure) -> str:
    part, limit = "", f"slope={figure.limit:.6g}"
    if figure.kind in ("update", "term"):
        given = case.inputs[figure.subscript].astype(np.float64)
        limit += f", against={values(exact - given if figure.kind == 'update' else given)}"
    elif figure.kind != "slope":
        part, limit = figure.subscript, f"norm={figure.limit * figure.unit:.6g}"
    got = f"{name + part!r}, {_output(case, name)}{part}"
    return _call("check_typical", got, f"exact={values(exact)}{part}", limit)


def _call(function: str, *lines: str) -> str:
    return "\n".join([f"    {function}(", *(f"        {each}," for each in lines), "    ),"])
