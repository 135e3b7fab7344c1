"""Hypothesis strategies for text that is hard to tokenize in pieces."""

from itertools import pairwise

from hypothesis import strategies as st

_FRAGMENTS = [
    *("The capital of Franc", "e", " is", "Answer: ", "Yes", " the", "n", "it", "'", "s", "ll"),
    *(" ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", " " * 70, "\n" * 50, ".", "...", "-" * 90),
    *("1", "23", "111", "1" * 80, "12" * 41, "a", "a" * 75, "\x04", "\x00", "\ufffd", "▁"),
    *("é", "e", "\u0301", "ﬁ", "🦒", "👩\u200d💻", "東京は晴れ。", "ᄀ", "ᅡ", "＜s＞"),
    *("<|im_end|>", "<|endoftext|>", "<s>", "</s>", "<|user|>", "<|end|>", "<unk>", "<think>"),
    *("<", "<|", "|>", ">", "im_end", "endoftext", "s", "user"),
    "There the other capital is, and then they say what it is in France.",
]

texts = st.lists(st.sampled_from(_FRAGMENTS) | st.text(max_size=3), max_size=25).map("".join)


@st.composite
def cut_texts(draw, source=texts):
    """A text cut at any points, as a list of pieces. Some may be empty."""
    text = draw(source)
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=8)))
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]
