"""What `load` takes from its keywords, from a model's settings and from the system's limits."""

import json
import subprocess
import sys

import pytest

import kvgrove
from tests.support.gguf_files import write_gguf
from tests.support.tiny import write_tiny

HELLO = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{% for m in messages %}\n{{ m.role }}: {{ m.content }} é\n{% endfor %}"

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It sets Linux's limits.")


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.jinja", TEMPLATE, "utf-8"),
        ("a.txt", TEMPLATE.replace("\n", "\r\n"), "utf-8-sig"),
        ("a.jinja", TEMPLATE, "utf-16"),
        ("a.json", json.dumps({"chat_template": TEMPLATE}), "utf-8"),
    ],
)
def test_a_chat_template_replaces_the_models(new_engine, tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))

    engine = new_engine(chat_template=tmp_path / name)

    assert engine.chat(HELLO).text == "user: Hi é\n"
    assert engine.fingerprint == new_engine().fingerprint


def test_a_chat_template_that_is_no_file_of_text_is_refused(new_engine, tmp_path):
    (tmp_path / "empty").write_bytes(b"\n")
    (tmp_path / "latin").write_bytes(TEMPLATE.encode("latin-1"))
    cases = [
        (TEMPLATE, "path of a file"),
        (tmp_path, "path of a file"),
        (5, "path of a file"),
        (tmp_path / "empty", "holds no chat template"),
        (tmp_path / "latin", "Save it as UTF-8"),
    ]
    for given, cause in cases:
        with pytest.raises(kvgrove.InvalidRequest, match=cause):
            new_engine(chat_template=given)


@pytest.mark.all_backends
def test_the_tokenizers_end_of_turn_ends_a_reply_too(new_engine, tiny_model):
    engine = new_engine(tiny_model(eos=0))

    reply = engine.generate(engine.chat(HELLO), logit_bias={2: 100})

    assert engine.eos_tokens == (0, 2)
    assert (reply.text, reply.finish_reason) == ("", "stop")


@pytest.mark.all_backends
def test_a_setting_for_generation_that_is_not_applied_is_named(new_engine, tmp_path):
    (write_tiny(tmp_path) / "generation_config.json").write_text('{"no_repeat_ngram_size": 3}')

    with pytest.warns(RuntimeWarning, match=r"no_repeat_ngram_size to 3.*repetition_penalty"):
        new_engine(tmp_path)


@pytest.mark.parametrize(
    ("controls", "ends"),
    [
        (["<|end|>", "<|return|>", "<|call|>"], (1, 2)),
        (["<|end|>", "<|user|>", "</s>"], (0, 2)),
        (["<|tool_response>", "<turn|>", "<eos>"], (0, 1, 2)),
    ],
    ids=["gpt-oss", "phi3", "gemma4"],
)
def test_a_gguf_file_has_the_ends_of_llama_cpp(new_engine, tmp_path, controls, ends):
    path = write_tiny(tmp_path) / "tokenizer.json"
    text = path.read_text()
    for old, new in zip(("<|endoftext|>", "<|im_start|>", "<|im_end|>"), controls, strict=True):
        text = text.replace(old, new)
    path.write_text(text)
    write_gguf(tmp_path / "a.gguf", tmp_path, "F32")

    assert new_engine(tmp_path / "a.gguf").eos_tokens == ends


def test_an_adapter_is_not_taken_for_a_model_or_passed_over_in_silence(new_engine, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(kvgrove.ModelError, match=r"holds an adapter.*variant"):
        new_engine(tmp_path)
    with pytest.warns(RuntimeWarning, match="adapter beside the model"):
        new_engine(write_tiny(tmp_path))


@on_linux
def test_a_limit_on_address_space_gives_a_budget_that_fits_or_a_remedy(tiny_folder):
    program = """
import resource, sys, psutil, kvgrove
from kvgrove import load
limit = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for keywords in {"threads": 1024}, {}, {"memory": "100GB"}:
    try:
        with load(sys.argv[1], **{"threads": 1, **keywords}) as engine:
            print(len(engine.generate([5], max_tokens=2, ignore_eos=True).tokens))
            variants = [engine.variant(layers=[0]) for _ in range(20)]
    except kvgrove.Error as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", program, tiny_folder], text=True)

    threads, default, variants, large, _ = lines.splitlines()
    assert default == large == "2"
    assert "ulimit -v" in threads
    assert "close a variant" in variants
