"""`ulpcheck.watch`: judging every call of a training step, or of every Nth step of a run."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ContextDecorator, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from ulpcheck.errors import BadType, BadValue, warn
from ulpcheck.oracles.contracts import Contract
from ulpcheck.props.process.internals import WATCHING
from ulpcheck.props.watching.calls import CallJudge
from ulpcheck.props.watching.modules import Kernels, References
from ulpcheck.props.watching.watcher import Watcher
from ulpcheck.report.environment import environment
from ulpcheck.report.model import Report
from ulpcheck.report.results import STEP, Run, Shard
from ulpcheck.tools.watch_log import Log


def watch(
    model: torch.nn.Module | None = None,
    references: References | None = None,
    *,
    contract: str | Contract = "standard",
    every: int = 1,
) -> "Watch":
    """Judges each call that torch makes inside the block, on the inputs that it really had.

        with ulpcheck.watch(model, references={FusedNorm: plain_norm}) as report:
            model(batch).loss.backward()
            optimizer.step()

    Args:
        model: gives the modules their paths.
        references: for a class of module, a function of the module and then of `forward`'s arguments. Such a
            module is judged as one kernel, whatever is inside it.
        contract: as in `verify`.
        every: for a loop that enters the same `watch` once for each step. Only steps 0, `every`,
            2 * `every` and so on are watched, and one report holds them all.

    The report is filled in when the block ends. A wrong call is in its `failures`, and nothing is raised.
    Whatever could not be judged is named in an `UncheckedWarning`.
    """
    if model is not None and not isinstance(model, torch.nn.Module):
        raise BadType(f"watch takes a torch.nn.Module or nothing, not a {type(model).__name__}")
    references = {} if references is None else references
    pairs: Any = references.items() if isinstance(references, Mapping) else [(None, None)]
    if not all(isinstance(k, type) and issubclass(k, torch.nn.Module) and callable(v) for k, v in pairs):
        raise BadType("references maps classes of modules to functions, as in {FusedNorm: plain_norm}")
    if type(every) is not int or every < 1:
        raise BadValue(f"every must be a whole number of steps, 1 or more; not {every!r}")
    return Watch(model, references, Contract.named(contract), every)


class Watch(ContextDecorator):
    """Each `with` block is one step. `step` is the next one's number, which a resumed run may set."""

    def __init__(
        self, model: torch.nn.Module | None, references: References, contract: Contract, every: int
    ) -> None:
        self.step, self.report = 0, Report(0, [], {})
        self._model, self._references, self._contract, self._every = model, references, contract, every
        self._log = Log(Run(STEP, "watch", "", "cpu", contract.name, [], []))
        self._judge, self._warned = CallJudge(), set[object]()
        self._block: AbstractContextManager[None] | None = None

    def __enter__(self) -> Report:
        if self._block:
            raise BadValue("this watch is already inside a step; enter it once for each step")
        block = nullcontext() if self.step % self._every else self._watched()
        block.__enter__()
        self._block = block
        return self.report

    def __exit__(self, *exception: Any) -> None:
        block, self._block, self.step = self._block, None, self.step + 1
        assert block is not None
        block.__exit__(*exception)
        if exception[0] is None and self.report.runs:
            self._warn(self.report.runs[0])

    @contextmanager
    def _watched(self) -> Iterator[None]:
        log = self._log
        log.step = self.step
        if WATCHING.loss:  # the step still runs
            self.report.runs = [replace(log.run, doubt=WATCHING.loss)]
            yield
            return
        watcher = Watcher(self._contract, log.hear, self._judge)
        kernels = Kernels(watcher, self._references)
        try:
            with watcher.watching(self._model, kernels.attach):
                yield
        except BaseException:
            log.run.doubt = "an exception ended the block"
            raise
        finally:
            self._publish(log.written_up(kernels, watcher.origins, self._every > 1 or log.step > 0))

    def _publish(self, run: Run) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank, count = torch.distributed.get_rank(), torch.distributed.get_world_size()
            self.report.shard, run.kernel = Shard(rank + 1, count, "watch"), f"rank {rank}"
            for finding in run.findings:
                finding.message = f"rank {rank}: {finding.message}"
        self.report.runs, self.report.environment = [run], environment(run.device)

    def _warn(self, run: Run) -> None:
        """Only if this step left out something that no earlier one did."""
        kinds = {*filter(None, [run.doubt]), *run.notes, *(each.call for each in run.unjudged)}
        if not kinds <= self._warned:
            self._warned |= kinds
            warn("the step", [*filter(None, [run.doubt]), *run.warnings], 2)
