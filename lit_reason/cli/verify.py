"""`lit-reason verify`."""

import re
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from lit_reason.analysis.comparison import comparison_json, comparison_text
from lit_reason.analysis.folders import holds_compress
from lit_reason.cli import arguments
from lit_reason.cli.trainer import ReasoningCLI
from lit_reason.errors import require
from lit_reason.recipes import contents, read
from lit_reason.runs.flags import flat_flags
from lit_reason.storage.settings_file import read_settings
from lit_reason.workflows.verify import verify

_OF_THE_RUN = ("seed_everything", "margin", "policy", "task", "data", "prompt", "grader", "eval", "budget")
# Any other setting is the run's own, or the server would not be comparable with the starting model.
_FLAGS = re.compile(
    r"--(sampler(\.\w+)*|margin|output|eval\.samples|policy\.name|data\.(train|val|test|slices)"
    r"|task\.(name|url|workers|timeout)|trainer\.enable_progress_bar)"
)
_WORSE_LISTED = 10


def run(argv: list[str]) -> None:
    words = [word for word in argv if word != "--json"]
    layers, given = arguments.configs_and_flags(words[1:])
    folders = [word for word in given if not word.startswith("-")]
    flags = [word for word in given if word.startswith("-")]
    require(
        len(folders) == 1, "give one folder of `compress`, as in: lit-reason verify runs/compress --sampler.urls=URL"
    )
    folder = Path(folders[0]).expanduser()
    require(
        holds_compress(folder) and (folder / "fit" / "config.yaml").is_file(),
        f"{folder} is no finished folder of `compress`: give one, or evaluate the server with `validate` and `compare`",
    )
    names = [flag.partition("=")[0] for flag in flags]
    names += [name for layer in layers for name, _ in flat_flags(read(layer) or {})]
    for name in names:
        require(_FLAGS.fullmatch(name), f"`verify` asks as `compress` did, so it takes no {name}: leave that out")
    config = _VerifyCLI(folder, words, [*(f"--config={layer}" for layer in layers), *flags]).settings
    result = verify(folder, config, config.data.protocol.samples if "--eval.samples" in names else None)
    print(comparison_json(result) if "--json" in argv else comparison_text(result, None, _WORSE_LISTED))
    if status := result.verdict.outcome.value:
        sys.exit(status)


class _VerifyCLI(ReasoningCLI):
    def __init__(self, folder: Path, argv: list[str], flags: list[str]) -> None:
        self.folder = folder
        super().__init__(argv, "validate", flags=flags)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Under the flags lie the run's own settings, and the chat route, which is the one that clients use."""
        path, model = self.folder / "fit" / "config.yaml", self.folder / "model"
        config = contents(str(path))[-1]
        self.trust.admit(config, path)
        stored = {name: config[name] for name in _OF_THE_RUN if name in config}
        stored["trainer"] = {"max_steps": config["trainer"]["max_steps"]}
        stored["sampler"] = contents("server")[-1]["sampler"] | {"init_args": {"route": "chat"}}
        if model.is_dir():  # it has the tokenizer, and what the task learned from the data
            stored["policy"] |= {"name": str(model)}
            stored["task"] |= read_settings(str(model), self.trust).get("task", {})
        self._parse_over(stored, args)
