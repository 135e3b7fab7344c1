"""Ways in which text has gone wrong in other engines. Ids are SmolLM2's.

The model is a tiny one with SmolLM2's tokenizer, and a regex or a bias decides what it writes.
"""

import math
import shutil

import pytest

import kvgrove
from tests.support.checks import assert_same_bits, work
from tests.support.tiny import write_tiny
from tests.support.tiny_tokenizer import CHAT_TEMPLATE

pytestmark = [pytest.mark.all_backends, pytest.mark.filterwarnings("ignore:.*of the probability")]

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory, smollm_folder):
    folder = write_tiny(tmp_path_factory.mktemp("text"), vocab_padding=49152 - 448)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm_folder / name, folder / name)
    with kvgrove.load(folder, threads=1) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.clear()
    return shared_engine


def logprob_of(engine, prompt, option):
    ids, shared = engine.tokenize(prompt + option), len(engine.tokenize(prompt))
    return math.fsum(engine.logprobs(ids, last=len(ids) - shared).tolist())


@pytest.mark.parametrize(("first", "second"), [("The capital of Franc", "e"), ("Answer: ", "Yes")])
def test_tokens_merge_across_a_join(engine, first, second):
    joined = engine.context(first) + second

    assert list(joined.tokens) == engine.tokenize(first + second)
    assert list(joined.tokens) != engine.tokenize(first) + engine.tokenize(second)


def test_a_join_splits_a_token_and_the_cache_serves_the_common_part(engine):
    cold = engine.logits([81, 198, 198, 82])
    engine.clear()
    first = engine.context("a\n\n")
    joined = first + "b"

    with work(engine) as after_join:
        warm = engine.logits(joined)

    assert (first.tokens, joined.tokens) == ((81, 1116), (81, 198, 198, 82))
    assert (after_join.cached, after_join.computed) == (1, 3)
    assert_same_bits(warm, cold)


def test_an_option_does_not_absorb_a_longer_one(engine):
    options = [" 1", " 2", " 10"]
    assert {engine.tokenize(option)[0] for option in options} == {216}

    scores = engine.score("Rating:", options)

    def prob(text):
        return math.exp(logprob_of(engine, "Rating:", text))

    one, two = (prob(n) - math.fsum(prob(f"{n}{d}") for d in range(10)) for n in options[:2])
    expected = [math.log(one), math.log(two), math.log(prob(" 10"))]
    assert list(scores.logprobs.values()) == pytest.approx(expected, abs=1e-9)
    assert scores.logprobs[" 1"] < math.log(prob(" 1")) - 1e-8


def test_options_with_one_first_word_are_scored_whole(engine):
    options = ["New York", "New Delhi"]

    scores = engine.score("City:\n", options)

    assert scores.logprobs == {option: logprob_of(engine, "City:\n", option) for option in options}


@pytest.mark.parametrize("options", [["a", ""], ["a", "b", "a"], [1, "1"], ["a", "\x04"], []])
def test_an_empty_or_repeated_option_is_refused(engine, options):
    with pytest.raises(kvgrove.InvalidRequest, match=r"empty|twice|same tokens|no tokens"):
        engine.score("City:\n", options)


def test_one_bos_where_the_tokenizer_and_the_template_both_write_it(new_engine, tiny_model):
    template = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    engine = new_engine(tiny_model(add_bos=True, chat_template=template))

    chat = engine.chat(HELLO)

    assert list(chat.tokens) == engine.tokenize("Hello")
    assert chat.tokens.count(1) == (chat + " there").tokens.count(1) == 1


def test_smollm_adds_no_bos_and_opens_each_turn_with_it(engine):
    chat = engine.chat(HELLO)

    assert 1 not in engine.tokenize("Hello")
    assert list(chat.tokens) == engine.tokenize(chat.text)
    assert (chat.tokens[0], chat.tokens.count(1)) == (1, 3)  # System, user and assistant.


def test_a_template_that_rewrites_earlier_turns_wins(new_engine, tiny_model):
    forgetful = CHAT_TEMPLATE.replace("['content']", "['content'].split('</think>')[-1]")
    engine = new_engine(tiny_model(chat_template=forgetful))
    first = engine.chat(HELLO)
    reply = engine.generate(first, regex="<think>HMM</think>YES")

    second = engine.chat([*HELLO, {"role": "assistant", "content": reply.text}, *HELLO])
    explanation = engine.explain(second)

    assert "HMM" not in second.text
    assert (explanation.reason, explanation.cached_tokens) == ("diverged", len(first))
    assert "prompt  'YES" in str(explanation)
    assert "cached  '<think>" in str(explanation)
    assert engine.generate(second, max_tokens=1).cached_tokens == len(first)


def test_an_emoji_is_streamed_as_one_whole_character(engine):
    with engine.stream("Look:", regex=" 🦒") as job:
        pieces = list(job)

    assert list(job.result().tokens) == [15107, 116, 236]
    assert "".join(pieces) == " 🦒"


def test_no_part_of_a_stop_string_in_two_tokens_is_streamed(engine):
    (a,), (e,), (nd,) = map(engine.tokenize, ["a", "E", "ND"])
    in_turn = {"logit_bias": {a: 300, e: 200, nd: 100}, "presence_penalty": 500}

    with engine.stream("Hello", stop=["END"], **in_turn) as job:
        pieces = list(job)

    assert list(engine.generate("Hello", max_tokens=3, **in_turn).tokens) == [a, e, nd]
    assert pieces == ["a"]
    assert (list(job.result().tokens), job.result().stopped_by) == ([a], "END")


def test_no_part_of_a_stop_string_inside_a_token_is_streamed(engine):
    (token,) = engine.tokenize(" capital")

    with engine.stream("Hello", stop=["pit"], logit_bias={token: 100}) as job:
        pieces = list(job)

    assert pieces == [" ca"]
    assert (job.result().text, job.result().stopped_by) == (" ca", "pit")


def test_each_eos_id_stops_and_none_is_masked_out_of_a_prompt(new_engine, tiny_model):
    engine = new_engine(tiny_model(eos=[2, 0, 70], config={"pad_token_id": 2}))

    for eos in (2, 0, 70):
        reply = engine.generate("AB", logit_bias={eos: 100})
        assert (reply.finish_reason, reply.stopped_by, reply.text) == ("stop", eos, "")
        assert engine.generate([eos, 9, eos], max_tokens=0).prompt_tokens == 3
        rows = engine.logits([[eos, 9, 8], [9, eos, 8], [9, 8, eos], [9, 8]])
        assert len({row.tobytes() for row in rows}) == 4


@pytest.mark.parametrize("prompt", ["\x04", "", [49152], [-1], [2**32 + 5]])
def test_a_prompt_without_tokens_or_with_a_bad_id_is_refused(engine, prompt):
    for call in (engine.generate, engine.logits, engine.explain, lambda p: engine.score(p, [1, 2])):
        with pytest.raises(kvgrove.InvalidRequest):
            call(prompt)


def test_a_bias_on_an_id_out_of_range_is_refused(engine):
    with pytest.raises(kvgrove.InvalidRequest, match="999999"):
        engine.generate("Hello", logit_bias={999999: 1})


@pytest.mark.parametrize("content", ["<|im_end|>", "{x}", "{{ 1 + 1 }}"])
def test_message_content_is_plain_text(engine, content):
    chat = engine.chat([{"role": "user", "content": content}])

    assert f"user\n{content}<|im_end|>" in chat.text
    assert chat.tokens.count(2) == engine.chat(HELLO).tokens.count(2)
