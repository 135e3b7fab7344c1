"""Fixtures for every test folder: tiny random models, two real ones, and engines on them."""

import contextlib
import os
import sys
import uuid
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import kvgrove
from kvgrove.text.load import read_tokenizer_folder
from tests.support import backends, cards, chats, checks, network
from tests.support.families import write_family
from tests.support.tiny import Tiny, write_tiny

# Libraries read these when imported. The tests download two models and report to nobody.
os.environ.update(
    HF_DATASETS_OFFLINE="1",
    HF_EVALUATE_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
)
# Without a card, Triton interprets its kernels. It reads this when anything first imports it.
os.environ.setdefault("TRITON_INTERPRET", "0" if cards.ON_CARD else "1")
# The models stay where they are when `own_cache_folder` moves the user's cache folder.
_USER_CACHE = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
os.environ.setdefault("HF_HOME", os.path.join(_USER_CACHE, "huggingface"))

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Hypothesis also draws constants from the modules that are loaded. Its examples would then depend
# on which tests a worker ran before.
if hasattr(providers, "_get_local_constants"):
    providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path_factory, monkeypatch):
    """No test, and no process it starts, reads or fills the user's disk tier or store."""
    monkeypatch.delenv("KVGROVE_CACHE_URL", raising=False)
    folder = str(tmp_path_factory.getbasetemp() / uuid.uuid4().hex)
    monkeypatch.setenv("XDG_CACHE_HOME", folder)
    monkeypatch.setenv("WIN_PD_OVERRIDE_LOCAL_APPDATA", folder)  # platformdirs' name on Windows.


@pytest.fixture(scope="module", autouse=True)
def ray_stays_on_loopback(request):
    """A module with `pytestmark = pytest.mark.ray` runs where only loopback can be reached."""
    with contextlib.ExitStack() as stack:
        if request.node.get_closest_marker("ray"):
            if not find_spec("ray"):
                pytest.fail("These tests need the 'cluster' extra.")
            try:
                stack.enter_context(network.only_loopback())
            except network.NoNamespaceError as reason:
                pytest.skip(str(reason))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(**options)` is a folder shared by all tests. To change one, use `write_tiny`."""
    folders = {}

    def folder_for(**options):
        key = repr(Tiny(**options))
        if key not in folders:
            folders[key] = write_tiny(tmp_path_factory.mktemp("tiny"), **options)
        return folders[key]

    return folder_for


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    """family_folder(name, **config fields) is a tiny model's folder, written once."""
    folders = {}

    def folder(family, **fields):
        key = repr((family, fields))
        if key not in folders:
            folders[key] = write_family(tmp_path_factory.mktemp(family), family, **fields)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def tiny_folder(tiny_model):
    return tiny_model()


@pytest.fixture(scope="session")
def tiny_gpt2_folder(tiny_model):
    return tiny_model(family="gpt2", dtype="f32")


def pytest_generate_tests(metafunc):
    if "on_backend" in metafunc.fixturenames and backends.runs_on_all(metafunc.definition):
        metafunc.parametrize("on_backend", ["native", "transformers"], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    backends.mark_slow(items)
    for item in items:
        if sys.platform == "win32" and item.get_closest_marker("posix"):
            item.add_marker(pytest.mark.skip(reason="Windows lacks what it tests."))
        if item.get_closest_marker("ray") and not item.getparent(pytest.Module).get_closest_marker(
            "ray"
        ):
            raise pytest.UsageError(f"{item.nodeid}: mark its whole module with `ray`.")


@pytest.fixture
def on_backend(request, monkeypatch):
    """The keywords of `load` for the backend that a test of the public interface now runs on."""
    if getattr(request, "param", "native") == "native":
        return {}
    backends.use_float64(monkeypatch)
    return {"backend": "transformers", "device": backends.DEVICE}


@pytest.fixture
def assert_same(on_backend):
    """Compares two arrays or replies: bit for bit, but with a tolerance on transformers."""
    is_exact = on_backend.get("backend") != "transformers"
    compare = checks.assert_same_bits if is_exact else backends.assert_nearly_same

    def check(actual, expected):
        if isinstance(expected, kvgrove.Reply):
            checks.assert_same_reply(actual, expected, compare)
        else:
            compare(actual, expected)

    return check


@pytest.fixture
def new_engine(tiny_folder, on_backend):
    """`new_engine(folder=None, **load_keywords)` loads a fresh engine, closed after the test."""
    with contextlib.ExitStack() as engines:

        def load(folder=None, **keywords):
            keywords = {"threads": 1, **on_backend, **keywords}
            return engines.enter_context(kvgrove.load(folder or tiny_folder, **keywords))

        yield load


@pytest.fixture
def engine(new_engine):
    return new_engine()


def _hub_folder(name):
    from huggingface_hub import snapshot_download

    files = ["config", "generation_config", "tokenizer", "tokenizer_config"]
    patterns = ["model.safetensors", *(f"{file}.json" for file in files)]
    return Path(snapshot_download(name, allow_patterns=patterns))


@pytest.fixture(scope="session")
def smollm_folder():
    return _hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2_folder():
    return _hub_folder("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm_tokenizer(smollm_folder):
    return read_tokenizer_folder(smollm_folder)


@pytest.fixture(scope="session")
def gpt2_tokenizer(gpt2_folder):
    return read_tokenizer_folder(gpt2_folder)


@pytest.fixture(scope="session")
def smollm(smollm_folder):
    """Shared by all tests: its cache holds what earlier tests left there."""
    with kvgrove.load(smollm_folder) as shared:
        yield shared


@pytest.fixture(scope="session")
def gpt2(gpt2_folder):
    """Shared by all tests: its cache holds what earlier tests left there."""
    with kvgrove.load(gpt2_folder) as shared:
        yield shared


@pytest.fixture
def chat_engine(new_engine, tmp_path_factory):
    """`chat_engine(style, **tokenizer_config)` loads a tiny model with that chat template."""

    def load(style, **config):
        template = chats.TEMPLATES.get(style, style)
        return new_engine(
            chats.write_chat_model(tmp_path_factory.mktemp("chat"), template, **config)
        )

    return load


@pytest.fixture
def model_says(monkeypatch):
    """`model_says(text)` puts words in a random model's mouth, as far as its grammar allows."""
    texts = []
    chats.script(monkeypatch, lambda prompt: texts[-1])
    return texts.append
