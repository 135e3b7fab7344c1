"""Made-up state for tests of files and tiers that need no engine, and ways to damage files."""

import contextlib
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
from blake3 import blake3

from kvgrove.batch import Paged, StateLayout
from kvgrove.checkpoint.fingerprint import Fingerprint
from kvgrove.state_file.file import State, write_state
from kvgrove.tiers.blocks import chain_of, matched_tokens
from kvgrove.tiers.client import Found, TierClient
from kvgrove.tiers.disk.tier import DiskTier

FINGERPRINT = Fingerprint({"weights": "w", "tokenizer": "t"}, "made-up 1 f16")
LAYOUT = StateLayout((Paged(2, 16),) * 2, "f16")
TOKEN_BYTES = 256
ROOT = Path(__file__).parents[2]


def made_up_kv(tokens, seed=0):
    return np.random.default_rng(seed).integers(0, 0x7C00, (2, 2, 2, tokens, 16), np.uint16)


def save_made_up(path, tokens=10, seed=0, **changes):
    """Write a state file whose tokens count up from `seed`."""
    kv = changes.pop("kv", made_up_kv(tokens, seed))
    state = None if kv is None else State(kv.data.cast("B"))
    fields = {"fingerprint": FINGERPRINT, "scope": None, "state": state, "layout": LAYOUT}
    write_state(path, tokens=range(seed, seed + tokens), **fields | changes)
    return path


def read_made_up(file, layout=LAYOUT):
    """The tokens of an open state file, and its state in the shape of `made_up_kv`."""
    tokens, state = file.read_state(layout)
    return tokens, np.frombuffer(state.kv, np.uint16).reshape(2, 2, 2, -1, 16)


def state_of(block):
    """Bytes that depend on the block's whole prefix, as real state does."""
    return blake3(block.key).digest(block.count * TOKEN_BYTES)


class Shelf(contextlib.AbstractContextManager):
    """A store of made-up state, spoken to in tokens."""

    def __init__(self, folder, limit=10**9, tier=None, timeout=20):
        self.store = TierClient(tier or DiskTier(folder, limit, "made-up"), "the shelf", timeout)

    def __exit__(self, *_):
        self.store.close()

    def put(self, tokens, scope=None):
        chain = chain_of(FINGERPRINT.digest, scope, tokens)
        self.store.put(chain, [(block, memoryview(state_of(block))) for block in chain])

    def use(self, tokens):
        self.store.put(chain_of(FINGERPRINT.digest, None, tokens), [])

    def get(self, tokens, scope=None):
        """How many leading tokens come back. Asserts that their state is right."""
        chain = chain_of(FINGERPRINT.digest, scope, tokens)
        found, states = fetch(self.store, chain)
        assert [bytes(state) for state in states] == [state_of(b) for b in found[: len(states)]]
        return matched_tokens(chain, found[: len(states)])


def fetch(store, chain):
    """The blocks that a store has of `chain`, and the state of those that are sound."""
    found = (store.match(chain).result() or Found()).blocks
    return found, store.get(found, [block.count * TOKEN_BYTES for block in found]).result()


def files_in(folder, pattern="*"):
    return sorted(path for path in Path(folder).rglob(pattern) if path.is_file())


def block_files(folder):
    return files_in(folder, "*.kvblock")


def bytes_in(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def flip(path, offset, mask=1):
    data = bytearray(path.read_bytes())
    data[offset] ^= mask
    path.write_bytes(data)


def damage(data, rng):
    """`data` after one of the accidents that files have. `rng` is a `random.Random`."""
    data = bytearray(data)
    # Half of the accidents hit the start, where one byte changes the meaning of many.
    at = rng.randrange(min(len(data), rng.choice([1200, len(data)])))
    size = rng.choice([1, 4, 64, 4096])
    match rng.choice(["bit", "byte", "zero", "noise", "cut", "grow", "drop", "repeat", "swap"]):
        case "bit":
            data[at] ^= 1 << rng.randrange(8)
        case "byte":
            data[at] = rng.choice(b'0189-" {}[],:\t\n\xff')
        case "zero":
            data[at : at + size] = bytes(len(data[at : at + size]))
        case "noise":
            data[at : at + size] = rng.randbytes(len(data[at : at + size]))
        case "cut":
            del data[rng.choice([at, -size]) :]
        case "grow":
            data += rng.randbytes(size)
        case "drop":
            del data[at : at + size]
        case "repeat":
            data[at:at] = data[at : at + size]
        case "swap":
            data[at : at + 2 * size] = data[at + size : at + 2 * size] + data[at : at + size]
    return bytes(data)


@contextlib.contextmanager
def files_limited_to(size):
    """Writes past `size` bytes fail midway, as on a full disk, and also for root."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def index_locked(cache_dir, kind="EXCLUSIVE"):
    """As a process that was suspended in a transaction leaves it."""
    with contextlib.closing(sqlite3.connect(cache_dir / "kvgrove-v1" / "index.sqlite")) as other:
        other.execute(f"BEGIN {kind}")
        yield


def run_python(program, *arguments, prefix=(), **options):
    """Run `program` in a new interpreter that can import the tests. Returns what it printed."""
    command = [*prefix, sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compute_and_close(open_engine, *prompts, **keywords):
    """Leaves the state of `prompts` in the engine's tiers."""
    with open_engine(**keywords) as engine:
        for prompt in prompts:
            engine.context(prompt)
