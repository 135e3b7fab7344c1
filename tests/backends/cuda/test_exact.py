"""A hit, a chunk, a batch, a graph or a restore changes no bit on the CUDA backend."""

import numpy as np
import pytest

from tests.support.cards import LENGTH, ON_CARD, assert_near
from tests.support.checks import assert_same_bits, assert_same_reply, work
from tests.support.steps import Steps
from tests.support.tiny import random_ids

pytestmark = pytest.mark.triton

PROMPT = random_ids(LENGTH)
SHORT = PROMPT if ON_CARD else PROMPT[:35]
SAMPLED = {"temperature": 1, "seed": 3, "ignore_eos": True, "max_tokens": 40 if ON_CARD else 3}


def test_the_logits_are_near_those_of_the_cpu(card_engine, card_folder, new_engine):
    engine = card_engine()

    assert engine.exact
    assert engine.kernels.startswith("cuda sm_")
    assert_near(*(e.logits(PROMPT, last=LENGTH) for e in (engine, new_engine(card_folder))))


def test_cold_and_warm(card_engine):
    cold, engine = card_engine().logits(PROMPT), card_engine()
    engine.logits([*PROMPT[:-3], 7, 8])

    with work(engine) as fork:
        assert_same_bits(engine.logits(PROMPT), cold)
    with work(engine) as hit:
        assert_same_bits(engine.logits(PROMPT), cold)

    assert (fork.computed, hit.computed) == (3, 1)


@pytest.mark.parametrize("chunks", [[1, 7], [23, 64], [100, 257]] if ON_CARD else [[37]], ids=str)
def test_any_chunk_size(card_engine, chunks):
    whole = card_engine().logits(PROMPT, last=LENGTH)
    for chunk in chunks:
        engine = card_engine(chunk_size=chunk)
        steps = Steps(engine)

        assert_same_bits(engine.logits(PROMPT, last=LENGTH), whole)
        assert max(steps.sizes) == chunk


@pytest.mark.parametrize(
    "off",
    [None, *(pytest.param(n, marks=pytest.mark.slow) for n in ("shares_reads", "uses_graphs"))],
)
def test_alone_and_among_forks(card_engine, off):
    count = 300 if ON_CARD else 6
    cuts = [LENGTH - 1, LENGTH // 2]  # Forks at two depths.
    forks = [[*PROMPT[: cuts[fork % 2]], 447 - fork] for fork in range(count)]
    engine, alone = card_engine(speculate=False), card_engine(speculate=False)
    if off:
        setattr(engine._instance.backend, off, False)
    engine.logits(PROMPT)
    steps = Steps(engine)

    with work(engine) as counts:
        replies = engine.generate(forks, **SAMPLED)

    assert max(steps.sizes) >= count
    assert counts.computed <= count * SAMPLED["max_tokens"]
    assert any(engine._instance.backend._graphs.values()) == (off != "uses_graphs")
    for fork in (0, count - 1):
        assert_same_reply(replies[fork], alone.generate(forks[fork], **SAMPLED))


def test_decoding_against_prefill(card_engine):
    engine, start = card_engine(speculate=False), PROMPT[: 250 if ON_CARD else 62]
    steps = Steps(engine)
    reply = engine.generate(start, **{**SAMPLED, "max_tokens": 40 if ON_CARD else 5})

    scored = card_engine().logprobs([*start, *reply.tokens], last=len(reply.tokens))

    assert set(steps.sizes[1:]) == {1}
    assert_same_bits(np.float32(reply.logprobs), scored)


def test_drafts(card_engine):
    options = {"max_tokens": 40 if ON_CARD else 5, "ignore_eos": True}
    plain, engine = card_engine(speculate=False).generate(SHORT, **options), card_engine()
    engine.logits([*SHORT, *plain.tokens[:-2], 9, 9])  # The cache then drafts, and at last wrongly.
    steps = Steps(engine)

    assert_same_reply(engine.generate(SHORT, **options), plain)
    assert len(steps.sizes) < len(plain.tokens)


def test_preemption(card_engine):
    prompts = [random_ids(31, seed) for seed in (1, 2)]
    options = {**SAMPLED, "max_tokens": 30 if ON_CARD else 4}
    roomy = card_engine(speculate=False)
    tight = card_engine(speculate=False, memory=2 * roomy._instance.backend.page_bytes)

    with work(tight) as counts:
        replies = tight.generate(prompts, **options)

    assert counts.computed > 2 * (30 + options["max_tokens"])
    for ours, expected in zip(replies, roomy.generate(prompts, **options), strict=True):
        assert_same_reply(ours, expected)


def test_a_restored_context(card_engine, card_folder, new_engine, tmp_path):
    saver, engine, on_cpu = card_engine(), card_engine(), new_engine(card_folder)
    saver.context(SHORT).save(tmp_path / "state")
    engine.logits(SHORT[:5])  # The file then fills the rest of a page.

    with work(engine) as counts:
        restored = engine.logits(engine.restore(tmp_path / "state") + [7])  # noqa: RUF005

    assert counts.computed == 1
    assert_same_bits(restored, saver.logits([*SHORT, 7]))
    assert on_cpu.fingerprint != engine.fingerprint


@pytest.mark.slow
def test_the_disk_tier(card_engine, tmp_path):
    with card_engine(cache_dir=tmp_path) as first:
        expected = first.logits(PROMPT)
    engine = card_engine(cache_dir=tmp_path)

    with work(engine) as counts:
        assert_same_bits(engine.logits(PROMPT), expected)
    assert counts.computed < LENGTH // 2


@pytest.mark.slow
def test_state_goes_to_transformers_in_the_layout_of_the_cpu(card_engine, new_engine, tiny_model):
    engine, on_cpu = card_engine(tiny_model()), new_engine(tiny_model())
    ours, theirs = (each.context(SHORT).to_transformers() for each in (engine, on_cpu))
    for own, other in zip(ours.layers, theirs.layers, strict=True):
        assert_near(own.keys.numpy(), other.keys.numpy())
        assert_near(own.values.numpy(), other.values.numpy())

    back = engine.from_transformers([*SHORT, 7], ours)

    assert_same_bits(engine.logits(back), engine.logits([*SHORT, 7]))


@pytest.mark.slow
def test_a_step_larger_than_the_buffers(card_engine, monkeypatch):
    expected = card_engine().logits(PROMPT)
    monkeypatch.setattr("kvgrove.backends.cuda.workspace.CHUNK_SIZE", 16)
    monkeypatch.setattr("kvgrove.backends.cuda.workspace._INPUT_SIZE", 64)
    engine = card_engine(speculate=False)
    before = engine.generate([5, 6], **SAMPLED)

    assert_same_bits(engine.logits(PROMPT), expected)
    engine.clear()
    assert_same_reply(engine.generate([5, 6], **SAMPLED), before)


def test_windows_that_were_freed_change_no_bit(card_engine, family_folder, tmp_path):
    sizes = {"head_dim": 16, "num_hidden_layers": 2, "sliding_window": 8}
    folder = family_folder(
        "gemma3_text", layer_types=["sliding_attention", "full_attention"], **sizes
    )
    text, roomy = random_ids(170), card_engine(folder)
    prompts = [[*text[:165], 7], [*text[:165], 8], [*text[:70], 9]]
    cold = roomy.logits(prompts)
    tree = roomy._instance.tree
    engine = card_engine(
        folder, chunk_size=32, memory=7 * tree.page_bytes + 4 * tree.window_pages.size
    )
    engine.context(text).save(tmp_path / "state")
    engine.clear()
    engine.restore(tmp_path / "state")

    with work(engine) as near_the_end:
        warm = engine.logits(prompts[:2])
    with work(engine) as replay:
        warm.append(engine.logits(prompts[2]))

    assert_same_bits(np.stack(warm), np.stack(cold))
    assert (near_the_end.computed, replay.computed) == (2, 71)
