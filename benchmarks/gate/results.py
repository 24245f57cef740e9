"""The gate's results as lines, as a table and as JSON."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from .processes import Result
from .subjects import CORRECT_PAIRS, RIGHT_OUTCOMES, SUBJECTS, name_of_copy

Results = Mapping[str, Result]
Conditions = dict[str, float]  # the seed and the caps


def is_right(name: str, result: Result) -> bool:
    return result.outcome == RIGHT_OUTCOMES[SUBJECTS[name].group]


def line(name: str, result: Result) -> str:
    first = result.message.partition("\n")[0]
    return f"{result.outcome:<12} {result.seconds:6.1f} s {result.gib:5.2f} GiB  {name}  {first}".rstrip()


def table(results: Results) -> str:
    lines = ["| Set | Should | Right | Of | The others | CPU seconds |", "|---|---|--:|--:|---|--:|"]
    for group, wanted in RIGHT_OUTCOMES.items():
        found = [each for name, each in results.items() if SUBJECTS[name].group == group]
        if found:
            counts = Counter(each.outcome for each in found)
            right = counts.pop(wanted, 0)
            others = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
            seconds = sum(each.seconds for each in found)
            lines.append(f"| {group} | {wanted} | {right} | {len(found)} | {others} | {seconds:.0f} |")
    # Only the correct pairs count here: a copy that fails beside a rejected original proves nothing.
    both = [
        is_right(name, result) and is_right(name_of_copy(name), results[name_of_copy(name)])
        for name, result in results.items()
        if SUBJECTS[name].group == CORRECT_PAIRS and name_of_copy(name) in results
    ]
    if both:
        lines.append(f"| Correct pairs with their copies | pass, and fail | {sum(both)} | {len(both)} | | |")
    return "\n".join(lines)


def changes(earlier: Results, results: Results) -> str:
    """The subjects of both runs whose outcomes differ, and the time that each run took for all of those."""
    shared = [name for name in results if name in earlier]
    lines = []
    for name in shared:
        before, now = earlier[name], results[name]
        if before.outcome != now.outcome:
            verdict = "better" if is_right(name, now) else "worse" if is_right(name, before) else "changed"
            lines.append(f"{verdict:<8} {name}: was {before.outcome}, is {now.outcome}")
    then, since = (sum(each[name].seconds for name in shared) for each in (earlier, results))
    summary = (
        f"{len(lines)} of {len(shared)} outcomes differ. CPU seconds: {then:.0f} before, {since:.0f} now."
    )
    return "\n".join([*sorted(lines), summary])


def save(path: Path, conditions: Conditions, results: Results) -> None:
    """By way of another file, so that an interrupted run leaves a whole one."""
    data = {"conditions": conditions, "results": {name: asdict(each) for name, each in results.items()}}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(data, indent=1) + "\n", "utf-8")
    partial.replace(path)


def load(path: Path) -> tuple[Conditions, dict[str, Result]]:
    data = json.loads(path.read_text("utf-8"))
    return data["conditions"], {name: Result(**each) for name, each in data["results"].items()}
