"""What cached state is valid for. A name or a path is never part of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from blake3 import blake3


def digest(*fields: str | bytes) -> str:
    """Hash the fields to hex. Each is length-prefixed, so ("ab", "c") is not ("a", "bc")."""
    hasher = blake3()
    for field in fields:
        data = field.encode(errors="surrogatepass") if isinstance(field, str) else field
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


@dataclass(frozen=True)
class Fingerprint:
    """Engines with equal fingerprints compute equal bits from equal tokens.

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
        return digest("model", *(field for part in self.model.items() for field in part))

    @cached_property
    def digest(self) -> str:
        return digest("fingerprint", self.model_digest, self.arithmetic)

    def differences(self, other: "Fingerprint") -> list[str]:
        """Name the parts of the model that differ. Arithmetic is not one of them."""
        parts = sorted({*self.model, *other.model})
        return [part for part in parts if self.model.get(part) != other.model.get(part)]
