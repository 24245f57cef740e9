"""Running a reference on its example, to learn what its signature cannot say."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ulpcheck.errors import MISUSE, BadValue, OutsideDomain
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.bounded import Bounded
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.oracles.formats import FLOATS, Array, Shape, narrowest
from ulpcheck.props.cases import dtypes, scanning
from ulpcheck.props.cases.call_spec import OF_A_MODULE
from ulpcheck.props.cases.case import Typed
from ulpcheck.props.cases.sizes import Pin, Unfit
from ulpcheck.props.cases.states import WORKSPACE
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.kernel.parameters import leaves_behind
from ulpcheck.props.kernel.training import training_on
from ulpcheck.props.process.internals import storage_key
from ulpcheck.props.references import values
from ulpcheck.props.references.axes import Explorer, Tie
from ulpcheck.props.references.calling import Called, entry_name
from ulpcheck.props.references.drawing import MOST_SPELT, Drawing
from ulpcheck.props.references.example import Example
from ulpcheck.props.references.masks import deciding_results
from ulpcheck.props.references.modules import attributes_of, modules_of, owner_of
from ulpcheck.props.references.observed import Observed
from ulpcheck.props.references.probing import HostFirst
from ulpcheck.props.references.recognising import Recogniser
from ulpcheck.props.references.scans import Proportions, scan_axes
from ulpcheck.props.references.structures import EVEN, Structure
from ulpcheck.props.references.traced import Traced

_STATISTICS = ("running_mean", "running_var")
_LONGEST_SPELT = 1025  # of an axis of integers that tokens spell out


@dataclass
class ExampleRun:
    """It completes the example's `call`. `casts` has the dtype of each tensor that is to have another."""

    reference: Any
    example: Example
    casts: Mapping[str, str] = field(default_factory=dict)
    wanted: Sequence[str] = ()  # buffers that the user has named
    takes_dropout: bool = False  # there is a kernel, whose masks can be found

    def __post_init__(self) -> None:
        tensors, self.call = self.example.tensors, replace(self.example.call)
        self.arrays = self._as_arrays(self.example, tensors)
        first = next(name for name, each in tensors.items() if each.is_floating_point())
        self.call.casts = {dtypes.name_of(tensors[first].dtype): self.arrays[first].dtype.name}
        self.gradientless: list[str] = []  # inputs that cannot have one
        self.held: list[torch.Tensor] = []  # leaves that need a gradient, and are no argument or parameter
        self._name_the_arguments()
        self.call.dropouts = [] if self.takes_dropout else None
        # A reference that takes a gradient itself needs those that its example has.
        needing = [name for name, each in tensors.items() if each.requires_grad]
        self.call.gradients = [name for name in needing if name not in self.call.parameters]
        try:
            self.observed, self._results = self._traced_on(self.arrays)
            self._keep_to_the_buffers_that_change()
            self._find_what_changes_and_what_has_a_gradient()
        except OutsideDomain as error:
            given = ", ".join(dict.fromkeys(each.dtype.name for each in self.arrays.values()))
            raise BadValue(
                f"on the example ({given}), {error}; pass an example that it takes"
            ) from error.__cause__
        masked = partial(Traced(self._called(), self.call).with_masks, self.arrays, self.example.options)
        self.call.dropouts = deciding_results(masked) if self.observed.has_dropout else None
        self.call.scans = scan_axes(self.arrays, [name for name, _ in self.observed.sizes], self._values)

    def _name_the_arguments(self) -> None:
        """Floating-point tensors come first, since the first one is what a case is mainly about."""
        self.arrays = dict(sorted(self.arrays.items(), key=lambda item: item[1].dtype.name not in FLOATS))
        floating = {name: each for name, each in self.arrays.items() if each.dtype.name in FLOATS}
        self.call.names = [*self.arrays, *self.example.options]
        self.call.discrete = {name: x.dtype.name for name, x in self.arrays.items() if name not in floating}
        self.call.masks = [name for name, each in floating.items() if values.is_masking(each)]

    def _keep_to_the_buffers_that_change(self) -> None:
        """The others are constants, such as a rotary embedding's frequencies."""
        drawn = [*self.observed.written, *self.wanted]
        constant = [
            each for each in self.call.buffers if each not in drawn and not each.endswith(_STATISTICS)
        ]
        self.call.buffers = [each for each in self.call.buffers if each not in constant]
        self.call.integers = {n: each for n, each in self.call.integers.items() if n not in constant}
        self.arrays = {name: each for name, each in self.arrays.items() if name not in constant}
        self._name_the_arguments()

    def _find_what_changes_and_what_has_a_gradient(self) -> None:
        call, written = self.call, self.observed.written
        floating = [name for name in self.arrays if name not in call.discrete and name not in call.buffers]
        if (first := self.natively(self.arrays, floating)) is None:  # as for a loss's class weights
            working = [name for name in floating if self.natively(self.arrays, [name]) is not None]
            needed = [name for name in floating if self.example.tensors[name].requires_grad or not working]
            self.gradientless = [name for name in needed if name not in working]
            floating, first = working, self.natively(self.arrays, working)
        call.updated = [name for name in self.arrays if name in written]
        call.overwrites = [name for name in floating if name in written]
        call.gradients = floating
        arguments = [name for name in floating if name not in call.parameters]
        # A module's parameters need gradients unasked, which says nothing of its arguments.
        stating = (
            floating if any(self.example.tensors[n].requires_grad for n in arguments) else call.parameters
        )
        call.optional = [n for n in floating if n in stating and not self.example.tensors[n].requires_grad]
        if written or self.example.call.buffers or call.assigned:  # the call has changed
            self.observed, self._results = self._traced_on(self.arrays)
        results = self._results
        if not results:
            raise BadValue("the reference returns no tensor and changes none, so there is nothing to judge")
        call.results = [name for name in results if name not in [*call.updated, *call.assigned]]
        tracked = self.natively(self.arrays, floating) or {}
        self._carrying = [name for name, each in tracked.items() if each.requires_grad]
        call.differentiable = [name for name in self._carrying if name not in call.assigned]
        if not call.differentiable:
            call.gradients, call.overwrites = [], []
        # A leaf that two calls reach is neither an argument nor made by the call.
        earlier = {id(each) for each in leaves_behind((first or {}).values())}
        self.held = [each for each in leaves_behind(tracked.values()) if id(each) in earlier]
        self.dtypes_of_results = {name: each.dtype for name, each in results.items()}
        call.narrowest = narrowest(self.observed.dtypes | {*self.dtypes_of_results.values()}).name

    def judge_what_it_sets(self, has_workspace: bool) -> None:
        """The attributes and the arguments' entries that it sets, or writes to, become results."""
        names = [x if x.startswith(OF_A_MODULE) else entry_name(x) for x in self.observed.assigned]
        if names := [*names, *([] if has_workspace else self._written_attributes())]:
            self.call.assigned = dict.fromkeys(names, "")
            self._find_what_changes_and_what_has_a_gradient()
            self.call.assigned = {name: self.dtypes_of_results[name] for name in names}

    def _written_attributes(self) -> dict[str, torch.Tensor]:
        """Each with the view of it that was written to."""
        modules = modules_of(self.reference)
        attributes = {path: x for module in modules for path, x in attributes_of(module).items()}
        written = {storage_key(each): each for each in self.observed.written_outside}
        keys = {OF_A_MODULE + path: storage_key(each) for path, each in attributes.items()}
        return {name: written[key] for name, key in keys.items() if key in written}

    def warnings(self) -> Iterator[str]:
        for name in self.gradientless:
            yield f"no gradient of {name} is judged, since the reference raises if that needs one"
        for name in self.observed.assigned:
            if not self.call.assigned:
                yield f"the reference sets {name}, which is not judged; return it, or change it in place"
        for name in self.call.assigned:
            if name in self._carrying:
                yield f"{name} is judged, but no gradient that comes through it; for that, return it"

    def doubts(self, has_workspace: bool) -> Iterator[str]:
        """Results that cannot be judged at all."""
        for name in self._opaque:
            yield f"{name} is an object whose tensors are not judged; return them in a tuple or a dict"
        judged = [x for name, x in self._written_attributes().items() if name in self.call.assigned]
        outside = [each for each in self.observed.written_outside if not any(each is x for x in judged)]
        for each in [] if has_workspace else outside:
            yield (
                f"the reference writes to a tensor of shape {tuple(each.shape)} that is no argument and no "
                f"buffer, so it is not judged; make it one, or for scratch pass mutates=[{WORKSPACE!r}]"
            )

    def _called(self) -> Called:
        owner = owner_of(self.reference, self.call.in_closure)
        return Called(self.reference, self.call, self.example.objects, owner)

    def _traced_on(
        self, arrays: Mapping[str, Array], options: Mapping[str, Any] | None = None
    ) -> tuple[Observed, dict[str, Typed]]:
        arithmetic, observed = (
            Arithmetic(STANDARD, narrowest(x.dtype.name for x in arrays.values())),
            Observed(),
        )
        stored = {name: Bounded.stored(each, arithmetic, name) for name, each in arrays.items()}
        called = self._called()
        results: Any = Traced(called, self.call, observed.watch)(
            **stored, **{**self.example.options, **(options or {})}
        )
        observed.finish(called.assigned)
        self._opaque = called.opaque
        return observed, results

    def natively(
        self, arrays: Mapping[str, Array], tracked: Sequence[str] = (), given: dict[str, Any] | None = None
    ) -> dict[str, torch.Tensor] | None:
        """Its results, or None if it raises. `given` gets the tensors that it was called with."""
        given = {} if given is None else given
        device = torch.device(self.call.device)
        is_risky = device.type != "cpu" and arrays is not self.arrays
        with suppress(Exception), training_on(device), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name, array in arrays.items():
                tensor = (
                    dtypes.to_torch(np.array(array, order="C")).to(device).requires_grad_(name in tracked)
                )
                given[name] = tensor.clone() if name in self.observed.written else tensor
            with HostFirst() if is_risky else nullcontext():  # type: ignore[no-untyped-call]
                return self._called().results(given | self.example.options, {})
        return None

    def drawing(
        self,
        asked: Sequence[str],
        ranged: Sequence[str],
        pins: Mapping[str, Pin],
        examples: Sequence[Example] = (),
    ) -> Drawing:
        """`asked` tensors keep their values, and `ranged` ones are drawn whatever they are."""
        arrays, call, uses = self.arrays, self.call, self.observed.uses
        unknown = [name for name in uses if not values.can_be_drawn(arrays[name], uses[name])]
        structures = [] if examples else self._structures(unknown, asked)
        decided = [name for each in structures for name in each.kinds]
        uses |= {name: [None] for name in decided if name in uses}
        decided += [name for name in [*uses, *call.options] if examples and name not in call.buffers]
        undrawn = [name for name in unknown if name not in [*ranged, *decided]]
        kept = [name for name in arrays if name in asked or name in undrawn]
        scales = {
            name: values.scale_of(x) for name, x in arrays.items() if name not in kept and name not in uses
        }
        free = {name: each for name, each in scales.items() if name not in ranged}
        proportions = self._proportions()
        gates = values.gates(arrays, free, partial(self._explodes, proportions)) if proportions else {}
        domains = values.domains(arrays, {n: x for n, x in free.items() if n not in gates}, self._failures)
        ties = [] if examples else self._ties(kept, pins, structures)
        drawn = [
            name for name in uses if name not in [*kept, *ranged, *decided] and arrays[name].dtype != bool
        ]
        forms = {name: values.distinctness(arrays[name], uses[name]) for name in drawn}
        unasked = [name for name in undrawn if name not in asked and name not in call.buffers]
        # State that starts at zero would hide a kernel that overwrites what it should add to.
        state = [n for n in call.updated if n in undrawn and n not in asked and arrays[n].size <= MOST_SPELT]
        after: dict[str, Any] = {}
        is_known = bool(state) and self.natively(arrays, given=after) is not None
        later = {name: dtypes.as_array(name, after[name]) for name in state if is_known}
        options = [name for name in self.example.options if name not in [*asked, *decided]]
        numbers = {name: others for name in options if (others := self._others(name))}
        found = ties, scales, kept, domains, forms, unasked, numbers, later, gates, proportions
        given = [self._as_arrays(each, arrays) | each.options for each in examples]
        return Drawing(arrays, self.observed, *found, structures, given)

    def alone(self) -> Drawing:
        """One that gives the example and nothing else."""
        shapes = {name: each.shape for name, each in self.arrays.items()}
        ties = [Tie(((n, at),), size, "alone") for n, x in shapes.items() for at, size in enumerate(x)]
        scales = {name: 0 for name in self.arrays if name not in self.call.discrete}
        return Drawing(self.arrays, self.observed, ties, scales=scales, is_alone=True)

    def _as_arrays(self, example: Example, names: Iterable[str]) -> dict[str, Array]:
        tensors = {name: example.tensors[name] for name in names}
        cast = {n: x.to(getattr(torch, self.casts[n])) if n in self.casts else x for n, x in tensors.items()}
        return {name: dtypes.as_array(name, each) for name, each in cast.items()}

    def _structures(self, unknown: Sequence[str], asked: Sequence[str]) -> list[Structure]:
        """Integers that the reference changes are state, and those of a module its own."""
        arrays, call = self.arrays, self.call
        integers = [
            n for n in call.discrete if arrays[n].dtype != bool and n not in [*call.buffers, *call.updated]
        ]
        numbers = {name: each for name, each in self.example.options.items() if type(each) is int}
        recogniser = Recogniser(arrays, numbers, self._returned, self._stays_finite, call.updated)
        free = [name for name in integers if name not in unknown]
        found = recogniser.structures(
            [name for name in integers if name in unknown and name not in asked], free
        )
        return [each for each in found if not any(name in asked for name in each.kinds)]

    def _returned(self, changes: Mapping[str, Any]) -> dict[str, Array] | None:
        """Traced, since an index that is out of range would end a GPU's context."""
        with suppress(*MISUSE):
            traced = Traced(self._called(), self.call)
            results, _ = traced.with_masks(self.arrays | dict(changes), self.example.options, None)
            return {name: each for name, each in results.items() if name not in self.call.updated}
        return None

    def _stays_finite(self, changes: Mapping[str, Any]) -> bool:
        given: dict[str, Any] = {}
        if self._returned(changes) is None:
            return False
        results = [*(self.natively(self.arrays | dict(changes), self.call.gradients, given) or {}).values()]
        tracked = [each for each in results if each.requires_grad]
        with training_on(torch.device(self.call.device)):
            leaves, ones = [given[name] for name in self.call.gradients], list(map(torch.ones_like, tracked))
            gradients = torch.autograd.grad(tracked, leaves, ones, allow_unused=True) if tracked else ()
        return bool(results) and all(x.isfinite().all() for x in [*results, *gradients] if x is not None)

    def _ties(
        self, kept: Sequence[str], pins: Mapping[str, Pin], structures: Sequence[Structure]
    ) -> list[Tie]:
        arrays, call = self.arrays, self.call
        fixed = dict.fromkeys(kept, "a kept tensor's") | dict.fromkeys(
            [*call.parameters, *call.buffers], "the module's"
        )
        largest = [int(arrays[name].max(initial=0)) for name in kept if call.discrete.get(name) == "int64"]
        shapes = {name: each.shape for name, each in arrays.items()}
        held = {place: why for each in structures for place, why in each.pinned.items()}
        alone = [place for each in structures for place in each.alone]
        probe = partial(self._probe, structures)
        ties = Explorer(shapes, self.observed, probe, fixed, largest, pins, held, alone).ties()
        spelt = {name for each in structures for name in each.kinds}
        return [
            replace(tie, most=min(tie.most, _LONGEST_SPELT)) if spelt & {*dict(tie.places)} else tie
            for tie in ties
        ]

    def _proportions(self) -> Proportions | None:
        """Of a recurrence, unless its example has results that are not finite."""
        results = self._values(self.arrays) if self.call.scans else None
        if not results or not all(map(scanning.is_finite, results.values())):
            return None
        return Proportions(self.arrays, max(map(scanning.largest, results.values())))

    def _explodes(self, proportions: Proportions, arrays: Mapping[str, Array]) -> bool:
        return (results := self._values(arrays)) is None or proportions.are_exceeded(arrays, results)

    def _others(self, option: str) -> list[float]:
        """Values of a number with which the reference makes the same calls, on other numbers alone."""
        value = self.example.options[option]
        numbers = [
            x for name, x in self.example.options.items() if name != option and type(x) in (int, float)
        ]
        sizes = {size for each in self.arrays.values() for size in (*each.shape, each.size)}
        # Zero often turns a feature off, and a kernel may read a size from its tensors.
        if type(value) not in (int, float) or not value > 0 or (value > 1 and value in sizes):
            return []
        found = []
        for other in [value + 1, value + 9] if type(value) is int else [value / 2]:
            if type(value) is float and any(other <= each < value for each in numbers):  # as of two limits
                continue
            with suppress(*MISUSE):
                observed, _ = self._traced_on(self.arrays, {option: other})
                is_same = (observed.settings, observed.sizes) == (self.observed.settings, self.observed.sizes)
                if is_same and observed.numbers != self.observed.numbers:
                    found.append(other)
        return found

    def _values(self, arrays: Mapping[str, Array]) -> dict[str, Array] | None:
        """What it returns and what it changes, in float64."""
        given: dict[str, Any] = {}
        if (results := self.natively(arrays, given=given)) is None:
            return None
        results |= {name: given[name] for name in self.call.updated}
        return {name: dtypes.to_numpy(each.double()) for name, each in results.items()}

    def _failures(self, arrays: Mapping[str, Array]) -> float:
        if (results := self._values(arrays)) is None:
            return np.inf
        return sum(int((~np.isfinite(each)).sum()) for each in results.values())

    def _probe(self, structures: Sequence[Structure], shapes: Mapping[str, Shape]) -> Observed | None:
        arrays = {
            name: _resized(each, shapes[name], self.observed.uses.get(name))
            for name, each in self.arrays.items()
        }
        try:
            given = {n: x for each in structures for n, x in each.drawn(shapes, EVEN, Stream(0)).items()}
            options = {name: given.pop(name).item() for name in self.example.options if name in given}
            observed, _ = self._traced_on(arrays | given, options)
        except (BadValue, TypeError, Unfit):
            return None
        usual = self.observed.pattern
        return (
            observed
            if all(each <= usual.get(site, each) for site, each in observed.pattern.items())
            else None
        )


def _resized(array: Array, shape: Shape, uses: Any) -> Array:
    """The example's values, repeated; but for indices, which may not fit the new sizes, zeros."""
    if array.dtype == np.int64 and values.can_be_drawn(array, uses):
        return np.zeros(shape, np.int64)
    return array if shape == array.shape else np.resize(array, shape)
