"""Teach reasoning models to spend fewer tokens at the same accuracy."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Prediction", "Predictor"]

if TYPE_CHECKING:
    from lit_reason.predict.predictor import Prediction, Predictor
else:

    def __getattr__(name: str) -> type:
        """They need torch, which the light commands must not wait for."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("lit_reason.predict.predictor"), name)
