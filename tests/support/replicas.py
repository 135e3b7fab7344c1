"""`kvgrove serve --replicas` and a Ray of the test's own, each as a process."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checks import wait_until
from tests.support.server import Served, bearer

KVGROVE = [sys.executable, "-m", "kvgrove"]
_HEAD = """
import json, os, sys
from kvgrove.cluster.session import ray_session

with ray_session(None, cpus=int(sys.argv[1])):
    import ray

    print(json.dumps([ray.get_runtime_context().gcs_address, dict(os.environ)]), flush=True)
    for _ in sys.stdin:
        print("Jobs:", [job["Entrypoint"] for job in ray._private.state.jobs()], flush=True)
"""


class Command:
    """A process whose output goes to a file. Leaving the block kills all that it has started."""

    def __init__(self, command, log, environment=None):
        self._log, self._seen = Path(log), set()
        with self._log.open("w") as output:
            self.process = psutil.Popen(
                list(map(str, command)),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**os.environ, **(environment or {})},
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.stdin.close()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, pattern):
        wait_until(lambda: re.search(pattern, self.output) or self.process.poll() is not None, 240)
        found = re.search(pattern, self.output)
        assert found, self.output
        return found

    def family(self):
        """The living among itself and the descendants that this call or an earlier one saw."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen |= {self.process, *self.process.children(recursive=True)}
        return [process for process in self._seen if _lives(process)]

    def engines(self):
        return [one for one in self.family() if re.search("ServeReplica.*Engines", _title(one))]


@contextlib.contextmanager
def own_ray(folder, cpus, prefix=()):
    """Yields the process, the address, and the environment of a process that may join."""
    with Command([*prefix, sys.executable, "-c", _HEAD, cpus], folder / "head.log") as head:
        yield head, *json.loads(head.wait_for(r'(?m)^(\["127.*)\n')[1])
        head.process.stdin.close()
        head.process.wait(60)


def commands_known_to(head):
    """The command lines of its jobs, as a dashboard would show them."""
    head.process.stdin.write(b"\n")
    head.process.stdin.flush()
    return head.wait_for(r"Jobs: (.*)\n")[1]


@contextlib.contextmanager
def client_of(url):
    with httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False) as http:
        yield Served(None, url, http)


def metric(served, name, key=None, **labels):
    """The values of a metric, by replica. The front's own is under None."""
    text = served.http.get("/metrics", headers=bearer(key)).text
    return {
        sample.labels.get("replica"): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"kvgrove_{name}" and labels.items() <= sample.labels.items()
    }


def _lives(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""
