"""`verify`: the verdict of a `compress` folder again, on the model as a server holds it."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from lit_reason.analysis.comparison import Comparison, confounding_of
from lit_reason.analysis.folders import OTHER_SETS, TEST_SET, both_models, compare_compressed, judged_strength
from lit_reason.analysis.wording import counted, points, relative
from lit_reason.config import Config
from lit_reason.errors import require
from lit_reason.evaluation.evaluator import evaluate
from lit_reason.grading.prompt_format import PromptEncoder
from lit_reason.model.source import read_served_source
from lit_reason.records import Chat
from lit_reason.sampling.sampler import Workload
from lit_reason.step.prompting import ChatEncoder
from lit_reason.storage.evaluation import Evaluation
from lit_reason.storage.run_folder import RunFolder
from lit_reason.workflows.folders import disk_errors
from lit_reason.workflows.judged_suite import judged_suite

log = logging.getLogger(__name__)


class _Client(ChatEncoder):
    """It sends the chats that the template was given in judging, as the model card tells a client to."""

    def __init__(self, judged: PromptEncoder) -> None:
        vars(self).update(vars(judged))
        self._judged = judged

    def as_sent(self, chat: Chat) -> Chat:
        return self._judged.as_sent(chat)

    def encode(self, chat: Chat) -> list[int]:
        """They are not sent, but give a reply the same room in the context as in judging."""
        return self._judged.encode(chat)

    def starts_in_think(self, stopped: bool) -> bool:
        """A server may strip an empty think block from a whole reply. A cut one must not pass for its drafts."""
        return self.in_think and not stopped


def verify(run: Path, config: Config, samples: int | None = None) -> Comparison:
    """The server's replies against the starting model's stored ones, by the rule of the round that ended judging.

    Without `samples`, it takes as many as that round.
    """
    require(
        not config.sampler.needs_weights,
        "`verify` asks a server that holds the model: give --sampler.urls, and no other sampler than `server`",
    )
    require(
        judged_strength(run) is not None,
        f"`compress` put no model on the test set in {run}, so there is no verdict to repeat: use `validate`",
    )
    own = compare_compressed(run, config.margin, config.data.slices or ())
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
            llm = replace(llm, source=source, encoder=_Client(encoder))
        llm = replace(llm.limited(tokens=own.tuned.settings.token_limit), step=own.tuned.settings.step)
        for name, (base, _) in stored.items():
            changed = confounding_of(base, Evaluation(suites[name].settings(llm), {}))
            require(not changed, f"the server cannot be compared with {base.folder}, because {changed}: undo that")

        # Never an earlier folder: nothing tells whether the server still holds the same weights.
        folder = RunFolder(config.output).open_new("verify", config.as_yaml())
        log.info(f"Run folder: {folder.path}")
        llm.sampler.workload = Workload(folder=folder.path, ranks=llm.ranks)
        with llm.sampler, disk_errors(folder):
            for name, suite in suites.items():
                log.info(f"Asking {llm.sampler.identity()} the problems of {run / name}")
                evaluate(llm, suite, folder.path / "eval" / name)
    folder.mark("verify", finished=True)

    result = compare_compressed(run, config.margin, config.data.slices or (), served=folder.path / "eval")
    result.notes.append(f"The tuned side is the server's {llm.sampler.identity()}.")
    result.notes.extend([_own_note(own), _prompt_note(own.tuned, result.tuned)])
    return result


def _own_note(own: Comparison) -> str:
    """A server can pass with less of a saving than was judged."""
    figures = f"{own.measure} {points(own.verdict.accuracy_change)}, tokens {relative(own.verdict.token_ratio)}"
    return f"The verdict of `compress` was {own.outcome}: {figures}."


def _prompt_note(judged: Evaluation, found: Evaluation) -> str:
    """A server tells only a prompt's length. That shows another template, a lost BOS token or another tokenizer."""
    sides = ([row for rows in side.sets.values() for row in rows if not row.sample] for side in (judged, found))
    plain = [(old, new) for old, new in zip(*sides, strict=True) if not old.turns]
    if not plain:
        return "The prompts of episodes grow with their turns, so they were not compared with the judged ones."
    gaps = [gap for old, new in plain if (gap := round(abs(new.prompt_tokens - old.prompt_tokens) * old.prompt_size))]
    if not gaps:
        return "Each of the server's prompts has as many tokens as the one that was judged."
    return (
        f"The server's prompt is not the one that was judged on {len(gaps):,} of {counted(len(plain), 'problem')}, "
        f"where its length differs by up to {counted(max(gaps), 'token')}. The verdict holds for the server as "
        "it is. To mend the prompt, start the server with the commands in the model card."
    )
