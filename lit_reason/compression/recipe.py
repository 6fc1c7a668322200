"""The recipe that `compress` trains with where the user names none."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lit_reason.compression.folder import Folder

RECOMMENDED = "recommended"
BREVITY = "brevity"
_OF_RL = (
    *("--methods", "--reward", "--advantage", "--loss", "--filter", "--reviser"),
    *("--rollout.lag", "--rollout.dynamic_sampling", "--optim.target_kl", "--plateau"),
)
_OF_PRUNING = ("--methods.problems", "--methods.steps", "--methods.lr")
_UNSET = ("none", "null", "false", "0", "0.0")


def default_recipe(flags: Mapping[str, Any], has_tools: bool) -> tuple[str, str]:
    """Its name, and how it is announced. `flags` are the user's own, from the command and from config files."""
    texts = {name.replace("init_args.", "").rstrip("+"): str(value) for name, value in flags.items()}
    given = {name: text for name, text in texts.items() if text.lower() not in _UNSET}
    if "Prune" in given.get("--methods", ""):
        return RECOMMENDED, RECOMMENDED
    of_rl = [name for name in given if name.startswith(_OF_RL) and name not in _OF_PRUNING]
    if has_tools or given.keys() & {"--task.tools", "--task.environment"}:
        why = "cannot shorten episodes"
    elif given.get("--data.problems_per_prompt", "1") != "1":
        why = "cannot pack problems"
    elif of_rl:
        why = f"is no RL, and you have set {of_rl[0]}"
    elif "--output" in given and _has_trained_by_rl(Folder(Path(given["--output"]).expanduser())):
        why = "is not what this folder has trained with"
    else:
        return RECOMMENDED, RECOMMENDED
    return BREVITY, f"{BREVITY}, as {RECOMMENDED} {why}"


def _has_trained_by_rl(folder: Folder) -> bool:
    """As every folder of format 1 has."""
    state = folder.read()
    return bool(state and not state.config.get("methods") and (state.training_ended or folder.checkpoint.is_file()))
