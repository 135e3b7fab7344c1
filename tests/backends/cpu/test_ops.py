"""Single ops of the core against float64, and what their state promises."""

from itertools import pairwise

import numpy as np
import pytest

from kvgrove import _core
from tests.backends.cpu.test_extremes import NONE, PANEL, PLAIN, float_matrix, run
from tests.support.checks import assert_same_bits

KEY_HEADS, KEY_DIM, VALUE_HEADS, VALUE_DIM, TAPS, TOKENS = 2, 10, 4, 45, 4, 50
VALUES = VALUE_HEADS * VALUE_DIM
QKV = 2 * KEY_HEADS * KEY_DIM + VALUES
CONV_SIZE = (TAPS - 1) * QKV
SNAPSHOT = CONV_SIZE + VALUES * KEY_DIM
RATES = -np.exp(np.linspace(-6, 0, VALUE_HEADS, dtype=np.float32))


@pytest.fixture(params=_core.supported_targets())
def target(request):
    return _core.Target(request.param)


def normal(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Recurrence:
    """A convolution and the delta rule on a table of inputs, with four slots for snapshots."""

    inputs, weights = normal(TOKENS, QKV + 2 * VALUE_HEADS), normal(TAPS, QKV)

    def __init__(self, target, tiled=False, threads=1):
        self.program = program = _core.Program(
            target, [self.inputs.shape[1], QKV, VALUES], [], SNAPSHOT
        )
        program.embed(float_matrix(self.inputs), 0, False)
        program.conv((0, 0, QKV), 1, self.weights.ravel(), normal(QKV), _core.Activation.silu, 0)
        gates = (0, QKV, VALUE_HEADS), (0, QKV + VALUE_HEADS, VALUE_HEADS)
        sizes, vectors = (KEY_HEADS, KEY_DIM, VALUE_DIM), (RATES, normal(VALUE_HEADS))
        program.delta_net(1, *gates, 2, *sizes, *vectors, tiled, CONV_SIZE)
        program.linear(float_matrix(np.eye(VALUES)), 2, NONE, *PLAIN)
        self.slots, self.workers = np.full((4, SNAPSHOT), np.nan, "f4"), _core.Workers(threads)

    def run(self, *spans):
        """Each is the start, the stop, and the five numbers that name its snapshots."""
        tokens = np.concatenate([np.arange(start, stop) for start, stop, *_ in spans])
        rows = [[start, stop - start, stop - start, 0, 2, *scan] for start, stop, *scan in spans]
        logits = np.zeros((len(tokens), VALUES + -VALUES % PANEL), np.float32)
        pages = np.zeros(2 * len(spans), np.int32), np.zeros(0, np.uint16)
        self.program.run(
            self.workers, np.int32(tokens), np.int32(rows), *pages, logits, self.slots.ravel()
        )
        return logits[:, :VALUES]

    def expected(self, tiled):
        x = np.pad(np.float64(self.inputs[:, :QKV]), ((TAPS - 1, 0), (0, 0)))
        mixed = normal(QKV) + sum(x[tap : tap + TOKENS] * self.weights[tap] for tap in range(TAPS))
        mixed *= sigmoid(mixed)
        heads = mixed[:, : QKV - VALUES].reshape(TOKENS, 2, KEY_HEADS, KEY_DIM)
        heads = heads / np.sqrt((heads**2).sum(-1, keepdims=True) + 1e-6)
        heads = heads[:, :, [0, 1, 0, 1] if tiled else [0, 0, 1, 1]]
        betas, steps = np.split(np.float64(self.inputs[:, QKV:]), 2, axis=1)
        decays = np.exp(RATES * np.logaddexp(0, steps + normal(VALUE_HEADS)))
        state, outputs = np.zeros((VALUE_HEADS, KEY_DIM, VALUE_DIM)), []
        for (query, key), row, beta, decay in zip(heads, mixed, betas, decays, strict=True):
            state *= decay[:, None, None]
            delta = row[-VALUES:].reshape(VALUE_HEADS, -1) - np.einsum("hk,hkv->hv", key, state)
            state += np.einsum("hk,hv,h->hkv", key, delta, sigmoid(beta))
            outputs.append(np.einsum("hk,hkv->hv", query, state).ravel() / KEY_DIM**0.5)
        return np.array(outputs), np.concatenate([x[1 - TAPS :].ravel(), state.ravel()])


@pytest.mark.parametrize("tiled", [False, True])
def test_the_recurrent_ops_and_their_snapshot_match_float64(target, tiled):
    model = Recurrence(target, tiled)

    found = model.run((0, TOKENS, -1, 2, TOKENS, -1, 0))

    outputs, state = model.expected(tiled)
    assert np.abs(found - outputs).max() < 1e-5
    assert np.abs(model.slots[2] - state).max() < 1e-5
    assert np.isnan(model.slots[[0, 1, 3]]).all()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_scan_may_be_cut_anywhere_and_go_on_in_place(target, threads):
    whole, model = Recurrence(_core.Target("portable")), Recurrence(target, threads=threads)
    expected = whole.run((0, TOKENS, -1, 0, TOKENS, -1, 0))

    cuts = pairwise([0, 1, 2, 4, 7, 11, 12, 40, TOKENS])
    parts = [model.run((start, stop, 0 if start else -1, 0, stop, -1, 0)) for start, stop in cuts]

    assert_same_bits(np.vstack(parts), expected)
    assert_same_bits(model.slots[0], whole.slots[0])


@pytest.mark.parametrize(("out_at", "save_at"), [(21, 22), (22, 21), (30, 30), (TOKENS, 21)])
def test_spans_go_on_from_snapshots_taken_inside_another(target, out_at, save_at):
    model = Recurrence(target, threads=2)
    expected = model.run((0, TOKENS, -1, 0, 20, 3, out_at))

    again = model.run((20, TOKENS, 0, 0, out_at, 1, save_at))
    forks = model.run((save_at, TOKENS, 1, -1, 0, -1, 0), (save_at, 40, 1, 2, 40, -1, 0))

    assert_same_bits(again, expected[20:])
    assert_same_bits(forks, np.vstack([expected[save_at:], expected[save_at:40]]))
    assert_same_bits(model.slots[0], model.slots[3])


def experts_program(target, inputs, logits, top_k, renormalize=True, clamp=(0, 0)):
    """Returns it, and for each expert what it makes of the inputs in float64."""
    (_, width), count, inner = inputs.shape, logits.shape[1], 40
    gate, up = normal(2, count, inner, width)
    down, bias = normal(count, width, inner) / 50, normal(count, 2 * PANEL)
    bias[:, inner:] = 0

    def stack(matrices):
        padded = np.pad(matrices, ((0, 0), (0, -matrices.shape[1] % PANEL), (0, 0)))
        return float_matrix(np.vstack(padded))

    program = _core.Program(target, [width, count, width], [])
    program.embed(float_matrix(inputs), 0, False)
    program.embed(float_matrix(logits), 1, False)
    weights = stack(gate), stack(up), stack(down), None, bias.ravel(), None
    routing = top_k, renormalize, np.ones(count, np.float32)
    program.experts(*weights, 0, 1, 2, *routing, _core.Activation.silu, *clamp, False)
    program.linear(float_matrix(np.eye(width)), 2, NONE, *PLAIN)

    g, u = np.float64(gate) @ inputs.T, np.float64(up) @ inputs.T + bias[:, :inner, None]
    alpha, limit = clamp if clamp[1] else (1, np.inf)
    g, u = np.minimum(g, limit), np.clip(u, -limit, limit) + bool(clamp[1])
    return program, (down @ (g * sigmoid(alpha * g) * u)).transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("top_k", "renormalize", "clamp"), [(1, False, (0, 0)), (3, True, (0, 0)), (6, True, (1.7, 3))]
)
def test_experts_match_float64_and_ties_go_to_the_lower(target, top_k, renormalize, clamp):
    inputs, logits = normal(1500, 18), np.round(normal(1500, 6))  # Many logits are equal.
    program, results = experts_program(target, inputs, logits, top_k, renormalize, clamp)

    found = run(program, len(inputs), 18)

    chosen = np.argsort(np.argsort(-logits, kind="stable")) < top_k
    weights = np.exp(np.float64(logits))
    weights *= chosen / (weights * chosen if renormalize else weights).sum(1, keepdims=True)
    assert np.abs(found - np.einsum("re,rew->rw", weights, results)).max() < 1e-4
    for count in (1, 2, 5, 30):  # Each expert then has other rows beside a given one.
        assert_same_bits(run(program, count, 18), found[:count])


def test_a_logit_that_is_no_number_spoils_just_its_row_even_if_not_chosen(target):
    logits = normal(5, 6)
    logits[2, 4] = np.nan
    program, _ = experts_program(target, normal(5, 18), logits, top_k=2)

    assert np.isnan(run(program, 5, 18)).any(axis=1).tolist() == [False, False, True, False, False]


def test_64_threads_give_the_bits_of_one():
    target = _core.Target(_core.supported_targets()[-1])

    alone, shared = (np.float32(target.probe(300, 290, n, hybrid=True)) for n in (1, 64))

    assert_same_bits(shared, alone)


def test_every_target_of_a_family_runs_a_hybrid_to_the_same_bits():
    results = {}
    for name in _core.supported_targets():
        target = _core.Target(name)
        own = np.float32(target.probe(64, 64, 1, hybrid=True))
        assert np.isfinite(own).all()
        assert_same_bits(np.float32(target.probe(64, 5, 3, hybrid=True)), own)
        assert_same_bits(own, results.setdefault(target.family, own))


@pytest.mark.parametrize(
    "add",
    [
        lambda program: program.shift(0, np.ones(5, np.float32)),
        lambda program: program.permute(0, 0, np.int32([0, 1, 2, 3])),
        lambda program: program.permute(0, 1, np.int32([0, 1, 2])),
        lambda program: program.permute(0, 1, np.int32([0, 1, 2, 4])),
        lambda program: program.permute(0, 1, np.int32([0, 1, 2, -1])),
    ],
)
def test_a_shift_or_a_permutation_must_fit_its_buffers(add):
    with pytest.raises(ValueError, match=r"does not fit|outside"):
        add(_core.Program(_core.Target("portable"), [4, 4], []))
