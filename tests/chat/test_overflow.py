"""Chats past their context: `overflow="drop"`."""

import random

import pytest

import kvgrove
from kvgrove.chat.overflow import kept_messages
from tests.support.chats import TEMPLATES, tool, write_chat_model

SYSTEM = {"role": "system", "content": "Keep to the rules."}


@pytest.fixture
def load(new_engine, tmp_path):
    model = write_chat_model(tmp_path, TEMPLATES["tagged"])
    return lambda context_size: new_engine(model, context_size=context_size)


def chat(engine, messages, **keywords):
    return engine.chat(messages, overflow="drop", **keywords)


def turn(number):
    return [
        {"role": "user", "content": f"Q{number:03d}"},
        {"role": "assistant", "content": f"A{number:03d}"},
    ]


def round_of_calls(number):
    call = {"id": "a", "function": {"name": f"C{number:03d}", "arguments": {}}}
    result = {"role": "tool", "tool_call_id": "a", "content": f"R{number:03d}"}
    return [{"role": "assistant", "tool_calls": [call]}, result]


def test_200_turns_in_a_context_of_20_reuse_most_of_their_tokens(load):
    twenty = [SYSTEM, *(message for number in range(20) for message in turn(number))]
    size = len(load(256).chat(twenty, add_generation_prompt=False))
    engine, messages, replies = load(size), [SYSTEM], []

    for number in range(200):
        messages.append(turn(number)[0])
        prompt = chat(engine, messages)
        replies.append(engine.generate(prompt, regex=f"A{number:03d}"))
        messages.append(replies[-1].message)
        assert prompt.text.startswith(f"<|im_start|>system\n{SYSTEM['content']}")

    reused, total = (sum(getattr(r, f"{k}_tokens") for r in replies) for k in ("cached", "prompt"))
    print(f"{reused / total:.1%} of {total} tokens were reused")
    assert reused >= 0.8 * total
    assert total > 200 * size / 3  # It does not reuse much by keeping little.
    cold = load(size)
    assert cold.logits(chat(cold, messages[:-1])).tobytes() == engine.logits(prompt).tobytes()


@pytest.mark.parametrize("seed", range(3))
def test_whole_turns_go_from_the_start_and_only_once_the_chat_is_too_long(load, seed):
    engine, rng, messages, first = load(700), random.Random(seed), [SYSTEM], 1

    for number in range(30):
        messages.append({"role": "user", "content": f"Q{number:03d}" + "?" * rng.randrange(40)})
        prompt = chat(engine, messages, reserve=100, tools=[tool(parameters={})])

        was = first
        first = next(
            n
            for n, m in enumerate(messages)
            if m.get("content", "")[:4] in prompt.text and m["role"] == "user"
        )
        kept, before = ([SYSTEM, *messages[start:]] for start in (first, was))
        assert prompt == engine.chat(kept, tools=[tool(parameters={})])
        assert len(prompt) <= 600
        assert first == was or len(engine.chat(before, tools=[tool(parameters={})])) > 600
        messages += [*round_of_calls(number) * rng.randrange(3), turn(number)[1]]
    assert first > 1


def test_a_turn_that_is_too_long_alone_keeps_its_question_and_its_last_calls(load):
    calls = [message for number in range(30) for message in round_of_calls(number)]

    text = chat(load(600), [SYSTEM, *turn(0), turn(1)[0], *calls]).text

    assert [word in text for word in ("Q000", "Q001", "C000", "C029")] == [False, True] * 2
    assert all((f"C{number:03d}" in text) == (f"R{number:03d}" in text) for number in range(30))


def test_overflow_and_reserve_never_reach_the_template(chat_engine):
    engine = chat_engine("{{ overflow }}{{ reserve }}" + TEMPLATES["tagged"])

    assert chat(engine, turn(0), reserve=8) == engine.chat(turn(0))


def test_a_last_message_that_leaves_too_little_room_is_refused(load):
    engine, messages = load(128), [*turn(0), {"role": "user", "content": "?!" * 45}]

    assert "Q000" not in chat(engine, messages).text
    with pytest.raises(kvgrove.ContextOverflow, match="60 are reserved"):
        chat(engine, messages, reserve=60)
    with pytest.raises(kvgrove.InvalidRequest, match="reserve"):
        chat(engine, messages, reserve=128)


@pytest.mark.parametrize("closing", ["</think>", "</notes>"])
def test_a_chat_that_fits_once_the_template_has_stripped_it_stays_whole(
    new_engine, tmp_path, closing
):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content.split('END')[-1] }}\n{% endfor %}"
    ).replace("END", closing)
    engine = new_engine(write_chat_model(tmp_path, template), context_size=512)
    messages = [message for number in range(6) for message in turn(number)][:-1]
    for reply in messages[1::2]:
        reply["content"] = "Let me think about it. " * 200 + closing + reply["content"]

    assert chat(engine, messages) == engine.chat(messages)


@pytest.mark.parametrize("estimate", [1, 100])
def test_a_very_long_chat_is_never_rendered_whole(estimate):
    messages, rendered = turn(0) * 5000, []

    def fits(kept):
        rendered.append(len(kept))
        return len(kept) <= 40

    assert kept_messages(messages, [estimate] * 10_000, 40, fits) == [*range(9960, 10_000)]
    assert sum(rendered) < 500
