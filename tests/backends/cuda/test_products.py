"""A quantised product that is cut into parts of k is right, and has equal bits with every tile."""

import numpy as np
import pytest

from kvgrove.backends.quant_layout import dequantize
from kvgrove.checkpoint.quantized import BLOCKS
from tests.support.cards import ON_CARD
from tests.support.checks import assert_same_bits

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("kind", BLOCKS if ON_CARD else ["q4_0", "q6_k"])
def test_parts_in_turn_and_apart(card_engine, kind):
    import torch

    from kvgrove.backends.cuda.kernels.linear import Finish, Operand, linear
    from kvgrove.backends.cuda.tiles import SIZES, part_depth
    from kvgrove.backends.cuda.weights import Piece
    from kvgrove.models.ops import Matrix
    from tests.support.gguf_files import random_blocks

    shared = card_engine()._instance.model._shared
    rows, outputs, inputs = 19, 70, 768 if BLOCKS[kind].values > 32 else 544
    device, random = shared.card.device, np.random.default_rng(0)
    blocks = random_blocks(kind.upper(), (outputs, inputs)).view(BLOCKS[kind].layout)
    piece = Piece(Matrix((), inputs), range(outputs), kind)
    piece.allocate(device)
    piece.write(np.arange(outputs), blocks)
    x, bias, before = (
        torch.tensor(random.standard_normal(shape, np.float32), device=device)
        for shape in ((rows, inputs), outputs, (rows, outputs))
    )
    x, operand, found = x.bfloat16(), Operand(kind, piece.fields, bias), []
    scratch = torch.full((3 * 16 * outputs,), torch.nan, device=device)  # Room for 16 rows.

    for size in SIZES:
        tile = shared.tiling._replace(size=size).linear(rows, outputs, True, False)
        out = before.clone()
        linear(x, out, rows, operand, None, Finish(scale=0.3, adds=True), tile, scratch)
        found.append(out.cpu().numpy())

    weights = torch.tensor(dequantize(kind, blocks), device=device).bfloat16().double()
    expected = (before + 0.3 * (x.double() @ weights.T + bias)).cpu().numpy()
    assert part_depth(outputs, inputs) == 256
    assert abs(found[0] - expected).max() < 1e-4 * abs(expected).max()
    for other in found[1:]:
        assert_same_bits(other, found[0])
