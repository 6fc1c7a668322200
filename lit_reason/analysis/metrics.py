"""What one evaluation shows: a few means for the loggers, and a full summary with intervals."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lit_reason.analysis.intervals import Estimate
from lit_reason.analysis.scores import Scores, by_problem, known_mean, levels, score
from lit_reason.analysis.wording import (
    Table,
    amount,
    describe_model,
    describe_protocol,
    is_maths,
    measure_of,
    percent,
    strict_json,
)
from lit_reason.grading.normalise import answer_key
from lit_reason.records import EvalSample
from lit_reason.storage.evaluation import FORMAT_VERSION, Evaluation, read_evaluation
from lit_reason.storage.files import replace_file
from lit_reason.terminal import one_line, table


@dataclass(frozen=True)
class Measures:
    problems: int
    unscored: int  # samples
    accuracy: Estimate
    pass_at_k: dict[int, Estimate]
    majority_vote: Estimate
    tokens: Estimate  # a problem
    tokens_per_correct: Estimate
    truncated: Estimate
    answered: Estimate


@dataclass(frozen=True)
class Summary(Measures):
    """Its own tokens are an even share of the rollout, and those of its parts are their own segments'."""

    by_difficulty: dict[str, Measures]
    by_position: dict[str, Measures]


def headline(evaluation: Evaluation) -> dict[str, float]:
    """Shares and means over all problems, and as `SET/name` for each set."""
    scores, found = score(evaluation), dict[str, float]()
    for prefix, part in [("", scores), *((f"{name}/", part) for name, part in scores.by_set().items())]:
        task_scores = by_problem(part.rows, lambda row: row.correct if row.score is None else row.score, scored=True)
        means = _shares(part) | {"tokens_per_problem": part.tokens, "score": task_scores}
        means |= {f"pass_at_{part.samples}": part.pass_at(part.samples)} if part.samples > 1 else {}
        found |= {prefix + name: float(known_mean(values)) for name, values in means.items()}
        found[prefix + "unscored"] = part.unscored
    return found


def summarise(evaluation: Evaluation) -> tuple[Summary, dict[str, Summary]]:
    """The summary of all problems, and of each set."""
    scores, task = score(evaluation), evaluation.settings.task
    sets = {name: _summarise(part, task) for name, part in scores.by_set().items()}
    return (_summarise(scores, task) if len(sets) > 1 else next(iter(sets.values()))), sets


def write_summary(folder: Path) -> None:
    """Store `summary.json` beside the rows. A bound that does not exist is null."""
    evaluation = read_evaluation(folder)
    overall, sets = summarise(evaluation)
    by_set = {name: asdict(summary, dict_factory=stored_names) for name, summary in sets.items()}
    stored = {"version": FORMAT_VERSION, "all": asdict(overall, dict_factory=stored_names), "sets": by_set}
    replace_file(evaluation.folder / "summary.json", strict_json(stored))


def stored_names(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """In files and tables, the name of `tokens` says which kind they are."""
    values = dict(fields)
    kind = "tokens_per_problem" if "by_position" in values else "segment_tokens"
    return {kind if name == "tokens" else name: value for name, value in values.items()}


def summary_text(evaluation: Evaluation) -> str:
    settings = evaluation.settings
    heading = f"{one_line(describe_model(settings))}\n{describe_protocol(settings)}; 95% intervals"
    tables = summary_tables(*summarise(evaluation), measure_of(settings.task))
    return "\n\n".join([heading, *map(table, tables), *map(one_line, evaluation.doubts)])


def summary_tables(overall: Summary, sets: dict[str, Summary], measure: str = "accuracy") -> list[Table]:
    named = [*sets.items(), *([("all sets", overall)] if len(sets) > 1 else [])]
    right = "correct" if measure == "accuracy" else "agreeing"
    main = [["set", "problems", measure, "tokens per problem", f"tokens per {right} answer", "truncated", "unscored"]]
    for name, s in named:
        measured = [percent(s.accuracy), amount(s.tokens), amount(s.tokens_per_correct), percent(s.truncated)]
        main.append([name, f"{s.problems:,}", *measured, f"{s.unscored:,}"])
    tables = [main if overall.unscored else [row[:-1] for row in main]]
    if ks := list(overall.pass_at_k)[1:]:
        rows = [[name, *(percent(s.pass_at_k[k]) for k in ks), percent(s.majority_vote)] for name, s in named]
        tables.append([["set", *(f"pass@{k}" for k in ks), "majority vote"], *rows])
    tables += [_parts_table(f"{name}: difficulty", s.by_difficulty) for name, s in sets.items() if s.by_difficulty]
    return tables + ([_parts_table("position in prompt", overall.by_position)] if overall.by_position else [])


def majority_vote(samples: Sequence[EvalSample], task: str = "math") -> float:
    """Whether the commonest answer is correct. A missing answer has no vote, and a tie gets its expected score."""
    spelling = answer_key if is_maths(task) else str.strip
    scored, votes = [sample for sample in samples if sample.scored], defaultdict(list)
    for sample in scored:
        if sample.answer is not None:
            votes[spelling(sample.answer)].append(sample.correct)
    most = max(map(len, votes.values()), default=0)
    winners = [correct for voters in votes.values() if len(voters) == most for correct in voters]
    return sum(winners) / max(len(winners), 1) if scored else math.nan


def _shares(scores: Scores) -> dict[str, np.ndarray]:
    answered = by_problem(scores.rows, lambda row: row.answer is not None)
    return {"accuracy": scores.accuracy, "truncated": scores.mean("truncated"), "answered": answered}


def _measures(scores: Scores, tokens: np.ndarray, task: str) -> Measures:
    bootstrap, samples = scores.bootstrap(), scores.samples
    ks = sorted({2**power for power in range(samples.bit_length())} | {samples})
    votes = np.array([majority_vote(rows, task) for rows in scores.rows]) if samples > 1 else scores.accuracy
    return Measures(
        problems=len(scores),
        unscored=scores.unscored,
        pass_at_k={k: bootstrap.share(scores.pass_at(k)) for k in ks},
        majority_vote=bootstrap.share(votes),
        tokens_per_correct=bootstrap.ratio(tokens, scores.accuracy),
        tokens=bootstrap.ratio(tokens),
        **{name: bootstrap.share(values) for name, values in _shares(scores).items()},
    )


def _summarise(scores: Scores, task: str) -> Summary:
    def parts(members: dict[str, np.ndarray]) -> dict[str, Measures]:
        chosen = members.items() if len(members) > 1 else ()
        return {name: _measures(scores[part], scores.mean("segment_tokens")[part], task) for name, part in chosen}

    positions = {str(position + 1): scores.position == position for position in np.unique(scores.position)}
    # Each set has its own scale of difficulty.
    difficulties = levels(scores.difficulty) if len(set(scores.set_name)) == 1 else {}
    whole = vars(_measures(scores, scores.tokens, task))
    return Summary(**whole, by_difficulty=parts(difficulties), by_position=parts(positions))


def _parts_table(title: str, parts: dict[str, Measures]) -> Table:
    return [[title, "problems", "accuracy", "tokens in its segment", "answered"]] + [
        [name, f"{part.problems:,}", percent(part.accuracy), amount(part.tokens), percent(part.answered)]
        for name, part in parts.items()
    ]
