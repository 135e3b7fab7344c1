"""What lies beside tokenizer.json has the effect that it has in transformers."""

import json

import pytest
import tokenizers

from kvgrove.errors import ModelError
from kvgrove.text.load import read_given_tokenizer, read_tokenizer_folder
from kvgrove.text.tokenizer import TextStream
from tests.support.tiny import VOCAB_SIZE, write_tiny
from tests.support.tokenizer_kinds import definition

TEXT = " the<think> <|sep|> in<|im_end|>an a</s>the <s> 12 goHome"
NEW = VOCAB_SIZE


def write(folder, files):
    for name, fields in files.items():
        path = folder / f"{name}.json"
        old = json.loads(path.read_bytes()) if path.exists() else {}
        path.write_text(json.dumps(old | fields))


def listed(tokens):
    flags = {"normalized": False, "special": False}
    return {"added_tokens_decoder": {str(i): flags | token for i, token in tokens.items()}}


def assert_as_in_transformers(folder):
    from transformers import AutoTokenizer

    ours, theirs = read_tokenizer_folder(folder), AutoTokenizer.from_pretrained(folder)
    for text in (TEXT, TEXT.strip()):
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids)
    assert ours.eos_id == theirs.eos_token_id
    assert read_given_tokenizer(theirs).encode(TEXT) == theirs.encode(TEXT)


@pytest.fixture
def folder(tmp_path):
    return write_tiny(tmp_path, vocab_padding=4)


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config": listed(
                {NEW + 1: {"content": "<|sep|>"}, NEW: {"content": "<think>"}}
            )
        },
        {"tokenizer_config": listed({2: {"content": "<|im_end|>", "single_word": True}})},
        {"tokenizer_config": {"additional_special_tokens": ["<|sep|>"]}},
        {"tokenizer_config": {"extra_special_tokens": {"think_token": "<think>"}}},
        {"tokenizer_config": {"sep_token": {"__type": "AddedToken", "content": "<|sep|>"}}},
        {"tokenizer_config": {"split_special_tokens": True}},
        {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}},
        {"added_tokens": {"<think>": NEW}},
        {"special_tokens_map": {"eos_token": "<|sep|>"}},
    ],
    ids=lambda files: json.dumps(files)[:70],
)
def test_a_setting_changes_the_tokens_and_not_the_fingerprint(folder, files):
    before = read_tokenizer_folder(folder)
    write(folder, files)

    after = read_tokenizer_folder(folder)

    assert_as_in_transformers(folder)
    assert after.encode(TEXT.strip()) != before.encode(TEXT.strip())
    assert after.digest == before.digest


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "fields",
    [{"legacy": False}, {"legacy": True}, {"add_prefix_space": False, "add_bos_token": False}],
    ids=str,
)
def test_llamas_class_decides_where_a_space_is_put(tmp_path, family, fields):
    (tmp_path / "tokenizer.json").write_bytes(definition("metaspace first"))
    config = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>", **fields}
    write(tmp_path, {"tokenizer_config": config, "config": {"model_type": family}})

    assert_as_in_transformers(tmp_path)


def test_mistrals_rule_for_words_can_be_corrected(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(definition("digits in threes"))
    write(tmp_path, {"tokenizer_config": {"fix_mistral_regex": True}})

    words = read_tokenizer_folder(tmp_path)._backend.pre_tokenizer.pre_tokenize_str("goHome12")

    assert [word for word, _ in words] == ["go", "Home", "1", "2"]


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("mistral3", {}, ["go", "Home"]),
        ("mistral3", {"fix_mistral_regex": False}, ["goHome"]),
        ("llama", {}, ["goHome"]),
    ],
)
def test_mistrals_rule_for_words_is_corrected_by_default(tmp_path, family, fields, words):
    (tmp_path / "tokenizer.json").write_bytes(definition("digits in threes"))
    assert read_tokenizer_folder(tmp_path)._backend.token_to_id("100") is None
    write(tmp_path, {"tokenizer_config": fields, "config": {"model_type": family}})

    found = read_tokenizer_folder(tmp_path)._backend.pre_tokenizer.pre_tokenize_str("goHome")

    assert [word for word, _ in found] == words


def test_a_token_that_the_model_has_no_row_for_stays_text(tmp_path):
    before = read_tokenizer_folder(write_tiny(tmp_path))
    write(tmp_path, {"tokenizer_config": {"pad_token": "<think>"}})

    assert read_tokenizer_folder(tmp_path).encode(TEXT) == before.encode(TEXT)


def test_tokenizers_that_add_other_tokens_do_not_have_the_same(folder):
    before = read_tokenizer_folder(folder)
    write(folder, {"added_tokens": {"<think>": NEW}})

    assert not read_tokenizer_folder(folder).has_same_tokens(before)


def test_a_token_that_cannot_get_its_listed_id_is_named(folder):
    write(folder, {"tokenizer_config": listed({NEW + 2: {"content": "<think>"}})})

    with pytest.warns(RuntimeWarning, match=f"'<think>' is listed with the id {NEW + 2}"):
        assert read_tokenizer_folder(folder).encode("<think>") == [NEW]


@pytest.mark.parametrize("tokens", [["a"], {"x": {"content": "a"}}, {"5": {}}, {"5": 5}])
def test_a_damaged_list_of_tokens_is_named(folder, tokens):
    write(folder, {"tokenizer_config": {"added_tokens_decoder": tokens}})

    with pytest.raises(ModelError, match=r"tokenizer_config\.json is damaged"):
        read_tokenizer_folder(folder)


def test_an_added_token_with_accents_reads_as_it_was_written(folder, new_engine):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["čaj", "año"])
    backend.save(str(folder / "tokenizer.json"))
    engine, text = new_engine(folder), "é čaj, año ñ"

    ids = engine.tokenize(text)
    stream = TextStream(read_tokenizer_folder(folder), [], [])

    assert {NEW, NEW + 1} < set(ids)
    assert engine.detokenize(ids) == "".join(map(stream.push, ids)) == text
    assert engine.generate("a", max_tokens=1, logit_bias={NEW: 100}).text == "čaj"


def test_templates_are_found_in_every_place_that_transformers_looks(tmp_path):
    folder = write_tiny(tmp_path, chat_template=None)
    write(folder, {"chat_template": {"chat_template": "processor"}})
    assert read_tokenizer_folder(folder).chat_templates == {"default": "processor"}

    write(folder, {"tokenizer_config": {"chat_template": {"default": "config", "rag": "R"}}})
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("T")
    expected = {"default": "config", "rag": "R", "tool_use": "T"}
    assert read_tokenizer_folder(folder).chat_templates == expected


def test_a_response_template_is_passed_on(folder):
    assert read_tokenizer_folder(folder).response_template is None
    write(folder, {"tokenizer_config": {"response_template": {"fields": {}}}})

    assert read_tokenizer_folder(folder).response_template == {"fields": {}}
