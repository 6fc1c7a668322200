"""The files of an export."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from lit_reason.exporting.serving import Serving
from lit_reason.exporting.tokenizer_files import write_tokenizer
from lit_reason.exporting.trained import Trained
from lit_reason.model.saving import copy_files, naming_write_errors
from lit_reason.model.source import ModelSource
from lit_reason.storage.settings_file import SETTINGS_FILE, settings_text
from lit_reason.storage.trust import remember

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A draft that becomes `path` when the block ends well. A rename never replaces a folder that holds anything."""
    with naming_write_errors(path, "choose another --output"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", suffix=".partial", dir=path.parent) as private:
            draft = Path(private, "model")
            draft.mkdir()
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            draft.rename(path)


def write_settings(trained: Trained, folder: Path, adapter: bool) -> None:
    """The tokenizer, and the run's evaluation settings for `generate`, for servers and for `validate`."""
    write_tokenizer(trained.source.tokenizer, folder)
    if not adapter:
        _complete_from_base(trained.source, folder)
    _generation_config(trained).save_pretrained(folder)
    Serving(trained).write_files(folder, adapter)
    settings = {name: trained.config[name] for name in ("task", "prompt", "eval", "grader")}
    budget = trained.config["budget"]
    forcing = ("force_answer", "answer_tokens") if budget.get("force_answer") else ()
    settings["budget"] = {name: budget[name] for name in ("eval_tokens", *forcing)}
    data = trained.config["data"]
    settings["data"] = {name: data[name] for name in ("holdout_by", "group_column") if data.get(name)}
    if adapter and trained.settings.nf4:  # it was trained on these weights, not on the unquantised ones
        settings["policy"] = {"nf4": True, "lora_rank": trained.settings.lora_rank}
    (folder / SETTINGS_FILE).write_text(settings_text(settings), encoding="utf-8")
    if trained.is_own:
        remember(settings)


def _complete_from_base(source: ModelSource, folder: Path) -> None:
    """Add what transformers 5 does not save with a model, and other programs need."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    base = PreTrainedConfig.get_config_dict(source.base)[0]
    _add_old_rope_keys(config, base)
    if "text_config" in config:
        _add_old_rope_keys(config["text_config"], base.get("text_config", {}))
        copy_files(source.base, _PROCESSOR_FILES, folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _add_old_rope_keys(config: dict[str, Any], base: dict[str, Any]) -> None:
    """Transformers 4 does not know `rope_parameters`, and would use a theta of 10,000 without a word."""
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config |= {
            "rope_theta": rope.pop("rope_theta"),
            "rope_scaling": None if rope["rope_type"] == "default" else rope,
        }
    config |= {key: value for key, value in base.items() if key.startswith("rope_") and key != "rope_parameters"}


def _generation_config(trained: Trained) -> GenerationConfig:
    """With no limit on tokens: vLLM would apply it to every request."""
    protocol = trained.config["eval"]
    tokenizer = trained.source.tokenizer
    stop_ids = sorted(trained.source.stop_ids)
    # top_k = 0 turns off the cut that transformers would apply by default.
    sampling = {"do_sample": True, "temperature": protocol["temperature"], "top_p": protocol["top_p"], "top_k": 0}
    return GenerationConfig(
        **(sampling if protocol["temperature"] else {"do_sample": False}),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
    )
