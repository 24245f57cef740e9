"""A kernel under examination: everything needed to turn a case into a judgement."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ulpcheck.props.cases.case import GRADIENT, Case, build
from ulpcheck.props.cases.plan import Draw
from ulpcheck.props.cases.states import OVERLAPPING, USUAL, WORKSPACE, State, in_words
from ulpcheck.props.kernel import triton
from ulpcheck.props.kernel.dynamo import Compilations
from ulpcheck.props.kernel.isolated import Isolated
from ulpcheck.props.kernel.local import Caller
from ulpcheck.props.kernel.outcome import FATAL, Conditions, Digests, Outcome
from ulpcheck.props.kernel.ranks import Leader
from ulpcheck.props.kernel.signature import Kernel
from ulpcheck.props.process import internals
from ulpcheck.props.records import casefiles
from ulpcheck.props.search.budget import Budget, Meter, Spent
from ulpcheck.props.verdicts.account import CHANGES_RESULTS, REFERENCE_RAISES, WARNING
from ulpcheck.props.verdicts.excuses import references_own
from ulpcheck.props.verdicts.judge import Expected, Judgement, judge
from ulpcheck.props.verdicts.known import KnownFault

# The work of a guarded call, and of each element of its case. Those that it makes count too.
_CALL, _AN_ELEMENT = 100_000, 2
_FRESH = 3  # tries for a fault near the limit of the typical-error test to show again

Examined = tuple[Judgement, Draw | None]  # a saved case has no draw


@dataclass(eq=False)
class Examiner:
    """Use it in a `with` block, which ends whatever runs the kernel."""

    kernel: Kernel
    conditions: Conditions
    known: Sequence[KnownFault] = ()
    meter: Meter = field(default_factory=lambda: Meter(Budget()))
    compilations: Compilations = field(default_factory=Compilations)
    caveats: list[str] = field(default_factory=list)  # what must be said beside any verdict
    notes: dict[object, str] = field(default_factory=dict)  # for the run's report, one on each subject

    def __post_init__(self) -> None:
        kernel, conditions, here = self.kernel, self.conditions, Leader if self.kernel.shared else Caller
        self._isolated = Isolated(kernel, conditions, self._save) if conditions.isolate else None
        self._runner = self._isolated or here(kernel, conditions.device, conditions.mutates)

    def __enter__(self) -> "Examiner":
        self._runner.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._runner.__exit__()

    def run(self, case: Case, may_compile: bool = True) -> Outcome:
        """One call, outside the run's account of compiled graphs."""
        if self.rules_out(case.state):
            return Outcome(skipped=f"mutates rules out a call {in_words(case)}")
        if not set(case.state_keywords) <= set(self.kernel.told):  # a saved case of another kernel's
            return Outcome(skipped=f"the kernel cannot be called {in_words(case)}")
        outcome = self._runner(case, may_compile)
        tuning = outcome.tuning
        self.meter.work += _CALL + _AN_ELEMENT * case.elements + outcome.elements_made / 4
        if (outcome.culprit or case).is_tentative:
            outcome = self._excused(outcome.culprit or case, outcome)
        if outcome.is_refused:
            outcome = _unless_like_the_example(outcome.culprit or case, outcome)
        find_masks = case.operator.judging.find_masks
        if find_masks and not (outcome.skipped or outcome.culprit):
            by_rank = [outcome, *outcome.others]
            first, *others = (find_masks(case, each, partial(self._again, each.ranks)) for each in by_rank)
            outcome = replace(first, others=tuple(others))
        outcome.tuning = tuning
        if outcome.interpreted:
            triton.refuse_bfloat16(case)
        remarks = [triton.NOTE if outcome.interpreted else None, outcome.warning, *internals.warnings()]
        self.caveats += [each for each in remarks if each and each not in self.caveats]
        return outcome

    def judge(self, case: Case, outcome: Outcome | None = None, **how: Any) -> Judgement:
        """By the screen; by default of a new call, and under the run's contract."""
        how.setdefault("contract", self.conditions.contract)
        found = judge(case, outcome or self.run(case), confirm=False, **how)
        self.meter.work += found.work
        return found

    def screen(self, case: Case, outcome: Outcome | None = None, **how: Any) -> Judgement:
        """One more judgement for a diagnosis. It may raise Spent."""
        if self.meter.is_spent:
            raise Spent
        return self.judge(case, outcome, **how)

    def expected(self, case: Case, draw: Draw | None) -> Expected:
        """Takes over the graph that planned the case."""
        return Expected(case, self.conditions.contract, draw.graphs.pop() if draw and draw.graphs else None)

    def examine(self, case: Case, expected: Expected | None = None) -> list[Judgement]:
        """The screen's judgements of `case` and its next steps, up to the first that fails."""
        judgements = [self._judged(case, None, expected)]
        free = set(self.kernel.arguments) - set(self.conditions.fixed) - set(self.kernel.bound)
        while case.state == USUAL and not (judgements[-1].problems or judgements[-1].outcome.skipped):
            step = case.operator.sampling.next_step(case, judgements[-1].outcome.outputs)
            # It may change only options that the kernel takes and the user has not fixed.
            if not step or any(x != case.options[n] for n, x in step.options.items() if n not in free):
                break
            judgements.append(self._judged(case := step, None, None))
        return judgements

    def reexamine(self, case: Case, usual: Digests, expected: Expected | None = None) -> Judgement:
        """A case in another layout or state. Results with the bits of the `usual` ones get no scores."""
        if not (case.state.earlier or (case.state.order == "changed" and self.kernel.stateful)):
            return self._judged(case, usual, expected)
        alone = State(case.state.mode, case.state.frozen)
        own, reason = references_own(case, self.conditions.device), CHANGES_RESULTS
        if raised := own.exception or own.skipped:
            # A reference whose state has a batch's size takes no other.
            reason = REFERENCE_RAISES if case.state.other else f"the reference's {raised[:120]}"
        elif own.digests() == references_own(case, own.device, alone).digests():
            return self._judged(case, usual, expected)
        elif case.state.earlier:  # the earlier calls rightly change the results. Only a row is traced whole.
            return self._judged(case, None, None)
        return Judgement(case, self.conditions.contract, Outcome(skipped=reason))

    def rules_out(self, state: State) -> bool:
        """Whether `mutates` lets the kernel overwrite what a call in that state would need."""
        mutates = set(self.conditions.mutates)
        if state.order == "again":  # forward may have saved any of these; each backward gets its own upstream
            return any(not name.startswith(GRADIENT) for name in mutates)
        return state.order in OVERLAPPING and WORKSPACE in mutates

    def _judged(self, case: Case, usual: Digests | None, expected: Expected | None) -> Judgement:
        outcome = self.run(case, self.compilations.may_compile(case))
        as_run = (outcome.culprit or case).with_configs(outcome.tuning.ran)
        is_plain = not (outcome.problems or outcome.skipped or outcome.others)
        if usual and is_plain and _is_settled(case, outcome, usual):
            judgement = Judgement(as_run, self.conditions.contract, outcome)
        else:
            judgement = self.judge(as_run, outcome, expected=None if outcome.culprit else expected)
        self.meter.first_case = self.meter.first_case or judgement.work
        if self._isolated and self.conditions.device == "cpu" and self._may_have_corrupted(judgement):
            was_used = len(self._isolated.survived) > 1
            self._isolated.close()
            if was_used and judgement.problems:  # the damage may be an earlier call's, which was right itself
                return self._judged(case, usual, expected)
        self._unless_by_chance(judgement)
        self.compilations.enter(case, outcome)
        self.compilations.has_failed |= bool(judgement.problems)
        return judgement

    def _unless_by_chance(self, judgement: Judgement) -> None:
        """A failure of the typical-error test stands only if it recurs on fresh values."""
        case = judgement.case
        doubted = {name for name, score in judgement.scores.items() if score.is_atypical}
        for attempt in range(1, _FRESH + 1):
            if not doubted or not case.recipe:
                return
            fresh = build(case.operator, replace(case.recipe, seed=case.recipe.seed + attempt))
            doubted -= {problem.subject for problem in self.judge(fresh).problems}
        for name in doubted:
            judgement.scores[name].typical = None
            judgement.scores[name].aside = "it failed once, but not on fresh values"

    def _again(self, ranks: Sequence[int], case: Case) -> Outcome:
        """The work is that of the traces which read its result, too."""
        self.meter.work += 4 * (_CALL + _AN_ELEMENT * case.elements)
        outcome = self._runner(case, True)
        return next((each for each in outcome.others if ranks and ranks[0] in each.ranks), outcome)

    def _excused(self, case: Case, outcome: Outcome) -> Outcome:
        """What no user could miss is a skip, unless it leaves this process unable to go on."""
        loud = next((each for each in outcome.problems if each.cause in ("exception", *FATAL)), None)
        if not loud or (outcome.broke_device and not self._isolated):
            return outcome
        reason = loud.message.partition("\n")[0]
        where = in_words(case) or "at an unusual size"
        warning = f"{WARNING}{where}, {reason}" if loud.cause in FATAL else None
        return Outcome(skipped=reason, warning=warning, compilation=outcome.compilation)

    def _may_have_corrupted(self, judgement: Judgement) -> bool:
        """The search goes on past known faults, and what they damage must not fail a later case.

        One that is known to crash may also return right results. Wrong values in half precision are left
        out: most cases have them, from sums kept in that format. So are those of compiled code, which a fresh
        worker would take many seconds to build again.
        """
        if any("crash" in fault.causes and fault.could_show(judgement) for fault in self.known):
            return True
        values_count = judgement.case.storage.precision >= 24 and not judgement.outcome.compilation
        is_wrong = any(values_count or each.cause != "value" for each in judgement.problems)
        return bool(is_wrong and self.kernel.reference and self.kernel.reference.isolate)

    def _save(self, path: Path, case: Case) -> None:
        casefiles.save(path, casefiles.Recording(case, self.conditions, None, self.kernel.name, {}))


def _unless_like_the_example(case: Case, outcome: Outcome) -> Outcome:
    """A kernel that refuses other sizes or layouts than its example's has stated a limit."""
    shapes = case.operator.sampling.shapes
    is_resized = any(each.shape != shapes.get(name, each.shape) for name, each in case.inputs.items())
    if not (shapes and case.is_drawn and (is_resized or case.strided or case.operator.sampling.structured)):
        return replace(outcome, is_refused=False)
    return Outcome(skipped=outcome.exception, is_refused=True, compilation=outcome.compilation)


def _is_settled(case: Case, outcome: Outcome, usual: Digests) -> bool:
    """A kernel may return more or fewer things without gradients. No user could miss that: it is a skip."""
    gradients = {GRADIENT + name for name in case.differentiated}
    wanted = {name for name in usual if case.direction(name) == "forward" or name in gradients}
    found = outcome.digests()
    if case.state != USUAL and any(case.direction(name) == "forward" for name in wanted ^ found.keys()):
        outcome.skipped = f"the kernel returned {', '.join(found) or 'nothing'}"
    return bool(outcome.skipped) or found == {name: usual[name] for name in wanted}


def confirmed(judgement: Judgement) -> Judgement:
    """With mpmath's word on a wrong value, and the whole timeout for a hang."""
    outcome = judgement.outcome
    if judgement.is_only_atypical:  # figures that are pooled in float64, far from its own error
        return judgement
    return judge(judgement.case, outcome.retry() if outcome.retry else outcome, judgement.contract)
