"""The processes that tools start, told from all others by a mark among their environment variables.

A process hands its variables down. So the mark is still there when its parent has died, or it has left its session.
"""

import contextvars
import functools
import inspect
import os
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from subprocess import Popen
from typing import Any

import psutil

Processes = set[psutil.Process]

_VARIABLE = "LIT_REASON_TOOL_CALL"
_SECONDS_TO_START = 10.0
_SECONDS_TO_END = 1.0
_SECONDS_BETWEEN_LOOKS = 0.05
_POLL_SECONDS = 0.01
_MOST_LOOKS = 10  # a process that we may not signal could start others for ever

_call = contextvars.ContextVar["Call | None"]("call", default=None)
_has_marked = threading.Event()  # most tools start nothing, which spares reading every process


class Call:
    """One call of the user's code. Its mark begins with `family`."""

    def __init__(self, family: str) -> None:
        _mark_from_now_on()
        _follow_into_threads()
        self.mark = family + uuid.uuid4().hex
        self.may_start = True
        self.starting = threading.Lock()

    def enter(self) -> None:
        """What this thread starts is now the call's, also through a task, a thread or an executor."""
        _call.set(self)

    def forbid_starts(self) -> None:
        """It waits for a start that is under way, so that a later look finds that process."""
        self.may_start = False
        if self.starting.acquire(timeout=_SECONDS_TO_START):
            self.starting.release()


@functools.cache
def _mark_from_now_on() -> None:
    """No system gives a thread variables of its own, so Python's ways to start a process add the mark in a call."""
    start, system = Popen.__init__, os.system
    signature = inspect.signature(start)

    @functools.wraps(start)
    def marked_start(*args: Any, **kwargs: Any) -> None:
        if not (call := _call.get()):
            return start(*args, **kwargs)
        given = signature.bind(*args, **kwargs)
        variables = given.arguments.get("env")
        given.arguments["env"] = {**(os.environ if variables is None else variables), _VARIABLE: call.mark}
        _has_marked.set()
        with call.starting:
            if not call.may_start:
                raise RuntimeError("this call of a tool has been ended, so it may start no process")
            start(*given.args, **given.kwargs)

    @functools.wraps(system)
    def marked_system(command: Any) -> int:
        if not _call.get():
            return system(command)
        status = Popen(os.fspath(command), shell=True, close_fds=False).wait()
        return status << 8 if status >= 0 else -status

    def before_fork() -> None:
        if _call.get():
            _has_marked.set()

    def mark_fork() -> None:
        if call := _call.get():
            os.environ[_VARIABLE] = call.mark

    Popen.__init__ = marked_start  # type: ignore[method-assign]
    marked_system.__module__ = "os"  # where pickle looks for it, as in `pool.map(os.system, commands)`
    os.system = marked_system
    os.register_at_fork(before=before_fork, after_in_child=mark_fork)


@functools.cache
def _follow_into_threads() -> None:
    """Only tasks inherit a context by themselves."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start_in_call(thread: threading.Thread) -> None:
        if _call.get():
            vars(thread)["run"] = functools.partial(contextvars.copy_context().run, thread.run)
        start(thread)

    def submit_in_call(executor: ThreadPoolExecutor, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if not _call.get():
            return submit(executor, *args, **kwargs)
        # The work is the call's. The executor's thread is not, as it may serve other code next.
        return contextvars.Context().run(submit, executor, contextvars.copy_context().run, *args, **kwargs)

    threading.Thread.start = start_in_call  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_in_call  # type: ignore[method-assign, assignment]


def marked(*beginnings: str) -> Processes:
    """Those whose mark begins with one of these."""
    found = set()
    for number in psutil.pids() if _has_marked.is_set() else ():
        with suppress(psutil.Error, OSError):
            if (process := psutil.Process(number)).environ().get(_VARIABLE, "").startswith(beginnings):
                found.add(process)
    return found


def children_of(thread: threading.Thread) -> Processes:
    """A fork shows no mark until it runs another program. Only Linux tells a thread's children, and while it lives."""
    found = set()
    with suppress(OSError):
        numbers = Path(f"/proc/self/task/{thread.native_id}/children").read_text().split()
        for number in numbers if thread.is_alive() else ():  # or else its id may be another's by now
            with suppress(psutil.Error):
                found.add(psutil.Process(int(number)))
    return found


def end(processes: Processes) -> None:
    """With their descendants. Each may clean up first, as a client of Docker must."""
    family = set(processes)
    for process in processes:
        with suppress(psutil.Error):
            family.update(process.children(recursive=True))
    for send in (psutil.Process.terminate, psutil.Process.kill):
        for process in family:
            with suppress(psutil.Error):
                send(process)
        deadline = time.monotonic() + _SECONDS_TO_END
        while any(map(_runs, family)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    psutil.wait_procs(family, 0)  # our own children would stay as zombies


def _runs(process: psutil.Process) -> bool:
    """An orphan may stay a zombie for long, as nothing in a container need collect it."""
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def end_all(look: Callable[[], Processes]) -> None:
    """Until a look finds nothing new, as a process may start another while it is being ended."""
    ended: Processes = set()
    for _ in range(_MOST_LOOKS):
        if _has_marked.is_set():  # a program that is still being loaded shows no variables
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if not (found := look() - ended):
            return
        end(found)
        ended |= found
