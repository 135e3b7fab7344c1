"""Start a private Ray that calls out to nothing, or join the user's, and leave nothing behind."""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from kvgrove.errors import Error, InvalidRequest
from kvgrove.extras import install_hint

RAY_VERSION = "2.61.0"  # Another may call out in other ways, and lack the private names used here.
_PACKAGES = ("ray", "grpc", "fastapi", "uvicorn", "prometheus_client")

# Ray reads these when it is imported, here and in each process that it starts.
_ALWAYS = {
    # Otherwise Ray opens a socket toward a public DNS server, to learn this machine's address.
    # A driver that joins a cluster has no need of it: it takes its node's address from the head.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",  # It would ask a Prometheus on port 9090.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, each worker would install packages.
}
_PRIVATE = {
    "RAY_AUTH_MODE": "token",  # Or any user of this machine could run code through Ray's ports.
    "RAY_REDIS_ADDRESS": None,
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # Workers see the GPUs that this process sees.
    # Ray would post each event, with its token, to whatever listens on the dashboard's port.
    "RAY_event_log_reporter_enabled": "0",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "1000000000",
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve warns of its own use of Ray.
    "RAY_worker_niceness": "0",  # Ray's 15 lets every other process starve the engines.
    "RAY_enable_metrics_collection": "0",
    # Workers that start ahead of time lack the user's HOME, so none would be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_LONGEST_TEMPORARY_FOLDER = 18  # Ray puts sockets far below it, and their paths end at 107 bytes.


def check_installed() -> None:
    if not all(map(find_spec, _PACKAGES)) or version("ray") != RAY_VERSION:
        raise InvalidRequest(
            f"--replicas needs the 'cluster' extra, with its Ray {RAY_VERSION}. "
            f"{install_hint('cluster')}"
        )


@contextlib.contextmanager
def ray_session(address: str | None, *, cpus: int) -> Iterator[None]:
    """Connect to the Ray at `address`, or else to a new one on loopback that offers `cpus`.

    Import Ray only inside the block. A process can have one session. Inside, SIGTERM raises
    SystemExit, so that the block is left in good order.
    """
    check_installed()
    if address is not None and address != "auto":
        _check_reachable(address)
    if "ray" in sys.modules:
        raise Error("Ray was imported before kvgrove could turn off its calls to other hosts.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(_environment(_ALWAYS))
        stack.enter_context(_handling(signal.SIGTERM, _exit))
        try:
            if address is None:
                _start(stack, cpus)
            else:
                _join(stack, address)
        except SystemExit as end:  # Ray's handler gives the signal's bare number.
            sys.exit(128 + signal.SIGTERM if end.code == signal.SIGTERM else end.code)
        stack.enter_context(_handling(signal.SIGTERM, _exit))  # Ray has put in its own.
        yield


def _start(stack: contextlib.ExitStack, cpus: int) -> None:
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
    folder = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="kvgrove-", dir=parent, ignore_cleanup_errors=True)
    )
    stack.enter_context(_environment({**_PRIVATE, "RAY_AUTH_TOKEN": secrets.token_hex(32)}))
    import ray

    _hide_command_line()
    stack.callback(_stop, set(psutil.Process().children(recursive=True)))
    # Without this file in its HOME, Ray's head asks the cloud's metadata servers where it runs.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
    users_home = str(Path.home())
    home = {"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}  # For `pip install --user`.
    with _environment(home), _children_deaf_to_sigterm():
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # Ray would ask a metadata server about one.
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": {"HOME": users_home}},
            _temp_dir=f"{folder}/r",  # Ray opens this one to all users.
        )


def _stop(not_ours: set[Any]) -> None:
    """Shut Ray down, and kill its children's children, which would follow only seconds later."""
    import ray

    with _handling(signal.SIGINT, signal.SIG_IGN), _handling(signal.SIGTERM, signal.SIG_IGN):
        ours = set(psutil.Process().children(recursive=True)) - not_ours
        if node := ray._private.worker._global_node:  # It would wait for each to heed SIGTERM.
            kill = node.kill_all_processes
            node.kill_all_processes = lambda **how: kill(**how | {"allow_graceful": False})
        ray.shutdown(wait_for_processes=True)
        for process in ours:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(ours, timeout=1)


def _join(stack: contextlib.ExitStack, address: str) -> None:
    import ray

    if address == "auto":
        address = _find_address()
        _check_reachable(address)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        # A terminal that closes would leave the replicas on the cluster.
        stack.enter_context(_handling(signal.SIGHUP, _terminate))
    _hide_command_line()
    stack.callback(ray.shutdown)
    try:
        # With `log_to_driver`, Serve would print the output of everyone's jobs.
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise InvalidRequest(
            f"Cannot join the Ray at {address}: {error.__cause__ or error} "
            "Run this command on one of its machines, with the same version of Ray."
        ) from None


def _hide_command_line() -> None:
    """The head stores and shows that of each job, and it may hold keys and a password."""
    import ray

    ray._private.utils.get_entrypoint_name = lambda: "kvgrove"


def _find_address() -> str:
    from ray._private.services import canonicalize_bootstrap_address

    with contextlib.suppress(ConnectionError, ValueError):
        if address := canonicalize_bootstrap_address("auto"):
            return str(address)
    raise InvalidRequest(
        "--ray-address auto finds no Ray, on this machine or in RAY_ADDRESS. Run the command on "
        "one of your cluster's machines, or leave out --ray-address to use this one alone."
    )


def _check_reachable(address: str) -> None:
    """Refuse an address where nothing listens. Ray itself would try for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port and parts.netloc == address) or "@" in address:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise InvalidRequest(
            f"--ray-address takes the HOST:PORT of Ray's head, or auto, not '{address}'."
        ) from None
    except OSError as error:
        raise InvalidRequest(
            f"No Ray answers at {address}: {error.strerror or error}. Start one there, or leave "
            "out --ray-address to use this machine alone."
        ) from None


def _terminate(number: int, frame: object) -> None:
    signal.raise_signal(signal.SIGTERM)


def _exit(number: int, frame: object) -> None:
    sys.exit(128 + number)


@contextlib.contextmanager
def _handling(number: int, handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before or signal.SIG_DFL)


@contextlib.contextmanager
def _children_deaf_to_sigterm() -> Iterator[None]:
    """systemd and `timeout` signal all processes at once. The command needs Ray to the last."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _environment(values: Mapping[str, str | None]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    _set_environment(values)
    try:
        yield
    finally:
        _set_environment(before)


def _set_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
