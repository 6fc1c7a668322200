"""One Python process in bubblewrap, with no network, none of the user's files, and limits."""

import functools
import importlib.util
import json
import math
import os
import platform
import re
import selectors
import shutil
import site
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from lit_reason.errors import UserError, require
from lit_reason.sandbox import seccomp
from lit_reason.sandbox.inside import MOST_BYTES, READY
from lit_reason.terminal import one_line

INSTALL = "`apt install bubblewrap` or `conda install -c conda-forge bubblewrap`"
MOST_THREADS = 32
_POLL_SECONDS = 0.05
_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
# What tests commonly import, each with what it needs itself.
_PACKAGES = {"numpy": (), "pytest": ("_pytest", "iniconfig", "packaging", "pluggy", "py", "pygments")}
_APPARMOR = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_START = "from lit_reason.sandbox.inside import main; main()"


@dataclass(frozen=True)
class Limits:
    seconds: float  # of processor time, which a busy machine does not use up
    wall_seconds: float
    memory_mb: int


class OutOfTime(Exception):
    pass


class OverLimit(Exception):
    """Too much output, too many files, or too many threads."""


class BrokenSandbox(UserError):
    """No fault of the program's, so it must not become a score."""


def find_bubblewrap() -> str:
    machine = f"{sys.platform} on {platform.machine()}"
    usable = sys.platform == "linux" and platform.machine() in seccomp.MACHINES
    require(usable, f"--task=code runs programs in bubblewrap, which {machine} lacks: use Linux on x86-64 or ARM64")
    found = shutil.which("bwrap")
    require(found, f"--task=code runs programs only in bubblewrap, which is not on the PATH: run {INSTALL}")
    return str(found)


class Sandbox:
    """Starts `inside.main` on a job. Leaving the block ends the process, and waits until it is gone."""

    def __init__(self, job: dict[str, Any], limits: Limits, stdin: str = "", channel: Sequence[int] = ()) -> None:
        self.limits, self.output, self._errors = limits, bytearray(), bytearray()
        self._limits_disk = _limits_disk(find_bubblewrap())
        most = {"RLIMIT_AS": limits.memory_mb << 20, "RLIMIT_FSIZE": MOST_BYTES, "RLIMIT_NOFILE": 64, "RLIMIT_CORE": 0}
        most["RLIMIT_CPU"] = math.ceil(limits.seconds) + 10  # in case the trainer stops watching
        texts = json.dumps(job | {"limits": most, "channel": channel}).encode(), stdin.encode(errors="replace")
        told, telling = os.pipe()
        with os.fdopen(told, "rb") as info:
            with ExitStack() as stack:
                stack.callback(os.close, telling)
                rules, work, given, named = (
                    _in_memory(each, stack) for each in (seccomp.program_for(platform.machine()), *texts, texts[1])
                )
                command = [
                    find_bubblewrap(),
                    "--info-fd",
                    str(telling),
                    "--seccomp",
                    str(rules),
                    *("--file", str(named), "/dev/stdin"),
                    *_arguments(self._limits_disk),
                    str(work),
                ]
                self._bwrap = subprocess.Popen(
                    command,
                    stdin=given,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    env={},
                    pass_fds=(telling, rules, work, named, *channel),
                    start_new_session=True,  # or Ctrl-C would end it, and make a right program wrong
                )
            self._started, self._process = time.monotonic(), None
            if pid := re.search(rb'"child-pid": *(\d+)', info.read()):
                with suppress(psutil.NoSuchProcess):
                    self._process = psutil.Process(int(pid[1]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._bwrap, suppress(psutil.NoSuchProcess):
            if self._bwrap.poll() is None:
                (self._process or self._bwrap).kill()  # bubblewrap reaps it and then ends, which leaves no zombie

    def wait(self, *others: "Sandbox") -> int:
        """Its exit status. Until then it and the others are held to their limits."""
        with selectors.DefaultSelector() as pipes:
            for each in (self, *others):
                pipes.register(each._bwrap.stdout, selectors.EVENT_READ, (each, each.output))  # type: ignore[arg-type]
                pipes.register(each._bwrap.stderr, selectors.EVENT_READ, (each, each._errors))  # type: ignore[arg-type]
            # A program ends before the tests can know of it, so one that has not said READY by then never will.
            while any(key.data[0] is self or not key.data[0].output for key in pipes.get_map().values()):
                for key, _ in pipes.select(_POLL_SECONDS):
                    key.data[1].extend(chunk := os.read(key.fd, 2**16))
                    if not chunk:
                        pipes.unregister(key.fileobj)
                for each in (self, *others):
                    each._hold_to_limits()
        status = self._bwrap.wait()
        for each in (self, *others):
            each._require_sound()
        del self.output[: len(READY)]
        return status

    def _hold_to_limits(self) -> None:
        if len(self.output) + len(self._errors) > MOST_BYTES:
            raise OverLimit
        if (passed := time.monotonic() - self._started) > self.limits.wall_seconds:
            raise OutOfTime
        if self._process and passed > _POLL_SECONDS and self._bwrap.poll() is None:
            with suppress(psutil.NoSuchProcess):
                if sum(self._process.cpu_times()[:2]) > self.limits.seconds:
                    raise OutOfTime
                if self._process.num_threads() > MOST_THREADS:
                    raise OverLimit
                if self.output and not self._limits_disk:
                    self._hold_disk(self._process.pid)

    def _hold_disk(self, pid: int) -> None:
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # it has just ended
            disk = os.statvfs(f"/proc/{pid}/root/tmp")
            if (disk.f_blocks - disk.f_bfree) * disk.f_frsize > MOST_BYTES:
                raise OverLimit

    def _require_sound(self) -> None:
        if (self._bwrap.poll() or 0) < 0:
            raise BrokenSandbox("another process killed a program's sandbox: find what kills `bwrap`, and resume")
        if not self.output.startswith(READY):
            raise BrokenSandbox(
                f"bubblewrap cannot start a program ({one_line(self._errors.decode(errors='replace'), 200)}): "
                + _cure()
            )


def _cure() -> str:
    if _APPARMOR.exists() and _APPARMOR.read_text().strip() == "1":
        return (
            "AppArmor allows only /usr/bin/bwrap, and only with its profile, so run `sudo apt install bubblewrap "
            "apparmor-profiles && sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d "
            "&& sudo systemctl reload apparmor`"
        )
    return "allow user namespaces on this machine or in this container, or install a newer bubblewrap"


@functools.cache
def _limits_disk(bwrap: str) -> bool:
    """Ubuntu 22.04's bubblewrap cannot set the size of /tmp, so there it is watched."""
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True, check=False).stdout


@functools.cache
def packages() -> dict[str, Path]:
    """The installed packages that a sandbox has, by name."""
    names = [each for name, needs in _PACKAGES.items() if importlib.util.find_spec(name) for each in (name, *needs)]
    files = {name: Path(spec.origin) for name in names if (spec := importlib.util.find_spec(name)) and spec.origin}
    return {name: file.parent if file.stem == "__init__" else file for name, file in files.items()}


def _in_memory(content: bytes, stack: ExitStack) -> int:
    file = stack.enter_context(os.fdopen(os.memfd_create("sandbox"), "w+b"))
    file.write(content)
    file.seek(0)
    return file.fileno()


@functools.cache
def _arguments(limits_disk: bool) -> list[str]:
    """It sees this Python with only `packages`, the system's libraries, and an empty /tmp. There is no /proc."""
    python, base = Path(getattr(sys, "_base_executable", sys.executable)).resolve(), Path(sys.base_prefix).resolve()
    own = [str(base / name) for name in dict.fromkeys(("lib", sys.platlibdir))]
    arguments = ["--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"]
    arguments += ["--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox"]
    arguments += ["--size", str(MOST_BYTES)] if limits_disk else []
    arguments += ["--tmpfs", "/tmp", "--chdir", "/tmp"]
    arguments += ["--symlink", "/tmp/.null", "/dev/null"]  # root owns the real one, and could change its mode
    shown = list(dict.fromkeys([*_LIBRARIES, *own, str(python)]))
    for path in shown:
        is_alias = path in _LIBRARIES and Path(path).is_symlink() and str(Path(path).resolve()) in _LIBRARIES
        arguments += ["--symlink", str(Path(path).resolve()), path] if is_alias else ["--ro-bind-try", path, path]
    for hidden in {Path(each).resolve() for each in site.getsitepackages([str(base)])}:
        if hidden.is_dir() and any(map(hidden.is_relative_to, shown)):
            arguments += ["--tmpfs", str(hidden), "--remount-ro", str(hidden)]
    for folder in (*packages().values(), packages()["numpy"].with_name("numpy.libs")):
        arguments += ["--ro-bind-try", str(folder), f"/runner/{folder.name}"]
    for name in ("inside.py", "values.py"):
        arguments += ["--ro-bind", str(Path(__file__).with_name(name)), f"/runner/lit_reason/sandbox/{name}"]
    variables = {"HOME": "/tmp", "PYTHONPATH": "/runner", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
    variables |= {"LD_LIBRARY_PATH": ":".join(own), "MALLOC_ARENA_MAX": "1"}  # or each thread reserves 64 MB
    variables |= {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    for name, value in variables.items():
        arguments += ["--setenv", name, value]
    return [*arguments, "--remount-ro", "/", "--", str(python), "-S", "-B", "-c", _START]
