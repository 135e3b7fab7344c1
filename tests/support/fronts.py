"""The front of a service with its replicas in this process: all of it but Ray."""

import asyncio
import contextlib
import pickle

from kvgrove.cluster.serve.fleet import ReplicaLost
from kvgrove.cluster.serve.front import Front
from kvgrove.cluster.serve.replica import Replica, without_secrets
from kvgrove.server.run import build_server
from tests.support.server import listening, settings_of


class LocalTransport:
    """To take a replica out of `replicas` is to kill it."""

    def __init__(self, settings):
        self.replicas, self.questions, self._settings = {}, [], settings

    def add(self, name, engine):
        self.replicas[name] = Replica(engine, without_secrets(self._settings), name)

    async def describe(self):
        return [replica.facts for replica in list(self.replicas.values())]

    async def ask(self, replica_id, question):
        self.questions.append((replica_id, question))
        if replica_id not in self.replicas:
            raise ReplicaLost
        batches = self.replicas[replica_id].answer(pickle.loads(pickle.dumps(question)))
        while True:
            waiting = asyncio.ensure_future(anext(batches, None))
            try:
                while not waiting.done() and replica_id in self.replicas:
                    await asyncio.wait([waiting], timeout=0.01)
                if replica_id not in self.replicas:
                    raise ReplicaLost
                if waiting.result() is None:
                    return
                yield pickle.loads(pickle.dumps(waiting.result()))
            except BaseException:
                waiting.cancel()
                await asyncio.wait([waiting])
                await batches.aclose()
                raise


@contextlib.contextmanager
def fronting(engines, **settings):
    """Yields the server and its transport. The replicas are called "0", "1" and so on."""
    settings = settings_of(**settings)
    transport = LocalTransport(settings)
    for number, engine in enumerate(engines):
        transport.add(str(number), engine)
    front = Front(transport, settings)
    with listening(front, build_server(front, front.create_app())) as served:
        yield served, transport
