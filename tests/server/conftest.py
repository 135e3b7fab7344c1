import contextlib

import pytest

import kvgrove
from tests.support.server import serving


@pytest.fixture
def new_server(new_engine):
    """`new_server(engine=None, **settings)` serves until the test ends."""
    with contextlib.ExitStack() as servers:
        yield lambda engine=None, **settings: servers.enter_context(
            serving(engine or new_engine(), **settings)
        )


@pytest.fixture(scope="session")
def shared_server(tiny_folder):
    with kvgrove.load(tiny_folder, threads=1) as engine, serving(engine) as served:
        yield served


@pytest.fixture
def server(shared_server):
    """A server with the default settings and an empty cache."""
    shared_server.engine.clear()
    return shared_server


@pytest.fixture
def client(server):
    return server.openai()
