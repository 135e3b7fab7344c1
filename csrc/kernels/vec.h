// The vector types, and all that differs between targets.
//
// Every operation works lane by lane and rounds as IEEE 754 says, so the width cannot change a bit.
#pragma once

#include "../kernels.h"

#if defined(KVGROVE_AVX512) || defined(KVGROVE_AVX2)
#include <immintrin.h>
#elif defined(KVGROVE_NEON)
#include <arm_neon.h>
#endif

#define KVGROVE_INLINE inline __attribute__((always_inline))
#define KVGROVE_UNROLL _Pragma("GCC unroll 16")

namespace kvgrove {
namespace {

// KVGROVE_WIDE is AVX-512's shapes in portable code, to check them on any CPU.
#if defined(KVGROVE_AVX512) || defined(KVGROVE_WIDE)
constexpr int kLanes = 16, kTileRows = 12, kAccumulators = 24;
#elif defined(KVGROVE_AVX2)
constexpr int kLanes = 8, kTileRows = 6, kAccumulators = 12;
#else
constexpr int kLanes = 4, kTileRows = 6, kAccumulators = 24;
#endif

#ifdef KVGROVE_BF16
constexpr bool kBf16Dots = true;
#else
constexpr bool kBf16Dots = false;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));

template <class T = Vec>
KVGROVE_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
KVGROVE_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class T>
KVGROVE_INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

// Gives `b` if either is NaN, as `lesser` does.
template <class T>
KVGROVE_INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

KVGROVE_INLINE Vec splat(float value) { return value - Vec{}; }
KVGROVE_INLINE Bits splat_bits(uint32_t value) { return value + Bits{}; }
KVGROVE_INLINE Vec low_bf16(Bits pairs) { return (Vec)(pairs << 16); }
KVGROVE_INLINE Vec high_bf16(Bits pairs) { return (Vec)(pairs & 0xffff0000u); }

KVGROVE_INLINE Vec fused(Vec a, Vec b, Vec sum) {
#if defined(KVGROVE_AVX512)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(KVGROVE_AVX2)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(KVGROVE_NEON)
  return vfmaq_f32(sum, a, b);
#else
  for (int lane = 0; lane < kLanes; ++lane) sum[lane] = __builtin_fmaf(a[lane], b[lane], sum[lane]);
  return sum;
#endif
}

KVGROVE_INLINE Vec load_f16(const uint16_t* from) {
#if defined(KVGROVE_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(KVGROVE_AVX2)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(KVGROVE_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
  const Bits half = __builtin_convertvector(load<Halves>(from), Bits);
  const Bits size = (half & 0x7fffu) << 13;
  const Bits finite = (Bits)((Vec)size * 0x1p112f);
  return (Vec)((size >= 0x0f800000u ? size | 0x7f800000u : finite) | (half & 0x8000u) << 16);
#endif
}

// Adds the products of two bf16 pairs, the high halves first, as VDPBF16PS does.
KVGROVE_INLINE Vec fused_pairs(Bits a, Bits b, Vec sum) {
#if defined(KVGROVE_AVX512) && defined(KVGROVE_BF16)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  return fused(low_bf16(a), low_bf16(b), fused(high_bf16(a), high_bf16(b), sum));
#endif
}

}  // namespace
}  // namespace kvgrove
