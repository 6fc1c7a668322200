"""`serve`: an OpenAI-compatible gateway that packs requests."""

import logging
from contextlib import closing
from dataclasses import dataclass

from lit_reason.config import Config
from lit_reason.errors import require
from lit_reason.serve.app import make_app
from lit_reason.serve.backend import Backend
from lit_reason.serve.gateway import Gateway
from lit_reason.serve.listening import listen, read_keys, run_until_signalled, url_of
from lit_reason.workflows.machine import Machine, checked_llm
from lit_reason.workflows.predict import solving

log = logging.getLogger(__name__)


@dataclass
class ServeSettings:
    """The gateway.

    Args:
        host: The address to listen on.
        port: The port to listen on; 0 is a free one.
        hold_ms: How long a request waits for others.
        max_requests: Under way at once; more get a 429.
        max_body_bytes: A larger request gets a 413.
        pack_without_user: Take requests that name no `user` for one person's.
    """

    host: str = "127.0.0.1"
    port: int = 8400
    hold_ms: float = 100.0
    max_requests: int = 1024
    max_body_bytes: int = 4 << 20
    pack_without_user: bool = False

    def __post_init__(self) -> None:
        require(0 <= self.port < 2**16, "--port must be from 0 to 65535")
        require(0 <= self.hold_ms <= 60_000, "--hold_ms must be from 0 to 60000")
        for name in ("max_requests", "max_body_bytes"):
            require(getattr(self, name) >= 1, f"--{name} must be 1 or more")


def serve(config: Config, settings: ServeSettings) -> None:
    assert config.output
    config = config.changed("data", predict=None)  # a prediction's config may name a file that is gone
    config.task.tool_use = None  # a client runs its own tools
    llm, machine = checked_llm(config, "predict"), Machine.of(config, "predict")
    if not machine.is_first:
        return
    keys, size = read_keys(), config.data.protocol.problems_per_prompt
    if size == 1:
        log.warning("N is 1, so nothing is packed: set --data.problems_per_prompt.")
    elif not settings.pack_without_user:
        log.warning("Only requests that name their `user` are packed. If all are yours, set --pack_without_user=true.")
    with (
        listen(settings.host, settings.port, bool(keys)) as listener,  # first, since loading takes long
        solving(config, llm, machine, config.output) as solver,
        closing(Gateway(Backend(solver), settings.hold_ms / 1000, settings.pack_without_user)) as gateway,
    ):
        app = make_app(gateway, keys, settings.max_requests, settings.max_body_bytes)
        run_until_signalled(app, listener, f"Serving {gateway.backend.name} at {url_of(listener)} with N = {size}")
