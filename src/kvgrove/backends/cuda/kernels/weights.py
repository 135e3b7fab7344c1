# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Reads a tile of weights, which are bf16 or the fields of GGUF's blocks.

A matrix is the tuple (codes, high, factors, scales, table) of `weights.Piece`. One thread decodes a
block of 32 weights, and `at` counts such blocks from the matrix's start. A tile's blocks form one
flat list, so that neighbouring threads read neighbouring bytes.

All is loaded as words of 32 bits, since Triton prefetches nothing smaller. A block's codes are
worked on as eight words, with one code in each byte. They grow by `tl.join`, which keeps them in
their thread, where broadcasting would deal them out to others.
"""

import triton
import triton.language as tl

_EACH_BYTE = tl.constexpr(0x01010101)
_TOP_BITS = tl.constexpr(-0x7F7F7F80)  # Flipping these adds 128 to each signed byte.


@triton.jit
def _pick(low, high, selector):
    """A word of four of the eight bytes in `low` and `high`, one for each digit of `selector`."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
    )


@triton.jit
def _small(field, index, BITS: tl.constexpr):
    """The numbers at `index` in an array of numbers of 4, 8 or 16 bits, in the lowest bits."""
    SHIFT: tl.constexpr = 3 if BITS == 4 else 2 if BITS == 8 else 1
    return tl.load(field + (index >> SHIFT)) >> (index.to(tl.int32) * BITS & 31)


@triton.jit
def _words(field, at, COUNT: tl.constexpr):
    return tl.load(field + at[:, None] * COUNT + tl.arange(0, COUNT)[None, :])


@triton.jit
def _chain(first, second):
    """From two of [blocks, n] to [blocks, 2 * n]."""
    both = tl.permute(tl.join(first, second), 0, 2, 1)
    return tl.reshape(both, (first.shape[0], 2 * first.shape[1]))


@triton.jit
def _shifted(words, COUNT: tl.constexpr, STEP: tl.constexpr):
    """[blocks, 8]: each block's COUNT words, then those shifted by STEP, by 2 * STEP, and so on."""
    words = tl.reshape(words, (words.shape[0], COUNT))
    for doubling in tl.static_range(3 - COUNT // 2):
        words = _chain(words, words >> (STEP << doubling))
    return words


@triton.jit
def _codes(field, at, BITS: tl.constexpr):
    """[blocks, 8] from BITS words for each block, whose lowest bits hold its first codes."""
    words = tl.load(field + at) if BITS == 1 else _words(field, at, BITS)
    return _shifted(words, BITS, BITS) & ((1 << BITS) - 1) * _EACH_BYTE


@triton.jit
def _spread(bits):
    """The four lowest bits, one in each byte."""
    return (bits & 15) * 0x204081 & _EACH_BYTE


@triton.jit
def _four_entries(table, digits):
    low = _pick(tl.load(table), tl.load(table + 1), digits & 0x7777)
    high = _pick(tl.load(table + 2), tl.load(table + 3), digits & 0x7777)
    return _pick(low, high, digits >> 1 & 0x4444 | 0x3210)


@triton.jit
def _look_up(table, field, at):
    """What each code of four bits stands for. The table is 16 bytes, each 128 too high."""
    words = _words(field, at, 4)
    first, second = _four_entries(table, words), _four_entries(table, words >> 16)
    return _chain(_pick(first, second, 0x6420), _pick(first, second, 0x7531))


@triton.jit
def _bytes(words, ABOVE: tl.constexpr):
    """[blocks, n, 2, 2]: each byte in turn, under the upper three bytes of ABOVE."""
    even = tl.join(_pick(ABOVE, words, 0x3214), _pick(ABOVE, words, 0x3216))
    return tl.join(even, tl.join(_pick(ABOVE, words, 0x3215), _pick(ABOVE, words, 0x3217)))


@triton.jit
def _half(bits):
    """The float16 in the lower half of each word."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _less(number, ZERO: tl.constexpr):
    """number - ZERO as a float. Setting the exponent of 2 ** 23 is faster than a conversion."""
    return (number | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)


@triton.jit
def _floats(codes, ZERO: tl.constexpr):
    """As `_less` for each byte: from [blocks, 8] words to [blocks, 2, 16] floats."""
    values = _bytes(codes, 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    return tl.reshape(values, (codes.shape[0], 2, 16))


@triton.jit
def _small_blocks(matrix, at, KIND: tl.constexpr):
    """The types in which each block has its own scale."""
    codes, high, factors, scales, table = matrix
    if KIND == "q8_0":
        code = _words(codes, at, 8) ^ _TOP_BITS
    elif KIND == "iq4_nl" or KIND == "mxfp4":
        code = _look_up(table, codes, at)
    else:
        code = _codes(codes, at, 4)
    if KIND == "q5_0" or KIND == "q5_1":
        code = code | _spread(_shifted(tl.load(high + at), 1, 4)) << 4
    if KIND == "mxfp4":
        power = _small(factors, at, 8) & 255
        half = tl.where(power < 2, (power + 1) << 21, (power - 1) << 23)
        values = _floats(code, 128) * half.to(tl.float32, bitcast=True)[:, None, None]
    elif KIND == "q4_1" or KIND == "q5_1":
        both = tl.load(scales + at)[:, None, None]
        values = tl.fma(_floats(code, 0), _half(both), _half(both >> 16))
    else:
        values = _floats(code, 8 if KIND == "q4_0" else 16 if KIND == "q5_0" else 128)
        values = values * _half(_small(scales, at, 16))[:, None, None]
    return values


@triton.jit
def _byte_for_each_half(word):
    """[blocks, 2, 1], where each half of a block has a factor of its own."""
    return word[:, None, None] >> tl.arange(0, 2)[None, :, None] * 8


@triton.jit
def _with_minimums(matrix, at, KIND: tl.constexpr):
    """The super-blocks whose weights are scale * factor * code - minimum."""
    codes, high, factors, scales, _ = matrix
    whole, block = at >> 3, at.to(tl.int32) & 7
    if KIND == "q2_k":
        code, pair = _codes(codes, at, 2), _byte_for_each_half(_small(factors, at, 16))
        factor, minimum = pair & 15, pair >> 4 & 15
    else:
        code = _codes(codes, at, 4)
        if KIND == "q5_k":
            code = code | _codes(high, at, 1) << 4
        own, shift = factors + whole * 3, (block & 3) * 8
        first, second = tl.load(own) >> shift, tl.load(own + 1) >> shift
        rest = tl.load(own + 2) >> shift
        factor = tl.where(block < 4, first & 63, rest & 15 | first >> 2 & 48)[:, None, None]
        minimum = tl.where(block < 4, second & 63, rest >> 4 & 15 | second >> 2 & 48)[:, None, None]
    both = tl.load(scales + whole)[:, None, None]
    scale, least = _half(both) * _less(factor, 0), _half(both >> 16) * _less(minimum, 0)
    return tl.fma(_floats(code, 0), scale, -least)


@triton.jit
def _signed(matrix, at, KIND: tl.constexpr):
    """The super-blocks whose weights are scale * factor * code, with signed factors and codes."""
    codes, high, factors, scales, table = matrix
    whole, block = at >> 3, at.to(tl.int32) & 7
    if KIND == "q6_k":
        values = _floats(_codes(codes, at, 4) | _codes(high, at, 2) << 4, 32)
        factor = _less(_byte_for_each_half(_small(factors, at, 16)) & 255 ^ 128, 128)
    elif KIND == "q3_k":
        values = _floats(_codes(codes, at, 2) | _codes(high, at, 1) << 2, 4)
        low = _small(factors, whole * 6 + (block & 3), 16) >> (block & 4)
        top = _small(factors, whole * 6 + 4 + (block & 1), 16) >> (block & 6)
        factor = _less(_byte_for_each_half(low & 0x0F0F | (top & 0x0303) << 4) & 63, 32)
    else:
        values = _floats(_look_up(table, codes, at), 128)
        low = _small(factors, whole * 12 + 4 + block, 4)
        top = _small(factors, whole * 3, 16) >> block * 2
        factor = _less(low & 15 | (top & 3) << 4, 32)[:, None, None]
    return values * (_half(_small(scales, whole, 16))[:, None, None] * factor)


@triton.jit
def _from_codebook(matrix, at, KIND: tl.constexpr):
    """The super-blocks in which a word of a codebook gives the sizes of four weights."""
    codes, high, factors, scales, table = matrix
    whole, block = at >> 3, at.to(tl.int32) & 7
    entry = _bytes(_words(codes, at if KIND == "iq3_xxs" else at + whole, 2), 0)
    entry, word = tl.reshape(entry, (at.shape[0], 8)), tl.load(high + at)
    if KIND == "iq3_xxs":
        factor = (_less(word >> 28 & 15, 0) + 0.5) * 0.5
        # Seven signs go to each byte. The eighth makes the number of minus signs even.
        word = word & 127 | word << 1 & 0x7F00 | word << 2 & 0x7F0000 | word << 3 & 0x7F000000
        parity = word ^ word << 4
        parity = parity ^ parity << 2
        word = word | (parity ^ parity << 1) & _TOP_BITS
    else:
        entry = entry | (_shifted(_small(codes, whole * 72 + 64 + block, 8), 1, 1) & 1) << 8
        factor = _less(2 * (_small(factors, at, 4) & 15) + 1, 0)
    signs = _spread(_shifted(word, 1, 4))
    # No size is 0, so negating a byte carries nothing into the next.
    signed = ((tl.load(table + entry) ^ signs * 255) + signs) ^ _TOP_BITS
    return _floats(signed, 128) * (_half(_small(scales, whole, 16)) * factor)[:, None, None]


@triton.jit
def read_tile(matrix, rows, first, K, KIND: tl.constexpr, DEPTH: tl.constexpr):
    """[rows, DEPTH] from column `first` on. What lies past column K is finite, and meaningless."""
    if KIND == "bf16":
        k = first + tl.arange(0, DEPTH)[None, :]
        tile = tl.load(matrix[0] + rows[:, None] * K + k, k < K, 0.0)
    else:
        ACROSS: tl.constexpr = DEPTH // 32
        COUNT: tl.constexpr = rows.shape[0] * ACROSS
        starts = tl.broadcast_to((rows * (K >> 5))[:, None], (rows.shape[0], ACROSS))
        block = tl.minimum((first >> 5) + tl.arange(0, COUNT) % ACROSS, (K >> 5) - 1)
        at = tl.reshape(starts, (COUNT,)) + block
        if (KIND == "q2_k" or KIND == "q4_k") or KIND == "q5_k":
            values = _with_minimums(matrix, at, KIND)
        elif (KIND == "q3_k" or KIND == "q6_k") or KIND == "iq4_xs":
            values = _signed(matrix, at, KIND)
        elif KIND == "iq3_xxs" or KIND == "iq3_s":
            values = _from_codebook(matrix, at, KIND)
        else:
            values = _small_blocks(matrix, at, KIND)
        # A sum of one hides the joins. If Triton saw them, it would feed the tensor cores in
        # another order of k, which costs an instruction for each weight.
        tile = tl.sum(tl.reshape(values, (rows.shape[0], DEPTH, 1)), 2)
    return tile
