"""torch.compile, as the decode step and the learning pass use it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

BY_DEFAULT = {"cpu": False, "cuda": True}  # on a CPU the products take the time, so compiling gains little
OPTIONS: dict[str, Any] = {
    "pattern_matcher": False,  # it may split an addmm, whose one rounding keeps a small LoRA update in bf16
    "emulate_precision_casts": True,  # round where plain torch does, so that sampler and trainer agree
    "deterministic": True,  # kernels chosen by timing would round in another way after a resume
}
_TRACING = {
    "recompile_limit": 64,  # for a whole process, which may load several models
    "specialize_float": True,
    "skip_fsdp_guards": False,  # the reference is the same layers with another adapter, or none
    "optimize_ddp": False,  # it would split a layer's graph at DDP's buckets
}


@functools.cache
def compiled(function: Callable[..., Any], **how: Any) -> Callable[..., Any]:
    return torch._dynamo.config.patch(_TRACING)(torch.compile(function, options=OPTIONS, **how))


def compiles(wanted: bool | None, device_type: str) -> bool:
    """What a `compile` flag means."""
    return BY_DEFAULT[device_type] if wanted is None else wanted


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]
