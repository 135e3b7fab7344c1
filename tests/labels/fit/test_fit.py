"""`Engine.fit` learns from known answers, and its classifier stands where questions stand."""

import enum
import pickle
import random
import warnings

import pandas as pd
import polars as pl
import pytest

import kvgrove
from kvgrove import Classifier, InvalidRequest, Question, frontend
from kvgrove.labels.fit.classifier import ask_task
from tests.support.checks import work
from tests.support.known import GOLD, QUESTIONS, WORDS, made_up_rows, share_right

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

KNOWN, NEW = made_up_rows(60), made_up_rows(30, seed=1)


@pytest.fixture(scope="module")
def shared(tiny_folder):
    with kvgrove.load(tiny_folder, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def classifier(shared):
    return shared.fit(KNOWN, QUESTIONS, gold=GOLD)


def words(report):
    return " ".join(str(report).split())


def probs(rows, name="kind"):
    return [row.scores[name].probs for row in rows]


def test_it_learns_and_its_report_says_how_well(shared, classifier):
    plain = list(shared.ask(KNOWN, QUESTIONS, columns=["text"]))
    report = classifier.report

    assert share_right(list(shared.ask(NEW, classifier))) > 0.85
    assert report.accuracy["kind"] > 0.8
    assert report.unfitted_accuracy == {"kind": share_right(plain)}
    assert f"Unfitted accuracy {share_right(plain):.1%}, fitted" in words(report)
    assert "no gain" not in words(report)
    assert (classifier.questions, classifier.columns) == (QUESTIONS, ["text"])


def test_a_row_computes_its_text_and_a_few_tokens(shared, classifier):
    shared.clear()
    first = shared.ask("fig", classifier)
    with work(shared) as counts:
        rows = list(shared.ask(NEW, classifier))
    own = sum(len(shared.tokenize(f" {row['text']}", False)) for row in NEW)

    assert (first.prompt_tokens > 300, first.cached_tokens) == (True, 0)
    assert counts.computed <= own + 12 * len(NEW)
    assert counts.computed == sum(row.prompt_tokens - row.cached_tokens for row in rows)


def test_equal_bits_alone_in_a_batch_and_after_saving(shared, classifier, tiny_folder, tmp_path):
    together = probs(shared.ask(NEW, classifier))
    classifier.save(tmp_path / "kind.safetensors")
    loaded = Classifier.load(tmp_path / "kind.safetensors")
    task = pickle.loads(pickle.dumps(ask_task(loaded)))

    with kvgrove.load(tiny_folder, threads=1, chunk_size=7) as fresh, warnings.catch_warnings():
        warnings.simplefilter("error")
        assert probs(fresh.ask(row["text"], loaded) for row in NEW[:4]) == together[:4]
        assert probs(frontend.run_task(fresh, task, NEW[::-1])) == together[::-1]
    assert str(loaded.report) == str(classifier.report)
    assert task.digest == ask_task(classifier).digest


def test_the_order_of_rows_and_their_repeats_change_nothing(shared, classifier):
    again = shared.fit(pl.DataFrame(KNOWN[::-1] + KNOWN[:9]), QUESTIONS, gold=GOLD)

    assert probs(shared.ask(NEW, again)) == probs(shared.ask(NEW, classifier))
    assert ask_task(again).digest != ask_task(classifier).digest


def test_another_model_fits_again_once_and_says_so(shared, classifier, tiny_model):
    before = probs(shared.ask(NEW, classifier))
    with kvgrove.load(tiny_model(seed=1, hidden=32), threads=1) as other:
        with pytest.warns(UserWarning, match="fitted again from its 60 known rows"):
            refitted = probs(other.ask(NEW, classifier))
        with work(other) as counts:
            other.ask("fig", classifier)

        assert counts.computed < 15
        assert refitted == probs(other.ask(NEW, other.fit(KNOWN, QUESTIONS, gold=GOLD))) != before
    assert probs(shared.ask(NEW, classifier)) == before


def test_shuffled_answers_show_no_gain_even_if_rows_repeat(shared):
    truths = random.Random(0).sample([row["truth"] for row in KNOWN], len(KNOWN))
    known = [row | {"truth": truth} for row, truth in zip(KNOWN, truths, strict=True)]
    classifier = shared.fit(known * 2, QUESTIONS, gold=GOLD)

    assert classifier.report.accuracy["kind"] < 0.5
    assert "no gain" in words(classifier.report)
    assert max(max(each.values()) for each in probs(shared.ask(NEW, classifier))) < 0.7


@pytest.mark.parametrize("most_asked", [200, 40])
def test_it_falls_back_to_a_question_that_only_lacks_a_bias(shared, monkeypatch, most_asked):
    monkeypatch.setattr("kvgrove.labels.fit.learn._MOST_ASKED", most_asked)
    draw, questions = random.Random(0).choices, {"kind": "Good?"}
    texts = ["".join(draw("abcdefghijklmnop ", k=12)) + "." for _ in range(100)]
    yes = [each[True] for each in probs(shared.ask(texts, questions))]
    rows = [{"text": t, "truth": p > sorted(yes)[50]} for t, p in zip(texts, yes, strict=True)]

    classifier = shared.fit(rows[:60], questions, gold=GOLD)

    assert "by the plain question with a fitted bias" in words(classifier.report)
    assert " of the rows" not in words(classifier.report)
    assert share_right(list(shared.ask(rows[60:], classifier))) > 0.85


def test_a_rare_option_is_found_and_a_missing_one_is_named(shared):
    with pytest.warns(UserWarning, match="No known row answers 'kind' with 'beast'"):
        classifier = shared.fit(made_up_rows(70, 0, [9, 1, 0]), QUESTIONS, gold=GOLD)

    assert share_right(list(shared.ask(made_up_rows(10, 1, [0, 1, 0]), classifier))) > 0.7
    assert "with 'beast'" in words(classifier.report)


def test_ratings_and_enums_keep_their_types(shared, tmp_path):
    kinds = enum.Enum("Kind", {word.upper(): word for word in WORDS})
    questions = {"kind": Question("What?", kinds), "stars": Question("How good?", range(1, 4))}
    stars = {kind: number for number, kind in enumerate(WORDS, 1)}
    known = [row | {"given": f"{stars[row['truth']]}.0"} for row in KNOWN]
    known[0]["given"] = None
    classifier = shared.fit(known, questions, gold={"kind": "truth", "stars": "given"})
    classifier.save(tmp_path / "c")

    row = shared.ask("cow dog cat cat horse dog", classifier)
    loaded = shared.ask("cow dog cat cat horse dog", Classifier.load(tmp_path / "c"))
    assert (row.values, loaded.values["kind"]) == ({"kind": kinds.BEAST, "stars": 3}, "beast")
    assert 2.5 < row.scores["stars"].expected == loaded.scores["stars"].expected
    assert "empty 'given'" not in words(classifier.report)
    assert classifier.report.least_sure(60)["stars"].isna().sum() == 1


def test_several_labels_are_learnt(shared):
    def rows(count, seed):
        draw = random.Random(seed)
        for _ in range(count):
            kinds = [kind for kind in WORDS if draw.random() < 0.5]
            yield {"text": " ".join(["so"] + [WORDS[k][0] for k in kinds * 3]), "truth": kinds}

    spell = [list, "; ".join, repr]
    known = [r | {"truth": spell[n % 3](r["truth"]) or "[]"} for n, r in enumerate(rows(60, 0))]
    classifier = shared.fit(
        known, {"kind": Question("What?", list(WORDS), multiple=True)}, gold=GOLD
    )

    assert share_right(list(shared.ask(list(rows(20, 1)), classifier))) > 0.85
    assert classifier.report.accuracy["kind"] > 0.85


def test_a_question_without_gold_is_asked_as_it_is(shared):
    questions = {"good": "Good?", **QUESTIONS}
    classifier = shared.fit(KNOWN, questions, gold=GOLD, instructions="Be fair.")
    plain = shared.ask(NEW, questions, columns=["text"], instructions="Be fair.", calibrate=True)
    with pytest.warns(UserWarning, match="leaves the fitted questions as they are: 'kind'"):
        rows = list(shared.ask(NEW, classifier, calibrate=True))

    assert list(rows[0].values) == ["good", "kind"]
    assert probs(rows, "good") == probs(plain, "good")
    assert probs(rows) == probs(shared.ask(NEW, classifier))


def test_the_least_sure_rows_can_be_corrected_and_fed_back(shared, classifier):
    frame = pd.DataFrame(made_up_rows(40, 2), index=range(100, 140))
    checked = kvgrove.report(shared.ask(frame[["text"]], classifier)).least_sure(20)
    checked["kind"] = frame["truth"]
    known = pd.concat([pd.DataFrame(KNOWN).rename(columns={"truth": "kind"}), checked])

    better = shared.fit(known, QUESTIONS, gold={"kind": "kind"})

    assert (better.columns, "80 known rows" in repr(better)) == (["text"], True)
    assert list(better.report.least_sure(5)) == ["text", "known_kind", "kind", "kind_prob"]
    assert set(better.report.least_sure(80).index) == set(known.index)


def test_a_gold_column_is_never_shown(shared):
    classifier = shared.fit(KNOWN[:16], QUESTIONS, gold=GOLD, columns=["text", "truth"])
    assert classifier.columns == ["text"]


def test_empty_and_long_subjects(tiny_folder):
    long = "apple pear " * 500
    with kvgrove.load(tiny_folder, threads=1, context_size=400) as engine:
        known = [*KNOWN, {"text": long, "truth": "fruit"}, {"text": None, "truth": "tool"}]
        with pytest.warns(UserWarning, match="reads only their start"):
            classifier = engine.fit(known, QUESTIONS, gold=GOLD)
        cut, empty = engine.ask([long, " "], classifier, overflow="truncate")
        with pytest.raises(kvgrove.ContextOverflow, match='overflow="truncate"'):
            engine.ask("\x01" * 300, classifier)

    assert "61 known rows" in repr(classifier)
    assert (cut.values, cut.cut) == ({"kind": "fruit"}, ("subject",))
    assert (empty.values, empty.is_empty) == ({"kind": None}, True)


def test_a_hybrid_computes_its_examples_about_once(family_folder):
    with kvgrove.load(family_folder("lfm2"), threads=1) as engine:
        with work(engine) as fitting:
            classifier = engine.fit(KNOWN, QUESTIONS, gold=GOLD)
        engine.clear()
        with work(engine) as asking:
            rows = list(engine.ask(NEW, classifier))

    assert "by examples" in words(classifier.report)
    assert fitting.computed < 250 * len(KNOWN)
    assert asking.computed < rows[0].prompt_tokens + 40 * len(NEW)


def test_a_scope_keeps_the_examples_apart(shared):
    shared.clear()
    classifier = shared.fit(KNOWN, QUESTIONS, gold=GOLD, scope="ours")

    assert shared.ask("fig", classifier).cached_tokens == 0
    assert shared.ask("fig", classifier, scope="ours").cached_tokens > 300
    context = shared.context("fig", scope="ours")
    assert shared.ask(context, classifier, scope="ours").values == {"kind": "fruit"}
    with pytest.raises(InvalidRequest, match="in a scope"):
        shared.ask(context, classifier)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"known": KNOWN[:15]}, "at least 16 known rows.* has 15"),
        ({"known": []}, "at least 16"),
        ({"known": [*KNOWN, {"text": "a", "truth": "rock"}]}, "row 60: 'truth' is 'rock'.*fruit"),
        ({"known": made_up_rows(20, 0, [1, 0, 0])}, "the same answer"),
        ({"known": ["apple"] * 20}, "row 0: A row must be a mapping"),
        ({"known": "known.csv"}, "known must be a frame"),
        ({"known": [{"truth": "tool"}] * 20}, "no column for the model"),
        ({"gold": {"kind": "true"}}, "no column 'true'"),
        ({"gold": {"sort": "truth"}}, "gold names 'sort'"),
        ({"gold": {}}, "gold names no question"),
        ({"gold": "truth"}, "gold must be"),
        ({"columns": ["body"]}, "no column 'body'"),
        ({"questions": {"kind": Question("What?", str)}}, "cannot learn the question 'kind'"),
        ({"questions": {"kind": Question("What?", range(1001))}}, "up to 1,000 options"),
        ({"progress": "yes"}, "progress must be"),
        ({"scope": 1}, "scope must be"),
    ],
)
def test_bad_input_is_refused_before_any_work(shared, changes, message):
    with work(shared) as counts, pytest.raises(InvalidRequest, match=message):
        shared.fit(**{"known": KNOWN, "questions": QUESTIONS, "gold": GOLD} | changes)
    assert counts.computed == 0


def test_a_classifier_keeps_its_instructions_and_columns(shared, classifier):
    renamed = shared.ask({"body": "fig", "id": 1}, classifier, columns=["body"])

    assert probs([renamed]) == probs([shared.ask("fig", classifier)])
    with pytest.raises(InvalidRequest, match="carries its instructions"):
        shared.ask("fig", classifier, instructions="Be fair.")
    with pytest.raises(InvalidRequest, match="fitted on the columns 'text'"):
        shared.ask(NEW, classifier, columns=["text", "truth"])
    with pytest.raises(InvalidRequest, match="no column 'text'"):
        shared.ask(pd.DataFrame({"body": ["fig"]}), classifier)


def test_repeats_are_no_evidence_in_the_report(shared, classifier):
    once, repeated = classifier.report, shared.fit(KNOWN + KNOWN[:20] * 9, QUESTIONS, gold=GOLD)

    assert "60 known rows, each judged by a fit without it; repeats left out: 180" in words(
        repeated.report
    )
    assert str(repeated.report).splitlines()[1:] == str(once).splitlines()[1:]
    assert repeated.report.least_sure().equals(once.least_sure())


def test_the_report_says_when_the_fit_saw_the_rows_that_judge_it(shared):
    assert "Only 6 of these rows differ" in words(
        shared.fit(KNOWN[:6] * 3, QUESTIONS, gold=GOLD).report
    )


def test_a_row_may_be_a_repeat_for_one_question_only(shared):
    known = [row | {"tags": ["xy"[n % 2]]} for n, row in enumerate(KNOWN[:16])]
    known.append(known[1] | {"truth": next(w for w in WORDS if w != known[1]["truth"])})
    questions = QUESTIONS | {"tag": Question("Tags?", ["x", "y"], multiple=True)}

    report = shared.fit(known, questions, gold=GOLD | {"tag": "tags"}).report

    assert report.least_sure()[["kind", "tag"]].count().tolist() == [17, 16]


def test_a_row_that_lacks_its_answer_is_skipped_with_a_warning(engine):
    known = [*KNOWN[:20], KNOWN[20] | {GOLD["kind"]: None}]

    with pytest.warns(UserWarning, match="skips 1 of the rows, such as row 20"):
        classifier = engine.fit(known, QUESTIONS, gold=GOLD)

    assert "20 known rows" in repr(classifier)
