// Dot products of a block's unsigned codes and its input's signed ones, on each instruction set.
// They are whole numbers that never overflow, so every way to add them gives the same.
#pragma once

#include "vec.h"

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

constexpr DotTile dot_tile([[maybe_unused]] int bits) {
#if defined(KVGROVE_VNNI)
  return {4, 2};
#elif defined(KVGROVE_DOT)
  return {2, 2};
#elif defined(KVGROVE_AVX2)
  return {2, bits == 8 ? 1 : 2};
#else
  return {1, 1};
#endif
}

// A vector of columns' codes, in the form that the instructions take.
template <int kBits>
struct ReadyWords {
  // Sums in 16 bits would overflow with whole bytes, so those go by nibbles.
  static constexpr int kSlices = kBits == 8 && !kHasByteDots ? 2 : 1;
  Bits slices[kSlices][kBlockWords];

  KVGROVE_INLINE void take(const Bits (&words)[kBlockWords]) {
    KVGROVE_UNROLL
    for (int j = 0; j < kBlockWords; ++j) {
      slices[0][j] = kSlices == 2 ? words[j] & 0x0f0f0f0fu : words[j];
      if constexpr (kSlices == 2) slices[1][j] = words[j] >> 4 & 0x0f0f0f0fu;
#if defined(KVGROVE_DOT) && !defined(KVGROVE_I8MM)
      if constexpr (kBits == 8) slices[0][j] ^= 0x80808080u;  // SDOT takes signed bytes.
#endif
    }
  }
};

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

template <int kCount, int kBits, int kRows, int kVecs>
KVGROVE_INLINE void dot_words(const ReadyWords<kBits>* words, const InputBlock* inputs, int first,
                              Ints (&dots)[kRows][kVecs]) {
  KVGROVE_UNROLL
  for (int j = first; j < first + kCount; ++j) {
    for_cells<kRows, kVecs>([&](int row, int vec) KVGROVE_INLINED {
      const Bits codes = words[vec].slices[0][j], x = splat_word(inputs[row].codes + 4 * j);
      Ints sum = dots[row][vec];
#if defined(KVGROVE_AVX512)
      asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
#else
      asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
#endif
      dots[row][vec] = sum;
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

template <int kCount, int kBits, int kRows, int kVecs>
KVGROVE_INLINE void dot_words(const ReadyWords<kBits>* words, const InputBlock* inputs, int first,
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
        const auto early = (uint32x4_t)words[vec].slices[0][j];
        const auto late = (uint32x4_t)words[vec].slices[0][j + 1];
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
      const Bits* codes = words[vec].slices[0] + j;
      const int8x16_t x = quad(row, j);
#if !defined(KVGROVE_I8MM)
      if constexpr (kBits == 8) sum += vdupq_n_s32(128 * vaddlvq_s8(x));  // What `take` took off.
#endif
      sum = add_dot<1>(add_dot<0>(sum, codes[0], x), codes[1], x);
      sum = add_dot<3>(add_dot<2>(sum, codes[2], x), codes[3], x);
    }
    dots[row][vec] = (Ints)sum;
  });
}

#else

// Adds unsigned bytes times signed bytes, neighbours together. The caller keeps it in 16 bits.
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
  const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)x;  // Codes are below 128.
  const auto both =
      (Shorts)vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
#else
  const Shorts low = (Shorts)(x << 8) >> 8, high = (Shorts)x >> 8;
  const Shorts both = ((Shorts)codes & 0xff) * low + ((Shorts)codes >> 8) * high;
#endif
  return fresh ? both : sum + both;
#endif
}

// The sum of each lane's two halves, times `factor`.
KVGROVE_INLINE Ints add_halves(Shorts pairs, int16_t factor) {
#if defined(KVGROVE_AVX512)
  return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(factor));
#elif defined(KVGROVE_AVX2)
  return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(factor));
#elif defined(KVGROVE_NEON)
  return (Ints)vpaddlq_s16((int16x8_t)pairs) * int32_t{factor};
#else
  return (low_int16((Bits)pairs) + high_int16((Bits)pairs)) * int32_t{factor};
#endif
}

template <int kCount, int kBits, int kRows, int kVecs>
KVGROVE_INLINE void dot_words(const ReadyWords<kBits>* words, const InputBlock* inputs, int first,
                              Ints (&dots)[kRows][kVecs]) {
  constexpr int kSlices = ReadyWords<kBits>::kSlices;
  constexpr int kFitting = 128 >> (kBits / kSlices);  // Words whose sums fit in 16 bits.
  constexpr int kRun = kFitting < kCount ? kFitting : kCount;
  KVGROVE_UNROLL
  for (int done = 0; done < kCount; done += kRun) {
    Shorts pairs[kRows][kVecs][kSlices] = {};
    KVGROVE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const int j = first + done + i;
      for_cells<kRows, kVecs>([&](int row, int vec) KVGROVE_INLINED {
        const Bits x = splat_word(inputs[row].codes + 4 * j);
        KVGROVE_UNROLL
        for (int slice = 0; slice < kSlices; ++slice) {
          Shorts& sum = pairs[row][vec][slice];
          sum = add_byte_products(sum, words[vec].slices[slice][j], x, i == 0);
        }
      });
    }
    for_cells<kRows, kVecs>([&](int row, int vec) KVGROVE_INLINED {
      Ints total = add_halves(pairs[row][vec][0], 1);
      if constexpr (kSlices == 2) total += add_halves(pairs[row][vec][1], 16);
      dots[row][vec] += total;
    });
  }
}

#endif

// With few rows it costs less to cut the input into nibbles than the weights. Then a code is
// 16 * high + codes, each of them from -8 to 8, and whole bytes times those just fit in 16 bits.
struct SplitBlock : InputBlock {
  int8_t high[kBlockSize];

  KVGROVE_INLINE void take(const InputBlock& whole) {
    static_cast<InputBlock&>(*this) = whole;
    for (int i = 0; i < kBlockSize; ++i) {
      high[i] = static_cast<int8_t>((whole.codes[i] + 8) >> 4);
      codes[i] = static_cast<int8_t>(whole.codes[i] - 16 * high[i]);
    }
  }
};

#if defined(KVGROVE_AVX2) && !defined(KVGROVE_VNNI)
constexpr bool kSplitsInputs = true;

KVGROVE_INLINE Ints dot_split(const Bits* words, const SplitBlock& input) {
  Shorts low{}, high{};
  KVGROVE_UNROLL
  for (int j = 0; j < kBlockWords; ++j) {
    low = add_byte_products(low, words[j], splat_word(input.codes + 4 * j), j == 0);
    high = add_byte_products(high, words[j], splat_word(input.high + 4 * j), j == 0);
  }
  return add_halves(low, 1) + add_halves(high, 16);
}
#else
constexpr bool kSplitsInputs = false;
#endif

}  // namespace
}  // namespace kvgrove
