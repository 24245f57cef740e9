"""Messages between rank 0 of a process group and each other rank.

They have gloo connections of their own, one to a rank, which outlast a collective that is left half done.
"""

import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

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
        super().__init__(
            f"rank {rank} {'did not answer within the timeout' if is_late else 'died or gave up'}"
        )
        self.rank, self.is_late = rank, is_late


class Raised(NamedTuple):
    """An exception on its way to other ranks, which may be unable to rebuild the one itself."""

    kind: type[Exception]
    words: str

    @staticmethod
    def of(error: Exception, lead: str = "") -> "Raised":
        if isinstance(error, MISUSE):
            return Raised(BadType if isinstance(error, BadType) else BadValue, f"{lead}{error}")
        return Raised(RuntimeError, f"{lead}{type(error).__name__}: {error}")

    def again(self) -> Exception:
        return self.kind(self.words)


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
        self._begin("send", torch.tensor([len(data)], device="cpu"))(seconds)
        self._begin("send", data)(_IDLE)

    def listen(self) -> Callable[[float], Any]:
        """Gives the function that waits up to so many seconds for the next message."""
        wait = self._begin("recv", size := torch.tensor([0], device="cpu"))

        def received(seconds: float) -> Any:
            wait(seconds)
            data = bytearray(int(size))
            self._begin("recv", torch.frombuffer(data, dtype=torch.uint8))(_IDLE)
            return pickle.loads(data)

        return received

    def _begin(self, action: str, tensor: torch.Tensor) -> Callable[[float], None]:
        works = []
        with suppress(RuntimeError):
            works += [getattr(self._gloo, action)([tensor], self._peer, 0)] if self._gloo else []

        def wait(seconds: float) -> None:
            start = time.monotonic()
            with suppress(RuntimeError):
                if works and works.pop().wait(timedelta(seconds=max(seconds, 0.1))):
                    return
            self.close()
            raise Lost(self.rank, time.monotonic() - start >= seconds)

        return wait


class Ranks:
    """Rank 0 has a link to each other rank, and each of those has one to rank 0."""

    def __init__(self, rank: int, links: Sequence[Link], timeout: float) -> None:
        self.rank, self.links, self.timeout = rank, links, timeout
        self.patience = _PATIENCE * timeout
        self.broken: str | None = None  # why the group cannot be used again

    def tell(self, value: Any) -> None:
        """A rank that is lost shows when its answer is due."""
        for link in self.links:
            with suppress(Lost):
                link.send(value)

    def answers(self, seconds: float = _IDLE) -> dict[int, Any]:
        """From each link, its message or the `Lost` that came instead."""
        end, found = time.monotonic() + seconds, {}
        for rank, received in [(link.rank, link.listen()) for link in self.links]:
            try:
                found[rank] = received(end - time.monotonic())
            except Lost as lost:
                found[rank] = lost
        return found

    def order(self) -> Any:
        """Rank 0's next message."""
        message = self.links[0].listen()(_IDLE)
        if isinstance(message, Raised):
            raise message.again()
        return message

    def agreed(self, compute: Callable[[], T], check: Callable[[list[T]], None] = lambda values: None) -> T:
        """Rank 0's result, once it has checked those of all. What one rank raises, all do."""
        if self.rank:
            try:
                self.links[0].send(compute())
            except Lost:
                raise
            except Exception as error:
                self.links[0].send(Raised.of(error, f"on rank {self.rank}: "))
                with suppress(Exception):
                    self.order()
                raise
            first: T = self.order()
            return first
        try:
            own = compute()
        finally:
            others = list(self.answers().values())
        for each in others:
            if isinstance(each, Raised | Lost):
                raise each.again() if isinstance(each, Raised) else each
        check([own, *others])
        self.tell(own)
        return own


@contextmanager
def connected(group: Any, timeout: float) -> Iterator[Ranks]:
    """Within it no collective waits for longer than `timeout`, and an error of rank 0's reaches all."""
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
    except Exception as error:
        if not rank:
            ranks.tell(Raised.of(error, "rank 0 ended the run: "))
        _part(ranks)
        raise
    else:
        _part(ranks)
    finally:
        for link in links:
            link.close()


def _part(ranks: Ranks) -> None:
    """Rank 0 closes last, since closing may discard a message that has not been read."""
    if not ranks.rank:
        ranks.answers(ranks.timeout)
        return
    with suppress(Lost):
        ranks.links[0].send(None, ranks.timeout)
