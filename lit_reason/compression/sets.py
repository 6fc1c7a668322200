"""Three sets with no related problems between them: the training, validation and test sets.

Stored files call the validation set `choosing` and the test set `judging`. Their `test` is --data.test.
"""

import copy
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

from lit_reason.compression.sizes import MOST_SAMPLES, Size, judging_size, problems_needed
from lit_reason.data.clusters import clustered
from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.data.holdout import Holdout, cluster_rank, rank_of
from lit_reason.errors import require
from lit_reason.records import Problem
from lit_reason.settings import EvalProtocol
from lit_reason.tasks import MathTask
from lit_reason.tasks.agree import PROSE_SET
from lit_reason.tasks.instructions import SET_NAME, instruction_problems
from lit_reason.tasks.packing import require_packable

Sets = dict[str, list[Problem]]  # by the name of their source
Cluster = list[tuple[str, Problem]]  # one copy of each of its problems, with the name of its source

# The most that choosing and judging take: of the training data, and of a --data.val that is the user's own.
_OF_TRAIN, _OF_VAL = (0.1, 0.4), (0.2, 1.0)
_FEWEST_TO_CHOOSE, _MOST_TO_CHOOSE = 64, 256
_MOST_PROSE = 200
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
    general: Sets = field(default_factory=dict)  # the shipped instructions, and a log's prose that no judge scores

    @property
    def other_skills(self) -> dict[str, Sets]:
        """The sets that are slices of the verdict but have no say in the saving, by the name of their folder."""
        return {name: sets for name, sets in (("test", self.test), ("general", self.general)) if sets}

    @property
    def named(self) -> dict[str, Sets]:
        return {"training": self.training, "choosing": self.choosing, "judging": self.judging, "test": self.test}


def count(sets: Sets) -> int:
    return sum(map(len, sets.values()))


def lowest(sets: Sets, stop: int) -> Sets:
    """The first problems in order of a hash of their content, from as many clusters as can be."""
    return _in_turn(sets, _clusters(sets), stop)


def split_sets(
    train: Sets,
    val: Sets,
    test: Sets,
    from_train: bool,
    margin: float,
    protocol: EvalProtocol,
    test_size: Size | None = None,
) -> Split:
    """The held-out problems come from `val`, and also from `train` if `from_train` is set. No cluster is split."""
    # The usual holdout stays out of training too, as `validate` would evaluate the exported model on it.
    usual = Holdout("cluster").split(train)[0] if from_train else train
    trainable = {_rank(problem) for problems in usual.values() for problem in problems}
    train, val, test = _clustered_together(train, val, test)
    pool = val | train if from_train else val
    clusters = _clusters(pool)
    flag = "--data.train" if from_train else "--data.val"
    require(
        len(clusters) >= 2 + from_train,
        f"{flag} has {len(clusters)} distinct problem(s), where related ones count as one, which is too few for a "
        "validation set and a test set: add problems",
    )
    to_choose, to_judge = (max(int(share * len(clusters)), 1) for share in (_OF_TRAIN if from_train else _OF_VAL))
    samples = range(protocol.samples, max(protocol.samples, MOST_SAMPLES if protocol.temperature else 1) + 1)

    wanted = min(_MOST_TO_CHOOSE, max(problems_needed(margin) // 4, _FEWEST_TO_CHOOSE))
    first = min(to_choose, wanted)
    choosing = _in_turn(pool, clusters[:first], wanted)
    chosen = count(choosing)
    choosing_size = Size(chosen, min(max(math.ceil(_FEWEST_REPLIES / chosen), samples[0]), samples[-1]))

    if test_size:
        spare = clusters[first : len(clusters) - from_train]  # one is left to train on
        judging = _in_turn(pool, spare[: test_size.problems], test_size.problems)
        size = test_size
        require(
            count(judging) == size.problems,
            f"--test_size asks for {size.problems:,} problems, and {flag} can spare {count(judging):,}: lower it",
        )
    else:
        size = judging_size(min(to_judge, len(clusters) - first), margin, samples)
        judging = _in_turn(pool, clusters[first : first + size.problems], problems_needed(margin, samples[0]))
        # One sample says which problems the starting model finds easy, and only another can say what became of them.
        size = Size(count(judging), max(size.samples, min(2, samples[-1])))

    held = [problem for sets in (choosing, judging) for problems in sets.values() for problem in problems]
    taken = {problem.cluster for problem in itertools.chain(held, *val.values(), *test.values())}
    training = {
        name: [problem for problem in own if problem.cluster not in taken and _rank(problem) in trainable]
        for name, own in train.items()
    }
    for name, problems in training.items():
        require(problems, f"every problem of {name} is held out, or is in --data.val or --data.test: add others")
    return Split(
        training, choosing, judging, test, choosing_size, size, Holdout.of(train, held) if from_train else None
    )


def _clustered_together(*parts: Sets) -> list[Sets]:
    """A problem may be related to one in another part, and the parts may use the same names."""
    found = clustered({f"{number}/{name}": own for number, sets in enumerate(parts) for name, own in sets.items()})
    return [{name: found[f"{number}/{name}"] for name in sets} for number, sets in enumerate(parts)]


def _clusters(sets: Sets) -> list[Cluster]:
    """In order of a hash. One with most of the problems comes last, so that it is left to train on."""
    distinct = {_rank(problem): (name, problem) for name in reversed(sets) for problem in reversed(sets[name])}
    members: dict[float, Cluster] = defaultdict(list)
    for rank in sorted(distinct):
        members[cluster_rank(distinct[rank][1])].append(distinct[rank])
    return [members[rank] for rank in sorted(members, key=lambda rank: (2 * len(members[rank]) > len(distinct), rank))]


def _in_turn(sets: Sets, clusters: list[Cluster], most: int) -> Sets:
    """A problem from each cluster, then a second from each, and so on."""
    chosen = list(itertools.islice(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*clusters))), most))
    return {name: own for name in sets if (own := [problem for source, problem in chosen if source == name])}


def _rank(problem: Problem) -> float:
    return rank_of(problem.question, problem.context)


class SplitDataModule(ProblemDataModule):
    """It validates on the validation set, and keeps the other sets for the verdict."""

    margin: float
    general_instructions = True
    test_size: Size | None = None
    split: Split

    def setup(self, stage: str) -> None:
        if self.eval_sets:
            return
        self.split = self._read_split()
        self.train_sets = self.split.training
        self.holdout = self.split.holdout
        self.eval_sets = self.split.choosing
        self.protocol = replace(self.protocol, samples=self.split.choosing_size.samples)
        self.prepare_training()

    def check_packing(self, size: int) -> None:
        """A packing that wins on the validation set is put on the test set, and must not fail there."""
        for sets in (self.split.choosing, self.split.judging) if size > 1 else ():
            for name, problems in sets.items():
                require_packable(problems, name)

    def keep_split(self, stored: Holdout | None) -> None:
        """A folder is taken up again only with the same problems, so its checkpoints have this split."""

    def _read_split(self) -> Split:
        train, (val, from_train), (test, _) = self.read_training(), self.read_sets(self.val), self.read_sets(self.test)
        val = {f"{name}-val" if name in train and from_train else name: own for name, own in val.items()}
        split = split_sets(train, val, test, from_train or not val, self.margin, self.protocol, self.test_size)
        for sets in (split.choosing, split.judging, test) if self.protocol.problems_per_prompt > 1 else ():
            for name, problems in sets.items():
                require_packable(problems, name)
        self.check_slices(split.judging)
        for problems in test.values():
            self._give_own_prompt(problems[0].source)
        general = {SET_NAME: instruction_problems()} if self.general_instructions else {}
        prose = clustered({PROSE_SET: [replace(problem, source=PROSE_SET) for problem in self.prose]})
        return replace(split, general=general | lowest(prose, _MOST_PROSE))

    def _give_own_prompt(self, source: str) -> None:
        """The instruction of the training task would spoil another skill. That of `math` only sets a format."""
        if not (isinstance(self.task, MathTask) and isinstance(self.tasks[source], MathTask)):
            self.tasks[source] = copy.copy(self.tasks[source])
            self.tasks[source].own_prompt = True
