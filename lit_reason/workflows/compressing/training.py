"""The training of a `compress`, which ends in time to be judged."""

import logging
import math
import shutil
from dataclasses import replace
from pathlib import Path

from lit_reason.analysis.cost import Cost, training_cost
from lit_reason.analysis.metrics import headline
from lit_reason.analysis.runs import read_baselines
from lit_reason.analysis.scores import Scores, score
from lit_reason.analysis.wording import counted
from lit_reason.callbacks.stalls import Stalled
from lit_reason.compression import outlook
from lit_reason.compression.clock import Costs, Deadline
from lit_reason.compression.rival import cheapest_share
from lit_reason.compression.sizes import shortfall
from lit_reason.config import Config, spec_of
from lit_reason.errors import require
from lit_reason.methods.method import method_at
from lit_reason.methods.prune import Prune
from lit_reason.ranks import Ranks
from lit_reason.runs.start import find_start
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import read_evaluation
from lit_reason.workflows import fit
from lit_reason.workflows.baselines import plan_of
from lit_reason.workflows.compressing.job import Job, free_memory, write

log = logging.getLogger(__name__)

_JUDGING_SHARE = 0.6  # the most of the time that is left before training that judging takes
_FEWEST_JUDGED = 32  # problems, however short the time
_FEWEST_PRUNED = 16


def train(job: Job) -> None:
    folder = job.folder.fit.path
    job.claim("fit", "rollouts")
    job.state.judged_replies, costs, tokens = Ranks.on_first(lambda: _plan(job))
    free_memory()
    start = find_start("last", folder, training=True)
    config = replace(job.in_folder(folder), start=start, resumes_last=True, replay_folder=job.folder.rollouts)
    config = config if start else _pruning_in_time(job, config, costs)
    config.checkpoint.how_to_go_on = "If the command ends here, run it again to go on."
    deadline = Deadline(job.clock, costs, tokens)
    module, trainer = fit.build(config, "fit", [deadline])
    with fit.opened(module, trainer, "fit"):
        if not start and job.starting_model().settings == config.policy:  # step 0 has been validated already
            write(lambda: shutil.copytree(job.folder.base, module.run.evaluation(0), dirs_exist_ok=True))
        try:
            fit.run_loop(module, trainer, "fit")
            is_whole = trainer.global_step == config.last_step
            why = "which is all that its method takes" if is_whole else "which is the limit of --trainer.max_steps"
            why = "to leave time to judge" if deadline.reached else why
            why = "as it had stopped gaining" if config.plateau.is_flat else why
        except Stalled as stop:  # what it has learned so far is still judged
            why = f"because {stop}"
    job.state.training_ended = f"Training ended after {counted(trainer.global_step, 'step')}, {why}."
    job.save()
    module.unload()
    trainer.strategy.optimizers = []
    module.llm.ranks.raise_if_signalled()


def _pruning_in_time(job: Job, config: Config, costs: Costs) -> Config:
    """Pruning takes one step, which no deadline can cut short. So it gets only the problems that there is time for."""
    method, *later = config.phases
    if later or not isinstance(method, Prune) or job.clock.limit == math.inf:
        return config

    def affordable() -> int:
        seconds = cost_of_steps(config, score(read_evaluation(job.folder.base)), costs.validation).seconds
        share = (job.clock.left - costs.after_training() - costs.validation) / max(seconds, 1e-3)
        return max(int(share * method.problems), _FEWEST_PRUNED)

    if (problems := Ranks.on_first(affordable)) >= method.problems:
        return config
    log.warning(f"warning: --time_limit leaves time to learn from only {problems} problems, of {method.problems}.")
    fewer = replace(method, problems=problems)
    return replace(config, methods=[fewer], written=config.written | {"methods": [spec_of(fewer)]})


def cost_of_steps(config: Config, base: Scores, seconds: float, done: int = 0) -> Cost:
    """`seconds` is what `base` took to sample. A method that learns from stored replies takes only time."""
    plan, steps = plan_of(config, Path()), range(done, config.trainer["max_steps"])
    on_policy = sum(method_at(config.phases, step)[0].on_policy for step in steps)
    sampled = training_cost(base, replace(plan, steps=on_policy), seconds)
    stored = replace(plan, steps=len(steps) - on_policy, rollouts=config.data.prompts_per_step)
    return replace(sampled, seconds=sampled.seconds + training_cost(base, stored, seconds).seconds)


def validations_in(config: Config, steps: int) -> int:
    return math.ceil(steps / (config.trainer["val_check_interval"] or config.trainer["max_steps"]))


def steps_done(job: Job) -> int | None:
    """None if no checkpoint was saved. `fit` holds out fewer problems, so it must not have gone on in our place."""
    if not (last := job.folder.fit.checkpoint("last")).is_file():
        return None
    stored, key = read_checkpoint(last), "training problems"
    require(
        stored["made_by"].get(key) == job.state.made_by[key],
        f"another command has trained {last} on, perhaps on the test problems: choose another --output",
    )
    return int(stored["global_step"])


def _plan(job: Job) -> tuple[int, Costs, float]:
    """Says what training will cost. Gives the replies to judge on, the costs, and the starting model's tokens."""
    config, done = job.config, steps_done(job)
    if done is None:
        job.folder.remove_results(job.state, "fit")
    job.state.judged_replies = replies = _replies_in_time(job)
    free = read_baselines(job.folder.free)
    costs = replace(job.costs(), rival=cheapest_share(free, config.margin))
    steps = config.trainer["max_steps"] - (done or 0)
    training = cost_of_steps(config, score(free["base"]), costs.validation, done or 0)
    lines = outlook.free_lines(free, training, job.settings.baselines.prices)
    if job.clock.left < math.inf:
        lines.append(outlook.time_line(costs.after_training(), job.clock.left))
    if job.largest_test != job.split.judging_size:
        lacking = shortfall(job.largest_test, config.margin) or ""
        lines.append(f"warning: --time_limit leaves time to judge on only {job.largest_test}. {lacking}")
    log.info("\n".join(lines))
    validations = costs.validation * validations_in(config, steps)
    job.clock.announce("[3/5] Training", training.seconds + validations + costs.after_training())
    return replies, costs, headline(free["base"])["tokens_per_problem"]


def _replies_in_time(job: Job) -> int:
    whole = job.split.judging_size
    if job.settings.test_size:
        return whole.replies
    job.state.judged_replies = None
    costs = job.costs()
    share = (_JUDGING_SHARE * job.clock.left - costs.closing) / max(costs.after_training() - costs.closing, 1e-3)
    return max(int(min(share, 1) * whole.replies), min(whole.problems, _FEWEST_JUDGED))
