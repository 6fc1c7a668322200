"""One evaluation: sampling what is not yet saved, and storing a row for each problem and sample."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lit_reason.analysis.metrics import headline, write_summary
from lit_reason.records import EvalPrompt, EvalSample, Group, Rollout
from lit_reason.sampling.sampler import Sampling
from lit_reason.step import fingerprints
from lit_reason.step.allowance import Allowance
from lit_reason.step.checking import finish_evaluation
from lit_reason.step.collector import Collector
from lit_reason.step.forcing import Forcing
from lit_reason.step.replies import prompt_length
from lit_reason.storage.evaluation import EvalSettings, Evaluation, EvaluationWriter, read_evaluation

log = logging.getLogger(__name__)


def evaluation_settings(module: Any, checkpoint: object, step: int) -> EvalSettings:
    data, collector, wording = module.data, module.collector, module.collector.encoder.wording
    return EvalSettings(
        policy=str(module.policy_settings.name),
        checkpoint=str(checkpoint) if checkpoint else None,
        step=step,
        **vars(data.protocol),
        token_limit=module.budget.eval_tokens,
        brief=wording.brief,
        thinking=collector.encoder.thinking,
        prompt_format=wording.fingerprint,
        seed=data.seed,
        grader=type(module.task.grader).__qualname__,
        task=fingerprints.task_descriptions(data.eval_sets.values(), collector),
        sets={name: len(problems) for name, problems in data.eval_sets.items()},
        made_by={
            **module.lineage.model,
            **fingerprints.of_checkpoint(checkpoint),
            **module.lineage.of_scoring(data.eval_sets.values()),
            "problems": fingerprints.of_problems(data.eval_sets, collector),
        },
        brief_text=wording.brief_text,
        force_answer=module.budget.force_answer,
        answer_tokens=module.budget.answer_tokens if module.budget.force_answer else None,
    )


class Evaluator:
    """Every rank calls each method, and rank 0 writes."""

    data: Any
    allowance: Allowance | None = None
    given_up = False  # the allowance did not last, so the evaluation stays unfinished

    def __init__(
        self,
        folder: Path,
        settings: EvalSettings,
        collector: Collector,
        limit_for: Callable[[int], int],
        stop_ids: frozenset[int],
        forcing: Forcing | None = None,
        sample: Callable[..., list[list[Rollout]]] | None = None,
    ) -> None:
        self.forcing, self.sample = forcing, sample
        self.folder, self.settings, self.collector, self.limit_for = folder, settings, collector, limit_for
        self.sampling = Sampling(settings.temperature, settings.top_p, stop_ids)
        writer = collector.ranks.on_first(lambda: EvaluationWriter(folder, settings))  # a refusal reaches every rank
        self.writer = writer if collector.ranks.rank == 0 else None
        done = {name: self.writer.done(name) for name in settings.sets} if self.writer else {}
        self.tokens: dict[tuple[str, int], float] = defaultdict(float)  # of each saved problem, by set
        for name in done:
            self._count(name, writer.whole_prompts(name))
        self.done, self.tokens = collector.ranks.gather((done, self.tokens))[0]

    def evaluate(self, prompts: Sequence[EvalPrompt]) -> list[EvalSample]:
        pending = [prompt for prompt in prompts if prompt.index not in self.done[prompt.set_name]]
        if not self.allowance:
            return self._evaluate(pending)
        rows = []
        while pending and not self.given_up:
            part = self.allowance.next_part(pending, self.tokens)
            rows += self._evaluate(part) if part else []
            pending, self.given_up = pending[len(part) :], not part
        return rows

    def _count(self, set_name: str, rows: Sequence[EvalSample]) -> None:
        for row in rows:
            self.tokens[set_name, row.problem] += row.tokens

    def _evaluate(self, pending: Sequence[EvalPrompt]) -> list[EvalSample]:
        samples, lenient, asked = self.settings.samples, self.settings.lenient, [each.prompt for each in pending]
        options: Any = {"drafts": False, "sample": self.sample, "forcing": self.forcing}
        groups = self.collector.collect(asked, samples, self.limit_for, self.sampling, lenient, **options)
        new_rows = []
        for prompt, group in zip(pending, groups, strict=True):
            rows = [_row(prompt, group, k, n) for k in range(samples) for n in range(len(prompt.problem_indices))]
            new_rows += rows
            self._count(prompt.set_name, rows)
            if self.writer:
                self.writer.add_doubts([*self.collector.sampler.doubts, *getattr(self.data, "doubts", ())])
                self.writer.add(prompt.set_name, rows)
        return new_rows

    def finish(self) -> dict[str, float]:
        metrics = {}
        if self.writer and not self.given_up:
            finish_evaluation(
                self.writer, self.data.eval_sets, self.collector, getattr(self.data, "slices", None) or ()
            )
            write_summary(self.folder)
            evaluation = read_evaluation(self.folder)
            skipped = _skipped_prompts(evaluation)
            metrics = headline(evaluation) | {"skipped_prompts": skipped}
            if skipped:
                log.warning(
                    f"{skipped} of the evaluation's prompts left no room for a reply in the model's context window, "
                    "and their problems count as wrong."
                )
        return self.collector.ranks.gather(metrics)[0]


def _skipped_prompts(evaluation: Evaluation) -> int:
    """From the rows, so that those from before an interruption count too."""
    return sum(len({row.prompt for row in rows if not row.prompt_tokens}) for rows in evaluation.sets.values())


def _row(prompt: EvalPrompt, group: Group | None, sample: int, position: int) -> EvalSample:
    """A prompt that did not fit the context window is cut off and wrong, so that every model faces the same set."""
    problem, size = prompt.prompt.problems[position], len(prompt.problem_indices)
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
    )
