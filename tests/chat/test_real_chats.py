"""Random chats on the real template of every native family.

`LLAMA_CPP_SOURCE` names a copy of llama.cpp's source, and `TRL_SOURCE` the folder of the `trl`
package. Both hold templates.
"""

import itertools
import json
import os
import random
import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from kvgrove.chat.conversation import Conversation
from tests.support.chats import tokenizer_with

pytestmark = pytest.mark.slow

IN_LLAMA_CPP = """
    meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct Qwen-Qwen2.5-7B-Instruct
    Qwen-Qwen3-0.6B Qwen3-Coder Qwen3.5-4B google-gemma-4-31B-it openai-gpt-oss-120b
    mistralai-Mistral-Nemo-Instruct-2407 Mistral-Small-3.2-24B-Instruct-2506
    mistralai-Ministral-3-14B-Reasoning-2512 unsloth-mistral-Devstral-Small-2507
    ibm-granite-granite-3.3-2B-Instruct ibm-granite-granite-4.0 LFM2-8B-A1B LFM2.5-Instruct
    LFM2.5-8B-A1B microsoft-Phi-3.5-mini-instruct HuggingFaceTB-SmolLM3-3B
"""
IN_TRL = """
    llama3 smollm2 qwen2 qwen3_vl qwen3_instruct_2507 qwen3_thinking_2507 qwen3_coder_next qwen3_6
    gemma3 gemma4 gemma4_v10 gptoss mistral mistral_7b_v0_3 phi3 phi4 phi4_mini smollm3
"""
ON_HUB = "allenai/OLMo-2-0425-1B-Instruct"
NAMES = [*IN_LLAMA_CPP.split(), *IN_TRL.split(), ON_HUB]
CHATS = 40


def tokenizer_for(name):
    if name == ON_HUB:
        config = Path(hf_hub_download(name, "tokenizer_config.json")).read_text(encoding="utf-8")
        return tokenizer_with(json.loads(config)["chat_template"])
    folder = Path(os.environ["LLAMA_CPP_SOURCE"], "models", "templates")
    if name in IN_TRL.split():
        folder = Path(os.environ["TRL_SOURCE"], "chat_templates")
    return tokenizer_with((folder / f"{name}.jinja").read_text(encoding="utf-8"))


class RandomChat:
    """A valid chat. Each piece of its text is a word of its own, like "w12w"."""

    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), itertools.count()
        self.result_orders = []
        self.tools = [self.tool() for _ in range(self.random.choice([0, 1, 3]))]
        self.messages = [*self.system(), *self.system(), self.message("user")]

    def word(self):
        return f"w{next(self._numbers)}w"

    def maybe(self, **fields):
        return {key: value for key, value in fields.items() if self.random.random() < 0.5}

    def message(self, role):
        return {"role": role, "content": self.word()}

    def system(self):
        role = self.random.choice(["system", "developer", None, None])
        return [self.message(role)] if role else []

    def schema(self, depth):
        kind = self.random.randrange(8 if depth else 4)
        inner = lambda: self.schema(depth - 1)  # noqa: E731
        return (
            self.maybe(description=self.word())
            | [
                lambda: {"type": "string"},
                lambda: {"type": "string", "enum": [self.word(), self.word()]},
                lambda: {"type": "integer", "enum": [1, 2], "default": 1},
                lambda: {"$ref": "#/$defs/inner"},
                lambda: {"type": "array", "items": inner()},
                lambda: {"anyOf": [inner(), {"type": "null"}]},
                lambda: {"oneOf": [inner(), inner()]},
                lambda: {"type": "object", "properties": {self.word(): inner(), "type": inner()}},
            ][kind]()
        )

    def tool(self):
        properties = {self.word(): self.schema(2), self.word(): {"$ref": "#/$defs/inner"}}
        inner = {"type": "object", "properties": {self.word(): self.schema(1)}}
        parameters = {"type": "object", "properties": properties, "$defs": {"inner": inner}}
        function = {"name": self.word()} | self.maybe(
            description=self.word(), parameters=parameters
        )
        return {"type": "function", "function": function}

    def add_calls(self, thinks=True):
        calls = []
        for _ in range(self.random.choice([1, 1, 3])):
            name = self.random.choice(self.tools)["function"]["name"]
            arguments = json.dumps({self.word(): self.word()})[: self.random.choice([99, 99, -1])]
            function = {"name": name, "arguments": arguments}
            calls.append(
                {"id": f"id{next(self._numbers)}", "type": "function", "function": function}
            )
        results = [self.message("tool") | {"tool_call_id": call["id"]} for call in calls]
        self.result_orders.append([result["content"] for result in results])
        self.random.shuffle(results)
        text = self.maybe(content=self.word(), reasoning_content="Hm." * thinks)
        self.messages += [{"role": "assistant", "tool_calls": calls} | text, *results]

    def grow(self):
        """Add a reply and what follows it, up to where the model is asked again."""
        if self.tools and self.random.random() < 0.7:
            self.messages += [self.message("assistant")] * (self.random.random() < 0.2)
            self.add_calls()
            users = self.random.choice([0, 0, 1])
        else:
            self.messages.append(self.message("assistant") | self.maybe(reasoning_content="Hm."))
            users = self.random.choice([1, 1, 2])
        for _ in range(users):
            self.messages += [*self.system(), self.message("user")]
        self.messages += self.system()

    def prompt(self, tokenizer):
        keywords = {"tools": self.tools, "enable_thinking": True}
        return Conversation(tokenizer, self.messages, keywords, opens=True, continues=False).text


def words_in(text):
    return re.findall(r"w\d+w", text)


@pytest.mark.parametrize("name", NAMES)
def test_all_of_any_chat_is_in_the_prompt_and_the_turn_is_open(name):
    tokenizer = tokenizer_for(name)
    ending = RandomChat(0)
    ending.messages, ending.tools = [{"role": "user", "content": "w0w"}], []
    opening = ending.prompt(tokenizer).rpartition("w0w")[2][-12:]

    for seed in range(CHATS):
        chat = RandomChat(seed)
        for _ in range(chat.random.randrange(5)):
            chat.grow()

        text = chat.prompt(tokenizer)

        assert set(words_in(json.dumps([chat.messages, chat.tools]))) <= set(words_in(text)), seed
        for results in chat.result_orders:
            assert sorted(results, key=text.index) == results, seed
        if "<|turn>" in text:  # Gemma 4 keeps its turn open across calls and results.
            assert text.rfind("<|turn>model") > text.rfind("<turn|>"), seed
        else:  # Mistral's models go on right after a result.
            assert text.endswith((opening, "[/TOOL_RESULTS]")), seed


@pytest.mark.parametrize("name", NAMES)
def test_a_loop_of_calls_with_later_system_messages_keeps_its_earlier_text(name):
    tokenizer = tokenizer_for(name)

    for seed in range(CHATS // 4):
        chat = RandomChat(seed)
        chat.tools.append(chat.tool())
        for _ in range(3):
            chat.messages.append(chat.message("system"))
            before, last_word = chat.prompt(tokenizer), chat.messages[-1]["content"]
            chat.add_calls(thinks="LFM" not in name)  # Its template keeps only the last thinking.
            chat.messages.append(chat.message("system"))

            assert chat.prompt(tokenizer).startswith(before[: before.index(last_word)]), seed
