"""The corners that every run visits before it searches, so that finding them takes no luck."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, cycle, islice, product, zip_longest

from ulpcheck.errors import BadValue
from ulpcheck.props.cases.case import GRADIENT
from ulpcheck.props.cases.layouts import VARIANTS
from ulpcheck.props.cases.plan import NONFINITE, UPSTREAM, Sketch, Space, Theme, sketch
from ulpcheck.props.cases.sizes import LADDER, Unfit
from ulpcheck.props.cases.states import OUTPUT
from ulpcheck.props.cases.values import FAMILIES, WELL_MIXED, Family, Stream

_ATTEMPTS = 40
# Sums as long as those of training, with enough results for the typical-error test to pool.
_DEEP = [Theme(8192, 8, WELL_MIXED), Theme(64, 2048, WELL_MIXED)]
# The ends of the user's ranges, which other themes' budgets may stop short of. Either side may give way.
_TOPMOST = [
    replace(theme, width=width, rows=rows, topmost=True)
    for width, rows in [(3, 2), (2, 3)]
    for theme in [Theme(1, 1, WELL_MIXED), Theme(1, 1, "needle", 48, "needle")]
]


def boundary_sketches(space: Space) -> Iterator[Sketch]:
    """The same for every seed. Raises ValueError if the user's settings leave no case at all."""
    seen, reasons = set(), [""]
    if example := example_sketch(space):
        yield example
    for number, theme in enumerate(boundary_themes(space)):
        if theme.pilot and not _sketched(space, theme.pilot, number, reasons):
            continue
        found = _sketched(space, theme, number, reasons)
        if found and (key := repr(replace(found.recipe, seed=0))) not in seen:
            seen.add(key)
            yield found
    if not seen:
        raise BadValue(
            f"no case of {space.operator.name} fits the given shape and fixed arguments: {reasons[-1]}"
        )


def example_sketch(space: Space) -> Sketch | None:
    """The user's example with its own values, if the run has one that its keywords admit."""
    if theme := space.operator.example:
        with suppress(Unfit):
            return sketch(space, theme, Stream(0, "example").index)
    return None


def boundary_themes(space: Space) -> list[Theme]:
    essential, own = space.operator.essential, space.operator.boundary
    if space.most_cases:
        return [
            *islice(_of_a_large_shape(space), space.most_cases),
            *essential,
            *islice(_nonfinite(space), 1),
        ]
    deep = _DEEP * (not space.brief)
    has_range = any(each and len(each) > 1 for pin in space.pins.values() for each in pin)
    return [*_affordable(space), *essential, *own, *_nonfinite(space), *deep, *_TOPMOST * has_range]


def _of_a_large_shape(space: Space) -> Iterator[Theme]:
    """The most telling first."""
    plain = Theme(5, 3, level=0)
    yield replace(plain, values=WELL_MIXED)
    yield replace(plain, assorted=True, unusual=True)
    strided = [replace(plain, assorted=True, layout=each, others="constant") for each in _strided(space)]
    yield from strided[:1] or [replace(plain, assorted=True, others="constant")]
    yield replace(plain, values="near_overflow", level=2, plants=True)
    hostile = (Theme(5, 3, name, each.levels[-1]) for name, each in _families(space).items())
    yield from filter(None, chain.from_iterable(zip_longest(strided[1:], hostile)))
    rest = zip_longest(space.operator.boundary, _combinations(), _values(space), _layouts(space))
    yield from filter(None, chain.from_iterable(rest))


def _sketched(space: Space, theme: Theme, number: int, reasons: list[str]) -> Sketch | None:
    """`reasons` gets that of each attempt that fails."""
    stream, attempts = Stream(number, "boundary"), max(_ATTEMPTS // space.stride, 4)
    for attempt in range(attempts):
        try:
            found = sketch(
                space, theme if attempt < attempts // 2 else replace(theme, prefer={}), stream.index
            )
        except Unfit as unfit:
            reasons.append(str(unfit))
        else:
            return found if not theme.only_if or all(map(theme.only_if, found.graphs)) else None
    return None


def _affordable(space: Space) -> list[Theme]:
    """Thinned, they still have one of each kind for as long as those fit."""
    every, brief = list(_themes(space)), list(_brief(space))
    if space.brief or space.stride == 1:
        return brief if space.brief else every
    share = len(every) // space.stride
    if share <= len(brief):
        return brief[:: -(-len(brief) // max(share, 1))]
    return brief + every[:: -(-len(every) // (share - len(brief)))]


def _nonfinite(space: Space) -> Iterator[Theme]:
    names = filter(
        space.draws_nonfinite, [*space.operator.tensors, *([GRADIENT + OUTPUT] if space.backward else [])]
    )
    sizes = cycle([(5, 3), (67, 2), (1, 2), (1025, 2)])
    for name, kind in [*product(names, [*NONFINITE, "nan"])][:: space.stride]:
        yield Theme(*next(sizes), prefer={f"nonfinite {name}": kind})


def _themes(space: Space) -> Iterator[Theme]:
    yield from (
        Theme(width, rows) for width, rows in [(5, 3), (2, 2), (12, 4), (33, 7), (1, 1), (1, 4), (6, 1)]
    )
    yield from _values(space)
    yield from _layouts(space)
    yield from (Theme(4, 0), Theme(0, 3))
    yield from _widths()
    yield from _rows()
    yield from _combinations()


def _brief(space: Space) -> Iterator[Theme]:
    yield from (Theme(width, rows) for width, rows in [(5, 3), (2, 2), (33, 7), (1, 1), (4, 0)])
    sizes = cycle([(2, 9), (7, 6), (67, 3)])
    for name, family in _families(space).items():
        yield Theme(*next(sizes), name, family.levels[len(family.levels) // 2])
    for layout in _strided(space):
        yield Theme(12, 6, layout=layout, thin=layout == "odd_strides", prefer=_rank_for(layout))
        if layout in ("permuted", "channels_last"):
            for only in (0, UPSTREAM if space.backward else 1):
                yield Theme(20, 3, layout=layout, only=only, thin=only != 0, prefer=_rank_for(layout))
    yield from (Theme(width, 2, "needle", 48, "needle") for width in (17, 257, 4097))
    yield from (Theme(1000, 2, WELL_MIXED), Theme(4, 2049, others="constant"))


def _families(space: Space) -> dict[str, Family]:
    masks = any(tensor.masks for tensor in space.operator.tensors.values())
    return {
        name: each for name, each in FAMILIES.items() if name != "masked_rows" and (masks or not each.masks)
    }


def _strided(space: Space) -> list[str]:
    return [each for each in space.layouts if each != "contiguous"]


def _rank_for(layout: str) -> dict[str, int]:
    return {"rank": 4 if layout == "channels_last" else 2}


def _values(space: Space) -> Iterator[Theme]:
    sizes = cycle([(2, 9), (7, 16), (67, 5), (3, 40), (130, 3)])
    for name, family in _families(space).items():
        yield from (Theme(*next(sizes), name, level) for level in family.levels * 2)
        yield Theme(*next(sizes), name, others=name)
        yield Theme(*next(sizes), others=name)
    yield from (Theme(*next(sizes), plants=True) for _ in range(8))


def _layouts(space: Space) -> Iterator[Theme]:
    """Each layout on all the tensors, and on each of them alone."""
    slots = [
        *range(sum(not each.is_dense for each in space.operator.tensors.values())),
        *([UPSTREAM] if space.backward else []),
    ]
    for layout in _strided(space):
        for only in [None, *slots]:
            yield Theme(
                12, 6, layout=layout, only=only, thin=layout == "odd_strides", prefer=_rank_for(layout)
            )
            if layout in ("permuted", "channels_last") and only in (None, 0, UPSTREAM):
                yield Theme(20, 3, layout=layout, only=only, thin=True, prefer={"rank": 4})
        for variant in range(VARIANTS):
            yield Theme(8, 12, layout=layout, variant=variant, prefer={"rank": 4 if variant % 3 else 3})
        # A size that vectors divide selects the path that assumes most about memory.
        yield from (Theme(width, rows, layout=layout) for width, rows in [(67, 17), (64, 4), (1152, 2)])


def _widths() -> Iterator[Theme]:
    for width in LADDER:
        is_past_block = (width - 1).bit_count() == 1
        if 7 <= width <= 1025:
            yield Theme(width, 3, WELL_MIXED)
        if width > 8 and is_past_block:
            yield Theme(
                width, 4 if width < 10_000 else 2 if width < 100_000 else 1, "needle", 48, others="needle"
            )
    for width in (257, 4099, 33_001):
        yield from (Theme(width, 2, "exact", others="exact"), Theme(width, 2, "masked_block", 1))
    yield from (Theme(4096, 4, WELL_MIXED), Theme(32_771, 1, WELL_MIXED), Theme(3000, 2, "ramp", 16))
    yield from (Theme(1025, 3, "large_mean", 7), Theme(5000, 2, "uniform", others="uniform"))
    yield from (Theme(4099, 2, "constant", 0, "constant"), Theme(70_001, 1, "constant", 10, "constant"))


def _rows() -> Iterator[Theme]:
    yield from (Theme(9, 257), Theme(33, 130, WELL_MIXED), Theme(5, 1025, others="needle"))
    yield from (
        Theme(3, 4099, others="exact"),
        Theme(4, 8193, others="constant"),
        Theme(2, 70_001, others="exact"),
    )


def _combinations() -> Iterator[Theme]:
    """Code that only large sizes select has its own handling of each option, and its own grid of tiles."""
    for width, rows in [(24, 6), (130, 5), (1153, 3), (4224, 2), (65_600, 1), (4, 1100)]:
        yield Theme(width, rows, WELL_MIXED, unusual=True)
    yield Theme(72, 300, WELL_MIXED)
