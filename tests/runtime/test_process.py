"""The engine as part of a process: Ctrl-C, fork, exit, threads, idle CPU and peak memory."""

import gc
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import kvgrove
from tests.support.checks import assert_same_bits, wait_until
from tests.support.steps import Steps
from tests.support.tiny import random_ids


def run_python(code, *arguments):
    """Run `code` in a new interpreter, which must end cleanly, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


CALLS = {
    "generate": lambda engine, prompt: engine.generate(prompt),
    "batch": lambda engine, prompt: engine.generate([prompt, [*prompt, 1]]),
    "sample": lambda engine, prompt: engine.sample(prompt, n=4, temperature=1),
    "logits": lambda engine, prompt: engine.logits(prompt),
    "logprobs": lambda engine, prompt: engine.logprobs(prompt),
    "context": lambda engine, prompt: engine.context(prompt),
    "pin": lambda engine, prompt: engine.context(prompt, prefill=False).pin(),
    "score": lambda engine, prompt: engine.score(prompt, ["A", "B"]),
    "result": lambda engine, prompt: engine.stream(prompt).result(),
    "pieces": lambda engine, prompt: list(engine.stream(prompt)),
}


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_cancels_within_a_step_and_leaves_the_engine_usable(new_engine, ctrl_c, call):
    prompt, engine = random_ids(400), new_engine(chunk_size=20)

    def interrupt_the_third(step):
        if step == 2:
            time.sleep(0.1)  # The caller is waiting by now.
            ctrl_c()
            wait_until(lambda: interrupted)

    interrupted = False
    Steps(engine, before=interrupt_the_third)
    with pytest.raises(KeyboardInterrupt):
        CALLS[call](engine, prompt)
    interrupted = True

    engine.logits([0])
    assert engine.stats().computed_tokens == 3 * 20 + 1
    assert_same_bits(engine.logits(prompt), new_engine().logits(prompt))
    assert engine.stats().cached_tokens >= 40
    engine.clear()
    assert engine.stats().memory_used == 0


def test_a_forked_child_is_refused_and_the_parent_works_on(tiny_folder):
    printed = run_python(
        """
        import os, sys, warnings, kvgrove
        warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of any threads.
        engine = kvgrove.load(sys.argv[1], threads=2)
        cold = engine.logits([5, 6, 7])
        job = engine.stream([5], max_tokens=8000, temperature=1, ignore_eos=True)
        if os.fork() == 0:
            for use in (lambda: engine.generate([5]), engine.stats, job.result, lambda: list(job)):
                try:
                    use()
                except kvgrove.Error as error:
                    print("fork" in str(error))
            job.cancel()
            engine.close()
            with kvgrove.load(sys.argv[1], threads=2) as own:
                print((own.logits([5, 6, 7]) == cold).all())
            sys.exit(0)
        print(os.wait()[1], (engine.logits([5, 6, 7]) == cold).all())
        """,
        tiny_folder,
    )
    assert printed.split() == ["True"] * 5 + ["0", "True"]


def test_labelling_is_imported_on_first_use():
    printed = run_python(
        """
        import sys, kvgrove
        print("kvgrove.labels" in sys.modules, {*kvgrove.__all__} <= {*dir(kvgrove)})
        from kvgrove import *
        print(Question.__name__, hasattr(kvgrove, "nothing"))
        """
    )
    assert printed.split() == ["False", "True", "Question", "False"]


def test_a_program_may_end_with_a_job_running_and_never_imports_torch(tiny_folder):
    printed = run_python(
        """
        import sys, kvgrove
        engine = kvgrove.load(sys.argv[1], threads=2)
        job = engine.stream([5], max_tokens=8000, temperature=1, ignore_eos=True)
        next(job.tokens())
        print(job.done(), "torch" in sys.modules)
        """,
        tiny_folder,
    )
    assert printed.split() == ["False", "False"]


def test_an_abandoned_generator_may_be_collected_on_the_engines_own_thread(tiny_folder):
    printed = run_python(
        """
        import faulthandler, gc, sys, kvgrove
        engine = kvgrove.load(sys.argv[1], threads=1)

        def pieces():
            with engine.context("ABC").pin():
                with engine.stream("ABC", max_tokens=8000, logit_bias={68: 100}) as job:
                    yield from job

        gc.disable()
        cycle = [pieces()]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        faulthandler.dump_traceback_later(30, exit=True)
        engine._instance.loop.call(gc.collect)
        engine.clear()
        print(engine.stats().memory_used)
        """,
        tiny_folder,
    )
    assert printed.split() == ["0"]


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.parametrize("ending", ["close", "forget"])
def test_an_engine_leaves_no_thread_behind(new_engine, tiny_folder, ending):
    new_engine().generate("Starts the threads that libraries keep.", max_tokens=1)
    before = thread_ids()
    engine = kvgrove.load(tiny_folder, threads=4)
    engine.generate(random_ids(200), max_tokens=2)
    assert len(thread_ids() - before) >= 4

    if ending == "close":
        engine.close()
    else:
        del engine
        gc.collect()

    wait_until(lambda: thread_ids() <= before, seconds=10)


def test_a_job_keeps_its_engine_alive(tiny_folder):
    job = kvgrove.load(tiny_folder, threads=1).stream([5], max_tokens=300, ignore_eos=True)
    gc.collect()
    assert job.result(timeout=60).finish_reason == "length"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the scheduler's counters in /proc")
def test_an_idle_engine_is_never_scheduled(new_engine):
    before = thread_ids()
    new_engine(threads=3).generate(random_ids(200), max_tokens=5)

    def cpu_nanoseconds():
        paths = (f"/proc/self/task/{thread}/schedstat" for thread in sorted(threads))
        return [Path(path).read_text().split()[0] for path in paths]

    def rests():
        start = cpu_nanoseconds()
        time.sleep(1.2)
        return cpu_nanoseconds() == start

    time.sleep(0.1)
    threads = thread_ids() - before
    assert len(threads) >= 3
    wait_until(rests, seconds=10)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in /proc")
@pytest.mark.parametrize(
    ("model", "tokens"),
    [
        ("smollm_folder", 520),
        ("gpt2_folder", 100),
        pytest.param("smollm_folder", 8000, marks=pytest.mark.slow),
    ],
)
def test_peak_memory_is_the_weights_and_the_state_and_250_mb(request, model, tokens):
    folder = request.getfixturevalue(model)
    printed = run_python(
        """
        import json, re, sys, kvgrove
        engine = kvgrove.load(sys.argv[1])
        prompt = list(range(100, 100 + int(sys.argv[2])))
        engine.logprobs(prompt)
        engine.sample(prompt, n=16, max_tokens=3, temperature=1, top_p=0.9)
        peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())
        print(json.dumps([int(peak[1]) * 1024, engine.stats().memory_used]))
        """,
        folder,
        tokens,
    )
    peak, state = json.loads(printed)
    weights = (folder / "model.safetensors").stat().st_size
    print(f"peak {peak / 1e6:.0f} MB, weights {weights / 1e6:.0f} MB, state {state / 1e6:.0f} MB")
    assert peak <= weights + state + 250e6


def test_cleared_state_goes_back_to_the_system(new_engine, tiny_model):
    engine = new_engine(tiny_model(hidden=16, heads=16, kv_heads=16, head_dim=128, layers=4))
    engine.logits([random_ids(64, seed) for seed in range(32)])
    state, resident = engine.stats().memory_used, psutil.Process().memory_info().rss
    assert state > 60e6

    engine.clear()

    assert resident - psutil.Process().memory_info().rss > 0.8 * state


@pytest.mark.parametrize("is_variant", [False, True])
def test_close_in_a_signal_handler_does_not_wait_for_the_interrupted_call(
    new_engine, monkeypatch, is_variant
):
    engine = new_engine().variant(layers=[0]) if is_variant else new_engine()
    monkeypatch.setattr("kvgrove.runtime.loop._NESTED_CLOSE_SECONDS", 0.05)
    # A call asks this while it holds the lock that the loop needs to close.
    engine._instance.tree.can_ever_hold = lambda *_: signal.raise_signal(signal.SIGTERM) or True
    previous = signal.signal(signal.SIGTERM, lambda *_: engine.close())
    try:
        with pytest.raises(kvgrove.Error, match="closed"):
            engine.generate("AB", max_tokens=2000, ignore_eos=True)
    finally:
        signal.signal(signal.SIGTERM, previous)

    wait_until(lambda: "closed" in repr(engine))
