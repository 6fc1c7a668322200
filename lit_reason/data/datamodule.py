"""The LightningDataModule: reads the problems and groups them N to a prompt."""

import itertools
import logging
import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningDataModule

from lit_reason.data.clusters import are_related, clustered
from lit_reason.data.columns import Column, listed
from lit_reason.data.grouping import Mixture, TrainingPrompts
from lit_reason.data.holdout import HOLDOUT, Holdout, HoldoutRule
from lit_reason.data.logs.opening import Files, is_logged, lacks_golds
from lit_reason.data.logs.problems import LoggedSet, Sample, read_logged
from lit_reason.data.questions import QuestionTable
from lit_reason.data.sources import ProblemSet, local_path, read_problems
from lit_reason.errors import UserError, require
from lit_reason.records import Problem, Prompt, StepPrompts, copy_key
from lit_reason.seeds import derive_seed
from lit_reason.settings import EvalProtocol
from lit_reason.tasks import AgreeTask, MathTask, Task
from lit_reason.tasks.choosing import make_task
from lit_reason.tasks.packing import require_packable

log = logging.getLogger(__name__)

_CURE = "to a benchmark, a Hub id or a file"
_HARMLESS_OVERLAP = 0.05  # the share of a validation set


@dataclass
class Source:
    """One of several sources.

    Args:
        source: Whatever `train` takes by itself.
        weight: Its share of the training prompts, beside the other sources' weights.
        task: Its own task, as a name or with its settings; null is the run's.
        name: Its name in metrics; null is its file's.
    """

    source: Any
    weight: float = 1.0
    task: Any = None
    name: str | None = None

    def __post_init__(self) -> None:
        require(0 < self.weight < math.inf, "a source's weight must be a number above 0")
        require("/" not in (self.name or ""), "a source's name is part of a metric's: write it without a slash")


if TYPE_CHECKING:
    Sources = Any  # in Python a Dataset, a path and a list of dicts are sources too
else:
    Sources = list[Source | str] | str | None


@dataclass(frozen=True)
class _Batches:
    """Not a list, which Lightning would take for several loaders."""

    batches: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.batches()


class ProblemDataModule(LightningDataModule):
    """The problems.

    Args:
        train: A benchmark's name, a Hub id, a file, `stories` or `generated`. Add `[:K]` for the first K. A list
            mixes sources, and each may be written as {source: FILE, weight: 2, task: exact}.
        val: One such source, a list of them, or null. `holdout` keeps about a tenth of `train`, 256 at most, out of
            training.
        test: The sources for `test`; null is the same as `val`.
        predict: The source for `predict`: questions that need no gold.
        problems_per_prompt: N in training.
        prompts_per_step: The prompts of one step, over all ranks.
        question_column: The column of questions, where it cannot be told, or several with commas between them.
        answer_column: The column of gold answers, where it cannot be told.
        difficulty_column: The column of difficulties, where it cannot be told.
        owner_column: In `predict`, the column that says whose each question is. No prompt mixes owners.
        encoding: The encoding of text files, where it cannot be told.
        holdout_by: `cluster` holds related problems out together. Earlier releases went by a problem's own `content`,
            or its `position` in the file. A checkpoint keeps its run's split.
        group_column: Rows with the same value in this column, such as a customer or a story, stay on one side of every
            split and count as one in intervals.
        slices: More columns to slice a verdict by.
        route: Of a log, take only this route, as `audit` names it.
        route_column: The column of a log that names each request's route, such as metadata.feature.
        private: Keep the problems' and the replies' text out of W&B; null does so for logs.
    """

    def __init__(
        self,
        protocol: EvalProtocol | None = None,
        seed: int = 0,
        train: Sources = None,
        val: Sources = HOLDOUT,
        test: Sources = None,
        problems_per_prompt: int = 1,
        prompts_per_step: int = 8,
        question_column: str | None = None,
        answer_column: str | None = None,
        difficulty_column: str | None = None,
        predict: str | None = None,
        owner_column: str | None = None,
        encoding: str | None = None,
        holdout_by: HoldoutRule = "cluster",
        group_column: str | None = None,
        slices: list[str] | None = None,
        route: str | None = None,
        route_column: str | None = None,
        private: bool | None = None,
    ) -> None:
        super().__init__()
        require(isinstance(protocol, EvalProtocol | None), "give the data by name, as in ProblemDataModule(train=rows)")
        require(problems_per_prompt >= 1, "--data.problems_per_prompt must be 1 or more")
        require(prompts_per_step >= 1, "--data.prompts_per_step must be 1 or more")
        require(holdout_by == "cluster" or not group_column, "--data.group_column needs --data.holdout_by=cluster")
        self.protocol, self.seed, self.train, self.val, self.test = protocol or EvalProtocol(), seed, train, val, test
        self.problems_per_prompt, self.prompts_per_step = problems_per_prompt, prompts_per_step
        self.question_column, self.answer_column = question_column, answer_column
        self.difficulty_column, self.encoding = difficulty_column, encoding
        self.predict, self.owner_column, self.holdout_by = predict, owner_column, holdout_by
        self.group_column = group_column
        self.slices = slices or []
        self.route = route
        self.route_column = route_column
        self.private = private
        self.starting_replies: Sample | None = None  # a command sets it, for a log that has no replies
        self.prose: list[Problem] = []  # the requests of the logs to train on that only a judge could score
        self._has_log = False
        self.doubts: list[str] = []  # they are stored with an evaluation, and keep a saving from being shown
        self.holdout: Holdout | None = None  # how the sources were split, if they were
        self.origin = 0, 0  # a step, and the prompts before it: a resume may change the prompts of a step
        self.task: Task = MathTask()  # of the sources that name none; the module puts its own here
        self.tasks: dict[str, Task] = {}  # by the `source` of a problem
        self.train_sets: dict[str, list[Problem]] = {}
        self.eval_sets: dict[str, list[Problem]] = {}
        self._whole: dict[str, list[Problem]] = {}  # the training sources, before any problem is held out
        self._read_for: tuple[str, Task] | None = None

    @property
    def train_problems(self) -> list[Problem]:
        return [problem for problems in self.train_sets.values() for problem in problems]

    @property
    def is_private(self) -> bool:
        return self._has_log if self.private is None else self.private

    def setup(self, stage: str) -> None:
        self.task = getattr(self.trainer and self.trainer.lightning_module, "task", self.task)
        if (stage, self.task) == self._read_for:
            return
        if stage == "predict":
            if file := self.predict:  # `serve` has none
                self.questions = QuestionTable(str(file), self.question_column, self.owner_column, self.encoding)
            return
        wanted, self.tasks = (stage == "test" and self._sources(self.test)) or self._sources(self.val), {}
        needed = stage == "fit" or (_listed(self.train) and any(map(_is_holdout, wanted)))
        self._whole = self.read_training() if needed else {}
        sets = iter(self.read_sets(wanted)[0].items())
        self._wanted = [None if _is_holdout(source) else next(sets) for source in wanted]
        self._arrange(stage, Holdout(self.holdout_by) if None in self._wanted else None)
        self._read_for = stage, self.task

    def read_training(self) -> dict[str, list[Problem]]:
        require(_listed(self.train), f"there is nothing to train on: set --data.train {_CURE}")
        self.prose = []
        sets = self.read_sets(self.train, training=True)[0]
        is_grouped = any(problem.group_value for problems in sets.values() for problem in problems)
        require(
            is_grouped or not self.group_column,
            f"no row of --data.train has a value in {self.group_column!r}: correct --data.group_column",
        )
        return sets

    def read_sets(self, given: Sources, training: bool = False) -> tuple[dict[str, list[Problem]], bool]:
        """The sources' problems by name, in their clusters, and whether `holdout` was among them."""
        sets: dict[str, list[Problem]] = {}
        named = self._sources(given)
        sources = [source for source in named if training or not _is_holdout(source)]
        for source in sources:
            name, problems = self._read(source, training)
            sets[_free_name(name, sets)] = problems
        return clustered(sets), len(sources) < len(named)

    def _sources(self, given: Sources) -> list[Source]:
        """Several files of a log are one source, as a conversation, a route or a batch may span them."""
        sources = _listed(given)
        if isinstance(self.task, AgreeTask) and len(sources) > 1 and all(map(self._is_whole_log, sources)):
            return [Source(Files(tuple(source.source for source in sources)))]
        return sources

    def _is_whole_log(self, source: Source) -> bool:
        found = local_path(source.source)
        is_whole = found is not None and found[1] is None and source == Source(source.source)
        return is_whole and is_logged(source.source, self.encoding)

    def keep_split(self, stored: Holdout | None) -> None:
        """Hold out what a checkpoint's run did, whatever has become of the files since."""
        if not (self.holdout and self._read_for) or stored == self.holdout:
            return
        # By content, no problem up to the lowest cutoff was trained on, so a file that has only been renamed is safe.
        known = dict(stored.cutoffs) if stored else {}
        safe = min(known.values(), default=-1.0) if stored and stored.by == "content" else -1.0
        if stored:
            self._arrange(self._read_for[0], stored)
        if not stored or any(cutoff > safe for name, cutoff in stored.cutoffs.items() if name not in known):
            self.doubts.append(
                "The checkpoint's run did not hold problems out of this --data.train, so it may have been trained on "
                "these: set --data.val to problems that it has not seen."
            )
            log.warning(self.doubts[-1])

    def _arrange(self, stage: str, holdout: Holdout | None) -> None:
        self.holdout, self.eval_sets = holdout, {}
        self.doubts = []
        self.train_sets, held = holdout.split(self._whole) if holdout else (self._whole, {})
        for name in (name for name, problems in held.items() if not problems):
            log.warning(
                f"{name} has too few problems, related ones aside, to hold any out: set --data.val to validate."
            )
        held = {HOLDOUT if len(held) == 1 else name: problems for name, problems in held.items()}
        for found in self._wanted:
            for name, problems in [found] if found else held.items():
                self.eval_sets |= {_free_name(name, self.eval_sets): problems} if problems else {}
        require(self.eval_sets or stage == "fit", f"there is nothing to evaluate: set --data.val {_CURE}")
        self.check_packing(self.protocol.problems_per_prompt)
        self.check_slices(self.eval_sets)
        keys = [_key(problem) for problems in self.eval_sets.values() for problem in problems]
        if copies := len(keys) - len(set(keys)):
            log.warning(
                f"{copies:,} of the {len(keys):,} problems to evaluate are copies of others, but for spacing and case. "
                "Copies count as one problem in the intervals: remove them to save time."
            )
        if stage == "fit":
            self.prepare_training()

    def check_packing(self, size: int) -> None:
        for name, problems in self.eval_sets.items() if size > 1 else ():
            require_packable(problems, name)

    def check_slices(self, sets: dict[str, list[Problem]]) -> None:
        """Refuse a column to slice by that no row has."""
        rows = [problem.row for problems in sets.values() for problem in problems]
        for name in self.slices if rows else ():
            if not any(name in row or Column(tuple(name.split(".", 1)))(dict(row)) is not None for row in rows):
                known = listed([Column((column,)) for column in rows[0]])
                raise UserError(f"no problem to evaluate has a column {name!r}: choose --slices among {known}")

    def _read_problems(self, source: Source, task: Task, training: bool) -> ProblemSet:
        roles = ("question", "answer", "difficulty", "group")
        named = {f"{role}_column": getattr(self, f"{role}_column") for role in roles}
        if isinstance(task, AgreeTask):
            del named["difficulty_column"]
            named |= {name: getattr(self, name) for name in ("route", "route_column", "slices", "encoding")}
            return read_logged(source.source, task, self.starting_replies, training=training, **named)
        is_agree = isinstance(self.task, AgreeTask)
        require(is_agree or not (self.route and training), "only a log has routes: leave --data.route out")
        return read_problems(source.source, golds=task.golds, training=training, encoding=self.encoding, **named)

    def _problems_beside(self, source: Source, task: Task) -> Iterator[Problem]:
        """Those of every source with the same task, whatever the stage, so that all stages ask alike."""
        for given, training in ((self.train, True), (self.val, False), (self.test, False)):
            for other in _listed(given):
                if other.task == source.task and not _is_holdout(other):
                    yield from self._read_problems(other, task, training).problems

    def _read(self, source: Source, training: bool) -> tuple[str, list[Problem]]:
        task = self.task if source.task is None else make_task(source.task)
        found = self._read_problems(source, task, training)
        if warning := found.warning():
            log.warning(warning)
        key = _free_name(source.name or found.name, self.tasks)
        self.tasks[key], task.grader = task, self.task.grader
        self._has_log |= found.is_log
        if isinstance(found, LoggedSet):
            task.unscored_traffic = max(task.unscored_traffic, found.unscored)
            self.prose += found.prose if training else []
        problems = [replace(problem, source=key) for problem in found.problems]
        problems = task.tool_use.told_apart(problems) if task.tool_use else problems
        task.prepare(itertools.chain(problems, self._problems_beside(source, task)))
        task.check(problems)
        return source.name or found.name, problems

    def prepare_training(self) -> None:
        size, parts = self.problems_per_prompt, list[TrainingPrompts]()
        for name, problems in self.train_sets.items():
            require(
                len(problems) >= size,
                f"the {len(problems)} training problems in {name} cannot fill a prompt of {size}: "
                "add problems or lower --data.problems_per_prompt",
            )
            if size > 1:
                require_packable(problems, name)
            if size > 1 and all(problem.difficulty is None for problem in problems):
                log.info(f"{name} states no difficulty, so prompts are balanced by the length of their questions.")
            parts.append(TrainingPrompts(problems, size, derive_seed(self.seed, len(parts)) if parts else self.seed))
        self._mixture = Mixture(parts, [source.weight for source in self._sources(self.train)])
        self._warn_of_overlap()

    def _warn_of_overlap(self) -> None:
        by_cluster = self.holdout and self.holdout.by == "cluster"
        parted = {own[0].source for own in self.train_sets.values()} if by_cluster else set()
        sets = {name: own for name, own in self.eval_sets.items() if own[0].source not in parted}
        related = iter(are_related([problem for own in sets.values() for problem in own], self.train_problems))
        for name, problems in sets.items():
            if overlap := sum(itertools.islice(related, len(problems))):
                warning = (
                    f"{overlap} of the {len(problems)} validation problems in {name} overlap the training problems "
                    "or are related to them, so its accuracy will flatter the model. Set --data.val to others."
                )
                log.warning(warning)
                if overlap > _HARMLESS_OVERLAP * len(problems):
                    self.doubts.append(warning)

    def prompts(self, step: int, stream: int | str = 0, count: int | None = None) -> list[Prompt]:
        """A step's prompts. Dynamic sampling and calibration draw theirs from other streams."""
        return self._mixture.draw(step * count if count else self.place(step), count or self.prompts_per_step, stream)

    def place(self, step: int) -> int:
        """How many prompts come before a step."""
        return self.origin[1] + (step - self.origin[0]) * self.prompts_per_step

    def train_dataloader(self) -> _Batches:
        """Endless, from the step that the run has reached. Every rank gets the whole batch, and samples its share."""
        trainer: Any = self.trainer
        return _Batches(lambda: (StepPrompts(n, self.prompts(n)) for n in itertools.count(trainer.global_step)))

    def val_dataloader(self) -> range:
        """One step does the whole evaluation, which streams its own prompts."""
        return range(1 if self.eval_sets else 0)

    def test_dataloader(self) -> range:
        return self.val_dataloader()

    def transfer_batch_to_device(self, batch: object, device: object, dataloader_idx: int) -> object:
        return batch  # it holds text


def default_task(data: Mapping[str, Any], command: str) -> str:
    """Where the user names none. `data` are the --data flags.

    A chat's last turn may be a gold or a logged reply. The commands that are the way in take it for a reply.
    """
    given = [[each for each in _listed(data.get(name)) if not _is_holdout(each)] for name in ("train", "val", "test")]
    sources = next(filter(None, given), [])
    only_raw = command not in ("compress", "baselines")
    is_log = [lacks_golds(each.source, data.get("encoding"), only_raw) for each in sources if each.task is None]
    return "agree" if is_log and all(is_log) and not data.get("answer_column") else "math"


def _listed(given: Any) -> list[Source]:
    """A list of dicts is one source. A name that is given twice counts once."""
    if given is None:
        return []
    items = given if isinstance(given, list | tuple) and not any(isinstance(x, Mapping) for x in given[:1]) else [given]
    once = {item if isinstance(item, str) else id(item): item for item in items}
    return [item if isinstance(item, Source) else Source(item) for item in once.values()]


def _is_holdout(source: Source) -> bool:
    return isinstance(source.source, str) and source.source == HOLDOUT


def _free_name(name: str, taken: Container[str]) -> str:
    return next(n for n in itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2))) if n not in taken)


def _key(problem: Problem) -> str:
    return copy_key(problem.question, problem.context)
