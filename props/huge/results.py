"""What came of one direction of one huge case."""

import math
from dataclasses import dataclass

from ulpcheck.props.cases import dtypes
from ulpcheck.props.huge.families import Recipe


@dataclass
class Result:
    """`verdict` is "pass", "known", "fail" or "inconclusive"; or, unjudged, "refused" or "skipped".

    `kind` says what went wrong: "indexing", from `offset` in the first tensor; "accuracy", lost in a long
    sum; "any size", if a small tensor fails too; "size", if that is all that is known; or another cause,
    such as "crash". Times are in seconds: CPU time, or the clock's for another device.
    """

    recipe: Recipe
    direction: str
    verdict: str
    message: str = ""
    kind: str = ""
    offset: int | None = None
    elements: int = 0  # how many were judged
    ratio: float = math.nan
    resolution: float = math.nan
    is_tightened: bool = False  # `ratio` and `resolution` are by a bound for sums of limited depth
    kernel_time: float = math.nan
    check_time: float = math.nan
    token: str = ""
    path: str | None = None

    @property
    def dtype(self) -> str:
        return dtypes.label(self.recipe.dtypes)

    @property
    def settings(self) -> str:
        """What tells this case from the others of its shape."""
        recipe = self.recipe
        shown = [
            value if isinstance(value, str) else f"{name}={value}"
            for name, value in recipe.options.items()
            if isinstance(value, str | bool)
        ]
        return ", ".join([recipe.layout] * (recipe.layout != "contiguous") + shown)

    @property
    def label(self) -> str:
        parts = [f"{self.recipe.operator} {self.recipe.shape}", self.dtype, self.settings, self.direction]
        return ", ".join(filter(None, parts))
