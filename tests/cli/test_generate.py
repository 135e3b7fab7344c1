import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support.commands import assert_refused

BOOK = "ABCDEFGHIJ" * 20 + " café\n"


@pytest.fixture
def generate(run):
    def reply_of(*arguments, **keywords):
        result = run("generate", "--max-tokens", 8, "--json", *arguments, **keywords)
        assert result.status == 0, result
        return json.loads(result.out)

    return reply_of


def test_the_reply_goes_to_stdout_and_one_line_on_reuse_and_speed_to_stderr(run, engine):
    expected = engine.generate(engine.chat([{"role": "user", "content": "Hi"}]), max_tokens=40)
    result = run("generate", "Hi", "--max-tokens", 40)

    lines = expected.text.removesuffix("\n") + "\n"
    assert result[:2] == (0, lines.replace("\n", os.linesep))
    assert re.fullmatch(
        rf"0 of {expected.prompt_tokens} prompt tokens reused \(0%\); "
        r"40 generated at [\d,.]+ tokens/s",
        result.err.splitlines()[-1],
    )
    assert "Cut short at --max-tokens" in result.err


def test_json_has_the_fields_of_the_reply(generate, engine):
    expected = engine.generate("<|im_start|>Hi", max_tokens=8)
    reply = generate("<|im_start|>Hi", "--raw")

    assert reply == {
        "text": expected.text,
        "tokens": list(expected.tokens),
        "logprobs": list(expected.logprobs),
        "finish_reason": "length",
        "stopped_by": None,
        "prompt_tokens": expected.prompt_tokens,
        "cached_tokens": 0,
    }


def test_a_model_without_a_chat_template_takes_the_text_as_it_is(generate, run, tiny_model):
    base = tiny_model(chat_template=None)
    assert generate("HI", "-m", base)["prompt_tokens"] == 2
    assert_refused(run("generate", "Hi", "-m", base, "--system", "Be brief"), "this model has none")


def test_sampling_flags_and_the_system_message_reach_the_engine(generate, engine):
    messages = [{"role": "system", "content": "Be good"}, {"role": "user", "content": "Hi"}]
    keywords = {"temperature": 2, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in keywords.items()]
    expected = engine.generate(engine.chat(messages), max_tokens=8, **keywords)

    assert generate("Hi", "--system", "Be good", *flags)["tokens"] == list(expected.tokens)
    assert generate("Hi", "--regex", r"AB\nC", "--stop", r"\n")["text"] == "AB"
    assert generate("Hi", "--json-schema", '{"const": 12}')["text"] == "12"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_prefix_file_goes_before_the_prompt_however_it_was_saved(generate, encoding):
    Path("book.txt").write_text(BOOK, encoding, newline="\r\n")
    expected = generate(BOOK + "Who?")["logprobs"]

    assert generate("Who?", "--prefix-file", "book.txt")["logprobs"] == expected
    assert generate("-", stdin=(BOOK + "Who?").encode(encoding))["logprobs"] == expected


@pytest.mark.posix
def test_a_second_run_reuses_the_prefix_from_the_users_cache_folder(generate):
    Path("book.txt").write_text(BOOK, "utf-8")
    generate("--prefix-file", "book.txt", "--max-tokens", 0)
    warm = generate("Who?", "--prefix-file", "book.txt")
    cold = generate("Who?", "--prefix-file", "book.txt", "--no-cache-dir")

    assert (cold["cached_tokens"], warm["cached_tokens"] > 200) == (0, True)
    assert warm["logprobs"] == cold["logprobs"]
    assert Path(os.environ["XDG_CACHE_HOME"], "kvgrove").is_dir()


@pytest.mark.parametrize("flags", [["--no-cache-dir"], ["--cache-dir", "elsewhere"]])
@pytest.mark.posix
def test_the_users_cache_folder_can_be_left_alone(generate, flags):
    generate(BOOK, *flags)
    assert not Path(os.environ["XDG_CACHE_HOME"]).exists()
    assert Path("elsewhere").exists() == ("elsewhere" in flags)


def test_the_keywords_of_load_are_flags(generate, new_engine):
    rope = {"rope_type": "linear", "factor": 4}
    expected = new_engine(rope_scaling=rope, precision="portable").generate(BOOK, max_tokens=8)
    flags = "--memory 4000000 --chunk-size 7 --precision portable --no-speculate --disk 1GB --raw"

    reply = generate(BOOK, "--rope-scaling", json.dumps(rope), *flags.split())
    assert reply["logprobs"] == list(expected.logprobs)


def test_a_model_takes_its_tokenizer_from_another_folder(generate, tiny_folder, tmp_path):
    bare = shutil.copytree(tiny_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))

    assert generate("Hi", "-m", bare, "--tokenizer", tiny_folder)["text"] == generate("Hi")["text"]
