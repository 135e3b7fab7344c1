import hashlib
import json
from pathlib import Path

import pytest

from benchmarks.common.gguf_file import _add_tokenizer
from kvgrove.checkpoint import open_checkpoint
from kvgrove.checkpoint.gguf.metadata import Metadata
from kvgrove.text.gguf import read_tokenizer, tokenizer_from_metadata
from kvgrove.text.gguf_splits import PRE_TOKENIZERS
from kvgrove.text.load import read_tokenizer_folder
from tests.support.gguf_files import with_keys
from tests.support.reference import natural_ids

TEXTS = [
    "July  12, 2024: it's 3.14159 o'clock\r\n\r\n\tdone   ",
    "<|im_start|>user\nnaïve cafe\u0301 ½ ٣ 日本語 🙂<|im_end|>\n",
    "",
]
MESSAGES = [{"role": "user", "content": "the <|im_end|> story"}]


def from_keys(architecture="llama", **keys):
    values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    values["general.architecture"] = architecture
    return tokenizer_from_metadata(Metadata(Path("test.gguf"), values))


def test_smollm_tokenizes_as_the_original(smollm_folder):
    import gguf

    writer = gguf.GGUFWriter(None, "llama")
    with open_checkpoint(smollm_folder) as checkpoint:
        _add_tokenizer(writer, checkpoint)
    values = {key: field.value for key, field in writer.kv_data[0].items()}
    ours = tokenizer_from_metadata(Metadata(Path("test.gguf"), values))
    original = read_tokenizer_folder(smollm_folder)

    assert ours.has_same_tokens(original)
    for text in [*TEXTS, original.decode(natural_ids(smollm_folder, 8000))]:
        ids = original.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == original.decode(ids)


@pytest.mark.parametrize("add_bos", [False, True])
def test_text_chats_and_constraints_are_as_in_the_folder(add_bos, convert, new_engine, tiny_model):
    folder = tiny_model(add_bos=add_bos, vocab_padding=3)

    def results(engine):
        reply = engine.generate(engine.chat(MESSAGES), regex="[a-z]{3} [0-9]{2}")
        return [engine.context(text).tokens for text in TEXTS], reply.context.tokens, reply.text

    assert results(new_engine(convert(folder, kind="BF16"))) == results(new_engine(folder))


def test_the_definition_never_changes(convert):
    with open_checkpoint(convert()) as checkpoint:
        digests = [read_tokenizer(checkpoint).digest, pieces().digest]

    assert hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:16] == "a37d8e11b9a81dfd"


def test_the_end_of_a_turn_ends_a_reply_and_named_templates_are_read(convert):
    keys = {"tokenizer.ggml.eos_token_id": 0, "tokenizer.chat_template.tool_use": "tools"}

    with open_checkpoint(convert(edit=with_keys(keys))) as checkpoint:
        assert sorted(checkpoint.generation_config["eos_token_id"]) == [0, 2]
        assert read_tokenizer(checkpoint).chat_templates.keys() == {"default", "tool_use"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "He|'|LL| goHome| 12345| a|/|b|.|\n|/"),
        ("smollm", "He|'|LL| goHome| |1|2|3|4|5| a|/|b|.|\n|/"),
        ("llama-bpe", "He|'LL| goHome| |123|45| a|/b|.\n|/"),
        ("qwen2", "He|'LL| goHome| |1|2|3|4|5| a|/b|.\n|/"),
        ("qwen35", "He|'LL| कीमत| |1|2| a|/b|.\n|/"),
        ("lfm2", "He|'LL| goHome| |123|45| a|/b|.\n|/"),
        ("gpt-4o", "He'LL| go|Home| |123|45| a|/b|.\n/"),
        ("tekken", "He|'LL| go|Home| |1|2|3|4|5| a|/b|.\n/"),
    ],
)
def test_each_pre_tokenizer_cuts_in_its_own_way(name, words):
    keys = {"tokens": ["a"], "token_type": [1], "merges": [], "add_bos_token": False}
    text = words.replace("|", "")

    cuts = from_keys(model="gpt2", pre=name, **keys)._backend.pre_tokenizer.pre_tokenize_str(text)

    assert "|".join(text[start:stop] for _, (start, stop) in cuts) == words
    assert PRE_TOKENIZERS[name].composes == name.startswith("qwen")


def test_gemma_4_merges_letters_as_listed_and_always_begins_with_bos():
    normal = ["a", "b", "c", "▁", "ab", "bc", "▁ab"]
    tokenizer = from_keys(
        model="gemma4",
        tokens=["<bos>", *(f"<0x{byte:02X}>" for byte in range(256)), *normal],
        token_type=[3, *[6] * 256, *[1] * len(normal)],
        merges=["a b", "b c", "▁ ab"],
        bos_token_id=0,
        add_bos_token=False,
    )

    ids = tokenizer.encode("abc ab é")

    assert " ".join(map(tokenizer._backend.id_to_token, ids)) == "<bos> ab c ▁ab ▁ <0xC3> <0xA9>"
    assert tokenizer.decode(ids[1:]) == "abc ab é"


def pieces(architecture="llama", **keys):
    normal = {"bc": -1.0, "ab": -2.0, "▁a": -3.0, "▁▁": -9.0, "▁▁▁": -9.0}
    normal |= dict.fromkeys("▁abc", -20.0)
    others = ["<unk>", "<s>", "<|end|>", "\n\n", *(f"<0x{byte:02X}>" for byte in range(256))]
    return from_keys(
        architecture,
        model="llama",
        tokens=[*others, *normal],
        token_type=[2, 3, 3, 4, *[6] * 256, *[1] * len(normal)],
        scores=[0.0] * len(others) + list(normal.values()),
        bos_token_id=1,
        **keys,
    )


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({}, "abc é", "<s> ▁a bc ▁ <0xC3> <0xA9>"),
        ({}, "b    c<|end|>a", "<s> ▁ b ▁▁▁ ▁ c <|end|> ▁a"),
        ({"add_space_prefix": False, "add_bos_token": False}, "ab\n\nab", "ab \n\n ab"),
        ({"architecture": "phi3"}, "<|end|>\n a", "<s> <|end|> ▁a"),
    ],
)
def test_sentence_pieces_join_by_score(options, text, expected):
    tokenizer = pieces(**options)

    ids = tokenizer.encode(text)

    assert list(map(tokenizer._backend.id_to_token, ids)) == expected.split(" ")
    if "<|end|>" not in text:
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text
