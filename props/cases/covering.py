"""Choices that cover pairs: each value of a choice soon meets each value of the others.

Most faults need one or two things at once, such as an option and a size. Independent draws take several
times as many cases to meet every pair.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeVar

from ulpcheck.props.cases.values import Stream

T = TypeVar("T")
Trait = tuple[str, Hashable]  # a choice's name, and its value

# A choice among more values than this, such as a seed or a size, is left to chance.
MOST_CANDIDATES = 64
# Each priority is raised by up to this share, so that three choices do not keep step with each other.
_JITTER = 1 / 4


class Covering:
    """Remembers which values have met, over one run's cases."""

    def __init__(self, seed: int) -> None:
        self.stream = Stream(seed, "covering")
        self._met: defaultdict[Trait, Counter[Trait]] = defaultdict(Counter)

    def pick(self, name: str, candidates: Sequence[T], beside: Sequence[Trait]) -> T:
        """The candidate that has met those traits least, for its weight, which is how often it is listed."""

        def priority(value: T) -> float:
            met = self._met[name, value]
            novelty = sum(1 / (met.get(each, 0) + 0.5) for each in beside)
            return weights[value] * novelty * (1 + _JITTER * self.stream.index(256) / 256)

        weights = Counter(candidates)
        chosen = max(weights, key=priority) if len(weights) > 1 else candidates[0]
        self._met[name, chosen].update(beside)
        return chosen
