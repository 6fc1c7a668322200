"""Self-distillation: the policy learns to reply as the starting model does when it is asked to be brief.

advantage of a token = logp(token | the brief prompt, starting model) - logp(token | the plain prompt, policy)

On the policy's own rollouts, that is the gradient of each token's KL from the policy to its teacher.
"""

from dataclasses import dataclass

import numpy as np

from lit_reason.errors import require
from lit_reason.methods.method import Experience, Method
from lit_reason.methods.step import Step
from lit_reason.rl.micro_batches import TrainingSample, samples_of


@dataclass
class SelfDistill(Method):
    """Distil from the starting model under a request for brevity.

    Args:
        brief_text: What the teacher is asked, beside the prompt.
        right_only: Learn only from rollouts that are right. Wrong ones alone have been found to harm.
    """

    brief_text: str = "Be concise. Leave out whatever the answer does not need, and do not check it again."
    right_only: bool = True
    needs_reference = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.brief_text.strip(), "--methods.brief_text is empty, so the teacher would be the student: set one")

    def experience(self, step: Step) -> Experience:
        with step.serving():
            groups = step.sample(step.prompts)
        own_text = step.llm.encoder.wording.brief_text
        teacher = step.llm.prompted(brief_text=f"{own_text} {self.brief_text}".strip())
        asked = teacher.collector(step.data.task, step.data.tasks)
        requests = asked.requests([group.prompt for group in groups], 1, teacher.limit_for)
        taught = [
            TrainingSample((index, member), request.prompt_tokens, rollout)
            for index, (group, request) in enumerate(zip(groups, requests, strict=True))
            for member, rollout in enumerate(group.rollouts)
            if group.correct[member].all() or not self.right_only
            if len(request.prompt_tokens) + len(rollout.tokens) <= teacher.source.context_window
        ]
        logprobs = teacher.reference_logprobs(taught, step.sampling.temperature, step.settings.optim.micro_batch_tokens)
        gaps = {each.key: values - each.rollout.logprobs for each, values in zip(taught, logprobs, strict=True)}
        advantages = [
            [gaps.get((index, member), 0.0) for member in range(len(group.rollouts))]
            for index, group in enumerate(groups)
        ]
        metrics = {"train/teacher_kl": -float(np.concatenate(list(gaps.values())).mean())} if gaps else {}
        rewards = [group.correct.mean(1) for group in groups]
        return Experience(len(step.prompts), groups, groups, samples_of(groups, advantages), rewards, metrics)
