from functools import partial

import pytest

from tests.support.backends import DEVICE
from tests.support.families import float32_model


def pytest_collection_modifyitems(config, items):
    if not DEVICE.startswith("cuda"):
        config.hook.pytest_deselected(items=[i for i in items if i.path.name == "test_gpu.py"])
        items[:] = [item for item in items if item.path.name != "test_gpu.py"]


@pytest.fixture
def torch_engine(new_engine):
    """Like `new_engine`, on the transformers backend, in float32."""
    return partial(new_engine, backend="transformers", device=DEVICE, precision="portable")


@pytest.fixture
def model(tiny_folder):
    """The caller's own copy of the tiny Llama."""
    return float32_model(tiny_folder).to(DEVICE)


@pytest.fixture(scope="session")
def tokenizer(tiny_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_folder)
