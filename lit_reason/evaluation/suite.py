"""What an evaluation asks, and how. With an `LLM`, it decides all that is measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.data.grouping import evaluation_prompts
from lit_reason.llm import LLM
from lit_reason.records import EvalPrompt, Problem
from lit_reason.settings import EvalProtocol
from lit_reason.step import fingerprints
from lit_reason.step.collector import Collector
from lit_reason.storage.evaluation import EvalSettings
from lit_reason.tasks import Task


@dataclass(frozen=True)
class Suite:
    sets: Mapping[str, list[Problem]]
    task: Task
    tasks: Mapping[str, Task]  # by source, in place of `task`
    protocol: EvalProtocol
    seed: int
    own_parts: Mapping[str, str] = field(default_factory=dict)  # describes a prompt or a grader of the user's own
    slices: Sequence[str] = ()
    doubts: Sequence[str] = ()  # about the data
    steps: int = 0  # of the run, which a reward function may ask for

    @classmethod
    def of(cls, data: ProblemDataModule, own_parts: Mapping[str, str], steps: int) -> Self:
        described = own_parts, data.slices or (), data.doubts, steps
        return cls(data.eval_sets, data.task, data.tasks, data.protocol, data.seed, *described)

    def asked(self, **changes: int) -> Self:
        """With some --eval settings changed."""
        return replace(self, protocol=replace(self.protocol, **changes))  # type: ignore[arg-type]

    def prompts(self) -> list[EvalPrompt]:
        size = self.protocol.problems_per_prompt
        return [each for name, own in self.sets.items() for each in evaluation_prompts(name, own, size, self.seed)]

    def collector(self, llm: LLM) -> Collector:
        return llm.collector(self.task, self.tasks, self.steps)

    def settings(self, llm: LLM) -> EvalSettings:
        """As the evaluation's folder stores them."""
        collector = self.collector(llm)
        wording = llm.encoder.wording
        return EvalSettings(
            policy=str(llm.settings.name),
            checkpoint=str(llm.checkpoint) if llm.checkpoint else None,
            step=llm.step,
            **vars(self.protocol),
            token_limit=llm.limits.tokens,
            brief=wording.brief,
            thinking=llm.encoder.thinking,
            prompt_format=wording.fingerprint,
            seed=self.seed,
            grader=type(self.task.grader).__qualname__,
            task=fingerprints.task_descriptions(self.sets.values(), collector),
            sets={name: len(problems) for name, problems in self.sets.items()},
            made_by={
                **llm.made_by,
                **fingerprints.of_checkpoint(llm.checkpoint),
                **fingerprints.of_task_code(self.sets.values(), collector),
                **self.own_parts,
                "problems": fingerprints.of_problems(self.sets, collector),
            },
            brief_text=wording.brief_text,
            force_answer=llm.limits.force_answer,
            answer_tokens=llm.limits.answer_tokens if llm.limits.force_answer else None,
        )
