"""A case as a script that needs only torch: its bits and strides, the call, the exact results and bounds."""

import sys
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ulpcheck.oracles.contracts import STANDARD, STRICT
from ulpcheck.oracles.formats import FLOAT64, FLOATS, Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.states import in_words
from ulpcheck.props.kernel import autotuning, devices
from ulpcheck.props.kernel.outcome import Conditions, Outcome
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.process.torch_state import SWITCHES
from ulpcheck.props.records.casefiles import Recording
from ulpcheck.props.subnormals import keeping_subnormals
from ulpcheck.props.verdicts.judge import Judgement, judge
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
_GUARDS = """
for memory, outside in guards:
    if memory.is_floating_point() and not memory.cpu()[outside].isnan().all():
        print("the kernel wrote outside a tensor")
        passed.append(False)"""


def script(recording: Recording, function: Any, source: str | None, device: str | None) -> str:
    """`source` imports the user's kernel, or else the reference."""
    kernel, is_of_a_reference = replay.kernel_for(recording, function), bool(recording.case.operator.call)
    recording = replace(recording, conditions=replay.moved(recording.conditions, device))
    remark = f"{recording.case.operator.name}, {kernel.name}"
    if not recording.outcome and replay.is_here(recording.conditions.device):
        # A token says neither which call of a sequence fails, nor how.
        judgement = replay.replayed(recording, function, None)
        recording = replace(recording, case=judgement.case, outcome=judgement.outcome)
        remark += f", on torch {torch.__version__}: {headline(judgement)}"
    if kernel.reference and not recording.conditions.reference:
        which = "the reference" if is_of_a_reference else "torch's kernel"
        print(f"ulpcheck: the script calls {which}; for the one that failed, pass --kernel", file=sys.stderr)
    return _script(
        recording, replace(kernel, reference=None) if is_of_a_reference else kernel, source, remark
    )


@keeping_subnormals()
def _script(recording: Recording, kernel: Kernel, source: str | None, remark: str) -> str:
    case, conditions = recording.case, recording.conditions
    problems = recording.outcome.problems if recording.outcome else []
    changed = [each.subject for each in problems if each.cause == "input changed"]
    causes = {each.cause for each in problems}
    copies_outputs = bool(conditions.mutates) and "output changed" not in causes
    stage = Stage(
        kernel, source, conditions.mutates, bool({"stray read", "stray write"} & causes), copies_outputs
    )
    calls = [[f"device = {conditions.device!r}", *_device_flags(conditions)], *stage.sections(case)]
    has_guards = any("placed(" in line for section in calls for line in section)
    has_configs = case.configs and not (case.state.tuning or kernel.reference)
    sections = [
        [autotuning.script_for(case.configs)] if has_configs else [],
        *calls,
        [
            "passed = [",
            *_checks(recording, changed),
            "]" + _GUARDS if has_guards else "]",
        ],
        ["sys.exit(0 if all(passed) else 1)"],
    ]
    body = "\n\n".join(filter(None, map("\n".join, sections)))
    remark += f"; called {state}" if (state := in_words(case)) else ""
    printable = "".join(each if each.isprintable() else " " for each in remark)
    head = ["# A case found by ulpcheck. Exit status: 0 if the result is right, 1 if it is wrong.", "#"]
    head += textwrap.wrap(printable, 110, initial_indent="# ", subsequent_indent="# ")
    head += ["import base64, sys, zlib" if "unpack(" in body else "import sys", "from math import inf, nan"]
    helpers = [text for use, text in _HELPERS.items() if use in body]
    return "\n".join([*head, "\nimport torch\n", *helpers, "", body, ""])


def _device_flags(conditions: Conditions) -> Iterator[str]:
    """CUDA's defaults have changed between releases, so a script states its flags either way."""
    usual = STANDARD if conditions.device.startswith("cuda") else STRICT
    for name, value in devices.switches_behind(conditions.contract, conditions.device, usual).items():
        yield SWITCHES[name].line.format(repr(value))


def _output(case: Case, name: str) -> str:
    if case.operator.updates(name):
        return variable(name) if case.tensors[name].dtype.name in FLOATS else f"{variable(name)}.double()"
    if case.direction(name) == "backward":
        return f"{variable(name.removeprefix(GRADIENT))}.grad"
    return member(name)


def _dtype_of(recording: Recording, output: str) -> str:
    """Where that is the kernel's choice, it is the one that the kernel chose."""
    case, outputs = recording.case, recording.outcome.outputs if recording.outcome else {}
    if not case.operator.judging.decode:
        return case.dtype_of(output)
    return outputs[output].dtype.name if output in outputs else "bfloat16"


def _checks(recording: Recording, changed: Collection[str]) -> Iterator[str]:
    case = recording.case
    found = judge(case, recording.outcome or Outcome(), recording.conditions.contract, confirm=False)
    atypical = {name: x.typical.evidence for name, x in found.scores.items() if x.typical and x.typical.fails}
    checks = {name: (_output(case, name), *each) for name, each in _exact(recording, found).items()}
    for name in [name for name in changed if name in case.tensors]:
        before = case.tensors[name].astype(np.float64)
        checks[f"{name}, which should not change"] = variable(name), before, np.zeros(before.shape)
    for name, (got, exact, bound) in checks.items():
        if figure := atypical.get(name):
            yield _typical_check(case, name, got, exact, figure)
            continue
        yield f"    check(\n        {name!r}, {got}, torch.{_dtype_of(recording, name.partition(',')[0])},"
        yield f"        exact={values(exact)},\n        bound={values(_short(bound))},\n    ),"


def _typical_check(case: Case, name: str, got: str, exact: Array, figure: Figure) -> str:
    part, limit = "", f"slope={figure.limit:.6g}"
    if figure.kind in ("update", "term"):
        given = case.inputs[figure.subscript].astype(np.float64)
        limit += f", against={values(exact - given if figure.kind == 'update' else given)}"
    elif figure.kind != "slope":
        part, limit = figure.subscript, f"norm={figure.limit * figure.unit:.6g}"
    words = [f"{name + part!r}, {got}{part},", f"exact={values(exact)}{part},", f"{limit},"]
    return "\n        ".join(["    check_typical(", *words]) + "\n    ),"


def _short(bound: Array) -> Array:
    """Rounded up to 12 bits, so that it packs well."""
    fraction, exponent = np.frexp(bound)
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(np.ceil(fraction * 2**12), exponent - 12))


def _exact(recording: Recording, judgement: Judgement) -> dict[str, tuple[Array, Array]]:
    """For any kernel, so whatever this one gave or was excused is left out."""
    shapes = {name: each.shape for name, each in judgement.formulas().items() if name not in judgement.unset}
    blank = {
        name: np.zeros(shape, dtypes.NUMPY[_dtype_of(recording, name)]) for name, shape in shapes.items()
    }
    found = {}
    for name in blank:
        exact, bound = exact_and_bound(replace(judgement, outcome=Outcome(blank), excused={}), name)
        with np.errstate(all="ignore"):  # writing the exact result as a float64 is one more rounding
            found[name] = exact, np.where(np.isfinite(exact), bound + FLOAT64.spacing(np.abs(exact)), bound)
    return found
