"""`audit`: what a log's requests cost, how much of that is thinking, and where to start."""

import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lit_reason.analysis.wording import Table, counted
from lit_reason.data.logs.files import Skips, log_files, read_exchanges, rows_of
from lit_reason.data.logs.spending import BYTES_PER_TOKEN, UNREPEATABLE, RouteTally, Spending, Tally
from lit_reason.errors import require
from lit_reason.terminal import one_line, printable, table

PARTS = ("prompts", "thinking", "replies")
_LISTED = 10  # routes, in the terminal
_TAIL = 0.1
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class TokenPrices:
    """Of a million tokens."""

    input: float
    output: float
    cached: float


@dataclass(frozen=True)
class Bill:
    """What `audit` found. Its text and its JSON quote no request and no reply."""

    logs: list[str]  # as the user named them
    route_column: str | None
    total: Tally
    routes: list[RouteTally]  # the largest first
    others: RouteTally | None
    skips: Skips
    prices: TokenPrices | None
    encoding: str | None = None  # as the user named it
    report: Path | None = None

    def tokens(self, tally: Tally) -> tuple[int, int, int]:
        """Of each of PARTS."""
        return tally.prompt_tokens, tally.thinking_tokens, tally.completion_tokens - tally.thinking_tokens

    def amounts(self, tally: Tally) -> tuple[float, ...]:
        """The cost of each of PARTS, or with no prices its tokens."""
        prompt, thinking, reply = self.tokens(tally)
        if not (prices := self.prices):
            return prompt, thinking, reply
        read = (prompt - tally.cached_tokens) * prices.input + tally.cached_tokens * prices.cached
        return read / 1e6, thinking * prices.output / 1e6, reply * prices.output / 1e6

    def written(self, amount: float) -> str:
        if not self.prices:
            return f"{amount:,.0f} tokens"
        return f"{amount:,.2f}" if amount >= 1 or not amount else f"{amount:.{2 - math.floor(math.log10(amount))}f}"

    def share(self, amount: float) -> str:
        return f"{amount / (sum(self.amounts(self.total)) or 1):.0%}"

    @property
    def listed(self) -> list[RouteTally]:
        return [*self.routes, self.others] if self.others else self.routes

    @property
    def start(self) -> RouteTally:
        """The route with the most thinking that can be scored with no judge, or else with the most such replies."""

        def promise(each: RouteTally) -> tuple[float, ...]:
            tally, scored = each.tally, scorable(each.tally) or 0
            return scored * tally.thinking_tokens, scored * tally.completion_tokens, tally.thinking_tokens

        return max(self.routes, key=promise)

    @property
    def command(self) -> str:
        """The model's name comes from the log, so it is used only if it has the form of a Hub id."""
        route = self.start.route
        words = [
            "lit-reason",
            "compress",
            f"--policy.name={route.model if _HUB_ID.fullmatch(route.model) else 'MODEL'}",
        ]
        listed = ", ".join("'" + name.replace("'", "''") + "'" for name in self.logs)
        words.append(f"--data.train={self.logs[0] if len(self.logs) == 1 else f'[{listed}]'}")
        words += [f"--data.encoding={self.encoding}"] if self.encoding else []
        if len(self.listed) > 1:
            words += [f"--data.route_column={self.route_column}"] if self.route_column else []
            words.append(f"--data.route={route.name}")
        return printable(shlex.join(words))

    def totals_table(self) -> Table:
        amounts, tokens = self.amounts(self.total), self.tokens(self.total)
        rows = [["", "tokens", "per request", "cost", "share"]]
        for name, count, amount in zip([*PARTS, "all"], [*tokens, sum(tokens)], [*amounts, sum(amounts)], strict=True):
            each = count / self.total.requests
            rows.append([name, f"{count:,}", f"{each:,.0f}", self.written(amount), self.share(amount)])
        return rows if self.prices else [[*row[:3], row[4]] for row in rows]

    def routes_table(self, most: int) -> Table:
        rows = [["route", "model", "requests", *PARTS, "share", "median", "99%", "cut", "loops", "scorable"]]
        for each in self.listed[:most]:
            tally, scored = each.tally, scorable(each.tally)
            amounts, model = self.amounts(tally), each.route.model.rpartition("/")[2]
            counts = percentile(tally, 0.5), percentile(tally, 0.99), tally.cut, tally.looping
            row = [one_line(each.route.name, 40), one_line(model, 30), f"{tally.requests:,}"]
            row += [self.written(amount).removesuffix(" tokens") for amount in amounts]
            row += [self.share(sum(amounts)), *(f"{count:,}" for count in counts)]
            rows.append([*row, "" if scored is None else f"{scored:.0%}"])
        return rows

    def tail_lines(self) -> Iterator[str]:
        total, written = self.total, self.total.completion_tokens or 1
        yield (
            f"The median request writes {percentile(total, 0.5):,} tokens, and one in a hundred writes about "
            f"{percentile(total, 0.99):,} or more. The longest tenth writes {tail_share(total):.0%} of them all."
        )
        yield (
            f"Cut off: {counted(total.cut, 'request')}, with {total.cut_tokens / written:.0%} of the written tokens. "
            f"Looping: {counted(total.looping, 'request')}, with {total.looping_tokens / written:.0%}."
        )

    def notes(self) -> Iterator[str]:
        total = self.total
        if self.skips.counts:
            yield f"Skipped entries: {self.skips}."
        if total.estimated:
            yield (
                f"The tokens of {counted(total.estimated, 'request')} are estimates, as the log has no counts for "
                f"them: {BYTES_PER_TOKEN} bytes of text are taken for a token."
            )
        if total.estimated_thinking:
            yield (
                f"The thinking of {counted(total.estimated_thinking, 'request')} is an estimate, from its share of "
                "the text: the log counts only the whole completion."
            )
        if not total.thinking_tokens:
            yield "The log shows no thinking. Either the model does none, or neither its text nor its count was kept."
        if self.others:
            yield "There are too many routes to keep apart, so the smallest are in `others`: set --route_column."
        if not self.prices:
            yield "Add --input_price and --output_price to see the money."

    def advice(self) -> Iterator[str]:
        _, thinking, replies = self.amounts(self.total)
        whole = "the bill" if self.prices else "all tokens"
        yield (
            f"The most that could be saved is {self.written(thinking + replies)}, or {self.share(thinking + replies)} "
            f"of {whole}, as the prompts stay. With the same replies it is the thinking: {self.written(thinking)}, or "
            f"{self.share(thinking)}."
        )
        tally = self.start.tally
        scored = scorable(tally) or 0
        yield (
            f"Start with route {one_line(self.start.route.name, 40)}. It writes "
            f"{tally.completion_tokens / (self.total.completion_tokens or 1):.0%} of the written tokens, and "
            f"{scored:.0%} of its replies can be scored with no judge."
        )
        if tally.kinds["prose"] > tally.kinds.total() / 2:
            yield "Most of its replies are prose, so name a judge with --task.url."
        yield "Name the model's weights in --policy.name. For a hosted model, run `baselines` on the log instead."

    def __str__(self) -> str:
        heading = f"{counted(self.total.requests, 'request')} on {counted(len(self.listed), 'route')}"
        routes = [table(self.routes_table(_LISTED))]
        if len(self.listed) > _LISTED:
            routes.append(f"... and {len(self.listed) - _LISTED:,} smaller routes")
        page = [f"Report: {self.report}"] if self.report else []
        notes = [*map(one_line, self.notes()), *map(one_line, page)]
        blocks = [[heading], [table(self.totals_table())], routes, list(self.tail_lines()), notes, list(self.advice())]
        return "\n\n".join([*("\n".join(lines) for lines in blocks if lines), f"    {self.command}"])

    def as_dict(self) -> dict[str, Any]:
        """What `audit --json` prints."""
        routes = [
            {"name": each.route.name, "model": each.route.model, "tools": list(each.route.tools)}
            | self._record(each.tally)
            for each in self.listed
        ]
        return self._record(self.total) | {
            "skipped": self.skips.counts.total(),
            "routes": routes,
            "start_with": self.start.route.name,
            "command": self.command,
            "notes": list(self.notes()),
            "report": self.report and str(self.report),
        }

    def _record(self, tally: Tally) -> dict[str, Any]:
        record = {name: value for name, value in vars(tally).items() if isinstance(value, int)}
        tail = {"median": percentile(tally, 0.5), "p99": percentile(tally, 0.99), "longest_tenth": tail_share(tally)}
        amounts = self.amounts(tally)
        money = {"cost": sum(amounts), "costs": dict(zip(PARTS, amounts, strict=True))} if self.prices else {}
        return {**record, **money, "tail": tail, "scorable": scorable(tally)}


def audit(
    logs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    input_price: float | None = None,
    output_price: float | None = None,
    cached_price: float | None = None,
    route_column: str | None = None,
    output: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
) -> Bill:
    """The figures of `lit-reason audit`, whose flags these are. The page is written only if `output` is given."""
    prices = _prices(input_price, output_price, cached_price)
    names = [os.fspath(each) for each in ([logs] if isinstance(logs, str | os.PathLike) else logs)]
    spending = Spending(route_column)
    for place, exchange in read_exchanges(rows_of(log_files(names), encoding), spending.skips):
        spending.add(place, exchange)
    require(
        spending.routes,
        f"found no request with a response in {', '.join(names)[:200]} (it has {str(spending.skips) or 'no entry'}): "
        "see docs/logs.md for the formats",
    )
    require(
        not route_column or spending.routes.keys() != {"none"},
        f"no entry has a value in {route_column!r}: correct --route_column, which may be a path such as metadata.team",
    )
    total = Tally()
    for each in filter(None, [*spending.routes.values(), spending.others]):
        total += each.tally
    bill = Bill(names, route_column, total, [], spending.others, spending.skips, prices, encoding)
    bill = replace(bill, routes=sorted(spending.routes.values(), key=lambda each: -sum(bill.amounts(each.tally))))
    return replace(bill, report=_write_page(bill, Path(output).expanduser())) if output else bill


def percentile(tally: Tally, share: float) -> int:
    """Of the completion tokens of a request."""
    left = share * tally.requests
    for length in sorted(tally.lengths):
        left -= tally.lengths[length]
        if left <= 0:
            return length
    return 0


def tail_share(tally: Tally) -> float:
    """Of the completion tokens, that of the longest tenth of the requests."""
    left, tokens = _TAIL * tally.requests, 0.0
    for length in sorted(tally.lengths, reverse=True):
        taken = min(left, tally.lengths[length])
        tokens += taken * length
        left -= taken
    return tokens / (sum(length * count for length, count in tally.lengths.items()) or 1)


def scorable(tally: Tally) -> float | None:
    """The share of the requests that `agree` can score with no judge. None if the sample has none of them."""
    kinds = tally.kinds
    return 1 - (kinds["prose"] + kinds[UNREPEATABLE]) / kinds.total() if kinds else None


def _prices(prompt: float | None, completion: float | None, cached: float | None) -> TokenPrices | None:
    given = [price for price in (prompt, completion, cached) if price is not None]
    require(all(0 <= price < math.inf for price in given), "prices must be numbers of 0 or more")
    if prompt is None or completion is None:
        require(not given, "give both --input_price and --output_price")
        return None
    return TokenPrices(prompt, completion, prompt if cached is None else cached)


def _write_page(bill: Bill, output: Path) -> Path:
    from lit_reason.analysis import audit_plots  # matplotlib is slow to load
    from lit_reason.analysis.report import write_page

    amounts = {each.route.name: bill.amounts(each.tally) for each in bill.listed}
    pictures = {
        "routes": audit_plots.routes_plot(amounts, PARTS, "cost" if bill.prices else "tokens"),
        "tail": audit_plots.tail_plot(bill.total.lengths),
    }
    thinking = bill.share(bill.amounts(bill.total)[1])
    title = f"{counted(bill.total.requests, 'request')}: {thinking} of the {'bill' if bill.prices else 'tokens'} "
    return write_page("audit.html.jinja", output, pictures, title=title + "went on thinking", bill=bill, names=PARTS)
