"""What users have stored opens whole. Never write a sample again.

`format1`, `models1` and `configs1` were written at 8fe1c3a, and `format1b` at 93f5908. `format2`
has a file of version 2. All but `configs1` used `precision="portable"`. A chat holds the message
"Hi", and an output holds the first three rows of `FORM`.
"""

import shutil
import string
import warnings
from pathlib import Path

import pandas as pd
import pytest

import kvgrove
from tests.stored import models
from tests.support.checks import assert_same_bits, work
from tests.support.commands import run_here
from tests.support.tiny import random_ids, write_tiny

HERE = Path(__file__).parent
FORM = "{text} is {mood:good|bad}"


def ids(count):
    return list(range(100, 100 + count))


def state(tokens, scope=None, *, hits):
    """Where the fingerprint has changed since, the state is computed again, with a warning."""

    def check(load, model, path):
        engine = load()
        with warnings.catch_warnings(record=True) as caught, work(engine) as restoring:
            warnings.simplefilter("always")
            context = engine.restore(path)

        assert context == engine.context(tokens, scope=scope, prefill=False)
        assert (len(caught), restoring.computed) == ((0, 0) if hits else (1, len(tokens)))
        assert_same_bits(engine.logits(context + [9]), load().logits([*tokens, 9]))  # noqa: RUF005

    return check


def cache(tokens, scope=None):
    def check(load, model, path):
        engine = load(cache_dir=path)

        logits = engine.logits(engine.context(tokens, scope=scope, prefill=False))

        assert (engine.stats().computed_tokens, engine.stats().tier_failures) == (1, 0)
        assert_same_bits(logits, load().logits(tokens))

    return check


def chat(load, model, path):
    flags = ["-m", model, "--threads", "1", "--session", path, "--max-tokens", "2"]

    assert run_here(["chat", *flags], stdin=b"More\n").status == 0

    text = load(precision="auto").restore(path).text
    assert text.index("Hi") < text.index("More")


def output(letters, *flags):
    def check(load, model, path):
        read = pd.read_csv if path.suffix == ".csv" else pd.read_parquet
        begun = read(path)
        Path("form.txt").write_text(FORM)
        Path("rows.csv").write_bytes("\n".join(["text", *letters, ""]).encode())

        arguments = ["form.txt", "rows.csv", "-o", path, "--resume", "--threads", "1", *flags]
        assert run_here(["fill", "-m", model, *arguments]).status == 0

        assert list(read(path)["text"]) == list(letters)
        assert len(begun) == 3
        assert read(path)[:3].equals(begun)

    return check


CONFIGS = [path.stem for path in sorted(HERE.glob("configs1/*.kv"))]
MOVED = {
    "own-head": models.own_head,
    "own-head-on-transformers": models.own_head,
    "moved": models.moved,
}
SAMPLES = {
    "format1/state.safetensors": (write_tiny, state(ids(40), "alice", hits=True)),
    "format1/cache": (write_tiny, cache(ids(40), "alice")),
    "models1/copied-head/state": (models.copied_head, state(ids(8), hits=True)),
    "models1/copied-head/out.csv": (models.copied_head, output("abcd")),
    **{
        f"models1/{name}/state": (model, state(ids(8), hits=False)) for name, model in MOVED.items()
    },
    **{f"models1/{name}/chat": (model, chat) for name, model in MOVED.items()},
    **{f"models1/{name}/out.csv": (model, output("abcd")) for name, model in MOVED.items()},
    **{
        f"configs1/{name}.kv": (getattr(models, name), state(random_ids(6), hits=False))
        for name in CONFIGS
    },
    "format1b/state": (write_tiny, state(ids(40), "alice", hits=True)),
    "format1b/cache": (write_tiny, cache(ids(40), "alice")),
    "format1b/windowed-state": (models.windowed, state(ids(80), hits=True)),
    "format1b/windowed-cache": (models.windowed, cache(ids(80))),
    "format1b/chat": (write_tiny, chat),
    "format1b/out.csv": (write_tiny, output(string.ascii_lowercase[:22], "--calibrate")),
    "format1b/out.parquet": (write_tiny, output(string.ascii_lowercase[:22], "--calibrate")),
    "format2/windowed-state": (models.windowed, state(ids(80), hits=True)),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_stored_sample_opens_whole(name, new_engine, tmp_path, monkeypatch):
    write_model, check = SAMPLES[name]
    model, sample = write_model(tmp_path / "model"), HERE / name
    monkeypatch.chdir(
        shutil.copytree(sample.parent, tmp_path / "own", copy_function=shutil.copyfile)
    )

    def load(**keywords):
        return new_engine(model, **{"precision": "portable", **keywords})

    check(load, model, Path(sample.name))


def test_a_file_without_a_stamp_is_refused_by_another_tokenizer(gpt2):
    with pytest.raises(kvgrove.StateError, match="tokenizer"):
        gpt2.restore(HERE / "format1b/state")
