// The micro-kernel that linear ops and attention share: a few rows times one panel.
//
// Invariant: each output is one chain of fused multiply-adds in rising k. Lanes hold different
// columns, so neither the number of rows nor the vector width can change a bit. A second
// accumulator for one output would break this: hide latency with more rows or columns instead.
#pragma once

#include "maths.h"

namespace kvgrove {
namespace {

template <int kRows, int kVecs>
struct Tile {
  Vec sums[kRows][kVecs];

  Tile() = default;
  KVGROVE_INLINE Tile(const float* from, ptrdiff_t stride, bool resume) {
    KVGROVE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      KVGROVE_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) {
        sums[row][vec] = resume ? load(from + row * stride + vec * kLanes) : Vec{};
      }
    }
  }

  // Adds input(row) times weight(vec), keeping the shorter of the two in registers.
  template <class Input, class Weight, class Fuse>
  KVGROVE_INLINE void add(Input input, Weight weight, Fuse fuse) {
    if constexpr (kRows < kVecs) {
      decltype(input(0)) inputs[kRows];
      KVGROVE_UNROLL
      for (int row = 0; row < kRows; ++row) inputs[row] = input(row);
      KVGROVE_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) {
        const auto w = weight(vec);
        KVGROVE_UNROLL
        for (int row = 0; row < kRows; ++row) sums[row][vec] = fuse(inputs[row], w, sums[row][vec]);
      }
    } else {
      decltype(weight(0)) weights[kVecs];
      KVGROVE_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) weights[vec] = weight(vec);
      KVGROVE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const auto x = input(row);
        KVGROVE_UNROLL
        for (int vec = 0; vec < kVecs; ++vec)
          sums[row][vec] = fuse(x, weights[vec], sums[row][vec]);
      }
    }
  }

  template <class Weight>
  KVGROVE_INLINE void add_floats(const float* x, ptrdiff_t stride, Weight weight) {
    add([&](int row) { return splat(x[row * stride]); }, weight,
        [](Vec a, Vec b, Vec sum) { return fused_in_place(a, b, sum); });
  }

  KVGROVE_INLINE void write(float* to, ptrdiff_t stride) const {
    KVGROVE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      KVGROVE_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) store(to + row * stride + vec * kLanes, sums[row][vec]);
    }
  }
};

// A format adds kStep values of k to a tile. Weight (k, column) is at k * kPanelWidth +
// column * kStep, for k a multiple of kStep.
struct F32Format {
  using Weight = float;
  static constexpr int kStep = 1;
  template <class T>
  static KVGROVE_INLINE void add(T& tile, const float* x, ptrdiff_t stride, const float* w) {
    tile.add_floats(x, stride, [&](int vec) { return load(w + vec * kLanes); });
  }
};

struct F16Format {
  using Weight = uint16_t;
  static constexpr int kStep = 1;
  template <class T>
  static KVGROVE_INLINE void add(T& tile, const float* x, ptrdiff_t stride, const uint16_t* w) {
    tile.add_floats(x, stride, [&](int vec) { return load_f16(w + vec * kLanes); });
  }
};

struct Bf16Format {
  using Weight = uint16_t;
  static constexpr int kStep = 2;
  template <class T>
  static KVGROVE_INLINE void add(T& tile, const float* x, ptrdiff_t stride, const uint16_t* w) {
    tile.add_floats(x, stride, [&](int vec) { return low_bf16(load<Bits>(w + vec * kLanes * 2)); });
    // Hiding the pointer forces a second load, where keeping the first would spill a sum.
    asm("" : "+r"(w));
    tile.add_floats(x + 1, stride,
                    [&](int vec) { return high_bf16(load<Bits>(w + vec * kLanes * 2)); });
  }
};

template <int kCount>
struct Count {
  static constexpr int value = kCount;
};

// Calls body(Count<rows>), for 1 <= rows <= kTileRows.
template <int kRows = kTileRows, class Body>
KVGROVE_INLINE void with_rows(int rows, Body body) {
  if (rows == kRows) {
    body(Count<kRows>{});
  } else if constexpr (kRows > 1) {
    with_rows<kRows - 1>(rows, body);
  }
}

// A tile spans a whole panel if its sums fit in registers, else half of one.
constexpr int tile_columns(int rows) {
  const int room = kAccumulators == 12 && kInt16Dots ? 8 : kAccumulators;  // It needs spares.
  return rows * kPanelWidth / kLanes <= room ? kPanelWidth : kPanelWidth / 2;
}

constexpr int tile_count(int rows) { return (rows + kTileRows - 1) / kTileRows; }

// The rows of the next tile. Even shares beat full tiles and a thin last one.
constexpr int next_tile_rows(int rows_left) {
  if (kAccumulators == 12 && !kInt16Dots && rows_left == 7)
    return 5;  // Three rows of a whole panel spill.
  return (rows_left + tile_count(rows_left) - 1) / tile_count(rows_left);
}

// Memory to ask for while a tile computes.
struct Lookahead {
  static constexpr bool kFetches = true;
  uintptr_t address;
  uintptr_t step;  // Bytes for each pair of k.

  template <int kLines>
  KVGROVE_INLINE void fetch() {
    KVGROVE_UNROLL
    for (int line = 0; line < kLines; ++line) prefetch(address + line * 64);
    address += step;
  }
};

struct NoLookahead {
  static constexpr bool kFetches = false;
  uintptr_t address, step;

  template <int kLines>
  KVGROVE_INLINE void fetch() {}
};

// out[kRows][kPanelWidth] = x[kRows][length] times panel, continuing from `out` if `resume`.
template <class Format, int kRows>
__attribute__((noinline)) void multiply_panel(const float* x, ptrdiff_t stride,
                                              const typename Format::Weight* panel, int length,
                                              float* out, ptrdiff_t out_stride, bool resume,
                                              Lookahead& lookahead) {
  constexpr int kColumns = tile_columns(kRows);
  Lookahead ahead = lookahead;
  for (int column = 0; column < kPanelWidth; column += kColumns) {
    Tile<kRows, kColumns / kLanes> tile(out + column, out_stride, resume);
    const auto* w = panel + column * Format::kStep;
    const auto *input = x, *end = x + length;
    do {
      ahead.template fetch<2 * kColumns * sizeof(*w) / 64>();
      Format::add(tile, input, stride, w);
      if constexpr (Format::kStep == 1) Format::add(tile, input + 1, stride, w + kPanelWidth);
      input += 2;
      w += 2 * kPanelWidth;
    } while (input < end);
    tile.write(out + column, out_stride);
  }
  lookahead = ahead;
}

// Asks for the weights that come a little after this pair of k.
template <class Weight>
KVGROVE_INLINE void prefetch_pair(const Weight* weights) {
  Lookahead ahead{reinterpret_cast<uintptr_t>(weights) + kStreamDistance / 2, 0};
  ahead.fetch<2 * kPanelWidth * sizeof(Weight) / 64>();
}

// sums[kPanels][kPanelWidth] = one row times the panels. They take turns at every pair of k, which
// reads memory faster than longer turns do.
template <class Format, int kPanels>
__attribute__((noinline)) void stream_row(const Linear& linear, Panels panels, float* sums) {
  const int length = linear.matrix.in_features;
  const auto* x = static_cast<const float*>(linear.input);
  const auto* w = static_cast<const typename Format::Weight*>(linear.matrix.data);
  w += ptrdiff_t{panels.first} * length * kPanelWidth;
  const ptrdiff_t apart = ptrdiff_t{panels.step} * length * kPanelWidth;
  Tile<1, kPanelWidth / kLanes> tiles[kPanels] = {};
  for (int k = 0; k < length; k += 2, w += 2 * kPanelWidth) {
    KVGROVE_UNROLL
    for (int index = 0; index < kPanels; ++index) {
      const auto* own = w + index * apart;
      prefetch_pair(own);
      Format::add(tiles[index], x + k, 0, own);
      if constexpr (Format::kStep == 1) Format::add(tiles[index], x + k + 1, 0, own + kPanelWidth);
    }
  }
  KVGROVE_UNROLL
  for (int index = 0; index < kPanels; ++index) tiles[index].write(sums + index * kPanelWidth, 0);
}

}  // namespace
}  // namespace kvgrove
