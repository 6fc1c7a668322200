"""`fit`, `validate` and `test`: the LightningCLI that wires flags to objects."""

import errno
import logging
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_reason.analysis.verdict import DEFAULT_MARGIN, check_margin
from lit_reason.callbacks.checkpoints import Checkpointer
from lit_reason.callbacks.objective import Objective
from lit_reason.callbacks.progress import StageBar
from lit_reason.callbacks.signals import SignalListener
from lit_reason.changes import changed_flags, require_same_weights
from lit_reason.cli import arguments
from lit_reason.cli.console import set_up_console
from lit_reason.cli.hardware import TRAINER_DEFAULTS, settle_trainer_flags
from lit_reason.cli.outcome import outcome_text
from lit_reason.cli.parsing import OneLineErrors
from lit_reason.cli.resuming import FolderChoice, Start, find_start, less_repeats, run_of, warn_of_another_split
from lit_reason.cli.tracking import connect_wandb
from lit_reason.data.datamodule import ProblemDataModule, Source
from lit_reason.errors import UserError, require
from lit_reason.module import ReasoningModule
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.sampler import Sampler
from lit_reason.settings import EvalProtocol
from lit_reason.storage.files import replace_file
from lit_reason.storage.run_folder import RunFolder
from lit_reason.storage.trust import remember
from lit_reason.stored_config import PARTS, SETTINGS, allow_subclasses
from lit_reason.strategies import CheckpointFile, check_trainer
from lit_reason.tasks.choosing import AnyTask, TaskSettings

log = logging.getLogger(__name__)

PACE_FLAGS = ("concurrency", "timeout", "patience")  # of a server's sampler: they change no result


class _Parser(OneLineErrors, LightningArgumentParser):
    pass


class ReasoningCLI(LightningCLI):
    """Builds `model`, `datamodule` and `trainer` from flags and checks them. Nothing is loaded or written yet.

    Every command takes the same flags, so one run's config.yaml serves them all. `stage` is Lightning's name for
    what the command does: fit, validate, test or predict.
    """

    model: ReasoningModule
    datamodule: ProblemDataModule
    reopens = False  # see `FolderChoice`

    def __init__(self, argv: list[str], stage: str) -> None:
        set_up_console()
        self.command, self.stage = argv[0], stage
        self.trust = arguments.trust_in(argv[1:])
        super().__init__(
            ReasoningModule,
            ProblemDataModule,
            parser_class=_Parser,
            parser_kwargs={"prog": f"lit-reason {self.command}"},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=self.prepare_arguments(argv[1:]),
            run=False,
        )

    def prepare_arguments(self, flags: list[str]) -> list[str]:
        return arguments.prepare(flags)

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
        for key, group in (SETTINGS | {"eval": EvalProtocol}).items():
            parser.add_class_arguments(group, key)
        parser.add_class_arguments(Objective, "objective", skip={"margin"})
        parser.add_class_arguments(Checkpointer, "checkpoint", skip={"run"}, instantiate=False)
        for key, base in (PARTS | {"sampler": Sampler}).items():
            default = BuiltinSampler if base is Sampler else base
            parser.add_subclass_arguments(base, key, default={"class_path": f"{default.__module__}.{default.__name__}"})
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """A checkpoint's own settings come first, then config files, then flags."""
        self.config = parser.parse_args(self._for_stage(args))
        command = self._parsed(parser) if self.config.ckpt_path else {}
        if self.stage == "fit" and self.config.ckpt_path == "last":
            own = run_of(command, self._output())
            self.config.output, args = str(own), [*args, f"--output={own}"]
        self.start = find_start(self.config.ckpt_path, self._output(), training=self.stage == "fit")
        self.checkpoint = self.start.path if self.start else None
        if self.start:
            self.trust.admit(self.start.config, self.start.path)
            # Or a requeued command's `--trainer.callbacks+=...` would add the same callback each time.
            replaced = [name for name in ("callbacks", "logger", "plugins") if self.config.trainer[name]]
            self.parse_over(stored := self.start.inherited(self.stage, replaced), parser, args)
            if (once := less_repeats(stored, command, self._parsed(parser))) != stored:
                self.parse_over(once, parser, args)

    def _parsed(self, parser: LightningArgumentParser) -> dict[str, Any]:
        return yaml.safe_load(parser.dump(self.config, skip_unset=False, skip_validation=True))

    def parse_over(self, stored: dict[str, Any], parser: LightningArgumentParser, args: list[str]) -> None:
        """Parse again, with `stored` as the first and weakest config."""
        self.trust.check_imports(stored)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "stored.yaml")
            path.write_text(yaml.safe_dump(stored))
            self.config = parser.parse_args([f"--config={path}", *self._for_stage(args)])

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
        self.trust.check(self._parsed(self.parser), scores=self.stage != "predict")
        try:
            built = self.config_init = self.parser.instantiate(self.config)
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            raise UserError(str(error.__cause__ if isinstance(error.__cause__, UserError) else error)) from error
        check_margin(built.margin)
        built.objective.margin = built.margin
        self.check_sampler(built.sampler)
        flags = settle_trainer_flags(dict(vars(built.trainer)))
        self.run = RunFolder(self._output())
        data: Any = {
            name: list(map(_source, value)) if isinstance(value, list) else value for name, value in built.data.items()
        }
        self.datamodule = self.make_datamodule(built.eval, built.seed_everything, data)
        parts = {key: built[key] for key in (*SETTINGS, *PARTS, "sampler")}
        self.model = ReasoningModule(**parts, task=self.make_task(built.task), run=self.run)
        self.model.prepare(self.datamodule, self.stage)
        if self.start:
            require_same_weights(self.start.config, self.start.made_by, built.policy.name, self.model.lineage.model)
            self.start.warn_of_another_model(built.policy)
        if self.datamodule.holdout:
            warn_of_another_split(built.policy.name, self.datamodule.holdout.by, self.datamodule.group_column)
        if self.start and self.stage == "fit":
            self.start.check_resumable(built.policy, built.optim)
        callbacks = [*_listed(flags["callbacks"]), SignalListener(self.model.ranks), built.objective]
        if flags["enable_progress_bar"] is not False:
            callbacks.append(StageBar())
        if flags["enable_checkpointing"] is not False:
            callbacks.append(Checkpointer(self.run, **built.checkpoint))
        flags |= {
            "callbacks": callbacks,
            "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),  # a user's own
            "logger": [self.model.metrics_file, *_listed(flags["logger"])],
            "plugins": [CheckpointFile(), *_listed(flags["plugins"])],
            "limit_val_batches": flags["limit_val_batches"] if self.datamodule.eval_sets else 0,
        }
        try:
            self.trainer = Trainer(**flags)
        except (ValueError, TypeError, RuntimeError, MisconfigurationException) as error:
            raise UserError(f"the --trainer flags cannot be used: {error}") from error
        check_trainer(self.trainer, built.optim, built.sampler, built.rollout.lag if self.stage == "fit" else 0)

    def make_datamodule(self, protocol: EvalProtocol, seed: int, data: dict[str, Any]) -> ProblemDataModule:
        return ProblemDataModule(protocol, seed, **data)

    def make_task(self, settings: TaskSettings) -> AnyTask:
        return settings

    def check_sampler(self, sampler: Sampler) -> None:
        if not sampler.needs_weights:
            reason = f"{type(sampler).__name__} cannot be sent weights"
            require(self.stage != "fit", f"{reason}, so it cannot train: leave it out, or use --config vllm")
            require(not self.checkpoint, f"{reason}: export the checkpoint, serve that, and name it in --policy.name")

    def open_run_folder(self) -> None:
        """On rank 0: take up this run's own folder again, or claim a new one, and save the config there."""
        asked_for_last = self.config.ckpt_path == "last"
        choice = FolderChoice(
            self.command, self.stage == "fit", self.start, asked_for_last, self._config_as_paced, self.reopens
        )
        folder, kept_step = choice.choose(self.run.path, self._parsed(self.parser)["data"])
        self.run.path = folder.path
        if kept_step is not None:
            self.model.metrics_file.keep_until(kept_step)
            self.run.rewind(kept_step)
        self.model.config_text = self._config_text(self.run)
        log.info(f"Run folder: {self.run.path}")
        if self.start and self.stage == "fit":
            done = self.start.step >= self.trainer.max_steps
            log.info(f"Resuming after step {self.start.step}{': raise --trainer.max_steps to train on' * done}.")
            if kept_step is not None:
                if done and (self.start.validated or not self.trainer.limit_val_batches):
                    return  # nothing will be made, so config.yaml goes on describing what was
                self._keep_finished_run(self.start)
        self.run.mark(self.command, finished=False)
        self.save_config(self.model.config_text)

    def save_config(self, text: str) -> None:
        replace_file(self.run.config, text)
        if self.trust.covers(config := yaml.safe_load(text)):
            remember(config)

    def _keep_finished_run(self, start: Start) -> None:
        """Training it on under other settings makes another model, which must not replace the only copy of this one."""
        changed = changed_flags(start.config, self.model.config)
        if not self.run.is_unfinished("fit") and not all(name.startswith("--trainer.") for name in changed):
            self.run.keep_checkpoint("last", start.step)

    def _config_as_paced(self, folder: RunFolder) -> str:
        """With the folder's own pace, so that work which a server broke off goes on after its cure."""
        pace = {}
        with suppress(OSError, yaml.YAMLError, LookupError, TypeError):
            saved = yaml.safe_load(folder.config.read_bytes())["sampler"]["init_args"]
            pace = {name: saved[name] for name in PACE_FLAGS if f"sampler.init_args.{name}" in self.config}
        return self._config_text(folder, pace)

    def _config_text(self, folder: RunFolder, pace: dict[str, Any] | None = None) -> str:
        """It reruns the whole run, so a resume keeps the checkpoint that the run first started from."""
        config = self.config.clone()
        for name, value in (pace or {}).items():
            config.sampler.init_args[name] = value
        config.output, config.ckpt_path = str(folder.path), str(self.checkpoint) if self.checkpoint else None
        if self.start and self.stage == "fit" and self.start.is_last_of(folder):
            config.ckpt_path = self.start.config.get("ckpt_path")
        return self.parser.dump(config, skip_unset=False)

    def run_stage(self) -> None:
        stage, options = getattr(self.trainer, self.stage), {} if self.stage == "fit" else {"verbose": False}
        try:
            with self.model.collector.sampler:  # so that a run that stops saves first, and then sees to its server
                stage(self.model, datamodule=self.datamodule, ckpt_path=self.checkpoint, **options)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise UserError(f"cannot write to {self.run.path} ({error.strerror}): make room, and resume") from error
            raise


def _source(item: Any) -> Source | str:
    return item if isinstance(item, Source | str) else Source(**item)


def _listed(value: Any) -> list[Any]:
    return [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, list) else [value]


def run(argv: list[str]) -> None:
    cli = ReasoningCLI(argv, stage=argv[0])
    if not cli.trainer.is_global_zero:
        cli.run_stage()
        return
    try:
        cli.open_run_folder()
        connect_wandb(cli.trainer, cli.run)
        cli.run_stage()
        cli.run.mark(cli.command, finished=True)
    finally:
        cli.run.release()
    print(outcome_text(cli.run, trained=cli.stage == "fit"))
