"""The shared tier on a server that works."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import shared_store
from kvgrove.frontend import counters
from kvgrove.tiers import lookup
from tests.support.checks import assert_same_bits, wait_until
from tests.support.commands import run_here
from tests.support.stored import block_files, run_python
from tests.support.tiny import random_ids
from tests.support.valkey_server import needs_valkey

pytestmark = [pytest.mark.store, needs_valkey, pytest.mark.filterwarnings("error")]

IDS = random_ids(100)


def calls(server, command):
    """How often the server has run it."""
    text = server.call("INFO", "commandstats").decode()
    return int(text.partition(f"cmdstat_{command}:calls=")[2].partition(",")[0] or 0)


def test_a_second_process_hits_what_one_that_never_closed_computed(
    new_engine, shared, reused, server, tiny_folder
):
    program = f"""
import kvgrove, sys
engine = kvgrove.load(sys.argv[1], cache_url=sys.argv[2], threads=1)
engine.generate({IDS}, max_tokens=40, ignore_eos=True)
"""
    run_python(program, tiny_folder, server.url, env=os.environ | {"PYTHONHASHSEED": "7"})
    tokens = new_engine().generate(IDS, max_tokens=40, ignore_eos=True).context.tokens

    assert reused(shared(), tokens) == 139


@pytest.mark.parametrize(
    ("kept", "more", "hit"),
    [(100, 0, 99), (100, 9, 100), (97, 2, 97), (70, 0, 69), (64, 3, 64), (45, 60, 45), (1, 5, 1)],
)
def test_a_hit_is_exact_to_the_token(shared, share, reused, kept, more, hit):
    share(IDS)
    prompt, engine = [*IDS[:kept], *random_ids(more, 1)], shared()

    assert f"({hit} in the shared store)" in str(engine.explain(prompt))
    assert reused(engine, prompt) == hit == counters(engine).shared_hits


def test_blocks_are_fetched_many_to_a_round_trip(shared, share, reused, monkeypatch):
    from kvgrove.tiers.valkey.connection import Connection  # The core's tests run without valkey.

    prompt, batches, send = random_ids(640), [], Connection.send

    def note(self, commands, size=0):
        batches.append(sum(command[0] == "GETRANGE" for command in commands))
        return send(self, commands, size)

    share(prompt)
    monkeypatch.setattr(lookup, "_PIECE_BYTES", 8 * 8192)
    monkeypatch.setattr(Connection, "send", note)

    assert reused(shared(), prompt) == 639
    assert list(filter(None, batches)) == [8, 8, 4]


def test_scopes_and_variants_stay_apart_and_the_baseline_stays_out(shared, server):
    with shared() as engine:
        engine.generate(IDS, max_tokens=3, use_cache=False)
    assert server.call("DBSIZE") == 0
    with shared() as engine:
        engine.context(IDS, scope="alice")
    engine = shared()

    def hit(engine, scope):
        context = engine.context(IDS, scope=scope, prefill=False)
        return engine.generate(context, max_tokens=1).cached_tokens

    with engine.variant(layers=[1, 0]) as turned:
        assert hit(turned, "alice") == 0
    assert [hit(engine, scope) for scope in ("bob", None, "alice")] == [0, 0, 99]


def test_what_another_wrote_after_a_miss_is_a_hit(shared, share, reused):
    engine = shared()
    assert reused(engine, IDS[:10]) == 0
    assert engine.explain(IDS).cached_tokens == 10
    share(IDS)
    assert reused(engine, IDS) == 99


def test_two_writers_leave_one_whole_copy(shared, share, reused, server):
    prompts = [[*IDS[:96], *random_ids(40, seed)] for seed in range(1, 9)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda order: share(*order), [prompts, prompts[::-1]]))

    assert len(server.blocks()) == 3 + 2 * len(prompts)
    assert [reused(shared(), prompt) for prompt in prompts] == [135] * len(prompts)


def test_a_batch_writes_its_prefix_once_and_a_hit_writes_nothing(new_engine, shared, server):
    prompts = [[*IDS[:96], *random_ids(5, seed)] for seed in range(1, 41)]
    for _ in range(2):
        with shared() as engine:
            assert_same_bits(engine.logits(prompts), new_engine().logits(prompts))
            computed = engine.stats().computed_tokens
        assert calls(server, "set") == calls(server, "strlen") == 3 + 40
    assert computed == 40


def test_a_longer_last_block_replaces_the_shorter(shared, share, reused, server):
    share(IDS[:70], IDS[:75], IDS)
    assert len(server.blocks()) == 4
    assert reused(shared(), IDS[:70]) == 69


def test_each_tier_is_given_what_the_other_had(new_engine, shared, share, reused, server, tmp_path):
    with new_engine(cache_dir=tmp_path) as engine:
        engine.context(IDS[:64])
    share(IDS)
    with shared(cache_dir=tmp_path) as engine:
        assert reused(engine, IDS) == 99
        counted = counters(engine)
    assert (counted.disk_hits, counted.shared_hits, len(block_files(tmp_path))) == (64, 35, 4)

    server.call("FLUSHALL")
    with shared(cache_dir=tmp_path) as engine:
        assert reused(engine, IDS) == 99
    assert reused(shared(), IDS) == 99


def test_every_key_expires_unless_it_is_used(shared, share, reused, server):
    share(IDS)
    names = server.call("KEYS", "*")
    assert len(names) == 8
    for name in names:
        assert server.call("TTL", name) > 6 * 24 * 3600
        server.call("EXPIRE", name, 1000)

    assert reused(shared(), IDS) == 99
    assert min(server.call("TTL", name) for name in names) > 6 * 24 * 3600


def test_a_set_forgets_the_blocks_that_were_evicted(shared, server):
    engine = shared()
    for first in range(3, 63):
        engine.context([first, 5])
        wait_until(server.blocks)
        server.call("DEL", *server.blocks())
    engine.close()

    (name,) = server.call("KEYS", "*children*")
    assert server.call("ZCARD", name) <= 3


def test_the_flag_shares_state_between_commands(server, tiny_folder):
    arguments = ["generate", "Once upon a time " * 9, "-m", tiny_folder, "--threads", "1", "--json"]
    arguments += ["--max-tokens", "2", "--no-cache-dir", "--cache-url", server.url]
    first, second = (json.loads(run_here(arguments).out) for _ in range(2))

    assert (first["cached_tokens"], second["cached_tokens"]) == (0, first["prompt_tokens"] - 1)
    assert first["logprobs"] == second["logprobs"]


def test_the_benchmark_prints_its_comparison(tiny_folder, capsys):
    shared_store.main(["-m", str(tiny_folder), "--threads", "1", "--quick", "--rounds", "1"])
    assert "times sooner" in capsys.readouterr().out
