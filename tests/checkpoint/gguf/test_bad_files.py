"""What cannot be run is named, and a damaged file is a ModelError whatever it claims."""

import random
import re
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import kvgrove
from tests.support.gguf_files import with_keys


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba' is unsupported.*qwen3.*backend="),
        ({"general.type": "adapter"}, "no model.*'adapter'"),
        ({"tokenizer.ggml.pre": "new-bpe"}, "pre-tokenizer 'new-bpe' is unsupported.*Try"),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer 'default' is unsupported"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer 't5' is unsupported"),
        ({"llama.expert_count": 8}, "expert_count = 8 is unsupported"),
        ({"llama.rope.dimension_count": 8}, "RoPE on 8 of"),
        ({"llama.rope.scaling.type": "spiral"}, "'spiral' is unsupported"),
        ({"llama.block_count": 1}, r"tensor 'blk\.1\..*' is unsupported"),
        ({"llama.block_count": 3}, r"layers\.2\..* is missing"),
        ({"llama.feed_forward_length": 128}, r"gate_proj.*metadata implies \[128, 64\]"),
        ({"llama.context_length": "long"}, r"llama\.context_length must be a whole number"),
        ({"llama.attention.head_count": [4, 2]}, r"head_count with sizes that differ by layer"),
        ({"llama.attention.head_count": [4, 4, 4]}, r"head_count must be an array of 2 int"),
        ({"llama.attention.head_count": [0, 0]}, r"head_count must be positive"),
        (
            {"llama.rope.scaling.attn_factor": 1.5},
            r"attn_factor = 1\.5 without YaRN .* unsupported",
        ),
        ({"llama.attention.temperature_scale": 0.5}, "temperature_scale = 0.5 is unsupported"),
        ({"prism.hadamard.version": 1}, r"prism\.hadamard describes is unsupported"),
        ({"llama.rope.freq_base": float("nan")}, "freq_base must be a positive number"),
        ({"tokenizer.ggml.eos_token_id": 448}, "eos_token_id must be one of the 448"),
        ({"tokenizer.ggml.eos_token_id": None}, "eos_token_id must be a token id, but is missing"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type must be an array of 448 int"),
        ({"tokenizer.ggml.tokens": ["a"] * 448}, "tokens that all differ"),
        ({"tokenizer.ggml.merges": ["x" * 99 + " y"]}, "gives no token"),
        ({"tokenizer.ggml.merges": ["ing"]}, "tokenizer cannot be built"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_metadata_that_cannot_be_run_is_named(keys, cause, convert, new_engine):
    with pytest.raises(kvgrove.ModelError, match=cause):
        new_engine(convert(edit=with_keys(keys)))


@pytest.mark.parametrize("kind", ["IQ2_XS", "IQ1_S", "IQ2_XXS", "IQ1_M", "TQ2_0"])
def test_an_unsupported_type_is_named(kind, convert, new_engine):
    stored_type = gguf.GGMLQuantizationType[kind]
    blocks = np.zeros((2, gguf.GGML_QUANT_SIZES[stored_type][1]), np.uint8)
    path = convert(
        edit=lambda file: file.add_tensor("output.weight", blocks, raw_dtype=stored_type)
    )

    with pytest.raises(kvgrove.ModelError, match=f"unsupported type {kind}. Try .*Q4_K_M"):
        new_engine(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:3000], "cut short: it ends inside its header"),
        (lambda data: data[:-1], "cut short: it has .* of its"),
        (lambda data: b"<html>" + data, "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "version 1 GGUF"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
    ],
    ids=range(7),
)
def test_a_damaged_file_says_how(change, cause, convert, new_engine):
    path = convert()
    path.write_bytes(change(path.read_bytes()))

    with pytest.raises(kvgrove.ModelError, match=cause):
        new_engine(path)


def test_a_folder_of_gguf_files_points_to_one(convert, new_engine):
    path = convert()

    with pytest.raises(kvgrove.ModelError, match=f"give a file: {re.escape(str(path))}"):
        new_engine(path.parent)


def test_a_template_cannot_run_code(convert, new_engine):
    template = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    engine = new_engine(convert(edit=with_keys({"tokenizer.chat_template": template})))

    with pytest.raises(kvgrove.Error, match="template"):
        engine.chat([{"role": "user", "content": "Hello"}])


@pytest.mark.parametrize("count", [400, pytest.param(6000, marks=pytest.mark.slow)])
def test_fuzz_under_limits_of_memory_and_time(count, convert, tiny_model):
    path = convert(tiny_model(layers=1, vocab=280), kind="Q8_0")
    command = [sys.executable, "-m", "tests.checkpoint.gguf.test_bad_files", path, str(count)]

    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)

    assert run.returncode == 0, run.stderr[-3000:]
    assert int(run.stdout) > 0.7 * count


def number_fields(path):
    """The offset and width of each count, length, type, size and offset in the header."""
    reader = gguf.GGUFReader(path)
    found = []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
        offset = field.offset
        for part in field.parts[:7]:
            if part.itemsize >= 4:
                found += [(offset + i * part.itemsize, part.itemsize) for i in range(part.size)]
            offset += part.nbytes
    return found, int(reader.data_offset)


def fuzz(path, count):
    """Return how many damaged files were refused. The others must load and run."""
    import resource

    import psutil

    original, rng, refused = path.read_bytes(), random.Random(0), 0
    fields, header_size = number_fields(path)
    kvgrove.load(path, threads=1, memory="1MB").close()
    room = psutil.Process().memory_info().vms + (400 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    resource.setrlimit(resource.RLIMIT_CPU, (30 + count // 10,) * 2)
    for case in range(count):
        data, is_cut = bytearray(original), case % 5 == 0
        if is_cut:
            del data[rng.randrange(rng.choice([40, header_size, len(data)])) :]
        elif case % 5 == 1:
            data[rng.randrange(header_size)] ^= 1 << rng.randrange(8)
        else:
            offset, width = rng.choice(fields)
            form = {4: "<I", 8: "<Q"}[width]
            (old,) = struct.unpack_from(form, data, offset)
            lies = [0, old + 1, old - 1, old * 2, old + 32, -1, 1 << rng.randrange(8 * width)]
            struct.pack_into(form, data, offset, rng.choice(lies) % 256**width)
        with path.open("wb") as file:
            file.write(data)
            if case % 2 and not is_cut:  # In a large file, a lie is not caught by the file's end.
                file.truncate(8 << 30)
        try:
            with kvgrove.load(path, threads=1, memory="1MB") as engine:
                engine.logits([5])
        except kvgrove.ModelError:
            refused += 1
        else:
            assert not is_cut, case
    return refused


if __name__ == "__main__":
    print(fuzz(Path(sys.argv[1]), int(sys.argv[2])))
