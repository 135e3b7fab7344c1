import pytest

from tests.support.families import float32_model


@pytest.fixture
def model(tiny_folder):
    """The caller's own copy of the tiny Llama."""
    return float32_model(tiny_folder)


@pytest.fixture(scope="session")
def tokenizer(tiny_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_folder)
