"""Warnings that point at the caller's line, and that a loop does not repeat."""

import sys
import warnings
from collections.abc import Hashable
from weakref import WeakKeyDictionary

from kvgrove.runtime.instance import Instance
from kvgrove.stack_frames import is_internal

# For each line and topic, the filters under which it warned.
_WARNED: WeakKeyDictionary[Instance, dict[object, object]] = WeakKeyDictionary()


def warn_once(
    instance: Instance,
    message: str,
    category: type[Warning] = UserWarning,
    topic: Hashable = None,
) -> None:
    """Warn, unless this line of the caller has had a warning on `topic` from this engine.

    Python drops only repeats with the same text, and ours hold numbers. As in Python, a new
    `catch_warnings` block starts afresh. Without a `topic`, the message is the topic.
    """
    frame, level = sys._getframe(), 1
    while frame.f_back and is_internal(frame):
        frame, level = frame.f_back, level + 1
    warned = _WARNED.setdefault(instance, {})
    key = frame.f_code.co_filename, frame.f_lineno, category, topic or message
    if warned.get(key) is not warnings.filters:
        warnings.warn(message, category, stacklevel=level)
        warned[key] = warnings.filters
