"""Giving memory back to the system between the stages of a step. Where the system has no such call, nothing happens."""

import ctypes
import mmap
import sys
from contextlib import suppress

from torch import Tensor

_MADV_PAGEOUT = 21


def trim_heap() -> None:
    """Malloc keeps the holes between tensors, in which the next stage's tensors do not fit."""
    with suppress(AttributeError, OSError, TypeError):  # only glibc has this
        ctypes.CDLL(None).malloc_trim(0)


def page_out(weight: Tensor) -> None:
    """Let go of a weight that is mapped from its file. It keeps its value: the next use reads it from disk."""
    if sys.platform == "linux":
        start = weight.data_ptr() - weight.data_ptr() % mmap.PAGESIZE
        length = weight.data_ptr() + weight.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)
