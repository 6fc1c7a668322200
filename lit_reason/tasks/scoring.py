"""Running a user's scoring code: whatever goes wrong in it gets a message that names it, never a score."""

import asyncio
import functools
import inspect
import math
import multiprocessing
import signal
import threading
from collections.abc import Callable, Mapping
from multiprocessing.pool import ThreadPool
from typing import Any, NoReturn

from lit_reason.errors import UserError, require
from lit_reason.terminal import one_line

_starting_loop = threading.Lock()


class _TimeIsUp(BaseException):
    """Reward functions often turn every Exception into a 0."""


def call_guarded(name: str, timeout: float, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of a plain or an async function."""

    def call() -> Any:
        try:
            result = function(*args, **kwargs)
            if inspect.isawaitable(result):
                return asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, None), event_loop()).result()
            return result
        except (Exception, SystemExit) as error:
            raise UserError(f"the task {name} raised {one_line(repr(error), 300)}: mend it, or the data") from error

    try:
        if threading.current_thread() is threading.main_thread():
            return _under_alarm(call, timeout)
        with ThreadPool(1) as pool:  # its thread is a daemon, so a call that hangs does not hold up the exit
            return pool.apply_async(call).get(timeout)
    except (_TimeIsUp, multiprocessing.TimeoutError):
        cure = "mend it, or raise --task.timeout"
        raise UserError(f"the task {name} gave no score within {timeout:g} s: {cure}") from None


def checked_score(name: str, result: Any, pass_score: float) -> tuple[float, bool]:
    """The score, NaN for None, and whether it is correct. A dict is verl's, whose `acc` says what is correct."""
    value, acc = (result.get("score", ""), result.get("acc")) if isinstance(result, Mapping) else (result, None)
    if value is None:
        return math.nan, False
    for number in (value, 0 if acc is None else acc):
        require(
            hasattr(number, "__float__") and not getattr(number, "ndim", 0) and math.isfinite(number),
            f"the task {name} gave the score {one_line(repr(result), 80)}: return a finite number or None",
        )
    return float(value), bool(value >= pass_score if acc is None else acc >= 1)


def _under_alarm(call: Callable[[], Any], timeout: float) -> Any:
    """In the main thread, because some graders set alarms of their own, which no other thread may do."""
    rung = []

    def time_is_up(*_: object) -> NoReturn:
        rung.append(True)
        raise _TimeIsUp

    handler = signal.signal(signal.SIGALRM, time_is_up)
    earlier = signal.setitimer(signal.ITIMER_REAL, timeout, 1)
    # Such a grader cancels our alarm with its own, so a second one rings later.
    spare = threading.Timer(timeout + 1, signal.pthread_kill, (threading.get_ident(), signal.SIGALRM))
    spare.start()
    try:
        result = call()
    finally:
        spare.cancel()
        signal.setitimer(signal.ITIMER_REAL, *earlier)
        signal.signal(signal.SIGALRM, handler)
    if rung:  # a bare `except` has swallowed it, and made a score up
        raise _TimeIsUp
    return result


def event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, as a function's clients are bound to it, and in a thread, as a notebook has its own."""
    with _starting_loop:  # the first episodes all ask at once
        return _started_loop()


@functools.cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
