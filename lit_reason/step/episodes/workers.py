"""The threads in which tools and environments run, and the ending of those threads and of what they started."""

import asyncio
import atexit
import ctypes
import inspect
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from lit_reason.exiting import ExitOnSignals
from lit_reason.step.episodes.generators import Generators, draw_from
from lit_reason.step.episodes.processes import Call, Processes, children_of, end, end_all, marked
from lit_reason.tasks.scoring import event_loop
from lit_reason.tasks.tool_use import Factory

Work = Callable[[], Any]  # plain or async

_SECONDS_TO_UNWIND = 1.0


class _Interrupt(BaseException):
    """Tools often catch every Exception."""


@dataclass(frozen=True)
class _Job:
    work: Work
    call: Call
    generators: Generators | None
    future: Future[Any] = field(default_factory=Future)


class _Thread(threading.Thread):
    """It is a daemon, as Python cannot interrupt a call that hangs outside the interpreter."""

    def __init__(self) -> None:
        super().__init__(name="lit-reason-tool", daemon=True)
        self.jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self.earlier_children: Processes = set()  # that it had started before its latest job
        self._last_children: Processes = set()
        self._busy = False
        self._is_stopping = False
        self._awaited: Future[Any] = Future()
        self.start()

    @property
    def children(self) -> Processes:
        return children_of(self) | self._last_children

    def run(self) -> None:
        try:
            with suppress(_Interrupt):
                while job := self.jobs.get():
                    self._do(job)
        finally:
            self._last_children = children_of(self)

    def _do(self, job: _Job) -> None:
        self.earlier_children = children_of(self)
        job.call.enter()
        draw_from(job.generators)
        self._busy = True
        if self._is_stopping:  # too early for it to be interrupted
            return
        try:
            result = job.work()
            if inspect.isawaitable(result):
                self._awaited = asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, None), event_loop())
                result = self._awaited.result()
        except (Exception, SystemExit) as error:
            self._busy = False
            job.future.set_exception(error)
        else:
            self._busy = False
            job.future.set_result(result)

    def stop(self) -> None:
        if self._is_stopping:  # its id may be another's by now
            return
        self._is_stopping = True
        if self._busy:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(_Interrupt))
        self._awaited.cancel()
        self.jobs.put(None)


class Worker:
    """Serves one episode at a time. Its environment is made once and stays in one thread, as a connection may need."""

    def __init__(self, factory: Factory | None) -> None:
        self.factory = factory
        self.environment: Any = None
        self.generators: Generators | None = None  # for its next jobs
        self.family = uuid.uuid4().hex  # how the marks of its processes begin
        self.threads = [_Thread()]  # all but the last were given up
        self.interrupted: list[Call] = []
        self._job: _Job | None = None

    @property
    def has_hung(self) -> bool:
        """So its environment is in no known state."""
        return len(self.threads) > 1

    def submit(self, work: Work) -> Future[Any]:
        self._job = _Job(work, Call(self.family), self.generators)
        self.threads[-1].jobs.put(self._job)
        return self._job.future

    def give_up(self) -> None:
        """End a job that hangs, with the processes that it started. Later jobs get a new thread."""
        assert self._job
        thread = self.threads[-1]
        processes = marked(self._job.call.mark) | (thread.children - thread.earlier_children)
        self.stop()
        end(processes)
        self.threads.append(_Thread())

    def stop(self) -> None:
        job, self._job = self._job, None
        if job and not job.future.done():
            self.interrupted.append(job.call)
        self.threads[-1].stop()


_idle: dict[Factory | None, list[Worker]] = {}
_workers: set[Worker] = set()
_keepers = 0  # the open blocks of `keeping_tools`
_signals = ExitOnSignals()
# A fork has none of their threads, and must not end their processes.
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_workers.clear)


def take_worker(factory: Factory | None) -> Worker:
    _signals.start()
    worker = idle.pop() if (idle := _idle.get(factory)) else Worker(factory)
    _workers.add(worker)
    return worker


def release_worker(worker: Worker) -> None:
    if worker.has_hung:
        end_workers([worker])
    else:
        _idle.setdefault(worker.factory, []).append(worker)


def end_workers(given: list[Worker]) -> None:
    """A call has a moment to clean up, for which it may start a process. After that it can start none."""
    if not (workers := _workers.intersection(given)):
        return

    def look() -> Processes:
        children = (thread.children for worker in workers for thread in worker.threads)
        return marked(*(worker.family for worker in workers)).union(*children)

    processes = look()
    for worker in workers:
        worker.stop()
        worker.environment = None
    end(processes)
    _wait_for(workers)
    for call in (call for worker in workers for call in worker.interrupted):
        call.forbid_starts()
    end_all(look)
    _wait_for(workers)  # one may have waited for a process that the first look missed
    _workers.difference_update(workers)


def _wait_for(workers: set[Worker]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_UNWIND
    for worker in workers:
        worker.threads[-1].join(max(deadline - time.monotonic(), 0))


@contextmanager
def keeping_tools() -> Iterator[None]:
    """They are closed when the outermost block ends, as a tool may count on a process that it started earlier."""
    global _keepers
    _keepers += 1
    try:
        yield
    finally:
        _keepers -= 1
        close_tools()


@atexit.register
def close_tools() -> None:
    """At the end of a run. Environments are made anew if another follows."""
    if not _keepers:
        _idle.clear()
        end_workers(list(_workers))
        _signals.stop()
    elif _workers:  # a stage of the run has put back the handlers that it found
        _signals.start()
