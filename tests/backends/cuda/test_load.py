"""Which backend a card gets, and the errors. The check at load has its tests in tests/selftest."""

import contextlib
import sys

import pytest

import kvgrove
from kvgrove.backends.cpu.load import LoadedOnCpu
from tests.support import cards
from tests.support.checks import assert_same_bits, assert_same_reply
from tests.support.tiny import random_ids

triton = pytest.mark.triton
NATIVE = {"device": "cuda", "backend": "native", "memory": "1MB"}


@pytest.fixture
def host(monkeypatch):
    """`host(**card)` makes the host a card, for loads that run no kernel."""

    def use(**card):
        cards.use_host(monkeypatch, **card)
        cards.skip_check(monkeypatch)

    return use


def test_without_triton_it_says_what_to_install(new_engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "kvgrove.backends.cuda.load", raising=False)
    hint = r"pip install .*\[cuda\]"

    with pytest.raises(kvgrove.InvalidRequest, match=hint):
        new_engine(**NATIVE)
    with pytest.raises(kvgrove.ModelError, match=hint):
        new_engine(device="cuda", quantize="int8")
    monkeypatch.setattr("kvgrove.loading._open_transformers", LoadedOnCpu)
    with pytest.warns(RuntimeWarning, match=f"{hint}.*transformers backend"):
        new_engine(device="cuda")


@triton
def test_an_old_triton_is_named(new_engine, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.5.1")
    with pytest.raises(kvgrove.ModelError, match=r"Triton 3\.5\.1 is too old"):
        new_engine(**NATIVE)


@pytest.mark.parametrize(
    ("build", "cards_found", "named"),
    [(None, 0, "without CUDA"), ("13.0", 0, "nvidia-smi"), ("13.0", 1, "sm_75.*sm_80")],
)
def test_a_missing_driver_or_an_old_card_is_named(monkeypatch, build, cards_found, named):
    from types import SimpleNamespace

    import torch

    from kvgrove.backends.cuda.card import Card

    turing = SimpleNamespace(name="T4", major=7, minor=5)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cards_found > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards_found)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: turing)
    with pytest.raises(kvgrove.Error, match=named):
        Card("cuda:0")


@triton
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_default_is_native_and_takes_what_the_card_has_free(new_engine, host):
    host(architecture=86, free_bytes=64 << 20)
    engine = new_engine(device="cuda")

    assert (engine.kernels, engine.stats().memory_limit) == ("cuda sm_86", 32 << 20)
    with pytest.raises(kvgrove.Error, match="has room for 33,554,432"):
        new_engine(**{**NATIVE, "memory": "1GB"})


@triton
def test_the_fingerprint_names_the_architecture(new_engine, host):
    found = set()
    for architecture in (80, 90, 90):
        host(architecture=architecture)
        found.add(new_engine(**NATIVE).fingerprint)

    assert len(found) == 2


@triton
def test_a_model_too_large_for_the_card_says_so(new_engine, host):
    host(free_bytes=1000)
    with pytest.raises(kvgrove.ModelError, match=r"too large for the card.*quantize"):
        new_engine(**NATIVE)


@triton
def test_an_engine_outlives_a_full_card(card_engine, monkeypatch):
    import torch

    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    engine, prompt = card_engine(), random_ids(9)
    with monkeypatch.context() as patch:
        patch.setattr("kvgrove.backends.cuda.kernels.attention.attend", full)
        with pytest.raises(kvgrove.Error, match=r"no memory left for a step.*still works"):
            engine.logits(prompt)

    assert_same_bits(engine.logits(prompt), card_engine().logits(prompt))


@triton
def test_a_lost_card_is_not_said_to_work(card_engine, monkeypatch):
    def illegal(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nAdvice.")

    engine = card_engine()
    monkeypatch.setattr("kvgrove.backends.cuda.kernels.attention.attend", illegal)
    with pytest.raises(kvgrove.Error, match="still works"):
        engine.logits([5, 6])

    monkeypatch.setattr(engine._instance.model._card, "mark", illegal)  # As every later call does.
    with pytest.raises(kvgrove.Error, match=r"illegal memory access.*Restart") as lost:
        engine.logits([5, 6])
    assert "still works" not in str(lost.value)


@triton
def test_a_step_whose_capture_fails_runs_without_a_graph(card_engine, monkeypatch):
    import torch

    engine, options = card_engine(speculate=False), {"max_tokens": 4, "ignore_eos": True}
    expected, card = card_engine().generate([5, 6], **options), engine._instance.model._card
    capture = card.capture

    def disturbed():
        with contextlib.suppress(RuntimeError):
            if cards.ON_CARD:
                torch.cuda.synchronize()  # It ends the capture, as it would from another thread.
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    monkeypatch.setattr(card, "capture", lambda work: capture(disturbed))
    with pytest.warns(RuntimeWarning, match="graph could not be captured"):
        assert_same_reply(engine.generate([5, 6], **options), expected)
