"""The commands that run a model. Each parses its flags once, calls its workflow, and prints."""

from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from lit_reason.cli.outcome import outcome_text
from lit_reason.cli.trainer import ReasoningCLI
from lit_reason.preflight.alternatives import BaselineSettings
from lit_reason.terminal import one_line
from lit_reason.workflows.baselines import baselines
from lit_reason.workflows.check import CheckSettings, check
from lit_reason.workflows.fit import run_stage
from lit_reason.workflows.predict import predict
from lit_reason.workflows.scale import ScaleSettings, listed_models, scale


def run(argv: list[str]) -> None:
    commands = {"baselines": _baselines, "check": _check, "predict": _predict, "scale": _scale}
    if text := commands.get(argv[0], _stage)(argv):  # only rank 0 has any
        print(text)


def _stage(argv: list[str]) -> str | None:
    folder = run_stage(ReasoningCLI(argv, stage=argv[0]).settings, argv[0])
    return outcome_text(folder, trained=argv[0] == "fit") if folder else None


def _baselines(argv: list[str]) -> str | None:
    cli = ReasoningCLI(argv, "validate", {"baselines": BaselineSettings})
    return baselines(cli.settings, cli.own["baselines"])


def _check(argv: list[str]) -> str:
    cli = ReasoningCLI(argv, "fit", {"check": CheckSettings})
    warnings = []
    for finding in check(cli.settings, cli.own["check"]):
        print(finding, flush=True)
        warnings += finding.warnings
    return "\n".join(f"warning: {one_line(warning)}" for warning in warnings) or "No warnings."


def _predict(argv: list[str]) -> str | None:
    return predict(ReasoningCLI(argv, "predict").settings)


def _scale(argv: list[str]) -> str | None:
    cli = _ScaleCLI(argv, "validate", {"scale": ScaleSettings})
    return scale(cli.settings, cli.own["scale"])


class _ScaleCLI(ReasoningCLI):
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """The first listed checkpoint passes on its run's settings, as --ckpt_path would."""
        flags = parser.parse_args(args)
        models = listed_models(flags.scale.models)
        first = next((model.checkpoint for model in models if model.checkpoint), None)
        super().parse_arguments(parser, [*args, f"--ckpt_path={first}"] if first and not flags.ckpt_path else args)
        if models and not self.config.policy.name:
            self.config.policy.name = models[0].policy["name"]
