"""The stages of a step: each is shown, timed, and named when memory runs out."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lit_reason.errors import UserError

_EXHAUSTED = re.compile("allocate memory|out of memory|ALLOC_FAILED")  # from the CPU, CUDA and cuBLAS
_CURES = {
    "load": "use --config lora, qlora or fsdp",
    "sync": "set --sampler.merge=false, which needs --trainer.strategy=auto or ddp, or for vLLM set --sampler.gpus",
    "sample": "lower --sampler.kv_gib or --sampler.max_rollouts",
    "score": "lower --optim.micro_batch_tokens",
    "learn": "lower --optim.micro_batch_tokens or --budget.tokens, and keep --policy.activation_checkpointing on",
    "update": "use --config lora or fsdp, or --optim.eight_bit=true",
}


class Stages:
    def __init__(self) -> None:
        self.show: Callable[[str], None] = lambda _: None  # a progress bar puts itself here
        self.shown = True  # whether an evaluation says how far it is
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        self.show(name)
        start = time.perf_counter()
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError) or _EXHAUSTED.search(str(error))
            if exhausted and name in _CURES:
                raise UserError(f"out of memory in the {name} stage: {_CURES[name]}") from error
            raise
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._seconds[name] += time.perf_counter() - start

    def take_times(self) -> dict[str, float]:
        """The seconds of each stage since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {f"time/{name}": value for name, value in seconds.items()}
