"""Chat templates in each style of thinking and calling, and a tiny model that says what we want."""

import codecs
import json
from dataclasses import replace

import numpy as np

from kvgrove.calls import generate
from kvgrove.text.tokenizer import Tokenizer
from tests.support.tiny import VOCAB_SIZE, write_tiny
from tests.support.tiny_tokenizer import tokenizer_json

SPECIAL = (
    *("<|python_tag|>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>"),
)
ADDED = (
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "</tool_response>",
    "<|user|>",
    "<b>",
)

WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "maximum": 9}},
    "required": ["city", "days"],
    "$defs": {"city": {"enum": ["Oslo", "Lima"]}},
}
OSLO = {"city": "Oslo", "days": 2}


def tool(name="weather", parameters=WEATHER, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def _template(call="", thought="", between="", around=("", ""), opener="", tools=True):
    """ChatML with these parts. `thought` and `call` are Jinja, over `m` and `f`."""
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}" * tools
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + f"{{% if m.reasoning_content %}}{thought}{{% endif %}}" * bool(thought)
        + "{{ m.content }}{% if m.role == 'tool' %}</tool_response>{% endif %}"
        + (
            f"{{% if 'tool_calls' in m and m.tool_calls | length %}}{around[0]}"
            f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
            f"{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}{around[1]}{{% endif %}}"
        )
        * bool(call)
        + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        + opener
        + "{% endif %}"
    )


_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_TAGGED = f"<tool_call>\n{_OBJECT}\n</tool_call>"
_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_EACH = "{% for key, value in f.arguments.items() %}"
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"

TEMPLATES = {
    "tagged": _template(_TAGGED, _THINK, "\n", opener=_SWITCH),
    "bare": _template(_OBJECT.replace('"arguments"', '"parameters"'), between="; "),
    "unwritten": "{# Calls follow <|tool_call|>. #}" + _template(),
    "xml": _template(
        f"<tool_call>\n<function={{{{ f.name }}}}>\n{_EACH}<parameter={{{{ key }}}}>\n"
        "{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        _THINK,
        "\n",
        opener="<think>\n",
    ),
    "gemma": _template(
        f"<|tool_call>call:{{{{ f.name }}}}{{{{ '{{' }}}}{_EACH}{{{{ key }}}}:"
        """{{ '<|"|>' + value + '<|"|>' if value is string else value | tojson }}"""
        "{{ '' if loop.last else ',' }}{% endfor %}}<tool_call|>",
        "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
    ),
    "channels": _template(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}",
        "<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant",
    ),
    "mistral": "{# [THINK] #}"
    + _template(
        "{% if c.id | length != 9 %}{{ raise_exception('An id has 9 characters.') }}{% endif %}"
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
    ),
    "python": _template(
        f"{{{{ f.name }}}}({_EACH}{{{{ key }}}}={{{{ value | pprint }}}}"
        "{{ '' if loop.last else ', ' }}{% endfor %})",
        between=", ",
        around=("<|tool_call_start|>[", "]<|tool_call_end|>"),
    ),
    "no tools": _template(tools=False),
}
DATED = "{{ strftime_now('%Y, %d %B') }}\n" + TEMPLATES["no tools"]

_ARGUMENTS = json.dumps(OSLO)
# What a model of each style writes to call weather(**OSLO), after thinking "Hm." where it thinks.
REPLIES = {
    "tagged": "<think>\nHm.\n</think>\n\n"
    f'<tool_call>\n{{"name": "weather", "arguments": {_ARGUMENTS}}}\n</tool_call>',
    "bare": f'{{"name": "weather", "parameters": {_ARGUMENTS}}}',
    "unwritten": f'<tool_call>[{{"arguments": {_ARGUMENTS}, "name": "weather"}}]',
    "xml": "Hm.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n"
    "</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "gemma": "<|channel>thought\nHm.\n<channel|>"
    '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
    "channels": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    f" to=functions.weather<|channel|>commentary json<|message|>{_ARGUMENTS}",
    "mistral": f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{_ARGUMENTS}",
    "python": "<|tool_call_start|>[weather(city='Oslo', days=2)]<|tool_call_end|>",
}


def _declared(thinking=("<think>", "</think>"), function=None, **calls):
    function = function or {"name": "{name}", "arguments": "{content}"}
    calls = {"transform": {"type": "function", "function": function}, "repeats": True} | calls
    fields = {"reasoning_content": {"open": thinking[0], "close": thinking[1]}, "content": {}}
    return {
        "start_anchor": "<|im_start|>assistant\n",
        "defaults": {"role": "assistant"},
        "fields": fields | {"tool_calls": calls},
    }


# A tokenizer's `response_template` for each of transformers' kinds of content.
DECLARED = {
    "json": _declared(
        function="{content}", open="<tool_call>", close="</tool_call>", content="json"
    ),
    "xml": _declared(
        open_pattern=r"<tool_call>\s*<function=(?P<name>[^>]+)>",
        close_pattern=r"</function>\s*</tool_call>",
        content="xml-inline",
        content_args={"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
    ),
    "gemma": _declared(
        ("<|channel>thought\n", "<channel|>"),
        open_pattern=r"<\|tool_call>call:(?P<name>\w+)",
        close="<tool_call|>",
        content="json",
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    ),
    "python": _declared(
        function={"name": "{name}", "arguments": "{arguments}"},
        open="<|tool_call_start|>",
        close="<|tool_call_end|>",
        content="python-call-list",
        repeats=False,
        transform_each=True,
    ),
    "lines": _declared(open_pattern=r"CALL (?P<name>\w+)\n", close="END", content="kv-lines"),
}


def tokenizer_with(template, more_tags=()):
    """A tiny tokenizer with `template`, and with the special tags that it uses as tokens."""
    tags = [tag for tag in SPECIAL if tag in template or tag in more_tags]
    definition = tokenizer_json(VOCAB_SIZE, add_bos=False)
    definition["added_tokens"] += [
        definition["added_tokens"][0] | {"id": VOCAB_SIZE + n, "content": tag}
        for n, tag in enumerate(tags)
    ]
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    return Tokenizer(json.dumps(definition).encode(), names, {"default": template})


def write_chat_model(folder, template, **config):
    """A tiny model with `template`, and with the tags that it or its replies use as tokens."""
    write_tiny(folder, chat_template=template, vocab_padding=len(SPECIAL + ADDED))
    definition = json.loads((folder / "tokenizer.json").read_text())
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    used = [tag for tag in SPECIAL if tag in template]
    used += [tag for tag in ADDED if tag in template or tag in ("<|user|>", "<b>")]
    used += ["<|python_tag|>"] * ('"parameters"' in template) + ["[/THINK]"] * ("[THINK]" in used)
    definition["added_tokens"] += [
        {"id": VOCAB_SIZE + number, "content": tag, "special": tag in SPECIAL, **flags}
        for number, tag in enumerate(used)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | config))
    return folder


def script(monkeypatch, write):
    """Have the model try to say `write(prompt's text)` to each chat, within the real grammar."""
    for_chat = generate._for_chat

    def scripted(instance, chat, options, keywords):
        options = for_chat(instance, chat, options, keywords)
        wish = _Wish(instance, options.constraint, write(chat.text).encode())
        return replace(options, constraint=wish)

    monkeypatch.setattr(generate, "_for_chat", scripted)


class _Wish:
    """Narrows a constraint to the next token of a text. Once that is refused, the model is free."""

    def __init__(self, instance, inner, rest):
        self._instance, self._inner, self._rest = instance, inner, rest

    def copy(self):
        return _Wish(self._instance, self._inner and self._inner.copy(), self._rest)

    @property
    def finished(self):
        return self._inner is not None and self._inner.finished

    @property
    def satisfied(self):
        return self._inner is None or self._inner.satisfied

    def forced(self):
        return self._inner.forced() if self._inner else []

    def allowed(self):
        tokenizer, size = self._instance.tokenizer, self._instance.vocab_size
        mask = self._inner.allowed() if self._inner else np.ones(size, bool)
        wished = list(self._instance.eos_ids)
        if self._rest:
            text = codecs.getincrementaldecoder("utf-8")("ignore").decode(self._rest[:40])
            wished = [*tokenizer.encode(text, False)[:1], 3 + self._rest[0]]
            wished = [t for t in wished if self._rest.startswith(tokenizer.token_bytes(t))]
        for token in wished:
            if mask[token]:
                return np.arange(size) == token
        return mask

    def advance(self, token):
        piece = self._instance.tokenizer.token_bytes(token)
        self._rest = self._rest[len(piece) :] if self._rest.startswith(piece) else b""
        if self._inner:
            self._inner.advance(token)
