"""One evaluation: sampling what is not yet saved, and storing a row for each problem and sample as it ends."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lit_reason.analysis.metrics import headline, write_summary
from lit_reason.analysis.wording import duration, measure_of
from lit_reason.errors import CleanStop, UserError
from lit_reason.evaluation.allowance import Allowance, Tokens
from lit_reason.evaluation.suite import Suite
from lit_reason.llm import LLM
from lit_reason.progress import Progress, figures
from lit_reason.ranks import Ranks
from lit_reason.records import EvalPrompt, EvalSample, Group
from lit_reason.step.checking import finish_evaluation
from lit_reason.step.collector import Stream
from lit_reason.step.replies import Reply, prompt_length
from lit_reason.storage.evaluation import Evaluation, EvaluationWriter, read_evaluation

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 1.0
_SAMPLING_OVER_SAVING = 5  # sampling waits while a slow task grades, so such a task gets larger batches
_SECONDS_BETWEEN_LINES = 30  # where there is no terminal


@dataclass(frozen=True)
class Evaluated:
    metrics: dict[str, float] | None  # None if the allowance did not last, which leaves the folder unfinished
    tokens: Tokens  # of each saved problem


def evaluate(
    llm: LLM, suite: Suite, folder: Path, allowance: Allowance | None = None, stream: Stream | None = None
) -> Evaluated:
    """Every rank calls it and gets the result, and rank 0 writes. `stream` takes the place of the sampler's."""
    evaluator = _Evaluator(llm, suite, folder, stream)
    pending = evaluator.pending
    with llm.serving(), evaluator.progress.bar:
        while part := allowance.next_part(pending, evaluator.tokens) if allowance and pending else pending:
            evaluator.sample(part)
            pending = pending[len(part) :]
    return Evaluated(None if pending else evaluator.finish(), evaluator.tokens)


class _Evaluator:
    """Each rank streams its share. Now and then all stop to grade what has ended, and rank 0 saves it."""

    def __init__(self, llm: LLM, suite: Suite, folder: Path, stream: Stream | None) -> None:
        self.llm = llm
        self.suite = suite
        self.folder = folder
        self.stream = stream
        # These ranks heed no signal, so that what has ended is still graded and saved.
        self.collector = replace(suite.collector(llm), ranks=Ranks())
        self.tokens: Counter[tuple[str, int]] = Counter()
        self._totals: Counter[str] = Counter()
        self._ended: list[tuple[EvalPrompt, list[Reply]]] = []
        self._writer: EvaluationWriter | None = None
        done, self.tokens, self._totals = Ranks.on_first(self._open)
        self.pending: Sequence[EvalPrompt] = [
            each for each in suite.prompts() if (each.set_name, each.index) not in done
        ]
        total = suite.protocol.samples * sum(map(len, suite.sets.values()))
        shown = llm.stages.shown and llm.ranks.rank == 0
        self.progress = Progress("evaluation", total, self._totals["rows"], shown, _SECONDS_BETWEEN_LINES)
        if done and self.pending:
            log.info(f"Going on with {self.progress.done:,} of {total:,} rows saved.")
        self._saved_before = self._totals.copy()
        self._started = self._next_save = time.monotonic()
        self._failure: Exception | None = None  # that a save has raised, on every rank

    def _open(self) -> tuple[set[tuple[str, int]], Counter[tuple[str, int]], Counter[str]]:
        self._writer = EvaluationWriter(self.folder, self.suite.settings(self.llm))
        done = set()
        for name in self.suite.sets:
            rows = self._writer.whole_prompts(name)
            done |= {(name, row.prompt) for row in rows}
            self._count(name, rows)
        return done, self.tokens, self._totals

    def sample(self, prompts: Sequence[EvalPrompt]) -> None:
        llm, protocol = self.llm, self.suite.protocol
        own = llm.ranks.share(prompts)
        keyed = ((prompt, prompt.prompt) for prompt in own)
        how = llm.limit_for, llm.sampling(protocol), protocol.lenient, llm.forcing
        try:
            for ended in self.collector.replies(keyed, protocol.samples, *how, self._tick, self.stream):
                self._ended.append(ended)
                self._tick()
        except (UserError, CleanStop) as error:
            if self._failure:  # the sampler may have wrapped it, and all ranks must stop alike
                raise self._failure from None
            self._save(error=error)
            raise
        while not self._save(done=True):
            pass

    def _tick(self, _: int = 0) -> None:
        now = time.monotonic()
        if now >= self._next_save or self.llm.ranks.stop_signal:
            try:
                self._save()
            except (UserError, CleanStop) as error:
                self._failure = error
                raise
        self.progress.show(f"{duration(now - self._started)} so far")

    def _save(self, done: bool = False, error: Exception | None = None) -> bool:
        """Whether every rank is done. All stop here if any has an error or a signal, once the rows are saved."""
        shares = Ranks().each(self._graded)
        saved = [each for rows, _, _ in shares for each in rows]
        doubts = [doubt for _, own, _ in shares for doubt in own]
        Ranks.on_first(lambda: self._write(saved, doubts))
        for name, rows in saved:
            self._count(name, rows)
        if saved:
            self.progress.advance(self._figures(), sum(len(rows) for _, rows in saved))

        def state() -> bool:
            if error:
                raise error
            return done

        all_done = all(self.llm.ranks.each(state))
        grading = max(seconds for _, _, seconds in shares)  # the same on every rank, so that none waits for another
        self._next_save = time.monotonic() + max(_SECONDS_BETWEEN_SAVES, _SAMPLING_OVER_SAVING * grading)
        return all_done

    def _graded(self) -> tuple[list[tuple[str, list[EvalSample]]], Sequence[str], float]:
        """The rows of what has ended, the sampler's doubts, and the seconds that grading took."""
        started = time.monotonic()
        ended, self._ended = self._ended, []
        groups = self.collector.grade([replies for _, replies in ended if replies], drafts=False)
        rows = [(prompt.set_name, self._rows(prompt, next(groups) if replies else None)) for prompt, replies in ended]
        return rows, self.llm.sampler.doubts, time.monotonic() - started

    def _rows(self, prompt: EvalPrompt, group: Group | None) -> list[EvalSample]:
        samples, positions = range(self.suite.protocol.samples), range(len(prompt.problem_indices))
        return [_row(prompt, group, sample, position) for sample in samples for position in positions]

    def _write(self, saved: list[tuple[str, list[EvalSample]]], doubts: list[str]) -> None:
        assert self._writer
        for name, rows in saved:
            self._writer.add_doubts([*doubts, *self.suite.doubts])
            self._writer.add(name, rows)

    def _count(self, set_name: str, rows: Sequence[EvalSample]) -> None:
        for row in rows:
            self.tokens.update({(set_name, row.problem): row.tokens})
            self._totals.update(rows=1, correct=row.correct, scored=row.scored, tokens=row.tokens)  # type: ignore[call-overload]

    def _figures(self) -> str:
        totals, new = self._totals, self._totals - self._saved_before
        seconds = time.monotonic() - self._started
        accuracy = totals["correct"] / totals["scored"] if totals["scored"] else math.nan
        so_far = figures(accuracy, totals["tokens"] / totals["rows"], measure_of(self.suite.task.name))
        text = f"{so_far}, {new['tokens'] / seconds:,.0f} tokens/s"
        left = self.progress.bar.total - totals["rows"]
        return f"{text}, about {duration(seconds * left / new['rows'])} left" if left else text

    def finish(self) -> dict[str, float]:
        failures = self.collector.take_grader_failures()
        return Ranks.on_first(self._summarise) | {"grader_failures": failures}

    def _summarise(self) -> dict[str, float]:
        assert self._writer
        EvaluationWriter(self.folder, self._writer.settings)  # it writes the rows again, in order
        finish_evaluation(self._writer, self.suite.sets, self.collector, self.suite.slices)
        write_summary(self.folder)
        evaluation = read_evaluation(self.folder)
        if skipped := _skipped_prompts(evaluation):
            log.warning(
                f"{skipped} of the evaluation's prompts left no room for a reply in the model's context window, "
                "and their problems count as wrong."
            )
        return headline(evaluation) | {"skipped_prompts": skipped}


def _skipped_prompts(evaluation: Evaluation) -> int:
    """From the rows, so that those from before an interruption count too."""
    return sum(len({row.prompt for row in rows if not row.prompt_tokens}) for rows in evaluation.sets.values())


def _row(prompt: EvalPrompt, group: Group | None, sample: int, position: int) -> EvalSample:
    """A prompt that did not fit the context window is cut off and wrong, so that every model faces the same set."""
    problem, size = prompt.prompt.problems[position], len(prompt.problem_indices)
    episode = group.rollouts[sample].episode if group else None
    return EvalSample(
        problem=prompt.problem_indices[position],
        sample=sample,
        prompt=prompt.index,
        position=position,
        prompt_size=size,
        question=problem.question,
        gold=problem.gold,
        difficulty=problem.difficulty,
        answer=group.answers[sample][position] if group else None,
        correct=bool(group and group.correct[sample, position]),
        tokens=int(group.lengths[sample]) / size if group else 0.0,
        segment_tokens=float(group.segment_tokens[sample, position]) if group else 0.0,
        prompt_tokens=prompt_length(group.rollouts[sample], group.prompt_tokens) / size if group else 0.0,
        truncated=not (group and group.rollouts[sample].stopped),
        response=group.texts[sample][position] if group else "",
        context=problem.context,
        score=float(group.scores[sample, position]) if group and group.scored[sample, position] else None,
        scored=not group or bool(group.scored[sample, position]),
        observation=episode.observation if episode else "",
        **(episode.counts if episode else {}),
    )
