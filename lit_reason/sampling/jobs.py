"""A stream's requests as jobs for the HTTP client."""

from collections.abc import Callable, Iterable, Iterator

from lit_reason.client.replicas import Job
from lit_reason.sampling.sampler import Request


class Jobs(Iterator[Job]):
    """No generator, which would end for good when the requests run dry for a while."""

    def __init__(self, requests: Iterable[Request], jobs_of: Callable[[int, Request], Iterator[Job]]) -> None:
        self._requests = enumerate(requests)
        self._jobs_of = jobs_of
        self._rest: Iterator[Job] = iter(())

    def __next__(self) -> Job:
        while not (job := next(self._rest, None)):
            self._rest = self._jobs_of(*next(self._requests))
        return job

    def skip_request(self) -> None:
        """Drop the jobs that are left of the latest request."""
        self._rest = iter(())
