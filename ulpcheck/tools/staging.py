"""A case's calls as lines of a script: its tensors, and each pass in the order of its state of training."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import numpy as np
import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.layouts import Placement, place
from ulpcheck.props.cases.operator import base_name, grouped
from ulpcheck.props.cases.states import OUT, OVERLAPPING
from ulpcheck.props.kernel.call import out_buffer
from ulpcheck.props.kernel.passes import kept_inputs
from ulpcheck.props.kernel.signature import Kernel, Unsupported
from ulpcheck.props.references.modules import owner_of
from ulpcheck.props.references.operator import OfReference
from ulpcheck.runs.importing import parts
from ulpcheck.tools.spelling import values, variable
from ulpcheck.tools.transcript import Transcript

_OTHER, _OTHERS = "other_", "other_outputs"

_OWN_IMPORT = re.compile(r"^from (ulpcheck\S*) import (\([^)]*\)|.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Stage:
    """`source` is what imports a user's kernel. The lines leave the case's own results in `outputs`."""

    kernel: Kernel
    source: str | None
    mutates: Collection[str]
    guards_all: bool  # contiguous tensors too
    copies_outputs: bool  # before backward, which may overwrite them

    def sections(self, case: Case) -> Iterator[list[str]]:
        order = case.state.order
        yield self._tensors(case, case.tensors)
        if not self.kernel.reference:
            yield self._import(case)
        if case.operator.judging.decode and not self.kernel.reference:
            yield [_standing_alone(inspect.getmodule(case.operator.judging.decode))]
        forward = self._forward(case)
        if self.copies_outputs and case.differentiated:
            forward = [*forward, "outputs = {n: each.clone() for n, each in outputs.items()}"]
        if order == "changed":
            changing = [name for name in case.tensors if name not in kept_inputs(case, self.mutates)]
            yield from self._earlier_calls([(case, case.other())], case.tensors, changing)
        keeps_state = self.kernel.stateful and not self.kernel.reference and order not in OVERLAPPING
        if keeps_state:
            yield ["kept = kernel.keeping_state()"]
            yield from self._earlier_calls([(x, x) for x in case.earlier], case.held, case.refilled)
        if order in OVERLAPPING:
            other, shared = case.other(), [] if case.state.other else kept_inputs(case, self.mutates)
            call = ["# Another call, which is alive at the same time", *self._other_forward(other, shared)]
            yield from (forward, call) if order == "nested" else (call, forward)
            yield _unseen_backward(other, _OTHERS, shared)
        else:
            yield forward
        if order == "again":
            yield self._tensors(case.other(), [GRADIENT + name for name in case.upstream], _OTHER)
            yield _unseen_backward(case, "outputs", case.inputs, ", retain_graph=True")
        if case.differentiated:
            yield [f"torch.autograd.backward({_ends(case, 'outputs')}, {_upstream(case, variable)})"]
        if keeps_state:
            yield _within(case.state.mode, "kept.close()")

    def _earlier_calls(
        self, calls: Sequence[tuple[Case, Case]], shared: Collection[str], refilled: Sequence[str]
    ) -> Iterator[list[str]]:
        """Each is a call, and the case whose numbers are in the `refilled` tensors during it."""
        yield [f"own_{variable(name)} = {variable(name)}.detach().clone()" for name in refilled]
        for call, numbers in calls:
            yield [
                "# An earlier call, on other numbers",
                *(f"refill({variable(name)}, {values(numbers.tensors[name])})" for name in refilled),
                *self._other_forward(call, shared),
                *_unseen_backward(call, _OTHERS, shared),
            ]
        yield [f"refill({variable(name)}, own_{variable(name)})" for name in refilled]

    def _other_forward(self, other: Case, shared: Collection[str]) -> list[str]:
        """It has tensors of its own, but for the `shared` ones."""
        tensors = self._tensors(other, [name for name in other.tensors if name not in shared], _OTHER)
        return [*tensors, *self._forward(other, partial(_beside, shared), _OTHERS)]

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
        if placement == place("contiguous", array.shape) and not self.guards_all:
            return f"{values(array)}.to(device)"
        return f"placed({values(array)}, {placement.strides}, {placement.offset})"

    def _import(self, case: Case) -> list[str]:
        operator, lines = case.operator, ["torch.manual_seed(0)", *_importing("kernel", str(self.source))]
        adapter = inspect.getmodule(getattr(operator.adapt, "func", operator.adapt))
        if adapter is None or type(self.kernel.function).__module__ != adapter.__name__:
            return lines
        text = _standing_alone(adapter)
        if not isinstance(operator, OfReference):
            return [text, "", *lines, f"kernel = {operator.adapt.__name__}(kernel)"]
        in_closure = bool(operator.call and operator.call.in_closure)
        source = (
            operator.import_name if owner_of(operator.reference_function, in_closure) is not None else None
        )
        lines += _importing("reference", source) if source else ["reference = None"]
        return [
            text,
            "",
            *lines,
            f"kernel = Called(kernel, {operator.call!r}, (), owner_of(reference, {in_closure}))",
        ]

    def _forward(self, case: Case, named: Callable[[str], str] = variable, to: str = "outputs") -> list[str]:
        state = case.state
        if self.kernel.reference:
            definition, function = _transcribed(case, self.kernel)
            return [
                *definition,
                *_within(state.mode, f"{to} = {function}({', '.join(map(named, case.inputs))})"),
            ]
        has_out = state.has_out or self.kernel.needs_out
        lines, result = list[str](), 'result if isinstance(result, dict) else {"output": result}'
        if decode := case.operator.judging.decode:
            shapes = {name: each.shape for name, each in case.inputs.items()}
            result = f"{decode.__name__}(result, {shapes}, {case.options})"
        if has_out:
            lines = [f"{OUT} = {named(state.alias) if state.alias else self._made(*out_buffer(case))}"]
            result = (
                f'{{"output": {OUT}}}'
                if state.has_out
                else f'{{"output": {OUT} if result is None else result}}'
            )

        if case.recipe and case.recipe.is_seeded:
            seed = case.recipe.seed
            lines += [
                "import numpy, random",
                f"torch.manual_seed({seed}), random.seed({seed}), numpy.random.seed({seed})",
            ]

        def argument(name: str) -> str:
            members = [each for each in case.inputs if base_name(each) == name]
            if not members:
                return OUT if has_out and name == OUT else repr(case.options.get(name))
            is_copied = name in self.mutates  # no one may write to a leaf
            listed = ", ".join(
                named(each) + (".clone()" if is_copied and each in case.tracked else "") for each in members
            )
            return listed if name in members else f"[{listed}]"

        words = [
            *map(argument, self.kernel.positional),
            *(f"{key}={argument(each)}" for key, each in self.kernel.keywords.items()),
            *(f"{key}={each!r}" for key, each in case.state_keywords.items()),
        ]
        return [*lines, *_within(state.mode, f"result = kernel({', '.join(words)})"), f"{to} = {result}"]


def _standing_alone(module: ModuleType | None) -> str:
    """Its source, with that of ulpcheck's modules in place of their imports. Errors become Exception."""
    assert module is not None
    seen = set()

    def inlined(match: re.Match[str]) -> str:
        if match[1] in (BadValue.__module__, Unsupported.__module__):
            return f"{match[2]} = Exception"
        is_new = match[1] not in seen
        seen.add(match[1])
        return source(sys.modules[match[1]]) if is_new else ""

    def source(module: ModuleType) -> str:
        return _OWN_IMPORT.sub(inlined, inspect.getsource(module))

    return source(module)


def _importing(target: str, source: str) -> list[str]:
    folder, module, attribute = parts(source)
    return [
        f"sys.path[:0] = {list(dict.fromkeys([str(folder), '.']))}",
        f"{target} = __import__({module!r}, fromlist=['*']).{attribute}",
    ]


def _within(mode: str, line: str) -> list[str]:
    return [f"with torch.{mode}():", f"    {line}"] if mode else [line]


def _ends(case: Case, outputs: str) -> str:
    return f"[{', '.join(member(outputs, name) for name in case.upstream)}]"


def member(outputs: str, name: str) -> str:
    return f"{outputs}[{base_name(name)!r}]{name.removeprefix(base_name(name))}"


def _beside(shared: Collection[str], name: str) -> str:
    """The variable of another call's tensor."""
    return variable(name) if name in shared else _OTHER + variable(name)


def _upstream(case: Case, named: Callable[[str], str]) -> str:
    return f"[{', '.join(named(GRADIENT + name) for name in case.upstream)}]"


def _unseen_backward(case: Case, outputs: str, shared: Collection[str], more: str = "") -> list[str]:
    """One that leaves every `.grad` alone."""
    named = partial(_beside, shared)
    words = [_ends(case, outputs), f"[{', '.join(map(named, case.tracked))}]", _upstream(case, named)]
    call = f"torch.autograd.grad({', '.join(words)}, allow_unused=True{more})"
    return [call] if case.differentiated else []


def _transcribed(case: Case, kernel: Kernel) -> tuple[list[str], str]:
    """Watched on contiguous CPU tensors and forward only, so that a fault does not strike here."""
    tensors = {name: dtypes.to_torch(np.array(array, order="C")) for name, array in case.inputs.items()}
    transcript, result = Transcript({variable(name): each for name, each in tensors.items()}), None
    try:
        with kernel.context(), torch.compiler.set_stance("force_eager"), transcript:
            result = kernel(grouped(tensors) | case.options | case.state_keywords)
    except Unsupported as error:
        raise BadValue(f"torch's kernel does not take this case ({error}); pass --kernel") from None
    except Exception:
        if not transcript.has_raised:
            raise
    named = result if isinstance(result, Mapping) or result is None else {"output": result}
    lines = [*transcript.lines, f"return {transcript.source(named)}"]
    names = ", ".join(map(variable, tensors))
    function = (
        "torch.compile(kernel, fullgraph=True, dynamic=False)" if "compile" in kernel.name else "kernel"
    )
    definition = [f"\n\ndef kernel({names}):", *(f"    {line}" for line in lines)]
    return [*transcript.switches, *definition, "\n"], function
