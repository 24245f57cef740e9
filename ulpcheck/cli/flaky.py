"""`ulpcheck flaky`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from ulpcheck import settings
from ulpcheck.cli import options
from ulpcheck.errors import BadValue

if TYPE_CHECKING:
    from ulpcheck.props.cases.case import Case
    from ulpcheck.props.search.examiner import Examiner
    from ulpcheck.tools.flaky import Repeats, Seeds

T = TypeVar("T")

_REPEATS, _REPEATS_AFTER_SEEDS = 1000, 20


@options.with_search
def flaky(
    subject: Annotated[str, typer.Argument(metavar="TOKEN_OR_FILE_OR_OP", help="An operator needs --seeds.")],
    kernel: options.KernelOption = None,
    repeats: Annotated[
        int | None, typer.Option(min=2, help="Identical calls: by default 1000, or 20 after --seeds.")
    ] = None,
    seeds: Annotated[
        str | None,
        typer.Option("--seeds", metavar="FIRST..LAST", help="Search once with each of these seeds."),
    ] = None,
    device: options.OtherDeviceOption = None,
    operator: options.OperatorOption = None,
    *,
    search: options.SearchOptions,
) -> None:
    """Measure how often a case fails, or a range of seeds, and whether identical calls agree."""
    from ulpcheck.props import operators
    from ulpcheck.props.process import worker
    from ulpcheck.props.search.budget import Budget
    from ulpcheck.props.search.examiner import Examiner
    from ulpcheck.runs import audit
    from ulpcheck.tools import replay
    from ulpcheck.tools.flaky import Seeds

    if seeds is None:
        if subject in operators.built_in():
            raise BadValue(f"for an operator, name the seeds, as in: ulpcheck flaky {subject} --seeds 0..19")
        if replace(search, examples=search.examples or None) != options.SearchOptions():
            raise BadValue("a case has its own settings; give it only --kernel, --device and --repeats")
        recording, function = options.opened(subject, operator, kernel)
        found = _repeat(replay.examiner(recording, function, device), recording.case, repeats or _REPEATS)
        options.say("\n".join(map(str, filter(None, [found.first_failure, found.tally, found.determinism]))))
        raise typer.Exit(options.EXIT_STATUS[found.tally.verdict])

    span = _seeds(seeds)
    keywords: dict[str, Any] = search.keywords() | {"device": device or "cpu"}
    planned = audit.plan([subject], kernel, options.dtypes(search.dtype) or [None], **keywords)
    runs = Seeds(planned, Budget(settings.chosen_examples(search.examples)))
    with worker.shared():
        _each(runs.add, span)
        _print_seeds(runs)
        job, case = runs.typical_case()
        found = _repeat(Examiner(job.kernel, job.conditions), case, repeats or _REPEATS_AFTER_SEEDS)
    options.say(
        f"on {'the first failing' if runs.failing else 'the largest boundary'} case, {found.determinism}"
    )
    raise typer.Exit(options.EXIT_STATUS[runs.tally.verdict])


def _print_seeds(runs: "Seeds") -> None:
    if runs.failing:
        options.say(runs.failing[0].failures[0].message)
        options.say(f"failing seeds: {', '.join(str(each.seed) for each in runs.failing)}")
    options.say(runs.tally)


def _repeat(opened: AbstractContextManager["Examiner"], case: "Case", count: int) -> "Repeats":
    from ulpcheck.tools.flaky import Repeats

    found = Repeats()
    with opened as examiner:
        found.add(examiner, case)
        _each(lambda _: found.add(examiner, case), range(count - 1))
    return found


def _each(trial: Callable[[T], None], items: Sequence[T]) -> None:
    """Ctrl-C keeps the trials so far."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    with suppress(KeyboardInterrupt):
        for item in track(items, "", console=console, transient=True, disable=not console.is_terminal):
            trial(item)


def _seeds(text: str) -> range:
    with suppress(ValueError):
        if (span := options.span(text)) and span.start >= 0 and span.stop < 2**63:
            return span
    raise BadValue(f"--seeds takes the first and the last, such as 0..19; not {text!r}")
