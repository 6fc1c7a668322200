"""`lit-reason predict`: answers to questions that have no gold."""

import logging
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from lit_reason.analysis.wording import counted
from lit_reason.callbacks.progress import Progress
from lit_reason.changes import warn_of_changes
from lit_reason.cli.trainer import PACE_FLAGS, ReasoningCLI
from lit_reason.errors import require
from lit_reason.predict.folder import open_folder, open_journal, summary_text, write_predictions
from lit_reason.predict.input_rows import InputRows
from lit_reason.predict.journal import Journal
from lit_reason.predict.solver import Questions, Solver
from lit_reason.sampling.sampler import Workload
from lit_reason.step.fingerprints import of_checkpoint
from lit_reason.storage.settings_file import SETTINGS_FILE, read_settings
from lit_reason.strategies import compute_type
from lit_reason.tasks import Task
from lit_reason.terminal import one_line, printable

log = logging.getLogger(__name__)

# They say where and how fast a sampler runs, so a prediction may go on with others.
_VLLM_FLAGS = ("launch", "gpus", "tensor_parallel", "args")
_MACHINE_FLAGS = (*PACE_FLAGS, *_VLLM_FLAGS, "urls", "max_rollouts", "kv_gib", "merge", "compile")
_SECONDS_BETWEEN_LINES = 60  # where there is no terminal


class PredictCLI(ReasoningCLI):
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """An export's own settings come first, as a checkpoint's do."""
        super().parse_arguments(parser, args)
        name = self.config.policy.name
        if name and not self.start and (exported := read_settings(name, self.trust)):
            log.info(
                f"Using the prompt format and settings in the model's {SETTINGS_FILE}, unless flags say otherwise."
            )
            self.parse_over(exported, parser, args)

    def deciding_settings(self, rows: InputRows) -> dict[str, Any]:
        """All that decides the answers. An unfinished prediction is taken up only if none of it has changed."""
        config, module = yaml.safe_load(self._config_text(self.run)), self.model
        sampler = config["sampler"]
        flags = {name: value for name, value in sampler.get("init_args", {}).items() if name not in _MACHINE_FLAGS}
        if not config["prompt"].get("init_args", {}).get("brief_text", True):  # as before there was one
            del config["prompt"]["init_args"]["brief_text"]
        folders = filter(None, (module.source.base, module.source.adapter))
        files = [file for name in folders for end in ("safetensors", "bin") for file in Path(name).glob(f"*.{end}")]
        weights = [file for file in (*sorted(files), self.checkpoint) if file and file.is_file()]
        return {
            "input": rows.digest,
            "policy": config["policy"],
            "weights": [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in weights],
            "made_by": module.lineage.model | of_checkpoint(self.checkpoint),
            "prompt": config["prompt"],
            "task": None if module.task.name == "math" else module.task.description,  # as before there were tasks
            "sampler": sampler | {"init_args": flags},
            **{f"eval.{name}": value for name, value in asdict(self.datamodule.protocol).items() if name != "samples"},
            "budget.eval_tokens": module.budget.eval_tokens,
            "budget.force_answer": module.budget.forcing and [module.budget.answer_tokens],
            "seed_everything": self.datamodule.seed,
        }

    def predict(self, rows: InputRows) -> dict[str, Any]:
        protocol = self.datamodule.protocol
        self.save_config(self._config_text(self.run))
        log.info(f"Run folder: {self.run.path}")
        log.info(f"{counted(len(rows.questions.problems), 'row')}, N = {protocol.problems_per_prompt}")
        self.model.collector.sampler.workload = Workload(folder=self.run.logs)
        solver = Solver(self.model, protocol, self.datamodule.seed)
        with open_journal(self.run, len(rows.questions.problems)) as journal:
            with solver.serving(self.trainer.strategy.root_device, compute_type(self.trainer), self.checkpoint):
                self._solve_with_progress(solver, rows.questions, journal)
            return write_predictions(self.run, rows, journal)

    def _solve_with_progress(self, solver: Solver, questions: Questions, journal: Journal) -> None:
        total = len(questions.problems) - len(questions.faults)

        def spent() -> str:
            return f"{counted(journal.spent.tokens, 'token')} sampled"

        shown = self.config.trainer.enable_progress_bar is not False
        if journal.spent.prompts:
            log.info(f"Going on with {journal.settled.count(1):,} of {counted(total, 'problem')} done, {spent()}.")
        progress = Progress("problems", total, journal.settled.count(1), shown, _SECONDS_BETWEEN_LINES)
        try:
            with progress.bar:
                solver.solve(questions, journal, lambda count: progress.advance(spent(), count))
        except BaseException:
            done = f"{journal.settled.count(1):,} of {counted(total, 'problem')} done"
            log.warning(f"{done}, {spent()}. The same command goes on from here.")
            raise


def run(argv: list[str]) -> None:
    cli = PredictCLI(argv, stage="predict")
    require(cli.datamodule.predict, "there is nothing to answer: set --data.predict to a file of questions")
    if not cli.trainer.is_global_zero:  # under a launcher, the others would answer everything again
        return
    if cli.start:
        warn_of_changes(cli.start.made_by, cli.model.lineage.model)
    if cli.datamodule.protocol.samples > 1:
        log.warning("Each problem gets one answer: --eval.samples does not apply here.")
    with tempfile.TemporaryFile() as spool:
        rows = InputRows(cli.datamodule.questions, spool, keep_rows=type(cli.model.task).messages is not Task.messages)
        for warning in [*cli.datamodule.questions.notes, *rows.warnings()]:
            log.warning(one_line(f"{cli.datamodule.predict}: {warning}"))
        try:
            cli.run = open_folder(cli.run.path, cli.deciding_settings(rows))
            summary = cli.predict(rows)
            cli.run.mark(cli.command, finished=True)
        finally:
            cli.run.release()
    print(f"{summary_text(summary)}\n\n{printable(f'Saved in {cli.run.predictions}')}")
