"""Time lm-eval on a local few-shot task: its `hf` model, kvgrove in process, and the server.

    python -m benchmarks.harness [--model NAME] [--questions 50] [--threads 2]

Loading is not timed. Every run starts with an empty cache, so the shots are part of its time.
"""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path

import kvgrove
from benchmarks.common.machine import cpu_name, usable_cores
from benchmarks.serving import DEFAULT_MODEL, server_process

TASK = "kept_things"
SHOTS = 5
# lm-eval's libraries would otherwise report each loaded data set to the hub.
OFFLINE = {"HF_DATASETS_OFFLINE": "1", "HF_EVALUATE_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

KEEPERS = "baker sailor farmer painter doctor tailor miller teacher pilot judge cook guard"
KINDS = "copper wooden broken yellow heavy ancient silver striped dusty spare tiny green"
THINGS = "kettle ladder lantern basket hammer mirror violin blanket compass clock jar map"
PLACES = [
    f"{preposition} the {place}"
    for preposition in ("behind", "under", "next to", "on top of")
    for place in ("kitchen table", "garden bench", "old piano", "blue cupboard", "stone oven")
]


def make_question(rng, facts):
    """A few facts on who keeps what where, and a question on one of them."""
    keepers, kinds, nouns = KEEPERS.split(), KINDS.split(), THINGS.split()
    things = [f"{kind} {noun}" for kind, noun in zip(kinds, rng.sample(nouns, 12), strict=True)]
    places = rng.sample(PLACES, max(facts, 4))
    rows = list(zip(rng.sample(keepers, facts), rng.sample(things, facts), places, strict=False))
    keeper, thing, place = rows[0]
    rng.shuffle(rows)
    choices = rng.sample(places[:4], 4)
    story = " ".join(f"The {who} keeps the {what} {where}." for who, what, where in rows)
    return {
        "text": f"{story}\nWhere does the {keeper} keep the {thing}?\nAnswer:",
        "choices": choices,
        "answer": choices.index(place),
    }


def write_task(folder, questions=50, facts_per_shot=12):
    """Write the task into `folder`. The default shots come to about 800 tokens of SmolLM2."""
    rng = random.Random(0)
    splits = {
        "train": [make_question(rng, facts_per_shot) for _ in range(SHOTS)],
        "test": [make_question(rng, 3) for _ in range(questions)],
    }
    for name, rows in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {name: str(folder / f"{name}.jsonl") for name in splits}
    config = {
        "task": TASK,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "datasets")},
        "output_type": "multiple_choice",
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": SHOTS,
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / f"{TASK}.yaml").write_text(json.dumps(config))


def run_task(model, folder):
    """Return the seconds taken, and the (log-likelihood, is greedy) of every choice in order."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    tasks = TaskManager(include_path=str(folder), include_defaults=False).load([TASK])
    start = time.perf_counter()
    results = lm_eval.evaluate(model, tasks, bootstrap_iters=0)
    seconds = time.perf_counter() - start
    samples = sorted(results["samples"][TASK], key=lambda sample: sample["doc_id"])
    return seconds, [tuple(pair) for sample in samples for pair in sample["filtered_resps"]]


def run_ways(options, folder):
    """Yield each way's name, its seconds and its results. `hf` comes first."""
    import torch
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from kvgrove.integrations.lm_eval import KvgroveLM

    torch.set_num_threads(options.threads)
    yield "hf", *run_task(HFLM(options.model, device="cpu", dtype=options.hf_dtype), folder)
    with kvgrove.load(options.model, threads=options.threads) as engine:
        yield "kvgrove", *run_task(KvgroveLM(engine), folder)
    with server_process("-m", options.model, "--threads", options.threads) as (_, url):
        remote = LocalCompletionsAPI(f"{url}/v1/completions", model=options.model, batch_size=16)
        yield "local-completions", *run_task(remote, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--questions", type=int, default=50)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--hf-dtype", default="float32", help="bfloat16 is faster on some CPUs")
    options = parser.parse_args()
    os.environ.update(OFFLINE)
    with tempfile.TemporaryDirectory() as folder:
        write_task(Path(folder), options.questions)
        runs = list(run_ways(options, Path(folder)))
    print(
        f"{options.model}, {options.questions} questions, {options.threads} threads, {cpu_name()}"
    )
    _, hf_seconds, hf_results = runs[0]
    for name, seconds, results in runs:
        error = max(abs(own[0] - hf[0]) for own, hf in zip(results, hf_results, strict=True))
        print(f"{name:18} {seconds:7.1f} s  {hf_seconds / seconds:5.1f}x  differs by {error:.4f}")


if __name__ == "__main__":
    main()
