"""Messages between rank 0 of a process group and each other rank.

They have gloo connections of their own, one to a rank, which outlast a collective that is left half done.
The two ends take turns, and the other rank begins.
"""

import pickle
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ulpcheck.errors import MISUSE, BadType, BadValue
from ulpcheck.props.process import internals

T = TypeVar("T")

# Seconds for which a rank waits while another plans or judges. A process that dies is noticed at once.
_IDLE = 3600
# The share of the timeout after which a collective gives up. The rest is for saying so.
_PATIENCE = 0.8


class Lost(RuntimeError):
    """The rank at the other end died, or did not answer in time."""

    def __init__(self, rank: int, is_late: bool) -> None:
        fate = "did not answer within the timeout" if is_late else "died or gave up"
        super().__init__(f"rank {rank} {fate}")
        self.rank, self.is_late = rank, is_late


def portable(error: Exception, lead: str) -> Exception:
    """For other ranks, which may be unable to rebuild the exception itself."""
    if isinstance(error, MISUSE):
        return (BadType if isinstance(error, BadType) else BadValue)(f"{lead}{error}")
    return RuntimeError(f"{lead}{type(error).__name__}: {error}")


def raise_any(messages: Iterable[Any]) -> None:
    for each in messages:
        if isinstance(each, Exception):
            raise each


class Link:
    """One end of a connection to `rank`."""

    def __init__(self, store: Any, rank: int, timeout: float) -> None:
        self.rank, self._peer = rank, int(rank > 0)
        try:
            self._gloo: Any = dist.ProcessGroupGloo(store, 1 - self._peer, 2, timedelta(seconds=timeout))
        except RuntimeError as error:
            raise BadValue(
                f"rank {rank} was not reached within {timeout:g} seconds; every rank of the group must make "
                "this call. If one comes later, raise timeout="
            ) from error

    def close(self) -> None:
        self._gloo = None

    def send(self, value: Any, seconds: float = _IDLE) -> None:
        """`seconds` are for the other end to begin to listen."""
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        self._transfer("send", torch.tensor([len(data)], device="cpu"), seconds)
        self._transfer("send", data)

    def receive(self, seconds: float = _IDLE) -> Any:
        """The next message, or the `Lost` that came instead."""
        try:
            self._transfer("recv", size := torch.tensor([0], device="cpu"), seconds)
            self._transfer("recv", torch.frombuffer(data := bytearray(int(size)), dtype=torch.uint8))
        except Lost as lost:
            return lost
        return pickle.loads(data)

    def _transfer(self, action: str, tensor: torch.Tensor, seconds: float = _IDLE) -> None:
        start, limit = time.monotonic(), timedelta(seconds=max(seconds, 0.1))
        with suppress(RuntimeError):
            if self._gloo and getattr(self._gloo, action)([tensor], self._peer, 0).wait(limit):
                return
        self.close()
        raise Lost(self.rank, time.monotonic() - start >= seconds)


class Ranks:
    """Rank 0 has a link to each other rank, and each of those has one to rank 0."""

    def __init__(self, rank: int, links: Sequence[Link], timeout: float) -> None:
        self.rank, self.links, self.timeout = rank, links, timeout
        self.patience = _PATIENCE * timeout
        self.broken: str | None = None  # why the group cannot be used again
        self._may_tell = False

    def answers(self, seconds: float = _IDLE) -> list[Any]:
        """For rank 0. It listens to all at once, so that one that is late keeps no other waiting."""
        self._may_tell = True
        with ThreadPoolExecutor(len(self.links) or 1) as threads:
            return list(threads.map(lambda link: link.receive(seconds), self.links))

    def tell(self, value: Any) -> None:
        """For rank 0. Answers that it has not read are dropped. A lost rank shows when its next is due."""
        if not self._may_tell:
            self.answers(self.timeout)
        self._may_tell = False
        for link in self.links:
            with suppress(Lost):
                link.send(value)

    def ask(self, answer: Any = None, seconds: float = _IDLE) -> Any:
        """For the others: answers rank 0's last message, and gives its next."""
        self.links[0].send(answer, seconds)
        raise_any([message := self.links[0].receive()])
        return message

    def first(self, value: T) -> T:
        """For every rank: gives rank 0's value, or raises what another rank has raised."""
        if self.rank:
            return self.ask()  # type: ignore[no-any-return]
        raise_any(self.answers())
        self.tell(value)
        return value

    def part(self, error: Exception | None) -> None:
        """Closing may discard a message that has not been read, so each waits for a reply or for an end."""
        if self.rank:
            with suppress(Exception):
                self.ask(error)
            return
        if error:
            self.tell(error)
        self.answers(self.timeout)


@contextmanager
def connected(group: Any, timeout: float) -> Iterator[Ranks]:
    """Within it no collective waits for longer than `timeout`, and one rank's error reaches all."""
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise BadType(
            f"group must be a process group that this rank is in, as dist.group.WORLD; not {group!r}"
        )
    rank, store = group.rank(), internals.store_of(group)
    call = store.add(f"ulpcheck/calls of {rank}", 1)
    links = [
        Link(dist.PrefixStore(f"ulpcheck/{call}/{rank or other}", store), other, timeout)  # type: ignore[attr-defined]
        for other in ([0] if rank else range(1, group.size()))
    ]
    ranks = Ranks(rank, links, timeout)
    try:
        with internals.collectives_giving_up(timedelta(seconds=ranks.patience)):
            yield ranks
        ranks.part(None)
    except Exception as error:
        ranks.part(portable(error, f"on rank {rank}: " if rank else "rank 0 ended the run: "))
        raise
    finally:
        for link in links:
            link.close()
