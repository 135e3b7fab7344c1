"""Calibration takes out each option's mean logprob over a sample of the input."""

import json
import pickle

import numpy as np
import pytest

import kvgrove
from kvgrove import Question, frontend
from kvgrove.labels.ask import AskTask
from kvgrove.labels.calibration import _sample

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

RECORDS = [{"text": f"{n} " + "the good story "[: n % 15]} for n in range(24)]
QUESTIONS = {"q": Question("Which?", ["a", "b", "c"])}
FORM = "{text} is {mood:good|bad}, {why:text(2)} {stars:1..3}"


def logprobs(rows, name):
    return np.array([[*row.scores[name].logprobs.values()] for row in rows])


def test_ask_takes_out_the_means_and_keeps_the_mass(engine):
    raw, rows = (list(engine.ask(RECORDS, QUESTIONS, calibrate=c)) for c in (False, True))
    expected = logprobs(raw, "q") - logprobs(raw, "q").mean(axis=0)

    assert logprobs(rows, "q") == pytest.approx(expected, abs=1e-12)
    assert [row.values["q"] for row in rows] == ["abc"[n] for n in expected.argmax(axis=1)]
    assert [row.values for row in rows] != [row.values for row in raw]
    assert [row.scores["q"].mass for row in rows] == [row.scores["q"].mass for row in raw]


def test_fill_calibrates_each_slot_after_the_calibrated_ones_before_it(engine):
    rows = list(engine.fill(FORM, RECORDS, calibrate=True))

    assert {row.values["mood"] for row in rows} == {"good", "bad"}
    assert all(f" is {row.values['mood']}, " in row.text for row in rows)
    for name in ("mood", "stars"):
        assert logprobs(rows, name).mean(axis=0) == pytest.approx(0, abs=1e-12)


def test_a_stored_calibration_gives_the_rest_of_the_same_rows(new_engine):
    task = pickle.loads(pickle.dumps(AskTask(QUESTIONS)))
    stored = json.dumps(frontend.calibrate(new_engine(), task, iter(RECORDS), len(RECORDS)))
    rest = frontend.run_task(new_engine(), task, RECORDS[21:], json.loads(stored))
    whole = list(new_engine().ask(RECORDS, QUESTIONS, calibrate=True))

    assert logprobs(rest, "q").tobytes() == logprobs(whole[21:], "q").tobytes()


@pytest.mark.parametrize("count", [200, 400, 100_000])
def test_the_sample_is_spread_evenly_and_meets_classes_that_take_turns(count):
    sample = list(_sample(range(count), count))

    assert [index * 100 // count for index in sample] == list(range(100))
    assert 35 <= sum(index % 2 for index in sample) <= 65


def test_a_bad_row_is_left_out_of_the_sample(engine):
    rows = list(engine.ask([5, *RECORDS], QUESTIONS, calibrate=True, on_error="record"))

    assert rows[0].error is not None
    assert logprobs(rows[1:], "q").mean(axis=0) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    ("records", "message"), [(RECORDS[:19], "at least 20 .* 19"), (iter(RECORDS), "no length")]
)
def test_an_input_that_cannot_be_sampled_is_refused_at_the_call(engine, records, message):
    with pytest.raises(kvgrove.InvalidRequest, match=message):
        engine.fill(FORM, records, calibrate=True)
