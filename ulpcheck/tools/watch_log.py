"""What `watch` is told of each call, gathered into a run."""

import hashlib
import math
import shlex
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.process.internals import without_modes
from ulpcheck.props.records import casefiles
from ulpcheck.props.search.search import Sample
from ulpcheck.props.verdicts import harm
from ulpcheck.props.verdicts.message import describe, headline
from ulpcheck.props.verdicts.verdict import GROSS_ERROR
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


@dataclass
class _Repeated:
    """The first or the worst of something that recurs, and the modules in which it does."""

    first: Any
    place: Place
    modules: list[str] = field(default_factory=list)


@dataclass
class Log:
    device: str = "cpu"
    samples: list[Sample] = field(default_factory=list)
    typical: int = 0
    errors: dict[tuple[str, str], Errors] = field(default_factory=dict)
    findings: dict[Any, _Repeated] = field(default_factory=dict)
    losses: dict[Any, _Repeated] = field(default_factory=dict)
    missed: defaultdict[tuple[str, str], list[str]] = field(default_factory=lambda: defaultdict(list))

    def checked(self, place: Place, checked: Checked) -> None:
        judgement, scores = checked.judgement, checked.judgement.scores.values()
        self.device = checked.outcome.device if self.device == "cpu" else self.device
        self.typical += any(each.typical for each in scores)
        is_excused = bool(judgement.problems) and not checked.is_wrong
        ratio, judged = 0.0 if is_excused else judgement.ratio, sum(each.elements for each in scores)
        figures = (float(ratio), float(judgement.resolution), judged, sum(each.blind for each in scores))
        sees, number = any(each.sees for each in scores), len(self.samples)
        self.samples.append(
            Sample("", place.direction, number, "", checked.elements, *figures, sees, is_excused)
        )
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
                self.findings[fault.id] = _Repeated(finding, place)
            self.findings[fault.id].modules.append(place.module)
        if checked.is_wrong:
            if (key := _key(place, checked.name)) not in self.findings:
                self.findings[key] = _Repeated(_failure(place, checked), place)
            self.findings[key].modules.append(place.module)

    def lossy(self, place: Place, call: str, loss: Loss) -> None:
        repeated = self.losses.setdefault((loss.kind, call, *place[1:]), _Repeated(loss, place))
        repeated.first = max(repeated.first, loss, key=lambda each: each.bits)
        repeated.modules.append(place.module)

    def unjudged(self, place: Place, call: str, reason: str) -> None:
        self.missed[call, reason].append(place.module)

    def _enter_nonfinite(self, origin: Origin, spoiled: str) -> None:
        """A call that is wrong in itself has its finding already."""
        place = origin.place
        message = f"{origin.call}{place.line} {origin.what}, and {spoiled} is then not finite"
        finding = _Repeated(Finding(message, [], "", "", rank=GROSS_ERROR), place, [place.module])
        self.findings.setdefault(_key(place, origin.call), finding)

    def written_up(self, contract: str, kernels: Kernels, watcher: Watcher) -> Run:
        for origin, spoiled in watcher.origins.failures():
            self._enter_nonfinite(origin, spoiled)
        seen = {each.direction for each in self.samples}
        lossy = [
            Lossy(
                each.first.kind,
                float(each.first.bits),
                step.in_brief(each.modules),
                direction,
                f"{call}{line} {each.first.what}; {each.first.remedy}",
                len(each.modules),
            )
            for (_, call, direction, line), each in self.losses.items()
        ]
        for each in self.findings.values():
            where = (step.in_brief if each.first.known else step.listed)(each.modules)
            each.first.message = f"{where}, {each.place.direction}: {each.first.message}"
            each.first.cases, each.first.directions = len(each.modules), [each.place.direction]
        unjudged = [Unjudged(c, step.in_brief(x), why, len(x)) for (c, why), x in self.missed.items()]
        notes = list(kernels.warnings())
        missed = [f"{x.calls} call(s) of {x.call} in {x.modules}: {x.reason}" for x in unjudged]
        doubts = [watcher.doubt, *kernels.doubts(), None if self.samples else "no call was judged"]
        return Run(
            STEP,
            "watch",
            "",
            self.device,
            contract,
            [each for each in (FORWARD, BACKWARD, OPTIMIZER) if each in seen],
            [],
            cases=len(self.samples),
            findings=[each.first for each in self.findings.values()],
            notes=notes,
            doubt=next(filter(None, doubts), None),
            warnings=[*notes, *missed],
            samples=self.samples,
            typical=self.typical,
            lossy=sorted(lossy, key=lambda each: -each.bits),
            unjudged=unjudged,
            errors=list(self.errors.values()),
        )


def _key(place: Place, call: str) -> tuple[str, ...]:
    return folded(place.module), *place[1:], call


def _failure(place: Place, checked: Checked) -> Finding:
    """The case file is written at once, since the step may go on to change the tensors."""
    case, judgement, device = checked.case, checked.judgement, checked.outcome.device
    if checked.outcome.problems:  # of its dtypes or its graph, which no case file holds
        return Finding(f"{checked.name}{place.line}: {headline(judgement)}", [], "", "", rank=GROSS_ERROR)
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
