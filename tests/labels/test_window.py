"""Rows move through a window, each at its own pace."""

import time
import warnings

import pytest

import kvgrove
from kvgrove.calls import scores
from tests.support.checks import wait_until
from tests.support.steps import Steps

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")


def give_way(step):
    time.sleep(0.01)  # A tiny model would finish the long row before the caller's thread wakes.


def test_a_row_does_not_wait_for_a_slow_one_at_its_slot(new_engine):
    engine = new_engine(chunk_size=32)
    Steps(engine, before=give_way)
    rows = engine.fill("{text} {a:1..2} {b:1..2} {c:1..2}", [{"text": "so"}, {"text": "AB" * 3000}])

    assert list(next(rows).values) == ["a", "b", "c"]
    assert engine.stats().computed_tokens < 6000


def test_leaving_early_cancels_the_rows_in_flight(new_engine):
    engine = new_engine(chunk_size=32)
    Steps(engine, before=give_way)
    rows = engine.fill("{text} {a:1..2}", [{"text": "so"}, {"text": "AB" * 4000}])
    next(rows)
    rows.close()

    wait_until(lambda: not engine._instance.loop.works)
    assert engine.stats().computed_tokens < 8000


def test_a_slot_with_more_works_than_the_window_holds_equals_score(engine):
    (row,) = engine.fill("{text}: {n:0..3000}", [{"text": "so"}])
    assert row.scores["n"].logprobs == engine.score("so: ", range(3001)).logprobs


def test_a_row_names_the_slots_that_were_cut_and_holds_its_record(engine):
    record = {"text": "so"}
    (row,) = engine.fill("{text} {a:text(1)} {b:/[0-9]/} {c:/[A-Z]{1,300}/}", [record])

    assert row.record is record
    assert row.cut[:1] == ("a",)
    assert "b" not in row.cut


def test_an_iterator_that_reuses_its_mapping_leaves_each_row_its_record(engine):
    shared = {}
    rows = list(engine.fill("Go {a:1..2}", (shared for shared["n"] in range(3))))
    assert [row.record for row in rows] == [{"n": 0}, {"n": 1}, {"n": 2}]


@pytest.mark.parametrize(("count", "words"), [(40, "1 of 40 rows"), (70, "1 of the first 64 rows")])
def test_a_warning_of_low_mass_counts_its_rows(engine, monkeypatch, count, words):
    form, records = "{n} is {a:1..2}", [{"n": n} for n in range(64)][:count]
    masses = [row.scores["a"].mass for row in engine.fill(form, records)]
    monkeypatch.setattr(scores, "LOW_MASS", sorted(masses)[1])
    records += [records[masses.index(max(masses))]] * (count - len(records))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            list(engine.fill(form, records))

    (warning,) = caught
    assert warning.category is kvgrove.LowMassWarning
    assert f": {words}, first at index {masses.index(min(masses))}: " in str(warning.message)


def test_a_hybrid_computes_the_head_and_each_subject_about_once(new_engine, family_folder):
    folder, head = family_folder("qwen3_5_text"), "ABCDEFGHIJ" * 30
    texts = [f"{n}" + "KLMNOPQRST" * 20 for n in range(3)]
    questions = {"a": "So?", "b": kvgrove.Question("Or?", ["a", "b"])}
    asking, filling = new_engine(folder), new_engine(folder)
    asked = list(asking.ask(texts, questions, instructions=head))
    list(filling.fill(head + "{text} {a:1..2} {b:1..2} {c:1..2}", [{"text": t} for t in texts]))
    alone = new_engine(folder).ask(texts[2], {"b": questions["b"]}, instructions=head)

    once = len(head) + sum(map(len, texts))
    assert asked[2].scores["b"].logprobs == alone.scores["b"].logprobs
    assert asking.stats().computed_tokens < once + 3 * 3 * 100  # Three branches for each text.
    assert filling.stats().computed_tokens < once + 3 * 3 * 40


def test_a_hybrid_checks_a_number_without_computing_its_prompt_again(new_engine, family_folder):
    engine = new_engine(family_folder("qwen3_5_text"))
    prompts = [f"{n}" + "KLMNOPQRST" * 10 for n in range(4)]
    batch = engine.score(prompts, range(2, 9))
    alone = new_engine(family_folder("qwen3_5_text")).score(prompts[3], range(2, 9))

    assert batch[3].logprobs == alone.logprobs
    assert 0 < engine.stats().computed_tokens - sum(map(len, prompts)) <= 4 * 10
