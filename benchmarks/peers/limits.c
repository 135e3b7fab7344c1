// The CPU's limits, as loops that do nothing else. limits.py builds this for the CPU at hand.

#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#include <immintrin.h>
enum { kVectorBytes = 64 };
#elif defined(__AVX__)
#include <immintrin.h>
enum { kVectorBytes = 32 };
#else
enum { kVectorBytes = 16 };
#endif

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef uint64_t Words __attribute__((vector_size(kVectorBytes), aligned(8)));

enum { kChains = 12 };  // Enough independent sums to hide the latency, and all in registers.
enum { kLanes = kVectorBytes / sizeof(float) };

// Each kernel returns the work it did, and stores a result so that it cannot be optimised away.
#define ARITHMETIC_KERNEL(name, next_sum, flops_per_lane)                              \
  double name(size_t steps, float seed, float* result) {                               \
    const Floats factor = (Floats){0} + seed;                                          \
    Floats sums[kChains];                                                              \
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = factor + (float)chain; \
    for (size_t step = 0; step < steps; ++step) {                                      \
      _Pragma("GCC unroll 12") for (int chain = 0; chain < kChains; ++chain) {         \
        const Floats sum = sums[chain];                                                \
        sums[chain] = next_sum;                                                        \
      }                                                                                \
    }                                                                                  \
    for (int chain = 1; chain < kChains; ++chain) sums[0] += sums[chain];              \
    for (int lane = 0; lane < kLanes; ++lane) *result += sums[0][lane];                \
    return (double)steps * kChains * kLanes * flops_per_lane;                          \
  }

ARITHMETIC_KERNEL(multiply_add, factor + sum * factor, 2)

#if defined(__AVX512BF16__)
ARITHMETIC_KERNEL(bf16_dot, _mm512_dpbf16_ps(sum, (__m512bh)factor, (__m512bh)factor), 4)
#endif

#if defined(__AVX512VNNI__)
ARITHMETIC_KERNEL(int16_dot,
                  (Floats)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)factor, (__m512i)factor), 4)
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
ARITHMETIC_KERNEL(int16_dot,
                  (Floats)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)factor, (__m256i)factor),
                  4)
#elif defined(__AVX2__) && !defined(__AVX512F__)
// Two sums at a time, which is the fastest order that we know.
double int16_dot(size_t steps, float seed, float* result) {
  Floats factor = (Floats){0} + seed, sums[kChains] = {0}, first, second;
  for (size_t step = 0; step < steps; ++step) {
    _Pragma("GCC unroll 6") for (int chain = 0; chain < kChains; chain += 2) {
      __asm__ volatile(
          "vpmaddwd %4, %4, %2; vpmaddwd %4, %4, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
          : "+x"(sums[chain]), "+x"(sums[chain + 1]), "=&x"(first), "=&x"(second)
          : "x"(factor));
    }
  }
  *result = sums[0][0];
  return (double)steps * kChains * kLanes * 4;
}
#endif

// Reads `streams` equal parts of the data side by side: one stream may not fill the memory bus.
double read_memory(const char* data, size_t bytes, size_t streams, uint64_t* result) {
  enum { kLine = 64 };
  const size_t ahead = 8192 / streams, part = (bytes / streams - ahead) / kLine * kLine;
  Words sum = {0};
  for (size_t offset = 0; offset < part; offset += kLine) {
    for (size_t stream = 0; stream < streams; ++stream) {
      const char* line = data + stream * part + offset;
      __builtin_prefetch(line + ahead);
      for (int byte = 0; byte < kLine; byte += kVectorBytes) sum ^= *(const Words*)(line + byte);
    }
  }
  for (size_t lane = 0; lane < kVectorBytes / sizeof(uint64_t); ++lane) *result ^= sum[lane];
  return (double)part * streams;
}
