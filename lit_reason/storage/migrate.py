"""What earlier releases stored, in today's terms."""

from collections.abc import Mapping
from typing import Any

import yaml

# What a config from before these flags stood for.
ADDED_FLAGS: dict[str, Any] = {
    "--budget.answer_tokens": None,
    "--budget.force_answer": False,
    "--data.group_column": None,
    "--data.route": None,
    "--data.route_column": None,
    "--margin": 0.02,
    "--methods": None,
    "--optim.target_kl": None,
    "--plateau.patience": None,
    "--prompt.brief_text": "",
    "--task.environment": None,
    "--task.max_turns": None,
    "--task.model": None,
    "--task.tools": None,
    "--test_size": None,
}


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    """A whole config, as a run stored it."""
    if "task" not in config:  # format 1 had no tasks, and held problems out by their place
        config = config | {"task": {"name": "math"}, "data": config["data"] | {"holdout_by": "position"}}
    return with_one_margin(config)


def with_one_margin(config: dict[str, Any]) -> dict[str, Any]:
    """`scale` and `baselines` each had a margin of their own, which won over --margin."""
    for name in ("scale", "baselines"):
        if isinstance(group := config.get(name), dict) and "margin" in group:
            config = config | {name: {key: value for key, value in group.items() if key != "margin"}}
            config |= {} if group["margin"] is None else {"margin": group["margin"]}
    return config


def stored_config(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return upgraded(yaml.safe_load(checkpoint["config"]))


def stored_place(checkpoint: Mapping[str, Any]) -> int:
    """The prompts that its run had drawn."""
    return checkpoint.get("place", checkpoint["global_step"] * stored_config(checkpoint)["data"]["prompts_per_step"])


def upgraded_compress_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 of `compress.json` did not list the parts that it had written, but its progress tells them."""
    if stored["version"] != 1:
        return stored
    claimed = ["free"]
    if stored["seconds"]:
        claimed += ["fit"]
    if stored["training_ended"]:
        claimed += ["rollouts", "judging", "test", "verdicts.jsonl", "report"]
    if stored["summary"]:
        claimed += ["model", "verdict.json"]
    return stored | {"version": 2, "claimed": claimed}
