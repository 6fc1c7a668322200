"""The vLLM processes of one node. Any of the node's ranks may find one dead, and start it again."""

import http.client
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from lit_reason.errors import UserError, require
from lit_reason.sampling import keeper
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
# The trainer's Python and its process group are not the server's. Expandable segments break vLLM's sleep.
_WITHHELD = re.compile(
    r"PYTHON(PATH|HOME)|(LOCAL_|NODE_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF|VLLM_(API_KEY|PORT)"
)
_ERROR = re.compile(r"(\b\w+(Error|Exception): |\berror: |Value error, |Engine core proc).*")
_NO_CAUSE = re.compile("WARNING|root cause|stack trace|EngineDeadError|validation errors? for")
_STARTED = re.compile(r"^\$ .*|Application startup complete.*", re.MULTILINE)


class ServerDied(UserError):
    """A server of ours that once answered has ended."""


@dataclass(frozen=True)
class Server:
    """How one replica is started."""

    command: list[str]
    variables: dict[str, str]
    port: int
    log: Path

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
        path = f"{Path(self.command[0]).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"  # for its compilers
        return {"VLLM_NO_USAGE_STATS": "1"} | inherited | {"PATH": path} | self.variables

    def answers(self) -> bool:
        connection = http.client.HTTPConnection(HOST, self.port, timeout=2)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def last_words(self) -> str:
        """The signal that ended it, or the error that the others follow from, or else the log's end."""
        text = self.log.read_text(errors="replace") if self.log.is_file() else ""
        lines = _STARTED.split(text)[-1].strip().splitlines()[-500:]
        causes = [found[0] for line in lines if (found := _ERROR.search(line)) and not _NO_CAUSE.search(line)]
        causes += [line for line in lines if line.startswith(keeper.SIGNALLED)]
        return one_line(causes[-1] if causes else "its log ends with: " + " ".join(lines[-2:]), 400)


class Processes:
    """Each server runs under a `keeper`, whose process id lies in `scratch` for every rank to read."""

    def __init__(self, servers: list[Server], scratch: Path, timeout: float) -> None:
        self.servers = servers
        self.scratch = scratch
        self.timeout = timeout
        self.lock = FileLock(scratch / "lock")
        self._keepers: dict[int, int] = {}  # by port
        # A keeper that has ended is not waited for until `stop`, so that no other process can get its id.
        self._children: list[subprocess.Popen[bytes]] = []

    def watch(self) -> None:
        for server in self.servers:
            if server.port in self._keepers and not _runs(self._keepers[server.port]):
                raise ServerDied(f"vLLM has ended ({server.last_words()}): see {server.log}")

    def watch_the_living(self) -> list[str]:
        """Their URLs. `watch` overlooks the others until the next `refresh`."""
        self._keepers = {port: pid for port, pid in self._keepers.items() if _runs(pid)}
        return [server.url for server in self.servers if server.port in self._keepers]

    def refresh(self) -> None:
        """Learn of the servers that other ranks have started."""
        with self.lock:
            self._keepers = {int(file.stem): int(file.read_text()) for file in self.scratch.glob("*.pid")}

    @contextmanager
    def locked(self, waiting: Callable[[], None]) -> Iterator[None]:
        """Keep calling `waiting` until the lock is free: the rank that holds it may be waiting there for this one."""
        while True:
            with suppress(Timeout):
                held = self.lock.acquire(timeout=0.1)
                break
            waiting()
        with held:
            yield

    def revive(self, waiting: Callable[[], None]) -> list[str]:
        """With the lock held: start those that do not run, and give their URLs. `waiting` raises to cancel."""
        self.refresh()
        again = bool(self._keepers)
        dead = [each for each in self.servers if each.port not in self._keepers or not _runs(self._keepers[each.port])]
        try:
            for server in dead:
                self._start(server)
            deadline = time.monotonic() + self.timeout
            for server in dead:
                while not server.answers():
                    if not _runs(self._keepers[server.port]):
                        raise (ServerDied if again else UserError)(
                            f"vLLM did not start ({server.last_words()}): see {server.log}, "
                            "and change its flags with --sampler.args"
                        )
                    late = f"vLLM did not start within {self.timeout:g} s: see {server.log}, or raise --sampler.timeout"
                    require(time.monotonic() < deadline, late)
                    waiting()
                    time.sleep(0.1)
        except BaseException:
            _end([self._keepers[server.port] for server in dead if server.port in self._keepers])
            raise
        return [server.url for server in dead]

    def stop(self) -> None:
        """End the servers that this rank started."""
        _end([child.pid for child in self._children])
        while self._children:
            self._children.pop().wait()

    def _start(self, server: Server) -> None:
        if server.port in self._keepers:
            log.warning(f"vLLM has ended ({server.last_words()}), and is started again.")
            _end([self._keepers[server.port]])
        log.info(f"Starting vLLM at {server.url}. Its log is {server.log}")
        command = [sys.executable, "-I", "-S", keeper.__file__, str(os.getpid()), str(self.scratch), *server.command]
        try:
            with server.log.open("a") as file:
                print(f"\n$ {shlex.join(server.command)}", file=file, flush=True)
                child = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=file, stderr=file,
                    env=server.environment, start_new_session=True,
                )  # fmt: skip
            self._children.append(child)
            self._keepers[server.port] = child.pid
            (self.scratch / f"{server.port}.pid").write_text(str(child.pid))
        except OSError as error:
            raise UserError(f"vLLM did not start ({error}): free some disk space or memory") from error


def _runs(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _group_runs(leader: int) -> bool:
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getpgid(pid) == leader and _runs(pid):
                return True
    return False


def _end(keepers: list[int]) -> None:
    """Wait for their whole groups, since a GPU's memory is free only once its process has gone."""
    for number, runs, seconds in ((signal.SIGTERM, _runs, keeper.GRACE_SECONDS + 2), (signal.SIGKILL, _group_runs, 60)):
        for pid in keepers:
            with suppress(OSError):
                (os.kill if number == signal.SIGTERM else os.killpg)(pid, number)
        deadline = time.monotonic() + seconds
        while any(map(runs, keepers)) and time.monotonic() < deadline:
            time.sleep(0.05)
