// Checks, aligned memory and the floating-point mode. Not for kernels/: see kernels.h.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace kvgrove {

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

template <class T>
constexpr T divide_up(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

// Floats that start on a cache line.
class Floats {
 public:
  // Growing replaces the contents with zeros.
  float* reserve(size_t count) {
    if (count > capacity_) {
      data_.reset(static_cast<float*>(::operator new(count * sizeof(float), kAlignment)));
      std::memset(data_.get(), 0, count * sizeof(float));
      capacity_ = count;
    }
    return data_.get();
  }
  float* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(float* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<float, Free> data_;
  size_t capacity_ = 0;
};

// Rounds to nearest and keeps denormals while it lives, whatever another library has set.
class IeeeMode {
 public:
  IeeeMode() : saved_(exchange(kDefault)) {}
  ~IeeeMode() { exchange(saved_); }
  IeeeMode(const IeeeMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kDefault = 0x1f80;
  static uint64_t exchange(uint64_t mode) {
    const uint64_t before = _mm_getcsr();
    _mm_setcsr(static_cast<unsigned>(mode));
    return before;
  }
#elif defined(__aarch64__)
  static constexpr uint64_t kDefault = 0;
  static uint64_t exchange(uint64_t mode) {
    uint64_t before;
    asm volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
    return before;
  }
#else
  static constexpr uint64_t kDefault = 0;
  static uint64_t exchange(uint64_t mode) { return mode; }
#endif
  uint64_t saved_;
};

}  // namespace kvgrove
