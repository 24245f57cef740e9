"""An operator from a user's reference and how it is called."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ulpcheck.errors import BadValue, Untraceable
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases.call_spec import CallSpec
from ulpcheck.props.cases.case import RawTensor
from ulpcheck.props.cases.description import unmasked
from ulpcheck.props.cases.operator import Accepts, Judging, Operator, Option, Reference, Sampling, Tensor
from ulpcheck.props.kernel.modules import owner_of
from ulpcheck.props.references.admissible import variants, within_the_domain
from ulpcheck.props.references.calling import Called
from ulpcheck.props.references.drawing import AS_IN_THE_EXAMPLE, MASK, Drawing, digest, strides_of
from ulpcheck.props.references.masks import find_masks, tested
from ulpcheck.props.references.observed import holding_to
from ulpcheck.props.references.traced import Traced, answered
from ulpcheck.props.references.values import ALL_DISTINCT, DISTINCT_IN_A_ROW, distinct
from ulpcheck.props.verdicts.invariants import conserved

OWN_KERNEL = "reference"
_PLAIN = Accepts(
    "a finite number, a string, True or False",
    lambda value: isinstance(value, str) or (isinstance(value, int | float) and math.isfinite(value)),
)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class OfReference(Operator):
    reference_function: Any
    objects: Sequence[Any]
    import_name: str | None = None  # by which the command line was given it
    notes: Sequence[str] = ()
    doubts: Sequence[str] = ()  # of its results that cannot be judged at all
    dtypes_of_results: Mapping[str, str] = field(default_factory=dict)  # on the example; integers' is float64
    strides: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of the example's tensors
    kept: Sequence[str] = ()  # the arguments that keep the example's values

    @property
    def doubt(self) -> str | None:
        """Why no run of it can be a pass."""
        failed = "ulpcheck failed on a case that the reference takes, so please report this: "
        return next(iter([*self.doubts, *(failed + each for each in self.dropped(Untraceable))]), None)

    def dropped(self, error: type) -> list[str]:
        assert isinstance(self.formula, Traced)
        return [reason for kind, reason in self.formula.dropped if kind is error]


def operator_of(
    name: str, reference: Any, call: CallSpec, objects: Sequence[Any], drawing: Drawing | None = None
) -> OfReference:
    """Without a `drawing` it judges and replays cases, and draws none."""
    adapt = partial(Called, call=call, objects=objects, owner=owner_of(reference, call.in_closure))
    formula = Traced(called := adapt(reference), call, proportions=drawing.proportions if drawing else None)
    if drawing and not drawing.examples:  # whose sizes are all meant
        formula.watch = partial(holding_to, drawing.observed.pattern)
    judging = Judging(conserved, narrowest=call.narrowest, finish=within_the_domain, variants=variants)
    if call.dropouts:
        masks: Any = drawing and drawing.masks
        of_arguments = replace(call, results=None, parameters={}, buffers=[])
        finder = partial(find_masks, masks and Called(masks, of_arguments, objects))
        judging = replace(judging, find_masks=finder, with_masks=answered, mask_problems=tested)
    arrays = drawing.arrays if drawing else {}
    return OfReference(
        name,
        formula,
        tuple(_argument(each, call, arrays.get(each)) for each in call.names),
        drawing.sampling() if drawing else Sampling(lambda plan: plan.require(False, "it has no example")),
        references=(Reference(called, OWN_KERNEL),),
        judging=judging,
        adapt=adapt,
        call=call,
        reference_function=reference,
        objects=objects,
        notes=tuple(drawing.notes()) if drawing and not drawing.is_alone else (),
        strides={name: strides_of(each) for name, each in arrays.items()},
        kept=drawing.unvaried if drawing else (),
    )


def _argument(name: str, call: CallSpec, example: Array | None) -> Tensor | Option:
    if name in call.options:
        return Option(name, _PLAIN, call.options[name], required=True)
    return Tensor(
        name,
        differentiable=name in call.gradients,
        dtypes=(call.discrete[name],) if name in call.discrete else tuple(FLOATS),
        updated=name in call.updated,
        masks=name in call.masks,
        is_dense=name in call.parameters or name in call.buffers,
        forms={
            MASK: unmasked,
            AS_IN_THE_EXAMPLE: partial(_as_given, name, example),
            ALL_DISTINCT: distinct,
            DISTINCT_IN_A_ROW: distinct,
        },
    )


def _as_given(name: str, array: Array | None, raw: RawTensor) -> Array:
    if array is None or array.shape != raw.tensor.shape or raw.tensor.level not in (0, digest(array)):
        raise BadValue(f"it lacks the example's {name}, which is too large for a token; replay the case file")
    return np.asarray(array, np.float64).reshape(raw.values.shape)
