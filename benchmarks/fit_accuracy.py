"""How often a classifier from `engine.fit` is right, beside `ask` and two embedding methods.

The data sets are not part of the project. SST-2 and AG News are as in `ask_accuracy`. TREC is lines
such as "LOC:city Where is ...?". Banking77 is a CSV file with the columns text and category.

A set gives a pool of random rows. Each draw takes another part of the pool as its known rows, and
is tested on the rest. `ask` needs no known rows, so it is tested on those parts themselves.
The methods "embeddings" and "setfit" need the packages sentence-transformers and setfit.
"""

import argparse
import csv
import json
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import kvgrove
from benchmarks.ask_accuracy import read_agnews, read_sst2
from benchmarks.common.measuring import show
from benchmarks.common.options import parser_with_model, positive
from kvgrove import Question

EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
TREC_KINDS = {
    "ABBR": "abbreviation",
    "DESC": "description",
    "ENTY": "entity",
    "HUM": "person",
    "LOC": "location",
    "NUM": "number",
}
GOLD = {"label": "answer"}

Case = dict[str, Any]  # A text and its answer.
Figures = dict[str, float]


class Draw(NamedTuple):
    question: Question
    known: list[Case]
    test: list[Case]


def read_sets(options: argparse.Namespace) -> Iterator[tuple[str, Question, list[Case]]]:
    """Each set whose file was given, with its question and its pool."""
    size = options.known + options.rows

    def pool(pairs: Sequence[tuple[str, Any]], count: int = size) -> list[Case]:
        cases = [{"text": text, "answer": answer} for text, answer in pairs]
        random.Random(0).shuffle(cases)
        return cases[:count]

    def choice(text: str, pairs: Sequence[tuple[str, str]]) -> tuple[Question, list[Case]]:
        return Question(text, sorted({answer for _, answer in pairs})), pool(pairs)

    if options.sst2:
        reviews = [(text, gold["choice"]) for text, gold in read_sst2(options.sst2)]
        yield "SST-2", *choice("What is the sentiment of this review?", reviews)
        yes = pool([(text, True) for text, mood in reviews if mood == "positive"], size // 10)
        no = pool([(text, False) for text, mood in reviews if mood != "positive"], size - len(yes))
        rare = pool([(case["text"], case["answer"]) for case in yes + no])
        yield "SST-2, 10% positive", Question("Is this review positive?"), rare
    if options.agnews:
        news = [(text, gold["choice"]) for text, gold in read_agnews(options.agnews)]
        yield "AG News", *choice("What is this news article about?", news)
    if options.trec:
        lines = (line.split(" ", 1) for line in options.trec.read_text("utf-8").splitlines())
        kinds = [(text, TREC_KINDS[kind.partition(":")[0]]) for kind, text in lines]
        yield "TREC", *choice("What kind of answer does this question ask for?", kinds)
    if options.banking77:
        with options.banking77.open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        intents = [(row["text"].strip(), row["category"].replace("_", " ").lower()) for row in rows]
        yield "Banking77", *choice("What does the customer want help with?", intents)


def judged(answers: Sequence[Any], cases: Sequence[Case]) -> Figures:
    pairs = [(answer, case["answer"]) for answer, case in zip(answers, cases, strict=True)]
    figures = {"right": mean(answer == truth for answer, truth in pairs)}
    if isinstance(cases[0]["answer"], bool):
        figures["F1"] = 2 * pairs.count((True, True)) / max(sum(map(sum, pairs)), 1)
    return figures


@cache
def load(model: str, threads: int) -> kvgrove.Engine:
    return kvgrove.load(model, threads=threads, memory="3GB")


def by_fit(draw: Draw, options: argparse.Namespace) -> Figures:
    engine = load(options.model, options.threads)
    engine.clear()
    began = time.process_time()
    classifier = engine.fit(draw.known, {"label": draw.question}, gold=GOLD)
    seconds, before = time.process_time() - began, engine.stats().computed_tokens
    rows = list(engine.ask(draw.test, classifier))
    own = sum(len(engine.tokenize(" " + case["text"], False)) for case in draw.test)
    sure = [row for row in rows if max(row.scores["label"].probs.values()) > 0.9]
    return judged([row.values["label"] for row in rows], draw.test) | {
        "reported": classifier.report.accuracy["label"],
        "over 0.9": len(sure) / len(rows),
        "over 0.9, right": sum(r.values["label"] == r.record["answer"] for r in sure) / len(rows),
        "extra tokens": (engine.stats().computed_tokens - before - own) / len(rows),
        "CPU seconds": seconds,
    }


def by_ask(draw: Draw, options: argparse.Namespace) -> Figures:
    engine, texts = load(options.model, options.threads), [case["text"] for case in draw.known]
    rows = engine.ask(texts, {"label": draw.question}, calibrate=True)
    return judged([row.values["label"] for row in rows], draw.known)


def by_shuffled(draw: Draw, options: argparse.Namespace) -> Figures:
    """What the report says when the answers have nothing to do with the texts."""
    answers = random.Random(0).sample([case["answer"] for case in draw.known], len(draw.known))
    known = [case | {"answer": answer} for case, answer in zip(draw.known, answers, strict=True)]
    engine = load(options.model, options.threads)
    report = engine.fit(known, {"label": draw.question}, gold=GOLD).report
    return {
        "reported": report.accuracy["label"],
        "commonest": max(map(answers.count, answers)) / len(answers),
        "says no gain": float("no gain" in " ".join(str(report).split())),
    }


@cache
def embed(texts: tuple[str, ...]) -> dict[str, Any]:
    from sentence_transformers import SentenceTransformer

    return dict(zip(texts, SentenceTransformer(EMBEDDER).encode(list(texts)), strict=True))


def by_embeddings(draw: Draw, options: argparse.Namespace) -> Figures:
    from sklearn.linear_model import LogisticRegression

    vectors = embed(tuple(sorted(case["text"] for case in draw.known + draw.test)))
    known, test = ([vectors[case["text"]] for case in cases] for cases in (draw.known, draw.test))
    # With the default of 1, unit vectors give little but the commonest answer.
    model = LogisticRegression(C=100, max_iter=1000)
    model.fit(known, [case["answer"] for case in draw.known])
    return judged(model.predict(test).tolist(), draw.test)


def by_setfit(draw: Draw, options: argparse.Namespace) -> Figures:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    answers = sorted({case["answer"] for case in draw.known})
    known = [{"text": c["text"], "label": answers.index(c["answer"])} for c in draw.known]
    model = SetFitModel.from_pretrained(EMBEDDER, head_params={"C": 100, "max_iter": 1000})
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder, max_steps=options.setfit_steps, report_to="none", save_strategy="no"
        )
        Trainer(model, settings, Dataset.from_list(known)).train()
    numbers = model.predict([case["text"] for case in draw.test]).tolist()
    return judged([answers[number] for number in numbers], draw.test)


METHODS: dict[str, Callable[[Draw, argparse.Namespace], Figures]] = {
    "fit": by_fit,
    "ask": by_ask,
    "shuffled": by_shuffled,
    "embeddings": by_embeddings,
    "setfit": by_setfit,
}


def table(log: dict[str, dict[str, list[Figures]]]) -> list[list[str]]:
    rows = [["set", "method", "draws", "mean"]]
    for name, methods in log.items():
        for method, draws in methods.items():
            means = (f"{key} {mean(each[key] for each in draws):.3f}" for key in draws[0])
            rows.append([name, method, str(len(draws)), "; ".join(means)])
    return rows


def main(arguments: list[str] | None = None) -> None:
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    parser = parser_with_model(__doc__, "python -m benchmarks.fit_accuracy", model)
    for name in ("sst2", "agnews", "trec", "banking77"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=["fit", "ask"])
    parser.add_argument("--known", type=positive, default=100)
    parser.add_argument("--rows", type=positive, default=300, help="tested in each draw")
    parser.add_argument("--draws", type=positive, default=3)
    parser.add_argument("--setfit-steps", type=positive, default=20, help="of 16 pairs each")
    parser.add_argument("--log", type=Path, help="keeps the figures, so that a run can go on")
    options = parser.parse_args(arguments)
    if options.quick:
        options.known, options.rows, options.draws = 20, 20, 1
    if (options.draws - 1) * options.known > options.rows:
        parser.error("The draws' known rows must not overlap. Give more --rows or fewer --draws.")
    warnings.simplefilter("ignore", kvgrove.LowMassWarning)
    saved = {"settings": [options.model, options.known, options.rows], "sets": {}}
    if options.log and options.log.exists():
        settings, saved = saved["settings"], json.loads(options.log.read_text("utf-8"))
        if saved["settings"] != settings:
            parser.error(f"{options.log} is from a run with other settings: {saved['settings']}")
    log: Any = saved["sets"]
    for number in range(options.draws):
        start, stop = number * options.known, (number + 1) * options.known
        for name, question, pool in read_sets(options):
            draw = Draw(question, pool[start:stop], pool[:start] + pool[stop:])
            for method in options.methods:
                if len(log.get(name, {}).get(method, ())) == number:
                    figures = METHODS[method](draw, options)
                    log.setdefault(name, {}).setdefault(method, []).append(figures)
                    if options.log:
                        options.log.write_text(json.dumps(saved), "utf-8")
    show(options, table(log))


if __name__ == "__main__":
    main()
