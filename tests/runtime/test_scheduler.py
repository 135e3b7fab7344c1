"""The scheduler by example. A page takes one byte here, so a budget counts pages."""

from kvgrove.cache.tree import Budget, Tree
from kvgrove.runtime.scheduler import Request, Scheduler


class Bench:
    """A scheduler, and a stand-in for the loop that runs no model."""

    def __init__(self, pages=100, chunk_size=64):
        self.tree = Tree(Budget(pages), page_bytes=1)
        self.scheduler = Scheduler(self.tree.budget, chunk_size, ready=lambda request: True)
        self.scheduler.max_rows = 8

    def add(self, tokens, new_tokens=1):
        last = len(tokens) - 1
        request = Request(self.tree, tokens, None, next_row=last, stop_row=last + new_tokens)
        self.scheduler.add(request)
        return request

    def step(self):
        """The positions that each request computes. Each wanted row draws the token 0."""
        computed = {}
        for request, lease, span in self.scheduler.plan().parts:
            computed[request] = range(span.start, span.start + len(span.tokens))
            lease.in_flight -= 1
            lease.commit(request.tokens, max(computed[request].stop, span.write_from))
            request.next_row += span.wanted
            request.tokens += [0] * span.wanted
            if not request.wants_rows:
                self.scheduler.remove(request)
        return computed


def test_a_long_prompt_is_computed_in_chunks():
    bench = Bench()
    long = bench.add([1] * 100)

    assert [bench.step(), bench.step()] == [{long: range(64)}, {long: range(64, 100)}]


def test_a_reply_goes_on_beside_a_long_prompt():
    bench = Bench()
    reply = bench.add([2] * 5, new_tokens=10)
    bench.step()
    long = bench.add([1] * 100)

    assert bench.step() == {reply: range(5, 6), long: range(63)}


def test_a_shared_prefix_is_computed_by_one_request_while_the_other_waits():
    bench = Bench()
    first, second = bench.add([1] * 20 + [2]), bench.add([1] * 20 + [3])

    assert [bench.step(), bench.step()] == [{first: range(21)}, {second: range(20, 21)}]


def test_a_full_hit_computes_its_last_token_for_the_row():
    bench = Bench()
    bench.add([1] * 20)
    bench.step()
    again = bench.add([1] * 20)

    assert bench.step() == {again: range(19, 20)}


def test_the_youngest_is_preempted_when_memory_runs_out():
    bench = Bench(pages=2)
    older, younger = bench.add([1] * 32, new_tokens=5), bench.add([2] * 32, new_tokens=5)
    bench.step()

    assert bench.step() == {older: range(32, 33)}
    assert younger in bench.scheduler.waiting
