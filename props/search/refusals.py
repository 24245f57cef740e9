"""The sizes and layouts that a kernel itself refuses. The search learns its rules, and stays inside them."""

import math
from dataclasses import dataclass, field

from ulpcheck.props.cases.plan import Draw, Space, redraw
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.search.examiner import Examiner

_PROBES = (1, 2, 3, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)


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

    def _has_the_form(self, size: int) -> bool:
        return not size % self._step and (size.bit_count() == 1 or not self._doubles)

    @property
    def _is_a_list(self) -> bool:
        return any(
            min(self.taken) < each < max(self.taken) for each in filter(self._has_the_form, self.refused)
        )

    @property
    def _most(self) -> float:
        largest = max(self.taken)
        return largest if any(x > largest for x in filter(self._has_the_form, self.refused)) else math.inf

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


class Refusals:
    def __init__(self, space: Space, examiner: Examiner) -> None:
        self._space, self._examiner = space, examiner
        self._usual: dict[str, int] = {}  # the sizes of the first case that it took
        self._rules: dict[str, Rule] = {}

    def take(self, draw: Draw) -> None:
        """One that the kernel ran."""
        self._usual = self._usual or draw.sizes

    def fitted(self, draw: Draw) -> Draw | None:
        sizes = {name: self._rules[name].nearest(x) for name, x in draw.sizes.items() if name in self._rules}
        return draw if sizes.items() <= draw.sizes.items() else redraw(self._space, draw.values | sizes)

    def explain(self, draw: Draw, refusal: Outcome) -> Draw | None:
        """Learns why the kernel refused it. Gives the nearest case that it should take, if it finds why."""
        for name, size in draw.sizes.items():
            if size != self._usual.get(name, size) and self._takes(name, size) is False:
                self._learn(name, size, draw.choices[name].times)
                rules = "; ".join(f"{n.removeprefix('size ')} is {rule}" for n, rule in self._rules.items())
                note = f"left out: sizes that the kernel refuses ({refusal.skipped}), so {rules}"
                self._examiner.notes["sizes"] = note
        if (fitted := self.fitted(draw)) is not draw:
            return fitted
        dense = draw.values | {name: "contiguous" for name in draw.choices if name.startswith("layout ")}
        if dense == draw.values or not (fitted := redraw(self._space, dense)) or self._is_refused(fitted):
            return None
        self.enter_layout(refusal)
        return fitted

    def enter_layout(self, refusal: Outcome) -> None:
        """It refused a case that it had run in another layout."""
        note = f"left out: layouts that the kernel refuses ({refusal.skipped})"
        self._examiner.notes.setdefault("layouts", note)

    def _learn(self, name: str, refused: int, times: int) -> None:
        usual, is_new = self._usual[name], name not in self._rules
        rule = self._rules.setdefault(name, Rule(times, {usual}))
        near = (usual - 1, usual + 1, usual // 2, 3 * usual // 2, 2 * usual)
        self._probe(name, rule, [*_PROBES, *near] if is_new else [])
        rule.refused.add(refused)
        if rule.nearest(refused) == max(rule.taken):  # its limit may lie between the two
            self._probe(name, rule, [2**power for power in range(9, refused.bit_length())])

    def _probe(self, name: str, rule: Rule, sizes: list[int]) -> None:
        for size in sorted(set(sizes) - rule.taken - rule.refused - {0}):
            if (is_taken := self._takes(name, size)) is not None:
                (rule.taken if is_taken else rule.refused).add(size)

    def _takes(self, name: str, size: int) -> bool | None:
        """A plain case, of the usual sizes but for that one. None if there is no such case."""
        draw = redraw(self._space, sizes := self._usual | {name: size})
        return not self._is_refused(draw) if draw and draw.sizes == sizes else None

    def _is_refused(self, draw: Draw) -> bool:
        return self._examiner.run(draw.build(self._space.operator)).is_refused
