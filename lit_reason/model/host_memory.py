"""Giving memory back to Linux between the stages of a step. Elsewhere nothing happens."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

_MADV_PAGEOUT = 21


def trim_heap() -> None:
    """Malloc keeps the holes between tensors, in which the next stage's tensors do not fit."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # only glibc has it
        trim(ctypes.c_size_t(0))


def page_out(weights: Iterable[Tensor]) -> None:
    """Let go of the weights that are mapped from a file, to be read again at their next use. Others would swap."""
    files = _mapped_files()
    for weight in weights:
        if any(weight.data_ptr() in addresses for addresses in files):
            before = weight.data_ptr() % mmap.PAGESIZE
            start, length = ctypes.c_void_p(weight.data_ptr() - before), ctypes.c_size_t(before + weight.nbytes)
            ctypes.CDLL(None).madvise(start, length, _MADV_PAGEOUT)


def _mapped_files() -> list[range]:
    maps = Path("/proc/self/maps")
    lines = map(bytes.split, maps.read_bytes().splitlines()) if sys.platform == "linux" and maps.exists() else ()
    spans = (span.split(b"-") for span, _, _, _, inode, *_ in lines if inode != b"0")
    return [range(int(start, 16), int(end, 16)) for start, end in spans]
