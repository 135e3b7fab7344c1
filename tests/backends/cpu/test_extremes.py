"""Numbers that come closest to overflowing a sum, on every target, against float64."""

import numpy as np
import pytest

from kvgrove import _core
from kvgrove.backends.quant_layout import dequantize, panel_bytes
from kvgrove.checkpoint.quantized import BLOCKS
from tests.support.checks import assert_same_bits

PANEL, NONE = _core.PANEL_WIDTH, _core.NO_BUFFER
PLAIN = None, _core.Activation.none, False, False
# Of the largest possible result. A sum that wraps is off by about 1.
TOLERANCE = {_core.Family.portable: 1e-5, _core.Family.int16: 1e-3}


@pytest.fixture(params=_core.supported_targets())
def target(request):
    return _core.Target(request.param)


def panels_of(rows):
    return np.pad(rows, ((0, -len(rows) % PANEL), (0, 0))).reshape(-1, PANEL, rows.shape[1])


def float_matrix(rows):
    packed = panels_of(np.float32(rows)).transpose(0, 2, 1).flatten().view(np.uint8)
    return _core.Matrix(packed, _core.WeightType.f32, rows.shape[1], len(rows))


def as_bf16(rows):
    return (np.float32(rows).view(np.uint32) & 0xFFFF0000).view(np.float32)


def bf16_matrix(target, rows):
    halves = (rows.view(np.uint32) >> 16).astype(np.uint16)
    pairs, shape = panels_of(halves.view(np.uint32)).transpose(0, 2, 1), rows.shape[::-1]
    if target.family is not _core.Family.int16:
        return _core.Matrix(pairs.flatten().view(np.uint8), _core.WeightType.bf16, *shape)
    packed = np.pad(pairs, ((0, 0), (1, 0), (0, 0))).flatten().view(np.uint8)
    target.convert_to_int16(packed, *shape)
    return _core.Matrix(packed, _core.WeightType.int16, *shape)


def run(program, count, width):
    """The logits of the tokens 0 to count - 1."""
    pages = np.arange(-(-count // _core.PAGE_SIZE), dtype=np.int32)
    logits = np.zeros((count, -(-width // PANEL) * PANEL), np.float32)
    tokens = np.arange(count, dtype=np.int32)
    spans = np.int32([[0, count, count, 0, len(pages), -1, -1, 0, -1, 0]])
    pool = np.zeros(len(pages) * program.page_size, np.uint16)
    program.run(_core.Workers(1), tokens, spans, pages, pool, logits)
    return logits[:, :width]


def extreme_rows(in_features):
    """Flat, alternating, lone, random and empty rows, in 16 sizes between two powers of two."""
    noise = np.random.default_rng(0).normal(size=in_features)
    shapes = [
        np.ones(in_features),
        (-1.0) ** np.arange(in_features),
        np.eye(in_features)[-1],
        noise,
        0 * noise,
    ]
    return np.array([shape * (1 + step / 15.06) for step in range(16) for shape in shapes])


@pytest.mark.parametrize("in_features", [2, 70, 256, 600])
@pytest.mark.parametrize("size", [1e-9, -1, 1e9])
def test_products_of_parallel_rows(target, in_features, size):
    weights = as_bf16(extreme_rows(in_features) * size)
    inputs = np.float32(extreme_rows(in_features) / size)
    program = _core.Program(target, [in_features], [])
    program.embed(float_matrix(inputs), 0, False)
    program.linear(bf16_matrix(target, weights), 0, NONE, *PLAIN)

    found = run(program, len(inputs), len(weights))

    most = np.outer(*(np.linalg.norm(np.float64(rows), axis=1) for rows in (inputs, weights)))
    error = np.abs(found - np.float64(inputs) @ np.float64(weights).T)
    assert (error <= TOLERANCE[target.family] * most).all()
    for count in (1, 2, 3):  # These stream the weights.
        assert_same_bits(run(program, count, len(weights)), found[:count])


def extreme_blocks(kind):
    """Rows of 256 weights, each of one byte over and over, but for its scales."""
    values, layout = BLOCKS[kind]
    stored = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 256 // values * layout.itemsize, 1)
    blocks = stored.view(layout)
    if kind == "mxfp4":
        blocks[layout.names[0]] = 127  # Its scale is a power of two.
    else:
        blocks["scales"] = np.float16(1 / 64).view(np.uint16)
    return blocks


@pytest.mark.parametrize("kind", BLOCKS)
def test_products_of_the_largest_codes(target, kind):
    blocks, inputs = extreme_blocks(kind), np.float32(extreme_rows(256))
    inputs = np.vstack([inputs, -inputs, inputs * np.tile(np.float32([1, 0]), 128)])
    packed = np.zeros(len(blocks) // PANEL * panel_bytes(kind, 256), np.uint8)
    matrix = packed, _core.WeightType[kind], 256, len(blocks)
    _core.pack_rows(*matrix, blocks.view(np.uint8), np.arange(len(blocks), dtype=np.int32))
    program = _core.Program(target, [256], [])
    program.embed(float_matrix(inputs), 0, False)
    program.linear(_core.Matrix(*matrix), 0, NONE, *PLAIN)

    found = run(program, len(inputs), len(blocks))

    weights = np.float64(dequantize(kind, blocks))
    most = np.outer(np.abs(inputs).max(axis=1), np.abs(weights).sum(axis=1))
    assert (np.abs(found - inputs @ weights.T) <= most / 120).all()  # Half a step of the inputs.
    for count in (1, 5, 13):  # Each has kernels of its own.
        assert_same_bits(run(program, count, len(blocks)), found[:count])


@pytest.mark.parametrize("dim", [32, 256, 512])
@pytest.mark.parametrize("scale", [0.0, 1.0, -1.0])
@pytest.mark.parametrize("largest", [2.0**-15, 2 - 2.0**-7, 65280.0])
def test_attention_over_flat_heads(target, dim, scale, largest):
    """Each key has the largest code in every place, with the sign of its values."""
    count = 300
    signs = np.where(np.arange(count) % 7, 1.0, -1.0)
    keys = np.outer(signs, np.full(dim, largest))
    queries = np.full((count, dim), 1 / (dim * largest))
    program = _core.Program(target, [3 * dim, dim], [(1, dim)])
    program.embed(float_matrix(np.hstack([queries, keys, keys])), 0, False)
    program.attend(*((0, part * dim, dim) for part in range(3)), 1, NONE, 0, count, scale)
    program.linear(float_matrix(np.eye(dim)), 1, NONE, *PLAIN)

    found = run(program, count, dim)

    weights = np.exp(signs * scale)
    expected = np.cumsum(weights * signs) / np.cumsum(weights)
    # In int16, 256 equal weights all round the same way, by up to 1 part in 256.
    most = 5e-3 if target.family is _core.Family.int16 else TOLERANCE[target.family]
    assert np.abs(found / largest - expected[:, None]).max() <= most


@pytest.mark.parametrize("dim", [1, 10, 64, 80])
def test_state_read_from_a_page_makes_the_same_page(target, dim):
    program, random = _core.Program(target, [2], [(3, dim)] * 2), np.random.default_rng(dim)
    shape = (2, 2, 3, _core.PAGE_SIZE, dim)
    sizes = 2.0 ** random.uniform(-26, 14, (*shape[:-1], 1))  # From zeros to f16's limit.
    given = (random.uniform(-3.9, 3.9, shape) ** 3 / 16 * sizes).astype(np.float16)
    pages = np.zeros((2, program.page_size), np.uint16)
    state = np.empty(shape, np.uint16)

    program.write_slots(pages[0], 0, given.view(np.uint16).ravel(), 0, 32)
    program.read_slots(pages[0], 0, state.ravel(), 0, 32)
    for first, end in [(20, 32), (0, 1), (1, 20)]:
        program.write_slots(pages[1], first, state.ravel(), first, end - first)

    assert np.array_equal(pages[0], pages[1])
    grid = np.abs(np.float64(given)).max(-1, keepdims=True) / 2**13
    lost = np.abs(np.float64(state.view(np.float16)) - given)
    assert (lost <= grid * (target.family is _core.Family.int16)).all()
