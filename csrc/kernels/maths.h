// Functions and reductions of our own: a library's differ from one CPU to the next.
#pragma once

#include "vec.h"

namespace kvgrove {
namespace {

constexpr float kLog2E = 1.44269504f;
constexpr float kInfinity = __builtin_inff();

// Replaces each x, in [-126, 127], by 2^x, within 3e-7 of its value. NaN stays NaN. One x is a long
// chain of operations that wait for each other, so several go through it side by side.
template <int kCount>
KVGROVE_INLINE void raise_two(Vec (&xs)[kCount]) {
  constexpr float kTerms[] = {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1};
  // Adding this rounds x to a whole number and leaves its biased exponent in the low bits.
  const Vec shifter = splat(0x1.8p23f + 127);
  Vec wholes[kCount], values[kCount];
  KVGROVE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const Vec shifted = xs[i] + shifter;
    xs[i] -= shifted - shifter;
    wholes[i] = (Vec)((Bits)shifted << 23);
    values[i] = splat(0.00132647273f);
  }
  KVGROVE_UNROLL
  for (float term : kTerms) {
    KVGROVE_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = fused(values[i], xs[i], splat(term));
  }
  KVGROVE_UNROLL
  for (int i = 0; i < kCount; ++i) xs[i] = values[i] * wholes[i];
}

KVGROVE_INLINE Vec power_of_two(Vec x) {
  Vec xs[] = {x};
  raise_two(xs);
  return xs[0];
}

// The floor keeps later products clear of denormals, which are slow.
KVGROVE_INLINE Vec floored(Vec exponent) { return greater(splat(-60), exponent); }

// 2^x for x <= 0.
KVGROVE_INLINE Vec decay(Vec x) { return power_of_two(floored(x)); }

// x / (1 + 2^exponent)
KVGROVE_INLINE Vec gate(Vec x, Vec exponent) {
  return x / (1.0f + power_of_two(lesser(splat(60), floored(exponent))));
}

KVGROVE_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::kSilu:
      return gate(x, x * -kLog2E);
    case Activation::kGeluTanh:
      return gate(x, x * fused(x * x, splat(0.044715f), splat(1)) * (-1.59576912f * kLog2E));
    case Activation::kSigmoid:
      return gate(splat(1), x * -kLog2E);
    default:
      return x;
  }
}

// cap * tanh(x / cap)
KVGROVE_INLINE Vec soft_cap(Vec x, float cap) {
  return cap - gate(splat(2 * cap), x * (2 * kLog2E / cap));
}

// To nearest, ties to even. Saturates at 65504, so a large key stays finite. NaN stays NaN.
KVGROVE_INLINE Halves to_f16(Vec x) {
#if defined(KVGROVE_AVX2)
  const Vec finite = greater(splat(-65504), (Vec)_mm256_min_ps(splat(65504), x));
  const Vec plain = x == x ? finite : (Vec)(((Bits)x & 0x80000000u) | 0x7fc00000u);
  return (Halves)_mm256_cvtps_ph(plain, _MM_FROUND_TO_NEAREST_INT);
#else
  // The exponent that a NaN is given here comes out below as the all-ones of an f16 NaN.
  const Bits size =
      x == x ? lesser((Bits)x & 0x7fffffffu, splat_bits(0x477fe000u)) : splat_bits(0x47c00000u);
  const Bits normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;
  const Bits tiny = (Bits)((Vec)size + 0.5f) - 0x3f000000u;
  return __builtin_convertvector((size < (113u << 23) ? tiny : normal) | ((Bits)x >> 16 & 0x8000u),
                                 Halves);
#endif
}

// The low 16 bits of each lane are x * factor, to nearest.
KVGROVE_INLINE Bits to_int16(Vec x, Vec factor) { return (Bits)fused(x, factor, splat(0x1.8p23f)); }

KVGROVE_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

// Sums along a row keep 16 running totals on every target, and add them in one fixed tree.
constexpr int kSumWidth = 16;
constexpr int kSumVecs = kSumWidth / kLanes;

template <class Combine>
KVGROVE_INLINE float reduce(const Vec (&parts)[kSumVecs], Combine combine) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[4];
  __builtin_memcpy(quads, parts, sizeof quads);
  const Quad quad = combine(combine(quads[0], quads[2]), combine(quads[1], quads[3]));
  return combine(combine(quad[0], quad[2]), combine(quad[1], quad[3]));
}

// The sum of term(i) for each vector's first index i in [begin, end), multiples of kSumWidth.
template <class Term>
KVGROVE_INLINE float sum_over(int begin, int end, Term term) {
  Vec parts[kSumVecs] = {};
  for (int i = begin; i < end; i += kSumWidth) {
    KVGROVE_UNROLL
    for (int part = 0; part < kSumVecs; ++part) parts[part] += term(i + part * kLanes);
  }
  return reduce(parts, [](auto a, auto b) { return a + b; });
}

// Adding zero turns -0 into 0, whichever of the two the lanes met first.
KVGROVE_INLINE float top_of(const Vec (&parts)[kSumVecs]) {
  return reduce(parts, [](auto a, auto b) { return greater(a, b); }) + 0.0f;
}

KVGROVE_INLINE float top_of(const float* values, int begin, int end) {
  Vec parts[kSumVecs];
  for (Vec& part : parts) part = splat(-kInfinity);
  for (int i = begin; i < end; i += kSumWidth) {
    KVGROVE_UNROLL
    for (int part = 0; part < kSumVecs; ++part) {
      parts[part] = greater(load(values + i + part * kLanes), parts[part]);
    }
  }
  return top_of(parts);
}

KVGROVE_INLINE float top_lane(Vec values) {
  Vec parts[kSumVecs];
  for (Vec& part : parts) part = values;
  return top_of(parts);
}

constexpr int round_up(int value, int step) { return (value + step - 1) / step * step; }

}  // namespace
}  // namespace kvgrove
