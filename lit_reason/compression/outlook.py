"""What `compress` can say before it trains: how the data is split, whether the model can learn, and the cost."""

from collections.abc import Iterator, Mapping

import numpy as np

from lit_reason.analysis.cost import Cost, Prices
from lit_reason.analysis.frontier import points_table, shared_points
from lit_reason.analysis.scores import known_mean, score
from lit_reason.analysis.wording import counted, duration
from lit_reason.compression.sets import Split, count
from lit_reason.compression.sizes import problems_needed, shortfall
from lit_reason.errors import UserError
from lit_reason.storage.evaluation import Evaluation
from lit_reason.terminal import one_line, table

_ALMOST_NOTHING = 0.05  # of the way from guessing to being always right


def split_lines(split: Split, margin: float) -> Iterator[str]:
    yield (
        f"Training gets {counted(count(split.training), 'problem')}. The checkpoint is chosen on "
        f"{split.choosing_size}, and judged on up to another {split.judging_size}."
    )
    if lacking := shortfall(split.judging_size, margin):
        if margin > 0:
            needed = problems_needed(margin, split.judging_size.samples)
            lacking += f" The margin needs at least {needed:,} problems to judge on."
        yield f"warning: the data is too small for this margin. {lacking}"


def require_some_solved(base: Evaluation) -> None:
    """Training only strengthens what a model already does at times."""
    scores = score(base)
    rows = [row for rows in base.sets.values() for row in rows]
    accuracy, chance = known_mean(scores.accuracy), float(np.mean(scores.chance))
    if accuracy > chance + _ALMOST_NOTHING * (1 - chance):
        return
    cut = np.mean([row.truncated for row in rows])
    unread = np.mean([row.answer is None for row in rows])
    if np.isnan(accuracy):
        why = "the task gave no reply a score: correct its function"
    elif cut > 0.5:
        why = f"{cut:.0%} were cut off at {counted(base.settings.token_limit, 'token')}: raise --budget.eval_tokens"
    elif unread > 0.5:
        why = f"the task {base.settings.task} found no answer in {unread:.0%}: choose another --task"
    else:
        row = next((row for row in rows if row.answer and not row.correct), rows[0])
        read = f"one answer was {one_line(str(row.answer), 40)!r} where the gold is {one_line(row.gold, 40)!r}"
        why = f"{read}: check the golds, --task and --task.pass_score, or use easier problems or a stronger model"
    right = f"{sum(row.correct for row in rows)} of {len(rows)} replies were right"
    guessing = f" (guessing gets {chance:.0%})" if chance else ""
    raise UserError(
        f"the model solves almost nothing, so it cannot learn here. {right}{guessing}, and {why}. "
        f"The replies are in {base.folder}"
    )


def bill(stages: Mapping[str, tuple[float, float]], prices: Prices | None, time_left: float) -> str:
    """`stages` has the sampled tokens and the seconds of each."""
    prices = prices or Prices()
    hour = prices.or_examples()[0]
    whole = sum(tokens for tokens, _ in stages.values()), sum(seconds for _, seconds in stages.values())
    rows = [
        [name, _rounded(tokens), duration(seconds), f"{seconds / 3600 * hour:,.2f}"]
        for name, (tokens, seconds) in {**stages, "in all": whole}.items()
    ]
    price = f"your price of {hour:,.2f}" if prices.hour else f"an example price of {hour:,.2f}"
    lines = [
        f"The cost if every stage runs in full, at {price} an hour (--baselines.hour_price):",
        table([["", "tokens", "time", "money"], *rows]),
        "It costs less if replies get shorter or the verdict is clear early. Training's time is a rough guess.",
    ]
    if time_left < whole[1]:
        lines.append(f"--time_limit cuts it to about {duration(max(time_left, 0))}.")
    return "\n".join(lines)


def free_lines(free: dict[str, Evaluation], training: Cost, prices: Prices | None) -> list[str]:
    """The table of the free alternatives, and when training would pay back."""
    found = shared_points(free, {})
    payback = training.payback(found[0].tokens.value, prices)
    cost = f"Training would sample up to about {_rounded(training.tokens)} tokens."
    return ["On the validation set:", table(points_table(found, found[0])), f"{cost} {payback}"]


def _rounded(tokens: float) -> str:
    """To two digits: an estimate has no more."""
    return f"{float(f'{tokens:.2g}'):,.0f}"


def time_line(after_training: float, left: float) -> str:
    if left <= after_training:
        return "Judging may take more than --time_limit leaves, so only one step is trained."
    return f"--time_limit leaves about {duration(left - after_training)} for training."
