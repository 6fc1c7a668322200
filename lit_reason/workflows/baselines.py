"""`baselines`: what can be saved without training, and what training would cost."""

import itertools
import logging
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lit_reason.analysis.baselines import conclude_baselines
from lit_reason.analysis.cost import Plan
from lit_reason.analysis.wording import counted
from lit_reason.config import Config
from lit_reason.errors import UserError, require
from lit_reason.evaluation.evaluator import evaluate
from lit_reason.evaluation.replay import Replay
from lit_reason.evaluation.suite import Suite
from lit_reason.llm import LLM
from lit_reason.preflight.alternatives import (
    BASE,
    Alternative,
    BaselineSettings,
    allowance_for,
    alternatives,
    rollout_lengths,
)
from lit_reason.preparing import require_renderable
from lit_reason.ranks import Ranks
from lit_reason.runs.lineage import restored
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.openai_api import NO_SWITCH
from lit_reason.sampling.sampler import Request
from lit_reason.step.forcing import NEEDS_TOKENS, Forcing, opening_of
from lit_reason.storage.evaluation import Evaluation, read_evaluation
from lit_reason.terminal import one_line, printable
from lit_reason.workflows.folders import evaluations_folder
from lit_reason.workflows.machine import Machine, checked_llm

log = logging.getLogger(__name__)


def baselines(config: Config, settings: BaselineSettings) -> str | None:
    """Rank 0 gets the closing text."""
    require(not config.budget.force_answer, "`baselines` tries forcing itself: set --budget.force_answer=false")
    llm, machine = checked_llm(config, "validate"), Machine.of(config, "validate")
    with machine.started(), evaluations_folder(config, "baselines", reopens=True) as run:
        with machine.running(llm, config.task, run.path) as llm:
            llm = restored(llm, config.checkpoint_path, config.data)
            study = Study(llm, Suite.of(config.data, config.own_parts, machine.trainer.max_steps), run.path)
            base, seconds = study.measure_base()
            notes = study.measure_alternatives(base, settings, config.data.check_packing)
        if not machine.is_first:
            return None
        conclusion = conclude_baselines(run.path, config.margin, plan_of(config, run.config), seconds, settings.prices)
        return "\n\n".join(["\n".join(notes), printable(f"Saved in {run.path}"), conclusion])


def plan_of(config: Config, stored: Path) -> Plan:
    """The run that `fit` would make from the config that is `stored`."""
    command = ["lit-reason", "fit", f"--config={stored}", "--output=runs/fit"]
    if not config.data.train:
        command.append("--data.train=YOUR_FILE")
    if not config.sampler.needs_weights:
        command.append(f"--sampler={BuiltinSampler.__module__}.{BuiltinSampler.__name__}")
    budget = None if config.budget.tokens == "auto" else config.budget.fixed or config.budget.eval_tokens
    rollouts = config.prompts_per_step * config.rollout.group_size
    return Plan(config.trainer["max_steps"], rollouts, config.data.problems_per_prompt, budget, shlex.join(command))


@dataclass(frozen=True)
class Study:
    """A loaded model and its free alternatives on one suite. Saved prompts are not sampled again."""

    llm: LLM
    suite: Suite
    folder: Path

    @property
    def replay(self) -> Replay:
        return Replay.of(self.llm, self.suite.protocol, self.folder / "rollouts")

    def measure_base(self) -> tuple[Evaluation, float]:
        """The model as it is, and the seconds that it took to sample."""
        log.info(f"Evaluating {BASE.name}")
        evaluate(self.llm, self.suite, folder := self.folder / "baselines" / BASE.name, stream=self.replay.record)
        return Ranks.on_first(lambda: (read_evaluation(folder), self.replay.seconds()))

    def measure_alternatives(
        self,
        base: Evaluation,
        settings: BaselineSettings,
        check_packing: Callable[[int], None],
        limited_by: str = "--baselines.allowance",
    ) -> list[str]:
        """Gives a note for each alternative that gets no row, and one on the cost."""
        notes = []
        spent = once = sum(rollout_lengths(base))
        most = f"{round(settings.allowance, 2):g} times those of one `validate`"
        tried = list(alternatives(settings, base))
        if self.suite.collector(self.llm).has_episodes:
            tried = [each for each in tried if not (each.limit or each.problems_per_prompt)]
            notes.append("No row for forcing or packing, which episodes with tools do not allow.")
        for each in tried:
            if not (reason := self._obstacle(each, check_packing)):
                log.info(f"Evaluating {each.name}")
                allowance = allowance_for(each, base, settings.allowance * once - spent, self._endings())
                stream = self.replay.cut if each.limit else None
                found = evaluate(
                    *each.applied(self.llm, self.suite), self.folder / "baselines" / each.name, allowance, stream
                )
                spent += allowance.spent(found.tokens)
                if found.metrics is None:
                    trial = f", to judge by {counted(len(found.tokens), 'problem')}" if found.tokens else ""
                    reason = f"it could take the sampled tokens past {most}{trial}, so raise {limited_by}"
            if reason:
                notes.append(f"No row for {each.name}: {one_line(reason)}.")
        multiple = f"{spent / max(once, 1):.1f} times those of one `validate`"
        return [*notes, f"Sampled about {spent:,.0f} tokens in all, {multiple}."]

    def _obstacle(self, alternative: Alternative, check_packing: Callable[[int], None]) -> str | None:
        """Why the model, the server or the data cannot do it."""
        local, limit = self.llm.sampler.needs_tokenizer, self.llm.limits.tokens
        if alternative.limit and not local:
            return f"{NEEDS_TOKENS}, so use --sampler.route=completions"
        if alternative.limit and alternative.limit > limit:
            return f"its limit is above --budget.eval_tokens, which is {limit:,}"
        if "thinking" in alternative.wording and not local:
            return Ranks.on_first(lambda: self._server_keeps_thinking(alternative))
        if "thinking" in alternative.wording and self.llm.encoder.ignores_switch:
            return "the model's chat template has no switch for thinking"
        llm, suite = alternative.applied(self.llm, self.suite)
        try:
            check_packing(suite.protocol.problems_per_prompt)
            require_renderable(suite.collector(llm), itertools.chain(*suite.sets.values()))
        except UserError as error:
            return str(error).rpartition(":")[0]
        plain, own = self._first_request(BASE), self._first_request(alternative)
        if (
            alternative.wording
            and plain.chat == own.chat
            and plain.prompt_tokens.tolist() == own.prompt_tokens.tolist()
        ):
            return "it changes nothing in your --prompt format"
        return None

    def _server_keeps_thinking(self, alternative: Alternative) -> str | None:
        if not self.replay.shows_thought():
            return "the server's replies show no thinking to turn off"
        llm = self.llm
        llm.sampler.connect(str(llm.settings.name))  # it learns anew what the server takes
        try:
            llm.sampler.sample([self._first_request(alternative)], llm.sampling(self.suite.protocol), lambda _: None)
        except UserError as error:
            if NO_SWITCH not in str(error):
                raise
            return f"the server {NO_SWITCH}"
        return None

    def _first_request(self, alternative: Alternative) -> Request:
        llm, suite = alternative.applied(self.llm, self.suite)
        first = suite.asked(problems_per_prompt=1).prompts()[0]
        return suite.collector(llm).requests([first.prompt], 1, llm.limit_for)[0]

    def _endings(self) -> dict[str, tuple[int, int]]:
        """For each set, the tokens that are written for a forced answer, and the most that are sampled."""
        llm, found = self.llm, {}
        forcing = Forcing(llm.source.context_window, llm.limits.answer_tokens)
        for name, problems in self.suite.sets.items():
            task = self.suite.collector(llm).task_of(problems[0])
            written = len(self.replay.reader.encode(f"\n\n{opening_of(task, 1)}")) if llm.sampler.needs_tokenizer else 0
            found[name] = written, forcing.allowed(task)
        return found
