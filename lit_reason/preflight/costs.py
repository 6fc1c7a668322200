"""An estimate of a run's time, from the trial."""

import math

import numpy as np

from lit_reason.analysis.wording import counted, duration
from lit_reason.config import Config
from lit_reason.preflight.findings import Finding
from lit_reason.preflight.trial import Trial
from lit_reason.terminal import table


def time_finding(config: Config, trial: Trial, steps: int, validations: int, world_size: int) -> Finding:
    """At the starting policy's lengths, and with no time for ranks to talk to each other."""
    seconds = trial.seconds
    data = config.data
    optim = config.optim
    scale = math.ceil(config.prompts_per_step / world_size) / len(trial.groups)
    rounds = 1
    taught = 1.0 if config.loss.kl or not config.uses_rl else 1 - trial.tied
    if config.rollout.dynamic_sampling:
        rounds = min(math.ceil(1 / max(trial.mixed, 1e-9)), config.rollout.max_rounds)
        taught = 1.0
    sampling = seconds["sample"] + seconds["grade"]
    step = {"sampling and grading": seconds["sync"] + rounds * scale * sampling}
    if "learn" in seconds:
        # Passes with no gradient: tied groups, the reference, and the old log-probs of later updates.
        several = config.uses_rl and (optim.prompts_per_update or math.inf) < config.prompts_per_step
        scoring = (1 - taught) + bool(config.loss.kl) + several * taught
        step["learning"] = scale * (taught * seconds["learn"] + scoring * seconds["forward"])
    tokens_per_problem = np.mean([group.lengths for group in trial.free or trial.groups]) / data.problems_per_prompt
    samples = sum(map(len, data.eval_sets.values())) * data.protocol.samples / world_size
    validation = samples * tokens_per_problem * sampling / sum(group.lengths.sum() for group in trial.groups)
    validations = validations if validation else 0
    rows = [[f"{name}, a step", duration(value)] for name, value in step.items()]
    rows += [["a validation", duration(validation)]] if validations else []
    total = steps * sum(step.values()) + validations * validation
    rows.append([f"{counted(steps, 'step')} and {counted(validations, 'validation')}", duration(total)])
    too_large = "a micro-batch did not fit one unsharded device: lower --optim.micro_batch_tokens, or use fsdp"
    warnings = [] if "learn" in seconds else [too_large]
    return Finding(f"Time on {counted(world_size, 'device')}, estimated", table(rows), warnings)
