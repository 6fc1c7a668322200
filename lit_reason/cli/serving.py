"""The flags of `lit-reason serve`, which are `predict`'s and a few more."""

import logging
from contextlib import closing

from lightning.pytorch.cli import LightningArgumentParser

from lit_reason.changes import warn_of_changes
from lit_reason.cli.predict import PredictCLI
from lit_reason.errors import require
from lit_reason.predict.solver import Solver
from lit_reason.sampling.sampler import Workload
from lit_reason.serve.app import make_app
from lit_reason.serve.backend import Backend
from lit_reason.serve.gateway import Gateway
from lit_reason.serve.listening import listen, read_keys, run_until_signalled, url_of
from lit_reason.strategies import compute_type

log = logging.getLogger(__name__)


class ServeCLI(PredictCLI):
    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_default_arguments_to_parser(parser)
        parser.add_argument("--host", type=str, default="127.0.0.1", help="The address to listen on.")
        parser.add_argument("--port", type=int, default=8400, help="The port to listen on; 0 is a free one.")
        parser.add_argument("--hold_ms", type=float, default=100.0, help="How long a request waits for others.")
        parser.add_argument(
            "--pack_without_user", type=bool, default=False, help="Take requests that name no `user` for one person's."
        )
        parser.add_argument("--max_requests", type=int, default=1024, help="Under way at once; more get a 429.")
        parser.add_argument("--max_body_bytes", type=int, default=4 << 20, help="A larger request gets a 413.")

    def instantiate_classes(self) -> None:
        flags = self.config
        require(0 <= flags.port < 2**16, "--port must be from 0 to 65535")
        require(0 <= flags.hold_ms <= 60_000, "--hold_ms must be from 0 to 60000")
        for name in ("max_requests", "max_body_bytes"):
            require(flags[name] >= 1, f"--{name} must be 1 or more")
        flags.data.predict = None  # a prediction's config may name a file that is gone
        super().instantiate_classes()

    def serve(self) -> None:
        if not self.trainer.is_global_zero:
            return
        if self.start:
            warn_of_changes(self.start.made_by, self.model.lineage.model)
        flags = self.config
        keys = read_keys()
        protocol = self.datamodule.protocol
        if (size := protocol.problems_per_prompt) == 1:
            log.warning("N is 1, so nothing is packed: set --data.problems_per_prompt.")
        elif not flags.pack_without_user:
            log.warning(
                "Only requests that name their `user` are packed. If all are yours, set --pack_without_user=true."
            )
        self.model.collector.sampler.workload = Workload(folder=self.run.logs)
        solver = Solver(self.model, protocol, self.datamodule.seed)
        device = self.trainer.strategy.root_device
        with (
            listen(flags.host, flags.port, bool(keys)) as listener,  # first, since loading takes long
            solver.serving(device, compute_type(self.trainer), self.checkpoint),
            closing(Gateway(Backend(solver), flags.hold_ms / 1000, flags.pack_without_user)) as gateway,
        ):
            app = make_app(gateway, keys, flags.max_requests, flags.max_body_bytes)
            run_until_signalled(app, listener, f"Serving {gateway.backend.name} at {url_of(listener)} with N = {size}")
