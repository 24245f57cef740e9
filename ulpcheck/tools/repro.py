"""A case as a script that needs only torch: its bits and strides, the call, the exact results and bounds."""

import base64
import re
import textwrap
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.engine.numbers import screen_for
from ulpcheck.oracles.engine.tiling import Evaluation
from ulpcheck.oracles.formats import FLOAT64, FORMATS, Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.layouts import place
from ulpcheck.props.cases.operator import base_name, grouped
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.signature import Kernel, Unsupported
from ulpcheck.props.process.torch_state import SWITCHES
from ulpcheck.props.records.casefiles import Recording
from ulpcheck.props.verdicts.scores import measure
from ulpcheck.runs.importing import parts
from ulpcheck.tools.transcript import Transcript

_MOST_LITERAL = 128  # elements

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
}
_GUARDS = """
for memory, outside in guards:
    if memory.is_floating_point() and not memory.cpu()[outside].isnan().all():
        print("the kernel wrote outside a tensor")
        passed.append(False)"""


def script(recording: Recording, kernel: Kernel, source: str | None, remark: str) -> str:
    """`source` is what imports a user's kernel. The script's exit status is 1 while the fault is there."""
    case, conditions = recording.case, recording.conditions
    problems = recording.outcome.problems if recording.outcome else []
    changed = [each.subject for each in problems if each.cause == "input changed"]
    call = (
        _torchs_call(case, kernel) if kernel.reference else _users_call(case, conditions, kernel, str(source))
    )
    strayed = [each.subject for each in problems if each.cause.startswith("stray")]
    placed = [
        name
        for name, array in case.tensors.items()
        if case.placement(name) != place("contiguous", array.shape) or strayed
    ]
    sections = [
        [f"device = {conditions.device!r}", *_device_flags(conditions)],
        _tensors(case, placed),
        call,
        _gradients(case),
        ["passed = [", *_checks(case, conditions.contract, changed), "]" + _GUARDS * bool(placed)],
        ["sys.exit(0 if all(passed) else 1)"],
    ]
    body = "\n\n".join(filter(None, map("\n".join, sections)))
    printable = "".join(each if each.isprintable() else " " for each in remark)
    head = ["# A case found by ulpcheck. Exit status: 0 if the result is right, 1 if it is wrong.", "#"]
    head += textwrap.wrap(printable, 110, initial_indent="# ", subsequent_indent="# ")
    head += ["import base64, sys, zlib" if "unpack(" in body else "import sys", "from math import inf, nan"]
    helpers = [text for use, text in _HELPERS.items() if use in body]
    return "\n".join([*head, "\nimport torch\n", *helpers, "", body, ""])


def _variable(name: str) -> str:
    """With a mark where the name is one that the script uses for itself."""
    word = re.sub(r"\W", "_", name.removesuffix("]"), flags=re.ASCII)
    taken = "device|result|outputs|kernel|passed|guards|placed|check|unpack|torch|sys|zlib|inf|nan|t[0-9]+"
    return f"{word}_" if re.fullmatch(taken, word) else word


def _device_flags(conditions: Conditions) -> Iterator[str]:
    if conditions.device.startswith("cuda"):
        for name in ("tf32_matmul", "tf32_convolution"):
            yield SWITCHES[name].line.format(bool(getattr(conditions.contract, name)))


def _tensors(case: Case, placed: Collection[str]) -> Iterator[str]:
    for name, array in case.tensors.items():
        strides, offset = case.placement(name)
        values = _values(array)
        made = f"placed({values}, {strides}, {offset})" if name in placed else f"{values}.to(device)"
        yield f"{_variable(name)} = {made}" + ".requires_grad_()" * (name in case.differentiated)


def _values(array: Array) -> str:
    dtype, flat = f"torch.{array.dtype.name}", np.ascontiguousarray(array).reshape(-1)
    if not array.size:
        return f"torch.empty({array.shape}, dtype={dtype})"
    if array.size > 4 and (dtypes.bits(flat) == dtypes.bits(flat)[0]).all():
        return f"torch.full({array.shape}, {_number(flat[0])!r}, dtype={dtype})"
    if array.size <= _MOST_LITERAL:
        nested = np.array([_number(each) for each in flat], object).reshape(array.shape).tolist()
        return f"torch.tensor({nested!r}, dtype={dtype})"
    text = base64.encodebytes(zlib.compress(flat.tobytes(), 9)).decode()
    return f'unpack({dtype}, {array.shape}, """\n{text}""")'


def _number(element: Any) -> Any:
    """In the fewest digits that torch reads as the same number."""
    if element.dtype.name not in FORMATS:
        return element.item()
    value, dtype = float(element), getattr(torch, element.dtype.name)
    spellings = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    fitting = (each for each in spellings if abs(each) <= torch.finfo(dtype).max)  # torch.full refuses more
    return next((each for each in fitting if torch.tensor(each, dtype=dtype).item() == value), value)


def _torchs_call(case: Case, kernel: Kernel) -> list[str]:
    """Watched on contiguous CPU tensors and forward only, so that a fault does not strike here."""
    tensors = {name: dtypes.to_torch(np.array(array, order="C")) for name, array in case.inputs.items()}
    transcript, result = Transcript({_variable(name): each for name, each in tensors.items()}), None
    try:
        with kernel.context(), torch.compiler.set_stance("force_eager"), transcript:
            result = kernel(grouped(tensors) | case.options)
    except Unsupported as error:
        raise BadValue(f"torch's kernel does not take this case ({error}); pass --kernel") from None
    except Exception:
        if not transcript.has_raised:
            raise
    named = result if isinstance(result, Mapping) or result is None else {"output": result}
    lines = [*transcript.lines, f"return {transcript.source(named)}"]
    names = ", ".join(map(_variable, tensors))
    function = (
        "torch.compile(kernel, fullgraph=True, dynamic=False)" if "compile" in kernel.name else "kernel"
    )
    definition = [f"\n\ndef kernel({names}):", *(f"    {line}" for line in lines)]
    return [*transcript.switches, *definition, f"\n\noutputs = {function}({names})"]


def _users_call(case: Case, conditions: Conditions, kernel: Kernel, source: str) -> list[str]:
    def argument(name: str) -> str:
        members = [each for each in case.inputs if base_name(each) == name]
        if not members:
            return repr(case.options.get(name))
        copy = ".clone()" * bool(name in conditions.mutates and case.upstream)  # no one may write to a leaf
        listed = ", ".join(_variable(each) + copy for each in members)
        return listed if name in members else f"[{listed}]"

    folder, module, attribute = parts(source)
    words = [
        *map(argument, kernel.positional),
        *(f"{key}={argument(each)}" for key, each in kernel.keywords.items()),
    ]
    return [
        f"sys.path[:0] = {list(dict.fromkeys([str(folder), '.']))}",
        f"kernel = __import__({module!r}, fromlist=['*']).{attribute}",
        f"result = kernel({', '.join(words)})",
        'outputs = result if isinstance(result, dict) else {"output": result}',
    ]


def _gradients(case: Case) -> Iterator[str]:
    if case.upstream:
        outputs = ", ".join(_output(case, name) for name in case.upstream)
        upstream = ", ".join(_variable(GRADIENT + name) for name in case.upstream)
        yield f"torch.autograd.backward([{outputs}], [{upstream}])"


def _output(case: Case, name: str) -> str:
    if case.operator.updates(name):
        return _variable(name)
    if case.direction(name) == "backward":
        return f"{_variable(name.removeprefix(GRADIENT))}.grad"
    return f"outputs[{base_name(name)!r}]{name.removeprefix(base_name(name))}"


def _checks(case: Case, contract: Contract, changed: Collection[str]) -> Iterator[str]:
    checks = {name: (_output(case, name), *each) for name, each in _exact(case, contract).items()}
    for name in [name for name in changed if name in case.tensors]:
        before = case.tensors[name].astype(np.float64)
        checks[f"{name}, which should not change"] = _variable(name), before, np.zeros(before.shape)
    for name, (got, exact, bound) in checks.items():
        yield f"    check(\n        {name!r}, {got}, torch.{case.dtype_of(name.partition(',')[0])},"
        yield f"        exact={_values(exact)},\n        bound={_values(_short(bound))},\n    ),"


def _short(bound: Array) -> Array:
    """Rounded up to 12 bits, so that it packs well."""
    fraction, exponent = np.frexp(bound)
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(np.ceil(fraction * 2**12), exponent - 12))


def _exact(case: Case, contract: Contract) -> dict[str, tuple[Array, Array]]:
    found = {}
    for name, formula in case.expected(contract).items():
        exact, bound = np.empty(formula.shape), np.empty(formula.shape)
        numbers = screen_for(formula.arithmetic)
        for _, region, ball in Evaluation(numbers, [formula.node]).pieces():
            part = tuple(slice(*each) for each in region)
            if (ideal := np.zeros_like(exact[part], dtypes.NUMPY[case.dtype_of(name)])).size:
                with np.errstate(all="ignore"):
                    exact[part], bound[part] = (
                        numbers.lower(ball.value),
                        measure(ideal, ball, formula.arithmetic)[1],
                    )
        # Writing the exact result as a float64 is one more rounding.
        with np.errstate(all="ignore"):
            found[name] = exact, np.where(np.isfinite(exact), bound + FLOAT64.spacing(np.abs(exact)), bound)
    return found
