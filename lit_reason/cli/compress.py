"""`lit-reason compress`: check, try the free alternatives, train, judge, and hand over."""

import gc
import json
import logging
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import yaml

from lit_reason.analysis.metrics import headline
from lit_reason.analysis.runs import ADVICE_FILE, read_baselines, read_metrics
from lit_reason.analysis.verdict import Outcome
from lit_reason.analysis.wording import counted
from lit_reason.callbacks.checkpoints import Checkpointer
from lit_reason.callbacks.clock import StepClock
from lit_reason.callbacks.stalls import Stalled
from lit_reason.cli.stages import Request, StageCLI, first_stage
from lit_reason.cli.tracking import connect_wandb
from lit_reason.compression import candidate, outlook
from lit_reason.compression.clock import Clock, Costs, Deadline, seconds_of
from lit_reason.compression.conclusion import CompressResult, conclude, finished_result
from lit_reason.compression.folder import CLOSING_PARTS, JUDGING_PARTS, Folder, State, open_folder
from lit_reason.compression.rival import cheapest_share, choose_rival
from lit_reason.compression.sets import Sets, count, lowest
from lit_reason.compression.sizes import Size, shortfall
from lit_reason.data.datamodule import Source
from lit_reason.errors import UserError, require
from lit_reason.preflight import findings, fitting
from lit_reason.preflight.alternatives import BASE, Alternative, alternatives
from lit_reason.ranks import Ranks
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.step.fingerprints import of_checkpoint, of_problems
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import read_evaluation
from lit_reason.storage.run_folder import RunFolder
from lit_reason.tasks.choosing import AnyTask, make_task, stored_settings
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

# The most of --time_limit that the free alternatives take, and the most of what then remains that judging takes.
_FREE_SHARE, _JUDGING_SHARE = 0.1, 0.6
_CLOSING_SECONDS, _CLOSING_LOADS = 10, 5  # after training: the report, and as long as this many loads of the model
_SLOW_LOADING = 25e6  # parameters a second
_MOST_FOR_WEIGHTS = 0.8  # of a device, when it only samples


def compress(
    policy: str | os.PathLike[str] | None = None,
    train: Any = None,
    *,
    task: AnyTask | None = None,
    margin: float | None = None,
    output: str | os.PathLike[str] | None = None,
    val: Any = None,
    test: Any = None,
    time_limit: str | None = None,
    trust_code: bool = False,
    flags: Sequence[str] = (),
) -> CompressResult:
    """Train a model to spend fewer tokens, judge it on unseen problems, and export it if the saving is shown.

    An argument that is left out is taken from `flags`, or else has the command's default. Bad input, and a model that
    solves almost nothing, raise a `UserError`.

    Args:
        policy: A Hub id or a folder.
        train: A path, a Hub id, a list of dicts, a `datasets.Dataset`, or a list of `Source`.
        task: A task's name, a reward function or a `Task`. By default `math`.
        margin: The loss of accuracy that you accept, as a share. By default 0.02.
        output: The folder for all results. The same call goes on in it after an interruption.
        val: The problems to choose a checkpoint and to judge on. By default some of `train`.
        test: A second set, which is evaluated before and after. `Source(rows, task=...)` gives it its own task.
        time_limit: A limit on the whole call, such as "45m".
        trust_code: Let someone else's run or export, given as a --config in `flags`, name code and servers.
        flags: More flags of the command, such as ["--config=mine.yaml", "--optim.lr=1e-5"].
    """
    require(not isinstance(flags, str), 'flags must be a list, as in flags=["--optim.lr=1e-5"]')
    named: dict[str, Any] = {"policy.name": policy, "margin": margin, "output": output, "time_limit": time_limit}
    named["trust_code"] = trust_code or None
    sources = {}
    for name, source in {"train": train, "val": val, "test": test}.items():
        if isinstance(source, str | os.PathLike):
            named[f"data.{name}"] = source
        elif source is not None:
            sources[name] = Source(**source) if isinstance(source, Mapping) and "source" in source else source
    given = None if task is None or isinstance(task, str) else make_task(task)
    named["task"] = stored_settings(given)["name"] if given else task
    own = [f"--{name}={value}" for name, value in named.items() if value is not None]
    result = Job(Request([*own, *map(str, flags)], given, sources, from_python=True), Clock()).run()
    assert result is not None
    return result


def run(argv: list[str]) -> None:
    age = time.time() - psutil.Process().create_time() if argv == sys.argv[1:] else 0  # the imports count too
    if result := Job(Request(argv[1:]), Clock(started=time.monotonic() - age)).run():
        print(result.summary)
        if status := Outcome[result.verdict.upper()].value:
            sys.exit(status)


class Job:
    """Every rank runs each stage. Rank 0 reads and writes the folder, and tells the others what it decides."""

    folder: Folder
    state: State

    def __init__(self, request: Request, clock: Clock) -> None:
        self.first, self.hardware = first_stage(request)
        self.clock, self.split, self.margin = clock, self.first.datamodule.split, self.first.config.margin
        self.clock.limit, self.writes = seconds_of(self.first.config.time_limit), self.first.trainer.is_global_zero

    def run(self) -> CompressResult | None:
        """Only rank 0 gets the result."""
        with ExitStack() as locks:
            locks.callback(self.first.model.task.grader.close)
            opened: Any = self._open(locks) if self.writes else None
            locks.enter_context(self.first.all_ranks())
            self.folder, self.state = Ranks().gather(opened)[0]
            if result := Ranks.on_first(lambda: finished_result(self.folder, self.state.summary)):
                log.info(f"{self.folder.path} already holds the result of this command.")
                return result if self.writes else None
            if not self.state.seconds:
                self._try_free_alternatives()
            if not self.state.training_ended:
                self._train()
            rival = Ranks.on_first(self._rival)
            self._judge(rival)
            return self._conclude(rival) if self.writes else None

    def _open(self, locks: ExitStack) -> tuple[Folder, State]:
        first, module = self.first, self.first.model
        module.check_reviser()
        sets = [problems for named in self.split.named.values() for problems in named.values()]
        made_by = module.lineage.model | module.lineage.of_scoring(sets)
        made_by |= {f"{name} problems": of_problems(own, module.collector) for name, own in self.split.named.items()}
        made_by["tasks"] = ", ".join(task.description for task in first.datamodule.tasks.values())
        config = json.loads(json.dumps(yaml.safe_load(first.parser.dump(first.config, skip_unset=False)), default=str))
        folder, state = open_folder(first.config.output, State(config, made_by), locks)
        if not state.training_ended:
            self.clock.announce(f"[1/5] Checking {module.policy_settings.name} and the data, for {folder.path}")
            limit = f"Replies are limited to {module.budget.eval_tokens:,} tokens (--budget.eval_tokens)."
            log.info(
                "\n".join([self.hardware, limit, *outlook.split_lines(self.split, self.margin), *self._warnings()])
            )
        return replace(folder, trust=first.trust), state

    def _warnings(self) -> list[str]:
        """Those of `check` that need no weights. The first evaluation takes the place of its trial."""
        collector = self.first.model.collector
        sets = {f"{name} ({use})": own for use, named in self.split.named.items() for name, own in named.items()}
        found = [findings.gold_finding(collector, sets), fitting.memory_finding(self.first.planned_run(), "device")]
        found += findings.audit_findings(collector, self.split.training, [])
        return [f"warning: {one_line(warning)}" for finding in found for warning in finding.warnings]

    def _try_free_alternatives(self) -> None:
        self.clock.announce("[2/5] Measuring the model as it is, and what saves tokens with no training")
        self._claim("free")
        cli, started = self.first.next_stage("baselines", self.folder.free), self.clock.spent
        self._write(lambda: cli.save_config(cli._config_text(cli.run)))
        cli.prepare_measuring()
        with cli.model.collector.sampler:
            base, sampling = cli.measure_base()
            # The first load may include a download, which the later ones will not repeat.
            slowest = 1 + self.first.planned_run().weights.count / _SLOW_LOADING
            loading = min(max(self.clock.spent - started - sampling, 0), slowest)
            self.state.made_by |= cli.model.lineage.model  # only now are the Hub's weights sure to be here
            self._save()
            outlook.require_some_solved(base)
            affordable = 1 + _FREE_SHARE * self.clock.limit / max(sampling, 1e-3)
            limited_by = "--time_limit" if affordable < cli.settings.allowance else "--baselines.allowance"
            cli.settings.allowance = Ranks().gather(min(cli.settings.allowance, affordable))[0]
            log.info("\n".join(cli.measure_alternatives(base, limited_by)))
        self._write(lambda: cli.conclude(sampling))
        self._write((self.folder.free / ADVICE_FILE).unlink)  # it would still advise training after the verdict
        self.state.seconds = {"validation": sampling, "loading": loading}
        self._save(cli.model.ranks)

    def _costs(self) -> Costs:
        seconds = self.state.seconds
        reply, closing = seconds["validation"] / self.split.choosing_size.replies, _CLOSING_LOADS * seconds["loading"]
        tested = count(self.split.test) * self.first.config.eval.samples
        return Costs(seconds["validation"], reply * self._judged().replies, reply * tested, _CLOSING_SECONDS + closing)

    def _judged(self) -> Size:
        return self.split.judging_size.within(self.state.judged_replies or self.split.judging_size.replies)

    def _plan(self) -> tuple[int, Costs, float]:
        """Says what the rest will cost. Gives the replies to judge on, the costs, and the starting model's tokens."""
        done = self._steps_done()
        if done is None:
            self.folder.remove_results(self.state, "fit")
        self.state.judged_replies, whole = None, self.split.judging_size
        costs = self._costs()
        share = (_JUDGING_SHARE * self.clock.left - costs.closing) / max(costs.after_training() - costs.closing, 1e-3)
        self.state.judged_replies = max(int(min(share, 1) * whole.replies), min(whole.problems, 32))
        costs, free, trainer = self._costs(), read_baselines(self.folder.free), self.first.trainer
        costs, steps = replace(costs, rival=cheapest_share(free, self.margin)), trainer.max_steps - (done or 0)
        plan, config = replace(self.first.plan(), steps=steps), self.first.config
        lines, training = outlook.cost_lines(free, plan, costs.validation, self.first.prices())
        interval = int(config.trainer.val_check_interval or trainer.max_steps)
        if config.plateau.patience and config.plateau.patience * interval < steps:
            lines.append(outlook.plateau_line(config.plateau.patience, interval))
        validations = costs.validation * math.ceil(steps / interval)
        lines.append(outlook.time_line(validations, costs.after_training(), self.clock.left))
        if self._judged() != whole:
            lacking = shortfall(self._judged(), self.margin) or ""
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
            f"another command has trained {last} on, perhaps on the judging problems: choose another --output",
        )
        return int(stored["global_step"])

    def _train(self) -> None:
        self._claim("fit")
        self.state.judged_replies, costs, tokens = Ranks.on_first(self._plan)
        cli = self.first.next_stage("fit", self.folder.fit.path, "--ckpt_path=last")
        trainer: Any = cli.trainer
        trainer.callbacks.insert(0, deadline := Deadline(self.clock, costs, tokens))
        for checkpointer in (each for each in trainer.callbacks if isinstance(each, Checkpointer)):
            checkpointer.how_to_go_on = "If the command ends here, run it again to go on."

        def open_fit() -> None:
            cli.open_run_folder()
            connect_wandb(trainer, cli.run)
            if not cli.start:  # the validation before step 1 is the base of the free alternatives
                shutil.copytree(self.folder.free / "baselines" / BASE.name, cli.run.evaluation(0), dirs_exist_ok=True)

        why = ""
        try:
            self._write(open_fit)
            cli.run_stage()
            flat = cli.model.plateau.is_flat
            why = ", as it had stopped gaining" if flat else ", to leave time to judge" * deadline.reached
            why = why or ", which is the limit of --trainer.max_steps"
        except Stalled as stop:  # what it has learned so far is still judged
            why = f", because {stop}"
        finally:
            cli.run.release()
        self._write(lambda: cli.run.mark("fit", finished=True))
        self.state.training_ended = f"Training ended after {counted(trainer.global_step, 'step')}{why}."
        self.state.chosen = Ranks.on_first(lambda: of_checkpoint(self.folder.checkpoint))
        self._save(cli.model.ranks)

    def _rival(self) -> Alternative | None:
        require(
            of_checkpoint(self.folder.checkpoint) == self.state.chosen,
            f"the checkpoint that training chose in {self.folder.checkpoint.parent} has been changed or removed, so "
            "the verdict would not be about the exported model: put it back, or choose another --output",
        )
        free, step = read_baselines(self.folder.free), read_checkpoint(self.folder.checkpoint)["global_step"]
        tokens = read_metrics(self.folder.fit.path).get("val/tokens_per_problem", {}).get(step, math.inf)
        name = choose_rival(free, tokens, self.margin)
        tried = alternatives(self.first.config_init.baselines, free["base"])
        return next((each for each in tried if each.name == name), None)

    def _judge(self, rival: Alternative | None) -> None:
        size, path = self._judged(), self.folder.path
        sets: dict[str, tuple[Sets, int]] = {"judging": (lowest(self.split.judging, size.problems), size.samples)}
        sets |= {"test": (self.split.test, self.first.config.eval.samples)} if self.split.test else {}
        untrained = [(path / name / "base", BASE) for name in sets]
        untrained += [(path / "judging" / rival.name, rival)] if rival else []
        trained = [(path / name / "trained", BASE) for name in sets]
        if Ranks.on_first(lambda: candidate.is_handed_over(self.folder, self.state)):
            require(
                not Ranks.on_first(lambda: _unfinished(untrained + trained)),
                f"the evaluations behind {self.folder.model} are gone: move it away, and run this again to judge anew",
            )
            return
        self._claim(*JUDGING_PARTS)
        self.clock.announce(f"[4/5] Exporting, and judging on {size}", self._costs().after_training())
        self._write(self._withdraw_verdict)
        gc.collect()  # the export loads the model again
        self._write(lambda: candidate.export_candidate(self.folder, self.state))
        if not Ranks.on_first(self._export_fits):
            self._evaluate(untrained, sets, self._starting_model)
            self._evaluate(trained, sets, self._checkpoint)
            return
        self._write(lambda: candidate.discard_other_weights(self.folder, [folder for folder, _ in trained]))
        self._evaluate(untrained, sets, lambda: self._starting_model("--policy.nf4=false"))
        self._evaluate(trained, sets, self._export)

    def _withdraw_verdict(self) -> None:
        if "verdict.json" in self.state.claimed:
            self.folder.verdict.unlink(missing_ok=True)

    def _export_fits(self) -> bool:
        """A model that was trained in 4 bits may be too large for the device in bfloat16."""
        run = self.first.planned_run()
        if not (run.policy.nf4 or run.source.quantisation.get("load_in_4bit")):
            return True
        return run.weights.count * run.hardware.dtype.itemsize <= _MOST_FOR_WEIGHTS * run.hardware.memory

    def _starting_model(self, *flags: str) -> StageCLI:
        return self.first.next_stage("validate", self.folder.path, *flags)

    def _checkpoint(self) -> StageCLI:
        cli = self._starting_model()
        cli.checkpoint = self.folder.checkpoint
        return cli

    def _export(self) -> StageCLI:
        """It loads the candidate's files, and its evaluations name the run and the step that those came from."""
        flags = [f"--policy.name={self.folder.candidate}", "--policy.nf4=false"]
        # A new adapter changes nothing, and a CPU's fused layers need one. A server would be sent only that adapter.
        on_cpu = self.first.trainer.strategy.root_device.type == "cpu"
        if not (on_cpu and isinstance(self.first.model.collector.sampler, BuiltinSampler)):
            flags.append("--policy.lora_rank=0")
        cli = self.first.next_stage("validate", self.folder.path, *flags)
        cli.model.policy_settings.name = self.first.model.policy_settings.name
        cli.model.checkpoint = str(self.folder.checkpoint)
        for _ in range(read_checkpoint(self.folder.checkpoint)["global_step"]):
            StepClock.count_step(cli.trainer)
        return cli

    def _evaluate(
        self, wanted: list[tuple[Path, Alternative]], sets: dict[str, tuple[Sets, int]], stage: Callable[[], StageCLI]
    ) -> None:
        if not (wanted := Ranks.on_first(lambda: _unfinished(wanted))):
            return
        cli = stage()
        cli.prepare_measuring()
        with cli.model.collector.sampler:
            for folder, alternative in wanted:
                cli.datamodule.evaluate_on(*sets[folder.parent.name])
                cli.measure(alternative, folder=folder)
        self._save(cli.model.ranks)

    def _export_notes(self) -> list[str]:
        if not self.state.fidelity:  # an earlier release has exported it
            return []
        what = "The trained model was judged as it is exported, in bfloat16."
        if not self._export_fits():
            what = (
                "The export does not fit this device, so the verdict is about the adapter on the 4-bit base, beside "
                "that base. Evaluate the export where you will serve it."
            )
        return [what, *candidate.export_warnings(self.state)]

    def _conclude(self, rival: Alternative | None) -> CompressResult | None:
        self.clock.announce("[5/5] Writing the results", self._costs().closing)
        self.folder.claim(self.state, *CLOSING_PARTS)
        step = read_evaluation(self.folder.path / "judging" / "trained").settings.step
        choice = f"Step {step} was chosen on the choosing set."
        if self.folder.checkpoint.stem == "last":
            choice = "No step was chosen as the best on the choosing set, so the last one was judged."
        notes = [f"{self.state.training_ended} {choice}"]
        notes += self._export_notes()
        sizes = {name: count(sets) for name, sets in self.split.named.items()} | {"judging": self._judged().problems}
        self.state.summary = conclude(self.folder, self.margin, rival.name if rival else None, notes, sizes)
        self.folder.write(self.state)
        RunFolder(self.folder.path).mark("compress", finished=True)
        return finished_result(self.folder, self.state.summary)

    def _claim(self, *parts: str) -> None:
        self._write(lambda: self.folder.claim(self.state, *parts))

    def _write(self, work: Callable[[], object]) -> None:
        """Rank 0 works while the others wait."""
        Ranks.on_first(lambda: bool(work()))

    def _save(self, ranks: Ranks | None = None) -> None:
        """With a stage's `ranks`, this also heeds a signal that came too late for that stage."""
        self._write(lambda: self.folder.write(self.state))
        if ranks:
            ranks.map(list, [])


def _unfinished(wanted: list[tuple[Path, Alternative]]) -> list[tuple[Path, Alternative]]:
    return [(folder, alternative) for folder, alternative in wanted if not _is_finished(folder)]


def _is_finished(folder: Path) -> bool:
    with suppress(UserError):
        return bool(read_evaluation(folder))
    return False
