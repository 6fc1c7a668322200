"""Whether a run fits its devices, and which flags to change if it does not."""

import json
import math
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from lit_reason.callbacks.budget import CALIBRATION_GROUP_SIZE
from lit_reason.config import Config
from lit_reason.kernels.devices import lacks_bf16
from lit_reason.llm import LLM
from lit_reason.preflight.findings import Finding
from lit_reason.preflight.memory import CUDA_BYTES, GIB, USABLE, Hardware, Run, estimate, in_units, shortfall
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.terminal import table

_PROMPTS_MEASURED = 256
_WARMING_UP = GIB / 8  # what the libraries add to a CPU process in its first steps, measured on a tiny model
_USUAL_LENGTH = 4096  # tokens
_LEAST_TOKENS = 1024  # that are advised for a micro-batch or a limit


def card(gigabytes: float, dtype: torch.dtype, ranks: int) -> Hardware:
    return Hardware(torch.device("cuda"), USABLE * gigabytes * GIB, CUDA_BYTES, dtype, ranks)


def this_machine(device: torch.device, dtype: torch.dtype, ranks: int, ranks_on_node: int) -> Hardware:
    """Call it before any weights are loaded: on a CPU, what this process holds is counted as the libraries."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return Hardware(device, total, CUDA_BYTES, dtype, ranks, lacks_bf16(device))
    memory = psutil.virtual_memory().total / ranks_on_node
    return Hardware(device, memory, psutil.Process().memory_info().rss + _WARMING_UP, dtype, ranks)


def run_of(config: Config, llm: LLM, hardware: Hardware, sharded: bool, validates: bool) -> Run:
    data = config.data
    budget = config.budget
    collector = llm.collector(data.task, data.tasks)
    chats = (collector.chat(prompt.problems) for prompt in data.prompts(0, count=_PROMPTS_MEASURED))
    lengths = [len(collector.encoder.encode(chat)) for chat in chats]
    room = llm.source.context_window - (budget.fixed or 1)  # longer ones are skipped
    evaluated = validates * sum(map(len, data.eval_sets.values())) / data.protocol.problems_per_prompt
    calibrated = budget.needs_calibration * budget.calibration_prompts * CALIBRATION_GROUP_SIZE
    return Run(
        *(llm.source, config.policy, config.optim, collector.sampler, budget, hardware, sharded),
        reference=config.needs_reference,
        prompt_tokens=min(max(lengths), room),
        prompts=math.ceil(config.prompts_per_step / hardware.ranks),
        group_size=config.rollout.group_size,
        evaluated=math.ceil(max(evaluated * data.protocol.samples, calibrated) / hardware.ranks),
    )


def memory_finding(run: Run, device: str) -> Finding:
    found = estimate(run)
    hardware = run.hardware
    parts = {"always": found.always} | found.stages
    rows = [[f"{name} ({when})", in_units(size)] for when in parts for name, size in parts[when].items() if size]
    rows += [["peak", in_units(found.peak())], ["the device has", in_units(hardware.memory)]]
    lines = [table(rows), ""]
    if run.budget.tokens == "auto" and run.budget.needs_calibration:
        lines.append("The budget is not calibrated, so the evaluation limit stands in for it: set --budget.tokens.")
    if run.budget.tokens == "follow":
        lines.append("A budget that follows starts at the evaluation limit, so a rollout is taken to be that long.")
    if found.blocks is None:
        lines.append("The sampler's own memory is not counted.")
    title = f"Memory on each {device} in {'bf16' if hardware.dtype == torch.bfloat16 else 'float32'}, estimated"
    warnings = []
    if cause := shortfall(run):
        warnings.append(f"the run does not fit, as {cause}: {advice(run)}")
        lines.append("The run does not fit.")
        if flags := cure(run):
            lines += [f"It would fit if you set {as_flags(flags)}.", *_decoding(run.with_flags(flags))]
    else:
        lines += ["The run fits.", *_decoding(run)]
    return Finding(title, "\n".join(lines), warnings)


def advice(run: Run) -> str:
    if flags := cure(run):
        return f"set {as_flags(flags)}"
    return "use a smaller model, or more or larger devices with --config fsdp and --config vllm"


def as_flags(settings: dict[str, Any]) -> str:
    spelt = {name: value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}
    return " ".join(f"--{name}={value}" for name, value in spelt.items())


def _decoding(run: Run) -> list[str]:
    found = estimate(run)
    if found.blocks is None:
        return []
    lengths = {run.evaluated_length: " (the evaluation limit)", run.trained_length: " (the budget)"}
    lengths = {_USUAL_LENGTH: ""} | lengths if max(lengths) > _USUAL_LENGTH else lengths
    rows = [[f"at {n:,} tokens{lengths[n]}", str(found.together(n))] for n in sorted(lengths) if n]
    step = run.prompts * run.group_size
    return [f"Rollouts that can decode together, prompts included (a step has {step} on each device):", table(rows)]


def cure(run: Run) -> dict[str, Any] | None:
    """Changes are added, the mildest first, until the run fits. Then those that it can do without are dropped."""
    flags: dict[str, Any] = {}
    for flag, value in _changes(run):
        flags[flag] = value
        if not shortfall(run.with_flags(flags)):
            break
    else:
        return None
    for flag in reversed(list(flags)):
        fewer = {name: value for name, value in flags.items() if name != flag}
        needed = flag == "policy.lora_rank" and "policy.nf4" in flags
        if not needed and not shortfall(run.with_flags(fewer)):
            flags = fewer
    return flags


def _changes(run: Run) -> Iterator[tuple[str, Any]]:
    """First those that cost only time, then those that change what is trained, and last shorter rollouts."""
    sampler = run.sampler if isinstance(run.sampler, BuiltinSampler) else None
    yield "policy.activation_checkpointing", True
    if sampler:
        yield from [("sampler.kv_gib", None), ("sampler.merge", None)]
    yield from _halved("optim.micro_batch_tokens", run.optim.micro_batch_tokens, run.trained_length)
    # A sharded rank samples from a whole copy, so sharding helps only where that fits.
    if run.hardware.ranks > 1 and not run.optim.eight_bit:
        whole_copy = run.weights.count * run.hardware.dtype.itemsize if sampler else 0
        shards = whole_copy < run.hardware.memory * 2 / 3
        yield "trainer.strategy", "fsdp" if shards else "ddp"
    if not run.policy.lora_rank:
        yield "policy.lora_rank", 16
    if not run.source.quantisation:
        yield "policy.nf4", True
    limit, budget = run.evaluated_length - run.prompt_tokens, run.trained_length - run.prompt_tokens
    yield from _halved("budget.eval_tokens", limit, budget)
    for _, tokens in _halved("budget.tokens", budget, _LEAST_TOKENS):
        yield "optim.micro_batch_tokens", min(tokens, run.optim.micro_batch_tokens)
        yield "budget.tokens", tokens
        yield "budget.eval_tokens", min(tokens, run.budget.eval_tokens)


def _halved(flag: str, tokens: int, least: int) -> Iterator[tuple[str, int]]:
    """Powers of two, down to the first that is no more than `least`."""
    while tokens > max(least, _LEAST_TOKENS):
        yield flag, (tokens := 1 << ((tokens - 1).bit_length() - 1))
