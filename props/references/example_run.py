"""Running a reference on its example, to learn what its signature cannot say."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ulpcheck.errors import BadValue, OutsideDomain
from ulpcheck.oracles.arithmetic import Arithmetic
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.oracles.formats import FLOATS, Array, narrowest
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.operator import plain
from ulpcheck.props.cases.request import Request
from ulpcheck.props.cases.states import WORKSPACE
from ulpcheck.props.kernel.introspection import leaves_behind
from ulpcheck.props.kernel.modules import attributes_of, modules_of, owner_of
from ulpcheck.props.kernel.training import training_on
from ulpcheck.props.process.internals import DispatchMode, storage_key
from ulpcheck.props.references.calling import Called
from ulpcheck.props.references.example import Example
from ulpcheck.props.references.masks import deciding_results
from ulpcheck.props.references.observed import Observed
from ulpcheck.props.references.scans import scan_axes
from ulpcheck.props.references.traced import Traced, stored_in
from ulpcheck.props.tracing.overloads import described, mapped, tensors_in

_CHECKING_VALUES = ("binary_cross_entropy", "multinomial", "_assert_async")
_STATISTICS = ("running_mean", "running_var")
MASKING = -(2.0**13)  # beyond this a negative number is a mask, and says nothing of the others' size


class ExampleRun:
    """It completes the example's `call`. `wanted` are the buffers that the user has named.

    With a request there is a kernel, whose masks can be found and whose attributes can be judged.
    """

    def __init__(
        self, reference: Any, example: Example, wanted: Sequence[str] = (), asked: Request | None = None
    ) -> None:
        self.reference, self.example, self.call = reference, example, replace(example.call)
        self.arrays = example.arrays(asked.dtype if asked else None)
        self._has_workspace = asked is not None and WORKSPACE in asked.mutates
        self._needing = [name for name, each in example.tensors.items() if each.requires_grad]
        call, first = self.call, next(iter(self.arrays))
        call.casts = {dtypes.name_of(example.tensors[first].dtype): self.arrays[first].dtype.name}
        call.dropouts = [] if asked else None
        # A reference that takes a gradient itself needs those that its example has.
        call.gradients = [name for name in self._needing if name not in call.parameters]
        self._observe()
        self._find_the_arguments(wanted)
        masked = partial(self.formula().with_masks, self.arrays, call.options)
        call.dropouts = deciding_results(masked) if self.observed.has_dropout else None
        call.scans = scan_axes(self.arrays, [name for name, _ in self.observed.sizes], self.values)
        if asked:
            self._judge_what_it_sets()
        call.narrowest = narrowest(self.observed.dtypes | {*self.dtypes_of_results.values()}).name
        self._find_the_gradients(asked.kept if asked else ())

    def formula(self) -> Traced:
        owner = owner_of(self.reference, self.call.in_closure)
        return Traced(Called(self.reference, self.call, self.example.objects, owner), self.call)

    def traced(self, changes: Mapping[str, Any]) -> tuple[Observed, dict[str, Any], list[str]]:
        """With some arguments in the place of the example's. Also its results, and the opaque ones."""
        given, observed = self.arrays | self.call.options | dict(changes), Observed()
        arithmetic = Arithmetic(STANDARD, narrowest(each.dtype.name for each in self.arrays.values()))
        stored = stored_in(arithmetic, {name: given[name] for name in self.arrays})
        formula = replace(self.formula(), watch=observed.watch)
        results = formula(**stored, **{name: plain(given[name]) for name in self.call.options})
        observed.finish(formula.called.assigned)
        return observed, results, formula.called.opaque

    def natively(self, changes: Mapping[str, Array], tracked: Sequence[str] = ()) -> dict[str, Any] | None:
        """Likewise, its tensors as it leaves them and its results; or None if it raises."""
        device, given = torch.device(self.call.device), {}
        is_risky = bool(changes) and device.type != "cpu"
        with suppress(Exception), training_on(device), warnings.catch_warnings(action="ignore"):
            for name, array in (self.arrays | dict(changes)).items():
                leaf = dtypes.to_torch(np.array(array, order="C")).to(device).requires_grad_(name in tracked)
                given[name] = leaf.clone() if name in self.observed.written else leaf
            with _HostFirst() if is_risky else nullcontext():  # type: ignore[no-untyped-call]
                return given | self.formula().called.results(given | self.call.options, {})
        return None

    def values(self, changes: Mapping[str, Array]) -> dict[str, Array] | None:
        """Likewise, what it returns and what it changes, in float64."""
        found, judged = self.natively(changes), self.dtypes_of_results
        return found and {name: dtypes.to_numpy(x.double()) for name, x in found.items() if name in judged}

    def _observe(self) -> None:
        self.call.names = [*self.arrays, *self.call.options]
        try:
            self.observed, results, self._opaque = self.traced({})
        except OutsideDomain as error:
            given = ", ".join(dict.fromkeys(each.dtype.name for each in self.arrays.values()))
            message = f"on the example ({given}), {error}; pass an example that it takes"
            raise BadValue(message) from error.__cause__
        self.dtypes_of_results = {name: each.dtype for name, each in results.items()}

    def _find_the_arguments(self, wanted: Sequence[str]) -> None:
        """A buffer that does not change is a constant, such as a rotary embedding's frequencies."""
        call, written = self.call, self.observed.written
        constant = [x for x in call.buffers if x not in [*written, *wanted] and not x.endswith(_STATISTICS)]
        self.arrays = {name: each for name, each in self.arrays.items() if name not in constant}
        call.buffers = [name for name in call.buffers if name not in constant]
        call.integers = {name: each for name, each in call.integers.items() if name not in constant}
        call.discrete = {n: x.dtype.name for n, x in self.arrays.items() if x.dtype.name not in FLOATS}
        call.masks = [n for n, x in self.arrays.items() if n not in call.discrete and is_masking(x)]
        call.updated = [name for name in self.arrays if name in written]
        if constant or written:
            self._observe()
        if not self.dtypes_of_results:
            raise BadValue("the reference returns no tensor and changes none, so there is nothing to judge")
        call.results = [name for name in self.dtypes_of_results if name not in written]

    def _judge_what_it_sets(self) -> None:
        """The attributes and the arguments' entries that it sets, or writes to, become results."""
        if names := [*self.observed.assigned, *([] if self._has_workspace else self._written_attributes())]:
            self.call.assigned = dict.fromkeys(names, "")
            self._observe()
            self.call.assigned = {name: self.dtypes_of_results[name] for name in names}

    def _find_the_gradients(self, kept: Sequence[str]) -> None:
        call, needing = self.call, self._needing
        floating = working = [x for x in self.arrays if x not in call.discrete and x not in call.buffers]
        if (first := self.natively({}, floating)) is None:  # as for a loss's class weights
            working = [name for name in floating if self.natively({}, [name]) is not None]
            first = self.natively({}, working)
        self._gradientless = [x for x in floating if x not in working and (x in needing or not working)]
        second = {n: x for n, x in (self.natively({}, working) or {}).items() if n not in self.arrays}
        # A leaf that two calls reach is neither an argument nor made by the call.
        earlier = {id(each) for each in leaves_behind((first or {}).values())}
        self.held = [each for each in leaves_behind(second.values()) if id(each) in earlier]
        self._carrying = [name for name, each in second.items() if each.requires_grad]
        call.differentiable = [name for name in self._carrying if name not in call.assigned]
        call.gradients = working if call.differentiable else []
        call.overwrites = [name for name in call.gradients if name in call.updated]
        # A module's parameters need gradients unasked, which says nothing of its arguments.
        is_stated = any(name in needing and name not in call.parameters for name in working)
        stated = working if is_stated else [*call.parameters, *kept]
        call.optional = [name for name in call.gradients if name in stated and name not in needing]

    def _written_attributes(self) -> dict[str, int]:
        """The plain ones that it writes to, each with its storage."""
        written = set(map(storage_key, self.observed.written_outside))
        keys = {name: storage_key(each) for name, each in attributes_of(modules_of(self.reference))}
        return {name: key for name, key in keys.items() if key in written}

    def warnings(self) -> Iterator[str]:
        for name in self._gradientless:
            yield f"no gradient of {name} is judged, since the reference raises if that needs one"
        for name in [] if self.call.assigned else [x.removeprefix("new.") for x in self.observed.assigned]:
            yield f"the reference sets {name}, which is not judged; return it, or change it in place"
        for name in [name for name in self.call.assigned if name in self._carrying]:
            yield f"{name} is judged, but no gradient that comes through it; for that, return it"

    def doubts(self) -> Iterator[str]:
        """Results that cannot be judged at all."""
        for name in self._opaque:
            yield f"{name} is an object whose tensors are not judged; return them in a tuple or a dict"
        judged = [key for name, key in self._written_attributes().items() if name in self.call.assigned]
        for each in self.observed.written_outside:
            if not self._has_workspace and storage_key(each) not in judged:
                yield (
                    f"the reference writes to a tensor of shape {tuple(each.shape)} that is no argument "
                    f"or buffer, so is not judged; make it one, or for scratch pass mutates=[{WORKSPACE!r}]"
                )


class _HostFirst(DispatchMode):  # type: ignore[no-untyped-call]
    """A call that checks its indices or values is first made on the CPU.

    There a bad one raises. On CUDA it fails an assertion, after which the process cannot use the device.
    """

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = described(function), kwargs or {}
        has_indices = any(each.dtype in (torch.int32, torch.int64) for each in tensors_in([args, kwargs]))
        if op.name in _CHECKING_VALUES or (has_indices and not op.is_view and "device" not in kwargs):
            arguments, keywords = mapped(lambda each: each.detach().to("cpu", copy=True), (args, kwargs))
            with suppress(NotImplementedError):
                function(*arguments, **keywords)
        return function(*args, **kwargs)


def is_masking(array: Array) -> bool:
    return bool((array < MASKING).any() and (array.astype(np.float64) > MASKING).any())
