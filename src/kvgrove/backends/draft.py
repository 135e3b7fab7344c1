"""Opens the weights of a draft model, and checks that it suits the model that it drafts for."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvgrove.backends.base import LoadedModel, LoadOptions
from kvgrove.backends.cpu.load import LoadedOnCpu
from kvgrove.backends.native import LoadedNatively
from kvgrove.checks import refuse
from kvgrove.errors import InvalidRequest, ModelError


def check_draft_name(name: Any) -> None:
    if name is not None and (not isinstance(name, str | os.PathLike) or name == ""):
        raise refuse("draft", name, "a hub name, a folder or a GGUF file")


def open_draft(
    name: str | os.PathLike[str],
    model: LoadedModel,
    options: LoadOptions,
    open_natively: Callable[[LoadOptions], LoadedModel],
) -> LoadedModel:
    """The drafter's weights, on the device of `model`, which was loaded with `options`."""
    subject = f"draft={os.fspath(name)!r}"
    if not isinstance(model, LoadedNatively):
        raise InvalidRequest(
            f"{subject} needs the native backend, but the model runs on the transformers backend. "
            "Leave draft out."
        )
    # The drafter's numbers never reach a reply, so only its speed matters.
    quantize = "int8" if isinstance(model, LoadedOnCpu) else None
    options = replace(options, context_size=None, rope_scaling=None, tokenizer=None, revision=None)
    options = replace(options, portable=False, quantize=quantize)
    try:
        try:
            drafter = open_natively(options)
        except InvalidRequest:  # It is quantised already. Any other cause is raised again.
            drafter = open_natively(replace(options, quantize=None))
    except ModelError as error:
        raise ModelError(f"{subject} cannot be loaded. {error}") from error
    if not drafter.tokenizer.has_same_tokens(model.tokenizer):
        raise ModelError(
            f"{subject} has other tokens than the model, so it cannot draft for it. Choose a "
            "smaller model with the same tokenizer, or leave draft out."
        )
    if isinstance(model, LoadedOnCpu) and isinstance(drafter, LoadedOnCpu):
        model.mapped_bytes += drafter.mapped_bytes
    return drafter
