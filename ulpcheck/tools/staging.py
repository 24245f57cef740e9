"""A case's calls as lines of a script: its tensors, and each pass in the order of its state of training."""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ulpcheck.errors import BadValue
from ulpcheck.oracles.contracts import STANDARD, STRICT
from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.layouts import Placement, place
from ulpcheck.props.cases.operator import base_name, grouped
from ulpcheck.props.cases.states import OUT, OVERLAPPING
from ulpcheck.props.kernel import autotuning, devices
from ulpcheck.props.kernel.call import out_buffer
from ulpcheck.props.kernel.modules import owner_of
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.signature import Kernel, Unsupported
from ulpcheck.props.kernel.training import Other, other_calls
from ulpcheck.props.process import torch_state
from ulpcheck.props.references.operator import OfReference
from ulpcheck.runs.importing import parts
from ulpcheck.tools.spelling import listed, member, values, variable
from ulpcheck.tools.transcript import transcribed

_OTHER = "other_"  # begins the variables of a call that is not the case's own
_OWN_IMPORT = re.compile(r"^from (ulpcheck\S*) import (\([^)]*\)|.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Stage:
    """`source` is what imports a user's kernel. The lines leave the case's own results in `outputs`."""

    kernel: Kernel
    source: str | None
    conditions: Conditions
    causes: set[str]  # of the problems that the script should show

    def sections(self, case: Case) -> Iterator[list[str]]:
        order, others = case.state.order, other_calls(case, self.conditions.mutates)
        if case.configs and not (case.state.tuning or self.kernel.reference):
            yield [autotuning.script_for(case.configs)]
        # CUDA's defaults have changed between releases, so a script states its flags either way.
        contract, device = self.conditions.contract, self.conditions.device
        flags = devices.switches_behind(contract, device, STANDARD if device.startswith("cuda") else STRICT)
        yield [f"device = {device!r}", *torch_state.lines(flags)]
        yield self._tensors(case, case.tensors)
        if not self.kernel.reference:
            yield self._import(case)
        forward = self._forward(case)
        if self.conditions.mutates and case.differentiated and "output changed" not in self.causes:
            forward.append(
                "outputs = {n: each.clone() for n, each in outputs.items()}  # backward may overwrite them"
            )
        keeps_state = self.kernel.stateful and not self.kernel.reference and order not in OVERLAPPING
        yield ["kept = kernel.keeping_state()"] if keeps_state else []
        if order in OVERLAPPING:
            call = ["# Another call, which is alive at the same time", *self._beside(others[0])]
            yield from (forward, call) if order == "nested" else (call, forward)
            yield _unseen_backward(others[0].case, _OTHER)
        elif order == "again":
            yield forward
            yield self._tensors(others[0].case, [GRADIENT + name for name in case.upstream], _OTHER)
            yield _unseen_backward(case, "", ", retain_graph=True")
        else:
            for other in others:
                refills = _refills(other.case, other)
                yield ["# An earlier call, on other numbers", *refills, *self._beside(other)]
                yield [*_unseen_backward(other.case, _OTHER), *_refills(case, other)]
            yield forward
        if case.differentiated:
            yield [f"torch.autograd.backward({_ends(case, '')}, {_upstream(case, '')})"]
        if keeps_state:
            yield _within(case.state.mode, "kept.close()")

    def _beside(self, other: Other) -> list[str]:
        own = [name for name in other.case.tensors if name not in other.shared]
        shared = [f"{_OTHER}{variable(name)} = {variable(name)}" for name in other.shared]
        return [*shared, *self._tensors(other.case, own, _OTHER), *self._forward(other.case, _OTHER)]

    def _tensors(self, case: Case, names: Iterable[str], prefix: str = "") -> list[str]:
        lines = []
        for name in names:
            line = f"{prefix}{variable(name)} = {self._made(case.tensors[name], case.placement(name))}"
            if name in case.tracked:
                lines.append(f"{line}.requires_grad_()")
            else:
                lines += _within("inference_mode" if case.state.mode == "inference_mode" else "", line)
        return lines

    def _made(self, array: Array, placement: Placement) -> str:
        if placement == place("contiguous", array.shape) and not {"stray read", "stray write"} & self.causes:
            return f"{values(array)}.to(device)"
        return f"placed({values(array)}, {placement.strides}, {placement.offset})"

    def _import(self, case: Case) -> list[str]:
        operator, lines = case.operator, ["torch.manual_seed(0)", *_importing("kernel", str(self.source))]
        if operator.judging.decode:
            lines.append(_standing_alone(operator.judging.decode.__module__, set()))
        adapter = getattr(operator.adapt, "func", operator.adapt).__module__
        if type(self.kernel.function).__module__ != adapter:
            return lines
        lines.insert(0, _standing_alone(adapter, set()))
        if not isinstance(operator, OfReference):
            return [*lines, f"kernel = {operator.adapt.__name__}(kernel)"]
        in_closure, arguments = bool(operator.call and operator.call.in_closure), f"kernel, {operator.call!r}"
        if operator.import_name and owner_of(operator.reference_function, in_closure) is not None:
            lines += _importing("reference", operator.import_name)
            arguments += f", (), owner_of(reference, {in_closure})"
        return [*lines, f"kernel = Called({arguments})"]

    def _forward(self, case: Case, prefix: str = "") -> list[str]:
        state, lines = case.state, list[str]()
        if self.kernel.reference:
            call = f"{prefix}outputs = kernel({listed(case.inputs, prefix)})"
            return [*transcribed(case, self.kernel), *_within(state.mode, call)]
        arguments = {name: repr(each) for name, each in (case.options | case.state_keywords).items()}
        result = 'result if isinstance(result, dict) else {"output": result}'
        if decode := case.operator.judging.decode:
            shapes = {name: each.shape for name, each in case.inputs.items()}
            result = f"{decode.__name__}(result, {shapes}, {case.options})"
        if state.has_out or self.kernel.needs_out:
            arguments[OUT] = OUT
            buffer = prefix + variable(state.alias) if state.alias else self._made(*out_buffer(case))
            lines.append(f"out = {buffer}")
            result = '{"output": out}' if state.has_out else '{"output": out if result is None else result}'
        if case.recipe and case.recipe.is_seeded:
            seed = case.recipe.seed
            lines += ["import numpy, random"]
            lines += [f"torch.manual_seed({seed}), random.seed({seed}), numpy.random.seed({seed})"]
        tensors = {name: prefix + variable(name) for name in case.inputs}
        for name in case.tracked:
            if base_name(name) in self.conditions.mutates:
                tensors[name] += ".clone()"  # no one may write to a leaf
        for name, each in grouped(tensors).items():
            arguments[name] = f"[{', '.join(each)}]" if isinstance(each, list) else each
        positional, keywords = self.kernel.routed(arguments)
        words = ", ".join([*map(str, positional), *(f"{key}={each}" for key, each in keywords.items())])
        return [*lines, *_within(state.mode, f"result = kernel({words})"), f"{prefix}outputs = {result}"]


def _standing_alone(module: str, seen: set[str]) -> str:
    """Its source, with that of ulpcheck's modules in place of their imports. Errors become Exception."""

    def inlined(match: re.Match[str]) -> str:
        if match[1] in (BadValue.__module__, Unsupported.__module__):
            return f"{match[2]} = Exception"
        return "" if match[1] in seen else _standing_alone(match[1], seen)

    seen.add(module)
    return _OWN_IMPORT.sub(inlined, inspect.getsource(sys.modules[module]))


def _importing(target: str, source: str) -> list[str]:
    folder, module, attribute = parts(source)
    return [
        f"sys.path[:0] = {list(dict.fromkeys([str(folder), '.']))}",
        f"{target} = __import__({module!r}, fromlist=['*']).{attribute}",
    ]


def _within(mode: str, line: str) -> list[str]:
    return [f"with torch.{mode}():", f"    {line}"] if mode else [line]


def _refills(case: Case, other: Other) -> list[str]:
    return [f"refill({variable(name)}, {values(case.tensors[name])})" for name in other.refilled]


def _ends(case: Case, prefix: str) -> str:
    return f"[{', '.join(prefix + member(name) for name in case.upstream)}]"


def _upstream(case: Case, prefix: str) -> str:
    return f"[{listed([GRADIENT + name for name in case.upstream], prefix)}]"


def _unseen_backward(case: Case, prefix: str, more: str = "") -> list[str]:
    """One on the other call's upstream gradients, which leaves every `.grad` alone."""
    words = f"{_ends(case, prefix)}, [{listed(case.tracked, prefix)}], {_upstream(case, _OTHER)}"
    return [f"torch.autograd.grad({words}, allow_unused=True{more})"] if case.differentiated else []
