"""The order of a prediction: every problem in a prompt of N, and then each that has no answer alone."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from lit_reason.llm import LLM
from lit_reason.predict.attempts import share_out
from lit_reason.predict.journal import Journal
from lit_reason.records import Problem, Prompt
from lit_reason.seeds import derive_seed
from lit_reason.settings import EvalProtocol
from lit_reason.step.collector import Collector
from lit_reason.tasks import Task
from lit_reason.tasks.packing import shared_part

TOO_LONG = "it is too long for the context window, or the server could give no reply to it"


@dataclass(frozen=True, slots=True)
class Prediction:
    """What became of one question. It has an answer or an error, and both only if the answer was cut off."""

    question: str
    answer: str | None  # what the task read in the reply
    reasoning: str  # its own part of the last reply, with the text that all of that prompt's problems share
    tokens: int  # its share of every reply, a retry included
    prompt_tokens: int  # its share of their prompts
    attempts: int  # replies: 2 if it was retried
    error: str | None  # why it has no answer


@dataclass
class Questions:
    """What is to be answered, by row."""

    problems: list[Problem] = field(default_factory=list)
    owners: list[str | None] = field(default_factory=list)  # None shares no prompt
    faults: dict[int, str] = field(default_factory=dict)  # why a row is not asked

    def add(self, problem: Problem, owner: str | None, fault: str | None) -> None:
        if fault:
            self.faults[len(self.problems)] = fault
        self.problems.append(problem)
        self.owners.append(owner and sys.intern(owner))

    def rows(self) -> Iterator[int]:
        return (row for row in range(len(self.problems)) if row not in self.faults)

    def prompts(self, size: int) -> Iterator[list[int]]:
        """The rows of each owner whose chats start alike, in order and `size` at a time. The last may be fewer."""
        filling: dict[tuple[str | None, str | None], list[int]] = {}
        for row in self.rows():
            key = self.owners[row], shared_part(self.problems[row])
            filling.setdefault(key, []).append(row)
            if None in key or len(filling[key]) == size:
                yield filling.pop(key)
        yield from filling.values()

    def prediction(self, row: int, journal: Journal) -> Prediction:
        attempts = journal.attempts(row)
        if not attempts:
            return Prediction(self.problems[row].question, None, "", 0, 0, 0, self.faults.get(row, TOO_LONG))
        tokens, prompt_tokens = sum(each.tokens for each in attempts), sum(each.prompt_tokens for each in attempts)
        last = attempts[-1]
        return Prediction(
            self.problems[row].question, last.answer, last.reasoning, tokens, prompt_tokens, len(attempts), last.error
        )


@dataclass
class Solver:
    """The command and the Python API both answer through this, while the model is serving."""

    llm: LLM
    task: Task
    protocol: EvalProtocol
    seed: int

    @property
    def collector(self) -> Collector:
        return replace(self.llm.collector(self.task), scores=False)

    def solve(self, questions: Questions, journal: Journal, progress: Callable[[int], None] = lambda _: None) -> None:
        """Sample what the journal lacks. `progress` gets the number of problems that each reply has settled.

        A prompt that does not fit costs nothing, so it leaves no trace, and a resumed run offers it again.
        """
        llm, protocol = self.llm, self.protocol
        sampling = replace(llm.sampling(protocol), ends_loops=False)  # a reply may yet leave its loop and answer
        packed = questions.prompts(protocol.problems_per_prompt)
        untried = (rows for rows in packed if not any(map(journal.was_tried, rows)))
        unsettled = ([row] for row in questions.rows() if not journal.settled[row])  # read after the first round
        for retry, batches in ((False, untried), (True, unsettled)):
            prompts = ((rows, self._prompt(questions, rows, retry)) for rows in batches)
            for rows, reply in self.collector.stream(prompts, llm.limit_for, sampling, protocol.lenient, llm.forcing):
                # Greedy and alone, a retry would spend the whole limit on the same words.
                last = retry or (len(rows) == 1 and not sampling.temperature and not reply.rollout.stopped)
                journal.add(share_out(reply, rows), retry, last)
                progress(sum(journal.settled[row] for row in rows))

    def _prompt(self, questions: Questions, rows: list[int], retry: bool) -> Prompt:
        problems = tuple(questions.problems[row] for row in rows)
        return Prompt(problems, derive_seed(self.seed, "retry" if retry else "predict", *rows))
