"""`compress`: check, try the free alternatives, train, judge, and hand over."""

import gc
import inspect
import json
import logging
import math
import shutil
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from lit_reason.analysis.baselines import write_table
from lit_reason.analysis.metrics import headline
from lit_reason.analysis.runs import read_baselines, read_metrics
from lit_reason.analysis.wording import counted
from lit_reason.callbacks.stalls import Stalled
from lit_reason.compression import candidate, outlook
from lit_reason.compression.clock import Clock, Costs, Deadline, seconds_of
from lit_reason.compression.conclusion import CompressResult, conclude, finished_result
from lit_reason.compression.findings import require_showable
from lit_reason.compression.folder import CLOSING_PARTS, JUDGING_PARTS, Folder, State, open_folder
from lit_reason.compression.hardware import fits_unquantised, fitting_settings
from lit_reason.compression.limit import measured_limit, require_few_cut
from lit_reason.compression.rival import cheapest_share, choose_rival
from lit_reason.compression.sets import SplitDataModule, count, lowest
from lit_reason.compression.sizes import Size, shortfall
from lit_reason.config import Config
from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.errors import UserError, require
from lit_reason.evaluation.evaluator import evaluate
from lit_reason.evaluation.replay import Replay
from lit_reason.evaluation.suite import Suite
from lit_reason.llm import LLM
from lit_reason.preflight import findings, fitting, memory
from lit_reason.preflight.alternatives import BASE, Alternative, BaselineSettings, alternatives
from lit_reason.preparing import check_learning
from lit_reason.ranks import Ranks
from lit_reason.runs.start import find_start
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.step.fingerprints import of_checkpoint, of_problems, of_task_code
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import SETTINGS_FILE, read_evaluation, read_settings
from lit_reason.storage.run_folder import RunFolder
from lit_reason.tasks.instructions import SET_NAME, InstructionsTask
from lit_reason.terminal import one_line
from lit_reason.workflows import fit
from lit_reason.workflows.baselines import Study, plan_of
from lit_reason.workflows.folders import disk_errors, save_config
from lit_reason.workflows.machine import Machine, checked_llm

log = logging.getLogger(__name__)

_FREE_SHARE = 0.1  # the most of --time_limit that the free alternatives take
_JUDGING_SHARE = 0.6  # the most of what then remains that judging takes
_CLOSING_SECONDS = 10  # for the report
_CLOSING_LOADS = 5  # after training, besides sampling: as long as this many loads of the model
_SLOW_LOADING = 25e6  # parameters a second
_LIMIT = "budget.eval_tokens"
SIZED = (_LIMIT, "optim.micro_batch_tokens", "policy.nf4", "trainer.strategy")  # from the measured replies


@dataclass(frozen=True)
class CompressSettings:
    baselines: BaselineSettings = field(default_factory=BaselineSettings)
    time_limit: str | float | None = None
    general_instructions: bool = True
    fixed: Collection[str] = ()  # the settings that the user has chosen, of those in SIZED
    method: str = "recommended"  # as it is announced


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
    with closing(config.task.grader), ExitStack() as locks:
        return Job(config, settings, clock).run(locks)


class Job:
    """Every rank runs each stage. Rank 0 reads and writes the folder, and tells the others what it decides."""

    folder: Folder
    state: State

    def __init__(self, config: Config, settings: CompressSettings, clock: Clock) -> None:
        self.settings = settings
        self.clock = clock
        self.test_samples = config.data.protocol.samples
        data = SplitDataModule(
            **{name: getattr(config.data, name) for name in inspect.signature(ProblemDataModule).parameters}
        )
        data.margin = config.margin
        data.general_instructions = settings.general_instructions
        self.config = replace(config, data=data)
        self.llm = checked_llm(self.config, "fit")
        self.machine = Machine.of(self.config, "fit")
        self.hardware = self.machine.hardware()  # before any weights are loaded
        self.split = data.split
        self.suite = Suite.of(data, config.own_parts, config.trainer["max_steps"])

    def run(self, locks: ExitStack) -> CompressResult | None:
        opened: Any = self._open(locks) if self.machine.is_first else None
        locks.enter_context(self.machine.started())
        self.folder, self.state = Ranks().gather(opened)[0]
        locks.enter_context(disk_errors(RunFolder(self.folder.path)))
        if result := Ranks.on_first(lambda: finished_result(self.folder, self.state.summary)):
            log.info(f"{self.folder.path} already holds the result of this command.")
            return result if self.machine.is_first else None
        if self.state.seconds:
            self._adopt({name: _setting(self.state.config, name) for name in self._sized()})
        else:
            self._try_free_alternatives()
        if not self.state.training_ended:
            self._train()
        rival = Ranks.on_first(self._rival)
        self._judge(rival)
        return self._conclude() if self.machine.is_first else None

    # Checking

    def _open(self, locks: ExitStack) -> tuple[Folder, State]:
        config, data, collector = self.config, self.config.data, self.suite.collector(self.llm)
        check_learning(config, config.trainer["max_steps"])
        sets = {f"{name} ({use})": own for use, named in self.split.named.items() for name, own in named.items()}
        made_by = self.llm.made_by | of_task_code(sets.values(), collector) | config.own_parts
        made_by |= {f"{name} problems": of_problems(own, collector) for name, own in self.split.named.items()}
        made_by["tasks"] = ", ".join(task.description for task in data.tasks.values())
        wanted = State(self._stored_config(), made_by)
        folder, state = open_folder(config.written["output"], wanted, locks, self._sized())
        if not state.training_ended:
            self.clock.announce(f"[1/5] Checking {config.policy.name} and the data, for {folder.path}")
            found = [findings.gold_finding(collector, sets), *findings.audit_findings(collector, data.train_sets, [])]
            warnings = [f"warning: {one_line(warning)}" for finding in found for warning in finding.warnings]
            lines = [f"Method: {self.settings.method}.", *outlook.split_lines(self.split, config.margin), *warnings]
            log.info("\n".join(lines))
        return folder, state

    def _stored_config(self) -> dict[str, Any]:
        own: dict[str, Any] = {"baselines": asdict(self.settings.baselines), "time_limit": self.settings.time_limit}
        own["general_instructions"] = self.settings.general_instructions
        return json.loads(json.dumps(self.config.as_dict() | own, default=str))

    def _sized(self) -> list[str]:
        return [name for name in SIZED if name not in self.settings.fixed]

    def _adopt(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            group, key = name.split(".")
            self.config = self.config.changed(group, **{key: value})

    def _in_folder(self, path: Path) -> Config:
        """As `fit` or `validate` would take it, so that a stage's folder is like theirs."""
        written = self.config.written | {"eval": self.config.written["eval"] | {"samples": self.suite.protocol.samples}}
        return replace(self.config, written=written).writing_to(path)

    def _planned_run(self) -> memory.Run:
        sharded = Machine.of(self.config, "fit").sharded
        return fitting.run_of(self.config, self.llm, self.hardware, sharded, validates=True)

    def _starting_model(self) -> LLM:
        """As the user would serve it, so in 4 bits only where it does not fit otherwise."""
        policy, run = self.config.policy, self._planned_run()
        may_quantise = policy.nf4 or (self.machine.device.type == "cuda" and "policy.nf4" in self._sized())
        policy = replace(policy, nf4=bool(may_quantise and policy.lora_rank and not fits_unquantised(run)))
        return replace(self.llm, settings=policy, limits=self.config.budget.limits)

    # The free alternatives

    def _try_free_alternatives(self) -> None:
        self.clock.announce("[2/5] Measuring the model as it is, and what saves tokens with no training")
        self._claim("free")
        started, settings = self.clock.spent, self.settings.baselines
        with self.machine.running(self._starting_model(), self.config.task, self.folder.free) as llm:
            # The first load may include a download, which the later ones will not repeat.
            loading = min(self.clock.spent - started, 1 + self._planned_run().weights.count / _SLOW_LOADING)
            self.state.made_by |= llm.made_by  # only now are the Hub's weights sure to be here
            self._save()
            study = Study(llm.limited(tokens=self._limit(llm)), self.suite, self.folder.free)
            self._adopt({_LIMIT: study.llm.limits.tokens})
            self._write(lambda: save_config(self._in_folder(self.folder.free), RunFolder(self.folder.free)))
            base, sampling = study.measure_base()
            require_showable(base)
            outlook.require_some_solved(base)
            require_few_cut(study.llm, self.suite, study.replay)
            self._fit_hardware()
            affordable = Ranks().gather(1 + _FREE_SHARE * self.clock.limit / max(sampling, 1e-3))[0]
            limited_by = "--time_limit" if affordable < settings.allowance else "--baselines.allowance"
            settings = replace(settings, allowance=min(settings.allowance, affordable))
            log.info("\n".join(study.measure_alternatives(base, settings, self.config.data.check_packing, limited_by)))
            self._write(lambda: write_table(self.folder.free))
            self._write(lambda: RunFolder(self.folder.free).mark("baselines", finished=True))
            self.state.config = self._stored_config()
            self.state.seconds = {"validation": sampling, "loading": loading}
            self._save()

    def _limit(self, llm: LLM) -> int:
        begun = self.folder.free / "baselines" / BASE.name
        if _LIMIT in self.settings.fixed:
            return llm.limits.tokens
        if stored := Ranks.on_first(lambda: (begun / SETTINGS_FILE).is_file() and read_settings(begun).token_limit):
            return stored
        return measured_limit(llm, self.suite, Study(llm, self.suite, self.folder.free).replay)

    def _fit_hardware(self) -> None:
        log.info(f"Replies are limited to {self.config.budget.eval_tokens:,} tokens (--budget.eval_tokens).")
        if self.machine.device.type == "cuda" and "policy.nf4" in self._sized():
            chosen, reason = Ranks.on_first(lambda: fitting_settings(self._planned_run(), self.settings.fixed))
            self._adopt(chosen)
            log.info(f"Hardware: {fitting.as_flags(chosen) or 'nothing is changed'}, because {reason}.")
        for warning in fitting.memory_finding(self._planned_run(), "device").warnings:
            log.warning(f"warning: {one_line(warning)}")

    # Training

    def _costs(self) -> Costs:
        seconds = self.state.seconds
        reply = seconds["validation"] / self.split.choosing_size.replies
        closing_time = _CLOSING_SECONDS + _CLOSING_LOADS * seconds["loading"]
        tested = sum(map(count, self.split.other_skills.values())) * self.test_samples
        return Costs(seconds["validation"], reply * self._judged().replies, reply * tested, closing_time)

    def _judged(self) -> Size:
        return self.split.judging_size.within(self.state.judged_replies or self.split.judging_size.replies)

    def _plan(self) -> tuple[int, Costs, float]:
        """Says what the rest will cost. Gives the replies to judge on, the costs, and the starting model's tokens."""
        config, done, whole = self.config, self._steps_done(), self.split.judging_size
        if done is None:
            self.folder.remove_results(self.state, "fit")
        self.state.judged_replies = None
        costs = self._costs()
        share = (_JUDGING_SHARE * self.clock.left - costs.closing) / max(costs.after_training() - costs.closing, 1e-3)
        self.state.judged_replies = max(int(min(share, 1) * whole.replies), min(whole.problems, 32))
        free = read_baselines(self.folder.free)
        costs = replace(self._costs(), rival=cheapest_share(free, config.margin))
        steps = config.trainer["max_steps"] - (done or 0)
        plan = replace(plan_of(config, self.folder.fit.config), steps=steps)
        lines, training = outlook.cost_lines(free, plan, costs.validation, self.settings.baselines.prices)
        interval = int(config.trainer["val_check_interval"] or config.trainer["max_steps"])
        if config.plateau.patience and config.plateau.patience * interval < steps:
            lines.append(outlook.plateau_line(config.plateau.patience, interval))
        validations = costs.validation * math.ceil(steps / interval)
        lines.append(outlook.time_line(validations, costs.after_training(), self.clock.left))
        if self._judged() != whole:
            lacking = shortfall(self._judged(), config.margin) or ""
            lines.append(f"warning: --time_limit leaves time to judge on only {self._judged()}. {lacking}")
        log.info("\n".join(lines))
        self.clock.announce("[3/5] Training", training + validations + costs.after_training())
        return self.state.judged_replies, costs, headline(free["base"])["tokens_per_problem"]

    def _steps_done(self) -> int | None:
        """None if no checkpoint was saved. `fit` holds out fewer problems, so it must not have gone on in our place."""
        if not (last := self.folder.fit.checkpoint("last")).is_file():
            return None
        stored, key = read_checkpoint(last), "training problems"
        require(
            stored["made_by"].get(key) == self.state.made_by[key],
            f"another command has trained {last} on, perhaps on the test problems: choose another --output",
        )
        return int(stored["global_step"])

    def _train(self) -> None:
        self._claim("fit")
        self.state.judged_replies, costs, tokens = Ranks.on_first(self._plan)
        _free_memory()
        start = find_start("last", self.folder.fit.path, training=True)
        config = replace(self._in_folder(self.folder.fit.path), start=start, resumes_last=True)
        config.checkpoint.how_to_go_on = "If the command ends here, run it again to go on."
        deadline = Deadline(self.clock, costs, tokens)
        module, trainer = fit.build(config, "fit", [deadline])
        with fit.opened(module, trainer, "fit"):
            if not start and self._starting_model().settings == config.policy:  # step 0 has been validated already
                base = self.folder.free / "baselines" / BASE.name
                self._write(lambda: shutil.copytree(base, module.run.evaluation(0), dirs_exist_ok=True))
            try:
                fit.run_loop(module, trainer, "fit")
                why = "which is the limit of --trainer.max_steps"
                why = "to leave time to judge" if deadline.reached else why
                why = "as it had stopped gaining" if config.plateau.is_flat else why
            except Stalled as stop:  # what it has learned so far is still judged
                why = f"because {stop}"
        self.state.training_ended = f"Training ended after {counted(trainer.global_step, 'step')}, {why}."
        self.state.chosen = Ranks.on_first(lambda: of_checkpoint(self.folder.checkpoint))
        self._save()
        module.unload()
        trainer.strategy.optimizers = []
        module.llm.ranks.raise_if_signalled()

    # Judging

    def _rival(self) -> Alternative | None:
        require(
            of_checkpoint(self.folder.checkpoint) == self.state.chosen,
            f"the checkpoint that training chose in {self.folder.checkpoint.parent} has been changed or removed, so "
            "the verdict would not be about the exported model: put it back, or choose another --output",
        )
        free, step = read_baselines(self.folder.free), read_checkpoint(self.folder.checkpoint)["global_step"]
        tokens = read_metrics(self.folder.fit.path).get("val/tokens_per_problem", {}).get(step, math.inf)
        name = choose_rival(free, tokens, self.config.margin)
        return next((each for each in alternatives(self.settings.baselines, free["base"]) if each.name == name), None)

    def _suites(self) -> dict[str, Suite]:
        """By the folder of their evaluations."""
        size = self._judged()
        suites = {
            "judging": replace(self.suite, sets=lowest(self.split.judging, size.problems)).asked(samples=size.samples)
        }
        others = replace(self.suite, tasks={**self.suite.tasks, SET_NAME: InstructionsTask()}).asked(
            samples=self.test_samples
        )
        suites |= {name: replace(others, sets=sets) for name, sets in self.split.other_skills.items()}
        return suites

    def _judge(self, rival: Alternative | None) -> None:
        path = self.folder.path
        untrained = {path / name / "base": BASE for name in self._suites()}
        untrained |= {path / "judging" / rival.name: rival} if rival else {}
        trained = {path / name / "trained": BASE for name in self._suites()}
        if Ranks.on_first(lambda: candidate.is_handed_over(self.folder, self.state)):
            require(
                not Ranks.on_first(lambda: _unfinished(untrained | trained)),
                f"the evaluations behind {self.folder.model} are gone: move it away, and run this again to judge anew",
            )
            return
        self._claim(*JUDGING_PARTS)
        self.clock.announce(f"[4/5] Exporting, and judging on {self._judged()}", self._costs().after_training())
        if "verdict.json" in self.state.claimed:
            self._write(lambda: self.folder.verdict.unlink(missing_ok=True))
        _free_memory()  # the export loads the model again
        Ranks.on_first_slowly(lambda: candidate.export_candidate(self.folder, self.state))
        self._evaluate(self._starting_model, untrained)
        if self._export_fits():
            self._write(lambda: candidate.discard_other_weights(self.folder, list(trained)))
            self._evaluate(self._export, trained)
        else:
            self._evaluate(self._starting_model, trained, self.folder.checkpoint)

    def _export_fits(self) -> bool:
        """A model that was trained in 4 bits may be too large for the device in bfloat16."""
        run = self._planned_run()
        return fits_unquantised(run) or not (run.policy.nf4 or run.source.quantisation.get("load_in_4bit"))

    def _export(self) -> LLM:
        """It loads the candidate's files, and its evaluations name the run and the step that those came from."""
        config, checkpoint = self.config, self.folder.checkpoint
        # A new adapter changes nothing, and a CPU's fused layers need one. A server would be sent only that adapter.
        fused = self.machine.device.type == "cpu" and isinstance(config.sampler, BuiltinSampler)
        policy = replace(config.policy, nf4=False, lora_rank=config.policy.lora_rank if fused else 0)
        llm = config.changed("policy", **asdict(policy) | {"name": str(self.folder.candidate)}).open_llm()
        return replace(llm, settings=policy, checkpoint=checkpoint, step=read_checkpoint(checkpoint)["global_step"])

    def _evaluate(
        self, model: Callable[[], LLM], wanted: dict[Path, Alternative], checkpoint: Path | None = None
    ) -> None:
        if not (wanted := Ranks.on_first(lambda: _unfinished(wanted))):
            return
        _free_memory()
        with self.machine.running(model(), self.config.task, self.folder.path) as llm:
            llm = llm.trained(checkpoint)
            replay = Replay.of(llm, self.suite.protocol, self.folder.path / "rollouts")
            forces = any(each.limit for each in wanted.values())  # that rival reuses the starting model's rollouts
            for folder, alternative in wanted.items():
                log.info(f"Evaluating {folder.relative_to(self.folder.path)}")
                stream = replay.cut if alternative.limit else replay.record if forces else None
                evaluate(*alternative.applied(llm, self._suites()[folder.parent.name]), folder, stream=stream)

    def _conclude(self) -> CompressResult | None:
        self.clock.announce("[5/5] Writing the results", self._costs().closing)
        self.folder.claim(self.state, *CLOSING_PARTS)
        step = read_evaluation(self.folder.path / "judging" / "trained").settings.step
        choice = f"Step {step} was chosen on the validation set."
        if self.folder.checkpoint.stem == "last":
            choice = "No step was chosen as the best on the validation set, so the last one was judged."
        notes = [f"{self.state.training_ended} {choice}", *candidate.export_notes(self.state, self._export_fits())]
        sizes = {name: count(sets) for name, sets in self.split.named.items()} | {"judging": self._judged().problems}
        self.state.summary = conclude(self.folder, self.config.margin, notes, sizes)
        self.folder.write(self.state)
        RunFolder(self.folder.path).mark("compress", finished=True)
        return finished_result(self.folder, self.state.summary)

    def _claim(self, *parts: str) -> None:
        self._write(lambda: self.folder.claim(self.state, *parts))

    def _save(self) -> None:
        self._write(lambda: self.folder.write(self.state))

    def _write(self, work: Callable[[], object]) -> None:
        """Rank 0 works while the others wait."""
        Ranks.on_first(lambda: bool(work()))


def _setting(config: dict[str, Any], name: str) -> Any:
    group, key = name.split(".")
    return config[group][key]


def _unfinished(wanted: dict[Path, Alternative]) -> dict[Path, Alternative]:
    return {folder: alternative for folder, alternative in wanted.items() if not _is_finished(folder)}


def _is_finished(folder: Path) -> bool:
    with suppress(UserError):
        return bool(read_evaluation(folder))
    return False


def _free_memory() -> None:
    """The stage before must let go of its model."""
    gc.collect()
    torch.cuda.empty_cache()
