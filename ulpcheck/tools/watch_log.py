"""What `watch` is told of each call, gathered into a run."""

import hashlib
import math
import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.process.internals import without_modes
from ulpcheck.props.records import casefiles
from ulpcheck.props.search.search import Sample
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.account import Account
from ulpcheck.props.verdicts.message import describe, headline
from ulpcheck.props.verdicts.verdict import GROSS_ERROR
from ulpcheck.props.watching import dropout
from ulpcheck.props.watching.calls import Checked
from ulpcheck.props.watching.lossy import Loss
from ulpcheck.props.watching.modules import Kernels
from ulpcheck.props.watching.nonfinite import Origin
from ulpcheck.props.watching.places import BACKWARD, FORWARD, OPTIMIZER, Place, folded
from ulpcheck.props.watching.watcher import Watcher
from ulpcheck.report import step
from ulpcheck.report.environment import environment
from ulpcheck.report.results import STEP, Errors, Finding, Lossy, Run, Unjudged
from ulpcheck.runs.findings import saved

# Of each kind. Later ones are kept only if they are the worst so far, so that a long run does not grow.
_MOST_SAMPLES = 512


@dataclass
class _Repeated:
    """The first or the worst of something that recurs, and the modules in which it does."""

    first: Any
    place: Place
    step: int
    modules: Counter[str] = field(default_factory=Counter)


@dataclass
class Log:
    step: int = 0
    device: str = "cpu"
    doubt: str | None = None
    calls: int = 0
    samples: dict[Any, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    typical: int = 0
    errors: dict[tuple[str, str], Errors] = field(default_factory=dict)
    findings: dict[Any, _Repeated] = field(default_factory=dict)
    losses: dict[Any, _Repeated] = field(default_factory=dict)
    missed: dict[tuple[str, str], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    accounts: defaultdict[torch.nn.Module, Account] = field(default_factory=lambda: defaultdict(Account))

    def checked(self, place: Place, checked: Checked) -> None:
        judgement, scores = checked.judgement, checked.judgement.scores.values()
        self.device = checked.outcome.device if self.device == "cpu" else self.device
        self.typical += any(each.typical for each in scores)
        is_excused = bool(judgement.problems) and not checked.is_wrong
        ratio, judged = 0.0 if is_excused else judgement.ratio, sum(each.elements for each in scores)
        figures = (float(ratio), float(judgement.resolution), judged, sum(each.blind for each in scores))
        sees = any(each.sees for each in scores)
        self._keep(Sample("", place.direction, self.calls, "", checked.elements, *figures, sees, is_excused))
        self.calls += 1
        relative = [x.squared_error / x.squared_value for x in scores if 0 < x.squared_value < math.inf]
        old = self.errors.get(place[:2], Errors(*place[:2], 0, 0, 0, 0, 0))
        self.errors[place[:2]] = old._replace(
            calls=old.calls + 1,
            ratio=max(old.ratio, float(ratio)),
            error=max([old.error, *map(math.sqrt, relative)]),
            elements=old.elements + checked.elements,
            judged=old.judged + judged,
        )
        for fault in checked.known:
            if fault.id not in self.findings:
                message = f"{headline(judgement)}\n  known fault {fault}"
                finding = Finding(
                    f"{checked.name}{place.line}: {message}", [], "", "", known=fault.id, fault=str(fault)
                )
                self.findings[fault.id] = _Repeated(finding, place, self.step)
            self.findings[fault.id].modules[place.module] += 1
        if checked.is_wrong:
            if (key := _key(place, checked.name)) not in self.findings:
                self.findings[key] = _Repeated(_failure(place, checked), place, self.step)
            self.findings[key].modules[place.module] += 1

    def _keep(self, sample: Sample) -> None:
        alike = self.samples[sample.direction, sample.sees, sample.excused]
        if len(alike) < _MOST_SAMPLES:
            alike.append(sample)
        elif sample.ratio > alike[-1].ratio:
            alike[-1] = sample

    def lossy(self, place: Place, call: str, loss: Loss) -> None:
        repeated = self.losses.setdefault((loss.kind, call, *place[1:]), _Repeated(loss, place, self.step))
        if loss.bits > repeated.first.bits:
            repeated.first, repeated.step = loss, self.step
        repeated.modules[place.module] += 1

    def unjudged(self, place: Place, call: str, reason: str) -> None:
        self.missed[call, reason][place.module] += 1

    def _enter_nonfinite(self, origin: Origin, spoiled: str) -> None:
        """A call that is wrong in itself has its finding already."""
        place = origin.place
        message = f"{origin.call}{place.line} {origin.what}, and {spoiled} is then not finite"
        finding = Finding(message, [], "", "", rank=GROSS_ERROR)
        repeated = _Repeated(finding, place, self.step, Counter([place.module]))
        self.findings.setdefault(_key(place, origin.call), repeated)

    def written_up(self, contract: str, kernels: Kernels, watcher: Watcher, names_steps: bool) -> Run:
        """All the steps so far, as one of them ends."""
        self.doubt = self.doubt or watcher.doubt
        for origin, spoiled in watcher.origins.failures():
            self._enter_nonfinite(origin, spoiled)
        seen = {direction for _, direction in self.errors}
        lossy = [
            Lossy(
                each.first.kind,
                float(each.first.bits),
                step.in_brief(each.modules),
                direction,
                f"{call}{line} {each.first.what}; {each.first.remedy}",
                each.modules.total(),
                each.step,
            )
            for (_, call, direction, line), each in self.losses.items()
        ]
        unjudged = [Unjudged(c, step.in_brief(x), why, x.total()) for (c, why), x in self.missed.items()]
        notes = list(kernels.warnings())
        missed = [f"{x.calls} call(s) of {x.call} in {x.modules}: {x.reason}" for x in unjudged]
        doubts = [self.doubt, *kernels.doubts(), None if self.calls else "no call was judged"]
        return Run(
            STEP,
            "watch",
            "",
            self.device,
            contract,
            [each for each in (FORWARD, BACKWARD, OPTIMIZER) if each in seen],
            [],
            cases=self.calls,
            findings=[_placed(each, names_steps) for each in self.findings.values()],
            notes=notes,
            doubt=next(filter(None, doubts), None),
            warnings=[*notes, *missed],
            samples=[each for alike in self.samples.values() for each in alike],
            typical=self.typical,
            lossy=sorted(lossy, key=lambda each: -each.bits),
            unjudged=unjudged,
            errors=list(self.errors.values()),
        )


def _placed(repeated: _Repeated, names_step: bool) -> Finding:
    first: Finding = repeated.first
    modules, direction = repeated.modules, repeated.place.direction
    when = f"step {repeated.step}: " if names_step else ""
    where = (step.in_brief if first.known else step.listed)(modules)
    message = f"{when}{where}, {direction}: {first.message}"
    return replace(first, message=message, cases=modules.total(), directions=[direction], step=repeated.step)


def _key(place: Place, call: str) -> tuple[str, ...]:
    return folded(place.module), *place[1:], call


def _failure(place: Place, checked: Checked) -> Finding:
    """The case file is written at once, since the step may go on to change the tensors."""
    case, judgement, device = checked.case, checked.judgement, checked.outcome.device
    if checked.outcome.problems:  # of its dtypes or its graph, which no case file holds
        return Finding(f"{checked.name}{place.line}: {headline(judgement)}", [], "", "", rank=GROSS_ERROR)
    if case.operator.name == dropout.NAME:  # nor could one be replayed with the same mask
        lines = [f"{checked.name}{place.line}: {describe(judgement, device).partition(': ')[2]}"]
        return Finding("\n  ".join([*lines, *checked.sample]), [], "", "", rank=harm.of(judgement).rank)
    conditions = Conditions(judgement.contract, device)
    with without_modes():
        recording = casefiles.Recording(case, conditions, checked.outcome, checked.name, environment(device))
        bits = b"".join(each.flat[:256].tobytes() for each in checked.outcome.outputs.values())
        digest = hashlib.sha256(repr(place).encode(errors="replace") + bits).hexdigest()
        path = saved(
            f"{checked.name}-{place.direction}", digest, ".npz", lambda to: casefiles.save(to, recording)
        )
        text = describe(judgement, device).partition(": ")[2]
    command = shlex.join(["ulpcheck", "replay", path])
    if case.has_reference:
        command = f"ulpcheck.replay({path!r}, module, operator=functools.partial(reference, module))"
    lines = [f"{checked.name}{place.line}: {text}", *checked.sample, f"replay: {command}", f"saved: {path}"]
    return Finding("\n  ".join(lines), [], "", command, path, rank=harm.of(judgement).rank)
