"""One kernel on one case, with the results that the checks compare it with."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from benchmarks.zoo.references import reference
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.kernel.outcome import Outcome
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.kernel.training import perform
from ulpcheck.runs.jobs import Job

Results = Mapping[str, Tensor]


@dataclass
class Trial:
    job: Job
    case: Case

    @cached_property
    def outcome(self) -> Outcome:
        return self._called(self.job.kernel, self.case)

    @cached_property
    def got(self) -> Results:
        return _tensors(self.outcome)

    @cached_property
    def exact(self) -> Results:
        """Empty if torch refuses the case."""
        return self._by_torch("float64")

    @cached_property
    def torchs(self) -> Results:
        """In the kernel's own dtype, or rounded from float32 where torch has no kernel for that."""
        dtype = self.case.output_dtype
        results = self._by_torch(dtype) or self._by_torch("float32")
        return {name: each.to(getattr(torch, dtype)) for name, each in results.items()}

    @property
    def is_malformed(self) -> bool:
        """What any test would notice: an exception, or a wrong dtype or shape."""
        return any(each.cause in ("exception", "dtype") for each in self.outcome.problems) or any(
            name not in self.got or self.got[name].shape != each.shape for name, each in self.exact.items()
        )

    def cast(self, dtype: str) -> Case:
        """Contiguous too, since some of torch's kernels are wrong in other layouts."""
        tensors = {
            name: each.astype(dtypes.NUMPY[dtype]) if each.dtype.name in FORMATS else each
            for name, each in self.case.tensors.items()
        }
        return replace(self.case, tensors=tensors, output_dtype=dtype, placements={})

    def _by_torch(self, dtype: str) -> Results:
        names = self.job.kernel.arguments

        def function(**arguments: Any) -> Any:
            return reference(self.case.operator.name)(**arguments)

        kernel = replace(self.job.kernel, function=function, positional=(), keywords={n: n for n in names})
        outcome = self._called(kernel, self.cast(dtype))
        return {} if outcome.problems else _tensors(outcome)

    def _called(self, kernel: Kernel, case: Case) -> Outcome:
        return perform(kernel, case, torch.device("cpu"), self.job.conditions.mutates)


def _tensors(outcome: Outcome) -> Results:
    return {name: dtypes.to_torch(each) for name, each in outcome.outputs.items()}
