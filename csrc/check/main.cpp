// Checks, with no Python, that each target this CPU runs gives the bits of its family, in any
// chunks and on any number of threads. This is how NEON is tested under an emulator.
#include <cmath>
#include <cstdio>
#include <cstring>

#include "../probe.h"
#include "../targets.h"

namespace kvgrove::targets {
extern const Kernels wide, wide_bf16, wide_int16;
}

namespace {

// These change only with the version of the arithmetic.
constexpr uint32_t kPortableHash = 0x787d8ad4, kInt16Hash = 0x5f0f51ee;

uint32_t hash(const std::vector<float>& values) {
  uint32_t result = 2166136261u;
  for (float value : values) {
    if (!std::isfinite(value)) return 0;
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    result = (result ^ bits) * 16777619u;
    result ^= result >> 15;
  }
  return result;
}

}  // namespace

int main() {
  using namespace kvgrove;
  constexpr int kTokens = 320;  // More than a segment.
  std::vector<const Kernels*> all = supported_targets();
  all.insert(all.end(), {&targets::wide, &targets::wide_bf16, &targets::wide_int16});
  const uint32_t emulated_bf16 = hash(probe(targets::wide_bf16, {kTokens, kTokens, 1}));
  int failures = 0;
  for (const Kernels* target : all) {
    const uint32_t own = hash(probe(*target, {kTokens, kTokens, 1}));
    // A CPU's own bf16 products need only agree with themselves.
    const bool free_to_differ = std::strcmp(target->name, "avx512_bf16") == 0;
    const uint32_t by_family[] = {kPortableHash, emulated_bf16, kInt16Hash};
    bool passed = own && (free_to_differ || own == by_family[static_cast<int>(target->family)]);
    for (const ProbeSize size : {ProbeSize{kTokens, 1, 1}, {kTokens, 11, 3}, {kTokens, 101, 2}}) {
      passed = passed && hash(probe(*target, size)) == own;
    }
    std::printf("%-12s %08x %s\n", target->name, own, passed ? "ok" : "DIFFERS");
    failures += !passed;
  }
  return failures > 0;
}
