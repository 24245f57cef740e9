"""`bench`: a kernel's speed beside torch's, with its verdict on the same line."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases.case import Case, build
from ulpcheck.props.cases.layouts import LAYOUTS
from ulpcheck.props.cases.operator import Operator
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.huge import budget
from ulpcheck.props.huge import case as huge
from ulpcheck.props.huge.case import HugeCase, HugeRecipe
from ulpcheck.props.huge.trial import Trial
from ulpcheck.props.huge.verdicts import Result
from ulpcheck.props.kernel.guards import Buffer
from ulpcheck.props.kernel.signature import Unsupported, bind
from ulpcheck.props.process.worker import Died, Worker, progress
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.verdicts.verdict import gravest
from ulpcheck.report.results import Run
from ulpcheck.report.tables import Table
from ulpcheck.runs import audit, running
from ulpcheck.runs.jobs import Job
from ulpcheck.runs.progress import tracked
from ulpcheck.tools import large
from ulpcheck.tools.stopwatch import Stopwatch

REDUCTIONS = ("none", "sum", "mean")
TABLES_FROM = 2**22  # elements; a larger case is built from tables, where its operator has them
_ATTEMPTS = 40


class Setting(NamedTuple):
    """One job's rows. `timed` is the job with the shape to time, and `searched` leaves free what it can."""

    timed: Job
    searched: Job


@dataclass
class Timing:
    """Seconds are medians, and NaN where nothing was timed."""

    operator: str
    kernel: str
    dtype: str
    layout: str
    reduction: str
    direction: str
    verdict: str
    shape: Shape | None = None
    seconds: float = math.nan
    torch_seconds: float = math.nan
    notes: list[str] = field(default_factory=list)


def plan(
    names: Sequence[str], kernel: str | None, dtypes: Sequence[Any], layouts: Sequence[str], **keywords: Any
) -> Iterator[Setting]:
    """The other keywords are `verify`'s."""
    shape, fixed = keywords.pop("shape"), keywords.pop("fixed")
    is_whole = isinstance(shape, tuple) and all(type(size) is int for size in shape)
    layouts = list(LAYOUTS) if list(layouts) == ["any"] else layouts
    planner: Callable[..., list[Job]] = partial(audit.plan, kernel=kernel, **keywords)
    for name in dict.fromkeys(names):
        for dtype in dtypes:
            varied = planner([name], dtypes=[dtype], fixed=fixed, layouts=layouts)[0].space.varied
            choices = [{"reduction": each} for each in REDUCTIONS] if "reduction" in varied else [{}]
            for layout in layouts:
                for choice in choices:
                    jobs = partial(planner, [name], dtypes=[dtype], fixed=fixed | choice, layouts=[layout])
                    timed = jobs(shape=shape, is_searched=False)
                    yield from map(Setting, timed, jobs(shape=None if is_whole else shape))


def run(
    settings: Sequence[Setting], repeats: int, examples: int, seed: int, timeout: float
) -> Iterator[list[Timing]]:
    """In a worker, so that a kernel that crashes costs only its own rows."""
    with Worker() as worker:
        for setting in tracked(settings, "bench", "settings"):
            try:
                rows = worker.call(_timings, setting, repeats, examples, seed, timeout=timeout)
            except Died as died:
                rows = _blank(setting.timed, "fail")
                rows[0].notes.append(f"the kernel {died}")
            if any(row.verdict == "fail" for row in rows):
                worker.close()  # it may have left the device unusable
            yield rows


def as_text(rows: Sequence[Timing]) -> str:
    def figure(number: float) -> str:
        return "" if math.isnan(number) else f"{number:.3g}" if number < 100 else f"{number:.0f}"

    def cells(row: Timing) -> dict[str, str]:
        return {
            "operator": row.operator,
            "kernel": row.kernel,
            "shape": "" if row.shape is None else str(row.shape),
            "dtype": row.dtype,
            "layout": row.layout,
            "reduction": row.reduction,
            "direction": row.direction,
            "kernel ms": figure(row.seconds * 1e3),
            "torch ms": figure(row.torch_seconds * 1e3),
            "speed-up": figure(row.torch_seconds / row.seconds),
            "verdict": row.verdict,
        }

    table = [cells(row) for row in rows]
    headings = [name for name in cells(rows[0]) if any(each[name] for each in table)] if rows else []
    notes = dict.fromkeys(f"\n{note}" for row in rows for note in row.notes)
    return "\n".join([str(Table(headings, [[each[name] for name in headings] for each in table])), *notes])


def _blank(job: Job, verdict: str) -> list[Timing]:
    space = job.space
    labels = (space.operator.name, job.kernel.name, job.dtype, space.layouts[0])
    directions = running.blank(job).directions
    return [Timing(*labels, space.fixed.get("reduction", ""), each, verdict) for each in directions]


def _timings(setting: Setting, repeats: int, examples: int, seed: int) -> list[Timing]:
    """A row's verdict is the graver of two: a search's, and that of the very case that is timed."""
    job, device = setting.timed, torch.device(setting.timed.conditions.device)
    recipe, rows = _from_tables(job, seed), _blank(job, "pass")
    case = huge.build(job.space.operator, recipe) if recipe else _plain_case(job, seed)
    searched = running.run(
        setting.searched, Budget(examples, is_brief=True), seed, on_case=lambda: progress(None)
    )
    timed = _judged_by_tables(job, case) if isinstance(case, HugeCase) else running.rerun(job, case, seed)
    searched_failures, failures = ([x.message for x in run.findings if x.fails] for run in (searched, timed))
    rows[0].notes = searched_failures or failures + timed.notes
    for row, *found in zip(rows, searched.rows, timed.rows, strict=True):
        row.shape = recipe.shape if recipe else next(iter(case.tensors.values())).shape
        row.verdict = gravest(each.verdict for each in found)

    def plain_tensor(name: str) -> torch.Tensor:
        return Buffer(case.tensors[name], case.placement(name), device).tensor

    make: Callable[[str], torch.Tensor] = plain_tensor
    options = case.options
    if isinstance(case, HugeCase):
        make, options = partial(case.written, device=device), case.arguments
    operator = job.space.operator
    kernels = [job.kernel, *([bind(operator, None)] if _torch_has(operator, job) else [])]
    progress(None)
    try:
        own, *torchs = Stopwatch(case, options, make, job.conditions.mutates).medians(kernels, repeats)
    except Exception as error:  # the verdict says whether that is a fault
        reason = str(error).partition("\n")[0] or ("unsupported" if isinstance(error, Unsupported) else "")
        rows[0].notes.append(f"{operator.name}, {job.dtype}: not timed: {type(error).__name__}: {reason}")
        return rows
    for row in rows:
        row.seconds, row.torch_seconds = own[row.direction], torchs[0][row.direction] if torchs else math.nan
    return rows


def _torch_has(operator: Operator, job: Job) -> bool:
    device = job.conditions.device.partition(":")[0]
    return any(
        device in (each.devices or [device]) and (device, job.space.dtypes[""]) not in each.lacks
        for each in operator.references[:1]
    )


def _plain_case(job: Job, seed: int) -> Case:
    """Normal values, and the plainest choice of everything that is not fixed."""
    scenario = Scenario(1024, 256, layout=job.space.layouts[0], prefer={"rank": 2})
    reason, stream = "", Stream(0, "bench")
    for attempt in range(_ATTEMPTS):
        try:
            recipe = Plan(job.space, scenario, stream.index if attempt else lambda count: 0).finish().recipe
            return build(job.space.operator, replace(recipe, seed=seed))
        except Unfit as unfit:
            reason = str(unfit)
    raise BadValue(f"no case of {job.space.operator.name} fits the shape and fixed arguments: {reason}")


def _from_tables(job: Job, seed: int) -> HugeRecipe | None:
    space = job.space
    pin = space.pins.get(space.operator.required[0], ())
    shape = tuple(sizes[0] for sizes in pin if sizes and len(sizes) == 1)
    is_large = len(shape) == len(pin) and math.prod(shape) >= TABLES_FROM
    if not is_large or (layout := space.layouts[0]) not in budget.LAYOUTS:
        return None
    with suppress(ValueError):  # the operator has no tables, or none of this rank
        for recipe in budget.recipes(replace(space, layouts=["contiguous"]), job.kernel, [shape], seed):
            return replace(recipe, layout=layout)
    return None


def _judged_by_tables(job: Job, case: HugeCase) -> Run:
    # Timing keeps the output while backward runs.
    needs = budget.needs(case, is_torchs=True)
    needed = needs["backward"] + needs["forward"] // 2 if "backward" in needs else needs["forward"]
    if needed > (free := budget.free_memory(torch.device(job.conditions.device))):
        sizes = budget.size_text(needed), budget.size_text(free)
        raise BadValue("timing this shape needs {}, and {} is free; use a smaller one".format(*sizes))
    run, events = running.blank(job), list[object]()
    Trial(job.kernel, case, job.conditions, running.known(job), events.append).run()
    for result in [each for each in events if isinstance(each, Result)]:
        large.record(run, job, result)
    return run
