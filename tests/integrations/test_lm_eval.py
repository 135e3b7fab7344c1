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
from tests.support.tiny import write_tiny
from tests.support.tokenizer_kinds import definition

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


@pytest.mark.slow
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


@pytest.mark.parametrize("pair", [("a litt", "le"), ("the wat", "er is"), ("a ", "tree")])
@pytest.mark.filterwarnings("ignore:.*of the probability")
def test_a_token_that_spans_the_join_is_scored_as_score_does(engine, pair):
    model = new_model("kvgrove", pretrained=engine)

    ((logprob, _),) = model.loglikelihood(requests(pair))

    assert logprob == pytest.approx(engine.score(pair[0], [pair[1]]).logprobs[pair[1]], abs=1e-5)
    assert logprob < -1


def test_a_chat_is_the_rendered_text_where_its_tokens_decode_to_another(new_engine, tmp_path):
    template = "{{ bos_token }}[INST] {{ messages[0].content }}{{ '!' if enable_thinking }}"
    write_tiny(tmp_path, chat_template=None)
    (tmp_path / "tokenizer.json").write_bytes(definition("prepending normalizer"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    engine, turns = new_engine(tmp_path), [{"role": "user", "content": "a"}]
    model, thinking = (
        new_model("kvgrove", pretrained=engine, enable_thinking=on) for on in (None, True)
    )

    text = model.apply_chat_template(turns)

    assert text == "<s>[INST] a" != engine.chat(turns).text
    assert model.tok_encode(text) == list(engine.chat(turns).tokens)
    assert thinking.apply_chat_template(turns) == text + "!"
    assert thinking.tokenizer_name != model.tokenizer_name


@pytest.mark.parametrize("add_bos", [True, False])
def test_the_arguments_of_the_hf_model_have_their_effect(tiny_model, add_bos):
    arguments = {
        "pretrained": str(tiny_model(add_bos=not add_bos)),
        "dtype": "float32",
        "max_length": 24,
        "add_bos_token": add_bos,
        "prefix_token_id": 9,
        "revision": "main",
        "trust_remote_code": True,
    }
    ours, theirs = new_model("kvgrove", threads=1, **arguments), new_model("hf", **arguments)
    pairs = requests((STORY * 3, " the end"), ("a", " tree"), ("", "a"))

    assert_close(ours.loglikelihood(pairs), theirs.loglikelihood(pairs))
    assert (ours.tok_encode("a")[0] == 1) == add_bos


def test_what_is_not_honoured_is_refused_by_name(tiny_folder):
    refused = {"dtype": "float16", "max_length": 10**6, "load_in_4bit": True, "device": "nowhere"}
    for name, value in refused.items():
        with pytest.raises(InvalidRequest, match=name):
            new_model("kvgrove", pretrained=str(tiny_folder), threads=1, **{name: value})
    model = new_model("kvgrove", pretrained=str(tiny_folder), threads=1, device="cuda:0")
    greedy = model.generate_until(requests(("a", {"max_gen_toks": 3, "num_beams": 1})))
    assert greedy == [model.engine.generate("a", max_tokens=3).text]
    with pytest.raises(InvalidRequest, match="num_beams"):
        model.generate_until(requests(("a", {"num_beams": 4})))


def test_stops_count_only_after_the_thinking(engine):
    (b,) = engine.tokenize("B")
    model = new_model("kvgrove", pretrained=engine, think_end_token=b)
    options = {"until": ["A"], "regex": "AB CAD", "max_gen_toks": 9}

    assert model.generate_until(requests(("a", options))) == ["C"]


@pytest.mark.slow  # lm-eval's command first reads its thousands of tasks.
def test_lm_evals_own_command_takes_the_model(tiny_folder, task):
    command = [sys.executable, "-m", "kvgrove.integrations.lm_eval", "--model", "kvgrove"]
    command += ["--model_args", f"pretrained={tiny_folder},threads=1", "--limit", "2"]
    command += ["--tasks", TASK, "--include_path", str(task)]
    assert TASK in subprocess.run(command, check=True, capture_output=True, text=True).stdout
