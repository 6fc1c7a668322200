"""Training rollouts from vLLM servers, which are sent the policy's weights through a folder that both can see."""

import functools
import itertools
import logging
import math
import shutil
import tempfile
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch

from lit_reason.client.endpoints import TryAgain
from lit_reason.client.replicas import Call, Job, Replicas, check_pace
from lit_reason.errors import CleanStop, UserError, require
from lit_reason.model.policy import Policy
from lit_reason.model.saving import on_host
from lit_reason.model.shards import whole
from lit_reason.records import Rollout
from lit_reason.sampling.jobs import Jobs
from lit_reason.sampling.loops import until_loop
from lit_reason.sampling.openai_api import PLAIN_SOFTMAX
from lit_reason.sampling.sampler import Request, Sampler, Sampling
from lit_reason.sampling.vllm_control import Control, Settings, holds
from lit_reason.sampling.vllm_launch import Launch
from lit_reason.sampling.vllm_process import ServerDied
from lit_reason.sampling.vllm_servers import Borrowed, Owned, Servers
from lit_reason.sampling.vllm_weights import Version, adapter_rank, comparable_base, digests_of, write

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_DEFAULT_URL = "http://localhost:8000"
_COLDEST, _HOTTEST = 0.01, 2  # vLLM silently raises a lower temperature, and refuses a higher one
_ROUNDING = 1e-4  # by which the log-prob of a certain token may lie above 0
_ROUNDS = 3  # of sampling in one call, with the weights sent again in between


class VllmSampler(Sampler):
    """Samples from vLLM 0.35 servers, and sends them the weights. One with --enable-sleep-mode sleeps in between.

    Args:
        urls: The server's address, or a list of its replicas.
        folder: Where weights are handed over; every server must see it at this path. Null is the temporary folder.
        max_gap: Stop when the server's log-probs are further than this from the trainer's, on average over tokens.
        checksums: Compare the server's weights with the trainer's, bit for bit, after each update.
        concurrency: The most requests that each replica has at once, from each rank.
        timeout: Seconds for one try of one request.
        patience: Seconds for which a failing request is tried again while no other succeeds.
        launch: Start vLLM and end it, in place of `urls`: the `vllm` program, or true for the one on the PATH.
        gpus: With `launch`, the GPUs of each node that vLLM has to itself. Null shares the trainer's.
        tensor_parallel: With `launch`, the GPUs of one replica. Null takes the fewest that hold the model with ease.
        args: With `launch`, more flags for `vllm serve`, written as for a shell. They win over ours.
    """

    def __init__(
        self,
        urls: list[str] | str = _DEFAULT_URL,
        folder: str | None = None,
        max_gap: float = 0.1,
        checksums: bool = True,
        concurrency: int = 256,
        timeout: float = 3600.0,
        patience: float = 300.0,
        launch: bool | str | None = False,
        gpus: list[int] | None = None,
        tensor_parallel: int | None = None,
        args: str = "",
    ) -> None:
        require(max_gap > 0, "--sampler.max_gap must be above 0")
        self.folder = Path(folder or tempfile.gettempdir()).expanduser().absolute()
        self.max_gap, self.checksums = max_gap, checksums
        self.servers: Servers
        if launch:
            require(
                urls == _DEFAULT_URL, "--sampler.urls is for a server that runs already: set --sampler.launch=false"
            )
            check_pace(*(pace := (concurrency, timeout, patience)))
            self.servers = Owned(Launch(launch, gpus, tensor_parallel, args), self.folder, *pace)
        else:
            for name, value in {"gpus": gpus, "tensor_parallel": tensor_parallel, "args": args}.items():
                require(
                    not value,
                    f"--sampler.{name} applies only when lit-reason starts vLLM: set --sampler.launch, or clear it",
                )
            self.servers = Borrowed(Replicas(urls, concurrency, timeout, patience), self.folder)
        self._settings: dict[str, Settings] = {}
        self._version: Version | None = None
        self._has_served, self._blocks = False, 0

    def connect(self, name: str) -> None:
        self.servers.connect()

    def __enter__(self) -> Self:
        self._blocks += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks -= 1
        if not self._blocks:
            self._has_served = False
            self.servers.close()

    def check_lag(self, device: torch.device) -> None:
        if device.type != "cuda":
            return
        if isinstance(self.servers, Owned):
            shared, cure = not self.servers.launch.gpus, "give vLLM other GPUs with --sampler.gpus"
        else:
            shared = any(each.sleeps for each in self.servers.each(Control.settings).values())
            cure = "start vLLM on other GPUs and without --enable-sleep-mode"
        require(not shared, f"vLLM and the trainer cannot run at once on one GPU: {cure}, or set --rollout.lag=0")

    def check_training(self, sampling: Sampling) -> None:
        require(
            sampling.top_p == 1,
            "training needs log-probs from before top-p, which vLLM gives only without it: set --rollout.top_p=1",
        )
        require(
            _COLDEST <= sampling.temperature <= _HOTTEST,
            f"--rollout.temperature must be from {_COLDEST} to {_HOTTEST} for vLLM",
        )

    @contextmanager
    def serving(self, policy: Policy) -> Iterator[None]:
        servers = self.servers
        with self, ExitStack() as leftovers:
            leftovers.callback(setattr, self, "_version", None)
            with self._saving_on_failure():
                servers.open(policy, self.workload)
                self._version = version = self._publish(policy, leftovers)
                servers.expect(version)
                self._tell_each(lambda control: control.serve(version))
            self._has_served = True
            yield
            servers.lead(lambda: servers.each_alive(lambda one: one.release(version, self._settings[one.url].sleeps)))

    def _tell_each(self, work: Callable[[Control], Result]) -> dict[str, Result]:
        servers, ranks = self.servers, self.workload.ranks
        return servers.lead(
            lambda: servers.surviving(lambda: servers.each(work), ranks.cancel_if_signalled, None), ranks
        )

    def _publish(self, policy: Policy, leftovers: ExitStack) -> Version:
        """Write the weights under a name that is new to every server and cache, whatever the run or the step."""
        rank, first = adapter_rank(policy), self.servers.leads
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # for a server on the same GPU that has died, and starts again
        self._settings = self._tell_each(lambda control: control.settings(rank))
        (dtype, *others), servers = {each.dtype for each in self._settings.values()}, self._settings.values()
        require(not others, "the replicas hold their weights in different types: start them with one --dtype")
        require(
            rank or not any(each.splits_tied_head for each in servers),
            "with --pipeline-parallel-size, vLLM holds this model's tied head apart and would never update it: "
            "use --tensor-parallel-size",
        )
        quantised = any(each.quantised for each in servers)
        # It would take them for its stored ones and lose their scales, which no evaluation would notice.
        require(
            rank or not (quantised and policy.source.quantisation),
            f"{policy.source.base} is stored quantised, and vLLM cannot load the trainer's unquantised weights into "
            "it: add --config lora, or name the unquantised model in --policy.name",
        )
        # vLLM does not say whether it quantised the model itself, so only the name can tell a copy.
        copies = [url for url, each in self._settings.items() if each.quantised and each.model != policy.source.base]
        if copies and isinstance(self.servers, Borrowed) and not self._has_served:
            log.warning(
                f"{copies[0]} is quantised, so its weights cannot be checked, and it may not have been started on "
                f"{policy.source.base}. If it serves a quantised copy, results will be wrong: restart it on that one."
            )
            self.doubts = [
                "The borrowed vLLM is quantised, so its weights could not be checked, and may be another model's. "
                "Restart it on the model in --policy.name."
            ]
        compared = self.checksums and not quantised
        if rank:
            trained = ((name, whole(weight.detach())) for name, weight in policy.trained_parameters().items())
            weights = on_host(trained, torch.float32, first)
            # The base never changes. A trainer that rounded it otherwise than the server has nothing to compare.
            compared = compared and not self._has_served and policy.dtype in (dtype, torch.float32)
            checked = on_host(comparable_base(policy), dtype, first) if compared else {}
        else:
            weights = on_host(policy.merged_weights(dtype), dtype, first)
            checked = weights if compared else {}
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # for a server on the same GPU, which is about to wake

        def written() -> Version:
            digests = digests_of(checked, {each.shards for each in servers})
            version = Version(self.servers.folder / f"lit-reason-{uuid.uuid4().hex}", rank > 0, digests)
            # A finaliser runs at exit too, should an error leave this block open.
            leftovers.callback(weakref.finalize(self, shutil.rmtree, version.folder, ignore_errors=True))
            write(policy, weights, version)
            return version

        return self.servers.lead(written)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Nothing stale has been learned from at these points, so a run that has begun keeps its progress."""
        try:
            yield
        except UserError as error:
            if self._has_served:
                raise CleanStop(str(error), status=1) from error
            raise

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[list[Rollout]]:
        """A request for each rollout, so that each has its own seed. The prefix cache shares a group's prompt."""
        assert self._version, "sample() is called inside serving()"
        with self._saving_on_failure():
            calls = [call for request in requests for call in self._calls(request, sampling)]
            # After a death all are sampled again: those that had finished are the short ones.
            work = functools.partial(self._fresh_rollouts, calls, self._version, progress)
            rollouts = iter(self.servers.surviving(work, lambda: progress(0), self._version))
        return [list(itertools.islice(rollouts, len(request.seeds))) for request in requests]

    def stream(
        self, requests: Iterable[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> Iterator[tuple[int, list[Rollout]]]:
        """If a server dies or loses its weights, `sample` mends that, and the stream goes on."""
        replicas = self.servers.replicas
        open_requests: dict[int, Request] = {}

        async def job(index: int, call: Call) -> tuple[int, Rollout | None]:
            return index, await replicas.send(call)

        def jobs_of(index: int, request: Request) -> Iterator[Job]:
            open_requests[index] = request
            return (job(index, call) for call in self._calls(request, sampling))

        jobs = Jobs(requests, jobs_of)
        while True:
            groups: dict[int, dict[int, Rollout]] = defaultdict(dict)
            with self._saving_on_failure(), suppress(ServerDied), closing(replicas.stream(jobs, progress)) as results:
                for number, (index, rollout) in results:
                    if rollout is None:
                        break
                    groups[index][number] = rollout
                    if len(groups[index]) == len(open_requests[index].seeds):
                        del open_requests[index]
                        yield index, [each for _, each in sorted(groups.pop(index).items())]
                else:
                    return
            yield from zip(open_requests, self.sample(list(open_requests.values()), sampling, progress), strict=True)
            open_requests.clear()
            jobs.skip_request()

    def _calls(self, request: Request, sampling: Sampling) -> list[Call]:
        assert self._version, "rollouts are sampled inside serving()"
        needed = len(request.prompt_tokens) + request.limit
        for url, settings in self._settings.items():
            require(
                needed <= settings.context_window,
                f"a rollout may need {needed} tokens, and the context of {url} holds {settings.context_window}: "
                "raise its --max-model-len, or lower --budget.tokens or --budget.eval_tokens",
            )
        return [_completion(request, seed, sampling, self._version) for seed in request.seeds]

    def _fresh_rollouts(self, calls: list[Call], version: Version, progress: Callable[[int], None]) -> list[Rollout]:
        found, replicas = dict[int, Rollout](), self.servers.replicas
        for number in range(_ROUNDS):
            if number:
                progress(len(found))
                lost = [url for url, held in replicas.survey(holds(version)).items() if not held]
                for url in lost:
                    log.warning(f"{url} has lost the weights, perhaps in a restart, and is sent them again.")
                self.servers.each(Control.settings, lost)
                self.servers.each(lambda control: control.serve(version), lost)
            missing = [index for index in range(len(calls)) if index not in found]
            jobs = (replicas.send(calls[index]) for index in missing)
            replies = replicas.stream(jobs, lambda count: progress(len(found) + count))
            found.update({missing[place]: rollout for place, rollout in replies if rollout})
            if len(found) == len(calls):
                return [found[index] for index in range(len(calls))]
        raise UserError(
            f"the server's weights are stale: after {_ROUNDS} tries, {len(calls) - len(found)} rollouts still came "
            "from another version. Check that it stays up, and that no other run sends it weights"
        )


def _completion(request: Request, seed: int, sampling: Sampling, version: Version) -> Call:
    body = {
        "model": version.name if version.adapter else None,
        "prompt": request.prompt_tokens.tolist(),
        "max_tokens": request.limit,
        "seed": seed,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        **PLAIN_SOFTMAX,
        "top_k": 0,
        "watermarking": False,
        "stop_token_ids": sorted(sampling.stop_ids),
        "ignore_eos": True,  # so that ours are the only ones
        "logprobs": 0 if sampling.top_p == 1 else None,  # they would come after top-p, and evaluation needs none
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "return_weight_versions": True,
    }

    def read(reply: Any) -> Rollout | None:
        rollout = _read_rollout(body, version, reply)
        return rollout and until_loop(rollout, request, sampling)

    return Call("completions", body, read, none_on=(404,), affinity=request.episode)


def _read_rollout(sent: dict[str, Any], version: Version, reply: Any) -> Rollout | None:
    """None if other weights made it, as for the 404 of an adapter that is gone."""
    (choice,) = reply["choices"]
    tokens, reason = choice["token_ids"], choice["finish_reason"]
    if reason == "abort" or choice["prompt_token_ids"] != sent["prompt"]:
        raise TryAgain("a reply that was aborted, or is to another prompt")
    labels = {span["version"] for span in choice["weight_versions"]}
    if labels != {version.label} or (version.adapter and reply["model"] != version.name):
        return None
    stopped = tokens[-1] in sent["stop_token_ids"]
    require(
        len(tokens) == sent["max_tokens"] or (stopped and len(tokens) < sent["max_tokens"]),
        f"vLLM ended a rollout at {len(tokens)} of {sent['max_tokens']} tokens, and not by the model's end token: "
        "start it with --generation-config vllm and no --override-generation-config",
    )
    logprobs = [math.nan] * len(tokens) if sent["logprobs"] is None else choice["logprobs"]["token_logprobs"]
    if len(logprobs) != len(tokens) or None in logprobs:
        raise TryAgain("a reply that lacks log-probs")
    require(
        sent["logprobs"] is None or all(-math.inf < logprob <= _ROUNDING for logprob in logprobs),
        "vLLM returned log-probs that are positive or not finite, so the server is faulty: restart it",
    )
    return Rollout(np.array(tokens, dtype=np.int32), np.array(logprobs, dtype=np.float32), stopped)
