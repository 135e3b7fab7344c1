"""The state file without an engine: its layout, its checksum, and how it replaces a file."""

import errno
import json
import os
import stat
import tracemalloc

import numpy as np
import pytest
from blake3 import blake3
from safetensors import safe_open

from kvgrove.batch import Paged, Recurrent, StateLayout
from kvgrove.errors import StateError
from kvgrove.state_file.file import State, open_state, read_notes
from tests.support.stored import (
    FINGERPRINT,
    files_limited_to,
    made_up_kv,
    read_made_up,
    save_made_up,
)


def load(path):
    with open_state(path) as file:
        return read_made_up(file)


def rewrite(path, edit, extra=b""):
    """Edit the header and give the file a good checksum, by the words of docs/state-format.md."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["__metadata__"]["checksum"] = "0" * 64
    edit(header)
    text = json.dumps(header, sort_keys=True, indent=1).encode()
    data = len(text).to_bytes(8, "little") + text + data[end:] + extra
    path.write_bytes(data.replace(b"0" * 64, blake3(data).hexdigest().encode(), 1))


@pytest.fixture
def path(tmp_path):
    return save_made_up(tmp_path / "state.safetensors")


def test_the_safetensors_package_reads_tokens_and_layers(path):
    with safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == "1"
        assert file.get_tensor("tokens").tolist() == list(range(10))
        values = file.get_tensor("layers.1.values")

    assert (values.dtype, values.shape) == (np.float16, (1, 2, 10, 16))
    assert np.array_equal(values.view(np.uint16)[0], made_up_kv(10)[1, 1])


@pytest.mark.parametrize("scope", [None, "", "null", "é\n\x00\ud800", "0" * 64])
def test_scope_notes_and_fingerprint_come_back(tmp_path, scope):
    path = save_made_up(tmp_path / "s", scope=scope, notes={"messages": '["\ud800"]'})

    with open_state(path) as file:
        assert (file.scope, file.fingerprint) == (scope, FINGERPRINT)
    assert read_notes(path) == {"messages": '["\ud800"]'}


def test_another_writer_may_order_the_header_and_add_to_it(path):
    def add(header):
        end = header["layers.1.values"]["data_offsets"][1]
        header["extra"] = {"dtype": "U8", "shape": [3], "data_offsets": [end, end + 3]}
        header["__metadata__"]["author"] = "another program"

    rewrite(path, add, extra=b"abc")

    tokens, kv = load(path)
    assert tokens == tuple(range(10))
    assert np.array_equal(kv, made_up_kv(10))


def test_a_flip_of_any_byte_and_a_cut_at_any_length_are_refused(tmp_path):
    path = save_made_up(tmp_path / "s", tokens=1)
    good = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for offset, byte in enumerate(good):
            file.seek(offset)
            file.write(bytes([byte ^ 1 << offset % 8]))
            with pytest.raises(StateError, match=r"damaged|cut short"):
                load(path)
            file.seek(offset)
            file.write(bytes([byte]))
        assert load(path)[0] == (0,)
        for length in reversed(range(len(good))):
            file.truncate(length)
            with pytest.raises(StateError, match="cut short"):
                load(path)


def test_a_file_that_shrinks_while_it_is_open_is_refused(path):
    with open_state(path) as file:
        os.truncate(path, 1000)
        with pytest.raises(StateError, match="cut short"):
            file.verify()


LIES = {
    "huge tokens": lambda h: h["tokens"].update(shape=[2**40], data_offsets=[0, 2**42]),
    "huge layer": lambda h: h["layers.0.keys"].update(shape=[1, 2, 2**40, 16]),
    "negative shape": lambda h: h["tokens"].update(shape=[-10, -1]),
    "transposed layer": lambda h: h["layers.0.keys"].update(shape=[1, 10, 2, 16]),
    "other type": lambda h: h["layers.0.keys"].update(dtype="BF16"),
    "float tokens": lambda h: h["tokens"].update(dtype="F32"),
    "renamed layer": lambda h: h.update({"layers.9.keys": h.pop("layers.0.keys")}),
    "no tokens": lambda h: h.update(other=h.pop("tokens")),
    "model is a list": lambda h: h["__metadata__"].update(model="[]"),
    "model is too deep": lambda h: h["__metadata__"].update(model="[" * 100_000),
    "scope is a number": lambda h: h["__metadata__"].update(scope="5"),
    "no scope": lambda h: h["__metadata__"].pop("scope"),
    "no arithmetic": lambda h: h["__metadata__"].pop("arithmetic"),
    "no checksum": lambda h: h["__metadata__"].pop("checksum"),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_lying_header_with_a_good_checksum_gets_no_memory(path, lie):
    rewrite(path, LIES[lie])
    tracemalloc.start()
    try:
        with pytest.raises(StateError, match=r"state\.safetensors"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


GATED = Recurrent((("conv", (3, 5)), ("delta", (2, 4, 4))))
MIXED = StateLayout((GATED, Paged(1, 3), None, Paged(2, 8), GATED), "f16")


def save_hybrid(path, layout):
    rng = np.random.default_rng(0)
    sizes = 10 * layout.bytes_per_token, layout.snapshot_bytes
    state = State(*(memoryview(rng.bytes(size)) for size in sizes), position=7)
    save_made_up(path, state=state, layout=layout)
    return state


@pytest.mark.parametrize("layout", [MIXED, StateLayout((GATED,), "f16")], ids=["mixed", "unpaged"])
def test_layers_of_any_kind_come_back_with_their_snapshot(path, layout):
    state = save_hybrid(path, layout)

    with open_state(path) as file:
        assert file.read_state(layout) == (tuple(range(10)), state)
    with safe_open(path, "numpy") as file:
        assert file.metadata()["snapshot"] == "7"
        assert file.get_tensor("snapshot.layers.0.conv").tobytes() == state.snapshot[:60]


@pytest.mark.parametrize("position", ["0", "11", "-1", "true", "7.0", "x", None])
def test_a_snapshot_without_a_place_among_the_tokens_is_damage(path, position):
    def move(header):
        del header["__metadata__"]["snapshot"]
        header["__metadata__"].update({"snapshot": position} if position else {})

    save_hybrid(path, MIXED)
    rewrite(path, move)
    with open_state(path) as file, pytest.raises(StateError, match="damaged"):
        file.read_state(MIXED)


def test_a_later_version_asks_for_an_upgrade(path):
    rewrite(path, lambda header: header["__metadata__"].update(version="3"))
    with pytest.raises(StateError, match=r"version 3.*Upgrade"):
        load(path)


def test_model_weights_are_not_taken_for_state(tiny_folder):
    with pytest.raises(StateError, match="not a kvgrove state file"):
        load(tiny_folder / "model.safetensors")


@pytest.mark.posix
def test_a_pipe_is_neither_waited_for_nor_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for action in (load, save_made_up):
        with pytest.raises(OSError, match="Not a regular file"):
            action(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.posix
def test_a_write_that_fails_midway_keeps_the_good_file_and_leaves_nothing(path):
    good = path.read_bytes()

    with files_limited_to(10_000), pytest.raises(OSError, match=r"state\.safetensors") as failure:
        save_made_up(path, tokens=100)

    assert failure.value.errno == errno.EFBIG
    assert path.read_bytes() == good
    assert list(path.parent.iterdir()) == [path]


def test_a_ctrl_c_just_as_the_temporary_file_is_made_leaves_nothing(path, monkeypatch):
    create = os.open

    def create_and_interrupt(*arguments, **keywords):
        os.close(create(*arguments, **keywords))
        raise KeyboardInterrupt

    with monkeypatch.context() as interrupted:
        interrupted.setattr(os, "open", create_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            save_made_up(path)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.posix
def test_a_new_file_is_private_and_a_replaced_one_keeps_its_mode_and_links(tmp_path):
    path = save_made_up(tmp_path / ("long" * 60))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o640)
    link = tmp_path / "link"
    link.symlink_to(path)

    save_made_up(link, seed=5)

    assert link.is_symlink()
    assert load(path)[0][0] == 5
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert len(list(tmp_path.iterdir())) == 2


def test_a_wrong_path_is_named_as_the_user_gave_it(tmp_path):
    with pytest.raises(FileNotFoundError, match="state'") as raised:
        save_made_up(tmp_path / "absent" / "state")
    assert raised.value.filename == str(tmp_path / "absent" / "state")
    with pytest.raises(IsADirectoryError):
        save_made_up(tmp_path)
