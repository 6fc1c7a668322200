"""Work that is shared among ranks. One process is the case of one rank."""

import signal
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from torch import distributed

from lit_reason.errors import CleanStop, UserError

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Cancelled(Exception):
    """This rank drops its share, and goes on to tell the others."""


class Ranks:
    def __init__(self, group: distributed.ProcessGroup | None = None) -> None:
        self.group = group
        self.stop_signal = 0  # set by a signal handler, on this rank alone

    @property
    def rank(self) -> int:
        return distributed.get_rank() if distributed.is_initialized() else 0

    @property
    def size(self) -> int:
        return distributed.get_world_size() if distributed.is_initialized() else 1

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, group=self.group)
        return values

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def total(self, sums: Counter[str]) -> Counter[str]:
        """Each name's sum over the ranks, on every rank."""
        totals: Counter[str] = Counter()
        for part in self.gather(sums):
            totals.update(part)
        return totals

    def map(self, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
        """Each rank works on its share, and all get every result, in order.

        All stop here, in the same way, if any got a signal or its work raised a UserError or a CleanStop.
        """
        share, failure = [], None
        try:
            share = work(self.share(items))
        except _Cancelled:
            pass
        except (UserError, CleanStop) as error:
            if self.size == 1:
                raise
            failure = str(error), error.status if isinstance(error, CleanStop) else None
        shares, signals, failures = zip(*self.gather((share, self.stop_signal, failure)), strict=True)
        for message, status in filter(None, failures):
            raise UserError(message) if status is None else CleanStop(message, status)
        if number := next(filter(None, signals), 0):
            raise CleanStop(f"received {signal.Signals(number).name}", status=128 + number)
        return [shares[i % self.size][i // self.size] for i in range(len(items))]

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank works, and all get every result. They stop together, as in `map`."""
        return self.map(lambda _: [work()], range(self.size))

    def raise_if_signalled(self) -> None:
        self.each(lambda: None)

    @staticmethod
    def on_first(work: Callable[[], Result]) -> Result:
        """Only rank 0 works, and all get its result or its error. A signal is left for the next `map`."""
        return Ranks().map(lambda share: [work() for _ in share], [None])[0]

    @staticmethod
    def on_first_slowly(work: Callable[[], Result]) -> Result:
        """As `on_first`, for work that may outlast the half hour for which ranks otherwise wait."""
        group = distributed.new_group(timeout=timedelta(days=1)) if Ranks().size > 1 else None
        return Ranks(group).map(lambda share: [work() for _ in share], [None])[0]

    def cancel_if_signalled(self) -> None:
        """Call this often inside `map`'s work."""
        if self.stop_signal:
            raise _Cancelled
