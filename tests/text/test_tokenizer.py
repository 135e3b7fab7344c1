import json

import pytest

from kvgrove.errors import InvalidRequest, ModelError
from kvgrove.text.load import read_tokenizer_folder
from tests.support.tiny import write_tiny

SAMPLE = "The capital, then the other: 123 in France"


@pytest.fixture
def folder(tmp_path):
    return write_tiny(tmp_path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def test_special_tokens_are_added_as_the_file_says(tokenizer):
    for add in (True, False):
        expected = tokenizer._backend.encode(SAMPLE, add_special_tokens=add).ids
        assert tokenizer.encode(SAMPLE, add) == expected


def test_a_continuation_gets_no_space_of_its_own(tokenizer):
    for text in ("the", " the", "\nthe", "1"):
        assert tokenizer.show(tokenizer.encode_continuation(text)) == text


def test_the_file_cannot_ask_for_truncation_or_padding(folder):
    expected = read_tokenizer_folder(folder).encode(SAMPLE)
    backend = read_tokenizer_folder(folder)._backend
    backend.enable_truncation(4)
    backend.enable_padding(length=100)
    backend.model.dropout = 0.9
    backend.save(str(folder / "tokenizer.json"))

    assert read_tokenizer_folder(folder).encode(SAMPLE) == expected


@pytest.mark.parametrize("text", ["a\ud83d", b"bytes", None])
def test_what_is_no_text_is_refused(smollm_tokenizer, text):
    with pytest.raises(InvalidRequest, match=r"surrogate|must be a str"):
        smollm_tokenizer.encode(text)


def test_a_missing_file_is_named(folder):
    (folder / "tokenizer.json").unlink()

    with pytest.raises(ModelError, match=r"tokenizer\.json is missing"):
        read_tokenizer_folder(folder)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", [b"", b'{"version": "1.', b"[]", b"\xff\x00\xfe"])
def test_a_damaged_file_is_named(folder, name, content):
    (folder / name).write_bytes(content)

    with pytest.raises(ModelError, match=f"{name} is damaged"):
        read_tokenizer_folder(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_a_windows_editor_read_the_same(folder, encoding):
    original = read_tokenizer_folder(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text("utf-8"), encoding)

    saved = read_tokenizer_folder(folder)

    assert (saved.digest, saved.chat_templates) == (original.digest, original.chat_templates)


def test_tokens_are_the_same_if_only_the_layout_of_the_file_differs(folder, smollm_tokenizer):
    original = read_tokenizer_folder(folder)
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()), indent=3))

    assert read_tokenizer_folder(folder).has_same_tokens(original)
    assert not smollm_tokenizer.has_same_tokens(original)


def test_a_template_file_wins_over_the_config(folder):
    named = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert read_tokenizer_folder(folder).chat_templates == {"default": "A", "tool_use": "B"}

    (folder / "chat_template.jinja").write_text("C")
    assert read_tokenizer_folder(folder).chat_templates == {"default": "C"}


def test_the_eos_token_may_be_given_as_an_object(folder):
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<|im_start|>"})

    assert read_tokenizer_folder(folder).eos_id == 1
