"""What the calls return, how a reply ends, and what happens at the end of the context."""

import copy
import pickle

import numpy as np
import pytest

import kvgrove
from tests.support.reference import log_softmax, natural_ids
from tests.support.tiny import VOCAB_SIZE, random_ids

pytestmark = pytest.mark.all_backends

PROMPT = random_ids(30)
LETTERS = {"logit_bias": dict.fromkeys(range(68, 94), 30), "repetition_penalty": 2}


def test_a_reply_describes_itself(engine):
    reply = engine.generate("the story of", max_tokens=12, **LETTERS)

    prompt = engine.tokenize("the story of")
    assert len(reply.tokens) == len(reply.logprobs) == 12
    assert reply.text == engine.detokenize(reply.tokens)
    assert (reply.finish_reason, reply.stopped_by) == ("length", None)
    assert (reply.prompt_tokens, reply.cached_tokens, reply.dropped_tokens) == (len(prompt), 0, 0)
    assert reply.context.tokens == (*prompt, *reply.tokens)
    assert {type(token) for token in reply.tokens} == {int}


def test_a_reply_can_be_copied_and_sent_to_another_process(engine):
    reply = engine.generate(PROMPT, max_tokens=3, ignore_eos=True)
    assert copy.deepcopy(reply).context is reply.context

    sent = pickle.loads(pickle.dumps(reply))

    assert sent == reply
    with pytest.raises(kvgrove.Error, match="pickled"):
        _ = sent.context


def test_a_reply_has_256_tokens_unless_told(engine):
    assert len(engine.generate(PROMPT, ignore_eos=True).tokens) == 256


def test_a_stop_token_ends_the_reply_and_is_left_out(engine):
    whole = engine.generate(PROMPT, max_tokens=10, **LETTERS)

    reply = engine.generate(PROMPT, stop_tokens=[whole.tokens[4]], **LETTERS)

    assert (reply.finish_reason, reply.stopped_by) == ("stop", whole.tokens[4])
    assert (reply.tokens, reply.text) == (whole.tokens[:4], whole.text[:4])
    assert len(reply.logprobs) == 4


def test_a_stop_string_over_several_tokens_is_left_out(engine):
    whole = engine.generate(PROMPT, max_tokens=10, **LETTERS)
    stop = whole.text[4:7]

    for stops in (stop, ["never", stop]):
        reply = engine.generate(PROMPT, stop=stops, top_logprobs=1, **LETTERS)
        assert (reply.finish_reason, reply.stopped_by) == ("stop", stop)
        assert (reply.tokens, reply.text) == (whole.tokens[:4], whole.text[:4])
        assert len(reply.logprobs) == len(reply.top_logprobs) == 4
    assert "".join(engine.stream(PROMPT, stop=stop, **LETTERS)) == whole.text[:4]
    assert list(engine.stream(PROMPT, stop=stop, **LETTERS).tokens()) == list(whole.tokens[:4])


def test_text_held_back_for_a_stop_is_released_at_the_end(engine, assert_same):
    whole = engine.generate(PROMPT, max_tokens=6, **LETTERS)
    reply = engine.generate(PROMPT, max_tokens=6, stop=whole.text[4:] + "!", **LETTERS)
    assert_same(reply, whole)


@pytest.mark.parametrize("eos", [2, 0, 70])
def test_each_of_the_models_end_tokens_stops(new_engine, tiny_model, eos):
    engine = new_engine(tiny_model(eos=[2, 0, 70]))
    keywords = {"max_tokens": 3, "logit_bias": {eos: 100}}

    reply = engine.generate(PROMPT, stop_tokens=[9], **keywords)
    ignoring = engine.generate(PROMPT, ignore_eos=True, **keywords)
    asked_for = engine.generate(PROMPT, ignore_eos=True, stop_tokens=[eos], **keywords)

    assert (list(reply.tokens), reply.finish_reason, reply.stopped_by) == ([], "stop", eos)
    assert (list(ignoring.tokens), ignoring.finish_reason) == ([eos] * 3, "length")
    assert asked_for.stopped_by == eos


def test_a_padding_token_in_a_prompt_is_not_masked(engine):
    assert not np.array_equal(engine.logits([2, 2, 2, 50]), engine.logits([2, 2, 0, 50]))
    assert not np.array_equal(engine.logits([2, 2, 2, 50]), engine.logits([50]))


def test_an_id_that_the_tokenizer_lacks_can_be_generated(new_engine, tiny_model):
    engine = new_engine(tiny_model(vocab_padding=5))
    reply = engine.generate(PROMPT, max_tokens=2, logit_bias={VOCAB_SIZE + 1: 100})
    assert (list(reply.tokens), reply.text) == ([VOCAB_SIZE + 1] * 2, "")


def test_shapes_of_logits_and_logprobs(engine, assert_same):
    rows = engine.logits(PROMPT, last=30)
    logprobs = engine.logprobs(PROMPT)

    assert (rows.dtype, rows.shape) == (np.float32, (30, VOCAB_SIZE))
    assert (logprobs.dtype, logprobs.shape) == (np.float32, (29,))
    assert_same(engine.logits(PROMPT), rows[-1])
    assert_same(engine.logits(PROMPT, last=1), rows[-1:])
    assert_same(engine.logprobs(PROMPT, last=5), logprobs[-5:])
    assert logprobs == pytest.approx(log_softmax(rows)[range(29), PROMPT[1:]], abs=1e-5)
    assert engine.logprobs([5]).shape == (0,)


def test_results_belong_to_the_caller(engine, assert_same):
    logits, logprobs = engine.logits(PROMPT), engine.logprobs(PROMPT)
    kept_logits, kept_logprobs = logits.copy(), logprobs.copy()
    engine.logits(random_ids(40, 1), last=40)
    assert_same(logits, kept_logits)

    logits[:], logprobs[:] = 0, 0

    assert_same(engine.logits(PROMPT), kept_logits)
    assert_same(engine.logprobs(PROMPT), kept_logprobs)


def test_every_form_of_a_prompt_is_the_same_prompt(engine, assert_same):
    ids = engine.tokenize("ABCD")
    expected = engine.logits("ABCD")
    arrays = [np.array(ids, dtype) for dtype in (np.uint8, np.int32, np.int64)]
    forms = [ids, tuple(ids), range(ids[0], ids[0] + 4), engine.context("ABCD"), *arrays]

    for form in forms:
        assert_same(engine.logits(form), expected)
    assert_same(engine.logits(forms), [expected] * len(forms))
    assert_same(engine.logits(np.array([ids, ids])), [expected] * 2)


def test_a_torch_tensor_is_a_prompt_or_a_batch(engine, assert_same):
    import torch

    batch = [PROMPT, PROMPT[::-1]]
    assert_same(engine.logits(torch.tensor(PROMPT)), engine.logits(PROMPT))
    assert_same(engine.logits(torch.tensor(batch)), engine.logits(batch))


def test_a_batch_returns_a_list_in_order(engine):
    prompts = [random_ids(length, length) for length in (90, 3, 40)]

    replies = engine.generate(prompts, max_tokens=5)
    jobs = engine.stream(prompts, max_tokens=5)

    assert [reply.prompt_tokens for reply in replies] == [90, 3, 40]
    assert [job.result().tokens for job in jobs] == [reply.tokens for reply in replies]
    assert [len(logprobs) for logprobs in engine.logprobs(prompts)] == [89, 2, 39]
    for call in (engine.generate, engine.stream, engine.logits, engine.logprobs):
        assert call([]) == []
        assert isinstance(call([PROMPT]), list)


@pytest.mark.parametrize("call", ["generate", "sample", "stream", "logits", "logprobs"])
def test_a_prompt_over_the_context_is_refused_with_both_numbers(new_engine, call):
    engine = new_engine(context_size=100)
    with pytest.raises(kvgrove.ContextOverflow, match=r"(?s)(?=.*\b101\b)(?=.*\b100\b)"):
        getattr(engine, call)(random_ids(101))
    assert engine.stats().computed_tokens == 0


@pytest.mark.parametrize("speculate", [False, True])
def test_a_reply_ends_at_the_end_of_the_context(new_engine, tiny_model, speculate):
    engine = new_engine(tiny_model(family="gpt2", positions=50), speculate=speculate)

    reply = engine.generate([40] * 30, logit_bias={40: 100})

    assert (len(reply.tokens), reply.finish_reason) == (20, "length")
    assert engine.logits(reply.context).shape == (VOCAB_SIZE,)
    full = engine.generate(reply.context)
    assert (list(full.tokens), full.finish_reason) == ([], "length")


def slide_by_hand(engine, prompt, count, size, keep):
    """The tokens, logprobs and dropped count of greedy decoding in a window cut by the caller."""
    window, tokens, logprobs, dropped = list(prompt), [], [], 0
    for _ in range(count):
        while len(window) > size:
            half = (size + 1 - keep) // 2
            del window[keep : keep + half]
            dropped += half
        tokens.append(int(engine.logits(window).argmax()))
        logprobs.append(log_softmax(engine.logits(window))[tokens[-1]])
        window.append(tokens[-1])
    return tokens, logprobs, dropped


@pytest.mark.parametrize("options", [{}, {"speculate": False}, {"chunk_size": 5}], ids=str)
@pytest.mark.parametrize(("length", "keep"), [(30, 0), (30, 7), (64, 40), (65, 0), (400, 9)])
def test_slide_equals_a_window_cut_by_hand(new_engine, length, keep, options):
    prompt, engine = random_ids(length), new_engine(context_size=64, **options)

    reply = engine.generate(prompt, max_tokens=110, overflow="slide", keep=keep, ignore_eos=True)

    tokens, logprobs, dropped = slide_by_hand(new_engine(), prompt, 110, 64, keep)
    assert (list(reply.tokens), reply.dropped_tokens) == (tokens, dropped)
    assert reply.logprobs == pytest.approx(logprobs, abs=1e-5)


@pytest.mark.slow_on_transformers
def test_a_sliding_chat_keeps_its_system_message_and_most_turns_hit(new_engine, assert_same):
    engine, messages = new_engine(context_size=580), [{"role": "system", "content": "BE BRIEF."}]
    request = {"overflow": "slide", "max_tokens": 2, "ignore_eos": True}
    seen = reused = 0
    for turn in range(200):  # The context holds about twenty.
        messages.append({"role": "user", "content": f"TURN {turn:03} OF MANY"})
        reply = engine.generate(chat := engine.chat(messages), **request)
        messages.append({"role": "assistant", "content": "OK"})
        seen += reply.prompt_tokens - reply.dropped_tokens
        reused += reply.cached_tokens

    kept = len(engine.tokenize("<|im_start|>system\nBE BRIEF.<|im_end|>\n<|im_start|>user\n"))
    window = chat.tokens[:kept] + chat.tokens[kept + reply.dropped_tokens :]
    assert reply.dropped_tokens > 8 * 580
    assert_same(reply.logprobs, new_engine().generate(window, **request).logprobs)
    assert reused > 0.8 * seen


def test_slide_refuses_to_cut_a_system_message(new_engine):
    engine = new_engine(context_size=64)
    chat = engine.chat([{"role": "system", "content": "A" * 80}, {"role": "user", "content": "B"}])

    with pytest.raises(kvgrove.ContextOverflow, match="system message"):
        engine.generate(chat, overflow="slide")
    assert engine.generate(chat, overflow="slide", keep=4, max_tokens=1).dropped_tokens


def test_a_prompt_that_never_fits_raises_though_its_job_is_cancelled_first(new_engine, monkeypatch):
    engine = new_engine(memory=4 * new_engine()._instance.tree.page_bytes)
    loop = engine._instance.loop
    cancel = loop.cancel

    def cancel_and_wait(works, error=None):
        cancel(works, error)
        assert all(work.done.wait(60) for work in works)

    monkeypatch.setattr(loop, "cancel", cancel_and_wait)

    with pytest.raises(kvgrove.CacheFull):
        engine.generate([65] * 600, max_tokens=4)


@pytest.mark.slow_on_transformers
def test_slide_goes_past_the_last_position_of_a_learned_table(
    new_engine, tiny_gpt2_folder, assert_same
):
    prompt, engine = random_ids(1010), new_engine(tiny_gpt2_folder)
    keywords = {"max_tokens": 30, "overflow": "slide", "keep": 4, "ignore_eos": True}

    reply = engine.generate(prompt, **keywords)

    tokens, _, dropped = slide_by_hand(new_engine(tiny_gpt2_folder), prompt, 30, 1024, 4)
    assert (list(reply.tokens), reply.dropped_tokens) == (tokens, dropped)
    assert dropped == 510
    assert_same(engine.generate(prompt, use_cache=False, **keywords), reply)


@pytest.mark.slow
def test_slide_goes_past_the_1024_positions_of_gpt2(gpt2, gpt2_folder):
    prompt = natural_ids(gpt2_folder, 1015)

    reply = gpt2.generate(prompt, max_tokens=20, overflow="slide", keep=4, ignore_eos=True)

    gpt2.clear()
    tokens, _, dropped = slide_by_hand(gpt2, prompt, 20, 1024, 4)
    assert (list(reply.tokens), reply.dropped_tokens) == (tokens, dropped)
    assert dropped == 510
