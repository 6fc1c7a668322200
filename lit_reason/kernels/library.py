"""Compiling the kernels on first use, and calling them. They need no header of torch's, so it takes seconds."""

import ctypes
import functools
import hashlib
import logging
import math
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

log = logging.getLogger(__name__)

_CACHE_LINE = 64  # bytes
_SMALL = 1 << 17  # bytes
_FOLDER = Path(__file__).parent
_FLAGS = "-std=c++17 -O2 -ffp-contract=fast -fno-trapping-math -fopenmp -mavx2 -mfma -mf16c"
_FLAGS_OF_A_LIBRARY = "-shared -fPIC -fvisibility=hidden"
_FLAGS_BY_CAPABILITY = {"AVX2": ("-DLANES=8",), "AVX512": ("-DLANES=16", "-mavx512f")}


class Unavailable(Exception):
    """Why the kernels cannot be used here."""


def is_supported() -> bool:
    on_x86_linux = sys.platform == "linux" and platform.machine() == "x86_64"
    return on_x86_linux and torch.backends.cpu.get_cpu_capability() in _FLAGS_BY_CAPABILITY


@functools.cache
def is_available() -> bool:
    if not is_supported():
        return False
    try:
        loaded()
    except Unavailable as error:
        log.warning(
            "Without the CPU kernels, sampling is slower and LoRA needs float32 copies of the weights: %s", error
        )
        return False
    return True


@functools.cache
def loaded() -> ctypes.CDLL:
    return build(_FLAGS_BY_CAPABILITY[torch.backends.cpu.get_cpu_capability()])


def build(flags: Sequence[str]) -> ctypes.CDLL:
    """From the user's cache, where a library is named after all that it was made from, and after its own bytes."""
    command = " ".join([os.environ.get("CXX", "").strip() or "g++", _FLAGS, _FLAGS_OF_A_LIBRARY, *flags])
    sources = sorted([*_FOLDER.glob("*.cpp"), *_FOLDER.glob("*.h")])
    made_from = _digest(repr([command, platform.libc_ver(), *(source.read_bytes() for source in sources)]).encode())

    def name_of(path: Path) -> str:
        return f"kernels-{made_from}-{_digest(path.read_bytes())}.so"

    with suppress(OSError, RuntimeError):  # the user may have no home
        for path in _cache().glob(f"kernels-{made_from}-*.so"):
            with suppress(OSError):  # one from another machine may not load here
                if path.name == name_of(path):  # loading one that was cut short would kill the process
                    return ctypes.CDLL(str(path))
    with _workplace() as folder:
        path = Path(folder) / "kernels.so"
        _compile(command, [source for source in sources if source.suffix == ".cpp"], path)
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise Unavailable(f"{error}. Set XDG_CACHE_HOME to a folder from which programs may run.") from error
        with suppress(OSError, RuntimeError):
            path.replace(_cache() / name_of(path))  # all at once, since other ranks may be looking
        return library


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "lit-reason"


def _workplace() -> tempfile.TemporaryDirectory[str]:
    with suppress(OSError, RuntimeError):
        _cache().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=_cache(), ignore_cleanup_errors=True)
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def _compile(command_line: str, sources: list[Path], output: Path) -> None:
    try:
        command = [*shlex.split(command_line), *map(str, sources), "-o", str(output)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except ValueError as error:
        raise Unavailable(f"CXX is not a command ({error}). Name a C++ compiler in it, or unset it.") from error
    except OSError as error:
        raise Unavailable(f"cannot run {command[0]} ({error.strerror}). Install g++, or name one in CXX.") from error
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), f"status {result.returncode}")
        raise Unavailable(f"{command[0]} failed ({cause}). Name g++ 11 or later in CXX.")


@functools.cache
def kernel(name: str, signature: str) -> Callable[..., None]:
    """In the signature, `p` is a pointer or a reference, `n` a long, `f` a float and `b` a bool."""
    types = {"p": ctypes.c_void_p, "n": ctypes.c_long, "f": ctypes.c_float, "b": ctypes.c_bool}
    return ctypes.CFUNCTYPE(None, *(types[letter] for letter in signature))((name, loaded()))


def address(tensor: Tensor) -> int:
    """Of a dense float32 tensor, which the caller must keep alive. A kernel would read any other as garbage."""
    assert tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr()


def addresses(tensors: Sequence[Tensor]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(tensors))(*map(address, tensors))


def empty(*shape: int) -> Tensor:
    """A float32 tensor that starts on a cache line, from plain malloc.

    Torch asks glibc for aligned memory, which does not fit the hole that a tensor of the same size has left. With a
    layer's short-lived tensors, that grows the heap to several times what is in use.
    """
    size = 4 * math.prod(shape)
    if size < _SMALL:
        return torch.empty(shape, dtype=torch.float32, device="cpu")  # which is quicker
    room = np.empty(size + _CACHE_LINE, np.uint8)
    return torch.from_numpy(np.ndarray(shape, np.float32, room, -room.ctypes.data % _CACHE_LINE))
