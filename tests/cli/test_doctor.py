"""`kvgrove doctor` says what would run and why, checks it, and times it."""

import itertools
import re

import pytest

import kvgrove
from tests.support import cards
from tests.support.commands import assert_refused, run_here


def facts(result):
    return dict(re.findall(r"^(\w[\w ]*): +(.*)$", result.out, re.MULTILINE))


def test_it_prints_what_a_bug_report_needs(run, engine, monkeypatch, tmp_path):
    monkeypatch.setenv("KVGROVE_CACHE_URL", "valkey://:secret@127.0.0.1:1")

    result = run("doctor", "--cache-dir", "tier")

    said = facts(result)
    assert (result.status, result.err) == (0, "")
    assert (said["kvgrove"], said["kernels"]) == (kvgrove.__version__, engine.kernels)
    assert {"Python", "packages", "CPU", "memory", "model"} <= said.keys()
    assert engine.fingerprint.startswith(said["fingerprint"])
    assert said["backend"].startswith("native")
    assert said["check"].startswith("passed")
    assert all(re.match(r"[\d,.]+ tokens/s", said[name]) for name in ("prompt", "decoding"))
    assert "secret" not in result.out
    assert not (tmp_path / "tier").exists()


def test_bits_that_change_fail_it(run, monkeypatch):
    logits, calls = kvgrove.Engine.logits, itertools.count()
    monkeypatch.setattr(kvgrove.Engine, "logits", lambda *given: logits(*given) + next(calls))

    result = run("doctor")

    assert result.status == 1
    assert "other bits after a cache hit" in result.err
    assert "check" not in facts(result)


def test_it_says_why_transformers_runs(family_folder):
    result = run_here(["doctor", "-m", family_folder("gpt_neox"), "--threads", "1"])

    said = facts(result)
    assert result.status == 0
    assert "'gpt_neox' is unsupported" in said["warning"]
    assert said["backend"].startswith("transformers")
    assert "not exact" in said["check"]


def test_the_machine_is_described_before_a_load_fails(run):
    result = run("doctor", "--device", "cuda:99")

    assert_refused(result, "cuda:99")
    assert facts(result)["card"].startswith("none that the native backend can use")


@pytest.mark.triton
def test_it_checks_a_card_again(run, monkeypatch):
    from kvgrove.selftest import verdict

    monkeypatch.setattr("kvgrove.backends.cuda.card.Card", cards.use_host(monkeypatch))
    findings = iter(["draw a wrong token", "give other bits in chunks"])
    monkeypatch.setattr(verdict, "_check", lambda _: verdict.Verdict(False, next(findings)))

    first, second = (run("doctor", "--device", "cuda", "--backend", "native") for _ in range(2))

    assert "sm_90" in facts(first)["card"]
    assert_refused(first, "draw a wrong token")
    assert_refused(second, "other bits in chunks")
