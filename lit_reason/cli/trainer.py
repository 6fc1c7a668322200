"""The LightningCLI that turns flags into a `Config`. Every command that runs a model takes the same flags."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_reason.analysis.verdict import DEFAULT_MARGIN
from lit_reason.callbacks.checkpoints import Checkpointer
from lit_reason.callbacks.objective import Objective
from lit_reason.cli import arguments
from lit_reason.cli.console import set_up_console
from lit_reason.cli.help import TRUST_CODE
from lit_reason.cli.parsing import OneLineErrors
from lit_reason.config import PARTS, SETTINGS, Config
from lit_reason.data.datamodule import ProblemDataModule, Source, default_task
from lit_reason.errors import UserError, require
from lit_reason.module import ReasoningModule
from lit_reason.runs.opening import run_of
from lit_reason.runs.start import Start, find_start, split_of_export
from lit_reason.settings import EvalProtocol
from lit_reason.storage.settings_file import SETTINGS_FILE, read_settings
from lit_reason.stored_config import add_part, allow_subclasses
from lit_reason.tasks import Task
from lit_reason.tasks.choosing import TaskSettings, make_task
from lit_reason.workflows.trainer_flags import TRAINER_DEFAULTS

log = logging.getLogger(__name__)


class _Parser(OneLineErrors, LightningArgumentParser):
    pass


class ReasoningCLI(LightningCLI):
    """Builds `settings`, and `own` for the command's own groups of flags. Nothing is read, loaded or written yet.

    Args:
        argv: The command's name and its flags.
        stage: Lightning's name for what the command does: fit, validate, test or predict.
        groups: The class of each of the command's own groups. The flags of the group "" have no prefix.
        flags: `argv`'s flags as the parser takes them, if the command prepares them itself.
        task: In place of --task, one that no flag can name.
        named: Settings that the user gave in Python, which are trusted as flags are.
        default: The task's name where none is given, if the flags do not tell it.
    """

    settings: Config
    own: dict[str, Any]
    start: Start | None = None

    def __init__(
        self,
        argv: list[str],
        stage: str,
        groups: Mapping[str, type] | None = None,
        flags: list[str] | None = None,
        task: Task | None = None,
        named: Mapping[str, Any] | None = None,
        default: str | None = None,
    ) -> None:
        set_up_console()
        self.command = argv[0]
        self.stage = stage
        self.groups = groups or {}
        self.task = task
        self.default = default
        self.trust = arguments.trust_in(argv[1:])
        self.trust.allow(named or {})
        super().__init__(
            ReasoningModule,
            ProblemDataModule,
            parser_class=_Parser,
            # The parser never sees --trust_code, which is no setting.
            parser_kwargs={"prog": f"lit-reason {self.command}", "epilog": f"--trust_code: {TRUST_CODE}"},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=arguments.prepare(argv[1:]) if flags is None else flags,
            run=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--output", type=str | None, help="The run folder. If it is taken, a number is added.")
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint, or `last` or `best` in --output.")
        parser.add_argument("--seed_everything", type=int, default=0, help="Decides prompts, samples and LoRA's start.")
        margin = "The loss of accuracy that you accept, as a share: 0.02 is two points."
        parser.add_argument("--margin", type=float, default=DEFAULT_MARGIN, help=margin)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        allow_subclasses()
        parser.add_class_arguments(TaskSettings, "task")
        parser.add_class_arguments(ProblemDataModule, "data", skip={"protocol", "seed"}, instantiate=False)
        for key, group in (SETTINGS | {"eval": EvalProtocol, "checkpoint": Checkpointer}).items():
            parser.add_class_arguments(group, key)
        parser.add_class_arguments(Objective, "objective", skip={"margin"})
        for key in ("methods", *PARTS, "sampler"):
            add_part(parser, key)
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self._own_keys = {
            key: parser.add_class_arguments(kind, key or None, instantiate=False) for key, kind in self.groups.items()
        }

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """A checkpoint's or an export's own settings come first, then config files, then flags."""
        self.config = parser.parse_args(self._for_stage(args))
        command = self._parsed() if self.config.ckpt_path else {}
        if self.command == "fit" and self.config.ckpt_path == "last":
            own = run_of(command, self._output())
            self.config.output = str(own)
            args = [*args, f"--output={own}"]
        if self.command != "compress":  # it finds its own
            self.start = find_start(self.config.ckpt_path, self._output(), training=self.stage == "fit")
        if self.start:
            self.trust.admit(self.start.config, self.start.path, self.start.task)
            # Stop a rerun from appending the same list items twice.
            replaced = [name for name in ("callbacks", "logger", "plugins") if self.config.trainer[name]]
            stored = self.start.inherited(self.stage, replaced)
            self._parse_over(stored, args)
            if (once := _without_repeats(stored, command, self._parsed())) != stored:
                self._parse_over(once, args)
        elif self.config.policy.name and self.stage != "fit":
            self._follow_export(args)

    def _follow_export(self, args: list[str]) -> None:
        """Prediction takes an export's settings. Evaluation takes its split, or it might ask what was trained on."""
        name = self.config.policy.name
        if self.stage == "predict" and (stored := read_settings(name, self.trust)):
            log.info(
                f"Using the prompt format and settings in the model's {SETTINGS_FILE}, unless flags say otherwise."
            )
            self._parse_over(stored, args)
        elif self.stage != "predict" and (split := split_of_export(name)):
            self._parse_over({"data": split}, args)

    def _parsed(self) -> dict[str, Any]:
        written = yaml.safe_load(self.parser.dump(self.config, skip_unset=False, skip_validation=True))
        if not (task := written["task"])["name"]:
            name = "math" if task["tools"] or task["environment"] else self.default
            task["name"] = self.config.task.name = name or default_task(_with_sources(written["data"]), self.command)
        return written

    def _parse_over(self, stored: dict[str, Any], args: list[str]) -> None:
        """Parse again, with `stored` as the first and weakest config."""
        self.trust.check_imports(stored)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "stored.yaml")
            path.write_text(yaml.safe_dump(stored))
            self.config = self.parser.parse_args([f"--config={path}", *self._for_stage(args)])

    def _for_stage(self, args: list[str]) -> list[str]:
        """In an evaluation, N can only mean the evaluation's."""
        meant = "--data.problems_per_prompt=" if self.stage == "fit" else "--eval.problems_per_prompt="
        return [flag.replace("--data.problems_per_prompt=", meant) for flag in args]

    def _output(self) -> Path:
        return Path(self.config.output or f"runs/{self.command}").expanduser()

    def _set_seed(self) -> None:
        require(0 <= self.config.seed_everything < 2**32, "--seed_everything must be from 0 to 4294967295")
        super()._set_seed()

    def instantiate_classes(self) -> None:
        written = self._parsed()
        self.trust.check(written, scores=self.stage != "predict")
        try:
            built = self.parser.instantiate(self.config)
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            raise UserError(str(error.__cause__ if isinstance(error.__cause__, UserError) else error)) from error
        self.own = {}
        for key, names in self._own_keys.items():
            self.own[key] = self.groups[key](**{name.rpartition(".")[2]: built[name] for name in names})
            # Another command must be able to take the stored config, but `scale` goes on only under the same flags.
            for name in names if key != "scale" else ():
                written.pop(key or name, None)
        built.objective.margin = built.margin
        self.settings = Config(
            **{
                key: built[key]
                for key in (*SETTINGS, *PARTS, "sampler", "methods", "objective", "checkpoint", "margin")
            },
            task=self.task or make_task(built.task),
            data=ProblemDataModule(built.eval, built.seed_everything, **_with_sources(dict(built.data.items()))),
            trainer=dict(vars(built.trainer)),
            output=self._output(),
            start=self.start,
            resumes_last=self.config.ckpt_path == "last",
            trusted=self.trust.covers(written),
            written=written | {"ckpt_path": str(self.start.path) if self.start else None},
        )


def _with_sources(data: dict[str, Any]) -> dict[str, Any]:
    lists = (name for name in ("train", "val", "test") if isinstance(data[name], list))
    return data | {name: list(map(_source, data[name])) for name in lists}


def _source(item: Any) -> Source | str:
    return item if isinstance(item, Source | str) else Source(**item)


def _without_repeats(stored: Any, own: Any, joined: Any) -> Any:
    """The stored config without the list items that this command's `+=` adds again. `joined` is the two together."""
    if isinstance(stored, dict) and isinstance(own, dict) and isinstance(joined, dict):
        return {name: _without_repeats(value, own.get(name), joined.get(name)) for name, value in stored.items()}
    appended = isinstance(stored, list) and isinstance(own, list) and own and joined == stored + own
    return stored[: -len(own)] if appended and stored[-len(own) :] == own else stored
