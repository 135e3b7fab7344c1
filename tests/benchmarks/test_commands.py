"""The benchmarks run and report. No test here looks at a speed."""

import importlib
import json
import re
import shutil
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as command
from benchmarks import chat, families
from benchmarks.common.workloads import NAMES, QUICK, make_jobs
from benchmarks.peers.engines.base import Setup
from benchmarks.peers.runner import Runner
from benchmarks.peers.settings import BestSettings, default_settings
from kvgrove.checkpoint import open_checkpoint
from tests.support.tiny import random_ids

pytestmark = pytest.mark.slow


@pytest.fixture
def benchmark(tiny_folder, tmp_path):
    def benchmark(*arguments, model=tiny_folder):
        folders = ["--out", tmp_path / "out", "--work-dir", tmp_path]
        status = command.main([*map(str, ["-m", model, "--quick", *folders, *arguments])])
        return status, json.loads((tmp_path / "out" / "results.json").read_text())

    return benchmark


def test_the_command_times_the_whole_work_and_keeps_earlier_rounds(benchmark, tmp_path, capsys):
    status, results = benchmark("--engines", "kvgrove", "--threads", 1)

    assert status == 0
    computed = {run["workload"]: run["computed_tokens"] for run in results["runs"]}
    assert (computed["cold"], computed["long"]) == (QUICK.cold, QUICK.long)
    assert 0.9 < computed["rate"] / (QUICK.rate_items * QUICK.rate_item) <= 1
    assert 0.9 < computed["fan"] / (QUICK.fan_branches * QUICK.fan_tokens) <= 1
    assert list(results["summary"]) == list(NAMES)
    assert "GFLOP/s" in capsys.readouterr().out
    assert (tmp_path / "out" / "results.png").read_bytes().startswith(b"\x89PNG")

    assert benchmark("--engines", "kvgrove", "--threads", 1, "--rounds", 0) == (0, results)
    with pytest.raises(SystemExit, match="differs in threads"):
        benchmark("--engines", "kvgrove", "--threads", 3)


def test_the_transformers_driver_does_the_same_work_as_ours(tiny_folder):
    def driver(name, settings):
        module = importlib.import_module(f"benchmarks.peers.engines.{name}_driver")
        return module.EngineDriver(Setup(str(tiny_folder), 1, 0, 0, settings))

    ours = driver("kvgrove", {"precision": "portable"})
    theirs = driver("transformers", default_settings("transformers", "") | {"dtype": "float32"})
    with ours.engine:
        for job in make_jobs(QUICK, iter(random_ids(4000))).values():
            ours.prepare(job.prefix)
            theirs.prepare(job.prefix)
            pairs = list(zip(ours.run(job), theirs.run(job), strict=True))
            assert sum(a == b for a, b in pairs) >= 0.9 * len(pairs), job.name


def test_an_engine_that_dies_is_reported_for_each_of_its_jobs(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    jobs = make_jobs(QUICK, count())

    with open_checkpoint(folder) as checkpoint:
        runner = Runner(checkpoint, 1, tmp_path)
        runs = list(runner.run("kvgrove", {}, jobs["warm-up"], [jobs["cold"], jobs["rate"]], {}))

    assert [run["workload"] for run in runs] == ["cold", "rate"]
    assert all("tokenizer.json" in run["error"] for run in runs)


def test_a_missing_peer_is_named_and_not_installed(monkeypatch, capsys):
    monkeypatch.setattr(command, "installed_version", lambda package: None)

    with pytest.raises(SystemExit):
        command.main(["--engines", "kvgrove", "openvino"])

    assert "not installed: openvino-genai gguf" in capsys.readouterr().err


def test_tuning_keeps_the_fastest_setting_that_works(tmp_path):
    class ScriptedRunner:
        def run(self, engine, settings, *_):
            seconds = {256: 1, 512: 2, 2048: 3}[settings["batch_tokens"]]
            failed = settings["kv"] != default_settings(engine, "cold")["kv"]
            return [{"error": "unsupported"} if failed else {"seconds": seconds}]

    jobs = make_jobs(QUICK, count())
    path = tmp_path / "settings.json"

    BestSettings(path, {}).tune(ScriptedRunner(), "openvino", jobs["warm-up"], [jobs["cold"]])

    expected = default_settings("openvino", "cold") | {"batch_tokens": 256}
    assert BestSettings(path, {}).get("openvino", "cold") == expected


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("footprint", r"first token.*\| [\d.]+ s"),
        ("speculation", r"a copy of a passage.*/24"),
        ("start", r"kvgrove, without +\| [\d.]+"),
    ],
)
def test_a_small_benchmark_prints_its_table(name, line, tiny_folder, capsys):
    model = ["-m", str(tiny_folder), "--threads", "1"]

    importlib.import_module(f"benchmarks.{name}").main([*model, "--quick", "--rounds", "1"])

    assert re.search(line, capsys.readouterr().out)


def test_chat_prints_a_gain_for_each_case(tiny_folder, capsys):
    models = ["-m", str(tiny_folder), "--draft", str(tiny_folder)]

    chat.main([*models, "--threads", "1", "--quick", "--prompts", "2"])

    cases = re.findall(r"(\w+) +\| kvgrove, drafting .*\| [\d.]+ \(", capsys.readouterr().out)
    assert cases == ["greedy", "sampled", "unguessable"]


def test_label_counts_the_prefix_once_and_gives_the_peer_a_sample(family_folder):
    sent = []
    peer = SimpleNamespace(server=lambda path: nullcontext(sent.append))
    options = SimpleNamespace(quick=True, threads=1)

    rows = families.label(family_folder("qwen3_5_text"), iter(random_ids(5000)), options, peer)

    computed = int(re.sub(r"\D", "", rows[1][0]))
    assert 0 <= computed - (families.PREFIX + 36 * families.ITEM - 8) <= 72
    assert list(map(len, sent)) == [16, 16, 1, 1, 1, 1]


def test_all_peers_agree_with_us_on_a_real_model(benchmark, smollm_folder):
    status, results = benchmark("--cap", 600, model=smollm_folder)

    assert status == 0
    for workload in results["summary"].values():
        _, *peers = workload["engines"].values()
        assert len(peers) == 3
        assert all(
            peer["first_tokens"]["equal"] + peer["first_tokens"]["near_tie"] for peer in peers
        )
