"""How a user's reference is called. Tokens and case files hold this, as plain data."""

from dataclasses import dataclass, field
from typing import Any

Tree = list[Any]  # a kind, such as "tuple" or "given", and its content
OF_A_MODULE = "self."  # begins the name of a result that is one of its attributes


@dataclass
class CallSpec:
    """Its lists name tensors and options, as a case does."""

    positional: Tree
    named: Tree
    names: list[str] = field(default_factory=list)  # all of them, in the operator's order
    options: dict[str, Any] = field(default_factory=dict)  # with the example's values
    parameters: dict[str, list[int]] = field(default_factory=dict)  # of the module, with their shapes
    buffers: list[str] = field(default_factory=list)  # of the module, that are state
    in_closure: bool = False  # that module is one that the reference names, and not the reference itself
    discrete: dict[str, str] = field(default_factory=dict)  # integers and masks, with the case's dtypes
    integers: dict[str, str] = field(default_factory=dict)  # those that the reference takes in a narrower one
    casts: dict[str, str] = field(default_factory=dict)  # from the example's dtype to the one under test
    device: str = "cpu"  # that it is traced on
    autocast: str = ""  # the dtype, if it is called under that
    masks: list[str] = field(default_factory=list)  # may hold -inf
    gradients: list[str] = field(default_factory=list)  # the inputs that get one
    optional: list[str] = field(default_factory=list)  # those of them for which a kernel may give none
    updated: list[str] = field(default_factory=list)  # are changed in place
    overwrites: list[str] = field(default_factory=list)  # are changed in place, and get a gradient too
    results: list[str] | None = None  # once they are known
    # More results, with their dtypes: the attributes and the arguments' entries that it sets.
    assigned: dict[str, str] = field(default_factory=dict)
    differentiable: list[str] = field(default_factory=list)  # the results that carry a gradient
    scans: dict[str, int] = field(default_factory=dict)  # of a recurrence: each tensor's axis of time
    # If it calls dropout: for each call, the result of which each bit of the mask decides one part, or "".
    dropouts: list[str] | None = None
    narrowest: str = "float64"  # of the dtypes that it rounds to
    objects: int = 0  # how many of the arguments are no plain data
    fingerprint: int = 0  # of the reference's code
    aten: str = ""  # the name of the one ATen call that it is, if it is one
