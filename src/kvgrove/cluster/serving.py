"""`kvgrove serve --replicas`: the engines on Ray Serve, and the front in this process."""

import contextlib
import io
import logging
import os
import re
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvgrove.cluster.front import Front
from kvgrove.cluster.session import ray_session
from kvgrove.cluster.shares import load_replica, threads_of_each
from kvgrove.errors import Error
from kvgrove.server.access import check_settings
from kvgrove.server.run import build_server, listen, serve_until_stopped
from kvgrove.server.settings import Settings

_OUR_ERROR = re.compile(r"^kvgrove\.[\w.]+: (.*)", re.MULTILINE)


@dataclass(frozen=True)
class Plan:
    model: str
    keywords: Mapping[str, Any]
    replicas: int
    ray_address: str | None


def serve_replicas(
    plan: Plan, settings: Settings, port: int, announce: Callable[[str], None]
) -> None:
    """Serve until SIGTERM or SIGINT. Then finish the running requests and stop the replicas."""
    check_settings(settings)
    threads = threads_of_each(plan.keywords, plan.replicas, one_machine=plan.ray_address is None)
    with listen(settings.host, port) as listener, contextlib.ExitStack() as stopping:
        if plan.ray_address is None:
            # A mistake shows before Ray starts, and the model is downloaded only once.
            load_replica(plan.model, plan.keywords, threads).close()
        else:
            settings = replace(settings, aliases=(*settings.aliases, plan.model))
            plan = _with_whole_paths(plan)
        with (
            ray_session(plan.ray_address, cpus=plan.replicas * threads),
            _deployed(plan, threads, settings) as front,
        ):
            server = build_server(front, front.create_app())
            name = f"{plan.replicas} replica{'s' * (plan.replicas > 1)} of {plan.model}"
            serve_until_stopped(server, listener, name, announce)
            # There Ray reports the end of Serve's controller as a failure.
            stopping.enter_context(contextlib.redirect_stdout(io.StringIO()))


@contextlib.contextmanager
def _deployed(plan: Plan, threads: int, settings: Settings) -> Iterator[Front]:
    import ray
    from ray import serve

    from kvgrove.cluster.deployments import QUIET, ServeTransport, bind_engines

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    needed, offered = plan.replicas * threads, ray.cluster_resources().get("CPU", 0)
    if needed > offered:
        warnings.warn(
            f"The replicas need {needed} CPUs and the cluster has {offered:g}. Waiting for it to "
            "grow. If it cannot, ask for fewer --replicas or --threads.",
            RuntimeWarning,
            stacklevel=1,
        )
    was_running = _serve_is_running()
    if not was_running:
        serve.start(proxy_location="Disabled", logging_config=QUIET)
    name = f"kvgrove-{secrets.token_hex(4)}"
    engines = bind_engines(plan.model, plan.keywords, plan.replicas, threads, settings)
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
        if handle is not None or plan.ray_address is not None:
            serve.delete(name)  # Each replica flushes its tiers.
        if plan.ray_address is not None and not was_running and not serve.status().applications:
            serve.shutdown()


def _serve_is_running() -> bool:
    import ray

    actors = ray.util.list_named_actors(all_namespaces=True)
    return {"name": "SERVE_CONTROLLER_ACTOR", "namespace": "serve"} in actors


def _with_whole_paths(plan: Plan) -> Plan:
    """The processes of another's Ray have another working folder."""
    keywords = dict(plan.keywords)
    if keywords.get("cache_dir") is not None:
        keywords["cache_dir"] = os.path.abspath(os.path.expanduser(keywords["cache_dir"]))
    model = os.path.abspath(plan.model) if os.path.exists(plan.model) else plan.model
    return replace(plan, model=model, keywords=keywords)
