"""The parts of the benchmark that need no engine: its jobs, and what it makes of the times."""

from itertools import count

import pytest

from benchmarks.common.workloads import FULL, NAMES, make_jobs
from benchmarks.peers.engines.base import Cap, Stopped
from benchmarks.peers.limits import least_work
from benchmarks.peers.summary import problems, summarize
from benchmarks.peers.table import report
from kvgrove.checkpoint import open_checkpoint


def run(engine, number, seconds, token=1, share=1):
    return {
        "engine": engine,
        "workload": "cold",
        "round": number,
        "seconds": seconds,
        "share_run": share,
        "peak_memory": 10**8,
        "first_tokens": [token] if share == 1 else None,
        "near_ties": [[1, 2]],
    }


def results_of(*runs):
    results = {
        "setup": {"model": "m", "cpu": "c", "threads": 2, "quick": False, "gguf": None, "load": {}},
        "versions": {},
        "limits": {"flops": 100, "bytes": 10},
        "work": {"cold": {"flops": 150, "bytes": 3}},
        "runs": runs,
    }
    return results | {"summary": summarize(results)}


def test_no_timed_token_of_a_round_is_used_twice():
    text = count()
    jobs = [job for _ in range(2) for job in make_jobs(FULL, text).values()]

    timed = [token for job in jobs for run in [*job.parts, *job.slots] for token in run]

    assert len(timed) == len(set(timed))


def test_the_least_work_matches_a_count_by_hand(smollm_folder):
    jobs = make_jobs(FULL, count())
    token, pair, row = 212.3e6, 69_120, 56.6e6

    with open_checkpoint(smollm_folder) as checkpoint:
        work = {name: least_work(checkpoint, jobs[name]) for name in NAMES}

    assert work["cold"]["flops"] == pytest.approx(2048 * (token + 1024 * pair), rel=2e-3)
    assert work["fan"]["flops"] == pytest.approx(2048 * (token + 4016 * pair + row), rel=2e-3)
    assert work["fill"]["flops"] == pytest.approx(2040 * (token + 128 * pair) + 64 * row, rel=2e-3)
    assert work["decode"]["bytes"] == pytest.approx(128 * (269e6 + 95 * 23_040), rel=2e-3)


def test_the_ratio_is_against_the_fastest_peer_of_the_same_round():
    cold = results_of(
        *(run("kvgrove", 1, 2), run("llama.cpp", 1, 3), run("openvino", 1, 10)),
        *(run("kvgrove", 2, 4), run("llama.cpp", 2, 20), run("openvino", 2, 10)),
        run("openvino", 3, 0.1),  # This round was cut before our turn.
    )["summary"]["cold"]

    assert cold["ratio"] == {"median": 2, "min": 1.5, "max": 2.5, "count": 2}
    assert cold["share_of_limit"] == pytest.approx({"flops": 0.5, "bytes": 0.1})


@pytest.mark.parametrize(("token", "expected"), [(1, 0), (2, 0), (3, 1)])
def test_another_first_token_is_a_problem_unless_it_nearly_ties(token, expected):
    results = results_of(run("kvgrove", 1, 1), run("openvino", 1, 2, token))

    assert len(problems(results)) == expected


def test_an_estimate_is_marked_wherever_it_is_used():
    text = report(results_of(run("kvgrove", 1, 2), run("transformers", 1, 5, share=0.2)))

    assert "~5 " in text
    assert text.count("~2.50") == 2
    assert "not compared" in text


def test_a_run_beside_other_programs_is_named():
    calm, crowded = run("kvgrove", 1, 2), run("openvino", 1, 5) | {"others_load": 0.7}

    assert "used the CPU during: openvino cold in round 1." in report(results_of(calm, crowded))


def test_the_cap_spares_a_run_that_may_be_the_fastest():
    cap = Cap(seconds=5, finish_within=60)

    cap.check(elapsed=4, share=0.01)
    cap.check(elapsed=30, share=0.6)
    cap.check(elapsed=99, share=1)
    with pytest.raises(Stopped):
        cap.check(elapsed=30, share=0.4)
