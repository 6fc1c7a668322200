"""The chosen model beside the starting one on the test set, in rounds until the verdict is clear. Then its rival."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

from lit_reason.analysis.folders import TEST_SET, compare_compressed, rank_compressed
from lit_reason.analysis.metrics import headline
from lit_reason.analysis.runs import read_baselines
from lit_reason.analysis.standing import DOES_AS_WELL
from lit_reason.analysis.verdict import Outcome
from lit_reason.compression import candidate
from lit_reason.compression.folder import JUDGING_PARTS
from lit_reason.compression.rival import choose_rival
from lit_reason.compression.sets import count, lowest
from lit_reason.compression.sizes import Size
from lit_reason.errors import require
from lit_reason.evaluation.evaluator import evaluate
from lit_reason.evaluation.replay import Replay
from lit_reason.evaluation.suite import Suite
from lit_reason.llm import LLM
from lit_reason.preflight.alternatives import BASE, Alternative, alternatives
from lit_reason.ranks import Ranks
from lit_reason.step.fingerprints import of_checkpoint
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import SETTINGS_FILE, read_evaluation, read_settings
from lit_reason.storage.ownership import remove_files
from lit_reason.storage.run_folder import evaluation_files
from lit_reason.tasks.agree import PROSE_SET, StillProseTask
from lit_reason.tasks.instructions import SET_NAME, InstructionsTask
from lit_reason.terminal import one_line
from lit_reason.workflows.compressing import models
from lit_reason.workflows.compressing.job import Job, write

log = logging.getLogger(__name__)

_FEWEST_FOR_RIVAL = 400  # replies
Model = Callable[[], AbstractContextManager[LLM]]


def judge(job: Job) -> None:
    folder, state = job.folder, job.state
    checkpoint = Ranks.on_first(lambda: _chosen_checkpoint(job))
    if Ranks.on_first(lambda: candidate.is_handed_over(folder, state)):
        require(
            all(map(models.is_evaluated, _suites(job, "base") | _suites(job, "trained"))),
            f"the evaluations behind {folder.model} are gone: move it away, and run this again to judge anew",
        )
        return
    job.claim(*JUDGING_PARTS)
    if "verdict.json" in state.claimed:
        write(lambda: folder.verdict.unlink(missing_ok=True))
    models.export(job, checkpoint, state.strength)
    if models.export_fits(job):
        write(lambda: candidate.discard_other_weights(folder, list(_suites(job, "trained"))))
    while True:
        of_rounds = f", in round {state.round + 1} of at most {len(state.rounds)}" if len(state.rounds) > 1 else ""
        job.clock.announce(f"Judging on {present_size(job)}{of_rounds}")
        _evaluate(job, partial(models.starting, job), _suites(job, "base"))
        _evaluate(job, partial(models.exported, job, checkpoint, state.strength), _suites(job, "trained"))
        if state.round + 1 >= len(state.rounds) or Ranks.on_first(lambda: _is_settled(job)):
            break
        state.round += 1
        job.save()
    if rival := Ranks.on_first(lambda: _rival(job)):
        _evaluate_rival(job, rival)


def present_size(job: Job) -> Size:
    """Of the round that is being judged, or with which judging has ended."""
    if not job.state.rounds:  # a folder of format 1
        return job.largest_test
    present = job.state.rounds[job.state.round]
    return Size(int(present["problems"]), int(present["samples"]))


def rounds_note(job: Job) -> Iterator[str]:
    if len(job.state.rounds) > 1:
        yield (
            f"Judging ended with round {job.state.round + 1} of at most {len(job.state.rounds)}, on "
            f"{present_size(job)}. The last would have had {job.largest_test}."
        )


def _chosen_checkpoint(job: Job) -> Path:
    checkpoint = job.folder.checkpoint
    require(
        of_checkpoint(checkpoint) == job.state.chosen,
        f"the checkpoint that was chosen in {checkpoint.parent} has been changed or removed, so "
        "the verdict would not be about the exported model: put it back, or choose another --output",
    )
    return checkpoint


def _is_settled(job: Job) -> bool:
    """More replies cannot clear a doubt about an evaluation."""
    verdict = compare_compressed(job.folder.path).verdict
    if verdict.outcome is not Outcome.INCONCLUSIVE or verdict.doubts:
        return True
    log.info(f"{one_line(verdict.reasons[0])} Judging goes on.")
    return False


def _test_suite(job: Job, size: Size) -> Suite:
    """A smaller size has the first of a larger one's problems and samples, with the same seeds."""
    return replace(job.suite, sets=lowest(job.split.judging, size.problems)).asked(samples=size.samples)


def _suites(job: Job, model: str) -> dict[Path, Suite]:
    """By the folder of their evaluation."""
    others = replace(job.suite, tasks={**job.suite.tasks, SET_NAME: InstructionsTask(), PROSE_SET: StillProseTask()})
    suites = {TEST_SET: _test_suite(job, present_size(job))}
    for name, sets in job.split.other_skills.items():
        suites[name] = replace(others, sets=sets).asked(samples=job.asked_samples)
    return {job.folder.path / name / model: suite for name, suite in suites.items()}


def _evaluate(job: Job, model: Model, suites: dict[Path, Suite], alternative: Alternative = BASE) -> None:
    """An evaluation of another size is made anew. Its rollouts are stored, so none is sampled twice."""
    for folder, suite in suites.items():
        if _stored_size(folder) not in (None, Size(count(dict(suite.sets)), suite.protocol.samples)):
            write(partial(_remove, folder, job.folder.path))
    if not (wanted := [folder for folder in suites if not models.is_evaluated(folder)]):
        return
    with model() as llm:
        replay = Replay.of(llm, job.suite.protocol, job.folder.rollouts)
        stream = replay.cut if alternative.limit else replay.record  # forcing reuses the starting model's rollouts
        for folder in wanted:
            log.info(f"Evaluating {folder.relative_to(job.folder.path)}")
            evaluate(*alternative.applied(llm, suites[folder]), folder, stream=stream)


def _remove(evaluation: Path, root: Path) -> None:
    remove_files(evaluation_files(evaluation), root)


def _stored_size(folder: Path) -> Size | None:
    settings = Ranks.on_first(lambda: read_settings(folder) if (folder / SETTINGS_FILE).is_file() else None)
    return Size(sum(settings.sets.values()), settings.samples) if settings else None


def _rival(job: Job) -> Alternative | None:
    free, folder = read_baselines(job.folder.free), job.folder
    validation = folder.fit.evaluation(read_checkpoint(folder.checkpoint)["global_step"])
    validation = folder.path / job.state.validation if job.state.validation else validation
    tokens = headline(read_evaluation(validation))["tokens_per_problem"] if validation.is_dir() else math.inf
    name = choose_rival(free, tokens, job.config.margin)
    return next((each for each in alternatives(job.settings.baselines, free["base"]) if each.name == name), None)


def _evaluate_rival(job: Job, rival: Alternative) -> None:
    """Few samples show that it is no match. One that may be a match needs as much proof as the trained model."""
    folder, whole = job.folder.path / TEST_SET / rival.name, present_size(job)
    few = Size(whole.problems, math.ceil(_FEWEST_FOR_RIVAL / whole.problems))
    starting = partial(models.starting, job)
    if few.samples < whole.samples and _stored_size(folder) != whole:
        _evaluate(job, starting, {folder: _test_suite(job, few)}, rival)
        standing = Ranks.on_first(lambda: rank_compressed(job.folder.path, None, ()).comparison.standing)
        if standing and standing.standing not in DOES_AS_WELL:
            return
    _evaluate(job, starting, {folder: _test_suite(job, whole)}, rival)
