"""What the sampler does differently on a CPU and on a GPU: its back ends, its sizes and its memory."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch

from lit_reason.kernels import library
from lit_reason.kernels.decoding import FusedAttention
from lit_reason.kernels.paged import PagedAttention

MAX_ROLLOUTS = {"cpu": 64, "cuda": 512}
BURST = {"cpu": 1, "cuda": 16}  # decode steps that are queued before the host reads their tokens
_WORKING_MEMORY = 2 << 30  # bytes that a GPU keeps for prefill, logits and CUDA graphs


class Backend(NamedTuple):
    """One implementation of the decode step."""

    name: str
    attention: Callable[[], type[PagedAttention]]  # imports it, which fails if Triton is missing
    graphs: bool = False  # the step is replayed from CUDA graphs
    compiled: bool = False  # the step goes through torch.compile


def _triton_attention() -> type[PagedAttention]:
    from lit_reason.kernels.paged_triton import TritonAttention

    return TritonAttention


REFERENCE = Backend("plain torch", lambda: PagedAttention)
CPP = Backend("the C++ kernels", lambda: FusedAttention)
TRITON = Backend("Triton", _triton_attention)
TRITON_GRAPHS = Backend("Triton in CUDA graphs", _triton_attention, graphs=True)


def backends(device: torch.device, dtype: torch.dtype, experts: bool) -> list[Backend]:
    """From the fastest to the reference, for a model that may be a mixture of experts."""
    if device.type != "cuda":
        return [CPP, REFERENCE] if dtype == torch.float32 and library.is_available() else [REFERENCE]
    # Before Hopper and on consumer cards, torch's grouped product loops over the experts on the host.
    if experts and torch.cuda.get_device_capability(device)[0] not in (9, 10):
        return [TRITON, REFERENCE]
    return [TRITON_GRAPHS, TRITON, REFERENCE]


def lacks_bf16(device: torch.device) -> bool:
    """A GPU from before Ampere, such as a T4."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8 and not torch.version.hip


def release_memory(device: torch.device) -> None:
    """Give back what torch has cached and does not use."""
    if device.type == "cuda":
        # An old engine must not be collected later: its graphs would take the cuBLAS workspace of the new one's along.
        gc.collect()
        torch.cuda.empty_cache()


def free_memory(device: torch.device) -> int:
    release_memory(device)
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def cache_memory(free: float, device_type: str) -> float:
    """The bytes that the KV cache takes by default, out of those that are free."""
    return max(free / 2, min(0.9 * free, free - _WORKING_MEMORY)) if device_type == "cuda" else 0.7 * free
