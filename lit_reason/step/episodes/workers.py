"""The threads in which tools and environments run, and the ending of those threads and of what they started."""

import asyncio
import atexit
import ctypes
import inspect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import psutil

from lit_reason.tasks.scoring import event_loop
from lit_reason.tasks.tool_use import Factory

Work = Callable[[], Any]  # plain or async

_SECONDS_TO_END = 1.0


class _Interrupt(BaseException):
    """Tools often catch every Exception."""


class _Thread(threading.Thread):
    """It is a daemon, as Python cannot interrupt a call that hangs outside the interpreter."""

    def __init__(self) -> None:
        super().__init__(name="lit-reason-tool", daemon=True)
        self.jobs: SimpleQueue[tuple[Work, Future[Any]] | None] = SimpleQueue()
        self.earlier_processes: set[psutil.Process] = set()  # that it had started before its latest job
        self._busy = False
        self._awaited: Future[Any] = Future()
        self.start()

    def run(self) -> None:
        with suppress(_Interrupt):
            while job := self.jobs.get():
                self._do(*job)

    def _do(self, work: Work, future: Future[Any]) -> None:
        self.earlier_processes = _processes_of(self)
        self._busy = True
        try:
            result = work()
            if inspect.isawaitable(result):
                self._awaited = asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, None), event_loop())
                result = self._awaited.result()
        except (Exception, SystemExit) as error:
            self._busy = False
            future.set_exception(error)
        else:
            self._busy = False
            future.set_result(result)

    def stop(self) -> set[psutil.Process]:
        """Gives the processes that it has started, which nothing can tell from others once it has ended."""
        processes = _processes_of(self)
        if self._busy:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(_Interrupt))
        self._awaited.cancel()
        self.jobs.put(None)
        return processes


class Worker:
    """Serves one episode at a time. Its environment is made once and stays in one thread, as a connection may need."""

    def __init__(self, factory: Factory | None) -> None:
        self.factory = factory
        self.environment: Any = None
        self.has_hung = False  # so its environment is in no known state
        self._thread = _Thread()
        self._processes: set[psutil.Process] = set()  # of its earlier threads

    def submit(self, work: Work) -> Future[Any]:
        self._thread.jobs.put((work, future := Future[Any]()))
        return future

    def give_up(self) -> None:
        """End a job that hangs, with the processes that it started. Later jobs get a new thread."""
        self.has_hung = True
        self._processes |= self._thread.earlier_processes
        _end(self._thread.stop() - self._processes)
        self._thread = _Thread()

    def stop(self) -> tuple[threading.Thread, set[psutil.Process]]:
        self.environment = None
        return self._thread, self._processes | self._thread.stop()


_idle: dict[Factory | None, list[Worker]] = {}
_workers: set[Worker] = set()
_keepers = 0  # the open blocks of `keeping_tools`


def take_worker(factory: Factory | None) -> Worker:
    worker = idle.pop() if (idle := _idle.get(factory)) else Worker(factory)
    _workers.add(worker)
    return worker


def release_worker(worker: Worker) -> None:
    if worker.has_hung:
        end_workers([worker])
    else:
        _idle.setdefault(worker.factory, []).append(worker)


def end_workers(workers: list[Worker]) -> None:
    stopped = [worker.stop() for worker in workers if worker in _workers]
    _workers.difference_update(workers)
    _end({process for _, processes in stopped for process in processes})
    for thread, _ in stopped:
        thread.join(_SECONDS_TO_END / len(stopped))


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
    if _keepers or not _workers:
        return
    _idle.clear()
    end_workers(list(_workers))
    if not event_loop.cache_info().currsize:  # nothing was async
        return
    loop_thread = asyncio.run_coroutine_threadsafe(_own_thread(), event_loop())
    with suppress(TimeoutError):  # an async tool may have blocked the loop
        _end(_processes_of(loop_thread.result(_SECONDS_TO_END)))


async def _own_thread() -> threading.Thread:
    return threading.current_thread()


def _processes_of(thread: threading.Thread) -> set[psutil.Process]:
    """Those that it has started itself. Only Linux tells."""
    found = set()
    with suppress(OSError):
        for number in Path(f"/proc/self/task/{thread.native_id}/children").read_text().split():
            with suppress(psutil.Error):
                found.add(psutil.Process(int(number)))
    return found


def _end(processes: set[psutil.Process]) -> None:
    """With their descendants. Each may clean up first, as a client of Docker must."""
    family = list(processes)
    for process in processes:
        with suppress(psutil.Error):
            family += process.children(recursive=True)
    for send in (psutil.Process.terminate, psutil.Process.kill):
        for process in family:
            with suppress(psutil.Error):
                send(process)
        _, family = psutil.wait_procs(family, _SECONDS_TO_END)
