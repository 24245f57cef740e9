"""What can be wrong with a call beside its values, each in the words that the user reads."""

import dis
import traceback
from collections.abc import Iterable, Sequence

import torch

from ulpcheck.errors import at_most, listed
from ulpcheck.oracles.formats import FLOAT64, FLOATS, Shape
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.operator import base_name
from ulpcheck.props.cases.states import OUTPUT, USUAL, WORKSPACE
from ulpcheck.props.kernel.introspection import leaves_behind
from ulpcheck.props.kernel.modules import owner_of, tensors_of
from ulpcheck.props.kernel.outcome import Problem
from ulpcheck.props.process.places import users_place

ONE_AT_A_TIME = f"if the kernel serves one call at a time, pass mutates=[{WORKSPACE!r}]"
ONE_BACKWARD = f"if backward may use up what forward saved, pass mutates=[{WORKSPACE!r}]"
REUSED = "the kernel reuses its output buffer"
REUSED_OUTPUT = (
    "warning: a call overwrote the output of the one before, so two calls at once were not judged; "
    + ONE_AT_A_TIME
)
REUSED_GRADIENT = f"warning: a backward overwrote the gradient that the one before returned; {ONE_AT_A_TIME}"
# By what autograd says. It refuses a write to an input before the write can be seen.
_REMEDIES = {
    "in-place operation": "if the kernel may overwrite that input, name it in mutates=",
    "requires grad": "if the kernel has no gradient, pass backward=False",
}


def misshapen(name: str, shape: Shape | None, wanted: Shape) -> Problem | None:
    """`shape` is None for an output that is not there."""
    if shape is None:
        return Problem("missing", name, f"the kernel gave no {name}")
    return None if shape == wanted else Problem("shape", name, f"{name} has shape {shape}, not {wanted}")


def no_gradient(case: Case, name: str, missing: Sequence[str]) -> Problem:
    """One of those that are `missing`, though the exact one is not zero. They all have the same words."""
    tensors = dict.fromkeys((base_name(each.removeprefix(GRADIENT)) for each in missing), "example")
    others = list(dict.fromkeys(x for x in map(base_name, case.differentiable) if x not in tensors))
    remedy = f"if that is meant, pass backward={others or False}"
    if case.operator.call and not tensors.keys() & case.operator.call.parameters:
        remedy += f", or for constant tables values={tensors}"
    words = f"{', '.join(at_most(missing, 4))} {'are' if missing[1:] else 'is'} missing"
    # In another state it has already given them in the usual call, so this is no choice of the kernel's.
    ending = f"; {remedy}" if case.state == USUAL else ""
    return Problem("missing", name, f"{words}: the kernel returned no gradient{ending}")


def cut_graph(name: str, outputs: Sequence[str]) -> Problem:
    """Of a gradient that lacks those outputs' part."""
    remedy = "if that is meant, detach it in the reference, or for a forward-only kernel pass backward=False"
    return Problem("missing", name, f"the kernel's {outputs[0]} carries no gradient; {remedy}")


def misfit(case: Case, name: str, tensor: torch.Tensor, device: torch.device) -> Problem | None:
    dtype, wanted = dtypes.name_of(tensor.dtype), case.dtype_of(name)
    if tensor.device != device:
        return Problem("device", name, f"{name} is on {tensor.device}, not {device}")
    is_stated = case.recipe or not case.operator.call  # only a recipe lists a reference's
    if dtype != wanted and is_stated and not case.operator.judging.decode:
        if case.has_reference and case.storage is not FLOAT64 and "float64" in (dtype, wanted):
            # Integers are judged in float64, which hides their own dtype.
            dtype, wanted = ("an integer or float64" if x == "float64" else x for x in (dtype, wanted))
        can_be_meant = name == "output" and dtype in FLOATS and wanted in FLOATS
        remedy = f"; if that is meant, pass dtype={{{name!r}: {dtype!r}, ...}}" if can_be_meant else ""
        return Problem("dtype", name, f"{name} is {dtype}, not {wanted}{remedy}")
    return None


def overwritten(name: str, how_much: str) -> Problem:
    remedy = f"if that is meant, pass mutates=[{base_name(name)!r}]"
    return Problem("input changed", name, f"the kernel overwrote {how_much} of {name}; {remedy}")


def overwritten_output(name: str) -> Problem:
    remedy = f"if that is meant, pass mutates=[{OUTPUT!r}]"
    return Problem("output changed", "backward", f"backward overwrote the forward's {name}; {remedy}")


def own_parameters(outputs: Iterable[torch.Tensor], kernel: object) -> str | None:
    """A warning of those that no case draws. Autograd's graph has them even if the kernel wraps a module."""
    if not (reached := [each for each in leaves_behind(outputs) if isinstance(each, torch.nn.Parameter)]):
        return None
    paths = {id(each): path for path, each in tensors_of(owner_of(kernel)).items()}
    names = sorted(paths.get(id(each), f"one of shape {tuple(each.shape)}") for each in reached)
    return (
        f"warning: the kernel's own parameters ({listed(names)}) were not checked: "
        "they kept their values, and their gradients were not judged; to check them, make each an argument "
        "of the kernel, as with torch.func.functional_call"
    )


def raised(direction: str, error: BaseException) -> Problem:
    # Triton's interpreter wraps whatever a kernel's line raises.
    origin = error.__cause__ if error.__cause__ and type(error).__name__ == "InterpreterError" else error
    frames = traceback.extract_tb(origin.__traceback__)[::-1]
    place = users_place((each.filename, each.lineno) for each in frames)
    line = frames[0].line if frames else ""  # which is all that a bare assert says
    words = str(error).strip()[:500] or line
    remedy = next((f"; {each}" for sign, each in _REMEDIES.items() if sign in str(error)), "")
    message = f"{direction} raised {type(error).__name__}: {words}{place}{remedy}"
    return Problem("exception", direction, message)


def states_a_limit(error: BaseException) -> bool:
    """Python's own ValueErrors, as of unpacking, come from no `raise` or `assert` statement."""
    if not isinstance(error, AssertionError | ValueError | NotImplementedError):
        return False
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
