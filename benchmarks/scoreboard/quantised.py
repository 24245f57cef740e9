"""Scores the quantised zoo: python -m benchmarks.scoreboard.quantised [PATTERN ...]

The rival is the usual test of such kernels: a least ratio of signal to noise, on normal values.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from benchmarks.zoo import Entry
from benchmarks.zoo.quantised import CORRECT, FAULTY
from ulpcheck.oracles.contracts import STRICT
from ulpcheck.oracles.formats import Array
from ulpcheck.oracles.parts.blocks import Blocks
from ulpcheck.oracles.parts.rewriting import values_of
from ulpcheck.props import operators
from ulpcheck.props.cases.plan import Plan, Scenario
from ulpcheck.props.cases.values import WELL_MIXED, Stream
from ulpcheck.runs.jobs import jobs

from .scoring import DRAWS, SEEDS, USUAL_SIZES, rejecting_seeds
from .trials import Trial

# In decibels. torchao's tests of MX casts ask 20 of e4m3 and 14 of the rest. 40 is an error of 1%.
USUAL = {"e4m3": 20, "product": 40}
OTHERWISE = 14
_WHOLE = {"lacking -1": 0, "lacking -2": 0, "ragged": False}


class Score(NamedTuple):
    entry: Entry
    decibels: float
    seeds: set[int]

    @property
    def format(self) -> str:
        default = {"scaled_mm": "product", "quantize_nvfp4": "e2m1"}.get(self.entry.operator, "e4m3")
        return str(self.entry.settings["fixed"].get("format", default))

    @property
    def group(self) -> tuple[object, ...]:
        """Correct kernels of one group are about as noisy as each other."""
        return self.entry.operator, self.format, self.entry.settings["fixed"].get("stochastic")


def decibels(entry: Entry) -> float:
    """The least over whole blocks of normal values, at the scoreboard's usual sizes."""
    (job,) = jobs(operators.find(entry.operator), entry.kernel, dtype=entry.dtypes[0], **entry.settings)
    space, found = replace(job.space, nonfinite=False), []
    for width, rows in USUAL_SIZES[2:]:  # fewer elements give too noisy a ratio
        stream = Stream(width, "randn")
        for _ in range(DRAWS):
            drawn = Plan(space, Scenario(width, rows, WELL_MIXED, prefer=_WHOLE), stream.index).finish()
            signal, result = _compared(Trial(job, drawn.build(space.operator)))
            with np.errstate(all="ignore"):
                found.append(20 * np.log10(np.linalg.norm(signal) / np.linalg.norm(signal - result)))
    return float(np.nan_to_num(np.min(found), nan=-math.inf, neginf=-math.inf))


def _compared(trial: Trial) -> tuple[Array, Array]:
    """A product beside the exact one of its codes; or an input beside what its codes stand for."""
    case = trial.case
    if "scale" in case.tensors:  # such a test gives the right scale, and no stale one
        divisor = {"e5m2": 57344, None: 448 * 6}[case.options.get("format")]
        right = np.abs(case.tensors["input"]).max().astype(np.float32) / np.float32(divisor)
        scale = np.asarray(1 / right if case.options["inverse"] else right)
        trial = Trial(trial.job, case := replace(case, tensors=case.tensors | {"scale": scale}))
    found = {name: each.astype(np.float64) for name, each in (case.inputs | trial.outcome.outputs).items()}
    if "output" in found:
        return values_of([case.expected(STRICT)["output"]])[0], found["output"]
    scales = [found[name] for name in ("scales", "scale", "tensor_scale") if name in found]
    scales[-1] = 1 / scales[-1] if case.options["inverse"] else scales[-1]
    blocks = Blocks.of(found["input"].shape, case.options["block"])
    places = np.ix_(*(np.arange(n) // size for n, size in zip(*blocks, strict=True)))
    return found["input"], found["codes"] * math.prod(x[places] if x.ndim else x for x in scales)


def table(scores: Sequence[Score]) -> str:
    faulty, correct = ([each for each in scores if bool(each.entry.kind) == side] for side in (True, False))

    def tightest(score: Score) -> float:
        return min((each.decibels for each in correct if each.group == score.group), default=-math.inf)

    checks = {
        "Signal to noise, usual thresholds": lambda x: x.decibels < USUAL.get(x.format, OTHERWISE),
        "Signal to noise, 1 dB under the noisiest correct kernel": lambda x: x.decibels < tightest(x) - 1,
        "ulpcheck": lambda x: SEEDS[0] in x.seeds,
    }
    lines = [f"| Check | Faults caught, of {len(faulty)} | Correct kernels rejected, of {len(correct)} |"]
    lines.append("|---|--:|--:|")
    for name, rejects in checks.items():
        lines.append(f"| {name} | {sum(map(rejects, faulty))} | {sum(map(rejects, correct))} |")
    by_seed = ", ".join(str(sum(seed in each.seeds for each in faulty)) for seed in SEEDS)
    return "\n".join(
        [*lines, f"\nFaults that `verify` catches on seeds {SEEDS[0]} to {SEEDS[-1]}: {by_seed}"]
    )


def main(patterns: Sequence[str]) -> None:
    scores = []
    for entry in [*FAULTY.values(), *CORRECT.values()]:
        if any(fnmatchcase(entry.name, pattern) for pattern in patterns or ["*"]):
            scores.append(score := Score(entry, decibels(entry), rejecting_seeds(entry, entry.dtypes[0])))
            print(
                f"{entry.name}: {score.decibels:.1f} dB; {'rejected' if score.seeds else 'passed'}",
                flush=True,
            )
    if not scores:
        raise SystemExit("no kernel's name matches; a pattern looks like 'mx*'")
    print("\n" + table(scores))


if __name__ == "__main__":
    main(sys.argv[1:])
