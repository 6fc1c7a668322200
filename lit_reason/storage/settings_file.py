"""`lit_reason.yaml`, which says how an exported model is to be prompted and sampled."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lit_reason.errors import UserError, require

FORMAT_VERSION = 1
SETTINGS_FILE = "lit_reason.yaml"
_FIRST_LINE = "# lit-reason settings, format "
# The file is read unasked, and may be a stranger's: it cannot name another model, a server or a grader.
_FOR_PREDICTION = {
    "prompt": ("class_path", "init_args"),
    "task": ("name", "pass_score", "args"),
    "eval": ("problems_per_prompt", "temperature", "top_p", "lenient"),
    "data": ("holdout_by",),
    "budget": ("eval_tokens", "force_answer", "answer_tokens"),
    "policy": ("nf4", "lora_rank"),
}


def settings_text(settings: dict[str, Any]) -> str:
    return f"{_FIRST_LINE}{FORMAT_VERSION}\n{yaml.safe_dump(settings, sort_keys=False)}"


def check_format(path: Path, text: bytes) -> None:
    """Any other config passes."""
    version = re.match(rf"{_FIRST_LINE}(\d+)", text.decode("utf-8-sig", "replace"))
    require(not version or int(version[1]) == FORMAT_VERSION, f"{path} has a newer format: upgrade lit-reason")


def read_settings(model: str) -> dict[str, dict[str, Any]]:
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
        task = settings.get("task", {}).get("name", "")
        classes = [settings["prompt"]["class_path"], "" if task.startswith("function:") else task]
        modules = [name.replace(":", ".").rpartition(".")[0] for name in classes if "." in name]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"{path} is damaged ({error!r}): export or download the model again") from error
    for module in modules:
        require(  # some of these act as soon as they are imported
            module.partition(".")[0] not in sys.stdlib_module_names and not module.endswith(".__main__"),
            f"{path} names {module}, which holds no task or prompt: export or download the model again",
        )
        places = (
            Path(entry, *module.split(".")).with_suffix(end) for entry in sys.path for end in ("", ".py") if module
        )
        inside = any(place.exists() and place.resolve().is_relative_to(path.parent.resolve()) for place in places)
        require(
            module in sys.modules or not inside,
            f"{path} names code in the model's own folder, {module}, which is never run from there: "
            "read it, and if you trust it, move it elsewhere on the Python path",
        )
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
