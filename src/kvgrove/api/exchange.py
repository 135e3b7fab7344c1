"""`Context.to_transformers` and `Engine.from_transformers`."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from kvgrove.api.context import Context, context_from_tokens
from kvgrove.api.prompts import resolve_prompt, resolve_prompts
from kvgrove.errors import InvalidRequest
from kvgrove.runtime.imported import hold_imported

if TYPE_CHECKING:
    from kvgrove.api.engine import Engine


def to_transformers(context: Context) -> Any:
    """A copy of the state of every token, as a `DynamicCache`."""
    _require_transformers()
    from kvgrove.api.torch_cache import export_cache

    core = context._engine._core
    tokens = resolve_prompt(core, context).tokens
    with context.pin():
        kv = core.read_kv(tokens, context._scope, 0, len(tokens))
    return export_cache(kv, core.kv.dtype)


def from_transformers(engine: Engine, ids: Any, past: Any) -> Context:
    """`ids` may go on past the cached tokens, as they do after transformers' `generate`."""
    _require_transformers()
    from kvgrove.api.torch_cache import import_cache

    core = engine._core
    core.check_open()
    prompts, _ = resolve_prompts(core, ids)
    if len(prompts) != 1:
        raise InvalidRequest(f"ids must be one sequence, not a batch of {len(prompts)}.")
    tokens = prompts[0].tokens
    core.check_length(len(tokens), "ids")
    kv = import_cache(past, core.kv, len(tokens))
    return context_from_tokens(engine, tokens, hold_imported(core.runtime, core.lane, tokens, kv))


def _require_transformers() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise ImportError(
            "Exchanging state needs torch and transformers: pip install 'kvgrove[torch]'."
        )
