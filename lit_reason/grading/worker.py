"""A process that grades one case at a time: a JSON line in, `1` or `0` out. It dies at a limit, or with its parent."""

import contextlib
import ctypes
import gc
import json
import logging
import os
import resource
import signal
import sys
import warnings

_PR_SET_PDEATHSIG = 1


def serve(parent: int, timeout_seconds: float, memory_mb: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    verdicts, sys.stdout = sys.stdout.fileno(), sys.stderr
    logging.disable()
    gc.disable()  # imports and the parser's tables make many objects and no garbage
    warnings.simplefilter("ignore")

    from lit_reason.grading.equivalence import equivalent
    from lit_reason.grading.expressions import forbid_evaluation
    from lit_reason.grading.symbolic import SympyAlgebra

    forbid_evaluation()
    algebra = SympyAlgebra()
    equivalent(r"\frac{x}{2}", "0.5x", "", algebra)  # loads what sympy imports late, outside any case's time
    gc.freeze()
    gc.enable()
    with contextlib.suppress(ValueError):  # macOS has no such limit, and a lower one may be in force
        resource.setrlimit(resource.RLIMIT_AS, (memory_mb << 20, memory_mb << 20))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    os.write(verdicts, b"1")
    for line in sys.stdin:
        # The signal kills even inside one long multiplication. It counts processor time, so load changes no verdict.
        signal.setitimer(signal.ITIMER_PROF, timeout_seconds)
        try:
            answer, gold, question = json.loads(line)
            correct = equivalent(answer, gold, question, algebra)
        except MemoryError:
            return
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(verdicts, b"1" if correct else b"0")


if __name__ == "__main__":
    serve(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
