"""`/v1/completions` and `/v1/models`, through the official client."""

import openai
import pytest
from openai.types import Completion

from tests.support import tokenizer_kinds
from tests.support.server import MODEL, STORY, refusal
from tests.support.tiny import random_ids, write_tiny
from tests.support.tiny_tokenizer import byte_ids

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of this route.

LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
GREEDY = {"model": MODEL, "temperature": 0}


def join_chunks(chunks):
    """What a stream comes to, in the shape of the choices of a whole answer."""
    choices = {}
    for piece in (piece for chunk in chunks for piece in chunk.choices):
        empty = {"index": piece.index, "text": "", "logprobs": {name: [] for name in LISTS}}
        choice = choices.setdefault(piece.index, empty)
        assert choice.get("finish_reason") is None
        choice["text"] += piece.text
        choice["finish_reason"] = piece.finish_reason
        for name in LISTS:
            choice["logprobs"][name] += getattr(piece.logprobs, name)
    return [choices[index] for index in sorted(choices)]


def test_a_completion_is_the_librarys_reply_and_reports_reuse(client, server, engine):
    expected = engine.generate(STORY, max_tokens=16)

    first = server.post("/v1/completions", prompt=STORY, logprobs=0, **GREEDY)
    second = client.completions.create(prompt=STORY, **GREEDY)

    choice = Completion.model_validate(first).choices[0]
    assert choice.text == second.choices[0].text == expected.text
    assert choice.finish_reason == "length"
    assert choice.logprobs.token_logprobs == list(expected.logprobs)
    assert first["usage"] == {
        "prompt_tokens": expected.prompt_tokens,
        "completion_tokens": 16,
        "total_tokens": expected.prompt_tokens + 16,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    assert second.usage.prompt_tokens_details.cached_tokens == expected.prompt_tokens - 1


def test_the_default_is_to_sample_and_a_seed_repeats_it(client):
    def text(**more):
        return client.completions.create(model=MODEL, prompt=STORY, **more).choices[0].text

    assert text(seed=-2) == text(seed=-2) != text(seed=2)
    assert text(top_p=0) == text(temperature=0) != text(seed=2)


@pytest.mark.parametrize("prompts", [["the tree", "a story"], [[5, 6, 7], [8, 9]]])
def test_a_batch_gives_n_choices_for_each_prompt_in_order(client, engine, prompts):
    answer = client.completions.create(model=MODEL, prompt=prompts, n=3, seed=7, max_tokens=8)

    expected = [engine.sample(one, n=3, temperature=1, seed=7, max_tokens=8) for one in prompts]
    assert [choice.index for choice in answer.choices] == list(range(6))
    assert [choice.text for choice in answer.choices] == [r.text for rs in expected for r in rs]
    assert answer.usage.prompt_tokens == sum(replies[0].prompt_tokens for replies in expected)
    assert answer.usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("more", [{}, {"echo": True}, {"stop": ["e", "a"]}])
def test_a_stream_adds_up_to_the_whole_answer(client, more):
    request = {"model": MODEL, "prompt": ["the tree", STORY], "n": 2, "seed": 1, "logprobs": 1}
    whole = client.completions.create(**request, **more)

    *chunks, last = client.completions.create(
        **request, **more, stream=True, stream_options={"include_usage": True}
    )

    assert join_chunks(chunks) == [choice.model_dump() for choice in whole.choices]
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 2


def test_echo_streams_the_prompt_first(client):
    chunks = client.completions.create(prompt=STORY, echo=True, stream=True, **GREEDY)
    alone = client.completions.create(prompt=STORY, **GREEDY).choices[0].text
    assert "".join(chunk.choices[0].text for chunk in chunks) == STORY + alone


def test_echo_scores_a_prompt_over_a_cached_prefix(client, engine):
    shots, request = random_ids(100), {"echo": True, "logprobs": 1, "max_tokens": 0, **GREEDY}
    client.completions.create(prompt=[*shots, 5, 6], **request)

    answer = client.completions.create(prompt=[*shots, 7, 8], **request)

    found = answer.choices[0].logprobs
    assert found.token_logprobs == [None, *engine.logprobs([*shots, 7, 8]).tolist()]
    assert found.top_logprobs[0] is None
    rows = zip(found.tokens[1:], found.token_logprobs[1:], found.top_logprobs[1:], strict=True)
    assert all(top[token] == logprob for token, logprob, top in rows)
    assert answer.usage.prompt_tokens_details.cached_tokens >= len(shots) - 1


def test_echo_lists_the_end_token_as_lm_eval_needs(client, engine):
    prompt, eos = random_ids(9), 2
    [choice] = client.completions.create(
        prompt=prompt, echo=True, logprobs=1, max_tokens=1, logit_bias={eos: 100}, **GREEDY
    ).choices

    assert (choice.text, choice.finish_reason) == (engine.detokenize(prompt), "stop")
    assert choice.logprobs.tokens[-1] == "<|im_end|>"
    assert choice.logprobs.token_logprobs[1:] == engine.logprobs([*prompt, eos]).tolist()


def test_offsets_point_into_the_text_even_after_an_added_bos(new_server, new_engine, tiny_model):
    client = new_server(new_engine(tiny_model(add_bos=True))).openai()
    [choice] = client.completions.create(
        prompt="é the and", echo=True, logprobs=0, max_tokens=0, **GREEDY
    ).choices

    assert choice.logprobs.tokens == ["<|im_start|>", r"bytes:\xc3", r"bytes:\xa9", " the", " and"]
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 5]


def test_a_character_of_several_tokens_is_streamed_whole(client):
    chunks = client.completions.create(
        prompt="a", stream=True, extra_body={"regex": "🌲\u2028🌲"}, **GREEDY
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == "🌲\u2028🌲"


def test_a_logprob_of_minus_infinity_is_valid_json(tmp_path, new_server, new_engine):
    [never] = byte_ids("X")

    def rule_out(weights):
        weights["ln_f.weight"][:], weights["ln_f.bias"][:] = 0, 1
        weights["lm_head.weight"][never] = -3e38

    engine = new_engine(write_tiny(tmp_path, edit=rule_out, family="gpt2", dtype="f32", tied=False))
    server = new_server(engine)
    assert engine.logprobs("aX")[-1] == float("-inf")

    answer = server.post("/v1/completions", prompt="aX", echo=True, logprobs=1, max_tokens=0)
    scores = server.post("/v1/score", prompt="a", options=["X", "Y"])

    assert answer["choices"][0]["logprobs"]["token_logprobs"] == [None, -9999]
    assert (scores["logprobs"]["X"], scores["probs"]["X"]) == (-9999, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_outgrows_the_memory_ends_with_length(new_server, new_engine, stream):
    client = new_server(new_engine(memory="32KiB")).openai()
    request = {"prompt": "a", "max_tokens": 4000, "extra_body": {"ignore_eos": True}, **GREEDY}

    answer = client.completions.create(**request, stream=stream)

    chunks = list(answer) if stream else [answer]
    assert chunks[-1].choices[0].finish_reason == "length"
    assert "".join(chunk.choices[0].text for chunk in chunks)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"mirostat": 2}, "mirostat"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt": None}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt[1]"),
        ({"logit_bias": {"word": 1}}, "logit_bias.word"),
        ({"stream_options": {"includeUsage": True}}, "stream_options.includeUsage"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param):
    error = refusal(server.send("/v1/completions", **{"prompt": "a"} | fields), 400)
    assert error["param"] == param
    assert f"'{param}'" in error["message"]


def test_null_and_neutral_values_are_accepted(server):
    nulls = dict.fromkeys(["suffix", "stop", "seed", "logit_bias", "n", "stream", "unheard_of"])
    neutral = {"best_of": 1, "user": "someone", "top_k": -1, "prompt_cache_key": "k"}
    assert server.post("/v1/completions", prompt="a", **nulls, **neutral)["choices"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["a", ""]}, "Prompt 1"),
        ({"prompt": [[5], [448]]}, "Prompt 1"),
        ({"prompt": [2**32 + 5]}, "4294967301"),
        ({"prompt": [[5], [5] * 9000]}, "Prompt 1"),
        ({"prompt": "a", "logit_bias": {"999999": 1}}, "999999"),
        ({"prompt": "a", "regex": "("}, "regex"),
    ],
)
def test_a_bad_prompt_gets_a_status_and_no_work(server, fields, words, stream):
    before = server.engine.stats().computed_tokens
    error = refusal(server.send("/v1/completions", stream=stream, **fields), 400)
    assert words in error["message"]
    assert server.engine.stats().computed_tokens == before


def test_a_prompt_that_cannot_fit_has_a_code(new_server, new_engine):
    server = new_server(new_engine(memory="32KiB", context_size=1000))
    for length, code in ((1001, "context_length_exceeded"), (999, "cache_full")):
        response = server.send("/v1/completions", prompt=[5] * length, stream=True)
        assert refusal(response, 400)["code"] == code
        assert "overflow=" not in response.text  # That remedy is not open to a client.


def test_models_are_listed_and_others_refused(client, server):
    names = [model.id for model in client.models.list()]

    assert names == [server.service.name, MODEL]
    assert [client.models.retrieve(name).id for name in names] == names
    with pytest.raises(openai.NotFoundError, match="--alias") as caught:
        client.completions.create(model="another", prompt="a")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_a_seed_of_minus_one_is_no_seed(server):
    def texts(seed):
        body = {"prompt": "Once", "seed": seed, "max_tokens": 24, "ignore_eos": True}
        return {server.post("/v1/completions", **body)["choices"][0]["text"] for _ in range(3)}

    assert (len(texts(-1)), len(texts(-2)), len(texts(0))) == (3, 1, 1)


@pytest.mark.parametrize("kind", ["prepending normalizer", "metaspace first"])
def test_text_offsets_point_into_the_text_where_a_tokenizer_adds_spaces(
    new_server, new_engine, tmp_path, kind
):
    folder = write_tiny(tmp_path, vocab_padding=1000)
    (folder / "tokenizer.json").write_bytes(tokenizer_kinds.definition(kind))
    server = new_server(new_engine(folder))
    ids = server.engine.tokenize("the cat sat", add_special_tokens=False)

    for prompt in ("the cat sat", "the<|user|>cat sat", ids):
        asked = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
        [choice] = server.post("/v1/completions", **asked)["choices"]
        listed = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
        for token, offset in listed:
            assert token == "<s>" or choice["text"][offset:].lstrip().startswith(token.strip())
