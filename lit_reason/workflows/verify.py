"""`verify`: the verdict of a `compress` folder again, on the model as a server holds it."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from lit_reason.analysis.comparison import Comparison, compare, confounding_of
from lit_reason.analysis.folders import OTHER_SETS, TEST_SET, both_models
from lit_reason.analysis.wording import counted
from lit_reason.config import Config
from lit_reason.errors import require
from lit_reason.evaluation.evaluator import evaluate
from lit_reason.grading.prompt_format import PromptEncoder
from lit_reason.llm import LLM
from lit_reason.model.source import read_served_source
from lit_reason.records import Chat
from lit_reason.sampling.sampler import Workload
from lit_reason.step.prompting import ChatEncoder
from lit_reason.storage.evaluation import Evaluation, read_evaluation
from lit_reason.storage.run_folder import RunFolder
from lit_reason.workflows.folders import disk_errors
from lit_reason.workflows.judged_suite import judged_suite

log = logging.getLogger(__name__)


class _Client(ChatEncoder):
    """It sends the chats that the template was given in judging, as the model card tells a client to."""

    def __init__(self, judged: PromptEncoder) -> None:
        self._judged = judged
        self.wording = judged.wording
        self.marks = judged.marks
        self.thinking = judged.thinking
        self.chat = True
        self.in_think = False

    def as_sent(self, chat: Chat) -> Chat:
        return self._judged.as_sent(chat)


def verify(run: Path, config: Config, samples: int | None = None) -> Comparison:
    """The server's replies against the starting model's stored ones. Without `samples`, it takes as many as judging."""
    require(
        not config.sampler.needs_weights,
        "`verify` asks a server that holds the model: give --sampler.urls, and no other sampler than `server`",
    )
    require(
        (run / TEST_SET).is_dir(),
        f"`compress` has judged no model on a test set in {run}, so there is no verdict to repeat: finish that run",
    )
    assert config.output
    parts = [TEST_SET, *(name for name in OTHER_SETS if (run / name / "base").is_dir())]
    stored = {name: both_models(run / name) for name in parts}
    with closing(config.task.grader):
        source = read_served_source(str(config.policy.name))
        encoder = PromptEncoder(config.prompt, source.tokenizer, source.stop_ids)
        suites = {name: judged_suite(trained, name, config, encoder) for name, (_, trained) in stored.items()}
        if samples:
            suites = {name: suite.asked(samples=samples) for name, suite in suites.items()}
        llm = config.open_llm()
        if not config.sampler.needs_tokenizer:
            llm = replace(llm, encoder=_Client(encoder))
        served = {name: _as_judged(llm, trained, source.context_window) for name, (_, trained) in stored.items()}
        for name, (base, _) in stored.items():
            changed = confounding_of(base, Evaluation(suites[name].settings(served[name]), {}))
            require(not changed, f"the server cannot be compared with {base.folder}, because {changed}: undo that")

        # Never an earlier folder: nothing tells whether the server still holds the same weights.
        folder = RunFolder(config.output).open_new("verify", config.as_yaml())
        log.info(f"Run folder: {folder.path}")
        llm.sampler.workload = Workload(folder=folder.path, ranks=llm.ranks)
        with llm.sampler, disk_errors(folder):
            for name, suite in suites.items():
                log.info(f"Asking {llm.sampler.identity()} the problems of {run / name}")
                evaluate(served[name], suite, folder.path / "eval" / name)
    folder.mark("verify", finished=True)

    (base, found), *others = [(stored[name][0], read_evaluation(folder.path / "eval" / name)) for name in parts]
    result = compare(base, found, config.margin, columns=config.data.slices, others=others)
    result.notes.append(_prompt_note(stored[TEST_SET][1], found))
    return result


def _as_judged(llm: LLM, judged: Evaluation, context_window: int) -> LLM:
    """A server refuses a limit that does not fit its context beside the prompt."""
    limit = judged.settings.token_limit
    if not llm.sampler.needs_tokenizer:
        longest = max(round(row.prompt_tokens * row.prompt_size) for rows in judged.sets.values() for row in rows)
        limit = max(min(limit, context_window - longest), 1)
    return replace(llm.limited(tokens=limit), step=judged.settings.step)


def _prompt_note(judged: Evaluation, found: Evaluation) -> str:
    """A server tells only a prompt's length. That shows another template, a lost BOS token or another tokenizer."""
    before, after = (
        [row.prompt_tokens for rows in side.sets.values() for row in rows if not row.sample] for side in (judged, found)
    )
    gaps = [abs(new - old) for old, new in zip(before, after, strict=True) if round(new - old, 3)]
    if not gaps:
        return "Each of the server's prompts has as many tokens as the one that was judged."
    return (
        f"The server's prompt is not the one that was judged on {len(gaps):,} of {counted(len(before), 'problem')}, "
        f"where its length differs by up to {counted(round(max(gaps)), 'token')}. The verdict holds for the server as "
        "it is. To mend the prompt, start the server with the commands in the model card."
    )
