"""A sweep finds a real winner cheaply, calls noise noise, and resumes to the same result."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kvgrove

ITEMS = range(256)
CANDIDATES = {(i, j): {"layers": [0] * i + [1] * j} for i in range(1, 11) for j in range(1, 13)}
FEW = {key: CANDIDATES[key] for key in [(i, j) for i in (2, 3, 4) for j in (1, 2, 3)]}


class Measure:
    """Items differ in difficulty, and each variant adds noise with a standard deviation of 1."""

    def __init__(self, seed=0, winner=None, most_calls=np.inf):
        random = np.random.RandomState(seed)
        self.scores = 3 * random.normal(size=256) + random.normal(size=(11, 13, 256))
        if winner is not None:
            self.scores[winner] += 1
        self.calls, self.most_calls = [], most_calls

    def __call__(self, variant, items):
        if len(self.calls) >= self.most_calls:
            raise KeyboardInterrupt
        key = variant.layers.count(0), variant.layers.count(1)
        self.calls.append((key, items))
        return self.scores[key][items]


def same(first, second):
    return str(first) == str(second) and first.to_frame().equals(second.to_frame())


def test_layer_repeats():
    assert kvgrove.layer_repeats(3, step=2) == {
        (0, 2): {"layers": [0, 1, 0, 1, 2]},
        (0, 3): {"layers": [0, 1, 2, 0, 1, 2]},
        (2, 3): {"layers": [0, 1, 2, 2]},
    }
    assert [len(kvgrove.layer_repeats(30, step)) for step in (1, 2)] == [465, 120]


@pytest.mark.parametrize("seeds", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_planted_winner_is_found_with_a_fifth_of_the_pairs_and_noise_is_not(engine, seeds):
    found = spurious = 0
    for seed in range(seeds):
        winner = list(CANDIDATES)[5 * seed + 1]
        measure = Measure(seed, winner)
        found += engine.sweep(CANDIDATES, measure, ITEMS).best == winner
        spurious += engine.sweep(CANDIDATES, Measure(seed), ITEMS).best is not None
        share = sum(len(items) for _, items in measure.calls) / (120 * 256)
        assert share <= 0.2
    print(f"found {found}, spurious {spurious}, share {share:.1%}")
    assert found >= 0.9 * seeds
    assert spurious <= 0.1 * seeds


def test_the_winner_is_judged_on_items_that_only_it_and_the_base_have_seen(engine):
    measure = Measure(winner=(3, 2))

    sweep = engine.sweep(FEW, measure, ITEMS)

    *search, (last, held_out), (base, base_items) = measure.calls
    assert (sweep.best, last, base, base_items) == ((3, 2), (3, 2), (1, 1), held_out)
    assert sorted({item for _, items in search for item in items} ^ {*held_out}) == list(ITEMS)
    assert sweep.gain == pytest.approx(
        (measure.scores[3, 2] - measure.scores[1, 1])[held_out].mean()
    )
    top = sweep.to_frame().iloc[0]
    assert (top["candidate"], top["items"]) == ((3, 2), 171)
    assert 1 - top["noise"] < top["gain"] < 1 + top["noise"]
    assert str(sweep).startswith("(3, 2) beats the base")


@pytest.mark.parametrize(("count", "p_value"), [(2, 1 / 2), (12, 1 / 64), (14, 1 / 128)])
def test_even_a_sure_gain_needs_enough_items(engine, count, p_value):
    sweep = engine.sweep(FEW, lambda v, items: [v.layer_count == 7] * len(items), range(count))

    assert (sweep.leader, sweep.p_value) == ((4, 3), p_value)
    assert (sweep.best is None) == ("at least 14" in str(sweep)) == (count < 14)


def test_candidates_that_fail_are_listed_and_the_rest_go_on(engine, tmp_path):
    scores = Measure(winner=(3, 2))

    def measure(variant, items):
        if variant.layers == (0,):
            return [np.nan] * len(items)
        if variant.layers == (1,):  # It leads until its last items.
            return [100] * len(items) if len(items) != 85 else 1 / 0
        return scores(variant, items)

    broken = {"nan": {"layers": [0]}, "late": {"layers": [1]}, "$^$": {"layers": [9]}}
    sweep = engine.sweep(FEW | broken, measure, ITEMS, progress=True)

    assert sweep.best == (3, 2)
    assert sweep.failures.keys() == broken.keys()
    assert "ZeroDivisionError" in sweep.failures["late"]
    assert "3 failed" in str(sweep)
    assert len(sweep.plot(tmp_path / "bars.png").axes) == 1
    nothing = engine.sweep({(0, 1): broken["nan"]}, measure, ITEMS)
    assert nothing.best is None
    assert len(nothing.plot(tmp_path / "map.png").axes) == 3
    assert len(engine._instance.loop.runners) == 1  # Every variant was closed.


def test_only_the_base_warns_of_a_low_mass(engine):
    def measure(variant, items):
        return [variant.score([5, 6], [1, 2]).probs[1]] * len(items)

    with pytest.warns(kvgrove.LowMassWarning) as caught:
        engine.sweep(FEW, measure, range(2))

    assert len(caught) <= 2  # Its item of the search, and its held-out item.


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"candidates": {}}, "candidates must"),
        ({"candidates": {"a": {"layer": [0]}}}, r"candidates\['a'\]"),
        ({"candidates": {"a": [0, 1]}}, "keywords of variant"),
        ({"items": "text"}, "items must"),
        ({"items": [1]}, "two or more"),
        ({"measure": lambda variant, items: 0.5}, "11 finite numbers"),
        ({"measure": lambda variant, items: ["1"] * len(items)}, "finite numbers"),
        ({"resume": True}, "resume must"),
    ],
)
def test_bad_input_is_refused(engine, change, cause):
    with pytest.raises(kvgrove.InvalidRequest, match=cause):
        engine.sweep(**{"candidates": FEW, "measure": Measure(), "items": ITEMS, **change})


@pytest.mark.parametrize(("calls", "torn"), [(0, 30), (1, 0), (7, 1), (7, 25), (25, 0)])
def test_a_killed_sweep_resumes_to_the_same_result(engine, tmp_path, calls, torn):
    path, whole, rest = tmp_path / "sweep.jsonl", Measure(winner=(3, 2)), Measure(winner=(3, 2))
    expected = engine.sweep(FEW, whole, ITEMS)
    with pytest.raises(KeyboardInterrupt):
        engine.sweep(FEW, Measure(winner=(3, 2), most_calls=calls), ITEMS, resume=path)
    path.write_bytes(path.read_bytes()[: -torn or None])

    assert same(engine.sweep(FEW, rest, ITEMS, resume=path), expected)
    # One call checks that the measure is the same, and a torn line is measured again.
    assert len(rest.calls) == len(whole.calls) - calls + bool(calls) * (1 + (torn > 1))
    done = Measure(winner=(3, 2), most_calls=1)
    assert same(engine.sweep(FEW, done, ITEMS, resume=path), expected)


def test_a_file_of_another_sweep_is_refused_and_kept(engine, tmp_path):
    path, other = tmp_path / "sweep.jsonl", tmp_path / "notes.txt"
    engine.sweep(FEW, Measure(), ITEMS, resume=path)
    stored = path.read_bytes()
    other.write_text("My notes")
    (tmp_path / "damaged").write_bytes(stored.replace(b'"first": 0', b'"first": "', 1))

    for cause, (base, measure, items, file) in {
        "other items": (engine, Measure(), ITEMS[::-1], path),
        "other scores for the base": (engine, Measure(seed=1), ITEMS, path),
        "another model": (engine.variant(layers=[1, 0]), Measure(), ITEMS, path),
        "not a sweep's": (engine, Measure(), ITEMS, other),
        "damaged in its measurement number 1": (engine, Measure(), ITEMS, tmp_path / "damaged"),
    }.items():
        with pytest.raises(kvgrove.StateError, match=cause):
            base.sweep(FEW, measure, items, resume=file)

    assert (path.read_bytes(), other.read_text()) == (stored, "My notes")


def test_a_measure_that_samples_may_resume(engine, tmp_path):
    random = np.random.default_rng(0)
    given = FEW, lambda variant, items: random.normal(size=len(items)), ITEMS

    assert same(*(engine.sweep(*given, resume=tmp_path / "sweep.jsonl") for _ in range(2)))


@pytest.mark.parametrize("as_edited", [False, True])
def test_a_file_of_version_1_opens_whole(engine, tmp_path, as_edited):
    path = Path(shutil.copy(Path(__file__).with_name("sweep1.jsonl"), tmp_path))
    if as_edited:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    candidates = {key: FEW[key] for key in [(2, 1), (3, 2)]}

    sweep = engine.sweep(candidates, Measure(winner=(3, 2), most_calls=1), range(20), resume=path)

    assert same(sweep, engine.sweep(candidates, Measure(winner=(3, 2)), range(20)))


class Item:
    def __init__(self, value):
        self.value = value


def zeros(variant, items):
    return [0] * len(items)


@pytest.mark.parametrize(
    "make",
    [
        lambda engine, n: Item({"a", n}),
        lambda engine, n: {(0, 0): n},
        lambda engine, n: pd.DataFrame({"a": [0] * 50 + [n] + [0] * 50, "b": "text"}),
        lambda engine, n: engine.context([n] + [5] * 200),
    ],
    ids=["object", "tuple key", "frame", "context"],
)
def test_items_that_print_alike_are_told_apart(engine, tmp_path, make):
    def sweep(n):
        return engine.sweep(FEW, zeros, [make(engine, n)] * 2, resume=tmp_path / "sweep.jsonl")

    assert same(sweep(1), sweep(1))
    with pytest.raises(kvgrove.StateError, match="other items"):
        sweep(2)


def test_items_that_cannot_be_hashed_cannot_resume(engine, tmp_path):
    loop = Item(None)
    loop.value = loop
    for item, cause in [(lambda: 1, "lambda"), (loop, "itself"), ((n for n in "a"), "generator")]:
        with pytest.raises(kvgrove.InvalidRequest, match=cause):
            engine.sweep(FEW, zeros, [item] * 2, resume=tmp_path / "sweep.jsonl")


def test_a_failed_write_ends_the_sweep_and_a_candidates_own_oserror_does_not(engine, tmp_path):
    path = tmp_path / "gone" / "sweep.jsonl"
    path.parent.mkdir()

    def measure(variant, items):
        if variant is not engine:
            shutil.rmtree(path.parent)
        return zeros(variant, items)

    with pytest.raises(FileNotFoundError, match=r"sweep\.jsonl"):
        engine.sweep(FEW, measure, range(2), resume=path)
    assert engine.sweep(FEW, measure, range(2)).failures.keys() == FEW.keys()
