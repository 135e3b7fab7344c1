"""The parts of `kvgrove fill --replicas` that need no Ray."""

import pickle
from itertools import count, pairwise

import pytest

import kvgrove
from kvgrove.cluster.fill import replica as fill_replica
from kvgrove.cluster.fill.replica import Filled, FillReplica, Order, Shard
from kvgrove.cluster.fill.shards import LOAD, Dealer
from kvgrove.labels.low_mass import LowMassCount
from kvgrove.labels.templates.fill import FillTask
from tests.support.commands import assert_refused, run_here

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

FORM = "Say what it is worth.\nReview: {review}\nStars: {stars:1..5}\nWhy: {why:text(3)}\n"
SHARD = Shard(0, [{"review": text} for text in ("good", "bad", "long story")])


class Died(BaseException):
    pass


@pytest.fixture
def order(engine, tiny_folder):
    return Order(str(tiny_folder), {}, 1, FillTask(FORM), engine.fingerprint)


def retry_as_the_pool_does(order, shard, monkeypatch, step, is_deadly):
    """Return the results as one, and how many processes died in `fill_replica.<step>`."""
    real = getattr(fill_replica, step)

    def dying(*arguments, **keywords):
        if is_deadly(*arguments):
            raise Died
        return real(*arguments, **keywords)

    monkeypatch.setattr(fill_replica, step, dying)
    dealer, work, results = Dealer(shard.records, len(shard.records), 1), LOAD, []
    for deaths in range(20):
        replica = FillReplica(order)
        try:
            while work and not any(filled.failure for filled in results):
                results += dealer.in_order(work, replica.fill(work))
                work = dealer.next_shard()
        except Died:
            work = dealer.after_death(work)
            continue
        finally:
            replica.close()
        rows = [row for filled in results for row in filled.rows]
        shown = [warning for filled in results for warning in filled.warnings]
        return Filled(rows, shown, results[-1].failure, 0.0), deaths
    pytest.fail("It would be tried for ever.")


def answers(rows):
    return [(row.values, row.scores["stars"].logprobs) for row in rows]


def test_a_replica_that_dies_once_costs_no_row(order, engine, monkeypatch):
    calls = count()
    filled, deaths = retry_as_the_pool_does(
        order, SHARD, monkeypatch, "run_part", lambda *_: not next(calls)
    )
    filled = pickle.loads(pickle.dumps(filled))

    assert (deaths, filled.failure) == (1, None)
    assert answers(filled.rows) == answers(engine.fill(FORM, SHARD.records))
    assert any("A replica died" in str(warning) for warning in filled.warnings)


def test_a_replica_reports_the_tokens_of_each_shard(order):
    replica = FillReplica(order)
    first, second = replica.fill(SHARD).tokens, replica.fill(SHARD).tokens
    stats = replica._engine.stats()
    replica.close()

    assert first[1] > second[1]
    assert (first[0] + second[0], first[1] + second[1]) == (
        stats.cached_tokens,
        stats.computed_tokens,
    )


def test_a_low_mass_is_counted_over_the_run_and_not_over_a_shard(order, engine):
    with pytest.warns(kvgrove.LowMassWarning, match="of 3 rows") as alone:
        list(engine.fill(FORM, SHARD.records))
    said, replica = [], FillReplica(order)
    low = LowMassCount(order.task.slots, 3, lambda _, message: said.append(message))
    for shard in (Shard(0, SHARD.records[:2]), Shard(2, SHARD.records[2:])):
        filled = pickle.loads(pickle.dumps(replica.fill(shard)))
        assert filled.warnings == []
        for warnings in filled.low_mass:
            low.count(warnings)
    replica.close()

    assert said == [str(each.message) for each in alone]


def test_rows_that_kill_every_time_become_bad_rows_and_spare_the_others(order, engine, monkeypatch):
    def is_deadly(engine, task, records, calibration):
        return any(record["review"] != "good" for record in records)

    filled, deaths = retry_as_the_pool_does(order, SHARD, monkeypatch, "run_part", is_deadly)

    assert deaths == 6  # Twice for the shard, and twice for each such row.
    assert answers(filled.rows[:1]) == answers(engine.fill(FORM, SHARD.records[:1]))
    assert ["ended its replica" in str(row.error) for row in filled.rows] == [False, True, True]


def test_a_model_that_kills_as_it_loads_ends_the_run_and_blames_no_row(order, monkeypatch):
    filled, _ = retry_as_the_pool_does(order, SHARD, monkeypatch, "load_replica", lambda *_: True)

    assert filled.rows == []
    assert isinstance(filled.failure, OSError)
    assert "while it loaded" in str(filled.failure)


@pytest.mark.parametrize(
    ("model", "words"), [("other", 'precision="portable"'), ("missing", "Every machine needs")]
)
def test_a_replica_unlike_the_driver_computes_nothing(engine, tiny_model, tmp_path, model, words):
    folder = tiny_model(seed=1) if model == "other" else tmp_path / model
    replica = FillReplica(Order(str(folder), {}, 1, FillTask(FORM), engine.fingerprint))

    for filled in (replica.fill(SHARD), replica.fill(SHARD)):
        assert filled.rows == []
        assert isinstance(filled.failure, kvgrove.Error)
        assert words in str(filled.failure)


@pytest.mark.parametrize("replicas", [1, 2, 7, 1000])
@pytest.mark.parametrize("rows", [0, 1, 2, 9, 100, 20_000])
def test_shards_hold_each_row_once_and_give_every_replica_work(rows, replicas):
    records = [{"n": str(n)} for n in range(rows)]
    shards = list(iter(Dealer(records, rows, replicas).next_shard, None))

    assert [record for shard in shards for record in shard.records] == records
    assert all(b.first == a.first + len(a.records) for a, b in pairwise(shards))
    assert len(shards) >= min(rows, replicas) * 2 / 3
    assert all(0 < len(shard.records) <= 64 for shard in shards)


@pytest.mark.parametrize("length", [10, 1 << 20])
def test_behind_a_slow_shard_only_a_bounded_part_of_an_endless_file_is_read(length):
    numbers, record = count(), {"text": "x" * length}
    dealer = Dealer((record for _ in numbers), 10**12, 2)
    slow, later = dealer.next_shard(), []
    for shard in iter(dealer.next_shard, None):
        later.append(shard)
        assert dealer.in_order(shard, Filled([shard.first] * len(shard.records), [], None, 0)) == []
    read = next(numbers)

    assert read == sum(len(shard.records) for shard in [slow, *later])
    assert read <= 2 * 256 * 64
    assert read * length <= 128 << 20
    results = dealer.in_order(slow, Filled([0] * len(slow.records), [], None, 0))
    assert [filled.rows[0] for filled in results] == [shard.first for shard in [slow, *later]]
    assert dealer.next_shard().first == read


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--replicas", "0"], "--replicas"), (["--ray-address", "auto"], "needs --replicas")],
)
def test_bad_flags_are_refused(flags, words):
    assert_refused(run_here(["fill", "{a:1..2}", "-", *flags]), words)
