"""Which replica gets a request, and what the front reads from a body to decide that."""

import random
from collections import Counter

import pytest

from kvgrove.cluster.serve.placement import BLOCK_BYTES, Holder, Placement, prefix_of
from kvgrove.server.routes.chat import ChatRequest
from kvgrove.server.routes.completions import CompletionRequest
from kvgrove.server.routes.messages import MessagesRequest
from kvgrove.server.routes.responses import ResponseRequest
from kvgrove.server.stored import ResponseStore, StoredResponse


def blocks(letters, scope=None):
    return prefix_of(scope, b"".join(letter.encode() * BLOCK_BYTES for letter in letters))


def test_the_longest_prefix_wins_and_only_for_its_tenant():
    short, long = holders = [Holder(100), Holder(100)]
    short.remember(blocks("ab"), 0)
    long.remember(blocks("abcd"), 0)
    long.load = 5
    assert Placement().place(blocks("abcx"), holders) is long
    assert long.match(blocks("abcd", scope="other")) == 0


def test_a_shared_opening_does_not_draw_all_prompts_to_one_replica():
    placement, holders = Placement(), [Holder(1000) for _ in range(4)]
    chosen = [placement.place(blocks("a" + letter * 20), holders) for letter in "stuvwxyz"]
    assert list(Counter(chosen).values()) == [2] * 4


def test_a_replica_forgets_the_oldest_end_first_but_no_pin():
    holder = Holder(6)
    holder.pinned.update(blocks("pq"))
    for now, letters in enumerate(("pq", "abcd", "wxyz")):
        holder.remember(blocks(letters), now)
    assert [holder.match(blocks(letters)) for letters in ("pq", "abcd", "wxyz")] == [2, 2, 4]


def test_a_much_longer_queue_outweighs_the_prefix():
    busy, idle = holders = [Holder(100), Holder(100)]
    busy.remember(blocks("abcd"), 0)
    busy.load = 16
    assert Placement().place(blocks("abcd"), holders) is idle


def closed_loop(prefixes, replicas, clients):
    placement, holders, running = Placement(), [Holder(1000) for _ in range(replicas)], []
    for letter in prefixes:
        if len(running) == clients:
            running.pop(0).load -= 1
        running.append(placement.place(blocks(letter * 10), holders))
        running[-1].load += 1
        yield letter, running[-1]


@pytest.mark.parametrize("replicas", [2, 4])
def test_a_hot_prefix_spreads_evenly(replicas):
    shares = Counter(holder for _, holder in closed_loop("a" * 400, replicas, 2 * replicas))
    assert len(shares) == replicas
    assert min(shares.values()) > 0.7 * 400 / replicas


def test_a_prefix_that_turns_hot_spreads_within_the_first_burst():
    *_, (_, first), _, _, _, _, (_, sixth) = closed_loop("abcdefgh" * 8 + "z" * 6, 2, 6)
    assert first is not sixth


def test_one_client_stays_with_its_replica():
    assert len(set(closed_loop("a" * 100, 2, 1))) == 1


def test_queues_that_differ_by_chance_seldom_move_a_prefix():
    copies = 0
    for seed in range(20):
        order = random.Random(seed).sample("abcdefgh" * 10, 80)
        copies += len(set(closed_loop(order, 2, 8))) - 8
    assert copies <= 10


def test_a_conversation_reads_alike_in_each_api():
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    last = {"role": "user", "content": [{"type": "text", "text": "c"}]}
    store = ResponseStore(10_000)
    store.put(StoredResponse({"id": "r"}, turns))

    requests = [
        ChatRequest(messages=[{"role": "system", "content": "s"}, *turns, last]),
        ResponseRequest(instructions="s", input="c", previous_response_id="r"),
        MessagesRequest(system="x-anthropic-billing-header: 1\ns", messages=[*turns, last]),
    ]

    [prefix] = {request.prefix(store) for request in requests}
    assert prefix.endswith(b"c\0")


def test_a_batch_is_placed_by_its_first_prompt():
    batch, one = (
        CompletionRequest(prompt=[[-1, 2**70, 3], [4]]),
        CompletionRequest(prompt=[-1, 2**70]),
    )
    assert batch.prefix(None).startswith(one.prefix(None))
    assert (batch.places(8), one.places(8)) == (2, 1)
