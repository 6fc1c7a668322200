"""Count the kernels of the compiled decode step at Qwen3-1.7B's shape, and how often it compiles. It needs no GPU.

    python -m scripts.count_kernels [--layers 28] [--unmerged] [--code FILE]

The engine decodes on fake CUDA tensors, and Inductor writes its code for an H100. The launches in that code are
counted, and nothing is run. A product counts as one kernel, though cuBLAS may take two. It needs torch's CPU build.
"""

import argparse
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock, patch

import numpy as np
import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import Qwen3Config
from triton.backends.compiler import GPUTarget

from lit_reason.kernels.devices import TRITON
from lit_reason.kernels.kv_cache import KVCache
from lit_reason.sampling.decode_step import Served
from lit_reason.sampling.engine import Engine
from lit_reason.sampling.sampler import Request, Sampling
from tests.kernels.fake_cuda import CUDA, accept_cuda_tensors, meta_model, to_fake_cuda

# Rows, the longest rollout, the cache's blocks, temperature and top-p. The first are those of the check at start-up.
CALLS = [
    (4, 73, 12, 1.0, 0.95),
    (1, 60, 2, 0.6, 0.9),
    (8, 8192, 1000, 0.7, 1.0),
    (64, 32_768, 10_000, 1.0, 1.0),
    (192, 4096, 10_000, 0.0, 1.0),
    (512, 40_960, 10_000, 0.8, 0.5),
]
_LAUNCHES = {
    "products": r"extern_kernels\.\w+\(",
    "attention": r"attend_split\w*\.run\(",
    "fused": r"triton_\w+\.run\(",
    "others": r"torch\.ops\.\w+\.|aten\.\w+\(|\.copy_\(",
}


@contextmanager
def an_h100() -> Iterator[None]:
    """All that Inductor asks about a card."""
    card = SimpleNamespace(name="H100", gcnArchName="", major=9, minor=0, multi_processor_count=132, warp_size=32)
    card.__dict__.update(regs_per_multiprocessor=65_536, max_threads_per_multi_processor=2048, total_memory=80 << 30)
    answers: dict[str, Any] = {
        "get_device_properties": lambda *_: card,
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
    }
    methods: dict[str, Any] = {name: staticmethod(answer) for name, answer in answers.items()}
    names = ("_lazy_init", "_exchange_device", "_maybe_exchange_device", "set_rng_state")
    unused: dict[str, Any] = {name: Mock() for name in names}
    unused["get_rng_state"] = torch.get_rng_state
    triton.runtime.driver.set_active(Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    with (
        patch.multiple(torch.cuda, **answers, **unused, is_current_stream_capturing=lambda: False),
        patch.multiple(CudaInterface, **methods),
        torch._inductor.config.patch(force_disable_caches=True, compile_threads=1),
        torch._inductor.config.patch(joint_graph_constant_folding=False),  # it would make real tensors
    ):
        yield


def generated_code(layers: int, merged: bool) -> list[str]:
    """Inductor's code for each graph that is compiled in all the `CALLS`."""
    codes: list[str] = []

    def write_only(graph: GraphLowering) -> Any:
        codes.append(graph.codegen()[0].value)
        return SimpleNamespace(call=lambda *_: None)

    def backend(graph: Any, inputs: list[Any], options: dict[str, Any]) -> Any:
        [outputs] = graph.graph.output_node().args
        shapes = [(each.meta["example_value"].shape[1:], each.meta["example_value"].dtype) for each in outputs]
        with patch.object(GraphLowering, "compile_to_module", write_only):
            compile_fx(graph, inputs, config_patches=options)

        def blank_outputs(*_: Any) -> list[torch.Tensor]:
            rows = max(len(engine.scheduler.running), 2)
            return [torch.empty(rows, *shape, dtype=dtype, device=CUDA) for shape, dtype in shapes]

        return blank_outputs

    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = Qwen3Config(**sizes, num_hidden_layers=layers, tie_word_embeddings=True)
    model = meta_model(config, None if merged else "all-linear", rank=16)
    served = Served(model, torch.float32 if merged else torch.bfloat16, 1.0, None)
    compile_ = torch.compile
    with patch("torch.compile", lambda *args, **how: compile_(*args, **how, backend=backend)), FakeTensorMode():
        to_fake_cuda(model)
        for rows, longest, blocks, temperature, top_p in CALLS:
            cache = KVCache(config, blocks, torch.bfloat16, CUDA)
            sampling = Sampling(temperature, top_p, frozenset())
            engine = Engine(served, cache, sampling, TRITON._replace(compiled=True), rows, longest)
            engine.add_request(Request(np.arange(longest - 2), tuple(range(rows)), 2))
            engine.scheduler.schedule(2)
            with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, enabled=not merged, cache_enabled=False):
                engine.decode_burst(engine.scheduler.running)
    return codes


def launches(code: str) -> Counter[str]:
    _, body = re.split(r"(?m)^(?:def partition_0|class Runner|def call)\b", code, maxsplit=1)
    lines = [line for line in body.partition("def get_args")[0].splitlines() if not line.strip().startswith("#")]
    found = itertools.product(_LAUNCHES.items(), lines)
    return Counter(kind for (kind, pattern), line in found if re.search(pattern, line) and "assert_" not in line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--unmerged", action="store_true", help="with a LoRA adapter on every linear layer")
    parser.add_argument("--code", type=Path, help="save the generated code here")
    flags = parser.parse_args()
    accept_cuda_tensors()
    FakeTensorMode.avoid_device_init = True  # type: ignore[assignment, method-assign]
    with an_h100():
        codes = generated_code(flags.layers, not flags.unmerged)
    if flags.code:
        flags.code.write_text("\n".join(codes))
    model, draw = map(launches, codes[:2])
    print(f"The model: {dict(model)}. The draw, with top-p: {dict(draw)}.")
    print(f"{model.total() + draw.total()} kernels in a decode step.")
    models = sum("attend_split" in code for code in codes)
    print(f"In {len(CALLS)} calls of other sizes and settings, the model compiled {models} time(s),", end=" ")
    print(f"and the draw {len(codes) - models}.")


if __name__ == "__main__":
    main()
