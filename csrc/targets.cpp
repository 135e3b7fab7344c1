#include "targets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace kvgrove {
namespace targets {
extern const Kernels portable, avx2, avx2_int16, avx2_vnni_int16, avx512, avx512_int16,
    avx512_zen5_int16, neon, neon_int16, neon_dot_int16, neon_i8mm_int16;
}

namespace {

#if defined(KVGROVE_HAS_AVX2)

// The bits are those of CPUID and XCR0 in Intel's Software Developer's Manual. Compilers' own tests
// for them need a run-time library that is not linked on every system.
struct Cpuid {
  Cpuid(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
  unsigned a = 0, b = 0, c = 0, d = 0;
};

template <class... Bits>
bool has(unsigned word, Bits... bits) {
  return (... && (word >> bits & 1));
}

void add_targets(std::vector<const Kernels*>& found) {
  const Cpuid basic(1, 0), more(7, 0);
  if (!has(basic.c, 12, 27, 28, 29) || !has(more.b, 5)) return;  // FMA, OSXSAVE, AVX, F16C; AVX2.
  unsigned saved, unused;  // The registers that the system saves.
  asm volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  if (!has(saved, 1, 2)) return;
  found.insert(found.end(), {&targets::avx2, &targets::avx2_int16});
#if defined(KVGROVE_HAS_AVX2_VNNI_INT16)
  if (has(Cpuid(7, 1).a, 4)) found.push_back(&targets::avx2_vnni_int16);
#endif
  if (!has(more.b, 16, 30, 31) || !has(saved, 5, 6, 7)) return;  // AVX-512 F, BW and VL.
  found.push_back(&targets::avx512);
  if (!has(more.c, 11)) return;  // VNNI.
  found.push_back(&targets::avx512_int16);
  // AMD's family 1Ah or later. Intel's CPUs could run these kernels too, but more slowly.
  const bool amd = Cpuid(0, 0).b == signature_AMD_ebx;
  if (amd && (basic.a >> 8 & 15) + (basic.a >> 20 & 255) >= 0x1a) {
    found.push_back(&targets::avx512_zen5_int16);
  }
}

#elif defined(KVGROVE_HAS_NEON)

struct ArmFeatures {
  bool dot, i8mm;
};

ArmFeatures arm_features() {
#if defined(__linux__)  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack.
  return {(getauxval(AT_HWCAP) >> 20 & 1) != 0, (getauxval(AT_HWCAP2) >> 13 & 1) != 0};
#elif defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  return {has("hw.optional.arm.FEAT_DotProd"), has("hw.optional.arm.FEAT_I8MM")};
#else
  return {false, false};
#endif
}

void add_targets(std::vector<const Kernels*>& found) {
  found.insert(found.end(), {&targets::neon, &targets::neon_int16});
  [[maybe_unused]] const ArmFeatures features = arm_features();
#if defined(KVGROVE_HAS_NEON_DOT_INT16)
  if (features.dot) found.push_back(&targets::neon_dot_int16);
#endif
#if defined(KVGROVE_HAS_NEON_I8MM_INT16)
  if (features.dot && features.i8mm) found.push_back(&targets::neon_i8mm_int16);
#endif
}

#else

void add_targets(std::vector<const Kernels*>&) {}

#endif

}  // namespace

std::vector<const Kernels*> supported_targets() {
  std::vector<const Kernels*> found{&targets::portable};
  add_targets(found);
  return found;
}

}  // namespace kvgrove
