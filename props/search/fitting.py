"""Fitting each draw to what the kernel can take, as its earlier calls show that.

It may refuse sizes or layouts: the search then learns its rules, and stays inside them. And it may hold what
its reference does not, such as a state of the head size squared. So a case runs only if an earlier one shows
that it will fit, even should the kernel's tensors grow as the square of one axis.
"""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ulpcheck.props.cases.plan import Draw, Space, redraw
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.search.examiner import Examiner

Sizes = dict[str, int]

_PROBES = (1, 2, 3, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)
# Of one call: the elements of all the tensors that it makes, and its time beyond that of a small case.
_MOST_ELEMENTS, _MOST_SECONDS = 2**27, 20
_SMALL = 256  # an axis may be so long whatever the kernel took


class _Measured(NamedTuple):
    sizes: Sizes
    elements: float
    seconds: float


@dataclass
class Rule:
    """Of one axis, from the sizes that were tried. All are in the units of its choice."""

    times: int  # elements to a unit
    taken: set[int]
    refused: set[int] = field(default_factory=set)

    @property
    def _step(self) -> int:
        return math.gcd(*self.taken)

    @property
    def _doubles(self) -> bool:
        return len(self.taken) > 2 and all(each.bit_count() == 1 for each in self.taken)

    @property
    def _unexplained(self) -> list[int]:
        """The refused sizes that have the form of those it took."""
        return [x for x in self.refused if not x % self._step and (x.bit_count() == 1 or not self._doubles)]

    @property
    def _is_a_list(self) -> bool:
        return any(min(self.taken) < each < max(self.taken) for each in self._unexplained)

    @property
    def _most(self) -> float:
        return max(self.taken) if any(each > max(self.taken) for each in self._unexplained) else math.inf

    def nearest(self, size: int) -> int:
        """That the kernel should take."""
        if self._is_a_list:
            return min(self.taken, key=lambda each: abs(each - size))
        fitted = 1 << (size - 1).bit_length() if self._doubles else -(-size // self._step) * self._step
        return int(min(max(fitted, min(self.taken)), self._most))

    def __str__(self) -> str:
        if self._is_a_list or self._most == min(self.taken):
            return " or ".join(str(each * self.times) for each in sorted(self.taken))
        step, least = self._step * self.times, min(self.taken) * self.times
        form = "a power of two" if self._doubles else f"a multiple of {step}" if step > 1 else "any size"
        form += f" times {self.times}" if self._doubles and self.times.bit_count() > 1 else ""
        form += f" from {least}" if least > (1 if self._doubles else step) else ""
        return form + (f" up to {int(self._most) * self.times}" if self._most < math.inf else "")


class Fitting:
    def __init__(self, space: Space, examiner: Examiner) -> None:
        self._space, self._examiner, self._notes = space, examiner, examiner.notes
        self._usual: Sizes = {}  # of the first case that the kernel took
        self._rules: dict[str, Rule] = {}
        self._measured: dict[object, _Measured] = {}  # the latest of each order of sizes

    def fitted(self, draws: Iterable[Draw]) -> Iterator[Draw]:
        """Each as near as it fits, after any smaller ones that it takes to show that. Enter each in turn."""
        for draw in filter(None, map(self._by_the_rules, draws)):
            yield from filter(None, map(self._by_the_rules, self._growing_to(draw)))

    def enter(self, draw: Draw, outcome: Outcome) -> None:
        """One that the kernel ran. If its tensors were not counted, they are in proportion to the nearest."""
        sizes, self._usual = draw.sizes, self._usual or draw.sizes
        scaled = (each.elements * math.prod(_ratios(sizes, each.sizes)) for each in self._measured.values())
        key = tuple((name, size.bit_length()) for name, size in sizes.items())
        elements = outcome.elements_made or min(scaled, default=0)
        has_compiled = outcome.compilation and outcome.compilation.is_new
        self._measured[key] = _Measured(sizes, elements, 0 if has_compiled else outcome.seconds)

    def explain(self, draw: Draw, refusal: Outcome) -> Draw | None:
        """Learns why the kernel refused it. Gives the nearest case that it should take, if it finds why."""
        for name, size in draw.sizes.items():
            if size != self._usual.get(name, size) and self._takes_size(name, size) is False:
                self._learn(name, size, draw.choices[name].times)
                rules = "; ".join(f"{n.removeprefix('size ')} is {rule}" for n, rule in self._rules.items())
                note = f"left out: sizes that the kernel refuses ({refusal.skipped}), so {rules}"
                self._notes["sizes"] = note
        if (fitted := self._by_the_rules(draw)) is not draw:
            return fitted
        dense = {name: "contiguous" for name in draw.choices if name.startswith("layout ")}
        if (fitted := draw.changed(self._space, dense)) is draw or not (fitted and self._takes(fitted)):
            return None
        self.enter_layout(refusal)
        return fitted

    def enter_layout(self, refusal: Outcome) -> None:
        """It refused a case that it had run in another layout."""
        self._notes.setdefault("layouts", f"left out: layouts that the kernel refuses ({refusal.skipped})")

    def _by_the_rules(self, draw: Draw) -> Draw | None:
        sizes = {name: self._rules[name].nearest(x) for name, x in draw.sizes.items() if name in self._rules}
        return draw.changed(self._space, sizes)

    def _learn(self, name: str, refused: int, times: int) -> None:
        def probe(sizes: Iterable[int]) -> None:
            for size in sorted(set(sizes) - rule.taken - rule.refused - {0}):
                if (is_taken := self._takes_size(name, size)) is not None:
                    (rule.taken if is_taken else rule.refused).add(size)

        usual, is_new = self._usual[name], name not in self._rules
        rule = self._rules.setdefault(name, Rule(times, {usual}))
        probe([*_PROBES, usual - 1, usual + 1, usual // 2, 3 * usual // 2, 2 * usual] if is_new else [])
        rule.refused.add(refused)
        if rule.nearest(refused) == max(rule.taken):  # its limit may lie between the two
            probe(2**power for power in range(9, refused.bit_length()))

    def _takes(self, draw: Draw) -> bool:
        return not self._examiner.run(draw.build(self._space.operator)).is_refused

    def _takes_size(self, name: str, size: int) -> bool | None:
        """In a plain case, of the usual sizes but for that one. None if there is no such case."""
        draw = redraw(self._space, sizes := self._usual | {name: size})
        return self._takes(draw) if draw and draw.sizes == sizes else None

    def _growing_to(self, draw: Draw) -> Iterator[Draw]:
        tried = list[Sizes]()
        while limit := self._limit(sizes := draw.sizes):
            while self._limit(sizes):
                longest = max(sizes, key=sizes.__getitem__)
                sizes[longest] = (sizes[longest] + 1) // 2  # one past a block, if it was
            if sizes in tried:
                note = f"the largest sizes were left out, since the kernel would take too much {limit}"
                self._notes[limit] = note
                return
            tried.append(sizes)
            yield from filter(None, [draw.changed(self._space, sizes)])
        yield draw

    def _limit(self, sizes: Sizes) -> str | None:
        """What a case of those sizes might take too much of."""
        if not self._measured or max(sizes.values(), default=0) <= _SMALL:
            return None
        earlier = [(each, _ratios(sizes, each.sizes)) for each in self._measured.values()]
        nearest, ratios = min(earlier, key=lambda each: math.prod(each[1]))
        # The user has asked for the first case's sizes, and a few times as much must be tried.
        most = max(_MOST_ELEMENTS, 16 * earlier[0][0].elements)
        if max(ratios) > 1 and min(x.elements * math.prod(each) * max(each) for x, each in earlier) > most:
            return "memory"
        # Compiling and tuning take as long for a small case, and do not grow.
        seconds = nearest.seconds - statistics.median_low(each.seconds for each, _ in earlier)
        return "time" if max(ratios) > 1 and seconds * math.prod(ratios) > _MOST_SECONDS else None


def _ratios(sizes: Sizes, earlier: Sizes) -> list[float]:
    """An axis that is shorter counts for nothing, since the kernel's cost may not depend on that one."""
    return [1, *(max(size / max(earlier.get(name, 1), 1), 1) for name, size in sizes.items())]
