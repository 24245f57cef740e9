"""The states of training: what goes on around a call, beside its arguments. Stored tokens hold these."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated

from ulpcheck.errors import listed
from ulpcheck.props.cases.layouts import LAYOUTS
from ulpcheck.props.cases.operator import base_name

if TYPE_CHECKING:
    from ulpcheck.props.cases.case import Case, Recipe

OUT = "out"  # in `vary`: the buffer that a kernel may be given for its output
# In `mutates`: every output, and whatever a kernel keeps for itself from one pass to the next.
OUTPUT, WORKSPACE = "output", "workspace"

IN_A_ROW = "in a row"  # the one order in which a module keeps its state from call to call
EARLIER = "earlier calls"  # the keyword by which a reference's formula is then given the case

MODES = ("", "no_grad", "inference_mode")
# Where the case's own two passes come among others, whose results are not judged.
ORDERS = {
    "": "",
    "nested": "with two calls alive at once (another call runs between this one's forward and backward)",
    "staggered": "with two calls alive at once (an earlier call's backward runs between this one's passes)",
    "changed": "after {differing} changed in place since an earlier call",
    "again": "in a second backward, after retain_graph=True",
    IN_A_ROW: "after {earlier} earlier call(s) of the same module, on other values",
}
OVERLAPPING = ("nested", "staggered")


@dataclass(frozen=True)
class State:
    """By default one call alone, in which every input that can have a gradient needs one."""

    mode: Annotated[str, MODES] = ""
    frozen: tuple[str, ...] = ()  # inputs that need no gradient
    order: Annotated[str, ORDERS] = ""
    # The other call is of this recipe, or else of the case's own with other numbers in these arguments.
    other: Recipe | None = field(default=None, hash=False)
    differing: tuple[str, ...] = ()
    earlier: Annotated[int, range(65)] = 0  # calls in a row before it, between which `differing` change
    out: Annotated[str, ("", *LAYOUTS)] = ""  # the layout of a buffer for the output
    variant: int = 0  # of that layout
    alias: str = ""  # or the input that is that buffer
    own_state: str = ""  # one of the operator's own
    tuning: bool = False  # Triton's autotuner first tries its other configs, on the same tensors

    @property
    def has_out(self) -> bool:
        return bool(self.out or self.alias)

    def simpler(self) -> Iterator[State]:
        """With one part left out, the largest part first."""
        candidates = [
            replace(self, tuning=False),
            replace(self, mode=""),
            replace(self, frozen=()),
            replace(self, order="", other=None, differing=(), earlier=0),
            replace(self, other=None, differing=()) if self.earlier else self,
            *(replace(self, earlier=count) for count in range(1, self.earlier)),
            replace(self, out="", variant=0, alias=""),
            replace(self, mode="no_grad") if self.mode else self,
            replace(self, out="contiguous", variant=0, alias="") if self.has_out else self,
            *(replace(self, frozen=tuple(x for x in self.frozen if x != name)) for name in self.frozen),
            *(replace(self, differing=(name,)) for name in self.differing),
        ]
        return (each for each in candidates if each != self)


USUAL = State()


def fits(case: Case) -> bool:
    """Whether a call of the case can be made in its state."""
    state = case.state
    if state.has_out and (list(case.output_shapes) != ["output"] or case.tracked or state.out == "broadcast"):
        return False
    if state.alias:
        array, output = case.inputs.get(state.alias), (case.output_shapes["output"], case.output_dtype)
        is_alike = array is not None and (array.shape, array.dtype.name) == output
        if not is_alike or 0 in case.placement(state.alias).strides:
            return False
    call = case.operator.call
    if state.earlier and not (call and set(state.differing) <= call.parameters.keys()):
        return False
    if state.order and case.recipe:
        shapes = {name: each.shape for name, each in case.recipe.tensors.items()}
        if shapes != {name: each.shape for name, each in case.tensors.items()}:
            return False
    return not state.own_state or case.operator.sampling.own_states[state.own_state].suits(case)


def in_words(case: Case) -> str:
    """Such as "under torch.no_grad()". Nothing for the usual state."""
    state = case.state
    differing = listed([name for name in state.differing if name in map(base_name, case.inputs)])
    needy = f"only {listed(case.tracked)}" if case.tracked else "no input"
    parts: list[object] = [
        state.mode and f"under torch.{state.mode}()",
        case.tracked != case.differentiable and not state.has_out and f"with {needy} needing a gradient",
        ORDERS[state.order].format(differing=differing, earlier=state.earlier),
        state.earlier and differing and f"with {differing} changed in place between the calls",
        state.earlier and state.other and "and at other sizes",
        state.out and f"with out= a buffer in the {state.out} layout",
        state.alias and f"with out= the same tensor as {state.alias}",
        state.own_state and case.operator.sampling.own_states[state.own_state].words,
        state.tuning and "as the autotuner tries all its configs, which it does for each new key",
    ]
    return ", ".join(str(each) for each in parts if each)
