"""`ulpcheck.watch`: judging every call of a training step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ulpcheck.errors import BadType, warn
from ulpcheck.oracles.contracts import Contract
from ulpcheck.props.process.internals import WATCHING
from ulpcheck.props.watching.modules import Kernels
from ulpcheck.props.watching.watcher import Watcher
from ulpcheck.report.environment import environment
from ulpcheck.report.model import Report
from ulpcheck.report.results import STEP, Run, Shard
from ulpcheck.tools.watch_log import Log


@contextmanager
def watch(
    model: torch.nn.Module | None = None,
    references: Mapping[type[torch.nn.Module], Callable[..., Any]] | None = None,
    *,
    contract: str | Contract = "standard",
) -> Iterator[Report]:
    """Judges each call that torch makes inside the block, on the inputs that it really had.

        with ulpcheck.watch(model, references={FusedNorm: plain_norm}) as report:
            model(batch).loss.backward()
            optimizer.step()

    Args:
        model: gives the modules their paths.
        references: for a class of module, a function of the module and then of `forward`'s arguments. Such a
            module is judged as one kernel, whatever is inside it.
        contract: as in `verify`.

    The report is filled in when the block ends. A wrong call is in its `failures`, and nothing is raised.
    Whatever could not be judged is named in an `UncheckedWarning`.
    """
    _check(model, references := {} if references is None else references)
    report, log, chosen = Report(0, [], {}), Log(), Contract.named(contract)
    if WATCHING.loss:  # the step still runs
        report.runs = [Run(STEP, "watch", "", "cpu", chosen.name, [], [], doubt=WATCHING.loss)]
        yield report
        warn("the step", [WATCHING.loss], 2)
        return
    watcher, is_finished = Watcher(model, chosen, log), False
    try:
        with ExitStack() as undo:
            undo.callback(watcher.close)
            kernels = Kernels(watcher, references, undo)
            watcher.places.on_module = kernels.attach
            with watcher.watching(undo):
                yield report
                is_finished = True
    finally:
        run = log.written_up(chosen.name, kernels, watcher)
        run.doubt = run.doubt if is_finished else "an exception ended the block"
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank, count = torch.distributed.get_rank(), torch.distributed.get_world_size()
            report.shard, run.kernel = Shard(rank + 1, count, "watch"), f"rank {rank}"
            for finding in run.findings:
                finding.message = f"rank {rank}: {finding.message}"
        report.runs, report.environment = [run], environment(run.device)
    warn("the step", [*filter(None, [run.doubt]), *run.warnings], 2)


def _check(model: Any, references: Any) -> None:
    if model is not None and not isinstance(model, torch.nn.Module):
        raise BadType(f"watch takes a torch.nn.Module or nothing, not a {type(model).__name__}")
    pairs = references.items() if isinstance(references, Mapping) else [(None, None)]
    if not all(isinstance(k, type) and issubclass(k, torch.nn.Module) and callable(v) for k, v in pairs):
        raise BadType("references maps classes of modules to functions, as in {FusedNorm: plain_norm}")
