// Checks, with no Python, that each target this CPU runs gives the bits of its family, in any
// chunks and on any number of threads. This is how NEON is tested under an emulator.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "../probe.h"
#include "../targets.h"
#include "vnni.h"

namespace kvgrove::targets {
extern const Kernels wide, wide_int16, avx2_int16, avx2_vnni_int16;
}

namespace {

using namespace kvgrove;

// By family, of the plain model and of the hybrid. They change only with the arithmetic's version.
constexpr uint32_t kHashes[][2] = {{0x71d7b1a4, 0xe378cdb8}, {0x9be300ef, 0x538ac79d}};
constexpr int kTokens = 320;  // More than a segment.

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

bool report(const Kernels& target, const char* model, uint32_t own, bool passed) {
  std::printf("%-17s %-8s %08x %s\n", target.name, model, own, passed ? "ok" : "DIFFERS");
  return passed;
}

bool check(const Kernels& target, bool hybrid) {
  const uint32_t own = hash(probe(target, {kTokens, kTokens, 1}, hybrid));
  bool passed = own == kHashes[static_cast<int>(target.family)][hybrid];
  for (const ProbeSize size : {ProbeSize{kTokens, 1, 1}, {kTokens, 11, 3}, {kTokens, 101, 2}}) {
    passed = passed && hash(probe(target, size, hybrid)) == own;
  }
  return report(target, hybrid ? "hybrid" : "plain", own, passed);
}

// On a CPU with AVX2 but no AVX-VNNI. It is slow, so the probe is short.
bool check_emulated_vnni([[maybe_unused]] const std::vector<const Kernels*>& native) {
#if defined(KVGROVE_HAS_AVX2_VNNI_INT16)
  const auto runs = [&](const Kernels& target) {
    return std::count(native.begin(), native.end(), &target) > 0;
  };
  const Kernels& target = targets::avx2_vnni_int16;
  if (!runs(target) && runs(targets::avx2_int16) && emulate_avx_vnni()) {
    const uint32_t own = hash(probe(target, {64, 21, 1}, true));
    return report(target, "emulated", own,
                  own == hash(probe(targets::avx2_int16, {64, 64, 1}, true)));
  }
#endif
  return true;
}

}  // namespace

int main() {
  std::vector<const Kernels*> all = supported_targets();
  int failures = !check_emulated_vnni(all);
#if defined(KVGROVE_HAS_WIDE)
  all.insert(all.end(), {&targets::wide, &targets::wide_int16});
#endif
  for (const Kernels* target : all) failures += !check(*target, false) + !check(*target, true);
  return failures > 0;
}
