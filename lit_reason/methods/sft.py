"""Supervised fine-tuning on replies that already exist: stored rollouts, or a file.

loss = the mean of -logp over the tokens of the replies that the task finds right
"""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.data.responses import read_responses
from lit_reason.errors import require
from lit_reason.llm import LLM
from lit_reason.methods.method import Experience, Supervised
from lit_reason.methods.step import Step
from lit_reason.records import Problem, Prompt, Rollout, copy_key
from lit_reason.rl.micro_batches import samples_of
from lit_reason.seeds import derive_seed
from lit_reason.storage.evaluation import read_evaluation

log = logging.getLogger(__name__)

_PLACE = "@reply@"


@dataclass
class SFT(Supervised):
    """Learn from stored replies to the training problems. A step takes --data.prompts_per_step replies.

    Args:
        replies: A file as `grade` reads it, or the folder of an evaluation; null is the file of --data.train.
    """

    replies: str | None = None
    on_policy = False

    def prepare(self, llm: LLM, data: ProblemDataModule) -> None:
        """A reply to any other problem is left out, so no held-out problem is ever learned."""
        source = self.replies or data.train
        require(isinstance(source, str | Path), "SFT needs replies: set --methods.replies to a file or an evaluation")
        problems = {copy_key(problem.question, problem.context): problem for problem in data.train_problems}
        found = list(_read(Path(source).expanduser(), data))
        self._pairs = [(problems[key], reply) for key, reply in found if key in problems]
        require(self._pairs, f"{source} has no finished reply to a training problem: check --methods.replies")
        log.info(f"SFT has {len(self._pairs):,} replies to training problems, of the {len(found):,} in {source}.")

    def experience(self, step: Step) -> Experience:
        llm, collector, first = step.llm, step.collector, step.data.place(step.llm.step)
        pairs = [self._pair(place, step.data.seed) for place in range(first, first + len(step.prompts))]
        fitting = []
        for problem, reply in pairs:
            chat = collector.chat([problem])
            tokens = _tokens_of(reply, llm)
            if len(llm.encoder.encode(chat)) + len(tokens) <= llm.source.context_window:
                fitting.append((Prompt((problem,), seed=0), Rollout.written(tokens, stopped=True)))
        groups = collector.graded(fitting, step.sampling)
        right = [group.correct.all(1).astype(float) for group in groups]
        return Experience(len(pairs), groups, groups, samples_of(groups, right), right)

    def _pair(self, place: int, seed: int) -> tuple[Problem, str]:
        """Each pass over the replies has its own order."""
        epoch, index = divmod(place, len(self._pairs))
        order = np.random.default_rng(derive_seed(seed, "sft", epoch)).permutation(len(self._pairs))
        return self._pairs[order[index]]


def _tokens_of(reply: str, llm: LLM) -> np.ndarray:
    """As the model would write it after its prompt, with the stop token that its template ends a turn with."""
    tokenizer, stop_ids = llm.encoder.tokenizer, llm.source.stop_ids
    if llm.encoder.in_think and reply.lstrip().startswith("<think>"):  # the prompt has opened it
        reply = reply.lstrip().removeprefix("<think>").lstrip()
    ending = [tokenizer.eos_token_id]
    if llm.encoder.chat:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PLACE}]
        after = tokenizer.apply_chat_template(turns, tokenize=False).rpartition(_PLACE)[2]
        ending = tokenizer.encode(after, add_special_tokens=False) + ending
    tokens = tokenizer.encode(reply, add_special_tokens=False, verbose=False)
    stop = next((token for token in ending if token in stop_ids), min(stop_ids))
    return np.array([*itertools.takewhile(lambda token: token not in stop_ids, tokens), stop], dtype=np.int32)


def _read(source: Path, data: ProblemDataModule) -> Iterator[tuple[str, str]]:
    """Each whole reply to a single problem, with that problem's key."""
    if source.is_dir():
        rows = [row for own in read_evaluation(source).sets.values() for row in own]
        whole = (row for row in rows if row.prompt_size == 1 and not row.truncated)
        yield from ((copy_key(row.question, row.context), row.response) for row in whole)
        return
    for saved in read_responses(source, None, {"question": data.question_column}, "optional", data.encoding):
        if saved.prompt_size == 1 and saved.stopped:
            yield copy_key(saved.problem.question, saved.problem.context), saved.response
