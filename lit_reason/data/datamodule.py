"""The LightningDataModule: reads the problems and groups them N to a prompt."""

import itertools
import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass

from lightning.pytorch import LightningDataModule

from lit_reason.data.grouping import TrainingPrompts, evaluation_prompts
from lit_reason.data.questions import QuestionTable
from lit_reason.data.sources import read_problems
from lit_reason.errors import require
from lit_reason.records import EvalPrompt, Problem, Prompt
from lit_reason.settings import EvalProtocol

log = logging.getLogger(__name__)

HOLDOUT = "holdout"
_MOST_HELD_OUT = 256
_EVAL_ROLLOUTS_PER_RANK = 256  # sampled between two saves of an evaluation


@dataclass(frozen=True)
class StepPrompts:
    """A training batch: the prompts of one step, with more on demand for dynamic sampling."""

    source: TrainingPrompts
    step: int
    count: int

    def round(self, number: int) -> list[Prompt]:
        return self.source.draw(self.step, self.count, stream=number)

    def calibration(self, count: int) -> list[Prompt]:
        return self.source.draw(0, count, stream="calibration")


@dataclass(frozen=True)
class _EvalBatches:
    """Not a list, which Lightning would take for several loaders."""

    batches: list[list[EvalPrompt]]

    def __iter__(self) -> Iterator[list[EvalPrompt]]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class ProblemDataModule(LightningDataModule):
    """The problems.

    Args:
        train: A benchmark's name, a Hub id, a file, or `generated`. Add `[:K]` for the first K problems.
        val: One such source, a list of them, or null. `holdout` keeps a tenth of `train` (256 at most) out of training.
        test: The sources for `test`; null is the same as `val`.
        predict: The source for `predict`: questions that need no gold.
        problems_per_prompt: N in training.
        prompts_per_step: The prompts of one step, over all ranks.
        question_column: The column of questions, where it cannot be told.
        answer_column: The column of gold answers, where it cannot be told.
        difficulty_column: The column of difficulties, where it cannot be told.
        owner_column: In `predict`, the column that says whose each question is. No prompt mixes owners.
    """

    def __init__(
        self,
        protocol: EvalProtocol,
        seed: int,
        train: str | None = None,
        val: list[str] | str | None = HOLDOUT,
        test: list[str] | str | None = None,
        problems_per_prompt: int = 1,
        prompts_per_step: int = 8,
        question_column: str | None = None,
        answer_column: str | None = None,
        difficulty_column: str | None = None,
        predict: str | None = None,
        owner_column: str | None = None,
    ) -> None:
        super().__init__()
        require(problems_per_prompt >= 1, "--data.problems_per_prompt must be 1 or more")
        require(prompts_per_step >= 1, "--data.prompts_per_step must be 1 or more")
        self.protocol, self.seed, self.train, self.val, self.test = protocol, seed, train, val, test
        self.problems_per_prompt, self.prompts_per_step = problems_per_prompt, prompts_per_step
        self.columns = {
            "question_column": question_column,
            "answer_column": answer_column,
            "difficulty_column": difficulty_column,
        }
        self.predict, self.owner_column = predict, owner_column
        self.train_problems: list[Problem] = []
        self.eval_sets: dict[str, list[Problem]] = {}
        self._stage: str | None = None

    def setup(self, stage: str) -> None:
        if stage == self._stage:
            return
        if stage == "predict":
            require(self.predict, "there is nothing to answer: set --data.predict to a file of questions")
            self.questions = QuestionTable(str(self.predict), self.columns["question_column"], self.owner_column)
            return
        wanted = (self.test or self.val) if stage == "test" else self.val
        sources = [wanted] if isinstance(wanted, str) else wanted or []
        if stage == "fit":
            require(self.train, "there is nothing to train on: set --data.train to a benchmark, a Hub id or a file")
        self.eval_sets = {}
        if self.train and (stage == "fit" or HOLDOUT in sources):
            self.train_problems = self._read(self.train, training=True)[1]
        for source in dict.fromkeys(sources):
            name, problems = (HOLDOUT, self._hold_out()) if source == HOLDOUT else self._read(source, training=False)
            names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
            self.eval_sets |= {next(n for n in names if n not in self.eval_sets): problems} if problems else {}
        if stage == "fit":
            self._check_training_problems()
        else:
            require(self.eval_sets, "there is nothing to evaluate: set --data.val to a benchmark, a Hub id or a file")
        self._stage = stage

    def _read(self, source: str, training: bool) -> tuple[str, list[Problem]]:
        found = read_problems(source, training=training, **self.columns)
        if warning := found.warning():
            log.warning(warning)
        return found.name, found.problems

    def _hold_out(self) -> list[Problem]:
        """The same problems whatever the run's seed, so that runs can be compared. Repeats leave training with them."""
        distinct = {_wording(problem): problem for problem in self.train_problems}
        held = random.Random(0).sample(list(distinct), min(len(distinct) // 10, _MOST_HELD_OUT))
        if distinct and not held:
            log.warning("There are too few problems to hold any out: set --data.val to validate.")
        excluded = set(held)
        self.train_problems = [problem for problem in self.train_problems if _wording(problem) not in excluded]
        return [distinct[wording] for wording in held]

    def _check_training_problems(self) -> None:
        require(
            len(self.train_problems) >= self.problems_per_prompt,
            f"{len(self.train_problems)} training problems cannot fill a prompt of {self.problems_per_prompt}: "
            "add problems or lower --data.problems_per_prompt",
        )
        if self.problems_per_prompt > 1 and all(problem.difficulty is None for problem in self.train_problems):
            log.info("The problems state no difficulty, so prompts are balanced by the length of their questions.")
        trained = set(map(_wording, self.train_problems)) if self.eval_sets else set()
        for name, problems in self.eval_sets.items():
            if overlap := sum(_wording(problem) in trained for problem in problems):
                log.warning(
                    f"{overlap} of the {len(problems)} validation problems in {name} overlap the training problems, "
                    "so its accuracy will flatter the model."
                )

    def training_prompts(self) -> TrainingPrompts:
        return TrainingPrompts(self.train_problems, self.problems_per_prompt, self.seed)

    def train_dataloader(self) -> Iterator[StepPrompts]:
        """Endless, from the step that the run has reached. Every rank gets the whole batch, and samples its share."""
        assert self.trainer is not None
        source = self.training_prompts()
        for step in itertools.count(self.trainer.global_step):
            yield StepPrompts(source, step, self.prompts_per_step)

    def val_dataloader(self) -> _EvalBatches:
        assert self.trainer is not None
        prompts = [
            prompt
            for name, problems in self.eval_sets.items()
            for prompt in evaluation_prompts(name, problems, self.protocol.problems_per_prompt, self.seed)
        ]
        size = self.trainer.world_size * max(_EVAL_ROLLOUTS_PER_RANK // self.protocol.samples, 1)
        return _EvalBatches([prompts[start : start + size] for start in range(0, len(prompts), size)])

    def test_dataloader(self) -> _EvalBatches:
        return self.val_dataloader()

    def transfer_batch_to_device(self, batch: object, device: object, dataloader_idx: int) -> object:
        return batch  # it holds text


def _wording(problem: Problem) -> str:
    return "".join(problem.question.lower().split())
