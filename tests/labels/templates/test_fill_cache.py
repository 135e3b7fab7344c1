"""A row does not depend on the rows beside it, and what rows share is computed once."""

import weakref

import pytest

from tests.support.checks import work

pytestmark = [
    pytest.mark.all_backends,
    pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning"),
]

HEAD = "ABCDEFGHIJ" * 30 + "\n"
BODY = "Review: {review}\n"
SLOTS = "Mood: {mood:good|bad}\nWhy: {why:text(5)}\nCode: {code:/[A-C]{2}/}\nStars: {stars:0..10}"
TEXT = HEAD + BODY + SLOTS
CHAT = [{"role": "user", "content": HEAD + BODY}, {"role": "assistant", "content": SLOTS}]


def reviews(count):
    return [{"review": f"{n} " + "the good story " * (n % 7)} for n in range(count)]


def assert_same_rows(assert_same, actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert (one.values, one.text) == (other.values, other.text)
        assert one.context.tokens == other.context.tokens
        for name, scores in other.scores.items():
            assert_same([*one.scores[name].logprobs.values()], [*scores.logprobs.values()])


@pytest.mark.parametrize("template", [TEXT, CHAT], ids=["text", "chat"])
def test_each_row_equals_that_row_alone_and_the_head_is_computed_once(
    new_engine, template, assert_same
):
    engine, records = new_engine(), reviews(12)
    with work(engine) as done:
        rows = list(engine.fill(template, records))
    alone = [next(new_engine().fill(template, [record])) for record in records]

    assert_same_rows(assert_same, rows, alone)
    assert sum(row.cached_tokens < len(HEAD) for row in rows) == 1
    assert [row.cached_tokens for row in alone] == [0] * len(records)
    # A slot may compute a few tokens that do not stay in the row.
    own = sum(len(row.context) - len(HEAD) + 15 for row in rows)
    assert done.computed <= len(HEAD) + own


def test_64_items_behind_a_rubric_compute_what_the_bare_logits_batch_does(new_engine):
    rubric, records = "ABCDEFGHIJ" * 200, reviews(64)
    engine, bare = new_engine(), new_engine()
    with work(engine) as filled:
        rows = list(engine.fill(rubric + "\n{review}\nRating:{rating:A|B|C|D}", records))
    with work(digits := new_engine()) as rated:
        list(digits.fill(rubric + "\n{review}\nRating:{rating:0..9}", records))
    with work(bare) as batch:
        bare.logits([f"{rubric}\n{record['review']}\nRating:" for record in records])

    own = sum(row.prompt_tokens - len(rubric) for row in rows)
    assert len(rubric) < filled.computed == batch.computed <= len(rubric) + own
    assert rated.computed <= 1.1 * batch.computed  # It sees whether another digit follows.


@pytest.mark.slow_on_transformers
def test_a_small_memory_changes_no_row_and_computes_little_again(new_engine, assert_same):
    roomy, records = new_engine(), reviews(60)
    tight = new_engine(memory=1024 * roomy._instance.layout.bytes_per_token)
    with work(roomy) as easy:
        expected = list(roomy.fill(TEXT, records))
    with work(tight) as hard:
        actual = list(tight.fill(TEXT, records))

    assert_same_rows(assert_same, actual, expected)
    assert hard.evicted > 0
    assert hard.computed <= 1.1 * easy.computed


def test_a_scope_hits_only_itself(engine):
    def cached(scope):
        (row,) = engine.fill(TEXT, reviews(1), scope=scope)
        assert row.context == engine.context(row.context.tokens, prefill=False, scope=scope)
        return row.cached_tokens

    assert [cached("alice"), cached("bob"), cached(None)] == [0, 0, 0]
    assert cached("alice") > len(HEAD)


def test_rows_that_were_taken_are_not_kept(engine):
    alive = weakref.WeakSet()
    for row in engine.fill("{review} {a:1..2}", reviews(400)):
        alive.add(row.context)
        assert len(alive) <= 65
