"""`lit-reason verify`."""

import sys
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser
from lightning.pytorch.cli import LightningArgumentParser

from lit_reason.analysis.comparison import comparison_json
from lit_reason.analysis.folders import holds_compress
from lit_reason.cli.parsing import OneLineErrors
from lit_reason.cli.trainer import ReasoningCLI
from lit_reason.errors import require
from lit_reason.recipes import contents
from lit_reason.runs.flags import flat_flags
from lit_reason.storage.settings_file import read_settings
from lit_reason.workflows.verify import verify

_DESCRIPTION = (
    "Ask a running server the test problems of a `compress` folder, and compare it with the starting model's stored "
    "replies. It exits with 0 if the saving is shown, 3 if the server is worse, and 4 if the result is inconclusive."
)
# Every other setting is the run's own, or the server would not be comparable with the starting model.
_FLAGS = {
    "--sampler.urls": "The server's address, as in http://localhost:8000/v1, or a list of its replicas.",
    "--sampler.model": "The server's name for the model. By default the only one that it serves.",
    "--sampler.route": "By default `chat`, as clients ask. `completions` sends tokens, past the server's template.",
    "--sampler.concurrency": "The most requests at once.",
    "--sampler.timeout": "Seconds for one try of one request.",
    "--sampler.patience": "Seconds to wait for a server that is starting or failing.",
    "--eval.samples": "The replies to each problem. By default as many as were judged. More narrow the intervals.",
    "--margin": "The loss of accuracy that you accept, as a share. By default that of the run.",
    "--slices": "More columns to slice by, with commas between them.",
    "--output": "The folder for the server's replies: runs/verify. If it is taken, a number is added.",
    "--config": "A recipe or a file with a server's flags.",
    "--data.train": "Where the run's data is now, if it has moved and the task needs it.",
    "--data.val": "The same for its --data.val.",
    "--data.test": "The same for its --data.test.",
    "--task": "The run's own task, to trust only that one.",
    "--task.url": "Where the run's judge is now.",
    "--policy.name": "Where the model's tokenizer is, if the run has no model/ and the starting model has moved.",
}
_OF_THE_RUN = ("seed_everything", "margin", "policy", "task", "data", "prompt", "grader", "eval", "budget")


class _Parser(OneLineErrors, ArgumentParser):
    pass


def run(argv: list[str]) -> None:
    parser = _Parser(prog="lit-reason verify", description=_DESCRIPTION)
    parser.add_argument("run", help="A folder of `compress`.")
    for flag, text in _FLAGS.items():
        parser.add_argument(flag, dest=_dest(flag), metavar="VALUE", help=text)
    parser.add_argument("--json", action="store_true", help="Print one JSON object, as `compare --json` does.")
    parser.add_argument("--trust_code", action="store_true", help="Let someone else's run name code and a judge.")
    given = parser.parse_args(argv[1:])
    folder = Path(given.run).expanduser()
    require(
        holds_compress(folder) and (folder / "fit" / "config.yaml").is_file(),
        f"{folder} is no finished folder of `compress`: give one, or evaluate the server with `validate` and `compare`",
    )
    for layer in contents(given.config) if given.config else ():
        others = [name for name, _ in flat_flags(layer or {}) if not name.startswith("--sampler")]
        require(not others, f"`verify` asks as `compress` did, so its --config cannot set {', '.join(others)}")
    flags = [f"{flag}={given[_dest(flag)]}" for flag in _FLAGS if given[_dest(flag)] is not None]
    config = _VerifyCLI(folder, ["verify", *flags, f"--trust_code={given.trust_code}"]).settings
    result = verify(folder, config, config.data.protocol.samples if given.eval_samples else None)
    print(comparison_json(result) if given.json else result)
    if status := result.verdict.outcome.value:
        sys.exit(status)


def _dest(flag: str) -> str:
    """jsonargparse would nest a name with a dot."""
    return flag.removeprefix("--").replace(".", "_")


class _VerifyCLI(ReasoningCLI):
    def __init__(self, folder: Path, argv: list[str]) -> None:
        self.folder = folder
        super().__init__(argv, "validate")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """The run's own settings lie under the flags."""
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
