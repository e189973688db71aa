"""Verified unmasking trajectories from block-diffusion language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from d3gen.answers import check_answer
    from d3gen.api.generation import generate
    from d3gen.engine.engine import Engine
    from d3gen.errors import InputError
    from d3gen.records import Decoding, Trajectory, Verdict
    from d3gen.run.reading import Run

__all__ = ["Decoding", "Engine", "InputError", "Run", "Trajectory", "Verdict", "check_answer", "generate"]

# Imported on first use, so that commands which run no model never import torch.
_MODULE_BY_NAME = {
    "Decoding": "records",
    "Engine": "engine.engine",
    "InputError": "errors",
    "Run": "run.reading",
    "Trajectory": "records",
    "Verdict": "records",
    "check_answer": "answers",
    "generate": "api.generation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'd3gen' has no attribute {name!r}")
    return getattr(import_module(f"d3gen.{_MODULE_BY_NAME[name]}"), name)
