// Dot products of a block's unsigned codes and its input's signed ones, on each instruction set.
// They are whole numbers that never overflow, so every way to add them gives the same.
#pragma once

#include "forms.h"

namespace kvgrove {
namespace {

#if defined(KVGROVE_VNNI) || defined(KVGROVE_DOT)
constexpr bool kHasByteDots = true;
#else
constexpr bool kHasByteDots = false;
#endif

// How many rows, and vectors of columns, go through a block together.
struct DotTile {
  int rows, vecs;
};

#if defined(KVGROVE_VNNI)
constexpr DotTile kDotTile{4, 2};
#elif defined(KVGROVE_DOT) || defined(KVGROVE_AVX2)
constexpr DotTile kDotTile{2, 2};
#else
constexpr DotTile kDotTile{1, 1};
#endif

// The largest size of an input's code, for weights of `bits` bits. Below 8 it leaves room in a byte
// to add a weight's code, as winograd.h does.
constexpr int input_limit(int bits) { return bits == 8 ? 127 : 128 - (1 << (bits - 1)); }

// Whether two neighbouring codes of an input add up to at most 128 in size. CPUs with no dot
// product of bytes add two products in 16 bits, which whole bytes would overflow.
constexpr bool limits_pairs(int bits) { return bits > 4; }

// Puts a block's codes in the form that the instructions take.
template <class Form>
KVGROVE_INLINE void make_ready(const WeightBlock& block, WeightBlock& ready) {
  ready = block;
#if defined(KVGROVE_DOT) && !defined(KVGROVE_I8MM)
  if constexpr (Form::kBits == 8) {
    for (Bits& word : ready.words) word ^= 0x80808080u;  // SDOT takes signed bytes.
  }
#endif
}

template <int kRows, int kVecs, class Body>
KVGROVE_INLINE void for_cells(Body body) {
  KVGROVE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    KVGROVE_UNROLL
    for (int vec = 0; vec < kVecs; ++vec) body(row, vec);
  }
}

// Each form of dot_words adds to dots[row][vec]: kCount words from `first` on, times the row's.
#if defined(KVGROVE_VNNI)

// Adds each lane's four unsigned bytes times its four signed ones.
KVGROVE_INLINE Ints add_quad_products(Ints sum, Bits codes, Bits x) {
#if defined(KVGROVE_AVX512)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
#else
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
#endif
  return sum;
}

template <int kBits, int kCount, int kRows, int kVecs>
KVGROVE_INLINE void dot_words(const WeightBlock* blocks, const InputBlock* inputs, int first,
                              Ints (&dots)[kRows][kVecs]) {
  KVGROVE_UNROLL
  for (int j = first; j < first + kCount; ++j) {
    for_cells<kRows, kVecs>([&](int row, int vec) KVGROVE_INLINED {
      const Bits x = splat_word(inputs[row].codes + 4 * j);
      dots[row][vec] = add_quad_products(dots[row][vec], blocks[vec].words[j], x);
    });
  }
}

#elif defined(KVGROVE_DOT)

template <int kLane>
KVGROVE_INLINE int32x4_t add_dot(int32x4_t sum, Bits codes, int8x16_t x) {
#if defined(KVGROVE_I8MM)
  return vusdotq_laneq_s32(sum, (uint8x16_t)codes, x, kLane);
#else
  return vdotq_laneq_s32(sum, (int8x16_t)codes, x, kLane);
#endif
}

template <int kBits, int kCount, int kRows, int kVecs>
KVGROVE_INLINE void dot_words(const WeightBlock* blocks, const InputBlock* inputs, int first,
                              Ints (&dots)[kRows][kVecs]) {
  const auto quad = [&](int row, int j)
                        KVGROVE_INLINED { return vld1q_s8(inputs[row].codes + 4 * j); };
#if defined(KVGROVE_I8MM)
  if constexpr (kRows == 2) {  // USMMLA takes two columns times two rows, eight codes of each.
    KVGROVE_UNROLL
    for (int vec = 0; vec < kVecs; ++vec) {
      int32x4_t left = vdupq_n_s32(0), right = left;
      KVGROVE_UNROLL
      for (int j = first; j < first + kCount; j += 2) {
        const auto a = (int64x2_t)quad(0, j / 4 * 4), b = (int64x2_t)quad(1, j / 4 * 4);
        const auto x = (int8x16_t)(j % 4 ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
        const auto early = (uint32x4_t)blocks[vec].words[j];
        const auto late = (uint32x4_t)blocks[vec].words[j + 1];
        left = vusmmlaq_s32(left, (uint8x16_t)vzip1q_u32(early, late), x);
        right = vusmmlaq_s32(right, (uint8x16_t)vzip2q_u32(early, late), x);
      }
      dots[0][vec] += (Ints)vuzp1q_s32(left, right);
      dots[1][vec] += (Ints)vuzp2q_s32(left, right);
    }
    return;
  }
#endif
  for_cells<kRows, kVecs>([&](int row, int vec) KVGROVE_INLINED {
    auto sum = (int32x4_t)dots[row][vec];
    KVGROVE_UNROLL
    for (int j = first; j < first + kCount; j += 4) {
      const Bits* codes = blocks[vec].words + j;
      const int8x16_t x = quad(row, j);
#if !defined(KVGROVE_I8MM)
      if constexpr (kBits == 8) sum += vdupq_n_s32(128 * vaddlvq_s8(x));  // What was taken off.
#endif
      sum = add_dot<1>(add_dot<0>(sum, codes[0], x), codes[1], x);
      sum = add_dot<3>(add_dot<2>(sum, codes[2], x), codes[3], x);
    }
    dots[row][vec] = (Ints)sum;
  });
}

#else

// Unsigned bytes times signed bytes, neighbours together.
KVGROVE_INLINE Shorts multiply_pairs(Bits codes, Bits x) {
  const Shorts low = (Shorts)(x << 8) >> 8, high = (Shorts)x >> 8;
  return ((Shorts)codes & 0xff) * low + ((Shorts)(codes >> 8) & 0xff) * high;
}

// Adds unsigned bytes times signed bytes, neighbours together. The caller keeps it in 16 bits.
template <int kBits>
KVGROVE_INLINE Shorts add_byte_products(Shorts sum, Bits codes, Bits x, bool fresh) {
#if defined(KVGROVE_AVX2)  // A compiler would make all products first, and spill them.
  Shorts both;
  asm volatile("vpmaddubsw %2, %1, %0" : "=x"(both) : "x"(codes), "x"(x));
  if (!fresh) asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(both));
  return fresh ? both : sum;
#else
#if defined(KVGROVE_AVX512)
  const Shorts both = (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
#elif defined(KVGROVE_NEON)
  // Below 128, a code is a signed byte too.
  const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)x;
  const auto both = kBits == 8 ? multiply_pairs(codes, x)
                               : (Shorts)vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)),
                                                    vmull_high_s8(a, b));
#else
  const Shorts both = multiply_pairs(codes, x);
#endif
  return fresh ? both : sum + both;
#endif
}

// Adds each lane's two halves to `sum`.
KVGROVE_INLINE Ints add_halves(Ints sum, Shorts pairs, [[maybe_unused]] bool in_order) {
#if defined(KVGROVE_AVX512)
  return sum + (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
#elif defined(KVGROVE_AVX2)
  sum += (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
  if (in_order) asm volatile("" : "+x"(sum));  // Or a compiler would add last, and spill.
  return sum;
#elif defined(KVGROVE_NEON)
  return (Ints)vpadalq_s16((int32x4_t)sum, (int16x8_t)pairs);
#else
  return sum + low_int16((Bits)pairs) + high_int16((Bits)pairs);
#endif
}

template <int kBits, int kCount, int kRows, int kVecs>
KVGROVE_INLINE void dot_words(const WeightBlock* blocks, const InputBlock* inputs, int first,
                              Ints (&dots)[kRows][kVecs]) {
  constexpr int kFitting = (limits_pairs(kBits) ? 256 : 128) >> kBits;  // Words, in 16 bits.
  constexpr int kRun = kFitting < kCount ? kFitting : kCount;
  Shorts pairs[kRows][kVecs] = {};
  KVGROVE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    for_cells<kRows, kVecs>([&](int row, int vec) KVGROVE_INLINED {
      const Bits x = splat_word(inputs[row].codes + 4 * (first + i));
      Shorts& sum = pairs[row][vec];
      sum = add_byte_products<kBits>(sum, blocks[vec].words[first + i], x, i % kRun == 0);
      if (i % kRun == kRun - 1) dots[row][vec] = add_halves(dots[row][vec], sum, kRun < kCount);
    });
  }
}

#endif

}  // namespace
}  // namespace kvgrove
