"""One call of a module that has a reference, judged as one kernel: whatever runs inside it, in both passes.

Its gradients are read from autograd's own nodes, by hooks. No node is added, so no sum changes its order.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn import Parameter

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Array
from ulpcheck.props import references
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.layouts import Placement
from ulpcheck.props.kernel.guards import has_changed
from ulpcheck.props.kernel.outcome import Outcome, Problem
from ulpcheck.props.process import internals
from ulpcheck.props.references import binding
from ulpcheck.props.references.example import Example
from ulpcheck.props.references.example_run import ExampleRun
from ulpcheck.props.references.trees import flat_results
from ulpcheck.props.tracing.overloads import mapped, tensors_in
from ulpcheck.props.verdicts.excuses import references_own
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.watching import reading
from ulpcheck.props.watching.calls import Checked, as_judged
from ulpcheck.props.watching.nonfinite import NOT_FINITE
from ulpcheck.props.watching.places import BACKWARD, Place
from ulpcheck.props.watching.sampling import Position
from ulpcheck.props.watching.watcher import WITHIN_A_KERNEL, Omission, Watcher

T = TypeVar("T")
Edge = tuple[Any, int]  # a node of autograd's, and which of its inputs

# A result that is within so many roundings of the reference's own everywhere has no suspect element.
_ALIKE = 4


class ModuleCall:
    """Make it before the call. `reference` has the module bound as its first argument.

    Until its backward begins only autograd's graph holds it, so that the two are freed together.
    """

    def __init__(self, watcher: Watcher, place: Place, reference: Any, arguments: Any, keywords: Any) -> None:
        self._watcher, self._place, self._module = watcher, place, reference.args[0]
        self._account, self._reference = watcher.judge.accounts[self._module], references.Unbound(reference)
        if reading.is_capturing():
            raise BadValue(reading.CAPTURED)
        self._example = Example.of(reference, arguments, keywords, shares=True)
        self._example.note_autocast()
        self._real, self._device = dict(self._example.tensors), self._example.call.device
        self._parameters = {each: dict(each._parameters) for each in self._module.modules()}
        reading.require_one_call(self._real.values(), self._real.values())
        self._edges: dict[Edge, list[str]] = {}
        for name, each in self._real.items():
            if each.requires_grad and torch.is_grad_enabled():
                self._edges.setdefault(get_gradient_edge(each)[:2], []).append(name)
            self._example.tensors[name] = reading.copied(each)
        # FSDP computes with other tensors in the place of these, so no gradient need reach them.
        parameters = {name: each for name, each in self._real.items() if isinstance(each, Parameter)}
        self._sharded = [name for name, each in parameters.items() if reading.is_distributed(each)]
        self.waiting = 0  # for so many nodes, by which gradients leave it
        self._unwanted: set[Edge] = set()  # torch.autograd.grad did not ask for their gradients
        self._nodes = range(internals.next_node_number(), 0)  # autograd's numbers for those that it makes
        self._upstream: dict[str, Array] = {}
        self._parts: dict[Edge, list[torch.Tensor]] = {}
        self._case: Case | None = None

    def end_forward(self, returned: Any) -> Any:
        watcher, real, self._real = self._watcher, self._real, {}
        self._nodes = range(self._nodes.start, internals.next_node_number())
        every = flat_results(returned, [])
        for node, _ in self._nodes_behind(tensors_in(every)):
            node.metadata[WITHIN_A_KERNEL] = True
        reading.require_one_call(real.values(), tensors_in(every))
        read, written = mapped(reading.local, (real, every))
        watcher.origins.enter(self._place, read, written, {"mask": -math.inf})  # it may have any constant
        example_run, case = self._with_the_reference(self._run_on_example)
        call, self._case = example_run.call, case
        results = {
            name: x if torch.is_tensor(x) else torch.tensor(x, dtype=torch.float64, device="cpu")
            for name, x in flat_results(returned, call.names).items()
        }
        if call.results and list(results) != call.results:
            mine, theirs = ", ".join(results), ", ".join(call.results)
            raise BadValue(f"it returns {mine}, and its reference {theirs}; make them agree")
        results = {name: results[name] for name in call.results or ()}
        ends = {n: x for n, x in results.items() if x.requires_grad and n in call.differentiable}
        inner = {n: x for n, x in ends.items() if get_gradient_edge(x)[:2] not in self._edges}
        made = {name: each for name, each in inner.items() if each.grad_fn is not None}
        returned = self._followed(made, returned) if self._edges else returned
        connected = [name for name in ends if name not in inner or (name in made and self.waiting)]
        problems = list(self._problems(example_run, results, connected))
        now = real | dict(self._module.named_buffers())  # it may have put others in its buffers' place
        changed = {name: now[name] for name in call.updated if not isinstance(now[name], Parameter)}
        self._judge(self._place, case, results | changed, problems)
        for omission in self._omissions(example_run, {n: now[n] for n in real if n not in changed}):
            watcher.tell(self._place, omission)
        return returned

    def _with_the_reference(self, work: Callable[..., T], *arguments: Any) -> T:
        with reading.on_one_rank(self._module, self._parameters):
            return self._watcher.judge.in_its_thread(work, *arguments)

    def _omissions(self, example_run: ExampleRun, unjudged: Mapping[str, torch.Tensor]) -> Iterator[Omission]:
        for name, each in unjudged.items():
            if has_changed(reading.copied(each), dtypes.to_numpy(self._example.tensors[name])):
                yield Omission(f"it overwrites {name}, whose new value is not judged")
        yield from map(Omission, example_run.warnings())
        yield from (Omission(each, is_needed=True) for each in example_run.doubts())
        if example_run.held and self._edges:
            remedy = "make that a parameter or an argument"
            yield Omission(f"its reference holds a tensor that needs a gradient; {remedy}", is_needed=True)

    def _run_on_example(self) -> tuple[ExampleRun, Case]:
        example_run = ExampleRun(self._reference.function, self._example)
        operator = references.remember(binding.operator_for(self._reference, example_run, None))
        arrays, tensors = example_run.arrays, self._example.tensors
        placements = {name: Placement(tensors[name].stride()) for name in arrays}
        dtype = next(iter(arrays.values())).dtype.name
        return example_run, Case(operator, arrays, self._example.options, dtype, placements)

    def _problems(self, example_run: ExampleRun, results: Any, connected: list[str]) -> Iterator[Problem]:
        for name, each in results.items():
            dtype, wanted = dtypes.name_of(each.dtype), example_run.dtypes_of_results[name]
            if (dtype if each.is_floating_point() else "float64") != wanted:
                yield Problem("dtype", name, f"{name} is {dtype}, not {wanted}")
        # The reference says which results have a gradient, given the inputs that need one in this call.
        cut = [name for name in example_run.call.differentiable if name not in connected]
        tracked = [x for names in self._edges.values() for x in names if x in example_run.call.gradients]
        if cut and tracked:
            own = self._with_the_reference(lambda: example_run.natively({}, tracked)) or {}
            for name in [name for name in cut if name in own and own[name].requires_grad]:
                yield Problem("missing", name, f"{name} has no gradient, though the reference's has one")

    def _nodes_behind(self, ends: Iterable[torch.Tensor]) -> Iterator[tuple[Any, list[Edge]]]:
        """Those that this call made, each with the edges by which its gradients go on."""
        edges, seen = [get_gradient_edge(each)[:2] for each in ends if each.grad_fn is not None], set[Any]()
        while edges:
            node = (edge := edges.pop())[0]
            is_new = node is not None and node not in seen and edge not in self._edges
            if is_new and internals.number_of(node) in self._nodes:
                seen.add(node)
                edges += (onward := [_behind_a_cast(each, self._edges) for each in node.next_functions])
                yield node, onward

    def _followed(self, ends: dict[str, torch.Tensor], returned: Any) -> Any:
        """Hooks every edge by which a gradient enters the module or leaves it."""
        read, undo = set[Edge](), self._watcher.undo
        for node, edges in self._nodes_behind(ends.values()):
            if leaving := {at: each for at, each in enumerate(edges) if each in self._edges}:
                self.waiting += 1
                is_torchs = not isinstance(node, torch.autograd.function.BackwardCFunction)
                undo.callback(node.register_hook(partial(self._left, leaving, is_torchs)).remove)
            read.update(edges)
        for name, end in ends.items():
            # One that another result is made from also gets a gradient from within, so it needs an alias.
            alias = end.view_as(end) if get_gradient_edge(end)[:2] in read else end
            returned = mapped(lambda x, end=end, alias=alias: alias if x is end else x, returned)  # type: ignore[misc]
            undo.callback(alias.register_hook(partial(self._entered, name)).remove)  # type: ignore[no-untyped-call]
        return returned

    def _entered(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        if torch.is_grad_enabled() or not self.waiting or reading.is_capturing():
            again = "a second backward, or one with create_graph=True"
            self.waiting, self._case, reason = 0, None, reading.CAPTURED if reading.is_capturing() else again
            self._watcher.tell(self._place._replace(direction=BACKWARD), Omission(reason))
        else:
            self._watcher.undo.callback(self._end_backward)  # autograd.grad may not need all its nodes
            with internals.without_modes():
                self._upstream[GRADIENT + name] = dtypes.to_numpy(reading.copied(gradient))

    def _left(self, edges: Mapping[int, Edge], is_torchs: bool, gradients: Any, _: Any) -> None:
        if not self.waiting:
            return
        self._unwanted |= {edge for at, edge in edges.items() if is_torchs and gradients[at] is None}
        with internals.without_modes():
            for at in [at for at in edges if gradients[at] is not None]:
                self._parts.setdefault(edges[at], []).append(reading.copied(gradients[at]))
        if self.waiting == 1:
            self._end_backward()
        else:
            self.waiting -= 1

    def _end_backward(self) -> None:
        case, place = self._case, self._place._replace(direction=BACKWARD)
        if case and self._upstream:
            with self._watcher.noting(place, is_needed=True):
                case = replace(case, tensors=case.tensors | self._upstream)
                if found := dict(self._gradients(case)):
                    self._judge(place, case, found, [])
        self.waiting, self._case, self._upstream, self._parts, self._edges = 0, None, {}, {}, {}
        self._example.tensors.clear()

    def _gradients(self, case: Case) -> Iterator[tuple[str, torch.Tensor]]:
        for edge, (name, *others) in self._edges.items():
            if others:
                raise BadValue(f"{name} and {others[0]} share one gradient, which cannot be taken apart")
            is_zero = edge not in self._parts and self.waiting == 1 and edge not in self._unwanted
            if is_zero and name in self._sharded:
                raise BadValue(f"{name} is sharded apart; give the reference to the module that owns it")
            if (is_zero or edge in self._parts) and name in case.differentiable:
                like = self._example.tensors[name]
                own = [each.to(like.dtype) for each in self._parts.get(edge, [torch.zeros_like(like)])]
                yield GRADIENT + name, sum(own[1:], own[0])

    def _judge(self, place: Place, case: Case, results: Mapping[str, Any], problems: list[Problem]) -> None:
        outputs = {name: as_judged(reading.copied(each)) for name, each in results.items()}
        if any(not each.max(initial=0) < math.inf for each in case.tensors.values()):
            # A GradScaler lets gradients overflow on purpose, and then discards them.
            is_discarded = place.direction == BACKWARD and self._watcher.origins.is_scaled
            return self._watcher.tell(place, Omission(NOT_FINITE, is_needed=not is_discarded))
        outcome = Outcome(outputs, problems, device=self._device)
        judgement = self._with_the_reference(self._judged, case, outcome)
        if judgement.outcome.skipped:
            raise BadValue(judgement.outcome.skipped)
        self._account.enter(judgement)
        self._watcher.tell(place, Checked(case, outcome, judgement, sum(x.size for x in outputs.values())))

    def _judged(self, case: Case, outcome: Outcome) -> Judgement:
        """A sample that shows anything wrong is followed by all of it, beside the reference's own results."""
        contract = self._watcher.contract_on(torch.device(self._device))
        sampler = self._watcher.module_sampler
        if outcome.problems:
            return Judgement(case, contract, outcome)
        if max(x.size for x in [*outcome.outputs.values(), *case.tensors.values()]) > sampler.elements:
            suspects = _suspects(case, outcome)
            part = sampler.part(case, outcome, contract, self._nodes.stop, case.has_nonfinite, suspects)
            if not (judgement := judge(*part, contract, confirm=False, partial=True)).problems:
                return judgement
        return judge(case, outcome, contract, partial=True)


def _suspects(case: Case, outcome: Outcome) -> dict[str, Position]:
    """In each result, the element that is furthest from the reference's own, if that is far."""
    theirs, found = references_own(case, outcome.device).outputs, {}
    for name, got in outcome.outputs.items():
        if got.size and name in theirs and theirs[name].shape == got.shape:
            with np.errstate(all="ignore"):
                wide = np.promote_types(got.dtype, np.float32)
                mine, own = got.astype(wide), theirs[name].astype(wide)
                typical = np.mean(np.abs(own), where=np.isfinite(own))
                gaps = np.nan_to_num(np.abs(mine - own) / (np.abs(own) + typical), nan=np.inf)
                gaps[(mine == own) | (np.isnan(mine) & np.isnan(own))] = 0
            if gaps.max() > _ALIKE * case.storage.unit:
                found[name] = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    return found


def _behind_a_cast(edge: Edge, inputs: Mapping[Edge, Any]) -> Edge:
    """Autocast casts a weight once for all its uses, so what reaches that cast is this use's gradient."""
    node = edge[0]
    if edge not in inputs and type(node).__name__ == "ToCopyBackward0" and torch.is_autocast_cache_enabled():
        behind: Edge = node.next_functions[0]
        return behind if behind in inputs and hasattr(behind[0], "variable") else edge
    return edge
