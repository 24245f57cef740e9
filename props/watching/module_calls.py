"""One call of a module that has a reference, judged as one kernel: whatever runs inside it, in both passes.

Its gradients are read from autograd's own nodes, by hooks. No node is added, so no sum changes its order.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge

from ulpcheck.errors import BadValue
from ulpcheck.props import references
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.layouts import Placement
from ulpcheck.props.kernel import handed
from ulpcheck.props.kernel.outcome import Outcome, Problem
from ulpcheck.props.process import internals
from ulpcheck.props.references import binding
from ulpcheck.props.references.example import Example
from ulpcheck.props.references.example_run import ExampleRun
from ulpcheck.props.references.trees import flat_results
from ulpcheck.props.tracing.overloads import mapped, tensors_in
from ulpcheck.props.verdicts.account import Account
from ulpcheck.props.verdicts.excuses import references_own
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.watching import reading
from ulpcheck.props.watching.calls import Checked, as_judged
from ulpcheck.props.watching.nonfinite import NOT_FINITE
from ulpcheck.props.watching.places import BACKWARD, Place
from ulpcheck.props.watching.sampling import Position, Sampler
from ulpcheck.props.watching.watcher import WITHIN_A_KERNEL, Watcher

T = TypeVar("T")
Edge = tuple[Any, int]  # a node of autograd's, and which of its inputs

# A result that is within so many roundings of the reference's own everywhere has no suspect element.
_ALIKE = 4


class ModuleCall:
    """Make it before the call. `reference` has the module bound as its first argument."""

    def __init__(
        self,
        watcher: Watcher,
        sampler: Sampler,
        in_backward: dict["ModuleCall", None],
        account: Account,
        place: Place,
        reference: "partial[Any]",
        arguments: Any,
        keywords: Any,
    ) -> None:
        if reading.is_capturing():
            raise BadValue(reading.CAPTURED)
        self._watcher, self._sampler, self._account = watcher, sampler, account
        self._in_backward, self._hooks = in_backward, ExitStack()
        self._module, self._reference = reference.args[0], references.Unbound(reference)
        self.place, self.name, self.waiting = place, type(self._module).__name__, 0
        self._example = Example.of(reference, arguments, keywords, shares=True)
        self._real = dict(self._example.tensors)
        self._device = next(iter(self._real.values())).device
        self._example.note_autocast()
        self._parameters = {each: dict(each._parameters) for each in self._module.modules()}
        self._mesh = reading.mesh_of(self._real.values())
        self._require_one_call(self._real.values())
        self._edges: dict[Edge, list[str]] = {}
        for name, each in self._real.items():
            if each.requires_grad and torch.is_grad_enabled():
                self._edges.setdefault(get_gradient_edge(each)[:2], []).append(name)
            self._example.tensors[name] = reading.copied(each)
        parameters = {n: x for n, x in self._real.items() if isinstance(x, torch.nn.Parameter)}
        self._versions = {name: internals.version_of(each) for name, each in parameters.items()}
        # FSDP computes with other tensors in the place of these, so no gradient need reach them.
        self._sharded = [name for name, each in parameters.items() if reading.is_distributed(each)]
        self._unwanted: set[Edge] = set()  # torch.autograd.grad did not ask for their gradients
        self._nodes = range(internals.next_node_number(), 0)  # autograd's numbers for those that it makes
        self._upstream: dict[str, torch.Tensor] = {}
        self._parts: dict[Edge, list[torch.Tensor]] = {}
        self._case: Case | None = None

    def end_forward(self, returned: Any) -> Any:
        watcher, real, self._real = self._watcher, self._real, {}
        self._nodes = range(self._nodes.start, internals.next_node_number())
        every = flat_results(returned, [])
        for node, _ in self._nodes_behind(tensors_in(every)):
            node.metadata[WITHIN_A_KERNEL] = True
        self._require_one_call(tensors_in(every))
        watcher.origins.enter_unseen(self.place, self.name, *mapped(reading.local, (real, every)))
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
        problems = [*_of_dtypes(example_run, results), *self._of_the_graph(example_run, connected)]
        now = real | dict(self._module.named_buffers())  # it may have put others in its buffers' place
        changed = {n: now[n] for n in call.updated if not isinstance(now[n], torch.nn.Parameter)}
        self._judge(self.place, case, results | changed, problems)
        for name in [name for name in real if name not in changed and self._has_changed(name, now[name])]:
            reason = f"it overwrites {name}, whose new value is not judged"
            watcher.leave_out(self.place, self.name, reason, is_needed=False)
        for reason in example_run.warnings():
            watcher.leave_out(self.place, self.name, reason, is_needed=False)
        held = ["its reference holds a tensor that needs a gradient; make that a parameter or an argument"]
        for reason in [*example_run.doubts(), *(held if example_run.held and self._edges else [])]:
            watcher.leave_out(self.place, self.name, reason, is_needed=True)
        return returned

    def close(self) -> None:
        """Backward may have had no need of some of the nodes, as with torch.autograd.grad."""
        self._hooks.close()
        self.end_backward()

    def _require_one_call(self, tensors: Iterable[torch.Tensor]) -> None:
        if self._mesh is not None:
            reading.require_one_call(self._mesh, tensors)

    def _with_the_reference(self, work: Callable[[], T]) -> T:
        with reading.on_one_rank(self._module, self._parameters):
            return self._watcher.in_its_thread(work)

    def _has_changed(self, name: str, tensor: torch.Tensor) -> bool:
        if name in self._versions:
            return internals.version_of(tensor) != self._versions[name]
        return handed.has_changed(reading.copied(tensor), dtypes.to_numpy(self._example.tensors[name]))

    def _run_on_example(self) -> tuple[ExampleRun, Case]:
        example_run = ExampleRun(self._reference.function, self._example)
        operator = references.remember(binding.operator_for(self._reference, example_run, None))
        arrays, tensors = example_run.arrays, self._example.tensors
        placements = {name: Placement(tensors[name].stride()) for name in arrays}
        dtype = next(iter(arrays.values())).dtype.name
        return example_run, Case(operator, arrays, self._example.options, dtype, placements)

    def _of_the_graph(self, example_run: ExampleRun, connected: list[str]) -> Iterator[Problem]:
        """The reference says which results have a gradient, given the inputs that need one in this call."""
        cut = [name for name in example_run.call.differentiable if name not in connected]
        tracked = [
            name for names in self._edges.values() for name in names if name in example_run.call.gradients
        ]
        if cut and tracked:
            own = self._with_the_reference(lambda: example_run.natively({}, tracked)) or {}
            for name in [name for name in cut if name in own and own[name].requires_grad]:
                yield Problem("missing", name, f"{name} has no gradient, though the reference's has one")

    def _nodes_behind(self, ends: Iterable[torch.Tensor]) -> Iterator[tuple[Any, list[Edge]]]:
        """Those that this call made, each with the edges by which its gradients go on."""
        edges, seen = [get_gradient_edge(each)[:2] for each in ends if each.grad_fn is not None], set[Any]()
        while edges:
            node = (edge := edges.pop())[0]
            if node not in seen and self._is_inner(edge):
                seen.add(node)
                edges += (onward := [_behind_a_cast(each, self._edges) for each in node.next_functions])
                yield node, onward

    def _is_inner(self, edge: Edge) -> bool:
        return edge[0] is not None and edge not in self._edges and internals.number_of(edge[0]) in self._nodes

    def _followed(self, ends: dict[str, torch.Tensor], returned: Any) -> Any:
        """Hooks every edge by which a gradient enters the module or leaves it."""
        read = set[Edge]()
        for node, edges in self._nodes_behind(ends.values()):
            if leaving := {at: each for at, each in enumerate(edges) if each in self._edges}:
                self.waiting += 1
                is_torchs = not isinstance(node, torch.autograd.function.BackwardCFunction)
                self._hooks.callback(node.register_hook(partial(self._left, leaving, is_torchs)).remove)
            read.update(edges)
        for name, end in ends.items():
            # One that another result is made from also gets a gradient from within, so it needs an alias.
            alias = end.view_as(end) if get_gradient_edge(end)[:2] in read else end
            returned = mapped(lambda x, end=end, alias=alias: alias if x is end else x, returned)  # type: ignore[misc]
            self._hooks.callback(alias.register_hook(partial(self._entered, name)).remove)  # type: ignore[no-untyped-call]
        return returned

    def _entered(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        if torch.is_grad_enabled() or not self.waiting or reading.is_capturing():
            again = "a second backward, or one with create_graph=True"
            self.waiting, self._case, reason = 0, None, reading.CAPTURED if reading.is_capturing() else again
            self._watcher.leave_out(
                self.place._replace(direction=BACKWARD), self.name, reason, is_needed=False
            )
        else:
            self._in_backward[self] = None
            with internals.without_modes():
                self._upstream[GRADIENT + name] = reading.copied(gradient)

    def _left(self, edges: Mapping[int, Edge], is_torchs: bool, gradients: Any, _: Any) -> None:
        if not self.waiting:
            return
        self._unwanted |= {edge for at, edge in edges.items() if is_torchs and gradients[at] is None}
        with internals.without_modes():
            for at in [at for at in edges if gradients[at] is not None]:
                self._parts.setdefault(edges[at], []).append(reading.copied(gradients[at]))
        if self.waiting == 1:
            self.end_backward()
        else:
            self.waiting -= 1

    def end_backward(self) -> None:
        case, upstream, parts, is_whole = self._case, self._upstream, self._parts, self.waiting == 1
        self.waiting, self._case, self._upstream, self._parts = 0, None, {}, {}
        self._in_backward.pop(self, None)
        if case is None or not upstream:
            return
        place = self.place._replace(direction=BACKWARD)
        with self._watcher.noting(place, self.name, is_needed=True):
            assert case.operator.call is not None
            found = {}
            for edge, (name, *others) in self._edges.items():
                if others:
                    raise BadValue(f"{name} and {others[0]} share one gradient, which cannot be taken apart")
                is_known = edge in parts or (is_whole and edge not in self._unwanted)
                if is_known and edge not in parts and name in self._sharded:
                    raise BadValue(f"{name} is sharded apart; give the reference to the module that owns it")
                if is_known and name in case.operator.call.gradients:
                    like = self._example.tensors[name]
                    own = [each.to(like.dtype) for each in parts.get(edge, [torch.zeros_like(like)])]
                    found[GRADIENT + name] = sum(own[1:], own[0])
            arrays = {name: dtypes.as_array(name, each) for name, each in upstream.items()}
            if found:
                self._judge(place, replace(case, tensors=case.tensors | arrays), found, [])
        self._example.tensors.clear()

    def _judge(
        self, place: Place, case: Case, results: Mapping[str, torch.Tensor], problems: list[Problem]
    ) -> None:
        watcher = self._watcher
        outputs = {name: as_judged(reading.copied(each)) for name, each in results.items()}
        if any(not each.max(initial=0) < math.inf for each in case.tensors.values()):
            # A GradScaler lets gradients overflow on purpose, and then discards them.
            is_discarded = place.direction == BACKWARD and watcher.origins.is_scaled
            return watcher.leave_out(place, self.name, NOT_FINITE, is_needed=not is_discarded)
        outcome = Outcome(outputs, problems, device=str(self._device))
        judgement = self._with_the_reference(partial(self._judged, case, outcome))
        if judgement.outcome.skipped:
            raise BadValue(judgement.outcome.skipped)
        self._account.enter(judgement)
        elements = sum(each.size for each in outputs.values())
        watcher.listener.checked(place, Checked(self.name, case, outcome, judgement, elements))

    def _judged(self, case: Case, outcome: Outcome) -> Judgement:
        """A sample that shows anything wrong is followed by all of it, beside the reference's own results."""
        contract, number = self._watcher.contract_on(self._device), self._nodes.stop
        if outcome.problems:
            return Judgement(case, contract, outcome)
        if any(
            each.size > self._sampler.elements for each in [*outcome.outputs.values(), *case.tensors.values()]
        ):
            suspects = _suspects(case, outcome)
            part = self._sampler.part(case, outcome, contract, number, case.has_nonfinite, suspects)
            if not (judgement := judge(*part, contract, confirm=False, partial=True)).problems:
                return judgement
        return judge(case, outcome, contract, partial=True)


def _of_dtypes(example_run: ExampleRun, results: Mapping[str, torch.Tensor]) -> Iterator[Problem]:
    for name, each in results.items():
        own = dtypes.name_of(each.dtype) if each.is_floating_point() else "float64"
        if own != (wanted := example_run.dtypes_of_results[name]):
            yield Problem("dtype", name, f"{name} is {dtypes.name_of(each.dtype)}, not {wanted}")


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
