"""An export's tokenizer is the starting model's own files. Those that transformers 5 saves do not open in 4."""

import json
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from lit_reason.model.saving import copy_files

_CONFIG = "tokenizer_config.json"
_FILES = (
    *(_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
)


def write_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    tokenizer.save_pretrained(folder)  # for the chat templates, and any file that the source does not have
    copy_files(tokenizer.name_or_path, {*_FILES, *tokenizer.vocab_files_names.values()}, folder)
    _use_old_names(folder / _CONFIG)


def _use_old_names(path: Path) -> None:
    """The starting model may itself have been saved by transformers 5. That version reads the old names too."""
    saved = json.loads(path.read_bytes())
    config = dict(saved)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config != saved:
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
