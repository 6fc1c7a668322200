"""Before training: the model as it is, what the run will cost, and the free alternatives."""

import logging
from dataclasses import replace

from lit_reason.analysis.baselines import write_table
from lit_reason.analysis.scores import score
from lit_reason.compression import outlook
from lit_reason.compression.findings import require_showable
from lit_reason.compression.hardware import fitting_settings
from lit_reason.compression.limit import measured_limit, require_few_cut
from lit_reason.llm import LLM
from lit_reason.preflight import fitting
from lit_reason.ranks import Ranks
from lit_reason.storage.evaluation import SETTINGS_FILE, Evaluation, read_settings
from lit_reason.storage.run_folder import RunFolder
from lit_reason.terminal import one_line
from lit_reason.workflows.baselines import Study
from lit_reason.workflows.compressing.choosing import LOWER_STRENGTHS
from lit_reason.workflows.compressing.job import LIMIT, Job, write
from lit_reason.workflows.compressing.training import cost_of_steps, validations_in
from lit_reason.workflows.folders import save_config

log = logging.getLogger(__name__)

_FREE_SHARE = 0.1  # the most of --time_limit that the free alternatives take
_SLOW_LOADING = 25e6  # parameters a second


def try_free_alternatives(job: Job) -> None:
    folder, clock, settings = job.folder.free, job.clock, job.settings.baselines
    clock.announce("[2/5] Measuring the model as it is, and what saves tokens with no training")
    job.claim("free")
    started = clock.spent
    with job.machine.running(job.starting_model(), job.config.task, folder) as llm:
        # The first load may include a download, which the later ones will not repeat.
        loading = min(clock.spent - started, 1 + job.planned_run().weights.count / _SLOW_LOADING)
        job.state.made_by |= llm.made_by  # only now are the Hub's weights sure to be here
        job.save()
        study = Study(llm.limited(tokens=_limit(job, llm)), job.suite, folder)
        job.adopt({LIMIT: study.llm.limits.tokens})
        write(lambda: save_config(job.in_folder(folder), RunFolder(folder)))
        base, sampling = study.measure_base()
        require_showable(base)
        outlook.require_some_solved(base)
        require_few_cut(study.llm, job.suite, study.replay)
        _fit_hardware(job)
        affordable = Ranks().gather(1 + _FREE_SHARE * clock.limit / max(sampling, 1e-3))[0]
        limited_by = "--time_limit" if affordable < settings.allowance else "--baselines.allowance"
        settings = replace(settings, allowance=min(settings.allowance, affordable))
        seconds = {"validation": sampling, "loading": loading}
        log.info(_bill(job, base, seconds, settings.allowance))
        log.info("\n".join(study.measure_alternatives(base, settings, job.config.data.check_packing, limited_by)))
        write(lambda: write_table(folder))
        write(lambda: RunFolder(folder).mark("baselines", finished=True))
        job.state.config = job.stored_config()
        job.state.seconds |= seconds
        job.save()


def _limit(job: Job, llm: LLM) -> int:
    begun = job.folder.base
    if LIMIT in job.settings.fixed:
        return llm.limits.tokens
    if stored := Ranks.on_first(lambda: (begun / SETTINGS_FILE).is_file() and read_settings(begun).token_limit):
        return stored
    return measured_limit(llm, job.suite, Study(llm, job.suite, job.folder.free).replay)


def _fit_hardware(job: Job) -> None:
    log.info(f"Replies are limited to {job.config.budget.eval_tokens:,} tokens (--budget.eval_tokens).")
    if job.machine.device.type == "cuda" and "policy.nf4" in job.sized:
        chosen, reason = Ranks.on_first(lambda: fitting_settings(job.planned_run(), job.settings.fixed))
        job.adopt(chosen)
        log.info(f"Hardware: {fitting.as_flags(chosen) or 'nothing is changed'}, because {reason}.")
    for warning in fitting.memory_finding(job.planned_run(), "device").warnings:
        log.warning(f"warning: {one_line(warning)}")


def _bill(job: Job, base: Evaluation, seconds: dict[str, float], allowance: float) -> str:
    """What each stage costs in full, from the one validation that has been sampled."""
    scores, costs = score(base), job.costs(seconds)
    training = cost_of_steps(job.config, scores, costs.validation)
    tokens = scores.tokens.sum() * scores.samples

    def validations(times: float) -> tuple[float, float]:
        return times * tokens, times * costs.validation

    judging = (costs.after_training() - costs.closing) / costs.validation * tokens
    stages = {
        "the free alternatives": validations(allowance - 1),
        "training": (training.tokens, training.seconds),
        "validations": validations(validations_in(job.config, job.config.trainer["max_steps"]) + len(LOWER_STRENGTHS)),
        "exporting and judging": (judging, costs.after_training()),
    }
    return outlook.bill(stages, job.settings.baselines.prices, job.clock.left)
