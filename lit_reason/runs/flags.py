"""What each flag affects. Every command uses this to tell whether two configs are of the same run."""

from collections.abc import Iterator, Mapping
from typing import Any

from lit_reason.storage.migrate import ADDED_FLAGS, with_one_margin
from lit_reason.terminal import one_line

# These say where or how fast the work is done, and affect no result. Any command may go on under others.
PACE = {
    *(f"--sampler.{name}" for name in ("concurrency", "timeout", "patience", "urls", "launch", "gpus")),
    *(f"--sampler.{name}" for name in ("tensor_parallel", "max_rollouts", "kv_gib", "merge", "compile")),
    *(f"--sampler.{name}" for name in ("float16", "int16")),
    *(f"--trainer.{name}" for name in ("devices", "num_nodes", "strategy", "logger", "enable_progress_bar")),
    *(f"--task.{name}" for name in ("url", "workers", "timeout", "concurrency")),
    *(f"--baselines.{name}" for name in ("hour_price", "output_price", "input_price", "monthly_requests")),
    *("--checkpoint.every_steps", "--time_limit", "--data.private"),
    *("--optim.micro_batch_tokens", "--policy.activation_checkpointing", "--policy.compile"),
}
# A command's own flags say where it writes and starts, and a checkpoint keeps its own split.
_NOT_COMPARED = ("--output", "--ckpt_path", "--data.holdout_by")

# The flags and the fingerprints that each kind of stored state depends on. A name that ends in a dot is a whole group.
_TASK = tuple(f"--task.{name}" for name in ("name", "args", "tools", "environment", "max_turns"))
_PROMPTS = (*_TASK, "--prompt.", "prompt", "weights", "tokenizer")
_LIMITS = ("--budget.eval_tokens", "--budget.force_answer", "--budget.answer_tokens")
_SCORES = ("--task.pass_score", "task", "--eval.", *_LIMITS, "--grader.class_path", "grader")
_SIGNAL = ("--methods", "--reviser.", "--filter.", "--reward.", "--advantage.", "--loss.")
VALIDATION = (*_PROMPTS, *_SCORES, "validation problems")
BUDGET = (*_PROMPTS, "--data.problems_per_prompt", "training source")
LEARNING = (*_SIGNAL, "--data.", "--rollout.", "--budget.", "--optim.", "training problems")


def changed_flags(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """`--name: old -> new` for each flag that a stored config and another have with different values."""
    before = ADDED_FLAGS | dict(flat_flags(with_one_margin(dict(old))))
    after = dict(flat_flags(new))
    names = [name for name in before if after.get(name, before[name]) != before[name] and name not in _NOT_COMPARED]
    return {name: one_line(f"{name}: {before[name]} -> {after[name]}", 200) for name in names}


def changed_results(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Those that affect a result. With none, the two configs are of the same run."""
    return {name: text for name, text in changed_flags(old, new).items() if name not in PACE}


def flat_flags(config: Mapping[str, Any], prefix: str = "--") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict) and (prefix == "--" or name == "init_args"):
            yield from flat_flags(value, prefix if name == "init_args" else f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
