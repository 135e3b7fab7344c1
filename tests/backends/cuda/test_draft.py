"""A draft model on a card."""

import pytest

from tests.support.checks import assert_same_reply
from tests.support.drafts import Clock
from tests.support.tiny import random_ids

pytestmark = pytest.mark.triton


def test_a_drafter_shares_the_arena_and_changes_no_bit(card_engine, card_folder, monkeypatch):
    engine = card_engine(draft=card_folder, speculate=False)
    steps, _ = Clock(monkeypatch).watch(engine, model=(1000, 1), drafter=(1, 0))
    prompt, keywords = random_ids(4), {"max_tokens": 6, "temperature": 0.3, "seed": 1}

    reply = engine.generate(prompt, **keywords)

    assert_same_reply(reply, card_engine(speculate=False).generate(prompt, **keywords))
    assert len(steps) < len(reply.tokens) - 1
    drafter = engine._instance.loop.drafter.instance
    assert drafter.model._arena is engine._instance.model._arena
