"""Reads which kind of layer stands where, and which layers see only a window."""

from collections.abc import Sequence

from kvgrove.models.settings import ConfigFields

FULL, SLIDING = "full_attention", "sliding_attention"


def read_layer_types(config: ConfigFields, other: str, usual: Sequence[bool]) -> list[bool]:
    """For each layer, whether it is of the kind `other`, and not full attention."""
    if (kinds := config.fields.get("layer_types")) is None:
        return list(usual)
    if not isinstance(kinds, list) or len(kinds) != len(usual):
        raise config.wrong("layer_types", f"a list of {len(usual)} kinds of layer")
    for kind in kinds:
        if kind not in (FULL, other):
            raise config.unsupported(f"{kind!r} in layer_types", f"{FULL}, {other}")
    return [kind == other for kind in kinds]


def read_windows(
    config: ConfigFields, usual: Sequence[bool], listed: bool = True
) -> list[int | None]:
    """Each layer's window, or None for full attention.

    `usual` says which layers slide. If `listed`, the config's `layer_types` may say otherwise.
    """
    if config.fields.get("sliding_window") is None:
        return [None] * len(usual)
    sliding = read_layer_types(config, SLIDING, usual) if listed else usual
    window = config.size("sliding_window", most=2**30)
    config.used["windows"] = windows = [window if each else None for each in sliding]
    return windows


def all_but_every(period: int, layers: range) -> list[bool]:
    """A flag for each layer, which is false for the last layer of each `period`."""
    return [(layer + 1) % period != 0 for layer in layers]
