"""A contract applied to one case's formats: the numbers that the rules read."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from ulpcheck.oracles.contracts import Contract
from ulpcheck.oracles.formats import FLOAT16, FLOAT32, FLOAT64, FORMATS, TF32, Format

# A tree sum adds this many terms in sequence at each leaf, as vectorised and cascade sums do.
TREE_LEAF = 32
# Independent roundings add like a random walk; this many standard deviations of it are allowed.
STATISTICAL_SPREAD = 3
# In random order a running maximum changes about ln(n) times; this many for each doubling of n are allowed.
MAXIMA_PER_DOUBLING = 4


@dataclass(frozen=True)
class Arithmetic:
    """`well_mixed` promises independent random inputs, which is what the statistical rule assumes."""

    contract: Contract
    storage: Format
    well_mixed: bool = False
    # For tables of huge tensors: each size of an axis that stands for a longer one, with that length.
    lengths: tuple[tuple[int, int], ...] = ()
    own_format: Format | None = None  # of one step, in place of the contract's intermediates
    nonfinite: bool = False  # a NaN or an infinity among the inputs may come out as either
    selects: bool = False  # a gradient that is not chosen is 0, and not 0 times a NaN or an infinity
    simulated: bool = False  # the graph is for simulated runs, whose allowances are typical and not worst
    masks: bool = False  # the infinities among the inputs are all masks, so a result of -inf must be that

    @cached_property
    def working(self) -> Format:
        """The format that each intermediate result is rounded to."""
        return self.own_format or self._format(self.contract.intermediates)

    @cached_property
    def accumulator(self) -> Format:
        return self._format(self.contract.accumulator)

    @cached_property
    def registers(self) -> Format:
        """The format that functions are computed in: no hardware has an exp narrower than float32's."""
        return FLOAT64 if self.working is FLOAT64 else FLOAT32

    @cached_property
    def unit(self) -> float:
        return self.working.unit

    @cached_property
    def floor(self) -> float:
        """The absolute error of one operation whose result underflows."""
        return self.underflow(self.working)

    @cached_property
    def division(self) -> float:
        """The relative error of one quotient."""
        return self.function_error(self.contract.divide_ulps)

    @property
    def floor_of_sums(self) -> float:
        return max(self.underflow(self.accumulator), self.floor)

    @cached_property
    def statistical(self) -> bool:
        wide_enough = self.accumulator.holds(FLOAT32) and self.working.holds(FLOAT32)
        return self.simulated or (self.well_mixed and self.contract.statistical_sums and wide_enough)

    @cached_property
    def running(self) -> "Arithmetic":
        """The arithmetic of an online algorithm's running values, which are as precise as its sums."""
        return self if self.working.holds(self.accumulator) else self.within(self.accumulator)

    def within(self, format: Format) -> "Arithmetic":
        """The arithmetic of a step whose result is held in `format`."""
        if format is self.working:
            return self
        if format.name not in self._within:  # each has found its own cached properties
            self._within[format.name] = replace(self, own_format=format)
        return self._within[format.name]

    @cached_property
    def _within(self) -> dict[str, "Arithmetic"]:
        return {}

    def rounds_between_stages(self, tensor: Format | None = None) -> bool:
        """Whether a result that is handed on in a tensor, by default one in storage, may lose precision."""
        return self.contract.round_saved and not (tensor or self.storage).holds(self.working)

    def cut_to(self, convolution: bool) -> Format | None:
        """The format to which the operands of a matrix product, or of a convolution, may be cut."""
        if convolution:  # its operands are all in storage
            switch = self.storage is FLOAT32 and self.contract.tf32_convolution
        else:
            switch = self.storage is not FLOAT64 and self.contract.tf32_matmul
        return FORMATS[switch] if isinstance(switch, str) else TF32 if switch else None

    def length(self, size: int) -> int:
        """How many elements the kernel meets along an axis of this size."""
        return dict(self.lengths).get(size, size) if self.lengths else size

    def underflow(self, target: Format) -> float:
        # Hardware flushes in its registers; a conversion to float16 keeps float16's subnormals.
        registers = FLOAT64 if target is FLOAT64 else FLOAT32
        flushed = registers.smallest_normal if self.contract.flush_to_zero else 0.0
        return max(flushed, target.smallest / 2, FLOAT64.smallest, self.flushed_in_storage(target))

    def flushed_in_storage(self, format: Format | None) -> float:
        """The size below which a number may be lost as it is stored or loaded."""
        return FLOAT16.smallest_normal * (format is FLOAT16 and self.contract.flush_float16)

    def function_error(self, ulps: float) -> float:
        """The relative error of a function good to `ulps`, once its result is in the working format."""
        narrowing = 0.0 if self.working is self.registers else self.unit
        return 2 * ulps * self.registers.unit + narrowing

    def depth(self, terms: int) -> int:
        """The most additions that one of `terms` terms can pass through."""
        longest = max(terms - 1, 0)
        allowed = self.contract.sum_depth
        if allowed == "tree" and terms > TREE_LEAF:
            return TREE_LEAF - 1 + math.ceil(math.log2(terms / TREE_LEAF))
        return min(longest, allowed) if isinstance(allowed, int) else longest

    def effective_depth(self, terms: int) -> float:
        """`depth`, or what independent roundings amount to where the statistical rule holds."""
        walk = STATISTICAL_SPREAD * math.sqrt(terms) if self.statistical else math.inf
        return min(self.depth(terms), walk)

    def rescales(self, terms: int) -> float:
        """How often an online softmax can rescale one of `terms` weights: once for each later maximum."""
        by_chance = MAXIMA_PER_DOUBLING * math.log2(max(terms, 1)) if self.statistical else math.inf
        return min(terms - 1, by_chance) if self.contract.online else 0

    def _format(self, choice: str) -> Format:
        if choice == "auto":
            return FLOAT64 if self.storage is FLOAT64 else FLOAT32
        return self.storage if choice == "storage" else FORMATS[choice]
