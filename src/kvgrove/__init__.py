"""A language model engine that never computes the same prefix twice.

The names here are the public interface. All else in the package is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kvgrove.calls.context import Context
from kvgrove.calls.explain import Explanation
from kvgrove.calls.job import Job
from kvgrove.calls.reply import Reply
from kvgrove.calls.scores import LowMassWarning, Scores
from kvgrove.engine import Engine, Stats
from kvgrove.errors import CacheFull, ContextOverflow, Error, InvalidRequest, ModelError, StateError
from kvgrove.loading import load
from kvgrove.runtime.instance import Pin
from kvgrove.text.marked import plain

if TYPE_CHECKING:
    from kvgrove.labels.fit.classifier import Classifier
    from kvgrove.labels.frames import to_frame
    from kvgrove.labels.questions import Question
    from kvgrove.labels.report import report
    from kvgrove.labels.row import Row
    from kvgrove.variants.result import Sweep
    from kvgrove.variants.sweep import layer_repeats
else:
    # These are imported on first use, so that a program that needs none of them starts sooner.
    _MODULES = {
        "Classifier": "labels.fit.classifier",
        "Question": "labels.questions",
        "Row": "labels.row",
        "Sweep": "variants.result",
        "layer_repeats": "variants.sweep",
        "report": "labels.report",
        "to_frame": "labels.frames",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'kvgrove' has no attribute {name!r}")
        return getattr(import_module(f"kvgrove.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})


__version__ = "0.2.0"

__all__ = [
    "CacheFull",
    "Classifier",
    "Context",
    "ContextOverflow",
    "Engine",
    "Error",
    "Explanation",
    "InvalidRequest",
    "Job",
    "LowMassWarning",
    "ModelError",
    "Pin",
    "Question",
    "Reply",
    "Row",
    "Scores",
    "StateError",
    "Stats",
    "Sweep",
    "layer_repeats",
    "load",
    "plain",
    "report",
    "to_frame",
]
