"""lm-eval gets its `hf` model's results from kvgrove, in process and through the server."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks.harness import TASK, run_task, write_task
from kvgrove.errors import ContextOverflow, InvalidRequest
from tests.support.checks import work
from tests.support.server import MODEL, STORY, serving

# lm-eval takes seconds to import, so that waits until one of these tests runs.

TOLERANCE = 0.05  # Of a sum of logprobs near -100, with KV state in 16 bits.


def new_model(name, **arguments):
    from lm_eval.api.registry import get_model

    import kvgrove.integrations.lm_eval  # noqa: F401  # Registers the model.

    return get_model(name).create_from_arg_obj(arguments, {"batch_size": 8, "device": "cpu"})


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def assert_close(found, expected):
    assert [value for value, _ in found] == pytest.approx([v for v, _ in expected], abs=TOLERANCE)
    assert [is_greedy for _, is_greedy in found] == [is_greedy for _, is_greedy in expected]


@pytest.fixture
def engine(new_engine):
    """The tolerance is that of float32, which a CPU with bf16 dot products would not choose."""
    return new_engine(precision="portable")


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    write_task(folder, facts_per_shot=3)  # The tiny tokenizer needs more tokens for a fact.
    return folder


@pytest.fixture(scope="module")
def hf(tiny_folder):
    return new_model("hf", pretrained=str(tiny_folder), dtype="float32")


@pytest.fixture(scope="module")
def expected(hf, task):
    return run_task(hf, task)[1]


def distinct_tokens(task, engine):
    """The length of the shots, and how many tokens the task has if equal prefixes count once."""
    shots, questions = (
        [json.loads(line) for line in (task / name).read_text().splitlines()]
        for name in ("train.jsonl", "test.jsonl")
    )
    head = "".join(f"{shot['text']} {shot['choices'][shot['answer']]}\n\n" for shot in shots)
    tree, count = {}, 0
    for text in (f"{head}{one['text']} {choice}" for one in questions for choice in one["choices"]):
        node = tree
        for token in engine.tokenize(text):
            count += token not in node
            node = node.setdefault(token, {})
    return len(engine.tokenize(head)), count


@pytest.mark.parametrize("way", ["in process", "through the server"])
def test_a_few_shot_task_matches_hf_and_computes_the_shots_once(engine, task, expected, way):
    with serving(engine) as server, work(engine) as done:
        if way == "in process":
            model = new_model("kvgrove", pretrained=engine)
        else:
            url = f"{server.url}/v1/completions"
            model = new_model("local-completions", model=MODEL, base_url=url)
        _, found = run_task(model, task)

    shots, distinct = distinct_tokens(task, engine)
    assert len(found) == 200
    assert_close(found, expected)
    assert 700 < shots < 900
    assert done.computed < distinct + shots


def test_greedy_continuations_and_empty_contexts_match_hf(engine, hf):
    greedy = engine.generate("A", max_tokens=200, ignore_eos=True).tokens
    first = next(n for n, token in enumerate(greedy) if engine.detokenize([token]).isupper())
    context = engine.tokenize("A") + list(greedy[:first])
    pairs = [(None, context, [greedy[first]]), (None, context, [greedy[first] + 1])]
    model = new_model("kvgrove", pretrained=engine)

    found = model._loglikelihood_tokens(pairs) + model.loglikelihood(requests(("", STORY)))

    assert_close(found, hf._loglikelihood_tokens(pairs) + hf.loglikelihood(requests(("", STORY))))
    assert [is_greedy for _, is_greedy in found] == [True, False, False]


def test_texts_longer_than_the_context_are_windowed_as_hf_does(tiny_folder, new_engine, caplog):
    hf = new_model("hf", pretrained=str(tiny_folder), dtype="float32", max_length=24)
    model = new_model("kvgrove", pretrained=new_engine(context_size=24, precision="portable"))
    texts, pairs = requests((STORY * 3,), ("a",)), requests((STORY * 3, " the end"))

    rolling = model.loglikelihood_rolling(texts)

    assert rolling == pytest.approx(hf.loglikelihood_rolling(texts), abs=2 * TOLERANCE)
    assert_close(model.loglikelihood(pairs), hf.loglikelihood(pairs))
    with pytest.raises(ContextOverflow):
        model.loglikelihood(requests(("a", STORY * 3)))


def test_generation_is_the_librarys_by_both_ways(engine):
    asked = requests(*((text, {"until": ["e"], "max_gen_toks": 12}) for text in (STORY, "a tree")))
    expected = [
        reply.text for reply in engine.generate([STORY, "a tree"], max_tokens=12, stop=["e"])
    ]

    with serving(engine) as server:
        remote = new_model(
            "local-completions", model=MODEL, base_url=f"{server.url}/v1/completions"
        )
        assert remote.generate_until(asked) == expected
    assert new_model("kvgrove", pretrained=engine).generate_until(asked) == expected


def test_a_stores_password_goes_in_the_environment_and_not_in_the_arguments(
    tiny_folder, monkeypatch
):
    url = "valkey://:sesame@localhost/first"
    with pytest.raises(InvalidRequest, match="KVGROVE_CACHE_URL"):
        new_model("kvgrove", pretrained=str(tiny_folder), cache_url=url)
    monkeypatch.setenv("KVGROVE_CACHE_URL", url)
    with pytest.raises(InvalidRequest, match="cache_url names a database"):
        new_model("kvgrove", pretrained=str(tiny_folder))


def test_the_chat_template_is_hfs(engine, hf):
    model = new_model("kvgrove", pretrained=engine)
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert model.apply_chat_template(turns[:1]) == hf.apply_chat_template(turns[:1])
    assert model.apply_chat_template(turns, False) == hf.apply_chat_template(turns, False)


@pytest.mark.slow  # lm-eval's command first reads its thousands of tasks.
def test_lm_evals_own_command_takes_the_model(tiny_folder, task):
    command = [sys.executable, "-m", "kvgrove.integrations.lm_eval", "--model", "kvgrove"]
    command += ["--model_args", f"pretrained={tiny_folder},threads=1", "--limit", "2"]
    command += ["--tasks", TASK, "--include_path", str(task)]
    assert TASK in subprocess.run(command, check=True, capture_output=True, text=True).stdout
