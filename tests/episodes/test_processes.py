"""What a tool has started ends with the run, and nothing else does."""

import asyncio
import functools
import multiprocessing
import os
import pickle
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from lit_reason.callbacks.signals import listening
from lit_reason.ranks import Ranks
from lit_reason.step.episodes import workers
from lit_reason.step.episodes.workers import close_tools, take_worker
from lit_reason.tasks import scoring
from lit_reason.tasks.scoring import call_guarded
from tests.processes import wait_until, working_in

SERVICE = "sleep 600 & echo $! > ready"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """It tells the test's processes from all others."""
    monkeypatch.chdir(tmp_path)
    yield
    close_tools()
    for process in working_in(tmp_path):
        with suppress(psutil.Error):
            process.kill()


def running():
    return {each.pid for each in working_in(".")}


def started_id():
    ready = Path("ready")
    found = int(wait_until(lambda: ready.exists() and ready.read_text(), 30))
    ready.unlink()
    return found


def hang():
    Path("ready").write_text("1")
    while True:
        time.sleep(0.01)


def waits_for_its_shell():
    subprocess.run(f"{SERVICE}; wait", shell=True)


def kills_only_its_shell():
    with subprocess.Popen("sleep 600 & echo $!; wait", shell=True, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        shell.kill()  # as `subprocess.run` does at its timeout, or at an interruption
    hang()


def starts_one_after_the_first_look():
    try:
        hang()
    finally:
        subprocess.Popen(["sleep", "600"])


def forks_after_the_first_look():
    try:
        hang()
    finally:
        multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()


def leaves_a_daemon_with_its_own_variables():
    subprocess.run(SERVICE, shell=True, start_new_session=True, env={"PATH": os.defpath})


def uses_the_c_library():
    os.system(SERVICE)


def forks_a_shell():
    os.spawnlp(os.P_WAIT, "sh", "sh", "-c", SERVICE)


async def is_async():
    await (await asyncio.create_subprocess_shell(f"{SERVICE}; wait")).wait()


def uses_a_thread():
    threading.Thread(target=waits_for_its_shell, daemon=True).start()


def uses_an_executor():
    with ThreadPoolExecutor() as threads:
        threads.submit(waits_for_its_shell)


@pytest.mark.parametrize(
    "tool",
    [
        waits_for_its_shell,
        kills_only_its_shell,
        starts_one_after_the_first_look,
        forks_after_the_first_look,
        leaves_a_daemon_with_its_own_variables,
        uses_the_c_library,
        forks_a_shell,
        is_async,
        uses_a_thread,
        uses_an_executor,
    ],
)
def test_no_process_of_a_tool_outlives_the_run(tool):
    take_worker(None).submit(tool)
    started_id()
    close_tools()
    assert not running()


def test_a_call_that_outlasts_the_run_can_start_no_process(monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_TO_UNWIND", 0)
    has_ended = threading.Event()

    def stubborn():
        with suppress(BaseException):
            hang()
        has_ended.wait()
        subprocess.Popen(["sleep", "600"])

    call = take_worker(None).submit(stubborn)
    started_id()
    close_tools()
    has_ended.set()
    assert "has been ended" in str(call.exception(30)) and not running()


def test_a_call_may_run_a_command_to_clean_up():
    def tidy():
        try:
            waits_for_its_shell()
        finally:
            subprocess.run(["touch", "cleaned"])

    take_worker(None).submit(tidy)
    started_id()
    close_tools()
    assert Path("cleaned").exists()


def test_a_call_that_hangs_takes_only_its_own_processes_with_it():
    worker, other = take_worker(None), take_worker(None)
    kept = set()
    for each in (worker, other):
        each.submit(uses_the_c_library).result()
        kept.add(started_id())
    worker.submit(kills_only_its_shell)
    started_id()
    worker.give_up()
    assert running() == kept
    close_tools()
    assert not running()


def test_the_processes_of_the_program_and_of_its_reward_function_are_left_alone():
    async def reward():
        return subprocess.Popen(["sleep", "600"]).pid

    take_worker(None).submit(is_async)
    started_id()
    os.system(SERVICE)
    others = {started_id(), subprocess.Popen(["sleep", "600"]).pid, call_guarded("reward", 30, reward)}
    with ThreadPoolExecutor(1) as shared:
        take_worker(None).submit(lambda: shared.submit(int)).result()
        others.add(shared.submit(subprocess.Popen, ["sleep", "600"]).result().pid)
    close_tools()
    assert running() == others


@pytest.mark.parametrize("command", ["exit 3", "kill -9 $$"])
def test_a_tool_gets_a_commands_status_as_any_other_code_does(command):
    assert take_worker(None).submit(lambda: os.system(command)).result() == os.system(command)


def test_os_system_can_still_be_sent_to_a_pool():
    take_worker(None).submit(int).result()
    assert pickle.loads(pickle.dumps(os.system)) is os.system


def test_async_tools_that_begin_together_share_one_event_loop(monkeypatch):
    new_loop, together = asyncio.new_event_loop, threading.Barrier(4)

    def slow_loop():
        time.sleep(0.05)
        return new_loop()

    async def own_loop():
        return asyncio.get_running_loop()

    def tool():
        together.wait(30)
        return own_loop()

    monkeypatch.setattr(asyncio, "new_event_loop", slow_loop)
    monkeypatch.setattr(scoring, "_started_loop", functools.cache(scoring._started_loop.__wrapped__))
    calls = [take_worker(None).submit(tool) for _ in range(4)]
    [loop] = {call.result() for call in calls}
    loop.call_soon_threadsafe(loop.stop)


def test_a_tool_can_terminate_its_own_fork_while_the_trainer_listens_for_signals():
    context = multiprocessing.get_context("fork")
    begun = context.Event()

    def hang():
        begun.set()
        time.sleep(600)

    def tool():
        (child := context.Process(target=hang)).start()
        begun.wait(30)
        child.terminate()
        child.join(10)
        return child.exitcode

    with listening(Ranks(), SimpleNamespace(strategy=SimpleNamespace(launcher=None))):
        assert take_worker(None).submit(tool).result() == -signal.SIGTERM


def test_a_signal_that_nothing_handles_lets_the_tools_be_closed():
    earlier = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        take_worker(None)
        with pytest.raises(SystemExit, match="143"):
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
        close_tools()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    finally:
        signal.signal(signal.SIGTERM, earlier)
