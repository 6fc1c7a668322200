"""The peak memory of learning one rollout of 32k tokens, beside `check`'s estimate, on this card and on 24 GB."""

import contextlib
import io
import re
from pathlib import Path

import torch
from measure_memory import TOLERANCE

from gpu_checking.qwen3 import device_of, save_model
from gpu_checking.tables import print_header, print_row, verdict
from lit_reason.cli import main
from lit_reason.kernels.devices import free_memory
from lit_reason.preflight.memory import GIB, USABLE
from tests.tiny import read_metrics

_SMALL_CARD = 24  # GB
# The second step has the optimiser's state beside it. A group's other rollout has one token.
_FLAGS = (
    "--config=lora --data.train=generated --data.val=null --data.problems_per_prompt=1 --data.prompts_per_step=1 "
    "--rollout.group_size=2 --sampler=benchmarking.run_ours.GivenRollouts --reward=benchmarking.run_ours.UntiedReward "
    "--optim.target_kl=0.6 --trainer.max_steps=2 --trainer.enable_checkpointing=false "
    "--trainer.enable_progress_bar=false"
)


def estimated_gib(flags: list[str], card: int | None) -> float:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["check", *flags, "--check.prompts=0", f"--check.card={card or 'null'}"])
    [(size, unit)] = re.findall(r"peak\s+([\d.]+) (GiB|MiB)", printed.getvalue())
    return float(size) / (1 if unit == "GiB" else 1024)


def learning_seconds(flags: list[str], output: Path) -> float:
    main(["fit", *flags, f"--output={output}"])
    last = read_metrics(output)[-1]
    assert last["train/updates"] == 1, "the step made no update, so its memory means nothing"
    return last["time/learn"]


def measure(flags: list[str], output: Path, card: int | None, device: torch.device) -> list[str]:
    estimate = estimated_gib(flags, card)
    if device.type == "cpu":
        return [f"{learning_seconds(flags, output):.2f}", f"{estimate:.2f}", "", "", "not measured on a CPU"]
    free = free_memory(device)
    outside_torch = torch.cuda.mem_get_info(device)[1] - free - torch.cuda.memory_reserved(device)
    surplus = free + outside_torch - USABLE * card * GIB if card else 0
    ballast = torch.empty(max(int(surplus), 0), dtype=torch.uint8, device=device)
    before = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    torch.cuda.reset_peak_memory_stats(device)
    seconds = learning_seconds(flags, output)
    del ballast
    peaks = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
    allocated, reserved = ((peak - held + outside_torch) / GIB for peak, held in zip(peaks, before, strict=True))
    sizes = [f"{size:.2f}" for size in (estimate, allocated, reserved)]
    return [f"{seconds:.2f}", *sizes, verdict(abs(estimate / allocated - 1) <= TOLERANCE)]


def run(folder: Path, toy: bool) -> bool:
    tokens = 256 if toy else 32_768
    flags = [*_FLAGS.split(), f"--policy.name={save_model(folder / 'model', toy)}", f"--budget.tokens={tokens}"]
    title = f"Learning {tokens:,} tokens. Sizes are in GiB, with CUDA's own. The estimate may be {TOLERANCE:.0%} off."
    print_header(title, "Card", "Seconds", "Estimated", "Most allocated", "Most reserved", "Verdict")
    passed = True
    for name, card in (("whole", None), (f"{_SMALL_CARD} GB", _SMALL_CARD)):
        passed &= print_row([name], measure, flags, folder / name, card, device_of(toy))
    return passed
