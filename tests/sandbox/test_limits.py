"""Each limit holds. Every attempt is small, so that it would be harmless if its limit did not."""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from lit_reason.errors import UserError
from lit_reason.sandbox import bubblewrap
from lit_reason.sandbox.bubblewrap import Limits, Sandbox
from lit_reason.sandbox.testing import Calls, Outcome, Pairs, run_tests
from tests.bubblewrap import needs_bubblewrap
from tests.processes import wait_until

pytestmark = needs_bubblewrap
LIMITS = Limits(seconds=5, wall_seconds=60, memory_mb=128)
DONE = Pairs((("", "done"),))


def printed(program):
    with Sandbox({"sources": [program]}, LIMITS) as sandbox:
        assert sandbox.wait() == 0
        return sandbox.output.decode().split()


def faults(*attempts):
    """The error that each statement meets, or `none`."""
    each = "try:\n    exec({!r})\n    print('none')\nexcept BaseException as error:\n    print(type(error).__name__)\n"
    return printed("import os, socket, subprocess, sys\n" + "".join(map(each.format, attempts)))


def test_it_cannot_reach_a_listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert faults(f"socket.create_connection({listener.getsockname()}, 2)") == ["PermissionError"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_it_sees_no_file_or_variable_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    monkeypatch.chdir(tmp_path)
    (secret := tmp_path / "secret").write_text("1")
    with secret.open() as file:
        descriptor = fcntl.fcntl(file, fcntl.F_DUPFD, 60)  # inheritable, and none that is in use
        attempts = [f"open({str(secret)!r})", "open('secret')", f"open({str(tmp_path / 'new')!r}, 'w')"]
        found = faults(*attempts, "os.environ['A_SECRET']", f"os.read({descriptor}, 1)", "import psutil")
        os.close(descriptor)
    assert found == [*["FileNotFoundError"] * 3, "KeyError", "OSError", "ModuleNotFoundError"]
    assert list(tmp_path.iterdir()) == [secret]


def test_only_a_fresh_scratch_folder_can_be_written():
    assert faults("open('left', 'w').write('1')", "open(os.devnull, 'w').write('1')") == ["none", "none"]
    read_only = "[p for p in ('/', '/dev', '/runner', os.__file__, sys.executable) if os.access(p, os.W_OK)][0]"
    assert faults("open('left')", read_only) == ["FileNotFoundError", "IndexError"]


def test_memory_and_disk():
    files = "for n in range(24):\n    with open(str(n), 'wb') as file: file.write(bytes(2**20))"
    found = faults("bytearray(32 << 20)", "bytearray(160 << 20)", files, "os.memfd_create('more')")
    assert found == ["none", "MemoryError", "OSError", "PermissionError"]


def test_it_cannot_start_a_process_or_raise_a_limit():
    fork, spawn = "os.fork() or os._exit(0)", "subprocess.run([sys.executable, '-S', '-c', ''])"
    lift = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))"
    assert faults(fork, spawn, lift) == ["PermissionError", "PermissionError", "ValueError"]


@pytest.mark.parametrize(("count", "seconds", "outcome"), [(4, 0, Outcome.PASSED), (40, 5, Outcome.FAILED)])
def test_threads(count, seconds, outcome):
    start = f"for _ in range({count}): threading.Thread(target=time.sleep, args=[{seconds}]).start()"
    program = f"import threading, time\nthreading.stack_size(2**18)\n{start}\nprint('done')"
    assert run_tests(program, DONE, LIMITS) is outcome


@pytest.mark.parametrize(("megabytes", "outcome"), [(1, Outcome.PASSED), (20, Outcome.FAILED)])
def test_output(megabytes, outcome):
    assert run_tests(f"print(' ' * ({megabytes} << 20), 'done')", DONE, LIMITS) is outcome


def test_time_is_the_processors_and_no_process_is_left():
    before = psutil.Process().children(recursive=True)
    busy = "import time\nwhile time.process_time() < 3: pass\nprint('done')"
    asleep = "import time\ntime.sleep({})\nprint('done')"
    assert run_tests(busy, DONE, Limits(0.3, 60, 128)) is Outcome.TIMED_OUT
    assert run_tests(asleep.format(0.6), DONE, Limits(0.4, 60, 128)) is Outcome.PASSED
    assert run_tests(asleep.format(5), Calls("f()", ("f",)), Limits(5, 0.3, 128)) is Outcome.TIMED_OUT
    assert set(psutil.Process().children(recursive=True)) <= set(before)
    with Sandbox({"sources": [asleep.format(20)]}, LIMITS):
        started = set(psutil.Process().children(recursive=True)) - set(before)
    assert len(started) == 2
    assert not any(each.is_running() for each in started)


def test_a_program_ends_with_a_trainer_that_is_killed():
    script = (
        "from lit_reason.sandbox.bubblewrap import *\n"
        "sandbox = Sandbox({'sources': ['import time; time.sleep(60)']}, Limits(5, 60, 128))\n"
        "sandbox._bwrap.stdout.read(1); print(flush=True); sandbox.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        started = psutil.Process(trainer.pid).children(recursive=True)
        trainer.send_signal(signal.SIGKILL)

    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert len(started) == 2
    wait_until(lambda: not any(map(is_alive, started)), 20)


def test_a_sandbox_that_cannot_start_is_an_error_and_not_a_wrong_answer(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(bubblewrap, "_APPARMOR", tmp_path / "restricted")
    for tests in (DONE, Calls("f()", ("f",))):
        with pytest.raises(UserError, match=r"cannot start a program \(bwrap: No permissions\): allow user namespaces"):
            run_tests("print('done')", tests, LIMITS)
    (tmp_path / "restricted").write_text("1\n")
    with pytest.raises(UserError, match=r"AppArmor.*bwrap-userns-restrict"):
        run_tests("print('done')", DONE, LIMITS)


def test_a_bubblewrap_that_cannot_size_its_disk(tmp_path, monkeypatch):
    """As version 0.6, which Ubuntu 22.04 has."""
    refusal = 'case " $* " in *" --help "*|*" --size "*) echo "bwrap: Unknown option" >&2; exit 1;; esac'
    (tmp_path / "bwrap").write_text(f'#!/bin/sh\n{refusal}\nexec {shutil.which("bwrap")} "$@"\n')
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    program = "import time\nfor n in range({}): open(str(n), 'wb').write(bytes(2**20))\ntime.sleep({})\nprint('done')"
    assert run_tests(program.format(8, 0.2), DONE, LIMITS) is Outcome.PASSED
    assert run_tests(program.format(24, 20), DONE, LIMITS) is Outcome.FAILED
