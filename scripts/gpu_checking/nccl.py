"""`fit`, a resumed `fit` and `validate` under ddp and fsdp.

One GPU is enough for a real NCCL group, which refuses a collective on a CPU tensor. It does not show what only a second
rank would: tests/runs/test_ranks.py does that on a CPU.
"""

from pathlib import Path

from torch import distributed

from gpu_checking.tables import print_header, print_row, verdict
from lit_reason.cli import main
from tests.guesser import save_guesser, save_problems
from tests.tiny import read_metrics

_VALIDATED = 16  # problems
_SMALL = (
    "--trainer.devices=1 --trainer.val_check_interval=1 --trainer.enable_progress_bar=false --data.prompts_per_step=4 "
    "--budget.tokens=12 --budget.eval_tokens=12 --optim.target_kl=0.6"
)


def fit_and_validate(folder: Path, flags: list[str], backend: str) -> list[str]:
    fit = ["fit", *flags, f"--output={folder}/fit"]
    checkpoint = f"--ckpt_path={folder}/fit/checkpoints/last.ckpt"
    main([*fit, "--trainer.max_steps=1"])
    main([*fit, "--trainer.max_steps=2", checkpoint])
    main(["validate", *flags, f"--output={folder}/validate", checkpoint])
    last = read_metrics(folder / "fit")[-1]
    [again] = read_metrics(folder / "validate")
    accuracies = last["val/accuracy"], again["val/accuracy"]
    repeats = abs(accuracies[0] - accuracies[1]) <= 1 / _VALIDATED  # rounding may change one reply
    passed = distributed.get_backend() == backend and last["step"] == 2 and repeats
    return [distributed.get_backend(), *(f"{accuracy:.3f}" for accuracy in accuracies), verdict(passed)]


def run(folder: Path, toy: bool) -> bool:
    flags = [
        *_SMALL.split(),
        f"--policy.name={save_guesser(folder / 'model', problems=1)}",
        f"--data.train={save_problems(folder / 'train.jsonl', 16)}",
        f"--data.val={save_problems(folder / 'val.jsonl', _VALIDATED, first=16)}",
        "--data.problems_per_prompt=1",
    ]
    title = "`validate` must repeat the last validation of `fit`."
    print_header(title, "Strategy", "LoRA's rank", "Back end", "Accuracy in `fit`", "In `validate`", "Verdict")
    passed = True
    for strategy in ("ddp", "fsdp"):
        for rank in [4] if toy else [4, 0]:
            own = [*flags, f"--trainer.strategy={strategy}", f"--policy.lora_rank={rank}"]
            own += ["--sampler.compile=false"] + ([] if rank else ["--policy.compile=false"])  # to save time
            where = folder / f"{strategy}-{rank}"
            passed &= print_row([strategy, str(rank)], fit_and_validate, where, own, "gloo" if toy else "nccl")
    distributed.destroy_process_group()
    return passed
