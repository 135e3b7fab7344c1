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
#define KVGROVE_INLINED __attribute__((always_inline))  // For a lambda.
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

#if defined(KVGROVE_INT16)
constexpr Family kFamily = Family::kInt16;
#else
constexpr Family kFamily = Family::kPortable;
#endif
constexpr bool kInt16Dots = kFamily == Family::kInt16;

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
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

// The first `count` lanes, for rows with no padding. The others are loaded as zeros.
KVGROVE_INLINE Vec load_some(const float* from, int count) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) lanes[lane] = from[lane];
  return load(lanes);
}

KVGROVE_INLINE void store_some(float* to, Vec value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

// Calls body(first, lanes) for each vector of a row with no padding.
template <class Body>
KVGROVE_INLINE void for_vectors(int width, Body body) {
  int first = 0;
  for (; first + kLanes <= width; first += kLanes) body(first, kLanes);
  if (first < width) body(first, width - first);
}

// How many runs of memory a single pass over weights reads side by side, and how far ahead it asks
// for each. Zen 5 is fastest with one run, and Zen 3, which has only AVX2, with several.
constexpr int kStreams = kLanes == 16 ? 1 : 4, kStreamDistance = kLanes == 16 ? 8192 : 1024;
static_assert(kStreams <= kMaxBlockPanels);

// It takes an integer, as the address may be past the end of an array.
KVGROVE_INLINE void prefetch(uintptr_t address) {
#if defined(KVGROVE_AVX512) || defined(KVGROVE_AVX2)  // GCC would reorder them, which is slower.
  asm volatile("prefetcht0 %0" : : "m"(*reinterpret_cast<const char*>(address)));
#else
  __builtin_prefetch(reinterpret_cast<const void*>(address));
#endif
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

#if defined(KVGROVE_AVX2)  // GCC misses that this is one instruction when `a` is a constant.
KVGROVE_INLINE Vec greater(Vec a, Vec b) { return _mm256_max_ps(a, b); }
#elif defined(KVGROVE_AVX512)
KVGROVE_INLINE Vec greater(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#endif

KVGROVE_INLINE Vec splat(float value) { return value - Vec{}; }
KVGROVE_INLINE Bits splat_bits(uint32_t value) { return value + Bits{}; }
KVGROVE_INLINE Bits splat_word(const void* from) {
#if defined(KVGROVE_AVX2)  // Some CPUs do only this form with no help from a vector unit.
  return (Bits)_mm256_broadcast_ss(static_cast<const float*>(from));
#else
  return splat_bits(load<uint32_t>(from));
#endif
}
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

// The same for a tile's sums. They fill AVX2's registers, and a compiler that is free to choose
// the instruction's form moves them about and spills some.
KVGROVE_INLINE Vec fused_in_place(Vec a, Vec b, Vec sum) {
#if defined(KVGROVE_AVX2)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return fused(a, b, sum);
#endif
}

KVGROVE_INLINE Vec load_f16(const void* from) {
#if defined(KVGROVE_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(KVGROVE_AVX2)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(KVGROVE_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(load<uint16x4_t>(from)));
#else
  const Bits half = __builtin_convertvector(load<Halves>(from), Bits);
  const Bits size = (half & 0x7fffu) << 13;
  const Bits finite = (Bits)((Vec)size * 0x1p112f);
  return (Vec)((size >= 0x0f800000u ? size | 0x7f800000u : finite) | (half & 0x8000u) << 16);
#endif
}

KVGROVE_INLINE Ints low_int16(Bits pairs) { return (Ints)(pairs << 16) >> 16; }
KVGROVE_INLINE Ints high_int16(Bits pairs) { return (Ints)pairs >> 16; }
KVGROVE_INLINE Vec to_floats(Ints whole) { return __builtin_convertvector(whole, Vec); }

// The low halves of both, as pairs.
KVGROVE_INLINE Bits pair_up(Bits low, Bits high) {
#if defined(KVGROVE_AVX2)
  return (Bits)_mm256_blend_epi16((__m256i)low, (__m256i)(high << 16), 0xaa);
#else
  return (low & 0xffffu) | high << 16;
#endif
}

// Adds the products of the int16 pairs in `x` and in two vectors of weights to two sums, which
// wrap. AVX2 has just the registers for this form, and runs it faster than any other order.
KVGROVE_INLINE void add_pair_products(Bits x, Bits first, Bits second, Bits* sums) {
#if defined(KVGROVE_AVX512) && defined(KVGROVE_VNNI)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums[0]) : "v"(x), "v"(first));
  asm("vpdpwssd %2, %1, %0" : "+v"(sums[1]) : "v"(x), "v"(second));
#elif defined(KVGROVE_VNNI)
  asm volatile("%{vex%} vpdpwssd %3, %2, %0\n\t%{vex%} vpdpwssd %4, %2, %1"
               : "+&x"(sums[0]), "+x"(sums[1])
               : "x"(x), "x"(first), "x"(second));
#elif defined(KVGROVE_AVX2)
  Bits spare;
  asm volatile(
      "vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
      : "+x"(sums[0]), "+x"(sums[1]), "=&x"(spare), "+x"(x)
      : "x"(first), "x"(second));
#elif defined(KVGROVE_NEON)
  // NEON has no product of pairs. The compiler parts the weights once for all rows of a tile.
  const int16x8_t lows = vuzp1q_s16((int16x8_t)first, (int16x8_t)second);
  const int16x8_t highs = vuzp2q_s16((int16x8_t)first, (int16x8_t)second);
  const int16x8_t pair = (int16x8_t)x;
  const int32x4_t early = vmlal_laneq_s16((int32x4_t)sums[0], vget_low_s16(lows), pair, 0);
  const int32x4_t late = vmlal_high_laneq_s16((int32x4_t)sums[1], lows, pair, 0);
  sums[0] = (Bits)vmlal_laneq_s16(early, vget_low_s16(highs), pair, 1);
  sums[1] = (Bits)vmlal_high_laneq_s16(late, highs, pair, 1);
#else
  sums[0] += (Bits)(low_int16(x) * low_int16(first)) + (Bits)(high_int16(x) * high_int16(first));
  sums[1] += (Bits)(low_int16(x) * low_int16(second)) + (Bits)(high_int16(x) * high_int16(second));
#endif
}

// The same for weights that stay in memory, where four vectors of them have no room.
KVGROVE_INLINE void add_pair_products(Bits x, const void* weights, Bits* sums) {
#if defined(KVGROVE_AVX2) && !defined(KVGROVE_VNNI)
  typedef char Bytes[32];
  const auto* both = static_cast<const Bytes*>(weights);
  Bits spares[2];
  asm volatile(
      "vpmaddwd %5, %4, %2\n\tvpmaddwd %6, %4, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
      : "+x"(sums[0]), "+x"(sums[1]), "=&x"(spares[0]), "=&x"(spares[1])
      : "x"(x), "m"(both[0]), "m"(both[1]));
#else
  const auto* bytes = static_cast<const char*>(weights);
  add_pair_products(x, load<Bits>(bytes), load<Bits>(bytes + sizeof x), sums);
#endif
}

KVGROVE_INLINE Halves low_halves(Bits words) {
#if defined(KVGROVE_AVX2)
  const __m256i gathered =
      _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi64x(0x0d0c090805040100));
  return (Halves)_mm256_castsi256_si128(_mm256_permute4x64_epi64(gathered, 0x08));
#else
  return __builtin_convertvector(words, Halves);
#endif
}

template <class Bytes>
KVGROVE_INLINE Bytes low_bytes(Bits words) {
#if defined(KVGROVE_AVX2)
  const __m256i gathered = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0c080400));
  const __m128i joined =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1));
  return load<Bytes>(&joined);
#elif defined(KVGROVE_AVX512)  // GCC would move them one by one.
  return (Bytes)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)words);
#else
  return __builtin_convertvector(words, Bytes);
#endif
}

KVGROVE_INLINE Bits load_bytes(const uint8_t* from) {
#if defined(KVGROVE_AVX512)
  return (Bits)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from));
#elif defined(KVGROVE_AVX2)
  return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#elif defined(KVGROVE_NEON)
  return (Bits)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from)))));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Bits);
#endif
}

// Replaces each byte, which is below 16, by its entry.
KVGROVE_INLINE Bits look_up(const uint8_t (&table)[16], Bits nibbles) {
#if defined(KVGROVE_AVX512)
  const __m512i entries = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
  return (Bits)_mm512_shuffle_epi8(entries, (__m512i)nibbles);
#elif defined(KVGROVE_AVX2)
  const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return (Bits)_mm256_shuffle_epi8(entries, (__m256i)nibbles);
#elif defined(KVGROVE_NEON)
  return (Bits)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
#else
  uint8_t bytes[sizeof nibbles];
  store(bytes, nibbles);
#pragma GCC unroll 1
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Bits>(bytes);
#endif
}

KVGROVE_INLINE Bits gather(const uint32_t* table, Bits indices) {
#if defined(KVGROVE_AVX512)
  return (Bits)_mm512_mask_i32gather_epi32(__m512i{}, 0xffff, (__m512i)indices, table, 4);
#elif defined(KVGROVE_AVX2)
  return (Bits)_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), (__m256i)indices, 4);
#else
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = table[indices[lane]];
  return indices;
#endif
}

KVGROVE_INLINE Vec load_int8(const uint8_t* from) {
#if defined(KVGROVE_AVX512)
  const Ints whole = (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif defined(KVGROVE_AVX2)
  const Ints whole = (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#elif defined(KVGROVE_NEON)
  const Ints whole = (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
#else
  Ints whole;
  for (int lane = 0; lane < kLanes; ++lane) whole[lane] = static_cast<int8_t>(from[lane]);
#endif
  return to_floats(whole);
}

}  // namespace
}  // namespace kvgrove
