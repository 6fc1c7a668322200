"""Three sets that share no problem: one to train on, one to choose a checkpoint on, and one to judge on."""

import math
from dataclasses import dataclass

from lit_reason.compression.sizes import MOST_SAMPLES, Size, judging_size, problems_needed
from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.data.holdout import Holdout, rank_of
from lit_reason.errors import require
from lit_reason.records import Problem
from lit_reason.settings import EvalProtocol
from lit_reason.tasks import Task
from lit_reason.tasks.packing import require_packable

Sets = dict[str, list[Problem]]  # by the name of their source

# The most that choosing and judging take: of the training data, and of a --data.val that is the user's own.
_OF_TRAIN, _OF_VAL = (0.1, 0.4), (0.2, 1.0)
_FEWEST_TO_CHOOSE, _MOST_TO_CHOOSE = 64, 256
_FEWEST_REPLIES = 48  # in a validation: with fewer, luck would choose the checkpoint


@dataclass(frozen=True)
class Split:
    training: Sets
    choosing: Sets
    judging: Sets
    test: Sets
    choosing_size: Size
    judging_size: Size
    holdout: Holdout | None  # for checkpoints, so that a later `validate` takes no problem that was trained on

    @property
    def named(self) -> dict[str, Sets]:
        return {"training": self.training, "choosing": self.choosing, "judging": self.judging, "test": self.test}


def count(sets: Sets) -> int:
    return sum(map(len, sets.values()))


def lowest(sets: Sets, stop: int | None = None, start: int = 0) -> Sets:
    """One copy of each problem, in order of a hash of its content, from place `start` to place `stop`."""
    distinct = {_rank(problem): (name, problem) for name in reversed(sets) for problem in reversed(sets[name])}
    chosen = [distinct[rank] for rank in sorted(distinct)[start:stop]]
    return {name: own for name in sets if (own := [problem for source, problem in chosen if source == name])}


def split_sets(train: Sets, val: Sets, test: Sets, from_train: bool, margin: float, protocol: EvalProtocol) -> Split:
    """The held-out problems come from `val`, and also from `train` if `from_train` is set."""
    pool = lowest(val | train if from_train else val)
    flag, least, total = "--data.train" if from_train else "--data.val", 2 + from_train, count(pool)
    require(total >= least, f"{flag} has {total} distinct problem(s), too few to choose and to judge on: add problems")
    to_choose, to_judge = (max(int(share * total), 1) for share in (_OF_TRAIN if from_train else _OF_VAL))
    samples = range(protocol.samples, max(protocol.samples, MOST_SAMPLES if protocol.temperature else 1) + 1)
    chosen = min(to_choose, _MOST_TO_CHOOSE, max(problems_needed(margin) // 4, _FEWEST_TO_CHOOSE))
    choosing_size = Size(chosen, min(max(math.ceil(_FEWEST_REPLIES / chosen), samples[0]), samples[-1]))
    size = judging_size(min(to_judge, total - chosen), margin, samples)
    choosing, judging = lowest(pool, chosen), lowest(pool, chosen + size.problems, chosen)
    held = {_rank(problem) for sets in (choosing, judging) for problems in sets.values() for problem in problems}
    holdout = Holdout(cutoffs=dict.fromkeys(train, max(held))) if from_train else None
    held |= {_rank(problem) for sets in (val, test) for problems in sets.values() for problem in problems}
    # The usual holdout stays out too, as `validate` would evaluate the exported model on it.
    train = Holdout().split(train)[0] if from_train else train
    training = {name: [problem for problem in own if _rank(problem) not in held] for name, own in train.items()}
    for name, problems in training.items():
        require(problems, f"every problem of {name} is held out, or is in --data.val or --data.test: add others")
    return Split(training, choosing, judging, test, choosing_size, size, holdout)


def _rank(problem: Problem) -> float:
    return rank_of(problem.question, problem.context)


class SplitDataModule(ProblemDataModule):
    """Validates on the choosing set. The first stage reads the sources, and the later ones take its split."""

    margin: float
    earlier: "SplitDataModule | None" = None
    split: Split
    tasks: dict[str, Task]

    def setup(self, stage: str) -> None:
        if self.eval_sets:
            return
        if self.earlier:
            self.split, self.tasks = self.earlier.split, self.earlier.tasks
        else:
            self.split = self._read_split()
        for task in self.tasks.values():
            task.grader = self.task.grader
        self.train_sets, self.holdout = self.split.training, self.split.holdout
        self.evaluate_on(self.split.choosing, self.split.choosing_size.samples)
        if stage == "fit":
            self.prepare_training()

    def evaluate_on(self, sets: Sets, samples: int) -> None:
        self.eval_sets, self.protocol.samples = sets, samples

    def check_packing(self, size: int) -> None:
        """A packing that wins on the choosing set is put on the judging set, and must not fail there."""
        for sets in (self.split.choosing, self.split.judging) if size > 1 else ():
            for name, problems in sets.items():
                require_packable(problems, name)

    def keep_split(self, stored: Holdout | None) -> None:
        """A folder is taken up again only with the same problems, so its checkpoints have this split."""

    def _read_split(self) -> Split:
        train, (val, from_train), (test, _) = self.read_training(), self.read_sets(self.val), self.read_sets(self.test)
        val = {f"{name}-val" if name in train and from_train else name: own for name, own in val.items()}
        split = split_sets(train, val, test, from_train or not val, self.margin, self.protocol)
        for sets in (split.choosing, split.judging, test) if self.protocol.problems_per_prompt > 1 else ():
            for name, problems in sets.items():
                require_packable(problems, name)
        return split
