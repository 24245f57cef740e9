"""A module that has a reference, judged as one kernel: whatever runs inside it, forward and backward.

Its gradients are read from autograd's own nodes, by hooks. No node is added, so no sum changes its order.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from ulpcheck.errors import BadValue
from ulpcheck.props import references
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import GRADIENT, Case
from ulpcheck.props.cases.layouts import Placement
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.process import internals
from ulpcheck.props.references import binding
from ulpcheck.props.references.calling import flat_results
from ulpcheck.props.references.example import Example
from ulpcheck.props.references.rehearsal import Rehearsal
from ulpcheck.props.tracing.overloads import mapped
from ulpcheck.props.verdicts.judge import Judgement, judge
from ulpcheck.props.watching.calls import Checked, as_judged
from ulpcheck.props.watching.places import BACKWARD, Place
from ulpcheck.props.watching.sampling import Sampler
from ulpcheck.props.watching.watcher import Watcher

ELEMENTS, OPERATIONS = 2**18, 2**24  # of one result's sample

Edge = tuple[Any, int]  # a node of autograd's, and which of its inputs


class Kernels:
    def __init__(self, watcher: Watcher, given: Mapping[type, Callable[..., Any]], undo: ExitStack) -> None:
        self.unmatched, self.sampler = list(given), Sampler(ELEMENTS, OPERATIONS)
        self.watcher, self.undo, self._references = watcher, undo, given
        self.called: dict[str, None] = {}  # the names of those that ran
        self._open: _Use | None = None
        self._unfinished: list[_Use] = []
        undo.callback(self._give_up)

    def attach(self, module: torch.nn.Module) -> None:
        kinds = [each for each in type(module).__mro__ if each in self._references]
        if kinds:
            self.unmatched = [each for each in self.unmatched if each not in kinds]
            before = partial(self._before, self._references[kinds[0]])
            self.undo.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
            after = module.register_forward_hook(
                self._after, prepend=True, with_kwargs=True, always_call=True
            )
            self.undo.callback(after.remove)

    def _before(self, reference: Any, module: torch.nn.Module, arguments: Any, keywords: Any) -> None:
        if torch.compiler.is_compiling() or self._open or self.watcher.is_judging():
            return
        place, self.called[type(module).__name__] = self.watcher.places.here(), None
        with self.watcher.noting(place, type(module).__name__):
            self._open = _Use(self, place, module, reference, arguments, keywords)
            self.watcher.is_within_a_kernel = True

    def _after(self, module: torch.nn.Module, *given: Any) -> Any:
        use = None if torch.compiler.is_compiling() else self._open
        if use is None or use.module is not module or self.watcher.is_judging():
            return None
        self._open, self.watcher.is_within_a_kernel = None, False
        if (returned := given[-1]) is None:  # it raised
            return None
        with self.watcher.noting(use.place, use.name):
            returned = use.end_forward(returned)
        self._unfinished = [each for each in [*self._unfinished, use] if each.waiting]
        return returned

    def _give_up(self) -> None:
        """Backward may have had no need of some of the nodes, as with torch.autograd.grad."""
        for use in self._unfinished:
            use.end_backward()


class _Use:
    """One call of the module."""

    def __init__(
        self, owner: Kernels, place: Place, module: Any, reference: Any, arguments: Any, keywords: Any
    ) -> None:
        self.module, self.place, self.name, self.waiting = module, place, type(module).__name__, 0
        self._owner, self._watcher = owner, owner.watcher
        self._reference = references.Unbound(partial(reference, module))
        self._example = Example.of(self._reference.function, arguments, keywords)
        real = dict(self._example.tensors)
        self._device = next(iter(real.values())).device
        if torch.is_autocast_enabled(self._device.type):
            self._example.call["autocast"] = dtypes.name_of(torch.get_autocast_dtype(self._device.type))
        self._edges: dict[Edge, list[str]] = {}
        for name, each in real.items():
            if each.requires_grad and torch.is_grad_enabled():
                self._edges.setdefault(get_gradient_edge(each)[:2], []).append(name)
            # The kernel may overwrite an argument, but no one changes a parameter before backward.
            is_steady = isinstance(each, torch.nn.Parameter)
            self._example.tensors[name] = each.detach().to("cpu", copy=not is_steady)
        self._first_node = internals.next_node_number()
        self._upstream: dict[str, torch.Tensor] = {}
        self._parts: dict[Edge, list[torch.Tensor]] = {}
        self._case: Case | None = None

    def end_forward(self, returned: Any) -> Any:
        self._watcher.within_kernels.update(range(self._first_node, internals.next_node_number()))
        self._case = self._watcher.apart(self.place, self.name, self._made_case)
        if self._case is None or self._case.operator.call is None:
            return returned
        call = self._case.operator.call
        results = {n: torch.as_tensor(x) for n, x in flat_results(returned, call["names"]).items()}
        if list(results) != call["results"]:
            mine, theirs = ", ".join(results), ", ".join(call["results"])
            raise BadValue(f"it returns {mine}, and its reference {theirs}; make them agree")
        buffers = dict(self.module.named_buffers())
        self._judge(
            self.place, self._case, results | {n: buffers[n] for n in call["updated"] if n in buffers}
        )
        ends = {n: x for n, x in results.items() if x.requires_grad and n in call["differentiable"]}
        ends = {n: x for n, x in ends.items() if get_gradient_edge(x)[:2] not in self._edges}
        return self._followed(ends, returned) if self._edges else returned

    def _made_case(self) -> Case:
        rehearsal = Rehearsal(self._reference.function, self._example)
        operator = references.remember(binding.operator_for(self._reference, rehearsal, None))
        arrays, tensors = rehearsal.arrays, self._example.tensors
        placements = {name: Placement(tensors[name].stride()) for name in arrays}
        dtype = next(iter(arrays.values())).dtype.name
        return Case(operator, arrays, self._example.options, dtype, placements)

    def _followed(self, ends: dict[str, torch.Tensor], returned: Any) -> Any:
        """Hooks every edge by which a gradient enters the module or leaves it."""
        nodes, read = [each.grad_fn for each in ends.values()], set[Edge]()
        seen = set(nodes)
        while nodes:
            node: Any = nodes.pop()
            edges = [_behind_a_cast(each, self._edges) for each in node.next_functions]
            if leaving := {at: each for at, each in enumerate(edges) if each in self._edges}:
                self.waiting += 1
                self._owner.undo.callback(node.register_hook(partial(self._left, leaving)).remove)
            inner = {x for x in edges if x[0] is not None and x not in self._edges}
            inner = {x for x in inner if internals.number_of(x[0]) in self._watcher.within_kernels}
            read |= inner
            nodes += {each for each, _ in inner} - seen
            seen |= {each for each, _ in inner}
        for name, end in ends.items():
            # One that another result is made from also gets a gradient from within, so it needs an alias.
            alias = end.view_as(end) if get_gradient_edge(end)[:2] in read else end
            returned = mapped(lambda x, end=end, alias=alias: alias if x is end else x, returned)  # type: ignore[misc]
            self._owner.undo.callback(alias.register_hook(partial(self._entered, name)).remove)  # type: ignore[no-untyped-call]
        return returned

    def _entered(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None and self.waiting:
            with internals.without_modes():
                self._upstream[GRADIENT + name] = gradient.detach().to("cpu", copy=True)

    def _left(self, edges: Mapping[int, Edge], gradients: Any, _: Any) -> None:
        if not self.waiting:
            return
        with internals.without_modes():
            for at in [at for at in edges if gradients[at] is not None]:
                self._parts.setdefault(edges[at], []).append(gradients[at].detach().to("cpu", copy=True))
        if self.waiting == 1:
            self.end_backward()
        else:
            self.waiting -= 1

    def end_backward(self) -> None:
        case, upstream, parts, is_whole = self._case, self._upstream, self._parts, self.waiting == 1
        self.waiting, self._case, self._upstream, self._parts = 0, None, {}, {}
        if case is None or not upstream:
            return
        place = self.place._replace(direction=BACKWARD)
        with self._watcher.noting(place, self.name):
            assert case.operator.call is not None
            found = {}
            # Two arguments that are one tensor share one gradient, which cannot be taken apart.
            for edge, (name, *others) in self._edges.items():
                if not others and name in case.operator.call["gradients"] and (is_whole or edge in parts):
                    like = self._example.tensors[name]
                    own = [each.to(like.dtype) for each in parts.get(edge, [torch.zeros_like(like)])]
                    found[GRADIENT + name] = sum(own[1:], own[0])
            arrays = {name: dtypes.as_array(name, each) for name, each in upstream.items()}
            self._judge(place, replace(case, tensors=case.tensors | arrays), found)
        self._example.tensors.clear()

    def _judge(self, place: Place, case: Case, results: Mapping[str, torch.Tensor]) -> None:
        outputs = {name: as_judged(each.detach().cpu()) for name, each in results.items()}
        outcome = Outcome(outputs, device=str(self._device))
        if judgement := self._watcher.apart(place, self.name, partial(self._judged, case, outcome)):
            elements = sum(each.size for each in outputs.values())
            self._watcher.listener.checked(place, Checked(self.name, case, outcome, judgement, elements))

    def _judged(self, case: Case, outcome: Outcome) -> Judgement:
        """A sample that shows anything wrong is followed by all of it, beside the reference's own results."""
        contract, number = self._watcher.contract_on(self._device), len(self._watcher.within_kernels)
        if any(not each.max(initial=0) < float("inf") for each in case.tensors.values()):
            raise BadValue("its operands hold NaN or infinity")
        part = self._owner.sampler.part(case, outcome, contract, number, case.has_nonfinite)
        if not (judgement := judge(*part, contract, confirm=False, partial=True)).problems:
            return judgement
        return judge(case, outcome, contract, partial=True)


def _behind_a_cast(edge: Edge, inputs: Mapping[Edge, Any]) -> Edge:
    """Autocast casts a weight once for all its uses, so what reaches that cast is this use's gradient."""
    node = edge[0]
    if edge not in inputs and type(node).__name__ == "ToCopyBackward0" and torch.is_autocast_cache_enabled():
        behind: Edge = node.next_functions[0]
        return behind if behind in inputs and hasattr(behind[0], "variable") else edge
    return edge
