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
from ulpcheck.props.cases.plan import NONFINITE, UPSTREAM, Draw, Scenario, Space, new_draw
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.states import OUTPUT
from ulpcheck.props.cases.values import ASSORTED, FAMILIES, LARGE, MASKED, MODERATE, SMALL, WELL_MIXED

_ATTEMPTS = 16
_IMAGE = {"rank": 4}

# Even the largest shape gets these.
_ALWAYS = [
    Scenario(5, 3, WELL_MIXED),
    Scenario(33, 13, ASSORTED, unusual=True),
    Scenario(64, 13, ASSORTED, others="constant"),
    Scenario(12, 4, "near_overflow", 2, specials=True),
]
# A sweep over hundreds of kernels has only these more.
_BRIEF = [
    Scenario(20, 8, SMALL, thin=True, prefer=_IMAGE),  # a batch of one, whose strides do not tell its format
    Scenario(2, 14, LARGE),
    Scenario(67, 18, MASKED),
    Scenario(4, 2049, others="constant", usual=True),
    Scenario(4097, 2, "needle", 48, "needle", usual=True),
]
# Equal terms, more than float16 can count.
_PAST_FLOAT16 = Scenario(70_001, 1, "constant", 10, "constant", usual=True)
# Kernels choose a path by the width, so each doubling has a multiple of the blocks and a width with a tail.
# From 768 on they are the hidden sizes of models, and lie closer together.
# Each assortment comes in narrow rows and in wide ones, and the other tensors take each family in turn.
_WIDTHS = [
    Scenario(130, 5, WELL_MIXED, unusual=True),
    Scenario(257, 4, "needle", 120, "needle", usual=True),
    Scenario(24, 16, MODERATE, prefer=_IMAGE),
    Scenario(3, 16, MODERATE, others=MODERATE),
    Scenario(8, 32, MASKED, others="exact"),
    Scenario(32, 14, LARGE, others="wide"),
    Scenario(17, 13, ASSORTED, others="ties"),
    Scenario(31, 8, MODERATE, others="near_zero"),
    Scenario(16, 17, MODERATE, others="large_mean"),
    Scenario(96, 7, WELL_MIXED, unusual=True),
    Scenario(100, 14, LARGE),
    Scenario(127, 3, WELL_MIXED),
    Scenario(128, 8, SMALL, others="uniform"),
    Scenario(200, 13, ASSORTED, others="cancelling"),
    Scenario(256, 4, WELL_MIXED),
    Scenario(384, 6, MODERATE, unusual=True),
    Scenario(641, 5, "masked_block", 1),
    Scenario(768, 3, "exact", 8, "exact"),
    Scenario(1024, 3, WELL_MIXED),
    Scenario(1536, 2, "large_mean", 7),
    Scenario(1153, 3, WELL_MIXED, unusual=True),
    Scenario(3072, 2, "ramp", 16),
]
_EDGES = [
    Scenario(12, 6, layout="broadcast", only=UPSTREAM, variant=2),  # the gradient of a sum
    Scenario(1, 1),
    Scenario(4, 0),
    Scenario(1, 13, ASSORTED),
    # A whole tensor of zeros or of tiny numbers, which a norm or a scale of all its rows must survive.
    Scenario(6, 1, "constant", 0),
    Scenario(10, 4, others="constant", others_level=0),
    Scenario(9, 5, others="near_zero", others_level=-20),
    Scenario(0, 3),
    Scenario(9, 257, MODERATE),
    Scenario(5, 1025, others="needle"),
    # What overflows leaves nothing to see in a sum over the rows, so these do not share a case.
    Scenario(9, 4, "near_overflow", 1),
    Scenario(40, 3, "near_overflow", 4, "near_overflow"),
    Scenario(7, 9, "masked", -5),
    Scenario(65, 8, specials=True, others="subnormal"),
    # Elements that share memory are equal, so this layout needs values of its own.
    Scenario(16, 6, layout="broadcast", only=0, variant=0),
    Scenario(12, 6, layout="broadcast", only=1),
    Scenario(19, 6, layout="broadcast", only=UPSTREAM, variant=3),
    Scenario(8, 12, layout="broadcast", variant=1),
]
_LONG = [
    Scenario(72, 300, WELL_MIXED),  # several tiles each way
    Scenario(3, 8193, others="exact", usual=True),
    # A flat kernel's tail, of the sign that needles lack; and a mean, beside which padding shows.
    Scenario(8193, 1, "constant", -37, "constant", unusual=True),
    Scenario(2049, 2, "masked_block", 1, usual=True),
    Scenario(5120, 2, "uniform", 0, "uniform", unusual=True),
    # Sums as long as those of training, with enough results for the typical-error test to pool.
    Scenario(8192, 4, WELL_MIXED, usual=True),
    Scenario(24, 2048, WELL_MIXED, usual=True),
    Scenario(16_385, 1, "exact", 8, "exact", usual=True),
    # Past what 16 bits count, and past a grid's second axis.
    Scenario(65_600, 1, WELL_MIXED, unusual=True),
    _PAST_FLOAT16,
    Scenario(2, 66_001, level=2, others="exact", usual=True),
    Scenario(131_073, 1, "needle", 48, "needle", usual=True),
]
# The ends of the user's ranges, which other cases may stop short of. Either side may give way.
_TOPMOST = [
    replace(scenario, width=width, rows=rows, topmost=True)
    for width, rows in [(3, 2), (2, 3)]
    for scenario in [Scenario(1, 1, WELL_MIXED), Scenario(1, 1, "needle", 48, "needle")]
]


def boundary_draws(space: Space, is_brief: bool = False) -> Iterator[Draw]:
    """The same for every seed. Raises ValueError if the user's settings leave no case at all."""
    covering, seen, reason = Covering(0), set(), ""
    rows = Counter[str]()  # that each assortment has filled, so that the next case goes on from there
    if example := space.operator.sampling.example:
        with suppress(Unfit):  # the user's keywords may rule it out
            yield new_draw(space, example, Covering(0))
    takes_masks = any(each.masks for each in space.operator.tensors.values())
    rest = () if is_brief else _rest_of_assortments(rows)
    for scenario in chain(boundary_scenarios(space, is_brief), rest):
        if FAMILIES[scenario.values].masks and not takes_masks:  # the case still tries its sizes
            scenario = replace(scenario, values=ASSORTED)
        if members := FAMILIES[scenario.values].members:
            scenario = replace(scenario, level=rows[scenario.values] % len(members))
        try:
            found = fitting_draw(space, scenario, covering)
        except Unfit as unfit:
            reason = str(unfit)
            continue
        if found and (key := repr(replace(found.recipe, seed=0))) not in seen:
            rows[found.recipe.first.family] += found.recipe.first.rows
            seen.add(key)
            yield found
    if not seen:
        raise BadValue(f"no case of {space.operator.name} fits the given shape and fixed arguments: {reason}")


def essential_scenarios(space: Space) -> list[Scenario]:
    """Those that a run has whatever they cost."""
    return [*_ALWAYS, *space.operator.sampling.essential, *_nonfinite(space)[:1]]


def boundary_scenarios(space: Space, is_brief: bool = False) -> list[Scenario]:
    own, nonfinite = space.operator.sampling.boundary, _nonfinite(space)[1:]
    if is_brief:
        rest = [*_BRIEF, *(each for each in own if each.is_in_brief_runs), *nonfinite]
        rest += [_PAST_FLOAT16] if space.dtypes[""] == FLOAT16.name else []
    else:
        in_turn = zip_longest(chain(_BRIEF, _EDGES), _WIDTHS, own, nonfinite)
        has_range = any(each and len(each) > 1 for pin in space.pins.values() for each in pin)
        rest = [*filter(None, chain.from_iterable(in_turn)), *_LONG, *(_TOPMOST if has_range else [])]
    return [*essential_scenarios(space), *rest]


def _rest_of_assortments(rows: Counter[str]) -> Iterator[Scenario]:
    """Where a case has few rows, the lists above leave out some of the families."""
    widths = cycle([7, 67, 2])
    for name, family in FAMILIES.items():
        for _ in family.members:
            if 0 < rows[name] < len(family.members):
                yield Scenario(next(widths), len(family.members), name)


def _nonfinite(space: Space) -> list[Scenario]:
    upstream = [GRADIENT + OUTPUT] if space.backward else []
    names = filter(space.draws_nonfinite, [*space.operator.tensors, *upstream])
    sizes = cycle([(5, 3), (67, 2), (1, 2), (1025, 2)])
    wishes = [{f"nonfinite {name}": kind} for name, kind in product(names, [*NONFINITE, "nan"])]
    return [Scenario(*next(sizes), prefer=each) for each in wishes]


def fitting_draw(space: Space, scenario: Scenario, covering: Covering, attempt: int = 1) -> Draw | None:
    """None if it lacks what the scenario is for. Later attempts give up its wishes; the last raises Unfit."""
    if attempt == 1 and scenario.pilot and not fitting_draw(space, scenario.pilot, covering):
        return None
    wished = scenario if attempt <= _ATTEMPTS // 2 else replace(scenario, prefer={}, usual=False)
    try:
        found = new_draw(space, wished, covering)
    except Unfit:
        if attempt == _ATTEMPTS:
            raise
        return fitting_draw(space, scenario, covering, attempt + 1)
    return found if not scenario.only_if or all(map(scenario.only_if, found.graphs)) else None
