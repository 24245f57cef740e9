"""`bench`: a kernel's speed beside torch's, with its verdict on the same line."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Any

import torch

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import Shape
from ulpcheck.props.cases.case import GRADIENT, Case, build
from ulpcheck.props.cases.layouts import LAYOUTS
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.sizes import Unfit
from ulpcheck.props.cases.values import Stream
from ulpcheck.props.huge import budget
from ulpcheck.props.huge import case as huge
from ulpcheck.props.huge.case import HugeCase
from ulpcheck.props.huge.trial import Trial
from ulpcheck.props.huge.verdicts import Result
from ulpcheck.props.kernel.devices import synchronize
from ulpcheck.props.kernel.guards import Buffer
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.passes import Passes, may_overwrite
from ulpcheck.props.kernel.signature import Kernel, bind
from ulpcheck.props.kernel.training import training_on
from ulpcheck.props.process.worker import Died, Worker, progress
from ulpcheck.props.search.budget import Budget
from ulpcheck.props.verdicts.verdict import gravest
from ulpcheck.report.results import Run
from ulpcheck.report.tables import Table
from ulpcheck.runs import audit, running
from ulpcheck.runs.jobs import Job
from ulpcheck.runs.progress import tracked
from ulpcheck.tools import large

REDUCTIONS = ("none", "sum", "mean")
TABLES_FROM = 2**22  # elements; a larger case is built from tables, where its operator has them
WARM_UP = 3  # calls that are not timed: they compile, tune and fill caches
_ATTEMPTS = 40
_LABELS = ("operator", "kernel", "shape", "dtype", "layout", "reduction", "direction")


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
) -> Iterator[Job]:
    """A job for each dtype, layout and reduction. The other keywords are `verify`'s."""
    shape, fixed = keywords["shape"], keywords.pop("fixed")
    is_whole = isinstance(shape, tuple) and all(type(size) is int for size in shape)
    layouts = list(LAYOUTS) if list(layouts) == ["any"] else layouts
    for name, dtype, layout in itertools.product(dict.fromkeys(names), dtypes, layouts):
        jobs = partial(
            audit.plan, [name], kernel, [dtype], layouts=[layout], is_searched=not is_whole, **keywords
        )
        has_reduction = "reduction" in jobs(fixed=fixed)[0].space.varied
        for choice in [{"reduction": each} for each in REDUCTIONS] if has_reduction else [{}]:
            yield from jobs(fixed=fixed | choice)


def run(jobs: Sequence[Job], repeats: int, examples: int, seed: int) -> Iterator[list[Timing]]:
    """In a worker, so that a kernel that crashes costs only its own rows."""
    with Worker() as worker:
        for job in tracked(jobs, "bench", "settings"):
            try:
                rows = worker.call(_timings, job, repeats, examples, seed, timeout=job.conditions.timeout)
            except Died as died:
                rows = _blank(job, "fail")
                rows[0].notes.append(f"the kernel {died}")
            if any(row.verdict == "fail" for row in rows):
                worker.close()  # it may have left the device unusable
            yield rows


def as_text(rows: Sequence[Timing]) -> str:
    def figure(number: float) -> str:
        return "" if math.isnan(number) else f"{number:.3g}" if number < 100 else f"{number:.0f}"

    columns = {name: [str(getattr(row, name) or "") for row in rows] for name in _LABELS}
    columns["kernel ms"] = [figure(row.seconds * 1e3) for row in rows]
    columns["torch ms"] = [figure(row.torch_seconds * 1e3) for row in rows]
    columns["speed-up"] = [figure(row.torch_seconds / row.seconds) for row in rows]
    columns["verdict"] = [row.verdict for row in rows]
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    notes = dict.fromkeys(f"\n{note}" for row in rows for note in row.notes)
    return "\n".join([Table(list(shown), list(zip(*shown.values(), strict=True))).text(), *notes])


def _blank(job: Job, verdict: str) -> list[Timing]:
    run, reduction = running.blank(job), job.space.fixed.get("reduction", "")
    labels = run.operator, run.kernel, run.dtype, job.space.layouts[0], reduction
    return [Timing(*labels, each, verdict) for each in run.directions]


def _timings(job: Job, repeats: int, examples: int, seed: int) -> list[Timing]:
    """A row's verdict is the graver of two: that of the very case that is timed, and a search's."""
    operator, rows, shape = job.space.operator, _blank(job, "pass"), _whole_shape(job)
    case = _from_tables(job, shape, seed) or _plain_case(job, seed)
    free = replace(job, space=replace(job.space, pins={})) if shape else job
    searched = running.run(free, Budget(examples, is_brief=True), seed, on_case=lambda: progress(None))
    timed = _judged_by_tables(job, case) if isinstance(case, HugeCase) else running.rerun(job, case, seed)
    searched_failures, failures = ([x.message for x in run.findings if x.fails] for run in (searched, timed))
    rows[0].notes = searched_failures or failures + timed.notes
    for row, *found in zip(rows, searched.rows, timed.rows, strict=True):
        row.shape = shape or next(iter(case.tensors.values())).shape
        row.verdict = gravest(each.verdict for each in found)
    where = job.conditions.device.partition(":")[0], job.space.dtypes[""]
    kernels = [job.kernel, *(bind(operator, x) for x in operator.references[:1] if x.runs_on(*where))]
    progress(None)
    try:
        own, *torchs = medians(kernels, case, job.conditions, repeats)
    except Exception as error:  # the verdict says whether that is a fault
        reason = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
        rows[0].notes.append(f"{operator.name}, {job.dtype}: not timed: {reason}")
        return rows
    for row in rows:
        row.seconds, row.torch_seconds = own[row.direction], torchs[0][row.direction] if torchs else math.nan
    return rows


def medians(
    kernels: Sequence[Kernel], case: Case, conditions: Conditions, repeats: int
) -> list[dict[str, float]]:
    """Seconds for each direction. The kernels take turns at going first, so that drift favours none."""
    device, tensors = torch.device(conditions.device), dict[str, torch.Tensor]()
    times = [defaultdict[str, list[float]](list) for _ in kernels]

    @contextmanager
    def timed(index: int, direction: str) -> Iterator[None]:
        synchronize(device)
        start = perf_counter()
        yield
        synchronize(device)
        times[index][direction].append(perf_counter() - start)

    def call(index: int) -> None:
        for name in case.tensors:
            if name not in tensors or may_overwrite(case, name, conditions.mutates):
                tensors[name] = _fresh(case, name, device)
        passes = Passes(kernels[index], case, conditions.mutates, partial(timed, index))
        upstream = [tensors[GRADIENT + name] for name in case.upstream]
        with kernels[index].context(), training_on(device):
            results = passes.forward(tensors, case.arguments if isinstance(case, HugeCase) else case.options)
            passes.backward([results[name] for name in case.upstream], upstream)

    for turn in range(WARM_UP + repeats):
        for index in range(len(kernels))[:: -1 if turn % 2 else 1]:
            call(index)
    return [{name: statistics.median(x[WARM_UP:]) for name, x in each.items()} for each in times]


def _fresh(case: Case, name: str, device: torch.device) -> torch.Tensor:
    if isinstance(case, HugeCase):
        return case.written(name, device)
    return Buffer(case.tensors[name], case.placement(name), device).tensor


def _whole_shape(job: Job) -> Shape:
    """The first tensor's, if it leaves no size free. The search then takes others."""
    pin = job.space.pins.get(job.space.operator.required[0], ())
    shape = tuple(sizes[0] for sizes in pin if sizes and len(sizes) == 1)
    return shape if len(shape) == len(pin) else ()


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


def _from_tables(job: Job, shape: Shape, seed: int) -> HugeCase | None:
    if math.prod(shape) >= TABLES_FROM and (layout := job.space.layouts[0]) in huge.LAYOUTS:
        with suppress(ValueError):  # the operator has no tables, or none of this rank
            for recipe in budget.recipes(replace(job.space, layouts=["contiguous"]), job.kernel, shape, seed):
                return huge.build(job.space.operator, replace(recipe, layout=layout))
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
