"""Teach reasoning models to spend fewer tokens at the same accuracy."""

import importlib
from typing import TYPE_CHECKING

_HOMES = {
    "module": ["ReasoningModule"],
    "data.datamodule": ["ProblemDataModule", "Source"],
    "callbacks.budget": ["BudgetEnforcer"],
    "callbacks.entropy": ["EntropyLogger"],
    "callbacks.pass_ratio": ["PassRatioEMA"],
    "settings": ["EvalProtocol", "OptimSettings", "PolicySettings", "RolloutSettings"],
    "strategies": ["ShardedStrategy"],
    "tasks": ["FunctionTask", "Task"],
    "predict.predictor": ["Prediction", "Predictor"],
    "cli.compress": ["compress"],
    "analysis.audit": ["audit"],
    "analysis.folders": ["compare"],
    "workflows.export": ["export"],
    "compression.conclusion": ["CompressResult"],
}
__all__ = [name for names in _HOMES.values() for name in names]

if TYPE_CHECKING:
    # ruff: noqa: F401
    from lit_reason.analysis.audit import audit
    from lit_reason.analysis.folders import compare
    from lit_reason.callbacks.budget import BudgetEnforcer
    from lit_reason.callbacks.entropy import EntropyLogger
    from lit_reason.callbacks.pass_ratio import PassRatioEMA
    from lit_reason.cli.compress import compress
    from lit_reason.compression.conclusion import CompressResult
    from lit_reason.data.datamodule import ProblemDataModule, Source
    from lit_reason.module import ReasoningModule
    from lit_reason.predict.predictor import Prediction, Predictor
    from lit_reason.settings import EvalProtocol, OptimSettings, PolicySettings, RolloutSettings
    from lit_reason.strategies import ShardedStrategy
    from lit_reason.tasks import FunctionTask, Task
    from lit_reason.workflows.export import export
else:

    def __getattr__(name: str) -> object:
        """Most need torch, which the light commands must not wait for."""
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"lit_reason.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
