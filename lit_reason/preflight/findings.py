"""What the prompt, the golds and the first rollouts show, and what to do about it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import indent

import numpy as np

from lit_reason.analysis.wording import counted
from lit_reason.callbacks.budget import use_by_position
from lit_reason.preflight.trial import USUALLY, Trial, share_finished
from lit_reason.records import Group, Problem, Prompt, accuracy
from lit_reason.step.collector import Collector
from lit_reason.terminal import one_line, printable, table

_NONE_RIGHT = "use easier problems or a stronger model, or check --task and --task.pass_score"
_GOLDS_SHOWN = 5
_REPLY_CHARACTERS = 1200
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")


@dataclass(frozen=True)
class Finding:
    title: str
    text: str
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return printable(f"{self.title}\n{indent(self.text, '  ')}\n")


def prompt_finding(collector: Collector, prompt: Prompt, stop_ids: frozenset[int]) -> Finding:
    encoder = collector.encoder
    chat = collector.chat(prompt.problems)
    stops = ", ".join(f"{encoder.tokenizer.decode([token])!r} ({token})" for token in sorted(stop_ids))
    kind = "the chat template" if encoder.chat else "plain text"
    title = f"The first prompt: {len(encoder.encode(chat)):,} tokens, in {kind}"
    return Finding(title, f"{indent(encoder.render(chat), '| ', bool).rstrip()}\nStop tokens: {stops}")


def gold_finding(collector: Collector, sets: Mapping[str, Sequence[Problem]]) -> Finding:
    lines, warnings = [], []
    for name, problems in sets.items():
        bad = [problem for problem in problems if not collector.task_of(problem).gradable(problem)]
        lines.append(f"{name}: {counted(len(problems), 'problem')}, {len(bad):,} with a gold that cannot be graded")
        lines += [f"  {one_line(p.gold, 40)}    for: {one_line(p.question, 60)}" for p in bad[:_GOLDS_SHOWN]]
        if bad:
            warnings.append(f"{counted(len(bad), 'gold')} in {name} can never be matched: mend or remove those rows")
    return Finding("Golds", "\n".join(lines), warnings)


def audit_findings(
    collector: Collector, sets: Mapping[str, Sequence[Problem]], groups: Sequence[Group]
) -> Iterator[Finding]:
    """For each source whose task can test its own scoring, with the first rollout of each group."""
    replies = [pair for group in groups for pair in zip(group.answers[0], group.prompt.problems, strict=True)]
    for name, problems in sets.items():
        own = [(answer, problem) for answer, problem in replies if answer and problem.source == problems[0].source]
        if audit := collector.task_of(problems[0]).audit(problems, own):
            yield Finding(f"{audit.title}, on {name}", table(audit.table), audit.warnings)


def signal_finding(trial: Trial, dynamic_sampling: bool) -> Finding:
    groups = trial.groups
    passed = accuracy(groups)
    tied = trial.tied
    formed = np.mean([group.well_formed for group in groups])
    mixed = trial.mixed
    shares = {
        "starting pass rate": passed,
        "rollouts that finish": trial.finished,
        "rollouts that keep the format": formed,
        "tied groups (no gradient)": tied,
        "groups with right and wrong answers": mixed,
    }
    warnings = []
    if unscored := np.mean([~group.scored for group in groups]):
        shares["replies that the task did not score"] = unscored
    if unscored > USUALLY:
        warnings.append(f"the task gave {unscored:.0%} of replies no score, and those teach nothing: mend its function")
    elif not passed:
        cure = "let more rollouts finish" if trial.finished < USUALLY / 2 else _NONE_RIGHT
        warnings.append(f"no answer was right, so accuracy cannot be learned: {cure}")
    elif tied > 0.75:
        problems = "easier" if passed < 0.5 else "harder"
        warnings.append(f"{tied:.0%} of groups are tied: use {problems} problems, or raise --rollout.group_size")
    if dynamic_sampling and mixed < 0.25:
        warnings.append(
            f"dynamic sampling would keep {mixed:.0%} of groups: use problems that are solved only at times"
        )
    if trial.finished and formed < 0.25 * trial.finished:
        warnings.append(
            f"{formed:.0%} of rollouts keep the format: choose another --task, or show one with --prompt.example"
        )
    if trial.skipped:
        warnings.append(
            f"{trial.skipped} of {trial.skipped + len(groups)} prompts leave no room for the budget in the context, "
            "and would be skipped: lower --budget.tokens or --data.problems_per_prompt"
        )
    title = f"{counted(len(groups), 'prompt')} x {len(groups[0].rollouts)} rollouts at a budget of {trial.budget:,}"
    return Finding(title, table([[name, f"{share:.0%}"] for name, share in shares.items()]), warnings)


def reply_finding(trial: Trial) -> Finding:
    group = trial.groups[0]
    text = "".join(group.texts[0])
    half = _REPLY_CHARACTERS // 2
    text = text if len(text) <= _REPLY_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
    lines = [indent(text, "| ", bool).rstrip()]
    for n, problem in enumerate(group.prompt.problems):
        read, gold = one_line(group.answers[0][n] or "no answer", 40), one_line(problem.gold or "none", 40)
        verdict = "right" if group.correct[0, n] else "wrong" if group.scored[0, n] else "not scored"
        score = f" (score {group.scores[0, n]:g})" if group.scored[0, n] and group.scores[0, n] not in (0, 1) else ""
        lines.append(f"Read {read}, gold {gold}: {verdict}{score}")
    ending = "" if group.rollouts[0].stopped else ", cut by the budget"
    return Finding(f"The first rollout: {counted(int(group.lengths[0]), 'token')}{ending}", "\n".join(lines))


def budget_finding(trial: Trial) -> Finding:
    use = use_by_position(trial.groups)
    correct = np.concatenate([group.correct for group in trial.groups]).mean(0)
    rows = [["position", "tokens", "reached", "cut before its answer", "correct"]]
    for n, tokens in enumerate(use["tokens_at"]):
        shares = (use["reached_at"][n], use["truncated_at"][n], correct[n])
        rows.append([str(n + 1), f"{tokens:.0f}", *(f"{share:.0%}" for share in shares)])
    return Finding("By position in the prompt", table(rows), _budget_warnings(trial, use["reached_at"]))


def _budget_warnings(trial: Trial, reached: np.ndarray) -> list[str]:
    """About half should finish: with far fewer little is answered, and with all nothing presses for brevity."""
    size = len(reached)
    median = np.median([group.lengths for group in trial.groups])
    if trial.finished > 0.95 and size > 1 and median < 0.9 * trial.budget:
        return [
            f"{trial.finished:.0%} of rollouts finish, so the budget does not press for brevity: "
            f"lower --budget.tokens to about {median:.0f}"
        ]
    if trial.finished >= USUALLY / 2 or not trial.free:
        return []
    symptom = f"{trial.finished:.0%} of rollouts finish"
    if size > 1 and reached[-1] < USUALLY:
        last = _ORDINALS[size - 1] if size <= len(_ORDINALS) else "last"
        symptom = f"the {last} problem is reached in {reached[-1]:.0%} of rollouts"
    lengths = np.array([group.lengths for group in trial.free])
    if share_finished(trial.free) < USUALLY:
        return [
            f"{symptom}, and most do not stop within {lengths.max():,} tokens either: look at the prompt and its stop "
            "tokens, or raise --budget.eval_tokens to measure how long they are"
        ]
    needed = int(np.ceil(np.median(lengths)))
    return [f"{symptom}: raise the budget to about {needed} with --budget.tokens"] if needed > trial.budget else []
