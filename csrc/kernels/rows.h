// Kernels that take one row at a time.
#pragma once

#include "maths.h"

namespace kvgrove {
namespace {

void norm(const float* input, int width, const NormWeights& weights, float* output) {
  const int padded = round_up(width, kSumWidth);
  if (weights.centered) {
    const float mean = sum_over(0, padded, [&](int i) { return load(input + i); }) / width;
    for (int i = 0; i < padded; i += kLanes) store(output + i, load(input + i) - mean);
    for (int i = width; i < padded; ++i) output[i] = 0;
    input = output;
  }
  const float squares =
      sum_over(0, padded, [&](int i) { return load(input + i) * load(input + i); });
  const float factor = 1 / __builtin_sqrtf(squares / width + weights.epsilon);
  for (int i = 0; i < padded; i += kLanes) {
    const Vec value = load(input + i) * factor * load(weights.scale + i);
    store(output + i, weights.bias ? value + load(weights.bias + i) : value);
  }
  // One row of NaN must not leave any in the padding for later steps.
  for (int i = width; i < padded; ++i) output[i] = 0;
}

void apply_gate(const Gating& gating, const float* input, const float* gate, float* output) {
  const Gating g = gating;  // A copy, which the stores below cannot alias.
  const Vec only = activate(g.activation, splat(*gate));
  for_vectors(g.width, [&](int i, int lanes) KVGROVE_INLINED {
    const Vec factor = g.one_gate ? only : activate(g.activation, load_some(gate + i, lanes));
    const Vec value = load_some(input + i, lanes) * factor;
    store_some(output + i, g.accumulate ? load_some(output + i, lanes) + value : value, lanes);
  });
}

void apply_glu(const Glu& glu, int width, float* gates, const float* up) {
  const Glu g = glu;
  for (int i = 0; i < width; i += kLanes) {
    if (g.limit == 0) {
      store(gates + i, activate(g.activation, load(gates + i)) * load(up + i));
      continue;
    }
    const Vec x = lesser(splat(g.limit), load(gates + i));
    const Vec u = greater(splat(-g.limit), lesser(splat(g.limit), load(up + i)));
    store(gates + i, gate(x, x * (g.alpha * -kLog2E)) * (u + 1));
  }
}

void mix(const float* const* rows, const float* weights, int count, int width, bool accumulate,
         float* output) {
  for (int i = 0; i < width; i += kLanes) {
    Vec sum{};
    for (int row = 0; row < count; ++row) {
      sum = fused(load(rows[row] + i), splat(weights[row]), sum);
    }
    store(output + i, accumulate ? load(output + i) + sum : sum);
  }
}

// Calls body(first, values) on blocks of kWeighBlock logits, the last filled up with -inf.
template <class Body>
KVGROVE_INLINE void for_blocks(const float* logits, int count, Body body) {
  int first = 0;
  for (; first + kWeighBlock <= count; first += kWeighBlock) body(first, logits + first);
  if (first == count) return;
  float last[kWeighBlock];
  for (int i = 0; i < kWeighBlock; ++i)
    last[i] = first + i < count ? logits[first + i] : -kInfinity;
  body(first, last);
}

// Unlike `decay` this reaches zero, so a forbidden token is never drawn.
KVGROVE_INLINE Vec chance(Vec exponent) { return exponent < -60.0f ? Vec{} : decay(exponent); }

Summary summarize(const float* logits, int count) {
  Summary summary{0, -kInfinity, 0};
  for_blocks(logits, count, [&](int first, const float* values) {
    const float top = top_of(values, 0, kWeighBlock);
    if (top > summary.top) summary = {first, top, 0};
  });
  while (summary.best + 1 < count && logits[summary.best] != summary.top) ++summary.best;
  for_blocks(logits, count, [&](int, const float* values) {
    summary.total += sum_over(
        0, kWeighBlock, [&](int i) { return chance((load(values + i) - summary.top) * kLog2E); });
  });
  return summary;
}

void weigh(const float* logits, int count, float top, float sharpness, float* weights,
           float* totals) {
  for_blocks(logits, count, [&](int first, const float* values) {
    totals[first / kWeighBlock] = sum_over(0, kWeighBlock, [&](int i) {
      const Vec weight = chance((load(values + i) - top) * sharpness * kLog2E);
      store(weights + first + i, weight);
      return weight;
    });
  });
}

}  // namespace
}  // namespace kvgrove
