"""Files of format version 1 must open in every later release. Never write `format1/` again.

It was made with `precision="portable"` from the default tiny model, by
`engine.context(IDS, scope="alice").save(...)` with a `cache_dir`. `shared-store.json` lists
what the same call leaves in a server: the file that equals each string, and each set's members.
"""

import json
import shutil
import struct
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3

from kvgrove.state_file.file import open_state
from kvgrove.tiers.blocks import chain_of
from kvgrove.tiers.client import TierClient
from kvgrove.tiers.disk import upkeep
from kvgrove.tiers.disk.tier import DiskTier
from kvgrove.tiers.valkey.address import read_address
from tests.support.stored import fetch, read_made_up
from tests.support.valkey_server import ValkeyServer, needs_valkey

SAMPLES = Path(__file__).parent / "format1"
IDS = list(range(100, 140))
ARITHMETIC = "portable-1, f16 KV"


@pytest.fixture
def cache(tmp_path):
    return shutil.copytree(SAMPLES / "cache", tmp_path / "cache", copy_function=shutil.copyfile)


@pytest.fixture(scope="module")
def sample():
    with open_state(SAMPLES / "state.safetensors") as file:
        return file.fingerprint, read_made_up(file)[1]


def test_the_folder_and_its_index_open_under_their_own_fingerprint(cache, sample):
    fingerprint, kv = sample
    with closing(TierClient(DiskTier(cache, 10**6), "the sample", 20)) as store:
        _, found = fetch(store, chain_of(fingerprint.digest, "alice", IDS))
        states = [np.frombuffer(state, np.uint16) for state in found]

    assert fingerprint.arithmetic == ARITHMETIC
    assert np.array_equal(np.concatenate([s.reshape(2, 2, 2, -1, 16) for s in states], 3), kv)
    assert [(held.model, held.tokens) for held in upkeep.list_models(cache)] == [("tiny", 40)]


@pytest.mark.store
@needs_valkey
def test_the_shared_store_opens_under_its_own_fingerprint(sample):
    from kvgrove.tiers.valkey.tier import ValkeyTier

    keys = json.loads((SAMPLES / "shared-store.json").read_text())
    fingerprint, kv = sample

    with (
        ValkeyServer() as server,
        closing(TierClient(ValkeyTier(read_address(server.url)), "the sample", 20)) as store,
    ):
        for name, file in keys["strings"].items():
            server.call("SET", name, (SAMPLES / file).read_bytes())
        for name, (member,) in keys["sorted sets"].items():
            server.call("ZADD", name, 0, bytes.fromhex(member))
        _, found = fetch(store, chain_of(fingerprint.digest, "alice", IDS[:35]))
        states = [np.frombuffer(state, np.uint16) for state in found]

    assert np.array_equal(np.concatenate([s.reshape(2, 2, 2, -1, 16) for s in states], 3), kv)


def test_the_blocks_are_what_the_specification_says(sample):
    def digest(*fields):
        data = b"".join(struct.pack("<Q", len(f.encode())) + f.encode() for f in fields)
        return blake3(data).hexdigest()

    saved, kv = sample
    model = digest("model", *(field for item in sorted(saved.model.items()) for field in item))
    fingerprint = digest("fingerprint", model, saved.arithmetic)
    parent = bytes.fromhex(digest("kvgrove-blocks-1", fingerprint, "alice"))
    for start, count in ((0, 32), (32, 8)):
        tokens = struct.pack(f"<{count}I", *IDS[start : start + count])
        body = b"KVGBLK01" + bytes.fromhex(fingerprint) + parent + struct.pack("<II", start, count)
        body += tokens.ljust(128, b"\0") + kv[:, :, :, start : start + count].tobytes()
        parent = blake3(parent + tokens).digest()
        path = SAMPLES / "cache" / "kvgrove-v1" / f"{parent.hex()}.kvblock"
        assert path.read_bytes() == body + blake3(body).digest()
