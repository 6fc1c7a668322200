"""Left to themselves, SIGTERM and SIGHUP would end the process before it has cleaned up."""

import os
import signal
import threading
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


class ExitOnSignals:
    """From `start` to `stop` they raise SystemExit, unless something else handles them."""

    def start(self) -> None:
        _swap_handlers(signal.SIG_DFL, self._exit)

    def stop(self) -> None:
        _swap_handlers(self._exit, signal.SIG_DFL)

    def _exit(self, number: int, _: object) -> None:
        raise SystemExit(128 + number)


def _swap_handlers(old: Any, new: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) == old:
                signal.signal(number, new)


def _drop_our_handlers() -> None:
    """With them, a process that a tool or a reward function has forked would outlive its `terminate`."""
    for number in _SIGNALS:
        if str(getattr(signal.getsignal(number), "__module__", "")).startswith("lit_reason."):
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_drop_our_handlers)
