"""After training: the checkpoint and the strength to judge, chosen on the validation set, and how large a test."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path

from lit_reason.analysis.episodes import stored_prices, why_costlier
from lit_reason.analysis.holding import why_rejected
from lit_reason.analysis.pairing import pair
from lit_reason.analysis.scores import score
from lit_reason.analysis.wording import token_words
from lit_reason.compression.folder import JUDGING_PARTS
from lit_reason.compression.recipe import BREVITY, RECOMMENDED
from lit_reason.compression.rounds import disagreement, plan_rounds
from lit_reason.compression.sizes import Size
from lit_reason.evaluation.evaluator import evaluate
from lit_reason.ranks import Ranks
from lit_reason.step.fingerprints import of_checkpoint
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import read_evaluation
from lit_reason.workflows.compressing import models
from lit_reason.workflows.compressing.job import Job
from lit_reason.workflows.compressing.training import steps_done

log = logging.getLogger(__name__)

LOWER_STRENGTHS = (0.8, 0.6, 0.4, 0.2)
_WORTH_JUDGING = 0.97  # times the tokens to beat: a smaller saving is mostly noise
_NO_SAVING = "no checkpoint saved tokens and held on the validation set"


@dataclass(frozen=True)
class Trial:
    """A checkpoint at a strength, on the validation set."""

    checkpoint: Path
    strength: float
    validation: Path
    token_ratio: float  # to the starting model
    rejected: str | None  # why
    disagreement: float


def choose(job: Job) -> None:
    job.clock.announce("[4/5] Choosing on the validation set, exporting, and judging", job.costs().after_training())
    Ranks.on_first(lambda: steps_done(job))
    job.claim(*JUDGING_PARTS)
    best, state = job.folder.fit.checkpoint("best"), job.state
    last = _trial(job, job.folder.fit.checkpoint("last"), 1.0)
    chosen = _trial(job, best, 1.0) if Ranks.on_first(best.is_file) else None
    if chosen and (chosen.rejected or not _beats(chosen, None)):
        chosen = None
    if not chosen or job.config.checkpoint.best != "accuracy":
        chosen = _strongest_that_holds(job, last, chosen)
    if chosen:
        state.rounds = _rounds(job, chosen)
    elif _beats(last, None):
        state.unjudged = f"on the validation set {last.rejected}, and no lower strength both held and saved tokens"
    else:
        state.unjudged = _NO_SAVING
    settled = chosen or last
    state.checkpoint = settled.checkpoint.stem
    state.strength = settled.strength
    state.validation = settled.validation.relative_to(job.folder.path).as_posix()
    state.chosen = Ranks.on_first(lambda: of_checkpoint(settled.checkpoint))
    job.save()


def _strongest_that_holds(job: Job, last: Trial, fallback: Trial | None) -> Trial | None:
    """Of the last checkpoint, which has been pressed the hardest. It must be cheaper than the fallback."""
    trial = last
    for strength in LOWER_STRENGTHS:
        if not (trial.rejected and _beats(trial, fallback)) or (fallback and _is_late(job)):
            break
        log.info(f"At strength {trial.strength:g}, {trial.rejected} on the validation set. Trying {strength:g}.")
        trial = _trial(job, last.checkpoint, strength)
    return trial if _beats(trial, fallback) and not trial.rejected else fallback


def _beats(trial: Trial, other: Trial | None) -> bool:
    """With no other, whether it beats the starting model."""
    return trial.token_ratio <= _WORTH_JUDGING * (other.token_ratio if other else 1)


def _is_late(job: Job) -> bool:
    costs = job.costs()
    return Ranks.on_first(lambda: job.clock.left < costs.validation + costs.after_training())


def _trial(job: Job, checkpoint: Path, strength: float) -> Trial:
    """Training has validated its checkpoints at full strength, unless it stalled."""
    folder = Ranks.on_first(lambda: job.folder.fit.evaluation(read_checkpoint(checkpoint)["global_step"]))
    if strength != 1 or not models.is_evaluated(folder):
        folder = job.folder.path / "strengths" / f"{checkpoint.stem}-{strength:g}"
    if not models.is_evaluated(folder):
        models.export(job, checkpoint, strength)
        with models.exported(job, checkpoint, strength) as llm:
            evaluate(llm, job.suite, folder)

    def measured() -> Trial:
        pairs = pair(score(read_evaluation(job.folder.base)), score(read_evaluation(folder)))
        ratio = float(pairs.tuned.tokens.sum() / pairs.base.tokens.sum())
        prices = stored_prices(asdict(job.settings.baselines))
        rejected = why_rejected(pairs, job.config.margin) or why_costlier(pairs, prices)
        return Trial(checkpoint, strength, folder, ratio, rejected, disagreement(pairs))

    return Ranks.on_first(measured)


def _rounds(job: Job, chosen: Trial) -> list[dict[str, float]]:
    most = job.largest_test
    # Packed prompts are dealt anew for another number of problems, and their replies could not be kept.
    problems = most.problems if job.suite.protocol.problems_per_prompt > 1 else 1
    fewest = most if job.settings.test_size else Size(problems, job.asked_samples)
    rounds = plan_rounds(fewest, most, job.config.margin, chosen.disagreement)
    log.info(
        f"The chosen model spends {token_words(chosen.token_ratio)} on the validation set, and its grade differs from "
        f"the starting model's on about {chosen.disagreement:.0%} of the replies."
    )
    return list(map(asdict, rounds))


def choice_note(job: Job) -> str:
    step = read_checkpoint(job.folder.checkpoint)["global_step"]
    if job.state.unjudged:
        note = f"Nothing was put on the test set. These are the figures of step {step} on the validation set."
        pruned_little = job.settings.method == RECOMMENDED and job.state.unjudged == _NO_SAVING
        return f"{note} To press harder, try --config {BREVITY}." if pruned_little else note
    if job.state.strength == 1:
        return f"Step {step} was chosen on the validation set."
    return (
        f"The whole of step {step}'s change did not hold on the validation set, so it was judged at the strongest "
        f"setting that did: --strength={job.state.strength:g}."
    )
