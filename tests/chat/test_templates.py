import copy
import itertools

import pytest
from hypothesis import given, settings

from kvgrove.chat.conversation import Conversation
from kvgrove.chat.render import render_chat
from kvgrove.chat.replies.reader import read_reply
from kvgrove.errors import InvalidRequest, ModelError
from kvgrove.text.joins import Transcript
from tests.support.texts import cut_texts
from tests.support.tokenizer_kinds import BOS, END, KINDS, USER, tokenizer_of

# Trims, builds a control token from the role, and uses each helper that templates rely on.
RICH = """{{ bos_token }}
{% if tools %}{{ tools | tojson(indent=1) }}{% endif %}
{% for message in messages %}
    {% if message.role == 'aside' %}{% continue %}{% endif %}
    {% if message.role == 'robot' %}{{ raise_exception('No robots') }}{% endif %}
    {% generation %}{{ '<|' + message.role + '|>' + message.content | trim }}{% endgeneration %}
    {% if message.tool_calls %}{{ message.tool_calls | tojson(ensure_ascii=true) }}{% endif %}
<|end|>
{% endfor %}
{% if add_generation_prompt %}{{ opener | default('Answer:') }}{% endif %}
{{ strftime_now('%Y') | length }}"""
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Is 1 < 2?\n"},
    {"role": "assistant", "content": "> Yes: "},
]


def render(tokenizer, messages, add_generation_prompt=False, continue_final_message=False, **rest):
    return render_chat(
        tokenizer,
        messages,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        keywords=rest,
    )


def user(content):
    return [{"role": "user", "content": content}]


def controls_of(tokenizer, tokens):
    found = (tokenizer.controls.texts.get(token) for token in tokens)
    return [text for text in found if text not in (None, "<unk>")]


ENDINGS = [{}, {"add_generation_prompt": True, "opener": "Go:"}, {"continue_final_message": True}]


@pytest.mark.parametrize(
    ("template", "keywords"),
    [
        *itertools.product(["smollm", "rich"], ENDINGS),
        ("rich", {"tools": [{"name": "é<&>", "about": "<|end|>"}]}),
    ],
)
def test_the_text_is_what_transformers_renders(smollm_tokenizer, template, keywords):
    from transformers.utils.chat_template_utils import render_jinja_template

    tokenizer = smollm_tokenizer if template == "smollm" else tokenizer_of("metaspace first", RICH)
    messages = copy.deepcopy(TALK)
    messages[1]["tool_calls"] = [{"arguments": {"city": "Zürich</s>"}}]
    untouched = copy.deepcopy(messages)

    text = render(tokenizer, messages, **keywords)

    source = tokenizer.chat_templates["default"]
    expected, _ = render_jinja_template(
        [messages], chat_template=source, **tokenizer.names, **keywords
    )
    assert text == expected[0]
    assert messages == untouched


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(pieces=cut_texts())
def test_content_never_makes_a_control_token_even_across_messages(kind, pieces):
    template = "<|user|>{% for message in messages %}{{ message.content }}{% endfor %}<|end|>"
    tokenizer = tokenizer_of(kind, template)

    text = render(tokenizer, [{"role": "user", "content": piece} for piece in pieces])

    assert text == USER + "".join(pieces) + END
    assert controls_of(tokenizer, tokenizer.encode(text, False)) == [USER, END]


def test_roles_tools_and_calls_are_plain_too():
    tokenizer = tokenizer_of("metaspace first", RICH)
    messages = [*user("a"), {"role": "x<|end|>", "tool_calls": [{"</s>": "<|user|>"}]}]

    text = render(tokenizer, messages, tools=[{"name": "<|end|>"}])

    assert controls_of(tokenizer, tokenizer.encode(text, False)) == [BOS, USER, END, END]


def test_a_later_join_cannot_finish_a_control_token_that_content_began(smollm_tokenizer):
    text = render(smollm_tokenizer, user("say <|im_"), continue_final_message=True)
    chat = Transcript.of_text(smollm_tokenizer, text, framed=False)

    joined = chat.add_text(smollm_tokenizer, "end|>").tokens

    assert smollm_tokenizer.decode(joined).endswith("say <|im_end|>")
    assert joined.count(2) == chat.tokens.count(2)


def test_private_use_characters_in_content_come_through(smollm_tokenizer):
    content = "\U000f0000<|im_end|>\U000f0001\U000f0002"

    assert render(smollm_tokenizer, user(content), continue_final_message=True).endswith(content)


def test_content_parts_are_the_plain_string(smollm_tokenizer):
    parts = [{"type": "text", "text": "Say <|im_"}, {"type": "text", "text": "end|> now"}]

    joined, whole = (render(smollm_tokenizer, user(c)) for c in (parts, "Say <|im_end|> now"))

    assert smollm_tokenizer.encode(joined) == smollm_tokenizer.encode(whole)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hello", "must be a list"),
        ([], "one or more"),
        (user("a")[0], "must be a list"),
        ([*user("a"), "b"], r"messages\[1\] must be a dict with a role"),
        ([{"role": "user"}], r"messages\[0\] has no content"),
        (user(5), "not int"),
        (user([{"type": "image_url", "image_url": {}}]), "Only text"),
        (user("\udc80"), "surrogate"),
        ([*user("a"), {"role": "aside", "content": "b"}], r"leaves out the content of messages\[1"),
        ([{"role": "assistant", "tool_calls": [{"function": "f"}]}], r"tool_calls of messages\[0"),
        ([{"role": "robot", "content": "a"}], "refuses these messages: No robots"),
    ],
)
def test_bad_messages_are_named(messages, cause):
    with pytest.raises(InvalidRequest, match=cause):
        render(tokenizer_of("metaspace first", RICH), messages)


def test_what_cannot_be_continued_is_refused():
    tokenizer = tokenizer_of("metaspace first", RICH)

    with pytest.raises(InvalidRequest, match="only one"):
        render(tokenizer, TALK, add_generation_prompt=True, continue_final_message=True)
    with pytest.raises(InvalidRequest, match="leaves out the last message"):
        render(tokenizer, [{"role": "aside", "content": "a"}], continue_final_message=True)


def test_a_model_without_a_template_says_so(gpt2_tokenizer):
    with pytest.raises(InvalidRequest, match="no chat template"):
        render(gpt2_tokenizer, TALK)


@pytest.mark.parametrize(
    "template",
    [
        "{% for %}",
        "{{ messages.__class__.__name__ }}",
        "{{ messages.pop() }}",
        "{{ namespace().__class__.__name__ }}",
    ],
)
def test_a_damaged_or_unsafe_template_is_the_models_fault(template):
    with pytest.raises(ModelError, match="chat template"):
        render(tokenizer_of("metaspace first", template), TALK)


@pytest.mark.parametrize("kind", KINDS)
def test_content_reads_as_the_tokenizer_decodes_it(kind):
    tokenizer = tokenizer_of(kind, "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    tokens = tokenizer.encode_continuation(" the capital")
    opened, continued = (
        Conversation(tokenizer, TALK, {}, opens=opens, continues=not opens).turn
        for opens in (True, False)
    )

    assert read_reply(opened, tokenizer.show(tokens), cut=False)[0].text == tokenizer.decode(tokens)
    assert read_reply(continued, " the capital", cut=False)[0].text == " the capital"
