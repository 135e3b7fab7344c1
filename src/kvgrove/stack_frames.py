"""Tells the engine's own stack frames from those of its caller."""

from types import FrameType

# These call an engine as a user's program does.
_FRONT_ENDS = ("__main__", "cli", "cluster", "integrations", "server")


def is_internal(frame: FrameType) -> bool:
    """Whether `frame` runs code of the engine, and not of a program that uses it."""
    package, _, module = str(frame.f_globals.get("__name__")).partition(".")
    return package == __package__ and module.partition(".")[0] not in _FRONT_ENDS
