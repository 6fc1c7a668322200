"""Several trainer ranks at one server: the first sends the weights, and its failure is a failure on all."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed

from lit_reason.errors import UserError

Result = TypeVar("Result")


def is_first_rank() -> bool:
    return not distributed.is_initialized() or distributed.get_rank() == 0


def on_first_rank(work: Callable[[], Result]) -> Result:
    """Every rank gets the result, or the same UserError."""
    if not distributed.is_initialized():
        return work()
    outcome: list[Any] = [None, None]
    if is_first_rank():
        try:
            outcome[0] = work()
        except UserError as error:
            outcome[1] = str(error)
    distributed.broadcast_object_list(outcome, 0)
    if outcome[1] is not None:
        raise UserError(outcome[1])
    return outcome[0]
