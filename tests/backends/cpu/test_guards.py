"""No argument handed straight to the native module can crash it. CI runs these under sanitizers."""

import contextlib
import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgrove import _core
from tests.support.checks import assert_same_bits

VOCAB, WIDTH, HEADS, HEAD_DIM, PAGES = 40, 6, 2, 4, 3
STRIDE = 2 * _core.PANEL_WIDTH  # The vocabulary in whole panels.
PAGE_ITEMS = 2 * _core.PAGE_SIZE * _core.PANEL_WIDTH
SCALE_ITEMS = _core.PAGE_SIZE  # Of a page, in the int16 family.
NONE = _core.NO_BUFFER
SNAPSHOT = 40  # Floats: 16 of the convolution, then the delta rule's.
FRESH = [-1, -1, 0, -1, 0]  # The end of a span that reads and writes no snapshot.
EDGES = [-(2**31), -2, -1, 0, 1, 2, 3, 4, 5, 31, 32, 33, 96, 97, 2**20 + 1, 2**30, 2**31 - 1]
REFUSED = (TypeError, ValueError)


@pytest.fixture(scope="module", params=_core.supported_targets())
def target(request):
    return _core.Target(request.param)


@pytest.fixture(scope="module")
def workers():
    return _core.Workers(2)


def matrix(in_features, out_features):
    count = -(-out_features // _core.PANEL_WIDTH) * _core.PANEL_WIDTH * in_features
    packed = (np.arange(count, dtype=np.float32) % 7 - 3) / 8
    return _core.Matrix(packed.view(np.uint8), _core.WeightType.f32, in_features, out_features)


def recipe():
    """The calls that build a valid program, as lists that a test may change."""
    qkv, mixed, plain = (HEADS + 2) * HEAD_DIM, HEADS * HEAD_DIM, _core.Activation.none
    slices = (2, 0, mixed), (2, mixed, HEAD_DIM), (2, mixed + HEAD_DIM, HEAD_DIM)
    stacks = matrix(WIDTH, 64), matrix(WIDTH, 64), matrix(4, 64), ones(64), None, ones(64)
    return [
        ["Program", [WIDTH, WIDTH, qkv, mixed, HEAD_DIM, mixed, 4, 2], [(1, HEAD_DIM)], SNAPSHOT],
        ["embed", matrix(WIDTH, VOCAB), 0, False],
        ["rotary", 4, ones(HEAD_DIM // 2)],
        ["tap", 0],
        ["norm", 0, 1, ones(WIDTH), None, 1e-5, False, 0, 1, False],
        ["linear", matrix(WIDTH, qkv), 1, 2, None, plain, False, False, 0.5, 0, 0],
        ["norm", 2, 2, ones(HEAD_DIM), None, 1e-5, False, HEAD_DIM, 2, False],
        ["attend", *slices, 3, 4, 0, 50, 0.5, ones(HEADS), 0.1, 8],
        ["conv", (3, 0, mixed), 5, ones(3 * mixed), ones(mixed), plain, 0],
        ["delta_net", 5, (2, 0, 2), (2, 2, 2), 6, 1, 2, 2, -ones(2), ones(2), False, 16],
        ["scale", (6, 1, 2), 7, 0, 0.5, False],
        ["experts", *stacks, 1, 7, 0, 1, True, ones(2), plain, 1.5, 7.0, True],
        ["gate", (3, 1, WIDTH), (6, 3, 1), 0, _core.Activation.sigmoid, True],
        ["linear", matrix(mixed, WIDTH), 3, 0, ones(WIDTH), plain, False, True],
        ["linear", matrix(WIDTH, VOCAB), 0, NONE, None, plain, False, False, 1.0, NONE, 0, 30.0],
    ]


def ones(size):
    return np.ones(size, np.float32)


def spans(*rows):
    return np.int32([[*row, *FRESH][:10] for row in rows])


def build(target, calls):
    program = _core.Program(target, *calls[0][1:])
    for name, *arguments in calls[1:]:
        getattr(program, name)(*arguments)
    return program


def batch(**changes):
    """Valid arguments of `run`. _core.pyi names the numbers of a span."""
    return {
        "tokens": np.arange(VOCAB, dtype=np.int32),
        "spans": spans([0, 35, 2, 0, 2, 0, 0, 35, 1, 9], [0, 5, 1, 0, 1, 2, 2, 5, 3, 1]),
        "pages": np.int32([2, 0, 1]),
        "pool": np.zeros(PAGES * (PAGE_ITEMS + SCALE_ITEMS), np.uint16),
        "logits": np.zeros((3, STRIDE), np.float32),
        "snapshots": np.zeros(4 * SNAPSHOT, np.float32),
        "taps": [0],
        "hidden": np.zeros((3, 1, WIDTH), np.float32),
        **changes,
    }


def logits_of(program, workers, **changes):
    arguments = batch(**changes)
    program.run(workers, **arguments)
    assert arguments["logits"].any()
    return arguments["logits"]


def read_only(array):
    array.flags.writeable = False
    return array


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


BAD_BATCHES = {
    "no tokens": {"tokens": np.int32([])},
    "too few tokens": {"tokens": np.zeros(VOCAB - 1, np.int32)},
    "negative token": {"tokens": np.full(VOCAB, -1, np.int32)},
    "token in the padding": {"tokens": np.full(VOCAB, VOCAB, np.int32)},
    "tokens in a list": {"tokens": list(range(VOCAB))},
    "tokens in rows": {"tokens": np.zeros((2, VOCAB // 2), np.int32)},
    "no spans": {"spans": np.zeros((0, 10), np.int32)},
    "short spans": {"spans": np.zeros((2, 9), np.int32)},
    "span past its pages": {"spans": spans([30, 35, 2, 0, 2], [0, 5, 1, 0, 1])},
    "span before the start": {"spans": spans([-1, 35, 2, 0, 2], [0, 5, 1, 0, 1])},
    "position that wraps": {"spans": spans([2**31 - 9, 35, 2, 0, 2], [0, 5, 1, 0, 1])},
    "counts that cancel": {"spans": spans([0, 45, 3, 0, 2], [0, -5, 0, 0, 1])},
    "wanted rows that cancel": {"spans": spans([0, 35, 4, 0, 2], [0, 5, -1, 0, 1])},
    "page counts that cancel": {"spans": spans([0, 35, 2, 0, 4], [0, 5, 1, 0, -1])},
    "a slot written twice": {"spans": spans([0, 35, 2, 0, 2, 0, 1, 35, 1, 9], [0, 5, 1, 0, 1])},
    "a slot that another span writes": {
        "spans": spans([0, 35, 2, 0, 2, 0, 1, 35, -1, 0], [0, 5, 1, 0, 1, 1, -1, 0, -1, 0])
    },
    "no snapshots": {"snapshots": None},
    "snapshots short of one item": {"snapshots": np.zeros(4 * SNAPSHOT - 1, np.float32)},
    "read-only snapshots": {"snapshots": read_only(np.zeros(4 * SNAPSHOT, np.float32))},
    "no such tap": {"taps": [1]},
    "no room for hidden states": {"hidden": None},
    "too few hidden states": {"hidden": np.zeros((2, 1, WIDTH), np.float32)},
    "negative page": {"pages": np.int32([2, -1, 1])},
    "page past the pool": {"pages": np.int32([2, PAGES, 1])},
    "too few pages": {"pages": np.int32([2, 0])},
    "no pool": {"pool": None},
    "pool short of one item": {"pool": np.zeros(PAGES * PAGE_ITEMS - 1, np.uint16)},
    "pool of bytes": {"pool": np.zeros(PAGES * PAGE_ITEMS, np.uint8)},
    "read-only pool": {"pool": read_only(np.zeros(PAGES * PAGE_ITEMS, np.uint16))},
    "reversed pool": {"pool": np.zeros(PAGES * PAGE_ITEMS, np.uint16)[::-1]},
    "misaligned pool": {"pool": misaligned(np.zeros(PAGES * PAGE_ITEMS, np.uint16))},
    "pool of one repeated item": {
        "pool": np.lib.stride_tricks.as_strided(np.zeros(1, np.uint16), [PAGES * PAGE_ITEMS], [0])
    },
    "too few logits": {"logits": np.zeros((2, STRIDE), np.float32)},
    "logits without padding": {"logits": np.zeros((3, VOCAB), np.float32)},
    "logits of halves": {"logits": np.zeros((3, STRIDE), np.float16)},
    "read-only logits": {"logits": read_only(np.zeros((3, STRIDE), np.float32))},
    "transposed logits": {"logits": np.zeros((STRIDE, 3), np.float32).T},
    "misaligned logits": {"logits": misaligned(np.zeros((3, STRIDE), np.float32))},
}


@pytest.mark.parametrize("fault", BAD_BATCHES)
def test_a_bad_batch_is_refused_and_the_program_works_on(workers, fault):
    program = build(_core.Target("portable"), recipe())
    before = logits_of(program, workers)

    with pytest.raises(REFUSED):
        program.run(workers, **batch(**BAD_BATCHES[fault]))

    assert_same_bits(logits_of(program, workers), before)


def test_any_one_number_of_a_batch_may_be_wrong(target, workers):
    program, refused = build(target, recipe()), set()
    before = logits_of(program, workers)
    for name, size in [("spans", 20), ("pages", 3), ("tokens", 1)]:
        for index, value in ((index, value) for index in range(size) for value in EDGES):
            arguments = batch()
            arguments[name].flat[index] = value
            try:
                program.run(workers, **arguments)
            except ValueError:
                refused.add((name, index))

    assert len(refused) == 22  # All but the two `write_from`, where any number is safe.
    assert_same_bits(logits_of(program, workers), before)


def wrong_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [*EDGES, 2**40]
    if isinstance(value, float):
        return [np.nan, np.inf, -1.0, 1e38]
    if isinstance(value, list | tuple):
        changed = [
            [*value[:at], wrong, *value[at + 1 :]]
            for at in range(len(value))
            for wrong in wrong_values(value[at])
        ]
        return [[], *changed]
    if isinstance(value, _core.Matrix):
        return [
            None,
            *(
                matrix(in_features, out_features)
                for in_features in (2, 6, 64)
                for out_features in (1, 33, 99)
            ),
        ]
    vectors = [np.full(size, fill, np.float32) for size in (0, 2, 6, 99) for fill in (1, np.nan)]
    return [None, "text", *vectors]


def test_any_one_argument_of_a_program_may_be_wrong(target, workers):
    outcomes = set()
    valid = recipe()
    for call, arguments in enumerate(valid):
        for index in range(1, len(arguments)):
            for value in wrong_values(arguments[index]):
                calls = list(map(list, valid))
                calls[call][index] = value
                try:
                    build(target, calls).run(workers, **batch())
                    outcomes.add("ran")
                except REFUSED:
                    outcomes.add("refused")
    assert outcomes == {"ran", "refused"}


@settings(max_examples=150)
@given(st.lists(st.integers(1, 13), max_size=12), st.booleans())
def test_ops_may_come_in_any_order(workers, order, with_logits):
    calls = recipe()
    program = _core.Program(_core.Target(_core.supported_targets()[-1]), *calls[0][1:])
    for name, *arguments in [calls[index] for index in order + [-1] * with_logits]:
        with contextlib.suppress(ValueError):
            getattr(program, name)(*arguments)

    with contextlib.nullcontext() if with_logits else pytest.raises(ValueError, match="logits"):
        program.run(workers, **batch(taps=[], hidden=None))


@pytest.mark.parametrize(
    ("packed", "in_features", "out_features"),
    [
        (np.zeros(255, np.uint8), 2, 32),
        (np.zeros(256, np.uint8), 2, 33),
        (np.zeros(128, np.uint8), 1, 32),
        (np.zeros(256, np.uint8), -2, -32),
        (np.zeros(0, np.uint8), 0, 0),
        (np.zeros(0, np.uint8), 2**30, 2**31 - 1),
        (np.zeros(257, np.uint8)[1:], 2, 32),
        (np.zeros(512, np.uint8)[::2], 2, 32),
        (np.zeros(256, np.float32), 2, 32),
        (None, 2, 32),
    ],
)
def test_a_matrix_must_have_the_bytes_of_its_shape(packed, in_features, out_features):
    with pytest.raises(REFUSED):
        _core.Matrix(packed, _core.WeightType.f32, in_features, out_features)


# The bytes of 256 weights.
QUANTIZED = {
    "q8_0": 272,
    "q4_0": 144,
    "q4_1": 160,
    "q5_0": 176,
    "q5_1": 192,
    "q4_k": 148,
    "q5_k": 180,
    "q6_k": 210,
    "q2_k": 84,
    "q3_k": 110,
    "iq4_nl": 144,
    "iq4_xs": 136,
    "mxfp4": 136,
    "iq3_xxs": 98,
    "iq3_s": 110,
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_matrix_may_hold_any_bytes_but_no_fewer(target, workers, name):
    kind, size = _core.WeightType[name], STRIDE * QUANTIZED[name]
    noise = np.frombuffer(hashlib.shake_256(name.encode()).digest(size), np.uint8)
    for packed, in_features in [(noise[:-4], 256), (noise, 254), (noise, 512), (noise[:0], 0)]:
        with pytest.raises(ValueError, match="matrix"):
            _core.Matrix(packed, kind, in_features, VOCAB)

    for packed in (noise, np.full(size, 255, np.uint8), noise & 0x3F | 0x70 * (name == "mxfp4")):
        weights = _core.Matrix(packed, kind, 256, VOCAB)
        program = _core.Program(target, [256], [])
        program.embed(weights, 0, False)
        program.linear(weights, 0, NONE, None, _core.Activation.none, False, False)
        logits = logits_of(program, workers, taps=[], hidden=None)

    assert np.isfinite(logits).all()  # The last bytes spell no infinite scale.


def test_slots_must_fit_their_page(target):
    program = _core.Program(target, [2], [(3, 5), (1, 40)])
    page, state = np.zeros(program.page_size, np.uint16), np.zeros(6 * 2 * (15 + 40), np.uint16)
    wrong = [
        *((bad, 0, state, 2, 4) for bad in (page[:-1], page[::-1], misaligned(page), None)),
        *((page, slot, state, 2, 4) for slot in (-1, 29, 2**31 - 1, -(2**31))),
        *((page, 0, state, first, 4) for first in (-1, 3, 2**31 - 1, -(2**31))),
        *((page, 0, state, 2, count) for count in (-1, 5, 2**31 - 1, -(2**31))),
        *((page, 0, bad, 2, 4) for bad in (state[::-1], state[1:], misaligned(state), None)),
        (page, 0, np.tile(state, 6), 0, 33),
        (page, 0, state.astype(np.uint8), 2, 4),
    ]
    for move in (program.read_slots, program.write_slots):
        move(page, 28, state, 2, 4)
        for arguments in wrong:
            with pytest.raises(REFUSED):
                move(*arguments)
    with pytest.raises(TypeError):
        program.read_slots(page, 0, read_only(state.copy()), 2, 4)
    with pytest.raises(TypeError):
        program.write_slots(read_only(page), 0, state, 2, 4)


def test_int16_weights_need_their_size_and_their_kernels(target):
    packed = np.zeros(STRIDE * (WIDTH * 2 + 4), np.uint8)
    for arguments in [(packed[:-4], 6), (packed, 8), (packed, 5), (read_only(packed.copy()), 6)]:
        with pytest.raises(REFUSED):
            target.convert_to_int16(*arguments, VOCAB)
    target.convert_to_int16(packed, WIDTH, VOCAB)

    foreign = _core.Matrix(packed, _core.WeightType.int16, WIDTH, VOCAB)
    if target.family is _core.Family.int16:
        foreign = _core.Matrix(packed[STRIDE * 4 :], _core.WeightType.bf16, WIDTH, VOCAB)
    with pytest.raises(ValueError, match="family"):
        _core.Program(target, [WIDTH], []).embed(foreign, 0, False)


def test_a_program_keeps_its_weights_alive(target, workers):
    calls = recipe()
    expected = logits_of(build(target, calls), workers)
    program = build(target, recipe())
    litter = [np.full(size, np.nan, np.float32) for size in (192, 256, 384) for _ in range(50)]
    assert_same_bits(logits_of(program, workers), expected)
    del litter


def test_threads_may_share_a_program_and_its_workers(target, workers):
    programs = [build(target, recipe()) for _ in range(2)]
    pools = [workers, _core.Workers(3)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(logits_of, programs * 40, [*pools, *pools[::-1]] * 20))
    assert_same_bits(results, results[:1] * 80)


def test_bad_sizes_and_names(target):
    for threads in (0, -1, 2**20, 2**40, None):
        with pytest.raises(REFUSED):
            _core.Workers(threads)
    for name in ("", "sse9", None):
        with pytest.raises(REFUSED):
            _core.Target(name)
    for size in [(0, 1, 1), (1, 0, 1), (1, 1, 0), (2**31 - 1, 1, 1), (-1, -1, -1)]:
        with pytest.raises(REFUSED):
            target.probe(*size)


@pytest.mark.filterwarnings("ignore:nanobind")
def test_an_object_that_was_never_initialised(target, workers):
    blank = {kind: kind.__new__(kind) for kind in (_core.Program, _core.Workers, _core.Target)}
    with pytest.raises(TypeError):
        blank[_core.Program].run(workers, **batch())
    with pytest.raises(TypeError):
        build(target, recipe()).run(blank[_core.Workers], **batch())
    with pytest.raises(TypeError):
        build(blank[_core.Target], recipe())


@pytest.mark.parametrize(
    "changes",
    [
        {"vocab": 0},
        {"vocab": 11},
        {"vocab": -1},
        {"best": np.zeros(2, np.int32)},
        {"best": np.zeros(3, np.int16)},
        {"best": read_only(np.zeros(3, np.int32))},
        {"best": misaligned(np.zeros(3, np.int32))},
        {"normalizers": np.zeros((3, 1), np.float32)},
        {"normalizers": np.zeros((2, 2), np.float32)},
        {"logits": np.zeros(30, np.float32)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_normalize_checks_its_arrays(workers, changes):
    target = _core.Target("portable")
    arguments = {
        "logits": np.zeros((3, 10), np.float32),
        "vocab": 10,
        "best": np.zeros(3, np.int32),
        "normalizers": np.zeros((3, 2), np.float32),
    }
    target.normalize(workers, **arguments)
    assert arguments["normalizers"][:, 1] == pytest.approx([np.log(10)] * 3)
    with pytest.raises(REFUSED):
        target.normalize(workers, **{**arguments, **changes})


def test_rows_drawn_together_give_the_tokens_of_single_draws(target, workers):
    random = np.random.default_rng(0)
    logits = np.float32(random.normal(size=(9, 320)) * 3)
    logits[4] = np.nan
    rows = np.int32(random.integers(0, 9, 60))
    choices = [0, 0.7, 1.5], [0, 1, 40], [0.5, 1], [0, 0.1], random.random(60)
    settings = np.stack([random.choice(each, 60) for each in choices], axis=1).astype(float)

    tokens = target.draw_rows(workers, logits, 300, rows, settings)

    singly = zip(logits[rows, :300], settings.tolist(), strict=True)
    assert tokens == [target.draw(row, t, int(k), *rest) for row, (t, k, *rest) in singly]
    assert -1 in tokens
    assert len(set(tokens)) > 15
    for wrong in [(321, rows, settings), (300, rows + 1, settings), (300, rows - 1, settings)]:
        with pytest.raises(ValueError, match="logits"):
            target.draw_rows(workers, logits, *wrong)
    for wrong in (settings[1:], -settings, settings * np.nan):
        with pytest.raises(ValueError, match="setting"):
            target.draw_rows(workers, logits, 300, rows, wrong)


@settings(max_examples=400)
@given(
    values=st.lists(st.floats(width=32) | st.floats(-9, 9, width=32), max_size=5),
    repeats=st.sampled_from([1, 51, 64, 257]),
    temperature=st.floats(width=32) | st.floats(0, 2, width=32),
    top_k=st.sampled_from(EDGES),
    shares=st.tuples(*[st.floats(0, 1) | st.sampled_from([0.0, 1.0, 0.999, np.nan])] * 3),
)
def test_every_target_draws_the_same_possible_token_or_none(
    values, repeats, temperature, top_k, shares
):
    logits, drawn = np.float32(values * repeats), set()
    for name in _core.supported_targets():
        try:
            drawn.add(_core.Target(name).draw(logits, temperature, top_k, *shares))
        except ValueError:
            drawn.add(None)

    (token,) = drawn
    if token == -1:
        assert not np.isfinite(logits.max())
    elif token is not None:
        assert 0 <= token < len(logits)
        assert np.isfinite(logits[token])


@settings(max_examples=200)
@given(
    st.sampled_from(list(_core.WeightType)),
    st.sampled_from([0, 2, 32, 256, 512]),
    st.sampled_from([0, 1, 33]),
    st.lists(st.sampled_from([0, 0, 0, -1, 1, 32, 33, 2**30]), max_size=3),
)
def test_packing_takes_only_sizes_that_fit(kind, in_features, out_features, columns):
    places, taken = np.array(columns, np.int32), 0
    for size in (17, 18, 20, 22, 24, 34, 64, 128):  # Bytes of 32 weights.
        stored = np.full((len(columns), in_features * size // 32), 255, np.uint8)
        packed = np.zeros(-(-out_features // 32) * in_features * size, np.uint8)
        with contextlib.suppress(*REFUSED):
            _core.pack_rows(packed, kind, in_features, out_features, stored, places)
            assert all(0 <= column < out_features for column in columns)
            taken += 1
    assert taken <= 1


@pytest.mark.parametrize(("kind", "size"), [("q8_0", 34), ("q4_1", 20)])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_rounding_spoils_the_scale_of_a_block_that_it_cannot_hold(kind, size, value):
    values, blocks = np.ones(32, np.float32), np.zeros(size, np.uint8)
    values[7], types = value, (_core.WeightType.f32, _core.WeightType[kind])

    _core.round_blocks(*types, values.view(np.uint8), blocks)

    assert not np.isfinite(blocks.view(np.float16)[0])
    with pytest.raises(ValueError, match="do not fit"):
        _core.round_blocks(*types, values.view(np.uint8), blocks[1:])
