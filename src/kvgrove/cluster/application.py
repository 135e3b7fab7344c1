"""The Serve application, for `import_path: kvgrove.cluster.application:build` in a config file."""

import inspect
from collections.abc import Mapping
from typing import Any

from kvgrove import load
from kvgrove.checks import flag, refuse, whole_number
from kvgrove.cluster.serve.deployments import bind_engines, bind_front
from kvgrove.cluster.shares import needs_of_each, threads_of_each
from kvgrove.errors import InvalidRequest
from kvgrove.server.settings import Limits, Settings
from kvgrove.tiers.valkey.address import refuse_password

__all__ = ["build"]

_OWN = ("replicas", "aliases", "allow_remote", "queue")


def build(arguments: Mapping[str, Any]) -> Any:
    """Takes `model`, `replicas`, `aliases`, `allow_remote`, `queue` and the keywords of `load`."""
    known = [*_OWN, *inspect.signature(load).parameters]
    if unknown := [name for name in arguments if name not in known]:
        raise InvalidRequest(
            f"There is no argument '{unknown[0]}'. There are: {', '.join(known)}. "
            "Keys go in the environment variable KVGROVE_API_KEYS."
        )
    keywords = {name: value for name, value in arguments.items() if name not in _OWN}
    model, aliases = keywords.pop("model", None), arguments.get("aliases", [])
    if not isinstance(model, str):
        raise refuse("model", model, "a hub name, or a folder or GGUF file that every node has")
    if not isinstance(aliases, list) or not all(isinstance(alias, str) for alias in aliases):
        raise refuse("aliases", aliases, "a list of names")
    refuse_password(keywords.get("cache_url"), "Ray logs an application's arguments")
    replicas = whole_number("replicas", arguments.get("replicas", 1), 1)
    settings = Settings(
        allow_remote=flag("allow_remote", arguments.get("allow_remote", False)),
        aliases=tuple(aliases),
        limits=Limits(queue=whole_number("queue", arguments.get("queue", Limits.queue), 1)),
    )
    threads = threads_of_each(keywords, replicas, one_machine=False)
    needs = needs_of_each(keywords, threads, one_machine=False)
    return bind_front(bind_engines(model, keywords, replicas, needs, settings), settings)
