"""`compress`: check, try the free alternatives, train, choose, judge, and hand over."""

import logging
from contextlib import ExitStack, closing

from lit_reason.compression import candidate
from lit_reason.compression.clock import Clock, seconds_of
from lit_reason.compression.conclusion import CompressResult, conclude, finished_result
from lit_reason.compression.folder import CLOSING_PARTS
from lit_reason.compression.sets import count
from lit_reason.config import Config
from lit_reason.errors import require
from lit_reason.ranks import Ranks
from lit_reason.step.episodes.workers import keeping_tools
from lit_reason.storage.run_folder import RunFolder
from lit_reason.workflows.compressing import choosing, judging, measuring, models, training
from lit_reason.workflows.compressing.job import CompressSettings, Job
from lit_reason.workflows.folders import disk_errors

log = logging.getLogger(__name__)


def compress(config: Config, settings: CompressSettings, clock: Clock) -> CompressResult | None:
    """Only rank 0 gets the result."""
    require(not config.budget.force_answer, "`compress` tries forcing itself: leave --budget.force_answer out")
    require(config.data.holdout_by != "position", "`compress` splits by content: leave --data.holdout_by out")
    require(config.trainer["max_steps"] != 0, "`compress` has to train: raise --trainer.max_steps, or use `baselines`")
    require(
        config.trainer["enable_checkpointing"] is not False and config.trainer["limit_val_batches"] is None,
        "`compress` chooses a checkpoint by whole validations: "
        "leave --trainer.enable_checkpointing and --trainer.limit_val_batches out",
    )
    clock.limit = seconds_of(settings.time_limit)
    with closing(config.task.grader), keeping_tools(), ExitStack() as locks:
        job = Job(config, settings, clock)
        job.open(locks)
        locks.enter_context(disk_errors(RunFolder(job.folder.path)))
        if result := Ranks.on_first(lambda: finished_result(job.folder, job.state.summary)):
            log.info(f"{job.folder.path} already holds the result of this command.")
            return result if job.machine.is_first else None
        locks.callback(job.keep_time)
        _run_stages(job)
        return _conclude(job) if job.machine.is_first else None


def _run_stages(job: Job) -> None:
    """Each stage leaves its result in the state, and is then not run again."""
    if "validation" in job.state.seconds:
        job.adopt_stored()
    else:
        measuring.try_free_alternatives(job)
    if not job.state.training_ended:
        training.train(job)
    if not job.state.chosen:
        choosing.choose(job)
    if not job.state.unjudged:
        judging.judge(job)


def _conclude(job: Job) -> CompressResult | None:
    folder, state = job.folder, job.state
    job.clock.announce("[5/5] Writing the results", job.costs().closing)
    folder.claim(state, *CLOSING_PARTS)
    job.keep_time()  # the report tells it
    notes = [f"{state.training_ended} {choosing.choice_note(job)}"]
    sizes = {name: count(sets) for name, sets in job.split.named.items()} | {"judging": 0}
    if not state.unjudged:
        notes += [*judging.rounds_note(job), *candidate.export_notes(state, models.export_fits(job))]
        sizes["judging"] = judging.present_size(job).problems
    state.summary = conclude(folder, job.config.margin, notes, sizes)
    folder.write(state)
    RunFolder(folder.path).mark("compress", finished=True)
    return finished_result(folder, state.summary)
