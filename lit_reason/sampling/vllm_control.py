"""vLLM's control routes, for one replica: its settings, new weights, and sleep."""

import functools
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch

from lit_reason.client.endpoints import Refusal, TryAgain
from lit_reason.client.replicas import Call, Replicas, Unanswered
from lit_reason.errors import UserError, require
from lit_reason.sampling.vllm_weights import Version

log = logging.getLogger(__name__)
_warn_once = functools.cache(log.warning)

_KNOWN_RELEASE = "0.35"


@dataclass(frozen=True)
class Settings:
    """What a server was started with."""

    model: str | None  # None if that name alone would not load the same weights
    dtype: torch.dtype
    quantised: bool
    context_window: int
    shards: int
    sleeps: bool
    splits_tied_head: bool  # the checkpoint has a copy of its tied head, which a later pipeline stage cannot tie again


def holds(version: Version) -> Call:
    """Whether a replica has the version. A restart clears both its adapters and its label."""
    if version.adapter:
        return Call("models", read=lambda reply: version.name in _names(reply), method="GET")
    return _has_label(version)


def _names(reply: Any) -> list[str]:
    return [card["id"] for card in reply["data"]]


def _has_label(version: Version) -> Call:
    return Call("/weight_info", read=lambda reply: reply["weight_version"] == version.label, method="GET")


def _unload(name: str) -> Call:
    return Call("unload_lora_adapter", {"lora_name": name}, none_on=(404,))


def _require_success(reply: Any) -> None:
    if not reply["success"]:
        raise TryAgain("its prefix cache is still in use")


@dataclass(frozen=True)
class Control:
    """Each method may be repeated, or run by two ranks at once."""

    replicas: Replicas
    url: str

    def _ask(self, call: Call) -> Any:
        return self.replicas.ask(call, self.url)

    def check_release(self) -> None:
        release = self._ask(Call("/version", read=lambda reply: str(reply["version"]), method="GET", none_on=(404,)))
        require(release, f"{self.url} is not a vLLM server: correct --sampler.urls, or evaluate with --config server")
        if not release.startswith(f"{_KNOWN_RELEASE}."):
            log.warning(f"{self.url} runs vLLM {release[:40]!r}, and this sampler is written for {_KNOWN_RELEASE}.")

    def settings(self, lora_rank: int = 0) -> Settings:
        read = functools.partial(self._read_settings, lora_rank)
        found = self._ask(Call("/server_info?config_format=json", read=read, method="GET", none_on=(404,)))
        require(found, f"{self.url} takes no new weights: start it with VLLM_SERVER_DEV_MODE=1")
        return found

    def _read_settings(self, lora_rank: int, reply: Any) -> Settings:
        model, parallel, lora = (reply["vllm_config"][f"{part}_config"] for part in ("model", "parallel", "lora"))
        require(
            model["logprobs_mode"] == "processed_logprobs",
            f"{self.url} leaves the temperature out of its log-probs: start it with --logprobs-mode processed_logprobs",
        )
        require(
            parallel["data_parallel_size"] == 1,
            f"an update may miss some engines of {self.url}: in place of --data-parallel-size, "
            "start a server for each replica and list them in --sampler.urls",
        )
        # With --lora-target-modules it would load an adapter, and leave out the other layers.
        adapts = lora and lora["target_modules"] is None and reply["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
        require(
            lora_rank <= (lora["max_lora_rank"] if adapts else 0),
            f"{self.url} takes no adapter of rank {lora_rank}: start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
            "--enable-lora, a --max-lora-rank of at least that, and no --lora-target-modules",
        )
        return Settings(
            model=model["model"] if model["revision"] in (None, "main") and not model["model_weights"] else None,
            dtype=getattr(torch, model["dtype"].removeprefix("torch.")),
            quantised=bool(model["quantization"]),
            context_window=model["max_model_len"],
            shards=parallel["tensor_parallel_size"],
            sleeps=model["enable_sleep_mode"],
            splits_tied_head=model["word_embeddings_untied_by_checkpoint"] and parallel["pipeline_parallel_size"] > 1,
        )

    def serve(self, version: Version) -> None:
        """The KV cache wakes last, so that loading has its memory."""
        asleep = self._wake_weights()
        with nullcontext() if version.adapter else self._replacing(asleep):
            self._update(version)
            self._compare(version)  # after the label, which a server that has just restarted would take too
        self._resume(asleep)
        require(self._ask(holds(version)), f"{self.url} is stale: it did not keep the update it accepted. Restart it")

    def release(self, version: Version, sleep: bool) -> None:
        """Level 2 drops the weights, which the next version replaces. Level 1 keeps an adapter's base on the host."""
        try:
            if version.adapter:
                self._ask(_unload(version.name))
            if sleep:
                self._ask(Call(f"/sleep?level={1 if version.adapter else 2}"))
        except UserError as error:  # the rollouts are good all the same
            log.warning(f"{self.url} did not unload the adapter or go to sleep, so it keeps that memory: {error}")

    def restore(self, adapters: Collection[str], replaced: bool) -> None:
        """Leave it awake, with its own weights if they were `replaced`, and without these adapters."""
        try:
            self._ask(Call("/version", method="GET", patience=0))  # one that is down is not waited for
            for name in set(adapters) & set(self._ask(Call("models", read=_names, method="GET"))):
                self._ask(_unload(name))
            torch.cuda.empty_cache()  # for a server on the same GPU
            asleep = self._wake_weights()
            if replaced:
                with self._replacing(asleep):
                    if not (model := self.settings().model):
                        raise UserError("it cannot reload a --revision, or weights from object storage")
                    self._replace(model, "default")
            self._resume(asleep)
        except UserError as error:
            log.warning(f"{self.url} was not put back as it was, so restart it before any other use: {error}")

    @contextmanager
    def _replacing(self, asleep: bool) -> Iterator[None]:
        """After a failure some weights may be replaced, so no run may take them for the old ones."""
        try:
            yield
        except UserError:
            with suppress(UserError):
                self._ask(Call("/update_weight_version", {"new_version": "failed"}, patience=0))
                if not asleep:
                    self._ask(Call("/resume", patience=0))
            raise

    def _wake_weights(self) -> bool:
        """Whether it was asleep."""
        if asleep := self._ask(Call("/is_sleeping", read=lambda reply: reply["is_sleeping"], method="GET")):
            self._ask(Call("/wake_up?tags=weights"))
        return asleep

    def _resume(self, asleep: bool) -> None:
        if asleep:
            self._ask(Call("/wake_up?tags=kv_cache"))
        self._ask(Call("/resume"))

    def _update(self, version: Version) -> None:
        if version.adapter:
            require(
                self._ask(_has_label(version)),
                f"another run has replaced the weights of {self.url}, and an adapter needs the model's own: restart it",
            )
            adapter = {"lora_name": version.name, "lora_path": str(version.folder), "load_inplace": True}
            self._load("load_lora_adapter", adapter, str(version.folder))
        else:
            self._replace(str(version.folder), version.label)

    def _replace(self, path: str, label: str) -> None:
        self._ask(Call("/pause?mode=abort"))
        self._load("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}, path)
        self._ask(Call("/reset_prefix_cache?reset_running_requests=true&reset_external=true", read=_require_success))
        self._ask(Call("/update_weight_version", {"new_version": label}))

    def _load(self, route: str, body: dict[str, Any], path: str) -> None:
        try:
            self._ask(Call(route, body, tries_on_500=3))
        except Refusal as error:
            cause = error.causes if isinstance(error, Unanswered) else error.cause
            raise UserError(
                f"{self.url} did not load {path}: it must serve the policy's model, and see "
                f"--sampler.folder at the same path ({cause})"
            ) from error

    def _compare(self, version: Version) -> None:
        if not version.digests:
            return
        held = self._ask(Call("/weight_checker", {"action": "checksum"}, lambda reply: dict(reply["checksums"])))
        named = ((key.rpartition(":")[2].replace(".base_layer.", "."), digest) for key, digest in held.items())
        same = [digest in version.digests[name] for name, digest in named if name in version.digests]
        if not same:
            _warn_once(f"{self.url} has other names for its weights, so their checksums cannot be compared.")
        require(
            all(same),
            f"the weights of {self.url} are stale or another model's: {same.count(False)} of {len(same)} checksums "
            "differ from the trainer's. Restart it with the policy's model, or, if its back end repacks weights, "
            "set --sampler.checksums=false",
        )
