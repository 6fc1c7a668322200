"""The decode step as CUDA graphs. One replay stands in for the launches of some two thousand operators."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

Step = Callable[..., tuple[Tensor, Tensor]]  # it gives each row's next token, and that token's log-prob


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # a replay reads and writes the very tensors that the capture did
    outputs: tuple[Tensor, Tensor]


class GraphedStep:
    """Captures `step` once for each number of rows, which must decide every input's shape.

    Running `step` twice on the same inputs must do no harm.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._pool = torch.cuda.graph_pool_handle()
        self._by_rows: dict[int, _Captured] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        if (rows := len(inputs[0])) not in self._by_rows:
            self._by_rows[rows] = self._capture(inputs)
        captured = self._by_rows[rows]
        for target, tensor in zip(captured.inputs, inputs, strict=True):
            target.copy_(tensor)
        captured.graph.replay()
        tokens, logprobs = captured.outputs
        return tokens.clone(), logprobs.clone()  # the graphs share their memory, so any replay may overwrite these

    def _capture(self, examples: Sequence[Tensor]) -> _Captured:
        graph = torch.cuda.CUDAGraph()
        inputs = [tensor.clone() for tensor in examples]
        with _on_capture_stream(inputs[0].device) as stream:
            self._step(*inputs)  # compiles the kernels and sets up cuBLAS, which a capture may not do
            # A wait for the host during a capture leaves torch's allocator unusable, so look for one beforehand.
            with _waiting_is_an_error():
                self._step(*inputs)
            # Other threads, such as NCCL's watchdog, go on calling CUDA meanwhile.
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                return _Captured(graph, inputs, self._step(*inputs))


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    main = torch.cuda.current_stream(device)
    stream = _capture_stream(device)
    stream.wait_stream(main)
    try:
        with torch.cuda.stream(stream):
            yield stream
    finally:
        main.wait_stream(stream)


@contextmanager
def _waiting_is_an_error() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch says that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
