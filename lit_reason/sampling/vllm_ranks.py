"""Several trainer ranks at one server: the first sends the weights, and a failure on any is a failure on all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import distributed

from lit_reason.errors import UserError

Result = TypeVar("Result")


def is_first_rank() -> bool:
    return not distributed.is_initialized() or distributed.get_rank() == 0


@contextmanager
def failing_together() -> Iterator[None]:
    """All ranks leave the block together, and with the same UserError if any has one."""
    message = None
    try:
        yield
    except UserError as error:
        message = str(error)
        raise
    finally:
        if distributed.is_initialized():
            messages: list[Any] = [None] * distributed.get_world_size()
            distributed.all_gather_object(messages, message)
            if first := next(filter(None, messages), None):
                raise UserError(first)


def on_first_rank(work: Callable[[], Result]) -> Result:
    """Every rank gets the result."""
    with failing_together():
        results: list[Any] = [work() if is_first_rank() else None]
    if distributed.is_initialized():
        distributed.broadcast_object_list(results, 0)
    return results[0]
