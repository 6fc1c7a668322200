"""The problems of the `agree` task, each with its reference for a gold."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lit_reason.data.logs.files import Skips, read_exchanges
from lit_reason.data.logs.opening import open_log
from lit_reason.data.logs.requests import NO_REQUEST, NO_RESPONSE, THINKS_LESS
from lit_reason.data.logs.traffic import MOST_REQUESTS, Request, Traffic
from lit_reason.data.sources import ProblemSet
from lit_reason.errors import UserError, require
from lit_reason.records import Problem
from lit_reason.tasks.agree import AgreeTask
from lit_reason.tasks.gists import Gist, calls_made, gist_of, majority

_PROSE = "were answered in prose"
_CUT = "were cut off, or got an empty reply"
_MOST_SAMPLED = 3000  # requests. Each costs several replies before training can start
_COMMON = 0.2  # the share of a route's references from which one constant reply would do well
_CURES = {
    _PROSE: "name a judge with --task.url, or choose a route with tool calls, JSON or short answers",
    _CUT: "log whole replies, or raise --budget.eval_tokens if the model has just been asked for them",
    THINKS_LESS: "a saving on full thinking would not lower that bill, so choose requests that leave thinking on",
    NO_REQUEST: "log the requests too. For a batch, give its input and output files as a list, or their folder",
}

Sample = Callable[[list[Problem], AgreeTask], list[list[str]]]  # the starting model's finished replies to each


@dataclass(frozen=True, kw_only=True)
class LoggedSet(ProblemSet):
    unscored: float  # the share of the requests that the problems do not stand for
    prose: list[Problem]  # those that were left out for want of a judge


def read_logged(
    source: Any,
    task: AgreeTask,
    sample: Sample | None = None,
    *,
    training: bool = False,
    route: str | None = None,
    route_column: str | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    group_column: str | None = None,
    slices: Sequence[str] = (),
    encoding: str | None = None,
) -> LoggedSet:
    """A request that was logged several times is one problem, whose reference is the majority of its replies."""
    log = open_log(source, training, {"question": question_column, "answer": answer_column}, encoding)
    traffic = Traffic(route, route_column, group_column, slices, Skips())
    for place, exchange in read_exchanges(log.rows, traffic.broken):
        traffic.add(place, exchange)
        if len(traffic.requests) == log.count:
            break
    _require_route(log.name, traffic)
    requests = _with_replies(log.name, traffic, task, sample)
    references: list[tuple[Problem, Gist]] = []
    prose = []
    scored = 0
    for request in requests:
        if not request.gists:
            traffic.unscored.add(_CUT, request.place, request.times)
        elif task.can_score(reference := majority(request.gists)):
            references.append((request.problem, reference))
            scored += request.times
        else:
            prose.append(replace(request.problem, gold=reference.text))
            traffic.unscored.add(_PROSE, request.place, request.times)
    if not references:
        skips = traffic.unscored if traffic.unscored.counts else traffic.broken
        cure = next((_CURES[reason] for reason in _CURES if reason in skips.counts), "see docs/logs.md for the formats")
        raise UserError(f"{log.name} has no request that can be scored (it has {str(skips) or 'no entry'}): {cure}")
    unscored = 1 - scored / (scored + traffic.unscored.counts.total())
    notes = _notes(traffic, unscored) + (["to score prose, name a judge with --task.url"] if prose else [])
    left_out = 1 - (1 - unscored) * traffic.chosen_share
    return LoggedSet(log.name, _with_slices(references), notes=notes, is_log=True, unscored=left_out, prose=prose)


def _require_route(name: str, traffic: Traffic) -> None:
    largest = ", ".join(route for route, _ in traffic.routes.most_common(5))
    require(
        traffic.route is None or traffic.route in traffic.routes or not traffic.routes,
        f"{name} has no route {traffic.route!r} (its largest are {largest}): choose one that `lit-reason audit` lists",
    )


def _with_replies(name: str, traffic: Traffic, task: AgreeTask, sample: Sample | None) -> list[Request]:
    """The model is asked only if nothing was answered. Among others, a request with no response has failed."""
    if any(request.answered for request in traffic.requests.values()):
        requests = traffic.close(MOST_REQUESTS)
        for request in requests:
            traffic.broken.add(NO_RESPONSE, request.place, request.times - request.answered)
        return [replace(request, times=request.answered) for request in requests if request.answered]
    if not (requests := traffic.close(_MOST_SAMPLED)):
        return []
    if sample is None:
        raise UserError(
            f"{name} has no replies to agree with: add them, or run a command such as `compress` or `fit`, "
            "which takes the model's own majority"
        )
    replies = sample([request.problem for request in requests], task)
    pairs = zip(requests, replies, strict=True)
    return [replace(request, gists=[gist_of(each, request.problem) for each in own]) for request, own in pairs]


def _with_slices(references: list[tuple[Problem, Gist]]) -> list[Problem]:
    """Each reference becomes a gold, with columns for the verdict to slice by. A constant reply fails on the rare."""
    routes = Counter(problem.row["route"] for problem, _ in references)
    repeats = Counter((problem.row["route"], reference.key) for problem, reference in references)
    problems = []
    for problem, reference in references:
        route = problem.row["route"]
        is_common = repeats[route, reference.key] >= max(_COMMON * routes[route], 2)
        row = {**problem.row, "kind": reference.kind, "reply": "common" if is_common else "rare"}
        if reference.kind == "tool call":
            row["tool"] = ", ".join(sorted({str(call["name"]) for call in calls_made(reference.text)}))
        problems.append(replace(problem, gold=reference.text, row=row))
    return problems


def _notes(traffic: Traffic, unscored: float) -> list[str]:
    notes = ["replies are scored by agreement with the starting model, and not by golds (--task=agree)"]
    if traffic.is_sample:
        notes.append(f"read a sample of {len(traffic.requests):,} distinct requests")
    if traffic.broken.counts:
        notes.append(f"skipped {traffic.broken}")
    if unscored:
        notes.append(f"{unscored:.0%} of its requests cannot be scored, and are left out: {traffic.unscored}")
    return notes
