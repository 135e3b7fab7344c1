"""`kvgrove serve`."""

from functools import partial
from typing import Annotated, Any

import typer

from kvgrove.cli.options import EngineFlags, engine_flags
from kvgrove.cli.replica_flags import replica_flags
from kvgrove.cli.replies import template_flags
from kvgrove.cluster.shares import Replicas
from kvgrove.errors import InvalidRequest
from kvgrove.extras import install_hint


@engine_flags(disk_by_default=False)
@replica_flags
@template_flags
def serve(
    flags: EngineFlags,
    replicas: Replicas | None,
    template: dict[str, Any],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")
    ] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY",
            envvar="KVGROVE_API_KEYS",
            help="Accept only this key. Repeat it for more: each has its own part of the cache.",
        ),
    ] = None,
    token: Annotated[
        str,
        typer.Option(
            "--token",
            metavar="TOKEN",
            envvar="KVGROVE_TOKEN",
            show_default=False,
            help="The operator's secret. Without keys it shows cached text, and is random by "
            "default. With several keys it opens /metrics.",
        ),
    ] = "",
    allow_remote: Annotated[
        bool, typer.Option("--allow-remote", help="Listen beyond this machine without a key.")
    ] = False,
    alias: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also answer to this model name. Repeat it for more."),
    ] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, with a live view of the cache at /."""
    try:
        from kvgrove.server import run
    except ModuleNotFoundError:
        message = f"The server needs the 'server' extra. {install_hint('server')}"
        raise InvalidRequest(message) from None
    from kvgrove.server.settings import Settings

    keys, aliases = tuple(api_key or ()), tuple(alias or ())
    settings = Settings(host, keys, allow_remote, aliases, token=token, template_keywords=template)
    announce = partial(typer.echo, err=True)
    if replicas is None:
        run.serve(flags.load, settings, port, announce)
    else:
        from kvgrove.cluster.serve.run import serve_replicas

        serve_replicas(flags.model, flags.keywords, replicas, settings, port, announce)
