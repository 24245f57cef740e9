"""`ulpcheck.cases`: the strategy, and the cases that it hands to a test."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from hypothesis import strategies as st

from ulpcheck import settings
from ulpcheck.errors import BadType
from ulpcheck.props.cases.case import Case, Recipe, TensorRecipe
from ulpcheck.props.cases.operator import Operator, Reference
from ulpcheck.props.cases.plan import Draw, Space
from ulpcheck.props.kernel.signature import Kernel, bind
from ulpcheck.props.references import Unbound
from ulpcheck.props.search.boundary import boundary_draws, example_draw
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
        # The example takes no further draw, so Hypothesis seldom repeats it.
        if source.example and draw(st.booleans()):
            return DrawnCase(source, source.example)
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
        self._implied = next(boundary_draws(self.job.space)).implied  # raises if no case fits
        self.example = example_draw(self.job.space)

    def job_for(self, kernel: Callable[..., Any] | Reference | None) -> Job:
        job = jobs(self.subject, kernel, **self.keywords)[self.number]
        return replace(job, space=self.job.space)

    def replayed(self) -> list[Case]:
        """The case given to --ulpcheck-replay, if it is one of these."""
        space, test = self.job.space, settings.test
        wider = replace(space, varied=[*space.varied, *self._implied])
        return corpus.fitting(wider, [test.replay]) if test and test.replay else []


class DrawnCase:
    """One call of an operator, as `ulpcheck.cases` draws it. Its tensors are built when first needed."""

    def __init__(self, source: _Source, draw: Draw, saved: Case | None = None) -> None:
        self._source, self._draw, self._saved = source, draw, saved
        self._space = source.job.space

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The tensors and options by name, as torch's function takes them. They are copies."""
        case, space = self._case([*self._draw.implied]), self._space
        values = tensors.arguments(case, self._source.job.conditions.device)
        unstated = _conventions(space.operator) - _stated(space)
        names = [each.name for each in space.operator.arguments]
        return {name: values.get(name) for name in names if name not in unstated}

    def check(self, kernel: Callable[..., Any] | Reference | None = None) -> None:
        """Judges `kernel`, or else torch's own, on this case.

        Raises:
            Failure: the kernel is wrong.
            TypeError: it cannot take one of the case's arguments, or needs one that the case lacks.
        """
        __tracebackhide__ = True
        job, test = self._source.job_for(kernel), settings.test
        if test and test.replay and not self._saved:
            test.reports.append(Report.of(0, []))  # so that pytest skips the test
            return
        case = self._case([name for name in self._draw.implied if name in job.kernel.always])
        if reason := _misfit(job.kernel, case, self._space):
            raise BadType(
                f"{reason}; make the kernel's signature agree with vary= and fixed= in ulpcheck.cases, "
                "which cannot see it"
            )
        checking.check(job, case, self._source.suspects)

    def _case(self, spelt_out: list[str]) -> Case:
        draw, recipe = self._draw, self._draw.recipe
        if options := {name: draw.implied[name] for name in spelt_out}:
            draw = replace(draw, recipe=replace(recipe, options=recipe.options | options), graphs=[])
        return self._saved or draw.build(self._space.operator)

    def __repr__(self) -> str:
        return f"<{self._space.operator.name}: {_summary(self._draw.recipe, _stated(self._space))}>"


def _stated(space: Space) -> set[str]:
    return {*space.varied, *space.fixed}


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


def _summary(recipe: Recipe, stated: set[str]) -> str:
    tensors = [f"{name} {_traits(each)}" for name, each in recipe.tensors.items()]
    more = [f"{len(tensors) - _MOST_SHOWN} more tensors"] if len(tensors) > _MOST_SHOWN else []
    options = [
        f"{name}={textwrap.shorten(repr(value), _LONGEST_SHOWN)}"
        for name, value in recipe.options.items()
        if name in stated
    ]
    dtype = next(iter(recipe.tensors.values())).dtype
    return "; ".join([dtype, *tensors[:_MOST_SHOWN], *more, *options])


def _traits(tensor: TensorRecipe) -> str:
    """The shape, and whatever is not plain."""
    unusual = [each for each in (tensor.source, tensor.layout) if each not in ("normal", "contiguous")]
    unusual += ["with special values"] if tensor.specials and not tensor.kept else []
    return " ".join([str(tensor.shape), *unusual])
