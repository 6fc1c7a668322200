"""The starting model's own replies, whose majority is the reference where a log has none."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock

from lit_reason.config import Config
from lit_reason.errors import UserError
from lit_reason.evaluation.evaluator import evaluate
from lit_reason.evaluation.suite import Suite
from lit_reason.llm import LLM
from lit_reason.preparing import require_renderable
from lit_reason.records import Problem
from lit_reason.sampling.sampler import Workload
from lit_reason.seeds import derive_seed
from lit_reason.step.fingerprints import of_problems
from lit_reason.storage.evaluation import Evaluation, read_evaluation, what_changed
from lit_reason.tasks.agree import AgreeTask

log = logging.getLogger(__name__)

_SET = "requests"
# No evaluation has this seed, so none repeats a sample that took part in a reference.
_SEED = derive_seed("references")


def starting_replies(
    config: Config, device: torch.device, dtype: torch.dtype, problems: list[Problem], task: AgreeTask
) -> list[list[str]]:
    """Each problem's finished replies. They are kept in the run folder, and sampled only once."""
    task.reference = task.reference or str(config.policy.name)
    llm = config.changed("policy", name=task.reference).open_llm()
    llm = llm.prompted(brief=False, brief_text="", thinking=True).limited(force_answer=False)
    protocol = replace(config.data.protocol, samples=task.samples, problems_per_prompt=1)
    suite = Suite({_SET: problems}, AgreeTask(), {}, protocol, _SEED)
    how = task.description, protocol, llm.limits.tokens, config.prompt.fingerprint
    asked = how, of_problems(suite.sets, suite.collector(llm))
    folder = Path(config.output or "runs", "references", hashlib.sha256(repr(asked).encode()).hexdigest()[:12])
    with FileLock(folder / ".lock"):  # under torchrun every process comes here, and the first does the work
        if not (stored := _finished(folder)) or what_changed(stored.settings.made_by, llm.made_by):
            log.info(
                f"No replies were logged, so the model is asked each of {len(problems):,} requests {task.samples} "
                "times (--task.args.samples). The majority becomes the reference."
            )
            _sample(llm, suite, folder, device, dtype)
    config.sampler.connect(str(config.policy.name))
    replies: list[list[str]] = [[] for _ in problems]
    for row in read_evaluation(folder).sets[_SET]:
        replies[row.problem] += [row.answer] if row.answer else []
    return replies


def _finished(folder: Path) -> Evaluation | None:
    with suppress(UserError):
        return read_evaluation(folder)
    return None


def _sample(llm: LLM, suite: Suite, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
    require_renderable(suite.collector(llm), suite.sets[_SET])
    llm.sampler.workload = Workload(folder=folder, ranks=llm.ranks)
    # A resumed run skips this, and must start from the same random state.
    with llm.sampler, torch.random.fork_rng([device] if device.type == "cuda" else []):
        evaluate(llm.loaded(device, dtype), suite, folder)
