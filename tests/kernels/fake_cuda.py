"""The engine's prefill and decode on fake CUDA tensors, which have a shape and a device but no values.

A tensor on the wrong device is an error there, and so is any look at a value, which on a GPU would make the host wait.
This is a program of its own, since what makes a CPU build of torch accept CUDA tensors cannot be undone.
"""

import ctypes
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import MagicMock, Mock, patch

import bitsandbytes  # noqa: F401  PEFT would import it later, when it would look for real CUDA
import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

from lit_reason.kernels import devices, paged_triton
from lit_reason.kernels.kv_cache import KVCache
from lit_reason.model.attention import register_attention
from lit_reason.model.lora import fuse_adapters
from lit_reason.model.scorer import compute_in
from lit_reason.sampling.decode_step import Served
from lit_reason.sampling.engine import Engine, group_by_expert
from lit_reason.sampling.sampler import Request, Sampling
from tests.families import FAMILIES, TEXT

CUDA = torch.device("cuda", 0)
GUARD = """#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>);
"""


def accept_cuda_tensors():
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-xc++", "-", "-std=c++20", "-shared", "-fPIC", f"-o{folder}/guard.so"]
        subprocess.run([*command, f"-I{root}/include", f"-L{root}/lib", "-lc10"], input=GUARD, text=True, check=True)
        ctypes.CDLL(f"{folder}/guard.so")


class Launches:
    """Stands in for the Triton kernel."""

    count = 0

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments):
        self.count += 1
        assert all(each.is_cuda for each in arguments if torch.is_tensor(each))


class NoHostTensors(TorchFunctionMode):
    """A CUDA graph cannot hold a copy from the host, not even that of an index."""

    def __torch_function__(self, func, _, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert func is not torch.tensor and (not torch.is_tensor(result) or result.is_cuda), f"{func} uses the host"
        return result


@contextmanager
def capture(*_, **__):
    with NoHostTensors():
        yield


def meta_model(config, lora_targets, rank=2):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=register_attention()
        ).eval()
        if lora_targets:
            fuse_adapters(inject_adapter_in_model(LoraConfig(r=rank, target_modules=lora_targets), model))
    return model


def frozen(tensor):
    return torch.nn.Parameter(tensor, requires_grad=False)


def to_fake_cuda(model):
    """Inside a FakeTensorMode."""
    for module in model.modules():
        for tensors, kind in ((module._parameters, frozen), (module._buffers, torch.nn.Buffer)):
            own = {name: tensor for name, tensor in tensors.items() if tensor is not None}
            tensors.update({name: kind(torch.empty(t.shape, dtype=t.dtype, device=CUDA)) for name, t in own.items()})


def decode(model_type, backend, fault=None):
    config = AutoConfig.for_model(model_type, **TEXT | FAMILIES[model_type][1])
    model = meta_model(config, ["q_proj", "o_proj"])
    group_by_expert(model)
    if fault:
        model.model.norm.register_forward_hook(lambda _, __, hidden: fault(hidden))
    with FakeTensorMode(), torch.no_grad(), compute_in(torch.bfloat16, CUDA):
        to_fake_cuda(model)
        cache, sampling = KVCache(config, 8, torch.bfloat16, CUDA), Sampling(0.7, 0.9, frozenset([1]))
        engine = Engine(Served(model, torch.bfloat16, 2.0, 3.0), cache, sampling, backend, 8, 100)
        engine.add_request(Request(np.arange(70), (0, 1, 2), 2))
        for prefill in engine.scheduler.schedule(engine.burst):
            engine.prefill(prefill)
        tokens, logprobs = engine.decode_burst(engine.scheduler.running)
    assert tokens.is_cuda and tokens.shape == logprobs.shape == (4 if backend.graphs else 3, 2)


def main():
    accept_cuda_tensors()
    FakeTensorMode.avoid_device_init = True  # else `torch.tensor` would believe `is_available` below
    launches = paged_triton.attend_split = Launches()
    card = {"is_available": lambda: True, "get_device_capability": lambda *_: (9, 0), "is_bf16_supported": lambda: True}
    unused = ("CUDAGraph", "graph_pool_handle", "Stream", "stream", "current_stream", "get_sync_debug_mode")
    graphs = {"graph": capture, "set_sync_debug_mode": Mock(), **{name: MagicMock() for name in unused}}
    with patch.multiple(torch.cuda, **card, **graphs, _lazy_init=Mock(), is_current_stream_capturing=lambda: False):
        graphed, _, reference = devices.backends(CUDA, torch.bfloat16, experts=True)
        for model_type in ("qwen3", "gemma2", "gpt_oss", "qwen3_moe"):
            decode(model_type, graphed)
        decode("gpt_oss", reference)
        assert launches.count == 4 * 2 * 3  # models, layers, and two warm-ups and a capture
        with pytest.raises((DataDependentOutputException, DynamicOutputShapeException)):
            decode("qwen3", graphed, fault=lambda hidden: hidden * hidden.max().item())
        with pytest.raises(RuntimeError, match="device"):
            decode("qwen3", graphed, fault=lambda hidden: hidden + torch.ones(32))
        with pytest.raises(AssertionError, match="uses the host"):
            decode("qwen3", graphed, fault=lambda hidden: hidden[torch.arange(len(hidden))])


if __name__ == "__main__":
    main()
