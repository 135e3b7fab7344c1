"""The fingerprint: a hash of all that decides a model's logits, and never of a name or a path."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from blake3 import blake3

# Stamped on stored files. Raise it when a model's fingerprint changes for any cause but arithmetic:
# a file with a lower stamp then gives its tokens, and is not taken for another model's.
IDENTITY_VERSION = 2


def digest(*fields: str | bytes) -> str:
    """Hash the fields to hex. Each is length-prefixed, so ("ab", "c") is not ("a", "bc")."""
    hasher = blake3()
    for each in fields:
        data = each.encode(errors="surrogatepass") if isinstance(each, str) else each
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


@dataclass(frozen=True)
class Fingerprint:
    """A model's identity: engines with equal ones compute equal bits from equal tokens.

    `model` maps each part of the model (weights, tokenizer, config, rope, layers) to a short
    string. `arithmetic` names the kernel family, its version and the KV type.
    """

    model: Mapping[str, str]
    arithmetic: str

    def __post_init__(self) -> None:
        # The digests are cached, so the caller's mapping must not be able to change ours.
        object.__setattr__(self, "model", dict(sorted(self.model.items())))

    def __hash__(self) -> int:
        return hash(self.digest)

    @cached_property
    def model_digest(self) -> str:
        """Equal for the same model under any arithmetic."""
        return digest("model", *(text for part in self.model.items() for text in part))

    @cached_property
    def digest(self) -> str:
        return digest("fingerprint", self.model_digest, self.arithmetic)

    def with_parts(self, parts: Mapping[str, str]) -> "Fingerprint":
        return replace(self, model={**self.model, **parts})

    def differences(self, other: "Fingerprint") -> list[str]:
        """Name the parts of the model that differ. Arithmetic is not one of them."""
        parts = sorted({*self.model, *other.model})
        return [part for part in parts if self.model.get(part) != other.model.get(part)]
