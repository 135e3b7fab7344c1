"""The card answers what rows ask for as the host does, given the same logits."""

import numpy as np
import pytest

from kvgrove.batch import DRAWN, Asks, Extra, Penalties
from kvgrove.sampling import GREEDY, Logits, answer
from tests.support.cards import ON_CARD

pytestmark = pytest.mark.triton

VOCAB = 128259 if ON_CARD else 4099  # More than one block of the kernel.


def draw_by_sorting(logits, temperature, top_k, top_p, min_p, uniform):
    """As the CPU filters, and then upwards through the ids."""
    if logits.max() == -np.inf:
        return -1
    if not temperature:
        return int(logits.argmax())
    chances = np.exp((logits.astype(float) - logits.max()) / temperature)
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    sums = chances[order].cumsum()
    kept = order[: sums.searchsorted(top_p * sums[-1]) + 1]
    kept = np.sort(kept[chances[kept] >= min_p])
    sums = chances[kept].cumsum()
    return int(kept[sums.searchsorted(uniform * sums[-1], "right")])


@pytest.fixture
def both(card_engine, monkeypatch):
    """`both(logits, asks)` gives the card's results and the host's. A slab has 16 rows."""
    import torch

    from kvgrove.backends.cuda import answers, load, workspace

    monkeypatch.setattr(workspace, "_LOGITS_BYTES", 1)
    card = load.Card("cuda")
    work = workspace.Workspace(card, VOCAB)

    def run(values, asks):
        def compute(rows):
            work.logits[: len(rows)] = torch.from_numpy(values).to(card.device)[rows]

        with card.running("a test"):
            ours = answers.Answers(asks, np.arange(len(values)), card, work).launch(compute)()
        with np.errstate(invalid="ignore"):
            top = values.max(1)
            logits = Logits(values, values.argmax(1), top, np.log(np.exp(values.T - top).sum(0)))
        return ours, answer(asks, logits, draw_by_sorting)

    return run


def random_logits(rows):
    """In steps of a quarter, so that many are equal."""
    return np.float32(np.random.default_rng(0).normal(0, 12, (rows, VOCAB)).round() / 4)


def test_draws_under_every_filter(both):
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 1, 0), (1, 0, 0.9, 0), (2, 50, 0.5, 0)]
    filters += [(1, 0, 1, 0.05), (1, 0, 0, 0), (1e-30, 0, 1, 0), (1.5, 300, 0.95, 0.2)]
    uniforms = np.random.default_rng(1).random(2 * len(filters))
    draws = [x for each, u in zip(2 * filters, uniforms, strict=True) for x in (*each, u)]

    ours, theirs = both(random_logits(len(uniforms)), Asks([DRAWN] * len(uniforms), draws))

    assert (ours.tokens, ours.best) == (theirs.tokens, theirs.best)
    np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-3)
    np.testing.assert_allclose(ours.best_logprobs, theirs.best_logprobs, atol=1e-3)


def test_penalties_masks_and_logprobs_in_a_later_slab(both):
    values = random_logits(22)
    best = np.argsort(-values[16], kind="stable")[:4]
    values[17:] = values[16]
    bans = best[:1], np.array([-np.inf])
    penalties = Penalties(*bans, best[:2], 3.0, best[[0, 2]], np.array([1.0, 4.0]), 1.0, 0.5)
    mask = np.random.default_rng(2).integers(0, 256, -(-VOCAB // 8), np.uint8) & 0x11
    extras = {
        3: Extra(top=2, ids=[4]),
        16: Extra(penalties),
        17: Extra(mask=mask),
        18: Extra(penalties, mask, top=30),
        19: Extra(mask=0 * mask),
        20: Extra(ids=[VOCAB - 1, 0, 5], logits=True),
        21: Extra(penalties._replace(biased=np.array([77]), biases=np.array([1e300]))),
    }
    draws = [*GREEDY] * 18 + [1, 0, 0.9, 0, 0.6] + [*GREEDY] * 3

    ours, theirs = both(values, Asks([9] * 16 + [DRAWN] * 6, draws, extras))

    assert ours.tokens == theirs.tokens
    assert (ours.tokens[16], ours.tokens[19], ours.tokens[21]) == (best[3], -1, 77)
    np.testing.assert_allclose(ours.logprobs[:19], theirs.logprobs[:19], atol=1e-3)
    for row in (3, 18):
        assert list(ours.answers[row].top) == list(theirs.answers[row].top)
        assert ours.answers[row].top == pytest.approx(theirs.answers[row].top, abs=1e-3)
    np.testing.assert_allclose(ours.answers[20].logprobs, theirs.answers[20].logprobs, atol=1e-3)
    assert ours.answers[20].logits.tobytes() == values[20].tobytes()


def test_logits_that_are_not_finite_show_and_draw_no_token_outside_the_vocabulary(both):
    values = random_logits(3)
    values[:, 7] = np.nan, np.inf, -np.nan
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "draw_by_sorting", lambda *_: -1)
        ours, _ = both(values, Asks([DRAWN] * 3, [1, 5, 0.9, 0, 0.5] * 3))

    assert not np.isfinite(ours.best_logprobs).any()
    assert all(-1 <= token < VOCAB for token in ours.tokens)


def test_a_grammar_holds_through_the_public_interface(card_engine):
    reply = card_engine().generate("It is ", regex="[0-9]{2}", temperature=1, seed=1)

    assert len(reply.text) == 2
    assert reply.text.isdigit()
