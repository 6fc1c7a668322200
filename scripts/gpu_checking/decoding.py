"""The time of a decode step, by the number of rows, top-p, merging and compiling."""

import functools
import gc
import itertools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from benchmarking.measures import now

from gpu_checking.qwen3 import device_of, engine_for, load_policy, random_requests, save_model, serve
from gpu_checking.tables import print_header, print_row
from lit_reason.kernels.devices import BURST, backends, release_memory
from lit_reason.kernels.kv_cache import BLOCK_SIZE, KVCache
from lit_reason.model.policy import Policy
from lit_reason.sampling.decode_step import Served
from lit_reason.sampling.sampler import Sampling

TOP_P = (1.0, 0.9)
_TIMED_BURSTS = 4


class Workload(NamedTuple):
    model: Path
    toy: bool
    rows: tuple[int, ...]
    tokens: int  # that each row has when the timing starts
    bandwidth: float  # of a large copy, in bytes a second


class Variant(NamedTuple):
    merged: bool
    top_p: float
    compiled: bool

    @property
    def labels(self) -> list[str]:
        return ["merged" if self.merged else "unmerged", f"{self.top_p:g}", "yes" if self.compiled else "no"]


@functools.lru_cache(maxsize=1)
def _loaded(workload: Workload, merged: bool) -> tuple[Policy, Served]:
    policy = load_policy(workload.model, workload.toy, compiled=False)
    return policy, serve(policy, merged)


def time_step(workload: Workload, variant: Variant, rows: int, tokens: int) -> str:
    policy, served = _loaded(workload, variant.merged)
    burst = BURST[policy.device.type]
    limit = (_TIMED_BURSTS + 2) * burst
    requests = random_requests(policy, [tokens] * rows, 1, limit)  # no two share a block
    fastest = backends(policy.device, policy.dtype, experts=False)[0]._replace(compiled=variant.compiled)
    engine = engine_for(policy, served, fastest, requests, Sampling(1.0, variant.top_p, frozenset()))
    for request in requests:
        engine.add_request(request)
    engine.step()  # prefill, compiling and capturing
    seconds = sum(_seconds(engine.step) for _ in range(_TIMED_BURSTS)) / (_TIMED_BURSTS * burst)
    assert [len(each.tokens) for each in engine.scheduler.running] == [limit - burst] * rows, "some did not run"
    del engine
    release_memory(policy.device)  # the next turn may be another process's
    weights = sum(weight.nbytes for weight in served.model.parameters())
    cache = rows * (tokens + limit / 2) * KVCache.bytes_per_token(policy.model.config, policy.dtype)
    return f"{1e3 * seconds:.3g} ({(weights + cache) / workload.bandwidth / seconds:.0%})"


def time_rows(workload: Workload, variant: Variant) -> list[str]:
    return [time_step(workload, variant, rows, workload.tokens) for rows in workload.rows]


def warm_up(workload: Workload, variant: Variant) -> None:
    """Compile on little memory, as the other processes do the same meanwhile."""
    if workload.toy:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        torch.compiler.set_stance(force_backend="eager")  # it traces, and builds no kernels
    time_step(workload, variant, rows=4, tokens=BLOCK_SIZE)  # about the sizes of the check at start-up


def time_compiled(workload: Workload, variants: list[Variant]) -> bool:
    """Compiling may take minutes, so all compile at once, each in its own process. Then they are timed in turn."""
    context = multiprocessing.get_context("fork" if workload.toy else "spawn")
    gc.collect()  # a fork that collected an old process group would die joining its threads
    with ExitStack() as stack:
        workers = {variant: stack.enter_context(ProcessPoolExecutor(1, context)) for variant in variants}
        warming = {variant: worker.submit(warm_up, workload, variant) for variant, worker in workers.items()}
        seconds = _seconds(lambda: wait(warming.values()))

        def timed(variant: Variant) -> list[str]:
            warming[variant].result()
            return workers[variant].submit(time_rows, workload, variant).result()

        passed = [print_row(variant.labels, timed, variant) for variant in variants]
    print(f"\n## Compiling took {seconds:.0f} s.")
    return all(passed)


def _bandwidth(toy: bool) -> float:
    source = torch.ones(1 << (24 if toy else 30), dtype=torch.uint8, device=device_of(toy))
    target = torch.empty_like(source)
    return 2 * source.nbytes / min(_seconds(lambda: target.copy_(source)) for _ in range(10))


def _seconds(action: Callable[[], object]) -> float:
    started = now()
    action()
    return now() - started


def run(folder: Path, toy: bool) -> bool:
    rows = (8,) if toy else (1, 8, 64, 256)
    workload = Workload(save_model(folder, toy), toy, rows, 16 if toy else 1024, _bandwidth(toy))
    title = (
        f"Milliseconds a step, at {workload.tokens:,} tokens a row. In brackets, the share of that time that it would "
        f"take to read each weight, key and value once, at the {workload.bandwidth / 1e9:.0f} GB/s of a copy."
    )
    print_header(title, "Weights", "Top-p", "Compiled", *(f"Rows: {count}" for count in rows))
    variants = [Variant(merged, top_p, False) for merged, top_p in itertools.product((True, False), TOP_P)]
    passed = [print_row(variant.labels, time_rows, workload, variant) for variant in variants]
    _loaded.cache_clear()
    release_memory(device_of(toy))
    return time_compiled(workload, [variant._replace(compiled=True) for variant in variants]) and all(passed)
