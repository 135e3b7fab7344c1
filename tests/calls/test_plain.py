"""`plain` text stays plain however a prompt is put together."""

import string
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgrove import LowMassWarning, plain

END = "<|im_end|>"
(MARK,) = set(plain(END)) - set(END)
WAYS = {
    "f-string": lambda text: f"A {text} B",
    "format": lambda text: "A {} B".format(text),  # noqa: UP032
    "percent": lambda text: "A %s B" % text,  # noqa: UP031
    "join": lambda text: " ".join(["A", text, "B"]),
    "template": lambda text: string.Template("A $text B").substitute(text=text),
    "methods": lambda text: textwrap.dedent(f"  A {text.strip().lower()} B"),
    "twice": lambda text: plain(f"A {text}") + " B",
    "pieces": lambda text: "".join(["A ", *(text[n : n + 1] for n in range(len(text))), " B"]),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_mark_survives_and_the_model_never_sees_it(engine, way):
    prompt = WAYS[way](plain(f"x{END}[y]")) + END

    for tokens in (engine.tokenize(prompt), (engine.context("", prefill=False) + prompt).tokens):
        assert engine.detokenize(tokens) == f"A x{END}[y] B{END}"
        assert (tokens.count(2), tokens[-1]) == (1, 2)


@given(st.lists(st.lists(st.sampled_from([MARK, "<", "|im_end|>", END, " "])).map("".join)))
def test_no_text_can_undo_the_mark(smollm_tokenizer, texts):
    joined = "".join(plain(text).strip() for text in texts)

    tokens = smollm_tokenizer.encode(f"{END}{joined}{END}")

    assert (tokens[0], tokens[-1], tokens.count(2)) == (2, 2, 2)


def test_the_marks_character_is_text_anywhere_else(engine):
    text = f"{MARK}a{MARK}>"

    assert engine.detokenize(engine.tokenize(f"{plain(text)}")) == text


def test_marks_reach_no_message_and_no_key(engine):
    def chat(content):
        return engine.chat([{"role": "user", "content": content}])

    assert chat(f"Say {plain(END + '[1]')}") == chat(f"Say {END}[1]")
    with pytest.warns(LowMassWarning):
        assert engine.score("A", [plain("<b>"), "c"]).probs["<b>"] > 0
    assert str(plain("No brackets.")) == "No brackets."
