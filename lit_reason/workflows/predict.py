"""`predict`: answers to questions that have no gold."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lit_reason.analysis.wording import counted
from lit_reason.config import Config
from lit_reason.errors import require
from lit_reason.llm import LLM
from lit_reason.predict.folder import COMMAND, open_folder, open_journal, summary_text, write_predictions
from lit_reason.predict.input_rows import InputRows
from lit_reason.predict.journal import Journal
from lit_reason.predict.solver import Questions, Solver
from lit_reason.progress import Progress
from lit_reason.runs.changes import warn_of_changes
from lit_reason.runs.flags import PACE
from lit_reason.sampling.sampler import Workload
from lit_reason.step.episodes.workers import keeping_tools
from lit_reason.step.fingerprints import of_checkpoint
from lit_reason.storage.run_folder import RunFolder
from lit_reason.tasks import Task
from lit_reason.terminal import one_line, printable
from lit_reason.workflows.folders import save_config
from lit_reason.workflows.machine import Machine, checked_llm

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 60  # where there is no terminal


def predict(config: Config) -> str | None:
    """Rank 0 gets the closing text. Under a launcher, the others would answer everything again."""
    assert config.output
    llm, machine, data = checked_llm(config, "predict"), Machine.of(config, "predict"), config.data
    require(data.predict, "there is nothing to answer: set --data.predict to a file of questions")
    if not machine.is_first:
        return None
    if data.protocol.samples > 1:
        log.warning("Each problem gets one answer: --eval.samples does not apply here.")
    with tempfile.TemporaryFile() as spool:
        resets = bool(config.task.tool_use and config.task.tool_use.environment)
        rows = InputRows(data.questions, spool, resets or type(config.task).messages is not Task.messages, resets)
        for warning in [*data.questions.notes, *rows.warnings()]:
            log.warning(one_line(f"{data.predict}: {warning}"))
        try:
            run = open_folder(config.output, _deciding_settings(config, llm, rows))
            save_config(config.writing_to(run.path), run)
            log.info(f"Run folder: {run.path}")
            log.info(f"{counted(len(rows.questions.problems), 'row')}, N = {data.protocol.problems_per_prompt}")
            with open_journal(run, len(rows.questions.problems)) as journal:
                with solving(config, llm, machine, run.path) as solver:
                    _solve_with_progress(solver, rows.questions, journal)
                summary = write_predictions(run, rows, journal)
            run.mark(COMMAND, finished=True)
        finally:
            RunFolder.release()
    return f"{summary_text(summary)}\n\n{printable(f'Saved in {run.predictions}')}"


@contextmanager
def solving(config: Config, llm: LLM, machine: Machine, logs: Path | None) -> Iterator[Solver]:
    """The model is loaded whole, in this process alone."""
    if config.start:
        warn_of_changes(config.start.made_by, llm.made_by)
    llm.sampler.workload = Workload(folder=logs)
    llm = llm.loaded(machine.device, machine.dtype).trained(config.checkpoint_path)
    with llm.serving(), keeping_tools():
        yield Solver(llm, config.task, config.data.protocol, config.data.seed)


def _deciding_settings(config: Config, llm: LLM, rows: InputRows) -> dict[str, Any]:
    """All that decides the answers. An unfinished prediction is taken up only if none of it has changed."""
    stored = config.as_dict()
    sampler = stored["sampler"]
    flags = {name: value for name, value in sampler.get("init_args", {}).items() if f"--sampler.{name}" not in PACE}
    flags.pop("args", None)
    # Format 1 leaves out an empty brief text and the task `math`.
    if not stored["prompt"].get("init_args", {}).get("brief_text", True):
        del stored["prompt"]["init_args"]["brief_text"]
    folders = filter(None, (llm.source.base, llm.source.adapter))
    files = [file for name in folders for end in ("safetensors", "bin") for file in Path(name).glob(f"*.{end}")]
    weights = [file for file in (*sorted(files), config.checkpoint_path) if file and file.is_file()]
    return {
        "input": rows.digest,
        "policy": stored["policy"],
        "weights": [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in weights],
        "made_by": llm.made_by | of_checkpoint(config.checkpoint_path),
        "prompt": stored["prompt"],
        "task": None if config.task.name == "math" else config.task.description,
        "sampler": sampler | {"init_args": flags},
        **{f"eval.{name}": value for name, value in asdict(config.data.protocol).items() if name != "samples"},
        "budget.eval_tokens": llm.limits.tokens,
        "budget.force_answer": llm.forcing and [llm.limits.answer_tokens],
        "seed_everything": config.data.seed,
    }


def _solve_with_progress(solver: Solver, questions: Questions, journal: Journal) -> None:
    total = len(questions.problems) - len(questions.faults)

    def spent() -> str:
        return f"{counted(journal.spent.tokens, 'token')} sampled"

    def done() -> str:
        return f"{journal.settled.count(1):,} of {counted(total, 'problem')} done, {spent()}"

    if journal.spent.prompts:
        log.info(f"Going on with {done()}.")
    progress = Progress("problems", total, journal.settled.count(1), solver.llm.stages.shown, _SECONDS_BETWEEN_LINES)
    try:
        with progress.bar:
            solver.solve(questions, journal, lambda count: progress.advance(spent(), count))
    except BaseException:
        log.warning(f"{done()}. The same command goes on from here.")
        raise
