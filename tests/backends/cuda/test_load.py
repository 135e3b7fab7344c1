"""Which backend a card gets, the check at load, and the errors."""

import pytest

import kvgrove
from kvgrove.backends import cuda
from tests.support import cards
from tests.support.checks import assert_same_bits
from tests.support.tiny import random_ids

triton = pytest.mark.triton
NATIVE = {"device": "cuda", "backend": "native", "memory": "1MB"}


@pytest.fixture
def fallback(monkeypatch):
    """The transformers backend, on the CPU whatever is asked."""
    from dataclasses import replace

    from kvgrove import loading

    on_any = loading._open_transformers
    monkeypatch.setattr(
        loading,
        "_open_transformers",
        lambda model, given: on_any(model, replace(given, device=None)),
    )


@pytest.fixture
def host(monkeypatch):
    """`host(**card)` makes the host a card, for loads that run no kernel."""

    def use(**card):
        cards.use_host(monkeypatch, **card)
        cards.skip_trial(monkeypatch)

    return use


def test_auto_takes_no_untried_kernel(new_engine, fallback, monkeypatch):
    monkeypatch.setattr(cuda, "TRIED", frozenset())
    with pytest.warns(RuntimeWarning, match="never run.*backend='native'.*transformers backend"):
        assert not new_engine(device="cuda").exact
    with pytest.raises(kvgrove.ModelError, match="backend='native'"):
        new_engine(device="cuda", quantize="int8")


def test_without_triton_it_says_what_to_install(new_engine, monkeypatch):
    monkeypatch.setattr("kvgrove.loading.find_spec", lambda name: name != "triton")
    with pytest.raises(kvgrove.InvalidRequest, match=r"pip install .*\[cuda\]"):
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
@pytest.mark.filterwarnings("ignore:The native backend is untried")
def test_native_warns_and_takes_what_the_card_has_free(new_engine, host, monkeypatch):
    host(architecture=86, free_bytes=64 << 20)
    monkeypatch.setattr(cuda, "TRIED", frozenset())
    with pytest.warns(RuntimeWarning, match="untried on sm_86") as caught:
        engine = new_engine(device="cuda", backend="native")

    assert caught[0].filename.endswith("conftest.py")
    assert (engine.kernels, engine.stats().memory_limit) == ("cuda sm_86", 32 << 20)
    with pytest.raises(kvgrove.Error, match="has room for 33,554,432"):
        new_engine(**{**NATIVE, "memory": "1GB"})


@triton
@pytest.mark.filterwarnings("ignore:The native backend is untried")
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
def test_auto_takes_a_tried_card_unless_the_trial_fails(new_engine, host, fallback, monkeypatch):
    host()
    monkeypatch.setattr(cuda, "TRIED", frozenset([90]))
    assert new_engine(device="cuda", memory="1MB").kernels == "cuda sm_90"

    monkeypatch.setattr("kvgrove.backends.cuda.trial.wrong_part", lambda _: "a sum")
    with pytest.warns(RuntimeWarning, match="wrong numbers for a sum.*transformers backend"):
        assert not new_engine(device="cuda").exact
    with pytest.raises(kvgrove.ModelError, match="wrong numbers for a sum"):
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
@pytest.mark.slow
def test_the_trial_passes_and_catches_faults(new_engine, tiny_model, monkeypatch):
    """On a card, this fails if tiles disagree, so that every engine there has only one."""
    if not cards.ON_CARD:
        cards.use_interpreter(monkeypatch)
        monkeypatch.setattr("kvgrove.backends.cuda.trial._LENGTH", 20)
    from kvgrove.backends.cuda import program, trial

    folder, linear = tiny_model(layers=1, kv_heads=1), program.linear
    with pytest.warns(RuntimeWarning) as caught:
        models = [new_engine(folder, quantize=q, **NATIVE)._instance.model for q in (None, "int4")]
    assert not [str(each.message) for each in caught if "other bits" in str(each.message)]

    def by_tile(x, out, rows, gate, up, finish, tile, *rest):
        linear(x, out, rows, gate, up, finish._replace(scale=1 + tile.rows / 9999), tile, *rest)

    monkeypatch.setattr(program, "linear", by_tile)
    with pytest.warns(RuntimeWarning) as caught:
        uniform = new_engine(folder, **NATIVE)._instance.model
    assert any("one tile for all steps" in str(each.message) for each in caught)
    assert uniform.arithmetic != models[0].arithmetic

    monkeypatch.setattr(trial, "dequantize", lambda *given, old=trial.dequantize: -old(*given))
    assert "a product with Q" in trial.wrong_part(models[1]._shared)
    monkeypatch.setattr(program.attention, "attend", lambda op, q, pool, out, *_: out.zero_())
    assert trial.wrong_part(models[0]._shared) == "a small Llama"
