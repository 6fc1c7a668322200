"""Keeping memory within a stage, and giving it back between stages. Where a call is missing, nothing happens."""

import ctypes
import mmap
import sys

from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _MADV_PAGEOUT = -1, -3, 21


def keep_heap() -> None:
    """Left alone, malloc gives back each micro-batch's memory, and the next one faults every page in again."""
    _call("mallopt", _M_MMAP_THRESHOLD, 32 << 20)  # where it rises to by itself, until the other is set
    _call("mallopt", _M_TRIM_THRESHOLD, 512 << 20)


def trim_heap() -> None:
    """Malloc keeps the holes between tensors, in which the next stage's tensors do not fit."""
    _call("malloc_trim", ctypes.c_size_t(0))


def page_out(weight: Tensor) -> None:
    """Let go of a weight that is mapped from its file. It keeps its value: the next use reads it from disk."""
    before = weight.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(weight.data_ptr() - before), ctypes.c_size_t(before + weight.nbytes)
    _call("madvise", start, length, _MADV_PAGEOUT)


def _call(name: str, *arguments: object) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
