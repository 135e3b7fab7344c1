"""Streaming, cancelling, threads, asyncio, and a step that fails."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvgrove
from tests.support.checks import wait_until
from tests.support.steps import Steps
from tests.support.tiny import random_ids

pytestmark = pytest.mark.all_backends

PROMPT = random_ids(30)
SEEDED = {"max_tokens": 40, "temperature": 1, "seed": 1, "ignore_eos": True}
ENDLESS = {**SEEDED, "max_tokens": 8000}


def assert_all_memory_returns(engine):
    engine.clear()
    assert engine.stats().memory_used == 0


def test_a_stream_is_the_reply_in_pieces(new_engine, assert_same):
    expected, engine = new_engine().generate(PROMPT, **SEEDED), new_engine()

    with engine.stream(PROMPT, **SEEDED) as job:
        pieces = list(job)

    assert "".join(pieces) == expected.text
    assert all(pieces)
    assert job.done()
    assert_same(job.result(), expected)
    assert list(engine.stream(PROMPT, **SEEDED).tokens()) == list(expected.tokens)


def test_stream_returns_before_any_work_is_done(engine):
    with Steps(engine).held():
        job = engine.stream(PROMPT, **SEEDED)
        assert not job.done()
        with pytest.raises(TimeoutError):
            job.result(timeout=0.01)

    assert len(job.result(timeout=60).tokens) == 40


def test_pieces_arrive_while_the_job_runs(engine):
    steps = Steps(engine)
    with steps.held():
        job = engine.stream(PROMPT, logit_bias={68: 100}, max_tokens=100)
        steps.allow(1)
        assert next(iter(job)) == "A"
        assert not job.done()


def test_a_late_job_joins_the_running_batch(new_engine, assert_same):
    engine = new_engine()
    with engine.stream(PROMPT, **ENDLESS) as long:
        next(long.tokens())
        short = engine.generate(random_ids(50, 1), **SEEDED)
        assert not long.done()

    assert_same(short, new_engine().generate(random_ids(50, 1), **SEEDED))


def test_a_long_prefill_does_not_stall_a_job_that_decodes(new_engine):
    engine = new_engine(chunk_size=16)
    steps = Steps(engine)
    with steps.held():
        decoding = engine.stream([5, 6], **{**SEEDED, "max_tokens": 5})
        prefilling = engine.stream(random_ids(1000))
        steps.allow(7)
        assert decoding.done()
        prefilling.cancel()


def test_leaving_the_block_cancels_and_keeps_the_part_so_far(new_engine):
    engine = new_engine()
    with engine.stream(PROMPT, **ENDLESS) as job:
        next(job.tokens())

    reply = job.result(timeout=60)
    assert reply.finish_reason == "cancelled"
    assert 1 <= len(reply.tokens) < 8000
    alone = new_engine().generate(PROMPT, **{**SEEDED, "max_tokens": len(reply.tokens)})
    assert (reply.tokens, reply.text) == (alone.tokens, alone.text)
    assert_all_memory_returns(engine)


def test_cancelling_a_finished_job_changes_nothing(engine):
    job = engine.stream(PROMPT, **SEEDED)
    reply = job.result()
    job.cancel()
    job.cancel()
    assert job.result().finish_reason == reply.finish_reason == "length"


def test_cancelling_a_prefill_frees_the_job_that_waits_on_it(new_engine, assert_same):
    prefix, engine = random_ids(500), new_engine(chunk_size=50)
    steps = Steps(engine)
    with steps.held():
        first = engine.stream([*prefix, 1], **SEEDED)
        second = engine.stream([*prefix, 2], **SEEDED)
        steps.allow(3)
        first.cancel()

    cancelled, reply = first.result(timeout=60), second.result(timeout=60)
    assert (cancelled.finish_reason, list(cancelled.tokens)) == ("cancelled", [])
    assert reply.cached_tokens >= 150
    assert_same(reply, new_engine().generate([*prefix, 2], **SEEDED))
    assert_all_memory_returns(engine)


def test_a_job_cancelled_before_it_starts_computes_nothing(engine):
    steps = Steps(engine)
    with steps.held():
        engine.stream(PROMPT, max_tokens=1)
        steps.allow(0)
        job = engine.stream(random_ids(100, 1))
        job.cancel()

    assert job.result(timeout=60).finish_reason == "cancelled"
    assert list(job) == []
    assert engine.stats().computed_tokens == len(PROMPT)


@pytest.mark.slow_on_transformers
def test_callers_on_many_threads_get_what_they_would_alone(new_engine, assert_same):
    prefix = random_ids(100)
    prompts = [prefix[: 9 * index] + random_ids(20, index + 1) for index in range(12)]
    alone, engine = new_engine(), new_engine(memory="200KB", chunk_size=40, threads=2)
    expected = [(alone.generate(prompt, **SEEDED), alone.logprobs(prompt)) for prompt in prompts]

    def call(index):
        with engine.stream(prompts[index - 1], **ENDLESS):
            reply = engine.generate(prompts[index], **SEEDED)
        if index % 3 == 0:
            engine.clear()
        assert engine.stats().memory_used <= 200_000
        return reply, engine.logprobs(prompts[index])

    with ThreadPoolExecutor(12) as pool:
        for index, (reply, logprobs) in enumerate(pool.map(call, range(12))):
            assert_same(reply, expected[index][0])
            assert_same(logprobs, expected[index][1])
    assert_all_memory_returns(engine)


def test_two_threads_may_wait_for_one_job(engine, assert_same):
    job = engine.stream(PROMPT, **SEEDED)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(job.result, [60, 60])
    assert_same(first, second)


def test_async_for_and_await(new_engine, assert_same):
    expected, engine = new_engine().generate(PROMPT, **SEEDED), new_engine()

    async def main():
        job = engine.stream(PROMPT, **SEEDED)
        pieces = [piece async for piece in job]
        return pieces, await asyncio.gather(job, engine.stream(PROMPT, **SEEDED))

    pieces, replies = asyncio.run(main())

    assert "".join(pieces) == expected.text
    for reply in replies:
        assert_same(reply, expected)


def test_waiting_for_a_job_leaves_the_event_loop_free(engine):
    async def read(job):
        return [piece async for piece in job]

    async def main():
        with Steps(engine).held():
            job = engine.stream(PROMPT, **SEEDED)
            waiting = asyncio.gather(job, read(job))
            await asyncio.sleep(0.01)
            assert not waiting.done()
        return await waiting

    reply, pieces = asyncio.run(main())
    assert "".join(pieces) == reply.text


def test_a_job_outlives_the_event_loop_that_waited_for_it(engine):
    async def first_piece(job):
        async for piece in job:
            return piece

    job = engine.stream(PROMPT, max_tokens=400, temperature=1, logit_bias={68: 50, 69: 50})

    assert asyncio.run(first_piece(job))
    assert len(job.result(timeout=60).tokens) == 400


def test_a_failed_step_reaches_its_jobs_and_publishes_nothing(new_engine, assert_same):
    prompt, engine = random_ids(200), new_engine(chunk_size=50)
    Steps(engine).fail(step=2, error=MemoryError("out of luck"))

    with pytest.raises(kvgrove.Error, match="out of luck"):
        engine.generate(prompt, **SEEDED)

    reply = engine.generate(prompt, **SEEDED)
    assert reply.cached_tokens == 100
    assert_same(reply, new_engine().generate(prompt, **SEEDED))
    assert_all_memory_returns(engine)


def test_a_failed_step_spares_the_job_that_waited_for_its_prefix(new_engine, assert_same):
    prefix, engine = random_ids(200), new_engine(chunk_size=50)
    steps = Steps(engine)
    steps.fail(step=1, error=RuntimeError("out of luck"))
    with steps.held():
        failing, waiting = (engine.stream([*prefix, last], **SEEDED) for last in (1, 2))

    async def read():
        return [piece async for piece in failing]

    for wait in (failing.result, lambda: list(failing), lambda: asyncio.run(read())):
        with pytest.raises(kvgrove.Error, match="out of luck"):
            wait()
    assert_same(waiting.result(timeout=60), new_engine().generate([*prefix, 2], **SEEDED))


def test_close_cancels_what_runs_and_what_waits(new_engine):
    engine = new_engine()
    jobs = engine.stream([PROMPT, random_ids(8000, 1)], **ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        started = threading.Event()
        blocked = pool.submit(lambda: started.set() or jobs[0].result())
        started.wait()
        wait_until(lambda: engine.stats().computed_tokens)

        engine.close()

        assert blocked.result(timeout=60).finish_reason == "cancelled"
    assert [job.done() for job in jobs] == [True, True]
    assert jobs[1].result().finish_reason == "cancelled"


def test_close_ends_a_call_that_has_no_partial_result(new_engine):
    engine = new_engine(chunk_size=1)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(engine.logits, random_ids(8000))
        wait_until(lambda: engine.stats().computed_tokens)

        engine.close()

        with pytest.raises(kvgrove.Error, match="closed"):
            call.result(timeout=60)


@pytest.mark.parametrize("call", ["generate", "sample", "stream", "logits", "logprobs"])
def test_use_after_close_raises(tiny_folder, call):
    with kvgrove.load(tiny_folder, threads=1) as engine:
        pass
    engine.close()

    for use in (lambda: getattr(engine, call)(PROMPT), engine.stats, engine.clear):
        with pytest.raises(kvgrove.Error, match="closed"):
            use()
