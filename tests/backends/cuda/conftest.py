"""The same tests run on a card, if KVGROVE_TEST_DEVICE names one, and else in the interpreter."""

import pytest

from tests.support import cards
from tests.support.backends import DEVICE
from tests.support.tiny import write_tiny


@pytest.fixture(scope="session")
def card_folder(tmp_path_factory):
    """On a card it has the heads of real models. In the interpreter it is as small as can be."""

    def soften(weights):  # So wide a model would else attend to one token, and magnify rounding.
        weights |= {name: each / 2 for name, each in weights.items() if each.ndim == 2}

    large = {"hidden": 256, "intermediate": 320, "heads": 8, "head_dim": 128, "edit": soften}
    options = large if cards.ON_CARD else {"layers": 1, "kv_heads": 1}
    return write_tiny(tmp_path_factory.mktemp("card"), **options)


@pytest.fixture
def card_engine(new_engine, card_folder, monkeypatch):
    """Like `new_engine`, on the CUDA backend."""
    if not cards.ON_CARD:
        cards.use_interpreter(monkeypatch)
    cards.skip_check(monkeypatch)

    def load(folder=None, **keywords):
        device = DEVICE if cards.ON_CARD else "cuda"
        memory = "256MB" if cards.ON_CARD else "4MB"
        keywords = {"backend": "native", "device": device, "memory": memory, **keywords}
        engine = new_engine(folder or card_folder, **keywords)
        # A slot that nothing has written must never count.
        engine._instance.model._arena.bytes.fill_(255)
        return engine

    return load
