"""The replicas and the front as deployments of Ray Serve, and the calls between them."""

import asyncio
import contextlib
import ipaddress
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayActorError
from ray.serve._private import replica as serve_replica
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import DeploymentUnavailableError

from kvgrove import frontend
from kvgrove.cluster.serve.fleet import ReplicaLost
from kvgrove.cluster.serve.front import Front
from kvgrove.cluster.serve.replica import Facts, Relayed, Replica, ReplicaRequest, without_secrets
from kvgrove.cluster.serve.router import NamedReplicaRouter
from kvgrove.cluster.shares import load_replica
from kvgrove.errors import InvalidRequest
from kvgrove.server.auth import check_settings
from kvgrove.server.run import keep_prompts_out_of_the_log
from kvgrove.server.settings import Settings
from kvgrove.tiers.valkey.address import given_or_ambient

QUIET = {"log_level": "ERROR", "enable_access_log": False}
_NO_LIMIT = 1_000_000  # The front keeps the queue. Serve's limit of 5 would starve the batches.
_ROLL_CALL_SECONDS = 5


def bind_engines(
    model: str,
    keywords: Mapping[str, Any],
    replicas: int,
    needs: Mapping[str, int],
    settings: Settings,
) -> Any:
    deployment = serve.deployment(
        EngineDeployment,
        name="Engines",
        num_replicas=replicas,
        ray_actor_options=dict(needs),
        max_ongoing_requests=_NO_LIMIT,
        max_constructor_retry_count=2,
        health_check_period_s=1,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=2 * settings.limits.drain_seconds,
        request_router_config=RequestRouterConfig(request_router_class=NamedReplicaRouter),
        logging_config=QUIET,
    )
    return deployment.bind(model, dict(keywords), needs["num_cpus"], without_secrets(settings))


def bind_front(engines: Any, settings: Settings) -> Any:
    deployment = serve.deployment(
        serve.ingress()(FrontDeployment),
        name="Front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_NO_LIMIT,
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=settings.limits.drain_seconds,
        logging_config=QUIET,
    )
    return deployment.bind(engines, settings)


class EngineDeployment:
    def __init__(
        self, model: str, keywords: Mapping[str, Any], threads: int, settings: Settings
    ) -> None:
        _listen_as_the_node_does()
        keep_prompts_out_of_the_log()
        self._closing = contextlib.ExitStack()
        keywords = {**keywords, "cache_url": given_or_ambient(keywords.get("cache_url"))}
        engine = self._closing.enter_context(load_replica(model, keywords, threads))
        own_id = serve.get_replica_context().replica_id.unique_id
        self._replica = Replica(engine, settings, own_id)

    async def describe(self) -> Facts:
        return self._replica.facts

    async def answer(
        self, replica_id: str, relayed: ReplicaRequest
    ) -> AsyncGenerator[list[Relayed] | None, None]:
        if replica_id != self._replica.facts.id:
            yield None
            return
        async with contextlib.aclosing(self._replica.answer(relayed)) as batches:
            async for batch in batches:
                yield batch

    async def check_health(self) -> None:
        frontend.check_open(self._replica.service.engine)

    def __del__(self) -> None:
        """Serve calls this when it stops the replica. It flushes the tiers."""
        self._closing.close()


class FrontDeployment:
    def __init__(self, engines: Any, settings: Settings) -> None:
        _listen_as_the_node_does()
        if serve.get_replica_context().world_size > 1:
            raise InvalidRequest(
                "'Front' keeps the limits and the stored responses, so there can be only one. "
                "Set the number of engines with the argument 'replicas'."
            )
        # Not an argument: Ray stores those, and shows them to whoever asks for the config.
        keys = tuple(os.environ.get("KVGROVE_API_KEYS", "").split())
        token = os.environ.get("KVGROVE_TOKEN", "")
        if not (keys or settings.allow_remote):
            raise InvalidRequest(
                "Whoever reaches Serve's port could use the model and probe the cache. "
                "Set KVGROVE_API_KEYS, or the argument 'allow_remote: true' if you mean that."
            )
        settings = replace(settings, api_keys=keys, token=token)
        check_settings(settings)
        self._front = Front(ServeTransport(engines), settings)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._front.create_app()


class ServeTransport:
    def __init__(self, engines: Any) -> None:
        self._engines = engines
        self._answer = engines.options(method_name="answer", stream=True)

    async def describe(self) -> Sequence[Facts] | None:
        try:
            answers = await self._engines.broadcast("describe").results_async(
                timeout_s=_ROLL_CALL_SECONDS, return_exceptions=True
            )
        except DeploymentUnavailableError:
            return []
        except TimeoutError:  # One hangs. Serve's health check will end it.
            return None
        return [answer for answer in answers if isinstance(answer, Facts)]

    async def ask(
        self, replica_id: str, relayed: ReplicaRequest
    ) -> AsyncGenerator[list[Relayed], None]:
        batches = self._answer.remote(replica_id, relayed)
        try:
            async for batch in batches:
                if batch is None:
                    raise ReplicaLost
                yield batch
        except (RayActorError, DeploymentUnavailableError):
            raise ReplicaLost from None
        except (asyncio.CancelledError, GeneratorExit):
            batches.cancel()
            raise


def _listen_as_the_node_does() -> None:
    """Serve gives each replica a port on all interfaces, even on a node that keeps to loopback.

    It has no setting for that. The port opens after the constructor, which calls this.
    """
    node = ray.util.get_node_ip_address()
    with contextlib.suppress(ValueError):  # A node may have a name instead.
        if ipaddress.ip_address(node).is_loopback:
            add_port, host = (
                serve_replica.add_port_to_grpc_server,
                f"[{node}]" if ":" in node else node,
            )
            serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{host}:0")
