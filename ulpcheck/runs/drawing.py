"""`ulpcheck.cases`: the strategy, and the cases that it hands to a test."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from hypothesis import strategies as st

from ulpcheck import settings
from ulpcheck.errors import BadType, at_most
from ulpcheck.props.cases.case import Case, TensorRecipe
from ulpcheck.props.cases.operator import Operator, Reference
from ulpcheck.props.cases.plan import Draw, Space
from ulpcheck.props.kernel.signature import Kernel, bind
from ulpcheck.props.references import Unbound
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.strategies import draws
from ulpcheck.report import tensors
from ulpcheck.report.model import Report
from ulpcheck.runs import checking, corpus
from ulpcheck.runs.jobs import KEYWORDS, Job, jobs

_REMEDIES = {
    "examples": "Hypothesis decides that: use @hypothesis.settings(max_examples=...)",
    "seed": "Hypothesis decides that: use @hypothesis.seed(...)",
    "kernel": "pass it to case.check",
}
_MOST_SHOWN, _LONGEST_SHOWN = 6, 80  # in a case's repr: tensors, and characters of an option


def strategy(operator: Operator | Unbound, keywords: Mapping[str, Any]) -> st.SearchStrategy["DrawnCase"]:
    for name in [name for name in keywords if name not in KEYWORDS]:
        remedy = _REMEDIES.get(name, f"its keywords are {', '.join(KEYWORDS)}")
        raise BadType(f"cases takes no {name}=; {remedy}")
    planned = jobs(operator, _names_nothing, **keywords)
    sources = [_Source(operator, job, keywords, number) for number, job in enumerate(planned)]

    @st.composite
    def cases(draw: st.DrawFn) -> DrawnCase:
        for source in sources:
            for case in source.replayed():
                assert case.recipe is not None
                return DrawnCase(source, Draw(case.recipe, {}, {}), case)
        source = draw(st.sampled_from(sources))
        # The user's example takes no further draw, so Hypothesis seldom repeats it.
        if source.first.recipe.first.kept and draw(st.booleans()):
            return DrawnCase(source, source.first)
        return DrawnCase(source, draw(draws(source.job.space)))

    return cases()


def _names_nothing(*arguments: Any, **keywords: Any) -> None:
    """Stands for the kernel, which `cases` cannot see."""


@dataclass(eq=False)
class _Source:
    """One dtype of one call of `cases`."""

    subject: Operator | Unbound
    job: Job
    keywords: Mapping[str, Any]
    number: int
    suspects: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.first = next(boundary_draws(self.job.space))  # raises if no case fits

    def replayed(self) -> list[Case]:
        """The case given to --ulpcheck-replay, if it is one of these."""
        space, test = self.job.space, settings.test
        wider = replace(space, varied=[*space.varied, *self.first.implied])
        return corpus.fitting(wider, [test.replay]) if test and test.replay else []


class DrawnCase:
    """One call of an operator, as `ulpcheck.cases` draws it. Its tensors are built when first needed."""

    def __init__(self, source: _Source, draw: Draw, saved: Case | None = None) -> None:
        self._source, self._draw, self._saved = source, draw, saved
        self._space = source.job.space
        self._stated = {*self._space.varied, *self._space.fixed}

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The tensors and options by name, as torch's function takes them. They are copies."""
        case, space = self._case([*self._draw.implied]), self._space
        values = tensors.arguments(case, self._source.job.conditions.device)
        unstated = _conventions(space.operator) - self._stated
        names = [each.name for each in space.operator.arguments]
        return {name: values.get(name) for name in names if name not in unstated}

    def check(self, kernel: Callable[..., Any] | Reference | None = None) -> None:
        """Judges `kernel`, or else torch's own, on this case.

        Raises:
            Failure: the kernel is wrong.
            TypeError: it cannot take one of the case's arguments, or needs one that the case lacks.
        """
        __tracebackhide__ = True
        source, test = self._source, settings.test
        job = replace(jobs(source.subject, kernel, **source.keywords)[source.number], space=self._space)
        if test and test.replay and not self._saved:
            test.reports.append(Report.of(0, []))  # so that pytest skips the test
            return
        case = self._case([name for name in self._draw.implied if name in job.kernel.always])
        if reason := _misfit(job.kernel, case, self._space):
            raise BadType(
                f"{reason}; make the kernel's signature agree with vary= and fixed= in ulpcheck.cases, "
                "which cannot see it"
            )
        checking.check(job, case, source.suspects)

    def _case(self, spelt_out: list[str]) -> Case:
        draw, recipe = self._draw, self._draw.recipe
        if options := {name: draw.implied[name] for name in spelt_out}:
            draw = replace(draw, recipe=replace(recipe, options=recipe.options | options), graphs=[])
        return self._saved or draw.build(self._space.operator)

    def __repr__(self) -> str:
        recipe = self._draw.recipe
        parts = at_most((f"{name} {_traits(each)}" for name, each in recipe.tensors.items()), _MOST_SHOWN)
        for name in [each for each in recipe.options if each in self._stated]:
            parts.append(f"{name}={textwrap.shorten(repr(recipe.options[name]), _LONGEST_SHOWN)}")
        return f"<{recipe.operator}: {'; '.join([recipe.first.dtype, *parts])}>"


@cache
def _conventions(operator: Operator) -> frozenset[str]:
    """Options that torch's function does not have, such as masked_rows. Kernels have those built in."""
    if not operator.references:
        return frozenset(operator.options if operator.judging.decode else ())
    taken = set(bind(operator, None).arguments)
    for alias in filter(inspect.isfunction, operator.references[0].aliases[:1]):
        if set(operator.required) <= (named := set(inspect.signature(alias).parameters)):
            taken &= named
    return frozenset(operator.options) - taken


def _misfit(kernel: Kernel, case: Case, space: Space) -> str | None:
    """As in `verify`, only a parameter that defaults to None is given None unasked."""
    if kernel.reference:
        return kernel.cannot_take(case)
    for name in kernel.always:
        if name in case.options and case.options[name] is None and name not in space.fixed:
            return f"the kernel needs {name}, which the case lacks"
    return kernel.cannot_take(case, [name for name in space.fixed if name in _conventions(case.operator)])


def _traits(tensor: TensorRecipe) -> str:
    """The shape, and whatever is not plain."""
    unusual = [each for each in (tensor.source, tensor.layout) if each not in ("normal", "contiguous")]
    unusual += ["with special values"] if tensor.specials and not tensor.kept else []
    return " ".join([str(tensor.shape), *unusual])
