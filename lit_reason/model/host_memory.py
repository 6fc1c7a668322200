"""Giving memory back to Linux between the stages of a step. Elsewhere nothing happens."""

import ctypes
import sys


def trim_heap() -> None:
    """Malloc keeps the holes between tensors, in which the next stage's tensors do not fit."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # only glibc has it
        trim(ctypes.c_size_t(0))
