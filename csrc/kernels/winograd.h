// Dot products of bytes with half the multiplications, for CPUs whose adders are idle beside them.
//
// Winograd (1968): x u + y v = (x + v)(y + u) - x y - u v. The term x y belongs to the input alone,
// and u v to the weights, so each is computed once for many dot products. To fit the instruction,
// x + v is shifted to an unsigned byte and y + u to a signed one. The result is exact.
#pragma once

#include "byte_dots.h"

namespace kvgrove {
namespace {

constexpr int kWinogradRows = 12;  // Fewer do not pay for the weights' own term.

// A block whose even words hold u and whose odd words hold v, both shifted.
struct CrossedBlock : WeightBlock {
  Ints own[2];  // For each part, the sum of u v.
};

#if defined(KVGROVE_WINOGRAD)
constexpr bool kHasWinograd = true;

typedef uint8_t Bytes __attribute__((vector_size(kLanes * 4)));

template <class Form>
KVGROVE_INLINE void make_ready(const WeightBlock& block, CrossedBlock& crossed) {
  constexpr uint8_t kLimit = input_limit(Form::kBits), kHalf = 128 - kLimit;
  KVGROVE_UNROLL
  for (int part = 0; part < Form::kParts; ++part) {
    crossed.scales[part] = block.scales[part], crossed.offsets[part] = block.offsets[part];
    crossed.own[part] = Ints{};
  }
  KVGROVE_UNROLL
  for (int j = 0; j < kBlockWords; j += 2) {
    const Bits u = crossed.words[j] = (Bits)((Bytes)block.words[j] - kHalf);
    const Bits v = crossed.words[j + 1] = (Bits)((Bytes)block.words[j + 1] + kLimit);
    Ints& own = crossed.own[j * Form::kParts / kBlockWords];
    own = add_quad_products(own, v, u);
  }
}

// Takes the sum of x y, and what the shifts add, off the starts of an input's dot products.
KVGROVE_INLINE void take_off_own(InputBlock& input, int parts, int limit) {
  for (int half = 0; half < 2; ++half) {
    const __m128i x = load<__m128i>(input.codes + 16 * half), y = _mm_srli_epi64(x, 32);
    const __m128i sums = _mm_dpbusd_epi32(__m128i{}, _mm_add_epi8(x, _mm_set1_epi8(limit)),
                                          _mm_sub_epi8(y, _mm_set1_epi8(128 - limit)));
    input.starts[half * parts / 2] -=
        _mm_cvtsi128_si32(sums) + _mm_extract_epi32(sums, 2) + 8 * limit * (128 - limit);
  }
}

template <int kBits, int kCount, int kRows, int kVecs>
KVGROVE_INLINE void dot_words(const CrossedBlock* blocks, const InputBlock* inputs, int first,
                              Ints (&dots)[kRows][kVecs]) {
  KVGROVE_UNROLL
  for (int j = first; j < first + kCount; j += 2) {
    for_cells<kRows, kVecs>([&](int row, int vec) KVGROVE_INLINED {
      const auto plus = [&](int input, int weights) KVGROVE_INLINED {
        return (Bits)((Bytes)splat_word(inputs[row].codes + 4 * input) +
                      (Bytes)blocks[vec].words[weights]);
      };
      dots[row][vec] = add_quad_products(dots[row][vec], plus(j, j + 1), plus(j + 1, j));
    });
  }
}

#else
constexpr bool kHasWinograd = false;
#endif

}  // namespace
}  // namespace kvgrove
