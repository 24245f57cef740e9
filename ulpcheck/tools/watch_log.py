"""What `watch` is told of each call, gathered into a run."""

import math
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.process.internals import without_modes
from ulpcheck.props.records import casefiles
from ulpcheck.props.search.search import Sample
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.verdicts.message import describe, headline
from ulpcheck.props.verdicts.verdict import GROSS_ERROR
from ulpcheck.props.watching import dropout
from ulpcheck.props.watching.calls import Checked
from ulpcheck.props.watching.lossy import Loss
from ulpcheck.props.watching.modules import Kernels
from ulpcheck.props.watching.nonfinite import Origins
from ulpcheck.props.watching.places import BACKWARD, FORWARD, OPTIMIZER, Place, folded
from ulpcheck.props.watching.watcher import Event, Omission
from ulpcheck.report import step
from ulpcheck.report.environment import environment
from ulpcheck.report.results import Errors, Finding, Lossy, Run, Unjudged
from ulpcheck.runs.findings import saved


@dataclass
class _Repeated:
    """The first or the worst of something that recurs, and the modules in which it does."""

    what: Finding | Loss | Omission
    place: Place
    step: int
    modules: Counter[str] = field(default_factory=Counter)


@dataclass
class Log:
    run: Run  # with its counts and its doubt so far
    step: int = 0
    _samples: dict[Any, Sample] = field(default_factory=dict)  # the worst of each kind, so that no run grows
    _errors: dict[tuple[str, str], Errors] = field(default_factory=dict)
    _repeated: dict[Any, _Repeated] = field(default_factory=dict)

    def hear(self, place: Place, event: Event) -> None:
        if isinstance(event, Loss):
            repeated = self._count((event.kind, place._replace(module="")), place, lambda: event)
            if isinstance(repeated.what, Loss) and event.bits > repeated.what.bits:
                repeated.what, repeated.step = event, self.step
        elif isinstance(event, Omission):
            self._count((place.call, event.reason), place, lambda: event)
            if event.is_needed and not self.run.doubt:
                where = step.modules([place.module])
                self.run.doubt = f"{place.call} in {where} could not be judged: {event.reason}"
        else:
            self._enter_figures(place, event)
            for fault in event.known:
                self._count(fault.id, place, partial(_known, event, fault))
            if event.is_wrong:
                self._count(_in_any_layer(place), place, partial(_failure, place, event))

    def _count(self, key: Any, place: Place, first: Callable[[], Finding | Loss | Omission]) -> _Repeated:
        if key not in self._repeated:
            self._repeated[key] = _Repeated(first(), place, self.step)
        self._repeated[key].modules[place.module] += 1
        return self._repeated[key]

    def _enter_figures(self, place: Place, checked: Checked) -> None:
        run, judgement, scores = self.run, checked.judgement, checked.judgement.scores.values()
        sees, is_excused = any(x.sees for x in scores), bool(judgement.problems) and not checked.is_wrong
        ratio, judged = 0.0 if is_excused else float(judgement.ratio), sum(each.elements for each in scores)
        figures = (ratio, float(judgement.resolution), judged, sum(each.blind for each in scores))
        sample = Sample("", place.direction, run.cases, "", checked.elements, *figures, sees, is_excused)
        if ratio >= self._samples.setdefault(kind := (place, sees, is_excused), sample).ratio:
            self._samples[kind] = sample
        run.cases += 1
        run.typical += any(each.typical for each in scores)
        run.device = checked.outcome.device if run.device == "cpu" else run.device
        relative = [x.squared_error / x.squared_value for x in scores if 0 < x.squared_value < math.inf]
        old = self._errors.get(place[:2], Errors(*place[:2], 0, 0, 0, 0, 0))
        self._errors[place[:2]] = old._replace(
            calls=old.calls + 1,
            ratio=max(old.ratio, ratio),
            error=max([old.error, *map(math.sqrt, relative)]),
            elements=old.elements + checked.elements,
            judged=old.judged + judged,
        )

    def written_up(self, kernels: Kernels, origins: Origins, names_steps: bool) -> Run:
        """All the steps so far, as one of them ends."""
        for (place, did, _), spoiled in origins.failures():
            finding = Finding(f" {did}, and {spoiled} is then not finite", [], "", "", rank=GROSS_ERROR)
            once = _Repeated(finding, place, self.step, Counter([place.module]))
            self._repeated.setdefault(_in_any_layer(place), once)  # the call may be wrong in itself
        doubts = [self.run.doubt, *kernels.doubts(), None if self.run.cases else "no call was judged"]
        seen, notes = {direction for _, direction in self._errors}, list(kernels.warnings())
        run = replace(self.run, findings=[], lossy=[], unjudged=[], notes=notes, warnings=list(notes))
        run.directions = [each for each in (FORWARD, BACKWARD, OPTIMIZER) if each in seen]
        run.samples = list(self._samples.values())
        run.doubt, run.errors = next(filter(None, doubts), None), list(self._errors.values())
        for each in self._repeated.values():
            _write(run, each, names_steps)
        run.lossy.sort(key=lambda each: -each.bits)
        return run


def _write(run: Run, repeated: _Repeated, names_step: bool) -> None:
    what, place, when = repeated.what, repeated.place, repeated.step
    modules, calls = step.in_brief(repeated.modules), repeated.modules.total()
    if isinstance(what, Loss):
        message = f"{place.site} {what.what}; {what.remedy}"
        run.lossy.append(Lossy(what.kind, float(what.bits), modules, place.direction, message, calls, when))
    elif isinstance(what, Omission):
        run.unjudged.append(Unjudged(place.call, modules, what.reason, calls))
        run.warnings.append(f"{calls} call(s) of {place.call} in {modules}: {what.reason}")
    else:
        where = (
            f"{modules if what.known else step.modules(repeated.modules)}, {place.direction}: {place.site}"
        )
        text = (f"step {when}: " if names_step else "") + where + what.message
        run.findings.append(replace(what, message=text, cases=calls, directions=[place.direction], step=when))


def _in_any_layer(place: Place) -> Place:
    return place._replace(module=folded(place.module))


def _known(checked: Checked, fault: KnownFault) -> Finding:
    message = f": {headline(checked.judgement)}\n  known fault {fault}"
    return Finding(message, [], "", "", known=fault.id, fault=str(fault))


@without_modes()
def _failure(place: Place, checked: Checked) -> Finding:
    """Its message follows the call's name. The case file is written at once, before the tensors change."""
    case, judgement, device = checked.case, checked.judgement, checked.outcome.device
    if checked.outcome.problems:  # of its dtypes or its graph, which no case file holds
        return Finding(f": {headline(judgement)}", [], "", "", rank=GROSS_ERROR)
    lines, command, path = [": " + describe(judgement, device).partition(": ")[2]], "", None
    if (judged := sum(each.elements for each in judgement.scores.values())) < checked.elements:
        lines.append(f"positions count within the sample that was judged: {judged:,} of {checked.elements:,}")
    if case.operator.name != dropout.NAME:  # which could not be replayed with the same mask
        conditions = Conditions(judgement.contract, device)
        recording = casefiles.Recording(case, conditions, checked.outcome, place.call, environment(device))
        bits = b"".join(each.flat[:256].tobytes() for each in checked.outcome.outputs.values())
        name = f"{place.call}-{place.direction}"
        path = saved(name, repr([place, bits]), ".npz", lambda to: casefiles.save(to, recording))
        command = shlex.join(["ulpcheck", "replay", path])
        if case.has_reference:
            command = f"ulpcheck.replay({path!r}, module, operator=functools.partial(reference, module))"
        lines += [f"replay: {command}", f"saved: {path}"]
    return Finding("\n  ".join(lines), [], "", command, path, rank=harm.of(judgement).rank)
