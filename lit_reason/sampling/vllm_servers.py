"""The servers behind the vLLM sampler. Someone else's are put back as they were, and our own are started and ended."""

import logging
import os
import shutil
import socket
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from lit_reason.client.replicas import Replicas
from lit_reason.errors import UserError, require
from lit_reason.exiting import ExitOnSignals
from lit_reason.model.policy import Policy
from lit_reason.model.saving import naming_write_errors
from lit_reason.ranks import Ranks
from lit_reason.sampling.sampler import Workload
from lit_reason.sampling.vllm_control import Control
from lit_reason.sampling.vllm_launch import Launch, Needs, trainers_gpu
from lit_reason.sampling.vllm_process import Processes, Server, ServerDied
from lit_reason.sampling.vllm_weights import Version

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_STARTS = 3  # of a server that dies, for one piece of work


class Servers:
    """The replicas that a rank samples from. Of the ranks that share them, the leader sends the weights."""

    replicas: Replicas
    folder: Path  # where the weights are handed over
    leader = 0

    @property
    def leads(self) -> bool:
        return Ranks().rank == self.leader

    def lead(self, work: Callable[[], Result], ranks: Ranks | None = None) -> Result:
        """On every rank: the result of its leader's work, or any leader's error. With `ranks`, a signal stops it."""
        ranks = ranks or Ranks()
        results: list[Any] = ranks.map(lambda _: [work() if self.leads else None], range(ranks.size))
        return results[self.leader]

    def each(self, work: Callable[[Control], Result], urls: Iterable[str] | None = None) -> dict[str, Result]:
        controls = [Control(self.replicas, url) for url in (self.replicas.urls if urls is None else urls)]
        with ThreadPoolExecutor(len(self.replicas.urls)) as threads:
            return {control.url: result for control, result in zip(controls, threads.map(work, controls), strict=True)}

    def each_alive(self, work: Callable[[Control], Result]) -> dict[str, Result]:
        """A server of ours that has died is left out, and does not keep the others from the work."""
        return self.each(work)

    def connect(self) -> None:
        """Refuse what cannot work, before any weights are loaded."""

    def open(self, policy: Policy, workload: Workload) -> None:
        """All ranks call this together, before each version."""

    def expect(self, version: Version) -> None:
        """This version is about to be sent."""

    def surviving(self, work: Callable[[], Result], waiting: Callable[[], None], version: Version | None) -> Result:
        """The result of `work`. A server of ours that dies is started again and gets `version`, and the work is redone.

        `waiting` is called during a start, and raises to cancel it.
        """
        return work()

    def close(self) -> None:
        """It may follow an error on this rank alone, so it waits for no other."""


class Borrowed(Servers):
    def __init__(self, replicas: Replicas, folder: Path) -> None:
        self.replicas = replicas
        self.folder = folder
        self._adapters: set[str] = set()
        self._replaced = False
        self._signals = ExitOnSignals()  # so that the server is put back

    def connect(self) -> None:
        self.each(Control.check_release)
        self.each(Control.settings)

    def expect(self, version: Version) -> None:
        self._adapters |= {version.name} if version.adapter else set()
        self._replaced |= not version.adapter
        self._signals.start()

    def close(self) -> None:
        adapters, self._adapters = self._adapters, set()
        replaced, self._replaced = self._replaced, False
        try:
            if self.leads and (adapters or replaced):
                self.each(lambda control: control.restore(adapters, replaced))
        except RuntimeError:  # no thread starts while Python exits
            log.warning("vLLM was still in use when Python ended, and may hold this run's weights: restart it.")
        finally:
            self._signals.stop()


class Owned(Servers):
    """Each node has its own, on its loopback address, so nodes need not share a folder for the weights."""

    def __init__(self, launch: Launch, parent: Path, concurrency: int, timeout: float, patience: float) -> None:
        self.launch = launch
        self.parent = parent
        self._pace = (concurrency, timeout, patience)
        self._running: tuple[Needs, Processes] | None = None

    def open(self, policy: Policy, workload: Workload) -> None:
        needs = Needs.of(policy, workload.longest(), workload.learns)
        ranks = workload.ranks
        if self._running and self._running[0].cover(needs):
            return
        self.close()
        ranks.gather(None)  # any earlier servers have left the GPUs
        here = socket.gethostname(), os.environ.get("GROUP_RANK")
        nodes, gpus = zip(*ranks.gather((here, trainers_gpu(policy, workload.learns))), strict=True)
        self.leader = nodes.index(here)

        def planned() -> tuple[Path, list[Server]]:
            folder = self.parent / f"lit-reason-{uuid.uuid4().hex}"
            log_file = (workload.folder or folder) / (f"vllm-rank{self.leader}.log" if self.leader else "vllm.log")
            trainers = [gpu for node, gpu in zip(nodes, gpus, strict=True) if gpu and node == here]
            servers = self.launch.servers(policy, needs, trainers, log_file)
            with naming_write_errors(folder, "set --sampler.folder"):
                folder.mkdir(mode=0o700, parents=True)
                log_file.parent.mkdir(parents=True, exist_ok=True)
            return folder, servers

        self.folder, servers = self.lead(planned)
        processes = Processes(servers, self.folder, timeout=self._pace[1])
        self.replicas = Replicas([server.url for server in servers], *self._pace)
        self._running = (needs, processes)
        self.replicas.watch = processes.watch
        self.lead(
            lambda: self.surviving(lambda: self.each(Control.check_release), ranks.cancel_if_signalled, None), ranks
        )

    def lead(self, work: Callable[[], Result], ranks: Ranks | None = None) -> Result:
        if self._running and self.leads:
            self._running[1].refresh()
        return super().lead(work, ranks)

    def each_alive(self, work: Callable[[Control], Result]) -> dict[str, Result]:
        assert self._running
        return self.each(work, [f"{url}/v1" for url in self._running[1].watch_the_living()])

    def surviving(self, work: Callable[[], Result], waiting: Callable[[], None], version: Version | None) -> Result:
        assert self._running
        processes = self._running[1]
        tries = 0
        while True:
            # Stop the other ranks from starting the servers again for a run that is over.
            require(
                self.folder.is_dir(),
                f"{self.folder} is gone, because a rank has ended or someone deleted it: run the command again",
            )
            try:
                with processes.locked(waiting):
                    urls = processes.revive(waiting)
                    if version:
                        self.each(lambda control: control.serve(version), [f"{url}/v1" for url in urls])
                return work()
            except ServerDied as death:
                if (tries := tries + 1) == _STARTS:
                    raise UserError(f"after {_STARTS} tries, {death}") from death
                waiting()  # a signal that was sent to the whole job has ended the server too

    def close(self) -> None:
        if self._running:
            (_, processes), self._running = self._running, None
            if self.leads:  # first, so that no other rank takes the stop for a death
                shutil.rmtree(self.folder, ignore_errors=True)
            processes.stop()
