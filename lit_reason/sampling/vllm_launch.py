"""What `--sampler.launch` starts: how many servers, on which GPUs, and with which flags."""

import math
import os
import re
import shlex
import shutil
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lit_reason.errors import UserError, require
from lit_reason.kernels.kv_cache import KVCache
from lit_reason.model.loading import skeleton
from lit_reason.model.policy import Policy
from lit_reason.model.shards import own_part
from lit_reason.sampling.vllm_process import HOST, Server
from lit_reason.sampling.vllm_weights import adapter_rank

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the only ones that vLLM takes
_OWN_SHARE = 0.9  # of a GPU's memory, where vLLM has it to itself
_MARGIN = 0.1  # of a shared GPU's memory stays free
_CPU_SHARE = 0.3  # of the machine's memory


@dataclass(frozen=True)
class Needs:
    """What a server must be able to do."""

    model: str
    dtype: torch.dtype
    lora_rank: int
    context: int | None  # None is as long as fits in memory
    learns: bool

    @classmethod
    def of(cls, policy: Policy, longest: int | None, learns: bool) -> "Needs":
        context = longest and min(math.ceil(longest / 1024) * 1024, policy.source.context_window)
        return cls(policy.source.base, policy.dtype, adapter_rank(policy), context, learns)

    def cover(self, other: "Needs") -> bool:
        alike = (self.model, self.dtype, self.lora_rank) == (other.model, other.dtype, other.lora_rank)
        return alike and self.learns >= other.learns and (self.context or math.inf) >= (other.context or math.inf)


@dataclass(frozen=True)
class Gpu:
    name: str  # in CUDA_VISIBLE_DEVICES
    memory: int
    share: float  # that vLLM may have

    @classmethod
    def of(cls, index: int, share: float) -> "Gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        name = visible.split(",")[index].strip() if visible else str(index)
        return cls(name, torch.cuda.get_device_properties(index).total_memory, share)


def trainers_gpu(policy: Policy, learns: bool) -> Gpu | None:
    """This rank's. Its share leaves room for the gradients and AdamW's two moments, which may not exist yet."""
    if policy.device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    kept = sum(own_part(p.detach()).nbytes * (4 if p.requires_grad and learns else 1) for p in policy.parameters())
    free, total = torch.cuda.mem_get_info(policy.device)
    to_come = max(0, kept - torch.cuda.memory_allocated(policy.device))
    return Gpu.of(policy.device.index or 0, (free - to_come) / total - _MARGIN)


def head_counts(config: Any) -> tuple[int, int]:
    """Those of the queries, and of the keys and values. Where layers differ, it is what they have in common."""
    layers = list(getattr(config, "per_layer_config", None) or [config])
    heads = math.gcd(*(getattr(layer, "num_attention_heads", 1) for layer in layers))
    return heads, math.gcd(*(getattr(layer, "num_key_value_heads", None) or heads for layer in layers))


def shards_for(gpus: list[Gpu], heads: int, kv_heads: int, weights: int, rollout: int) -> int:
    """The fewest GPUs for a replica that leave half of the memory to the KV cache, or else the most that can be used.

    `weights` and `rollout` are the bytes of the model, and of the longest rollout's keys and values.
    """
    each = min(gpu.memory * gpu.share for gpu in gpus)
    sizes = [size for size in range(1, len(gpus) + 1) if len(gpus) % size == 0 == heads % size]
    sizes = [size for size in sizes if 0 in (kv_heads % size, size % kv_heads)]  # they are split or copied evenly
    require(
        sizes[-1] * each > weights + rollout,
        f"vLLM needs {(weights + rollout) / 2**30:.1f} GiB for the model and one rollout, and can have "
        f"{max(0, sizes[-1] * each) / 2**30:.1f}: give it GPUs of its own with --sampler.gpus, train with "
        "--config lora or fsdp, or lower --budget.eval_tokens",
    )
    return next((size for size in sizes if size * each >= weights + max(weights, rollout)), sizes[-1])


class Launch:
    """The sampler's flags of the same names."""

    def __init__(self, launch: bool | str, gpus: list[int] | None, tensor_parallel: int | None, args: str) -> None:
        name = "vllm" if launch is True else os.path.expanduser(str(launch))  # noqa: PTH111 (pathlib may raise)
        if not (program := shutil.which(name)):
            raise UserError(
                f"there is no program {name!r}: install vLLM in an environment of its own, "
                "and set --sampler.launch to the `vllm` in that environment's bin folder"
            )
        require(tensor_parallel is None or tensor_parallel >= 1, "--sampler.tensor_parallel must be 1 or more")
        require(
            not gpus or (len(set(gpus)) == len(gpus) and set(gpus) <= set(range(torch.cuda.device_count()))),
            f"--sampler.gpus must list different GPUs, counted from 0, of the {torch.cuda.device_count()} visible ones",
        )
        try:
            self.args = shlex.split(args)
        except ValueError as error:
            raise UserError(f"--sampler.args cannot be read ({error}): write it as for a shell") from error
        require(
            not any(re.match(r"--(host|port|uds|tensor.parallel.size)\b|-tp\b", word) for word in self.args),
            "--sampler.args takes no address and no tensor parallelism: use --sampler.tensor_parallel, "
            "or start the server yourself",
        )
        self.program = Path(program).absolute()
        self.gpus = gpus or []
        self.tensor_parallel = tensor_parallel

    def servers(self, policy: Policy, needs: Needs, trainers: list[Gpu], log: Path) -> list[Server]:
        """One node's replicas. `trainers` are the GPUs of its ranks."""
        own = [Gpu.of(index, _OWN_SHARE) for index in self.gpus]
        require(
            not {gpu.name for gpu in own} & {gpu.name for gpu in trainers},
            "--sampler.gpus names a GPU that trains: lower --trainer.devices, or leave --sampler.gpus out to share",
        )
        gpus = own or trainers
        config = policy.source.config
        shards = self.tensor_parallel or 1
        if gpus and not self.tensor_parallel:
            weights = sum(weight.numel() for weight in skeleton(config, needs.dtype).parameters())
            weights *= 1 if policy.source.quantisation else needs.dtype.itemsize
            rollout = (needs.context or 0) * KVCache.bytes_per_token(config, needs.dtype)
            shards = shards_for(gpus, *head_counts(config.get_text_config()), weights, rollout)
        require(len(gpus) % shards == 0, f"--sampler.tensor_parallel must divide vLLM's {len(gpus)} GPUs on this node")
        replicas = [gpus[first : first + shards] for first in range(0, len(gpus), shards)] or [[]]
        flags = [*_flags(needs, bool(gpus)), f"--tensor-parallel-size={shards}"]
        if trainers and not own:
            flags.append("--enable-sleep-mode")
        return [
            self._server(needs, flags, replica, port, log.with_stem(f"{log.stem}-{number}") if number else log)
            for number, (replica, port) in enumerate(zip(replicas, _free_ports(len(replicas)), strict=True))
        ]

    def _server(self, needs: Needs, flags: list[str], gpus: list[Gpu], port: int, log: Path) -> Server:
        share = min((gpu.share for gpu in gpus), default=_CPU_SHARE)
        command = [str(self.program), "serve", needs.model, f"--host={HOST}", f"--port={port}", *flags]
        variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": HOST}
        if needs.lora_rank:
            variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.name for gpu in gpus)
        return Server([*command, f"--gpu-memory-utilization={share:.2f}", *self.args], variables, port, log)


def _flags(needs: Needs, on_gpus: bool) -> list[str]:
    narrowed = on_gpus and needs.lora_rank and needs.dtype == torch.float32  # its LoRA kernels take only 16 bits
    flags = [
        f"--dtype={'auto' if narrowed else str(needs.dtype).removeprefix('torch.')}",
        f"--max-model-len={needs.context or 'auto'}",
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        "--disable-uvicorn-access-log",  # a line for each rollout
    ]
    if not needs.lora_rank:
        return flags
    require(needs.lora_rank <= LORA_RANKS[-1], f"vLLM takes no --policy.lora_rank above {LORA_RANKS[-1]}: lower it")
    return [*flags, "--enable-lora", f"--max-lora-rank={min(r for r in LORA_RANKS if r >= needs.lora_rank)}"]


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]
