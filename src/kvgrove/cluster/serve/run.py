"""`kvgrove serve --replicas`: the engines on Ray Serve, and the front in this process."""

import contextlib
import io
import logging
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from kvgrove.cluster.serve.front import Front
from kvgrove.cluster.session import ray_session
from kvgrove.cluster.shares import (
    Replicas,
    load_replica,
    needs_of_each,
    threads_of_each,
    warn_if_crowded,
    with_whole_paths,
)
from kvgrove.errors import Error
from kvgrove.server.auth import check_settings, with_token
from kvgrove.server.run import build_server, listen, serve_until_stopped
from kvgrove.server.settings import Settings

_OUR_ERROR = re.compile(r"^kvgrove\.[\w.]+: (.*)", re.MULTILINE)


def serve_replicas(
    model: str,
    keywords: Mapping[str, Any],
    replicas: Replicas,
    settings: Settings,
    port: int,
    announce: Callable[[str], None],
) -> None:
    """Serve until SIGTERM or SIGINT. Then finish the running requests and stop the replicas."""
    check_settings(settings)
    settings = with_token(settings)
    for secret in ("KVGROVE_API_KEYS", "KVGROVE_TOKEN"):
        os.environ.pop(secret, None)  # Or the processes of a private Ray would inherit it.
    count, is_private = replicas.number, replicas.ray_address is None
    threads = threads_of_each(keywords, count, one_machine=is_private)
    with listen(settings.host, port) as listener, contextlib.ExitStack() as stopping:
        if is_private:
            # A mistake shows before Ray starts, and the model is downloaded only once.
            load_replica(model, keywords, threads).close()
        else:
            settings = replace(settings, aliases=(*settings.aliases, model))
            model, keywords = with_whole_paths(model, keywords)
        with (
            ray_session(replicas.ray_address, cpus=count * threads),
            _deployed(model, keywords, count, is_private, threads, settings, stopping) as front,
        ):
            server = build_server(front, front.create_app())
            name = f"{count} replica{'s' * (count > 1)} of {model}"
            serve_until_stopped(server, listener, name, announce)


@contextlib.contextmanager
def _deployed(
    model: str,
    keywords: Mapping[str, Any],
    replicas: int,
    is_private: bool,
    threads: int,
    settings: Settings,
    stopping: contextlib.ExitStack,
) -> Iterator[Front]:
    import ray
    from ray import serve

    from kvgrove.cluster.serve.deployments import QUIET, ServeTransport, bind_engines

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    needs = needs_of_each(keywords, threads, one_machine=is_private)
    warn_if_crowded(needs, replicas, ray.nodes())
    was_running = _serve_is_running()
    if not was_running:
        serve.start(proxy_location="Disabled", logging_config=QUIET)
    name = f"kvgrove-{secrets.token_hex(4)}"
    engines = bind_engines(model, keywords, replicas, needs, settings)
    handle = None
    try:
        try:
            handle = serve.run(engines, name=name, route_prefix=None)
        except RuntimeError as error:
            deployments = serve.status().applications[name].deployments.values()
            report = "\n".join([str(error), *(deployment.message for deployment in deployments)])
            reason = (_OUR_ERROR.findall(report) or [report])[-1]
            raise Error(f"A replica could not start. {reason}") from None
        yield Front(ServeTransport(handle), settings)
    finally:
        # There Ray reports the end of Serve's controller as a failure.
        stopping.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if handle is not None or not is_private:
            serve.delete(name)  # Each replica flushes its tiers.
        if not is_private and not was_running and not serve.status().applications:
            serve.shutdown()


def _serve_is_running() -> bool:
    import ray

    actors = ray.util.list_named_actors(all_namespaces=True)
    return {"name": "SERVE_CONTROLLER_ACTOR", "namespace": "serve"} in actors
