"""The distinct requests of a log, each with the gists of its replies."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lit_reason.data.cells import Unusable, id_of
from lit_reason.data.clusters import digest_of
from lit_reason.data.logs.files import Place, Skips
from lit_reason.data.logs.formats import MISSHAPEN, UNKNOWN, Exchange
from lit_reason.data.logs.requests import INCOMPLETE, NO_REQUEST, gists_of, problem_of, turns_after
from lit_reason.data.logs.routes import cell_of, route_of
from lit_reason.records import Message, Problem
from lit_reason.tasks.gists import Gist

MOST_REQUESTS = 20_000  # a larger log is sampled. Training would not get through more
_MOST_VOTES = 15  # of a request that was logged again and again
_MOST_HISTORIES = 100_000
_ALL = 2**48  # above every rank


@dataclass
class Request:
    problem: Problem
    place: Place  # where it was first logged
    times: int = 0
    answered: int = 0  # the times that it has a response
    gists: list[Gist] = field(default_factory=list)


@dataclass
class Traffic:
    """Call `add` with each exchange, and then `close`. The first four fields are the --data flags of those names."""

    route: str | None
    route_column: str | None
    group_column: str | None
    slices: Sequence[str]
    broken: Skips  # entries that are no requests
    unscored: Skips = field(default_factory=Skips)  # requests that cannot be asked again
    routes: Counter[str] = field(default_factory=Counter)
    requests: dict[int, Request] = field(default_factory=dict)  # by rank, which is a hash
    _exchanges: int = 0
    _cutoff: int = _ALL
    _histories: OrderedDict[str, list[Message]] = field(default_factory=OrderedDict)  # by the id of a response

    @property
    def is_sample(self) -> bool:
        return self._cutoff < _ALL

    @property
    def chosen_share(self) -> float:
        """The share of the requests that are on the chosen route."""
        return 1.0 if self.route is None else self.routes[self.route] / self._exchanges

    def add(self, place: Place, exchange: Exchange) -> None:
        route = None
        try:
            route = self._route_of(exchange)
            if route or exchange.id:  # a request on the chosen route may continue one on another
                problem = self._continued(exchange)
                if route:
                    self._count(problem, exchange, place, route)
        except Unusable as reason:
            if route:
                (self.broken if str(reason) == NO_REQUEST else self.unscored).add(str(reason), place)
        except MISSHAPEN:
            self.broken.add(UNKNOWN, place)

    def close(self, most: int) -> list[Request]:
        """From here on, `unscored` counts as much of the log as the requests are drawn from."""
        self._thin_out(most)
        for reason, count in self.unscored.counts.items():
            self.unscored.counts[reason] = round(count * self._cutoff / _ALL)
        return list(self.requests.values())

    def _route_of(self, exchange: Exchange) -> str | None:
        """None if another has been chosen."""
        route = route_of(exchange, self.route_column).name
        is_chosen = route == self.route
        self._exchanges += 1
        if is_chosen or route in self.routes or len(self.routes) < MOST_REQUESTS:
            self.routes[route] += 1
        return route if is_chosen or self.route is None else None

    def _continued(self, exchange: Exchange) -> Problem:
        if exchange.previous and exchange.previous not in self._histories:
            raise Unusable(INCOMPLETE)
        problem = problem_of(exchange, self._histories.get(exchange.previous, ()))
        if exchange.id and exchange.replies:
            self._histories[exchange.id] = turns_after(exchange, problem)
        if len(self._histories) > _MOST_HISTORIES:
            self._histories.popitem(last=False)
        return problem

    def _count(self, problem: Problem, exchange: Exchange, place: Place, route: str) -> None:
        rank = int(digest_of(problem.question, problem.context)[:12], 16)
        if rank >= self._cutoff:
            return
        request = self.requests.get(rank) or Request(self._described(problem, exchange, place, route), place)
        if len(request.gists) < _MOST_VOTES:
            request.gists += gists_of(exchange, problem)
        request.times += 1
        request.answered += bool(exchange.replies)
        self.requests[rank] = request
        if len(self.requests) > 1.5 * MOST_REQUESTS:
            self._thin_out(MOST_REQUESTS)

    def _described(self, problem: Problem, exchange: Exchange, place: Place, route: str) -> Problem:
        """Only the columns that the user names are kept, as the others may hold keys and addresses."""
        row = {name: cell for name in self.slices if (cell := cell_of(exchange.row, name)) is not None}
        named = id_of(cell_of(exchange.row, self.group_column)) if self.group_column else ""
        group = named or exchange.conversation or ("" if self.group_column else f"{place[0]}:{place[1]}")
        return replace(problem, row={"route": route} | row, group_value=group)

    def _thin_out(self, most: int) -> None:
        """The lowest ranks stay, so the sample does not depend on the order of the log."""
        if len(self.requests) > most:
            self._cutoff = sorted(self.requests)[most]
            self.requests = {rank: each for rank, each in self.requests.items() if rank < self._cutoff}
