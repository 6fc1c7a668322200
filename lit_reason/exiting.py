"""Left to themselves, SIGTERM and SIGHUP would end the process before it has cleaned up."""

import signal
import threading
from typing import Any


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
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == old:
                signal.signal(number, new)
