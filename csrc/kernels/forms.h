// Decodes a block of each quantised type into unsigned codes, a scale and an offset.
#pragma once

#include "codebooks.h"
#include "maths.h"

namespace kvgrove {
namespace {

enum class Scales { kCentered, kOffset, kSuperOffset, kSuperHalves };

// One block of kLanes columns. A weight is scale * code + offset, of the half that it is in.
// Where a form has a kZero other than 0, that is also scale * (code - kZero).
struct WeightBlock {
  Bits words[kBlockWords];
  Vec scales[2], offsets[2];
};

// The types whose codes are rearranged, as kernels.h describes.
template <int kCodeBits, Scales kScales>
struct Form {
  static constexpr int kBits = kCodeBits;
  static constexpr int kParts = kScales == Scales::kSuperHalves ? 2 : 1;
  static constexpr int kZero = kScales == Scales::kCentered || kParts == 2 ? 1 << (kBits - 1) : 0;
  static constexpr bool kSuper = kScales == Scales::kSuperOffset || kParts == 2;
  static constexpr int kBlocksPerSuper = kSuper ? kSuperBlockSize / kBlockSize : 1;
  static constexpr int kHalfRow = kPanelWidth * 2;  // The bytes of a row of f16.
  static constexpr int kHeaderBytes =
      kScales == Scales::kOffset || kScales == Scales::kSuperOffset ? 2 * kHalfRow : kHalfRow;
  static constexpr int kBlockBytes = (kSuper ? kHalfRow : 0) + kBits * kPanelWidth * 4;
  static constexpr int kSuperBytes = kHeaderBytes + kBlocksPerSuper * kBlockBytes;
  static constexpr int kLookahead = kStreamDistance;

  static KVGROVE_INLINE const uint8_t* block_at(const uint8_t* panel, unsigned index) {
    return super_block_at(panel, index) + kHeaderBytes + index % kBlocksPerSuper * kBlockBytes;
  }

  static KVGROVE_INLINE WeightBlock unpack(const uint8_t* panel, unsigned index, int column) {
    const uint8_t *header = super_block_at(panel, index) + column * 2,
                  *own = block_at(panel, index);
    WeightBlock block{};
    block.scales[0] = block.scales[1] = load_f16(header);
    if constexpr (kSuper) block.scales[0] *= load_int8(own + column);
    if constexpr (kParts == 2) block.scales[1] *= load_int8(own + kPanelWidth + column);
    if constexpr (kScales == Scales::kOffset) {
      block.offsets[0] = load_f16(header + kHalfRow);
    } else if constexpr (kScales == Scales::kSuperOffset) {
      block.offsets[0] = -load_f16(header + kHalfRow) * load_int8(own + kPanelWidth + column);
    } else {
      for (int part = 0; part < kParts; ++part) {
        block.offsets[part] = block.scales[part] * float{-kZero};
      }
    }
    const uint8_t* codes = own + (kSuper ? kHalfRow : 0) + column * 4;
    const auto word = [&](int j) { return load<Bits>(codes + j * kPanelWidth * 4); };
    KVGROVE_UNROLL
    for (int j = 0; j < kBlockWords; ++j) {
      block.words[j] = kBits == 8 ? word(j) : word(j % 4) >> (j / 4 * 4) & 0x0f0f0f0fu;
      if constexpr (kBits == 5) block.words[j] |= to_bit_four(word(4), j) & 0x10101010u;
      if constexpr (kBits == 6)
        block.words[j] |= to_bit_four(word(4 + j / 4), j % 4 * 2) & 0x30303030u;
    }
    return block;
  }

 private:
  static KVGROVE_INLINE const uint8_t* super_block_at(const uint8_t* panel, unsigned index) {
    return panel + size_t{index / kBlocksPerSuper} * kSuperBytes;
  }
  static KVGROVE_INLINE Bits to_bit_four(Bits word, int bit) {
    return bit < 4 ? word << (4 - bit) : word >> (bit - 4);
  }
};

// One of GGUF's blocks of `kSize` bytes and `kBlocks` times 32 weights, for kLanes columns.
// Its numbers are found by their offsets in the file's block.
template <int kSize, int kBlocks>
struct Stored {
  static constexpr int kBlocksPerSuper = kBlocks, kSuperBytes = kSize * kPanelWidth;
  // A block's numbers lie all over its super-block.
  static constexpr int kLookahead = kStreamDistance + (kBlocks > 1 ? kSuperBytes : 0);

  struct Fields {
    KVGROVE_INLINE Fields(const uint8_t* panel, unsigned index, int first_column)
        : start(panel + size_t{index / kBlocks} * kSuperBytes),
          column(first_column),
          block(index % kBlocks) {}
    KVGROVE_INLINE Bits byte(int at) const { return load_bytes(start + at * kPanelWidth + column); }
    KVGROVE_INLINE Vec f16(int at) const { return load_f16(start + at * kPanelWidth + column * 2); }
    KVGROVE_INLINE Bits word(int at) const {
      return load<Bits>(start + at * kPanelWidth + column * 4);
    }

    // Of the 16 bytes from `at` on, the low nibbles and then the high ones, through `table`.
    KVGROVE_INLINE void look_up_nibbles(int at, const uint8_t (&table)[16], Bits* words) const {
      KVGROVE_UNROLL
      for (int j = 0; j < kBlockWords; ++j) {
        words[j] = look_up(table, word(at + j % 4 * 4) >> (j / 4 * 4) & 0x0f0f0f0fu);
      }
    }

    // Word j of a block whose two-bit codes share 32 bytes with three others'.
    KVGROVE_INLINE Bits two_bits(int at, int j) const {
      return word(at + block / 4 * 32 + j * 4) >> (block % 4 * 2) & 0x03030303u;
    }

    const uint8_t* start;
    int column;
    unsigned block;
  };

  // For weights of scale * (code - zero).
  static KVGROVE_INLINE void center(WeightBlock& block, int part, Vec scale, float zero) {
    block.scales[part] = scale;
    block.offsets[part] = scale * -zero;
  }
};

KVGROVE_INLINE Vec as_floats(Bits small) { return to_floats((Ints)small); }

// Moves each of the low four bits to the bottom of a byte.
KVGROVE_INLINE Bits spread_nibble(Bits bits) { return (bits & 15u) * 0x00204081u & 0x01010101u; }

struct Q2_K : Stored<84, 8> {
  static constexpr int kBits = 2, kParts = 2, kZero = 0;
  static KVGROVE_INLINE WeightBlock unpack(const uint8_t* panel, unsigned index, int column) {
    const Fields f(panel, index, column);
    WeightBlock block;
    KVGROVE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Bits factors = f.byte(2 * f.block + part);
      block.scales[part] = f.f16(80) * as_floats(factors & 15u);
      block.offsets[part] = -f.f16(82) * as_floats(factors >> 4);
    }
    KVGROVE_UNROLL
    for (int j = 0; j < kBlockWords; ++j) block.words[j] = f.two_bits(16, j);
    return block;
  }
};

struct Q3_K : Stored<110, 8> {
  static constexpr int kBits = 3, kParts = 2, kZero = 4;
  static KVGROVE_INLINE WeightBlock unpack(const uint8_t* panel, unsigned index, int column) {
    const Fields f(panel, index, column);
    WeightBlock block;
    KVGROVE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const unsigned half = 2 * f.block + part;
      const Bits low = f.byte(96 + half % 8) >> (half / 8 * 4) & 15u;
      const Bits high = f.byte(104 + half % 4) >> (half / 4 * 2) & 3u;
      center(block, part, f.f16(108) * as_floats((low | high << 4) - 32), kZero);
    }
    KVGROVE_UNROLL
    for (int j = 0; j < kBlockWords; ++j) {
      block.words[j] = f.two_bits(32, j) | (f.word(j * 4) >> f.block & 0x01010101u) << 2;
    }
    return block;
  }
};

struct IQ4_NL : Stored<18, 1> {
  static constexpr int kBits = 8, kParts = 1, kZero = 128;
  static KVGROVE_INLINE WeightBlock unpack(const uint8_t* panel, unsigned index, int column) {
    const Fields f(panel, index, column);
    WeightBlock block;
    center(block, 0, f.f16(0), kZero);
    f.look_up_nibbles(2, kIq4Codes, block.words);
    return block;
  }
};

struct IQ4_XS : Stored<136, 8> {
  static constexpr int kBits = 8, kParts = 1, kZero = 128;
  static KVGROVE_INLINE WeightBlock unpack(const uint8_t* panel, unsigned index, int column) {
    const Fields f(panel, index, column);
    WeightBlock block;
    const Bits low = f.byte(4 + f.block / 2) >> (f.block % 2 * 4) & 15u;
    const Bits high = f.byte(2 + f.block / 4) >> (f.block % 4 * 2) & 3u;
    center(block, 0, f.f16(0) * as_floats((low | high << 4) - 32), kZero);
    f.look_up_nibbles(8 + f.block * 16, kIq4Codes, block.words);
    return block;
  }
};

struct MXFP4 : Stored<17, 1> {
  static constexpr int kBits = 5, kParts = 1, kZero = 12;
  static KVGROVE_INLINE WeightBlock unpack(const uint8_t* panel, unsigned index, int column) {
    const Fields f(panel, index, column);
    WeightBlock block;
    const Bits exponent = f.byte(0);  // The scale is 2^(exponent - 128), a denormal below 2.
    center(block, 0, (Vec)((Ints)exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23),
           kZero);
    f.look_up_nibbles(1, kFp4Codes, block.words);
    return block;
  }
};

struct IQ3_XXS : Stored<98, 8> {
  static constexpr int kBits = 6, kParts = 1, kZero = 32;
  static KVGROVE_INLINE WeightBlock unpack(const uint8_t* panel, unsigned index, int column) {
    const Fields f(panel, index, column);
    WeightBlock block;
    const Bits packed = f.word(66 + f.block * 4);
    center(block, 0, f.f16(0) * (as_floats(packed >> 28) + 0.5f), kZero);
    KVGROVE_UNROLL
    for (int j = 0; j < kBlockWords; ++j) {
      // Of eight signs seven are stored, and the last makes their number even.
      const Bits seven = packed >> (j / 2 * 7) & 127u, fours = seven ^ seven << 4;
      const Bits twos = fours ^ fours << 2, signs = seven | ((twos ^ twos << 1) & 128u);
      const Bits negative = spread_nibble(signs >> (j % 2 * 4));
      const Bits sizes = gather(kIq3XxsCodes.words, f.byte(2 + f.block * 8 + j));
      block.words[j] = (sizes ^ ((negative << 6) - negative)) + negative;  // 64 - size
    }
    return block;
  }
};

struct IQ3_S : Stored<110, 8> {
  static constexpr int kBits = 4, kParts = 1, kZero = 0;
  static KVGROVE_INLINE WeightBlock unpack(const uint8_t* panel, unsigned index, int column) {
    const Fields f(panel, index, column);
    WeightBlock block;
    const Bits factor = f.byte(106 + f.block / 2) >> (f.block % 2 * 4) & 15u;
    center(block, 0, f.f16(0) * as_floats(factor * 4 + 2), 7.5f);
    const Bits high = f.byte(66 + f.block), signs = f.word(74 + f.block * 4);
    KVGROVE_UNROLL
    for (int j = 0; j < kBlockWords; ++j) {
      const Bits entry = f.byte(2 + f.block * 8 + j) | (high << (8 - j) & 256u);
      const Bits negative = spread_nibble(signs >> (j * 4));
      block.words[j] = gather(kIq3SCodes.words, entry) ^ ((negative << 4) - negative);  // 15 - size
    }
    return block;
  }
};

template <class Body>
KVGROVE_INLINE void with_form(WeightType type, Body body) {
  // clang-format off
  switch (type) {
    case WeightType::kQ8_0: return body(Form<8, Scales::kCentered>{});
    case WeightType::kQ4_0: return body(Form<4, Scales::kCentered>{});
    case WeightType::kQ4_1: return body(Form<4, Scales::kOffset>{});
    case WeightType::kQ5_0: return body(Form<5, Scales::kCentered>{});
    case WeightType::kQ5_1: return body(Form<5, Scales::kOffset>{});
    case WeightType::kQ4_K: return body(Form<4, Scales::kSuperOffset>{});
    case WeightType::kQ5_K: return body(Form<5, Scales::kSuperOffset>{});
    case WeightType::kQ6_K: return body(Form<6, Scales::kSuperHalves>{});
    case WeightType::kQ2_K: return body(Q2_K{});
    case WeightType::kQ3_K: return body(Q3_K{});
    case WeightType::kIQ4_NL: return body(IQ4_NL{});
    case WeightType::kIQ4_XS: return body(IQ4_XS{});
    case WeightType::kMXFP4: return body(MXFP4{});
    case WeightType::kIQ3_XXS: return body(IQ3_XXS{});
    case WeightType::kIQ3_S: return body(IQ3_S{});
    default: return;
  }
  // clang-format on
}

}  // namespace
}  // namespace kvgrove
