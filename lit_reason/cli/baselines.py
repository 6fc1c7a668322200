"""`lit-reason baselines`: what can be saved without training, and whether training would pay."""

import copy
import itertools
import logging
import shlex
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers.logger import DummyLogger

from lit_reason.analysis.baselines import conclude_baselines
from lit_reason.analysis.forecast import Plan, Prices
from lit_reason.analysis.wording import counted
from lit_reason.cli.trainer import ReasoningCLI
from lit_reason.data.grouping import evaluation_prompts
from lit_reason.errors import UserError, require
from lit_reason.preflight.alternatives import (
    BASE,
    Alternative,
    BaselineSettings,
    allowance_for,
    alternatives,
    rollout_lengths,
)
from lit_reason.ranks import Ranks
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.openai_api import NO_SWITCH
from lit_reason.sampling.sampler import Request, Sampling
from lit_reason.step.allowance import Allowance
from lit_reason.step.fingerprints import of_checkpoint
from lit_reason.step.forcing import NEEDS_TOKENS, Forcing, opening_of
from lit_reason.step.prompting import encoder_for
from lit_reason.step.replay import Replay
from lit_reason.step.replies import ReplyReader
from lit_reason.storage.evaluation import Evaluation, read_evaluation
from lit_reason.storage.run_folder import OneEvaluation, RunFolder
from lit_reason.terminal import one_line, printable

log = logging.getLogger(__name__)


class _Rationing(Callback):
    allowance: Allowance | None = None

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        pl_module.evaluator.allowance = self.allowance


class BaselinesCLI(ReasoningCLI):
    """Every alternative is a `validate` of one module, with a few settings changed."""

    reopens = True
    own_flags: tuple[str, ...] = ("baselines",)  # that `fit` does not take

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(BaselineSettings, "baselines")

    def before_instantiate_classes(self) -> None:
        require(
            not self.config.budget.force_answer, "`baselines` tries forcing itself: set --budget.force_answer=false"
        )

    def _config_text(self, folder: RunFolder, pace: dict[str, Any] | None = None) -> str:
        """Without the --baselines flags, so that `fit` takes it, and other prices or prompts go to the same folder."""
        header, _, text = super()._config_text(folder, pace).partition("\n")
        kept = {name: value for name, value in yaml.safe_load(text).items() if name not in self.own_flags}
        return f"{header}\n{yaml.safe_dump(kept, sort_keys=False)}"

    def prepare_measuring(self) -> None:
        module, self.settings = self.model, self.config_init.baselines
        self.trainer.loggers, module.metrics_file = [], DummyLogger()  # one row a step cannot hold them all
        module.sizes_sampler = False  # so that a server which is started for the first serves them all
        self._plain = module.collector.encoder, module.budget.eval_tokens, self.datamodule.protocol.problems_per_prompt
        self._rationing = _Rationing()
        self.trainer.callbacks.append(self._rationing)  # type: ignore[attr-defined]

    def measure_base(self) -> tuple[Evaluation, float]:
        """The model as it is, and the seconds that it took to sample."""
        self.measure(BASE)
        return Ranks.on_first(lambda: (read_evaluation(self.model.run.path), self._replay().seconds()))

    def measure_alternatives(self, base: Evaluation, limited_by: str = "--baselines.allowance") -> list[str]:
        """Gives a note for each alternative that gets no row, and one on the cost."""
        module, notes = self.model, list[str]()
        spent = once = sum(rollout_lengths(base))
        most = f"{round(self.settings.allowance, 2):g} times those of one `validate`"
        for each in alternatives(self.settings, base):
            if not (reason := self._obstacle(each)):
                allowance = allowance_for(each, base, self.settings.allowance * once - spent, self._endings())
                self.measure(each, allowance)
                spent += allowance.spent(module.evaluator.tokens)
                if module.evaluator.given_up:
                    begun = len(module.evaluator.tokens)
                    trial = f", to judge by {counted(begun, 'problem')}" * bool(begun)
                    reason = f"it could take the sampled tokens past {most}{trial}, so raise {limited_by}"
            notes += [f"No row for {each.name}: {one_line(reason)}."] if reason else []
        multiple = f"{spent / max(once, 1):.1f} times those of one `validate`"
        return [*notes, f"Sampled about {spent:,.0f} tokens in all, {multiple}."]

    def measure(self, alternative: Alternative, allowance: Allowance | None = None, folder: Path | None = None) -> None:
        """Saved prompts are not sampled again."""
        log.info(f"Evaluating {folder.relative_to(self.run.path) if folder else alternative.name}")
        folder = folder or self.run.path / "baselines" / alternative.name
        self._apply(alternative)
        module, self._rationing.allowance = self.model, allowance
        module.run, module.eval_sample = OneEvaluation(folder), None
        # The weights are known by their content only once they are loaded, so the replay is made when it is needed.
        if alternative is BASE or alternative.limit:
            sample = Replay.cut if alternative.limit else Replay.record
            module.eval_sample = lambda *asked: sample(self._replay(), *asked)
        self.run_stage()

    def _apply(self, alternative: Alternative) -> None:
        module, (encoder, limit, size) = self.model, self._plain
        if alternative.wording:
            wording = copy.copy(encoder.wording)
            vars(wording).update(alternative.wording)
            encoder = encoder_for(wording, module.source, module.collector.sampler)
        module.collector.encoder = encoder
        module.budget.eval_tokens, module.budget.force_answer = alternative.limit or limit, bool(alternative.limit)
        self.datamodule.protocol.problems_per_prompt = alternative.problems_per_prompt or size

    def _replay(self) -> Replay:
        module, protocol = self.model, self.datamodule.protocol
        made_by = [module.lineage.model, of_checkpoint(self.checkpoint), protocol.temperature, protocol.top_p]
        reader = ReplyReader(self._plain[0], module.source.stop_ids, protocol.lenient)
        folder = module.run.logs / "rollouts"  # only rank 0 knows a numbered folder before Lightning starts
        return Replay(folder, module.ranks.rank, repr(made_by), module.collector.sampler, reader)

    def _obstacle(self, alternative: Alternative) -> str | None:
        """Why the model, the server or the data cannot do it."""
        (encoder, limit, _), local = self._plain, self.model.collector.sampler.needs_tokenizer
        if alternative.limit and not local:
            return f"{NEEDS_TOKENS}, so use --sampler.route=completions"
        if alternative.limit and alternative.limit > limit:
            return f"its limit is above --budget.eval_tokens, which is {limit:,}"
        if "thinking" in alternative.wording and local and encoder.ignores_switch:
            return "the model's chat template has no switch for thinking"
        if "thinking" in alternative.wording and local and (refusal := self._refused_chat(alternative)):
            return refusal
        if "thinking" in alternative.wording and not local:
            return Ranks.on_first(lambda: self._server_keeps_thinking(alternative))
        if alternative.wording and not self._changes_prompt(alternative):
            return "it changes nothing in your --prompt format"
        try:
            self.datamodule.check_packing(alternative.problems_per_prompt or 1)
        except UserError as error:
            return str(error).rpartition(":")[0]
        return None

    def _refused_chat(self, alternative: Alternative) -> str | None:
        """A chat's own text may override the switch for thinking."""
        self._apply(alternative)
        collector = self.model.collector
        try:
            for problem in itertools.chain(*self.datamodule.eval_sets.values()):
                collector.encoder.render(collector.chat([problem]))
        except UserError as error:
            return str(error).rpartition(":")[0]
        return None

    def _server_keeps_thinking(self, alternative: Alternative) -> str | None:
        if not self._replay().shows_thought():
            return "the server's replies show no thinking to turn off"
        module, data = self.model, self.datamodule
        module.collector.sampler.connect(str(module.policy_settings.name))  # it learns anew what the server takes
        sampling = Sampling(data.protocol.temperature, data.protocol.top_p, module.source.stop_ids)
        try:
            module.collector.sampler.sample([self._first_request(alternative)], sampling, lambda _: None)
        except UserError as error:
            if NO_SWITCH not in str(error):
                raise
            return f"the server {NO_SWITCH}"
        return None

    def _first_request(self, alternative: Alternative) -> Request:
        self._apply(alternative)
        (first, *_) = evaluation_prompts(*next(iter(self.datamodule.eval_sets.items())), 1, self.datamodule.seed)
        return self.model.collector.requests([first.prompt], 1, self.model.budget.eval_limit)[0]

    def _changes_prompt(self, alternative: Alternative) -> bool:
        plain, own = map(self._first_request, (BASE, alternative))
        return plain.chat != own.chat or plain.prompt_tokens.tolist() != own.prompt_tokens.tolist()

    def _endings(self) -> dict[str, tuple[int, int]]:
        module, found = self.model, {}
        forcing = Forcing(module.budget.context_window, module.budget.answer_tokens)
        for name, problems in self.datamodule.eval_sets.items():
            task, local = module.collector.task_of(problems[0]), module.collector.sampler.needs_tokenizer
            written = len(self._replay().reader.encode(f"\n\n{opening_of(task, 1)}")) if local else 0
            found[name] = written, forcing.allowed(task)
        return found

    def prices(self) -> Prices | None:
        settings = self.config.baselines
        return Prices(settings.hour_price, settings.output_price) if settings.hour_price else None

    def conclude(self, seconds: float) -> str:
        margin = self.config.margin if self.settings.margin is None else self.settings.margin
        conclusion = conclude_baselines(self.run.path, margin, self.plan(), seconds, self.prices())
        self.run.mark(self.command, finished=True)
        return conclusion

    def plan(self) -> Plan:
        config, local = self.config, self.model.collector.sampler.needs_weights
        command = ["lit-reason", "fit", f"--config={self.run.config}", "--output=runs/fit"]
        command += [] if config.data.train else ["--data.train=YOUR_FILE"]
        command += [] if local else [f"--sampler={BuiltinSampler.__module__}.{BuiltinSampler.__name__}"]
        budget = None if config.budget.tokens == "auto" else self.model.budget.fixed or config.budget.eval_tokens
        rollouts = config.data.prompts_per_step * config.rollout.group_size
        return Plan(self.trainer.max_steps, rollouts, config.data.problems_per_prompt, budget, shlex.join(command))


def run(argv: list[str]) -> None:
    cli = BaselinesCLI(argv, stage="validate")
    try:
        if cli.trainer.is_global_zero:
            cli.open_run_folder()
        cli.prepare_measuring()
        with cli.model.collector.sampler:
            base, seconds = cli.measure_base()
            notes = cli.measure_alternatives(base)
        if cli.trainer.is_global_zero:
            print("\n".join(notes), printable(f"Saved in {cli.run.path}"), cli.conclude(seconds), sep="\n\n")
    finally:
        cli.run.release()
