"""Real chat templates, from a copy of llama.cpp's source that `LLAMA_CPP_SOURCE` names."""

import json
import os
import re
from pathlib import Path

import pytest

from kvgrove.chat.conversation import Conversation
from kvgrove.chat.replies.parts import as_message
from kvgrove.chat.replies.reader import read_reply
from kvgrove.chat.replies.tools import ToolChoice
from kvgrove.grammar.constraint import Grammars
from tests.support.chats import SPECIAL, tokenizer_with
from tests.support.tiny import VOCAB_SIZE

pytestmark = pytest.mark.slow

# For each template: what ends a turn, whether its model thinks, and how many calls a reply holds.
MODELS = {
    "Qwen-Qwen2.5-7B-Instruct": ("<|im_end|>", False, 2),
    "Qwen-Qwen3-0.6B": ("<|im_end|>", True, 2),
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": ("<|im_end|>", False, 2),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("<|im_end|>", False, 2),
    "ibm-granite-granite-4.0": ("<|end_of_text|>", False, 2),
    "ibm-granite-granite-3.3-2B-Instruct": ("<|end_of_text|>", False, 2),
    "meta-llama-Llama-3.1-8B-Instruct": ("<|eot_id|>", False, 2),
    "meta-llama-Llama-3.2-3B-Instruct": ("<|eot_id|>", False, 2),
    "meta-llama-Llama-3.3-70B-Instruct": ("<|eot_id|>", False, 2),
    "Qwen3.5-4B": ("<|im_end|>", True, 2),
    "Qwen3-Coder": ("<|im_end|>", False, 2),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("\n<|im_end|>", True, 2),
    "GLM-4.6": ("<|observation|>", True, 2),
    "GLM-4.7-Flash": ("<|observation|>", True, 2),
    "google-gemma-4-31B-it": ("<|tool_response>", True, 2),
    "openai-gpt-oss-120b": ("<|call|>", True, 1),
    "mistralai-Mistral-Nemo-Instruct-2407": ("</s>", False, 2),
    "Mistral-Small-3.2-24B-Instruct-2506": ("</s>", False, 2),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("</s>", True, 2),
    "unsloth-mistral-Devstral-Small-2507": ("</s>", False, 2),
    "LFM2-8B-A1B": ("<|im_end|>", False, 2),
    "LFM2.5-Instruct": ("<|im_end|>", False, 2),
    "LFM2.5-8B-A1B": ("<|im_end|>", True, 2),
    "LFM2.5-VL": ("<|im_end|>", True, 2),
}
TYPES = {"all": "boolean", "days": "integer", "note": "string", "place": "object", "tags": "array"}
PROPERTIES = {key: {"type": kind, "description": key} for key, kind in TYPES.items()}
PROPERTIES["tags"]["items"] = {"type": "string"}
PROPERTIES["place"]["properties"] = {"x": {"type": "number", "description": "x"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["note"]}
TOOLS = [
    {"type": "function", "function": {"name": "plan", "description": "a", "parameters": PARAMETERS}}
]
ORDINARY = {"all": True, "days": 3, "note": "12", "place": {"x": -1.5}, "tags": ["Zürich", "天気"]}
HARD = {"note": 'it\'s "so" </tool_call> {שלום}\nnext'}
ASK = [{"role": "user", "content": "Go."}]


def tokenizer_for(name):
    folder = Path(os.environ["LLAMA_CPP_SOURCE"], "models", "templates")
    source = (folder / f"{name}.jinja").read_text(encoding="utf-8")
    return tokenizer_with(source, [tag for tag in SPECIAL if "LFM" in name and "call_" in tag])


def chat(tokenizer, messages, opens=True):
    choice = ToolChoice({"plan"}, {"plan"}, required=False, parallel=True)
    keywords = {"tools": TOOLS, "enable_thinking": True}
    return Conversation(tokenizer, messages, keywords, opens=opens, continues=False, choice=choice)


def written(tokenizer, message, end):
    """What the template writes for `message`, from where the model begins to the end."""
    before, after = (
        chat(tokenizer, messages, opens=messages is ASK).text.rpartition("Go.")[2]
        for messages in (ASK, [*ASK, message])
    )
    assert after.startswith(before)
    return re.split(end, after.removeprefix(before))[0]


def without_ids(message):
    return message | {"tool_calls": [call["function"] for call in message.get("tool_calls", [])]}


def calling(name, arguments):
    _, thinks, count = MODELS[name]
    calls = [
        {"id": f"call0000{n}", "function": {"name": "plan", "arguments": each}}
        for n, each in enumerate(arguments[:count])
    ]
    return {"role": "assistant", "tool_calls": calls} | (
        {"reasoning_content": "Hm, <tool_call>?"} if thinks else {}
    )


@pytest.mark.parametrize("arguments", [[ORDINARY], [HARD, ORDINARY]], ids=["one", "hard"])
@pytest.mark.parametrize("name", MODELS)
def test_a_rendered_call_parses_back(name, arguments):
    tokenizer, message = tokenizer_for(name), calling(name, arguments)
    text = written(tokenizer, message, re.escape(MODELS[name][0]))

    read = as_message(read_reply(chat(tokenizer, ASK).turn, text, cut=False))

    assert without_ids(read) == without_ids(message)


@pytest.mark.parametrize("name", MODELS)
def test_a_rendered_answer_parses_back(name):
    tokenizer, (end, thinks, _) = tokenizer_for(name), MODELS[name]
    message = {"role": "assistant", "content": "It is 3 °C, <b>wet</b>."}
    if thinks and "gemma" not in name:  # Gemma's template writes thinking only beside a call.
        message["reasoning_content"] = "Hm."
    text = written(tokenizer, message, rf"{re.escape(end.strip())}|<turn\|>|<\|return\|>")

    assert as_message(read_reply(chat(tokenizer, ASK).turn, text, cut=False)) == message


@pytest.mark.parametrize("name", MODELS)
def test_a_strict_call_may_be_written_as_the_template_does_and_is_then_a_hit(name):
    tokenizer = tokenizer_for(name)
    first = chat(tokenizer, ASK)
    text = written(tokenizer, calling(name, [ORDINARY] * 2), re.escape(MODELS[name][0]))
    constraint = Grammars(tokenizer, VOCAB_SIZE + len(SPECIAL), [2]).for_turn(first.turn)

    for token in tokenizer.encode(text, False):
        constraint.advance(token)
    message = as_message(read_reply(first.turn, text, cut=False))
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": "a"} for c in message["tool_calls"]
    ]
    for call in message["tool_calls"]:
        arguments = dict(reversed(call["function"]["arguments"].items()))
        call["function"]["arguments"] = json.dumps(arguments, indent=1)

    assert constraint.satisfied
    assert chat(tokenizer, [*ASK, message, *results]).text.startswith(first.text + text)
