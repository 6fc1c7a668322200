"""`lit_reason.yaml`, which says how an exported model is to be prompted and sampled."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lit_reason.errors import UserError, require
from lit_reason.storage.trust import Trust

FORMAT_VERSION = 1
SETTINGS_FILE = "lit_reason.yaml"
_FIRST_LINE = "# lit-reason settings, format "
# The file is read unasked, and may be a stranger's: it cannot name another model, a server or a grader.
_FOR_PREDICTION = {
    "prompt": ("class_path", "init_args"),
    "task": ("name", "pass_score", "args", "tools", "environment", "max_turns"),
    "eval": ("problems_per_prompt", "temperature", "top_p", "lenient"),
    "data": ("holdout_by", "group_column"),
    "budget": ("eval_tokens", "force_answer", "answer_tokens"),
    "policy": ("nf4", "lora_rank"),
}


def settings_text(settings: dict[str, Any]) -> str:
    return f"{_FIRST_LINE}{FORMAT_VERSION}\n{yaml.safe_dump(settings, sort_keys=False)}"


def check_format(path: Path, text: bytes) -> None:
    """Any other config passes."""
    version = re.match(rf"{_FIRST_LINE}(\d+)", text.decode("utf-8-sig", "replace"))
    require(not version or int(version[1]) == FORMAT_VERSION, f"{path} has a newer format: upgrade lit-reason")


def is_settings_file(path: Path, text: bytes) -> bool:
    return path.name == SETTINGS_FILE or text.startswith(_FIRST_LINE.encode())


def read_settings(model: str, trust: Trust) -> dict[str, dict[str, Any]]:
    """What prediction takes from an export in a folder or on the Hub, by flag group. Nothing for any other model."""
    path = _find(model)
    if path is None:
        return {}
    try:
        text = path.read_bytes()
        check_format(path, text)
        stored = yaml.safe_load(text)
        settings = {
            group: {name: value for name, value in stored[group].items() if name in names}
            for group, names in _FOR_PREDICTION.items()
            if group == "prompt" or group in stored
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"{path} is damaged ({error!r}): export or download the model again") from error
    trust.admit(stored, path)
    return settings


def _find(model: str) -> Path | None:
    folder = os.path.expanduser(model)  # noqa: PTH111 (pathlib raises on an unknown ~user)
    if os.path.exists(folder):  # noqa: PTH110
        return path if (path := Path(folder, SETTINGS_FILE)).is_file() else None
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII):
        from huggingface_hub import errors, hf_hub_download

        with suppress(OSError, errors.EntryNotFoundError, errors.HFValidationError):
            return Path(hf_hub_download(model, SETTINGS_FILE))
    return None
