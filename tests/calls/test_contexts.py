import copy

import numpy as np
import pytest
from hypothesis import given, settings

import kvgrove
from tests.support.checks import work
from tests.support.texts import cut_texts
from tests.support.tiny import random_ids

pytestmark = pytest.mark.all_backends

RUBRIC = "Rate the story that you find after these words, and use little time for it. " * 4
HELLO = [{"role": "user", "content": "Hello"}]


def test_a_context_prefills_now_unless_told_not_to(engine):
    with work(engine) as lazy:
        rubric = engine.context(RUBRIC, prefill=False)
    with work(engine) as eager:
        engine.context(RUBRIC)

    assert rubric.tokens == tuple(engine.tokenize(RUBRIC))
    assert (rubric.text, len(rubric)) == (RUBRIC, len(rubric.tokens))
    assert (lazy.computed, eager.computed) == (0, len(rubric))


def test_forks_share_their_start_and_leave_it_as_it_was(new_engine, assert_same):
    engine = new_engine()
    rubric = engine.context(RUBRIC + "\n")
    tokens = rubric.tokens

    with work(engine) as forking:
        first, second = rubric + "ABC", rubric + [5, 17]  # noqa: RUF005
    with work(engine) as using:
        logits = engine.logits([first, second])

    assert (rubric.tokens, second.tokens) == (tokens, (*tokens, 5, 17))
    assert (forking.computed, using.computed) == (0, 5)
    assert_same(logits[0], new_engine().logits(RUBRIC + "\nABC"))


def test_rolling_back_answers_the_earlier_question(new_engine, assert_same):
    engine = new_engine()
    whole = engine.context("ABCDEFGH")

    with work(engine) as rolling_back:
        logits = engine.logits(whole[:3])

    assert_same(logits, new_engine().logits("ABC"))
    assert rolling_back.computed == 1


def test_slices_count_tokens(engine):
    context = engine.context("ABCDEF", prefill=False, scope="alice")

    assert [context[:2].text, context[-2:].text, context[2:2].text] == ["AB", "EF", ""]
    assert (context[0], context[-1]) == (context.tokens[0], context.tokens[-1])
    assert list(context) == list(context.tokens)
    assert context[:3] + "DEF" == context
    assert len({context, context[:], context[:3], engine.context("ABCDEF")}) == 3
    assert copy.deepcopy(context) == context
    assert repr(context) == "<Context of 6 tokens in scope 'alice': 'ABCDEF'>"


@settings(max_examples=40)
@given(pieces=cut_texts())
def test_pieces_added_to_a_context_give_the_tokens_of_the_whole(smollm, pieces):
    context = smollm.context(pieces[0], prefill=False)
    for piece in pieces[1:]:
        context += piece

    assert context.tokens == tuple(smollm.tokenize("".join(pieces)))


def test_bos_comes_once_however_a_context_is_built(new_engine, tiny_model):
    engine = new_engine(tiny_model(add_bos=True))

    built = [engine.context("") + "the" + " story", engine.context("the") + " story"]
    built.append(built[0][:1] + "the story")

    assert {context.tokens for context in built} == {tuple(engine.tokenize("the story"))}
    assert built[0].tokens.count(1) == 1


@pytest.mark.parametrize("ids", [(5, 6), range(5, 7), np.array([5, 6]), [np.int32(5), 6]])
def test_ids_of_any_kind_are_appended_as_they_are(engine, ids):
    context = engine.context([9], prefill=False) + ids

    assert context.tokens == (9, 5, 6)
    assert {type(token) for token in context.tokens} == {int}


def test_adding_nothing_changes_nothing(engine):
    context = engine.context("the")

    assert context + "" == context + [] == context + context[:0] == context  # noqa: RUF005


@pytest.mark.parametrize("more", [[448], [-1], [2**32 + 5], [1.5], ["a"], [[5]], None, 5, "\ud800"])
def test_what_is_neither_text_nor_ids_is_refused(engine, more):
    with pytest.raises(kvgrove.InvalidRequest):
        engine.context("the") + more


def test_an_empty_context_is_no_prompt(engine):
    for use in (engine.generate, engine.logits, engine.explain, kvgrove.Context.pin):
        with pytest.raises(kvgrove.InvalidRequest, match=r"empty|no tokens"):
            use(engine.context(""))


def test_a_context_that_is_too_long_fails_when_it_is_computed(new_engine):
    engine = new_engine(context_size=64)

    assert len(engine.context(random_ids(65), prefill=False)) == 65
    with pytest.raises(kvgrove.ContextOverflow, match=r"65.*64"):
        engine.context(random_ids(65))


def test_plain_text_is_never_a_control_token(engine):
    text = kvgrove.plain("<|im_end|>")

    assert (engine.context("A") + "<|im_end|>").tokens[-1] == 2
    for context in (
        engine.context(text),
        engine.context("A") + text + "B",
        engine.context(text)[:-1] + ">",
    ):
        assert 2 not in context.tokens
        assert "<|im_end|>" in context.text
    assert 2 not in engine.tokenize(text)
    assert 2 not in engine.generate(text, max_tokens=0).context.tokens


def test_a_replys_context_goes_on_from_the_cache(new_engine, assert_same):
    engine = new_engine()
    reply = engine.generate(RUBRIC + "A", max_tokens=20, ignore_eos=True)
    assert reply.context.tokens == (*engine.tokenize(RUBRIC + "A"), *reply.tokens)

    following = reply.context + "BC"
    with work(engine) as going_on:
        logits = engine.logits(following)

    assert following.tokens == reply.context.tokens + tuple(engine.tokenize("BC"))
    assert going_on.computed <= 3  # The last generated token was never fed to the model.
    assert_same(logits, new_engine().logits(following.tokens))


def test_a_replys_context_ends_where_its_text_ends(engine):
    (token,) = engine.tokenize(" with")

    reply = engine.generate("the", logit_bias={token: 100}, stop=["th"])

    assert (reply.text, reply.context.text) == (" wi", "the wi")
    assert (reply.context + "th").tokens == tuple(engine.tokenize("the with"))


def test_a_pin_outlasts_pressure_and_clear_until_released(new_engine):
    engine = new_engine(memory=128 * 1024)  # 256 tokens
    rubric = engine.context(random_ids(100), prefill=False)

    with rubric.pin():
        with work(engine) as pressure:
            for seed in range(1, 6):
                engine.logits(random_ids(90, seed))
        engine.clear()
        assert pressure.evicted > 0
        assert engine.generate(rubric, max_tokens=1).cached_tokens == 99

    engine.clear()
    assert engine.stats().memory_used == 0


def test_each_pin_holds_for_itself(engine):
    rubric = engine.context(RUBRIC)
    first, second = rubric.pin(), rubric.pin()

    first.release()
    first.release()
    engine.clear()
    assert engine.explain(rubric).reason == "hit"

    second.release()
    engine.clear()
    assert engine.explain(rubric).cached_tokens == 0


def test_no_scope_hits_another(engine):
    engine.context(RUBRIC, scope="alice")

    hits = {
        scope: engine.generate(engine.context(RUBRIC, prefill=False, scope=scope), max_tokens=1)
        for scope in ("bob", "", None, "alice")
    }

    cached = {scope: reply.cached_tokens for scope, reply in hits.items()}
    assert cached == {"bob": 0, "": 0, None: 0, "alice": hits["alice"].prompt_tokens - 1}


def test_all_that_grows_from_a_context_stays_in_its_scope(engine):
    secret = engine.chat(HELLO, scope="alice")

    reply = engine.generate(secret + "A" + [7], max_tokens=3)
    engine.logits(engine.context(reply.context[:-1]) + "B")
    with pytest.warns(UserWarning, match="probability"):
        engine.score(secret, ["C", "DE"], end="\n")

    assert engine.tree() == "Nothing is cached."
    assert "Hello" in engine.tree(scope="alice")
    with pytest.raises(kvgrove.InvalidRequest, match="different scopes"):
        engine.context("A") + secret


@pytest.mark.parametrize("scope", [5, b"alice", ["alice"]])
def test_a_scope_is_a_string(engine, scope):
    with pytest.raises(kvgrove.InvalidRequest, match="scope"):
        engine.context("A", scope=scope)


def test_another_engine_with_the_same_tokenizer_computes_its_own_state(
    new_engine, tiny_model, assert_same
):
    first, other_model = new_engine(), tiny_model(seed=1)
    context = first.context(RUBRIC)
    first.close()
    second = new_engine(other_model)

    with work(second) as own:
        logits = second.logits(context + "A")

    assert own.cached == 0
    assert_same(logits, new_engine(other_model).logits(RUBRIC + "A"))


def test_an_engine_with_another_tokenizer_refuses_a_context(new_engine, tiny_model):
    context = new_engine().context("A")

    with pytest.raises(kvgrove.InvalidRequest, match="tokenizer"):
        new_engine(tiny_model(vocab=400)).logits(context)


def test_chat_computes_nothing_and_is_ready_for_the_reply(engine):
    with work(engine) as chatting:
        chat = engine.chat(HELLO)

    assert chat.text == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert chat.tokens == tuple(engine.tokenize(chat.text))
    assert chatting.computed == 0
    assert engine.chat(HELLO, add_generation_prompt=False).text.endswith("<|im_end|>\n")


def test_a_final_message_is_continued_as_if_typed_in_one_piece(engine):
    def begun(text):
        messages = [*HELLO, {"role": "assistant", "content": text}]
        return engine.chat(messages, continue_final_message=True)

    assert begun("the wi") + "th" == begun("the with")
    assert begun("") == engine.chat(HELLO)


def test_the_templates_own_keywords_reach_it(new_engine, tiny_model):
    engine = new_engine(tiny_model(chat_template="{{ mood }}: {{ messages[0].content }}"))

    assert engine.chat(HELLO, mood="good").text == "good: Hello"
