import contextlib

import pytest

import kvgrove
from tests.support import chats
from tests.support.fronts import fronting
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


@pytest.fixture(params=["single", "replicas"])
def either_server(request):
    """`either_server(new_engine, **settings)` is one server, and then a front of two replicas."""
    with contextlib.ExitStack() as servers:

        def start(new_engine, **settings):
            if request.param == "single":
                return servers.enter_context(serving(new_engine(), **settings))
            return servers.enter_context(fronting([new_engine(), new_engine()], **settings))[0]

        yield start


@pytest.fixture
def tool_server(either_server, chat_engine):
    """Either server, with a model that thinks and calls tools."""
    return either_server(lambda: chat_engine("tagged"))


@pytest.fixture
def model_says(monkeypatch):
    """Sets the model's reply. Returns the list of the prompts that the model has been given."""
    prompts, replies = [], []

    def say(text):
        if not replies:
            chats.script(monkeypatch, lambda prompt: prompts.append(prompt) or replies[-1])
        replies.append(text)
        return prompts

    return say
