"""What the stages of a `compress` share: its settings, its sets, its folder and its time."""

import gc
import inspect
import json
import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from lit_reason.compression import outlook
from lit_reason.compression.clock import Clock, Costs
from lit_reason.compression.folder import Folder, State, open_folder
from lit_reason.compression.hardware import fits_unquantised
from lit_reason.compression.sets import SplitDataModule, count
from lit_reason.compression.sizes import Size, size_of
from lit_reason.config import Config
from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.evaluation.suite import Suite
from lit_reason.llm import LLM
from lit_reason.preflight import findings, fitting, memory
from lit_reason.preflight.alternatives import BaselineSettings
from lit_reason.preparing import check_learning
from lit_reason.ranks import Ranks
from lit_reason.step.fingerprints import of_problems, of_task_code
from lit_reason.terminal import one_line
from lit_reason.workflows.machine import Machine, checked_llm

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 10  # for the report
_CLOSING_LOADS = 5  # after training, besides sampling: as long as this many loads of the model
LIMIT = "budget.eval_tokens"
SIZED = (LIMIT, "optim.micro_batch_tokens", "policy.nf4", "trainer.strategy")  # from the measured replies


@dataclass(frozen=True)
class CompressSettings:
    baselines: BaselineSettings = field(default_factory=BaselineSettings)
    time_limit: str | float | None = None
    general_instructions: bool = True
    test_size: str | int | None = None
    fixed: Collection[str] = ()  # the settings that the user has chosen, of those in SIZED
    method: str = "recommended"  # as it is announced


class Job:
    """Every rank runs each stage. Rank 0 reads and writes the folder, and tells the others what it decides."""

    folder: Folder
    state: State

    def __init__(self, config: Config, settings: CompressSettings, clock: Clock) -> None:
        self.settings = settings
        self.clock = clock
        self.asked_samples = config.data.protocol.samples
        data = SplitDataModule(
            **{name: getattr(config.data, name) for name in inspect.signature(ProblemDataModule).parameters}
        )
        data.margin = config.margin
        data.general_instructions = settings.general_instructions
        data.test_size = size_of(settings.test_size, self.asked_samples)
        self.config = replace(config, data=data)
        self.llm = checked_llm(self.config, "fit")
        self.machine = Machine.of(self.config, "fit")
        self.hardware = self.machine.hardware()  # before any weights are loaded
        self.split = data.split
        self.suite = Suite.of(data, config.own_parts, config.trainer["max_steps"])

    # The folder

    def open(self, locks: ExitStack) -> None:
        """Take the folder and start the other ranks, until `locks` is closed."""
        opened: Any = self._open_folder(locks) if self.machine.is_first else None
        locks.enter_context(self.machine.started())
        self.folder, self.state = Ranks().gather(opened)[0]
        self._earlier_seconds = self.state.seconds.get("run", 0.0)

    def _open_folder(self, locks: ExitStack) -> tuple[Folder, State]:
        config, data, collector = self.config, self.config.data, self.suite.collector(self.llm)
        check_learning(config, config.trainer["max_steps"])
        sets = {f"{name} ({use})": own for use, named in self.split.named.items() for name, own in named.items()}
        made_by = self.llm.made_by | of_task_code(sets.values(), collector) | config.own_parts
        made_by |= {f"{name} problems": of_problems(own, collector) for name, own in self.split.named.items()}
        made_by["tasks"] = ", ".join(task.description for task in data.tasks.values())
        wanted = State(self.stored_config(), made_by)
        folder, state = open_folder(config.written["output"], wanted, locks, self.sized)
        if not state.training_ended:
            self.clock.announce(f"[1/5] Checking {config.policy.name} and the data, for {folder.path}")
            found = [findings.gold_finding(collector, sets), *findings.audit_findings(collector, data.train_sets, [])]
            warnings = [f"warning: {one_line(warning)}" for finding in found for warning in finding.warnings]
            lines = [f"Method: {self.settings.method}.", *outlook.split_lines(self.split, config.margin), *warnings]
            log.info("\n".join(lines))
        return folder, state

    def claim(self, *parts: str) -> None:
        write(lambda: self.folder.claim(self.state, *parts))

    def save(self) -> None:
        write(self.keep_time)

    def keep_time(self) -> None:
        """Write the state, with the seconds of this command and of those that it goes on from. No rank waits."""
        if self.machine.is_first:
            self.state.seconds["run"] = self._earlier_seconds + self.clock.spent
            self.folder.write(self.state)

    # The settings

    def stored_config(self) -> dict[str, Any]:
        own = {name: value for name, value in asdict(self.settings).items() if name not in ("fixed", "method")}
        return json.loads(json.dumps(self.config.as_dict() | own, default=str))

    @property
    def sized(self) -> list[str]:
        """The settings that the run works out for itself."""
        return [name for name in SIZED if name not in self.settings.fixed]

    def adopt(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            group, key = name.split(".")
            self.config = self.config.changed(group, **{key: value})

    def adopt_stored(self) -> None:
        for name in self.sized:
            group, key = name.split(".")
            self.adopt({name: self.state.config[group][key]})

    def in_folder(self, path: Path) -> Config:
        """As `fit` or `validate` would take it, so that a stage's folder is like theirs."""
        written = self.config.written | {"eval": self.config.written["eval"] | {"samples": self.suite.protocol.samples}}
        return replace(self.config, written=written).writing_to(path)

    def planned_run(self) -> memory.Run:
        sharded = Machine.of(self.config, "fit").sharded
        return fitting.run_of(self.config, self.llm, self.hardware, sharded, validates=True)

    def starting_model(self) -> LLM:
        """As the user would serve it, so in 4 bits only where it does not fit otherwise."""
        policy, run = self.config.policy, self.planned_run()
        may_quantise = policy.nf4 or (self.machine.device.type == "cuda" and "policy.nf4" in self.sized)
        policy = replace(policy, nf4=bool(may_quantise and policy.lora_rank and not fits_unquantised(run)))
        return replace(self.llm, settings=policy, limits=self.config.budget.limits)

    # Sizes and times

    @property
    def largest_test(self) -> Size:
        """All of the test set, or what --time_limit leaves of it."""
        return self.split.judging_size.within(self.state.judged_replies or self.split.judging_size.replies)

    def costs(self, measured: dict[str, float] | None = None) -> Costs:
        """`measured` are the seconds of a validation and of loading, before the state holds them."""
        seconds = measured or self.state.seconds
        reply = seconds["validation"] / self.split.choosing_size.replies
        closing = _CLOSING_SECONDS + _CLOSING_LOADS * seconds["loading"]
        others = sum(map(count, self.split.other_skills.values())) * self.asked_samples
        return Costs(seconds["validation"], reply * self.largest_test.replies, reply * others, closing)


def write(work: Callable[[], object]) -> None:
    """Rank 0 works while the others wait."""
    Ranks.on_first(lambda: bool(work()))


def free_memory() -> None:
    """The stage before must let go of its model."""
    gc.collect()
    torch.cuda.empty_cache()
