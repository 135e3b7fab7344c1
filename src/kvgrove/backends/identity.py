"""What a model's weights and config add to a fingerprint."""

import json
from collections.abc import Mapping
from typing import Any

from kvgrove.checkpoint import Checkpoint
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.models import build_model
from kvgrove.models.ops import Model

_HEAD, _TABLES = "lm_head.weight", ("embed_tokens.weight", "wte.weight")
# Fields of a config that say nothing of what the model computes.
_INCIDENTAL = ("_name_or_path", "transformers_version", "dtype", "architectures", "use_cache")


def distinct_names(checkpoint: Checkpoint) -> frozenset[str]:
    """The names of the tensors, without a tied output head that is a mere copy of the embedding.

    Many checkpoints store one. To read it would take memory, and change their fingerprint.
    """
    names = frozenset(checkpoint.names)
    heads = {name for name in names if name.endswith(_HEAD)}
    if len(heads) != 1:
        return names
    needed = build_model(checkpoint.config, names - heads, None).tensor_names
    tables = [name for name in needed & names if name.endswith(_TABLES)]
    is_tied = not any(name.endswith(_HEAD) for name in needed)
    return (
        names - heads if is_tied and tables and checkpoint.equal(min(heads), tables[0]) else names
    )


def plan_identity(plan: Model) -> dict[str, str]:
    """The config and the RoPE of a model that has a native plan, on any backend."""
    return {"config": digest(json.dumps(plan.settings, sort_keys=True)), "rope": plan.rope}


def config_digest(config: Mapping[str, Any]) -> str:
    """The config of a model without a native plan: all of it, as any field may matter."""
    fields = {name: value for name, value in config.items() if name not in _INCIDENTAL}
    return digest(json.dumps(fields, sort_keys=True, default=str))
