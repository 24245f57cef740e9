"""The boundary cases, which every run has before the drawn ones, so that finding them takes no luck.

A case costs much the same whatever its size, up to thousands of elements. So each tries several things at
once: a width, a count of rows, a different family of values in each row, and options that have not met those.
The lists begin with the most telling, since a costly run ends early.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, cycle, product, zip_longest

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import FLOAT16
from ulpcheck.props.cases.case import GRADIENT
from ulpcheck.props.cases.covering import Covering
from ulpcheck.props.cases.plan import NONFINITE, UPSTREAM, Sketch, Space, Theme, sketch
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.states import OUTPUT
from ulpcheck.props.cases.values import ASSORTED, FAMILIES, LARGE, MASKED, MODERATE, SMALL, WELL_MIXED

_ATTEMPTS = 16
_IMAGE = {"rank": 4}

# Even the largest shape gets these.
_ALWAYS = [
    Theme(5, 3, WELL_MIXED),
    Theme(33, 13, ASSORTED, unusual=True),
    Theme(64, 13, ASSORTED, others="constant"),
    Theme(12, 4, "near_overflow", 2, plants=True),
]
# A sweep over hundreds of kernels has only these more.
_BRIEF = [
    Theme(20, 8, SMALL, thin=True, prefer=_IMAGE),  # a batch of one, whose strides do not tell its format
    Theme(2, 14, LARGE),
    Theme(67, 18, MASKED),
    Theme(4, 2049, others="constant", usual=True),
    Theme(4097, 2, "needle", 48, "needle", usual=True),
]
# Equal terms, more than float16 can count.
_PAST_FLOAT16 = Theme(70_001, 1, "constant", 10, "constant", usual=True)
# Kernels choose a path by the width, so each doubling has a multiple of the blocks and a width with a tail.
# From 768 on they are the hidden sizes of models, and lie closer together.
# Each assortment comes in narrow rows and in wide ones, and the other tensors take each family in turn.
_WIDTHS = [
    Theme(130, 5, WELL_MIXED, unusual=True),
    Theme(257, 4, "needle", 120, "needle", usual=True),
    Theme(24, 16, MODERATE, prefer=_IMAGE),
    Theme(3, 16, MODERATE, others=MODERATE),
    Theme(8, 32, MASKED, others="exact"),
    Theme(32, 14, LARGE, others="wide"),
    Theme(17, 13, ASSORTED, others="ties"),
    Theme(31, 8, MODERATE, others="near_zero"),
    Theme(16, 17, MODERATE, others="large_mean"),
    Theme(96, 7, WELL_MIXED, unusual=True),
    Theme(100, 14, LARGE),
    Theme(127, 3, WELL_MIXED),
    Theme(128, 8, SMALL, others="uniform"),
    Theme(200, 13, ASSORTED, others="cancelling"),
    Theme(256, 4, WELL_MIXED),
    Theme(384, 6, MODERATE, unusual=True),
    Theme(641, 5, "masked_block", 1),
    Theme(768, 3, "exact", 8, "exact"),
    Theme(1024, 3, WELL_MIXED),
    Theme(1536, 2, "large_mean", 7),
    Theme(1153, 3, WELL_MIXED, unusual=True),
    Theme(3072, 2, "ramp", 16),
]
_EDGES = [
    Theme(12, 6, layout="broadcast", only=UPSTREAM, variant=2),  # the gradient of a sum
    Theme(1, 1),
    Theme(4, 0),
    Theme(1, 13, ASSORTED),
    # A whole tensor of zeros or of tiny numbers, which a norm or a scale of all its rows must survive.
    Theme(6, 1, "constant", 0),
    Theme(10, 4, others="constant", others_level=0),
    Theme(9, 5, others="near_zero", others_level=-20),
    Theme(0, 3),
    Theme(9, 257, MODERATE),
    Theme(5, 1025, others="needle"),
    # What overflows leaves nothing to see in a sum over the rows, so these do not share a case.
    Theme(9, 4, "near_overflow", 1),
    Theme(40, 3, "near_overflow", 4, "near_overflow"),
    Theme(7, 9, "masked", -5),
    Theme(65, 8, plants=True, others="subnormal"),
    # Elements that share memory are equal, so this layout needs values of its own.
    Theme(16, 6, layout="broadcast", only=0, variant=0),
    Theme(12, 6, layout="broadcast", only=1),
    Theme(19, 6, layout="broadcast", only=UPSTREAM, variant=3),
    Theme(8, 12, layout="broadcast", variant=1),
]
_LONG = [
    Theme(72, 300, WELL_MIXED),  # several tiles each way
    Theme(3, 8193, others="exact", usual=True),
    # A flat kernel's tail, of the sign that needles lack; and a mean, beside which padding shows.
    Theme(8193, 1, "constant", -37, "constant", unusual=True),
    Theme(2049, 2, "masked_block", 1, usual=True),
    Theme(5120, 2, "uniform", 0, "uniform", unusual=True),
    # Sums as long as those of training, with enough results for the typical-error test to pool.
    Theme(8192, 4, WELL_MIXED, usual=True),
    Theme(24, 2048, WELL_MIXED, usual=True),
    Theme(16_385, 1, "exact", 8, "exact", usual=True),
    # Past what 16 bits count, and past a grid's second axis.
    Theme(65_600, 1, WELL_MIXED, unusual=True),
    _PAST_FLOAT16,
    Theme(2, 66_001, level=2, others="exact", usual=True),
    Theme(131_073, 1, "needle", 48, "needle", usual=True),
]
# The ends of the user's ranges, which other cases may stop short of. Either side may give way.
_TOPMOST = [
    replace(theme, width=width, rows=rows, topmost=True)
    for width, rows in [(3, 2), (2, 3)]
    for theme in [Theme(1, 1, WELL_MIXED), Theme(1, 1, "needle", 48, "needle")]
]


def boundary_sketches(space: Space, is_brief: bool = False) -> Iterator[Sketch]:
    """The same for every seed. Raises ValueError if the user's settings leave no case at all."""
    covering, seen, reasons = Covering(0), set(), [""]
    rows: Counter[str] = (
        Counter()
    )  # that each assortment has filled, so that the next case goes on from there
    if example := example_sketch(space):
        yield example
    for theme in chain(
        boundary_themes(space, is_brief), () if is_brief else _rest_of_assortments(space, rows)
    ):
        if members := FAMILIES[theme.values].members:
            theme = replace(theme, level=rows[theme.values] % len(members))
        if theme.pilot and not _sketched(space, theme.pilot, covering, reasons):
            continue
        found = _sketched(space, theme, covering, reasons)
        if found and (key := repr(replace(found.recipe, seed=0))) not in seen:
            first = next(iter(found.recipe.tensors.values()))
            rows[first.family] += first.rows
            seen.add(key)
            yield found
    if not seen:
        raise BadValue(
            f"no case of {space.operator.name} fits the given shape and fixed arguments: {reasons[-1]}"
        )


def example_sketch(space: Space) -> Sketch | None:
    """The user's example with its own values, if the run has one that its keywords admit."""
    if theme := space.operator.sampling.example:
        with suppress(Unfit):
            return sketch(space, theme, Covering(0))
    return None


def essential_themes(space: Space) -> list[Theme]:
    """Those that a run has whatever they cost."""
    return [*_ALWAYS, *space.operator.sampling.essential, *_nonfinite(space)[:1]]


def boundary_themes(space: Space, is_brief: bool = False) -> list[Theme]:
    own, nonfinite = space.operator.sampling.boundary, _nonfinite(space)[1:]
    if is_brief:
        rest = [*_BRIEF, *(each for each in own if each.is_in_brief_runs), *nonfinite]
        rest += [_PAST_FLOAT16] if space.dtypes[""] == FLOAT16.name else []
    else:
        in_turn = zip_longest(chain(_BRIEF, _EDGES), _WIDTHS, own, nonfinite)
        has_range = any(each and len(each) > 1 for pin in space.pins.values() for each in pin)
        rest = [*filter(None, chain.from_iterable(in_turn)), *_LONG, *(_TOPMOST if has_range else [])]
    return [_possible(space, each) for each in [*essential_themes(space), *rest]]


def _possible(space: Space, theme: Theme) -> Theme:
    """Where the operator takes no mask, the case still tries its sizes."""
    if FAMILIES[theme.values].masks and not any(each.masks for each in space.operator.tensors.values()):
        return replace(theme, values=ASSORTED, level=None)
    return theme


def _rest_of_assortments(space: Space, rows: Counter[str]) -> Iterator[Theme]:
    """Where a case has few rows, the lists above leave out some of the families."""
    widths = cycle([7, 67, 2])
    for name, family in FAMILIES.items():
        for _ in family.members:
            if 0 < rows[name] < len(family.members):
                yield Theme(next(widths), len(family.members), name)


def _nonfinite(space: Space) -> list[Theme]:
    upstream = [GRADIENT + OUTPUT] if space.backward else []
    names = filter(space.draws_nonfinite, [*space.operator.tensors, *upstream])
    sizes = cycle([(5, 3), (67, 2), (1, 2), (1025, 2)])
    kinds = [*NONFINITE, "nan"]
    return [Theme(*next(sizes), prefer={f"nonfinite {name}": kind}) for name, kind in product(names, kinds)]


def _sketched(space: Space, theme: Theme, covering: Covering, reasons: list[str]) -> Sketch | None:
    """`reasons` gets that of each attempt that fails. The later attempts give up the theme's wishes."""
    freer = replace(theme, prefer={}, usual=False)
    for attempt in range(_ATTEMPTS):
        try:
            found = sketch(space, theme if attempt < _ATTEMPTS // 2 else freer, covering)
        except Unfit as unfit:
            reasons.append(str(unfit))
        else:
            return found if not theme.only_if or all(map(theme.only_if, found.graphs)) else None
    return None
