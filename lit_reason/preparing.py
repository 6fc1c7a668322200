"""Reading a command's data, and refusing all that can be refused before any weights are loaded."""

import functools
import itertools
from collections.abc import Iterable

from lit_reason.config import Config
from lit_reason.errors import require
from lit_reason.llm import LLM
from lit_reason.records import Problem
from lit_reason.sampling.sampler import Workload
from lit_reason.step.collector import Collector
from lit_reason.step.episodes.refusals import check_episodes
from lit_reason.step.forcing import NOT_IN_EPISODES
from lit_reason.step.workload import longest_prompt
from lit_reason.tasks.tool_use import NOT_PACKABLE


def prepare(config: Config, llm: LLM, stage: str) -> None:
    """`stage` is Lightning's name for what the command does: fit, validate, test or predict."""
    data, sampler = config.data, llm.sampler
    data.task = config.task
    size = max(data.protocol.problems_per_prompt, data.problems_per_prompt if stage == "fit" else 1)
    require(size == 1 or not config.task.tool_use, NOT_PACKABLE)
    data.setup(stage)
    collector = llm.collector(data.task, data.tasks)
    require_renderable(collector, itertools.chain(*data.train_sets.values(), *data.eval_sets.values()))
    for problems in filter(None, (*data.train_sets.values(), *data.eval_sets.values())):
        check_episodes(collector, problems, llm.source.stop_ids)
    shortest = None
    if stage == "fit":
        require(not (config.rollout.lag and collector.has_episodes), "episodes cannot run ahead: set --rollout.lag=0")
        sampler.check_training(llm.sampling(config.rollout))
        for method in config.phases:
            method.prepare(llm, data)
        by_length = (sorted(own, key=lambda p: len(p.context) + len(p.question)) for own in data.train_sets.values())
        chats = (collector.chat(problems[: data.problems_per_prompt]) for problems in by_length)
        shortest = min(len(llm.encoder.encode(chat)) for chat in chats)
    require(not (llm.forcing and collector.has_episodes), f"{NOT_IN_EPISODES}: leave --budget.force_answer out")
    config.budget.fit_window(llm.source.context_window, shortest)
    longest = functools.cache(lambda: _longest_rollout(config, llm))
    sampler.workload = Workload(longest, learns=stage == "fit", ranks=llm.ranks)


def check_sampler(config: Config, stage: str) -> None:
    """Call it before the sampler is connected."""
    if not config.sampler.needs_weights:
        reason = f"{type(config.sampler).__name__} cannot be sent weights"
        require(stage != "fit", f"{reason}, so it cannot train: leave it out, or use --config vllm")
        require(not config.start, f"{reason}: export the checkpoint, serve that, and name it in --policy.name")


def check_learning(config: Config, steps: int) -> None:
    """Warn of settings under which a run would not learn what it is meant to."""
    if config.reward.uses_ema:
        config.pass_ratio.warn_if_run_is_short(steps)
    config.reviser.check(config.rollout.group_size, config.budget.fixed or config.budget.eval_tokens)


def require_renderable(collector: Collector, problems: Iterable[Problem]) -> None:
    """A chat template may refuse a chat, drop a part of it, or let it override the switch for thinking."""
    for problem in problems if collector.sampler.needs_tokenizer else ():
        if problem.chat or problem.tools:
            collector.encoder.render(collector.chat([problem]))


def _longest_rollout(config: Config, llm: LLM) -> int | None:
    data, forcing = config.data, llm.forcing
    prompt = longest_prompt(llm.collector(data.task, data.tasks), data)
    size = data.protocol.problems_per_prompt
    forced = max((forcing.room(task, size) for task in data.tasks.values() if forcing), default=0)
    return prompt and prompt + max(config.budget.eval_tokens + forced, config.budget.fixed or 0)
