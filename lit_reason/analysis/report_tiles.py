"""The four figures at the top of a `compress` report: tokens, accuracy, the money saved, and what the run cost."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lit_reason.analysis.comparison import Comparison
from lit_reason.analysis.cost import Prices
from lit_reason.analysis.episodes import costs_of
from lit_reason.analysis.intervals import Estimate
from lit_reason.analysis.scores import known_mean
from lit_reason.analysis.verdict import Outcome
from lit_reason.analysis.wording import duration, token_words
from lit_reason.errors import UserError

_MONTH = 30 * 86400  # seconds


@dataclass(frozen=True)
class Tile:
    title: str
    figure: str
    detail: str


@dataclass(frozen=True)
class Bill:
    seconds: float | None  # that the run took. A folder of format 1 does not say
    prices: Prices


def read_bill(folder: Path, given: Prices) -> Bill:
    """The prices that are given win over the run's."""
    path = folder / "compress.json"
    try:
        state = json.loads(path.read_bytes())
        flags = state["config"].get("baselines", {})
        stored = Prices(*map(flags.get, ("hour_price", "output_price", "input_price", "monthly_requests")))
        seconds = state.get("seconds", {}).get("run")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: restore it") from error
    return Bill(seconds, replace(stored, **{name: value for name, value in vars(given).items() if value is not None}))


def tiles(result: Comparison, bill: Bill) -> list[Tile]:
    """No money is promised unless the saving is shown."""
    prices = bill.prices
    hour, output, prompt, requests = prices.or_examples()
    pairs = result.pairs
    before, after = (costs_of(side, (prompt, output)) for side in (pairs.base, pairs.tuned))
    monthly = requests * (1 - result.verdict.unscored_traffic) * before.mean()
    ratio = pairs.bootstrap().ratio(after, before)
    saved = Estimate(monthly * (1 - ratio.value), monthly * (1 - ratio.high), monthly * (1 - ratio.low))
    if is_shown := result.verdict.outcome is Outcome.SHOWN:
        title = "Saved each month" if prices.output and prices.monthly_requests else "Saved each month (example)"
        likely = f"Likely {_money(saved.low)} to {_money(saved.high)}, of a bill of {_money(monthly)}."
        saving = Tile(title, _money(saved.value), likely)
    else:
        saving = Tile("Saved each month", "None shown", "Keep the starting model for now.")
    cost = _cost(bill.seconds, hour, bool(prices.hour), saved.value if is_shown else 0, requests)
    return [*_measured(result), saving, cost]


def premises(result: Comparison, prices: Prices) -> str:
    """Which figures the money rests on."""
    hour, output, prompt, requests = prices.or_examples()
    unscored = result.verdict.unscored_traffic
    which = f", less the {unscored:.0%} that were not scored" if unscored else " like those tested"
    return (
        f"The money is for {requests:,.0f} requests a month{which}, at {_money(output)} for a million tokens written, "
        f"{_money(prompt)} for a million read, and {_money(hour)} for an hour of the machine."
    )


def missing_prices(prices: Prices) -> list[str]:
    """The flags of `report` for which examples stand in."""
    given = {
        "--monthly_requests": prices.monthly_requests,
        "--output_price": prices.output,
        "--input_price": prices.input,
        "--hour_price": prices.hour,
    }
    return [flag for flag, value in given.items() if value is None]


def _measured(result: Comparison) -> list[Tile]:
    pairs, change, ratio = result.pairs, result.verdict.accuracy_change, result.verdict.token_ratio
    sides = pairs.base, pairs.tuned
    tokens = " → ".join(f"{side.tokens.mean():,.0f}" for side in sides)
    spent = Tile("Tokens per request", tokens, f"{token_words(ratio.value)}." if math.isfinite(ratio.value) else "")
    if math.isnan(change.value):
        return [spent, Tile(result.measure.capitalize(), "Unknown", "No problem was scored for both models.")]
    shares = (known_mean(np.where(np.isnan(pairs.accuracy_change), np.nan, side.accuracy)) for side in sides)
    likely = f"The true change is likely {100 * change.low:+z.1f} to {100 * change.high:+z.1f} points."
    return [spent, Tile(result.measure.capitalize(), " → ".join(f"{share:.0%}" for share in shares), likely)]


def _cost(seconds: float | None, hour: float, is_own: bool, monthly_saving: float, requests: float) -> Tile:
    title = "The run cost" if is_own else "The run cost (example)"
    if seconds is None:
        return Tile("The run cost", "Unknown", "Its time was not recorded.")
    cost = hour * seconds / 3600
    detail = f"It took {duration(seconds)}."
    if monthly_saving > 0:
        months = cost / monthly_saving
        count = math.ceil(float(f"{months * requests:.2g}"))
        detail += f" It pays back in {duration(months * _MONTH)}, or {count:,} requests."
    return Tile(title, _money(cost), detail)


def _money(amount: float) -> str:
    if 0 < abs(amount) < 0.01:
        return np.format_float_positional(amount, precision=2, fractional=False, trim="-")
    return f"{amount:,.2f}" if abs(amount) < 1000 else f"{amount:,.0f}"
