#include "targets.h"

namespace kvgrove {
namespace targets {
extern const Kernels portable, avx2, avx2_bf16, avx2_int16, avx512, avx512_bf16, neon;
}

std::vector<const Kernels*> supported_targets() {
  std::vector<const Kernels*> found{&targets::portable};
#if defined(KVGROVE_HAS_AVX2)
  // Every CPU with AVX2 and FMA has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.insert(found.end(), {&targets::avx2, &targets::avx2_bf16, &targets::avx2_int16});
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
  found.push_back(&targets::avx512);
#endif
#if defined(KVGROVE_HAS_AVX512_BF16)
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) {
    found.push_back(&targets::avx512_bf16);
  }
#endif
#if defined(KVGROVE_HAS_NEON)
  found.push_back(&targets::neon);
#endif
  return found;
}

}  // namespace kvgrove
