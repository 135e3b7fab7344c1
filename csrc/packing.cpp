#include "packing.h"

#include <algorithm>

#include "support.h"

namespace kvgrove {
namespace {

template <class T>
T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Appends numbers to one column of a panel, in which each is an array of kPanelWidth.
struct Column {
  template <class T>
  void put(T value) {
    std::memcpy(at + lane * sizeof value, &value, sizeof value);
    at += kPanelWidth * sizeof value;
  }

  // Returns the end of what it read.
  template <class T>
  const uint8_t* copy(const uint8_t* from, int count) {
    for (int i = 0; i < count; ++i) put(read<T>(from + i * sizeof(T)));
    return from + count * sizeof(T);
  }

  // A field of each byte of word j, moved to the byte's bottom.
  static uint32_t field(const uint8_t* bytes, int j, int shift, uint32_t mask) {
    return read<uint32_t>(bytes + 4 * j) >> shift & mask * 0x01010101u;
  }

  // One nibble of each of 32 bytes.
  void put_nibbles(const uint8_t* bytes, int shift) {
    for (int j = 0; j < 4; ++j)
      put(field(bytes, j, shift, 15) | field(bytes, j + 4, shift, 15) << 4);
  }

  uint8_t* at;
  size_t lane;
};

// Q5_0 and Q5_1. GGUF has the fifth bit of code 4j + i at 4j + i, and a panel at 8i + j.
void put_five_bits(Column& column, const uint8_t* block, int scales) {
  const uint8_t* high = column.copy<uint16_t>(block, scales);
  column.copy<uint32_t>(high + 4, 4);
  uint32_t bits = 0;
  for (int j = 0; j < kBlockWords; ++j) {
    bits |= ((read<uint32_t>(high) >> 4 * j & 15) * 0x00204081u & 0x01010101u) << j;
  }
  column.put(bits);
}

// Q4_K and Q5_K. The last four blocks' factors lie in the bits that the first four leave.
template <int kBits>
void put_super_block(Column& column, const uint8_t* block) {
  const uint8_t *factors = column.copy<uint16_t>(block, 2), *high = factors + 12;
  const uint8_t* low = high + (kBits == 5 ? 32 : 0);
  for (int b = 0; b < 8; ++b) {
    for (int which = 0; which < 2; ++which) {
      const int own = factors[4 * which + b % 4], shared = factors[8 + b % 4] >> 4 * which & 15;
      column.put(static_cast<uint8_t>(b < 4 ? own & 63 : shared | own >> 6 << 4));
    }
    column.put_nibbles(low + b / 2 * 32, b % 2 * 4);
    if constexpr (kBits == 5) {
      uint32_t bits = 0;
      for (int j = 0; j < kBlockWords; ++j) bits |= Column::field(high, j, b, 1) << j;
      column.put(bits);
    }
  }
}

// Q6_K. Each half takes its four blocks from two runs of nibbles and one of two-bit fields.
void put_six_bits(Column& column, const uint8_t* block) {
  column.copy<uint16_t>(block + 208, 1);
  for (int b = 0; b < 8; ++b) {
    column.copy<uint8_t>(block + 192 + 2 * b, 2);
    column.put_nibbles(block + b / 4 * 64 + b % 2 * 32, b % 4 / 2 * 4);
    for (int word = 0; word < 2; ++word) {
      uint32_t bits = 0;
      for (int j = 0; j < 4; ++j) {
        bits |= Column::field(block + 128 + b / 4 * 32, 4 * word + j, b % 4 * 2, 3) << 2 * j;
      }
      column.put(bits);
    }
  }
}

// Calls body(values in a stored block, its bytes, put), where put(column, block) appends a block.
template <class Body>
void with_block(WeightType type, Body body) {
  using Block = const uint8_t*;
  using u8 = uint8_t;
  using u16 = uint16_t;
  using u32 = uint32_t;
  // clang-format off
  switch (type) {
    case WeightType::kF32: return body(2, 8, [](Column& c, Block b) { c.copy<u32>(b, 2); });
    case WeightType::kF16: return body(2, 4, [](Column& c, Block b) { c.copy<u16>(b, 2); });
    case WeightType::kBf16:
    case WeightType::kInt16: return body(2, 4, [](Column& c, Block b) { c.copy<u32>(b, 1); });
    case WeightType::kQ8_0: return body(32, 34, [](Column& c, Block b) {
      b = c.copy<u16>(b, 1);
      for (int j = 0; j < kBlockWords; ++j) c.put(read<u32>(b + 4 * j) ^ 0x80808080u);
    });
    case WeightType::kIQ4_NL:
    case WeightType::kQ4_0: return body(32, 18, [](Column& c, Block b) { c.copy<u32>(c.copy<u16>(b, 1), 4); });
    case WeightType::kQ4_1: return body(32, 20, [](Column& c, Block b) { c.copy<u32>(c.copy<u16>(b, 2), 4); });
    case WeightType::kQ5_0: return body(32, 22, [](Column& c, Block b) { put_five_bits(c, b, 1); });
    case WeightType::kQ5_1: return body(32, 24, [](Column& c, Block b) { put_five_bits(c, b, 2); });
    case WeightType::kQ4_K: return body(256, 144, [](Column& c, Block b) { put_super_block<4>(c, b); });
    case WeightType::kQ5_K: return body(256, 176, [](Column& c, Block b) { put_super_block<5>(c, b); });
    case WeightType::kQ6_K: return body(256, 210, [](Column& c, Block b) { put_six_bits(c, b); });
    case WeightType::kMXFP4: return body(32, 17, [](Column& c, Block b) { c.copy<u32>(c.copy<u8>(b, 1), 4); });
    case WeightType::kQ2_K: return body(256, 84, [](Column& c, Block b) {
      c.copy<u16>(c.copy<u32>(c.copy<u8>(b, 16), 16), 2);
    });
    case WeightType::kQ3_K: return body(256, 110, [](Column& c, Block b) {
      c.copy<u16>(c.copy<u8>(c.copy<u32>(b, 24), 12), 1);
    });
    case WeightType::kIQ4_XS: return body(256, 136, [](Column& c, Block b) {
      c.copy<u32>(c.copy<u8>(c.copy<u16>(b, 1), 6), 32);
    });
    case WeightType::kIQ3_XXS: return body(256, 98, [](Column& c, Block b) {
      c.copy<u32>(c.copy<u8>(c.copy<u16>(b, 1), 64), 8);
    });
    case WeightType::kIQ3_S: return body(256, 110, [](Column& c, Block b) {
      c.copy<u8>(c.copy<u32>(c.copy<u8>(c.copy<u16>(b, 1), 72), 8), 4);
    });
  }
  // clang-format on
}

// Four rows of bf16 that go to neighbouring columns, four pairs of each at a time.
void put_four_rows(uint8_t* to, const uint8_t* rows, size_t row_bytes, size_t pairs) {
  typedef uint32_t Quad __attribute__((vector_size(16)));
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  for (size_t k = 0; k < pairs; k += 4, rows += sizeof(Quad)) {
    Quad in[4];
    for (int i = 0; i < 4; ++i) std::memcpy(in + i, rows + i * row_bytes, sizeof(Quad));
    const Quad a = low(in[0], in[2]), b = low(in[1], in[3]);
    const Quad c = high(in[0], in[2]), d = high(in[1], in[3]);
    for (const Quad across : {low(a, b), high(a, b), low(c, d), high(c, d)}) {
      std::memcpy(to, &across, sizeof across);
      to += kPanelWidth * sizeof(uint32_t);
    }
  }
}

bool are_four_neighbours(const int32_t* columns) {
  const int32_t first = columns[0];
  return first % 4 == 0 && columns[1] == first + 1 && columns[2] == first + 2 &&
         columns[3] == first + 3;
}

}  // namespace

size_t stored_row_bytes(const Matrix& matrix) {
  size_t size = 0;
  with_block(matrix.type,
             [&](int values, size_t bytes, auto) { size = matrix.in_features / values * bytes; });
  return size;
}

void pack_rows(const Matrix& matrix, uint8_t* panels, const uint8_t* rows, const int32_t* columns,
               size_t count) {
  const size_t header = matrix.type == WeightType::kInt16 ? kScalesBytes : 0;
  const bool is_bf16 = matrix.type == WeightType::kBf16 || matrix.type == WeightType::kInt16;
  with_block(matrix.type, [&](size_t values, size_t bytes, auto put) {
    const size_t blocks = matrix.in_features / values,
                 packed = (matrix.panel_bytes - header) / blocks;
    // A few lines of each row at a time, so that what they fill stays in the first-level cache.
    const size_t step = divide_up<size_t>(256, bytes);
    for (size_t first_row = 0; first_row < count; first_row += kPanelWidth) {
      const size_t last_row = std::min(first_row + kPanelWidth, count);
      for (size_t first = 0; first < blocks; first += step) {
        const size_t last = std::min(first + step, blocks);
        for (size_t row = first_row; row < last_row; ++row) {
          const size_t place = columns[row];
          Column column{panels + place / kPanelWidth * matrix.panel_bytes + header + first * packed,
                        place % kPanelWidth};
          if (is_bf16 && (last - first) % 4 == 0 && row + 4 <= last_row &&
              are_four_neighbours(columns + row)) {
            put_four_rows(column.at + column.lane * bytes, rows + (row * blocks + first) * bytes,
                          blocks * bytes, last - first);
            row += 3;
            continue;
          }
          for (size_t at = first; at < last; ++at) put(column, rows + (row * blocks + at) * bytes);
        }
      }
    }
  });
}

}  // namespace kvgrove
