"""How often `engine.ask` is right on public data sets, with no prompt but the question.

The data sets are not part of the project. SST-2 is lines of a label (0 or 1), a space and a
review. AG News is a CSV file with the columns Class Index (1 to 4), Title and Description.
BANKING77 is a CSV file with the columns text and category. Only 24 of its 77 intents are used.
"""

import csv
import json
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kvgrove
from benchmarks.common.measuring import show
from benchmarks.common.options import parser_with_model, positive
from kvgrove import Question
from kvgrove.frontend import calibrate, run_task
from kvgrove.labels.ask import AskTask

Example = tuple[str, dict[str, Any]]  # A text, and the right answer to each question.

SENTIMENTS, TOPICS = ["negative", "positive"], ["world", "sports", "business", "technology"]
QUESTIONS = {
    "SST-2": {
        "choice": Question("What is the sentiment of this review?", SENTIMENTS),
        "yes or no": Question("Is this review positive?"),
    },
    "AG News": {"choice": Question("What is this news article about?", TOPICS)},
}
INTENTS = 24
TURN = 10  # The sets take turns of this many rows, so that a run that is stopped covers both.


def read_sst2(path: Path) -> Iterator[Example]:
    for line in path.read_text("utf-8").splitlines():
        label, text = line.split(" ", 1)
        yield text, {"choice": SENTIMENTS[int(label)], "yes or no": label == "1"}


def read_agnews(path: Path) -> Iterator[Example]:
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            topic = TOPICS[int(row["Class Index"]) - 1]
            yield f"{row['Title']}\n{row['Description']}", {"choice": topic}


def read_banking77(path: Path) -> tuple[list[Example], dict[str, Question]]:
    """Read the messages of some intents drawn at random, and make the question for those."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]
    drawn = random.Random(0).sample(sorted({category for _, category in rows}), INTENTS)
    words = {category: category.replace("_", " ").lower().rstrip("?") for category in drawn}
    examples = [(text, {"choice": words[category]}) for text, category in rows if category in words]
    return examples, {"choice": Question("What is this message about?", words.values())}


def run(
    engine: kvgrove.Engine,
    sets: dict[str, list[Example]],
    tasks: dict[str, AskTask],
    calibrated: bool,
    log: dict[str, Any],
) -> Iterator[None]:
    """Add to `log` what it lacks, and yield whenever it is worth saving."""
    for name, examples in sets.items():
        if calibrated and name not in log["calibration"]:
            texts = [text for text, _ in examples]
            log["calibration"][name] = calibrate(engine, tasks[name], texts, len(texts))
            yield
    while unfinished := [name for name in sets if len(log["answers"][name]) < len(sets[name])]:
        name = min(unfinished, key=lambda name: len(log["answers"][name]))
        answers = log["answers"][name]
        texts = [text for text, _ in sets[name][len(answers) : len(answers) + TURN]]
        for row in run_task(engine, tasks[name], texts, log["calibration"].get(name)):
            if row.error:
                raise row.error
            answers.append(row.values)
        yield


def accuracies(sets: dict[str, list[Example]], log: dict[str, Any]) -> list[list[str]]:
    right = defaultdict(list)
    for name, examples in sets.items():
        for (_, gold), answers in zip(examples, log["answers"][name], strict=False):
            for question, answer in answers.items():
                right[name, question].append(answer == gold[question])
    rows = [[*key, str(len(each)), f"{sum(each) / len(each):.1%}"] for key, each in right.items()]
    return [["set", "asked as", "rows", "right"], *rows]


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_model(__doc__, "python -m benchmarks.ask_accuracy")
    parser.add_argument("--sst2", type=Path)
    parser.add_argument("--agnews", type=Path)
    parser.add_argument("--banking77", type=Path)
    parser.add_argument("--rows", type=positive, default=300, help="drawn at random from each set")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calibrate", action="store_true")
    parser.add_argument("--log", type=Path, help="keeps the answers, so that a run can go on")
    parser.add_argument("--so-far", action="store_true", help="only show what the log has")
    options = parser.parse_args(arguments)
    count = 20 if options.quick else options.rows
    whole, questions = {}, dict(QUESTIONS)
    if options.sst2:
        whole["SST-2"] = [*read_sst2(options.sst2)]
    if options.agnews:
        whole["AG News"] = [*read_agnews(options.agnews)]
    if options.banking77:
        whole["BANKING77"], questions["BANKING77"] = read_banking77(options.banking77)
    if not whole:
        parser.error("Give at least one of --sst2, --agnews and --banking77.")
    tasks = {name: AskTask(questions[name]) for name in whole}
    sets = {name: random.Random(options.seed).sample(rows, count) for name, rows in whole.items()}
    settings = [options.model, count, options.seed, options.calibrate, list(sets)]
    log = {"settings": settings, "calibration": {}, "answers": {name: [] for name in sets}}
    if options.log and options.log.exists():
        log = json.loads(options.log.read_text("utf-8"))
        if log["settings"] != settings:
            parser.error(f"{options.log} is from a run with other settings: {log['settings']}")
    if not options.so_far:
        with kvgrove.load(options.model, threads=options.threads, memory="1GB") as engine:
            for _ in run(engine, sets, tasks, options.calibrate, log):
                if options.log:
                    partial = options.log.with_suffix(".partial")
                    partial.write_text(json.dumps(log), "utf-8")
                    partial.replace(options.log)
            print(f"{engine.stats().computed_tokens:,} tokens were computed.", file=sys.stderr)
    show(options, accuracies(sets, log))


if __name__ == "__main__":
    main()
